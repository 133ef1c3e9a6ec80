"""`walkfold init`: infers the task from data, and writes experiment.toml and features.py."""

import glob
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
import polars as pl
import tomlkit

from walkfold.commands.init_forecast import build_forecast_context
from walkfold.competitions import Competition, DataConfig, detect_preset, load_preset
from walkfold.competitions.config import SAMPLE_SUBMISSION
from walkfold.competitions.side_tables import get_leading_time_column
from walkfold.config.read_options import Reading
from walkfold.config.settings import NO_PRESET, ExperimentConfig
from walkfold.config.validation import validate_config
from walkfold.core import table_files
from walkfold.core.column_names import normalize_name, rank_columns, require_column
from walkfold.core.target import Target
from walkfold.demo import generate
from walkfold.experiment import load_inputs
from walkfold.featurize.categories import get_text_columns
from walkfold.featurize.feature_set import KEY_FEATURE_SET, find_bar_columns
from walkfold.forecasting.settings import is_forecast
from walkfold.ingest import find_keys
from walkfold.ingest.dataset import Dataset
from walkfold.ingest.discovery import list_files
from walkfold.ingest.roles import (
    WEIGHT_NAMES,
    ColumnRoles,
    PredictionSchema,
    Role,
    assign_roles,
    find_named_label,
    find_withheld_label,
    is_measurement,
    read_prediction_schema,
    resolve_target,
)
from walkfold.ingest.schema.source_schema import SourceSchema
from walkfold.runs.formatting import escape_control_characters
from walkfold.splits import format_time
from walkfold.splits.timeline import has_calendar
from walkfold_features import FeatureSet, Keys, WalkfoldError
from walkfold_features.errors import suggest_name
from walkfold_features.serialization.files import write_text

HORIZON_SAMPLE_ROWS = 500_000
AUTOCORRELATION_THRESHOLD = 0.05
HORIZON_MARGIN = 1.5
MAX_HORIZON_FRACTION = 0.02
"""A fraction of all time steps. A longer horizon would purge too many training rows."""
PRICE_NAMES = ("close", "adjclose", "closelast", "closeprice", "price", "last", "mid", "wap")
SCAFFOLD_FILES = ("experiment.toml", "features.py")
GENERATED_DIRECTORY = "generated-data"
DEFAULT_HORIZON = 1
REPLAY_FRACTION = 0.05

SettingsTable = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Scaffold:
    experiment: Path
    features: Path
    findings: list[str]
    """The inferred settings in words, for the user to verify."""

    def __repr__(self) -> str:
        command = shlex.join(["walkfold", "run", str(self.experiment)])
        footer = ["", f"Wrote {self.experiment} and {self.features}.", f"Next: {command}"]
        return "\n".join(map(escape_control_characters, self.findings + footer))


def init_experiment(
    folder: str | PathLike[str] = ".",
    source: str | PathLike[str] | None = None,
    *,
    label: str | None = None,
    series: str | None = None,
    horizon: int | str | None = None,
    time: str | None = None,
    asset: str | Sequence[str] | None = None,
    reading: Mapping[str, Any] | None = None,
) -> Scaffold:
    """Write both files into `folder`, for the data in `source` or else in `folder` itself.

    `label` names a column of given labels, and `series` one whose future is to be predicted.
    Without `label` or `horizon`, a forecasting competition gets a `[forecast]` table.
    Where there is no data, a small market is generated.
    """
    folder = Path(folder)
    _require_no_scaffold(folder)
    if not isinstance(source, str | PathLike | None):
        raise WalkfoldError(
            f"An experiment.toml names files, not a {type(source).__name__}. Save the frame and "
            "give its path, or pass it to walkfold.run."
        )
    if label and series:
        raise WalkfoldError("A run predicts one thing. Give either --label or --series.")
    data = Path(source).expanduser() if source else _find_data(folder)
    is_generated = data is None
    if data is None:
        data = generate("g-research", folder / GENERATED_DIRECTORY, steps=8000, assets=6).folder
    arguments = {"time": time, "asset": asset, "reading": dict(reading or {})}
    if not label and is_forecast(data, arguments | {"horizon": horizon}):
        context = build_forecast_context(data, arguments | {"target": series})
        return _write_scaffold(folder, data, context, prefix="forecast-")
    settings: dict[str, Any] = {"reading": dict(reading or {}), "data": {}, "api": {}}
    target: SettingsTable
    inputs: list[str] | None = None
    unused: list[str] = []
    if (preset := detect_preset(data)) and not (time or asset):
        target = {"column": label} if label else _build_formula_target(series) if series else {}
    else:
        options = validate_config(Reading, settings["reading"])
        task = TaskInferrer.from_source(data, options, time, asset)
        preset, target = NO_PRESET, task.infer_target(label, series)
        settings |= {"data": task.infer_data_settings(target), "api": task.infer_api_settings()}
        inputs, unused = task.list_input_columns(target), task.unused
    if target or horizon is not None:
        target["horizon"] = DEFAULT_HORIZON if horizon is None else horizon
    settings |= {"preset": preset, "target": target}
    overrides = {key: value for key, value in settings.items() if value}
    # The libraries of other models are slow to import.
    config, dataset, roles, features = load_inputs(data, models="ridge", **overrides)
    is_guess = horizon is None and "column" in target
    if is_guess:
        target["horizon"] = _estimate_horizon(dataset, target["column"])

    context = _build_template_context(config, dataset, roles, features, settings, inputs)
    context |= {"is_guess": is_guess, "is_generated": is_generated, "unused": unused}
    return _write_scaffold(folder, data, context)


