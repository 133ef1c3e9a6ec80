"""Stateless operators: columns, clocks, the calendar, per-asset constants and arithmetic.

A `@stepwise` function's name is its stored operator name. Booleans are 1.0 or 0.0, and a missing
input gives a missing result.
"""

import math
from dataclasses import dataclass

import numpy as np

from walkfold_features.engine.abi import (
    DONE,
    as_floats,
    as_ints,
    get_call,
    get_operand,
    open_run,
    to_finite,
)
from walkfold_features.engine.memory import AssetConstants
from walkfold_features.frames.conversion import Keys
from walkfold_features.frames.temporal import find_transitions
from walkfold_features.ops.base import Arguments, Operator, register_operator
from walkfold_features.ops.stepwise import stepwise
from walkfold_features.windows import NANOSECONDS

HEADER_LENGTH = 3

# The plan resolves these operators itself, so they have no kernel and are not registered.
COLUMN = Operator("col", arity=0)
CATEGORY_COLUMN = Operator("label", arity=0)
TABLE_COLUMN = Operator("table_col", arity=0)
OUTPUT = Operator("output")
CALENDAR_PARTS = (
    "second", "minute", "hour", "second_of_day", "weekday",
    "year", "month", "day", "ordinal_day", "quarter",
)  # fmt: skip
SECOND, MINUTE, HOUR, SECOND_OF_DAY, WEEKDAY, YEAR, MONTH, DAY, ORDINAL_DAY, QUARTER = range(10)
CALENDAR_EXAMPLES = tuple({"part": part} for part in CALENDAR_PARTS)
BY_ASSET_EXAMPLES = ({"values": [[0, 2.0], [2, 0.5]]},)


def build_local_time_settings(keys: Keys, is_monotonic: bool) -> list[int]:
    """Transitions and offsets are in seconds, which float64 settings represent exactly."""
    starts, offsets = find_transitions(str(keys.time_zone))
    ticks_per_second = NANOSECONDS["s"] // NANOSECONDS[str(keys.time_unit)]
    return [ticks_per_second, is_monotonic, len(starts), *starts, *offsets]


def compute_local_time(address: int, row_count: int) -> int:
    """Equals `LocalClock.convert_to_local` if `is_monotonic`, and else the wall-clock time."""
    call = get_call(address)
    out, times = as_ints(get_operand(call, 0)), as_ints(get_operand(call, 1))
    settings = as_floats(call.settings)
    scale, is_monotonic, count = int(settings[0]), int(settings[1]), int(settings[2])
    starts = as_floats(call.settings + 8 * HEADER_LENGTH)
    offsets = as_floats(call.settings + 8 * (HEADER_LENGTH + count))
    index = count // 2
    for row in range(row_count):
        time = times[row]
        while index > 0 and time < int(starts[index]) * scale:
            index -= 1
        while index + 1 < count and time >= int(starts[index + 1]) * scale:
            index += 1
        out[row] = time + int(offsets[index]) * scale
        if is_monotonic and index:
            out[row] = max(out[row], int(starts[index] + offsets[index - 1]) * scale - 1)
    return DONE


def read_clock(address: int, row_count: int) -> int:
    call = get_call(address)
    out, clock = as_floats(get_operand(call, 0)), as_ints(call.clock)
    for row in range(row_count):
        out[row] = clock[row]
    return DONE


