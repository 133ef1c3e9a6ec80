"""Caches feature columns and the final stream state by expression digest.

Features that are computed together form a batch: a cache entry with a row-major float32 matrix
and the stream's state. An index file in the data set's directory lists the batch's digests.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from walkfold.core.cache import compute_digest, touch_cache_entry
from walkfold.core.progress import track_progress
from walkfold.ingest.dataset import Block, Dataset, InMemoryDataset
from walkfold_features import FeatureSet, Stream
from walkfold_features.serialization.archive import load_archive, save_archive
from walkfold_features.serialization.files import write_text

MATRIX_FILE = "features"
STATE_FILE = "state.zip"
STATE_KIND = "feature state"
CHUNK_VALUES = 1 << 22


class Batch(NamedTuple):
    directory: Path
    digests: list[str]
    """The expression digest of each matrix column."""

    def open_matrix(self) -> np.ndarray:
        path, width = self.directory / MATRIX_FILE, len(self.digests)
        return np.memmap(path, np.float32, "r", shape=(path.stat().st_size // (4 * width), width))


def build_feature_matrix(dataset: Dataset, features: FeatureSet, until: int | None) -> np.ndarray:
    """Return the memory-mapped features of the rows up to the time `until`."""
    batches, digests = _ensure_batches(dataset, features, until), _get_digests(features)
    if batches[0].digests == digests:
        return batches[0].open_matrix()
    key = [_compute_scope(dataset, features, until), digests]
    assemble = partial(_assemble_matrix, batches=batches, digests=digests)
    return Batch(dataset.get_or_build_cache("matrices", key, assemble), digests).open_matrix()


def build_warm_stream(
    dataset: Dataset, features: FeatureSet, until: int | None, dtype: type = np.float32
) -> Stream:
    """Return a stream of `features` that has processed the rows up to the time `until`."""
    paths = [batch.directory / STATE_FILE for batch in _ensure_batches(dataset, features, until)]
    states = [state for path in paths for state in load_archive(path, STATE_KIND)["states"]]
    return Stream.merge_states(features, states, dtype)


def _get_digests(features: FeatureSet) -> list[str]:
    return [expression.digest for expression in features.expressions.values()]


def _compute_scope(dataset: Dataset, features: FeatureSet, until: int | None) -> str:
    """Hash everything but its digest that a feature's values and state depend on."""
    is_cut = until is not None and until < dataset.summary.last_time
    # Text that is both a category and a number is parsed as a number, but only in such a set.
    schema = dataset.scan_rows().collect_schema() if features.dual_use_columns else {}
    is_coupled = any(not schema[name].is_numeric() for name in features.dual_use_columns)
    return compute_digest(features.keys, is_cut and until, is_coupled and _get_digests(features))


def _ensure_batches(dataset: Dataset, features: FeatureSet, until: int | None) -> list[Batch]:
    """Return batches that cover `features`, computing one for those that no batch holds."""
    scope, digests = _compute_scope(dataset, features, until), _get_digests(features)
    batches, missing = [], set(digests)
    candidates = sorted(
        _read_indexes(dataset.directory, scope),
        key=lambda batch: (batch.digests != digests, -len(missing.intersection(batch.digests))),
    )
    for batch in candidates:
        if not missing.isdisjoint(batch.digests) and (
            isinstance(dataset, InMemoryDataset) or touch_cache_entry(batch.directory)
        ):
            batches.append(batch)
            missing.difference_update(batch.digests)
    if not missing:
        return batches
    if batches:
        expressions = {
            n: each for n, each in features.expressions.items() if each.digest in missing
        }
        features = FeatureSet(expressions, **features.keys.to_dict())
        digests = _get_digests(features)
    compute = partial(_compute_batch, dataset=dataset, features=features, until=until)
    directory = dataset.get_or_build_cache("features", [scope, digests], compute)
    index = json.dumps([os.path.relpath(directory, dataset.directory), digests])
    write_text(dataset.directory / f"batch-{scope}-{directory.name}.json", index)
    return [*batches, Batch(directory, digests)]


def _read_indexes(directory: Path, scope: str) -> Iterator[Batch]:
    for path in sorted(directory.glob(f"batch-{scope}-*.json")):
        with suppress(OSError, ValueError):  # A damaged index is rewritten with its batch.
            relative_path, digests = json.loads(path.read_bytes())
            yield Batch(directory / relative_path, digests)


def _compute_batch(
    directory: Path, dataset: Dataset, features: FeatureSet, until: int | None
) -> None:
    stream, buffer = Stream(features), np.empty((0, len(features.names)), np.float32)
    with (
        (directory / MATRIX_FILE).open("wb") as file,
        track_progress("Features", dataset.row_count) as advance,
    ):
        for block in _iter_blocks_until(dataset, features.columns, until):
            row_count = block.frame.height
            if row_count > len(buffer):
                buffer = np.empty((row_count + row_count // 8, len(features.names)), np.float32)
            tables = {name: block.tables[name] for name in features.tables if name in block.tables}
            file.write(stream.update(block.frame, tables, out=buffer[:row_count]).data)
            advance(row_count)
    del buffer
    content = {"states": stream.export_states()}
    save_archive(directory / STATE_FILE, STATE_KIND, content, compress=False)


def _iter_blocks_until(dataset: Dataset, columns: list[str], until: int | None) -> Iterator[Block]:
    for block in dataset.iter_blocks(columns):
        if until is not None and dataset.keys.read_times(block.frame.tail(1))[0] > until:
            row_count = int(dataset.keys.read_times(block.frame).searchsorted(until, "right"))
            tables = {n: rows.filter(rows["known_at"] <= until) for n, rows in block.tables.items()}
            yield Block(block.frame.head(row_count), tables)
            return
        yield block


def _assemble_matrix(directory: Path, batches: list[Batch], digests: list[str]) -> None:
    available = [digest for batch in batches for digest in batch.digests]
    indices = [available.index(digest) for digest in digests]
    chunk_rows = max(1, CHUNK_VALUES // len(available))
    with (directory / MATRIX_FILE).open("wb") as file:
        for start in range(0, len(batches[0].open_matrix()), chunk_rows):
            # Each chunk has its own mapping, so that earlier pages do not stay resident.
            chunks = [batch.open_matrix()[start : start + chunk_rows] for batch in batches]
            file.write(np.hstack(chunks).take(indices, axis=1).data)
