"""Expression graph nodes, graph traversals and argument validation."""

import hashlib
import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self, TypeGuard, cast

import numpy as np

from walkfold_features.errors import WalkfoldError, suggest_name
from walkfold_features.frames.columns import hash_category
from walkfold_features.ops import OPERATORS, Operator
from walkfold_features.ops.base import Arguments
from walkfold_features.ops.pointwise import CATEGORY_COLUMN, COLUMN, TABLE_COLUMN
from walkfold_features.windows import Steps

MAX_DEPTH = 5_000
"""The longest chain of operators in one expression."""
VALUE_PRESERVING_OPERATORS = ("shift", "forward_fill")
"""These return an earlier value unchanged, so they also apply to categories."""


def is_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is real. numpy registers timedelta64 as Real, but not bool_."""
    return isinstance(value, Real | np.bool_) and not isinstance(value, np.timedelta64)


def require_integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    if not (is_number(value) and low <= value <= high and isinstance(value, Integral)):
        allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise WalkfoldError(f"{name} is a whole number {allowed}, not {value!r}. Change it.")
    return int(value)


def require_number(name: str, value: object, low: float, high: float = math.inf) -> float:
    if not (is_number(value) and low <= value <= high and math.isfinite(value)):
        allowed = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise WalkfoldError(f"{name} is a number {allowed}, not {value!r}. Change it.")
    return float(value)


def require_string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise WalkfoldError(f"{name} is a string, not {value!r}. Put it in quotes.")
    return value


def require_choice(name: str, value: object, valid: Collection[str]) -> str:
    if (choice := require_string(name, value)) not in valid:
        raise WalkfoldError(f"{name} cannot be {choice!r}. {suggest_name(choice, valid)}")
    return choice


class Node:
    """An operator applied to inputs. Nodes that compute the same thing have the same digest."""

    def __init__(
        self,
        operator: Operator,
        inputs: Sequence[Self] = (),
        arguments: Arguments | None = None,
        by: Sequence[Self] = (),
        restart: Sequence[Self] = (),
    ) -> None:
        self.operator = operator
        self.inputs: tuple[Any, ...] = tuple(inputs)
        self.arguments: Arguments = arguments or {}
        self.by: tuple[Any, ...] = tuple(by)
        self.restart: tuple[Any, ...] = tuple(restart)
        self.children = self.inputs + self.by + self.restart
        self.depth: int = 1 + max((child.depth for child in self.children), default=0)
        if self.depth > MAX_DEPTH:
            raise WalkfoldError(
                f"An expression nests at most {MAX_DEPTH:,} operators deep, and this one goes "
                "deeper. Use a rolling or cumulative operator, or sum_horizontal, for the loop."
            )
        # These digests are the keys of stored stream state, so their definition must not change.
        parts = [[child.digest for child in part] for part in (self.inputs, self.by, self.restart)]
        identity = [operator.name, operator.source, self.arguments, parts]
        text = json.dumps(identity, sort_keys=True, default=encode_argument)
        self.digest: str = hashlib.sha256(text.encode()).hexdigest()[:24]
        self.cache: dict[str, Any] = {}

    @property
    def is_categorical(self) -> bool:
        """Whether the values are category ids, which models must not treat as magnitudes."""
        return self._find_source().operator.name == "categorical"

    def _find_source(self) -> Self:
        """Return the node whose values this one shifts or fills, or else this node."""
        source = self
        while source.operator.name in VALUE_PRESERVING_OPERATORS:
            source = source.inputs[0]
        return source

    def _to_label(self) -> Self:
        """Return this node with its source column read as categories, which may be text."""
        if self.operator.name in VALUE_PRESERVING_OPERATORS:
            inputs = [self.inputs[0]._to_label()]
            return type(self)(self.operator, inputs, self.arguments, self.by, self.restart)
        if self.operator is TABLE_COLUMN:
            return type(self)(TABLE_COLUMN, self.inputs, {**self.arguments, "is_label": True})
        return self._to_category(self)

    @classmethod
    def _apply(cls, name: str, /, *inputs: object, **arguments: Any) -> Self:
        return cls(OPERATORS[name], [cls._coerce(each) for each in inputs], arguments)

    @classmethod
    def _fold(cls, name: str, terms: Sequence[Self]) -> Self:
        """Reduce `terms` as a balanced tree, so that the depth is logarithmic in their number."""
        if len(terms) == 1:
            return terms[0]
        half = (len(terms) + 1) // 2
        return cls._apply(name, cls._fold(name, terms[:half]), cls._fold(name, terms[half:]))

    @classmethod
    def _coerce(cls, value: object) -> Self:
        if isinstance(value, Node):
            return cast(Self, value)
        if is_number(value) and math.isfinite(value):
            return cls._apply("lit", value=float(value))
        if value is None or is_number(value):
            return cls._apply("missing")
        hint = f"Write col({value!r}) for a column." if isinstance(value, str) else "Use col(name)."
        raise WalkfoldError(
            f"Expressions are made of expressions and numbers, not of a {type(value).__name__}. "
            + hint
        )

    @classmethod
    def _to_category(cls, value: object) -> Self:
        """Return a node that is only compared for equality, so its column may hold strings."""
        if isinstance(value, str):
            return cls(CATEGORY_COLUMN, (), {"name": value})
        node = cls._coerce(value)
        return cls(CATEGORY_COLUMN, (), node.arguments) if node.operator is COLUMN else node

    @classmethod
    def _to_categories(cls, values: object) -> list[Self]:
        if isinstance(values, list | tuple):
            return [label for each in values for label in cls._to_categories(each)]
        return [] if values is None else [cls._to_category(values)]

    def _compare(self, name: str, other: object) -> Self:
        if not isinstance(other, str):
            return self._apply(name, self, other)
        code = self._coerce(hash_category(other))
        code.cache["text"] = repr(other)
        if self.is_categorical:
            code = self._apply("categorical", code)
        return self._apply(name, self._to_label(), code)

    def _replace_children(self, replacements: Mapping[str, Self]) -> Self:
        """Return this node with each child replaced by `replacements[child.digest]`."""
        if all(replacements[child.digest].digest == child.digest for child in self.children):
            return self
        groups = self.inputs, self.by, self.restart
        inputs, by, restart = ([replacements[node.digest] for node in group] for group in groups)
        return type(self)(self.operator, inputs, self.arguments, by, restart)


def encode_argument(argument: object) -> Any:
    if isinstance(argument, Steps):
        return {"steps": argument.count}
    assert isinstance(argument, np.ndarray)
    return {"shape": list(argument.shape), "array": argument.ravel().tolist()}


def decode_argument(argument: Any) -> Any:
    if not isinstance(argument, dict):
        return argument
    if "steps" in argument:
        return Steps(argument["steps"])
    return np.array(argument["array"], np.float64).reshape(argument["shape"])


def walk_graph[NodeT: Node](
    roots: Iterable[NodeT],
    get_children: Callable[[NodeT], Sequence[NodeT]] | None = None,
    skip: Collection[str] = (),
) -> list[NodeT]:
    """Return the distinct nodes in post-order, without visiting digests in `skip`."""
    visited: dict[str, NodeT] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, is_expanded = pending.pop()
        if is_expanded:
            visited[node.digest] = node
        elif node.digest not in visited and node.digest not in skip:
            children = get_children(node) if get_children else node.children
            pending += [(node, True), *((child, False) for child in reversed(children))]
    return list(visited.values())


def rewrite_graph[NodeT: Node](
    roots: Sequence[NodeT], transform: Callable[[NodeT], NodeT]
) -> list[NodeT]:
    """Apply `transform` to each node in post-order, after replacing its children."""
    replacements: dict[str, NodeT] = {}
    for node in walk_graph(roots):
        replacements[node.digest] = transform(node._replace_children(replacements))
    return [replacements[root.digest] for root in roots]


def fold_graph[NodeT: Node, ResultT](
    root: NodeT, cache_key: str, compute: Callable[[NodeT, Mapping[str, ResultT]], ResultT]
) -> ResultT:
    """Return `compute(root, results)`, where `results` maps child digests to their results.

    Each node caches its result under `cache_key`, so a shared subexpression is visited once.
    """
    results: dict[str, ResultT] = {}
    for node in walk_graph([root], lambda node: () if cache_key in node.cache else node.children):
        if cache_key not in node.cache:
            node.cache[cache_key] = compute(node, results)
        results[node.digest] = node.cache[cache_key]
    return results[root.digest]
