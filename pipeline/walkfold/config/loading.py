"""Merges settings: the preset, then experiment.toml, then the arguments of the call."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, is_dataclass, replace
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from walkfold.competitions import detect_preset, load_preset
from walkfold.config.best import add_installed_models, build_best_tables
from walkfold.config.settings import NO_PRESET, TRANSFORM_KEYS, ExperimentConfig, ModelConfig
from walkfold.config.validation import validate_config
from walkfold.core.toml import Tables, read_toml
from walkfold.metrics import Metric
from walkfold.models.baseline import Baseline
from walkfold.models.losses import Loss
from walkfold_features import WalkfoldError
from walkfold_features.windows import NANOSECONDS

QUICK_SETTINGS: Tables = {
    "models": {"ramps": {"tuned": [{}]}},
    "search": {"trials": 0},
    "training": {"rows": 100_000},
    "ensemble": {"seeds": 1},
    "postprocess": {"fit": False},
}
SHORTHANDS = {
    "time": "data",
    "asset": "data",
    "time_unit": "data",
    "time_zone": "data",
    "weight": "data",
    "horizon": "target",
    "trials": "search",
    "time_budget": "search",
    "cluster": "search",
}
UNMERGED_KEYS = ("time", "space", "tuned")


@dataclass(frozen=True)
class TunedParams:
    """The name and metrics of the run whose parameters `params_from` reuses."""

    name: str
    metrics: dict[str, Any]
    has_baselines: bool | None = None
    """Its `ensemble.baselines`, which is the default for a run that reuses its models."""

    @property
    def tuning_cutoff(self) -> int:
        """The last time that the parameters were tuned on, in this run or in its source run."""
        cutoff = max(fold["valid"][-1][-1] for fold in self.metrics["folds"][:-1])
        source_cutoff = self.metrics.get("lender_tuned_until")
        return int(cutoff if source_cutoff is None else max(cutoff, source_cutoff))

    def apply_tuned_params(self, config: ExperimentConfig) -> ExperimentConfig:
        """Return `config` with this run's models and no search. Its `params` take precedence."""
        models: dict[str, ModelConfig] = {}
        for member in self.metrics["members"]:
            if "params" not in member:
                raise WalkfoldError(
                    f"{self.name} is a blend, with no parameters of its own. Name one of its runs."
                )
            name = member["model"]
            if name == Baseline.name and name not in config.models and len(models):
                continue  # `ensemble.baselines` adds it again.
            declared = config.models.get(name, ModelConfig())
            params = member["params"]
            if "training" in member:
                params = params | {"training": member["training"]}
            tuned = (*(models[name].tuned if name in models else ()), params)
            per_asset = declared.per_asset or member["per_asset"]
            models[name] = replace(declared, per_asset=per_asset, tuned=tuned)
        return replace(config, models=models)


def load_experiment(
    source: Any = None, *, quick: bool = False, has_baselines: bool | None = None, **settings: Any
) -> ExperimentConfig:
    """`source` is an experiment.toml, a data directory or a data file. A frame is ignored."""
    user_tables = read_settings(source, settings, quick, has_baselines)
    if "forecast" in user_tables:
        raise WalkfoldError(
            "[forecast] describes a forecasting run, but this command needs a run that predicts "
            "tick by tick. Use `walkfold run` and `walkfold predict`."
        )
    names_models = "models" in user_tables
    if user_tables.get("best"):
        user_tables = merge_tables(build_best_tables(user_tables), user_tables)
    preset = user_tables.get("preset")
    if preset is None and isinstance(user_tables.get("source"), str):
        preset = detect_preset(Path(user_tables["source"]))
    if preset not in (None, NO_PRESET):
        user_tables = _merge_preset(str(preset), user_tables)
    config = validate_config(ExperimentConfig, {"target": {}} | user_tables)
    return add_installed_models(config) if config.best and not names_models else config


def read_settings(
    source: Any, settings: Mapping[str, Any], quick: bool = False, has_baselines: bool | None = None
) -> Tables:
    """Return the tables of `source`, if it is an experiment.toml, overridden by `settings`."""
    user_tables = _resolve_paths(_convert_arguments(settings), Path.cwd())
    if quick:
        _reject_search_settings(user_tables)
        user_tables = merge_tables(QUICK_SETTINGS, user_tables)
    if isinstance(source, str | PathLike):
        user_tables = merge_tables(_read_source_tables(Path(source).expanduser()), user_tables)
    if quick:
        user_tables.pop("best", None)  # The file's, which `quick` overrides.
    if has_baselines is None:
        has_baselines = "models" not in user_tables  # Stored settings always name their models.
    if has_baselines:
        user_tables = merge_tables({"ensemble": {"baselines": True}}, user_tables)
    return user_tables


