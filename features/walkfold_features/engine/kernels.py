"""The engine's kernels: dispatch, row arrangement, I/O, partitioning, hashing and sorting."""

import numpy as np

from walkfold_features.engine.abi import (
    ASSETS,
    CALL,
    DONE,
    DUPLICATE,
    NEW_ASSET,
    NEW_SERIES,
    STEPS,
    TIMES,
    TOO_EARLY,
    UNSORTED,
    Pointer,
    Record,
    as_float32s,
    as_floats,
    as_ints,
    get_block,
    get_call,
    get_operand,
    move_words,
    open_run,
    run_kernel,
    to_finite,
)

_HASH_MULTIPLIER = 0x1E3779B97F4A7C15
_ENTRY_WORDS = 3  # An entry is (first, second, slot + 1). Word 0 of a table is its mask.

RADIX = 256  # The minimum buffer length, so that one buffer can hold the histogram.
SORT_BUFFERS = 4
SIGN_BIT = -(2**63)

CALL_BYTES = CALL.itemsize
TILE_ROWS = 256  # Outputs are written in tiles of this many rows, for cache locality.


def find_slot(table: int, first: int, second: int) -> int:
    """Return the slot of a pair in a `SlotTable`, or -1."""
    words = as_ints(table)
    index = _hash_pair(first, second, words[0])
    while True:
        offset = 1 + _ENTRY_WORDS * index
        if (words[offset] == first and words[offset + 1] == second) or words[offset + 2] == 0:
            return words[offset + 2] - 1
        index = (index + 1) & words[0]


