"""Sorts a table of any size by time and asset into one Parquet file, without duplicate keys.

Rows are written as they arrive while time is non-decreasing, so a file in time order is read once.
After that, this is an external merge sort: batches are sorted into runs, which are then merged.
"""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from walkfold.config.read_options import DEFAULT_READ_OPTIONS, Notes, Reading, format_read_option
from walkfold.core.column_names import normalize_case, require_column
from walkfold.ingest.blocks import read_blocks, stream_batches, unwrap_polars_errors, write_parquet
from walkfold.ingest.scan import find_finest_date_dtypes
from walkfold.ingest.schema import keys as key_inference
from walkfold.ingest.schema.converters import to_exact_integers
from walkfold.ingest.source import compute_block_rows, mask_values
from walkfold.ingest.summary import IngestStats, Summary
from walkfold_features import Keys, WalkfoldError
from walkfold_features.serialization.files import write_atomically

BLOCKS_PER_RUN = 8
MERGE_FAN_IN = 16
MAX_PACKED_KEY = 2**62

type Blocks = Iterator[pl.DataFrame]
type ProgressCallback = Callable[[float], None]


def ignore_progress(row_count: float) -> None:
    pass


def write_sorted(
    frames: Sequence[pl.LazyFrame],
    out: Path,
    keys: Keys,
    reading: Reading = DEFAULT_READ_OPTIONS,
    *,
    notes: Notes | None = None,
    advance: ProgressCallback = ignore_progress,
) -> Summary:
    """Write the rows of `frames` sorted by time and asset, with unique keys and the time first.

    Later frames supplement earlier ones. `notes` from `scan_table` are copied to the summary.
    """
    table = _concat_frames(frames, keys)
    block_rows = compute_block_rows(table.collect_schema().len())
    # Runs are stored beside `out`: the system's temporary directory may be small, or in memory.
    with (
        write_atomically(out) as temporary_path,
        TemporaryDirectory(".partial", ".runs.", out.parent) as run_directory,
        stream_batches(table, block_rows) as blocks,
    ):
        block_sorter = _BlockSorter(keys, reading, block_rows)
        sorter = _ExternalSorter(Path(run_directory), block_sorter)
        sorter.sort_blocks(_validate_keys(blocks, keys, advance)).rename(temporary_path)
    return block_sorter.build_summary(sorter.stats, notes or ())


def collect_sorted(
    frames: Sequence[pl.LazyFrame], keys: Keys, reading: Reading, notes: Notes
) -> tuple[pl.LazyFrame, Summary]:
    """Return the rows that `write_sorted` would write, for a table that fits in memory."""
    with unwrap_polars_errors():
        table = _concat_frames(frames, keys).collect()
    if table.is_empty():
        raise WalkfoldError(key_inference.EMPTY_TABLE_MESSAGE)
    sorter, stats = _BlockSorter(keys, reading, table.height), IngestStats(keys)
    (table,) = _validate_keys([table], keys, ignore_progress)
    (table,) = sorter.sort_block(table)
    return stats.record_block(table).lazy(), sorter.build_summary(stats, notes)


def _concat_frames(frames: Sequence[pl.LazyFrame], keys: Keys) -> pl.LazyFrame:
    if not frames:
        raise WalkfoldError(key_inference.EMPTY_TABLE_MESSAGE)
    names = [*keys.columns, *frames[0].collect_schema().names()]
    frames = [normalize_case(frame, names) for frame in frames]
    for frame in frames:
        for name in keys.columns:
            require_column(name, frame.collect_schema().names())
    table = frames[0]
    if len(frames) > 1:
        finest = find_finest_date_dtypes(frame.collect_schema() for frame in frames)
        casts = [pl.selectors.by_name(n, require_all=False).cast(t) for n, t in finest.items()]
        table = pl.concat([frame.with_columns(casts) for frame in frames], how="diagonal_relaxed")
    times = pl.selectors.by_name(keys.time_columns)
    return table.select(times, ~times)


def _validate_keys(blocks: Iterable[pl.DataFrame], keys: Keys, advance: ProgressCallback) -> Blocks:
    """Yield the non-empty blocks with sortable key dtypes. Reject a row without a valid key."""
    for block in blocks:
        for name in keys.columns:
            key = _cast_key(block[name])
            if key.has_nulls():
                row = block.row(key.is_null().arg_true()[0], named=True)
                values = ", ".join(f"{name} = {value}" for name, value in list(row.items())[:6])
                raise WalkfoldError(
                    f"Every row needs a date, name or whole number in {name!r}, but the row with "
                    f"{values} has none. Correct or delete it."
                )
            block = block if key.dtype == block[name].dtype else block.with_columns(key)
        advance(block.height)
        if block.height:
            yield block


