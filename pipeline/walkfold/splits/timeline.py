"""The time steps of a dataset, and the parsing and formatting of times."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property

import numpy as np
from dateutil.parser import isoparse

from walkfold.competitions.side_tables import get_leading_time_column
from walkfold.config.settings import Moment, Span
from walkfold.core.column_names import DATE_NAMES, normalize_name
from walkfold_features import Keys, WalkfoldError
from walkfold_features.windows import NANOSECONDS

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Timeline:
    keys: Keys
    times: np.ndarray
    """The time of each step, ascending."""
    known_at: np.ndarray
    """When each step's labels become known."""

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def target_end_steps(self) -> np.ndarray:
        """For each step, the last step that its labels depend on."""
        return self.times.searchsorted(self.known_at, "right") - 1

    @cached_property
    def horizon_steps(self) -> int:
        return int(np.median(self.target_end_steps - np.arange(len(self))))

    def find_step(self, moment: Moment) -> int:
        """Return the first step at or after `moment`."""
        return int(self.times.searchsorted(parse_time(moment, self.keys)))

    def offset_step(self, step: int, span: Span, direction: int) -> int:
        """Return the farthest step within `span` before (-1) or after (+1) `step`."""
        if not isinstance(span, str):
            return step + direction * span
        time = self.keys.add_duration(self.times[step], span, direction)
        if direction < 0:
            return int(self.times.searchsorted(time))
        return int(self.times.searchsorted(time, "right")) - 1


def parse_time(moment: Moment, keys: Keys, *, as_end: bool = False) -> int:
    """Return a packed time. With `as_end`, it is the last one for a leading column's value."""
    if isinstance(moment, str) and moment.lstrip("-").isdigit():
        moment = int(moment)
    if isinstance(moment, int | np.integer):
        _, stride = get_leading_time_column(keys)
        return int(moment) * stride + (stride - 1) * as_end
    if not has_calendar(keys):
        raise WalkfoldError(
            f"The time column holds plain numbers, so {str(moment)!r} cannot be placed in it. "
            "Give one of its values, or declare data.time_unit."
        )
    try:
        instant = isoparse(str(moment))
    except ValueError:
        raise WalkfoldError(
            f"{moment!r} is not a time. Write it like 2021-03-12 or 2021-03-12T14:30, or give a "
            "value of the time column."
        ) from None
    elapsed = instant.replace(tzinfo=instant.tzinfo or UTC) - EPOCH
    time = elapsed // timedelta(microseconds=1) * 1000 // NANOSECONDS[str(keys.time_unit)]
    return time if instant.tzinfo else int(keys.convert_to_utc(time))


def parse_cutoff_time(until: Moment | None, keys: Keys) -> int | None:
    return None if until is None else parse_time(until, keys, as_end=True)


def format_time(time: int, keys: Keys) -> str:
    if not has_calendar(keys):
        return (
            str(time) if isinstance(keys.time, str) else _format_packed_time(int(time), keys.time)
        )
    seconds = int(keys.convert_to_local(time)) * NANOSECONDS[str(keys.time_unit)] // 10**9
    return f"{EPOCH + timedelta(seconds=seconds):%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")


def _format_packed_time(time: int, strides: Mapping[str, int]) -> str:
    parts = []
    for name, stride in sorted(strides.items(), key=lambda column: -column[1]):
        value, time = divmod(time, stride)
        parts.append(f"{name} {value}")
    return ", ".join(parts)


def has_calendar(keys: Keys) -> bool:
    """Return whether times are dates. A day index has a unit too, but no calendar position."""
    is_dated = (
        isinstance(keys.time, str) or normalize_name(get_leading_time_column(keys)[0]) in DATE_NAMES
    )
    return keys.time_unit is not None and is_dated
