"""Time zones and frequencies: their detection, and calendar arithmetic on integer times."""

import re
from dataclasses import dataclass
from datetime import UTC as UTC_ZONE, datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from walkfold_features.errors import WalkfoldError
from walkfold_features.frames.columns import Frame, get_frame_library, is_missing
from walkfold_features.windows import NANOSECONDS, to_nanoseconds

if TYPE_CHECKING:
    from walkfold_features.frames.conversion import Keys

UTC = "UTC"
UNKNOWN_ZONE = "unknown"
"""The zone of text with a nonzero UTC offset, which does not identify the daylight saving rules."""
FIXED_OFFSET = re.compile(r"([-+])([01]\d|2[0-3]):?([0-5]\d)")
_OFFSET_SUFFIX = re.compile(r":\d\d(?:\.\d+)?(Z|[-+][\d:]+)$")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC_ZONE)
_WEEK_SECONDS = 7 * 86_400
_SAMPLED_SECONDS = range(-4 * 10**9, 7 * 10**9, _WEEK_SECONDS)  # The years 1843 to 2191.
BUSINESS_DAY = "1bd"
MONTHS = re.compile(r"([1-9]\d*)mo")
DAYS_PER_MONTH = 30.44
MIN_REGULAR_FRACTION = 0.6
MAX_WEEKEND_FRACTION = 0.02


def parse_time_zone(name: str) -> tzinfo:
    if match := FIXED_OFFSET.fullmatch(str(name)):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3]))
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return UTC_ZONE if name == UTC else ZoneInfo(name)
    except (KeyError, ValueError, OSError, TypeError):
        raise WalkfoldError(
            f"time_zone must be an IANA name or a UTC offset, not {name!r}. "
            "Write it like 'America/New_York' or '+05:30'."
        ) from None


def get_offset_seconds(zone: tzinfo, utc_seconds: int) -> int:
    offset = (_EPOCH + timedelta(seconds=utc_seconds)).astimezone(zone).utcoffset()
    return int(offset.total_seconds()) if offset else 0


def format_offset(seconds: int) -> str:
    hours, minutes = divmod(abs(seconds) // 60, 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}" if seconds else UTC


def format_time_zone(zone: Any) -> str:
    """Return the name of a zoneinfo, pytz, dateutil or fixed-offset zone."""
    if isinstance(zone, str):
        return zone
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if (offset := zone.utcoffset(None)) is not None:
        return format_offset(int(offset.total_seconds()))
    path = getattr(zone, "_filename", None)  # dateutil exposes only the path of its tz file.
    return str(path).rpartition("zoneinfo/")[2] if path else UNKNOWN_ZONE


def detect_time_zone(frame: Frame, name: str) -> str | None:
    """Return the zone of the column `name`, or None if it is naive or numeric."""
    is_index_level = get_frame_library(frame) == "pandas" and name not in frame.columns
    column = frame.index.get_level_values(name) if is_index_level else frame[name]
    dtype = getattr(column, "dtype", None)
    dtype = getattr(dtype, "pyarrow_dtype", dtype)
    zone = getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None)
    if zone is None:
        value = next((each for each in column if not is_missing(each)), None)
        if isinstance(value, str) and (suffix := _OFFSET_SUFFIX.search(value)):
            return UNKNOWN_ZONE if suffix[1].strip("Z+-0:") else UTC
        zone = getattr(value, "tzinfo", None)
    return None if zone is None else format_time_zone(zone)


@cache
def find_transitions(name: str) -> tuple[list[int], list[int]]:
    """Return each interval's UTC start and its offset, in seconds. zoneinfo has no such API."""
    zone = parse_time_zone(name)
    starts = [_SAMPLED_SECONDS[0]]
    offsets = [get_offset_seconds(zone, starts[0])]
    for high in () if isinstance(zone, timezone) else _SAMPLED_SECONDS:
        if (offset := get_offset_seconds(zone, high)) == offsets[-1]:
            continue
        low = high - _WEEK_SECONDS
        while high - low > 1:
            middle = (low + high) // 2
            is_before = get_offset_seconds(zone, middle) == offsets[-1]
            low, high = (middle, high) if is_before else (low, middle)
        starts.append(high)
        offsets.append(offset)
    return starts, offsets


