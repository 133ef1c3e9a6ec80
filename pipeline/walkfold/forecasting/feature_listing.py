"""The features of a forecasting run as text."""

from collections.abc import Mapping

from walkfold.forecasting.features import FeaturePlan
from walkfold_features import Expr
from walkfold_features.expr.node import fold_graph
from walkfold_features.ops import Operator

LISTING_FILE = "features.txt"


def format_features(plan: FeaturePlan) -> str:
    """Return one line for each feature, after one for each subexpression that most contain."""
    placeholders: dict[str, Expr] = {}

    def abbreviate(node: Expr, children: Mapping[str, Expr]) -> Expr:
        if node.digest in placeholders:
            return placeholders[node.digest]
        return node._replace_children(children)

    def format_line(name: str, expression: Expr) -> str:
        cache_key = " ".join(["abbreviated", *placeholders])
        return f"{name} = {fold_graph(expression, cache_key, abbreviate)!r}"

    lines = []
    for name, expression in plan.definitions.items():
        lines.append(format_line(f"{name}()", expression))
        if expression.children:  # A constant is shorter than its name.
            placeholders[expression.digest] = Expr(Operator(name, arity=0))
    return "\n".join([*lines, "", *(format_line(*item) for item in plan.features.items()), ""])
