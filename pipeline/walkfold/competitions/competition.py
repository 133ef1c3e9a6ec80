"""A competition's declared settings, its inferred schema, and the two combined."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from walkfold.competitions.config import ApiConfig, DataConfig, SideTableConfig
from walkfold.competitions.frame_hooks import HOOKS, Hooks
from walkfold.core.column_names import match_patterns
from walkfold.core.table_files import find_table_file
from walkfold.core.target import Target
from walkfold_features import Keys, WalkfoldError
from walkfold_features.errors import suggest_name
from walkfold_features.serialization.archive import StateDict
from walkfold_features.serialization.user_code import load_definition, serialize_definition

STORED_KEYS = {
    DataConfig: "time asset time_unit weight train supplements labels assets layout wide_names "
    "future_columns known_columns tables time_zone",
    SideTableConfig: "file columns delay period known_at known_with frequency time_zone",
    Target: "horizon column formula of beta_window bins classes revealed_in clock",
    ApiConfig: "style slug module server frames rename answer columns ids bounds fallback "
    "must_vary restarts_clock max_gap examples group types local_paths time_limit call_limit "
    "hidden_steps",
}
"""The stored keys of each settings table. A key that a file lacks takes the field's default."""


@dataclass(frozen=True)
class CompetitionConfig:
    """The declared settings of a competition. Open ones are None until ingest infers them."""

    name: str
    data: DataConfig
    target: Target
    metric: str
    api: ApiConfig | None = None
    hooks: str | None = None
    kept_hooks: dict[str, str] | None = field(default=None, repr=False)
    """The hook class, serialized when this config was first created."""

    def __post_init__(self) -> None:
        if self.hooks and not self.kept_hooks:
            source = serialize_definition(self.hooks, HOOKS[self.hooks])
            object.__setattr__(self, "kept_hooks", source)
        revealed_in = self.target.revealed_in
        if revealed_in and revealed_in not in self.data.tables:
            raise WalkfoldError(
                f"target.revealed_in must name a table under [data.tables], not "
                f"{revealed_in!r}. {suggest_name(revealed_in, self.data.tables)}"
            )
        if self.data.labels and not (self.target.column and self.data.time):
            raise WalkfoldError(
                f"The labels in {self.data.labels} need a name and keys to join on. "
                "Set target.column, data.time and, for several assets, data.asset."
            )
        column_count, classes = len(self.api.columns) if self.api else 1, self.target.class_count
        if column_count not in (1, classes):
            raise WalkfoldError(
                f"api.columns needs one name, or one for each class, but has {column_count} "
                f"for {classes or 'no'} classes. Correct the list."
            )

    @cached_property
    def rows_name(self) -> str:
        """The name of the API frame that holds the rows to predict."""
        return (self.api or ApiConfig()).frames[0]

    def find_table_path(self, directory: Path, name: str) -> Path | None:
        table = self.data.tables[name]
        return None if table.columns else find_table_file(directory, table.get_file_name(name))

    @property
    def named_columns(self) -> list[str]:
        """The columns that the settings name. Files may differ from them in letter case."""
        data, target = self.data, self.target
        source_column = target.of if target.formula or data.layout == "wide" else None
        names = (data.time, data.asset, data.weight, target.column, source_column)
        return [name for name in names if isinstance(name, str)]

    def select_train_only_columns(self, columns: Collection[str]) -> list[str]:
        """Return the `columns` that test rows lack: the target, and those revealed later."""
        train_only = {name for table in self.data.tables.values() for name in table.columns}
        train_only |= match_patterns(self.data.future_columns, columns)
        return [name for name in columns if name == self.target.column or name in train_only]


@dataclass(frozen=True)
class DatasetSchema:
    """What ingest infers from a competition's files. None leaves a setting as declared."""

    assets: dict[str, list[Any]] = field(default_factory=dict, repr=False)
    """The asset table by column."""
    dialects: dict[str, StateDict] = field(default_factory=dict, repr=False)
    """Stored `SourceSchema`s by `rows_name`, side table name or `data.labels`."""
    keys: Keys | None = None
    tables: dict[str, SideTableConfig] | None = None
    """All side tables, with their delays, frequencies and time zones."""
    train_only_columns: tuple[str, ...] | None = None
    """Patterns for the columns that test rows lack."""
    api: ApiConfig | None = None
    """The API that the sample submission implies."""


