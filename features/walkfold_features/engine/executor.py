"""Lays out a plan as kernel call records, and executes it over blocks of complete time steps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from walkfold_features.engine import abi, kernels
from walkfold_features.engine.compiler import compile_kernel
from walkfold_features.engine.kernels import RADIX
from walkfold_features.engine.memory import allocate_aligned_words
from walkfold_features.engine.plan import CallOutput, KernelCall, Plan
from walkfold_features.engine.state import StreamState
from walkfold_features.errors import WalkfoldError

NO_BUFFER = -1

MIN_BLOCK_ROWS = 4096
CACHED_WORDS = 2**17  # The target size of a block's buffers, to fit in the CPU cache.
STEPS_PER_WINDOW = 12  # Time steps per block and window, to amortize loading each asset's state.
MAX_BLOCK_STEPS, MAX_BLOCK_WORDS = 256, 2**24


class RowBatch(NamedTuple):
    times: np.ndarray
    codes: np.ndarray
    values: Sequence[np.ndarray]
    order: np.ndarray | None = None
    """The index of each row in `values` and in the output. None means the identity."""

    def take_rows(self, indices: np.ndarray) -> "RowBatch":
        order = indices if self.order is None else self.order.take(indices)
        return RowBatch(self.times.take(indices), self.codes.take(indices), self.values, order)

    def slice_rows(self, part: slice, out: np.ndarray) -> tuple["RowBatch", np.ndarray]:
        """Return a contiguous range of the rows, and the output array for it."""
        times, codes = self.times[part], self.codes[part]
        if self.order is None:
            return RowBatch(times, codes, [column[part] for column in self.values]), out[part]
        return RowBatch(times, codes, self.values, self.order[part]), out


def sort_by_time(times: np.ndarray, codes: np.ndarray, values: Sequence[np.ndarray]) -> RowBatch:
    rows = RowBatch(times, codes, values)
    return rows if (times[1:] >= times[:-1]).all() else rows.take_rows(_argsort_times(times))


class PlanLayout:
    """The fields of a plan's call records that all of its executors share."""

    def __init__(self, plan: Plan) -> None:
        calls, keys = plan.calls, plan.keys
        self.call_indices = {call.name: index for index, call in enumerate(calls)}
        settings = [call.get_settings(keys) for call in calls]
        self._settings = np.array([each for group in settings for each in group], np.float64)
        self.records = records = np.zeros(len(calls), abi.CALL)
        records["settings"] = self._settings.ctypes.data + _get_offsets(list(map(len, settings)))
        records["kernel"] = [call.operator.get_kernel_address(call.arguments) for call in calls]
        records["output_count"] = [call.output_count for call in calls]
        records["input_count"] = [len(call.inputs) for call in calls]
        records["span"] = [keys.get_window_span(call.arguments.get("window", 0)) for call in calls]

        operands = [[*call.buffers, *map(_get_buffer, call.inputs)] for call in calls]
        self.operand_buffers = np.array([each for group in operands for each in group], np.int64)
        self.operand_offsets = _get_offsets(list(map(len, operands)))
        partitions = [call.partition for call in calls]
        self.field_buffers = {
            "clock": np.array([_get_buffer(call.clock) for call in calls]),
            "stops": np.array([each.buffers[0] if each else NO_BUFFER for each in partitions]),
            "members": np.array([each.buffers[1] if each else NO_BUFFER for each in partitions]),
        }
        """For each record field that points to a buffer, the buffer index per call."""


_layouts: WeakKeyDictionary[Plan, PlanLayout] = WeakKeyDictionary()


def get_plan_layout(plan: Plan) -> PlanLayout:
    return _layouts.get(plan) or _layouts.setdefault(plan, PlanLayout(plan))