def _reject_search_settings(settings: Mapping[str, Any]) -> None:
    if settings.get("best"):
        raise WalkfoldError("A quick fit has no search, but best is set. Leave one of them out.")
    search = settings.get("search")
    for key in ("trials", "time_budget"):
        if isinstance(search, dict) and search.get(key):
            raise WalkfoldError(
                f"A quick fit has no search, but {key} is {search[key]!r}. Leave one of them out."
            )


def _read_source_tables(path: Path) -> Tables:
    if not path.exists():
        raise WalkfoldError(f"There is no file or directory {path}. Check the path.")
    if path.suffix.lower() != ".toml":
        return {"source": str(path.resolve())}
    tables = read_toml(path)
    # A prefix of the file can be valid TOML. Every run stores this table, near the end.
    is_stored = path.name == "experiment.toml" and path.with_name("identity").is_file()
    if is_stored and (name := "ensemble" if "forecast" in tables else "postprocess") not in tables:
        raise WalkfoldError(f"{path} is damaged: it has no [{name}]. Copy the run again.")
    return _resolve_paths(tables, path.resolve().parent)


def _resolve_paths(tables: Tables, base: Path) -> Tables:
    def resolve_path(path: Any) -> Any:
        is_path = isinstance(path, str | PathLike)
        return str((base / Path(path).expanduser()).resolve()) if is_path else path

    tables = dict(tables)
    for key in ("code", "features", "columns", "categorical", "drop"):
        if isinstance(tables.get(key), str | PathLike):
            tables[key] = [tables[key]]
    if "source" in tables:
        tables["source"] = resolve_path(tables["source"])
    if isinstance(tables.get("code"), list | tuple):
        tables["code"] = [resolve_path(path) for path in tables["code"]]
    if isinstance(names := tables.get("features"), list | tuple):
        tables["features"] = [resolve_path(n) if str(n).endswith(".json") else n for n in names]
    match tables:  # A model that is not a directory is a hub name.
        case {"models": {"chronos": {"params": {"model": str(model)}}}} if Path(
            resolve_path(model)
        ).is_dir():
            params = {"model": resolve_path(model)}
            models = tables["models"]
            tables["models"] = merge_tables(models, models | {"chronos": {"params": params}})
    return tables


def _convert_arguments(settings: Mapping[str, Any]) -> Tables:
    """Return Python arguments in the structure of experiment.toml."""
    tables = {key: _to_toml_value(value) for key, value in settings.items() if value is not None}
    if isinstance(tables.get("target"), str):
        tables["target"] = {"column": tables["target"]}
    if isinstance(models := tables.get("models"), str | list | tuple):
        tables["models"] = {name: {} for name in ([models] if isinstance(models, str) else models)}
    for key, table in SHORTHANDS.items():
        if key in tables:
            value, current = tables.pop(key), tables.get(table, {})
            # Validation rejects a value that is not a table.
            tables[table] = current | {key: value} if isinstance(current, dict) else current
    return tables


def _to_toml_value(value: Any) -> Any:
    if isinstance(value, Metric | Loss):
        return value.name
    if is_dataclass(value) and not isinstance(value, type):
        return _to_toml_value(asdict(value))
    if isinstance(value, Mapping):
        return {key: _to_toml_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_to_toml_value(item) for item in value]
    if isinstance(value, timedelta | np.timedelta64):
        count = int(np.timedelta64(value, "ns").astype(np.int64))
        unit = next(unit for unit in ("d", "h", "m", "s", "ns") if count % NANOSECONDS[unit] == 0)
        return f"{count // NANOSECONDS[unit]}{unit}"
    if isinstance(value, np.datetime64):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def merge_tables(base: Tables, overrides: Tables) -> Tables:
    merged = base | overrides
    for key in base.keys() & overrides.keys():
        if isinstance(base[key], dict) and isinstance(overrides[key], dict):
            if key == "models":  # The overrides select the models.
                merged[key] = merge_tables(
                    {k: v for k, v in base[key].items() if k in overrides[key]}, overrides[key]
                )
            elif key not in UNMERGED_KEYS:
                merged[key] = merge_tables(base[key], overrides[key])
    return merged


def _merge_preset(name: str, user_tables: Tables) -> Tables:
    """Omit the preset's settings that depend on a target or on models that are overridden."""
    preset: Tables = {"name": name} | load_preset(name)
    target = user_tables["target"] if isinstance(user_tables.get("target"), dict) else {}
    if target.keys() & {"column", "formula"}:
        preset_column = preset.pop("target").get("column")
        if preset_column:
            preset["data"].setdefault("future_columns", []).append(preset_column)
    if "models" in user_tables:
        preset.pop("models", None)
    if target.get("bins") or target.get("classes"):
        preset = {k: v for k, v in preset.items() if k not in ("metric", "training", "postprocess")}
    training = user_tables.get("training")
    if isinstance(training, dict) and training.keys() & set(TRANSFORM_KEYS):
        preset.get("training", {}).pop("transforms", None)
    return merge_tables(preset, user_tables) | {"preset": name}
