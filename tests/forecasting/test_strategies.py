from dataclasses import replace

import numpy as np
import pytest

from support.forecast_panels import hide_test_rows, make_panel
from walkfold.forecasting.backtest import cut_backtest, split_backtests
from walkfold.forecasting.design import compute_design
from walkfold.forecasting.panel import ForecastRows
from walkfold.forecasting.training import ForecasterSpec, MemberSpec, fit_forecaster
from walkfold.metrics import METRICS
from walkfold.models import MODELS, Task
from walkfold.models.ensemble import Candidate, ModelSpec

PARAMS = {"trees": 30, "learning_rate": 0.3, "num_leaves": 12, "feature_fraction": 0.7}
TREES = Candidate(ModelSpec(MODELS["lightgbm"]), PARAMS)
MEMBERS = {
    "direct": MemberSpec("direct", TREES),
    "residual": MemberSpec("residual", TREES),
    "recursive": MemberSpec("recursive", TREES),
    "linear": MemberSpec("residual", Candidate(ModelSpec(MODELS["ridge"]), {})),
    "average": MemberSpec("residual", None),
}


def fit(panel, metric="rmse"):
    return fit_forecaster(panel, ForecasterSpec(METRICS[metric], MEMBERS, row_count=1500))


@pytest.mark.parametrize(("seed", "metric"), list(enumerate(["rmse", "rmspe", "mase"])))
def test_values_after_an_origin_change_no_forecast_from_it(seed, metric):
    rng = np.random.default_rng(seed)
    panel = hide_test_rows(make_panel(horizon=int(rng.integers(2, 15)), seed=seed))
    rows = split_backtests(panel)[seed]

    def forecast_with_noise(first_step):
        def perturb(grid):
            noise = rng.normal(0, 500, grid.shape) * (np.arange(len(grid)) >= first_step)[:, None]
            return (grid + noise).astype(np.float32)

        customers = panel.covariates["customers"]
        covariates = {"customers": replace(customers, values=perturb(customers.values))}
        changed = replace(
            panel, target=perturb(panel.target), covariates=panel.covariates | covariates
        )
        cut = cut_backtest(changed, rows).panel
        return fit(cut, metric).predict_members(cut)

    origin = rows.origins[0]
    expected, after, at_origin = map(forecast_with_noise, (len(panel.times), origin + 1, origin))
    assert expected.keys() >= {*MEMBERS, "naive", "seasonal_naive", "moving_average"}
    for name in expected:
        np.testing.assert_array_equal(after[name], expected[name], err_msg=name)
        assert not np.array_equal(at_origin[name], expected[name]), name


@pytest.fixture(scope="module")
def fitted():
    panel = hide_test_rows(make_panel())
    forecaster = fit(panel)
    return panel, forecaster, forecaster.predict_members(panel)


def test_every_strategy_learns_promotions_and_closed_days(fitted):
    panel, _, forecasts = fitted
    target = make_panel().target[panel.test_steps, panel.test_series]
    errors = {name: np.abs(each[:, 0] - target).mean() for name, each in forecasts.items()}
    for name in ("direct", "residual", "recursive", "linear"):
        assert errors[name] < 0.6 * errors["seasonal_moving_average"], name
        assert (target == 0).any()
        np.testing.assert_array_equal(forecasts[name][:, 0] == 0, target == 0)


def test_a_recursive_forecast_equals_one_step_forecasts_on_its_own_output(fitted):
    panel, forecaster, forecasts = fitted
    target, member_set = panel.target.copy(), forecaster.member_sets[0]
    target[panel.test_steps, panel.test_series] = forecasts["recursive"][:, 0]
    rows = ForecastRows(panel.test_steps, panel.test_series, panel.test_steps - 1)
    design = compute_design(replace(panel, target=target), member_set.plan, rows)
    expected = member_set.members["recursive"].predict(design, rows)
    np.testing.assert_allclose(forecasts["recursive"], expected, rtol=1e-6)


@pytest.mark.parametrize(("metric", "is_scaled_up"), [("wape", False), ("wape_bias", True)])
def test_medians_of_skewed_sales_are_scaled_up_only_if_the_metric_scores_bias(metric, is_scaled_up):
    panel = hide_test_rows(make_panel())
    noise = np.random.default_rng(0).lognormal(0, 0.7, panel.target.shape).astype(np.float32)
    medians = Candidate(ModelSpec(MODELS["lightgbm"], Task("l1")), PARAMS | {"trees": 8})
    spec = ForecasterSpec(METRICS[metric], {"x": MemberSpec("direct", medians)}, row_count=1500)
    forecaster = fit_forecaster(replace(panel, target=panel.target * noise), spec)
    assert (forecaster.member_sets[0].members["x"].calibration_factor > 1.12) == is_scaled_up


def test_a_signed_target_is_forecast_below_zero():
    panel = hide_test_rows(make_panel())
    panel = replace(panel, target=panel.target - 150)
    forecasts = fit(panel).predict_members(panel)
    assert (forecasts["residual"][panel.test_series == 0] < 0).all()


def test_a_series_without_history_gets_the_level_of_its_group():
    panel = hide_test_rows(make_panel())
    panel.target[:, 2] = np.nan
    is_new = (panel.test_series == 2) & (panel.covariates["open"].values[-10:].ravel() > 0)
    for name, forecast in fit(panel).predict_members(panel).items():
        assert 70 < forecast[is_new].mean() < 220, name


def test_regular_series_do_not_prevent_learning_the_others_under_mase():
    rng, panel = np.random.default_rng(0), make_panel(series_count=8)
    promo = panel.covariates["promo"]
    target = 100 * (1 + promo.values) + rng.normal(size=promo.values.shape)
    target[:, :4] = 100 + rng.normal(0, 0.05, (len(target), 4))
    covariates = {"store": panel.covariates["store"], "promo": promo}
    panel = replace(panel, target=target.astype(np.float32), covariates=covariates)
    trees = Candidate(ModelSpec(MODELS["lightgbm"], Task("l1")), PARAMS)
    spec = ForecasterSpec(METRICS["mase"], {"direct": MemberSpec("direct", trees)}, row_count=1500)

    hidden = hide_test_rows(panel)
    forecast = fit_forecaster(hidden, spec).predict_members(hidden)["direct"][:, 0]

    errors = np.abs(forecast - target[panel.test_steps, panel.test_series])
    assert errors[panel.test_series >= 4].mean() < 10  # Ignoring promotions gives over 30.
