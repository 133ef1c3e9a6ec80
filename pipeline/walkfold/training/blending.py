"""Completes the models' weights with a baseline's weight and with fitted post-processing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from walkfold.core.cross_section import find_step_bounds
from walkfold.core.training_set import TrainingSet
from walkfold.models.postprocess import Postprocess
from walkfold.training.baseline_members import fit_baseline_weights
from walkfold.training.ensemble_weights import MAX_ROWS, compute_weighted_sum, subsample_rows
from walkfold.training.oof_rows import OofRows
from walkfold.training.plan import TrainingPlan
from walkfold.training.postprocess_search import PostprocessSearch

MAX_FEATURE_VALUES = 25_000_000


@dataclass(frozen=True)
class Blend:
    weights: np.ndarray
    postprocess: Postprocess

    def apply(self, predictions: Sequence[np.ndarray], sample: TrainingSet) -> np.ndarray:
        blended = compute_weighted_sum(self.weights, predictions)
        return self.postprocess(blended, sample.time, sample) if len(sample) else blended


@dataclass(frozen=True)
class BlendFitter:
    plan: TrainingPlan
    sample: TrainingSet
    predictions: Sequence[np.ndarray]
    """The OOF predictions of the models, followed by those of `plan.baselines`."""
    block_starts: np.ndarray
    horizon_steps: int

    def fit_blend(self, model_weights: np.ndarray, mask: np.ndarray | None) -> Blend:
        """Fit on the rows in `mask`. Without one, only the declared steps are applied."""
        plan, config, model_count = self.plan, self.plan.postprocess_config, len(model_weights)
        weights = np.pad(model_weights, (0, len(plan.baselines)))
        if not (plan.baselines or config):
            return Blend(weights, plan.postprocess)
        rows, predictions = self._select_rows(mask)
        if plan.baselines and mask is not None:
            blended, baselines = (
                compute_weighted_sum(weights, predictions),
                predictions[model_count:],
            )
            shares = fit_baseline_weights(
                rows, blended, baselines, plan.metric, plan.is_scale_free, plan.postprocess
            )
            weights = np.concatenate([shares[0] * model_weights, shares[1:]])
        if not config:
            return Blend(weights, plan.postprocess)
        blended = compute_weighted_sum(weights, predictions)
        search = PostprocessSearch(config, plan.metric, plan.is_scale_free, rows, blended)
        return Blend(weights, search.fit_steps(plan.postprocess, declared_only=mask is None))

    def _select_rows(self, mask: np.ndarray | None) -> tuple[OofRows, list[np.ndarray]]:
        sample = self.sample
        mask = np.ones(len(sample), bool) if mask is None else mask
        max_rows = min(MAX_ROWS, MAX_FEATURE_VALUES // len(sample.panel.names))
        is_selected, stride = subsample_rows(find_step_bounds(sample.time)[0], mask, max_rows)
        if not sample.counts[is_selected].any():  # Labels can be sparser than the stride.
            is_selected, stride = mask, 1
        rows = OofRows(sample[is_selected], self.block_starts, round(self.horizon_steps / stride))
        return rows, [prediction[is_selected] for prediction in self.predictions]
