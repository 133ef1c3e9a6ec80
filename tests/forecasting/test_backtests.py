from dataclasses import replace

import numpy as np
import pytest

from support.forecast_panels import hide_test_rows, make_panel
from walkfold.forecasting.backtest import cut_backtest, split_backtests
from walkfold.forecasting.blend import BacktestForecasts, Blend, fit_blend
from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.panel import Covariate
from walkfold.forecasting.scoring import build_scored_rows
from walkfold.metrics import METRICS


def select_test_rows(panel, is_test, is_hidden=False):
    steps, series = np.nonzero(np.broadcast_to(is_test, panel.target.shape))
    target = np.where(is_hidden, np.nan, panel.target)
    return hide_test_rows(replace(panel, target=target, test_steps=steps, test_series=series))


STEPS = np.arange(140)[:, None]
ENDS = np.array([100, 100, 110, 110, 130, 130])
LAYOUTS = {
    "block": hide_test_rows(make_panel()),
    "gap": select_test_rows(make_panel(), STEPS >= 133, STEPS >= 130),
    "ragged": select_test_rows(make_panel(), (STEPS >= ENDS) & (STEPS < ENDS + 10), STEPS >= ENDS),
    "interleaved": select_test_rows(make_panel(), STEPS % 28 >= 20),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_backtest_mirrors_the_test_rows_and_hides_its_labels(layout):
    panel = LAYOUTS[layout]
    all_rows = split_backtests(panel)
    cells = [cell for rows in all_rows for cell in zip(rows.steps, rows.series, strict=True)]
    assert (len(all_rows), len(set(cells))) == (3, len(cells))
    for rows in all_rows:
        backtest = cut_backtest(panel, rows)
        cut = backtest.panel
        assert set(cut.test_rows.horizons) == set(panel.test_rows.horizons)
        np.testing.assert_array_equal(cut.test_rows.origins, rows.origins)
        assert np.isfinite(backtest.target).all()
        for grid in (cut.target, cut.covariates["customers"].values):
            assert np.isnan(grid[rows.steps, rows.series]).all()
            assert np.isfinite(grid[rows.origins, rows.series]).all()


@pytest.mark.parametrize(
    ("horizon", "expected_lengths"), [(10, [10, 10, 10]), (20, [20, 20]), (60, [16, 16])]
)
def test_a_short_history_gives_fewer_and_then_shorter_backtests(horizon, expected_lengths):
    all_rows = split_backtests(hide_test_rows(make_panel(horizon=horizon)))
    assert [rows.horizons.max() for rows in all_rows] == expected_lengths


def test_wrmsse_matches_its_definition():
    panel = LAYOUTS["block"]
    panel = replace(panel, target=np.where(np.arange(6) * 5 > STEPS, 0, panel.target))
    prices = np.arange(1, 7, dtype=np.float32)[None]
    panel = replace(panel, covariates=panel.covariates | {"price": Covariate(prices, "static")})
    config = ForecastConfig(hierarchy=((), ("region",), ("store",)), value_column="price")
    backtest = cut_backtest(panel, split_backtests(panel)[-1])
    errors = np.random.default_rng(0).normal(0, 20, (10, 6))
    rows = build_scored_rows(backtest, METRICS["wrmsse"], config)

    level_scores = []
    for groups in ([[0, 1, 2, 3, 4, 5]], [[0, 2, 4], [1, 3, 5]], [[n] for n in range(6)]):
        histories = [np.trim_zeros(panel.target[:120, g].sum(axis=1), "f") for g in groups]
        scales = [np.mean(np.diff(history) ** 2) for history in histories]
        squares = np.array([np.mean(errors[:, g].sum(axis=1) ** 2) for g in groups])
        weights = [(panel.target[110:120] * prices)[:, g].sum() for g in groups]
        level_scores.append(np.average(np.sqrt(squares / scales), weights=weights))
    score = METRICS["wrmsse"](rows.attach((backtest.target + errors.ravel())[:, None]))
    assert score == pytest.approx(np.mean(level_scores), rel=1e-5)


def test_mase_scales_by_the_seasonal_naive_error_before_the_origin():
    panel = LAYOUTS["block"]
    backtest = cut_backtest(panel, split_backtests(panel)[-1])
    rows = build_scored_rows(backtest, METRICS["mase"], ForecastConfig())
    histories = (np.trim_zeros(history, "f") for history in panel.target[:120].T)
    expected = np.mean([1 / np.abs(each[7:] - each[:-7]).mean() for each in histories])
    assert METRICS["mase"](rows.attach(backtest.target[:, None] + 1)) == pytest.approx(expected)


def make_backtest(target, **levels):
    forecasts = {name: np.full((1, 1), level) for name, level in levels.items()}
    return BacktestForecasts(forecasts, lambda forecast: -abs(forecast.item() - target))


def test_a_blend_balances_opposite_errors_and_omits_a_poor_member():
    blend = fit_blend([make_backtest(10, low=9.0, high=11.0, poor=30.0)] * 2)
    assert blend == Blend({"high": 0.5, "low": 0.5}, 1.0)


@pytest.mark.parametrize(("targets", "expected"), [((10.4, 10.9), 1.04), ((10.4, 9.5), 1.0)])
def test_a_bias_is_corrected_as_far_as_all_backtests_agree(targets, expected):
    blend = fit_blend([make_backtest(target, only=10.0) for target in targets])
    assert blend.bias_factor == pytest.approx(expected, abs=0.003)
