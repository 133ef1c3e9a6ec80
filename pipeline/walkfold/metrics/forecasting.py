"""The relative, scaled and quantile errors that forecasting competitions use."""

import numpy as np

from walkfold.metrics.base import Scored, compute_ratio, compute_root_ratio, metric

NAIVE_MAE, NAIVE_MSE = "naive_mae", "naive_mse"
SERIES_INDEX, QUANTILE = "series_index", "quantile"
"""Columns that a forecasting run supplies."""


def _sum_relative_errors(rows: Scored, exponent: int) -> np.ndarray:
    is_scored = rows.target != 0
    errors = np.abs(rows.prediction - rows.target) / np.where(is_scored, np.abs(rows.target), 1)
    return rows.weighted_sums(is_scored * errors**exponent, is_scored)


@metric(
    "mape",
    higher_is_better=False,
    loss="l1",
    finish=compute_ratio,
    pooled=True,
    log_target=True,
    ignores_zero_target=True,
)
def mape(rows: Scored) -> np.ndarray:
    """The mean absolute error as a fraction of the label. Labels of 0 are not scored."""
    return _sum_relative_errors(rows, exponent=1)


@metric(
    "rmspe",
    higher_is_better=False,
    finish=compute_root_ratio,
    pooled=True,
    log_target=True,
    ignores_zero_target=True,
)
def rmspe(rows: Scored) -> np.ndarray:
    """The root mean square of the error as a fraction of the label. Labels of 0 are not scored."""
    return _sum_relative_errors(rows, exponent=2)


@metric("wape", higher_is_better=False, loss="l1", finish=compute_ratio, pooled=True)
def wape(rows: Scored) -> np.ndarray:
    """The sum of absolute errors over the sum of absolute labels."""
    return rows.weighted_sums(np.abs(rows.prediction - rows.target), np.abs(rows.target))


def _add_absolute_bias(sums: np.ndarray) -> float:
    absolute_error, total, error = sums
    return (absolute_error + abs(error)) / total


@metric("wape_bias", higher_is_better=False, loss="l1", finish=_add_absolute_bias, pooled=True)
def wape_bias(rows: Scored) -> np.ndarray:
    """`wape`, plus the absolute value of the summed error over the same sum of labels."""
    return np.hstack([wape.function(rows), rows.weighted_sums(rows.prediction - rows.target)])


def _divide_by_scale(errors: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scaled errors and which are defined. A constant series has no scale."""
    is_scored = scale > 0
    return errors / np.where(is_scored, scale, np.inf), is_scored


@metric(
    "mase",
    higher_is_better=False,
    loss="l1",
    columns=(NAIVE_MAE,),
    finish=compute_ratio,
    pooled=True,
)
def mase(rows: Scored) -> np.ndarray:
    """The mean absolute error, each over its series' in-sample seasonal naive error."""
    errors = np.abs(rows.prediction - rows.target)
    return rows.weighted_sums(*_divide_by_scale(errors, rows.extras[NAIVE_MAE]))


def _average_series_roots(sums: np.ndarray) -> float:
    squares, weights = sums.reshape(2, -1)
    return np.sqrt(squares * weights).sum() / weights.sum()


@metric(
    "rmsse",
    higher_is_better=False,
    columns=(NAIVE_MSE, SERIES_INDEX),
    finish=_average_series_roots,
    pooled=True,
)
def rmsse(rows: Scored) -> np.ndarray:
    """The mean over series of the RMSE, each over its in-sample RMSE of the last value."""
    errors = (rows.prediction - rows.target) ** 2
    series = (rows.extras[SERIES_INDEX] - rows.extras[SERIES_INDEX].min()).astype(np.int64)
    shape = (len(rows.step_starts), series.max() + 1)
    cells = np.repeat(np.arange(shape[0]) * shape[1], np.diff(rows.step_bounds)) + series
    sums = (
        np.bincount(cells, rows.weight * term, shape[0] * shape[1]).reshape(shape)
        for term in _divide_by_scale(errors, rows.extras[NAIVE_MSE])
    )
    return np.hstack(list(sums))


@metric(
    "wrmsse",
    higher_is_better=False,
    columns=(NAIVE_MSE, SERIES_INDEX),
    finish=_average_series_roots,
    pooled=True,
)
def wrmsse(rows: Scored) -> np.ndarray:
    """`rmsse` over every aggregate of `forecast.hierarchy`, weighted by its recent value."""
    return rmsse.function(rows)


@metric("pinball", higher_is_better=False, loss="l1", finish=compute_ratio, pooled=True)
def pinball(rows: Scored) -> np.ndarray:
    """The mean quantile loss over `forecast.quantiles`, or else at the median."""
    errors, quantile = rows.target - rows.prediction, rows.extras.get(QUANTILE, 0.5)
    return rows.weighted_sums(np.maximum(quantile * errors, (quantile - 1) * errors), 1)
