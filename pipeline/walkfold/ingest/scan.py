"""Scans any number of files and directories, or a frame, as one typed lazy table."""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from walkfold.config.read_options import DEFAULT_READ_OPTIONS, Notes, Reading, format_read_option
from walkfold.core.column_names import (
    is_identifier_name,
    is_time_name,
    match_column,
    normalize_name,
)
from walkfold.ingest.blocks import await_blocks_at_exit
from walkfold.ingest.columnar import FRAME_PATH, READERS, ColumnarFile, read_frame
from walkfold.ingest.csv.reader import TextFile
from walkfold.ingest.discovery import add_asset_column, add_partition_columns, list_files
from walkfold.ingest.reshape import combine_date_and_time, unpivot_source
from walkfold.ingest.schema.converters import DATE_DTYPES
from walkfold.ingest.schema.dates import UNITS_PER_SECOND, convert_epoch_unit, infer_epoch_units
from walkfold.ingest.schema.keys import TimeSpec, find_time_columns
from walkfold.ingest.schema.time_inference import collect_time_zones
from walkfold.ingest.source import FILE_INDEX_COLUMN, Source, translate_read_errors
from walkfold_features.errors import WalkfoldError

UNSUPPORTED_SUFFIX = re.compile(r"(?i)\.(xlsx?|ods|jsonl?|pkl|pickle|h5|hdf5)")
GROUP_BYTES = 1 << 23
"""Small files with equal schemas are opened in groups of this size, to share the overhead."""
MAX_CACHED_BYTES = 1 << 28
"""The limit on data kept from opening files. Files beyond it are reopened when read."""
type DataFile = TextFile | ColumnarFile
type TableInput = Sequence[Path] | pl.DataFrame


def scan_table(
    inputs: TableInput,
    reading: Reading = DEFAULT_READ_OPTIONS,
    *,
    time: TimeSpec = None,
    asset: str | None = None,
    notes: Notes | None = None,
    inferred_options: dict[str, str] | None = None,
) -> pl.LazyFrame:
    """Scan files, partitioned directories or one file per asset as one table, block by block.

    `time` and `asset` name those columns. `notes` receives a message for each conversion or
    omission, some only once the rows are read. `inferred_options` receives those of the sources.
    """
    notes = set() if notes is None else notes
    if isinstance(inputs, pl.DataFrame):
        files: dict[Path, dict[str, str]] = {FRAME_PATH: {}}
        file = ColumnarFile(FRAME_PATH, partial(read_frame, inputs), reading, notes)
        opened = iter([file.open_source()])
    else:
        files = list_files(inputs, notes)
        opened = _open_sources(files, reading, notes)
    sources = [_to_long_layout(source, reading, time, notes) for source in opened]
    if empty := [source.path.name for source in sources if source.sample.is_empty()]:
        notes.add(f"Files with no rows were left out: {len(empty)}, such as {empty[0]}.")
    sources = [source for source in sources if source.sample.height] or sources
    sources = add_asset_column(add_partition_columns(sources, files), reading, asset, notes)
    if inferred_options is not None:
        inferred_options.update(ChainMap(*(source.inferred_options for source in sources)))
        inferred_options.update(collect_time_zones(sources))
    return SchemaUnifier(sources, reading, notes).scan_sources()


def scan_fields(
    path: Path, reading: Reading = DEFAULT_READ_OPTIONS, asset: str | None = None
) -> pl.LazyFrame:
    """Scan a file or directory without conversion or reshaping. CSV columns stay text."""
    notes = Notes()
    files = list_files([path], notes)
    sources = [open_file(file, reading, notes).open_raw_source() for file in files]
    sources = add_asset_column(add_partition_columns(sources, files), reading, asset, notes)
    return SchemaUnifier(sources, reading, notes).scan_sources()


