"""Price feature sets: default, bars, g-research, notebook and qlib's Alpha158.

The first three normalize returns by their recent magnitude, so that one model fits all assets and
volatility regimes. Their averages are exponential, so the state size is independent of the span.
`notebook` has the six features of the best-known public G-Research notebook.
"""

from walkfold_features.expr import Expr, col, step_number, when
from walkfold_features.expr.decorators import feature_set
from walkfold_features.sets.indicators import lower_shadow, upper_shadow

SPANS = (5, 15, 60, 240, 1000)
SHORT_SPAN = 240
LONG_SPAN = 3000
VOLATILITY_SPAN = 720
"""The span of the volatility that scales targets: it tracks regimes but smooths spikes."""
MAX_SCALED_RETURN = 4
MAX_WINDOW_RETURN = 6

ALPHA158_WINDOWS = (5, 10, 20, 30, 60)
EPSILON = 1e-12
"""The constant that the published formulas add to a denominator that may be zero."""


class _Returns:
    def __init__(self, close: str, weight: str | None) -> None:
        self.weight = col(weight) if weight else None
        self.raw = col(close).log().diff(1)
        self.market = self.raw.cs_mean(self.weight)
        self.relative = self.raw - self.market


@feature_set("default")
def build_default_features(close: str = "Close", weight: str | None = None) -> dict[str, Expr]:
    """Trends of the asset against the market, and of the market, with the state of volatility."""
    returns = _Returns(close, weight)
    raw, market, relative = returns.raw, returns.market, returns.relative
    beta = _smooth_ewm(raw * market, LONG_SPAN) / _smooth_ewm(market * market, LONG_SPAN)
    series = {"relative": relative, "residual": raw - beta * market, "market": market}
    trends = {
        f"{name}_{span}": _compute_trend(_normalize_returns(values), span)
        for name, values in series.items()
        for span in SPANS
    }
    size = raw.abs()
    return trends | {
        "beta": beta,
        "volatility": _smooth_ewm(size, VOLATILITY_SPAN),
        "volatility_burst": (_smooth_ewm(size, 30) / _smooth_ewm(size, SHORT_SPAN)).log(),
        "volatility_level": (_smooth_ewm(size, SHORT_SPAN) / _smooth_ewm(size, LONG_SPAN)).log(),
    }


@feature_set("bars")
def build_bar_features(
    close: str = "Close",
    high: str = "High",
    low: str = "Low",
    volume: str = "Volume",
    weight: str | None = None,
) -> dict[str, Expr]:
    """Signs of order flow: where in its range each bar closes, and moves weighted by volume."""
    returns = _Returns(close, weight)
    close_offset = (2 * col(close) - col(high) - col(low)) / col(close)
    pressure = _normalize_returns(close_offset).cs_demean(returns.weight)
    activity = (col(volume) / _smooth_ewm(col(volume), 2 * SHORT_SPAN)).clip(0, 10)
    flow = _normalize_returns(returns.relative) * activity.log1p()
    return {
        **{f"pressure_{span}": _compute_trend(pressure, span) for span in (3, 15, 60)},
        **{f"flow_{span}": _compute_trend(flow, span) for span in (15, 60)},
        "activity": _smooth_ewm(activity, 15).log1p(),
    }


@feature_set("g-research")
def build_g_research_features(beta_window: int = 3750) -> dict[str, Expr]:
    """The default and bar features, two scaled returns, and the regime of G-Research's target.

    For `beta_window` steps after an asset misses a step, its target is the plain return, with
    the market left in. `volatility` is that of whichever return the target then holds.
    """
    step = step_number()
    last_gap = when(step.diff(1).fill_null(0) != 1).then(step).forward_fill()
    hedged = step - last_gap >= beta_window
    returns, features = _Returns("Close", "Weight"), build_default_features(weight="Weight")
    relative_volatility = _smooth_ewm(returns.relative.abs(), VOLATILITY_SPAN)
    volatility = when(hedged).then(relative_volatility).otherwise(features["volatility"])
    features |= build_bar_features(weight="Weight")
    for rows in (15, 60):
        scaled_return = col("Close").pct_change(rows) / volatility / rows**0.5
        features[f"scaled_return_{rows}"] = scaled_return.clip(
            -MAX_WINDOW_RETURN, MAX_WINDOW_RETURN
        )
    return features | {"volatility": volatility, "hedged": hedged}


@feature_set("notebook")
def build_notebook_features(close: str = "Close") -> dict[str, Expr]:
    """The moving average relative to the close, and the return, over 15, 60 and 240 rows."""
    price = col(close)
    features = {}
    for rows in (15, 60, 240):
        features[f"sma{rows}"] = price.rolling_mean(rows) / price - 1
        features[f"return{rows}"] = price.pct_change(rows)
    return features


