"""Target transforms and recency settings that CV chooses."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm

import walkfold
from support.shortcuts import without_report  # noqa: F401
from support.stages import load_inputs, prepare_training
from walkfold import WalkfoldError
from walkfold.config.loading import load_experiment
from walkfold.models.target_transform import TargetTransform
from walkfold.tuning import tune_models

SETTINGS = {"time": "t", "asset": "id", "target": {"column": "y", "horizon": 1}, "models": "ridge"}


def make_table(build_label, steps=300, assets=12):
    """`build_label(t, x, noise)` takes arrays of [steps, assets]."""
    t, asset = np.indices((steps, assets))
    x, other, noise = np.random.default_rng(0).normal(size=(3, steps, assets))
    columns = {"t": t, "id": asset, "x": x, "other": other, "y": build_label(t, x, noise)}
    return pl.DataFrame({name: values.ravel() for name, values in columns.items()})


def build_volatile_label(t, x, noise):
    """One step in ten is 30 times as volatile, with the opposite signal."""
    return np.where(t % 10 == 0, -30, 1) * (x + noise)


def select_recipes(table, **settings):
    inputs = load_inputs(table, **SETTINGS | settings)
    tuning = tune_models(*prepare_training(inputs), inputs.config.search)
    return [candidate.recipe for candidate in tuning.candidates]


def list_transforms(table, **settings):
    return prepare_training(load_inputs(table, **SETTINGS | settings))[2].transforms


@walkfold.metric("best_asset_label", higher_is_better=True)
def best_asset_label(rows):
    best_rows = rows.prediction.reshape(-1, 12).argmax(axis=1)
    return rows.target[rows.step_starts + best_rows].mean()


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("step_pearson", "standardize"),
        ("step_spearman", "rank"),
        ("spread_sharpe", "rank"),
        ("best_asset_label", "rank"),
        ("weighted_pearson", None),
        ("rmse", None),
    ],
)
def test_per_step_metrics_default_to_per_step_labels(metric, expected):
    table = make_table(lambda t, x, noise: x + noise)
    assert list_transforms(table, metric=metric)[0].get("per_step") == expected


@pytest.mark.parametrize("form", ["demean", "standardize", "rank"])
def test_per_step_labels_match_polars(form):
    table = make_table(build_volatile_label)
    data, folds, _ = prepare_training(load_inputs(table, **SETTINGS))
    actual = TargetTransform(per_step=form).fit(data.select_all_rows(folds.final_steps))[1].target
    y = pl.col("y")
    expected = {
        "demean": y - y.mean(),
        "standardize": (y - y.mean()) / y.std(),
        "rank": (y.rank() - 0.5) / pl.len(),
    }[form]
    expected = table.select(expected.over("t"))["y"].to_numpy()
    expected = norm.ppf(expected) if form == "rank" else expected
    assert np.corrcoef(actual, expected)[0, 1] == pytest.approx(1, abs=1e-9)
    assert actual.mean() == pytest.approx(table["y"].mean())


def test_the_choice_is_reported_replayed_and_reused(tmp_path):
    table, settings = make_table(build_volatile_label), SETTINGS | {"metric": "step_pearson"}
    run = walkfold.run(table, tmp_path / "run", until=249, **settings)
    assert run.metrics["holdout"]["score"] > 0.4
    assert 'per_step = "standardize"' in str(run)
    replayed = walkfold.replay_run(run, table).predictions["prediction"]
    bulk = run.predictor().predict(table.filter(pl.col("t") > 249).drop("y"))
    np.testing.assert_array_equal(replayed, bulk)
    reused = walkfold.run(table, tmp_path / "reused", until=249, params_from=run, **settings)
    assert reused.metrics["members"] == run.metrics["members"]
    pinned = walkfold.fit(table, params_from=run, training={"clip": 0}, **settings)
    members = pinned.forecaster.iter_members()
    assert {member.model_spec.target_transform.per_step for member in members} == {None}


def test_a_declared_transform_is_kept():
    table = make_table(build_volatile_label)
    assert list_transforms(table, metric="step_pearson", training={"clip": 3}) == [{}]


@pytest.mark.parametrize(("training", "is_searched"), [({}, True), ({"clip": 2}, False)])
def test_a_presets_transform_is_searched_unless_the_user_sets_a_key(training, is_searched):
    config = load_experiment(preset="g-research", training=training)
    assert config.training.scale_by == "volatility"
    assert config.training.proposes_transforms == is_searched


@pytest.mark.parametrize(
    "training",
    [{"transforms": [{}, {"per_step": "rank"}]}, {"clip": 100, "transforms": "auto"}],
)
def test_cv_overturns_the_first_transform(training):
    table = make_table(build_volatile_label)
    assert "per_step" in select_recipes(table, metric="step_pearson", training=training)[0]


def test_skewed_labels_are_learned_on_a_log_scale():
    table = make_table(lambda t, x, noise: np.exp(3 + x + noise / 10))
    assert select_recipes(table, metric="rmse")[0] == {"log": True}


def test_a_trending_level_is_learned_relative_to_a_feature():
    table = make_table(lambda t, x, noise: t + noise).with_columns(level=pl.col("t") + 0.5)
    recipes = select_recipes(table, metric="rmse", models="lightgbm", trials=1)
    assert recipes[0] == {"relative_to": "level"}


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        ({"half_life": [0, 10, 1000]}, {"half_life": 10}),
        ({"half_life": {"low": 10, "high": 100_000, "log": True}}, {"half_life": 10}),
        ({"start": [0, 50]}, {"start": 50}),
        ({"start": {"low": 0, "high": 50}}, {"start": 50}),
    ],
)
def test_recency_is_searched_after_a_regime_change(training, expected):
    table = make_table(lambda t, x, noise: np.where(t < 50, -3, 1) * x + noise)
    recipe = select_recipes(table, metric="rmse", training=training | {"clip": 0}, trials=0)[0]
    assert recipe == expected


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"half_life": []}, "empty list"),
        ({"half_life": [5, -1]}, "half_life"),
        ({"transforms": [{"scale_by": "vol"}]}, "must name a feature"),
        ({"transforms": [{"scale": "x"}]}, "training.transforms"),
        ({"per_step": "rank"}, "different labels within a time step"),
    ],
)
def test_invalid_recipes_are_rejected(training, message):
    table = make_table(lambda t, x, noise: noise, assets=1)
    with pytest.raises(WalkfoldError, match=message):
        walkfold.fit(table, training=training, trials=0, **SETTINGS)


@pytest.mark.parametrize(("power", "is_member"), [(1, False), (2, True)])
def test_ramps_is_a_default_member_only_if_it_beats_ridge(power, is_member):
    table = make_table(lambda t, x, noise: x**power + noise)
    inputs = load_inputs(table, **SETTINGS | {"models": None, "trials": 1, "training": {"clip": 0}})
    candidates = tune_models(*prepare_training(inputs), inputs.config.search).candidates
    assert ("ramps" in {each.model_spec.model_class.name for each in candidates}) == is_member