def open_file(path: Path, reading: Reading, notes: Notes) -> DataFile:
    if UNSUPPORTED_SUFFIX.fullmatch(path.suffix):
        raise WalkfoldError(f"{path} is not CSV, Parquet or Feather. Save it as one of those.")
    with translate_read_errors(path), path.open("rb") as file:
        reader = READERS.get(file.read(4))
    if reader is None and path.suffix.lower() in (".parquet", ".feather"):
        raise WalkfoldError(f"{path} does not start as a {path.suffix} file does. Fetch it again.")
    return ColumnarFile(path, reader, reading, notes) if reader else TextFile(path, reading, notes)


def find_finest_date_dtypes(schemas: Iterable[pl.Schema]) -> dict[str, pl.DataType]:
    """Return each date column's finest dtype, as `pl.concat` would choose the coarsest."""
    order: list[pl.DataType] = list(DATE_DTYPES.values())
    columns = [item for schema in schemas for item in schema.items() if item[1] in order]
    return dict(sorted(columns, key=lambda item: order.index(item[1])))


class SchemaUnifier:
    def __init__(self, sources: list[Source], reading: Reading, notes: Notes) -> None:
        self.sources, self.notes = sources, notes
        self.renames = _unify_column_case(sources)
        samples = list(map(_normalize_block, (source.sample for source in sources), self.renames))
        sample, finest = samples[0], {}
        if len(samples) > 1:
            self._validate_samples(samples)
            sample = pl.concat(samples, how="diagonal_relaxed")
            finest = find_finest_date_dtypes(frame.schema for frame in samples)
        self.units = _select_epoch_units(sample, reading)
        self.schema = pl.Schema(sample.schema | finest | dict.fromkeys(self.units, pl.Int64()))
        if any(frame.width < sample.width for frame in samples):
            notes.add("Columns that only some files have are missing in the others' rows.")

    def scan_sources(self) -> pl.LazyFrame:
        return register_io_source(
            lambda *query: await_blocks_at_exit(self._iter_blocks(*query)), schema=self.schema
        )

    def _iter_blocks(
        self, columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        """The polars IO source callback, which receives the projection, filter and row limit."""
        names = self.schema.names() if columns is None else columns
        required = None if columns is None else set(map(normalize_name, columns))
        for source, renames in zip(self.sources, self.renames, strict=True):
            for block in source.iter_blocks(required):
                block = self._conform_block(_normalize_block(block, renames).slice(0, limit), names)
                yield block if predicate is None else block.filter(predicate)
                if limit is not None and not (limit := limit - block.height):
                    return

    def _conform_block(self, block: pl.DataFrame, names: list[str]) -> pl.DataFrame:
        dtypes = dict(zip(block.columns, block.dtypes, strict=True))
        changed = [
            self._conform_column(block, name)
            for name in names
            if name in self.units or dtypes.get(name) != self.schema[name]
        ]
        block = block.with_columns(changed) if changed else block
        return block if block.columns == names else block[names]

    def _conform_column(self, block: pl.DataFrame, name: str) -> pl.Series:
        if name not in block:
            return pl.Series(name, dtype=self.schema[name]).extend_constant(None, block.height)
        column = block[name]
        unit = self.units.get(name)
        if unit and (converted := convert_epoch_unit(column, unit)) is not column:
            self.notes.add(f"Unix times in {name!r} were all brought to {unit}.")
            column = converted
        return column.cast(self.schema[name])

    def _validate_samples(self, samples: list[pl.DataFrame]) -> None:
        """Reject a file that lacks the first file's time column or has conflicting dtypes."""
        first, first_seen = self.sources[0].path, dict[str, tuple[str, Path]]()
        times = find_time_columns(samples[0])
        for source, sample in zip(self.sources, samples, strict=True):
            if not set(times or samples[0].columns) & set(sample.columns):
                raise WalkfoldError(
                    f"{source.path} does not share a time column with {first}. "
                    "Give only the files that belong in one table."
                )
            for column in sample:
                if is_identifier_name(column.name) or not column.count():
                    continue
                actual = _describe_dtype(column)
                expected, path = first_seen.setdefault(column.name, (actual, source.path))
                if actual != expected:
                    raise WalkfoldError(
                        f"Column {column.name!r} holds {expected} in {path} but {actual} in "
                        f"{source.path}. Make them agree, or set "
                        f"{format_read_option('text_columns')}."
                    )


def _open_sources(paths: Iterable[Path], reading: Reading, notes: Notes) -> Iterator[Source]:
    def reopen_blocks(paths: Sequence[Path], columns: Any) -> Iterator[pl.DataFrame]:
        first, *others = (open_file(path, reading, notes) for path in paths)
        return first.open_source(others).iter_blocks(columns)

    byte_count = 0
    for group in _group_files(open_file(path, reading, notes) for path in paths):
        byte_count += sum(file.byte_count for file in group)
        for source in _open_group(group):
            if byte_count >= MAX_CACHED_BYTES:
                source = replace(source, iter_blocks=partial(reopen_blocks, source.paths))
            yield source


def _group_files(files: Iterable[DataFile]) -> Iterator[list[DataFile]]:
    group: list[DataFile] = []
    byte_count = 0
    for file in files:
        if group and (byte_count > GROUP_BYTES or not group[0].is_concatenable(file)):
            yield group
            group, byte_count = [], 0
        group.append(file)
        byte_count += file.byte_count
    yield group


def _open_group(group: Sequence[DataFile]) -> list[Source]:
    """Bisect a group that fails, as each file can have its own format and line numbers."""
    if len(group) == 1:
        return [group[0].open_source()]
    with suppress(WalkfoldError):
        return [group[0].open_source(group[1:])]
    return _open_group(group[: len(group) // 2]) + _open_group(group[len(group) // 2 :])


def _unify_column_case(sources: list[Source]) -> list[dict[str, str]]:
    """Return, for each source, the renames to the letter case in which each name first occurs."""
    first_names: dict[str, str] = {}
    renames = []
    for source in sources:
        names = {n: first_names.setdefault(n.casefold(), n) for n in source.sample.columns}
        renames.append({old: new for old, new in names.items() if new not in names})
    return renames


def _select_epoch_units(sample: pl.DataFrame, reading: Reading) -> dict[str, str]:
    """Return the declared unit, or else the finest one present, for each Unix time column."""
    dtypes = zip(sample.columns, sample.dtypes, strict=True)
    names = (name for name, dtype in dtypes if dtype.is_integer() and is_time_name(name))
    declared = reading.epoch_unit if reading.epoch_unit in UNITS_PER_SECOND else None
    return {n: declared or units[-1] for n in names if (units := infer_epoch_units(sample[n]))}


def _normalize_block(frame: pl.DataFrame, renames: dict[str, str]) -> pl.DataFrame:
    """Apply `renames`, drop the file index and convert datetimes to naive UTC."""
    frame = frame.rename(renames, strict=False) if renames else frame
    frame = frame.drop(FILE_INDEX_COLUMN) if FILE_INDEX_COLUMN in frame else frame
    if any(getattr(dtype, "time_zone", None) for dtype in frame.dtypes):
        zoned = pl.selectors.datetime(time_zone="*")
        return frame.with_columns(zoned.dt.convert_time_zone("UTC").dt.replace_time_zone(None))
    return frame


def _describe_dtype(column: pl.Series) -> str:
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return "numbers"
    return "dates" if column.dtype.is_temporal() else "text"


def _to_long_layout(source: Source, reading: Reading, time: TimeSpec, notes: Notes) -> Source:
    """A time-of-day column that is part of a declared composite `time` stays separate."""
    combined = combine_date_and_time(source, combine_notes := Notes())
    clock = normalize_name(combined.inferred_options.get("clock", ""))
    if isinstance(time, Mapping) and clock in map(normalize_name, time):
        return source
    notes.update(combine_notes)
    time_column = match_column(time, combined.sample.columns) if isinstance(time, str) else None
    return unpivot_source(combined, reading, time_column, notes)
