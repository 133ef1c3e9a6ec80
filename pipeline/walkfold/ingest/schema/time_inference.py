"""Infers the data's time zone, and each side table's frequency, delay and time zone.

A setting is filled in only where it changes a result, so that other runs keep their identity.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from zoneinfo import available_timezones

import numpy as np
import polars as pl
import pyarrow as pa

from walkfold.competitions import SideTableConfig
from walkfold.competitions.side_tables import KNOWN_AT, add_known_at, get_timing_column
from walkfold.ingest.schema import dates
from walkfold.ingest.source import Source, sample_rows
from walkfold_features import Keys, WalkfoldError
from walkfold_features.frames.temporal import (
    BUSINESS_DAY,
    FIXED_OFFSET,
    MONTHS,
    UTC,
    Frequency,
    format_offset,
    get_offset_seconds,
    infer_frequency,
    parse_time_zone,
)

ZONE_PREFIX = "time_zone:"
"""`Source.inferred_options` maps this prefix and a column's name to the column's zone."""
PREFERRED_ZONES = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
    *("Europe/London", "Europe/Berlin", "Europe/Helsinki", "Australia/Sydney", "Pacific/Auckland"),
)
_ABBREVIATIONS = "|".join(dates.UTC_OFFSET_HOURS)
_SUFFIX = rf":[0-9.]+(?: ?[AP]M)? ?((?:GMT|UTC)?[-+][0-9:]+|Z|{_ABBREVIATIONS})$"
SAMPLE_ROW_COUNT = 500_000
MONTH_END_DAY = 25
"""Monthly times on or after this day of the month label the end of their period."""


def has_zone_suffix(value: str) -> bool:
    return re.search(_SUFFIX, value) is not None


def infer_time_zone(blocks: Iterable[pl.Series], date_order: str | None) -> str:
    """Return a zone that matches the UTC offsets of text times, or UTC if none does."""
    samples: dict[int, int] = {}
    for text in blocks:
        rows = pl.DataFrame({"text": text, "suffix": text.str.extract(_SUFFIX)}).drop_nulls()
        run_id = pl.col("suffix").rle_id()
        rows = sample_rows(rows.filter(run_id.is_first_distinct() | run_id.is_last_distinct()))
        instants = dates.to_datetimes(rows["text"], date_order, "ns").dt.epoch("s")
        for instant, suffix in zip(instants, rows["suffix"], strict=True):
            if instant is not None:
                samples[instant] = _parse_suffix(suffix)
    if len(offsets := set(samples.values())) <= 1:
        return format_offset(max(offsets, default=0))
    return next((name for name in _list_zones() if _matches_offsets(name, samples)), UTC)


def collect_time_zones(sources: Sequence[Source]) -> dict[str, str]:
    """Return the inferred options of the zoned columns. Conflicting zones resolve to UTC."""
    zones: dict[str, set[str]] = {}
    for source in sources:
        options = {
            k: zone for k, zone in source.inferred_options.items() if k.startswith(ZONE_PREFIX)
        }
        for name, dtype in zip(source.sample.columns, source.sample.dtypes, strict=True):
            if zone := getattr(dtype, "time_zone", None):
                options[ZONE_PREFIX + name] = zone
        for key, zone in options.items():
            zones.setdefault(key.casefold(), set()).add(zone)
    return {key: _select_zone(names) for key, names in zones.items()}


def get_column_zone(options: Mapping[str, str], column: str) -> str | None:
    return options.get((ZONE_PREFIX + column).casefold())


def format_fixed_offsets(batch: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    """Convert timestamps with a fixed offset to ISO text, as polars has no type for them."""
    for index, dtype in enumerate(batch.schema.types):
        if (zone := getattr(dtype, "tz", None)) and FIXED_OFFSET.fullmatch(zone):
            instants = pl.Series(batch.column(index).cast(pa.timestamp(dtype.unit)))
            offset = pl.duration(seconds=get_offset_seconds(parse_time_zone(zone), 0))
            text = pl.select((instants + offset).dt.to_string(f"%Y-%m-%dT%H:%M:%S%.f{zone}"))
            batch = batch.set_column(index, batch.schema.names[index], text.to_series().to_arrow())
    return batch


@dataclass(frozen=True)
class TimeInference:
    keys: Keys
    """The keys of the rows, without a time zone."""
    rows: pl.LazyFrame
    inferred_options: Mapping[str, str]
    declared_zone: str | None
    read_test_times: Callable[[], np.ndarray]
    """Returns the test file's times that follow the training rows."""

    @cached_property
    def _detected_zone(self) -> str | None:
        return get_column_zone(self.inferred_options, self.keys.time_columns[0])

    @cached_property
    def _rows_are_naive(self) -> bool:
        dtype = self.rows.collect_schema()[self.keys.time_columns[0]]
        return dtype.is_temporal() and not self._detected_zone

    @cached_property
    def zoned_keys(self) -> Keys:
        """Naive rows already hold local times, so their keys have no time zone."""
        if self.declared_zone and self.keys.time_unit is None:
            raise WalkfoldError(
                f"data.time_zone = {self.declared_zone!r} requires datetimes or a time unit, but "
                f"{self.keys.time_columns[0]!r} has neither. Set data.time_unit."
            )
        zone = self.declared_zone or (None if self._detected_zone == UTC else self._detected_zone)
        return replace(self.keys, time_zone=None if self._rows_are_naive else zone)

    @cached_property
    def _frequency(self) -> Frequency | None:
        sample = self.rows.select(self.keys.columns).head(SAMPLE_ROW_COUNT).collect()
        return _infer_frame_frequency(sample, self.zoned_keys)

    def get_table_keys(self, table: SideTableConfig) -> Keys:
        """Return keys that tell `convert_time_zone` whether the rows are naive."""
        keys = self.zoned_keys
        needs_zone = table.time_zone and not self._rows_are_naive and not keys.time_zone
        return replace(keys, time_zone=UTC) if needs_zone else keys

    def resolve_revealed_table(self, table: SideTableConfig) -> SideTableConfig:
        return _set_delay_frequency(replace(table, time_zone=None), self._frequency, self.keys)

    def resolve_file_table(
        self, name: str, table: SideTableConfig, side: pl.DataFrame, options: Mapping[str, str]
    ) -> SideTableConfig:
        """`side` holds the table's rows, and `options` are its inferred options."""
        column = get_timing_column(side, table, self.keys)
        if column is None or not side.height:
            return replace(table, time_zone=None)
        table_zone = get_column_zone(options, column)
        table = replace(table, time_zone=self._resolve_zone(name, table, side[column], table_zone))
        if table.known_at or column == KNOWN_AT or not isinstance(self.keys.time, str):
            return table
        keys = self.get_table_keys(table)
        # The frequency is measured in the table's own zone, where its days start.
        zone = table_zone if side[column].dtype.is_temporal() else keys.time_zone
        local_keys = replace(keys, time_zone=zone)
        frequency = _infer_frame_frequency(side, local_keys)
        if not (frequency and frequency.is_regular):
            frequency = _infer_date_resolution(side, local_keys)
        if not (frequency and self._frequency and frequency.ticks > self._frequency.ticks):
            return _set_delay_frequency(table, self._frequency, keys)
        if table.delay:
            return _set_delay_frequency(table, frequency, keys)
        delayed = _delay_by_one_period(table, frequency, side, local_keys)
        if table_zone and table_zone != (table.time_zone or keys.time_zone or UTC):
            delayed = _delay_by_duration(delayed)
        return table if self._covers_test_times(side, table, delayed, keys) else delayed

    def _resolve_zone(
        self, name: str, table: SideTableConfig, times: pl.Series, table_zone: str | None
    ) -> str | None:
        """Return the zone of the naive times if only one of the table and the rows is naive."""
        zone = table.time_zone or self.declared_zone
        table_is_naive = times.dtype.is_temporal() and not table_zone
        if table_is_naive and self._rows_are_naive and zone != (self.declared_zone or zone):
            raise WalkfoldError(
                f"The side table {name!r} has naive times in {zone!r}, and the rows in "
                f"{self.declared_zone!r}. Add UTC offsets to one of them, or convert it."
            )
        if table_is_naive == self._rows_are_naive:
            return None
        if zone is None and (table_zone or self._detected_zone):
            zoned, naive = ("table", "rows") if table_zone else ("rows", "table")
            raise WalkfoldError(
                f"The side table {name!r} cannot be aligned with the rows: times have a time zone "
                f"in the {zoned} ({table_zone or self._detected_zone}) and none in the {naive}. "
                f'Set time_zone, such as "America/New_York", under [data.tables.{name}] to the '
                f"zone of the {naive}."
            )
        return zone if self.keys.time_unit not in (None, "d") else None

    def _covers_test_times(
        self, side: pl.DataFrame, table: SideTableConfig, delayed: SideTableConfig, keys: Keys
    ) -> bool:
        """Return whether every test time lies in one of the table's periods."""
        if not len(test_times := self.read_test_times()):
            return False
        starts, ends = (
            np.sort(add_known_at(side, config, keys)[KNOWN_AT].to_numpy())
            for config in (table, delayed)
        )
        return bool(starts[0] <= test_times.min() and test_times.max() < ends[-1])


