"""Regression metrics: pooled and per-step correlations, and weighted errors."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from walkfold.core.cross_section import get_step_rows, rank_per_step
from walkfold.core.jit import jit, jit_inline
from walkfold.metrics.base import Scored, compute_ratio, compute_root_ratio, metric


def estimate_median(values: np.ndarray) -> float:
    """Return a subsample's median. Unlike the mean, it centers a constant series exactly."""
    return float(np.median(values[:: 1 + len(values) // 100]))


@register_jitable(error_model="numpy")
def _compute_correlation(moments: Any) -> float:
    w, x, y, xx, yy, xy = moments
    return (xy - x * y / w) / np.sqrt((xx - x * x / w) * (yy - y * y / w))


@metric("weighted_pearson", higher_is_better=True, finish=_compute_correlation, pooled=True)
def weighted_pearson(rows: Scored) -> np.ndarray:
    """One weighted Pearson correlation over all rows."""
    x, y = rows.prediction, rows.target
    x0, y0 = estimate_median(x), estimate_median(y)
    return _sum_step_moments(rows.step_bounds, x, y, rows.weight, x0, y0)


def _average_correlations(sums: np.ndarray) -> float:
    total, step_count, defined = sums
    return total / step_count if defined else np.nan


@metric("step_pearson", higher_is_better=True, finish=_average_correlations)
def step_pearson(rows: Scored) -> np.ndarray:
    """The mean over time steps of the Pearson correlation across assets."""
    return _correlate_steps(rows.step_bounds, rows.prediction, rows.target)


@metric("step_spearman", higher_is_better=True, finish=_average_correlations)
def step_spearman(rows: Scored) -> np.ndarray:
    """The mean over time steps of the rank correlation across assets."""
    x, y = (rank_per_step(values, rows.step_bounds) for values in (rows.prediction, rows.target))
    return _correlate_steps(rows.step_bounds, x, y)


@metric("mse", higher_is_better=False, finish=compute_ratio, pooled=True)
def mse(rows: Scored) -> np.ndarray:
    """The mean squared error."""
    return rows.weighted_sums((rows.target - rows.prediction) ** 2, 1)


@metric("rmse", higher_is_better=False, finish=compute_root_ratio, pooled=True)
def rmse(rows: Scored) -> np.ndarray:
    """The root of the mean squared error."""
    return mse.function(rows)


@metric(
    "rmsle",
    higher_is_better=False,
    finish=compute_root_ratio,
    pooled=True,
    log_target=True,
    bounds=(0, np.inf),
)
def rmsle(rows: Scored) -> np.ndarray:
    """The root of the mean squared error of log(1 + value). A negative prediction counts as 0."""
    errors = np.log1p(rows.target) - np.log1p(np.maximum(rows.prediction, 0))
    return rows.weighted_sums(errors**2, 1)


@metric(
    "smape", higher_is_better=False, loss="l1", finish=compute_ratio, pooled=True, log_target=True
)
def smape(rows: Scored) -> np.ndarray:
    """The mean of |error| divided by the mean of |target| and |prediction|, from 0 to 200."""
    magnitudes = np.abs(rows.target) + np.abs(rows.prediction)
    errors = np.abs(rows.target - rows.prediction)
    return rows.weighted_sums(200 * errors / (magnitudes + (magnitudes == 0)), 1)


@metric("mae", higher_is_better=False, loss="l1", finish=compute_ratio, pooled=True)
def mae(rows: Scored) -> np.ndarray:
    """The mean absolute error."""
    return rows.weighted_sums(np.abs(rows.target - rows.prediction), 1)


@metric(
    "zero_mean_r2", higher_is_better=True, finish=lambda sums: 1 - compute_ratio(sums), pooled=True
)
def zero_mean_r2(rows: Scored) -> np.ndarray:
    """R² relative to a constant prediction of 0."""
    return rows.weighted_sums((rows.target - rows.prediction) ** 2, rows.target**2)


def _compute_r2(sums: np.ndarray) -> float:
    error, weight, total, squares = sums
    return 1 - error / (squares - total**2 / weight)


@metric("r2", higher_is_better=True, finish=_compute_r2, pooled=True)
def r2(rows: Scored) -> np.ndarray:
    """R² relative to the mean of the scored targets."""
    target = rows.target - estimate_median(rows.target)
    return rows.weighted_sums((rows.target - rows.prediction) ** 2, 1, target, target**2)


@jit_inline
def _sum_moments(x: np.ndarray, y: np.ndarray, weight: Any, rows: Any, x0: float, y0: float) -> Any:
    """Return the weighted sums of 1, x, y, x², y² and xy about (x0, y0)."""
    w = sx = sy = xx = yy = xy = 0.0
    for row in rows:
        dw, dx, dy = 1.0 if weight is None else weight[row], x[row] - x0, y[row] - y0
        w, sx, sy = w + dw, sx + dw * dx, sy + dw * dy
        xx, yy, xy = xx + dw * dx * dx, yy + dw * dy * dy, xy + dw * dx * dy
    return w, sx, sy, xx, yy, xy


@jit
def _sum_step_moments(
    bounds: np.ndarray, x: np.ndarray, y: np.ndarray, weight: np.ndarray, x0: float, y0: float
) -> np.ndarray:
    sums = np.empty((len(bounds) - 1, 6))
    for step in range(len(sums)):
        sums[step] = _sum_moments(x, y, weight, get_step_rows(bounds, step), x0, y0)
    return sums


@jit
def _correlate_steps(bounds: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return per step the correlation, whether the step counts, and whether it is defined.

    A step counts if its targets differ. Constant predictions then score 0.
    """
    terms = np.empty((len(bounds) - 1, 3))
    for step in range(len(terms)):
        rows = get_step_rows(bounds, step)
        moments = _sum_moments(x, y, None, rows, x[bounds[step]], y[bounds[step]])
        correlation = _compute_correlation(moments)
        defined = np.isfinite(correlation)
        terms[step] = correlation if defined else 0.0, 1.0 * (moments[4] > 0), 1.0 * defined
    return terms
