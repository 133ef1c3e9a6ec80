"""Statistics of a sorted table: its size, time span, gaps and missing values."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, Self

import numpy as np
import polars as pl

from walkfold.competitions.side_tables import get_leading_time_column
from walkfold.ingest.schema.dates import UNITS_PER_SECOND
from walkfold_features import Keys

MAX_COLUMNS_SHOWN = 5
GAP_FACTOR = 1.5
"""An interval longer than this multiple of the median interval is a gap."""
STEP_SAMPLE_SIZE = 100_000
STORED_KEYS = (
    *("rows", "assets", "steps", "first_time", "last_time", "time_unit", "usual_step", "gaps"),
    *("longest_gap", "missing", "infinite", "duplicates", "conflicts", "notes"),
)
"""The stored key of each field of `Summary` before `counted_by`, which older files lack."""


@dataclass(frozen=True)
class Summary:
    """Times and durations are integers in `time_unit`, or ordinal where that is None."""

    rows: int
    assets: int
    steps: int
    first_time: int
    last_time: int
    time_unit: str | None
    usual_step: int
    gaps: int
    longest_gap: int
    missing: dict[str, int] = field(default_factory=dict)
    """The count of nulls and NaNs, for the columns that have any."""
    infinite: dict[str, int] = field(default_factory=dict)
    duplicates: int = 0
    """Rows dropped because they agreed with another row of the same key."""
    conflicts: int = 0
    """Rows that disagreed with another and were dropped by the `duplicates` setting."""
    notes: list[str] = field(default_factory=list)
    counted_by: tuple[str, int] | None = None
    """The leading column and stride of a composite time, unless that time is a datetime."""

    @property
    def absent_rows(self) -> int:
        """The number of (time step, asset) pairs without a row."""
        return self.steps * self.assets - self.rows

    @property
    def span(self) -> str:
        if self.counted_by:
            name, stride = self.counted_by
            return f"{name} {self.first_time // stride} to {self.last_time // stride}"
        return f"{self._format_time(self.first_time)} to {self._format_time(self.last_time)}"

    def to_dict(self) -> dict[str, Any]:
        return dict(zip((*STORED_KEYS, "counted_by"), astuple(self), strict=True))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        values = [stored[key] for key in STORED_KEYS]
        return replace(cls(*values), counted_by=tuple(stored.get("counted_by") or ()) or None)

    def __str__(self) -> str:
        steps, gaps = _format_count(self.steps, "time step"), f"Gaps: {self.gaps:,}"
        if self.usual_step:
            steps += f", usually {self._format_duration(self.usual_step)} apart"
        if self.gaps:
            gaps += f", the longest {self._format_duration(self.longest_gap)}"
        if self.absent_rows:
            gaps += f"; {_format_count(self.absent_rows, 'row')} absent at other steps"
        size = f"{_format_count(self.rows, 'row')}, {_format_count(self.assets, 'asset')}"
        lines = [f"{size}, {self.span}", steps, gaps]
        lines.append(f"Missing values: {_format_column_counts(self.missing)}")
        lines.append(f"Infinite values: {_format_column_counts(self.infinite)}")
        if self.duplicates:
            lines.append(f"Duplicates collapsed: {self.duplicates:,}")
        if self.conflicts:
            lines.append(f"Conflicting duplicates dropped: {self.conflicts:,}")
        return "\n".join([*lines, *self.notes])

    def _format_time(self, time: int) -> str:
        if self.time_unit:
            with suppress(OverflowError):  # The declared unit does not match the values.
                instant = datetime(1970, 1, 1) + _to_timedelta(time, self.time_unit)
                return str(instant).removesuffix(" 00:00:00")
        return str(time)

    def _format_duration(self, ticks: int) -> str:
        if not self.time_unit:
            return f"{ticks:,}"
        return str(_to_timedelta(ticks, self.time_unit)).removesuffix(", 0:00:00")


class IngestStats:
    """Accumulates a `Summary` from sorted blocks."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.row_count = self.step_count = self.gap_count = 0
        self.first_time = self.last_time = self.median_interval = self.longest_gap = 0
        self.counted_by: tuple[str, int] | None = None
        self.assets: set[tuple[Any, ...]] = set()
        self.missing, self.infinite = Counter[str](), Counter[str]()
        self._pending_steps: list[np.ndarray] = []

    def record_block(self, block: pl.DataFrame) -> pl.DataFrame:
        self._record_times(block)
        self.row_count += block.height
        if self.keys.asset_columns:
            self.assets.update(block[list(self.keys.asset_columns)].unique().iter_rows())
        self.missing.update(block.null_count().row(0, named=True))
        for column in block:
            # A sum is finite only if all of its terms are.
            if column.dtype.is_float() and not math.isfinite(column.sum()):
                self.missing[column.name] += int(column.is_nan().sum())
                self.infinite[column.name] += int(column.is_infinite().sum())
        return block

    def build_summary(self, duplicates: int, conflicts: int, notes: Iterable[str]) -> Summary:
        self._count_gaps()
        return Summary(
            rows=self.row_count,
            assets=len(self.assets) or 1,
            steps=self.step_count,
            first_time=self.first_time,
            last_time=self.last_time,
            time_unit=self.keys.time_unit,
            usual_step=self.median_interval,
            gaps=self.gap_count,
            longest_gap=self.longest_gap,
            missing=dict(+self.missing),
            infinite=dict(+self.infinite),
            duplicates=duplicates,
            conflicts=conflicts,
            notes=sorted(notes),
            counted_by=self.counted_by,
        )

    def _record_times(self, block: pl.DataFrame) -> None:
        times = self.keys.read_times(block)
        if not self.row_count:
            self.first_time = self.last_time = int(times[0])
            self.step_count, self._pending_steps = 1, [times[:1]]
            name, stride = get_leading_time_column(self.keys)
            is_datetime = self.keys.time_unit and block[name].dtype.is_temporal()
            self.counted_by = None if stride == 1 or is_datetime else (name, stride)
        steps = times[np.diff(times, prepend=self.last_time) > 0]
        self._pending_steps.append(steps)
        self.step_count, self.last_time = self.step_count + len(steps), int(times[-1])
        if self.step_count >= STEP_SAMPLE_SIZE:
            self._count_gaps()

    def _count_gaps(self) -> None:
        steps = np.concatenate(self._pending_steps)
        intervals, self._pending_steps = np.diff(steps), [steps[-1:]]
        if not len(intervals):
            return
        sample = intervals[: STEP_SAMPLE_SIZE - 1]
        self.median_interval = self.median_interval or int(np.quantile(sample, 0.5, method="lower"))
        is_gap = intervals > GAP_FACTOR * self.median_interval
        if self.counted_by:  # The interval between consecutive numbered days is not a gap.
            is_gap &= np.diff(steps // self.counted_by[1]) != 1
        self.gap_count += int(np.count_nonzero(is_gap))
        self.longest_gap = int(intervals[is_gap].max(initial=self.longest_gap))


def _to_timedelta(ticks: int, unit: str) -> timedelta:
    if unit == "d":
        return timedelta(days=ticks)
    return timedelta(microseconds=ticks * 10**6 // UNITS_PER_SECOND[unit])


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_column_counts(counts: dict[str, int]) -> str:
    largest = Counter(counts).most_common(MAX_COLUMNS_SHOWN)
    text = ", ".join(f"{name} {count:,}" for name, count in largest) or "none"
    omitted_count = len(counts) - len(largest)
    return f"{text} and {_format_count(omitted_count, 'more column')}" if omitted_count else text
