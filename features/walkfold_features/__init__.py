"""Feature expressions and the engine that computes them, in bulk and tick by tick.

The names load on first use, so that importing only `errors` does not import numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from walkfold_features.errors import WalkfoldError

if TYPE_CHECKING:
    from walkfold_features.check import CheckReport, check_features
    from walkfold_features.expr import (
        Expr,
        by_asset,
        calendar,
        col,
        horizon,
        lit,
        max_horizontal,
        mean_horizontal,
        min_horizontal,
        step_number,
        sum_horizontal,
        table_col,
        time_since_last_row,
        time_value,
        when,
    )
    from walkfold_features.expr.decorators import FEATURE_SETS, feature_set, operator
    from walkfold_features.features import FeatureSet, Stream
    from walkfold_features.frames.conversion import Keys, Tick
    from walkfold_features.ops import OPERATORS
    from walkfold_features.windows import Steps

_NAMES_BY_MODULE = {
    "check": ("CheckReport", "check_features"),
    "errors": ("WalkfoldError",),
    "expr": (
        *("Expr", "by_asset", "calendar", "col", "lit", "step_number", "table_col", "when"),
        *("max_horizontal", "mean_horizontal", "min_horizontal", "sum_horizontal"),
        *("horizon", "time_since_last_row", "time_value"),
    ),
    "expr.decorators": ("feature_set", "operator"),
    "features": ("FEATURE_SETS", "FeatureSet", "Stream"),  # It also registers the built-in sets.
    "frames.conversion": ("Keys", "Tick"),
    "ops": ("OPERATORS",),
    "windows": ("Steps",),
}

if not TYPE_CHECKING:
    _MODULE_BY_NAME = {name: key for key, names in _NAMES_BY_MODULE.items() for name in names}
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_MODULE_BY_NAME[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return __all__
