"""Permutation importance on the validation folds, feature drift and training curves."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from walkfold.core.progress import track_progress
from walkfold.core.training_set import TrainingSet
from walkfold.evaluation.adversarial import AdversarialValidation, compute_adversarial_validation
from walkfold.evaluation.scores import split_consecutive_steps
from walkfold.featurize import TrainingData
from walkfold.featurize.training_data import subsample_steps
from walkfold.metrics import Scored
from walkfold.metrics.bootstrap import Bootstrap, Estimate
from walkfold.splits import Folds
from walkfold.training import TrainingPlan
from walkfold.training.cross_validation import CrossValidationResult
from walkfold.training.fitting import SeedEnsemble
from walkfold_features.engine.parallel import get_thread_count
from walkfold_features.errors import WalkfoldError, suggest_name
from walkfold_features.serialization.archive import FORMAT_VERSION, check_version
from walkfold_features.serialization.files import write_text

DIAGNOSTICS_FILE = "diagnostics.json"
IMPORTANCE_PREDICTION_BUDGET = 600_000
"""Rows predicted over all features. A quarter of the data's rows is used if that is larger."""
MIN_IMPORTANCE_ROWS, MAX_IMPORTANCE_ROWS = 10_000, 100_000
MIN_STEPS, MIN_ASSETS = 40, 100
SLOW_ROW_COST = 10
"""The relative cost of a row for sequence models, and for metrics recomputed on each resample."""
WARM_UP_STEPS = 400
"""The history that a sequence model receives before the rows that it predicts."""
DRIFT_ROWS = 10_000
OVERSAMPLING_FACTOR = 20

Curves = dict[str, list[float | None]]


@dataclass(frozen=True)
class FeatureDiagnostics:
    """Undefined values are NaN when computed, and None when loaded."""

    name: str
    importance: float | None
    interval: tuple[float | None, float | None]
    drift: float
    """The Kolmogorov-Smirnov distance between training and holdout values, from 0 to 1. For a
    categorical feature, it is the total variation distance."""
    missing: tuple[float, float]
    """The fraction of missing values in the training rows and in the holdout."""


@dataclass(frozen=True)
class Diagnostics:
    features: list[FeatureDiagnostics]
    """In descending order of importance."""
    curves: dict[str, Curves]
    """By model name, from the last fold."""
    version: int = FORMAT_VERSION
    adversarial: AdversarialValidation | None = None

    def save(self, directory: Path) -> None:
        write_text(directory / DIAGNOSTICS_FILE, _ADAPTER.dump_json(self, indent=1).decode())

    @classmethod
    def load(cls, directory: Path) -> Diagnostics:
        """Return empty diagnostics for a blend, which has no features or fold models of its own."""
        path = directory / DIAGNOSTICS_FILE
        if not path.exists():
            return cls([], {})
        try:
            stored = json.loads(path.read_bytes())
            check_version(stored["version"], path)
            return _ADAPTER.validate_python(stored)
        except ValueError, KeyError, TypeError:
            raise WalkfoldError(f"{path} is damaged. Copy the run again.") from None


_ADAPTER = TypeAdapter(Diagnostics)


