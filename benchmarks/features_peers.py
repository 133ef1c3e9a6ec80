"""Baseline implementations of feature sets in polars and KunQuant."""

import operator
from collections.abc import Callable, Mapping

import numpy as np
import polars as pl

from walkfold_features import Expr
from walkfold_features.expr.node import walk_graph

Translation = Callable[..., pl.Expr]
WINDOWS = (15, 60, 240)


def _build_row_index() -> pl.Expr:
    return pl.int_range(pl.len()).cast(pl.Float64)


def _build_slope(x: pl.Expr, window: int) -> pl.Expr:
    return pl.rolling_cov(x, _build_row_index(), window_size=window) / (window * (window + 1) / 12)


def _build_linear_mean(x: pl.Expr, window: int) -> pl.Expr:
    return x.rolling_mean(window) + _build_slope(x, window) * ((window - 1) / 6)


def _build_ewm_cov(x: pl.Expr, y: pl.Expr, decay: float, **_: object) -> pl.Expr:
    if not x.meta.eq(y):
        raise KeyError("polars has an exponentially weighted variance, but no covariance")
    return x.ewm_var(alpha=1 - decay)


def _translate_method(name: str) -> Translation:
    return lambda x, *others, window=None, **_: getattr(x, name)(*others, *filter(None, [window]))


def _translate_comparison(compare: Translation) -> Translation:
    return lambda x, y: compare(x, y).cast(pl.Float64)


def _translate_formula(formula: Translation) -> Translation:
    return lambda *inputs, window, **_: formula(*inputs, window)


SAME_METHOD = """
    abs sign sqrt log log1p exp fill_null clip shift diff pct_change cum_sum cum_prod cum_min
    cum_max cum_count rolling_sum rolling_mean rolling_std rolling_var rolling_min rolling_max
    rolling_rank rolling_skew rolling_kurtosis
"""
FORMULAS: dict[str, Translation] = {
    "rolling_cov": lambda x, y, n: pl.rolling_cov(x, y, window_size=n),
    "rolling_corr": lambda x, y, n: pl.rolling_corr(x, y, window_size=n),
    "rolling_beta": lambda x, y, n: pl.rolling_cov(x, y, window_size=n) / y.rolling_var(n),
    "rolling_zscore": lambda x, n: (x - x.rolling_mean(n)) / x.rolling_std(n),
    "rolling_weighted_mean": lambda x, w, n: (x * w).rolling_sum(n) / w.rolling_sum(n),
    "rolling_linear_mean": _build_linear_mean,
    "rolling_slope": _build_slope,
    "rolling_rsquare": lambda x, n: pl.rolling_corr(x, _build_row_index(), window_size=n) ** 2,
    "rolling_residual": lambda x, n: x - x.rolling_mean(n) - _build_slope(x, n) * ((n - 1) / 2),
}
POLARS_TRANSLATIONS: dict[str, Translation] = {
    **{name: _translate_method(name) for name in SAME_METHOD.split()},
    **{name: _translate_formula(formula) for name, formula in FORMULAS.items()},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")},
    **{name: _translate_comparison(getattr(operator, name)) for name in ("lt", "le", "eq", "ne")},
    **{f"cs_{name}": _translate_method(name) for name in ("sum", "mean", "std", "min", "max")},
    "when": lambda test, a, b: pl.when(test != 0).then(a).otherwise(b),
    "col": pl.col,
    "lit": pl.lit,
    "missing": lambda: pl.lit(None, pl.Float64),
    "min_horizontal": pl.min_horizontal,
    "max_horizontal": pl.max_horizontal,
    "rolling_quantile": lambda x, window, quantile, **_: x.rolling_quantile(
        quantile, "linear", window
    ),
    "ewm_mean": lambda x, decay, **_: x.ewm_mean(alpha=1 - decay),
    "ewm_cov": _build_ewm_cov,
    "forward_fill": lambda x, **_: x.forward_fill(),
    "cs_rank": lambda x: x.rank() / x.count(),
    "cs_weighted_mean": lambda x, w: (x * w).sum() / w.sum(),
}


def is_supported_by_polars(expression: Expr) -> bool:
    """polars has no rolling arg-min or arg-max, and emulating them would only slow it down."""
    return all(node.operator.name in POLARS_TRANSLATIONS for node in walk_graph([expression]))


