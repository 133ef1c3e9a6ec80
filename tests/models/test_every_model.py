"""Checks that run for every registered model."""

from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

from support.panels import compute_inputs, make_panel, replace_features, save_and_load, split_panel
from walkfold.core import training_set
from walkfold.models import MODELS, Estimator, Range, Task, model
from walkfold.models.baseline import Baseline
from walkfold.models.ensemble import EnsembleMember, ModelSpec
from walkfold.models.networks.models import Network
from walkfold_features import WalkfoldError
from walkfold_features.serialization.user_code import is_user_defined


@model("extra-trees-of-the-suite")
class ExtraTrees(Estimator):
    defaults = {"n_estimators": 10, "min_samples_leaf": 5}  # noqa: RUF012
    space = {"min_samples_leaf": Range(1, 50)}  # noqa: RUF012

    def build(self, params, seed):
        if self.task.classes:
            return ExtraTreesClassifier(**params, random_state=seed)
        criterion = "absolute_error" if self.task.loss == "l1" else "squared_error"
        return ExtraTreesRegressor(**params, criterion=criterion, random_state=seed)


FAST_PARAMS = {"trees": 40, "epochs": 7, "window": 3, "batch_size": 128, "warm_up": 5}
MODEL_CLASSES = [
    model_class
    for _, model_class in MODELS.items()
    if not is_user_defined(model_class) and model_class is not Baseline  # It learns no feature.
] + [ExtraTrees]


def make_case(model_class, *arguments):
    library = "torch" if issubclass(model_class, Network) else model_class.name
    missing = library in ("torch", "catboost") and not find_spec(library)
    marks = pytest.mark.skipif(missing, reason=f"{library} is not installed")
    return pytest.param(
        model_class, *arguments, id="-".join([model_class.name, *map(str, arguments)]), marks=marks
    )


for_each_model = pytest.mark.parametrize(
    "model_class", [make_case(model_class) for model_class in MODEL_CLASSES]
)
for_each_model_and_task = pytest.mark.parametrize(
    ("model_class", "classes", "per_asset"),
    [
        make_case(model_class, *variant)
        for model_class in MODEL_CLASSES
        for variant in [(0, False), (2, False), (3, False), (0, True)]
    ],
)


def get_fast_params(model_class):
    params = model_class.defaults | {
        name: FAST_PARAMS[name] for name in FAST_PARAMS.keys() & model_class.defaults
    }
    if "learning_rate" in params:
        params["learning_rate"] *= 4
    return params


def fit_model(model_class, train, classes=0, per_asset=False, threads=1, seed=0, **changes):
    spec = ModelSpec(
        model_class, Task("log" if classes else "l2", classes, threads), per_asset=per_asset
    )
    return spec.fit(spec.prepare(train), get_fast_params(model_class) | changes, seed)


@cache
def get_fitted_case(model_class, classes=0, per_asset=False):
    train, valid = split_panel(make_panel(classes=classes))
    member = fit_model(model_class, train, classes, per_asset)
    return member, train, valid, member.predict_sample(valid)


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-9 * np.abs(expected).max())


@for_each_model_and_task
def test_model_learns_a_synthetic_signal(model_class, classes, per_asset):
    _, _, valid, predictions = get_fitted_case(model_class, classes, per_asset)
    assert predictions.dtype == np.float64
    if classes:
        assert predictions.shape == (len(valid), classes)
        assert predictions.min() >= 0
        assert_allclose(predictions.sum(axis=1), 1)
        assert (predictions.argmax(axis=1) == valid.target).mean() > 1 / classes + 0.2
    else:
        assert predictions.shape == (len(valid),)
        assert np.mean((predictions - valid.target) ** 2) < 0.65 * valid.target.var()


