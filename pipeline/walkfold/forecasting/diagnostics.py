"""The data of a forecasting run's charts, stored so that a report needs no source files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from walkfold.forecasting.panel import ForecastPanel, ForecastRows
from walkfold_features import WalkfoldError
from walkfold_features.serialization.files import write_text

DIAGNOSTICS_FILE = "forecast-diagnostics.json"
CHARTED_SERIES_COUNT = 3
MAX_CHARTED_STEPS = 1_500


@dataclass(frozen=True)
class BacktestForecast:
    rows: ForecastRows
    prediction: np.ndarray
    """`[rows, outputs]`. Charts show the middle output, and a band between the outer ones."""
    seasonal_naive: np.ndarray


def save_forecast_diagnostics(
    directory: Path,
    panel: ForecastPanel,
    backtests: Sequence[BacktestForecast],
    forecast: np.ndarray,
) -> None:
    steps, series, horizons = (
        np.concatenate([getattr(each.rows, name) for each in backtests])
        for name in ("steps", "series", "horizons")
    )
    target = panel.target[steps, series].astype(np.float64)
    model_error = np.abs(
        np.concatenate([_get_middle(each.prediction) for each in backtests]) - target
    )
    naive_error = np.abs(
        np.concatenate([_get_middle(each.seasonal_naive) for each in backtests]) - target
    )
    is_scored = np.isfinite(model_error + naive_error)

    def sum_by(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(groups[is_scored], values[is_scored])

    def describe_top_series(values: np.ndarray) -> list[dict[str, Any]]:
        scored = np.unique(series[is_scored])
        ranked = scored[np.argsort(-sum_by(series, values)[scored], kind="stable")]
        return [
            _describe_series(panel, index, backtests, forecast)
            for index in ranked[:CHARTED_SERIES_COUNT]
        ]

    error_ratio = model_error[is_scored].sum() / (naive_error[is_scored].sum() or 1)
    expected_error = error_ratio * naive_error
    scored_horizons, counts = np.unique(horizons[is_scored], return_counts=True)
    diagnostics = {
        "target": panel.target_name,
        "is_dated": panel.times.dtype.kind == "M",
        "horizons": scored_horizons.tolist(),
        "model_errors": (sum_by(horizons, model_error)[scored_horizons] / counts).tolist(),
        "naive_errors": (sum_by(horizons, naive_error)[scored_horizons] / counts).tolist(),
        "largest": describe_top_series(np.abs(target)),
        "worst": describe_top_series(model_error - expected_error)
        if panel.series_count > 1
        else [],
    }
    write_text(directory / DIAGNOSTICS_FILE, json.dumps(diagnostics))


def load_forecast_diagnostics(directory: Path) -> dict[str, Any]:
    try:
        return json.loads((path := directory / DIAGNOSTICS_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise WalkfoldError(f"{path} is damaged or missing. Copy the run again.") from error


def _get_middle(forecast: np.ndarray) -> np.ndarray:
    return forecast[:, forecast.shape[1] // 2] if forecast.ndim == 2 else forecast


def _describe_series(
    panel: ForecastPanel, index: int, backtests: Sequence[BacktestForecast], forecast: np.ndarray
) -> dict[str, Any]:
    """Return aligned curves, from as far before the first backtest as the test rows are after."""

    def scatter(rows: ForecastRows, values: np.ndarray) -> np.ndarray:
        curve, is_selected = np.full(len(panel.times), np.nan), rows.series == index
        curve[rows.steps[is_selected]] = values[is_selected]
        return curve

    curves = {
        "actual": panel.target[:, index],
        "backtest": np.fmax.reduce(
            [scatter(each.rows, _get_middle(each.prediction)) for each in backtests]
        ),
        "forecast": scatter(panel.test_rows, _get_middle(forecast)),
        "lower": scatter(panel.test_rows, forecast[:, 0]),
        "upper": scatter(panel.test_rows, forecast[:, -1]),
    }
    first, last = np.flatnonzero(np.isfinite(np.fmax(curves["backtest"], curves["forecast"])))[
        [0, -1]
    ]
    window = slice(max(0, first - (last - first) // 2, last - MAX_CHARTED_STEPS), last + 1)
    keys = (panel.covariates[key] for key in panel.series_keys)
    labels = [(key.categories or ())[int(key.values[0, index])] for key in keys]
    return {
        "name": ", ".join(map(" ".join, zip(panel.series_keys, labels, strict=True))),
        "times": [
            time if isinstance(time, int) else str(time) for time in panel.times[window].tolist()
        ],
        **{
            name: [float(f"{value:.5g}") if np.isfinite(value) else None for value in curve[window]]
            for name, curve in curves.items()
        },
    }
