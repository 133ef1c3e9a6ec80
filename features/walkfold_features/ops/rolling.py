"""Window operators: lags, and rolling sums, moments, regressions and extremes.

Each series has a queue of the valid values in its window. Aggregates use the two-stack algorithm,
which never subtracts, so an evicted value leaves no rounding error. Each entry of the older stack
holds the aggregate from itself to the split, and the newer stack has one running aggregate.

Values are centered on an anchor, the older stack's newest entry. It is always inside the window, so
power sums are precise at any price level and exactly zero for constant values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import mul
from typing import Any

from walkfold_features.engine.abi import (
    DONE,
    SCRATCH_ROWS,
    WINDOW_FULL,
    Kernel,
    Pointer,
    Record,
    as_floats,
    as_ints,
    get_block,
    get_call,
    get_operand,
    open_run,
    read_tuple,
    to_finite,
    write_tuple,
)
from walkfold_features.engine.memory import (
    HEAD,
    IS_STALE,
    OPERATOR_WORDS,
    QUEUE_HEADER,
    ROWS_SEEN,
    SPLIT,
    TAIL,
    WindowQueue,
)
from walkfold_features.frames.conversion import Keys
from walkfold_features.ops.base import Arguments, Operator, register_operator
from walkfold_features.windows import Steps, get_max_row_count

Anchor = tuple[float, float]
Aggregate = Any
"""A tuple of floats that summarizes consecutive queue entries."""
Lift = Callable[[float, float, float, Anchor], Aggregate]
"""Maps (x, y, clock relative to the anchor, anchor) to one entry's aggregate. y is x if unary."""
Merge = Callable[[Aggregate, Aggregate], Aggregate]
"""Combines an older aggregate with a newer one."""
Finalize = Callable[[Aggregate, float, float, float, float, float, float], float]
"""Maps (aggregate, count, x, clock, anchor x, mode, option) to the result."""

SHIFT, DIFF, PCT_CHANGE = range(3)
VAR, STD, ZSCORE = range(3)
SKEW, KURTOSIS = range(2)
COV, CORR, BETA = range(3)
SLOPE, RSQUARE, RESIDUAL, LINEAR_MEAN = range(4)


@dataclass(frozen=True, eq=False)
class WindowOperator(Operator):
    count_work_words: Callable[[int], int] = lambda capacity: 0
    """Maps a queue capacity to the number of extra state words per series."""
    includes_start: bool = False
    """Whether the value exactly one span ago is needed, as by a shift."""

    @property
    def cost(self) -> float:
        return self.arity + self.count_work_words(4) / 3

    def get_state_key(self, arguments: Arguments) -> str:
        """Return an identifier of the window's state. Operators with equal keys share a call."""
        assert self.function is not None
        return self.function.__name__

    def get_settings(self, arguments: Arguments, keys: Keys) -> list[float]:
        """Return [mode, min_samples, the operator's option or else the window span]."""
        span = keys.get_window_span(arguments["window"])
        return [*super().get_settings(arguments, keys), span, 0][:3]

    def create_state(self, arguments: Arguments, keys: Keys) -> WindowQueue:
        max_rows = get_max_row_count(arguments["window"])
        max_length = None if max_rows is None else max_rows + self.includes_start
        counts_rows = isinstance(arguments["window"], int)
        return WindowQueue(self.arity, self.count_work_words, max_length, counts_rows)

    def get_lookback(self, arguments: Arguments) -> Any:
        window = arguments["window"]
        if self.includes_start or isinstance(window, str):
            return window
        return Steps(window.count - 1) if isinstance(window, Steps) else window - 1


def read_output_settings(call: Record, output: int) -> tuple[float, float, float]:
    return read_tuple((0.0, 0.0, 0.0), as_floats(call.settings), 3 * output, 1)


def get_plane_address(state: int, capacity: int, index: int) -> int:
    return state + 8 * (QUEUE_HEADER + capacity * index)


def get_queue_pointers(state: int, capacity: int) -> tuple[Pointer, Pointer]:
    timestamps = as_ints(get_plane_address(state, capacity, 0))
    return timestamps, as_floats(get_plane_address(state, capacity, 1))


def request_larger_queue(call: Record, row: int) -> int:
    """Return WINDOW_FULL. The executor grows the queue and resumes the kernel at `row`."""
    call.first_row = row
    return WINDOW_FULL


