"""Lists data files, and derives partition and asset columns from their paths."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from walkfold.config.read_options import Notes, Reading, format_read_option
from walkfold.core.column_names import ASSET_COLUMN, match_column, normalize_name
from walkfold.ingest.schema.dates import to_datetimes
from walkfold.ingest.schema.keys import find_asset_columns, find_time_columns
from walkfold.ingest.source import (
    COMPRESSED_SUFFIXES,
    FILE_INDEX_COLUMN,
    Source,
    translate_read_errors,
)
from walkfold_features.errors import WalkfoldError
from walkfold_features.serialization.files import RUN_MARKER

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".feather", ".arrow", ".ipc")
SUFFIXES = (*TABLE_SUFFIXES, *COMPRESSED_SUFFIXES)
IGNORED_STEMS = ("readme", "license", "licence", "requirements")
_SUFFIX_PATTERN = re.compile(rf"(?i)(?<=.)(?:{'|'.join(map(re.escape, SUFFIXES))}|\.snappy)+$")
_DIGITS = re.compile("[0-9]+")
_PERIOD = re.compile(
    r"(?i)(?:^|[-_ .])(?:"
    r"(?:\d+(?:[smhdw]|mo)-)?(?:19|20)\d\d(?:[-_]?(?:\d\d|q\d)){0,2}"
    r"|(?:part|chunk|batch|shard)[-_ .]?\d[-\w.]*|(?:supplemental_)?train|test|valid(?:ation)?"
    r"|january|february|march|april|may|june|july|august|september|october|november|december"
    r"|jan|feb|mar|apr|jun|jul|aug|sep|oct|nov|dec"
    r")(?=$|[-_ .])"
)


def list_files(paths: Sequence[Path], notes: Notes) -> dict[Path, dict[str, str]]:
    """Return the files in reading order, each with its `key=value` partitions."""
    if not paths:
        raise WalkfoldError("No data file was given. Name at least one file or directory.")
    files: dict[Path, dict[str, str]] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise WalkfoldError(f"There is no file or directory {path}. Check the path.")
        root, tables = (path, _list_tables(path, notes)) if path.is_dir() else (path.parent, [path])
        files.update({file: _parse_partitions(file, root) for file in tables})
    return files


def infer_asset_names(files: Sequence[Path]) -> list[str]:
    """Return the distinct part of each path, less periods: `prices/AAPL-2021.csv` gives `AAPL`."""
    parents = [file.absolute().parts[:-1] for file in files]
    depth = len(Path(os.path.commonpath([Path(*parts) for parts in set(parents)])).parts)
    paths = [[*parts[depth:], _get_stem(file)] for parts, file in zip(parents, files, strict=True)]
    # A period is dropped only if every path has one: MAR and 2002.T are also tickers.
    if all(any(map(_PERIOD.search, parts)) for parts in paths):
        paths = [[_PERIOD.sub("", part).strip("-_ .") for part in parts] for parts in paths]
    shared = set.intersection(*map(set, paths))
    return ["/".join(part for part in parts if part and part not in shared) for parts in paths]


def add_partition_columns(
    sources: list[Source], values: dict[Path, dict[str, str]]
) -> list[Source]:
    """Add a column for each partition key, unless the files already have it."""
    paths = [path for source in sources for path in source.paths]
    for key in dict.fromkeys(key for partitions in values.values() for key in partitions):
        text = pl.Series(key, [values[path].get(key) for path in paths], dtype=pl.String)
        sources = _add_file_column(sources, _parse_partition_values(text))
    return sources


def add_asset_column(
    sources: list[Source], reading: Reading, asset: str | None, notes: Notes
) -> list[Source]:
    """Name each file's asset after its path, unless the files are parts of one table."""
    sample = sources[0].sample
    asset_columns = match_column(asset, sample.columns) if asset else find_asset_columns(sample)
    if asset_columns or reading.files == "parts":
        return sources
    paths = [path for source in sources for path in source.paths]
    asset_names = infer_asset_names(paths)
    if reading.files == "auto" and not _are_separate_assets(sources, asset_names):
        return sources
    name = asset or ASSET_COLUMN
    option = format_read_option("files", "parts")
    notes.add(f"{name!r} holds the files' names. For one series, set {option}.")
    values = [value or path.stem for path, value in zip(paths, asset_names, strict=True)]
    return _add_file_column(sources, pl.Series(name, values))


