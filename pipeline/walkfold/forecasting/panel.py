"""A forecasting task as dense grids over (time step, series)."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

Role = Literal["static", "known", "past"]

MAX_HISTORY_CELL_COUNT, MIN_HISTORY_SEASONS = 40_000_000, 3


@dataclass(frozen=True)
class Covariate:
    values: np.ndarray
    """float32, NaN where missing. The shape is `[steps, series]`, `[steps, 1]` or `[1, series]`."""
    role: Role
    categories: tuple[str, ...] | None = None
    """If given, `values` holds indices into it."""


@dataclass(frozen=True)
class ForecastRows:
    """Cells of the grid, each with the last step that its forecast may observe."""

    steps: np.ndarray
    series: np.ndarray
    origins: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, indices: slice | np.ndarray) -> "ForecastRows":
        return ForecastRows(self.steps[indices], self.series[indices], self.origins[indices])

    @classmethod
    def concatenate(cls, parts: Iterable["ForecastRows"]) -> "ForecastRows":
        columns = zip(*((each.steps, each.series, each.origins) for each in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    @property
    def horizons(self) -> np.ndarray:
        return self.steps - self.origins


@dataclass(frozen=True)
class ForecastPanel:
    """The grid is regular, and extends from the first training step to the last test step."""

    target_name: str
    target: np.ndarray
    """float32 `[steps, series]`, NaN where the target is unknown."""
    covariates: dict[str, Covariate]
    """By column name, including the series keys as static categorical covariates."""
    series_keys: tuple[str, ...]
    """The covariates that identify a series. Empty for a single series."""
    time_name: str
    times: np.ndarray
    """`[steps]`: `datetime64[s]`, or int64 where time is a bare integer."""
    season_lengths: tuple[int, ...]
    """In steps, ascending, such as `(7, 364)`, `(24, 168)` or `(52,)`."""
    test_steps: np.ndarray
    test_series: np.ndarray
    """With `test_steps`, the grid indices of each row to forecast."""
    sample_weight: np.ndarray | None = None
    """The metric's weight for each cell, broadcastable to `target`."""

    @property
    def series_count(self) -> int:
        return self.target.shape[1]

    @cached_property
    def latest_observed_steps(self) -> np.ndarray:
        """For each step, the latest step up to it at which any series has a target, or -1."""
        is_observed = ~np.isnan(self.target).all(axis=1)
        return np.maximum.accumulate(np.where(is_observed, np.arange(len(is_observed)), -1))

    @property
    def first_step(self) -> int:
        """The step from which features are computed. It is above 0 only for a very large panel."""
        seasons = MIN_HISTORY_SEASONS * max(self.season_lengths, default=1)
        history_length = max(seasons, MAX_HISTORY_CELL_COUNT // self.series_count)
        return max(0, int(self.test_rows.origins.min()) + 1 - history_length)

    @cached_property
    def test_rows(self) -> ForecastRows:
        """The rows to forecast.

        Their origin is the end of the preceding training data. A series that is tested while
        others are still observed has its own origin, at its last observation.
        """
        steps, series = self.test_steps.astype(np.int64), self.test_series.astype(np.int64)
        origins = self.latest_observed_steps[steps]
        for index in np.unique(series[origins == steps]):
            is_selected = series == index
            observed = np.flatnonzero(~np.isnan(self.target[:, index]))
            # A series without observations is forecast from the step before its first test row.
            observed = np.insert(observed, 0, steps[is_selected].min() - 1)
            origins[is_selected] = observed[observed[1:].searchsorted(steps[is_selected])]
        return ForecastRows(steps, series, origins)

    def select_test_rows(self, is_selected: np.ndarray) -> "ForecastPanel":
        steps, series = self.test_steps[is_selected], self.test_series[is_selected]
        return replace(self, test_steps=steps, test_series=series)

    def gather(self, grid: np.ndarray, steps: np.ndarray, series: np.ndarray) -> np.ndarray:
        """Return the given cells of `grid`, which is broadcastable to `target`."""
        return np.broadcast_to(grid, self.target.shape)[steps, series]

    @property
    def step_seconds(self) -> int:
        """The length of the first step, or 0 where time is a bare integer."""
        return int(np.diff(self.times[:2]).astype(np.int64)[0]) * (self.times.dtype.kind == "M")
