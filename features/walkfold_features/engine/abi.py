"""The interface between kernels and Python: two records, status codes and memory intrinsics.

A kernel is a function `kernel(address, row_count) -> status`, where `address` points to its CALL
record. A block's rows are grouped by asset in id order, and sorted by time within each asset.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Kernel = Callable[[int, int], int]
Pointer = Any
Record = Any

FAILED = 0  # Returned by compiled code that raises an exception.
DONE = 1
WINDOW_FULL = 2
NEW_SERIES = 3
NEW_ASSET = 4
UNSORTED = 5
TOO_EARLY = 6
DUPLICATE = 7

# The rows of the staging area, which holds a block in input order. Input columns follow.
TIMES, ASSETS, STEPS, FIRST_COLUMN = 0, 1, 2, 3

SCRATCH_ROWS, SCRATCH_WORDS = 256, 8  # The shape of the scratch area, which fits in the L1 cache.
STACK_WORDS = 8


def _build_record_dtype(*fields: str) -> np.dtype[np.void]:
    return np.dtype([(field, np.int64) for field in fields], align=True)


BLOCK = _build_record_dtype(
    "calls",
    "call_count",
    "next_call",  # The index of the call at which execution resumes.
    "row",  # The row with a duplicate key.
    "sources",  # The address of each row of the staging area, or of an input that serves as it.
    "progress",  # Two words: the last time seen, and the number of time steps so far.
    "asset_index",
    "asset_count",
    "sorted_slots",
    "asset_scratch",
    "scratch",
    "out",
    "out_rows",  # Optional: the output row of each staged row.
    "item_size",
    "row_stride",
    "column_stride",
)

CALL = _build_record_dtype(
    "kernel",
    "block",
    "operands",  # The addresses of the output buffers, then of the input buffers.
    "output_count",
    "input_count",
    "settings",
    "stops",  # The end index of each run of one series, or of each cross-section.
    "members",  # For runs: twice the slot, plus one at a restart. For cross-sections: the rows.
    "clock",  # Optional: each row's time or step number. Without it, rows are counted.
    "span",
    "state",
    "state_size",
    "fresh_size",  # The number of leading state words that a restart clears.
    "capacity",
    "first_row",  # Earlier rows were consumed before an interruption.
)


def as_floats(address: int) -> Pointer:
    raise NotImplementedError("exists only in compiled code")


def as_float32s(address: int) -> Pointer:
    raise NotImplementedError("exists only in compiled code")


def as_ints(address: int) -> Pointer:
    raise NotImplementedError("exists only in compiled code")


def get_block(address: int) -> Record:
    raise NotImplementedError("exists only in compiled code")


def get_call(address: int) -> Record:
    raise NotImplementedError("exists only in compiled code")


def run_kernel(kernel: int, address: int, row_count: int) -> int:
    raise NotImplementedError("exists only in compiled code")


def read_tuple(template: Any, pointer: Pointer, first: int, step: int) -> Any:
    """Return `pointer[first::step]` as a tuple of the length of `template`."""
    raise NotImplementedError("exists only in compiled code")


def write_tuple(values: Any, pointer: Pointer, first: int, step: int) -> None:
    raise NotImplementedError("exists only in compiled code")


def allocate_stack() -> Pointer:
    """Return `STACK_WORDS` floats on the kernel's stack, which LLVM can keep in registers."""
    raise NotImplementedError("exists only in compiled code")


def move_words(target: int, source: int, count: int) -> None:
    """Copy `count` 8-byte words. The source and target may overlap."""
    raise NotImplementedError("exists only in compiled code")


def exchange_sorted(address: int, count: int, removed: float, inserted: float) -> None:
    """Remove and insert a value in a sorted, infinity-padded array. Infinity means no value."""
    raise NotImplementedError("exists only in compiled code")


def count_below(address: int, count: int, x: float, with_ties: int) -> int:
    """Count the values `< x`, or `<= x` if `with_ties`, in an infinity-padded array."""
    raise NotImplementedError("exists only in compiled code")


def get_operand(call: Record, index: int) -> int:
    return as_ints(call.operands)[index]


def to_finite(value: float) -> float:
    """Map infinities and all NaNs to one NaN, so that equal results have equal bits."""
    return value if abs(value) < math.inf else math.nan


def open_run(call: Record, run: int, start: int) -> int:
    """Return the state address of the run's series, clearing the state at a restart."""
    member = as_ints(call.members)[run]
    state = call.state + 8 * call.state_size * (member >> 1)
    if member & 1 and start >= call.first_row:
        word = call.fresh_size
        while word:
            word -= 1
            as_ints(state)[word] = 0
    return state
