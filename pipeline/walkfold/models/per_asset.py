"""One model per asset, with a pooled fallback for small and unseen assets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from walkfold.core.training_set import TrainingSet
from walkfold.models.base import Fitted, Model, Params
from walkfold_features import Expr, col
from walkfold_features.serialization.archive import StateDict

MIN_ROWS_PER_ASSET = 100
POOLED_ROWS = 50_000
"""The approximate number of rows sampled for the pooled model, plus all rows of small assets."""
_Groups = list[tuple[int, np.ndarray]]


@dataclass(frozen=True)
class _Prepared:
    names: tuple[str, ...]
    assets: np.ndarray
    parts: list[Any]
    """The prepared data for each of `assets`, then for the pooled model."""


class PerAsset(Model):
    def __init__(self, pooled: Model) -> None:
        super().__init__(pooled.task)
        self.pooled = pooled

    def check(self, params: Params) -> None:
        self.pooled.check(params)

    def prepare(self, train: TrainingSet) -> _Prepared:
        assets = np.flatnonzero(np.bincount(train.asset + 1)[1:] >= MIN_ROWS_PER_ASSET)
        parts = [train[rows] for i, rows in _group_rows(assets, train.asset) if i < len(assets)]
        is_sampled = np.random.default_rng(0).random(len(train)) < POOLED_ROWS / len(train)
        parts.append(train[is_sampled | ~np.isin(train.asset, assets)])
        return _Prepared(train.panel.names, assets, [self.pooled.prepare(part) for part in parts])

    def fit(self, prepared: _Prepared, params: Params, seed: int) -> Fitted:
        models = [self.pooled.fit(part, params, seed) for part in prepared.parts]
        return _FittedPerAsset(prepared.names, prepared.assets, models)

    def path(
        self, prepared: _Prepared, params: Params, seed: int, valid: TrainingSet
    ) -> Iterator[tuple[Params, np.ndarray]]:
        groups = _group_rows(prepared.assets, valid.asset)
        # Each path is run to its end, so that only one library model is alive at a time.
        paths = [
            list(self.pooled.path(prepared.parts[index], params, seed, valid[rows]))
            for index, rows in groups
        ]
        for stages in zip(*paths, strict=True):
            yield stages[0][0], _merge_groups(groups, [predicted for _, predicted in stages])

    def load(self, stored: StateDict) -> Fitted:
        models = [self.pooled.load(model) for model in stored["models"]]
        return _FittedPerAsset(tuple(stored["names"]), stored["assets"], models)


@dataclass(frozen=True)
class _FittedPerAsset(Fitted):
    names: tuple[str, ...]
    assets: np.ndarray
    models: list[Fitted]

    def derived(self, features: Mapping[str, Expr]) -> dict[str, Expr]:
        return {
            name: expr for model in self.models for name, expr in model.derived(features).items()
        }

    @cached_property
    def _columns(self) -> list[np.ndarray]:
        """The indices of each model's inputs among the combined columns."""
        features = {name: col(name) for name in self.names}
        index_by_name = {name: i for i, name in enumerate(features | self.derived(features))}
        inputs = (features | model.derived(features) for model in self.models)
        return [np.array([index_by_name[name] for name in names]) for names in inputs]

    def predict(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        def predict_group(index: int, rows: np.ndarray) -> np.ndarray:
            inputs = features[rows].take(self._columns[index], axis=1)
            return self.models[index].predict(inputs, asset[rows])

        groups = _group_rows(self.assets, asset)
        return _merge_groups(groups, [predict_group(*group) for group in groups])

    def predict_sample(self, sample: TrainingSet) -> np.ndarray:
        groups = _group_rows(self.assets, sample.asset)
        predictions = [self.models[i].predict_sample(sample[rows]) for i, rows in groups]
        return _merge_groups(groups, predictions)

    def to_stored(self) -> StateDict:
        models = [model.to_stored() for model in self.models]
        return {"names": list(self.names), "assets": self.assets, "models": models}


def _group_rows(assets: np.ndarray, asset: np.ndarray) -> _Groups:
    """Return (model index, row indices) per nonempty group. The pooled model is last."""
    if not len(asset):
        return [(len(assets), np.arange(0))]
    index = np.where(np.isin(asset, assets), assets.searchsorted(asset), len(assets))
    order = index.argsort(kind="stable")
    row_groups = np.split(order, np.flatnonzero(np.diff(index[order])) + 1)
    return [(int(index[rows[0]]), rows) for rows in row_groups]


def _merge_groups(groups: _Groups, predictions: list[np.ndarray]) -> np.ndarray:
    stacked = np.concatenate(predictions)
    merged = np.empty_like(stacked)
    merged[np.concatenate([rows for _, rows in groups])] = stacked
    return merged
