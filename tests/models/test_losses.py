"""Each loss in each model, compared with the libraries' own objectives and with scikit-learn."""

from dataclasses import replace

import lightgbm
import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import expit, huber
from scipy.stats import median_abs_deviation
from sklearn.linear_model import QuantileRegressor, TweedieRegressor

from support.panels import make_panel, save_and_load, split_panel
from walkfold import LossInput, WalkfoldError, loss
from walkfold.models import LOSSES, MODELS, Task
from walkfold.models.ensemble import EnsembleMember, ModelSpec
from walkfold.models.linear import build_regression
from walkfold.models.trees.boosting import append_asset_column
from walkfold.models.trees.objective import MAX_LINK_STEP

TREE_MODELS = ["lightgbm", "xgboost", "catboost"]
FAST_PARAMS = {"trees": 25, "learning_rate": 0.2}
TRAIN, VALID = split_panel(make_panel())


def compute_count_mean(sample):
    return 3 * np.exp(0.7 * np.nan_to_num(sample.features[:, 0]).astype(float))


COUNTS = replace(TRAIN, target=np.random.default_rng(0).poisson(compute_count_mean(TRAIN)) * 1.0)


@loss("expectile-of-the-suite", parameter=0.5, bounds=(0, 1))
def compute_expectile_derivatives(rows):
    errors = rows.prediction - rows.target
    hessian = np.where(errors < 0, rows.parameter, 1 - rows.parameter)
    return hessian * errors, hessian


def get_params(name):
    if name in TREE_MODELS:
        pytest.importorskip(name)
        return FAST_PARAMS
    if name == "mlp":
        pytest.importorskip("torch")
        return {"epochs": 12, "batch_size": 64, "learning_rate": 0.02, "dropout": 0.0}
    return {"units": 30, "warm_up": 5} if name == "esn" else {}


def fit_member(name, declaration, train, classes=0, **params):
    spec = ModelSpec(MODELS[name], Task(declaration, classes))
    return spec.fit(spec.prepare(train), get_params(name) | params, 0)


@pytest.mark.parametrize(
    ("name", "declaration"),
    [(name, "tweedie:1.3") for name in [*TREE_MODELS, "ridge", "ramps", "esn", "mlp"]]
    + [(name, each) for name in TREE_MODELS for each in ("rank", "expectile-of-the-suite:0.6")]
    + [("mlp", "poisson")],
)
def test_staged_and_stored_predictions_match_the_fit(name, declaration, tmp_path):
    member = fit_member(name, declaration, COUNTS)
    spec, predictions = member.model_spec, member.predict_sample(VALID)
    assert np.corrcoef(predictions, compute_count_mean(VALID))[0, 1] > 0.6
    center = np.median if declaration == "rank" else np.mean
    assert predictions.mean() == pytest.approx(center(compute_count_mean(VALID)), rel=0.25)
    loaded = EnsembleMember.from_stored(save_and_load(member.to_stored(), tmp_path))
    assert_array_equal(loaded.predict_sample(VALID), predictions)
    if name != "mlp":
        changes, staged = next(spec.staged_predict(spec.prepare(COUNTS), member.params, 0, VALID))
        refitted = fit_member(name, declaration, COUNTS, **changes)
        assert_allclose(staged, refitted.predict_sample(VALID), rtol=1e-9)


@pytest.mark.parametrize("declaration", ["poisson", "tweedie:1.3"])
def test_a_log_link_matches_lightgbm_trained_on_its_own_objective(declaration):
    # Without penalties, the scale of the Hessians does not affect the trees.
    stumps = {"trees": 8, "max_depth": 1, "l2_share": 0, "leaf_share": 0, "feature_fraction": 1}
    model = MODELS["lightgbm"](Task(declaration))
    data, params = model.prepare(COUNTS), model.defaults | FAST_PARAMS | stumps
    predictions = model.fit(data, params, 0).predict_sample(VALID)
    native = model.build_native_params(data, params, 0) | {"max_delta_step": MAX_LINK_STEP}
    native |= {"objective": "tweedie", "tweedie_variance_power": model.task.variance_power}
    booster = lightgbm.train(
        native, model.get_binned_dataset(data, params).set_label(COUNTS.target), 8
    )
    assert_allclose(predictions, booster.predict(append_asset_column(VALID)), rtol=1e-5)


