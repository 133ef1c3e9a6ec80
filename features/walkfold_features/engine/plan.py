"""Compiles expressions into an ordered list of kernel calls over reusable buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from walkfold_features.engine import kernels
from walkfold_features.engine.abi import FIRST_COLUMN, STEPS, TIMES
from walkfold_features.engine.kernels import SORT_BUFFERS
from walkfold_features.engine.memory import OperatorState
from walkfold_features.expr.node import Node, walk_graph
from walkfold_features.frames.conversion import Keys
from walkfold_features.ops import Operator
from walkfold_features.ops.base import Arguments
from walkfold_features.ops.pointwise import (
    CATEGORY_COLUMN,
    COLUMN,
    OUTPUT,
    TABLE_COLUMN,
    build_local_time_settings,
    compute_local_time,
)
from walkfold_features.ops.rolling import WindowOperator
from walkfold_features.windows import Steps

EMIT_BATCH = 8  # The number of features written in one pass over the output rows.
ASSET_FAMILY = "assets"
"""The series family with one series per asset."""


@dataclass(frozen=True, eq=False)
class InternalOperator(Operator):
    """An engine kernel that is not part of the expression language."""

    outputs: int = 1

    def count_outputs(self, arguments: Arguments) -> int:
        return self.outputs

    def get_settings(self, arguments: Arguments, keys: Keys) -> list[float]:
        return arguments.get("settings", [])

    def create_state(self, arguments: Arguments, keys: Keys) -> OperatorState | None:
        return OperatorState(1) if self is RESTART else None


ARRANGE = InternalOperator("arrange", kernels.arrange_rows, outputs=3)
KEEP_ORDER = InternalOperator("keep order", kernels.keep_row_order, outputs=3)
LOAD = InternalOperator("load", kernels.load_column)
LOCAL_TIME = InternalOperator("local time", compute_local_time)
EMIT = InternalOperator("emit", kernels.write_outputs, outputs=0)
KEY = InternalOperator("key", kernels.split_by_key, outputs=2)
RESTART = InternalOperator("restart", kernels.split_at_changes, outputs=2)
STEP = InternalOperator("step", kernels.split_by_step, outputs=2)
GROUP = InternalOperator("group", kernels.split_by_group, outputs=2, scratch=SORT_BUFFERS)

CallOutput = tuple["KernelCall", int]
"""A call and the index of one of its outputs."""


@dataclass(eq=False)
class KernelCall:
    name: str
    """Identifies the computation, and is the same in every plan."""
    operator: Operator
    inputs: Sequence[CallOutput] = ()
    arguments: Arguments = field(default_factory=dict)
    partition: "KernelCall | None" = None
    """The call whose first two outputs partition the block for this one."""
    clock: CallOutput | None = None
    buffers: list[int] = field(default_factory=list)
    shared_nodes: list[Node] = field(default_factory=list)
    """The nodes that share this call's window, with one output each."""

    @property
    def output_count(self) -> int:
        return len(self.shared_nodes) or self.operator.count_outputs(self.arguments)

    @property
    def stored_names(self) -> list[str]:
        """The keys of its serialized state, independent of which nodes share the call."""
        return [node.digest for node in self.shared_nodes] or [self.name]

    def get_settings(self, keys: Keys) -> list[float]:
        parts: Sequence[Node | KernelCall] = self.shared_nodes or [self]
        return [each for part in parts for each in part.operator.get_settings(part.arguments, keys)]

    @cached_property
    def family(self) -> str:
        """The name of the family of series for which this call has state."""
        call = self.partition
        while call and call.operator is not KEY:
            call = call.partition
        return call.name if call else ASSET_FAMILY

    @property
    def dependencies(self) -> list[CallOutput]:
        partition = [(self.partition, 0), (self.partition, 1)] if self.partition else []
        return [*self.inputs, *partition, *([self.clock] if self.clock else [])]


def get_computed_children(node: Node) -> Sequence[Any]:
    """Return the children that the plan computes. Side table keys are evaluated by the join."""
    return () if node.operator is TABLE_COLUMN else node.children


def has_step_clock(node: Node) -> bool:
    return node.operator.clock == "step" or isinstance(node.arguments.get("window"), Steps)


def get_call_name(node: Node) -> str:
    """Return a name that is equal for nodes with the same window state, which share a call."""
    if not isinstance(node.operator, WindowOperator):
        return node.digest
    parts = [[child.digest for child in part] for part in (node.inputs, node.by, node.restart)]
    state_key = node.operator.get_state_key(node.arguments)
    return f"{state_key} over {node.arguments['window']!r} of {parts}"