@dataclass(frozen=True)
class TaskInferrer:
    """Infers target, data and API settings from the columns of data that matches no preset."""

    train: str | None
    keys: Keys
    numbers: list[str]
    """The numeric and Boolean columns, excluding keys."""
    schema: PredictionSchema | None
    """The columns of the test file and the sample submission, if there is a test file."""
    unused: list[str]
    """The other tables beside a train.csv, which may be side tables."""

    @classmethod
    def from_source(
        cls, source: Path, reading: Reading, time: str | None, asset: str | Sequence[str] | None
    ) -> TaskInferrer:
        def find_file(name: str) -> Path | None:
            return table_files.find_table_file(source, name) if source.is_dir() else None

        train, one_asset = find_file("train.csv"), asset if isinstance(asset, str) else None
        rows, dialect = SourceSchema(reading).scan_files(
            [train or source], (), set(), time=time, asset=one_asset
        )
        keys = find_keys(rows, time, asset)
        dtypes = {k: v for k, v in rows.collect_schema().items() if k not in keys.columns}
        numbers = [name for name, t in dtypes.items() if t.is_numeric() or t == pl.Boolean]
        config, dialects = DataConfig(**keys.to_dict()), {"test": dialect.to_stored()}
        competition = Competition("", config, Target(1), "", dialects=dialects)
        schema = read_prediction_schema(train or source, competition, rows)
        known = {find_file(name) for name in ("train.csv", "test.csv", SAMPLE_SUBMISSION)}
        tables = list_files([source], set()) if train else ()
        unused = [path.name for path in tables if path.parent == source and path not in known]
        return cls(train.name if train else None, keys, numbers, schema, unused)

    def infer_target(self, label: str | None, series: str | None) -> SettingsTable:
        if label:
            return {"column": require_column(label, self.numbers)}
        if series:
            formula = _build_formula_target(require_column(series, self.numbers))
            resolved = resolve_target(Target(1, **formula), self.numbers, self.schema)
            return {"column": resolved.column} if resolved.column else formula
        if label := find_withheld_label(self.numbers, self.schema):
            return {"column": label}
        measurements = [name for name in self.numbers if is_measurement(name)]
        if len(measurements) == 1:
            return _build_formula_target(measurements[0])
        if label := find_named_label(measurements):
            return {"column": label}
        if prices := rank_columns(measurements, PRICE_NAMES):
            return _build_formula_target(prices[0])
        raise WalkfoldError(
            "Which column is to be predicted? Name one that holds given labels with --label, or "
            f"one whose future you want with --series. {suggest_name('', measurements)}"
        )

    def infer_data_settings(self, target: SettingsTable) -> SettingsTable:
        excluded = self._assign_roles(target).get_columns(Role.ABSENT, Role.EMPTY, Role.LABEL_LIKE)
        future = [glob.escape(name) for name in excluded]
        optional = {
            "train": self.train,
            "weight": self._find_weight(target),
            "future_columns": future,
        }
        keys = {"time": self.keys.time, "asset": self.keys.asset or []}
        return keys | {key: value for key, value in optional.items() if value}

    def list_input_columns(self, target: SettingsTable) -> list[str]:
        """Return the columns that features may read."""
        return self._assign_roles(target).get_columns(Role.AVAILABLE)

    def infer_api_settings(self) -> SettingsTable:
        api = self.schema.infer_api() if self.schema else None
        return {"ids": [*api.ids], "columns": [*api.columns]} if api else {}

    def _find_weight(self, target: SettingsTable) -> str | None:
        predicted = target.get("column") or target["of"]
        return next((n for n in rank_columns(self.numbers, WEIGHT_NAMES) if n != predicted), None)

    def _assign_roles(self, target: SettingsTable) -> ColumnRoles:
        data = DataConfig(**self.keys.to_dict(), weight=self._find_weight(target))
        fields: SettingsTable = {"horizon": 1, **target}
        competition = Competition("", data, Target(**fields), "")
        return assign_roles(self.numbers, competition, self.schema)


