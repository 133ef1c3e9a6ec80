"""Fits candidates to a training set, and the final ensemble to all training steps."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from walkfold.core.numerics import choose_fit_thread_count
from walkfold.core.progress import track_progress
from walkfold.core.training_set import TrainingSet
from walkfold.featurize import TrainingData
from walkfold.models.ensemble import Candidate, Ensemble, EnsembleMember, ModelSpec, Prepared
from walkfold.splits import Folds
from walkfold.training.plan import TrainingPlan
from walkfold_features import Expr, col
from walkfold_features.engine.parallel import get_thread_count

CHUNK_ROWS = 1 << 15


@dataclass(frozen=True)
class SeedEnsemble:
    """One candidate, fitted once for each seed."""

    members: list[EnsembleMember]

    def predict_sample(self, sample: TrainingSet) -> np.ndarray:
        total = self.members[0].predict_sample(sample)
        for member in self.members[1:]:
            total += member.predict_sample(sample)
        return total / len(self.members)


def fit_final_ensemble(
    data: TrainingData,
    folds: Folds,
    plan: TrainingPlan,
    weighted_candidates: Sequence[tuple[float, Candidate]],
    expressions: Mapping[str, Expr] | None = None,
) -> tuple[Ensemble, dict[str, Expr]]:
    """Return the ensemble and its input columns in order, as expressions.

    `expressions` define the features of `data`. By default each is the column of its own name.
    """
    expressions = expressions or {name: col(name) for name in data.panel.names}
    weights, candidates = zip(*weighted_candidates, strict=True)
    with track_progress("Fitting the final model", 1) as advance:
        train = data.select_trainable_rows(folds.final_steps, plan.final_stride)
        models = fit_candidates(candidates, plan.seeds, train, advance)
    weighted_members = [
        (weight / len(model.members), member, member.get_input_expressions(expressions))
        for weight, model in zip(weights, models, strict=True)
        for member in model.members
    ]
    return Ensemble.from_weighted_models(weighted_members, plan.postprocess)


def fit_candidates(
    candidates: Sequence[Candidate],
    seeds: Sequence[int],
    train: TrainingSet,
    advance: Callable[[float], None],
    max_threads: int | None = None,
) -> list[SeedEnsemble]:
    """Prepare `train` once for each model spec. `advance` receives fractions that sum to 1."""
    prepared: dict[ModelSpec, Prepared] = {}
    value_count = len(train) * len(train.panel.names)
    thread_count = choose_fit_thread_count(value_count, max_threads or get_thread_count())
    models = []
    for candidate in candidates:
        spec = candidate.model_spec.replace_thread_count(thread_count)
        if spec not in prepared:
            prepared[spec] = spec.prepare(train)
        models.append(SeedEnsemble([spec.fit(prepared[spec], candidate.params, s) for s in seeds]))
        advance(1 / len(candidates))
    return models


def predict_candidates(models: Sequence[SeedEnsemble], sample: TrainingSet) -> list[np.ndarray]:
    """Return each model's predictions. Each chunk of rows is read once for all models."""
    if any(model.members[0].model_spec.model_class.needs_history for model in models):
        return [model.predict_sample(sample) for model in models]

    def predict_chunk(start: int) -> list[np.ndarray]:
        chunk = sample[start : start + CHUNK_ROWS]
        return [model.predict_sample(chunk) for model in models]

    with ThreadPoolExecutor(get_thread_count()) as pool:
        chunks = list(pool.map(predict_chunk, range(0, len(sample), CHUNK_ROWS)))
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