class Plan:
    """The kernel calls that compute `outputs`, a mapping from output column to expression.

    `staged` lists the input columns: frame columns by name, then side table columns by digest.
    `is_sorted` requires stateless features and rows sorted by time and asset id.
    """

    def __init__(
        self, outputs: dict[int, Node], staged: Sequence[str], keys: Keys, is_sorted: bool = False
    ) -> None:
        self.outputs, self.staged = outputs, staged
        self.keys = keys.with_default_time_unit()
        self._staged_rows = {name: row for row, name in enumerate(staged, FIRST_COLUMN)}
        self.by_name: dict[str, KernelCall] = {}
        self._values: dict[str, CallOutput] = {}
        self._subplans: dict[tuple[int, ...], Plan] = {}
        self._arranged = self._add_call(ASSET_FAMILY, KEEP_ORDER if is_sorted else ARRANGE)
        columns = list(outputs)
        for first in range(0, len(columns), EMIT_BATCH):
            self._add_outputs(columns[first : first + EMIT_BATCH])
        self.calls = list(self.by_name.values())
        loaded = [call.arguments["settings"][0] for call in self.calls if call.operator is LOAD]
        self.staged_in_use = [row - FIRST_COLUMN for row in loaded if row >= FIRST_COLUMN]
        self.window_count = sum(isinstance(call.operator, WindowOperator) for call in self.calls)
        self.cost = sum(call.operator.cost for call in self.calls)
        self.buffer_count = _assign_buffers(self.calls)

    @cached_property
    def has_step_clock(self) -> bool:
        return any(map(has_step_clock, walk_graph(self.outputs.values(), get_computed_children)))

    def get_subplan(self, outputs: dict[int, Node], is_sorted: bool = False) -> "Plan":
        """Return the cached plan for a subset of the outputs."""
        if (key := (is_sorted, *outputs)) not in self._subplans:
            self._subplans[key] = Plan(outputs, self.staged, self.keys, is_sorted)
        return self._subplans[key]

    def _add_call(self, name: str, operator: Operator, *args: Any, **kwargs: Any) -> KernelCall:
        return self.by_name.setdefault(name, KernelCall(name, operator, *args, **kwargs))

    def _add_outputs(self, columns: list[int]) -> None:
        roots = [self.outputs[column] for column in columns]
        for node in walk_graph(roots, get_computed_children, skip=self._values):
            self._values[node.digest] = self._add_node(node)
        inputs = [(self._arranged, 2), *(self._values[root.digest] for root in roots)]
        self._add_call(f"emit {columns[0]}", EMIT, inputs, {"settings": columns})

    def _add_node(self, node: Node) -> CallOutput:
        operator, arguments = node.operator, node.arguments
        if operator in (COLUMN, CATEGORY_COLUMN, TABLE_COLUMN):
            return self._load_column(self._staged_rows[arguments.get("name", node.digest)])
        inputs = [self._values[child.digest] for child in node.inputs]
        if operator is OUTPUT:
            return inputs[0][0], arguments["index"]
        window = arguments.get("window")
        if window is not None:
            self.keys.get_window_span(window)  # Raises if the time unit cannot represent it.
        clock = None
        if operator.clock == "time" or isinstance(window, str):
            clock = self._load_time(node)
        elif has_step_clock(node):
            clock = self._load_column(STEPS)
        name, partition = get_call_name(node), self._add_partition(node)
        call = self._add_call(name, operator, inputs, arguments, partition, clock)
        if not isinstance(operator, WindowOperator):
            return call, 0
        call.shared_nodes.append(node)
        return call, len(call.shared_nodes) - 1

    def _load_time(self, node: Node) -> CallOutput:
        """Return the local time for `calendar` and windows of whole days, and else UTC."""
        times, keys = self._load_column(TIMES), self.keys
        is_local_window = bool(keys.get_duration_clock(node.arguments.get("window")))
        if not (is_local_window or (keys.local_clock and node.operator.name == "calendar")):
            return times
        name = "monotonic local time" if is_local_window else "local time"
        settings = build_local_time_settings(keys, is_monotonic=is_local_window)
        return self._add_call(name, LOCAL_TIME, [times], {"settings": settings}), 0

    def _load_column(self, row: int) -> CallOutput:
        return self._add_call(f"load {row}", LOAD, [(self._arranged, 2)], {"settings": [row]}), 0

    def _add_partition(self, node: Node) -> KernelCall:
        call = self._arranged
        splits = [(KEY, key) for key in node.by] + [(RESTART, key) for key in node.restart]
        if node.operator.scope == "section":
            if call.operator is ARRANGE:
                call = self._add_call("steps", STEP, [self._load_column(STEPS)])
            splits = [(GROUP, key) for key in node.by]
        for split, key in splits:
            name = f"{call.name}, {split.name} {key.digest}"
            call = self._add_call(name, split, [self._values[key.digest]], partition=call)
        return call


def _assign_buffers(calls: list[KernelCall]) -> int:
    """Assign each output a buffer, freed after its last reader. Return the buffer count."""
    last_readers = {value: call for call in calls for value in call.dependencies}
    free: list[int] = []
    count = 0
    for call in calls:
        needed = call.output_count + call.operator.scratch
        while len(free) < needed:
            free.append(count)
            count += 1
        call.buffers = [free.pop() for _ in range(needed)]
        used = dict.fromkeys([*call.dependencies, *((call, index) for index in range(needed))])
        free += [v[0].buffers[v[1]] for v in used if last_readers.get(v, call) is call]
    return count
