"""Blend weights and a bias correction, fitted on backtest forecasts.

The errors of one backtest share an origin, so they are one observation of a model's skill rather
than many. Each backtest is therefore fitted separately, and the results are combined.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

SELECTION_ROUND_COUNT = 6
BIAS_FACTORS = np.exp(np.arange(-20, 21) * 0.005)

Forecasts = Mapping[str, np.ndarray]
"""`[rows, outputs]` by member name."""


@dataclass(frozen=True)
class Blend:
    weights: dict[str, float]
    """Positive, with a sum of 1."""
    bias_factor: float = 1.0

    def apply(self, forecasts: Forecasts) -> np.ndarray:
        """Return the blended forecast. Sorting the outputs keeps quantiles from crossing."""
        total = sum(weight * forecasts[name] for name, weight in self.weights.items())
        return np.sort(self.bias_factor * np.asarray(total), axis=1)


@dataclass(frozen=True)
class BacktestForecasts:
    forecasts: Forecasts
    objective: Callable[[np.ndarray], float]
    """A forecast's score, to be maximized."""

    def score_member(self, name: str) -> float:
        return self.objective(self.forecasts[name])

    @cached_property
    def selected_members(self) -> list[str]:
        """The result of forward selection with replacement (Caruana et al., 2004)."""
        selected: list[str] = []
        total: np.ndarray | float = 0.0
        for count in range(1, SELECTION_ROUND_COUNT + 1):
            scores = {
                name: self.objective((total + forecast) / count)
                for name, forecast in self.forecasts.items()
            }
            selected.append(max(scores, key=scores.__getitem__))
            total = total + self.forecasts[selected[-1]]
        return selected

    def find_bias_factor(self, blend: Blend) -> float:
        forecast = blend.apply(self.forecasts)
        factors = sorted(BIAS_FACTORS, key=lambda factor: abs(factor - 1))  # Ties go to 1.
        return float(max(factors, key=lambda factor: self.objective(factor * forecast)))


def fit_blend(backtests: Sequence[BacktestForecasts]) -> Blend:
    counts = Counter(name for backtest in backtests for name in backtest.selected_members)
    blend = Blend({name: count / counts.total() for name, count in sorted(counts.items())})
    factors = [backtest.find_bias_factor(blend) for backtest in backtests]
    # A shift of level in one backtest is no bias: correct only as far as all of them agree.
    agreed = float(np.median([min(factors), 1, max(factors)]))
    return Blend(blend.weights, agreed if len(backtests) > 1 else agreed**0.5)


def cross_fit_blends(backtests: Sequence[BacktestForecasts]) -> list[Blend]:
    """Return a blend for each fold and the holdout, and then one for the test rows.

    A fold's is fitted on the other folds, if there are any, and the holdout's on the folds. The
    test rows' is fitted on as many of the latest backtests, so the holdout repeats its procedure.
    A single backtest is too little evidence for it, though.
    """
    *folds, _ = backtests
    others = ([each for each in folds if each is not fold] or folds for fold in folds)
    return [*map(fit_blend, others), fit_blend(folds), fit_blend(backtests[-max(2, len(folds)) :])]
