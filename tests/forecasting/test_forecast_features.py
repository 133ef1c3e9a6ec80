from dataclasses import replace

import numpy as np
import pytest

from support.forecast_panels import hide_test_rows, make_panel
from walkfold import FeatureSet, WalkfoldError, calendar, col, horizon, time_value
from walkfold.forecasting import matrix
from walkfold.forecasting.features import build_feature_plan
from walkfold.forecasting.panel import ForecastRows
from walkfold.forecasting.sampling import sample_training_rows
from walkfold.metrics import METRICS

PANEL = make_panel()
SALES, PROMO = PANEL.target, PANEL.covariates["promo"].values
sales, promo = col("sales"), col("promo")


def sample_rows(count=200):
    rng = np.random.default_rng(0)
    origins = rng.integers(40, 110, count)
    return ForecastRows(origins + rng.integers(1, 25, count), rng.integers(6, size=count), origins)


def compute(expressions, rows, panel=PANEL):
    reader = matrix.FeatureReader(panel, expressions, rows)
    reader.advance(len(panel.times))
    return reader.compute_matrix()


def list_same_phase(step, origin):
    return [each for each in range(origin + 1) if (step - each) % 7 == 0]


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        (sales, lambda t, s, o: SALES[o, s]),
        (sales.shift(3), lambda t, s, o: SALES[o - 3, s]),
        (sales.rolling_mean(28), lambda t, s, o: SALES[o - 27 : o + 1, s].mean()),
        (sales.cs_mean(by="region"), lambda t, s, o: SALES[o, s % 2 :: 2].mean()),
        (col("customers"), lambda t, s, o: PANEL.covariates["customers"].values[o, s]),
        (sales.seasonal_lag(7), lambda t, s, o: SALES[list_same_phase(t, o)[-1], s]),
        (sales.seasonal_lag(7, 2), lambda t, s, o: SALES[list_same_phase(t, o)[-2], s]),
        (
            sales.rolling_mean(3).over(calendar("weekday")),
            lambda t, s, o: SALES[list_same_phase(t, o)[-3:], s].mean(),
        ),
        (
            sales.cum_mean().over("promo"),
            lambda t, s, o: SALES[: o + 1, s][PROMO[: o + 1, s] == PROMO[t, s]].mean(),
        ),
        (promo, lambda t, s, o: PROMO[t, s]),
        (promo.shift(1), lambda t, s, o: PROMO[t - 1, s]),
        (promo.at_origin(), lambda t, s, o: PROMO[o, s]),
        (promo.rolling_sum(3).lead(3), lambda t, s, o: PROMO[t + 1 : t + 4, s].sum()),
        (sales * promo + horizon(), lambda t, s, o: SALES[o, s] * PROMO[t, s] + t - o),
        (col("region") == "south", lambda t, s, o: s % 2),
        (time_value() % 7, lambda t, s, o: PANEL.times[t].astype(int) % 7),
    ],
    ids=lambda value: repr(value) if not callable(value) else "",
)
def test_an_expression_matches_its_definition(expression, reference, monkeypatch):
    monkeypatch.setattr(matrix, "BLOCK_CELL_COUNT", 100)
    rows = sample_rows()
    expected = list(map(reference, rows.steps, rows.series, rows.origins, strict=True))
    np.testing.assert_allclose(compute({"x": expression}, rows)[:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("metric", ["rmse", "rmspe"])
def test_default_features_of_training_rows_ignore_values_after_their_origin(metric):
    panel = replace(make_panel(), season_lengths=(7,))
    yearly = make_panel(step_count=420)
    for each, origin in ((panel, 90), (yearly, 390)):
        plan = build_feature_plan(each, METRICS[metric])
        expressions = plan.features | plan.baselines | {"scale": plan.references["scale"]}
        steps, series = np.divmod(np.arange(25 * 6), 6)
        rows = ForecastRows(steps + origin + 1, series, np.full(len(steps), origin))
        noise = np.where(np.arange(len(each.times))[:, None] > origin, 999, 0).astype(np.float32)
        customers = each.covariates["customers"]
        covariates = each.covariates | {
            "customers": replace(customers, values=customers.values + noise)
        }
        changed = replace(each, target=each.target + noise, covariates=covariates)
        expected = compute(expressions, rows, each)
        assert np.isfinite(expected).mean() > 0.8
        np.testing.assert_array_equal(compute(expressions, rows, changed), expected)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (sales.lead(1), "known in advance"),
        ((promo * col("customers")).lead(0), "known in advance"),
        (promo.lead(2).rolling_sum(3), "Apply the window first"),
        (sales.cs_value(1), "cs_value or table_col"),
        (col("sale"), "Did you mean 'sales'"),
    ],
)
def test_an_invalid_expression_is_rejected(expression, message):
    with pytest.raises(WalkfoldError, match=message):
        compute({"x": expression}, sample_rows())


def test_a_very_large_panel_is_streamed_from_its_latest_seasons(monkeypatch):
    monkeypatch.setattr("walkfold.forecasting.panel.MAX_HISTORY_CELL_COUNT", 6 * 50)
    panel = hide_test_rows(replace(PANEL, season_lengths=(7,)))
    counts = compute({"x": sales.cum_count()}, panel.test_rows, panel)
    rows, _ = sample_training_rows(panel, 500, np.arange(1, 11), np.ones(6), seed=0)
    assert set(counts.ravel()) == {50}
    assert (rows.origins.min(), rows.steps.max()) == (80, 129)


def test_a_stream_rejects_an_expression_that_needs_an_origin():
    with pytest.raises(WalkfoldError, match="needs a forecast origin"):
        FeatureSet({"x": promo.lead(1)}, "time").transform({"time": [1], "promo": [0.0]})
