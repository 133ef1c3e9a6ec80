"""Reads Parquet files, Feather files and frames, whose columns already have types."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from walkfold.config.read_options import Notes, Reading
from walkfold.core.column_names import is_time_name, normalize_name
from walkfold.ingest import source
from walkfold.ingest.schema.converters import ColumnConverter, InvalidValueError, strip_whitespace
from walkfold.ingest.schema.inference import SchemaInferrer
from walkfold.ingest.schema.time_inference import format_fixed_offsets
from walkfold.ingest.source import Source, compute_block_rows, sample_rows, translate_read_errors
from walkfold_features.errors import WalkfoldError

FRAME_PATH = Path("<frame>")
"""The path that error messages show for an in-memory frame."""
SAMPLES_PER_BLOCK = 8
READ_BUFFER_BYTES = 1 << 20
DTYPE_CASTS: dict[Any, Any] = {
    pl.Categorical: pl.String,
    pl.Enum: pl.String,
    pl.Decimal: pl.Float64,
    pl.Null: pl.Float64,
}

type Batches = Generator[Any, None, None]
type BatchReader = Callable[[Path, list[str] | None, int | None], Batches]
"""Takes the columns (None for all) and the rows per batch (None for the size of a sample)."""


def read_parquet(path: Path, columns: list[str] | None, rows: int | None) -> Batches:
    # With a buffer, even a file of one huge row group is read a page at a time.
    with (
        translate_read_errors(path),
        pq.ParquetFile(
            path, pre_buffer=False, buffer_size=READ_BUFFER_BYTES, page_checksum_verification=True
        ) as file,
    ):
        if not file.metadata.num_rows:
            yield file.read(columns)
            return
        rows = rows or _compute_sample_rows(file.metadata.num_columns)
        remaining = file.metadata.num_rows
        for batch in file.iter_batches(rows, columns=columns):
            remaining -= batch.num_rows
            yield batch
        if remaining:
            raise OSError("Its row count differs from its metadata")


def read_feather(path: Path, columns: list[str] | None, rows: int | None) -> Batches:
    with translate_read_errors(path), pa.ipc.open_file(pa.memory_map(str(path))) as file:
        rows = rows or _compute_sample_rows(len(file.schema))
        batches = (file.get_batch(index) for index in range(file.num_record_batches))
        for batch in batches if file.num_record_batches else [file.read_all()]:
            batch.validate(full=True)  # Nothing else checks a mapped file's offsets.
            selected = batch if columns is None else batch.select(columns)
            yield from (selected.slice(i, rows) for i in range(0, max(batch.num_rows, 1), rows))


def read_frame(
    frame: pl.DataFrame, _: Path, columns: list[str] | None, rows: int | None
) -> Batches:
    selected = frame if columns is None else frame[columns]
    rows = rows or _compute_sample_rows(frame.width)
    yield from (selected.slice(i, rows).to_arrow() for i in range(0, max(frame.height, 1), rows))


READERS: dict[bytes, BatchReader] = {b"PAR1": read_parquet, b"ARRO": read_feather}
"""Keyed by the file's magic bytes."""


class ColumnarFile:
    def __init__(self, path: Path, reader: BatchReader, reading: Reading, notes: Notes) -> None:
        self.path, self.reader, self.reading, self.notes = path, reader, reading, notes
        with closing(reader(path, None, None)) as batches:
            self.head, self.is_fully_read = next(batches), next(batches, None) is None
        self.byte_count: int = self.head.nbytes

    def is_concatenable(self, other: object) -> bool:
        return (
            isinstance(other, ColumnarFile)
            and all(file.is_fully_read and file.head.num_rows for file in (self, other))
            and self.head.schema == other.head.schema
        )

    def open_raw_source(self) -> Source:
        return Source(self.path, sample_rows(self._to_frame(self.head)), self._iter_raw_blocks)

    def open_source(self, others: Sequence[Any] = ()) -> Source:
        """Open this file followed by `others`, which must be concatenable with it."""
        batches = [file.head for file in (self, *others)]
        raw = self._to_frame(pa.Table.from_batches(batches) if others else self.head)

        def read_column(name: str) -> Iterator[pl.Series]:
            blocks = [raw] if self.is_fully_read else self._iter_raw_blocks([normalize_name(name)])
            return (block[name] for block in blocks)

        inferrer = SchemaInferrer(self.path, self.reading, self.notes, read_column)
        converters = {column.name: _infer_date_converter(column, inferrer) for column in raw}
        head = self._convert_dates(raw, converters, 0)
        if others:
            head = head.hstack([source.build_file_index([batch.num_rows for batch in batches])])

        def iter_blocks(columns: Collection[str] | None) -> Iterator[pl.DataFrame]:
            row_offset = 0
            for block in self._iter_raw_blocks(columns):
                yield self._convert_dates(block, converters, row_offset)
                row_offset += block.height

        blocks = (lambda _: iter([head])) if self.is_fully_read else iter_blocks
        paths = tuple(file.path for file in others)
        return Source(self.path, sample_rows(head), blocks, inferrer.inferred_options, paths)

    def _iter_raw_blocks(self, required: Collection[str] | None) -> Iterator[pl.DataFrame]:
        names = self.head.schema.names
        columns = [name for name in names if required is None or normalize_name(name) in required]
        batches = self.reader(self.path, columns or names[:1], compute_block_rows(len(columns)))
        return map(self._to_frame, batches)

    def _to_frame(self, batch: Any) -> pl.DataFrame:
        names = source.validate_column_names(self.path, list(map(str.strip, batch.schema.names)))
        with translate_read_errors(self.path):
            frame = pl.DataFrame(format_fixed_offsets(batch.rename_columns(names)))
        needs_cast = not DTYPE_CASTS.keys().isdisjoint(map(type, frame.dtypes))
        return frame.cast(DTYPE_CASTS) if needs_cast else frame

    def _convert_dates(
        self, block: pl.DataFrame, converters: dict[str, ColumnConverter | None], row_offset: int
    ) -> pl.DataFrame:
        try:
            dates = [c.parse_values(block[n]) for n, c in converters.items() if c and n in block]
        except InvalidValueError as error:
            row_number = row_offset + error.row_index + 1
            raise WalkfoldError(f"{self.path}, row {row_number}: {error}") from None
        return block.with_columns(dates) if dates else block


def _compute_sample_rows(column_count: int) -> int:
    return max(2, compute_block_rows(column_count) // SAMPLES_PER_BLOCK)


def _infer_date_converter(sample: pl.Series, inferrer: SchemaInferrer) -> ColumnConverter | None:
    """Typed files need conversion only for dates stored as text or numbers."""
    if inferrer.is_declared_text(sample.name):
        return None
    if sample.dtype == pl.String:
        return inferrer.infer_date_converter(strip_whitespace(sample).drop_nulls())
    if sample.dtype.is_numeric() and is_time_name(sample.name):
        convert = inferrer.infer_numeric_date_conversion(sample)
        return inferrer.create_converter("us", convert) if convert else None
    return None