@feature_set("alpha158")
def build_alpha158_features(
    open: str = "Open",
    high: str = "High",
    low: str = "Low",
    close: str = "Close",
    volume: str = "Volume",
    vwap: str = "VWAP",
) -> dict[str, Expr]:
    """Candle shapes, relative prices, and 29 statistics over each of five windows.

    Unlike qlib, which starts from a single row, a statistic is missing until its window is full.
    """
    features = _build_candle_features(col(open), col(high), col(low), col(close))
    for name, price in {"OPEN0": open, "HIGH0": high, "LOW0": low, "VWAP0": vwap}.items():
        features[name] = col(price) / col(close)
    by_window = {
        rows: _build_trend_features(col(close), rows)
        | _build_range_features(col(high), col(low), col(close), rows)
        | _build_volume_features(col(close), col(volume), rows)
        for rows in ALPHA158_WINDOWS
    }
    names = by_window[ALPHA158_WINDOWS[0]]
    return features | {
        f"{name}{rows}": by_window[rows][name] for name in names for rows in ALPHA158_WINDOWS
    }


def _smooth_ewm(values: Expr, span: int) -> Expr:
    return values.ewm_mean(span=span)


def _compute_trend(returns: Expr, span: int) -> Expr:
    """Return the mean return, scaled so that its variance is about equal at every span."""
    return _smooth_ewm(returns, span) * span**0.5


def _normalize_returns(returns: Expr) -> Expr:
    """Divide by the mean absolute return, and clip, since jumps on news do not mean-revert."""
    scaled = returns / _smooth_ewm(returns.abs(), SHORT_SPAN)
    return scaled.clip(-MAX_SCALED_RETURN, MAX_SCALED_RETURN)


def _build_candle_features(open: Expr, high: Expr, low: Expr, close: Expr) -> dict[str, Expr]:
    parts = {
        "KMID": close - open,
        "KUP": upper_shadow(open, high, close),
        "KLOW": lower_shadow(open, low, close),
        "KSFT": 2 * close - high - low,
    }
    features = {"KLEN": (high - low) / open}
    for name, part in parts.items():
        features |= {name: part / open, f"{name}2": part / (high - low + EPSILON)}
    return features


def _build_trend_features(close: Expr, rows: int) -> dict[str, Expr]:
    return {
        "ROC": close.shift(rows) / close,
        "MA": close.rolling_mean(rows) / close,
        "STD": close.rolling_std(rows) / close,
        "BETA": close.rolling_slope(rows) / close,
        "RSQR": close.rolling_rsquare(rows),
        "RESI": close.rolling_residual(rows) / close,
    }


def _build_range_features(high: Expr, low: Expr, close: Expr, rows: int) -> dict[str, Expr]:
    highest, lowest = high.rolling_max(rows), low.rolling_min(rows)
    # qlib counts positions from 1 for the window's oldest row.
    peak, trough = rows - high.rolling_arg_max(rows), rows - low.rolling_arg_min(rows)
    return {
        "MAX": highest / close,
        "MIN": lowest / close,
        "QTLU": close.rolling_quantile(0.8, rows) / close,
        "QTLD": close.rolling_quantile(0.2, rows) / close,
        "RANK": close.rolling_rank(rows) / rows,
        "RSV": (close - lowest) / (highest - lowest + EPSILON),
        "IMAX": peak / rows,
        "IMIN": trough / rows,
        "IMXD": (peak - trough) / rows,
    }


def _build_volume_features(close: Expr, volume: Expr, rows: int) -> dict[str, Expr]:
    change, ratio = close.diff(), close / close.shift()
    rising, falling = (change > 0).rolling_mean(rows), (change < 0).rolling_mean(rows)
    pressure = (ratio - 1).abs() * volume
    return {
        "CORR": close.rolling_corr(volume.log1p(), rows),
        "CORD": ratio.rolling_corr((volume / volume.shift()).log1p(), rows),
        "CNTP": rising,
        "CNTN": falling,
        "CNTD": rising - falling,
        **_build_gain_loss_ratios("SUM", change, rows),
        "VMA": volume.rolling_mean(rows) / (volume + EPSILON),
        "VSTD": volume.rolling_std(rows) / (volume + EPSILON),
        "WVMA": pressure.rolling_std(rows) / (pressure.rolling_mean(rows) + EPSILON),
        **_build_gain_loss_ratios("VSUM", volume.diff(), rows),
    }


def _build_gain_loss_ratios(prefix: str, change: Expr, rows: int) -> dict[str, Expr]:
    gains, losses = change.clip(0).rolling_sum(rows), (-change).clip(0).rolling_sum(rows)
    total = gains + losses + EPSILON
    return {
        f"{prefix}P": gains / total,
        f"{prefix}N": losses / total,
        f"{prefix}D": (gains - losses) / total,
    }