def _cast_key(column: pl.Series) -> pl.Series:
    """Cast to a sortable dtype, with null for values that cannot be keys."""
    if column.dtype.is_float():
        return to_exact_integers(column)
    if column.dtype == pl.UInt64:
        return mask_values(column, column >= 2**63)
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        return column.clear(len(column))
    return column.cast(pl.String) if column.dtype == pl.Categorical else column


class _ExternalSorter:
    """Sorts a stream of blocks through sorted runs on disk."""

    def __init__(self, run_directory: Path, block_sorter: "_BlockSorter") -> None:
        self.keys, self.block_rows = block_sorter.keys, block_sorter.block_rows
        self.stats = IngestStats(self.keys)
        """The statistics of the last run written, which is finally the output."""
        self._sort_block = block_sorter.sort_block
        self._paths = (run_directory / f"{index}.parquet" for index in count())

    def sort_blocks(self, blocks: Blocks) -> Path:
        unsorted: list[pl.DataFrame] = []
        run_rows = self.block_rows * BLOCKS_PER_RUN
        runs = self._write_run(self._iter_ordered_prefix(blocks, unsorted))
        if runs and unsorted and self.stats.row_count < run_rows // 2:
            unsorted[:0] = read_blocks(runs.pop(), self.keys)  # Sorting is cheaper than merging.
        for batch in _rebatch_blocks(chain(unsorted, blocks), run_rows):
            runs += self._write_run(self._sort_block(batch))
        if not runs:
            raise WalkfoldError(key_inference.EMPTY_TABLE_MESSAGE)
        while len(runs) > 1:
            starts = range(0, len(runs), MERGE_FAN_IN)
            runs = [self._merge_runs(runs[start : start + MERGE_FAN_IN]) for start in starts]
        return runs[0]

    def _iter_ordered_prefix(self, blocks: Blocks, unsorted: list[pl.DataFrame]) -> Blocks:
        """Yield sorted blocks until time decreases, then append the buffered rows to `unsorted`."""
        buffered: list[pl.DataFrame] = []
        for block in blocks:
            block = pl.concat([*buffered, block])
            times = self.keys.read_times(block)
            if (times[1:] < times[:-1]).any():
                unsorted.append(block)
                return
            # The last time step stays buffered, as more of its rows may follow.
            end = int(np.searchsorted(times, times[-1])) if len(times) >= self.block_rows else 0
            if end:
                yield from self._sort_block(block.head(end))
            buffered = [block.slice(end)]
        for block in buffered:
            yield from self._sort_block(block)

    def _merge_runs(self, runs: list[Path]) -> Path:
        if len(runs) == 1:
            return runs[0]
        (merged,) = self._write_run(self._iter_merged_blocks(runs))
        for run in runs:
            run.unlink()
        return merged

    def _iter_merged_blocks(self, runs: list[Path]) -> Blocks:
        """Repeatedly take every run's rows up to the earliest end time of the current blocks."""
        row_count = max(1, 2 * self.block_rows // len(runs))
        readers = [read_blocks(run, self.keys, rows=row_count) for run in runs]
        heads = {reader: next(reader) for reader in readers}
        while heads:
            head_times = [self.keys.read_times(head) for head in heads.values()]
            cutoff, parts = min(times[-1] for times in head_times), []
            for (reader, head), times in zip(list(heads.items()), head_times, strict=True):
                end = int(np.searchsorted(times, cutoff, side="right"))
                parts.append(head.head(end))
                if (rest := head.slice(end) if end < head.height else next(reader, None)) is None:
                    del heads[reader]
                else:
                    heads[reader] = rest
            yield from self._sort_block(pl.concat(parts))

    def _write_run(self, blocks: Blocks) -> list[Path]:
        """Return the path of the run, or no path if `blocks` is empty."""
        if (first := next(blocks, None)) is None:
            return []
        path, self.stats = next(self._paths), IngestStats(self.keys)
        write_parquet(path, map(self.stats.record_block, chain([first], blocks)), self.keys)
        return [path]


def _rebatch_blocks(blocks: Blocks, min_rows: int) -> Blocks:
    pending: list[pl.DataFrame] = []
    for block in blocks:
        pending.append(block)
        if sum(map(len, pending)) >= min_rows:
            batch, pending = pl.concat(pending, rechunk=True), []
            yield batch
    if pending:
        batch, pending = pl.concat(pending, rechunk=True), []
        yield batch


@dataclass
class _BlockSorter:
    """Sorts blocks in memory, merges rows with equal keys and counts the rows removed."""

    keys: Keys
    reading: Reading
    block_rows: int
    duplicate_count: int = 0
    conflict_count: int = 0

    def sort_block(self, block: pl.DataFrame) -> Blocks:
        """Yield the stably sorted rows in chunks of about `block_rows`."""
        ranks, order = _pack_keys(block, self.keys), None
        if (ranks[1:] < ranks[:-1]).any():
            # NumPy's stable sort merges ordered ranges, so nearly sorted input is cheap.
            order = np.argsort(ranks, kind="stable")
            block, ranks = block.rechunk(), ranks[order]
        is_repeat = np.append(False, ranks[1:] == ranks[:-1])
        first_ranks = ranks[: max(1, len(ranks) - self.block_rows // 2) : self.block_rows]
        starts = np.unique(np.searchsorted(ranks, first_ranks))
        for start, end in pairwise([*starts.tolist(), len(ranks)]):
            chunk = block[start:end] if order is None else block[order[start:end]]
            repeats = is_repeat[start:end]
            yield self._merge_duplicates(chunk, repeats) if repeats.any() else chunk

    def build_summary(self, stats: IngestStats, notes: Iterable[str]) -> Summary:
        return stats.build_summary(self.duplicate_count, self.conflict_count, notes)

    def _merge_duplicates(self, block: pl.DataFrame, is_repeat: np.ndarray) -> pl.DataFrame:
        """Keep one row per key. A missing value is filled from the other rows of its key."""
        is_grouped = is_repeat | np.append(is_repeat[1:], False)
        rows, starts = block.filter(is_grouped), np.flatnonzero(~is_repeat[is_grouped])
        merged = pl.DataFrame([self._select_group_values(column, starts) for column in rows])
        masks = [
            (_mask_nan(column) != merged[column.name]).fill_null(False)
            for column in rows
            if column.name not in self.keys.columns
        ]
        conflicts = pl.DataFrame(masks or [pl.Series([False])])
        conflict_count = int(conflicts.select(pl.any_horizontal(pl.all()).sum()).item())
        if conflict_count and self.reading.duplicates == "refuse":
            # Prefer a text column, which is most likely an undeclared asset column.
            mask = min((m for m in masks if m.any()), key=lambda m: rows[m.name].dtype != pl.String)
            index, name = mask.arg_true()[0], mask.name
            key = ", ".join(f"{column} = {rows[index, column]}" for column in self.keys.columns)
            raise WalkfoldError(
                f"Two rows have {key}, but {name!r} is {merged[index, name]} in one and "
                f"{rows[index, name]} in the other. {_suggest_conflict_fix(block, self.keys)}"
            )
        self.conflict_count += conflict_count
        self.duplicate_count += int(is_repeat.sum()) - conflict_count
        indices = np.where(
            is_grouped, len(block) + np.cumsum(is_grouped) - 1, np.arange(len(block))
        )
        return pl.concat([block, merged])[indices[~is_repeat]]

    def _select_group_values(self, column: pl.Series, starts: np.ndarray) -> pl.Series:
        """Broadcast each group's first or last valid value. Groups begin at `starts`."""
        is_valid, size = _mask_nan(column).is_not_null().to_numpy(), len(column)
        if self.reading.duplicates == "last":
            indices = np.maximum.reduceat(np.where(is_valid, np.arange(size), -1), starts)
        else:
            indices = np.minimum.reduceat(np.where(is_valid, np.arange(size), size), starts)
        indices = np.where((indices >= 0) & (indices < size), indices, starts)
        return column.gather(np.repeat(indices, np.diff(starts, append=size)))


def _mask_nan(column: pl.Series) -> pl.Series:
    return column.fill_nan(None) if column.dtype.is_float() else column


def _suggest_conflict_fix(block: pl.DataFrame, keys: Keys) -> str:
    """Suggest discarding rows only if no further key column distinguishes them."""
    if missing := key_inference.find_identifying_columns(block, keys):
        columns = [*keys.asset_columns, *missing]
        options = " ".join(f"--asset {shlex.quote(name)}" for name in columns)
        return f"They belong to different series. Set asset = {columns} (option {options})."
    if component := key_inference.find_time_component(block, keys):
        return (
            f"They differ in the time column {component!r}. Set time to that column, or to "
            "several columns with their strides, such as time = { day = 86400, second = 1 }."
        )
    return (
        "If they are different series, name all key columns with --asset. To keep only one "
        f"of them, set {format_read_option('duplicates', 'first', 'last')}."
    )


def _pack_keys(block: pl.DataFrame, keys: Keys) -> np.ndarray:
    """Return one int64 per row that sorts as the row's key does."""
    ranks = keys.read_times(block)
    for name in keys.asset_columns:
        ids = block[name]
        ids = ids.cast(pl.Enum(ids.unique().sort())) if ids.dtype == pl.String else ids
        codes = ids.to_physical().cast(pl.Int64).to_numpy()
        if _compute_range(codes) > block.height:
            codes = np.unique(codes, return_inverse=True)[1]
        if _compute_range(ranks) * _compute_range(codes) > MAX_PACKED_KEY:
            ranks = np.unique(ranks, return_inverse=True)[1]
        ranks = (ranks - ranks.min()) * _compute_range(codes) + (codes - codes.min())
    return ranks


def _compute_range(values: np.ndarray) -> int:
    return int(values.max()) - int(values.min()) + 1
