"""Each asset's returns beside those of the market, which is the mean over the assets present."""

from walkfold_features.expr import Expr, col
from walkfold_features.expr.decorators import feature_set
from walkfold_features.windows import Steps

HORIZONS = (1, 5, 15, 60)
BETA_STEPS = 240


@feature_set("market")
def market(close: str = "Close", weight: str | None = None) -> dict[str, Expr]:
    """Market, excess and residual log returns, ranks, dispersion, breadth and beta.

    Windows count time steps, so that assets with gaps are compared over the same period.
    `weight` names a column of weights for the market's mean.
    """
    price, weights = col(close).log(), col(weight) if weight else None
    step_return = price.diff(Steps(1))
    arguments = step_return.cs_mean(weights), Steps(BETA_STEPS)
    beta = step_return.rolling_beta(*arguments, min_samples=BETA_STEPS // 4)
    features = {
        "market_beta": beta,
        "market_correlation": step_return.rolling_corr(*arguments, min_samples=BETA_STEPS // 4),
    }
    for steps in HORIZONS:
        returns = price.diff(Steps(steps))
        market_return = returns.cs_mean(weights)
        features |= {
            f"market_return{steps}": market_return,
            f"excess_return{steps}": returns - market_return,
            f"residual_return{steps}": returns - beta * market_return,
            f"return_rank{steps}": returns.cs_rank(),
            f"dispersion{steps}": returns.cs_std(),
            f"breadth{steps}": returns.sign().cs_mean(),
        }
    return features
