"""Out-of-sample predictions on the folds and on the holdout."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from walkfold.core.progress import track_progress
from walkfold.core.training_set import TrainingSet
from walkfold.featurize import TrainingData
from walkfold.metrics import Scored
from walkfold.metrics.base import find_block_starts
from walkfold.models.ensemble import Candidate
from walkfold.models.outliers import clip_outliers
from walkfold.models.postprocess import Postprocess
from walkfold.splits import Fold, Folds
from walkfold.splits.folds import compute_block_starts, merge_validation_steps
from walkfold.training.blending import Blend, BlendFitter
from walkfold.training.ensemble_weights import cross_fit_weights, fit_weights, is_single_block
from walkfold.training.fitting import SeedEnsemble, fit_candidates, predict_candidates
from walkfold.training.plan import SMALL_FIT_VALUE_COUNT, TrainingPlan
from walkfold_features.engine.parallel import get_thread_count


@dataclass(frozen=True)
class Predictions:
    """Predictions for rows in time order, including unlabeled rows."""

    sample: TrainingSet
    prediction: np.ndarray
    block: np.ndarray
    """The validation block of each row, from 0."""

    @property
    def block_starts(self) -> np.ndarray:
        return find_block_starts(self.sample.time, self.block)

    def to_metric_input(self) -> Scored:
        rows = Scored.from_samples(self.sample).replace_prediction(self.prediction)
        rows = rows[self.sample.counts]
        return rows.with_blocks(self.block_starts) if self.block.any() else rows


@dataclass(frozen=True)
class CrossValidationResult:
    candidates: list[Candidate]
    weights: np.ndarray
    scores: list[float]
    """The OOF score of each candidate."""
    out_of_fold: Predictions
    fitted: list[list[SeedEnsemble]]
    """By fold and candidate."""
    postprocess: Postprocess
    """Fitted on all folds, for the holdout and the final ensemble."""

    @property
    def weighted_candidates(self) -> list[tuple[float, Candidate]]:
        pairs = zip(self.weights.tolist(), self.candidates, strict=True)
        return [(weight, candidate) for weight, candidate in pairs if weight]

    def describe_members(self) -> list[dict[str, Any]]:
        """Return the `members` entry of metrics.json."""
        return [
            {
                "model": candidate.model_spec.model_class.name,
                "per_asset": candidate.model_spec.per_asset,
                "weight": float(weight),
                "score": score,
                "params": candidate.params,
                "training": candidate.recipe,
            }
            for candidate, weight, score in zip(
                self.candidates, self.weights, self.scores, strict=True
            )
        ]


def cross_validate(
    data: TrainingData, folds: Folds, plan: TrainingPlan, candidates: list[Candidate]
) -> CrossValidationResult:
    candidates = [*candidates, *plan.baselines]
    sample = data.select_all_rows(merge_validation_steps(folds.tuning))
    models, predictions = _predict_folds(data, folds.tuning, plan, candidates, sample)
    block_starts = compute_block_starts(folds.tuning, data.timeline.times)
    block = block_starts.searchsorted(sample.time, "right").astype(np.int16)
    blend, scores, oof = _cross_fit_blend(data, plan, sample, predictions, block)
    return CrossValidationResult(candidates, blend.weights, scores, oof, models, blend.postprocess)


def predict_holdout(
    data: TrainingData, folds: Folds, plan: TrainingPlan, cv: CrossValidationResult
) -> tuple[Predictions, Predictions]:
    """Return the predictions of the ensemble and those of the untuned first model."""
    weights, members = zip(*cv.weighted_candidates, strict=True)
    untuned = plan.untuned_candidate
    candidates = members if untuned in members else (*members, untuned)
    train = data.select_trainable_rows(folds.holdout.train, plan.stride)
    sample = data.select_all_rows(folds.holdout.valid)
    with track_progress("Fitting for the holdout", 1) as advance:
        models = fit_candidates(candidates, plan.seeds, train, advance)
        predictions = predict_candidates(models, sample)
    blended = Blend(np.array(weights), cv.postprocess).apply(predictions[: len(weights)], sample)
    block = np.zeros(len(sample), np.int16)
    untuned_prediction = plan.postprocess(predictions[candidates.index(untuned)], sample.time)
    return (
        Predictions(sample, blended, block),
        Predictions(sample, untuned_prediction, block),
    )


def blend_oof_predictions(
    data: TrainingData,
    plan: TrainingPlan,
    sample: TrainingSet,
    predictions: Sequence[np.ndarray],
    block: np.ndarray,
) -> tuple[np.ndarray, list[float], Predictions]:
    """Return the weight and the score of each prediction, and their cross-fitted blend.

    Baselines and fitted post-processing are left out.
    """
    plan = plan.remove_blend_steps()
    blend, scores, out_of_fold = _cross_fit_blend(data, plan, sample, predictions, block)
    return blend.weights, scores, out_of_fold


def _cross_fit_blend(
    data: TrainingData,
    plan: TrainingPlan,
    sample: TrainingSet,
    predictions: Sequence[np.ndarray],
    block: np.ndarray,
) -> tuple[Blend, list[float], Predictions]:
    """Predict each block with a blend that is fitted on the other blocks.

    `predictions` ends with those of `plan.baselines`. `block` must be ascending.
    """
    is_scored, block_starts = sample.counts, find_block_starts(sample.time, block)
    rows = fit_rows = Scored.from_samples(sample)[is_scored].with_blocks(block_starts)
    # One extreme label would decide the weights, the scale and the bias. Scores keep it.
    target = sample.target if plan.class_count else clip_outliers(sample.target, sample.asset)
    if target is not sample.target:
        fit_rows = replace(rows, target=target[is_scored])
    models = [each[is_scored] for each in predictions[: len(predictions) - len(plan.baselines)]]
    objective = (plan.metric, data.timeline.horizon_steps, plan.postprocess)
    fitter = BlendFitter(
        plan, replace(sample, target=target), predictions, block_starts, data.timeline.horizon_steps
    )
    blend = fitter.fit_blend(fit_weights(fit_rows, models, *objective), np.ones(len(sample), bool))
    block_weights = cross_fit_weights(fit_rows, models, block[is_scored], *objective)
    edges = [0, *block.searchsorted(np.arange(1, len(block_weights))), len(block)]
    has_other_blocks, parts = not is_single_block(block[is_scored]), []
    for index, (start, stop) in enumerate(pairwise(edges)):
        mask = block != index if has_other_blocks else None
        subset = [prediction[start:stop] for prediction in predictions]
        parts.append(fitter.fit_blend(block_weights[index], mask).apply(subset, sample[start:stop]))
    processed = (plan.postprocess(each, sample.time, sample) for each in predictions)
    scores = [plan.metric(rows.replace_prediction(each[is_scored])) for each in processed]
    return blend, scores, Predictions(sample, np.concatenate(parts), block)


def _predict_folds(
    data: TrainingData,
    folds: list[Fold],
    plan: TrainingPlan,
    candidates: list[Candidate],
    sample: TrainingSet,
) -> tuple[list[list[SeedEnsemble]], list[np.ndarray]]:
    """Return the models by fold, and each candidate's predictions averaged over a row's folds."""
    class_axis = (plan.class_count,) if plan.class_count else ()
    totals = np.zeros((len(candidates), len(sample), *class_axis))
    fold_counts = np.zeros(len(sample), np.int16)
    with track_progress("Validating", len(folds)) as advance:
        fold_models = _fit_folds(data, folds, plan, candidates, advance)
        for fold, models in zip(folds, fold_models, strict=True):
            valid = data.select_all_rows(fold.valid)
            indices = sample.rows.searchsorted(valid.rows)
            for total, prediction in zip(totals, predict_candidates(models, valid), strict=True):
                total[indices] += prediction
            fold_counts[indices] += 1
    totals /= fold_counts[:, None] if class_axis else fold_counts
    return fold_models, list(totals)


def _fit_folds(
    data: TrainingData,
    folds: list[Fold],
    plan: TrainingPlan,
    candidates: list[Candidate],
    advance: Callable[[float], None],
) -> list[list[SeedEnsemble]]:
    """Fit small folds concurrently, because one small fit cannot use several cores."""
    core_count = get_thread_count()

    def fit_fold(fold: Fold, max_threads: int = core_count) -> list[SeedEnsemble]:
        train = data.select_trainable_rows(fold.train, plan.stride)
        return fit_candidates(candidates, plan.seeds, train, advance, max_threads)

    value_count = max(data.count_rows(fold.train) for fold in folds) * len(data.panel.names)
    is_thread_safe = all(each.model_spec.model_class.fits_side_by_side for each in candidates)
    if value_count / plan.stride > SMALL_FIT_VALUE_COUNT or not is_thread_safe:
        return [fit_fold(fold) for fold in folds]
    worker_count = min(core_count, len(folds))
    with ThreadPoolExecutor(worker_count) as pool:  # Later folds are larger, so they start first.
        fit_concurrently = partial(fit_fold, max_threads=core_count // worker_count)
        return list(pool.map(fit_concurrently, folds[::-1]))[::-1]
