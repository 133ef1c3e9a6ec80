"""LightGBM, with defaults for noisy targets."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import numpy as np

from walkfold.models.base import Dimension, ParamBounds, Params, Range, model, validate_params
from walkfold.models.scaling import subsample_rows
from walkfold.models.trees.boosting import (
    COMMON_PARAM_CONSTRAINTS,
    FRACTION_BOUNDS,
    BoosterDataset,
    BoosterResult,
    Boosting,
    ScreeningImportance,
    append_asset_column,
    pad_list,
)
from walkfold.models.trees.forest import read_lightgbm
from walkfold.models.trees.objective import Objective
from walkfold_features import WalkfoldError

BINNING_ROWS = 30_000
COARSE_BIN_COUNT, COARSE_BINNING_ROWS = 32, 8000
"""Half the usual bin count needs only a quarter of the rows for equally accurate edges."""
BATCH_ROWS = 1 << 16
UNPENALIZED_CATEGORY_COUNT = 8
"""On pure noise, splitting this many categories gains as much as splitting a numeric feature.
The gain grows with their number, so it is scaled down to match."""

PARAM_CONSTRAINTS: dict[str, Any] = {
    **COMMON_PARAM_CONSTRAINTS,
    "boosting": ("gbdt", "goss"),
    "objective": ("l2", "l1", "huber", "fair", "quantile"),
    "learning_rate": ParamBounds(1e-6, 10),
    "num_leaves": ParamBounds(2, 131_072, is_integer=True),
    "feature_fraction": FRACTION_BOUNDS,
    "bagging_fraction": FRACTION_BOUNDS,
    "max_bin": ParamBounds(2, 65_535, is_integer=True),
    "screen": ParamBounds(0, 1),
    "path_smooth": ParamBounds(0),
}
MIN_INCREMENTAL_LEAVES = 1500
"""Training a smaller forest takes less time than parsing and scoring it in stages."""
SCREENING_PARAMS = {
    "learning_rate": 0.15,
    "num_leaves": 12,
    "leaf_share": 0.005,
    "feature_fraction": 1.0,
}
SCREENING_TREES, MAX_SCREENING_STAGES = 40, 4
# These are derived from the task, have no effect, or produce trees that the scorer cannot read.
RESERVED_PARAMS = {
    *("categorical_feature", "data_sample_strategy", "early_stopping_round", "linear_tree"),
    *("num_class", "num_threads", "reg_sqrt", "seed", "sigmoid", "zero_as_missing"),
    *("feature_pre_filter", "force_col_wise", "force_row_wise"),
    *("bin_construct_sample_cnt", "ignore_column", "label_column", "weight_column"),
}


@model("lightgbm")
class LightGBM(Boosting):
    max_native_categories = 1024
    defaults: ClassVar[Params] = {
        "trees": 100,
        "learning_rate": 0.04,
        "num_leaves": 8,
        "leaf_share": 0.01,
        "l2_share": 0.01,
        "feature_fraction": 0.4,
        "bagging_fraction": 1.0,
        "boosting": "gbdt",
        "extra_trees": False,
        "use_asset": True,
        "screen": 0.0,
        "path_smooth": 0,
        "max_bin": 63,
    }
    # For a simple noisy signal, a complex signal, a weak signal spread over all features, and
    # many correlated features with enough rows for more boosting rounds.
    starting_points: ClassVar[Sequence[Params]] = (
        {"trees": 200, "learning_rate": 0.15, "num_leaves": 8, "leaf_share": 0.002, "max_bin": 255}
        | {"l2_share": 0.001, "feature_fraction": 1.0, "screen": 0.45, "path_smooth": 3000}
        | {"use_asset": False},
        {"trees": 360, "learning_rate": 0.12, "num_leaves": 54, "leaf_share": 1.5e-4}
        | {"l2_share": 1e-4, "feature_fraction": 1.0, "screen": 0.2, "path_smooth": 30}
        | {"use_asset": False, "max_bin": 255},
        {"leaf_share": 0.03, "l2_share": 0.1, "extra_trees": True, "use_asset": False},
        {"trees": 200, "learning_rate": 0.08, "feature_fraction": 0.2, "bagging_fraction": 0.5}
        | {"use_asset": False},
    )
    space: ClassVar[Mapping[str, Dimension]] = {
        "trees": Range(60, 500, log=True),
        "learning_rate": Range(0.01, 0.25, log=True),
        "num_leaves": Range(3, 64, log=True),
        "leaf_share": Range(1e-4, 0.1, log=True),
        "l2_share": Range(1e-5, 1.0, log=True),
        "feature_fraction": Range(0.2, 1.0),
        "bagging_fraction": Range(0.2, 1.0),
        "boosting": ("gbdt", "goss"),
        "extra_trees": (False, True),
        "use_asset": (True, False),
        "screen": Range(0.0, 0.5),
        # In rows, so its effect fades with more data and trees tuned on a fold suit the final fit.
        "path_smooth": (0, 30, 300, 3000),
        "max_bin": (63, 255),
    }
    # LightGBM sets each leaf to a quantile of its errors, which is more accurate than gradients.
    native_losses = ("l2", "log", "l1", "quantile")
    binning_params = (
        *("max_bin", "max_bin_by_feature", "min_data_in_bin", "forcedbins_filename"),
        *("use_missing", "excluded_columns"),
    )

    def check(self, params: Params) -> None:
        for name in params:
            canonical = _get_canonical_names().get(name, name)
            if canonical in RESERVED_PARAMS or (canonical == "objective" and self.task.classes):
                raise WalkfoldError(f"LightGBM's {name} cannot be set here. Remove it.")
            if canonical != name and canonical in PARAM_CONSTRAINTS | self.defaults:
                raise WalkfoldError(f"LightGBM's {name} is named {canonical!r} here. Rename it.")
        validate_params(self.name, params, PARAM_CONSTRAINTS, _get_canonical_names())

    def get_library_error_type(self) -> type[Exception]:
        from lightgbm.basic import LightGBMError

        return LightGBMError

    def bin_dataset(self, data: BoosterDataset, settings: Params) -> Any:
        import lightgbm

        sample = data.sample

        class Batches(lightgbm.Sequence):
            batch_size = BATCH_ROWS

            def __getitem__(self, index: Any) -> np.ndarray:
                return append_asset_column(sample[index])

            def __len__(self) -> int:
                return len(sample)

        native, asset = dict(settings), len(sample.panel.names)
        excluded = native.pop("excluded_columns", [])
        if "max_bin_by_feature" in native:
            bin_counts = pad_list(native["max_bin_by_feature"], asset + 1, native["max_bin"])
            native["max_bin_by_feature"] = bin_counts
        categorical = [*sample.panel.categorical_columns, asset]
        shared: Params = {
            "params": native | _get_run_params(self.task.threads) | {"feature_pre_filter": False},
            "categorical_feature": [column for column in categorical if column not in excluded],
        }
        is_coarse = max(native.get("max_bin_by_feature", [native["max_bin"]])) <= COARSE_BIN_COUNT
        # A column that is constant where the edges are found is neither stored nor searched.
        row_count = COARSE_BINNING_ROWS if is_coarse else BINNING_ROWS
        subsample = append_asset_column(subsample_rows(sample, row_count))
        subsample[:, excluded] = 0
        target, weights = data.get_targets(sample), data.get_weights(sample)
        if len(subsample) == len(sample):
            return lightgbm.Dataset(subsample, target, weight=weights, **shared).construct()
        edges = lightgbm.Dataset(subsample, **shared)
        return lightgbm.Dataset(Batches(), target, edges, weights, **shared).construct()

    def train_booster(self, data: BoosterDataset, params: Params, seed: int) -> BoosterResult:
        return next(self.grow_in_stages(data, params, seed, [params["trees"]]))

    def has_incremental_path(self, params: Params) -> bool:
        params = self.defaults | params
        return params["trees"] * params["num_leaves"] >= MIN_INCREMENTAL_LEAVES

    def grow_in_stages(
        self, data: BoosterDataset, params: Params, seed: int, stage_ends: Sequence[int]
    ) -> Iterator[BoosterResult]:
        objective = self.build_objective(data, params)
        screening = self._screen_features(data, params["screen"])
        binned = self.get_binned_dataset(data, params | screening)
        booster = _create_booster(self.build_native_params(data, params, seed), binned, objective)
        tree_counts = [0]
        for stage_end in stage_ends:
            while len(tree_counts) <= stage_end:
                _grow_round(booster, objective, len(tree_counts) - 1)
                tree_counts.append(booster.num_trees())
            rounds = np.repeat(np.arange(1, len(tree_counts)), np.diff(tree_counts))
            forest = read_lightgbm(booster.model_to_string())
            yield BoosterResult(forest, np.zeros(self.output_count), rounds, objective)

    def _screen_features(self, data: BoosterDataset, screen: float) -> Params:
        if not screen:
            return {}
        data.importance = data.importance or self._compute_importance(data)
        excluded = data.importance.find_unimportant_columns(screen)
        return {"excluded_columns": excluded} if excluded else {}

    def _compute_importance(self, data: BoosterDataset) -> ScreeningImportance:
        params = self.defaults | SCREENING_PARAMS
        native = self.build_native_params(data, params, 0)
        objective = self.build_objective(data, params)
        booster = _create_booster(native, self.get_binned_dataset(data, params), objective)
        for stage in range(MAX_SCREENING_STAGES):
            for index in range(SCREENING_TREES):
                _grow_round(booster, objective, stage * SCREENING_TREES + index)
            importance = ScreeningImportance(
                booster.feature_importance("gain"), booster.feature_importance("split")
            )
            if not importance.has_unexplored_features:
                break
        return importance

    def build_native_params(self, data: BoosterDataset, params: Params, seed: int) -> Params:
        """Return LightGBM's parameters. Explicit native ones override the derived values."""
        row_count, feature_count = len(data.sample), len(data.sample.panel.names)
        objective = {0: self.task.loss_name, 2: "binary"}.get(self.task.classes, "multiclass")
        softmax_factor = self.output_count / max(1, self.output_count - 1)
        hessian = self.compute_mean_hessian(data, softmax_factor)
        native = {
            "objective": objective,
            "num_class": self.output_count,
            "metric": "none",
            "seed": seed % 2**31,
            "min_data_in_leaf": data.compute_min_leaf_rows(params),
            "lambda_l2": params["l2_share"] * row_count * hessian,
            "min_data_per_group": data.compute_min_leaf_rows(params),
            "cat_l2": max(10, params["leaf_share"] * row_count * hessian),
            "bagging_freq": 4,  # Resampling costs about as much as growing a small tree.
            "feature_pre_filter": False,
            "force_col_wise": True,
        }
        if objective == "quantile":
            native["alpha"] = self.task.quantile
        wrapper_params = {*COMMON_PARAM_CONSTRAINTS, "screen"}
        native |= {
            _get_canonical_names()[k]: v for k, v in params.items() if k not in wrapper_params
        }
        gains = [*pad_list(native.get("feature_contri", []), feature_count, 1), params["use_asset"]]
        for column, count in (data.category_counts | {feature_count: data.asset_count}).items():
            gains[column] *= min(1, UNPENALIZED_CATEGORY_COUNT / count)
        native["feature_contri"] = gains
        if "monotone_constraints" in native:
            native["monotone_constraints"] = pad_list(native["monotone_constraints"], len(gains), 0)
        if native.pop("boosting") == "gbdt":
            return _get_run_params(self.task.threads) | native
        # GOSS replaces bagging. Its sampling depends on the thread count, so it uses one thread.
        native |= {"data_sample_strategy": "goss", "bagging_fraction": 1}
        return _get_run_params(1) | native


def _create_booster(native: Params, binned: Any, objective: Objective | None) -> Any:
    import lightgbm

    if objective:
        native = {"max_delta_step": objective.max_delta_step} | native | {"objective": "none"}
    return lightgbm.Booster(native, binned)


def _grow_round(booster: Any, objective: Objective | None, round_index: int) -> None:
    if objective:
        booster.update(fobj=lambda scores, _: objective.compute_derivatives(scores, round_index))
    else:
        booster.update()


@cache
def _get_canonical_names() -> dict[str, str]:
    """Return a mapping from each alias of a native parameter to its canonical name."""
    from lightgbm.basic import _ConfigAliases

    aliases = _ConfigAliases._get_all_param_aliases()
    names = {alias: canonical for canonical, alias_list in aliases.items() for alias in alias_list}
    return names | dict.fromkeys(aliases["num_iterations"], "trees")


def _get_run_params(thread_count: int) -> Params:
    return {"num_threads": thread_count, "deterministic": True, "verbosity": -1}
