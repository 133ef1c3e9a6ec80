"""The template variables that `walkfold init` needs for a forecasting competition."""

from pathlib import Path
from typing import Any

import tomlkit

from walkfold.forecasting.config import DISABLED
from walkfold.forecasting.settings import load_forecast_config
from walkfold.forecasting.task import load_task

WRITTEN_KEYS = (
    *("train", "test", "sample_submission", "tables", "target", "time", "series", "frequency"),
    *("seasons", "absent_rows", "holidays", "weight", "quantiles"),
)
EXAMPLES = {
    "holidays": '"DE"  # A country, or a static column of countries.',
    "weight": '"COLUMN"  # With weight_map = {true = 5} to map its values to weights.',
    "quantiles": "[0.1, 0.5, 0.9]",
}
DEFAULT_WINDOW = 4


def build_forecast_context(data: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` holds keywords of `walkfold.run`."""
    declared = load_forecast_config(data, settings)
    task = load_task(data, declared.forecast, declared.reading)
    config, panel = task.config, task.panel
    values = {key: getattr(config, key) for key in WRITTEN_KEYS}
    known_numbers = (
        name
        for name, each in panel.covariates.items()
        if each.role == "known" and not each.categories
    )
    return {
        "metric": "pinball" if config.quantiles else "rmse",
        "forecast": {key: value for key, value in values.items() if value not in (None, DISABLED)},
        "examples": EXAMPLES,
        "roles": tomlkit.dumps(config.roles),
        "reading": tomlkit.dumps(settings["reading"]),
        "task": task,
        "target": panel.target_name,
        "window": next(iter(panel.season_lengths), DEFAULT_WINDOW),
        "known": next(known_numbers, None),
    }
