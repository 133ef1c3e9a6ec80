"""Ridge under L1 loss, compared with independent solvers."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import QuantileRegressor
from sklearn.svm import SVR

from support.panels import make_panel, split_panel
from walkfold.models import MODELS, Task, linear, linear_solver
from walkfold.models.linear import build_regression


def make_problem(rows, width, noise=1.0):
    """Return correlated, uncentered inputs, and targets with skewed noise."""
    rng = np.random.default_rng(0)
    inputs = 1 + rng.normal(size=(rows, width)) + rng.normal(size=(rows, 1))
    target = inputs[:, 0] - inputs[:, 1] + noise * rng.lognormal(size=rows)
    return inputs, replace(split_panel(make_panel())[0][:rows], target=target)


def solve_l1(inputs, train, penalty):
    *slopes, intercept = build_regression(lambda rows: [(inputs, rows)], train, Task("l1")).solve(
        penalty
    )
    return np.ravel(slopes), intercept


def compute_mae(inputs, train, slopes, intercept):
    return np.average(np.abs(inputs @ slopes + intercept - train.target), weights=train.weight)


@pytest.mark.parametrize("noise", [1, 1e-4])
def test_unpenalized_fit_matches_quantile_regression(noise):
    inputs, train = make_problem(400, 5, noise)
    reference = QuantileRegressor(alpha=0).fit(inputs, train.target, train.weight)
    solved, optimum = solve_l1(inputs, train, 0), (reference.coef_, reference.intercept_)
    assert compute_mae(inputs, train, *solved) < 1.0002 * compute_mae(inputs, train, *optimum)
    assert_allclose(solved[0], reference.coef_, atol=0.02 * noise)


@pytest.mark.parametrize(("rows", "width", "penalty"), [(300, 5, 0.3), (30, 50, 3.0)])
def test_penalized_fit_matches_svr_with_zero_epsilon(rows, width, penalty):
    inputs, train = make_problem(rows, width)
    median = np.quantile(train.target, 0.5, weights=train.weight, method="inverted_cdf")
    scale = np.median(np.abs(train.target - median))
    reference = SVR(kernel="linear", epsilon=0, C=scale / penalty / train.weight.sum(), tol=1e-6)
    reference.fit(inputs, train.target, train.weight)
    slopes, intercept = solve_l1(inputs, train, penalty)
    assert_allclose(inputs @ slopes + intercept, reference.predict(inputs), atol=0.03 * scale)


def test_outlier_magnitude_does_not_affect_the_fit():
    inputs, train = make_problem(400, 5)
    fits = []
    for outlier in (1e2, 1e9):
        train.target[::50] = outlier
        fits.append(solve_l1(inputs, train, 0.01)[0])
    assert_allclose(*fits, atol=2e-3)


@pytest.mark.parametrize("constant_fraction", [0.8, 1])
def test_a_mostly_constant_target_predicts_the_constant(constant_fraction):
    inputs, train = make_problem(400, 5)
    train.target[: int(400 * constant_fraction)] = 7
    slopes, intercept = solve_l1(inputs, train, 0.01)
    assert_allclose(inputs @ slopes + intercept, 7, atol=1e-3)


@pytest.mark.parametrize("name", ["ridge", "esn"])
def test_the_path_matches_fit_with_and_without_cached_inputs(name, monkeypatch):
    monkeypatch.setattr(linear, "BATCH_VALUES", 1000)
    model, params = MODELS[name](Task("l1")), {"units": 10}
    train, valid = split_panel(make_panel())
    changes, predictions = list(model.path(model.prepare(train), params, 0, valid))[4]
    cached = model.fit(model.prepare(train), params | changes, 0).predict_sample(valid)
    assert_allclose(predictions, cached, rtol=0, atol=1e-15)
    monkeypatch.setattr(linear_solver, "MAX_CACHED_VALUES", 0)
    uncached = model.fit(model.prepare(train), params | changes, 0).predict_sample(valid)
    assert_array_equal(uncached, cached)
