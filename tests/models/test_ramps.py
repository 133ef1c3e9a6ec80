"""Tests specific to `ramps`. See test_every_model.py for the common checks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from sklearn.linear_model import LinearRegression

from walkfold.core.training_set import Panel
from walkfold.models import MODELS, Task, ramps
from walkfold.models.ramps import BinnedFeatures, compute_squared_t_statistic
from walkfold.models.scaling import Scaler, build_identity_scaling

ASSETS = 4


def make_sample(features, target, weight=None):
    rows = np.arange(len(target))
    names = tuple(f"f{column}" for column in range(features.shape[1]))
    keys = (rows // ASSETS, (rows % ASSETS).astype(np.int32))
    weight = np.ones(len(rows)) if weight is None else weight
    return Panel(names, features.astype(np.float32), *keys, target, weight).sample(rows)


def fit_model(features, target, weight=None, classes=0, **params):
    model = MODELS["ramps"](Task("log" if classes else "l2", classes))
    return model.fit(model.prepare(make_sample(features, target, weight)), params, 0)


def predict_rows(fitted, features):
    return fitted.predict(features.astype(np.float32), np.zeros(len(features), np.int32))


def get_term_columns(fitted):
    terms, columns = fitted.terms[:, :2].T
    return [set(columns[terms == term]) for term in np.unique(terms)]


def make_overlapping_noise(rng, steps, horizon):
    """Return noise that is correlated across assets and over `horizon` steps."""
    shocks = rng.normal(size=(steps, 1)) + 0.5 * rng.normal(size=(steps, ASSETS))
    return lfilter(np.full(horizon, horizon**-0.5), 1, shocks, axis=0).ravel()


@pytest.mark.parametrize("distinct", [1, 2, 37, 5000])
def test_each_value_goes_to_the_bin_of_the_nearest_level(distinct):
    rng = np.random.default_rng(distinct)
    values = rng.choice(rng.lognormal(size=distinct), size=(3000, 1)).astype(np.float32)
    bins = BinnedFeatures.from_sample(
        make_sample(values, np.zeros(3000)), Scaler(build_identity_scaling(1))
    )
    assert len(bins.levels[0]) == min(distinct, ramps.BIN_COUNT)
    assert_array_equal(bins.codes[0], np.abs(values - bins.levels[0]).argmin(axis=1))


@pytest.mark.parametrize("seed", range(10))
def test_the_best_ramp_matches_an_exhaustive_least_squares_search(seed):
    rng = np.random.default_rng(seed)
    levels, codes = np.sort(rng.normal(size=4)), rng.integers(4, size=200).astype(np.uint8)
    factor, target, weight = *rng.normal(size=(2, 200)), rng.uniform(0.5, 2, 200)

    def fit_reference(*shapes):
        inputs = factor[:, None] * np.column_stack([np.ones(200), *shapes])
        return LinearRegression(fit_intercept=False).fit(inputs, target, weight).predict(inputs)

    def compute_error(predictions):
        return weight @ (target - predictions) ** 2

    ends = [levels[[first, last]] for last in range(4) for first in range(last)]
    expected = min(
        (fit_reference(np.interp(levels[codes], pair, [0, 1])) for pair in ends), key=compute_error
    )
    bins = BinnedFeatures([levels], codes[None])
    [(gain, ramp)] = bins.find_best_ramps([0], factor, target, weight)
    assert_allclose(factor * bins.evaluate_term([ramp]), expected, atol=1e-9)
    assert gain == pytest.approx(compute_error(fit_reference()) - compute_error(expected))


SIGNALS = {
    "a box": (lambda f: 3.0 * (f[1] > 0.5) * (f[4] < 0), [{1, 4}]),
    "a pair that neither shows alone": (lambda f: f[0] * np.sign(f[5]), [{0, 5}]),
    "three at once": (lambda f: 2 * f[0] * np.tanh(f[2]) * (f[3] > 0), [{0, 2, 3}]),
    "a hinge and a step": (lambda f: 2 * np.maximum(f[2], 0) - (f[3] > 1), [{2}, {3}]),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_search_recovers_the_features_and_shape_of_a_signal(name):
    signal, columns = SIGNALS[name]
    rng = np.random.default_rng(0)
    features, test_features = rng.normal(size=(2, 8000, 6))
    fitted = fit_model(features, signal(features.T) + rng.normal(size=8000))
    assert get_term_columns(fitted) == columns
    assert (
        np.mean((predict_rows(fitted, test_features) - signal(test_features.T)) ** 2)
        < 0.05 * signal(test_features.T).var()
    )


def test_the_pair_search_uses_the_features_with_the_largest_gain(monkeypatch):
    monkeypatch.setattr(ramps, "MAX_PAIRED_FEATURES", 3)
    rng = np.random.default_rng(0)
    features = rng.normal(size=(8000, 20))
    target = (features[:, 7] + 0.2) * (features[:, 12] + 0.2) + rng.normal(size=8000)
    assert get_term_columns(fit_model(features, target)) == [{7, 12}]


def test_each_class_gets_separate_terms():
    features, test_features = np.random.default_rng(0).normal(size=(2, 4000, 4))

    def assign_classes(f):
        return np.where(f[:, 0] > 0.8, 2.0, f[:, 1] * f[:, 2] > 0)

    predictions = predict_rows(
        fit_model(features, assign_classes(features), classes=3), test_features
    )
    assert np.mean(predictions.argmax(axis=1) == assign_classes(test_features)) > 0.97


@pytest.mark.parametrize(("steps", "horizon"), [(4000, 1), (4000, 16), (500, 8)])
def test_the_squared_t_statistic_of_overlapping_noise_averages_one(steps, horizon):
    rng = np.random.default_rng(0)
    statistics = [
        compute_squared_t_statistic(make_overlapping_noise(rng, steps, horizon)) for _ in range(400)
    ]
    assert 0.6 < np.mean(statistics) < 1.2


def test_overlapping_noise_seldom_gets_a_term():
    rng, false_positives = np.random.default_rng(0), 0
    for _ in range(20):
        *features, target = (make_overlapping_noise(rng, 2000, 16) for _ in range(7))
        false_positives += len(fit_model(np.column_stack(features), target).terms) > 0
    assert false_positives <= 2


@pytest.mark.parametrize(("episodes", "columns"), [(1, []), (80, [{0}])])
def test_an_effect_is_significant_only_across_many_time_blocks(episodes, columns):
    rng = np.random.default_rng(0)
    features, noise = rng.normal(size=(8000, 3)), rng.normal(size=8000)
    in_episode = np.arange(8000) % (8000 // episodes) < 400 // episodes
    features[:, 0] += 8 * in_episode
    assert get_term_columns(fit_model(features, 3 * in_episode + noise)) == columns


def test_no_terms_and_no_penalty_match_least_squares():
    rng = np.random.default_rng(0)
    features, weight = rng.normal(size=(500, 5)).astype(np.float32), rng.uniform(0.5, 2, 500)
    target = features[:, 0] * features[:, 1] + features[:, 2] + rng.normal(size=500)
    fitted = fit_model(features, target, weight, terms=0, penalty=0, winsor=0)
    expected = LinearRegression().fit(features.astype(float), target, weight).predict(features)
    assert_allclose(predict_rows(fitted, features), expected, atol=1e-8)


@pytest.mark.parametrize(("size", "low", "high"), [(0, 0, 0.35), (0.1, 0.9, 1)])
def test_shrinkage_depends_on_significance(size, low, high):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(8000, 40))
    target = size * features.sum(axis=1) + rng.normal(size=8000)
    shrunk, unpenalized = (
        fit_model(features, target, terms=0, penalty=penalty) for penalty in (1, 0)
    )
    assert (
        low
        < predict_rows(shrunk, features).std() / predict_rows(unpenalized, features).std()
        < high
    )


def test_the_search_stops_at_the_term_limit():
    features = np.random.default_rng(0).normal(size=(4000, 8))
    assert len(get_term_columns(fit_model(features, np.sign(features).sum(axis=1), terms=3))) == 3


def test_duplicate_constant_and_infinite_features_are_tolerated():
    rng = np.random.default_rng(0)
    flag, extreme = rng.random(2000) < 0.3, rng.choice([np.inf, -np.inf, np.nan, 1e30, 1], 2000)
    features = np.column_stack([flag, flag, np.ones(2000), np.full(2000, np.nan), extreme])
    assert_allclose(predict_rows(fit_model(features, 5.0 + flag), features), 5.0 + flag, atol=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_training_error_never_exceeds_that_of_the_mean(seed):
    rng = np.random.default_rng(seed)
    rows, width = int(1.5 ** rng.uniform(0, 20)), rng.integers(1, 6)
    features = rng.standard_t(rng.uniform(1, 4), (rows, width)).round(rng.integers(3))
    features = np.sort(features, axis=0) if seed % 4 == 0 else features
    target = np.tanh(features).prod(axis=1) + rng.choice([0, 0.3]) * rng.standard_t(2, rows)
    target = (target + rng.choice([0, 1000])) * 10.0 ** rng.integers(-9, 9)
    features[rng.random(features.shape) < rng.choice([0, 0.5])] = np.nan
    weight = rng.lognormal(0, rng.uniform(0, 3), rows)
    errors = predict_rows(fit_model(features, target, weight), features) - target
    deviations = target - np.average(target, weights=weight)
    assert weight @ errors**2 <= weight @ (deviations**2 * 1.001 + (1e-12 * target) ** 2)