class PlanExecutor:
    """Runs a plan on one block. It or its state owns every array that a record points to."""

    def __init__(self, state: StreamState) -> None:
        self.state, self.plan = state, state.plan
        self.run_calls = compile_kernel(kernels.run_calls).ctypes
        self.block = np.zeros((), abi.BLOCK)
        self.address = _get_address(self.block)
        self.capacity = 0
        self._layout = get_plan_layout(self.plan)
        self._records = self._layout.records.copy()
        self._records["block"] = self.address
        self._scratch = allocate_aligned_words(abi.SCRATCH_ROWS * abi.SCRATCH_WORDS)
        self.sources = np.zeros(abi.FIRST_COLUMN + len(self.plan.staged), np.int64)
        self.block["calls"] = _get_address(self._records)
        self.block["call_count"] = len(self._records)
        self.block["sources"] = _get_address(self.sources)
        self.block["scratch"] = _get_address(self._scratch)
        self.staged = np.empty((len(self.sources), 0))
        self.bind_state()

    def resize_buffers(self, row_count: int) -> None:
        # An odd number of cache lines, so that the buffers do not compete for the same cache sets.
        self.capacity = (max(row_count, RADIX) + 7) // 16 * 16 + 8
        self.staged = np.empty((len(self.sources), self.capacity))
        self.staged_keys = self.staged.view(np.int64)
        words = allocate_aligned_words(self.plan.buffer_count * self.capacity)
        self._buffers = words.reshape(-1, self.capacity)
        self.bind_staging_area()
        layout, buffers = self._layout, np.arange(len(self._buffers))
        addresses = _get_address(self._buffers) + self._buffers.strides[0] * buffers
        addresses = np.append(addresses, 0)  # NO_BUFFER maps to a null pointer.
        self._operands = addresses[layout.operand_buffers]
        self._records["operands"] = _get_address(self._operands) + layout.operand_offsets
        for field, indices in layout.field_buffers.items():
            self._records[field] = addresses[indices]

    def bind_staging_area(self) -> None:
        offsets = 8 * self.capacity * np.arange(len(self.sources))
        self.sources[:] = _get_address(self.staged) + offsets

    def bind_state(self, full_call: str | None = None) -> None:
        """Point the records at the current state, after growing the queues of `full_call`."""
        state, block, asset_index = self.state, self.block, self.state.asset_index
        self._asset_scratch = np.empty(2 * len(asset_index.ids), np.int64)
        block["progress"], block["asset_count"] = _get_address(state.progress), len(asset_index.ids)
        block["asset_index"] = _get_address(asset_index.index.table)
        block["sorted_slots"] = _get_address(asset_index.sorted_slots)
        block["asset_scratch"] = _get_address(self._asset_scratch)
        if not asset_index.ids:  # The first call will return NEW_ASSET.
            return
        state.allocate_memory(full_call)
        fields = self._records[["state", "state_size", "fresh_size", "capacity"]]
        for name, family in state.families.items():
            fields[self._layout.call_indices[name]] = _get_address(family.table), 0, 0, 0
        for name, memory in state.operator_states.items():
            sizes = memory.words.shape[1], memory.fresh_size, memory.capacity
            fields[self._layout.call_indices[name]] = _get_address(memory.words), *sizes

    def add_assets(self, codes: np.ndarray) -> None:
        self.state.asset_index.add_assets(codes)
        self.bind_state()

    def bind_output(
        self, out: np.ndarray, first_row: int = 0, order: np.ndarray | None = None
    ) -> None:
        """Direct the output to `out[first_row:]`, or to `out[order]` if `order` is given."""
        block = self.block
        block["out"] = _get_address(out) + out.strides[0] * first_row
        block["out_rows"] = 0 if order is None else _get_address(order)
        block["item_size"] = out.itemsize
        block["row_stride"], block["column_stride"] = out.strides

    def resume_block(self, row_count: int, status: int) -> int:
        """Grow the state as `status` requests and resume, until DONE or a key error status."""
        while status in (abi.NEW_ASSET, abi.NEW_SERIES, abi.WINDOW_FULL):
            call = self.plan.calls[self.block["next_call"]]
            if status == abi.NEW_ASSET:
                codes = np.sort(self.staged_keys[abi.ASSETS, :row_count])
                self.state.asset_index.add_assets(codes[_differs_from_previous(codes)])
            elif status == abi.NEW_SERIES:
                self._add_series(call, row_count)
            self.bind_state(call.name if status == abi.WINDOW_FULL else None)
            status = self.run_calls(self.address, row_count)
        if status == abi.FAILED:
            name = self.plan.calls[self.block["next_call"]].operator.name
            raise WalkfoldError(
                f"The operator {name!r} raised the error printed above. If that is an IndexError, "
                "declare a larger `state`."
            )
        return status

    def _add_series(self, call: KernelCall, row_count: int) -> None:
        assert call.partition is not None
        buffers = self._buffers[:, :row_count]
        stops, members = (buffers[index] for index in call.partition.buffers[:2])
        runs = int(np.argmax(stops == row_count)) + 1
        parents = np.repeat(members[:runs] >> 1, np.diff(stops[:runs], prepend=0))
        source, output = call.inputs[0]
        keys = (buffers[source.buffers[output]].view(np.float64) + 0.0).view(np.int64)
        order = np.lexsort([keys, parents])
        parents, keys = parents[order], keys[order]
        is_first = _differs_from_previous(parents) | _differs_from_previous(keys)
        self.state.families[call.name].insert_pairs(parents[is_first], keys[is_first])


