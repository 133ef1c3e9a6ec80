"""Predictions that depend only on the asset: the baselines that can be ensemble members."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from walkfold.core.cross_section import apply_per_step, rank_per_step
from walkfold.core.training_set import TrainingSet
from walkfold.models.base import Fitted, Model, ParamBounds, Params, model, validate_params
from walkfold.models.losses import POINTWISE_LOSSES, compute_weighted_quantile
from walkfold_features.serialization.archive import StateDict

CONSTANT, FALLBACK = "constant", "declared fallback"
ASSET_MEAN, ASSET_MEDIAN, ASSET_MEAN_RANK = "asset mean", "asset median", "asset mean rank"
CLASS_PRIORS, ASSET_CLASS_PRIORS = "majority class", "asset class shares"
REGRESSION_KINDS = (CONSTANT, FALLBACK, ASSET_MEAN, ASSET_MEDIAN, ASSET_MEAN_RANK)


@dataclass(frozen=True)
class AssetTable(Fitted):
    values: np.ndarray
    """The prediction for each asset code, followed by that for unseen assets."""

    def get_values(self, asset: np.ndarray) -> np.ndarray:
        return self.values[np.minimum(asset, len(self.values) - 1)]

    def predict(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        return self.get_values(asset)

    def predict_sample(self, sample: TrainingSet) -> np.ndarray:
        return self.get_values(sample.asset)

    def to_stored(self) -> StateDict:
        return {"values": self.values}


@model("baseline")
class Baseline(Model):
    """A constant, or each asset's mean, median or mean rank. It reads no feature."""

    defaults: ClassVar[Params] = {"kind": CONSTANT, "log": False, "value": 0.0}
    fits_side_by_side = True
    supported_losses = POINTWISE_LOSSES

    def check(self, params: Params) -> None:
        kinds = (CONSTANT, CLASS_PRIORS, ASSET_CLASS_PRIORS)
        constraints = {
            "kind": kinds if self.task.classes else REGRESSION_KINDS,
            "log": (False, True),
            "value": ParamBounds(-np.inf),
        }
        validate_params(self.name, params, constraints)

    def fit(self, prepared: TrainingSet, params: Params, seed: int) -> AssetTable:
        """`log` averages log1p of the labels. `value` is the prediction of the kind `FALLBACK`."""
        train, kind = prepared, params["kind"]
        if self.task.classes:
            return AssetTable(_compute_priors(train, self.task.classes, kind == ASSET_CLASS_PRIORS))
        if kind == FALLBACK:
            return AssetTable(np.array([float(params["value"])]))
        if kind == ASSET_MEAN_RANK:
            return AssetTable(_compute_mean_ranks(train))
        if kind == ASSET_MEDIAN:
            return AssetTable(_compute_quantiles(train, self.task.quantile or 0.5))
        if kind == CONSTANT and (level := self.task.quantile):
            constant = compute_weighted_quantile(train.target, level, train.weight)
            return AssetTable(np.array([constant]))
        is_log = params["log"] and train.target.min() >= 0
        means = _compute_means(train, np.log1p(train.target) if is_log else train.target)
        means = means[-1:] if kind == CONSTANT else means
        return AssetTable(np.expm1(means) if is_log else means)

    def load(self, stored: StateDict) -> AssetTable:
        return AssetTable(stored["values"])


def _compute_means(train: TrainingSet, values: np.ndarray) -> np.ndarray:
    """Return the weighted mean by asset. An asset without rows gets the overall mean."""
    size = int(train.asset.max()) + 2
    weights = np.bincount(train.asset, train.weight, size)
    totals = np.bincount(train.asset, train.weight * values, size)
    overall = np.full(size, np.average(values, weights=train.weight))
    return np.divide(totals, weights, out=overall, where=weights > 0)


def _compute_mean_ranks(train: TrainingSet) -> np.ndarray:
    """Return each asset's mean rank within the step, mapped linearly to the labels' units."""
    ranks = apply_per_step(rank_per_step, train.target, train.time)
    center = np.median(train.target)
    # Ranks have a mean absolute value of 1/4.
    return center + 4 * np.abs(train.target - center).mean() * _compute_means(train, ranks)


def _compute_quantiles(train: TrainingSet, level: float) -> np.ndarray:
    order, counts = train.asset.argsort(kind="stable"), np.bincount(train.asset)
    values = np.full(len(counts) + 1, compute_weighted_quantile(train.target, level, train.weight))
    for asset, rows in enumerate(np.split(order, np.cumsum(counts))):
        if len(rows):
            values[asset] = compute_weighted_quantile(train.target[rows], level, train.weight[rows])
    return values


def _compute_priors(train: TrainingSet, class_count: int, by_asset: bool) -> np.ndarray:
    """Return class frequencies. Those of an asset are smoothed by one row of the overall ones."""
    cells = train.asset.astype(np.int64) * class_count + train.target.astype(np.int64)
    cell_count = (int(train.asset.max()) + 2) * class_count
    totals = np.bincount(cells, train.weight, cell_count).reshape(-1, class_count)
    smoothed = (totals if by_asset else totals[-1:]) + totals.sum(axis=0) / len(train)
    return smoothed / smoothed.sum(axis=1, keepdims=True)
