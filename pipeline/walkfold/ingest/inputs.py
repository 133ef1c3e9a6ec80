"""Resolves a dataset's input files and frames, and computes the digests that identify them."""

import hashlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import polars as pl
import pyarrow as pa

from walkfold.competitions import Competition
from walkfold.competitions.config import SAMPLE_SUBMISSION
from walkfold.core.cache import compute_digest, compute_file_digest
from walkfold.core.column_names import move_index_to_columns
from walkfold.core.table_files import find_table_file, require_table_file
from walkfold.ingest.blocks import stream_batches
from walkfold.ingest.csv.header import flatten_two_level_header
from walkfold.ingest.discovery import list_files
from walkfold.ingest.schema.time_inference import format_fixed_offsets
from walkfold.ingest.source import translate_read_errors
from walkfold_features import WalkfoldError
from walkfold_features.frames.temporal import FIXED_OFFSET, format_time_zone

UNSUPPORTED_DTYPES = ("Object", "Int128", "UInt128", "Extension", "Struct({})")
"""Name prefixes of the dtypes that Parquet or Arrow cannot store."""
ROWS_FILE = "rows.parquet"
VALUES_PER_BATCH = 1 << 22


@dataclass(frozen=True)
class DatasetInputs:
    train: list[Path] | pl.DataFrame
    supplements: list[Path]
    labels: Path | None
    assets: Path | None
    tables: dict[str, Path]
    frames: frozenset[Path]
    """The temporary files that hold frames."""


@dataclass(frozen=True)
class DataDigests:
    content: str
    saved_bytes: Callable[[], str]
    """Computes the digest that runs of release 0.1.0 store for a frame. This saves the frame."""

    def __iter__(self) -> Iterator[str]:
        yield self.content
        yield self.saved_bytes()


EMPTY_DIGESTS = DataDigests("", str)
"""The digests of data that belongs to no stored run."""


def find_dataset_inputs(
    source: Any, competition: Competition, tables: Mapping[str, Any], temp_dir: Path
) -> DatasetInputs:
    """Lazy frames and side tables are saved under `temp_dir`, and then read as files."""
    data, path = competition.data, temp_dir / ROWS_FILE
    rows = source if isinstance(source, str | os.PathLike) else to_polars(source)
    if not isinstance(rows, pl.DataFrame):
        path = _resolve_path(rows, path)
    directory = path if path.is_dir() else Path() if path.parent == temp_dir else path.parent
    side_tables = {
        name: _resolve_path(tables[name], temp_dir / f"{index}.parquet")
        if name in tables
        else require_table_file(directory, table.get_file_name(name), f"data.tables.{name}.file")
        for index, (name, table) in enumerate(data.tables.items())
        if not table.columns
    }
    frames = frozenset(file for file in (path, *side_tables.values()) if file.parent == temp_dir)
    labels = require_table_file(directory, data.labels, "data.labels") if data.labels else None
    assets = None
    if data.assets and not competition.assets:
        assets = require_table_file(directory, data.assets, "data.assets")
    if not path.is_dir():
        train = rows if isinstance(rows, pl.DataFrame) else [path]
        return DatasetInputs(train, [], labels, assets, side_tables, frames)
    supplements = [file for name in data.supplements if (file := find_table_file(path, name))]
    if data.train:
        train = [require_table_file(path, data.train, "data.train")]
    else:
        listed = list(list_files([path], set()))
        others = {*supplements, labels, *side_tables.values()}
        others.add(find_table_file(path, data.assets) if data.assets else None)
        others.update(find_table_file(path, name) for name in _list_test_files(competition))
        train = [file for file in listed if file not in others] if others & {*listed} else [path]
    return DatasetInputs(train, supplements, labels, assets, side_tables, frames)


def compute_digests(inputs: DatasetInputs) -> DataDigests:
    others = [*inputs.supplements, inputs.labels, inputs.assets, *inputs.tables.values()]
    groups = [
        _digest_by_name(inputs.train, inputs.frames),
        *(_digest_by_name([path], inputs.frames) if path else None for path in others),
    ]

    def combine_digests(select: Callable[[DataDigests], str]) -> str:
        return compute_digest([group and [(n, select(d)) for n, d in group] for group in groups])

    content = combine_digests(lambda digests: digests.content)
    return DataDigests(content, lambda: combine_digests(lambda digests: digests.saved_bytes()))


def to_polars(frame: Any) -> pl.DataFrame | pl.LazyFrame:
    if isinstance(frame, pd.DataFrame):
        frame = _convert_pandas(frame)
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise WalkfoldError(
            f"Data must be a path or a pandas or polars frame, not a {type(frame).__name__}."
        )
    for name, dtype in frame.schema.items() if isinstance(frame, pl.DataFrame) else ():
        if str(dtype).startswith(UNSUPPORTED_DTYPES):
            raise WalkfoldError(
                f"Column {name!r} holds {dtype}, which cannot be saved. Convert or drop it."
            )
    return frame