@dataclass(frozen=True)
class Competition(CompetitionConfig):
    """A config resolved with its dataset's schema, as hooks and predictors use it."""

    assets: dict[str, list[Any]] = field(default_factory=dict, repr=False)
    dialects: dict[str, StateDict] = field(default_factory=dict, repr=False)

    @classmethod
    def resolve(cls, config: CompetitionConfig, schema: DatasetSchema) -> Self:
        inferred: StateDict = {"tables": schema.tables, "future_columns": schema.train_only_columns}
        inferred = {name: value for name, value in inferred.items() if value is not None}
        if keys := schema.keys:
            # An empty asset key marks a single series, so that none is inferred again.
            inferred |= keys.to_dict() | {"asset": keys.asset or (), "time_zone": keys.time_zone}
        return cls(
            config.name,
            replace(config.data, **inferred),
            config.target,
            config.metric,
            config.api or schema.api,
            config.hooks,
            config.kept_hooks,
            schema.assets,
            schema.dialects,
        )

    @property
    def schema(self) -> DatasetSchema:
        """The part of the schema that is not merged into the settings."""
        return DatasetSchema(self.assets, self.dialects)

    @cached_property
    def keys(self) -> Keys:
        if self.data.time is None:
            raise WalkfoldError("The time column is not known yet. Set data.time.")
        data = self.data
        return Keys(self.data.time, data.asset or None, data.time_unit, data.time_zone)

    @cached_property
    def interface(self) -> ApiConfig:
        """The declared API, or else a file-based one whose ids are the key columns."""
        time, asset = self.data.time or (), self.data.asset or ()
        ids = [name for key in (time, asset) for name in ([key] if isinstance(key, str) else key)]
        if self.clock:
            ids.insert(1, self.clock)
        return self.api or ApiConfig(ids=tuple(ids), columns=(self.target.column or "target",))

    @property
    def clock(self) -> str | None:
        """The time-of-day column that ingest added to the date column."""
        return self.dialects.get(self.rows_name, {}).get("found", {}).get("clock")

    @property
    def training_names(self) -> list[str]:
        """The candidate file names of the training rows."""
        file_name = self.dialects.get(self.rows_name, {}).get("file")
        return [name for name in (self.data.train, file_name, "train.csv") if name]

    def find_training_path(self, directory: Path) -> Path | None:
        paths = (find_table_file(directory, name) for name in self.training_names)
        return next(filter(None, paths), None)

    @cached_property
    def hooks_instance(self) -> Hooks:
        return (load_definition(self.kept_hooks, HOOKS) if self.kept_hooks else Hooks)(self)

    @cached_property
    def has_frame_hooks(self) -> bool:
        """Whether hooks transform the API's frames."""
        return self.has_hook("receive") or self.has_hook("amend")

    def has_hook(self, method: str) -> bool:
        """Return whether the hook `method` differs from the identity."""
        return self._is_overridden(method) or (self.data.layout == "wide" and method != "amend")

    def _is_overridden(self, method: str) -> bool:
        return getattr(type(self.hooks_instance), method) is not getattr(Hooks, method)

    def has_row_per_prediction(self, columns: Iterable[str]) -> bool:
        """Return whether test rows with `columns` map one-to-one to submission rows."""
        return self.data.layout == "long" and {*self.interface.ids} <= {*columns}

    def find_undelivered_tables(self, tables: Iterable[str]) -> list[str]:
        """Return the side `tables` that neither the API nor a hook delivers."""
        api = self.interface
        frames = () if api.style == "files" else api.frames
        return [] if self._is_overridden("receive") else sorted({*tables} - {*frames})

    def explain_stale_table(self, name: str) -> str | None:
        """Return why a kernel cannot update the side table `name`, or None if it can."""
        table, is_file = self.data.tables[name], self.interface.style == "files"
        if not self.find_undelivered_tables([name]):
            return None
        if table.columns and is_file:
            return (
                f"Features read the revealed table {name!r}, but a plain test file reveals "
                "nothing, so they would go stale. Remove them, or declare the loop or server "
                "under [api]."
            )
        if table.columns or (table.known_with and not is_file):
            return (
                f"Features read the table {name!r}, which comes with the calls, but no frame of "
                "the API has that name. Add it to api.frames, or make it in a receive hook."
            )
        return None

    def to_stored(self) -> StateDict:
        tables = {name: _dump_settings(table) for name, table in self.data.tables.items()}
        return {
            "name": self.name,
            "data": _dump_settings(self.data) | {"tables": tables},
            "target": _dump_settings(self.target),
            "metric": self.metric,
            "api": self.api and _dump_settings(self.api),
            "hooks": self.hooks,
            "assets": self.assets,
            "kept_hooks": self.kept_hooks,
            "dialects": self.dialects,
        }

    @classmethod
    def from_stored(cls, stored: StateDict) -> Self:
        data = stored["data"]
        tables = {name: _load_settings(SideTableConfig, t) for name, t in data["tables"].items()}
        return cls(
            stored["name"],
            _load_settings(DataConfig, data | {"tables": tables}),
            _load_settings(Target, stored["target"]),
            stored["metric"],
            stored["api"] and _load_settings(ApiConfig, stored["api"]),
            stored["hooks"],
            stored.get("kept_hooks"),
            stored["assets"],
            stored.get("dialects", {}),
        )


def _dump_settings(settings: object) -> StateDict:
    return {key: getattr(settings, key) for key in STORED_KEYS[type(settings)].split()}


def _load_settings[T](config_class: type[T], stored: StateDict) -> T:
    values = {key: stored[key] for key in STORED_KEYS[config_class].split() if key in stored}
    return config_class(**{k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})
