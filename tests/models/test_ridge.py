from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats.mstats import winsorize
from sklearn.linear_model import LinearRegression, Ridge

from support.panels import make_panel, replace_features, split_panel
from walkfold import WalkfoldError
from walkfold.models import MODELS, Task
from walkfold.models.linear import LeastSquares
from walkfold.models.scaling import Scaler

RIDGE = MODELS["ridge"](Task())


def fit_model(train, **params):
    return RIDGE.fit(RIDGE.prepare(train), params, 0)


def test_ridge_matches_scikit_learn_on_standardized_features():
    train, valid = split_panel(make_panel())
    features = train.features.astype(float)
    mean, deviation = np.nanmean(features, axis=0), np.nanstd(features, axis=0)
    inputs, valid_inputs = (
        np.nan_to_num((rows.features - mean) / deviation) for rows in (train, valid)
    )
    reference = Ridge(0.3 * train.weight.sum()).fit(inputs, train.target, train.weight)
    predictions = fit_model(train, penalty=0.3, winsor=0).predict_sample(valid)
    assert_allclose(predictions, reference.predict(valid_inputs), atol=1e-14)


@pytest.mark.parametrize("rows", [20, 200])
def test_least_squares_is_the_same_with_fewer_and_more_rows_than_inputs(rows):
    train = split_panel(make_panel())[0][:rows]
    inputs = 1 + np.random.default_rng(0).normal(size=(rows, 50))
    reference = Ridge(0.01 * train.weight.sum()).fit(inputs, train.target, train.weight)
    solved = LeastSquares.fit([(inputs, train)], classes=0).solve(0.01)[:, 0]
    assert_allclose(solved, [*reference.coef_, reference.intercept_], atol=1e-14)


def test_repeated_and_constant_features_need_no_penalty():
    train, _ = split_panel(make_panel())
    a, b = np.nan_to_num(train.panel.features[:, :2]).T
    train = replace_features(train, np.column_stack([a, b, a, np.full_like(a, 7)]))
    distinct = train.features[:, :2].astype(float)
    expected = LinearRegression().fit(distinct, train.target, train.weight).predict(distinct)
    assert_allclose(
        fit_model(train, penalty=0, winsor=0).predict_sample(train), expected, atol=1e-14
    )


def test_features_are_scaled_by_the_moments_of_their_clipped_values():
    train, _ = split_panel(make_panel())
    features = np.tile(train.panel.features, 9) * np.arange(1, 37, dtype=np.float32)
    features[:, 20], features[:, 21], features[3, 22] = np.nan, 0.1, -np.inf
    panel = replace(train.panel, names=tuple(map(str, range(36))), features=features)
    table = Scaler.fit(replace(train, panel=panel), winsor=0.05).table
    assert_array_equal(table[:, 20:22], 0)
    for column in {*range(36)} - {20, 21}:
        values = features[train.rows, column].astype(float)
        clipped = winsorize(values[np.isfinite(values)], (0.05, 0.05))
        expected = [clipped.min(), clipped.max(), clipped.mean(), 1 / clipped.std()]
        assert_allclose(table[:, column], expected, rtol=1e-10)


def test_an_outlier_is_clipped_in_training_and_in_serving():
    train, valid = split_panel(make_panel())
    features = train.panel.features.copy()
    features[5, 0] = 1e30
    fitted = fit_model(replace_features(train, features))
    assert np.corrcoef(fitted.predict_sample(valid), valid.target)[0, 1] > 0.8
    outliers = np.array([[1e3, 0, 0, 0], [1e30, 0, 0, 0]], np.float32)
    assert_array_equal(*fitted.predict(outliers, np.zeros(2, np.int32)))


def test_a_rare_indicator_survives_clipping():
    train, _ = split_panel(make_panel())
    features = np.zeros_like(train.panel.features)
    features[[10, 20], 0] = 1
    train = replace(replace_features(train, features), target=features[train.rows, 0].astype(float))
    assert_allclose(fit_model(train, penalty=0).predict_sample(train), train.target, atol=1e-9)


@pytest.mark.parametrize("penalty", [-1, "0.1", True, float("nan")])
def test_a_bad_penalty_is_rejected(penalty):
    with pytest.raises(WalkfoldError, match="penalty of the model 'ridge' must be a number from 0"):
        RIDGE.check({"penalty": penalty})
