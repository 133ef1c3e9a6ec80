"""The `Expr` class, its text form, and its JSON form as a topologically sorted node list."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from walkfold_features.errors import WalkfoldError
from walkfold_features.expr.methods import (
    CrossMethods,
    ForecastMethods,
    Groups,
    RollingMethods,
    RunningMethods,
)
from walkfold_features.expr.node import (
    Node,
    decode_argument,
    encode_argument,
    fold_graph,
    walk_graph,
)
from walkfold_features.ops import OPERATORS, Operator
from walkfold_features.ops.alignment import ALIGNMENT_OPERATORS
from walkfold_features.ops.pointwise import CATEGORY_COLUMN, COLUMN, OUTPUT, TABLE_COLUMN
from walkfold_features.ops.stepwise import restore_operator
from walkfold_features.windows import Steps, Warmup, get_max_row_count, to_nanoseconds

MAX_TEXT_LENGTH = 1_000  # Shared subexpressions repeat, so the text could grow exponentially.
OPERATOR_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "mod": "%", "pow": "**",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|",
}  # fmt: skip
MIRRORED_SYMBOLS = {"lt": ">", "le": ">="}
CONSTANT_OPERATORS = ("lit", "missing")
METHOD_NAMES = {"cs_weighted_mean": "cs_mean"}

_UNREGISTERED = {
    each.name: each
    for each in (COLUMN, CATEGORY_COLUMN, OUTPUT, TABLE_COLUMN, *ALIGNMENT_OPERATORS)
}
_CHILD_FIELDS = ("inputs", "by", "restart")


def format_expression(root: Node) -> str:
    return fold_graph(root, "text", _render_node)


class Expr(ForecastMethods, RollingMethods, RunningMethods, CrossMethods):
    """A feature: one number for each row, from nothing later than that row's time step."""

    def over(self, *keys: Groups) -> "Expr":
        """Gives each asset a separate past for each value of the keys, such as the hour."""
        return self._partition_by("over", self._to_categories(keys), [])

    def restart_on(self, *labels: Groups) -> "Expr":
        """Forgets an asset's past whenever one of the labels changes, such as the date."""
        return self._partition_by("restart_on", [], self._to_categories(labels))

    @property
    def warmup(self) -> Warmup:
        """How much history comes before the first value whose windows are all full."""
        return fold_graph(self, "warmup", _compute_warmup)

    def __repr__(self) -> str:
        return format_expression(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return deserialize_expression, (serialize_graph({"": self}),)

    def _partition_by(self, method: str, by: Sequence["Expr"], restart: Sequence["Expr"]) -> "Expr":
        def partition_node(node: Expr, results: Mapping[str, Expr]) -> Expr:
            node = node._replace_children(results)
            if node.operator.scope != "series":
                return node
            keys = (*node.by, *by), (*node.restart, *restart)
            return Expr(node.operator, node.inputs, node.arguments, *keys)

        cache_key = " ".join([method, *(each.digest for each in (*by, *restart))])
        result = fold_graph(self, cache_key, partition_node)
        if result.digest == self.digest:
            raise WalkfoldError(
                f"{method}() takes at least one column, and changes what looks at an asset's "
                f"past, which {self!r} does not. To compare assets in groups, use cs_*(by=...)."
            )
        return result


def serialize_graph(expressions: Mapping[str, Expr]) -> dict[str, Any]:
    nodes = walk_graph(expressions.values())
    indices = {node.digest: index for index, node in enumerate(nodes)}
    sources: list[dict[str, str]] = []
    entries = []
    for node in nodes:
        entry: dict[str, Any] = {"op": node.operator.name}
        if source := node.operator.source:
            sources += [source] * (source not in sources)
            entry["source"] = sources.index(source)
        if node.arguments:
            entry["arguments"] = {name: _to_json(each) for name, each in node.arguments.items()}
        for key in _CHILD_FIELDS:
            if children := getattr(node, key):
                entry[key] = [indices[child.digest] for child in children]
        entries.append(entry)
    features = [[name, indices[root.digest]] for name, root in expressions.items()]
    return {"features": features, "nodes": entries, "sources": sources}


def deserialize_graph(stored: Mapping[str, Any]) -> dict[str, Expr]:
    nodes: list[Expr] = []
    for entry in stored["nodes"]:
        inputs, by, restart = (
            [nodes[index] for index in entry.get(key, ())] for key in _CHILD_FIELDS
        )
        encoded = entry.get("arguments", {})
        arguments = {name: decode_argument(value) for name, value in encoded.items()}
        operator = _resolve_operator(entry, stored["sources"])
        nodes.append(Expr(operator, inputs, arguments, by, restart))
    return {name: nodes[index] for name, index in stored["features"]}


def deserialize_expression(stored: Mapping[str, Any]) -> Expr:
    return deserialize_graph(stored)[""]


def _render_node(node: Node, texts: Mapping[str, str]) -> str:
    text = _render_call(node, [texts[each.digest] for each in node.inputs])
    for method, labels in (("over", node.by), ("restart_on", node.restart)):
        listed = ", ".join(texts[each.digest] for each in labels)
        if labels and node.operator.scope == "section":
            text = f"{text[:-1]}{'' if text.endswith('()') else ', '}by=[{listed}])"
        elif labels:  # The method applies to all subexpressions, so it is printed once.
            text = text.replace(f".{method}({listed})", "") + f".{method}({listed})"
    half = MAX_TEXT_LENGTH // 2
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:half]} ... {text[-half:]}"


