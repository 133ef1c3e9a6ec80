"""Losses, AUC and CatBoost in whole runs: declared, stored, replayed and submitted."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import walkfold
from support.shortcuts import without_report  # noqa: F401
from support.stages import load_inputs, prepare_training
from walkfold import WalkfoldError
from walkfold.metrics import METRICS
from walkfold.models import LOSSES, MODELS, Task
from walkfold.models.ensemble import ModelSpec
from walkfold.submission.runner import load_requests, simulate_api

SETTINGS = {"time": "t", "asset": "id", "target": {"column": "y", "horizon": 1}, "trials": 0}
FEW_TREES = {"params": {"trees": 15, "learning_rate": 0.2}}
USER_CODE = """
import numpy as np
import walkfold

@walkfold.loss("shortage", parameter=2.0)
def compute_shortage_derivatives(rows):
    errors = rows.prediction - rows.target
    hessian = np.where(errors < 0, rows.parameter, 1.0)
    return hessian * errors, hessian
"""


def make_table(slope=0.7):
    rng, (t, asset) = np.random.default_rng(0), np.divmod(np.arange(1600), 8)
    x = rng.normal(size=len(t))
    return pl.DataFrame({"t": t, "id": asset, "x": x, "y": 1.0 * rng.poisson(np.exp(slope * x))})


@pytest.fixture
def restore_registries(monkeypatch):
    for registry in (LOSSES, METRICS, MODELS):
        monkeypatch.setattr(registry, "_items", dict(registry._items))
        monkeypatch.setattr(registry, "_origins", dict(registry._origins))


def test_a_model_overrides_training_which_overrides_the_metric():
    def list_losses(**settings):
        models = {"lightgbm": {}, "ridge": {"loss": "huber:2"}}
        inputs = load_inputs(make_table(), **SETTINGS, models=models, metric="mae", **settings)
        plan = prepare_training(inputs)[2]
        return [spec.task.loss for spec in plan.model_specs.values()], plan.transforms

    losses, transforms = list_losses()
    assert losses == ["l1", "huber:2"]
    assert {"log": True} in transforms
    assert list_losses(training={"loss": "tweedie:1.2"}) == (["tweedie:1.2", "huber:2"], [{}])


@pytest.mark.parametrize(
    ("name", "loss"), [("catboost", "tweedie:1.2"), ("lightgbm", "rank"), ("ridge", "poisson")]
)
def test_replay_matches_bulk(name, loss, tmp_path):
    if name == "catboost":
        pytest.importorskip(name)
    table, model = make_table(), {"loss": loss} | ({} if name == "ridge" else FEW_TREES)
    settings = SETTINGS | {"models": {name: model}, "metric": "weighted_pearson"}
    run = walkfold.run(table, tmp_path / "run", until=189, **settings)
    assert run.metrics["holdout"]["score"] > 0.4
    bulk = run.predictor().predict(table.filter(pl.col("t") > 189).drop("y"))
    assert_array_equal(walkfold.replay_run(run, table).predictions["prediction"], bulk)


def test_no_loss_finds_a_signal_in_noise(tmp_path):
    models = {"lightgbm": FEW_TREES | {"loss": "rank"}, "xgboost": FEW_TREES | {"loss": "huber"}}
    models["ridge"] = {"loss": "poisson"}
    run = walkfold.run(make_table(0), tmp_path, **SETTINGS, models=models, metric="r2")
    assert run.metrics["holdout"]["score"] < 0.01


@pytest.mark.usefixtures("restore_registries")
def test_a_run_owns_its_custom_loss(tmp_path):
    table, code = make_table(), tmp_path / "mine.py"
    code.write_text(USER_CODE)
    table.write_parquet(tmp_path / "rows.parquet")
    models = {"lightgbm": FEW_TREES | {"loss": "shortage:9"}}
    settings = SETTINGS | {"models": models, "code": code, "postprocess": {"fit": False}}
    run = walkfold.run(tmp_path / "rows.parquet", tmp_path / "run", **settings)
    code.unlink()
    del LOSSES._items["shortage"]
    (member,) = run.predictor().forecaster.iter_members()
    inputs = load_inputs(table, **SETTINGS)
    data, folds, _ = prepare_training(inputs)
    train = data.select_all_rows(folds.final_steps)
    assert member.predict_sample(train).mean() > train.target.mean() + 0.5
    assert_allclose(member.refit(train).predict_sample(train), member.predict_sample(train))
    repeated = walkfold.run(tmp_path / "run" / "experiment.toml", tmp_path / "repeated")
    assert repeated.metrics["holdout"]["score"] == run.metrics["holdout"]["score"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"training": {"loss": "tweedy"}}, "Did you mean 'tweedie'"),
        ({"training": {"loss": "tweedie:2"}}, "above 1 and below 2, not '2'"),
        ({"training": {"loss": "quantile:high"}}, "above 0 and below 1, not 'high'"),
        ({"training": {"loss": "poisson:1"}}, "has no parameter"),
        ({"training": {"loss": "log"}}, "does not suit a target of numbers"),
        (
            {"training": {"loss": "l1"}, "target": {"column": "y", "horizon": 1, "bins": [0.5]}},
            "of classes",
        ),
        ({"metric": "mase"}, "only a forecasting run"),
        ({"models": {"ridge": {"loss": "rank"}}}, "'ridge' does not implement the loss 'rank'"),
        ({"models": {"lightgbm": {"loss": "l1", "params": {"objective": "fair"}}}}, "sets both"),
    ],
)
def test_an_invalid_loss_or_metric_is_rejected_before_training(settings, message):
    with pytest.raises(WalkfoldError, match=message):
        load_inputs(make_table(), **SETTINGS | settings)


def test_auc_submits_the_probability_of_class_1(tmp_path):
    table = make_table().with_row_index("row")
    api = {"style": "loop", "module": "shops", "ids": ["row"], "columns": ["probability"]}
    settings = SETTINGS | {"target": {"column": "y", "horizon": 1, "bins": [0.5]}, "api": api}
    run = walkfold.run(table.head(1520), tmp_path, **settings, models="ridge", metric="auc")
    assert run.metrics["holdout"]["score"] > 0.65
    requests = load_requests(run.predictor().competition, table.tail(80))
    simulation = simulate_api(run.predictor(), requests)
    assert_array_equal(simulation.submission["probability"], simulation.predictions[:, 1])


@pytest.mark.usefixtures("restore_registries")
def test_a_user_model_may_replace_catboost_and_stored_models_keep_their_own():
    builtin = MODELS["catboost"]
    stored_builtin = ModelSpec(builtin, Task()).to_stored()

    @walkfold.model("catboost")
    class Replacement(walkfold.Estimator):
        def build(self, params, seed):
            return Ridge()

    predictor = walkfold.fit(make_table(), **SETTINGS, models="catboost")
    (member,) = predictor.forecaster.iter_members()
    assert member.model_spec.model_class is Replacement
    assert ModelSpec.from_stored(stored_builtin).model_class is builtin
    MODELS._items["catboost"] = builtin
    assert (
        ModelSpec.from_stored(member.model_spec.to_stored()).model_class.__name__ == "Replacement"
    )


@pytest.mark.parametrize("unit", [1e-3, 1e3])
@pytest.mark.parametrize(("metric", "log_factor"), [("mape", -1), ("rmspe", -1.5)])
def test_relative_metrics_train_toward_their_optimum_in_any_unit(metric, log_factor, unit):
    """For lognormal labels, the optimum is exp(log_factor * variance) times the median."""
    rng = np.random.default_rng(1)
    target = unit * rng.lognormal(0, 0.5, 1600) * (rng.random(1600) > 0.2)
    inputs = load_inputs(make_table().with_columns(y=target), **SETTINGS, metric=metric)
    data, folds, plan = prepare_training(inputs)
    assert plan.transforms == [{}, {"log": False}]
    train = data.select_all_rows(folds.final_steps)
    candidate = plan.build_default_candidate("ridge", {} if unit < 1 else {"log": False})
    spec = candidate.model_spec
    predictions = spec.fit(spec.prepare(train), candidate.params, 0).predict_sample(train)
    optimum = pytest.approx(unit * np.exp(log_factor * 0.25), rel=0.06)
    assert predictions.mean() == optimum
    spec, params = plan.baselines[-1].model_spec, plan.baselines[-1].params
    assert spec.fit(spec.prepare(train), params, 0).predict_sample(train).mean() == optimum
