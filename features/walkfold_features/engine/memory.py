"""The per-series state of operators, and its layout-independent serialized form."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from walkfold_features.frames.conversion import AssetId

StateArrays = tuple[np.ndarray, np.ndarray]
"""The layout-independent form of an operator state: (integers, floats)."""

# The header words of a queue. Up to five operator-specific words start at OPERATOR_WORDS.
ROWS_SEEN, HEAD, SPLIT, TAIL, IS_STALE, OPERATOR_WORDS = range(6)
QUEUE_HEADER = 16  # A multiple of the cache line size, for aligned vector loads.

# The maximum initial queue capacities. A queue grows when it is full.
INITIAL_CAPACITY = 256
INITIAL_TIMED_CAPACITY = 32


class OperatorState:
    """A fixed number of zero-initialized words per series."""

    capacity = 0

    def __init__(self, size: int) -> None:
        self.words = np.zeros((0, size), np.int64)
        self.fresh_size = size

    def count_bytes(self, series_count: int) -> int:
        return 8 * series_count * self.words.shape[1]

    def dump_arrays(self, slots: np.ndarray) -> StateArrays:
        return np.empty(0, np.int64), self.words[slots].view(np.float64).ravel()

    def load_arrays(self, arrays: StateArrays, series_count: int) -> None:
        self.words = arrays[1].view(np.int64).reshape(series_count, self.words.shape[1]).copy()


class AssetConstants(OperatorState):
    """One constant per asset. The values are part of the plan, so they are not serialized."""

    def __init__(self, values: Mapping[Any, float]) -> None:
        super().__init__(1)
        self.values = values

    def assign_values(self, ids: list[AssetId]) -> None:
        numbers = np.array([self.values.get(asset, np.nan) for asset in ids], np.float64)
        self.words = numbers.view(np.int64).reshape(-1, 1)


class WindowQueue(OperatorState):
    """A ring buffer per series of the valid values in its window, with their timestamps.

    `max_length` is None if the length depends on the data. The header is followed by planes of
    `capacity` words (timestamps, then each input) and `count_work_words(capacity)` words that the
    kernel can rebuild. A state is relocated when it grows, so it must hold no addresses.
    """

    def __init__(
        self,
        input_count: int,
        count_work_words: Callable[[int], int],
        max_length: int | None,
        counts_rows: bool,
    ) -> None:
        self.input_count = input_count
        self.count_work_words = count_work_words
        self.counts_rows = counts_rows
        self.max_length = max_length
        initial = min(max_length, INITIAL_CAPACITY) if max_length else INITIAL_TIMED_CAPACITY
        self.capacity = compute_ring_size(initial)
        super().__init__(self._count_words())
        self.fresh_size = QUEUE_HEADER

    def _count_words(self) -> int:
        return (
            QUEUE_HEADER
            + (1 + self.input_count) * self.capacity
            + self.count_work_words(self.capacity)
        )

    def reserve_rows(self, row_count: int) -> None:
        """Size an empty queue for series of `row_count` rows, to avoid growing it later."""
        if self.max_length:
            self.capacity = compute_ring_size(min(self.max_length, row_count))
            self.words = np.zeros((0, self._count_words()), np.int64)

    def grow_capacity(self) -> None:
        series_count = len(self.words)
        arrays = self.dump_arrays(np.arange(series_count))
        capacity = min(4 * self.capacity, self.max_length) if self.max_length else 2 * self.capacity
        self.capacity = compute_ring_size(max(capacity, self.capacity + 1))
        self.load_arrays(arrays, series_count)

    def dump_arrays(self, slots: np.ndarray) -> StateArrays:
        """Return (queue lengths, older stack lengths and timestamp deltas; values)."""
        rows_seen, head, split, tail = self.words[slots, : TAIL + 1].T
        lengths = tail - head
        runs, offsets = _enumerate_runs(lengths)
        rows = slots[runs]
        columns = QUEUE_HEADER + ((head[runs] + offsets) & (self.capacity - 1))
        timestamps = self.words[rows, columns] - (rows_seen[runs] if self.counts_rows else 0)
        planes = range(1, 1 + self.input_count)
        values = [self.words[rows, columns + self.capacity * plane] for plane in planes]
        shape = [lengths, np.clip(split - head, 0, None), np.diff(timestamps, prepend=0)]
        return np.concatenate(shape), np.concatenate(values).view(np.float64)

    def load_arrays(self, arrays: StateArrays, series_count: int) -> None:
        lengths, splits, gaps = np.split(arrays[0], [series_count, 2 * series_count])
        self.capacity = max(self.capacity, compute_ring_size(int(lengths.max(initial=1))))
        size = self._count_words()
        self.words = allocate_aligned_words(series_count * size).reshape(series_count, size)
        self.words[:, SPLIT] = np.clip(splits, 0, lengths)
        self.words[:, TAIL], self.words[:, IS_STALE] = lengths, lengths > 0
        runs, offsets = _enumerate_runs(lengths)
        planes = [np.cumsum(gaps), *arrays[1].view(np.int64).reshape(self.input_count, len(runs))]
        for index, plane in enumerate(planes):
            self.words[runs, QUEUE_HEADER + self.capacity * index + offsets] = plane


def reserve_memory(requests: list[tuple[OperatorState, int]]) -> None:
    """Grow each state to its series count, in one allocation so that it gets huge pages."""
    undersized = [
        (state, max(series_count, len(state.words) * 5 // 4))
        for state, series_count in requests
        if series_count > len(state.words)
    ]
    slab = allocate_aligned_words(sum(state.count_bytes(n) // 8 + 7 for state, n in undersized))
    for state, series_count in undersized:
        old_words, size = state.words, state.count_bytes(series_count) // 8
        state.words, slab = slab[:size].reshape(series_count, -1), slab[size + -size % 8 :]
        state.words[: len(old_words)] = old_words


def allocate_aligned_words(count: int) -> np.ndarray:
    """Return `count` zeros aligned to a cache line, so that no vector load straddles two."""
    words = np.zeros(count + 8, np.int64)
    return words[-words.ctypes.data // 8 % 8 :][:count]


def compute_ring_size(entry_count: int) -> int:
    return 1 << (entry_count - 1).bit_length()


def _enumerate_runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the run index and the offset within the run of each element of concatenated runs."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (np.cumsum(lengths) - lengths)[runs]
