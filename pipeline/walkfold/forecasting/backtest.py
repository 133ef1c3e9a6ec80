"""Rolling-origin backtests: the same task, with the test rows moved into the training data."""

from dataclasses import dataclass, replace

import numpy as np

from walkfold.forecasting.panel import ForecastPanel, ForecastRows
from walkfold_features import WalkfoldError

DEFAULT_FOLD_COUNT = 2
MAX_BACKTEST_FRACTION = 0.4
"""The fraction of the history that the folds and the holdout may take together."""


@dataclass(frozen=True)
class Backtest:
    panel: ForecastPanel
    """Holds no target or past-only value that the test rows' origins precede."""
    target: np.ndarray
    """The label of each of `panel.test_rows`."""


def split_backtests(panel: ForecastPanel, fold_count: int | None = None) -> list[ForecastRows]:
    """Return the rows of each fold, and then those of the holdout.

    Where the history is short there are fewer folds, and then shorter ones.
    """
    rows = panel.test_rows
    horizon = int(rows.horizons.max())
    if is_interleaved(rows):
        return _split_interleaved(panel, (fold_count or DEFAULT_FOLD_COUNT) + 1)
    available = int(MAX_BACKTEST_FRACTION * (np.median(rows.origins) + 1))
    count = (fold_count or max(1, min(DEFAULT_FOLD_COUNT, available // horizon - 1))) + 1
    length = min(horizon, max(1, available // count))
    if length < horizon:
        rows = _shorten(rows, length)
    return [_shift(rows, number * length, panel) for number in range(count, 0, -1)]


def cut_backtest(panel: ForecastPanel, rows: ForecastRows) -> Backtest:
    """Return the task of forecasting `rows`, with everything after their origins removed."""
    step_count = int(rows.steps.max()) + 1
    is_hidden = np.zeros(panel.target.shape, bool)
    blocks = np.unique(rows.origins)
    if is_interleaved(panel.test_rows):
        step_count = len(panel.times)
        for origin in blocks:
            is_hidden[origin + 1 : rows.steps[rows.origins == origin].max() + 1] = True
    else:
        last_steps = np.full(panel.series_count, blocks[-1])
        last_steps[rows.series] = rows.origins
        is_hidden = np.arange(step_count)[:, None] > last_steps

    def cut(grid: np.ndarray, is_past: bool) -> np.ndarray:
        return np.where(is_hidden, np.nan, grid[:step_count]) if is_past else grid[:step_count]

    covariates = {
        name: replace(covariate, values=cut(covariate.values, covariate.role == "past"))
        for name, covariate in panel.covariates.items()
    }
    cut_panel = replace(
        panel,
        target=cut(panel.target, is_past=True),
        covariates=covariates,
        times=panel.times[:step_count],
        test_steps=rows.steps,
        test_series=rows.series,
        sample_weight=None if panel.sample_weight is None else cut(panel.sample_weight, False),
    )
    return Backtest(cut_panel, panel.target[rows.steps, rows.series].astype(np.float64))


def is_interleaved(rows: ForecastRows) -> bool:
    """Whether some series has training data between its test rows."""
    last_origins = np.zeros(rows.series.max() + 1, np.int64)
    np.maximum.at(last_origins, rows.series, rows.origins)
    return bool((rows.origins < last_origins[rows.series]).any())


def _split_interleaved(panel: ForecastPanel, count: int) -> list[ForecastRows]:
    """Each backtest takes the steps before every `count`-th test block."""
    rows = panel.test_rows
    origins, blocks = np.unique(rows.origins, return_inverse=True)
    is_observed = panel.latest_observed_steps == np.arange(len(panel.times))
    observed_counts = np.diff(np.cumsum(is_observed)[origins], prepend=0)
    length = min(int(rows.horizons.max()), max(1, int(np.median(observed_counts)) // 2))
    count = min(count, len(origins))
    selections = ((len(origins) - blocks + number) % count == 0 for number in range(count))
    return [_shift(_shorten(rows[each], length), length, panel) for each in selections]


def _shorten(rows: ForecastRows, length: int) -> ForecastRows:
    """Keep the first `length` steps, less any gap that would leave none."""
    gap = int(rows.horizons.min()) - 1
    rows = replace(rows, steps=rows.steps - (gap if gap >= length else 0))
    return rows[rows.horizons <= length]


def _shift(rows: ForecastRows, step_count: int, panel: ForecastPanel) -> ForecastRows:
    """Move `rows` into the past, ordered by step and series."""
    rows = ForecastRows(rows.steps - step_count, rows.series, rows.origins - step_count)
    rows = rows[rows.origins >= 1]
    if np.isnan(panel.target[rows.steps, rows.series]).all():
        raise WalkfoldError(
            f"A backtest requires values of {panel.target_name!r} before and after its origin, "
            f"which is {step_count} steps before the test's. Add history, or reduce "
            "forecast.backtests."
        )
    return rows[np.lexsort([rows.series, rows.steps])]