def translate_to_polars(
    features: Mapping[str, Expr], time: str, asset: str
) -> Callable[[pl.DataFrame], pl.DataFrame]:
    """Return a function that runs one layered lazy query, computing shared windows once."""
    translated: dict[str, pl.Expr] = {}
    depths: dict[str, int] = {}
    layers: dict[int, dict[str, pl.Expr]] = {}
    for node in walk_graph(features.values()):
        inputs, arguments = [translated[each.digest] for each in node.inputs], node.arguments
        translate = POLARS_TRANSLATIONS[node.operator.name]
        expression = translate(*inputs, **arguments) if inputs else translate(*arguments.values())
        depth = max((depths[each.digest] for each in node.inputs), default=0)
        if node.operator.scope != "row":
            over = asset if node.operator.scope == "series" else time
            layers.setdefault(depth, {})[node.digest] = expression.over(over)
            expression, depth = pl.col(node.digest), depth + 1
        translated[node.digest], depths[node.digest] = expression, depth

    def compute_features(frame: pl.DataFrame) -> pl.DataFrame:
        query = frame.lazy()
        for depth in sorted(layers):
            query = query.with_columns(**layers[depth])
        return query.select(
            **{name: translated[e.digest] for name, e in features.items()}
        ).collect()

    return compute_features


def compute_notebook_polars(frame: pl.DataFrame, asset: str = "asset") -> pl.DataFrame:
    close, columns = pl.col("Close"), {}
    for rows in WINDOWS:
        columns[f"sma{rows}"] = close.rolling_mean(rows).over(asset) / close - 1
        columns[f"return{rows}"] = close / close.shift(rows).over(asset) - 1
    return frame.select(**columns)


def compile_notebook_kunquant(threads: int) -> Callable[..., pl.DataFrame] | None:
    """KunQuant takes a [time, asset] grid. `is_grid` promises that the rows already are one, so
    that their keys need not be read. Even without it, a gap would give KunQuant wrong windows."""
    try:
        from KunQuant.Driver import KunCompilerConfig
        from KunQuant.jit import cfake
        from KunQuant.Op import Builder, Input, Output
        from KunQuant.ops import BackRef, WindowedAvg
        from KunQuant.runner import KunRunner
        from KunQuant.Stage import Function
    except ImportError:
        return None
    builder = Builder()
    with builder:
        close = Input("Close")
        for rows in WINDOWS:
            Output(WindowedAvg(close, rows) / close - 1, f"sma{rows}")
            Output(close / BackRef(close, rows) - 1, f"return{rows}")
    layout = {"input_layout": "TS", "output_layout": "TS", "allow_unaligned": True}
    config = KunCompilerConfig(dtype="double", options={"no_fast_stat": True}, **layout)
    library = cfake.compileit(
        [("six", Function(builder.ops), config)], "six", cfake.CppCompilerConfig()
    )
    executor = KunRunner.createMultiThreadExecutor(threads)

    def compute_features(frame: pl.DataFrame, is_grid: bool) -> pl.DataFrame:
        closes, cells = frame["Close"].to_numpy(), slice(None)
        if is_grid:
            grid = closes.reshape(-1, frame["time"].search_sorted(frame["time"][0], "right"))
        else:
            steps, assets = frame["time"].rle_id(), frame["asset"]
            grid = np.full((steps[-1] + 1, assets.max() + 1), np.nan)
            cells = (steps * grid.shape[1] + assets).to_numpy()
            grid.ravel()[cells] = closes
        out = KunRunner.runGraph(executor, library.getModule("six"), {"Close": grid}, 0, len(grid))
        return pl.DataFrame({name: np.ravel(values)[cells] for name, values in out.items()})

    return compute_features


def check_agreement(actual: pl.DataFrame, expected: pl.DataFrame) -> None:
    """Allow 1% of values to differ, since the baselines' running sums lose precision."""
    for name in actual.columns:
        a, b = (each[name].cast(pl.Float64).to_numpy()[-50_000:] for each in (actual, expected))
        is_close = np.isclose(a, b, rtol=1e-3, atol=1e-4 * np.nanstd(a), equal_nan=True)
        if is_close.mean() < 0.99:
            raise AssertionError(
                f"the implementations differ on {1 - is_close.mean():.1%} of {name}"
            )