@dataclass(frozen=True, eq=False)
class LocalClock:
    """Converts integer times between UTC and one zone. Both directions preserve order."""

    transitions: np.ndarray
    """The UTC times at which the offset changes."""
    offsets: np.ndarray
    """The offset before the first transition, then after each."""

    def convert_to_local(self, times: Any) -> Any:
        """A repeated hour maps to the last tick of its first occurrence."""
        index = self.transitions.searchsorted(times, "right")
        minimum = np.append(np.iinfo(np.int64).min, self.transitions + self.offsets[:-1] - 1)
        return np.maximum(times + self.offsets[index], minimum[index])

    def convert_to_utc(self, times: Any, *, latest: bool = False) -> Any:
        """A repeated local time maps to its first occurrence, or with `latest` to its second.

        A skipped local time maps to the last tick before the transition, or with `latest` to the
        transition.
        """
        before, after = self.offsets[:-1], self.offsets[1:]
        starts = self.transitions + (after if latest else np.maximum(before, after))
        index = starts.searchsorted(times, "right")
        maximum = np.append(self.transitions - (not latest), np.iinfo(np.int64).max)
        return np.minimum(times - self.offsets[index], maximum[index])

    def add_local_ticks(self, times: Any, ticks: int) -> Any:
        return self.convert_to_utc(self.convert_to_local(times) + ticks) if ticks else times


@cache
def build_local_clock(name: str, time_unit: str) -> LocalClock:
    starts, offsets = find_transitions(name)
    ticks_per_second = NANOSECONDS["s"] // NANOSECONDS[time_unit]
    transitions = np.array(starts[1:], np.int64) * ticks_per_second
    return LocalClock(transitions, np.array(offsets, np.int64) * ticks_per_second)


class Frequency(NamedTuple):
    name: str
    """A duration, "1bd" or a number of months such as "3mo". Empty for times without a unit."""
    ticks: int
    """The nominal length of one period."""
    is_regular: bool
    """Whether most consecutive times of a series are one period apart."""


def infer_frequency(times: np.ndarray, series_ids: np.ndarray, keys: "Keys") -> Frequency | None:
    """Return the median interval within a series, or None if no series has two distinct times."""
    order = np.lexsort((times, series_ids))
    local_times, series_ids = keys.convert_to_local(times[order]), series_ids[order]
    intervals = np.diff(local_times)[series_ids[1:] == series_ids[:-1]]
    if not len(intervals := intervals[intervals > 0]):
        return None
    ticks = int(np.quantile(intervals, 0.5, method="lower"))
    name, tolerance = "", 0
    if keys.time_unit:
        day = keys.to_time_units("1d")
        day_count, month_count = round(ticks / day), round(ticks / day / DAYS_PER_MONTH)
        is_monthly = month_count and abs(ticks / day - month_count * DAYS_PER_MONTH) <= 3
        has_fixed_length = len(intervals) > 3 and (intervals == ticks).mean() > 0.9
        if is_monthly and not has_fixed_length:
            ticks = round(month_count * DAYS_PER_MONTH * day)
            name, tolerance = f"{month_count}mo", 4 * day
        elif day_count and abs(ticks - day_count * day) <= day // 24:
            ticks, tolerance = day_count * day, day if day_count >= 7 else day // 24
            is_business = day_count == 1 and _excludes_weekends(local_times // day)
            name = BUSINESS_DAY if is_business else f"{day_count}d"
        else:
            length = ticks * NANOSECONDS[keys.time_unit]
            unit = next(unit for unit, size in NANOSECONDS.items() if length % size == 0)
            name = f"{length // NANOSECONDS[unit]}{unit}"
    regular_fraction = (np.abs(intervals - ticks) <= tolerance).mean()
    return Frequency(name, ticks, bool(regular_fraction >= MIN_REGULAR_FRACTION))


def _excludes_weekends(days: np.ndarray) -> bool:
    weekend_fraction = 1 - np.is_busday(days.astype("M8[D]")).mean()
    return bool(np.ptp(days) >= 7 and weekend_fraction <= MAX_WEEKEND_FRACTION)


def add_periods(times: np.ndarray, count: Any, frequency: str, keys: "Keys") -> np.ndarray:
    """Return the start of the period `count` after each time's own.

    Periods of days start at local midnight, and periods of months on the first of a month.
    """
    months = MONTHS.fullmatch(frequency)
    if not months and frequency != BUSINESS_DAY and to_nanoseconds(frequency) % NANOSECONDS["d"]:
        return times + count * keys.to_time_units(frequency)
    day = keys.to_time_units("1d")
    dates = (keys.convert_to_local(times) // day).astype("M8[D]")
    count = np.asarray(count, np.int64)
    if months:
        dates = (dates.astype("M8[M]") + (count * int(months[1])).astype("m8[M]")).astype("M8[D]")
    elif frequency == BUSINESS_DAY:
        dates = np.maximum(np.busday_offset(dates, count, roll="backward"), dates)
    else:
        dates = dates + (count * (keys.to_time_units(frequency) // day)).astype("m8[D]")
    # A zero count must not move a time back to its midnight.
    return np.maximum(keys.convert_to_utc(dates.view(np.int64) * day), times)