@for_each_model_and_task
def test_staged_predictions_match_separate_fits(model_class, classes, per_asset):
    member, train, valid, unchanged = get_fitted_case(model_class, classes, per_asset)
    spec, params = member.model_spec, member.params
    prepared = spec.prepare(train)
    stages = list(spec.staged_predict(prepared, params, 0, valid))
    assert any(params | changes == params for changes, _ in stages)
    for changes, predictions in stages[:: max(1, len(stages) // 2)]:
        refitted = changes and spec.fit(prepared, params | changes, 0)
        assert_close(predictions, refitted.predict_sample(valid) if refitted else unchanged)


@for_each_model_and_task
def test_a_loaded_model_reproduces_the_validation_predictions(
    model_class, classes, per_asset, tmp_path
):
    member, _, valid, predictions = get_fitted_case(model_class, classes, per_asset)
    loaded = EnsembleMember.from_stored(save_and_load(member.to_stored(), tmp_path))
    assert_array_equal(loaded.predict_sample(valid), predictions)
    inputs = compute_inputs(loaded.fitted, valid.panel)[valid.rows]
    assert_array_equal(loaded.predict(inputs, valid.asset, valid.time), predictions)


@for_each_model_and_task
def test_rows_are_predicted_independently(model_class, classes, per_asset):
    member, _, valid, _ = get_fitted_case(model_class, classes, per_asset)
    inputs = compute_inputs(member.fitted, valid.panel)[valid.rows]
    expected = member.fitted.predict(inputs, valid.asset)
    for rows in ([7], [200, 3, 3, 90], np.arange(len(valid))[::-1]):
        assert_array_equal(member.fitted.predict(inputs[rows], valid.asset[rows]), expected[rows])
    assert member.fitted.predict(inputs[:0], valid.asset[:0]).shape == expected[:0].shape


@for_each_model_and_task
def test_unseen_assets_and_missing_features_get_bounded_predictions(
    model_class, classes, per_asset
):
    member, train, valid, _ = get_fitted_case(model_class, classes, per_asset)
    inputs = compute_inputs(member.fitted, valid.panel)[valid.rows[:4]]
    inputs[2:] = np.nan
    predictions = member.fitted.predict(inputs, np.array([-1, 9999, -1, 0], np.int32))
    assert (np.abs(predictions) <= 2 * np.abs(train.target).max()).all()


@for_each_model
def test_the_seed_fixes_the_result_on_any_number_of_threads(model_class):
    _, train, valid, predictions = get_fitted_case(model_class)
    assert_array_equal(fit_model(model_class, train, threads=3).predict_sample(valid), predictions)
    if model_class.space:  # Ridge and ramps are deterministic.
        assert not np.allclose(
            fit_model(model_class, train, seed=1).predict_sample(valid), predictions
        )


@for_each_model
def test_rows_outside_the_sample_do_not_affect_the_fit(model_class):
    _, train, valid, predictions = get_fitted_case(model_class)
    features, target = train.panel.features.copy(), train.panel.target.copy()
    features[valid.rows], target[valid.rows] = 1e3, -1
    corrupted = replace_features(
        replace(train, panel=replace(train.panel, target=target)), features
    )
    assert_array_equal(fit_model(model_class, corrupted).predict_sample(valid), predictions)


@for_each_model
def test_sample_weights_affect_the_fit(model_class):
    _, train, valid, _ = get_fitted_case(model_class)
    is_flipped = np.arange(len(train)) % 3 > 0
    mixed = replace(train, target=np.where(is_flipped, -train.target, train.target))
    member = fit_model(model_class, replace(mixed, weight=np.where(is_flipped, 0.01, 1)))
    assert np.corrcoef(member.predict_sample(valid), valid.target)[0, 1] > 0.5


@for_each_model
def test_l1_loss_predicts_the_median(model_class):
    _, train, valid, _ = get_fitted_case(model_class)
    outliers = 0.015 * (np.arange(len(train)) % 5 == 0)  # They raise the mean by 0.003.
    spec = ModelSpec(model_class, Task("l1"))
    prepared = spec.prepare(replace(train, target=train.target + outliers))
    predictions = spec.fit(prepared, get_fast_params(model_class), 0).predict_sample(valid)
    assert abs(np.median(predictions - valid.target)) < 0.0006
    assert np.corrcoef(predictions, valid.target)[0, 1] > 0.5


@for_each_model
def test_predictions_are_equivariant_to_the_target_scale(model_class):
    _, train, valid, predictions = get_fitted_case(model_class)
    member = fit_model(model_class, replace(train, target=train.target * 2**20))
    assert_close(member.predict_sample(valid) / 2**20, predictions)


@for_each_model
def test_a_class_absent_from_training_has_low_probability(model_class):
    train, valid = split_panel(make_panel(classes=3))
    predictions = fit_model(model_class, train[train.target != 1], classes=3).predict_sample(valid)
    assert predictions.shape == (len(valid), 3)
    assert predictions[:, 1].mean() < 0.1


@for_each_model
def test_a_constant_target_is_predicted_from_few_rows(model_class):
    _, train, valid, _ = get_fitted_case(model_class)
    flat = replace_features(train[:6], np.full_like(train.panel.features, np.nan))
    member = fit_model(model_class, replace(flat, target=np.full(6, 1e-3)))
    assert_allclose(member.predict_sample(valid), 1e-3, rtol=1e-6)


@for_each_model
def test_a_sample_read_in_chunks_gives_the_same_model(model_class, monkeypatch):
    _, train, valid, predictions = get_fitted_case(model_class)
    monkeypatch.setattr(training_set, "CHUNK_BYTES", 4096)
    chunked = fit_model(model_class, train[:]).predict_sample(valid[:])
    if model_class.name == "xgboost":  # Its bin edges come from merging a sketch of each chunk.
        assert np.corrcoef(chunked, predictions)[0, 1] > 0.99
    else:
        assert_close(chunked, predictions)


@pytest.mark.parametrize(
    ("model_class", "name"), [make_case(k, name) for k in MODEL_CLASSES for name in k.space]
)
def test_each_searched_parameter_changes_the_predictions(model_class, name):
    member, train, valid, predictions = get_fitted_case(model_class)
    values = model_class.space[name]
    values = (values.low, values.high) if isinstance(values, Range) else values
    for value in values:
        member.model_spec.model.check({name: value})
    other = next(value for value in reversed(values) if value != member.params[name])
    assert not np.allclose(
        fit_model(model_class, train, **{name: other}).predict_sample(valid), predictions
    )


@for_each_model
def test_starting_points_pass_the_check_and_a_misspelling_does_not(model_class):
    instance = model_class(Task())
    for changes in ({}, *model_class.starting_points):
        instance.check(model_class.defaults | changes)
    name = max(model_class.defaults, key=len)
    with pytest.raises(WalkfoldError, match=f"Did you mean '{name}'"):
        instance.check({name + "x": 1})