def test_a_log_link_matches_the_predictions_of_the_xgboost_booster(monkeypatch):
    boosters, train = [], xgboost.train
    monkeypatch.setattr(
        xgboost, "train", lambda *a, **k: boosters.append(train(*a, **k)) or boosters[0]
    )
    predictions = fit_member("xgboost", "tweedie", COUNTS).predict_sample(VALID)
    boosters[0].set_param({"objective": "reg:tweedie"})
    margin = np.full(len(VALID), np.log(np.average(COUNTS.target, weights=COUNTS.weight)))
    expected = boosters[0].inplace_predict(append_asset_column(VALID), base_margin=margin)
    assert_allclose(predictions, expected, rtol=1e-5)


@pytest.mark.parametrize("name", [*TREE_MODELS, "ridge", "mlp"])
def test_a_quantile_has_its_coverage(name):
    predictions = fit_member(name, "quantile:0.8", TRAIN).predict_sample(VALID)
    assert (VALID.target < predictions).mean() == pytest.approx(0.8, abs=0.07)
    assert np.corrcoef(predictions, VALID.target)[0, 1] > 0.7


@pytest.mark.parametrize(
    ("name", "declaration"),
    [(name, "huber") for name in [*TREE_MODELS, "ridge", "mlp"]]
    + [(name, "rank") for name in TREE_MODELS],
)
def test_outliers_do_not_mask_the_signal(name, declaration):
    train = replace(TRAIN, target=TRAIN.target + 1.0 * (np.arange(len(TRAIN)) % 37 == 0))
    predictions = fit_member(name, declaration, train).predict_sample(VALID)
    assert np.mean((predictions - VALID.target) ** 2) < 0.5 * VALID.target.var()


@pytest.mark.parametrize("declaration", ["poisson", "tweedie:1.1"])
@pytest.mark.parametrize("name", TREE_MODELS)
def test_a_log_link_does_not_diverge_on_sparse_spikes(name, declaration):
    spikes = replace(TRAIN, target=1000.0 * (TRAIN.features[:, 0] > 2.3))
    params = {"l2_share": 1e-5} | ({"depth": 6} if name == "catboost" else {"leaf_share": 0})
    predictions = fit_member(name, declaration, spikes, **params).predict_sample(TRAIN)
    assert 500 < predictions.max() < 3000


def test_rank_ignores_the_level_of_a_time_step():
    level = np.random.default_rng(0).normal(size=TRAIN.time.max() + 1)[TRAIN.time]
    shifted = replace(TRAIN, target=TRAIN.target + level)
    original, other = (fit_member("lightgbm", "rank", train) for train in (TRAIN, shifted))
    correlation = np.corrcoef(original.predict_sample(VALID), other.predict_sample(VALID))[0, 1]
    assert correlation == pytest.approx(1, abs=1e-6)


def test_rank_gradients_sum_over_all_pairs_of_a_small_step():
    target, scores = np.array([1.0, 3, 3, 0, 7]), np.array([0.3, -1, 2, 0.5, 9])
    rows = LossInput(target, scores, np.ones(5), np.array([0, 0, 0, 0, 1]), np.nan, 1.13)
    outcomes = (1 + np.sign(target[:4, None] - target[:4])) / 2
    expected = (expit(scores[:4, None] - scores[:4]) - outcomes).sum(axis=1) * 2 / 3
    assert_allclose(LOSSES["rank"](rows)[0], [*expected, 0])


