"""Weighted scores of class probabilities."""

import numpy as np

from walkfold.core.jit import jit
from walkfold.metrics.base import Scored, average_block_scores, compute_ratio, metric

MIN_PROBABILITY = 1e-15


@metric(
    "accuracy",
    higher_is_better=True,
    loss="log",
    for_classes=True,
    finish=compute_ratio,
    pooled=True,
)
def accuracy(rows: Scored) -> np.ndarray:
    """The fraction of rows whose most probable class is correct."""
    return rows.weighted_sums(_mark_correct(rows.prediction, rows.target), 1)


def _compute_mean_recall(sums: np.ndarray) -> float:
    true_positives, support = sums.reshape(2, -1)
    return float(np.mean(true_positives[support > 0] / support[support > 0]))


@metric(
    "balanced_accuracy",
    higher_is_better=True,
    loss="log",
    for_classes=True,
    finish=_compute_mean_recall,
    pooled=True,
    balance_classes=True,
)
def balanced_accuracy(rows: Scored) -> np.ndarray:
    """The mean recall over the classes that occur."""
    one_hot = rows.target == np.arange(rows.prediction.shape[1])[:, None]
    return rows.weighted_sums(*(one_hot * _mark_correct(rows.prediction, rows.target)), *one_hot)


@metric(
    "log_loss",
    higher_is_better=False,
    loss="log",
    for_classes=True,
    finish=compute_ratio,
    pooled=True,
)
def log_loss(rows: Scored) -> np.ndarray:
    """The mean negative log probability of the true class."""
    row_offsets = np.arange(0, rows.prediction.size, rows.prediction.shape[1])
    probability = rows.prediction.take(row_offsets + rows.target.astype(np.int64))
    return rows.weighted_sums(-np.log(probability.clip(MIN_PROBABILITY)), 1)


@metric("auc", higher_is_better=True, loss="log", for_classes=True)
def auc(rows: Scored) -> float:
    """The area under the ROC curve. With more than two classes, the mean of one against the rest,
    over the classes that occur."""
    class_count = rows.prediction.shape[1]
    areas = [
        _compute_roc_area(rows.prediction[:, label], rows.target == label, rows.weight)
        for label in range(class_count == 2, class_count)
    ]
    return float(average_block_scores(np.array(areas)))


def _compute_roc_area(scores: np.ndarray, is_positive: np.ndarray, weight: np.ndarray) -> float:
    """Return the weighted fraction of ordered pairs, with half for a tie, or NaN without pairs."""
    rank = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (
        np.bincount(rank, weight * side) for side in (is_positive, ~is_positive)
    )
    ordered_pairs = positives * (negatives.cumsum() - negatives / 2)
    return float(ordered_pairs.sum() / (positives.sum() * negatives.sum()))


@jit
def _mark_correct(probabilities: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return 1 where the most probable class is correct. Ties go to the first class."""
    is_correct = np.empty(len(target))
    for row in range(len(target)):
        best, highest = 0, probabilities[row, 0]
        for label in range(1, probabilities.shape[1]):
            best = label if probabilities[row, label] > highest else best
            highest = max(highest, probabilities[row, label])
        is_correct[row] = best == target[row]
    return is_correct