def reduce_window(
    address: int,
    row_count: int,
    is_paired: bool,
    identity: Aggregate,
    lift: Lift,
    merge: Merge,
    finalize: Finalize,
) -> int:
    """Write each row's aggregate to scratch memory, then finalize each output in a SIMD pass."""
    call = get_call(address)
    xs, stops = as_floats(get_operand(call, call.output_count)), as_ints(call.stops)
    run, start, row = 0, 0, call.first_row
    while row < row_count:
        first, stop, last = row, row, min(row + SCRATCH_ROWS, row_count)
        scratch = as_floats(get_block(call.block).scratch - 8 * first)
        while row == stop < last:
            while stops[run] <= row:
                run, start = run + 1, stops[run]
            call.first_row, stop = row, min(stops[run], last)
            state = open_run(call, run, start)
            row = _slide_window(call, state, row, stop, scratch, is_paired, identity, lift, merge)
        for output in range(call.output_count):
            out = as_floats(get_operand(call, output))
            mode, min_samples, option = read_output_settings(call, output)
            for index in range(first, row):
                count, now, anchor = read_tuple((0.0, 0.0, 0.0), scratch, index, SCRATCH_ROWS)
                total = read_tuple(identity, scratch, index + 3 * SCRATCH_ROWS, SCRATCH_ROWS)
                result = to_finite(finalize(total, count, xs[index], now, anchor, mode, option))
                out[index] = result if count >= min_samples else math.nan
        if row < stop:
            return request_larger_queue(call, row)
    call.first_row = 0
    return DONE


def compute_lags(address: int, row_count: int) -> int:
    call = get_call(address)
    outputs = call.output_count
    lagged, xs = as_floats(get_operand(call, outputs)), as_floats(get_operand(call, outputs + 1))
    clock, span, mask = call.clock, call.span, call.capacity - 1
    run, start = 0, 0
    while start < row_count:
        state, stop = open_run(call, run, start), as_ints(call.stops)[run]
        header = as_ints(state)
        timestamps, values = get_queue_pointers(state, mask + 1)
        rows_seen, head, tail = header[ROWS_SEEN], header[HEAD], header[TAIL]
        row = max(start, call.first_row)
        while row < stop:
            now = as_ints(clock)[row] if clock else rows_seen
            while head < tail and timestamps[head & mask] < now - span:
                head += 1
            x = xs[row]
            if not math.isnan(x):
                if tail - head > mask:
                    break
                timestamps[tail & mask], values[tail & mask] = now, x
                tail += 1
            is_found = head < tail and timestamps[head & mask] == now - span
            lagged[row] = values[head & mask] if is_found else math.nan
            row, rows_seen = row + 1, rows_seen + 1
            # Fast path: a full window without missing values.
            while tail - head > span and not clock and row < stop and not math.isnan(xs[row]):
                timestamps[tail & mask], values[tail & mask] = rows_seen, xs[row]
                lagged[row] = values[(head + 1) & mask]
                row, rows_seen, head, tail = row + 1, rows_seen + 1, head + 1, tail + 1
        header[ROWS_SEEN], header[HEAD], header[TAIL] = rows_seen, head, tail
        if row < stop:
            return request_larger_queue(call, row)
        run, start = run + 1, stop
    call.first_row = 0
    for output in range(outputs):
        out, mode = as_floats(get_operand(call, output)), read_output_settings(call, output)[0]
        for row in range(row_count):
            change = lagged[row] if mode == SHIFT else xs[row] - lagged[row]
            out[row] = to_finite(change / lagged[row] if mode == PCT_CHANGE else change)
    return DONE


def compute_sums(address: int, row_count: int) -> int:
    return reduce_window(address, row_count, False, (0.0,), _lift_value, _add_1, _get_total)


def compute_means(address: int, row_count: int) -> int:
    return reduce_window(address, row_count, False, (0.0,), _lift_offset, _add_1, _get_mean)


def compute_variances(address: int, row_count: int) -> int:
    return reduce_window(address, row_count, False, (0.0,) * 2, _lift_squares, _add_2, _get_var)


def compute_weighted_means(address: int, row_count: int) -> int:
    return reduce_window(address, row_count, True, (0.0,) * 2, _lift_weights, _add_2, _get_average)


def compute_higher_moments(address: int, row_count: int) -> int:
    return reduce_window(address, row_count, False, (0.0,) * 4, _lift_powers, _add_4, _get_moment)


def compute_regressions(address: int, row_count: int) -> int:
    return reduce_window(address, row_count, True, (0.0,) * 5, _lift_products, _add_5, _get_cov)