def compute_diagnostics(
    data: TrainingData, folds: Folds, plan: TrainingPlan, cv: CrossValidationResult
) -> Diagnostics:
    row_count, names, holdout = len(data.panel.time), data.panel.names, folds.holdout
    budget = max(IMPORTANCE_PREDICTION_BUDGET, row_count // 4) // (1 + len(names))
    max_rows = int(min(budget, np.clip(row_count // 10, MIN_IMPORTANCE_ROWS, MAX_IMPORTANCE_ROWS)))
    max_rows //= SLOW_ROW_COST if _has_sequence_model(cv) or not plan.metric.finish else 1
    losses = compute_permutation_importance(data, folds, plan, cv, max_rows=max_rows)
    samples = [sample_rows(data, steps, DRIFT_ROWS) for steps in (holdout.train, holdout.valid)]
    values = dict(zip(names, zip(*(s.features.T for s in samples), strict=True), strict=True))
    features = []
    for name, loss in losses.items():
        train, test = values[name]
        missing = (float(np.isnan(train).mean()), float(np.isnan(test).mean()))
        is_categorical = name in data.panel.categorical
        drift = (compute_total_variation if is_categorical else compute_ks_distance)(train, test)
        features.append(FeatureDiagnostics(name, loss.value, loss.interval, drift, missing))
    adversarial = compute_adversarial_validation(*samples)
    return Diagnostics(features, _get_training_curves(cv), adversarial=adversarial)


def compute_permutation_importance(
    data: TrainingData,
    folds: Folds,
    plan: TrainingPlan,
    cv: CrossValidationResult,
    groups: Mapping[str, Sequence[str]] | None = None,
    max_rows: int = MAX_IMPORTANCE_ROWS,
) -> dict[str, Estimate]:
    """Return the out-of-fold score loss from permuting each group, largest first and NaN last.

    By default each feature is a group. Each costs one prediction of about `max_rows` rows.
    """
    columns = _get_group_columns(data.panel.names, groups)
    parts, stride = _sample_folds(data, folds, plan, cv, max_rows)
    rows = Scored.from_samples(*(part.sample for part in parts))
    order = rows.time.argsort(kind="stable")
    scored_indices = order[np.concatenate([part.sample.counts for part in parts])[order]]
    if not len(scored_indices):
        return dict.fromkeys(columns, Estimate(np.nan, np.nan, (np.nan, np.nan)))
    scored = rows[scored_indices].with_blocks(cv.out_of_fold.block_starts)
    features = np.vstack([p.sample.features for p in parts]) if cv.postprocess.columns else None
    pool = ThreadPoolExecutor(1 if _has_sequence_model(cv) else get_thread_count())

    def predict_permuted(indices: list[int]) -> Scored:
        blended = np.concatenate([*pool.map(lambda part: part.predict_permuted(indices), parts)])
        processed = cv.postprocess(blended, rows.time, features)
        return scored.replace_prediction(processed[scored_indices])

    with pool, track_progress("Shuffling features", len(columns)) as advance:
        original, losses = predict_permuted([]), {}
        bootstrap = Bootstrap(plan.metric, original, round(data.timeline.horizon_steps / stride))
        for name, indices in columns.items():
            losses[name] = bootstrap.estimate_gain(original, predict_permuted(indices))
            advance(1)
    return dict(sorted(losses.items(), key=lambda item: np.nan_to_num(-item[1].value, nan=np.inf)))


def compute_ks_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest difference between two empirical CDFs, with NaN sorted last."""
    first, second = np.sort(first), np.sort(second)
    points = np.concatenate([first, second])
    cdfs = [each.searchsorted(points, "right") / len(each) for each in (first, second)]
    return float(np.abs(cdfs[0] - cdfs[1]).max())


def compute_total_variation(first: np.ndarray, second: np.ndarray) -> float:
    """Return half the summed difference in category frequencies. NaN is a category."""
    codes = np.unique(np.concatenate([first, second]), return_inverse=True)[1]
    weights = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    return float(min(1, np.abs(np.bincount(codes, weights)).sum() / 2))


def sample_rows(data: TrainingData, steps: np.ndarray, max_rows: int) -> TrainingSet:
    # A few rows from each of many steps are more representative than a few complete steps.
    sample = data.select_all_rows(steps, data.count_rows(steps) / (OVERSAMPLING_FACTOR * max_rows))
    return sample[np.sort(np.random.default_rng(0).permutation(len(sample))[:max_rows])]


@dataclass(frozen=True)
class _FoldSample:
    """A writable copy of some of a fold's validation rows, with that fold's weighted models."""

    sample: TrainingSet
    models: list[tuple[float, SeedEnsemble]]
    permutation: np.ndarray

    def predict_permuted(self, columns: list[int]) -> np.ndarray:
        features = self.sample.panel.features
        original = features[:, columns]
        features[:, columns] = original[self.permutation]
        # Models may cache values by panel identity, so they get a new panel object.
        sample = replace(self.sample, panel=replace(self.sample.panel))
        terms = [weight * model.predict_sample(sample) for weight, model in self.models]
        features[:, columns] = original
        return np.sum(terms, axis=0)


def _sample_folds(
    data: TrainingData, folds: Folds, plan: TrainingPlan, cv: CrossValidationResult, max_rows: int
) -> tuple[list[_FoldSample], float]:
    """Return about `max_rows` validation rows by fold, and the stride between their time steps."""
    rng = np.random.default_rng(plan.seeds[0])
    fold_of_step = np.full(len(data.timeline), -1)
    for index, fold in enumerate(folds.tuning):
        fold_of_step[fold.valid] = index
    steps = np.flatnonzero(fold_of_step[: data.labeled_step_count] >= 0)

    # The standard error depends on the number of time steps, so assets are subsampled first.
    width = data.count_rows(steps) / len(steps)
    sampled_width = min(width, max(MIN_ASSETS, max_rows / MIN_STEPS))
    is_sampled = rng.permutation(len(data.assets)) < len(data.assets) * sampled_width / width
    stride = max(1, len(steps) / max(MIN_STEPS, max_rows / sampled_width))

    needs_history, parts = _has_sequence_model(cv), []
    steps = steps if needs_history else subsample_steps(steps, stride)
    for index in np.unique(fold_of_step[steps]):
        scored_steps = input_steps = steps[fold_of_step[steps] == index]
        if needs_history:
            step_count = max(1, round(len(scored_steps) / stride))
            scored_steps = split_consecutive_steps(scored_steps)[-1][-step_count:]
            input_steps = np.arange(max(0, scored_steps[0] - WARM_UP_STEPS), scored_steps[-1] + 1)
        rows = data.select_all_rows(input_steps)
        rows = rows[is_sampled[rows.asset]].detached()
        sample = rows[rows.time >= data.timeline.times[scored_steps[0]]]
        pairs = zip(cv.weights.tolist(), cv.fitted[index], strict=True)
        parts.append(_FoldSample(sample, [p for p in pairs if p[0]], rng.permutation(len(rows))))
    return [part for part in parts if len(part.sample)], 1 if needs_history else stride


def _get_group_columns(
    names: tuple[str, ...], groups: Mapping[str, Sequence[str]] | None
) -> dict[str, list[int]]:
    indices = {name: index for index, name in enumerate(names)}
    if groups is None:
        return {name: [index] for name, index in indices.items()}
    for group, members in groups.items():
        for name in members:
            if name not in indices:
                hint = suggest_name(name, names)
                raise WalkfoldError(f"The group {group!r} has the unknown feature {name!r}. {hint}")
    return {group: [indices[name] for name in members] for group, members in groups.items()}


def _has_sequence_model(cv: CrossValidationResult) -> bool:
    return any(each.model_spec.model_class.needs_history for _, each in cv.weighted_candidates)


def _get_training_curves(cv: CrossValidationResult) -> dict[str, Curves]:
    by_model: dict[str, Curves] = {}
    for member in (seeds.members[0] for seeds in cv.fitted[-1]):
        if curves := member.fitted.training_curves():
            lists: Curves = {name: [*map(float, values)] for name, values in curves.items()}
            by_model.setdefault(member.model_spec.model_class.name, lists)
    return by_model