class SlotTable:
    """An open-addressing hash table from integer pairs to slots, numbered in insertion order."""

    def __init__(self) -> None:
        self.count, self.table = 0, np.zeros(1 + _ENTRY_WORDS, np.int64)

    def copy(self) -> "SlotTable":
        duplicate = SlotTable()
        duplicate.count, duplicate.table = self.count, self.table.copy()
        return duplicate

    def get_pairs(self) -> np.ndarray:
        """Return all pairs in slot order, with shape (2, count)."""
        used = self._entries[self._entries[:, 2] > 0]
        return used[used[:, 2].argsort(), :2].T

    def insert_pairs(self, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """Insert distinct pairs, and return a mask of those that were new."""
        is_new = self._entries[self._probe_pairs(firsts, seconds), 2] == 0
        new = np.stack([firsts[is_new], seconds[is_new]])
        if 3 * (count := self.count + new.shape[1]) > self.table[0]:
            new, size = np.hstack([self.get_pairs(), new]), 1 << (6 * count).bit_length()
            self.table = np.zeros(1 + _ENTRY_WORDS * size, np.int64)
            self.table[0] = size - 1
        self.count, pending = count, np.vstack([new, np.arange(count - new.shape[1], count) + 1])
        while pending.size:  # On a collision one pair is stored and the others probe again.
            indices = self._probe_pairs(pending[0], pending[1])
            self._entries[indices] = pending.T
            pending = pending[:, self._entries[indices, 2] != pending[2]]
        return is_new

    @property
    def _entries(self) -> np.ndarray:
        return self.table[1:].reshape(-1, _ENTRY_WORDS)

    def _probe_pairs(self, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """Return the entry index at which `find_slot` stops for each pair."""
        mask = int(self.table[0])
        indices, active = _hash_pair(firsts, seconds, mask), np.arange(len(firsts))
        while len(active):
            first, second, slot = self._entries.take(indices[active], axis=0).T
            active = active[(slot > 0) & ((first != firsts[active]) | (second != seconds[active]))]
            indices[active] = (indices[active] + 1) & mask
        return indices


def to_sortable_bits(bits: int) -> int:
    """Map a float's bits to an integer whose unsigned order is the order of the floats."""
    return (bits ^ ((bits >> 63) | SIGN_BIT)) if bits << 1 else SIGN_BIT


def sort_rows(call: Record, first_buffer: int, row_indices: int, count: int) -> None:
    """Stably radix sort `first_buffer` with `row_indices`. numpy's sorts compile slowly."""
    original_keys, original_rows = keys, row_indices = get_operand(call, first_buffer), row_indices
    spare_keys = get_operand(call, first_buffer + 1)
    spare_rows = get_operand(call, first_buffer + 2)
    histogram, varying = as_ints(get_operand(call, first_buffer + 3)), 0
    for index in range(count):
        varying |= as_ints(keys)[index] ^ as_ints(keys)[0]
    for shift in range(0, 64, 8):
        if not (varying >> shift) & 0xFF:
            continue
        for digit in range(RADIX):
            histogram[digit] = 0
        for index in range(count):
            histogram[(as_ints(keys)[index] >> shift) & 0xFF] += 1
        start = 0
        for digit in range(RADIX):
            histogram[digit], start = start, start + histogram[digit]
        for index in range(count):
            key = as_ints(keys)[index]
            target = histogram[(key >> shift) & 0xFF]
            histogram[(key >> shift) & 0xFF] = target + 1
            as_ints(spare_keys)[target] = key
            as_ints(spare_rows)[target] = as_ints(row_indices)[index]
        keys, row_indices, spare_keys, spare_rows = spare_keys, spare_rows, keys, row_indices
    move_words(original_keys, keys, count)
    move_words(original_rows, row_indices, count)


def run_calls(address: int, row_count: int) -> int:
    """Run the calls from `next_call` on, and return the first status other than DONE, if any."""
    block = get_block(address)
    while block.next_call < block.call_count:
        call = block.calls + CALL_BYTES * block.next_call
        status = run_kernel(get_call(call).kernel, call, row_count)
        if status != DONE:
            return status
        block.next_call += 1
    block.next_call = 0
    return DONE


def get_staged_address(block: Record, row: int) -> int:
    return as_ints(block.sources)[row]


def arrange_rows(address: int, row_count: int) -> int:
    """Validate the keys, and compute each asset's run and each row's position in the block."""
    call = get_call(address)
    block = get_block(call.block)
    stops, members = as_ints(get_operand(call, 0)), as_ints(get_operand(call, 1))
    positions = as_ints(get_operand(call, 2))
    times = as_ints(get_staged_address(block, TIMES))
    assets = as_ints(get_staged_address(block, ASSETS))
    steps, index = as_ints(get_staged_address(block, STEPS)), block.asset_index
    counts = as_ints(block.asset_scratch)
    latest_steps = as_ints(block.asset_scratch + 8 * block.asset_count)
    for slot in range(2 * block.asset_count):
        counts[slot] = 0

    progress = as_ints(block.progress)
    if progress[1] and times[0] <= progress[0]:
        return TOO_EARLY
    row, seen = 0, progress[1]
    while row < row_count:
        first, time, seen = row, times[row], seen + 1
        if row and time < times[row - 1]:
            return UNSORTED
        while row < row_count and times[row] == time:
            slot = find_slot(index, assets[row], 0)
            if slot < 0:
                return NEW_ASSET
            if latest_steps[slot] == seen:
                block.row = row
                return DUPLICATE
            positions[row], steps[row] = counts[slot] << 32 | slot, seen - 1
            latest_steps[slot], counts[slot], row = seen, counts[slot] + 1, row + 1
        repeats = _arrange_repeats(times, assets, steps, positions, first, row, row_count)
        if repeats:
            for each in range(first, row):
                counts[positions[each] & 0xFFFFFFFF] += repeats
            row, seen = row + repeats * (row - first), seen + repeats
    progress[0], progress[1] = times[row_count - 1], seen

    run = stop = 0
    for rank in range(block.asset_count):
        slot = as_ints(block.sorted_slots)[rank]
        start, stop = stop, stop + counts[slot]
        if stop > start:
            stops[run], members[run], counts[slot] = stop, 2 * slot, start
            run += 1
    for row in range(row_count):
        positions[row] = counts[positions[row] & 0xFFFFFFFF] + (positions[row] >> 32)
    return DONE


def keep_row_order(address: int, row_count: int) -> int:
    """Replace `arrange_rows` for a stateless plan on sorted rows, and output cross-sections."""
    call = get_call(address)
    stops, members = as_ints(get_operand(call, 0)), as_ints(get_operand(call, 1))
    positions = as_ints(get_operand(call, 2))
    times = as_ints(get_staged_address(get_block(call.block), TIMES))
    for row in range(row_count):
        members[row] = positions[row] = row
    step = 0
    for row in range(1, row_count):
        if times[row] != times[row - 1]:
            stops[step], step = row, step + 1
    stops[step] = row_count
    return DONE


def load_column(address: int, row_count: int) -> int:
    """Permute one row of the staging area into block order."""
    call = get_call(address)
    staged_row = int(as_floats(call.settings)[0])
    source, target = get_staged_address(get_block(call.block), staged_row), get_operand(call, 0)
    positions = as_ints(get_operand(call, 1))
    if staged_row <= STEPS:
        for row in range(row_count):
            as_ints(target)[positions[row]] = as_ints(source)[row]
    else:
        for row in range(row_count):
            as_floats(target)[positions[row]] = to_finite(as_floats(source)[row])
    return DONE


def write_outputs(address: int, row_count: int) -> int:
    """Write a batch of features to their output columns, in input order."""
    call = get_call(address)
    block = get_block(call.block)
    positions, settings = as_ints(get_operand(call, 0)), as_floats(call.settings)
    stride, out_rows, is_float32 = block.row_stride, block.out_rows, block.item_size == 4
    start, is_packed = 0, is_float32 and stride == 4 and not out_rows
    while start < row_count:
        stop = min(start + TILE_ROWS, row_count)
        for operand in range(1, call.input_count):
            values = as_floats(get_operand(call, operand))
            column = block.out + block.column_stride * int(settings[operand - 1])
            if is_packed:
                for row in range(start, stop):
                    as_float32s(column)[row] = values[positions[row]]
                continue
            if is_float32 and stride == 4:
                for row in range(start, stop):
                    rounded = _to_finite_float32(np.float32(values[positions[row]]))
                    as_float32s(column)[as_ints(out_rows)[row]] = rounded
                continue
            for row in range(start, stop):
                value = values[positions[row]]
                target = column + stride * (as_ints(out_rows)[row] if out_rows else row)
                if is_float32:
                    as_float32s(target)[0] = _to_finite_float32(np.float32(value))
                else:
                    as_floats(target)[0] = value
        if is_packed:  # A separate pass, so that it vectorizes.
            for operand in range(call.input_count - 1):
                column = block.out + block.column_stride * int(settings[operand])
                for row in range(start, stop):
                    as_float32s(column)[row] = _to_finite_float32(as_float32s(column)[row])
        start = stop
    return DONE


def normalize_category_bits(bits: int) -> int:
    """Map -0.0 to 0.0. Categories are compared by their bits, so that NaN equals NaN."""
    return bits if bits << 1 else 0


def split_by_key(address: int, row_count: int) -> int:
    """Split each asset's rows into one series per key."""
    call = get_call(address)
    stops, members = as_ints(get_operand(call, 0)), as_ints(get_operand(call, 1))
    keys = as_ints(get_operand(call, 2))
    run, run_count = 0, 0
    for row in range(row_count):
        is_first = row == 0 or row == as_ints(call.stops)[run]
        run += is_first and row > 0
        if is_first or keys[row] != keys[row - 1]:
            parent = as_ints(call.members)[run] >> 1
            slot = find_slot(call.state, parent, normalize_category_bits(keys[row]))
            if slot < 0:
                return NEW_SERIES
            members[run_count] = 2 * slot
            run_count += 1
        stops[run_count - 1] = row + 1
    return DONE


def split_at_changes(address: int, row_count: int) -> int:
    """Restart a series wherever its category differs from that of its previous row."""
    call = get_call(address)
    stops, members = as_ints(get_operand(call, 0)), as_ints(get_operand(call, 1))
    categories = as_ints(get_operand(call, 2))
    run, run_count, start = 0, 0, 0
    while start < row_count:
        previous, stop = as_ints(open_run(call, run, start)), as_ints(call.stops)[run]
        for row in range(start, stop):
            has_changed = normalize_category_bits(categories[row]) != previous[0]
            if has_changed or row == start:
                members[run_count] = as_ints(call.members)[run] | has_changed
                run_count += 1
            stops[run_count - 1], previous[0] = row + 1, normalize_category_bits(categories[row])
        run, start = run + 1, stop
    return DONE


def split_by_step(address: int, row_count: int) -> int:
    """List the rows of each time step in asset id order."""
    call = get_call(address)
    stops, members = as_ints(get_operand(call, 0)), as_ints(get_operand(call, 1))
    steps = as_ints(get_operand(call, 2))
    first, last = steps[0], steps[0]
    for row in range(row_count):
        first, last, stops[row] = min(first, steps[row]), max(last, steps[row]), 0
    for row in range(row_count):
        stops[steps[row] - first] += 1
    start = 0
    for step in range(last - first + 1):
        stops[step], start = start, start + stops[step]
    for row in range(row_count):
        members[stops[steps[row] - first]] = row
        stops[steps[row] - first] += 1
    return DONE


def split_by_group(address: int, row_count: int) -> int:
    """Split each time step by category. Rows with a missing category form one group."""
    call = get_call(address)
    stops = as_ints(get_operand(call, 0))
    members = get_operand(call, 1)
    keys = as_ints(get_operand(call, 2))
    categories = as_ints(get_operand(call, 2 + SORT_BUFFERS))
    step, run_count, start = 0, 0, 0
    while start < row_count:
        count = as_ints(call.stops)[step] - start
        for index in range(count):
            row = as_ints(members)[start + index] = as_ints(call.members)[start + index]
            keys[index] = normalize_category_bits(categories[row])
        sort_rows(call, 2, members + 8 * start, count)
        for index in range(1, count + 1):
            if index == count or keys[index] != keys[index - 1]:
                stops[run_count] = start + index
                run_count += 1
        step, start = step + 1, start + count
    return DONE


def _hash_pair[T: (int, np.ndarray)](first: T, second: T, mask: int) -> T:
    mixed = (first + (second ^ (second >> 32)) * 1_000_003) * _HASH_MULTIPLIER
    return (mixed >> 36) & mask


def _arrange_repeats(
    times: Pointer,
    assets: Pointer,
    steps: Pointer,
    positions: Pointer,
    first: int,
    stop: int,
    row_count: int,
) -> int:
    """Arrange the steps that repeat the assets of rows [first, stop), and return their count.

    Steps at a constant interval with the same assets are the common case, and need no hash lookups.
    """
    row, width = stop, stop - first
    interval = times[row] - times[first] if row < row_count else 0
    while interval > 0 and row < row_count and assets[row] == assets[row - width]:
        if times[row] != times[row - width] + interval:
            break
        positions[row], steps[row] = positions[row - width] + (1 << 32), steps[row - width] + 1
        row += 1
    is_unfinished = row < row_count and times[row] == times[row - 1]
    return (row - stop - is_unfinished) // width


def _to_finite_float32(value: np.float32) -> np.float32:
    return value if abs(value) < np.float32(np.inf) else np.float32(np.nan)
