"""Compute when side table rows become known, identically for training and serving."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from walkfold.competitions.config import SideTableConfig
from walkfold_features import Keys
from walkfold_features.frames.temporal import add_periods, build_local_clock

if TYPE_CHECKING:
    import polars as pl

KNOWN_AT = "known_at"
MICROSECONDS_PER_DAY = 86_400_000_000


def get_leading_time_column(keys: Keys) -> tuple[str, int]:
    """Return the first time column and the time that one unit of it spans."""
    return (keys.time, 1) if isinstance(keys.time, str) else next(iter(keys.time.items()))


def add_known_at(rows: pl.DataFrame, table: SideTableConfig, keys: Keys) -> pl.DataFrame:
    """Return `rows` with a `known_at` column, computed from their own columns."""
    import polars as pl

    rows = convert_time_zone(rows, table, keys)
    if table.known_at or KNOWN_AT in rows.columns:
        known_at = _read_column_times(rows, table.known_at or KNOWN_AT, keys)
    elif table.delay:
        # The days of a naive table start at midnight in its own zone.
        zone = keys.time_zone and (table.time_zone or keys.time_zone)
        known_at = _add_delay(rows, table, replace(keys, time_zone=zone) if zone else keys)
    else:
        known_at = keys.read_times(rows)
    return rows.with_columns(pl.Series(KNOWN_AT, known_at.astype(np.int64)))


def get_timing_column(rows: pl.DataFrame, table: SideTableConfig, keys: Keys) -> str | None:
    """Return the column whose times determine when the table's rows become known, if any."""
    if table.known_at or KNOWN_AT in rows.columns:
        return table.known_at or KNOWN_AT
    return None if table.known_with else keys.time_columns[0]


def convert_time_zone(
    rows: pl.DataFrame, table: SideTableConfig, keys: Keys, *, inverse: bool = False
) -> pl.DataFrame:
    """Convert the timing column to the clock of the training rows, or back with `inverse`.

    That clock is UTC if `keys` has a time zone, and else local time in `table.time_zone`.
    """
    import polars as pl

    if not table.time_zone or (name := get_timing_column(rows, table, keys)) is None:
        return rows
    column, unit = rows[name], keys.time_unit
    if not column.dtype.is_numeric():
        unit = "ns" if unit == "ns" else "us"
    clock = build_local_clock(table.time_zone, unit)
    times = Keys(name, time_unit=unit).read_times(rows)
    is_local = bool(keys.time_zone) != inverse
    times = clock.convert_to_utc(times, latest=True) if is_local else clock.convert_to_local(times)
    converted = times if column.dtype.is_numeric() else times.view(f"M8[{unit}]")
    return rows.with_columns(pl.Series(name, converted))


def add_known_at_to_file(
    rows: pl.DataFrame, table: SideTableConfig, training: pl.LazyFrame, keys: Keys
) -> pl.DataFrame:
    """Like `add_known_at`, but resolve `table.known_with` against the `training` rows."""
    import polars as pl

    if not (column := table.known_with) or KNOWN_AT in rows.columns:
        return add_known_at(rows, table, keys)
    steps = training.select(list({*keys.time_columns, column})).unique().collect(engine="streaming")
    starts = steps.select(pl.col(column).cast(rows[column].dtype), known_at=keys.read_times(steps))
    return rows.join(starts.group_by(column).min(), on=column, maintain_order="left")


def get_revealed_columns(table: SideTableConfig, keys: Keys) -> list[str]:
    """Return the training columns that a revealed `table` is built from."""
    delay = [table.delay_column] if table.delay_column else []
    return list(dict.fromkeys([*keys.columns, *table.columns, *delay])) if table.columns else []


def concat_tables(*batches: Mapping[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
    """Concatenate each table's rows across `batches`, in order."""
    import polars as pl

    names = dict.fromkeys(name for batch in batches for name in batch)
    return {
        name: pl.concat([batch[name] for batch in batches if name in batch], how="diagonal_relaxed")
        for name in names
    }


class DelayedTableBuffer:
    """Buffers side table rows until their `known_at` time."""

    def __init__(
        self,
        declared: Mapping[str, SideTableConfig],
        keys: Keys,
        file_tables: Mapping[str, pl.DataFrame],
    ) -> None:
        self._keys = keys
        self._revealed_tables = {name: table for name, table in declared.items() if table.columns}
        self._pending = {
            name: rows.sort(KNOWN_AT, maintain_order=True) for name, rows in file_tables.items()
        }

    def get_required_columns(self, columns: Iterable[str]) -> list[str]:
        """Return the keys, `columns`, and the columns that `add_rows` reads."""
        revealed = (get_revealed_columns(t, self._keys) for t in self._revealed_tables.values())
        return list(dict.fromkeys(chain(self._keys.columns, columns, *revealed)))

    def add_rows(self, training: pl.DataFrame) -> None:
        """Buffer the revealed columns of the `training` rows."""
        import polars as pl

        for name, table in self._revealed_tables.items():
            columns = get_revealed_columns(table, self._keys)
            rows = add_known_at(training.select(columns), table, self._keys)
            rows = pl.concat([self._pending.get(name, rows.clear()), rows], how="vertical_relaxed")
            self._pending[name] = rows.sort(KNOWN_AT, maintain_order=True)

    def get_next_release_times(self) -> list[int]:
        """Return the earliest `known_at` of each table that has buffered rows."""
        return [rows[KNOWN_AT][0] for rows in self._pending.values() if len(rows)]

    def release_rows(self, time: int) -> dict[str, pl.DataFrame]:
        """Remove and return the rows that are known at `time`."""
        released = {}
        for name, rows in self._pending.items():
            count = int(rows[KNOWN_AT].search_sorted(time, side="right"))
            released[name], self._pending[name] = rows[:count], rows[count:]
        return released


def _add_delay(rows: pl.DataFrame, table: SideTableConfig, keys: Keys) -> np.ndarray:
    if table.delay_is_duration:
        return keys.add_duration(keys.read_times(rows), str(table.delay))
    delay = rows[table.delay].to_numpy() if isinstance(table.delay, str) else table.delay
    if table.frequency:
        return add_periods(keys.read_times(rows), delay, table.frequency, keys)
    column, period = get_leading_time_column(keys)
    if not table.period:
        return (_read_column_times(rows, column, keys) // period + delay) * period
    times, period = keys.read_times(rows), keys.to_time_units(table.period)
    if clock := keys.get_duration_clock(table.period):
        return clock.convert_to_utc((clock.convert_to_local(times) // period + delay) * period)
    return (times // period + delay) * period


def _read_column_times(rows: pl.DataFrame, column: str, keys: Keys) -> np.ndarray:
    """Return `column` in the time units of `keys`, whose time may span several columns."""
    leading, stride = get_leading_time_column(keys)
    if column == leading and stride > 1:
        return Keys({column: stride}).read_times(rows)
    if stride > 1 and not keys.time_unit and not rows[column].dtype.is_numeric():
        # The stride is the time units per day. Round up, so that no row is known early.
        microseconds = Keys(column, time_unit="us").read_times(rows)
        days, remainder = np.divmod(microseconds, MICROSECONDS_PER_DAY)
        time_of_day = np.ceil(remainder * float(stride) / MICROSECONDS_PER_DAY)
        return days * stride + time_of_day.astype(np.int64)
    return Keys(column, time_unit=keys.time_unit).read_times(rows)