def execute_blocks(
    executor: PlanExecutor, rows: RowBatch, out: np.ndarray | None, full_plan: Plan
) -> None:
    """Compute the features into `out`, or only validate the keys if `out` is None.

    Block bounds depend only on `full_plan`, so all its subplans add new series in the same order.
    """
    inputs = {abi.TIMES: rows.times, abi.ASSETS: rows.codes}
    if out is not None:
        inputs |= {abi.FIRST_COLUMN + k: rows.values[k] for k in executor.plan.staged_in_use}
    in_place = {
        row: column.ctypes.data
        for row, column in inputs.items()
        if (rows.order is None or row < abi.FIRST_COLUMN) and _is_zero_copy(column, row)
    }
    copied = {row: column for row, column in inputs.items() if row not in in_place}
    try:
        for start, stop in _iter_block_bounds(rows.times, executor, full_plan):
            if (count := stop - start) > executor.capacity:
                executor.resize_buffers(count + count // 8)
            order = None if rows.order is None else rows.order[start:stop]
            _stage_columns(executor, copied, start, stop, order)
            for row, address in in_place.items():
                executor.sources[row] = address + 8 * start
            if out is not None:
                executor.bind_output(out, start if order is None else 0, order)
            if (status := executor.run_calls(executor.address, count)) != abi.DONE:
                # `resume_block` and `build_key_error` read the keys from the staging area.
                keys = {abi.TIMES: rows.times, abi.ASSETS: rows.codes}
                _stage_columns(executor, keys, start, stop, order)
                if (status := executor.resume_block(count, status)) != abi.DONE:
                    raise build_key_error(executor, status)
    finally:
        executor.bind_staging_area()


def check_keys(executor: PlanExecutor, rows: RowBatch) -> None:
    """Validate all keys first, so that no block changes the state if a later one is invalid."""
    progress, block = executor.state.progress, executor.block
    saved_progress, block["call_count"] = progress.copy(), 1
    try:
        execute_blocks(executor, rows, None, executor.plan)
    finally:
        progress[:], block["call_count"] = saved_progress, len(executor.plan.calls)


def build_key_error(executor: PlanExecutor, status: int) -> WalkfoldError:
    times, codes = executor.staged_keys[abi.TIMES], executor.staged_keys[abi.ASSETS]
    if status == abi.TOO_EARLY:
        return WalkfoldError(
            f"A time step must come after the last one, but {times[0]} follows "
            f"{executor.state.last_time}. Give each step whole and once, or start a new stream."
        )
    row = executor.block["row"]
    if not executor.plan.keys.asset_columns:
        return WalkfoldError(
            f"A single series has one row a time step, but time {times[row]} has two. "
            "Name the asset column, or drop the duplicates."
        )
    asset = executor.state.asset_index.decode_id(int(codes[row]))
    return WalkfoldError(
        f"An asset has one row a time step, but {asset!r} has two at time {times[row]}. "
        "Drop the duplicates, or add the missing key column."
    )


def _argsort_times(times: np.ndarray) -> np.ndarray:
    """Sort times with the row index in their low bits, up to ten times faster than argsort."""
    earliest, bits = int(times.min()), len(times).bit_length()
    length, packed = int(times.max()) - earliest, times - earliest
    unit = int(np.gcd.reduce(packed)) if 63 - bits < length.bit_length() <= 63 else 1
    if (length // unit).bit_length() > 63 - bits:
        return times.argsort(kind="stable")
    packed //= unit
    packed <<= bits
    packed |= np.arange(len(times))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def _get_buffer(value: CallOutput | None) -> int:
    return value[0].buffers[value[1]] if value else NO_BUFFER


def _get_offsets(lengths: list[int]) -> np.ndarray:
    """Return the start offset of each of several concatenated word arrays."""
    return 8 * (np.cumsum(lengths) - lengths)


def _get_address(array: np.ndarray) -> int:
    return array.ctypes.data


def _differs_from_previous(values: np.ndarray) -> np.ndarray:
    return np.append(True, values[1:] != values[:-1])


def _is_zero_copy(column: np.ndarray, row: int) -> bool:
    """Return whether kernels can read `column` without staging it."""
    dtype = np.int64 if row < abi.FIRST_COLUMN else np.float64
    return column.dtype == dtype and column.flags.c_contiguous and column.flags.aligned


def _stage_columns(
    executor: PlanExecutor,
    columns: dict[int, np.ndarray],
    start: int,
    stop: int,
    order: np.ndarray | None,
) -> None:
    for row, column in columns.items():
        area = executor.staged_keys if row < abi.FIRST_COLUMN else executor.staged
        is_in_order = order is None or row < abi.FIRST_COLUMN
        area[row, : stop - start] = column[start:stop] if is_in_order else column[order]


def _iter_block_bounds(
    times: np.ndarray, executor: PlanExecutor, plan: Plan
) -> Iterator[tuple[int, int]]:
    start, steps = 0, min(STEPS_PER_WINDOW * plan.window_count, MAX_BLOCK_STEPS)
    # Page faults are slow, so the buffers cover only a fraction of a small table.
    min_rows = max(MIN_BLOCK_ROWS, min(CACHED_WORDS // plan.buffer_count, len(times) // 16))
    while start < len(times):
        asset_count = len(executor.state.asset_index.ids)
        asset_rows = min(steps * asset_count, MAX_BLOCK_WORDS // plan.buffer_count)
        stop = start + max(min_rows, asset_rows)
        if stop >= len(times):
            stop = len(times)
        elif times[start] == times[stop]:
            stop += int(times[stop:].searchsorted(times[stop], "right"))
        else:
            stop = start + int(times[start:stop].searchsorted(times[stop]))
        yield start, stop
        start = stop
