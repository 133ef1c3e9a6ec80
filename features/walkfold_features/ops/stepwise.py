"""Operators defined by a function of one row, around which a kernel loop is generated.

The function takes `state` first if it is stateful, then its inputs, then keyword-only constants.
The engine supplies two of these: `window`, in rows, steps or time units, and `gap`, the distance
from the series' previous row in the same unit (0 on its first row).
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from types import FunctionType
from typing import Any, ClassVar

import numpy as np

from walkfold_features.engine import abi
from walkfold_features.engine.compiler import compile_kernel
from walkfold_features.engine.memory import OperatorState
from walkfold_features.errors import WalkfoldError, suggest_name
from walkfold_features.frames.conversion import Keys
from walkfold_features.ops.base import Arguments, Operator, register_operator
from walkfold_features.serialization.user_code import execute_definition, serialize_definition
from walkfold_features.windows import normalize_window

Size = int | Callable[..., int]
"""An integer, or a function that computes it from some of the operator's constants."""
SUPPLIED_ARGUMENTS = {"window": "float(call.span)", "gap": "gap"}
CLOCK_WORDS = 2  # Appended to a state that uses `gap`: has_previous_row and the previous clock.

KERNEL_TEMPLATE = """
def run_stepwise(address, row_count):
    call = get_call(address)
    settings, clock, offset = as_floats(call.settings), call.clock, 0
    size, outputs = call.state_size - {clock_words}, call.output_count
    out = as_floats(get_operand(call, 0))
    {prepare}
    run, start = 0, 0
    while start < row_count:
        stop = {stop}
        {open_state}
        for row in range(start, stop):
            {before}
            result = step({arguments})
            {write}
        {close_state}
        run, start = run + 1, stop
    return DONE
"""


def advance_clock(words: abi.Pointer, clock: int, row: int) -> float:
    now = abi.as_ints(clock)[row] if clock else 0
    gap = (now - words[1] if clock else 1) * words[0]
    words[0], words[1] = 1, now
    return float(gap)


def write_row_outputs(call: abi.Record, row: int, results: Any) -> None:
    if len(results) != call.output_count:
        raise ValueError("the operator returned a different number of outputs than it declared")
    for index in range(call.output_count):
        abi.as_floats(abi.get_operand(call, index))[row] = abi.to_finite(float(results[index]))


@dataclass(frozen=True, eq=False)
class StepwiseOperator(Operator):
    state: Size = 0
    outputs: Size | None = None
    check_bounds: bool = field(default=False, repr=False)
    is_state_array: ClassVar[bool] = False
    """Built-in functions only index their state, and a raw pointer compiles faster."""

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        assert self.function is not None
        return dict(inspect.signature(self.function).parameters)

    @cached_property
    def constants(self) -> list[str]:
        """The names of the keyword-only parameters, in declaration order."""
        return [name for name, each in self.parameters.items() if each.kind is each.KEYWORD_ONLY]

    @cached_property
    def is_variadic(self) -> bool:
        return any(each.kind is each.VAR_POSITIONAL for each in self.parameters.values())

    def get_kernel_address(self, arguments: Arguments) -> int:
        constant_types = tuple(_get_constant_type(arguments.get(name)) for name in self.constants)
        return compile_kernel(_generate_kernel(self, constant_types), self.check_bounds).address

    def get_settings(self, arguments: Arguments, keys: Keys) -> list[float]:
        values = [arguments[name] for name in self.constants if name not in SUPPLIED_ARGUMENTS]
        return [x for value in values for x in (*np.shape(value), *np.ravel(value).tolist())]

    def create_state(self, arguments: Arguments, keys: Keys) -> OperatorState | None:
        if self.scope != "series":
            return None
        clock_words = CLOCK_WORDS * ("gap" in self.constants)
        return OperatorState(resolve_size(self.state, arguments) + clock_words)

    def count_outputs(self, arguments: Arguments) -> int:
        return 1 if self.outputs is None else resolve_size(self.outputs, arguments)

    def get_lookback(self, arguments: Arguments) -> Any:
        return int(arguments.get("min_samples", 1)) - 1


def infer_operator_fields(function: Callable[..., Any], state: Size) -> dict[str, Any]:
    """Return the `StepwiseOperator` fields that the function's signature determines."""
    arity = function.__code__.co_argcount - bool(state)
    scope = "series" if state else "row"
    return {"function": function, "state": state, "arity": arity, "scope": scope}


