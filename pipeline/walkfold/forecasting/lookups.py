"""Splits forecasting expressions into lookups on the grid and a row-wise remainder.

A row has an origin and a later target step. Whatever reads the target or a past-only covariate is
looked up at the origin, and everything else at the target step. No lookup can pass the origin
unless it reads known covariates only, which is what makes every feature causal.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from walkfold.forecasting.panel import ForecastPanel
from walkfold_features import Expr, WalkfoldError, col, lit
from walkfold_features.errors import suggest_name
from walkfold_features.expr.node import rewrite_graph, walk_graph
from walkfold_features.frames.columns import hash_category
from walkfold_features.ops.alignment import (
    ALIGNMENT_OPERATORS,
    AT_ORIGIN,
    HORIZON,
    LEAD,
    SEASONAL_LAG,
)
from walkfold_features.ops.pointwise import CATEGORY_COLUMN, COLUMN

HORIZON_COLUMN = "horizon"


@dataclass(frozen=True)
class Alignment:
    """Selects, for each row, the step at which an expression is looked up."""

    anchor: Literal["target", "origin", "season", "keys"]
    offset: int = 0
    season_length: int = 0
    """For "season": the latest step up to the origin that has the target step's phase."""
    key_digests: tuple[str, ...] = ()
    """For "keys": the latest step up to the origin that has the target step's `over` keys."""


@dataclass(frozen=True)
class Lookup:
    expression: Expr
    alignment: Alignment


def get_column_names(expression: Expr) -> set[str]:
    nodes = walk_graph([expression])
    return {node.arguments["name"] for node in nodes if node.operator in (COLUMN, CATEGORY_COLUMN)}


def is_known_in_advance(expression: Expr, panel: ForecastPanel) -> bool:
    return all(
        name != panel.target_name and panel.covariates[name].role != "past"
        for name in get_column_names(expression)
    )


def split_expressions(
    expressions: Mapping[str, Expr], panel: ForecastPanel
) -> tuple[dict[str, Expr], dict[str, Lookup]]:
    """Return row-wise expressions, and the lookup behind each column that they read."""
    _validate_columns(expressions, panel)
    lookups: dict[str, Lookup] = {}

    def look_up(expression: Expr, alignment: Alignment) -> Expr:
        if _has_alignment(expression):
            raise WalkfoldError(
                f"Only row-wise operators may follow lead, at_origin, seasonal_lag or horizon, "
                f"but {expression!r} nests them. Apply the window first, as in "
                'col("promo").rolling_sum(7).lead(7).'
            )
        if alignment.anchor == "target" and not is_known_in_advance(expression, panel):
            raise WalkfoldError(
                f"lead() requires covariates that are known in advance, but {expression!r} reads "
                "the target or a past-only column. Use shift() or seasonal_lag()."
            )
        name = f"{expression.digest} {alignment}"
        lookups[name] = Lookup(expression, alignment)
        return col(name)

    def split(node: Expr) -> Expr:
        arguments = node.arguments
        if node.operator is HORIZON:
            return col(HORIZON_COLUMN)
        if node.operator is LEAD:
            return look_up(node.inputs[0], Alignment("target", arguments["n"]))
        if node.operator is AT_ORIGIN:
            return look_up(*_hoist_shift(node.inputs[0], "origin"))
        if node.operator is SEASONAL_LAG:
            length = arguments["season_length"]
            offset = (1 - arguments["cycles"]) * length
            return look_up(node.inputs[0], Alignment("season", offset, length))
        if node.operator.name in ("lit", "missing"):
            return node
        # Lookups are float32, which cannot hold a timestamp, so clock arithmetic stays whole.
        reads_clock_only = not (get_column_names(node) or _has_alignment(node))
        if node.inputs and node.operator.scope == "row" and not reads_clock_only:
            return Expr(node.operator, [split(child) for child in node.inputs], arguments)
        if is_known_in_advance(node, panel):
            return look_up(*_hoist_shift(node, "target"))
        is_partitioned = node.by and node.operator.scope == "series"
        if is_partitioned and all(is_known_in_advance(key, panel) for key in node.by):
            return look_up(node, Alignment("keys", key_digests=tuple(k.digest for k in node.by)))
        return look_up(*_hoist_shift(node, "origin"))

    encoded = rewrite_graph(list(expressions.values()), lambda node: _encode_category(node, panel))
    return dict(zip(expressions, map(split, encoded), strict=True)), lookups


def _has_alignment(expression: Expr) -> bool:
    return any(node.operator in ALIGNMENT_OPERATORS for node in walk_graph([expression]))


def _hoist_shift(node: Expr, anchor: Literal["target", "origin"]) -> tuple[Expr, Alignment]:
    """The grid has no gaps, so a shift by rows is an offset and needs no state."""
    window = node.arguments.get("window")
    if node.operator.name == "shift" and isinstance(window, int) and not node.by + node.restart:
        return node.inputs[0], Alignment(anchor, -window)
    return node, Alignment(anchor)


def _encode_category(node: Expr, panel: ForecastPanel) -> Expr:
    """In a comparison with a string, replace the string's hash by its index in the categories."""
    if node.operator.name not in ("eq", "ne") or node.inputs[0].operator is not CATEGORY_COLUMN:
        return node
    column, constant = node.inputs
    covariate = panel.covariates.get(column.arguments["name"])
    indices = {
        hash_category(c): i for i, c in enumerate((covariate and covariate.categories) or ())
    }
    return Expr(node.operator, [column, lit(indices.get(constant.arguments["value"], -1))])


def _validate_columns(expressions: Mapping[str, Expr], panel: ForecastPanel) -> None:
    available = [panel.target_name, *panel.covariates]
    for feature_name, expression in expressions.items():
        if any(
            node.operator.name in ("by_asset", "table_col") for node in walk_graph([expression])
        ):
            raise WalkfoldError(
                f"The feature {feature_name!r} uses by_asset, cs_value or table_col, but in a "
                "forecasting run the series keys and side tables are columns. Read them with col()."
            )
        for name in sorted(get_column_names(expression).difference(available)):
            raise WalkfoldError(
                f"The feature {feature_name!r} reads {name!r}, which is neither the target nor a "
                f"covariate. {suggest_name(name, available)}"
            )
