"""The metric's weight for each cell."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from walkfold.core.column_names import rank_columns, require_column
from walkfold.forecasting.config import DISABLED, ForecastConfig
from walkfold.forecasting.panel import Covariate
from walkfold.ingest.roles import WEIGHT_NAMES
from walkfold_features import WalkfoldError

BOOLEAN_VALUES = {"true": "1", "false": "0"}


def find_weight_column(config: ForecastConfig, covariates: Mapping[str, Covariate]) -> str:
    if config.weight is None:
        return next(iter(rank_columns(covariates, WEIGHT_NAMES)), DISABLED)
    return DISABLED if config.weight == DISABLED else require_column(config.weight, [*covariates])


def build_weights(name: str, column: Covariate, weight_map: Mapping[str, float]) -> np.ndarray:
    """Return the column's values, or their entries in `weight_map`. Missing values weigh 1."""
    weights = np.ones_like(column.values) if weight_map else np.nan_to_num(column.values, nan=1)
    for label, weight in weight_map.items():
        if column.categories:
            code = column.categories.index(label) if label in column.categories else np.nan
        else:
            number = pl.Series([BOOLEAN_VALUES.get(label.lower(), label)])
            code = number.cast(pl.Float32, strict=False).to_numpy()[0]
        if not (is_selected := column.values == code).any():
            raise WalkfoldError(
                f"forecast.weight_map has the key {label!r}, which is not a value of {name!r}. "
                "Correct the key."
            )
        weights[is_selected] = weight
    if (column.categories and not weight_map) or weights.min() < 0:
        raise WalkfoldError(
            f"Weights must be numbers of at least 0, unlike those of {name!r}. Set "
            "forecast.weight_map, or another forecast.weight."
        )
    return weights
