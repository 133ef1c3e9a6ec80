"""Winsorization, standardization and mean imputation for linear models and networks."""

from dataclasses import dataclass

import numpy as np

from walkfold.core.jit import jit, jit_inline
from walkfold.core.training_set import TrainingSet
from walkfold.models.base import ParamBounds

STATISTICS_ROWS = 50_000
CHUNK_COLUMNS = 16
WINSOR_BOUNDS = ParamBounds(0, 0.25)


def subsample_rows(sample: TrainingSet, max_rows: int = STATISTICS_ROWS) -> TrainingSet:
    """Return at most `max_rows` random rows. A stride could select one asset only."""
    if len(sample) <= max_rows:
        return sample[:]
    return sample[np.sort(np.random.default_rng(0).choice(len(sample), max_rows, replace=False))]


def compute_target_moments(train: TrainingSet, classes: int) -> tuple[float, float]:
    """Return the target's mean and standard deviation, or (0, 1) for classification."""
    return (0.0, 1.0) if classes else (float(train.target.mean()), float(train.target.std()))


def standardize_target(target: np.ndarray, mean: float, scale: float) -> np.ndarray:
    return ((target - mean) / (scale or 1)).astype(np.float32)


def build_identity_scaling(width: int) -> np.ndarray:
    """Return the table of a `Scaler` that only imputes missing values."""
    return np.repeat([[-np.inf], [np.inf], [0], [1]], width, axis=1)


@dataclass(frozen=True)
class Scaler:
    table: np.ndarray
    """[4, features]: lower limit, upper limit, mean, and inverse standard deviation."""

    @classmethod
    def fit(cls, train: TrainingSet, winsor: float) -> "Scaler":
        """`winsor` is the fraction of values to clip in each tail."""
        features, width = subsample_rows(train).features, len(train.panel.names)
        table = build_identity_scaling(width)
        if winsor:
            for first in range(0, width, CHUNK_COLUMNS):
                ordered = _transpose_columns(features, first, min(first + CHUNK_COLUMNS, width))
                ordered.sort()
                _set_limits(table, first, ordered, winsor)
        _set_moments(table, features)
        return cls(table)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return standardized float64 features, with missing values set to 0."""
        return _standardize_features(features, self.table)


@jit_inline
def standardize_value(value: float, table: np.ndarray, column: int) -> float:
    clipped = min(max(value, table[0, column]), table[1, column])
    return (clipped - table[2, column]) * table[3, column] if np.isfinite(value) else 0.0


@jit
def _transpose_columns(features: np.ndarray, first: int, stop: int) -> np.ndarray:
    """Return columns transposed. Missing values become infinity, which sorts faster than NaN."""
    columns = np.empty((stop - first, len(features)), features.dtype)
    for row in range(len(features)):
        for column in range(stop - first):
            value = features[row, np.uint64(first + column)]
            columns[column, row] = value if np.isfinite(value) else np.inf
    return columns


@jit
def _set_limits(table: np.ndarray, first: int, ordered: np.ndarray, winsor: float) -> None:
    for column in range(len(ordered)):
        last = ordered.shape[1] - 1
        while last > 0 and ordered[column, last] == np.inf:
            last -= 1
        tail_count = int(winsor * (last + 1))
        if ordered[column, tail_count] == ordered[column, last - tail_count]:
            tail_count = 0  # A rare indicator, which clipping would erase.
        table[0, first + column] = ordered[column, tail_count]
        table[1, first + column] = ordered[column, last - tail_count]


def _set_moments(table: np.ndarray, features: np.ndarray) -> None:
    """Compute means and inverse deviations in two passes. Constant columns get zeros."""
    with np.errstate(all="ignore"):
        count, total, _ = _accumulate_moments(features, table, np.zeros((3, features.shape[1])))
        table[2] = total / count
        _, _, squares = _accumulate_moments(features, table, np.zeros((3, features.shape[1])))
        table[3] = np.sqrt(count / squares)
    table[:, squares == 0] = 0


@jit
def _accumulate_moments(features: np.ndarray, table: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Accumulate each column's finite count, and its standardized sum and sum of squares."""
    for row in range(len(features)):
        for column in range(features.shape[1]):
            value = standardize_value(features[row, column], table, column)
            sums[0, column] += np.isfinite(features[row, column])
            sums[1, column] += value
            sums[2, column] += value * value
    return sums


@jit
def _standardize_features(features: np.ndarray, table: np.ndarray) -> np.ndarray:
    result = np.empty((len(features), table.shape[1]))
    for row in range(len(features)):
        for column in range(table.shape[1]):
            result[row, column] = standardize_value(features[row, column], table, column)
    return result