def _parse_suffix(suffix: str) -> int:
    """Return the UTC offset in seconds."""
    if not (match := re.search(r"([-+])(\d\d?):?(\d\d)?", suffix)):
        return 3600 * dates.UTC_OFFSET_HOURS.get(suffix, 0)
    return int(f"{match[1]}1") * (3600 * int(match[2]) + 60 * int(match[3] or 0))


def _list_zones() -> Iterable[str]:
    yield from PREFERRED_ZONES
    yield from sorted(name for name in available_timezones() if "/" in name)


def _matches_offsets(name: str, samples: Mapping[int, int]) -> bool:
    with suppress(WalkfoldError):
        zone = parse_time_zone(name)
        return all(get_offset_seconds(zone, time) == offset for time, offset in samples.items())
    return False


def _select_zone(names: set[str]) -> str:
    # A short file shows only one of its zone's offsets.
    names = {name for name in names if not FIXED_OFFSET.fullmatch(name)} or names
    return next(iter(names)) if len(names) == 1 else UTC


def _infer_frame_frequency(frame: pl.DataFrame, keys: Keys) -> Frequency | None:
    frame = frame.drop_nulls(keys.time_columns)
    id_columns = [name for name in keys.asset_columns if name in frame.columns]
    series_ids = frame[id_columns].hash_rows().to_numpy() if id_columns else np.zeros(len(frame))
    return infer_frequency(keys.read_times(frame), series_ids, keys)


