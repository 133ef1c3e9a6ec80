"""Draws training rows: cells of the grid, each with an origin like the test rows'."""

import numpy as np

from walkfold.forecasting.features import get_yearly_season_length
from walkfold.forecasting.panel import ForecastPanel, ForecastRows

MAX_ROW_COUNT = 1_000_000
ROWS_PER_ROOT_CELL_COUNT = 200
MAX_ROWS_PER_CELL = 6
HALF_LIFE_FRACTION = 0.5
"""The half-life of a row's weight, as a fraction of the history."""
FIRST_YEAR_WEIGHT = 0.1
"""Rows of the first year lack the yearly features that test rows have."""
SIZE_WINDOW, MIN_RELATIVE_SIZE = 29, 0.05


def choose_row_count(panel: ForecastPanel) -> int:
    cell_count = int(np.count_nonzero(~np.isnan(panel.target)))
    limit = min(MAX_ROW_COUNT, MAX_ROWS_PER_CELL * cell_count)
    return min(limit, int(ROWS_PER_ROOT_CELL_COUNT * np.sqrt(cell_count)))


def sample_training_rows(
    panel: ForecastPanel,
    row_count: int,
    horizons: np.ndarray,
    series_weights: np.ndarray | None,
    seed: int,
) -> tuple[ForecastRows, np.ndarray]:
    """Return rows in order of step with horizons drawn from `horizons`, and their weights.

    Recent cells are drawn more often. If the metric weights absolute errors by `series_weights`, so
    are the cells with large weighted values, and the returned weights compensate for that.
    """
    rng = np.random.default_rng(seed)
    target = panel.target[panel.first_step : panel.latest_observed_steps[-1] + 1]
    step_count = len(target)
    step_weights = 0.5 ** (np.arange(step_count)[::-1] / (HALF_LIFE_FRACTION * step_count))
    if (year := get_yearly_season_length(panel)) and step_count > 1.15 * year:
        step_weights[:year] *= FIRST_YEAR_WEIGHT
    sizes = np.ones((1, 1), np.float32)
    if series_weights is not None:
        sizes = _estimate_sizes(target * series_weights.astype(np.float32))
    density = ~np.isnan(target) * step_weights[:, None].astype(np.float32) * sizes
    cumulative = np.cumsum(density, dtype=np.float64)
    positions = (np.arange(row_count) + rng.random(row_count)) * (cumulative[-1] / row_count)
    steps, series = np.divmod(cumulative.searchsorted(positions), panel.series_count)

    weights = 1 / np.broadcast_to(sizes, target.shape)[steps, series].astype(np.float64)
    origins = steps - rng.choice(horizons, row_count)
    origins = np.where(origins < 0, rng.integers(-1, steps), origins)
    origins = np.where(origins < 0, -1, panel.latest_observed_steps[origins + panel.first_step])
    steps += panel.first_step
    if series_weights is not None:
        weights *= series_weights[series]
    if panel.sample_weight is not None:
        weights *= np.nan_to_num(panel.gather(panel.sample_weight, steps, series))
    is_usable = (origins >= 0) & (weights > 0)
    return ForecastRows(steps, series, origins)[is_usable], weights[is_usable]


def _estimate_sizes(target: np.ndarray) -> np.ndarray:
    """Return the mean absolute target around each cell, relative to the overall mean."""
    from scipy.ndimage import uniform_filter1d

    sizes = uniform_filter1d(np.abs(np.nan_to_num(target)), SIZE_WINDOW, axis=0)
    return np.maximum(sizes / (sizes.mean() or 1), MIN_RELATIVE_SIZE)
