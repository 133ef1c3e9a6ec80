"""The experiment.toml of a forecasting run, and how a run is recognized as one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, with_config

from walkfold.competitions import detect_preset
from walkfold.config.best import build_best_tables
from walkfold.config.loading import merge_tables, read_settings
from walkfold.config.read_options import Reading
from walkfold.config.settings import NO_PRESET, EnsembleConfig, ModelConfig, SearchConfig
from walkfold.config.validation import validate_config
from walkfold.core.progress import log_info
from walkfold.core.toml import Tables
from walkfold.experiment import pop_expressions
from walkfold.forecasting.chronos.checkpoint import Checkpoint, ModelUnavailableError, detect_device
from walkfold.forecasting.chronos.member import CHRONOS
from walkfold.forecasting.chronos.planning import DEFAULT_MODELS
from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.task import is_forecasting_source
from walkfold.models import MODELS
from walkfold_features import WalkfoldError
from walkfold_features.errors import require_positive

FRAME_ARGUMENTS = ("test", "sample_submission", "tables")
SHORTHANDS = {
    ("data", "time"): "time",
    ("data", "asset"): "series",
    ("data", "weight"): "weight",
    ("target", "column"): "target",
    ("target", "horizon"): "horizon",
}
"""The `[forecast]` key behind each setting that command-line options and keywords fill."""
QUICK_SETTINGS: Tables = {
    "forecast": {"backtests": 1, "strategies": ["residual"]},
    "models": {"lightgbm": {"params": {"trees": 100, "learning_rate": 0.15}}},
    "training": {"rows": 50_000},
}


@dataclass(frozen=True)
class ForecastTrainingConfig:
    """The `[training]` table of a forecasting run."""

    rows: int | None = None
    """The number of sampled training rows. By default it grows with the root of the data's size."""

    def __post_init__(self) -> None:
        require_positive(self, "training", "rows")


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclass(frozen=True)
class ForecastExperimentConfig:
    """The top level of a forecasting run. Keys not described here are as in other runs."""

    source: str | None = None
    name: str | None = None
    note: str = ""
    seed: int = 0
    threads: int | None = None
    code: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    """Feature sets to add to the default features."""
    drop: tuple[str, ...] = ()
    metric: str | None = None
    """By default "rmse", or "pinball" for quantiles."""
    forecast: ForecastConfig = field(default_factory=ForecastConfig)
    reading: Reading = field(default_factory=Reading)
    training: ForecastTrainingConfig = field(default_factory=ForecastTrainingConfig)
    models: dict[str, ModelConfig] = field(
        default_factory=lambda: {name: ModelConfig() for name in ("lightgbm", "ridge")}
    )
    """The naive forecasts are members in any case."""
    search: SearchConfig = field(default_factory=lambda: SearchConfig(trials=0))
    """There is no search unless this table is given."""
    ensemble: EnsembleConfig = field(default_factory=EnsembleConfig)

    def __post_init__(self) -> None:
        if self.seed < 0 or (self.threads is not None and self.threads < 1):
            raise WalkfoldError(
                f"seed must be at least 0 and threads at least 1, not {self.seed} and "
                f"{self.threads}."
            )

    @property
    def trained_models(self) -> dict[str, ModelConfig]:
        """`models` without the pretrained one. A user's own model may have its name."""
        return {n: each for n, each in self.models.items() if n != CHRONOS or n in MODELS}


def is_forecast(source: Any, settings: Mapping[str, Any]) -> bool:
    """Return whether the arguments of `walkfold.run` describe a forecasting competition."""
    if any(settings.get(name) is not None for name in ("forecast", "test", "sample_submission")):
        return True
    tables = read_settings(source, _omit_objects(settings))
    if "forecast" in tables:
        return True
    target, path = tables.get("target", {}), tables.get("source")
    if not isinstance(target, dict) or "horizon" in target or "api" in tables:
        return False
    if not isinstance(path, str):
        return False
    if (tables.get("preset") or detect_preset(Path(path))) not in (None, NO_PRESET):
        return False
    return is_forecasting_source(path, validate_config(Reading, tables.get("reading", {})))


def load_forecast_config(
    source: Any, settings: Mapping[str, Any], quick: bool = False
) -> ForecastExperimentConfig:
    tables = read_settings(source, _omit_objects(settings))
    tables.pop("preset", None)
    if tables.pop("best", False) and not quick:
        if "models" not in tables:
            tables["models"] = {name: {} for name in _list_best_models()}
        tables = merge_tables(build_best_tables(tables), tables)
    forecast = {}
    for (table, key), name in SHORTHANDS.items():
        if isinstance(tables.get(table), dict) and key in tables[table]:
            value = tables[table].pop(key)
            forecast[name] = [value] if name == "series" and isinstance(value, str) else value
    tables = {key: value for key, value in tables.items() if value != {}}
    tables = merge_tables(tables, {"forecast": forecast})
    return validate_config(
        ForecastExperimentConfig, merge_tables(QUICK_SETTINGS, tables) if quick else tables
    )


def _list_best_models() -> list[str]:
    names = ["lightgbm", "ridge", *filter(find_spec, ("xgboost", "catboost"))]
    if find_spec("chronos"):
        try:
            Checkpoint.resolve(DEFAULT_MODELS[detect_device()])
        except ModelUnavailableError as error:
            log_info(f"Continuing without chronos. {error}")
        else:
            names.append(CHRONOS)
    return names


def _omit_objects(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without frames and expressions, which TOML cannot represent."""
    kept = {name: value for name, value in settings.items() if name not in FRAME_ARGUMENTS}
    pop_expressions(kept)
    return kept
