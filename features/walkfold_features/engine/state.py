"""A stream's state, keyed by what each kernel call computes, and its stored form."""

import copy
from collections.abc import Iterable, Iterator

import numpy as np

from walkfold_features.engine.kernels import SlotTable
from walkfold_features.engine.memory import (
    INITIAL_CAPACITY,
    AssetConstants,
    OperatorState,
    WindowQueue,
    reserve_memory,
)
from walkfold_features.engine.plan import ASSET_FAMILY, KEY, KernelCall, Plan
from walkfold_features.errors import WalkfoldError
from walkfold_features.frames.columns import Factors
from walkfold_features.frames.conversion import AssetId
from walkfold_features.serialization.archive import StateDict

MAX_STATE_BYTES = 16 * 2**30
"""The maximum size of one stream's state."""


class AssetIndex:
    """Maps assets to state slots. An asset's code is its integer id, or its index in `names`."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = list(names)
        self._codes = {name: code for code, name in enumerate(self.names)}
        self.ids: list[AssetId] = []
        self.index = SlotTable()
        self.sorted_slots = np.zeros(0, np.int64)

    @classmethod
    def from_ids(cls, ids: list[AssetId]) -> "AssetIndex":
        index = cls(asset for asset in ids if isinstance(asset, str))
        index.add_assets(np.arange(len(ids)) if index.names else np.array(ids, np.int64))
        return index

    def copy(self) -> "AssetIndex":
        clone = AssetIndex(self.names)
        clone.ids, clone.index, clone.sorted_slots = (
            [*self.ids],
            self.index.copy(),
            self.sorted_slots,
        )
        return clone

    def add_assets(self, codes: np.ndarray) -> None:
        """Assign a slot to each of the distinct `codes` that has none."""
        codes = codes.astype(np.int64, copy=False)
        new = codes[self.index.insert_pairs(codes, np.zeros_like(codes))].tolist()
        self.ids += map(self.decode_id, new) if self.names else new
        order = sorted(range(len(self.ids)), key=self.ids.__getitem__)
        self.sorted_slots = np.array(order, np.int64)

    def encode_ids(self, ids: np.ndarray | Factors) -> np.ndarray:
        if isinstance(ids, Factors):
            return self.encode_ids(ids.labels).astype(np.int32).take(ids.codes)
        are_names = ids.dtype.kind != "i"
        if self.ids and len(ids) and are_names != bool(self.names):
            raise WalkfoldError(
                f"Asset ids are all integers or all strings, but {ids[:1].tolist()[0]!r} follows "
                f"{self.ids[0]!r}. Give the asset column the type that it had before."
            )
        if not are_names:
            return ids
        names = ids.tolist()
        try:
            return np.fromiter(map(self._codes.__getitem__, names), np.int64, len(names))
        except KeyError:
            new = sorted(map(str, set(names).difference(self._codes)))
            self._codes.update((name, code) for code, name in enumerate(new, len(self.names)))
            self.names += new
            return self.encode_ids(ids)

    def decode_id(self, code: int) -> AssetId:
        return self.names[code] if self.names else code


class StreamState:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.progress = np.zeros(2, np.int64)
        self.asset_index = AssetIndex()
        self.is_interrupted, self._expected_rows = False, INITIAL_CAPACITY
        self.families = {call.name: SlotTable() for call in plan.calls if call.operator is KEY}
        states = {c.name: c.operator.create_state(c.arguments, plan.keys) for c in plan.calls}
        self.operator_states = {name: each for name, each in states.items() if each is not None}

    @property
    def last_time(self) -> int | None:
        return int(self.progress[0]) if self.progress[1] else None

    def iter_stateful_calls(self) -> Iterator[tuple[KernelCall, OperatorState]]:
        return ((self.plan.by_name[name], memory) for name, memory in self.operator_states.items())

    def count_series(self, family: str) -> int:
        return (self.asset_index.index if family == ASSET_FAMILY else self.families[family]).count

    def allocate_memory(self, full_call: str | None = None) -> None:
        """Allocate state for every series, and grow the queues of the call named `full_call`."""
        required = [(m, self.count_series(c.family), c) for c, m in self.iter_stateful_calls()]
        size = sum(
            m.count_bytes(count) * (1 + (call.name == full_call)) for m, count, call in required
        )
        if size > MAX_STATE_BYTES:
            raise WalkfoldError(
                f"A stream's state takes at most {MAX_STATE_BYTES / 2**30:g} GiB, and these "
                f"features need {size / 2**30:.3g} GiB for {max(w[1] for w in required):,} series. "
                "Use fewer or shorter windows, or keys with fewer values in over()."
            )
        for memory, _, call in required:
            if isinstance(memory, AssetConstants):
                memory.assign_values(self.asset_index.ids)
            elif call.name == full_call and isinstance(memory, WindowQueue):
                memory.grow_capacity()
        reserve_memory([(memory, count) for memory, count, _ in required])

    def reserve_rows(self, row_count: int) -> None:
        """Size the queues, before the first row, for about `row_count` rows per asset."""
        self._expected_rows = row_count
        for call, memory in self.iter_stateful_calls():
            if isinstance(memory, WindowQueue) and call.family == ASSET_FAMILY:
                memory.reserve_rows(row_count)

    def create_empty(self, plan: Plan) -> "StreamState":
        """Return an empty state for the subplan `plan`, with the same expected row count."""
        state = StreamState(plan)
        state.asset_index = AssetIndex(self.asset_index.names)
        state.reserve_rows(self._expected_rows)
        return state

    def reset_series(self) -> None:
        """Clear the state, but keep its memory for the next series."""
        self.progress[:], self.asset_index = 0, AssetIndex(self.asset_index.names)
        self.families = {name: SlotTable() for name in self.families}
        for memory in self.operator_states.values():
            memory.words[:, : memory.fresh_size] = 0

    def build_interrupted_error(self) -> WalkfoldError:
        return WalkfoldError(
            "This stream was stopped halfway through an update, so its state is unusable. "
            "Start a new stream, or load a saved one."
        )

    def split_state(self, plan: Plan, in_use: set[str]) -> "StreamState":
        """Return the state of a subplan. States whose names are in `in_use` are copied."""
        part = StreamState(plan)
        part.progress, part.asset_index = self.progress.copy(), self.asset_index.copy()
        part.families = {name: self.families[name].copy() for name in part.families}
        for name in part.operator_states:
            memory = self.operator_states[name]
            part.operator_states[name] = copy.deepcopy(memory) if name in in_use else memory
        in_use.update(part.operator_states)
        return part

    def merge_state(self, part: "StreamState") -> None:
        self.progress[:], self.asset_index = part.progress, part.asset_index
        self.families.update(part.families)
        self.operator_states.update(part.operator_states)

    def to_stored(self) -> StateDict:
        """Sort series by key and concatenate all states, so that compression finds repeats."""
        if self.is_interrupted:
            raise self.build_interrupted_error()
        orders = {ASSET_FAMILY: self.asset_index.sorted_slots}
        contents = {}
        for call in self.plan.calls:
            if call.operator is KEY:
                parents, keys = self.families[call.name].get_pairs()
                parents = np.argsort(orders[call.family])[parents]
                order = orders[call.name] = np.lexsort([keys, parents])
                contents[call.name] = parents[order], keys[order].view(np.float64)
        for call, memory in self.iter_stateful_calls():
            if not isinstance(memory, AssetConstants):
                arrays = memory.dump_arrays(orders[call.family])
                contents |= dict.fromkeys(call.stored_names, arrays)
        return {
            "last_time": int(self.progress[0]),
            "steps": int(self.progress[1]),
            "assets": sorted(self.asset_index.ids),
            "parts": [[name, *map(len, arrays)] for name, arrays in contents.items()],
            "integers": np.concatenate([np.zeros(0, np.int64), *(c[0] for c in contents.values())]),
            "floats": np.concatenate([np.zeros(0), *(c[1] for c in contents.values())]),
        }

    def load_stored(self, *states: StateDict) -> None:
        """Load each call's state from any of `states`, which all processed the same rows."""
        self.progress[:] = states[0]["last_time"], states[0]["steps"]
        self.asset_index = AssetIndex.from_ids(states[0]["assets"])
        contents = {}
        for stored in states:
            integers, floats, start = stored["integers"], stored["floats"], np.zeros(2, np.int64)
            for name, *lengths in stored["parts"]:
                end = start + lengths
                contents[name] = integers[start[0] : end[0]], floats[start[1] : end[1]]
                start = end
        for name, family in self.families.items():
            parents, keys = contents[name]
            family.insert_pairs(parents, keys.view(np.int64))
        for call, memory in self.iter_stateful_calls():
            if not isinstance(memory, AssetConstants):
                memory.load_arrays(contents[call.stored_names[0]], self.count_series(call.family))
