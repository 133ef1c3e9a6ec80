from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.special import expit
from sklearn import metrics as sk

from walkfold.metrics import METRICS, Metric, Scored
from walkfold.metrics.bootstrap import Bootstrap
from walkfold.models.postprocess import Postprocess


def make_scored(metric, seed=0, steps=60, assets=7):
    rng = np.random.default_rng(seed)
    rows = steps * assets
    time, weight = np.repeat(np.arange(steps), assets), rng.uniform(0.5, 3, rows)
    if metric.for_classes:
        return Scored(rng.integers(3, size=rows) * 1.0, rng.dirichlet([1] * 3, rows), weight, time)
    target = rng.normal(size=rows).round(1)
    target = np.abs(target) if metric.name == "rmsle" else target
    return Scored(target, (target + rng.normal(size=rows)).round(1), weight, time)


def correlate_by_step(rows, method):
    frame = pd.DataFrame({"y": rows.target, "p": rows.prediction, "t": rows.time})
    return np.mean([step.y.corr(step.p, method=method) for _, step in frame.groupby("t")])


def compute_pearson(rows):
    covariance = np.cov(rows.target, rows.prediction, aweights=rows.weight)
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])


def make_weighted_scorer(score, transform=lambda prediction: prediction):
    return lambda rows: score(rows.target, transform(rows.prediction), sample_weight=rows.weight)


REFERENCES = {
    "weighted_pearson": compute_pearson,
    "step_pearson": lambda rows: correlate_by_step(rows, "pearson"),
    "step_spearman": lambda rows: correlate_by_step(rows, "spearman"),
    "zero_mean_r2": lambda rows: (
        1
        - make_weighted_scorer(sk.mean_squared_error)(rows)
        / np.average(rows.target**2, weights=rows.weight)
    ),
    "r2": make_weighted_scorer(sk.r2_score),
    "mse": make_weighted_scorer(sk.mean_squared_error),
    "rmse": make_weighted_scorer(sk.root_mean_squared_error),
    "rmsle": make_weighted_scorer(sk.root_mean_squared_log_error, lambda p: p.clip(0)),
    "smape": lambda rows: np.average(
        [
            200 * abs(y - p) / (abs(y) + abs(p)) if y or p else 0
            for y, p in zip(rows.target, rows.prediction, strict=True)
        ],
        weights=rows.weight,
    ),
    "mae": make_weighted_scorer(sk.mean_absolute_error),
    "accuracy": make_weighted_scorer(sk.accuracy_score, lambda p: p.argmax(axis=1)),
    "balanced_accuracy": make_weighted_scorer(
        sk.balanced_accuracy_score, lambda p: p.argmax(axis=1)
    ),
    "log_loss": make_weighted_scorer(sk.log_loss),
    "auc": make_weighted_scorer(partial(sk.roc_auc_score, multi_class="ovr")),
}
# Competition-specific metrics are tested in test_competition_metrics.py, and those of
# forecasts in test_forecasting_metrics.py.
GENERAL_METRICS = [
    name
    for name, metric in METRICS.items()
    if metric.function.__module__.startswith("walkfold.metrics.")
    and not metric.function.__module__.endswith(("sharpe", "forecasting"))
]


@pytest.mark.parametrize("name", GENERAL_METRICS)
def test_each_metric_matches_its_reference(name):
    rows = make_scored(METRICS[name])
    assert METRICS[name](rows) == pytest.approx(REFERENCES[name](rows), rel=1e-12)


def test_binary_auc_is_weighted_and_counts_half_for_ties():
    rows = make_scored(METRICS["mse"])
    probability = expit(rows.prediction)
    prediction = np.column_stack([1 - probability, probability])
    rows = Scored(1.0 * (rows.target > 0), prediction, rows.weight, rows.time)
    expected = sk.roc_auc_score(rows.target, probability, sample_weight=rows.weight)
    assert METRICS["auc"](rows) == pytest.approx(expected, rel=1e-12)
    assert np.isnan(METRICS["auc"](rows[rows.target == 1]))


@pytest.mark.parametrize("name", GENERAL_METRICS)
def test_each_metric_ranks_perfect_predictions_higher(name):
    metric = METRICS[name]
    rows = make_scored(metric)
    truth = np.eye(3)[rows.target.astype(int)] if metric.for_classes else rows.target
    assert metric.to_objective(metric(rows.replace_prediction(truth))) > metric.to_objective(
        metric(rows)
    )


