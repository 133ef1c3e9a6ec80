"""JPX Tokyo Stock Exchange Prediction."""

from walkfold_features import Expr, col, feature_set


@feature_set("jpx")
def build_jpx_features() -> dict[str, Expr]:
    """Return split-adjusted excess returns, volatility rank and daily bar features."""
    close, turnover = col("Close"), col("Close") * col("Volume")
    # A split's factor stands on the last day before it takes effect.
    daily = close / (close * col("AdjustmentFactor")).shift(1) - 1
    excess = daily - daily.cs_mean()
    features = {
        "own_return1": excess,
        "intraday": close / col("Open") - 1,
        "range": (col("High") - col("Low")) / close,
        "volatility20": daily.rolling_std(20, min_samples=5).cs_rank(),
        "turnover": turnover / turnover.rolling_mean(20, min_samples=5),
        "dividend_yield": col("ExpectedDividend").fill_null(0) / close,
    }
    for days in (5, 20, 60):
        features[f"own_return{days}"] = excess.rolling_mean(days, min_samples=days // 2)
    return features
