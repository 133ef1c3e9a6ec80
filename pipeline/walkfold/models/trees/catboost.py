"""CatBoost, with defaults for noisy targets."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple

import numpy as np

from walkfold.models.base import Dimension, ParamBounds, Params, Range, model, validate_params
from walkfold.models.trees.boosting import (
    COMMON_PARAM_CONSTRAINTS,
    FRACTION_BOUNDS,
    BoosterDataset,
    BoosterResult,
    Boosting,
)
from walkfold.models.trees.objective import Objective
from walkfold.models.trees.oblivious import ObliviousTree, build_forest, read_catboost_trees
from walkfold_features import WalkfoldError

MAX_ONE_HOT_ASSETS = 64
MIN_HESSIAN = 1e-6

PARAM_CONSTRAINTS: dict[str, Any] = {
    **{name: COMMON_PARAM_CONSTRAINTS[name] for name in ("trees", "l2_share", "use_asset")},
    "learning_rate": ParamBounds(1e-6, 1),
    "depth": ParamBounds(1, 10, is_integer=True),
    "rsm": FRACTION_BOUNDS,
    "subsample": FRACTION_BOUNDS,
    "random_strength": ParamBounds(0),
    "border_count": ParamBounds(1, 65_535, is_integer=True),
    "l2_leaf_reg": ParamBounds(0),
    "leaf_estimation_iterations": ParamBounds(1, is_integer=True),
    "score_function": ("Cosine", "L2"),
    "boosting_type": ("Plain", "Ordered"),
}
PARAM_ALIASES = {
    **dict.fromkeys(("iterations", "n_estimators", "num_boost_round", "num_trees"), "trees"),
    "max_depth": "depth",
    "max_bin": "border_count",
    "colsample_bylevel": "rsm",
    "reg_lambda": "l2_leaf_reg",
}


class QuantizedPool(NamedTuple):
    pool: Any
    """None if every column is constant, which CatBoost rejects."""
    assets: np.ndarray
    """The asset codes whose indicators follow the features."""


@model("catboost")
class CatBoost(Boosting):
    fits_side_by_side = False  # Its logging and interrupt handlers are global.
    defaults: ClassVar[Params] = {
        "trees": 150,
        "learning_rate": 0.04,
        "depth": 4,
        "l2_share": 0.01,
        "rsm": 0.5,
        "subsample": 1.0,
        "random_strength": 1.0,
        "use_asset": True,
        "border_count": 63,
    }
    starting_points: ClassVar[Sequence[Params]] = (
        {"trees": 400, "learning_rate": 0.12, "depth": 6, "l2_share": 1e-4, "rsm": 1.0},
        {"depth": 3, "l2_share": 0.1, "use_asset": False},
    )
    space: ClassVar[Mapping[str, Dimension]] = {
        "trees": Range(80, 600, log=True),
        "learning_rate": Range(0.01, 0.25, log=True),
        "depth": Range(2, 8),
        "l2_share": Range(1e-5, 1.0, log=True),
        "rsm": Range(0.2, 1.0),
        "subsample": Range(0.2, 0.95),
        "random_strength": Range(0.1, 10.0, log=True),
        "use_asset": (True, False),
    }
    binning_params = ("border_count", "use_asset", "loss")

    def check(self, params: Params) -> None:
        if find_spec("catboost") is None:
            raise WalkfoldError(
                "Training the model 'catboost' needs CatBoost, which is not installed. Install it "
                "with: pip install catboost (it has builds for Python 3.14 and earlier)"
            )
        for name in params.keys() & PARAM_ALIASES.keys():
            canonical = PARAM_ALIASES[name]
            raise WalkfoldError(f"CatBoost's {name} is named {canonical!r} here. Rename it.")
        validate_params(self.name, params, PARAM_CONSTRAINTS)

    def get_library_error_type(self) -> type[Exception]:
        from catboost import CatBoostError

        return CatBoostError

    def bin_dataset(self, data: BoosterDataset, settings: Params) -> QuantizedPool:
        import catboost

        sample, feature_count = data.sample, len(data.sample.panel.names)
        assets = np.unique(sample.asset[sample.asset >= 0])
        if not (settings["use_asset"] and 1 < len(assets) <= MAX_ONE_HOT_ASSETS):
            assets = assets[:0]
        matrix, start = np.empty((len(sample), feature_count + len(assets)), np.float32, "F"), 0
        for chunk in sample[:].chunks():
            matrix[start : start + len(chunk), :feature_count] = chunk.features
            start += len(chunk)
        matrix[:, feature_count:] = sample.asset[:, None] == assets
        if not any(np.isnan(c).any() != np.isnan(c).all() or np.ptp(c) > 0 for c in matrix.T):
            return QuantizedPool(None, assets)
        pool = catboost.Pool(
            matrix,
            self._compute_labels(data),
            weight=data.get_weights(sample),
            thread_count=self.task.threads,
        )
        pool.quantize(border_count=settings["border_count"])
        return QuantizedPool(pool, assets)

    def train_booster(self, data: BoosterDataset, params: Params, seed: int) -> BoosterResult:
        self.check(params)
        pool, assets = self.get_binned_dataset(data, params | {"loss": self.task.loss})
        objective = self.build_objective(data, params)
        base = np.zeros(1) if objective else self.compute_base_score(data)
        native = self.build_native_params(data, params, seed)
        if pool is None or np.ptp(data.sample.target) == 0:
            trees = [ObliviousTree([], [], np.zeros((1, self.output_count)))]
        elif objective and not self._get_loss_params():
            trees = list(_grow_by_newton_steps(pool, native, objective))
        else:
            trees = self._grow_natively(data, pool, native, base)
        forest = build_forest(trees, len(data.sample.panel.names), assets)
        rounds = np.repeat(1 + np.arange(len(trees)), self.output_count)
        return BoosterResult(forest, base, rounds, objective)

    def build_native_params(self, data: BoosterDataset, params: Params, seed: int) -> Params:
        """Return CatBoost's parameters. Explicit native ones override the derived values."""
        hessian = self.compute_mean_hessian(data, softmax_factor=1)
        native = {
            "iterations": params["trees"],
            "random_seed": seed % 2**31,
            "thread_count": self.task.threads,
            "l2_leaf_reg": params["l2_share"] * len(data.sample) * hessian,
            # The defaults of these depend on `iterations`, which would break staged predictions.
            "leaf_estimation_iterations": 1,
            "boosting_type": "Plain",
            "bootstrap_type": "Bernoulli",
            "boost_from_average": False,
            "allow_const_label": True,
            "allow_writing_files": False,
            "logging_level": "Silent",
        }
        explicit = {k: v for k, v in params.items() if k not in COMMON_PARAM_CONSTRAINTS}
        return native | self._get_loss_params() | explicit

    def _get_loss_params(self) -> Params:
        """Return the parameters that select the loss, or none if CatBoost lacks it."""
        task = self.task
        if task.quantile is not None:
            return {"loss_function": f"Quantile:alpha={task.quantile}"}
        # With several leaf iterations, CatBoost shortens a Newton step that would diverge.
        backtracking = {"leaf_estimation_method": "Newton", "leaf_estimation_iterations": 10}
        params_by_loss: dict[str, Params] = {
            "l2": {"loss_function": "RMSE"},
            "log": {"loss_function": "MultiClass" if task.classes > 2 else "Logloss"},
            "huber": {"loss_function": f"Huber:delta={task.loss_parameter}"}
            | {"leaf_estimation_method": "Gradient"},
            "poisson": {"loss_function": "Poisson"} | backtracking,
            "tweedie": {"loss_function": f"Tweedie:variance_power={task.loss_parameter}"}
            | backtracking,
        }
        return params_by_loss.get(task.loss_name, {})

    def _compute_labels(self, data: BoosterDataset) -> np.ndarray:
        """Return labels in the units of the leaves. Classes are renumbered to those that occur."""
        target = data.sample.target
        if self.task.classes:
            return np.unique(target, return_inverse=True)[1]
        if not (objective := self.build_objective(data, {})):
            return data.get_targets(data.sample)
        if self.task.link == "log":
            return target / np.exp(objective.offset)
        return (target - objective.offset) / objective.scale

    def _grow_natively(
        self, data: BoosterDataset, pool: Any, native: Params, base: np.ndarray
    ) -> list[ObliviousTree]:
        import catboost

        is_multiclass = self.output_count > 1
        outputs = np.unique(data.sample.target).astype(int) if is_multiclass else np.zeros(1, int)
        pool.set_baseline(np.tile(base[outputs], (len(data.sample), 1)))
        trees = read_catboost_trees(catboost.CatBoost(native).fit(pool))
        to_all_outputs = np.eye(self.output_count)[outputs]
        return [tree._replace(leaves=tree.leaves @ to_all_outputs) for tree in trees]


