"""As-of joins of side tables. Their state holds only the latest known entry of each key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from walkfold_features.errors import WalkfoldError
from walkfold_features.expr import Expr
from walkfold_features.frames.columns import Frame, get_column_names, hash_categories, read_columns
from walkfold_features.frames.conversion import (
    Keys,
    find_first_valid,
    is_datetime_like,
    to_int64_times,
    to_numeric,
)
from walkfold_features.frames.temporal import UTC, LocalClock, detect_time_zone, infer_frequency
from walkfold_features.ops.pointwise import CATEGORY_COLUMN
from walkfold_features.serialization.archive import StateDict

KNOWN_AT = "known_at"
Tables = Mapping[str, Frame]


class JoinEntries(NamedTuple):
    """Rows of a side table. Within a key, they rank by known time and then by their own time."""

    known: np.ndarray
    timestamps: np.ndarray
    keys: np.ndarray
    values: np.ndarray

    def take_rows(self, rows: np.ndarray | slice) -> "JoinEntries":
        return JoinEntries(*(part[rows] for part in self))

    def concat_rows(self, later: "JoinEntries") -> "JoinEntries":
        return JoinEntries(*map(np.concatenate, zip(self, later, strict=True)))

    def sort_by_time(self) -> "JoinEntries":
        return self.take_rows(np.lexsort((self.timestamps, self.known)))


class AsOfJoinState(NamedTuple):
    """Immutable, so a rejected update needs no rollback."""

    current: JoinEntries
    """The latest known entry of each key, sorted by key."""
    pending: JoinEntries
    """Entries that are not known yet, in the order in which they will be."""
    max_age: int | None
    clock: LocalClock | None = None
    """Set if `max_age` counts local days."""

    def add_entries(self, entries: JoinEntries) -> "AsOfJoinState":
        return self._replace(pending=self.pending.concat_rows(entries).sort_by_time())

    def look_up_values(
        self, times: np.ndarray, keys: np.ndarray
    ) -> tuple["AsOfJoinState", np.ndarray]:
        """Return the state after these rows, and each row's joined values."""
        if not len(times):
            return self, self.current.values[:0]
        last = times.max()
        if not len(self.pending.known) or self.pending.known[0] > last:
            return self, self._take_values(self.current, _find_keys(self.current.keys, keys), times)
        join = self._advance_to(times.min())
        due = join.pending.take_rows(slice(join.pending.known.searchsorted(last, "right")))
        indices = _find_keys(join.current.keys, keys)
        if len(due.known):
            newer = _find_latest(due, times, keys)
            indices = np.where(newer < 0, indices, len(join.current.known) + newer)
        return join._advance_to(last), self._take_values(
            join.current.concat_rows(due), indices, times
        )

    def _take_values(
        self, entries: JoinEntries, indices: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        if not len(entries.known):
            return np.full((len(indices), entries.values.shape[1]), np.nan)
        values, is_missing = entries.values[indices], indices < 0
        if self.max_age is not None:
            is_missing |= entries.known[indices] < self._subtract_age(times, self.max_age)
        values[is_missing] = np.nan
        return values

    def _advance_to(self, time: int) -> "AsOfJoinState":
        if not (count := self.pending.known.searchsorted(time, "right")):
            return self
        arrived = _keep_last_per_key(self.pending.take_rows(slice(count)))
        current, indices = self.current, _find_keys(self.current.keys, arrived.keys)
        is_unchanged = np.ones(len(current.known), bool)
        is_unchanged[indices[indices >= 0]] = False
        # An entry that arrives late must not replace a newer one.
        candidates = current.take_rows(~is_unchanged).concat_rows(arrived)
        latest = _keep_last_per_key(candidates.sort_by_time())
        if self.max_age is not None:
            cutoff = self._subtract_age(time, self.max_age)
            is_unchanged &= current.known >= cutoff
            latest = latest.take_rows(latest.known >= cutoff)
        kept = current.take_rows(is_unchanged)
        positions = kept.keys.searchsorted(latest.keys)
        merged = (
            np.insert(old, positions, new, axis=0) for old, new in zip(kept, latest, strict=True)
        )
        pending = self.pending.take_rows(slice(count, None))
        return AsOfJoinState(JoinEntries(*merged), pending, self.max_age, self.clock)

    def drop_expired(self, time: int | None) -> "AsOfJoinState":
        """Return a state that does not depend on how the rows up to `time` were batched."""
        if time is None or self.max_age is None:
            return self
        is_current = self.current.known >= self._subtract_age(time, self.max_age)
        return self._replace(current=self.current.take_rows(is_current))

    def _subtract_age(self, times: Any, age: int) -> Any:
        return self.clock.add_local_ticks(times, -age) if self.clock else times - age


def _keep_last_per_key(entries: JoinEntries) -> JoinEntries:
    _, from_end = np.unique(entries.keys[::-1], return_index=True)
    return entries.take_rows(len(entries.keys) - 1 - from_end)


def _find_keys(ordered: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of each key in a sorted array, or -1."""
    if not len(ordered):
        return np.full(len(keys), -1)
    indices = np.minimum(ordered.searchsorted(keys), len(ordered) - 1)
    return np.where(ordered[indices] == keys, indices, -1)


def _find_latest(due: JoinEntries, times: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return, per row, the last of the sorted entries with its key known by its time, or -1."""
    distinct, key_codes = np.unique(due.keys, return_inverse=True)
    count = len(key_codes)
    ranks = np.sort(key_codes * count + np.arange(count))  # By key, then index.
    lowest = _find_keys(distinct, keys) * count
    positions = ranks.searchsorted(lowest + due.known.searchsorted(times, "right")) - 1
    return np.where((positions >= 0) & (ranks[positions] >= lowest), ranks[positions] - lowest, -1)


@dataclass(frozen=True, eq=False)
class TableJoin:
    """All the `table_col` expressions that match the rows of one table in the same way."""

    nodes: Sequence[Expr]
    keys: Keys

    @property
    def table(self) -> str:
        return self.nodes[0].arguments["table"]

    @property
    def by(self) -> list[str] | None:
        return self.nodes[0].arguments["by"]

    @property
    def key_expressions(self) -> Sequence[Expr]:
        """The expressions that the table's `by` columns must equal."""
        return self.nodes[0].inputs

    def create_state(self) -> AsOfJoinState:
        times, words = np.zeros(0, np.int64), np.zeros((0, max(len(self.by or ()), 1)), np.int64)
        empty = JoinEntries(times, times, _pack_keys(words), np.zeros((0, len(self.nodes))))
        age = self.nodes[0].arguments.get("max_age")
        max_age = None if age is None else self.keys.get_window_span(age)
        return AsOfJoinState(empty, empty, max_age, self.keys.get_duration_clock(age))

    def build_row_keys(self, assets: np.ndarray, categories: Sequence[np.ndarray]) -> np.ndarray:
        if self.by is None:
            return assets if assets.dtype.kind == "i" else hash_categories(assets).view(np.int64)
        if not categories:
            return np.zeros(len(assets), np.int64)
        return _pack_keys((np.column_stack(categories) + np.float64(0)).view(np.int64))

    def read_entries(self, table: Frame) -> JoinEntries:
        """Return the table's entries, without rows that lack a key or a time."""
        try:
            return self._parse_entries(table)
        except WalkfoldError as error:
            raise WalkfoldError(f"In the table {self.table!r}: {error}") from None

    def _parse_entries(self, table: Frame) -> JoinEntries:
        keys, present = self.keys, get_column_names(table)
        has_time = all(name in present for name in keys.time_columns)
        if not has_time and KNOWN_AT not in present:
            raise WalkfoldError(
                f"A side table says when each row becomes known, in {KNOWN_AT!r} or in "
                f"{list(keys.time_columns)}, and this one has neither. Add a {KNOWN_AT!r} column."
            )
        matching = keys.asset_columns if self.by is None else self.by
        if self.by is None and (absent := [name for name in matching if name not in present]):
            raise WalkfoldError(
                f"Rows are matched by asset, and there is no column named {absent[0]!r}. Add it, "
                "or give table_col by=() if all assets share the table's values."
            )
        value_names = [node.arguments["column"] for node in self.nodes]
        required = [*matching, *keys.time_columns * has_time, *[KNOWN_AT] * (KNOWN_AT in present)]
        names = required + value_names
        columns = dict(zip(names, read_columns(table, names), strict=True))
        if not (usable := np.all([_is_present(columns[name]) for name in required], axis=0)).all():
            columns = {name: column[usable] for name, column in columns.items()}
        if KNOWN_AT in present:
            known = to_int64_times(columns[KNOWN_AT], KNOWN_AT, keys.time_unit)
            timestamps = keys.read_times(columns) if has_time else known
        else:
            known = timestamps = keys.read_times(columns)
        categories = [to_numeric(columns[name], name, keys, True) for name in self.by or ()]
        is_by_asset = self.by is None and keys.asset_columns
        assets = keys.read_asset_ids(columns) if is_by_asset else np.zeros_like(timestamps)
        pairs = zip(value_names, ("is_label" in n.arguments for n in self.nodes), strict=True)
        values = np.column_stack([to_numeric(columns[n], n, keys, label) for n, label in pairs])
        row_keys = self.build_row_keys(assets, categories)
        return JoinEntries(known, timestamps, row_keys, values.astype(np.float64))


def require_comparable(
    joins: Sequence[TableJoin], keys: Keys, frame: Frame, tables: Tables
) -> None:
    """Raise if a table's times or keys have another type than those of the rows.

    Seconds compared with datetimes would count as nanoseconds, and be known from the start.
    """
    for join in joins:
        if (table := tables.get(join.table)) is None:
            continue
        pairs = [(name, name, _describe_keys) for name in keys.asset_columns if join.by is None]
        for name, key in zip(join.by or (), join.key_expressions, strict=True):
            if key.operator is CATEGORY_COLUMN:
                pairs.append((name, key.arguments["name"], _describe_keys))
        if keys.time_unit is None and isinstance(keys.time, str):
            pairs += [(name, keys.time, _describe_times) for name in (KNOWN_AT, keys.time)]
        present = get_column_names(table)
        _require_same_awareness(join.table, table, keys, frame)
        for table_column, row_column, describe in (pair for pair in pairs if pair[0] in present):
            kinds = [
                describe(*read_columns(f, [n]))
                for f, n in ((table, table_column), (frame, row_column))
            ]
            if all(kinds) and kinds[0] != kinds[1]:
                raise WalkfoldError(
                    f"In the table {join.table!r}, {table_column!r} holds {kinds[0]}, but "
                    f"{row_column!r} of the rows holds {kinds[1]}. Convert one, or for times "
                    "declare time_unit."
                )


def _require_same_awareness(name: str, table: Frame, keys: Keys, frame: Frame) -> None:
    """Raise if one of the table and the rows has zoned times and the other naive datetimes."""
    present = get_column_names(table)
    column = KNOWN_AT if KNOWN_AT in present else keys.time_columns[0]
    if column not in present or keys.time_zone == UTC:  # Naive times are then declared as UTC.
        return
    sides = [(table, column), (frame, keys.time_columns[0])]
    table_is_zoned, rows_are_zoned = (detect_time_zone(*side) is not None for side in sides)
    if table_is_zoned == rows_are_zoned:
        return
    naive_frame, naive_column = sides[table_is_zoned]
    if _describe_times(*read_columns(naive_frame, [naive_column])) == "datetimes" and all(
        find_first_valid(*read_columns(each, [label])) is not None for each, label in sides
    ):
        zoned, naive = ("table", "rows") if table_is_zoned else ("rows", "table")
        raise WalkfoldError(
            f"In the table {name!r}: times have a time zone in the {zoned}, but {naive_column!r} "
            f"of the {naive} has none. Set its time zone with pandas' tz_localize or polars' "
            "replace_time_zone, or pass time_zone='UTC' to FeatureSet if it is in UTC."
        )


def require_known_at(joins: Sequence[TableJoin], keys: Keys, frame: Frame, tables: Tables) -> None:
    """Raise if a table of datetimes has a lower frequency than the rows, and no `known_at`.

    Its rows would be visible from the start of the period that they summarize.
    """
    for join in joins:
        table = tables.get(join.table)
        if table is None or KNOWN_AT in get_column_names(table) or not isinstance(keys.time, str):
            continue
        has_time = keys.time in get_column_names(table)
        if not has_time or _describe_times(*read_columns(table, [keys.time])) != "datetimes":
            continue
        entries = join.read_entries(table)
        table_frequency = infer_frequency(entries.timestamps, entries.keys, join.keys)
        if not (table_frequency and table_frequency.is_regular):
            continue
        row_frequency = infer_frequency(
            join.keys.read_times(frame), keys.read_asset_ids(frame), join.keys
        )
        if row_frequency and table_frequency.ticks > row_frequency.ticks:
            raise WalkfoldError(
                f"The table {join.table!r} has frequency {table_frequency.name} and the rows "
                f"{row_frequency.name}, so its values would be read before their period ends. Add "
                f"a {KNOWN_AT!r} column: the end of each period, or {keys.time!r} if the values "
                "are known in advance."
            )


def _describe_keys(column: np.ndarray) -> str | None:
    if (value := find_first_valid(column)) is None:
        return None
    return "numbers" if isinstance(value, Number | np.bool_ | date | np.datetime64) else "text"


def _describe_times(column: np.ndarray) -> str | None:
    if (value := find_first_valid(column)) is None:
        return None
    return "datetimes" if is_datetime_like(np.array([value])) else "plain numbers"


def group_joins(nodes: Sequence[Expr], keys: Keys) -> list[TableJoin]:
    groups: dict[str, list[Expr]] = {}
    for node in nodes:
        arguments = {**node.arguments, "column": None, "is_label": None}
        template = Expr(node.operator, node.inputs, arguments)
        groups.setdefault(template.digest, []).append(node)
    return [
        TableJoin(sorted(group, key=lambda node: node.digest), keys) for group in groups.values()
    ]


def serialize_join_state(join: AsOfJoinState) -> StateDict:
    return {
        name: [part.view(np.int64) if part.dtype.kind == "V" else part for part in entries]
        for name, entries in (("settled", join.current), ("waiting", join.pending))
    }


def deserialize_join_state(empty: AsOfJoinState, stored: StateDict) -> AsOfJoinState:
    def load_entries(parts: Any) -> JoinEntries:
        known, timestamps, keys, values = parts
        return JoinEntries(known, timestamps, keys.view(empty.current.keys.dtype), values)

    current, pending = load_entries(stored["settled"]), load_entries(stored["waiting"])
    return empty._replace(current=current, pending=pending)


def merge_join_states(join: TableJoin, exported: Sequence[StateDict]) -> AsOfJoinState:
    """Take each value column of `join` from a serialized state that lists it in "digests"."""
    sources = {d: (stored, n) for stored in exported for n, d in enumerate(stored["digests"])}
    columns = [sources[node.digest] for node in join.nodes]
    merged = {
        name: [*columns[0][0][name][:-1], np.column_stack([s[name][-1][:, n] for s, n in columns])]
        for name in ("settled", "waiting")
    }
    return deserialize_join_state(join.create_state(), merged)


def _pack_keys(words: np.ndarray) -> np.ndarray:
    """Return one sortable value for each row of int64 words."""
    return (words if words.shape[1] == 1 else words.view(f"V{8 * words.shape[1]}")).ravel()


def _is_present(column: np.ndarray) -> np.ndarray:
    return ~np.isnan(hash_categories(column)) if column.dtype == object else column == column
