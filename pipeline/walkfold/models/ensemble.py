"""Model specifications, fitted ensemble members and their weighted sum."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from walkfold.core.training_set import TrainingSet
from walkfold.models.base import MODELS, Fitted, Model, Params, Task
from walkfold.models.categorical.model import EncodedModel
from walkfold.models.per_asset import PerAsset
from walkfold.models.postprocess import Postprocess
from walkfold.models.target_transform import FittedTargetTransform, TargetTransform
from walkfold_features import Expr, WalkfoldError
from walkfold_features.serialization import user_code
from walkfold_features.serialization.archive import StateDict

Prepared = tuple[FittedTargetTransform, Any]

MIN_VALIDATION_ROWS = 10_000
"""On fewer rows, sampling noise alone can exceed `MAX_ERROR_RATIO`."""
MAX_ERROR_RATIO = 1.01
"""Residual variance divided by target variance. A constant prediction has a ratio of 1."""
CENTRAL_LOSSES = ("l2", "l1", "huber", "poisson", "tweedie")
"""Under other losses, such as a high quantile, a good fit may raise the residual variance."""


@dataclass(frozen=True)
class ModelSpec:
    model_class: type[Model]
    task: Task = field(default_factory=Task)
    target_transform: TargetTransform = field(default_factory=TargetTransform)
    per_asset: bool = False

    @cached_property
    def model(self) -> Model:
        base_model = self.model_class(self.task)
        model = PerAsset(base_model) if self.per_asset else base_model
        return EncodedModel(model, base_model.max_native_categories)

    def replace_thread_count(self, thread_count: int) -> "ModelSpec":
        return replace(self, task=replace(self.task, threads=thread_count))

    def prepare(self, train: TrainingSet) -> Prepared:
        inverse, transformed = self.target_transform.fit(train)
        return inverse, self.model.prepare(transformed)

    def fit(self, prepared: Prepared, params: Params, seed: int) -> "EnsembleMember":
        inverse, data = prepared
        return EnsembleMember(self, params, seed, inverse, self.model.fit(data, params, seed))

    def staged_predict(
        self,
        prepared: Prepared,
        params: Params,
        seed: int,
        valid: TrainingSet,
        stop_early: bool = False,
    ) -> Iterator[tuple[Params, np.ndarray]]:
        """With `stop_early`, end an incremental path at its first clearly overfitted stage."""
        inverse, data = prepared
        can_stop = stop_early and self.task.loss_name in CENTRAL_LOSSES and not self.task.classes
        can_stop = can_stop and self.model.has_incremental_path(params)
        detector = OverfitDetector.create(valid, self.target_transform) if can_stop else None
        for changes, predictions in self.model.path(data, params, seed, valid):
            yield changes, inverse(predictions, valid)
            if detector and detector.is_overfitted(predictions):
                return

    def to_stored(self) -> StateDict:
        return {
            "kind": user_code.serialize_definition(self.model_class.name, self.model_class),
            "task": self.task.to_stored(),
            "shaping": self.target_transform.to_stored(),
            "per_asset": self.per_asset,
        }

    @classmethod
    def from_stored(cls, stored: StateDict) -> "ModelSpec":
        model_class = user_code.load_definition(stored["kind"], MODELS)
        task = Task.from_stored(stored["task"])
        transform = TargetTransform.from_stored(stored["shaping"])
        return cls(model_class, task, transform, stored["per_asset"])


@dataclass(frozen=True)
class Candidate:
    """A configuration that has not been fitted yet."""

    model_spec: ModelSpec
    params: Params
    recipe: Params = field(default_factory=dict)
    """The `[training]` overrides that `model_spec` includes."""


@dataclass(frozen=True)
class EnsembleMember:
    """A fitted model with its specification. It predicts in the target's original units."""

    model_spec: ModelSpec
    params: Params
    seed: int
    fitted_transform: FittedTargetTransform
    fitted: Fitted

    def get_input_expressions(self, features: Mapping[str, Expr]) -> dict[str, Expr]:
        """Return the expressions of the columns that `predict` takes."""
        return {**features, **self.fitted.derived(features)}

    def predict(self, features: np.ndarray, asset: np.ndarray, time: np.ndarray) -> np.ndarray:
        return self.fitted_transform(self.fitted.predict(features, asset), features, asset)

    def predict_sample(self, sample: TrainingSet) -> np.ndarray:
        return self.fitted_transform(self.fitted.predict_sample(sample), sample)

    def refit(self, train: TrainingSet) -> "EnsembleMember":
        return self.model_spec.fit(self.model_spec.prepare(train), self.params, self.seed)

    def to_stored(self) -> StateDict:
        return {
            "learner": self.model_spec.to_stored(),
            "params": self.params,
            "seed": self.seed,
            "unshaping": self.fitted_transform.to_stored(),
            "fitted": self.fitted.to_stored(),
        }

    @classmethod
    def from_stored(cls, stored: StateDict) -> "EnsembleMember":
        model_spec = ModelSpec.from_stored(stored["learner"])
        fitted_transform = FittedTargetTransform.from_stored(stored["unshaping"])
        fitted = model_spec.model.load(stored["fitted"])
        return cls(model_spec, stored["params"], stored["seed"], fitted_transform, fitted)


