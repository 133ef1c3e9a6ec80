"""Aligns a table's rows with the grid of time steps and series."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from walkfold.forecasting.task.frames import find_row_indices
from walkfold.forecasting.task.time_grid import (
    SECONDS,
    SECONDS_PER_DAY,
    TimeGrid,
    get_period_length,
    measure_frequency,
)
from walkfold_features.frames.temporal import add_periods

MIN_TIMES_FOR_FREQUENCY = 5
CALENDAR_PERIODS = ("7d", "1mo", "3mo")
YEAR = "12mo"


@dataclass(frozen=True)
class AxisMatch:
    """A table's row matches the steps, or the series, with the same code. -1 matches nothing."""

    row_codes: np.ndarray
    axis_codes: np.ndarray
    is_aligned: bool = True
    """False if a row may describe times after the step that it matches."""

    @classmethod
    def from_columns(
        cls, rows: pl.DataFrame, axis: pl.DataFrame, columns: Sequence[str]
    ) -> "AxisMatch":
        """Match by equal values. Without `columns`, the axis has length 1 and broadcasts."""
        if not columns:
            return cls(np.zeros(rows.height, np.int32), np.zeros(1, np.int32))
        groups = axis.select(columns).unique(maintain_order=True)
        row_codes, axis_codes = (
            find_row_indices(each[list(columns)], groups) for each in (rows, axis)
        )
        return cls(row_codes, axis_codes, is_aligned=groups.height == axis.height)

    @classmethod
    def from_steps(cls, steps: np.ndarray, grid: TimeGrid) -> "AxisMatch":
        return cls(steps, np.arange(len(grid.times)))

    @classmethod
    def from_times(cls, times: np.ndarray, grid: TimeGrid) -> "AxisMatch":
        """Match each step with the times in it, or with the longer period that it lies in."""
        distinct = np.unique(times)
        if period := _find_longer_period(distinct, grid):
            codes = distinct.searchsorted(grid.times, side="right") - 1
            codes[grid.times >= add_periods(distinct, 1, period, SECONDS)[codes]] = -1
            return cls(distinct.searchsorted(times), codes, is_aligned=False)
        steps = grid.find_steps(distinct)
        is_aligned = bool((grid.times[steps] >= distinct)[steps >= 0].all())
        return replace(cls.from_steps(grid.find_steps(times), grid), is_aligned=is_aligned)

    @property
    def code_count(self) -> int:
        return int(max(self.row_codes.max(initial=0), self.axis_codes.max())) + 1

    def delay_by_one_period(self) -> "AxisMatch":
        """Match each step with the last period that has ended before it."""
        codes = self.axis_codes
        starts_period = np.diff(codes, prepend=-2) != 0
        period_starts = np.maximum.accumulate(np.where(starts_period, np.arange(len(codes)), 0))
        return replace(self, axis_codes=np.append(codes, -1)[period_starts - 1])

    def gather_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the matching row, or nulls, for each element of the axis."""
        indices = np.full(self.code_count + 1, -1)
        indices[self.row_codes] = np.arange(rows.height)
        indices[-1] = -1
        return rows.select(pl.all().gather(pl.Series(indices[self.axis_codes]).replace(-1, None)))


def scatter_values(values: np.ndarray, time: AxisMatch, series: AxisMatch) -> np.ndarray:
    """Return float32 `[steps, series]` for one value per row, or for `[periods, rows]`."""
    by_code = np.full((time.code_count + 1, series.code_count + 1), np.nan, np.float32)
    time_codes = time.row_codes[:, None] if values.ndim == 2 else time.row_codes
    by_code[time_codes, series.row_codes] = values
    by_code[-1] = np.nan
    return by_code[np.ix_(time.axis_codes, series.axis_codes)]


def get_cell_codes(time: AxisMatch, series: AxisMatch) -> pl.Series:
    """Return one integer per row, which is null for rows that match nothing."""
    codes = time.row_codes.astype(np.int64) * series.code_count + series.row_codes
    codes[(time.row_codes < 0) | (series.row_codes < 0)] = -1
    return pl.Series(codes).replace(-1, None)


def _find_longer_period(times: np.ndarray, grid: TimeGrid) -> str | None:
    """Return the table's period if it is longer than a step. Sparse events have none."""
    if not grid.is_dated:
        return None
    step_length = get_period_length(grid.frequency)
    # Other annual dates, such as 25 December, are events.
    years = times.astype("M8[s]").astype("M8[Y]")
    is_annual = len(times) > 1 and (years.astype("M8[s]").view(np.int64) == times).all()
    if is_annual and get_period_length(YEAR) > step_length:
        return YEAR
    frequency = measure_frequency(times, True) if len(times) >= MIN_TIMES_FOR_FREQUENCY else None
    if frequency and frequency.is_regular and frequency.ticks > step_length:
        is_period = frequency.name in CALENDAR_PERIODS or frequency.ticks < SECONDS_PER_DAY
        if is_period:
            return frequency.name
    has_dates_only = not (times % SECONDS_PER_DAY).any()
    return "1d" if has_dates_only and step_length < SECONDS_PER_DAY else None
