"""A model wrapper that encodes categorical features. Without any, it only delegates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from walkfold.core.training_set import TrainingSet
from walkfold.models.base import Fitted, Model, Params
from walkfold.models.categorical.encoder import CategoryEncoder, fit_category_encoder
from walkfold_features import Expr
from walkfold_features.serialization.archive import StateDict

ENCODER_KEY = "category_encoder"

_Prepared = tuple[CategoryEncoder | None, Any]


class EncodedModel(Model):
    def __init__(self, model: Model, native_limit: int) -> None:
        """`native_limit` is the `max_native_categories` of the innermost model."""
        super().__init__(model.task)
        self._model, self._native_limit = model, native_limit

    def check(self, params: Params) -> None:
        self._model.check(params)

    def has_incremental_path(self, params: Params) -> bool:
        return self._model.has_incremental_path(params)

    def prepare(self, train: TrainingSet) -> _Prepared:
        encoder = None
        if train.panel.categorical:
            encoder, train = fit_category_encoder(train, self.task.classes, self._native_limit)
        return encoder, self._model.prepare(train)

    def fit(self, prepared: _Prepared, params: Params, seed: int) -> Fitted:
        encoder, data = prepared
        fitted = self._model.fit(data, params, seed)
        return _FittedEncodedModel(encoder, fitted) if encoder else fitted

    def path(
        self, prepared: _Prepared, params: Params, seed: int, valid: TrainingSet
    ) -> Iterator[tuple[Params, np.ndarray]]:
        encoder, data = prepared
        valid = encoder.transform_sample(valid) if encoder else valid
        return self._model.path(data, params, seed, valid)

    def load(self, stored: StateDict) -> Fitted:
        if ENCODER_KEY not in stored:
            return self._model.load(stored)
        encoder = CategoryEncoder.from_stored(stored[ENCODER_KEY])
        return _FittedEncodedModel(encoder, self._model.load(stored["model"]))


@dataclass(frozen=True)
class _FittedEncodedModel(Fitted):
    encoder: CategoryEncoder
    fitted: Fitted

    def derived(self, features: Mapping[str, Expr]) -> dict[str, Expr]:
        return self.fitted.derived(self.encoder.build_expressions(features))

    def predict(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        return self.fitted.predict(self.encoder.transform_features(features), asset)

    def predict_sample(self, sample: TrainingSet) -> np.ndarray:
        return self.fitted.predict_sample(self.encoder.transform_sample(sample))

    def training_curves(self) -> dict[str, list[float]]:
        return self.fitted.training_curves()

    def to_stored(self) -> StateDict:
        return {ENCODER_KEY: self.encoder.to_stored(), "model": self.fitted.to_stored()}
