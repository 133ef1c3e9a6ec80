"""The forecasting tasks' errors, written independently of walkfold's metrics.

This is the only module that reads the test labels and the leaderboards.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from benchmarks.forecasting_tasks import M5_LEVELS, Task
from benchmarks.harness import REAL_DATA

# M4's published errors of Naive2 on the hourly series, to which OWA is relative.
NAIVE2_SMAPE, NAIVE2_MASE = 18.383, 2.395


def compute_rmsle(actual: np.ndarray, forecast: np.ndarray) -> float:
    return np.mean(np.log((1 + forecast) / (1 + actual)) ** 2) ** 0.5


def compute_rmspe(actual: np.ndarray, forecast: np.ndarray) -> float:
    return np.mean(((forecast - actual)[actual > 0] / actual[actual > 0]) ** 2) ** 0.5


def compute_smape(actual: np.ndarray, forecast: np.ndarray) -> float:
    magnitude = np.maximum(abs(actual) + abs(forecast), np.finfo(float).tiny)
    return 200 * np.mean(abs(forecast - actual) / magnitude)


def compute_mae(
    actual: np.ndarray, forecast: np.ndarray, weight: np.ndarray | None = None
) -> float:
    return np.average(abs(forecast - actual), weights=weight)


def compute_wape_bias(actual: np.ndarray, forecast: np.ndarray) -> float:
    return (abs(forecast - actual).sum() + abs(forecast.sum() - actual.sum())) / actual.sum()


def compute_owa(actual: np.ndarray, forecast: np.ndarray, scale: np.ndarray) -> float:
    mase = compute_mae(actual / scale, forecast / scale)
    return (compute_smape(actual, forecast) / NAIVE2_SMAPE + mase / NAIVE2_MASE) / 2


def build_wrmsse(task: Task, dollar_sales: np.ndarray) -> Callable[..., float]:
    sales = task.align_rows(task.read_table("sales_train_evaluation"))
    history, levels = sales.select("^d_.*$").to_numpy(order="c").astype(np.float32), []
    for columns in M5_LEVELS:
        group = sales.with_columns(group=pl.struct(*columns, total=0).rank("dense") - 1)["group"]
        indices = (group.to_numpy(), np.arange(len(sales)))
        summing = csr_array((np.ones(len(sales), np.float32), indices))
        totals = summing @ history
        is_after_first_sale = np.arange(totals.shape[1] - 1) >= (totals > 0).argmax(1)[:, None]
        scale = np.mean(np.diff(totals) ** 2, axis=1, dtype=float, where=is_after_first_sale)
        levels.append((summing, summing @ dollar_sales / dollar_sales.sum() / np.sqrt(scale)))

    def compute_wrmsse(actual: np.ndarray, forecast: np.ndarray) -> float:
        error = (forecast - actual).reshape(len(sales), -1)
        return np.mean(
            [weight @ np.mean((summing @ error) ** 2, axis=1) ** 0.5 for summing, weight in levels]
        )

    return compute_wrmsse


UNWEIGHTED_ERRORS = {
    "rmsle": compute_rmsle,
    "rmspe": compute_rmspe,
    "smape": compute_smape,
    "wape_bias": compute_wape_bias,
}


def build_scorer(task: Task) -> Callable[[np.ndarray], float]:
    """Return the competition's error as a function of the submission's cells."""
    solution = task.align_rows(pl.read_parquet(REAL_DATA / "solutions" / f"{task.name}.parquet"))
    match task.name:
        case "walmart":
            compute_error = partial(compute_mae, weight=solution["weight"].to_numpy())
        case "m4-hourly":
            compute_error = partial(compute_owa, scale=solution["scale"].to_numpy())
        case "m5":
            compute_error = build_wrmsse(task, solution["dollar_sales"].to_numpy())
        case _:
            compute_error = UNWEIGHTED_ERRORS[task.metric]
    return partial(compute_error, task.get_cells(solution))


def format_position(task: Task, error: float) -> str:
    path = REAL_DATA / "leaderboards" / f"{task.name}.csv"
    if not path.exists():
        return ""
    errors = pl.read_csv(path)["score"]
    position = (errors < error).sum() + 1
    if position > len(errors):
        return f"below the {len(errors):,} listed"
    return f"{position:,} ({len(errors):,} listed)"
