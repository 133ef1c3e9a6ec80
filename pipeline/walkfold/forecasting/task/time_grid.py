"""The regular grid of time steps."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from walkfold_features import Keys, WalkfoldError
from walkfold_features.frames.temporal import (
    BUSINESS_DAY,
    DAYS_PER_MONTH,
    MONTHS,
    Frequency,
    add_periods,
    infer_frequency,
)
from walkfold_features.windows import is_duration

SECONDS = Keys("time", time_unit="s")
SECONDS_PER_DAY = 86_400
MAX_STEP_COUNT = 5_000_000


@dataclass(frozen=True)
class TimeGrid:
    frequency: str | int
    times: np.ndarray
    """int64 `[steps]`: Unix seconds, or the integers of an undated task."""
    bounds: np.ndarray
    """`[steps + 1]`: step i holds the times from `bounds[i]` up to `bounds[i + 1]`."""

    @property
    def is_dated(self) -> bool:
        return isinstance(self.frequency, str)

    @property
    def labels(self) -> np.ndarray:
        return self.times.astype("M8[s]") if self.is_dated else self.times

    def find_steps(self, times: np.ndarray) -> np.ndarray:
        """Return the step that holds each time, or -1."""
        steps = self.bounds.searchsorted(times, side="right").astype(np.int32) - 1
        return np.where(steps < len(self.times), steps, -1)

    def get_labels(self, steps: np.ndarray) -> pl.Series:
        """Return the times of `steps` as dates, datetimes or integers."""
        if not self.is_dated:
            return pl.Series(self.times[steps])
        labels = pl.from_epoch(pl.Series(self.times[steps]), "s")
        return labels if (self.times % SECONDS_PER_DAY).any() else labels.dt.date()


def measure_frequency(times: np.ndarray, is_dated: bool) -> Frequency | None:
    """Return the frequency of sorted, distinct `times`."""
    return infer_frequency(times, np.zeros(len(times)), SECONDS if is_dated else Keys("time"))


def get_period_length(frequency: str | int) -> int:
    """Return the nominal length of a period, in seconds or in integer time."""
    if isinstance(frequency, int):
        return frequency
    if months := MONTHS.fullmatch(frequency):
        return round(int(months[1]) * DAYS_PER_MONTH * SECONDS_PER_DAY)
    return SECONDS_PER_DAY if frequency == BUSINESS_DAY else SECONDS.to_time_units(frequency)


def build_time_grid(
    times: np.ndarray, is_dated: bool, frequency: str | int | None, extra_step_count: int
) -> TimeGrid:
    """Return a grid that spans the sorted, distinct `times` and `extra_step_count` more steps."""
    frequency = _infer_grid_frequency(times, is_dated) if frequency is None else frequency
    is_calendar = frequency == BUSINESS_DAY or MONTHS.fullmatch(str(frequency))
    if isinstance(frequency, str) != is_dated or not (
        is_calendar
        or not is_dated
        or (is_duration(str(frequency)) and get_period_length(frequency))
    ):
        expected = 'like "1h", "7d", "1bd" or "3mo"' if is_dated else "as an integer, like the time"
        raise WalkfoldError(f"forecast.frequency cannot be {frequency!r}. Write it {expected}.")
    length = get_period_length(frequency)
    count = int(times[-1] - times[0]) // length + extra_step_count + 3
    if count > MAX_STEP_COUNT:
        raise WalkfoldError(
            f"The times span {count:,} steps of {frequency}, and the limit is {MAX_STEP_COUNT:,}. "
            "Correct the outlying times, or set forecast.frequency."
        )
    if MONTHS.fullmatch(str(frequency)):
        labels, bounds = _build_months(times, str(frequency), count)
    elif frequency == BUSINESS_DAY:
        first_midnight = times[0] - times[0] % SECONDS_PER_DAY
        bounds = add_periods(
            np.full(count, first_midnight), np.arange(count), BUSINESS_DAY, SECONDS
        )
        labels = bounds + times[0] - first_midnight
    else:
        labels = times[0] + length * np.arange(count)
        # A time slightly off the grid, as after a clock change or a holiday, goes to the nearest.
        bounds = labels - (length // 4 if ((times - times[0]) % length).any() else 0)
    step_count = int(bounds.searchsorted(times[-1], side="right")) + extra_step_count
    return TimeGrid(frequency, labels[:step_count], bounds[: step_count + 1])


def _infer_grid_frequency(times: np.ndarray, is_dated: bool) -> str | int:
    if (frequency := measure_frequency(times, is_dated)) is None:
        raise WalkfoldError("Forecasting requires at least 2 distinct times. Check forecast.time.")
    if not is_dated:
        return int(np.gcd.reduce(np.diff(times)))
    has_weekends = not np.is_busday(times.astype("M8[s]").astype("M8[D]")).all()
    if frequency.name == BUSINESS_DAY and has_weekends:
        return "1d"
    is_sparse_daily = not (frequency.is_regular or (times % SECONDS_PER_DAY).any())
    return "1d" if is_sparse_daily else frequency.name


def _build_months(times: np.ndarray, frequency: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return labels, which are month ends if all `times` are, and bounds."""

    def to_seconds(months: np.ndarray) -> np.ndarray:
        return months.astype("M8[s]").view(np.int64)

    months = times.astype("M8[s]").astype("M8[M]")
    starts = months[0] + (int(frequency.removesuffix("mo")) * np.arange(count)).astype("m8[M]")
    one_month = np.timedelta64(1, "M")
    if (times + SECONDS_PER_DAY == to_seconds(months + one_month)).all():
        return to_seconds(starts + one_month) - SECONDS_PER_DAY, to_seconds(starts)
    return to_seconds(starts) + (times - to_seconds(months)).min(), to_seconds(starts)
