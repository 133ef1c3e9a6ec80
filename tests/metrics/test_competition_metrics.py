"""Each competition's metric against a worked example and a literal reading of its rule."""

import numpy as np
import pandas as pd
import pytest

from walkfold.metrics import METRICS, Scored


def compute_score(name, target, prediction, **extras):
    """Arrays are [days, assets]."""
    days, assets = np.shape(target)
    rows = [np.ravel(values).astype(float) for values in (target, prediction)]
    time = np.repeat(np.arange(days), assets)
    return METRICS[name](Scored(*rows, np.ones(days * assets), time, extras))


def test_spread_sharpe_worked_example():
    # Two a side, weighted 2 and 1 over their mean of 1.5: the spreads are 6, -2 and 2.
    target = [[3, 1.5, 0, -0.75], [0, 0, 0, 1.5], [0, 3, 0, 0]]
    assert compute_score("spread_sharpe", target, [[4, 3, 2, 1]] * 3) == pytest.approx(2 / 4)


def test_spread_sharpe_holds_200_assets_per_side():
    target, prediction = np.random.default_rng(0).normal(size=(2, 9, 700))
    weights = np.linspace(2, 1, 200)
    ranked = [
        day[np.argsort(-predictions)] for day, predictions in zip(target, prediction, strict=True)
    ]
    spreads = pd.Series([(day[:200] - day[::-1][:200]) @ weights / 1.5 for day in ranked])
    assert compute_score("spread_sharpe", target, prediction) == pytest.approx(
        spreads.mean() / spreads.std()
    )


def test_spearman_sharpe_worked_example():
    # The daily correlations are 1, 0.5, 0.5 and -1: mean 0.25, deviation 0.75.
    prediction = [[1, 2, 3], [1, 3, 2], [2, 1, 3], [3, 2, 1]]
    assert compute_score("spearman_sharpe", [[10, 20, 90]] * 4, prediction) == pytest.approx(1 / 3)


def test_spearman_sharpe_averages_tied_ranks():
    target, prediction = np.random.default_rng(0).integers(0, 5, (2, 12, 30))
    daily = pd.DataFrame(target).corrwith(pd.DataFrame(prediction), axis=1, method="spearman")
    expected = daily.mean() / daily.std(ddof=0)
    assert compute_score("spearman_sharpe", target, prediction) == pytest.approx(expected)


def test_penalised_sharpe_worked_example():
    # Twice the market's risk is 0.8 above what is allowed, and it earns more than the market.
    growth, deviation = np.sqrt(1.04 * 0.98) - 1, 0.06 / np.sqrt(2)
    actual = compute_score(
        "penalised_sharpe", [[0.02], [-0.01]], [[2], [2]], risk_free_rate=np.zeros(2)
    )
    assert actual == pytest.approx(growth / deviation * np.sqrt(252) / 1.8)


@pytest.mark.parametrize("max_position", [0.5, 2])
def test_penalised_sharpe_follows_the_rule(max_position):
    rng = np.random.default_rng(1)
    market, risk_free = pd.Series(rng.normal(2e-3, 0.01, 300)), rng.uniform(0, 2e-4, 300)
    position = rng.uniform(max_position / 2, max_position, 300)
    returns = risk_free * (1 - position) + position * market
    growth, market_growth = ((1 + r - risk_free).prod() ** (1 / 300) - 1 for r in (returns, market))
    risk_penalty = 1 + max(0, returns.std() / market.std() - 1.2)
    return_penalty = 1 + max(0, (market_growth - growth) * 100 * 252) ** 2 / 100
    assert risk_penalty * return_penalty > 1.1
    actual = compute_score(
        "penalised_sharpe", market.to_frame(), position, risk_free_rate=risk_free
    )
    assert actual == pytest.approx(
        growth / returns.std() * 252**0.5 / risk_penalty / return_penalty
    )


@pytest.mark.parametrize("position", [0, 2.5])
def test_penalised_sharpe_is_undefined_without_risk_or_out_of_range(position):
    market, risk_free = [[0.01], [-0.02], [0.03]], np.full(3, 1e-4)
    assert np.isnan(
        compute_score("penalised_sharpe", market, [position] * 3, risk_free_rate=risk_free)
    )