def stepwise[FunctionT: Callable[..., Any]](
    *examples: Arguments, state: int = 0, name: str = ""
) -> Callable[[FunctionT], FunctionT]:
    """Return a decorator that registers a built-in operator."""

    def decorate(function: FunctionT) -> FunctionT:
        fields = infer_operator_fields(function, state)
        fields["examples"] = examples or ({},)
        register_operator(StepwiseOperator(name or function.__name__, **fields))
        return function

    return decorate


def resolve_size(size: Size, arguments: Arguments) -> int:
    if not callable(size):
        return size
    parameters = inspect.signature(size).parameters
    return int(size(**{name: value for name, value in arguments.items() if name in parameters}))


@dataclass(frozen=True, eq=False)
class CustomOperator(StepwiseOperator):
    """A user-defined operator. Expressions hold its `captured` copy, which ignores file edits."""

    definition: dict[str, str] | None = None
    is_state_array = True

    @property
    def source(self) -> dict[str, str] | None:
        return self.definition

    @cached_property
    def captured(self) -> "CustomOperator":
        assert self.function is not None
        definition = serialize_definition(self.name, self.function)
        return restore_operator(definition) if "source" in definition else self

    def get_kernel_address(self, arguments: Arguments) -> int:
        from numba.core.errors import NumbaError

        try:
            return super().get_kernel_address(arguments)
        except NumbaError as error:
            raise WalkfoldError(
                f"The operator {self.name!r} cannot be compiled. Use only numbers, numpy and math, "
                "and return a number, or a tuple or array if it declares `outputs`. numba says:\n"
                + "\n".join(_extract_error_lines(str(error)))
            ) from error

    def bind_arguments(self, arguments: Arguments) -> dict[str, Any]:
        """Return the constants of one call, with defaults applied and in serializable form."""
        names = [name for name in self.constants if name != "gap"]
        for name in arguments.keys() - names:
            hint = suggest_name(name, names)
            raise WalkfoldError(f"{self.name} has no argument {name!r}. {hint}")
        return {name: self._bind_constant(name, arguments) for name in names}

    def _bind_constant(self, name: str, arguments: Arguments) -> Any:
        default = self.parameters[name].default
        value = arguments.get(name, default)
        if value is inspect.Parameter.empty:
            raise WalkfoldError(f"{self.name} needs the argument {name!r}. Pass it by keyword.")
        if name == "window":
            return normalize_window(value)
        array = np.asarray(value)
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise WalkfoldError(
                f"An operator's constants are finite numbers or arrays of them, and {name!r} of "
                f"{self.name} is {value!r}. Pass expressions by position."
            )
        if array.ndim:
            return np.array(array, np.float64, order="C")
        return float(array) if isinstance(default, float) else array.item()


_restored_operators: dict[tuple[str, str], CustomOperator] = {}


def restore_operator(definition: dict[str, str]) -> CustomOperator:
    key = definition["source"], definition["defines"]
    if key not in _restored_operators:
        if not hasattr(restored := execute_definition(*key), "operator"):
            raise WalkfoldError(
                f"An operator is stored with its decorator, and {definition['defines']} has none. "
                "Write @operator(...) above its `def`."
            )
        _restored_operators[key] = replace(restored.operator, definition=definition)
    return _restored_operators[key]


def check_signature(function: Callable[..., Any], has_state: bool) -> None:
    parameters = list(inspect.signature(function).parameters.values())
    names = [each.name for each in parameters]
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rules: Sequence[tuple[bool, str]] = [
        (has_state != (names[:1] == ["state"]), "takes `state` first only if it declares state=N"),
        (any(p.default is not p.empty for p in positional), "puts its constants after a `*`"),
        (any(p.kind is p.VAR_KEYWORD for p in parameters), "names each of its constants"),
        ("gap" in names and not has_state, "needs state in order to be given `gap`"),
    ]
    for is_violated, rule in rules:
        if is_violated:
            raise WalkfoldError(
                f"An operator {rule}, and {function.__name__}({', '.join(names)}) does not. "
                "Write it like `def name(state, x, *, decay=0.9)` under `@operator(state=1)`."
            )


def _get_constant_type(constant: object) -> str | int:
    """Return the type name of a scalar, or the number of dimensions of an array."""
    return constant.ndim if isinstance(constant, np.ndarray) else type(constant).__name__