@dataclass(frozen=True)
class WeightedMember:
    weight: float
    model: "EnsembleMember | Ensemble"
    """A blend of runs nests each run's ensemble."""
    columns: np.ndarray
    """The indices of the model's inputs among the ensemble's columns."""

    @cached_property
    def _has_identity_columns(self) -> bool:
        return bool((self.columns == np.arange(len(self.columns))).all())

    def predict(self, features: np.ndarray, asset: np.ndarray, time: np.ndarray) -> np.ndarray:
        if not (self._has_identity_columns and features.shape[1] == len(self.columns)):
            features = features.take(self.columns, axis=1)
        return self.weight * self.model.predict(features, asset, time)


@dataclass(frozen=True)
class Ensemble:
    parts: tuple[WeightedMember, ...]
    postprocess: Postprocess

    @classmethod
    def from_weighted_models(
        cls,
        weighted: Sequence[tuple[float, "EnsembleMember | Ensemble", Mapping[str, Expr]]],
        postprocess: Postprocess,
    ) -> tuple["Ensemble", dict[str, Expr]]:
        """Return the ensemble and its input columns from (weight, model, inputs) triples."""
        columns = {name: expr for _, _, inputs in weighted for name, expr in inputs.items()}
        index_by_name = {name: index for index, name in enumerate(columns)}
        parts = tuple(
            WeightedMember(float(weight), model, np.array([index_by_name[name] for name in inputs]))
            for weight, model, inputs in weighted
        )
        return cls(parts, postprocess), columns

    def predict(self, features: np.ndarray, asset: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Return predictions for complete time steps, whose rows may be in any order."""
        total = self.parts[0].predict(features, asset, time)
        for part in self.parts[1:]:
            total += part.predict(features, asset, time)
        return self.postprocess(total, time, features)

    def iter_members(self) -> Iterator[EnsembleMember]:
        for part in self.parts:
            model = part.model
            yield from [model] if isinstance(model, EnsembleMember) else model.iter_members()

    def refit(self, train: TrainingSet) -> "Ensemble":
        """Return a copy with every member refitted on `train`, at unchanged blend weights."""
        parts = (
            replace(part, model=part.model.refit(train.detached(part.columns)))
            for part in self.parts
        )
        return replace(self, parts=tuple(parts))

    def to_stored(self) -> StateDict:
        parts = [
            {"weight": part.weight, "model": part.model.to_stored(), "columns": part.columns}
            for part in self.parts
        ]
        return {"parts": parts, "postprocess": self.postprocess.to_stored()}

    @classmethod
    def from_stored(cls, stored: StateDict) -> "Ensemble":
        def load_model(model: StateDict) -> "EnsembleMember | Ensemble":
            return cls.from_stored(model) if "parts" in model else EnsembleMember.from_stored(model)

        parts = (
            WeightedMember(part["weight"], load_model(part["model"]), part["columns"])
            for part in stored["parts"]
        )
        return cls(tuple(parts), Postprocess.from_stored(stored["postprocess"]))


@dataclass(frozen=True)
class OverfitDetector:
    """Compares residual and target variance, so drift in the target's mean is not overfitting."""

    has_target: np.ndarray
    transformed: TrainingSet

    @classmethod
    def create(cls, valid: TrainingSet, transform: TargetTransform) -> "OverfitDetector | None":
        """Return None if `valid` has too few targets or cannot be transformed."""
        has_target = valid.counts
        if has_target.sum() < MIN_VALIDATION_ROWS:
            return None
        try:
            transformed = transform.fit(valid[has_target])[1]
            return cls(np.isin(valid.rows, transformed.rows), transformed)
        except WalkfoldError:  # A feature that `transform` needs is missing throughout `valid`.
            return None

    def is_overfitted(self, predictions: np.ndarray) -> bool:
        """`predictions` must be in the units of the transformed target."""
        target = self.transformed.target
        error_variance = self._compute_variance(target - predictions[self.has_target])
        return error_variance > MAX_ERROR_RATIO * self._compute_variance(target)

    def _compute_variance(self, values: np.ndarray) -> float:
        average = partial(np.average, weights=self.transformed.weight)
        return float(average((values - average(values)) ** 2))
