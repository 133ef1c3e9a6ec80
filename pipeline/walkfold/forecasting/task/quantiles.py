"""Finds the quantiles that a sample submission requests, as columns or as rows."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from walkfold.core.column_names import match_column
from walkfold.forecasting.task.periods import find_period_columns
from walkfold_features import WalkfoldError

_FRACTION = re.compile(r"(?:.*[^\d.])?(0?\.\d+)")
_PERCENTAGE = re.compile(r"(?i)(?:.*[\W_])?(?:(?:q|p|quantile)_?([\d.]*\d)|([\d.]*\d)%)")


def parse_column_quantiles(
    answer_columns: Sequence[str], declared: Sequence[float] | None
) -> list[float]:
    """Return each column's quantile for headers such as 0.1, q10 or p90, or else []."""
    if find_period_columns(answer_columns) and len(declared or ()) != len(answer_columns):
        return []
    levels = [level for name in answer_columns if (level := _parse_level(name))]
    if len(levels) == len(answer_columns):
        return levels
    return list(declared) if declared and len(declared) == len(answer_columns) else []


def find_row_quantiles(rows: pl.DataFrame) -> np.ndarray | None:
    """Return `[rows, 1]` quantiles, if a column of that name holds them."""
    name = match_column("quantile", rows.columns)
    if name is None or not rows[name].dtype.is_float():
        return None
    return rows[name].to_numpy()[:, None]


def index_quantiles(
    levels: np.ndarray | None, declared: tuple[float, ...] | None
) -> tuple[tuple[float, ...] | None, np.ndarray]:
    """Return the quantiles to forecast, and the index of each of `levels` in them."""
    if levels is None:
        if declared and len(declared) > 1:
            raise WalkfoldError(
                f"forecast.quantiles = {list(declared)} requires one column per quantile, which "
                "the sample submission lacks. Remove the setting, or set "
                'forecast.sample_submission = "none".'
            )
        return declared, np.zeros(1, np.intp)
    quantiles = tuple(sorted({*np.unique(levels).tolist(), *(declared or ())}))
    return quantiles, np.searchsorted(quantiles, levels)


def _parse_level(name: str) -> float | None:
    if not name.endswith("%") and (match := _FRACTION.fullmatch(name)):
        return float(match[1])
    if match := _PERCENTAGE.fullmatch(name):
        digits = match[1] or match[2]
        level = float(digits) / (1000 if re.fullmatch(r"\d{3}", digits) else 100)
        return round(level, 6) if level < 1 else None
    return None
