"""Expression constructors: columns, constants, clocks, row-wise reductions and conditionals."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from walkfold_features.errors import WalkfoldError
from walkfold_features.expr import node
from walkfold_features.expr.expr import Expr
from walkfold_features.frames.conversion import normalize_asset_id
from walkfold_features.ops.alignment import HORIZON
from walkfold_features.ops.pointwise import CALENDAR_PARTS, COLUMN, TABLE_COLUMN
from walkfold_features.windows import Window, normalize_window

Value = Expr | float | None
Case = tuple[Expr, Expr]
"""A condition, and the value where it is met."""


def col(name: str) -> Expr:
    """A column of the input."""
    return Expr(COLUMN, (), {"name": node.require_string("A column's name", name)})


def lit(value: float | None) -> Expr:
    """A constant. None is missing."""
    return Expr._coerce(value)


def by_asset(values: Mapping[Any, float | None]) -> Expr:
    """A constant for each asset id; missing for other assets."""
    pairs = [
        [normalize_asset_id(key), node.require_number(f"The value for {key!r}", value, -math.inf)]
        for key, value in values.items()
        if value is not None and value == value and value not in (math.inf, -math.inf)
    ]
    return Expr._apply("by_asset", values=sorted(pairs, key=repr))


def table_col(
    table: str,
    column: str,
    by: str | Sequence[str] | Mapping[str, Expr] | None = None,
    max_age: int | str | timedelta | None = None,
) -> Expr:
    """The latest known value in a side table, among its rows that match `by`.

    With `max_age`, a duration or a number of time units, a value expires that long after it became
    known. This bounds the state when `by` never repeats, as a date does not.
    """
    arguments: dict[str, Any] = {
        "table": node.require_string("A table's name", table),
        "column": node.require_string("A column's name", column),
        "by": None,
    }
    if isinstance(max_age, str | timedelta):
        arguments["max_age"] = normalize_window(max_age, min_length=0)
    elif max_age is not None:
        arguments["max_age"] = node.require_integer("max_age", max_age, 0, 2**62)
    if by is None:
        return Expr(TABLE_COLUMN, (), arguments)
    names = [by] if isinstance(by, str) else [node.require_string("A column's name", n) for n in by]
    keys = Expr._to_categories(list(by.values()) if isinstance(by, Mapping) else names)
    return Expr(TABLE_COLUMN, keys, arguments | {"by": names})


def step_number() -> Expr:
    """0 on the stream's first time step, then 1, 2 and so on."""
    return Expr._apply("step_number")


def horizon() -> Expr:
    """In a forecasting run, the number of steps from the origin to the forecast step."""
    return Expr(HORIZON)


def time_value() -> Expr:
    """The row's time as a number of time units, exact up to 2**53."""
    return Expr._apply("time_value")


def calendar(part: str) -> Expr:
    """In local time: second, minute, hour, second_of_day, weekday (Monday is 1), day,
    ordinal_day, month, quarter or year."""
    part = node.require_choice("A calendar part", part, CALENDAR_PARTS)
    return Expr._apply("calendar", part=part)


def time_since_last_row(unit: Window = "1s") -> Expr:
    """How long ago the asset's previous row was, in multiples of a duration or of Steps(n)."""
    return Expr._apply("time_since_last_row", window=normalize_window(unit))


def min_horizontal(*values: Value | Iterable[Value]) -> Expr:
    """The lowest of several values, skipping missing ones."""
    return Expr._fold("min_horizontal", _flatten_terms(values))


def max_horizontal(*values: Value | Iterable[Value]) -> Expr:
    """The highest of several values, skipping missing ones."""
    return Expr._fold("max_horizontal", _flatten_terms(values))


def sum_horizontal(*values: Value | Iterable[Value]) -> Expr:
    """The sum of several values, skipping missing ones; missing if all are."""
    return Expr._fold("sum_horizontal", _flatten_terms(values))


def mean_horizontal(*values: Value | Iterable[Value]) -> Expr:
    """The mean of several values, skipping missing ones."""
    terms = _flatten_terms(values)
    return sum_horizontal(terms) / (len(terms) - sum_horizontal(term.is_null() for term in terms))


def when(*conditions: Expr) -> "When":
    """Starts `when(a).then(x).when(b, c).then(y).otherwise(z)`. A missing condition is not met."""
    return When([], conditions)


class When:
    def __init__(self, cases: list[Case], conditions: Sequence[Expr]) -> None:
        self._cases, self._condition = cases, Expr._fold("and", _flatten_terms(conditions))

    def then(self, value: Value) -> "Then":
        then = Then.__new__(Then)
        then._cases = [*self._cases, (self._condition, Expr._coerce(value))]
        return then


class Then(Expr):
    """Already an expression, which is missing where no condition is met."""

    _cases: list[Case]

    def when(self, *conditions: Expr) -> When:
        return When(self._cases, conditions)

    def otherwise(self, value: Value) -> Expr:
        choice = Expr._coerce(value)
        for condition, then in reversed(self._cases):
            choice = Expr._apply("when", condition, then, choice)
        return choice

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            """Build the node lazily, since each further case changes every node of the chain."""
            if vars(self).keys() == {"_cases"}:
                vars(self).update(vars(self.otherwise(None)))
            return object.__getattribute__(self, name)


def _flatten_terms(values: Iterable[Any]) -> list[Expr]:
    terms = []
    for value in values:
        group = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        terms += [col(term) if isinstance(term, str) else Expr._coerce(term) for term in group]
    if not terms:
        raise WalkfoldError("A row-wise function needs at least one expression, and got none.")
    return terms
