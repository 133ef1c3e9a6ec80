from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from walkfold.tuning.h_entropy import KnowledgeGradient, MinMax, TopK, expected_gain
from walkfold.tuning.h_entropy.surrogate import GaussianProcess

Z = np.linspace(-8, 8, 16_001)
MASS = norm.pdf(Z) * (Z[1] - Z[0])


def integrate_gain(intercepts, slopes):
    return (intercepts + Z[:, None] * slopes).max(axis=1) @ MASS - intercepts.max()


@pytest.fixture
def process():
    random = np.random.default_rng(0)
    points, scores = random.random((8, 2)), random.standard_normal(8)
    return GaussianProcess(points, scores, np.array([0.2, 0.5]), variance=1.3, noise=0.05)


@pytest.fixture
def pool():
    return np.random.default_rng(1).random((14, 2))


def refit_process(process):
    kernel = process.variance * Matern(process.lengths, nu=2.5)
    reference = GaussianProcessRegressor(kernel, alpha=process.noise, optimizer=None)
    return reference.fit(process.points, process.scores)


@pytest.mark.parametrize(
    ("intercepts", "slopes", "gain"),
    [
        ([0, 0], [0, 1], 0.398942),
        ([0, 1], [1, 0], 0.083315),
        ([0, 0.5, 0], [-1, 0, 1], 0.395593),
        ([3], [2], 0),
    ],
)
def test_known_gains(intercepts, slopes, gain):
    assert expected_gain(intercepts, slopes) == pytest.approx(gain, abs=5e-7)


@given(st.lists(st.tuples(st.integers(-4, 4), st.integers(-4, 4)), min_size=1, max_size=12))
def test_gain_matches_integration_with_parallel_and_concurrent_lines(lines):
    intercepts, slopes = np.array(lines).T / 2
    expected = integrate_gain(intercepts, slopes)
    assert expected_gain(intercepts, slopes) == pytest.approx(expected, abs=1e-6)


def test_slopes_match_refitting_on_the_observation(process, pool):
    query = pool[:1]
    (mean,), (deviation,) = refit_process(process).predict(query, return_std=True)
    surprise = 1.7
    after = process.add_observations(query, mean + surprise * np.sqrt(deviation**2 + process.noise))
    moved = process.predict_mean(pool) + surprise * process.compute_update_slopes(query, pool)[0]
    np.testing.assert_allclose(moved, refit_process(after).predict(pool), atol=1e-10)


def test_likelihood_and_its_gradient(process):
    gaps = (process.points[:, None] - process.points) ** 2

    def misfit(logs):
        *lengths, variance, noise = np.exp(logs)
        other = GaussianProcess(process.points, process.scores, np.array(lengths), variance, noise)
        return other.compute_negative_log_likelihood(gaps)[0]

    value, gradient = process.compute_negative_log_likelihood(gaps)
    constant = len(process.points) / 2 * np.log(2 * np.pi)
    assert value + constant == pytest.approx(-refit_process(process).log_marginal_likelihood_value_)
    logs = np.log([*process.lengths, process.variance, process.noise])
    np.testing.assert_allclose(gradient, approx_fprime(logs, misfit), atol=1e-5)


def test_fit_learns_the_noise_and_the_idle_dimension():
    random = np.random.default_rng(0)
    points = random.random((80, 2))
    fitted = GaussianProcess.fit(points, np.sin(8 * points[:, 0]) + random.normal(0, 0.2, 80))
    assert fitted.noise == pytest.approx(0.04, rel=0.5)
    assert fitted.lengths[1] > 4 * fitted.lengths[0]


@pytest.mark.parametrize(
    ("utility", "signs"), [(KnowledgeGradient(), [1]), (MinMax(), [-1, 1])], ids=["best", "both"]
)
def test_single_point_gains_are_exact(process, pool, utility, signs):
    means, slopes = process.predict_mean(pool), process.compute_update_slopes(pool, pool)
    expected = [sum(integrate_gain(s * means, s * row) for s in signs) for row in slopes]
    np.testing.assert_allclose(utility.compute_gains(means, slopes, None), expected, atol=1e-6)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_top_k_is_close_to_trying_every_set(process, pool, k):
    utility = TopK(k, weight=2, threshold=0.4)
    means, slopes = process.predict_mean(pool), process.compute_update_slopes(pool, pool)
    distances = cdist(pool, pool, "cityblock") / 2

    def worth(chosen):
        spread = [min(distances[pair], 0.4) for pair in combinations(chosen, 2)]
        return means[list(chosen)].sum() + 2 * np.mean(spread or 0)

    sets = np.array(list(combinations(range(len(pool)), k)))
    worths = np.array([worth(chosen) for chosen in sets])
    assert worth(utility.select_action(means, distances)) == pytest.approx(worths.max())
    exact = expected_gain(worths, slopes[:, sets].sum(axis=-1))
    gains = utility.compute_gains(means, slopes, distances)
    assert (gains <= exact + 1e-12).all()
    np.testing.assert_allclose(gains, exact, atol=0.05 * exact.max())