@pytest.mark.parametrize("name", GENERAL_METRICS)
def test_resampling_sums_equals_resampling_rows(name):
    metric = METRICS[name]
    rows = make_scored(metric)
    row_metric = Metric(
        name, metric, metric.higher_is_better, metric.loss, metric.for_classes, (), None
    )
    from_rows = Bootstrap(row_metric, rows, 1).score_resamples(rows)
    from_sums = Bootstrap(metric, rows, 1).score_resamples(rows)[: len(from_rows)]
    np.testing.assert_allclose(from_sums, from_rows, rtol=1e-9)


@pytest.mark.parametrize("name", ["weighted_pearson", "step_pearson", "step_spearman"])
def test_a_constant_prediction_is_undefined_and_ranks_last(name):
    metric = METRICS[name]
    rows = make_scored(metric)
    score = metric(rows.replace_prediction(np.full(len(rows), 0.1)))
    assert np.isnan(score)
    assert metric.to_objective(score) < metric.to_objective(-1.0)


@pytest.mark.parametrize("name", GENERAL_METRICS)
def test_a_missing_prediction_makes_the_score_undefined(name):
    metric = METRICS[name]
    rows = make_scored(metric)
    rows.prediction[3] = np.nan
    estimate = Bootstrap(metric, rows, 1).estimate_score(rows)
    assert np.isnan([estimate.value, estimate.standard_error]).all()


def test_a_metric_that_groups_by_time_counts_a_block_as_often_as_it_is_drawn():
    def compute_step_mse(rows):
        assert (np.diff(rows.time) >= 0).all()
        return pd.Series((rows.target - rows.prediction) ** 2).groupby(rows.time).mean().mean()

    mse = METRICS["mse"]
    rows = replace(make_scored(mse), weight=np.ones(420))
    custom = Bootstrap(Metric("own", compute_step_mse, False, "l2", False, (), None), rows, 1)
    np.testing.assert_allclose(
        custom.score_resamples(rows), Bootstrap(mse, rows, 1).score_resamples(rows)[:100]
    )


def test_pearson_is_accurate_with_a_large_mean():
    metric = METRICS["weighted_pearson"]
    rows = make_scored(metric)
    assert metric(rows.replace_prediction(rows.prediction + 1e9)) == pytest.approx(
        compute_pearson(rows), rel=1e-6
    )


def test_the_interval_covers_zero_on_95_percent_of_noise_markets():
    steps, assets, horizon, markets = 2000, 4, 16, 400
    rng, metric, covered = np.random.default_rng(0), METRICS["weighted_pearson"], 0
    time = np.repeat(np.arange(steps), assets)
    for _ in range(markets):
        # Overlapping targets and correlated predictions and assets break an IID bootstrap.
        moves = rng.normal(size=(2, steps, assets)) + rng.normal(size=(2, steps, 1))
        target = lfilter(np.ones(horizon), 1, moves[0], axis=0).ravel()
        prediction = lfilter([1], [1, -0.95], moves[1], axis=0).ravel()
        rows = Scored(target, prediction, np.ones(len(time)), time)
        low, high = Bootstrap(metric, rows, horizon).estimate_score(rows).interval
        covered += low < 0 < high
    assert 0.92 <= covered / markets <= 0.98


def test_too_few_horizons_give_no_interval():
    rows = make_scored(METRICS["mse"])
    assert np.isnan(Bootstrap(METRICS["mse"], rows, 20).estimate_score(rows).interval).all()


def test_a_gain_is_positive_for_the_smaller_error():
    rows = make_scored(METRICS["mae"])
    gain = Bootstrap(METRICS["mae"], rows, 1).estimate_gain(
        rows.replace_prediction(rows.target), over=rows
    )
    assert 0 < gain.interval[0] < gain.value < gain.interval[1]


@pytest.mark.parametrize("rows", [0, 1, 80, 1280])
def test_postprocessing_matches_pandas_in_any_row_order(rows):
    rng = np.random.default_rng(0)
    time, values = rng.integers(10, size=rows), rng.normal(size=rows).round(1)
    values[5::30] = np.nan
    steps = pd.Series(values).groupby(time)
    demeaned = values - steps.transform("mean")
    ranks = (steps.rank() - 0.5) / steps.transform("count") - 0.5
    np.testing.assert_allclose(Postprocess(demean=True)(values, time), demeaned, atol=1e-15)
    np.testing.assert_allclose(Postprocess(rank=True)(values, time), ranks, atol=1e-15)
    order = time.argsort()
    for postprocess in (Postprocess(demean=True), Postprocess(rank=True)):
        in_order = postprocess(values[order], time[order])
        np.testing.assert_array_equal(in_order, postprocess(values, time)[order])
    positions = Postprocess(scale=2, shift=1, clip=(0, 2))(values, time)
    np.testing.assert_array_equal(positions, np.clip(2 * values + 1, 0, 2))
