"""Rolling quantiles and ranks, from a sorted copy of each window in short buckets.

A directory lists each bucket's offset, size and maximum, in order. Buckets and maxima are padded
with infinity, so that vector instructions can search and update them without branches.
"""

import math
from dataclasses import dataclass
from typing import Any

from walkfold_features.engine.abi import (
    DONE,
    Record,
    as_floats,
    as_ints,
    count_below,
    exchange_sorted,
    get_call,
    get_operand,
    move_words,
    open_run,
    to_finite,
)
from walkfold_features.engine.memory import HEAD, OPERATOR_WORDS, ROWS_SEEN, TAIL
from walkfold_features.ops.base import Arguments
from walkfold_features.ops.rolling import (
    WindowOperator,
    get_plane_address,
    get_queue_pointers,
    read_output_settings,
    register_rolling,
    request_larger_queue,
)
from walkfold_features.windows import get_max_row_count

BUCKET_CAPACITY = 64
MAX_SINGLE_BUCKET_CAPACITY = 256  # Up to this capacity, one bucket is faster than a directory.
PADDING = 16  # Vector code reads whole groups of eight, and one group ahead.

# Header words. IN_USE counts buckets, and 0 (a new state) forces a rebuild. CURSOR is the bucket
# of the last quantile lookup, and BEFORE_CURSOR the number of values in earlier buckets.
IN_USE, CURSOR, BEFORE_CURSOR = OPERATOR_WORDS, OPERATOR_WORDS + 1, OPERATOR_WORDS + 2

SortedWindow = Any
"""(header, max_buckets, bucket width, buckets, maxima, offsets, sizes). The last four are
addresses. There is no directory if max_buckets is 1."""
QUANTILE, RANK = range(2)


def count_bucket_words(capacity: int) -> int:
    if capacity <= MAX_SINGLE_BUCKET_CAPACITY:
        return capacity + PADDING
    return capacity // 16 * (BUCKET_CAPACITY + PADDING + 3) + PADDING


