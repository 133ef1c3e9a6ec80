"""Updates a stream: a tick as one block, and a larger batch as many."""

from collections.abc import Sequence

import numpy as np

from walkfold_features.engine import abi, parallel
from walkfold_features.engine.executor import (
    PlanExecutor,
    build_key_error,
    check_keys,
    sort_by_time,
)
from walkfold_features.engine.state import AssetIndex, StreamState
from walkfold_features.frames.columns import Factors

MAX_TICK_ROWS = 4096  # Up to this row count, an update is staged unsorted as a single block.
MAX_CACHED_VIEWS = 256

TickViews = tuple[np.ndarray, np.ndarray, list[np.ndarray], np.ndarray]
"""Views of the first rows of the staged times, codes and columns, and of the result."""


class Engine:
    def __init__(self, state: StreamState, dtype: np.dtype[np.floating]) -> None:
        self._state, self._executor = state, PlanExecutor(state)
        self._views: dict[int, TickViews] = {}
        self._tick_out = np.empty((0, len(state.plan.outputs)), dtype)

    def compute_rows(
        self,
        times: np.ndarray,
        ids: np.ndarray | Factors,
        values: Sequence[np.ndarray],
        out: np.ndarray | None,
    ) -> np.ndarray:
        """Return the features of the rows. Rejected rows leave the state unchanged."""
        state, row_count = self._state, len(times)
        if state.is_interrupted:
            raise state.build_interrupted_error()
        asset_count = len(state.asset_index.ids)
        try:
            codes = state.asset_index.encode_ids(ids)
            is_tick = 0 < row_count <= MAX_TICK_ROWS
            if is_tick and (result := self._compute_tick(times, codes, values)) is not None:
                if out is None:
                    return result.copy()
                out[...] = result
                return out
            out = self._allocate_output(row_count) if out is None else out
            self._compute_bulk(times, codes, values, out)
        except BaseException:
            state.is_interrupted |= bool(self._executor.block["next_call"])
            if not state.is_interrupted:
                state.asset_index = AssetIndex.from_ids(state.asset_index.ids[:asset_count])
                self._executor.bind_state()
            raise
        return out

    def _compute_tick(
        self, times: np.ndarray, codes: np.ndarray, values: Sequence[np.ndarray]
    ) -> np.ndarray | None:
        """Return a view of the result, or None if the rows are not sorted by time."""
        executor, row_count = self._executor, len(times)
        views = self._views.get(row_count) or self._create_views(row_count)
        staged_times, staged_codes, staged, result = views
        staged_times[...] = times
        staged_codes[...] = codes
        if type(values) is list:
            for index, column in enumerate(values):
                staged[index][...] = column
        else:
            executor.staged[abi.FIRST_COLUMN :, :row_count] = values
        status = executor.run_calls(executor.address, row_count)
        if status == abi.DONE or (status := executor.resume_block(row_count, status)) == abi.DONE:
            return result
        if status == abi.UNSORTED:
            return None
        raise build_key_error(executor, status)

    def _create_views(self, row_count: int) -> TickViews:
        """Cache the views by `row_count`, since creating them costs more than computing a tick."""
        executor = self._executor
        if row_count > len(self._tick_out):
            self._views.clear()
            self._tick_out = self._allocate_output(2 * row_count)
        if len(self._tick_out) > executor.capacity:
            executor.resize_buffers(len(self._tick_out))
        if len(self._views) >= MAX_CACHED_VIEWS:
            self._views.clear()
        executor.bind_output(self._tick_out)
        keys = executor.staged_keys[:, :row_count]
        columns = executor.staged[abi.FIRST_COLUMN :, :row_count]
        views = keys[abi.TIMES], keys[abi.ASSETS], list(columns), self._tick_out[:row_count]
        return self._views.setdefault(row_count, views)

    def _compute_bulk(
        self, times: np.ndarray, codes: np.ndarray, values: Sequence[np.ndarray], out: np.ndarray
    ) -> None:
        rows = sort_by_time(times, codes, values)
        self._views.clear()
        check_keys(self._executor, rows)
        self._state.is_interrupted = True  # Until the last block, in case of an interrupt.
        parallel.advance_state(self._state, rows, out, self._executor)
        self._executor.bind_state()
        self._state.is_interrupted = False

    def _allocate_output(self, row_count: int) -> np.ndarray:
        return np.empty((row_count, self._tick_out.shape[1]), self._tick_out.dtype)
