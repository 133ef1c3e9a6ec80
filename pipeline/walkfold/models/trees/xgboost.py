"""XGBoost, with defaults for noisy targets."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, ClassVar

import numpy as np

from walkfold.models.base import Dimension, ParamBounds, Params, Range, model, validate_params
from walkfold.models.trees.boosting import (
    COMMON_PARAM_CONSTRAINTS,
    FRACTION_BOUNDS,
    BoosterDataset,
    BoosterResult,
    Boosting,
    append_asset_column,
)
from walkfold.models.trees.forest import read_xgboost
from walkfold_features import WalkfoldError

PARAM_CONSTRAINTS: dict[str, Any] = {
    **COMMON_PARAM_CONSTRAINTS,
    "objective": (
        "reg:squarederror",
        "reg:absoluteerror",
        "reg:pseudohubererror",
        "reg:quantileerror",
    ),
    "learning_rate": ParamBounds(1e-6, 10),
    "max_depth": ParamBounds(0, 64, is_integer=True),
    "colsample_bytree": FRACTION_BOUNDS,
    "subsample": FRACTION_BOUNDS,
    "max_bin": ParamBounds(2, 65_535, is_integer=True),
    "quantile_alpha": ParamBounds(0, 1),
}
NATIVE_PARAMS = (
    *("colsample_bylevel", "colsample_bynode", "device", "gamma", "grow_policy", "huber_slope"),
    *("max_cat_threshold", "max_cat_to_onehot", "max_delta_step"),
    *("max_leaves", "min_child_weight", "monotone_constraints", "reg_alpha", "reg_lambda"),
    *("sampling_method", "scale_pos_weight"),
)
PARAM_ALIASES = {
    "n_estimators": "trees",
    "num_boost_round": "trees",
    "eta": "learning_rate",
    "alpha": "reg_alpha",
    "lambda": "reg_lambda",
    "min_split_loss": "gamma",
}


@model("xgboost")
class XGBoost(Boosting):
    max_native_categories = 64  # It cannot scale down the gain of a split on many categories.
    defaults: ClassVar[Params] = {
        "trees": 100,
        "learning_rate": 0.04,
        "max_depth": 3,
        "leaf_share": 0.01,
        "l2_share": 0.01,
        "colsample_bytree": 0.4,
        "subsample": 1.0,
        "use_asset": True,
        "max_bin": 64,
    }
    starting_points: ClassVar[Sequence[Params]] = (
        {"learning_rate": 0.1, "max_depth": 6, "leaf_share": 0.001, "l2_share": 1e-4}
        | {"colsample_bytree": 0.9},
        {"leaf_share": 0.03, "l2_share": 0.1, "use_asset": False},
    )
    space: ClassVar[Mapping[str, Dimension]] = {
        "trees": Range(60, 400, log=True),
        "learning_rate": Range(0.01, 0.25, log=True),
        "max_depth": Range(2, 8),
        "leaf_share": Range(1e-4, 0.1, log=True),
        "l2_share": Range(1e-5, 1.0, log=True),
        "colsample_bytree": Range(0.2, 1.0),
        "subsample": Range(0.2, 1.0),
        "use_asset": (True, False),
    }
    binning_params = ("max_bin", "use_asset")

    def check(self, params: Params) -> None:
        for name in params.keys() & PARAM_ALIASES.keys():
            canonical = PARAM_ALIASES[name]
            raise WalkfoldError(f"XGBoost's {name} is named {canonical!r} here. Rename it.")
        if "objective" in params and self.task.classes:
            raise WalkfoldError("XGBoost's objective cannot be set for classes. Remove it.")
        validate_params(self.name, params, PARAM_CONSTRAINTS, NATIVE_PARAMS)

    def get_library_error_type(self) -> type[Exception]:
        from xgboost.core import XGBoostError

        return XGBoostError

    def bin_dataset(self, data: BoosterDataset, settings: Params) -> Any:
        import xgboost

        panel = data.sample.panel
        types = ["c" if name in panel.categorical else "q" for name in panel.names]
        types += ["c"] * settings["use_asset"]

        class Batches(xgboost.DataIter):
            def reset(self) -> None:
                self.chunks = data.sample.chunks()

            def next(self, input_data: Callable[..., None]) -> bool:
                if (chunk := next(self.chunks, None)) is not None:
                    matrix = np.ascontiguousarray(append_asset_column(chunk)[:, : len(types)])
                    target, weight = data.get_targets(chunk), data.get_weights(chunk)
                    input_data(data=matrix, feature_types=types, label=target, weight=weight)
                return chunk is not None

        batches = Batches()
        batches.reset()
        return xgboost.QuantileDMatrix(
            batches, max_bin=settings["max_bin"], nthread=self.task.threads, enable_categorical=True
        )

    def train_booster(self, data: BoosterDataset, params: Params, seed: int) -> BoosterResult:
        import xgboost

        binned = self.get_binned_dataset(data, params)
        native = self.build_native_params(data, params, seed)
        objective, round_indices = self.build_objective(data, params), count()
        base = np.zeros(1) if objective else self.compute_base_score(data)
        binned.set_base_margin(np.tile(base, (len(data.sample), 1)))
        if objective:
            booster = xgboost.train(
                {"max_delta_step": objective.max_delta_step} | native,
                binned,
                params["trees"],
                obj=lambda scores, _: objective.compute_derivatives(scores, next(round_indices)),
            )
        else:
            booster = xgboost.train(native, binned, params["trees"])
        rounds = np.repeat(1 + np.arange(params["trees"]), self.output_count)
        forest = read_xgboost(booster.save_raw("json"), params["use_asset"])
        return BoosterResult(forest, base, rounds, objective)

    def build_native_params(self, data: BoosterDataset, params: Params, seed: int) -> Params:
        """Return XGBoost's parameters. Explicit native ones override the derived values."""
        objectives = {0: "reg:squarederror", 2: "binary:logistic"}
        hessian = self.compute_mean_hessian(data, softmax_factor=2)
        native = {
            "objective": objectives.get(self.task.classes, "multi:softprob"),
            "num_class": self.output_count if self.output_count > 1 else 0,
            "seed": seed % 2**31,
            "nthread": self.task.threads,
            "max_cat_to_onehot": 4,  # Its default differs between releases.
            "min_child_weight": data.compute_min_leaf_rows(params) * hessian,
            "reg_lambda": params["l2_share"] * len(data.sample) * hessian,
        } | {name: value for name, value in params.items() if name not in COMMON_PARAM_CONSTRAINTS}
        if isinstance(native.get("monotone_constraints"), list):  # As TOML gives it.
            native["monotone_constraints"] = tuple(native["monotone_constraints"])
        return native