def _generate_constant_read(variable: str, constant_type: str | int) -> str:
    if isinstance(constant_type, str):
        return f"{variable}, offset = {constant_type}(settings[offset]), offset + 1"
    shape = "".join(f"int(settings[offset + {axis}]), " for axis in range(constant_type))
    array = f"carray(as_floats(call.settings + 8 * (offset + {constant_type})), ({shape}))"
    return f"{variable} = {array}; offset += {constant_type} + {variable}.size"


def _make_positional(function: Any) -> FunctionType:
    """Return a copy whose keyword-only parameters and then `*inputs` are positional."""
    code = function.__code__
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    flags = code.co_flags & ~inspect.CO_VARARGS
    positional_code = code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=flags)
    step = FunctionType(positional_code, function.__globals__, closure=function.__closure__)
    step.__module__ = __name__
    return step


def _generate_state_access(operator: StepwiseOperator) -> tuple[str, str]:
    """Return the statements before and after a run. A small state is copied to registers."""
    prefix, size = "memory = open_run(call, run, start); state = ", operator.state
    if operator.is_state_array:
        return prefix + "carray(as_floats(memory), size)", ""
    if callable(size) or size > abi.STACK_WORDS:
        return prefix + "as_floats(memory)", ""
    copy = f"write_tuple(read_tuple({(0.0,) * size}, {{}}, 0, 1), {{}}, 0, 1)".format
    load, store = copy("as_floats(memory)", "state"), copy("state", "as_floats(memory)")
    return f"{prefix}allocate_stack(); {load}", store


@cache
def _generate_kernel(operator: StepwiseOperator, types: tuple[str | int, ...]) -> abi.Kernel:
    from numba import carray

    inputs, has_state = range(operator.arity), operator.scope == "series"
    prepare = [f"x{k} = as_floats(get_operand(call, outputs + {k}))" for k in inputs]
    arguments = ["state"] * has_state + [f"x{k}[row]" for k in inputs]
    before = []
    for index, name in enumerate(operator.constants):
        arguments.append(SUPPLIED_ARGUMENTS.get(name, f"c{index}"))
        if name not in SUPPLIED_ARGUMENTS:
            prepare.append(_generate_constant_read(f"c{index}", types[index]))
    if "gap" in operator.constants:
        before.append("gap = advance_clock(as_ints(memory + 8 * size), clock, row)")
    if operator.is_variadic:
        operand = f"get_operand(call, outputs + {operator.arity} + k)"
        prepare.append(f"rest = empty(call.input_count - {operator.arity})")
        before.append(f"for k in range(len(rest)): rest[k] = as_floats({operand})[row]")
        arguments.append("rest")
    open_state, close_state = _generate_state_access(operator) if has_state else ("", "")
    write_single = "out[row] = to_finite(float(result))"
    text = KERNEL_TEMPLATE.format(
        clock_words=CLOCK_WORDS * ("gap" in operator.constants),
        prepare="\n    ".join(prepare),
        stop="as_ints(call.stops)[run]" if has_state else "row_count",
        open_state=open_state,
        close_state=close_state,
        before="\n            ".join(before),
        arguments=", ".join(arguments),
        write=write_single if operator.outputs is None else "write_row_outputs(call, row, result)",
    )
    namespace: dict[str, Any] = vars(abi) | globals() | {"carray": carray, "empty": np.empty}
    namespace["step"] = _make_positional(operator.function)
    return _define_kernel(text, namespace)


def _define_kernel(text: str, namespace: dict[str, Any]) -> abi.Kernel:
    """Execute generated source, attributing all of it to the first line of this function.

    numba caches only code from an existing file, and passes it to `inspect.getsourcelines`, which
    can raise unless a statement starts on the code's first line.
    """
    tree, line = ast.parse(text), _define_kernel.__code__.co_firstlineno
    location = ast.Pass(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    for node in ast.walk(tree):
        ast.copy_location(node, location)
    exec(compile(tree, __file__, "exec"), namespace)
    return namespace["run_stepwise"]


def _extract_error_lines(message: str) -> list[str]:
    """Return the innermost of the reports that numba nests, one per calling function."""
    lines = [line.strip() for line in message.rpartition("Failed in nopython")[2].splitlines()]
    return [line for line in lines[1:] or lines if line][:8]
