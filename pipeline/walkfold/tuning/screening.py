"""Chooses the target transform and the recency settings, with one cheap model on the folds."""

from collections.abc import Sequence

import numpy as np

from walkfold.core.numerics import choose_fit_thread_count
from walkfold.core.progress import track_progress
from walkfold.metrics import Scored
from walkfold.metrics.bootstrap import Bootstrap
from walkfold.models import Params
from walkfold.models.ensemble import Candidate
from walkfold.training import TrainingPlan
from walkfold.training.plan import SMALL_FIT_VALUE_COUNT
from walkfold.tuning.trial_runner import FoldSamples
from walkfold_features import WalkfoldError
from walkfold_features.engine.parallel import get_thread_count

REPLACEMENT_Z_SCORE, BLEND_Z_SCORE = 2.0, 1.0
"""The gains, in standard errors, that replace the default transform and that add a second one."""


class RecipeScreening:
    """Compares recipes by the OOF predictions of one model with its default parameters."""

    def __init__(
        self, plan: TrainingPlan, samples: FoldSamples, block_starts: np.ndarray, horizon: int
    ) -> None:
        self.plan, self.samples = plan, samples
        self.model_name = _choose_model(plan, samples)
        rows = Scored.from_samples(*(valid[valid.counts] for _, valid in samples))
        self.rows = rows.with_blocks(block_starts)
        self.bootstrap = Bootstrap(plan.metric, self.rows, horizon)

    def select_recipes(self) -> list[Params]:
        """Return the best recipe, followed by a second one if their average is clearly better."""
        best, *transforms = self.plan.transforms
        recency = {k: v for k, v in self.plan.default_recipe.items() if k not in best}
        count = len(self.plan.transforms) + sum(map(len, self.plan.recency_choices))
        with track_progress("Choosing the target transform", count) as self._advance:
            for choices in self.plan.recency_choices:
                options = [recency | choice for choice in choices]
                recency = options[self._find_best([self._predict(best | o) for o in options])]
            recipes = [transform | recency for transform in (best, *transforms)]
            return self._select_transforms(recipes) if transforms else recipes

    def _select_transforms(self, recipes: list[Params]) -> list[Params]:
        predictions = [self._predict(recipe) for recipe in recipes]
        first = self._find_best(predictions)
        if not self._is_clear_gain(predictions[first], predictions[0], REPLACEMENT_Z_SCORE):
            first = 0
        averages = [
            [(a + b) / 2 for a, b in zip(predictions[first], each, strict=True)]
            for each in predictions
        ]
        second = self._find_best(averages)
        is_blended = second != first and self._is_clear_gain(
            averages[second], predictions[first], BLEND_Z_SCORE
        )
        return [recipes[first], *[recipes[second]] * is_blended]

    def _predict(self, recipe: Params) -> list[np.ndarray]:
        """Return the predictions for each fold, or NaN if `recipe` cannot be fitted."""
        self._advance(1)
        candidate = self.plan.build_default_candidate(self.model_name, recipe)
        try:
            return [self._predict_fold(candidate, index) for index in range(len(self.samples))]
        except WalkfoldError:
            if self.plan.has_declared_choices:
                raise
            return [np.full(len(valid), np.nan) for _, valid in self.samples]

    def _predict_fold(self, candidate: Candidate, index: int) -> np.ndarray:
        train, valid = self.samples[index]
        value_count = len(train) * len(train.panel.names)
        thread_count = choose_fit_thread_count(value_count, get_thread_count())
        spec = candidate.model_spec.replace_thread_count(thread_count)
        member = spec.fit(spec.prepare(train), candidate.params, self.plan.seeds[0])
        return member.predict_sample(valid)

    def _to_metric_input(self, predictions: list[np.ndarray]) -> Scored:
        parts = [
            self.plan.postprocess(prediction, valid.time)[valid.counts]
            for prediction, (_, valid) in zip(predictions, self.samples, strict=True)
        ]
        return self.rows.replace_prediction(np.concatenate(parts))

    def _find_best(self, predictions: Sequence[list[np.ndarray]]) -> int:
        metric = self.plan.metric
        scores = [metric(self._to_metric_input(each)) for each in predictions]
        return int(np.argmax([metric.to_objective(score) for score in scores]))

    def _is_clear_gain(
        self, predictions: list[np.ndarray], reference: list[np.ndarray], z_score: float
    ) -> bool:
        rows, reference_rows = map(self._to_metric_input, (predictions, reference))
        if np.isnan(self.plan.metric(reference_rows)):
            return True
        gain = self.bootstrap.estimate_gain(rows, reference_rows)
        return bool(gain.value > z_score * np.nan_to_num(gain.standard_error))


def _choose_model(plan: TrainingPlan, samples: FoldSamples) -> str:
    """Return the first fast model, or ridge on large folds, where binning takes seconds."""
    value_count = max(len(train) * len(train.panel.names) for train, _ in samples)
    # A linear model learns an offset by itself, so it cannot show what trees gain from one.
    has_offset = any("relative_to" in recipe for recipe in plan.transforms)
    if value_count > SMALL_FIT_VALUE_COUNT and "ridge" in plan.model_specs and not has_offset:
        return "ridge"
    specs = plan.model_specs
    return max(specs, key=lambda name: specs[name].model_class.fits_side_by_side)