def read_calendar(address: int, row_count: int) -> int:
    call = get_call(address)
    out, times = as_floats(get_operand(call, 0)), as_ints(call.clock)
    part, day_length = int(as_floats(call.settings)[0]), int(as_floats(call.settings)[1])
    second_length = max(day_length // 86_400, 1)
    midnight, date_part = times[0] + 1, 0
    for row in range(row_count):
        if not midnight <= times[row] < midnight + day_length:
            days = times[row] // day_length
            midnight, date_part = days * day_length, _get_date_part(days, max(part, WEEKDAY))
        if part >= WEEKDAY:
            out[row] = date_part
        else:
            second = (times[row] - midnight) // second_length
            out[row] = (second % 60, second // 60 % 60, second // 3600, second)[part]
    return DONE


@dataclass(frozen=True, eq=False)
class CalendarOperator(Operator):
    def get_settings(self, arguments: Arguments, keys: Keys) -> list[float]:
        day_length = NANOSECONDS["d"] // NANOSECONDS[keys.time_unit or "ns"]
        return [CALENDAR_PARTS.index(arguments["part"]), day_length]


def read_constant(address: int, row_count: int) -> int:
    call = get_call(address)
    out, run, start = as_floats(get_operand(call, 0)), 0, 0
    while start < row_count:
        value, stop = to_finite(as_floats(open_run(call, run, start))[0]), as_ints(call.stops)[run]
        for row in range(start, stop):
            out[row] = value
        run, start = run + 1, stop
    return DONE


@dataclass(frozen=True, eq=False)
class ByAssetOperator(Operator):
    def create_state(self, arguments: Arguments, keys: Keys) -> AssetConstants:
        values = {keys.pack_asset_id(asset): value for asset, value in arguments["values"]}
        return AssetConstants(values)


@stepwise({"value": 1.5})
def lit(*, value: float) -> float:
    return value


@stepwise()
def missing() -> float:
    return math.nan


@stepwise()
def add(x: float, y: float) -> float:
    return x + y


@stepwise()
def sub(x: float, y: float) -> float:
    return x - y


@stepwise()
def mul(x: float, y: float) -> float:
    return x * y


@stepwise()
def truediv(x: float, y: float) -> float:
    return x / y


@stepwise()
def mod(x: float, y: float) -> float:
    return x - y * np.floor(x / y)


@stepwise(name="pow")
def compute_power(x: float, y: float) -> float:
    if math.isnan(x) or math.isnan(y):
        return math.nan
    return x * x if y == 2 else math.pow(x, y)


@stepwise()
def lt(x: float, y: float) -> float:
    return _encode_bool(x < y, x, y)


@stepwise()
def le(x: float, y: float) -> float:
    return _encode_bool(x <= y, x, y)


@stepwise()
def eq(x: float, y: float) -> float:
    return _encode_bool(x == y, x, y)


@stepwise()
def ne(x: float, y: float) -> float:
    return _encode_bool(x != y, x, y)


@stepwise(name="and")
def compute_and(x: float, y: float) -> float:
    return 0.0 if (x == 0) | (y == 0) else _encode_bool(True, x, y)


@stepwise(name="or")
def compute_or(x: float, y: float) -> float:
    return 1.0 if (abs(x) > 0) | (abs(y) > 0) else _encode_bool(False, x, y)


@stepwise()
def when(condition: float, then: float, otherwise: float) -> float:
    return then if abs(condition) > 0 else otherwise


@stepwise()
def is_null(x: float) -> float:
    return 1.0 if math.isnan(x) else 0.0


@stepwise()
def fill_null(x: float, value: float) -> float:
    return value if math.isnan(x) else x


@stepwise()
def clip(x: float, lower: float, upper: float) -> float:
    return lower if x < lower else upper if x > upper else x


@stepwise(name="abs")
def compute_abs(x: float) -> float:
    return abs(x)


@stepwise()
def sign(x: float) -> float:
    return 1.0 if x > 0 else -1.0 if x < 0 else x


@stepwise()
def floor(x: float) -> float:
    return np.floor(x)


@stepwise()
def sqrt(x: float) -> float:
    return math.sqrt(x)


@stepwise()
def log(x: float) -> float:
    return math.log(x)


@stepwise()
def log1p(x: float) -> float:
    return math.log1p(x)


@stepwise()
def exp(x: float) -> float:
    return math.exp(x)


@stepwise()
def tanh(x: float) -> float:
    return math.tanh(x)


@stepwise()
def sin(x: float) -> float:
    return math.sin(x)


@stepwise()
def cos(x: float) -> float:
    return math.cos(x)


@stepwise()
def min_horizontal(x: float, y: float) -> float:
    return y if math.isnan(x) | (y < x) else x


@stepwise()
def max_horizontal(x: float, y: float) -> float:
    return y if math.isnan(x) | (y > x) else x


@stepwise()
def sum_horizontal(x: float, y: float) -> float:
    return y if math.isnan(x) else x if math.isnan(y) else x + y


def _count_days_before(year: int) -> int:
    """Return the number of days from 1970-01-01 to January 1 of `year`."""
    years = year - 1
    return 365 * years + years // 4 - years // 100 + years // 400 - 719_162


def _get_date_part(days: int, part: int) -> int:
    if part == WEEKDAY:
        return (days + 3) % 7 + 1
    year = 1971 + math.floor(days / 365.2425)
    while _count_days_before(year) > days:
        year -= 1
    day_index = days - _count_days_before(year)
    before_march = _count_days_before(year + 1) - _count_days_before(year) - 306
    if day_index < before_march:
        month, day = 1 + day_index // 31, 1 + day_index % 31
    else:  # From March on, every five months have 153 days.
        month_index = (5 * (day_index - before_march) + 2) // 153
        month, day = 3 + month_index, 1 + day_index - before_march - (153 * month_index + 2) // 5
    return (year, month, day, day_index + 1, (month + 2) // 3)[part - YEAR]


def _encode_bool(is_true: bool, x: float, y: float) -> float:
    return math.nan if math.isnan(x) | math.isnan(y) else 1.0 if is_true else 0.0


for _operator in (
    Operator("step_number", read_clock, arity=0, clock="step"),
    Operator("time_value", read_clock, arity=0, clock="time"),
    CalendarOperator("calendar", read_calendar, arity=0, clock="time", examples=CALENDAR_EXAMPLES),
    ByAssetOperator("by_asset", read_constant, arity=0, examples=BY_ASSET_EXAMPLES),
):
    register_operator(_operator)