def _list_tables(directory: Path, notes: Notes) -> list[Path]:
    with translate_read_errors(directory):
        visible = list(_walk_files(directory))
    tables = [file for file in visible if file.suffix.lower() in SUFFIXES]
    tables = [file for file in tables if _get_stem(file).lower() not in IGNORED_STEMS]
    if not tables:
        raise WalkfoldError(
            f"The directory {directory} holds no table. Give it files that end in "
            f"{', '.join(TABLE_SUFFIXES)}."
        )
    if others := sorted(set(visible) - set(tables)):
        example = others[0].name
        notes.add(f"Files that are not tables were left out: {len(others)}, such as {example}.")
    return sorted(tables, key=_get_natural_sort_key)


def _walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the non-hidden files, following all links except those to `ancestors`."""
    if directory.resolve() in ancestors or (directory / RUN_MARKER).is_file():
        return
    ancestors |= {directory.resolve()}
    for entry in directory.iterdir():
        if not entry.name.startswith((".", "_")):
            yield from _walk_files(entry, ancestors) if entry.is_dir() else [entry]


def _get_stem(file: Path) -> str:
    return _SUFFIX_PATTERN.sub("", file.name)


def _get_natural_sort_key(file: Path) -> list[str]:
    """Sort part 2 before part 10, so that partitions tend to be in time order."""
    return [_DIGITS.sub(lambda digits: digits[0].zfill(20), part) for part in file.parts]


def _parse_partitions(file: Path, directory: Path) -> dict[str, str]:
    """Parse the `key=value` directories below `directory`, and those that end its own path."""
    ancestors = takewhile(lambda part: "=" in part, reversed(directory.parts))
    parts = [*reversed([*ancestors]), *file.parts[len(directory.parts) : -1]]
    pairs = (part.partition("=") for part in parts)
    return {key: unquote(value) for key, equals, value in pairs if key and equals}


def _add_file_column(sources: list[Source], values: pl.Series) -> list[Source]:
    """Add one of `values` per file, except to sources that already have the column."""
    extended, start = [], 0
    for source in sources:
        constants, start = values.slice(start, len(source.paths)), start + len(source.paths)
        has_column = match_column(values.name, source.sample.columns)
        extended.append(source if has_column else source.add_constant_column(constants))
    return extended


def _are_separate_assets(sources: list[Source], asset_names: list[str]) -> bool:
    if len(set(asset_names)) == 1:
        return False
    if len(set(map(_extract_ticker, asset_names))) > 1:
        return True
    # Such names may be tickers or parts. Parts follow each other in time.
    spans = sorted(span for source in sources for span in _iter_time_spans(source))
    return any(later[0] < earlier[1] for earlier, later in pairwise(spans))


def _extract_ticker(asset_name: str) -> str:
    """Return the uppercase words of the name, or else the name without digits."""
    return " ".join(re.findall("[A-Z]{2,}", asset_name)) or re.sub("[0-9]+", "", asset_name)


def _iter_time_spans(source: Source) -> Iterator[tuple[Any, Any]]:
    """Yield the first and last time of each file of `source`."""
    for name in find_time_columns(source.sample)[:1]:
        time = pl.col(name).to_physical()
        file = pl.col(FILE_INDEX_COLUMN) if source.other_paths else pl.lit(0)
        ends = pl.concat(
            block.group_by(file=file).agg(first=time.min(), last=time.max())
            for block in source.iter_blocks([normalize_name(name)])
        )
        spans = ends.group_by("file").agg(pl.min("first"), pl.max("last")).drop("file")
        yield from spans.drop_nulls().iter_rows()


def _parse_partition_values(text: pl.Series) -> pl.Series:
    if text.str.contains("^(0|-?[1-9][0-9]{0,17})$").all():
        return text.cast(pl.Int64)
    dates = to_datetimes(text, "ymd")
    return dates if dates.count() == text.count() else text
