"""What `best = true` adds to the settings. Whatever the user sets takes precedence."""

from dataclasses import replace
from importlib.util import find_spec

from walkfold.config.settings import ExperimentConfig, ModelConfig
from walkfold.core.toml import Tables
from walkfold.models import MODELS

BEST_TIME_BUDGET = "15m"
BEST_SEED_COUNT = 3
BEST_MODELS = {
    "lightgbm": None,
    "ridge": None,
    "ramps": None,
    "xgboost": "xgboost",
    "catboost": "catboost",
}
"""Each model's optional library."""
HALF_LIFE_FRACTIONS = (1 / 2, 1 / 8)


def build_best_tables(user_tables: Tables) -> Tables:
    """Return the tables to merge beneath `user_tables`."""
    tables: Tables = {"ensemble": {"seeds": BEST_SEED_COUNT}}
    search = user_tables.get("search")
    if not (isinstance(search, dict) and "trials" in search):
        tables["search"] = {"time_budget": BEST_TIME_BUDGET}
    return tables


def add_installed_models(config: ExperimentConfig) -> ExperimentConfig:
    added = {
        name: ModelConfig()
        for name, library in BEST_MODELS.items()
        if name in MODELS and name not in config.models and (not library or find_spec(library))
    }
    return replace(config, models=config.models | added)


def add_half_lives(config: ExperimentConfig, step_count: int) -> ExperimentConfig:
    """Let CV choose between no decay and half-lives that follow the length of the data."""
    reuses_params = any(model.tuned for model in config.models.values())
    if config.training.half_life is not None or reuses_params:
        return config
    choices = (0, *(max(1, round(fraction * step_count)) for fraction in HALF_LIFE_FRACTIONS))
    return replace(config, training=replace(config.training, half_life=choices))
