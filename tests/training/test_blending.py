"""Baselines as ensemble members, and post-processing fitted on OOF predictions."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import walkfold
from support.shortcuts import without_report  # noqa: F401
from support.stages import list_identities, load_inputs, prepare_training
from support.tables import SETTINGS, learnable_table, quick_run
from walkfold import WalkfoldError
from walkfold.config.postprocess import PostprocessConfig
from walkfold.core.training_set import Panel
from walkfold.metrics import METRICS
from walkfold.models import Range
from walkfold.models.ensemble import Ensemble
from walkfold.models.postprocess import Postprocess
from walkfold.submission.retrain import RetrainSpec, collect_retrain_files
from walkfold.training import cross_validation
from walkfold.training.baseline_members import fit_baseline_weights
from walkfold.training.oof_rows import OofRows
from walkfold.training.postprocess_search import PostprocessSearch

ROW_COUNT = 6000
WITH_BASELINES = {"models": "ridge", "trials": 0, "ensemble": {"baselines": True}}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fit_steps(metric, target, prediction, features=None, width=1, weight=None, **settings):
    features = np.ones((1, ROW_COUNT)) if features is None else np.array(features)
    time, asset = np.divmod(np.arange(ROW_COUNT), width)
    panel = Panel(
        tuple("abc"[: len(features)]),
        features.T.astype(np.float32),
        time,
        asset.astype(np.int32),
        target.astype(np.float64),
        np.ones(ROW_COUNT) if weight is None else weight,
        {"risk_free_rate": np.zeros(ROW_COUNT)},
    )
    rows = OofRows(panel.sample(np.arange(ROW_COUNT)), time[[2000, 4000]], 1)
    config, metric = PostprocessConfig(**settings), METRICS[metric]
    search = PostprocessSearch(config, metric, metric.name == "step_pearson", rows, prediction)
    return search.fit_steps(config.build_initial().restrict_range(metric.bounds))


def test_overconfident_and_biased_predictions_are_calibrated(rng):
    signal, noise = rng.normal(size=(2, ROW_COUNT))
    steps = fit_steps("rmse", 100 + signal + noise, 99.7 + 2 * signal)
    assert steps.scale == 0.5
    assert steps(np.array([99.7]), np.zeros(1, int)) == pytest.approx(100, abs=0.1)


@pytest.mark.parametrize("metric", ["rmse", "mae", "step_pearson", "weighted_pearson"])
def test_calibrated_predictions_get_no_step(rng, metric):
    signal, noise, *features = rng.normal(size=(4, ROW_COUNT))
    assert fit_steps(metric, signal + noise, signal, features, width=40) == Postprocess()


def test_declared_values_stay_and_lists_and_ranges_are_searched(rng):
    signal, noise = rng.normal(size=(2, ROW_COUNT))
    arguments = ("rmse", signal + noise, 2 * signal)
    assert fit_steps(*arguments, scale=3.0).scale == 3
    assert fit_steps(*arguments, fit=False) == Postprocess()
    assert fit_steps(*arguments, scale=(2.0, 0.45, 0.1)).scale == 0.45
    assert fit_steps(*arguments, scale=Range(0, 4)).scale == 0.5


def test_labels_relative_to_an_index_get_weighted_demeaning(rng):
    signal, noise = rng.normal(size=(2, ROW_COUNT // 4, 4))
    weight, labels = np.tile([20.0, 1, 1, 1], ROW_COUNT // 4), signal + noise
    labels -= np.average(labels, 1, weight[:4], keepdims=True)
    steps = fit_steps("mse", labels.ravel(), signal.ravel(), [weight], width=4, weight=weight)
    expected = signal - np.average(signal, 1, weight[:4], keepdims=True)
    actual = steps(signal.ravel(), np.arange(ROW_COUNT) // 4, weight[:, None])
    assert_allclose(actual, expected.ravel(), atol=1e-12)


def test_exposure_to_an_unpredictive_feature_is_neutralized(rng):
    signal, noise, exposure = rng.normal(size=(3, ROW_COUNT))
    steps = fit_steps("step_pearson", signal + noise, signal + exposure, [exposure], width=40)
    assert (steps.neutralize, steps.exposure_columns) == (1, (0,))


def test_neutralization_matches_least_squares_in_any_row_order(rng):
    values, features, time = rng.normal(size=40), rng.normal(size=(40, 4)), np.arange(40) // 20
    features[:, 2], features[:, 3] = 3 * features[:, 0], 7
    steps = Postprocess(neutralize=0.5, exposure_columns=(0, 1, 2, 3))
    actual, order = steps(values, time, features), rng.permutation(40)
    centered = features[:20, :2] - features[:20, :2].mean(axis=0)
    fitted = centered @ np.linalg.lstsq(centered, values[:20])[0]
    assert_allclose(actual[:20], values[:20] - 0.5 * fitted, atol=1e-12)
    assert_array_equal(steps(values[order], time[order], features[order]), actual[order])


def test_class_thresholds_move_for_balanced_accuracy(rng):
    probability = rng.beta(1, 6, ROW_COUNT)
    labels, prediction = rng.random(ROW_COUNT) < probability, np.c_[1 - probability, probability]
    assert fit_steps("balanced_accuracy", labels, prediction).class_weights == (1, 4)
    assert fit_steps("log_loss", labels, prediction) == Postprocess()


def test_positions_fall_as_volatility_rises(rng):
    volatility, unrelated = rng.uniform(0.004, 0.02, (2, ROW_COUNT))
    returns, features = rng.normal(0.001, volatility), [unrelated, volatility]
    steps = fit_steps("penalised_sharpe", returns, np.zeros(ROW_COUNT), features)
    rows = np.array([[1, 0.006], [1, 0.018], [1, np.nan]])
    calm, volatile, unknown = steps(np.zeros(3), np.arange(3), rows)
    assert calm > unknown == 1 > volatile


def test_a_blocks_postprocessing_does_not_depend_on_its_own_labels():
    data, folds, plan = prepare_training(load_inputs(learnable_table(), **SETTINGS, metric="rmse"))
    sample = data.select_trainable_rows(folds.holdout.train)
    block = (3 * sample.time // (sample.time[-1] + 1)).astype(np.int16)
    prediction, plan = 2 * sample.target, replace(plan, baselines=())
    changed = replace(sample, target=np.where(block == 1, prediction, sample.target))
    before, after = (
        cross_validation._cross_fit_blend(data, plan, each, [prediction], block)[2].prediction
        for each in (sample, changed)
    )
    assert_array_equal(before[block == 1], after[block == 1])
    assert not np.allclose(before[block == 0], after[block == 0])


def test_an_asset_effect_that_the_model_misses_comes_from_the_baseline(tmp_path):
    table = learnable_table().with_columns(y=(pl.col("a") + pl.col("c") + pl.col("id")) / 1000)
    settings = WITH_BASELINES | {"models": {"lightgbm": {"params": {"use_asset": False}}}}
    run = quick_run(tmp_path, table.drop("c"), metric="step_spearman", **settings)
    model, baseline = run.metrics["members"]
    assert baseline["params"]["kind"] == "asset mean rank"
    assert run.metrics["cv"]["score"] > baseline["score"] > model["score"]
    assert run.metrics["holdout"]["baseline"]["gain"] > 0
    assert walkfold.select_features(run, data=table.drop("c")).groups
    unseen = pl.DataFrame({"t": 400, "id": [0, 5, 99], "a": 0.0, "b": 0.0})
    low, high, new = run.predictor().predict(unseen)
    assert low < new < high


def test_one_extreme_label_reaches_no_baseline_and_no_step():
    table = learnable_table().with_columns(y=pl.col("id") + pl.col("c")).drop("c")
    table[1000, "y"] = 999_999.0
    predictor = walkfold.fit(table, **SETTINGS | WITH_BASELINES, metric="rmse", until=398)
    assert_allclose(predictor.predict(table.tail(6)), np.arange(6), atol=0.3)


def test_baselines_join_only_if_no_model_is_named():
    default, named = (
        prepare_training(load_inputs(learnable_table(), **SETTINGS, **extra, metric="mae"))[2]
        for extra in ({}, {"models": "ridge"})
    )
    assert [each.params["kind"] for each in default.baselines] == ["asset median", "constant"]
    assert not named.baselines


def test_settings_in_the_released_form_fit_nothing_and_keep_their_identity():
    declared = {"demean": False, "rank": False, "scale": 1.0, "shift": 0.0}
    models = ["lightgbm", "ridge", "ramps"]
    released = load_inputs(learnable_table(), **SETTINGS, models=models, postprocess=declared)
    assert prepare_training(released)[2].postprocess_config is None
    assert list_identities(released)[0] in list_identities(
        load_inputs(learnable_table(), **SETTINGS)
    )


def test_feature_steps_are_stored_and_equal_in_bulk_and_in_ticks():
    table = learnable_table().with_columns(size=pl.col("c").abs())
    steps = {"neutralize": 0.5, "neutralize_features": ["b"], "demean_weight": "size"}
    steps |= {"volatility_target": {"low": 0.5, "high": 2}, "volatility": "size"}
    settings = SETTINGS | WITH_BASELINES | {"postprocess": steps, "until": 389}
    predictor, later = walkfold.fit(table, **settings), table.filter(pl.col("t") > 389)
    fitted, names = predictor.forecaster.postprocess, predictor.features.names
    assert [names[column] for column in fitted.columns] == ["b", "size", "size"]
    assert Ensemble.from_stored(predictor.forecaster.to_stored()).postprocess == fitted
    assert Postprocess().restore_steps(fitted.describe_steps(names), names) == fitted
    bulk = predictor.copy().predict(later)
    ticks = [predictor.predict(tick.reverse())[::-1] for tick in later.partition_by("t")]
    assert_array_equal(np.concatenate(ticks), bulk)


def test_fitted_steps_and_baselines_survive_retraining_reuse_and_blending(tmp_path):
    (data := tmp_path / "data").mkdir()
    table = learnable_table().with_columns(y=pl.col("a") + pl.col("id"), size=pl.col("c").abs())
    table.write_csv(data / "train.csv")
    steps = {"demean_weight": "size", "scale": [1.1, 0.9]}
    models = {"lightgbm": {"params": {"use_asset": False, "trees": 10}}}
    settings = (
        SETTINGS | WITH_BASELINES | {"metric": "rmse", "postprocess": steps, "models": models}
    )
    run = walkfold.run(data / "train.csv", tmp_path / "run", **settings)
    assert run.metrics["members"][1]["weight"] > 0
    (kernel := tmp_path / "kernel").mkdir()
    for name, content in collect_retrain_files(
        run, run.predictor().competition.to_stored()
    ).items():
        (kernel / name).write_bytes(content)
    reused = walkfold.run(data / "train.csv", tmp_path / "reused", params_from=run, **settings)
    blended = walkfold.blend_runs(run, reused, out=tmp_path / "blend")
    tick = table.tail(6).with_columns(t=400)
    retrained = RetrainSpec.load(kernel, data).train_predictor()
    for predictor in (retrained, reused.predictor(), blended.predictor()):
        assert_allclose(predictor.predict(tick), run.predictor().predict(tick), atol=1e-12)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"neutralize": [0.5, 2]}, "neutralize must be from 0 to 1, not 2"),
        ({"scale": []}, "scale has no choices"),
        ({"volatility": "z"}, "volatility must name a feature, not 'z'"),
        ({"class_weights": [1, 2]}, "has 2 values, but the target has 0 classes"),
    ],
)
def test_invalid_steps_are_rejected_before_training(steps, message):
    with pytest.raises(WalkfoldError, match=message):
        load_inputs(learnable_table(), **SETTINGS, postprocess=steps)


@pytest.mark.parametrize(("effect", "has_weight"), [(0.0, False), (0.2, True)])
def test_a_baseline_needs_skill_under_a_correlation(rng, effect, has_weight):
    data, folds, _ = prepare_training(load_inputs(learnable_table(), **SETTINGS))
    sample = data.select_trainable_rows(folds.holdout.train)
    model, baseline, noise = rng.normal(size=(3, len(sample)))
    noise -= baseline * (noise @ baseline) / (baseline @ baseline)  # No correlation by chance.
    rows = OofRows(replace(sample, target=effect * baseline + noise), sample.time[:1], 1)
    metric = METRICS["weighted_pearson"]
    weights = fit_baseline_weights(rows, model, [baseline], metric, True, Postprocess())
    assert (weights[1] > 0) == has_weight