def compute_trends(address: int, row_count: int) -> int:
    """Regress the input on the window's clock."""
    return reduce_window(address, row_count, False, (0.0,) * 5, _lift_trend, _add_5, _get_trend)


def compute_minima(address: int, row_count: int) -> int:
    identity = (math.inf,)
    return reduce_window(address, row_count, False, identity, _lift_value, _merge_min, _get_total)


def compute_maxima(address: int, row_count: int) -> int:
    identity = (-math.inf,)
    return reduce_window(address, row_count, False, identity, _lift_value, _merge_max, _get_total)


def compute_arg_minima(address: int, row_count: int) -> int:
    identity = (-math.inf, 0.0)
    return reduce_window(address, row_count, False, identity, _lift_argmin, _merge_argmax, _get_age)


def compute_arg_maxima(address: int, row_count: int) -> int:
    identity = (-math.inf, 0.0)
    return reduce_window(address, row_count, False, identity, _lift_argmax, _merge_argmax, _get_age)


def register_rolling(
    name: str,
    kernel: Kernel,
    work_words: int | Callable[[int], int],
    mode: int = 0,
    arity: int = 1,
    operator_class: type[WindowOperator] = WindowOperator,
    **option: Any,
) -> None:
    """Register a rolling operator. `option` names its extra argument, with two example values.

    `work_words` is the extra state per queue entry, or a function of the queue's capacity.
    """
    examples = {"window": 6, "min_samples": 6}, {"window": 9, "min_samples": 4}
    for key, values in option.items():
        examples[0][key], examples[1][key] = values
    fields: dict[str, Any] = {"options": ("min_samples", *option), "examples": examples}
    fields["count_work_words"] = work_words if callable(work_words) else partial(mul, work_words)
    register_operator(operator_class(name, kernel, "series", arity, (mode,), **fields))


def _slide_window(
    call: Record,
    state: int,
    row: int,
    stop: int,
    scratch: Pointer,
    is_paired: bool,
    identity: Aggregate,
    lift: Lift,
    merge: Merge,
) -> int:
    """Advance one series' window. Return `stop`, or the row at which the queue is full."""
    xs = as_floats(get_operand(call, call.output_count))
    ys = as_floats(get_operand(call, call.output_count + is_paired))
    clock, span, mask, size = call.clock, call.span, call.capacity - 1, len(identity)
    header = as_ints(state)
    timestamps, queue_xs = get_queue_pointers(state, mask + 1)
    queue_ys = as_floats(get_plane_address(state, mask + 1, 1 + is_paired))
    older = as_floats(get_plane_address(state, mask + 1, 2 + is_paired))
    rows_seen, head, split, tail = header[ROWS_SEEN], header[HEAD], header[SPLIT], header[TAIL]
    is_stale, newer = header[IS_STALE], read_tuple(identity, as_floats(state), OPERATOR_WORDS, 1)
    i = (split - 1) & mask
    origin, anchor = timestamps[i], (queue_xs[i], queue_ys[i])
    while row < stop:
        now = as_ints(clock)[row] if clock else rows_seen
        while head < tail and timestamps[head & mask] <= now - span:
            head += 1
        x, y = xs[row], ys[row]
        if not (math.isnan(x) or math.isnan(y)):
            if tail - head > mask:
                break
            i = tail & mask
            timestamps[i], queue_xs[i], queue_ys[i] = now, x, y
            newer, tail = merge(newer, lift(x, y, float(now - origin), anchor)), tail + 1
        if head >= split:
            split, is_stale = tail, 1
        if is_stale:
            i = (split - 1) & mask
            origin, anchor = timestamps[i], (queue_xs[i], queue_ys[i])
            total, newer, is_stale, position = identity, identity, 0, split
            while position > head:
                position -= 1
                i = position & mask
                entry = lift(queue_xs[i], queue_ys[i], float(timestamps[i] - origin), anchor)
                total = merge(entry, total)
                write_tuple(total, older, i * size, 1)
            position = split
            while position < tail:
                i = position & mask
                entry = lift(queue_xs[i], queue_ys[i], float(timestamps[i] - origin), anchor)
                newer, position = merge(newer, entry), position + 1
        count, total = float(tail - head), read_tuple(identity, older, (head & mask) * size, 1)
        _write_aggregate(scratch, row, (count, float(now - origin), anchor[0]), merge(total, newer))
        row, rows_seen = row + 1, rows_seen + 1
        # Fast path: each row evicts exactly one entry.
        fast_stop, is_dense = min(stop, row + split - head - 1), tail - head == span and not clock
        while row < fast_stop:
            now, x, y = rows_seen, xs[row], ys[row]
            if not is_dense:
                now = as_ints(clock)[row] if clock else rows_seen
                if not timestamps[head & mask] <= now - span < timestamps[(head + 1) & mask]:
                    break
            if math.isnan(x) or math.isnan(y):
                break
            i, head, tail = tail & mask, head + 1, tail + 1
            timestamps[i], queue_xs[i], queue_ys[i] = now, x, y
            newer = merge(newer, lift(x, y, float(now - origin), anchor))
            total = merge(read_tuple(identity, older, (head & mask) * size, 1), newer)
            _write_aggregate(scratch, row, (count, float(now - origin), anchor[0]), total)
            row, rows_seen = row + 1, rows_seen + 1
    header[ROWS_SEEN], header[HEAD], header[SPLIT], header[TAIL] = rows_seen, head, split, tail
    header[IS_STALE] = is_stale
    write_tuple(newer, as_floats(state), OPERATOR_WORDS, 1)
    return row