def save_frame(frame: pl.DataFrame | pl.LazyFrame, path: Path) -> Path:
    try:
        frame.lazy().sink_parquet(path, compression="lz4")
    except (pl.exceptions.PolarsError, OSError) as error:
        reason = str(error).partition("\n")[0].strip()
        raise WalkfoldError(
            f"The frame cannot be saved as Parquet under {path.parent} ({reason}). "
            "Convert or drop the column at fault, or free some space."
        ) from error
    return path


def _convert_pandas(frame: pd.DataFrame) -> pl.DataFrame:
    try:
        flat = move_index_to_columns(_flatten_column_names(frame))
        return pl.from_pandas(_format_offset_columns(flat))
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise WalkfoldError(
            f"Each column needs a name of its own and values of one type ({error}). "
            "Convert or drop the one at fault."
        ) from error


def _format_offset_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert columns with a fixed UTC offset to ISO text, as polars has no type for them."""
    for index, dtype in enumerate(frame.dtypes):
        if (zone := getattr(dtype, "tz", None)) and FIXED_OFFSET.fullmatch(format_time_zone(zone)):
            text = format_fixed_offsets(pa.table({"time": frame.iloc[:, index]}))["time"]
            frame = frame.copy(deep=False)
            frame.isetitem(index, text.to_pandas().array)
    return frame


def _flatten_column_names(frame: pd.DataFrame) -> pd.DataFrame:
    """Flatten (field, asset) column levels, as from yfinance, to the names of their CSV form."""
    if frame.columns.nlevels != 2:
        return frame
    levels = [["", *map(str, frame.columns.get_level_values(level))] for level in (0, 1)]
    names = flatten_two_level_header([*levels, ["index", *[""] * frame.shape[1]]])
    return frame.set_axis(names[1:], axis=1) if names else frame


def _list_test_files(competition: Competition) -> list[str]:
    """Without an API or a target column, a file named "test" is more training data."""
    api = competition.interface
    if competition.api or competition.target.column:
        return [api.test_file, *api.examples.values(), SAMPLE_SUBMISSION]
    return []


def _resolve_path(source: Any, frame_path: Path) -> Path:
    if not isinstance(source, str | os.PathLike):
        return save_frame(to_polars(source), frame_path)
    if not Path(source).exists():
        raise WalkfoldError(f"There is no file or directory {source}. Check the path.")
    return Path(source)


def _digest_by_name(
    inputs: list[Path] | pl.DataFrame, frames: frozenset[Path]
) -> list[tuple[str, DataDigests]]:
    """Paths are part of the identity, as they may name assets and partitions."""
    if isinstance(inputs, pl.DataFrame):
        batches = inputs.iter_slices(_compute_batch_rows(inputs.schema))
        content = _digest_frame(inputs.schema, batches)
        return [(f"{ROWS_FILE}{{}}", DataDigests(content, lambda: _digest_saved_frame(inputs)))]
    files = list_files(inputs, set())
    root = Path(os.path.commonpath([file.absolute().parent for file in files]))
    with translate_read_errors(root):
        return [
            (f"{file.absolute().relative_to(root)}{partitions}", _digest_file(file, frames))
            for file, partitions in files.items()
        ]


def _digest_file(file: Path, frames: frozenset[Path]) -> DataDigests:
    saved = compute_file_digest(file)
    if file not in frames:
        return DataDigests(saved, lambda: saved)
    schema = (frame := pl.scan_parquet(file)).collect_schema()
    with stream_batches(frame, _compute_batch_rows(schema)) as batches:
        return DataDigests(_digest_frame(schema, batches), lambda: saved)


def _digest_saved_frame(frame: pl.DataFrame) -> str:
    with tempfile.TemporaryDirectory(prefix="walkfold-") as temp_dir:
        return compute_file_digest(save_frame(frame, Path(temp_dir, ROWS_FILE)))


def _compute_batch_rows(schema: pl.Schema) -> int:
    return 1 + VALUES_PER_BATCH // (1 + len(schema))


def _digest_frame(schema: pl.Schema, batches: Iterable[pl.DataFrame]) -> str:
    """Each column buffer has its own hasher, so the digest is independent of batch boundaries."""
    hashers: dict[str, Any] = {name: defaultdict(hashlib.sha256) for name in schema}

    def hash_column(column: pl.Series) -> None:
        for index, part in enumerate(_iter_column_buffers(column)):
            hashers[column.name][index].update(part)

    with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
        for batch in batches:
            list(executor.map(hash_column, batch))
    parts = [hasher.hexdigest() for column in hashers.values() for hasher in column.values()]
    return compute_digest(list(schema.items()), parts)


def _iter_column_buffers(column: pl.Series) -> Iterator[Any]:
    column = column.alias("")  # polars takes some names for patterns; the reader refuses those.
    yield column.is_null().to_numpy()
    values, dtype = column.drop_nulls(), column.dtype
    if dtype.is_nested() or dtype == pl.Binary:
        values = pl.Series(map(repr, values.to_list()), dtype=pl.String)
    if dtype.is_temporal() or dtype.is_float() or (dtype.is_integer() and dtype != pl.Int128):
        yield values.to_physical().to_numpy()
    else:
        text = values.cast(pl.String)
        yield text.str.len_bytes().to_numpy()
        yield text.str.join().item().encode()
