"""The operator base class and the operator registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from walkfold_features.engine.abi import Kernel
from walkfold_features.engine.compiler import compile_kernel
from walkfold_features.engine.memory import OperatorState
from walkfold_features.frames.conversion import Keys
from walkfold_features.registry import Registry

Arguments = Mapping[str, Any]
"""An operator's constants. The one named `window` selects the kernel's clock and span."""


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    function: Callable[..., Any] | None = None
    scope: Literal["row", "series", "section"] = "row"
    """The rows that an output depends on: its own, its asset's past, or its time step's."""
    arity: int = 1
    modes: tuple[float, ...] = ()
    """Leading settings, which distinguish operators that share a kernel."""
    options: tuple[str, ...] = ()
    """The arguments that follow `modes` in the kernel's settings."""
    scratch: int = 0
    """The number of scratch buffers, which follow the outputs in the kernel's operands."""
    clock: Literal["time", "step"] | None = None
    examples: tuple[Arguments, ...] = field(default=({},), repr=False)
    """Arguments with which the shared test suite exercises the operator."""

    @property
    def source(self) -> Any:
        """The captured source of a user-defined operator; None for a built-in one."""
        return None

    @property
    def cost(self) -> float:
        """The relative cost per row, used to balance work among threads."""
        return 0.3 if self.scope == "row" else 3.0

    def get_kernel_address(self, arguments: Arguments) -> int:
        assert self.function is not None
        kernel: Kernel = self.function
        return compile_kernel(kernel).address

    def get_settings(self, arguments: Arguments, keys: Keys) -> list[float]:
        return [*self.modes, *(arguments[name] for name in self.options)]

    def create_state(self, arguments: Arguments, keys: Keys) -> OperatorState | None:
        return None

    def count_outputs(self, arguments: Arguments) -> int:
        return 1

    def get_lookback(self, arguments: Arguments) -> Any:
        """Return the window of history that an output requires, or None."""
        return None


OPERATORS: Registry[Operator] = Registry("operator")


def register_operator[OperatorT: Operator](operator: OperatorT) -> OperatorT:
    OPERATORS.add(operator.name, operator, operator.function or type(operator))
    return operator