def _estimate_horizon(dataset: Dataset, label: str) -> int:
    """Return the first lag at which the label's rank autocorrelation vanishes, plus a margin."""
    assets = [pl.col(name) for name in dataset.keys.asset_columns] or [pl.lit(0)]
    rows = next(dataset.iter_blocks([label], HORIZON_SAMPLE_ROWS)).frame.lazy()
    value = pl.col(label).cast(pl.Float64).fill_nan(None).rank()
    ranks = rows.with_columns(value).with_columns(pl.col(label) - pl.col(label).mean().over(assets))
    centered = ranks.collect()
    lag, max_lag = 1, max(1, int(MAX_HORIZON_FRACTION * dataset.summary.steps))
    while lag < max_lag:
        correlation = centered.select(pl.corr(label, pl.col(label).shift(lag).over(assets))).item()
        if not (correlation or 0) > AUTOCORRELATION_THRESHOLD:
            break
        lag = ceil(lag * 1.25)
    return ceil(lag * HORIZON_MARGIN)


def _find_data(directory: Path) -> Path | None:
    """Return the competition, the single table or the directory of tables in `directory`."""
    if not directory.is_dir():
        return None
    if known := next(filter(detect_preset, [directory, *sorted(directory.iterdir())]), None):
        return known
    try:
        tables = list(list_files([directory], set()))
    except WalkfoldError:
        return None
    return Path(os.path.commonpath(tables))


def _build_formula_target(column: str) -> SettingsTable:
    is_price = normalize_name(column) in PRICE_NAMES
    return {"formula": "forward_return" if is_price else "future_value", "of": column}


def _require_no_scaffold(directory: Path) -> None:
    if directory.is_file():
        raise WalkfoldError(f"{directory} is a file. Pass a directory, and the data as --source.")
    for name in SCAFFOLD_FILES:
        if os.path.lexists(directory / name):
            raise WalkfoldError(
                f"{directory / name} exists, and is never overwritten. Move it, or choose another "
                "directory and give the data with --source."
            )


def _write_scaffold(
    directory: Path, data: Path, context: dict[str, Any], prefix: str = ""
) -> Scaffold:
    """Render the templates whose names begin with `prefix`."""
    names = [prefix + name for name in (*SCAFFOLD_FILES, "findings.txt")]
    source = _format_source_path(data, directory)
    *texts, findings = _render_templates(names, context | {"source": source})
    _require_no_scaffold(directory)  # Reading the data may have taken minutes.
    experiment, features = (directory / name for name in SCAFFOLD_FILES)
    for path, text in zip((experiment, features), texts, strict=True):
        write_text(path, text)
    return Scaffold(experiment, features, findings.splitlines())


def _build_template_context(
    config: ExperimentConfig,
    dataset: Dataset,
    roles: ColumnRoles,
    features: FeatureSet,
    settings: dict[str, Any],
    inputs: list[str] | None,
) -> dict[str, Any]:
    """Return the template variables. `inputs` defaults to the preset's numeric feature columns."""
    target, schema = config.target, dataset.scan_rows().collect_schema()
    preset = None if settings["preset"] == NO_PRESET else settings["preset"]
    if inputs is None:
        inputs = [name for name in features.columns if schema[name].is_numeric()]
    has_series = bool(target.formula) and (preset is not None or target.of in inputs)
    key_sets = [] if inputs or preset else [KEY_FEATURE_SET]
    uses_raw_columns = not (preset or (has_series and target.formula == "forward_return"))
    texts = get_text_columns(dataset) if uses_raw_columns else []
    return settings | {
        "categories": [name for name in texts if roles.by_column[name] is Role.AVAILABLE],
        "preset": preset,
        "sets": load_preset(preset).get("features", []) if preset else key_sets,
        "formula": None if preset else target.formula,
        "series_formula": target.formula if has_series and not preset else None,
        "metric": config.metric,
        "inputs": inputs,
        "main": target.of if has_series else next(iter(inputs), None),
        "bars": find_bar_columns(target.of, inputs),
        "summary": dataset.summary,
        "cutoff": _suggest_cutoff(dataset),
    }


def _suggest_cutoff(dataset: Dataset) -> int | str:
    """Return a value for `until` that leaves `REPLAY_FRACTION` of the time range to replay."""
    first, last = dataset.summary.first_time, dataset.summary.last_time
    cutoff = last - round((last - first) * REPLAY_FRACTION)
    if has_calendar(dataset.keys):
        return format_time(cutoff, dataset.keys)
    return cutoff // get_leading_time_column(dataset.keys)[1]


def _format_source_path(data: Path, directory: Path) -> str:
    """Return a relative path for data in or beside `directory`, and otherwise an absolute one."""
    data, directory = data.resolve(), directory.resolve()
    is_near = data.is_relative_to(directory.parent)
    return Path(os.path.relpath(data, directory) if is_near else data).as_posix()


def _render_templates(names: list[str], context: dict[str, Any]) -> list[str]:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("walkfold.commands"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"toml": _format_toml, "python": repr}
    return [environment.get_template(f"{name}.jinja").render(context) for name in names]


def _format_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update(value)
        return table.as_string()
    return tomlkit.item(value).as_string()
