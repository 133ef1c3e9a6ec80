"""The decorators that register feature sets and user-defined operators."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from walkfold_features.errors import WalkfoldError
from walkfold_features.expr import node as checks
from walkfold_features.expr.expr import Expr
from walkfold_features.ops.base import Arguments, register_operator
from walkfold_features.ops.pointwise import OUTPUT
from walkfold_features.ops.stepwise import (
    CustomOperator,
    Size,
    check_signature,
    infer_operator_fields,
    resolve_size,
)
from walkfold_features.registry import Registry

FeatureSetBuilder = Callable[..., dict[str, Expr]]

FEATURE_SETS: Registry[FeatureSetBuilder] = Registry("feature set")

MAX_OUTPUTS = 10_000


def feature_set[BuilderT: FeatureSetBuilder](name: str) -> Callable[[BuilderT], BuilderT]:
    """Registers a function, whose arguments all have defaults, as the feature set `name`."""
    checks.require_string("The name in @feature_set(name)", name)

    def register_builder(builder: BuilderT) -> BuilderT:
        FEATURE_SETS.add(name, builder)
        return builder

    return register_builder


class UserOperator:
    """A callable from expressions and constants to an expression, or a list of expressions."""

    def __init__(self, operator: CustomOperator) -> None:
        assert operator.function is not None
        functools.update_wrapper(self, operator.function)
        self.operator = operator

    def __call__(self, *inputs: Expr | float, **constants: Any) -> Any:
        operator = self.operator.captured
        extra_count = len(inputs) - operator.arity
        if extra_count < 0 or (extra_count and not operator.is_variadic):
            raise WalkfoldError(
                f"{operator.name} takes {operator.arity} inputs, and got {len(inputs)}. "
                "Pass expressions by position and constants by keyword."
            )
        arguments = operator.bind_arguments(constants)
        state_size = resolve_size(operator.state, arguments)
        checks.require_integer("state", state_size, int(bool(operator.state)))
        node = Expr(operator, [Expr._coerce(each) for each in inputs], arguments)
        if operator.outputs is None:
            return node
        count = checks.require_integer("outputs", operator.count_outputs(arguments), 1, MAX_OUTPUTS)
        return [Expr(OUTPUT, [node], {"index": index}) for index in range(count)]


def operator(
    function: Callable[..., Any] | None = None,
    *,
    state: Size = 0,
    outputs: Size | None = None,
    examples: Sequence[Arguments] = ({},),
    check_bounds: bool = True,
) -> Any:
    """Compiles `def name(state, x, y, *, constant=1.0)`, which is called for each row in turn.

    `state` is an array of that many floats for each asset, zero at first. Inputs are floats, NaN
    if missing; `*inputs` receives an array of them. Constants are numbers or float arrays. With
    `outputs`, the function returns a tuple or an array of that many floats. Either size may be a
    function of some of the constants. `examples` are constants with which to test the operator.
    """

    def decorate(function: Callable[..., Any]) -> UserOperator:
        if not inspect.isfunction(function):
            raise WalkfoldError(
                f"@operator goes directly above a plain function, which it compiles, and got "
                f"{function!r}. Drop other decorators, and give sizes by keyword: state=1."
            )
        check_signature(function, bool(state))
        fields = infer_operator_fields(function, state)
        fields.update(outputs=outputs, check_bounds=check_bounds, examples=tuple(examples))
        return UserOperator(register_operator(CustomOperator(function.__name__, **fields)))

    return decorate if function is None else decorate(function)
