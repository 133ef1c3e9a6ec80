import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.stats import rankdata

import walkfold
from support.panels import make_panel
from support.shortcuts import without_report  # noqa: F401
from support.tables import learnable_table, quick_run
from walkfold.evaluation.adversarial import compute_adversarial_validation
from walkfold.report.portfolio_charts import compute_portfolio
from walkfold.report.run_charts import score_periods


def get_labels(chart):
    return {line.get_label() for line in chart.axes[0].lines}


def test_the_baseline_is_scored_over_time_and_per_asset(tmp_path):
    table = learnable_table().with_columns(y=pl.col("y") + 10 * pl.col("id"))
    run = quick_run(tmp_path, table, models="ridge", trials=0, metric="mse")
    baseline = run.metrics["holdout"]["baseline"]
    assert np.mean([*baseline["assets"].values()]) == pytest.approx(baseline["score"])
    scores = [period.baseline_score for period in score_periods(run)]
    assert_allclose(scores, baseline["score"], rtol=0.8)
    charts = walkfold.charts(run)
    assert "baseline" in get_labels(charts["time"]) & get_labels(charts["assets"])
    assert "equity" not in charts


def test_long_short_returns_are_weighted_by_centered_rank(tmp_path):
    run = quick_run(tmp_path, models="ridge", trials=0, metric="step_spearman")
    rows, portfolio = run.predictions(), compute_portfolio(run)
    prediction, target = (rows[name].to_numpy().reshape(-1, 6) for name in ("prediction", "target"))
    weights = (rankdata(prediction, axis=1) - 3.5) / 9
    assert_allclose(portfolio["prediction"], (weights * target).sum(axis=1), atol=1e-12)
    assert_allclose(portfolio["exposure"][1:], np.abs(np.diff(weights, axis=0)).sum(axis=1))


def test_positions_are_held_as_predicted(tmp_path):
    table = learnable_table(assets=1).with_columns(y=pl.col("y") / 100, risk_free_rate=0.0)
    run = quick_run(tmp_path, table, models="ridge", trials=0, metric="penalised_sharpe")
    rows = run.predictions()
    assert rows["prediction"].mean() == pytest.approx(1, abs=0.2)
    equity = walkfold.charts(run)["equity"].axes[0].lines[-1].get_ydata()[-1]
    assert equity == pytest.approx((rows["prediction"] * rows["target"]).sum())


@pytest.mark.parametrize(("shift", "expected_auc"), [(0, 0.5), (10, 1)])
def test_adversarial_validation_finds_a_shifted_feature(shift, expected_auc):
    panel = make_panel()
    train, latest = (panel.sample(rows) for rows in np.array_split(np.arange(len(panel.time)), 2))
    panel.features[:] = np.random.default_rng(0).normal(size=panel.features.shape)
    panel.features[latest.rows, 1] += shift
    result = compute_adversarial_validation(train, latest)
    assert result.auc == pytest.approx(expected_auc, abs=0.08)
    assert (result.gains[panel.names[1]] > 0.9) == bool(shift)
