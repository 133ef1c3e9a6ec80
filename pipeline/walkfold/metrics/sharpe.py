"""The Sharpe ratios by which JPX, Hull Tactical and MITSUI score."""

import numpy as np

from walkfold.metrics.base import Scored, metric
from walkfold.metrics.regression import step_spearman

PORTFOLIO_SIZE = 200
TRADING_DAYS = 252
MAX_VOLATILITY_RATIO = 1.2
MAX_SHARPE = 1e6


def _compute_std(count: float, total: float, squares: float, ddof: int) -> float:
    """Return the standard deviation, or NaN if the values differ only by rounding."""
    scatter = squares - total * total / count
    return np.sqrt(scatter / (count - ddof)) if scatter > 1e-12 * squares else np.nan


def _compute_sharpe(sums: np.ndarray, ddof: int) -> float:
    count, total, squares = sums
    return total / count / _compute_std(count, total, squares, ddof)


@metric("spread_sharpe", higher_is_better=True, finish=lambda sums: _compute_sharpe(sums, ddof=1))
def spread_sharpe(rows: Scored) -> np.ndarray:
    """The Sharpe ratio of buying each day's best 200 and selling its worst 200, with weights that
    fall from 2 to 1. A day of under 400 assets is split in half."""
    sizes = np.diff(rows.step_bounds)
    first, size = np.repeat(rows.step_starts, sizes), np.repeat(sizes, sizes)
    ranked_target = rows.target[np.lexsort((-rows.prediction, first))]
    rank, side_size = np.arange(len(rows)) - first, np.minimum(PORTFOLIO_SIZE, size // 2)

    def get_weight(position: np.ndarray) -> np.ndarray:
        linear_weight = 2 - position / np.maximum(side_size - 1, 1)
        return np.where(position < side_size, linear_weight / np.where(side_size > 1, 1.5, 2), 0)

    net_weight = get_weight(rank) - get_weight(size - 1 - rank)
    spread = np.add.reduceat(ranked_target * net_weight, rows.step_starts)
    return np.column_stack([sizes > 1, spread, spread * spread])


@metric("spearman_sharpe", higher_is_better=True, finish=lambda sums: _compute_sharpe(sums, ddof=0))
def spearman_sharpe(rows: Scored) -> np.ndarray:
    """The mean over the standard deviation of each day's rank correlation."""
    correlation, is_counted, _ = step_spearman.function(rows).T
    return np.column_stack([is_counted, correlation, correlation * correlation])


def _compute_penalized_sharpe(sums: np.ndarray) -> float:
    days, strategy, market = sums[0], sums[1:4], sums[4:7]
    excess, market_excess = (np.expm1(side[0] / days) for side in (strategy, market))
    risk, market_risk = (_compute_std(days, side[1], side[2], 1) for side in (strategy, market))
    risk_penalty = 1 + np.maximum(0, risk / market_risk - MAX_VOLATILITY_RATIO)
    shortfall = np.maximum(0, (market_excess - excess) * 100 * TRADING_DAYS)
    sharpe = excess / risk * np.sqrt(TRADING_DAYS)
    return np.minimum(sharpe / (risk_penalty * (1 + shortfall**2 / 100)), MAX_SHARPE)


@metric(
    "penalised_sharpe",
    higher_is_better=True,
    columns=("risk_free_rate",),
    finish=_compute_penalized_sharpe,
    bounds=(0, 2),
)
def penalised_sharpe(rows: Scored) -> np.ndarray:
    """The Sharpe ratio of holding each prediction, from 0 to 2, as a position in the market. It is
    cut for taking more risk than the market, and for earning less."""
    position = np.where((rows.prediction >= 0) & (rows.prediction <= 2), rows.prediction, np.nan)
    risk_free = rows.extras["risk_free_rate"].astype(np.float64)
    terms = [np.ones(len(rows))]
    for returns in (risk_free * (1 - position) + position * rows.target, rows.target):
        terms += [np.log1p(returns - risk_free), returns, returns * returns]
    return np.add.reduceat(np.column_stack(terms), rows.step_starts)
