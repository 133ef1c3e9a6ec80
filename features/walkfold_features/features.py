"""`FeatureSet`, named expressions with their keys, and `Stream`, which computes them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import walkfold_features.sets  # noqa: F401  Registers the built-in sets.
from walkfold_features.engine import parallel
from walkfold_features.engine.engine import Engine
from walkfold_features.engine.executor import RowBatch
from walkfold_features.engine.plan import Plan, get_computed_children
from walkfold_features.engine.state import StreamState
from walkfold_features.errors import WalkfoldError
from walkfold_features.expr import Expr, node as checks
from walkfold_features.expr.decorators import FEATURE_SETS
from walkfold_features.expr.expr import deserialize_graph, serialize_graph
from walkfold_features.expr.node import rewrite_graph, walk_graph
from walkfold_features.frames.columns import Frame, build_frame_like, get_column_names
from walkfold_features.frames.conversion import FrameReader, Keys, Tick
from walkfold_features.frames.joins import (
    AsOfJoinState,
    Tables,
    deserialize_join_state,
    group_joins,
    merge_join_states,
    require_comparable,
    require_known_at,
    serialize_join_state,
)
from walkfold_features.frames.temporal import UNKNOWN_ZONE, UTC, detect_time_zone
from walkfold_features.ops.alignment import ALIGNMENT_OPERATORS
from walkfold_features.ops.pointwise import CATEGORY_COLUMN, COLUMN, TABLE_COLUMN
from walkfold_features.serialization import archive

Features = Mapping[str, Expr] | str | Sequence[Mapping[str, Expr] | str]
"""{name: expression}, the name of a registered set, or a list of those."""


class Stream:
    """Created by `FeatureSet.stream`. Results are bitwise equal for any batching of the rows."""

    def __init__(
        self, features: "FeatureSet", dtype: Any = np.float32, infer_time_zone: bool = False
    ) -> None:
        """With `infer_time_zone`, the first rows set the time zone of the features."""
        self.features, self.dtype = features, np.dtype(dtype)
        if self.dtype not in (np.float32, np.float64):
            raise WalkfoldError(f"Features are float32 or float64, not {self.dtype}. Change dtype.")
        if features.forecast_expression:
            raise WalkfoldError(
                f"{features.forecast_expression} needs a forecast origin, so it works only in the "
                "`features` of a forecasting run. Use shift() for other data."
            )
        self._infer_time_zone = infer_time_zone
        self._set_features(features)
        self._read_arrays = features.reader.read_arrays
        self._joins = [join.create_state() for join in features.joins]
        self._unvalidated_tables: Tables = {}  # Tables received before any row to validate them by.

    def _set_features(self, features: "FeatureSet") -> None:
        self.features, self._state = features, StreamState(features.plan)
        self._engine: Engine | None = None
        self._join_keys = features.join_keys and Stream(features.join_keys, np.float64)

    def _adopt_time_zone(self, frame: Frame) -> None:
        """Call before the first row is computed, when only side tables have state."""
        if (features := self.features.with_time_zone_of(frame)) is not self.features:
            keys_stream = self._join_keys
            self._set_features(features)
            self._copy_joins(self._joins)
            if keys_stream and self._join_keys:
                self._join_keys._copy_joins(keys_stream._joins)
        self._infer_time_zone = False

    def _copy_joins(self, states: list[AsOfJoinState]) -> None:
        pairs = zip(states, self.features.joins, strict=True)
        self._joins = [state._replace(clock=join.create_state().clock) for state, join in pairs]

    @property
    def last_time(self) -> int | None:
        return self._state.last_time

    def read(self, tick: Frame, tables: Tables | None = None) -> Tick:
        """Convert a frame once, for callers that need both its keys and its features."""
        if type(tick) is Tick:
            return tick
        rows = self.features.reader.read_tick(tick)
        if self._infer_time_zone and len(rows.times):
            self._adopt_time_zone(tick)
        if tables or self._unvalidated_tables:
            pending = {**self._unvalidated_tables, **(tables or {})}
            require_comparable(self.features.joins, self.features.keys, tick, pending)
            if len(rows.times) and self.last_time is None:
                require_known_at(self.features.joins, self.features.keys, tick, pending)
            self._unvalidated_tables = {} if len(rows.times) else pending
        return rows

    def update(
        self, tick: Frame, tables: Tables | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the features of complete time steps, as [rows, features] in input order.

        A step that is not after `last_time`, or that repeats an asset, raises and leaves the state
        unchanged.
        """
        if self._joins or self._infer_time_zone:
            tick = self.read(tick, tables)
        times, assets, values = tick if type(tick) is Tick else self._read_arrays(tick)
        if out is not None or type(tick) is Tick:
            self._infer_time_zone &= not len(times)  # A Tick has no time zone.
            self._check_shapes(len(times), len(values), out)
        engine = self._engine or self._create_engine()
        if not self._joins:
            return engine.compute_rows(times, assets, values, out)
        joins, values = self._join_tables(tick, tables)
        out = engine.compute_rows(times, assets, values, out)
        self._joins = joins
        return out

    def compute_batch(self, frame: Frame, tables: Tables | None) -> np.ndarray:
        """Return a column-major matrix. The stream must be new, and is unusable afterwards."""
        tick = self.read(frame, tables) if self._joins else None
        times, assets, values = tick or self._read_arrays(frame)
        if tick:
            values = self._join_tables(tick, tables)[1]
        out = np.empty((len(times), len(self.features.names)), self.dtype, order="F")
        parallel.compute_batch(
            self._state, RowBatch(times, self._state.asset_index.encode_ids(assets), values), out
        )
        return out

    def copy(self) -> "Stream":
        return Stream.from_stored(self.features, self.to_stored())

    def to_stored(self) -> archive.StateDict:
        """Return the state that cannot be recomputed: window contents and accumulators."""
        joins = zip(self.features.joins, self._joins, strict=True)
        zone = self.features.keys.time_zone
        return {
            **({"time_zone": zone} if zone else {}),
            **({"infer_time_zone": True} if self._infer_time_zone else {}),
            "dtype": self.dtype.name,
            "state": self._state.to_stored(),
            "joins": {join.nodes[0].digest: serialize_join_state(state) for join, state in joins},
            "join_keys": self._join_keys and self._join_keys.to_stored(),
        }

    @classmethod
    def from_stored(cls, features: "FeatureSet", stored: archive.StateDict) -> "Stream":
        if "time_zone" in stored and features.keys.time_zone is None:
            features = features.with_time_zone(stored["time_zone"])
        stream = cls(features, stored["dtype"], stored.get("infer_time_zone", False))
        try:
            stream._state.load_stored(stored["state"])
            stream._joins = [
                deserialize_join_state(join.create_state(), stored["joins"][join.nodes[0].digest])
                for join in features.joins
            ]
            if features.join_keys:
                stream._join_keys = cls.from_stored(features.join_keys, stored["join_keys"])
        except (KeyError, ValueError) as error:
            raise WalkfoldError(
                "The stored state does not belong to these features. Restore it with the feature "
                "set that made it, or warm a new stream on the history."
            ) from error
        return stream

    def export_states(self) -> list[archive.StateDict]:
        """Return the state of every node by digest, as `merge_states` takes it."""
        joins = [
            serialize_join_state(state.drop_expired(self.last_time))
            | {"digests": [node.digest for node in join.nodes]}
            for join, state in zip(self.features.joins, self._joins, strict=True)
        ]
        nested = self._join_keys.export_states() if self._join_keys else []
        return [{"state": self._state.to_stored(), "joins": joins}, *nested]

    @classmethod
    def merge_states(
        cls, features: "FeatureSet", states: Sequence[archive.StateDict], dtype: Any = np.float32
    ) -> "Stream":
        """Build a stream from the exports of streams that processed the same rows and tables."""
        stream, joins = cls(features, dtype), [join for each in states for join in each["joins"]]
        stream._state.load_stored(*(each["state"] for each in states))
        stream._joins = [merge_join_states(join, joins) for join in features.joins]
        if features.join_keys:
            stream._join_keys = cls.merge_states(features.join_keys, states, np.float64)
        return stream

    def save(self, path: str | Path) -> None:
        content = {"features": self.features.to_dict(), "stream": self.to_stored()}
        archive.save_archive(Path(path), "stream", content)

    @classmethod
    def load(cls, path: str | Path) -> "Stream":
        content = archive.load_archive(Path(path), "stream")
        return cls.from_stored(FeatureSet.from_dict(content["features"]), content["stream"])

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize through the stored form, because the engine holds memory addresses."""
        return Stream.from_stored, (self.features, self.to_stored())

    def _create_engine(self) -> Engine:
        self._engine = Engine(self._state, self.dtype)
        return self._engine

    def _join_tables(
        self, tick: Tick, tables: Tables | None
    ) -> tuple[list[AsOfJoinState], list[np.ndarray]]:
        """Return the join states after `tick`, and its columns followed by the joined ones."""
        joins, states, values = self.features.joins, list(self._joins), list(tick.values)
        for index, join in enumerate(joins):
            if tables and (table := tables.get(join.table)) is not None:
                states[index] = states[index].add_entries(join.read_entries(table))
        categories = self._compute_join_keys(tick, tables)
        for index, join in enumerate(joins):
            matched = [
                categories[each.arguments.get("name", each.digest)] for each in join.key_expressions
            ]
            keys = join.build_row_keys(tick.assets, matched)
            states[index], joined = states[index].look_up_values(tick.times, keys)
            values += list(joined.T)
        return states, values

    def _compute_join_keys(self, tick: Tick, tables: Tables | None) -> dict[str, np.ndarray]:
        """Return input columns by name and computed join keys by digest.

        The keys' stream rejects the same ticks as this one, so the two stay synchronized.
        """
        categories = dict(zip(self.features.reader.columns, tick.values, strict=True))
        if stream := self._join_keys:
            inputs = [categories[name] for name in stream.features.reader.columns]
            computed = stream.update(tick._replace(values=inputs), tables)
            categories.update(zip(stream.features.names, computed.T, strict=True))
        return categories

    def _check_shapes(self, row_count: int, column_count: int, out: np.ndarray | None) -> None:
        if column_count != len(self.features.reader.columns):
            raise WalkfoldError(
                f"These features read {len(self.features.reader.columns)} columns, the Tick has "
                f"{column_count}. Make it with this stream's read()."
            )
        shape = (row_count, len(self.features.names))
        if out is not None and not (
            out.shape == shape and out.dtype == self.dtype and out.flags.writeable
        ):
            raise WalkfoldError(
                f"`out` must be a writable {self.dtype} array of shape {shape}, not {out.dtype} "
                f"of shape {out.shape}. Leave it out to get a new one."
            )


class FeatureSet:
    def __init__(
        self,
        features: Features,
        time: str | Mapping[str, int],
        asset: str | Sequence[str] | None = None,
        time_unit: str | None = None,
        time_zone: str | None = None,
    ) -> None:
        self.keys = Keys(time, asset, time_unit, time_zone)
        self.expressions = _collect_expressions(features)
        self.names = list(self.expressions)
        nodes = walk_graph(self.expressions.values())
        column_names = _list_argument_values(nodes, "name", COLUMN, CATEGORY_COLUMN)
        self.columns = [name for name in column_names if name not in self.keys.columns]
        self.tables = _list_argument_values(nodes, "table", TABLE_COLUMN)
        inputs = self.columns + [name for name in column_names if name in self.keys.columns]
        roots = list(self.expressions.values())
        lookups = [
            node
            for node in walk_graph(roots, get_computed_children)
            if node.operator is TABLE_COLUMN
        ]
        self.joins = group_joins(lookups, self.keys.with_default_time_unit())
        staged = inputs + [node.digest for join in self.joins for node in join.nodes]
        self.plan = Plan(dict(enumerate(roots)), staged, self.keys)
        numeric = set(_list_argument_values(nodes, "name", COLUMN))
        categories = set(column_names) - numeric
        self.dual_use_columns = numeric.intersection(
            _list_argument_values(nodes, "name", CATEGORY_COLUMN)
        )
        aligned = (repr(node) for node in nodes if node.operator in ALIGNMENT_OPERATORS)
        self.forecast_expression = next(aligned, None)
        timed_expression = next((repr(node) for node in nodes if _needs_time_unit(node)), None)
        self.infers_time_zone = (
            time_zone is None and isinstance(time, str) and bool(timed_expression)
        )
        self._by_time_zone: dict[str, FeatureSet] = {}
        labels = (node.arguments for node in nodes if node.operator is CATEGORY_COLUMN)
        texts = categories.intersection(each["name"] for each in labels if "is_text" in each)
        self.reader = FrameReader(self.keys, inputs, categories, timed_expression, texts)
        matched = {each.digest: each for join in self.joins for each in join.key_expressions}
        computed = {
            name: each for name, each in matched.items() if each.operator is not CATEGORY_COLUMN
        }
        self.join_keys = FeatureSet(computed, **self.keys.to_dict()) if computed else None

    @property
    def categorical_names(self) -> frozenset[str]:
        return frozenset(name for name, each in self.expressions.items() if each.is_categorical)

    def transform(self, frame: Frame, tables: Tables | None = None) -> Frame:
        """Return one float32 column per feature, in the frame's library and row order."""
        for name in self.tables:
            if not isinstance(tables, Mapping) or name not in tables:
                raise WalkfoldError(
                    f"These features read the side table {name!r}, which was not given. "
                    f"Pass tables={{{name!r}: frame}}."
                )
        stream = Stream(self.with_time_zone_of(frame))
        return build_frame_like(frame, self.names, stream.compute_batch(frame, tables))

    def with_time_zone_of(self, frame: Frame) -> "FeatureSet":
        """Return these features in the zone of the frame's times, unless `time_zone` is set."""
        name = self.keys.time_columns[0]
        if not self.infers_time_zone or name not in get_column_names(frame):
            return self
        if (zone := detect_time_zone(frame, name)) == UNKNOWN_ZONE:
            raise WalkfoldError(
                f"Calendar features and durations need a time zone, but {name!r} has only UTC "
                "offsets. Pass time_zone to FeatureSet, such as 'America/New_York' or 'UTC'."
            )
        return self if zone in (None, UTC) else self.with_time_zone(str(zone))

    def with_time_zone(self, time_zone: str) -> "FeatureSet":
        if time_zone not in self._by_time_zone:
            keys = self.keys.to_dict() | {"time_zone": time_zone}
            self._by_time_zone[time_zone] = FeatureSet(self.expressions, **keys)
        return self._by_time_zone[time_zone]

    def stream(
        self, history: Frame = None, tables: Tables | None = None, dtype: Any = np.float32
    ) -> Stream:
        """Return a new stream that has processed `history`, if given."""
        stream = Stream(self, dtype, infer_time_zone=self.infers_time_zone)
        if history is not None:
            tick = stream.read(history, tables)
            # The output is discarded, so all rows of a feature share one cache line.
            lines = np.empty(16 * len(self.names), stream.dtype)
            shape, strides = (len(tick.times), len(self.names)), (0, 16 * lines.itemsize)
            stream.update(tick, tables, np.lib.stride_tricks.as_strided(lines, shape, strides))
        elif tables:
            stream.update(dict.fromkeys([*self.keys.columns, *self.columns], ()), tables)
        return stream

    def substitute(self, columns: Mapping[str, Expr]) -> "FeatureSet":
        """Return these features with the input `columns` replaced by expressions."""

        def substitute_node(node: Expr) -> Expr:
            if (
                node.operator not in (COLUMN, CATEGORY_COLUMN)
                or node.arguments["name"] not in columns
            ):
                return node
            convert = Expr._to_category if node.operator is CATEGORY_COLUMN else Expr._coerce
            return convert(columns[node.arguments["name"]])

        roots = rewrite_graph(list(self.expressions.values()), substitute_node)
        return FeatureSet(dict(zip(self.names, roots, strict=True)), **self.keys.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values, equal for equal features, with the source of user operators."""
        return {"keys": self.keys.to_dict(), **serialize_graph(self.expressions)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "FeatureSet":
        return cls(deserialize_graph(stored), **stored["keys"])

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureSet.from_dict, (self.to_dict(),)

    def __repr__(self) -> str:
        lines = [f"  {name!r}: {expression!r}," for name, expression in self.expressions.items()]
        keys = ", ".join(f"{name}={value!r}" for name, value in self.keys.to_dict().items())
        return "\n".join(["FeatureSet({", *lines, f"}}, {keys})"])


def _collect_expressions(features: Features) -> dict[str, Expr]:
    expressions: dict[str, Expr] = {}
    for name, expression in _iter_named_expressions(features):
        if checks.require_string("A feature's name", name) in expressions:
            raise WalkfoldError(f"Two features are named {name!r}. Rename or drop one of them.")
        if not isinstance(expression, Expr):
            raise WalkfoldError(
                f"A feature is a walkfold expression, and {name!r} is a "
                f"{type(expression).__module__}.{type(expression).__name__}. "
                "Build it from walkfold's col(...)."
            )
        expressions[name] = expression
    if not expressions:
        raise WalkfoldError("A feature set needs at least one feature, and this one has none.")
    return expressions


def _iter_named_expressions(features: Features) -> Iterator[tuple[str, Expr]]:
    for part in features if isinstance(features, list | tuple) else [features]:
        built = FEATURE_SETS[part]() if isinstance(part, str) else part
        if not isinstance(built, Mapping):
            raise WalkfoldError(
                f"Features come as {{name: expression}} or a registered set's name, not as a "
                f"{type(built).__name__}. Give each expression a name in a dict."
            )
        yield from built.items()


def _list_argument_values(nodes: list[Expr], argument: str, *operators: object) -> list[str]:
    return list(dict.fromkeys(n.arguments[argument] for n in nodes if n.operator in operators))


def _needs_time_unit(node: Expr) -> bool:
    window = node.arguments.get("window", node.arguments.get("max_age"))
    return node.operator.name == "calendar" or isinstance(window, str)
