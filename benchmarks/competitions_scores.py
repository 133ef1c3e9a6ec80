"""The competitions' metrics and their standard errors, written independently of walkfold's.

Rows have the columns `day`, `target`, `weight` and `prediction`. A metric reduces them to
statistics by day, and those to a score, so that days can be resampled. Higher is better.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

TRADING_DAYS = 252
RESAMPLE_COUNT = 2000
TARGET, PREDICTION, WEIGHT = pl.col("target"), pl.col("prediction"), pl.col("weight")


@dataclass(frozen=True)
class Metric:
    statistics: dict[str, pl.Expr]
    aggregate: Callable[..., np.ndarray]
    """Takes each statistic by name, with days on the last axis."""
    objective: str = "l2"
    """The LightGBM objective that suits the metric."""
    from_regression: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Converts a forecast of the target to what the metric scores."""

    def compute_scores(
        self, rows: pl.DataFrame, day_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the score of all days, or one score for each row of `day_indices`."""
        daily = rows.group_by("day").agg(**self.statistics).sort("day")
        selection = slice(None) if day_indices is None else day_indices
        return self.aggregate(
            **{name: daily[name].to_numpy()[selection] for name in self.statistics}
        )


def resample_days(day_count: int, block_length: int, seed: int) -> np.ndarray:
    """Return the day indices of a circular block bootstrap, one resample in each row."""
    shape = (RESAMPLE_COUNT, -(-day_count // block_length), 1)
    starts = np.random.default_rng(seed).integers(day_count, size=shape)
    indices = (starts + np.arange(block_length)) % day_count
    return indices.reshape(RESAMPLE_COUNT, -1)[:, :day_count]


def build_correlation(x: pl.Expr, y: pl.Expr) -> dict[str, pl.Expr]:
    """Return the weighted Pearson correlation, which is 0 where either side is constant."""
    dx, dy = (each - (each * WEIGHT).sum() / WEIGHT.sum() for each in (x, y))
    variance_product = (WEIGHT * dx**2).sum() * (WEIGHT * dy**2).sum()
    correlation = (WEIGHT * dx * dy).sum() / variance_product.sqrt()
    is_defined = (x.max() > x.min()) & (y.max() > y.min())
    return {"correlation": pl.when(is_defined).then(correlation).otherwise(0.0)}


def compute_adjusted_sharpe(
    position: np.ndarray, market: np.ndarray, risk_free: np.ndarray
) -> np.ndarray:
    """Return Hull's Sharpe ratio, penalized for excess volatility and for a return shortfall."""
    strategy = risk_free * (1 - position) + position * market
    strategy_excess, market_excess = (
        np.expm1(np.log1p(returns - risk_free).mean(-1)) for returns in (strategy, market)
    )
    volatility = strategy.std(-1, ddof=1)
    volatility_penalty = 1 + np.maximum(0, volatility / market.std(-1, ddof=1) - 1.2)
    shortfall = np.maximum(0, (market_excess - strategy_excess) * 100 * TRADING_DAYS)
    sharpe = strategy_excess / volatility * np.sqrt(TRADING_DAYS)
    return sharpe / (volatility_penalty * (1 + shortfall**2 / 100))


METRICS = {
    "daily_pearson": Metric(
        build_correlation(PREDICTION, TARGET), lambda correlation: correlation.mean(-1)
    ),
    "spearman_sharpe": Metric(
        build_correlation(PREDICTION.rank(), TARGET.rank()),
        lambda correlation: correlation.mean(-1) / correlation.std(-1),
    ),
    "mae_saved": Metric(
        {"error": (PREDICTION - TARGET).abs().sum(), "zero_error": TARGET.abs().sum()},
        lambda error, zero_error: 100 * (1 - error.sum(-1) / zero_error.sum(-1)),
        objective="l1",
    ),
    "adjusted_sharpe": Metric(
        {
            "position": PREDICTION.first(),
            "market": TARGET.first(),
            "risk_free": pl.col("risk_free_rate").first(),
        },
        compute_adjusted_sharpe,
        from_regression=lambda expected_return: np.clip(1 + 100 * expected_return, 0, 2),
    ),
}
