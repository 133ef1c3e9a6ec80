"""The base class of the boosted tree models: cached binning, staged prediction and scoring."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from walkfold.core.numerics import softmax
from walkfold.core.training_set import TrainingSet
from walkfold.models.base import Fitted, Model, ParamBounds, Params
from walkfold.models.losses import Link, apply_inverse_link, compute_weighted_quantile
from walkfold.models.scaling import compute_target_moments, standardize_target
from walkfold.models.trees.forest import Forest
from walkfold.models.trees.objective import Objective
from walkfold.models.trees.scorer import ForestScorer
from walkfold_features import WalkfoldError
from walkfold_features.serialization.archive import StateDict

MIN_MEDIAN_SPLIT_RATIO = 0.25
"""The median split count, relative to the mean, once a screening fit has reached the noise."""
NOISE_GAIN_FACTOR = 2

CHECKPOINTS = (0.15, 0.22, 0.3, 0.4, 0.55, 0.75, 1.0)
"""Fractions of `trees`. A small noisy fold often prefers fewer, which underfit the full data."""
MIN_LEAF_ROWS = 5
MAX_CACHED_BINNINGS = 4

COMMON_PARAM_CONSTRAINTS: dict[str, Any] = {
    "trees": ParamBounds(1, 100_000, is_integer=True),
    "leaf_share": ParamBounds(0, 0.5),
    "l2_share": ParamBounds(0),
    "use_asset": (True, False),
}
FRACTION_BOUNDS = ParamBounds(1e-3, 1)


@dataclass(frozen=True)
class ScreeningImportance:
    """Total gain and split count for each feature, followed by the asset column."""

    gains: np.ndarray
    splits: np.ndarray

    @property
    def has_unexplored_features(self) -> bool:
        """Whether strong features have prevented splits on the remaining ones."""
        return bool(np.median(self.splits) < MIN_MEDIAN_SPLIT_RATIO * self.splits.mean())

    def find_unimportant_columns(self, screen: float) -> list[int]:
        """Return the columns whose gain is below `screen` times the mean and near the noise level.

        A small gain alone is insufficient: a feature that only flips the sign of others gains
        little, and less on more rows, so the final fit would drop a feature that the folds used.
        """
        is_weak = self.gains < screen * self.gains[:-1].mean()
        if not is_weak.any():
            return []
        is_noise = self.gains <= NOISE_GAIN_FACTOR * np.median(self.gains[is_weak])
        return [int(column) for column in np.flatnonzero(is_weak & is_noise)]


@dataclass
class BoosterDataset:
    """A training set for boosting, with standardized targets and weights of mean 1."""

    sample: TrainingSet
    mean: float
    scale: float
    binned: dict[str, Any] = field(default_factory=dict)
    """An LRU cache of the library's binned datasets, keyed by binning parameters."""
    importance: ScreeningImportance | None = None
    """The importance from a short screening fit, shared by all trials."""

    def get_targets(self, batch: TrainingSet) -> np.ndarray:
        return standardize_target(batch.target, self.mean, self.scale)

    def get_weights(self, batch: TrainingSet) -> np.ndarray:
        return (batch.weight / self._mean_weight).astype(np.float32)

    def compute_class_weights(self, classes: int) -> np.ndarray:
        return np.bincount(self.sample.target.astype(int), self.get_weights(self.sample), classes)

    @cached_property
    def _mean_weight(self) -> float:
        return float(self.sample.weight.mean())

    @cached_property
    def asset_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.sample.asset + 1)))

    @cached_property
    def category_counts(self) -> dict[int, int]:
        """The number of codes in each categorical column."""
        if not (columns := self.sample.panel.categorical_columns):
            return {}
        maxima = [chunk.features[:, columns].max(axis=0) for chunk in self.sample[:].chunks()]
        return dict(zip(columns, (1 + np.max(maxima, axis=0).astype(int)).tolist(), strict=True))

    def compute_min_leaf_rows(self, params: Params) -> int:
        return max(MIN_LEAF_ROWS, round(params["leaf_share"] * len(self.sample)))