@pytest.mark.parametrize("declaration", ["poisson", "tweedie:1.6", "quantile:0.2", "huber:0.5"])
def test_the_linear_solver_matches_an_independent_one(declaration):
    train, task = COUNTS[:300], Task(declaration)
    inputs = np.nan_to_num(train.features).astype(float)
    solution = build_regression(lambda rows: [(inputs, rows)], train, task).solve(0)[:, 0]
    if task.loss_name == "huber":
        threshold = 0.5 * median_abs_deviation(train.target, scale="normal")
        expected = minimize(
            lambda b: train.weight @ huber(threshold, inputs @ b[:-1] + b[-1] - train.target),
            np.zeros(5),
        ).x
    else:
        reference = (
            QuantileRegressor(quantile=0.2, alpha=0)
            if task.quantile
            else TweedieRegressor(power=task.variance_power, alpha=0, link="log")
        ).fit(inputs, train.target, sample_weight=train.weight)
        expected = [*reference.coef_, reference.intercept_]
    assert_allclose(solution, expected, atol=0.04 if task.quantile else 0.004)


@pytest.mark.parametrize("name", TREE_MODELS)
def test_a_custom_squared_error_matches_the_built_in_one(name):
    params = {"feature_fraction": 1} if name == "lightgbm" else {}
    custom, built_in = (
        fit_member(name, declaration, TRAIN, **params).predict_sample(VALID)
        for declaration in ("expectile-of-the-suite", "l2")
    )
    assert np.std(custom - built_in) < (0.2 if name == "catboost" else 0.01) * built_in.std()


@pytest.mark.parametrize("name", TREE_MODELS)
def test_a_custom_loss_with_a_logit_link_predicts_probabilities(name):
    @loss("logistic-of-the-suite", link="logit")
    def compute_logistic_derivatives(rows):
        probability = expit(rows.prediction)
        return probability - rows.target, probability * (1 - probability)

    train, valid = split_panel(make_panel(classes=2))
    custom, built_in = (
        fit_member(name, declaration, train, 2).predict_sample(valid)
        for declaration in ("logistic-of-the-suite", "log")
    )
    assert np.abs(custom - built_in).mean() < 0.06


def test_a_linear_model_falls_back_to_squared_error():
    ranked, squared = (fit_member("ridge", each, TRAIN) for each in ("rank", "l2"))
    assert_array_equal(ranked.predict_sample(VALID), squared.predict_sample(VALID))


@pytest.mark.parametrize("declaration", ["poisson", "huber", "quantile:0.9", "rank"])
@pytest.mark.parametrize("name", TREE_MODELS)
def test_an_all_zero_target_is_predicted(name, declaration):
    member = fit_member(name, declaration, replace(TRAIN, target=0 * TRAIN.target), trees=3)
    assert_allclose(member.predict_sample(VALID), 0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "declaration", "train", "message"),
    [
        ("lightgbm", "poisson", TRAIN, "labels of at least 0, but the lowest is -0.00"),
        ("ridge", "tweedie", TRAIN, "labels of at least 0"),
        ("xgboost", "rank", TRAIN[TRAIN.asset == 0], "every training step has 1 row"),
    ],
)
def test_unsuitable_labels_are_rejected(name, declaration, train, message):
    with pytest.raises(WalkfoldError, match=message):
        fit_member(name, declaration, train)


@pytest.mark.parametrize(
    ("derive", "message"),
    [
        (lambda errors: errors, r"must return \(gradient, hessian\)"),
        (lambda errors: (errors[1:], 1), r"returned shapes \[\(\d+,\), \(\)\]"),
        (lambda errors: (errors * np.nan, 1), "finite gradients"),
        (lambda errors: (np.sign(errors), 0), "Hessians from 0 to 0"),
    ],
)
def test_invalid_derivatives_are_rejected(derive, message):
    loss("invalid-of-the-suite")(lambda rows: derive(rows.prediction - rows.target))
    with pytest.raises(WalkfoldError, match=message):
        fit_member("lightgbm", "invalid-of-the-suite", TRAIN)