def _infer_date_resolution(side: pl.DataFrame, keys: Keys) -> Frequency | None:
    """Return a daily frequency for irregular times that are all local midnights."""
    if keys.time_unit is None:
        return None
    day = keys.to_time_units("1d")
    is_daily = not (keys.convert_to_local(keys.read_times(side)) % day).any()
    return Frequency("1d", day, is_regular=False) if is_daily else None


def _set_delay_frequency(
    table: SideTableConfig, frequency: Frequency | None, keys: Keys
) -> SideTableConfig:
    """Set the frequency that an integer delay counts, unless one time unit already equals it."""
    if table.frequency or table.period or not table.delay or table.delay_is_duration:
        return table
    if not (frequency and frequency.name and isinstance(keys.time, str)):
        return table
    is_one_unit = frequency.ticks == 1 and frequency.name != BUSINESS_DAY
    return table if is_one_unit else replace(table, frequency=frequency.name)


def _delay_by_one_period(
    table: SideTableConfig, frequency: Frequency, side: pl.DataFrame, keys: Keys
) -> SideTableConfig:
    if table.frequency:
        return replace(table, delay=1)
    if not frequency.name:
        return replace(table, delay=frequency.ticks)
    if months := MONTHS.fullmatch(frequency.name):
        days = keys.convert_to_local(keys.read_times(side)) // keys.to_time_units("1d")
        labels_end = (pl.Series(days.astype("M8[D]")).dt.day() >= MONTH_END_DAY).all()
        return replace(table, delay=1 if labels_end else int(months[1]), frequency="1mo")
    name = "1d" if frequency.name == BUSINESS_DAY else frequency.name
    return replace(table, delay=1, frequency=name)


def _delay_by_duration(table: SideTableConfig) -> SideTableConfig:
    """For a table whose days start at another instant than those of the rows."""
    if table.frequency == "1mo":
        return replace(table, delay=f"{31 * int(table.delay)}d", frequency=None)
    return replace(table, delay=str(table.frequency), frequency=None)