def _render_call(node: Node, inputs: list[str]) -> str:
    name, arguments = node.operator.name, node.arguments
    if node.operator.source:
        return f"{name}({', '.join(inputs + _render_keywords(dict(arguments)))})"
    if name in OPERATOR_SYMBOLS:
        return _render_symbol(node, inputs)
    if name in CONSTANT_OPERATORS:
        return repr(arguments.get("value")).removesuffix(".0")
    if name in ("col", "label"):
        return f"col({arguments['name']!r})"
    if name == "categorical" and node.inputs[0].operator.name == "lit":
        return inputs[0]
    if name == "table_col":
        return _render_lookup(node, inputs)
    if name == "when":
        return "when({}).then({}).otherwise({})".format(*inputs)
    if name == "output":
        return f"{inputs[0]}[{arguments['index']}]"
    if name == "by_asset":
        return f"by_asset({{{', '.join(f'{a!r}: {value!r}' for a, value in arguments['values'])}}})"
    if not inputs or name.endswith("horizontal"):
        return f"{name}({', '.join(inputs + _render_arguments(node))})"
    receiver = _render_receiver(node.inputs[0], inputs[0])
    parameters = ", ".join(inputs[1:] + _render_arguments(node))
    return f"{receiver}.{METHOD_NAMES.get(name, name)}({parameters})"


def _wrap_infix(node: Node, text: str) -> str:
    return f"({text})" if node.operator.name in OPERATOR_SYMBOLS else text


def _render_receiver(node: Node, text: str) -> str:
    return f"lit({text})" if node.operator.name in CONSTANT_OPERATORS else _wrap_infix(node, text)


def _render_symbol(node: Node, inputs: list[str]) -> str:
    name, (left, right) = node.operator.name, map(_wrap_infix, node.inputs, inputs)
    if name in MIRRORED_SYMBOLS and node.inputs[0].operator.name in CONSTANT_OPERATORS:
        return f"{right} {MIRRORED_SYMBOLS[name]} {left}"
    if name == "pow":  # `**` binds more tightly than unary minus.
        left = _render_receiver(node.inputs[0], inputs[0])
    return f"{left} {OPERATOR_SYMBOLS[name]} {right}"


def _render_lookup(node: Node, inputs: list[str]) -> str:
    arguments = dict(node.arguments)
    arguments.pop("is_label", None)
    parts = [repr(arguments.pop("table")), repr(arguments.pop("column"))]
    if (by := arguments.pop("by")) is not None:
        is_shared = inputs == [f"col({name!r})" for name in by]
        pairs = ", ".join(f"{name!r}: {text}" for name, text in zip(by, inputs, strict=True))
        parts.append(f"by={by!r}" if is_shared else f"by={{{pairs}}}")
    return f"table_col({', '.join(parts + _render_keywords(arguments))})"


def _render_arguments(node: Node) -> list[str]:
    """Return a built-in operator's non-default arguments as its method accepts them."""
    arguments = dict(node.arguments)
    window, decay = arguments.pop("window", None), arguments.pop("decay", None)
    defaults = {"ddof": 1, "adjust": True, "bias": decay is None, "min_samples": 1}
    leading = [repr(arguments.pop("quantile"))] if "quantile" in arguments else []
    if decay is not None:
        leading.append(_render_decay(window, decay))
    elif window is not None and arguments.pop("is_limited", True):
        leading.append(repr(window))
        defaults["min_samples"] = get_max_row_count(window) or 1
    changed = {
        name: v for name, v in arguments.items() if name not in defaults or v != defaults[name]
    }
    return leading + _render_keywords(changed)


def _render_decay(window: int | Steps | str, decay: float) -> str:
    if isinstance(window, str):
        return f"half_life={window!r}"
    if isinstance(window, Steps) and 0 < decay < 1:
        return f"half_life=Steps({math.log(0.5, decay):.9g})"
    return f"alpha={1 - decay:.9g}"


def _render_keywords(arguments: dict[str, object]) -> list[str]:
    return [
        f"{name}=<{' x '.join(map(str, value.shape))} array>"
        if isinstance(value, np.ndarray)
        else f"{name}={value!r}"
        for name, value in arguments.items()
    ]


def _compute_warmup(node: Node, warmups: Mapping[str, Warmup]) -> Warmup:
    inputs = [Warmup(), *(warmups[child.digest] for child in node.children)]
    parts: Any = zip(_to_warmup(node.operator.get_lookback(node.arguments)), *inputs, strict=True)
    return Warmup(*(lookback + max(children) for lookback, *children in parts))


def _to_warmup(window: int | Steps | str | None) -> Warmup:
    if isinstance(window, str):
        return Warmup(elapsed=timedelta(microseconds=-(-to_nanoseconds(window) // 1000)))
    return Warmup(steps=window.count) if isinstance(window, Steps) else Warmup(rows=window or 0)


def _to_json(argument: Any) -> Any:
    is_json = argument is None or isinstance(argument, int | float | str | list)
    return argument if is_json else encode_argument(argument)


def _resolve_operator(entry: Mapping[str, Any], sources: list[dict[str, str]]) -> Operator:
    if "source" not in entry:
        return _UNREGISTERED.get(entry["op"]) or OPERATORS[entry["op"]]
    return restore_operator(sources[entry["source"]])