def _write_aggregate(
    scratch: Pointer, row: int, context: tuple[float, float, float], total: Aggregate
) -> None:
    write_tuple(context, scratch, row, SCRATCH_ROWS)
    write_tuple(total, scratch, row + 3 * SCRATCH_ROWS, SCRATCH_ROWS)


def _add_1(a: Aggregate, b: Aggregate) -> Aggregate:
    return (a[0] + b[0],)


def _add_2(a: Aggregate, b: Aggregate) -> Aggregate:
    return (a[0] + b[0], a[1] + b[1])


def _add_4(a: Aggregate, b: Aggregate) -> Aggregate:
    return (a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3])


def _add_5(a: Aggregate, b: Aggregate) -> Aggregate:
    return (a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4])


def _lift_value(x: float, y: float, now: float, anchor: Anchor) -> Aggregate:
    return (x,)


def _get_total(total: Aggregate, n: float, x: float, now: float, anchor: float, *_: float) -> float:
    return total[0]


def _lift_offset(x: float, y: float, now: float, anchor: Anchor) -> Aggregate:
    return (x - anchor[0],)


def _get_mean(total: Aggregate, n: float, x: float, now: float, anchor: float, *_: float) -> float:
    # This form is exact for constant windows, and integer windows with equal sums tie exactly.
    return anchor if abs(total[0]) <= 0 else (anchor * n + total[0]) / n


def _lift_squares(x: float, y: float, now: float, anchor: Anchor) -> Aggregate:
    d = x - anchor[0]
    return (d, d * d)


def _get_var(
    total: Aggregate, n: float, x: float, now: float, anchor: float, mode: float, ddof: float
) -> float:
    comoment = n * total[1] - total[0] * total[0]
    variance = (0.0 if comoment < 0 else comoment) / (n * (n - ddof)) if n > ddof else math.nan
    if mode == ZSCORE:
        return (x - anchor - total[0] / n) / math.sqrt(variance)
    return variance if mode == VAR else math.sqrt(variance)


def _lift_weights(x: float, weight: float, now: float, anchor: Anchor) -> Aggregate:
    return (weight, weight * (x - anchor[0]))


def _get_average(
    total: Aggregate, n: float, x: float, now: float, anchor: float, *_: float
) -> float:
    return anchor + total[1] / total[0]


def _lift_powers(x: float, y: float, now: float, anchor: Anchor) -> Aggregate:
    d = x - anchor[0]
    square = d * d
    return (d, square, square * d, square * square)


def _get_moment(
    total: Aggregate, n: float, x: float, now: float, anchor: float, mode: float, bias: float
) -> float:
    mean, second, third = total[0] / n, total[1] / n, total[2] / n
    variance = second - mean * mean
    if mode == SKEW:
        skew = (third - mean * (3 * second - 2 * mean * mean)) / (variance * math.sqrt(variance))
        return skew if bias else skew * math.sqrt(n * (n - 1)) / (n - 2)
    fourth = total[3] / n - mean * (4 * third - mean * (6 * second - 3 * mean * mean))
    excess = fourth / (variance * variance) - 3
    return excess if bias else ((n + 1) * excess + 6) * (n - 1) / ((n - 2) * (n - 3))


