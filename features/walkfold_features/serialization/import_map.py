"""Resolves the imports of stored user code, which name modules as its release laid them out.

Stored source is never edited, because node digests and run identities are hashes of it.
"""

import builtins
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from walkfold_features.registry import BUILTIN_PACKAGES

MOVED_MODULES = {
    "walkfold.competitions.api": "walkfold.competitions.config",
    "walkfold.competitions.data": "walkfold.competitions.config",
    "walkfold.competitions.translation": "walkfold.competitions.frame_hooks",
    "walkfold.competitions.wide": "walkfold.competitions.frame_hooks",
    "walkfold.metrics.classes": "walkfold.metrics.classification",
    "walkfold.metrics.competition": "walkfold.metrics.sharpe",
    "walkfold.metrics.correlation": "walkfold.metrics.regression",
    "walkfold.metrics.errors": "walkfold.metrics.regression",
    "walkfold.models.checks": "walkfold.models.base",
    "walkfold.models.compiling": "walkfold.core.jit",
    "walkfold.models.echo": "walkfold.models.esn",
    "walkfold.models.echo.network": "walkfold.models.esn",
    "walkfold.models.networks.kinds": "walkfold.models.networks.models",
    "walkfold.models.numerics": "walkfold.core.numerics",
    "walkfold.models.ramps.kind": "walkfold.models.ramps",
    "walkfold.models.ridge": "walkfold.models.linear",
    "walkfold.models.sample": "walkfold.core.training_set",
    "walkfold.models.space": "walkfold.models.base",
    "walkfold.models.steps": "walkfold.core.cross_section",
    "walkfold.targets": "walkfold.core.target",
    "walkfold_features.archive": "walkfold_features.serialization.archive",
    "walkfold_features.catalogue": "walkfold_features.expr.decorators",
    "walkfold_features.expr.custom": "walkfold_features.expr.decorators",
    "walkfold_features.keys": "walkfold_features.frames.conversion",
    "walkfold_features.sets.alpha158": "walkfold_features.sets.price",
    "walkfold_features.sets.default": "walkfold_features.sets.price",
    "walkfold_features.sets.notebook": "walkfold_features.sets.price",
    "walkfold_features.stream": "walkfold_features.features",
}
RENAMED = {
    "Api": "ApiConfig",
    "Data": "DataConfig",
    "Design": "DesignMatrix",
    "FittedEcho": "FittedEchoStateNetwork",
    "Limits": "ParamBounds",
    "Linear": "FittedLinear",
    "Sample": "TrainingSet",
    "Table": "SideTableConfig",
    "alpha158": "build_alpha158_features",
    "as_times": "to_int64_times",
    "bars": "build_bar_features",
    "batches": "iter_input_batches",
    "check_params": "validate_params",
    "checked_window": "normalize_window",
    "default": "build_default_features",
    "demeaned": "demean_per_step",
    "g_research": "build_g_research_features",
    "gather": "gather_rows",
    "inlined": "jit_inline",
    "is_dated": "is_datetime_like",
    "label_units": "compute_target_moments",
    "lengthen": "unpivot_to_long",
    "load": "load_archive",
    "nanoseconds": "to_nanoseconds",
    "normalised": "normalize_rows",
    "notebook": "build_notebook_features",
    "one_blas_thread": "limit_blas_threads",
    "parse_moments": "parse_datetimes",
    "penalty_path": "predict_penalty_path",
    "plain_id": "normalize_asset_id",
    "preset_names": "list_presets",
    "preset_settings": "load_preset",
    "ranks": "rank_per_step",
    "ratio": "compute_ratio",
    "recognise": "detect_preset",
    "regression": "build_regression",
    "representative": "subsample_rows",
    "row_count": "get_max_row_count",
    "save": "save_archive",
    "standardised": "standardize_value",
    "step_bounds": "find_step_bounds",
    "step_rows": "get_step_rows",
    "stopping_split": "split_for_early_stopping",
    "suggest": "suggest_name",
    "summing": "jit_fastmath",
    "typical": "estimate_median",
    "unit_labels": "standardize_target",
    "unscaled": "build_identity_scaling",
    "widen": "pivot_to_wide",
    "within_steps": "apply_per_step",
}


def get_current_module(module_name: str) -> str:
    return MOVED_MODULES.get(module_name, module_name)


def resolve_name(module_name: str, name: str) -> Any:
    """Return what `from module_name import name` gave in the release that stored the code."""
    if f"{module_name}.{name}" in MOVED_MODULES:
        return _ModuleAlias(f"{module_name}.{name}")
    module = import_module(get_current_module(module_name))
    if name not in vars(module) and RENAMED.get(name) in vars(module):
        name = RENAMED[name]
    return getattr(module, name)


class _ModuleAlias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        value = resolve_name(self.__name__, name)
        is_package = isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}"
        return _ModuleAlias(value.__name__) if is_package else value


def _import_alias(name: str, *scopes: Any, **options: Any) -> Any:
    package = name.partition(".")[0]
    if package not in BUILTIN_PACKAGES:
        return __import__(name, *scopes, **options)
    import_module(get_current_module(name))
    has_fromlist = len(scopes) > 2 and scopes[2]
    return _ModuleAlias(name if has_fromlist else package)


def mark_as_stored(module: ModuleType, source: str) -> None:
    """Route the imports of `module`, which is about to execute `source`, through this map."""
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_alias}
    vars(module)["__stored_source__"] = source


def get_stored_source(definition: Any) -> str | None:
    return getattr(sys.modules.get(definition.__module__), "__stored_source__", None)
