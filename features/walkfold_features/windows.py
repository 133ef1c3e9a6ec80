"""Window lengths in rows, shared time steps or elapsed time."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, SupportsIndex

from walkfold_features.errors import WalkfoldError

MAX_WINDOW = 10_000_000
"""The maximum window length in rows or steps."""

NANOSECONDS = {
    "w": 7 * 86_400 * 10**9,
    "d": 86_400 * 10**9,
    "h": 3_600 * 10**9,
    "m": 60 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}
MAX_DURATION = 36_525 * NANOSECONDS["d"]
_DURATION_PART = re.compile(r"(\d{1,20})(ns|us|ms|[smhdw])")


@dataclass(frozen=True)
class Steps:
    """A number of the time steps that all assets share. A step an asset missed is missing."""

    count: int

    def __repr__(self) -> str:
        return f"Steps({self.count!r})"


Window = int | Steps | str | timedelta


class Warmup(NamedTuple):
    """The lookback of an expression, in each unit that its windows use."""

    rows: int = 0
    steps: int = 0
    elapsed: timedelta = timedelta(0)


def is_duration(text: str) -> bool:
    return bool(text) and not _DURATION_PART.sub("", text)


def to_nanoseconds(duration: str | timedelta) -> int:
    """Return the length of a timedelta, or of text such as "90s" or "1d12h"."""
    if isinstance(duration, timedelta):
        nanoseconds = getattr(duration, "nanoseconds", 0)  # Only pandas.Timedelta has them.
        return duration // timedelta(microseconds=1) * 1000 + nanoseconds
    if isinstance(duration, str) and duration[:1] == "-" and duration[1:2].isdigit():
        return -to_nanoseconds(duration[1:])
    if not isinstance(duration, str) or not is_duration(duration):
        raise WalkfoldError(
            f"A duration is whole numbers with units among {', '.join(NANOSECONDS)}, "
            f"not {duration!r}. Write it like '90s', '4h' or '1d12h'."
        )
    return sum(int(count) * NANOSECONDS[unit] for count, unit in _DURATION_PART.findall(duration))


def normalize_window(window: object, min_length: int = 1) -> int | Steps | str:
    """Return the canonical form of `window`, so that equal windows are computed once."""
    if isinstance(window, str | timedelta):
        length = _validate_length(
            to_nanoseconds(window), window, min_length, MAX_DURATION, "100 years"
        )
        unit = next(unit for unit, size in NANOSECONDS.items() if length % size == 0)
        return f"{length // NANOSECONDS[unit]}{unit}"
    count = window.count if isinstance(window, Steps) else window
    if isinstance(count, bool) or not isinstance(count, SupportsIndex):
        raise WalkfoldError(
            f"A window is a whole number of rows, Steps(n) or a duration, not {window!r}. "
            "Write it like 15, Steps(15) or '4h'."
        )
    limit = f"{MAX_WINDOW:,} rows or steps"
    length = _validate_length(int(count), window, min_length, MAX_WINDOW, limit)
    return Steps(length) if isinstance(window, Steps) else length


def get_max_row_count(window: int | Steps | str) -> int | None:
    """Return the maximum rows in `window`, or None if that depends on the data."""
    if isinstance(window, str):
        return None
    return window.count if isinstance(window, Steps) else window


def _validate_length(
    length: int, window: object, min_length: int, max_length: int, limit: str
) -> int:
    if length < 0:
        raise WalkfoldError(
            f"Features cannot look ahead, so a window or shift cannot be negative: got "
            f"{window!r}. Use a positive one, and declare what looks ahead as the target."
        )
    if length < min_length:
        raise WalkfoldError(f"A window cannot be empty: got {window!r}. Use a longer one.")
    if length > max_length:
        raise WalkfoldError(
            f"A window spans at most {limit}: got {window!r}. "
            "Use a shorter one, or a cumulative or exponentially weighted operator."
        )
    return length