def append_asset_column(batch: TrainingSet) -> np.ndarray:
    """Return the features and the asset code. Slicing avoids caching them on `batch`."""
    matrix = np.empty((len(batch), len(batch.panel.names) + 1), np.float32)
    matrix[:, :-1] = batch[:].features
    matrix[:, -1] = np.where(batch.asset < 0, np.nan, batch.asset)
    return matrix


def pad_list(values: Sequence[Any], length: int, fill: Any) -> list[Any]:
    """Extend a per-feature parameter over the appended encodings and the asset column."""
    return [*values, *[fill] * (length - len(values))]


@dataclass(frozen=True)
class BoosterResult:
    forest: Forest
    base: np.ndarray
    """The base score of each output."""
    rounds: np.ndarray
    """Per tree, the round that grew it, from 1. A round that finds no split may grow none."""
    objective: Objective | None = None
    """If set, it supplied the gradients, and defines the offset and the unit of the leaves."""


class Boosting(Model):
    fits_side_by_side = True
    binning_params: ClassVar[tuple[str, ...]]
    """The native parameters that affect binning."""
    native_losses: ClassVar[tuple[str, ...]] = ("l2", "log")
    """The losses that the library computes. An `Objective` supplies the gradients of the others."""

    @abstractmethod
    def bin_dataset(self, data: BoosterDataset, settings: Params) -> Any: ...

    @abstractmethod
    def train_booster(self, data: BoosterDataset, params: Params, seed: int) -> BoosterResult: ...

    @abstractmethod
    def get_library_error_type(self) -> type[Exception]: ...

    @property
    def output_count(self) -> int:
        """The number of trees per round. Binary classification needs one."""
        return self.task.classes if self.task.classes > 2 else 1

    def build_objective(self, data: BoosterDataset, params: Params) -> Objective | None:
        """Return None if the library computes the loss, or `params` names one of its own."""
        if "objective" in params or self.task.loss_name in self.native_losses:
            return None
        return Objective.from_sample(self.task, data.sample)

    def compute_base_score(self, data: BoosterDataset) -> np.ndarray:
        """Return the optimal constant of each output, for a library that is given its start."""
        if classes := self.task.classes:
            log_odds = np.log(data.compute_class_weights(classes) + 0.5)
            return log_odds[1:] - log_odds[0] if classes == 2 else log_odds - log_odds.mean()
        target, weights = data.get_targets(data.sample), data.get_weights(data.sample)
        if (level := self.task.quantile) is not None:
            return np.array([compute_weighted_quantile(target, level, weights)])
        return np.array([np.average(target, weights=weights)], np.float64)

    def compute_mean_hessian(self, data: BoosterDataset, softmax_factor: float) -> float:
        """Return the mean Hessian of the loss, the unit in which the libraries measure leaves.

        `softmax_factor` is the library's multiplier for the multiclass Hessian.
        """
        if not self.task.classes or self.task.loss_name not in self.native_losses:
            return 1.0
        priors = data.compute_class_weights(self.task.classes) / len(data.sample)
        factor = softmax_factor if self.output_count > 1 else 1
        return float(np.mean(priors * (1 - priors))) * factor

    def prepare(self, train: TrainingSet) -> BoosterDataset:
        return BoosterDataset(train, *compute_target_moments(train, self.task.classes))

    def fit(self, prepared: BoosterDataset, params: Params, seed: int) -> "FittedTrees":
        with self._translate_errors():
            result = self.train_booster(prepared, self.defaults | params, seed)
        return self._build_fitted_trees(prepared, result)

    def path(
        self, prepared: BoosterDataset, params: Params, seed: int, valid: TrainingSet
    ) -> Iterator[tuple[Params, np.ndarray]]:
        params = self.defaults | params
        counts = sorted({max(1, round(fraction * params["trees"])) for fraction in CHECKPOINTS})
        is_incremental = self.has_incremental_path(params)
        stage_ends = sorted({*counts[::3], counts[-1]}) if is_incremental else counts[-1:]
        last_end = 0
        with self._translate_errors():
            stages = self.grow_in_stages(prepared, params, seed, stage_ends)
            for stage_end, result in zip(stage_ends, stages, strict=True):
                for count, predicted in self._predict_checkpoints(prepared, result, counts, valid):
                    if last_end < count <= stage_end:
                        yield {"trees": count}, predicted
                last_end = stage_end

    def grow_in_stages(
        self, data: BoosterDataset, params: Params, seed: int, stage_ends: Sequence[int]
    ) -> Iterator[BoosterResult]:
        """Yield the booster's state after each round count in `stage_ends`."""
        return (self.train_booster(data, params | {"trees": end}, seed) for end in stage_ends)

    def _predict_checkpoints(
        self, data: BoosterDataset, result: BoosterResult, counts: list[int], valid: TrainingSet
    ) -> Iterator[tuple[int, np.ndarray]]:
        fitted = self._build_fitted_trees(data, result)
        checkpoint = np.searchsorted(counts, result.rounds)
        groups = checkpoint * self.output_count + fitted.output_of_tree
        scorer = ForestScorer(result.forest, groups, len(counts) * self.output_count)
        chunks = [scorer(chunk.features, chunk.asset) for chunk in valid.chunks()]
        sums = np.zeros((len(valid), self.output_count))
        for index, count in enumerate(counts):
            columns = slice(index * self.output_count, (index + 1) * self.output_count)
            sums += np.concatenate([chunk[:, columns] for chunk in chunks])
            yield count, fitted.transform_leaf_sums(sums)

    def load(self, stored: StateDict) -> Fitted:
        forest = Forest.from_stored(stored["forest"])
        link = stored.get("link", "identity")
        return FittedTrees(forest, stored["base"], stored["spread"], stored["classes"], link)

    def get_binned_dataset(self, data: BoosterDataset, params: Params) -> Any:
        """Return the result of `bin_dataset`, cached by the values of `binning_params`."""
        settings = {name: params[name] for name in self.binning_params if name in params}
        key = repr(settings)
        cache = data.binned
        binned = cache.pop(key) if key in cache else self.bin_dataset(data, settings)
        data.binned = dict([*cache.items(), (key, binned)][-MAX_CACHED_BINNINGS:])
        return binned

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self.get_library_error_type() as error:
            reason = str(error).strip().partition("\n")[0]
            raise WalkfoldError(
                f"{self.name} failed to train: {reason} Check [models.{self.name}.params]."
            ) from error

    def _build_fitted_trees(self, data: BoosterDataset, result: BoosterResult) -> "FittedTrees":
        if objective := result.objective:
            base, link = objective.offset + result.base, objective.loss.link
            return FittedTrees(result.forest, base, objective.scale, self.task.classes, link)
        base = data.mean + data.scale * result.base
        return FittedTrees(result.forest, base, data.scale, self.task.classes)


@dataclass(frozen=True)
class FittedTrees(Fitted):
    forest: Forest
    base: np.ndarray
    scale: float
    classes: int
    link: Link = "identity"

    @property
    def output_of_tree(self) -> np.ndarray:
        return np.arange(self.forest.tree_count) % len(self.base)

    @cached_property
    def _scorer(self) -> ForestScorer:
        return ForestScorer(self.forest, self.output_of_tree, len(self.base))

    def predict(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        return self.transform_leaf_sums(self._scorer(features, asset))

    def transform_leaf_sums(self, sums: np.ndarray) -> np.ndarray:
        if not self.classes:
            return apply_inverse_link(sums[:, 0] * self.scale + self.base, self.link)
        logits = sums + self.base
        return softmax(np.hstack([np.zeros_like(logits), logits]) if self.classes == 2 else logits)

    def to_stored(self) -> StateDict:
        stored = {"forest": self.forest.to_stored(), "base": self.base, "spread": self.scale}
        return stored | {"classes": self.classes, "link": self.link}