def _lift_products(x: float, y: float, now: float, anchor: Anchor) -> Aggregate:
    dx, dy = x - anchor[0], y - anchor[1]
    return (dx, dy, dx * dx, dy * dy, dx * dy)


def _compute_comoments(total: Aggregate, n: float) -> tuple[float, float, float]:
    """Return var(x), var(y) and cov(x, y), each multiplied by n squared."""
    x, y, xx, yy, xy = total
    return n * xx - x * x, n * yy - y * y, n * xy - x * y


def _get_cov(
    total: Aggregate, n: float, x: float, now: float, anchor: float, mode: float, ddof: float
) -> float:
    xx, yy, xy = _compute_comoments(total, n)
    if mode == COV:
        return xy / (n * (n - ddof)) if n > ddof else math.nan
    if mode == BETA:
        return xy / yy
    r = xy / math.sqrt(xx * yy)
    return math.copysign(1.0, r) if 1 < abs(r) < math.inf else r


def _lift_trend(x: float, y: float, now: float, anchor: Anchor) -> Aggregate:
    return _lift_products(x, now, now, (anchor[0], 0.0))


def _get_trend(
    total: Aggregate, n: float, x: float, now: float, anchor: float, mode: float, span: float
) -> float:
    values, clocks = total[0], total[1]
    if mode == LINEAR_MEAN:  # The weight of the current row is `span`.
        anchor_weight = span - now
        return anchor + (total[4] + anchor_weight * values) / (clocks + anchor_weight * n)
    xx, yy, xy = _compute_comoments(total, n)
    if mode == RSQUARE:
        return xy * xy / (xx * yy)
    slope = xy / yy
    return x - anchor - (values + slope * (n * now - clocks)) / n if mode == RESIDUAL else slope


def _merge_min(a: Aggregate, b: Aggregate) -> Aggregate:
    return (b[0] if b[0] < a[0] else a[0],)


def _merge_max(a: Aggregate, b: Aggregate) -> Aggregate:
    return (b[0] if b[0] > a[0] else a[0],)


def _lift_argmax(x: float, y: float, now: float, anchor: Anchor) -> Aggregate:
    return (x, now)


def _lift_argmin(x: float, y: float, now: float, anchor: Anchor) -> Aggregate:
    return (-x, now)


def _merge_argmax(a: Aggregate, b: Aggregate) -> Aggregate:
    return (b[0] if b[0] > a[0] else a[0], a[1] + (b[0] > a[0]) * (b[1] - a[1]))


def _get_age(total: Aggregate, n: float, x: float, now: float, *_: float) -> float:
    return now - total[1]


for _name, _mode in {"shift": SHIFT, "diff": DIFF, "pct_change": PCT_CHANGE}.items():
    _fields: dict[str, Any] = {"modes": (_mode,), "examples": ({"window": 3},), "scratch": 1}
    register_operator(WindowOperator(_name, compute_lags, "series", includes_start=True, **_fields))
register_rolling("rolling_sum", compute_sums, 1)
register_rolling("rolling_mean", compute_means, 1)
register_rolling("rolling_var", compute_variances, 2, VAR, ddof=(1, 0))
register_rolling("rolling_std", compute_variances, 2, STD, ddof=(1, 0))
register_rolling("rolling_zscore", compute_variances, 2, ZSCORE, ddof=(1, 0))
register_rolling("rolling_weighted_mean", compute_weighted_means, 2, arity=2)
register_rolling("rolling_skew", compute_higher_moments, 4, SKEW, bias=(False, True))
register_rolling("rolling_kurtosis", compute_higher_moments, 4, KURTOSIS, bias=(False, True))
register_rolling("rolling_cov", compute_regressions, 5, COV, arity=2, ddof=(1, 0))
register_rolling("rolling_corr", compute_regressions, 5, CORR, arity=2)
register_rolling("rolling_beta", compute_regressions, 5, BETA, arity=2)
register_rolling("rolling_slope", compute_trends, 5, SLOPE)
register_rolling("rolling_rsquare", compute_trends, 5, RSQUARE)
register_rolling("rolling_residual", compute_trends, 5, RESIDUAL)
register_rolling("rolling_linear_mean", compute_trends, 5, LINEAR_MEAN)
register_rolling("rolling_min", compute_minima, 1)
register_rolling("rolling_max", compute_maxima, 1)
register_rolling("rolling_arg_min", compute_arg_minima, 2)
register_rolling("rolling_arg_max", compute_arg_maxima, 2)
