"""Cross-sectional operators. They reduce the rows of a time step in asset id order."""

import math
from typing import Any

from walkfold_features.engine.abi import (
    DONE,
    Record,
    as_floats,
    as_ints,
    get_call,
    get_operand,
    to_finite,
)
from walkfold_features.engine.kernels import SORT_BUFFERS, sort_rows, to_sortable_bits
from walkfold_features.ops.base import Operator, register_operator

SUM, MEAN, STD, MIN, MAX = range(5)
MAX_PAIRWISE_COUNT = 200  # Up to this row count, pairwise comparison is faster than sorting.

_STD_FIELDS: dict[str, Any] = {"modes": (STD,), "options": ("ddof",), "examples": ({"ddof": 1},)}


def aggregate_cross_section(address: int, row_count: int) -> int:
    """Broadcast an aggregate to each row of its cross-section. A second input holds weights."""
    call = get_call(address)
    out = as_floats(get_operand(call, 0))
    members = as_ints(call.members)
    mode = as_floats(call.settings)[0]
    section, start = 0, 0
    while start < row_count:
        stop = as_ints(call.stops)[section]
        if mode in (MIN, MAX):
            result = to_finite(_compute_extreme(call, start, stop, 1.0 if mode == MAX else -1.0))
        else:
            result = to_finite(_compute_moment(call, start, stop, mode))
        for index in range(start, stop):
            out[members[index]] = result
        section, start = section + 1, stop
    return DONE


def rank_cross_section(address: int, row_count: int) -> int:
    call = get_call(address)
    out = as_floats(get_operand(call, 0))
    xs = as_floats(get_operand(call, 2 + SORT_BUFFERS))
    members = as_ints(call.members)
    row_indices = as_ints(get_operand(call, 1))
    keys = as_floats(get_operand(call, 2))
    bits = as_ints(get_operand(call, 2))
    section, start = 0, 0
    while start < row_count:
        stop, count = as_ints(call.stops)[section], 0
        for index in range(start, stop):
            row = members[index]
            out[row], keys[count], row_indices[count] = math.nan, xs[row], row
            count += not math.isnan(xs[row])
        if count <= MAX_PAIRWISE_COUNT:
            for index in range(count):
                x, doubled_rank = keys[index], 1
                for other in range(count):
                    doubled_rank += int(keys[other] < x) + int(keys[other] <= x)
                out[row_indices[index]] = doubled_rank / (2 * count)
        else:
            for index in range(count):
                bits[index] = to_sortable_bits(bits[index])
            sort_rows(call, 2, get_operand(call, 1), count)
            first, end = 0, 0
            for index in range(count):
                if index == end:
                    first = index
                    while end < count and bits[end] == bits[first]:
                        end += 1
                out[row_indices[index]] = (first + end + 1) / (2 * count)
        section, start = section + 1, stop
    return DONE


def _compute_extreme(call: Record, start: int, stop: int, sign: float) -> float:
    xs, members, maximum = as_floats(get_operand(call, 1)), as_ints(call.members), -math.inf
    for index in range(start, stop):
        x = sign * xs[members[index]]
        maximum = x if x > maximum else maximum
    return sign * maximum


def _compute_moment(call: Record, start: int, stop: int, mode: float) -> float:
    xs, members = as_floats(get_operand(call, 1)), as_ints(call.members)
    weights, is_weighted = as_floats(get_operand(call, call.input_count)), call.input_count == 2
    while math.isnan(xs[members[start]]) or math.isnan(weights[members[start]]):
        start += 1
        if start == stop:
            return math.nan
    # Sums are centered on one member, so equal values have a variance of exactly 0.
    anchor = 0.0 if mode == SUM else xs[members[start]]
    count, total, squares = 0.0, 0.0, 0.0
    for index in range(start, stop):
        x, weight = xs[members[index]], weights[members[index]] if is_weighted else 1.0
        if not (math.isnan(x) or math.isnan(weight)):
            d = x - anchor
            count, total, squares = count + weight, total + weight * d, squares + d * d
    if mode != STD:
        return total if mode == SUM else anchor + total / count
    denominator = count - as_floats(call.settings)[1]
    squared_deviations = max(squares - total * total / count, 0.0)
    return math.sqrt(squared_deviations / denominator) if denominator > 0 else math.nan


for _name, _mode in {"cs_sum": SUM, "cs_mean": MEAN, "cs_min": MIN, "cs_max": MAX}.items():
    register_operator(Operator(_name, aggregate_cross_section, "section", modes=(_mode,)))
register_operator(Operator("cs_weighted_mean", aggregate_cross_section, "section", 2, (MEAN,)))
register_operator(Operator("cs_std", aggregate_cross_section, "section", **_STD_FIELDS))
register_operator(Operator("cs_rank", rank_cross_section, "section", scratch=1 + SORT_BUFFERS))