def locate_buckets(state: int, buckets: int, capacity: int) -> SortedWindow:
    is_single = capacity <= MAX_SINGLE_BUCKET_CAPACITY
    max_buckets, width = (1, capacity) if is_single else (capacity // 16, BUCKET_CAPACITY)
    maxima = buckets + 8 * max_buckets * (BUCKET_CAPACITY + PADDING)
    offsets = maxima + 8 * (max_buckets + PADDING)
    return as_ints(state), max_buckets, width, buckets, maxima, offsets, offsets + 8 * max_buckets


def is_rebuild_required(window: SortedWindow) -> bool:
    """Buckets are never merged, so a window that has used them all is sorted again."""
    header, max_buckets = window[:2]
    return header[IN_USE] == 0 or (max_buckets > 1 and header[IN_USE] == max_buckets)


def clear_buckets(window: SortedWindow) -> None:
    header, max_buckets, width, buckets, maxima, offsets, sizes = window
    header[IN_USE], header[CURSOR], header[BEFORE_CURSOR] = 1, 0, 0
    _fill_padding(buckets, 0, width + PADDING)
    if max_buckets > 1:
        _fill_padding(maxima, 0, max_buckets + PADDING)
        for bucket_index in range(max_buckets):
            as_ints(offsets)[bucket_index] = 8 * (BUCKET_CAPACITY + PADDING) * bucket_index
            as_ints(sizes)[bucket_index] = 0


def exchange_value(window: SortedWindow, count: int, removed: float, inserted: float) -> None:
    """Remove one of `count` values and insert another. Infinity means no value."""
    header, max_buckets, _, buckets, maxima, offsets, sizes = window
    if max_buckets == 1:
        exchange_sorted(buckets, count, removed, inserted)
        return
    used, size = header[IN_USE], as_ints(sizes)
    source = _find_bucket(window, removed, 0) if removed < math.inf else used
    target = _find_bucket(window, inserted, 0) if inserted < math.inf else used
    header[BEFORE_CURSOR] += int(target < header[CURSOR]) - int(source < header[CURSOR])
    if target < used:
        exchange_sorted(_get_bucket(window, target), BUCKET_CAPACITY - 1, math.inf, inserted)
        size[target] += 1
        if target == used - 1 and (inserted > as_floats(maxima)[target] or size[target] == 1):
            as_floats(maxima)[target] = inserted
    if source < used:
        exchange_sorted(_get_bucket(window, source), BUCKET_CAPACITY - 1, removed, math.inf)
        size[source] -= 1
        if size[source] == 0 and used > 1:
            offset = as_ints(offsets)[source]
            _shift_directory(window, source + 1, -1)
            as_ints(offsets)[used - 1], target, used = offset, target - (target > source), used - 1
        elif removed == as_floats(maxima)[source]:
            last = max(size[source] - 1, 0)
            as_floats(maxima)[source] = as_floats(_get_bucket(window, source))[last]
    if target < used and size[target] == BUCKET_CAPACITY:
        _split_bucket(window, target)


def compute_mean_rank(window: SortedWindow, count: int, x: float) -> float:
    _, max_buckets, _, bucket, _, _, sizes = window
    doubled_rank = 1
    for with_ties in range(2):
        if max_buckets > 1:
            bucket_index = _find_bucket(window, x, with_ties)
            bucket, count = _get_bucket(window, bucket_index), BUCKET_CAPACITY - 1
            for earlier in range(bucket_index):
                doubled_rank += as_ints(sizes)[earlier]
        doubled_rank += count_below(bucket, count, x, with_ties)
    return 0.5 * doubled_rank


def get_adjacent_values(window: SortedWindow, index: int) -> tuple[float, float]:
    """Return the value at `index` in sorted order, and its successor or infinity."""
    header, max_buckets, _, buckets, _, _, sizes = window
    if max_buckets == 1:
        return as_floats(buckets)[index], as_floats(buckets)[index + 1]
    size, bucket_index, before = as_ints(sizes), header[CURSOR], header[BEFORE_CURSOR]
    while index < before:
        bucket_index, before = bucket_index - 1, before - size[bucket_index - 1]
    while index >= before + size[bucket_index]:
        bucket_index, before = bucket_index + 1, before + size[bucket_index]
    header[CURSOR], header[BEFORE_CURSOR] = bucket_index, before
    bucket, offset = as_floats(_get_bucket(window, bucket_index)), index - before
    if offset + 1 == size[bucket_index] and bucket_index + 1 < header[IN_USE]:
        return bucket[offset], as_floats(_get_bucket(window, bucket_index + 1))[0]
    return bucket[offset], bucket[offset + 1]


def compute_order_statistics(address: int, row_count: int) -> int:
    call = get_call(address)
    xs = as_floats(get_operand(call, call.output_count))
    clock, span, mask = call.clock, call.span, call.capacity - 1
    run, start = 0, 0
    while start < row_count:
        state, stop = open_run(call, run, start), as_ints(call.stops)[run]
        header = as_ints(state)
        buckets = get_plane_address(state, mask + 1, 2)
        is_single = mask < MAX_SINGLE_BUCKET_CAPACITY
        window = locate_buckets(state, buckets, mask + 1)
        timestamps, values = get_queue_pointers(state, mask + 1)
        rows_seen, head, tail = header[ROWS_SEEN], header[HEAD], header[TAIL]
        row, unsorted = max(start, call.first_row), tail
        while row < stop:
            now, x = as_ints(clock)[row] if clock else rows_seen, xs[row] + 0.0
            if is_rebuild_required(window):
                clear_buckets(window)
                unsorted = head
            # Most rows remove one value and insert one, which takes a single exchange.
            removed = inserted = math.inf
            is_caught_up, count = False, unsorted - head
            if unsorted < tail:
                inserted, unsorted = values[unsorted & mask], unsorted + 1
            else:
                if head < tail and timestamps[head & mask] <= now - span:
                    removed, head = values[head & mask], head + 1
                is_caught_up = head == tail or timestamps[head & mask] > now - span
                if is_caught_up and not math.isnan(x):
                    if tail - head > mask:
                        break
                    timestamps[tail & mask], values[tail & mask] = now, x
                    inserted, tail, unsorted = x, tail + 1, tail + 1
            exchange_value(window, count, removed, inserted)
            if not is_caught_up:
                continue
            _write_results(call, window, tail - head, x, row)
            row, rows_seen = row + 1, rows_seen + 1
            # Fast path: a full single-bucket window without missing values.
            while tail - head == span and not clock and is_single and row < stop:
                removed, x = values[head & mask], xs[row] + 0.0
                if math.isnan(x):
                    break
                timestamps[tail & mask], values[tail & mask] = rows_seen, x
                exchange_sorted(buckets, span, removed, x)
                single_bucket = locate_buckets(state, buckets, MAX_SINGLE_BUCKET_CAPACITY)
                _write_results(call, single_bucket, span, x, row)
                row, rows_seen = row + 1, rows_seen + 1
                head, tail, unsorted = head + 1, tail + 1, tail + 1
        header[ROWS_SEEN], header[HEAD], header[TAIL] = rows_seen, head, tail
        if row < stop:
            return request_larger_queue(call, row)
        run, start = run + 1, stop
    call.first_row = 0
    return DONE


@dataclass(frozen=True, eq=False)
class SortedOperator(WindowOperator):
    @property
    def cost(self) -> float:
        return 20.0

    def get_state_key(self, arguments: Arguments) -> str:
        """A multi-bucket state caches the position of one quantile, so it is not shared."""
        max_rows = get_max_row_count(arguments["window"]) or math.inf
        has_one_bucket = max_rows <= MAX_SINGLE_BUCKET_CAPACITY
        return "order" if has_one_bucket else f"order at {arguments.get('quantile')}"


def _get_bucket(window: SortedWindow, bucket_index: int) -> int:
    return window[3] + as_ints(window[5])[bucket_index]


def _find_bucket(window: SortedWindow, x: float, with_ties: int) -> int:
    last = window[0][IN_USE] - 1
    return min(count_below(window[4], last, x, with_ties), last)


def _split_bucket(window: SortedWindow, bucket_index: int) -> None:
    header, _, _, buckets, maxima, offsets, sizes = window
    lower = _get_bucket(window, bucket_index)
    upper = _get_bucket(window, header[IN_USE])
    half = BUCKET_CAPACITY // 2
    _shift_directory(window, bucket_index, 1)
    move_words(upper, lower + 8 * half, half)
    _fill_padding(lower, half, BUCKET_CAPACITY)
    _fill_padding(upper, half, BUCKET_CAPACITY + PADDING)
    as_ints(offsets)[bucket_index + 1] = upper - buckets
    as_floats(maxima)[bucket_index] = as_floats(lower)[half - 1]
    as_ints(sizes)[bucket_index] = as_ints(sizes)[bucket_index + 1] = half


def _shift_directory(window: SortedWindow, first: int, offset: int) -> None:
    header, _, _, _, maxima, offsets, sizes = window
    for array in (maxima, offsets, sizes):
        count = header[IN_USE] - first + (array == maxima)
        move_words(array + 8 * (first + offset), array + 8 * first, count)
    header[IN_USE] += offset
    header[CURSOR] = header[BEFORE_CURSOR] = 0


def _fill_padding(address: int, start: int, stop: int) -> None:
    for index in range(start, stop):
        as_floats(address)[index] = math.inf


def _write_results(call: Record, window: SortedWindow, count: int, x: float, row: int) -> None:
    for output in range(call.output_count):
        mode, min_samples, quantile = read_output_settings(call, output)
        if count < min_samples:
            result = math.nan
        elif mode == RANK:
            result = math.nan if math.isnan(x) else compute_mean_rank(window, count, x)
        else:
            index = int(quantile * (count - 1))
            low, high = get_adjacent_values(window, index)
            fraction = quantile * (count - 1) - index
            result = to_finite(low + (high - low) * fraction) if fraction else low
        as_floats(get_operand(call, output))[row] = result


_ARGUMENTS = compute_order_statistics, count_bucket_words
register_rolling("rolling_quantile", *_ARGUMENTS, QUANTILE, 1, SortedOperator, quantile=(0.5, 0.8))
register_rolling("rolling_rank", *_ARGUMENTS, RANK, operator_class=SortedOperator)
