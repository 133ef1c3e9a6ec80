"""The metric sets the target transform, the class weights and the valid range of predictions."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, root_mean_squared_log_error

import walkfold
from support.shortcuts import without_report  # noqa: F401

KEYS = {"time": "day", "asset": "store", "horizon": 1, "trials": 0}


def generate_sales(store_effect=0.9, intercept=0.0):
    """Return rows whose log1p target is linear in `x` and `size`, with noise of 0.5."""
    rng = np.random.default_rng(1)
    day, store = np.indices((300, 8)).reshape(2, -1)
    x = rng.normal(size=len(day))
    log_sales = intercept + store_effect * store + 0.5 * x + rng.normal(0, 0.5, len(day))
    sales = np.expm1(log_sales).clip(0)
    return pl.DataFrame({"day": day, "store": store, "size": store, "x": x, "y": sales})


@pytest.mark.parametrize(
    ("model", "options", "limit"),
    [("ridge", {}, 0.53), ("lightgbm", {}, 0.65), ("ridge", {"relative_to": "level"}, 0.53)],
)
def test_rmsle_is_fitted_on_log1p(model, options, limit):
    rows = generate_sales(intercept=2).with_columns(level=(0.9 * pl.col("size") + 2).exp())
    train, test = rows.filter(pl.col("day") < 240), rows.filter(pl.col("day") >= 240)
    settings = {"metric": "rmsle", "models": model, "training": options}
    predictor = walkfold.fit(train, target="y", **settings, **KEYS)
    assert root_mean_squared_log_error(test["y"], predictor.predict(test)) < limit


@pytest.mark.parametrize("metric", ["rmsle", "smape"])
def test_relative_metrics_give_no_negative_prediction(metric, tmp_path):
    rows = generate_sales(store_effect=0.3, intercept=-1)
    run = walkfold.run(rows, tmp_path, target="y", metric=metric, models="ridge", **KEYS)
    assert run.predictions()["prediction"].min() == 0
    extreme = rows.tail(8).with_columns(day=300, x=-50.0, size=0)
    assert run.predictor().predict(extreme).tolist() == [0] * 8


def test_validation_keeps_to_the_bounds_of_the_api(tmp_path):
    rows = generate_sales().with_columns(y=pl.col("x"))
    rows = rows.with_columns(pl.col("y") + np.random.default_rng(2).normal(size=len(rows)))
    api = {"ids": ["day", "store"], "bounds": [-0.5, 0.5]}
    run = walkfold.run(rows, tmp_path, target="y", metric="rmse", models="ridge", api=api, **KEYS)
    predictions = run.predictions()["prediction"]
    assert (predictions.min(), predictions.max()) == (-0.5, 0.5)


@pytest.mark.parametrize(("model", "class_count"), [("ridge", 2), ("lightgbm", 2), ("ridge", 3)])
def test_balanced_accuracy_finds_rare_classes(model, class_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=8000)
    logits = np.column_stack([0 * x, 1.3 * x - 4, -1.3 * x - 4])[:, :class_count]
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    reference = LogisticRegression(class_weight="balanced").fit(x[:4000, None], y[:4000])
    expected = balanced_accuracy_score(y[4000:], reference.predict(x[4000:, None]))
    rows = pl.DataFrame({"t": range(8000), "x": x, "y": y})
    target = {"column": "y", "classes": class_count, "horizon": 1}
    predictor = walkfold.fit(
        rows[:4000], time="t", target=target, metric="balanced_accuracy", models=model, trials=0
    )
    actual = balanced_accuracy_score(y[4000:], predictor.predict(rows[4000:]).argmax(axis=1))
    assert actual > expected - 0.06 > 1 / class_count
