"""Streams lazy frames and sorted Parquet files in blocks of rows."""

import atexit
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, Queue
from threading import Event

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from walkfold.ingest.columnar import read_parquet
from walkfold.ingest.source import translate_read_errors
from walkfold_features import Keys
from walkfold_features.errors import WalkfoldError, suggest_name

_pending_reads: set[Event] = set()
COMPRESSION_SAMPLE_ROWS = 2_000
MAX_COMPRESSION_RATIO = 0.6


def read_blocks(
    path: Path, keys: Keys, columns: Sequence[str] | None = None, rows: int = 500_000
) -> Iterator[pl.DataFrame]:
    """Yield the keys and `columns` of a sorted file, in whole time steps of about `rows` rows."""
    with translate_read_errors(path):
        available = pq.read_schema(path).names
    names = available if columns is None else list(dict.fromkeys([*keys.columns, *columns]))
    for name in names:
        if name not in available:
            raise WalkfoldError(f"The data has no column {name!r}. {suggest_name(name, available)}")
    # A batch stays buffered until the next one shows where its last time step ends.
    buffered: list[pl.DataFrame] = []
    last_time = 0
    for batch in map(pl.DataFrame, read_parquet(path, names, rows)):
        if batch.is_empty():
            continue
        times = keys.read_times(batch)
        if buffered and times[-1] != last_time:
            end = int(np.searchsorted(times, last_time, side="right"))
            yield pl.concat([*buffered, batch.head(end)], rechunk=True)
            buffered, batch = [], batch.slice(end)
        buffered.append(batch)
        last_time = times[-1]
    if buffered:
        yield pl.concat(buffered, rechunk=True)


def write_parquet(path: Path, blocks: Iterator[pl.DataFrame], keys: Keys) -> None:
    """Write one or more blocks, each in a background thread while the next is computed."""
    block = next(blocks)
    with _create_writer(path, block, keys) as writer, ThreadPoolExecutor(1) as executor:
        future = executor.submit(writer.write_table, block.to_arrow(), block.height)
        for block in blocks:
            table = block.to_arrow()
            future.result()
            future = executor.submit(writer.write_table, table, block.height)
        future.result()


@contextmanager
def stream_batches(table: pl.LazyFrame, row_count: int) -> Iterator[Iterator[pl.DataFrame]]:
    """Like `collect_batches`, but an early exit cancels the query and waits for it."""
    queue: Queue[pl.DataFrame | None] = Queue(maxsize=1)
    cancelled = Event()

    def enqueue_batch(batch: pl.DataFrame) -> bool:
        queue.put(batch)
        return cancelled.is_set()

    def run_query() -> None:
        try:
            with unwrap_polars_errors():
                table.sink_batches(
                    enqueue_batch, chunk_size=row_count, engine="streaming", lazy=False
                )
        finally:
            queue.put(None)

    def iter_batches() -> Iterator[pl.DataFrame]:
        while (batch := queue.get()) is not None:
            yield batch
        query.result()

    with ThreadPoolExecutor(1) as executor:
        query = executor.submit(run_query)
        try:
            yield iter_batches()
        finally:
            cancelled.set()
            while not query.done():
                with suppress(Empty):
                    queue.get(timeout=0.01)


def await_blocks_at_exit(blocks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Delay interpreter exit while a polars thread reads a block, as the process would abort."""
    while True:
        _pending_reads.add(finished := Event())
        try:
            block = next(blocks, None)
        finally:
            _pending_reads.discard(finished)
            finished.set()
        if block is None:
            return
        yield block


@contextmanager
def unwrap_polars_errors() -> Iterator[None]:
    """Restore a `WalkfoldError` raised within a scan, which polars 1 wraps in a `ComputeError`."""
    try:
        yield
    except pl.exceptions.ComputeError as error:
        _, marker, message = str(error).partition(f"{WalkfoldError.__name__}: ")
        if not marker:
            raise
        raise WalkfoldError(message) from None


@atexit.register
def _await_pending_reads() -> None:
    for finished in list(_pending_reads):
        finished.wait()


def _create_writer(path: Path, sample: pl.DataFrame, keys: Keys) -> pq.ParquetWriter:
    incompressible = [column.name for column in sample if _is_incompressible(column)]
    return pq.ParquetWriter(
        path,
        sample.clear().to_arrow().schema,
        compression=dict.fromkeys(sample.columns, "lz4") | dict.fromkeys(incompressible, "none"),
        use_dictionary=[name for name, dtype in sample.schema.items() if dtype == pl.String],
        write_statistics=list(keys.time_columns),
    )


def _is_incompressible(column: pl.Series) -> bool:
    """Compressing high-entropy floats would dominate the time of every write and read."""
    if not column.dtype.is_float():
        return False
    values = column.head(COMPRESSION_SAMPLE_ROWS).to_numpy()
    return pa.compress(values, "lz4_raw").size > MAX_COMPRESSION_RATIO * values.nbytes
