"""The stored predictions of a forecasting run's backtests, and their entries in metrics.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from walkfold.forecasting.panel import ForecastPanel, ForecastRows
from walkfold.forecasting.scoring import KEY_PREFIX
from walkfold.metrics import Metric
from walkfold.metrics.base import find_block_starts
from walkfold.metrics.bootstrap import Bootstrap, Estimate
from walkfold.runs.run import PREDICTIONS_FILE
from walkfold.runs.storage import build_metric_input
from walkfold_features.serialization.files import write_atomically

Entry = dict[str, Any]

BOOTSTRAP_STEPS = 1
"""Backtests are one horizon long, so intervals resample ranges of time steps within them."""


def stack_predictions(tables: Sequence[pl.DataFrame], step_count: int) -> pl.DataFrame:
    """Concatenate the folds' and the holdout's rows. Backtests may overlap in time, so `time`
    becomes an ordinal that keeps them apart."""
    holdout_index = len(tables) - 1
    return pl.concat(
        table.with_columns(
            time=pl.col("time") + (index - holdout_index) * step_count,
            part=pl.lit("holdout" if index == holdout_index else "cv"),
            block=pl.lit(index % holdout_index, pl.Int16),
        )
        for index, table in enumerate(tables)
    )


def write_forecast_predictions(directory: Path, predictions: pl.DataFrame) -> None:
    with write_atomically(directory / PREDICTIONS_FILE) as temporary_path:
        predictions.write_parquet(temporary_path)


def evaluate_backtests(
    predictions: pl.DataFrame,
    metric: Metric,
    baselines: Mapping[str, np.ndarray],
    panel: ForecastPanel,
) -> Entry:
    """`baselines` holds predictions for the holdout's rows."""
    cv_table, holdout_table = (predictions.filter(part=part) for part in ("cv", "holdout"))
    holdout = build_metric_input(holdout_table)
    scores = {name: metric(holdout.replace_prediction(each)) for name, each in baselines.items()}
    best = max(scores, key=lambda name: metric.to_objective(scores[name]))
    bootstrap = Bootstrap(metric, holdout, BOOTSTRAP_STEPS)
    gain = bootstrap.estimate_gain(holdout, holdout.replace_prediction(baselines[best]))
    baseline = {"name": best, "score": scores[best], **_describe_estimate("gain", gain)}
    folds = cv_table.partition_by("block")
    return {
        "holdout": _score_part(holdout_table, metric, panel)
        | {"baseline": baseline, "baselines": scores},
        "cv": _score_part(cv_table, metric, panel)
        | {"folds": [metric(build_metric_input(fold)) for fold in folds]},
        "horizon_steps": int(panel.test_rows.horizons.max()),
        "bootstrap_steps": BOOTSTRAP_STEPS,
    }


def describe_folds(panel: ForecastPanel, backtest_rows: Sequence[ForecastRows]) -> list[Entry]:
    """Return each backtest's ranges of time, first and last inclusive. The holdout comes last."""
    times = panel.times.astype(np.int64)

    def list_ranges(steps: np.ndarray) -> list[list[int]]:
        ranges = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)
        return [times[each[[0, -1]]].tolist() for each in ranges]

    def format_step(step: int) -> str:
        return str(panel.times[step]).removesuffix("T00:00:00")

    return [
        {
            "name": "Holdout" if number == len(backtest_rows) else f"Fold {number}",
            "origin": format_step(rows.origins.max()),
            "train": list_ranges(np.arange(rows.origins.max() + 1)),
            "valid": list_ranges(np.unique(rows.steps)),
            "train_rows": int(np.isfinite(panel.target[: rows.origins.max() + 1]).sum()),
            "valid_rows": len(rows),
            "span": f"{format_step(rows.steps[0])} to {format_step(rows.steps[-1])}",
        }
        for number, rows in enumerate(backtest_rows, 1)
    ]


def _score_part(table: pl.DataFrame, metric: Metric, panel: ForecastPanel) -> Entry:
    pooled = build_metric_input(table)
    rows = pooled.with_blocks(find_block_starts(pooled.time, table["block"].to_numpy()))

    def score_groups(label: pl.Expr) -> dict[str, float]:
        groups = table.select(label=label, row=pl.int_range(pl.len())).drop_nulls()
        indices = groups.group_by("label").agg("row").sort("label")
        return {str(name): metric(pooled[np.array(each)]) for name, each in indices.iter_rows()}

    keys = [KEY_PREFIX + name for name in panel.series_keys]
    has_series = keys and set(keys) <= set(table.columns)
    return {
        **_describe_estimate(
            "score", Bootstrap(metric, rows, BOOTSTRAP_STEPS).estimate_score(rows)
        ),
        "rows": len(rows),
        "horizons": score_groups(pl.col("horizon")),
        "asset_metric": metric.name,
        "assets": score_groups(pl.concat_str(keys, separator=", ")) if has_series else {},
    }


def _describe_estimate(name: str, estimate: Estimate) -> Entry:
    return {
        name: estimate.value,
        "standard_error": estimate.standard_error,
        "interval": list(estimate.interval),
    }
