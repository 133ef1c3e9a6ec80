"""Bagged forward selection of ensemble weights.

Optimal weights overfit noisy labels, so each model's weight is averaged over block bootstrap
resamples: equivalent models get equal weights, and a clearly worse one gets none.
"""

from collections.abc import Sequence

import numpy as np

from walkfold.featurize.training_data import subsample_steps
from walkfold.metrics import Metric, Scored
from walkfold.metrics.bootstrap import Bootstrap
from walkfold.models.postprocess import Postprocess

WEIGHT_GRID = np.linspace(0, 1, 7)
MIN_WEIGHT = 0.03
MAX_ROWS = 150_000


def compute_weighted_sum(weights: np.ndarray, predictions: Sequence[np.ndarray]) -> np.ndarray:
    total = np.zeros_like(predictions[0])
    for weight, prediction in zip(weights, predictions, strict=True):
        total += weight * prediction
    return total


def fit_weights(
    rows: Scored,
    predictions: Sequence[np.ndarray],
    metric: Metric,
    horizon_steps: int,
    postprocess: Postprocess,
    mask: np.ndarray | None = None,
) -> np.ndarray:
    """Return non-negative weights that sum to 1, fitted on the rows in `mask` or on all."""
    if len(predictions) == 1:
        return np.ones(1)
    mask = np.ones(len(rows), bool) if mask is None else mask
    is_selected, stride = subsample_rows(rows.step_bounds, mask)
    rows, predictions = rows[is_selected], [prediction[is_selected] for prediction in predictions]
    bootstrap = Bootstrap(metric, rows, round(horizon_steps / stride))

    def blend_predictions(weights: np.ndarray) -> Scored:
        return rows.replace_prediction(
            postprocess(compute_weighted_sum(weights, predictions), rows.time)
        )

    one_hot = np.eye(len(predictions))
    order = np.argsort(
        [-metric.to_objective(metric(blend_predictions(weights))) for weights in one_hot]
    )
    weights = one_hot[order[0]]
    for count, index in enumerate(order[1:], 2):
        # The grid is centered on the equal weight, which is the result without evidence.
        fractions = WEIGHT_GRID * 2 / count
        options = [(1 - fraction) * weights + fraction * one_hot[index] for fraction in fractions]
        scores = [bootstrap.score_resamples(blend_predictions(option)) for option in options]
        objectives = np.vectorize(metric.to_objective)(scores)
        weights = np.array(options)[objectives.argmax(axis=0)].mean(axis=0)
    weights = np.where(weights < min(MIN_WEIGHT, weights.max()), 0, weights)
    return weights / weights.sum()


def cross_fit_weights(
    rows: Scored,
    predictions: Sequence[np.ndarray],
    block: np.ndarray,
    metric: Metric,
    horizon_steps: int,
    postprocess: Postprocess,
) -> np.ndarray:
    """Return the weights `[blocks, models]`, each block's fitted on the other blocks."""
    block_count = int(block.max()) + 1
    if is_single_block(block):
        return np.full((block_count, len(predictions)), 1 / len(predictions))
    return np.array(
        [
            fit_weights(rows, predictions, metric, horizon_steps, postprocess, block != held_out)
            for held_out in range(block_count)
        ]
    )


def is_single_block(block: np.ndarray) -> bool:
    """Return whether nearly all rows are in one block, so that nothing can be cross-fitted."""
    return len(np.unique(block[:: max(1, len(block) // 1000)])) == 1


def subsample_rows(
    step_bounds: np.ndarray, mask: np.ndarray, max_rows: int = MAX_ROWS
) -> tuple[np.ndarray, float]:
    """Return a mask of complete time steps in `mask` with about `max_rows` rows, and its stride."""
    stride = max(1, mask.sum() / max_rows)
    is_kept = np.zeros(len(step_bounds) - 1, bool)
    is_kept[subsample_steps(np.flatnonzero(mask[step_bounds[:-1]]), stride)] = True
    return np.repeat(is_kept, np.diff(step_bounds)), stride
