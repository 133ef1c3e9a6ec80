"""Technical indicators, singly and as a set. Windows count an asset's rows."""

import math

from walkfold_features.expr import Expr, col, node, when
from walkfold_features.expr.decorators import feature_set


@feature_set("indicators")
def indicators(
    open: str = "Open", high: str = "High", low: str = "Low", close: str = "Close"
) -> dict[str, Expr]:
    """The usual indicators at their usual lengths, made free of the price's scale."""
    return _build_indicators(col(open), col(high), col(low), col(close))


def seeded_average(values: Expr, rows: int, alpha: float | None = None) -> Expr:
    """The exponential average of charting programs, which starts from the mean of `rows` values.

    Without an `alpha` it is Wilder's.
    """
    count, rows = values.cum_count(), node.require_integer("rows", rows, 1)
    seeded = when(count > rows).then(values).when(count == rows).then(values.cum_mean())
    return seeded.ewm_mean(alpha=1 / rows if alpha is None else alpha, adjust=False)


def ema(values: Expr, rows: int) -> Expr:
    """The exponential moving average."""
    return seeded_average(values, rows, 2 / (rows + 1))


def rsi(close: Expr, rows: int = 14) -> Expr:
    """Wilder's relative strength index, from 0 to 100. Missing until the price has moved."""
    change = close.diff()
    gain = seeded_average(change.clip(0), rows)
    return 100 * gain / seeded_average(change.abs(), rows)


def macd(close: Expr, fast: int = 12, slow: int = 26, signal: int = 9) -> tuple[Expr, Expr, Expr]:
    """The MACD line, its signal line, and their difference."""
    line = ema(close, fast) - ema(close, slow)
    smoothed = ema(line, signal)
    return line, smoothed, line - smoothed


def bollinger(close: Expr, rows: int = 20, deviations: float = 2) -> tuple[Expr, Expr, Expr]:
    """The lower, middle and upper Bollinger band."""
    middle, half_width = close.rolling_mean(rows), deviations * close.rolling_std(rows, ddof=0)
    return middle - half_width, middle, middle + half_width


def true_range(high: Expr, low: Expr, close: Expr) -> Expr:
    """The bar's range, stretched to the previous close."""
    previous = close.shift()
    return when(previous.is_not_null()).then(high.clip(previous) - low.clip(None, previous))


def atr(high: Expr, low: Expr, close: Expr, rows: int = 14) -> Expr:
    """Wilder's average true range."""
    return seeded_average(true_range(high, low, close), rows)


def hull_average(close: Expr, rows: int = 16) -> Expr:
    """Hull's moving average, which follows a straight trend with almost no lag."""
    extrapolated = 2 * close.rolling_linear_mean(rows // 2) - close.rolling_linear_mean(rows)
    return extrapolated.rolling_linear_mean(math.isqrt(rows))


def upper_shadow(open: Expr, high: Expr, close: Expr) -> Expr:
    """How far the high is above the candle's body."""
    return high - when(open > close).then(open).when(open <= close).then(close)


def lower_shadow(open: Expr, low: Expr, close: Expr) -> Expr:
    """How far the low is below the candle's body."""
    return when(open < close).then(open).when(open >= close).then(close) - low


def close_location(high: Expr, low: Expr, close: Expr) -> Expr:
    """Where the bar closed, from -1 at its low to 1 at its high. Missing if it has no range."""
    return (2 * close - high - low) / (high - low)


def parkinson(high: Expr, low: Expr, rows: int = 20) -> Expr:
    """Parkinson's estimate of one bar's volatility, from its range."""
    return ((high / low).log() ** 2 / (4 * math.log(2))).rolling_mean(rows).sqrt()


def garman_klass(open: Expr, high: Expr, low: Expr, close: Expr, rows: int = 20) -> Expr:
    """Garman and Klass's estimate of one bar's volatility, from its range and body."""
    log_range, body = (high / low).log(), (close / open).log()
    return (log_range**2 / 2 - (2 * math.log(2) - 1) * body**2).rolling_mean(rows).sqrt()


def rogers_satchell(open: Expr, high: Expr, low: Expr, close: Expr, rows: int = 20) -> Expr:
    """Rogers and Satchell's estimate of one bar's volatility, which a drift does not inflate."""
    above, below = ((end / close).log() * (end / open).log() for end in (high, low))
    return (above + below).rolling_mean(rows).sqrt()


def _build_indicators(open: Expr, high: Expr, low: Expr, close: Expr) -> dict[str, Expr]:
    line, signal, histogram = macd(close)
    lower, middle, upper = bollinger(close)
    return {
        "rsi14": rsi(close),
        "macd": line / close,
        "macd_signal": signal / close,
        "macd_histogram": histogram / close,
        "bollinger_position": (close - lower) / (upper - lower),
        "bollinger_width": (upper - lower) / middle,
        "atr14": atr(high, low, close) / close,
        "hull16": hull_average(close) / close - 1,
        "body": (close - open) / close,
        "upper_shadow": upper_shadow(open, high, close) / close,
        "lower_shadow": lower_shadow(open, low, close) / close,
        "close_location": close_location(high, low, close),
        "parkinson20": parkinson(high, low),
        "garman_klass20": garman_klass(open, high, low, close),
        "rogers_satchell20": rogers_satchell(open, high, low, close),
    }