def _grow_by_newton_steps(
    pool: Any, native: Params, objective: Objective
) -> Iterator[ObliviousTree]:
    """Fit one tree per round to -gradient / Hessian, by least squares weighted by the Hessian.

    CatBoost's custom objectives see blocks of rows, without their indices or their times.
    """
    import catboost

    labels, scores = np.asarray(pool.get_label(), np.float32), np.zeros(pool.num_row())
    max_leaf = native["learning_rate"] * objective.max_delta_step or np.inf
    rng = np.random.default_rng(native["random_seed"])
    for round_index in range(native["iterations"]):
        seed = int(rng.integers(2**31))
        gradient, hessian = objective.compute_derivatives(scores, round_index)
        hessian = np.maximum(hessian, MIN_HESSIAN)
        pool.set_weight(hessian)
        pool.set_baseline((labels + gradient / hessian)[:, None])  # Its labels are read-only.
        one_round = {"loss_function": "RMSE", "iterations": 1, "random_seed": seed}
        booster = catboost.CatBoost(native | one_round).fit(pool)
        (tree,) = read_catboost_trees(booster)
        leaves = tree.leaves.clip(-max_leaf, max_leaf)
        leaf_indices = booster.calc_leaf_indexes(pool, thread_count=native["thread_count"])
        scores += leaves[leaf_indices[:, 0], 0]
        yield tree._replace(leaves=leaves)
