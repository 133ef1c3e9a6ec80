"""The surrogate: a Matérn-5/2 Gaussian process over parameters encoded in the unit cube."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

ONE_HOT_VALUE = 0.5
"""The code of a chosen category, so that two categories are as far apart as a range's ends."""
MIN_NOISE = 1e-6
MAX_OBSERVATIONS = 300
"""Per trial state, since fitting a Gaussian process is cubic in the number of points."""


class SearchSpaceEncoder:
    def __init__(self, space: Mapping[str, BaseDistribution]) -> None:
        self.axes = {name: _create_axis(distribution) for name, distribution in space.items()}
        self.ends = np.cumsum([axis.width for axis in self.axes.values()])
        self.dimensions = int(self.ends[-1])

    def encode(self, configurations: Sequence[Mapping[str, Any]]) -> np.ndarray:
        return np.hstack(
            [
                axis.encode([axis.distribution.to_internal_repr(c[name]) for c in configurations])
                for name, axis in self.axes.items()
            ]
        )

    def decode(self, point: np.ndarray) -> dict[str, Any]:
        return {
            name: axis.distribution.to_external_repr(float(axis.decode(part)[0]))
            for (name, axis), part in zip(
                self.axes.items(), self._split_by_axis(point[None]), strict=True
            )
        }

    def snap_points(self, points: np.ndarray) -> np.ndarray:
        """Return the nearest points that encode valid configurations."""
        parts = zip(self.axes.values(), self._split_by_axis(points), strict=True)
        return np.hstack([axis.encode(axis.decode(part)) for axis, part in parts])

    def compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Return pairwise L1 distances, averaged over parameters, from 0 to 1."""
        return cdist(points, points, "cityblock") / len(self.axes)

    def _split_by_axis(self, points: np.ndarray) -> list[np.ndarray]:
        return np.split(points, self.ends[:-1], axis=1)


class _CategoricalAxis:
    def __init__(self, distribution: CategoricalDistribution) -> None:
        self.distribution = distribution
        self.width = len(distribution.choices)

    def encode(self, indices: Sequence[float] | np.ndarray) -> np.ndarray:
        return ONE_HOT_VALUE * (np.asarray(indices)[:, None] == np.arange(self.width))

    def decode(self, part: np.ndarray) -> np.ndarray:
        return part.argmax(axis=1)


class _NumericAxis:
    width = 1

    def __init__(self, distribution: FloatDistribution | IntDistribution) -> None:
        self.distribution = distribution
        self.start, stop = self._apply_scale(np.array([distribution.low, distribution.high], float))
        self.span = stop - self.start or 1.0

    def encode(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        return (self._apply_scale(np.asarray(values, float))[:, None] - self.start) / self.span

    def decode(self, part: np.ndarray) -> np.ndarray:
        low, high, step = self.distribution.low, self.distribution.high, self.distribution.step
        values = self.start + part[:, 0].clip(0, 1) * self.span
        if self.distribution.log:
            values = np.exp(values)
        if step:
            values = low + np.round((values - low) / step) * step
        return values.clip(low, high)

    def _apply_scale(self, values: np.ndarray) -> np.ndarray:
        return np.log(values) if self.distribution.log else values


def _create_axis(distribution: BaseDistribution) -> _CategoricalAxis | _NumericAxis:
    if isinstance(distribution, CategoricalDistribution):
        return _CategoricalAxis(distribution)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return _NumericAxis(distribution)


@dataclass(frozen=True)
class GaussianProcess:
    points: np.ndarray
    scores: np.ndarray
    lengths: np.ndarray
    """One length scale for each dimension."""
    variance: float
    noise: float
    """The variance of an observation around the true score."""

    @classmethod
    def fit(cls, points: np.ndarray, scores: np.ndarray) -> GaussianProcess:
        """Fit the maximum a posteriori hyperparameters under log-normal priors."""
        dimensions = points.shape[1]
        # Points lie further apart in more dimensions, and the length scales must keep up.
        prior_mean = np.log([*[0.25 * np.sqrt(dimensions)] * dimensions, 1.0, 1e-3])
        prior_scale = np.array([*[1.0] * dimensions, 1.0, 3.0])
        squared_differences = (points[:, None] - points) ** 2

        def build_process(log_params: np.ndarray) -> GaussianProcess:
            *lengths, variance, noise = np.exp(log_params)
            return cls(points, scores, np.array(lengths), variance, noise)

        def compute_loss(log_params: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = build_process(log_params).compute_negative_log_likelihood(
                squared_differences
            )
            z_scores = (log_params - prior_mean) / prior_scale
            return loss + z_scores @ z_scores / 2, gradient + z_scores / prior_scale

        bounds = np.log([*[(0.01, 100)] * (dimensions + 1), (MIN_NOISE, 10)])
        return build_process(
            minimize(compute_loss, prior_mean, jac=True, bounds=bounds, tol=1e-5).x
        )

    def add_observations(self, points: np.ndarray, scores: np.ndarray) -> GaussianProcess:
        """Return the posterior after further observations, with the same hyperparameters."""
        return replace(
            self, points=np.vstack([self.points, points]), scores=np.append(self.scores, scores)
        )

    def predict_mean(self, points: np.ndarray) -> np.ndarray:
        return self._compute_covariance(points, self.points) @ self._weights

    def compute_update_slopes(self, queries: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return [queries, points]: each mean's change per standard deviation at a query."""
        at_queries, at_points = (
            solve_triangular(
                self._cholesky_factor, self._compute_covariance(self.points, others), lower=True
            )
            for others in (queries, points)
        )
        covariance = self._compute_covariance(queries, points) - at_queries.T @ at_points
        variance = np.maximum(self.variance - (at_queries**2).sum(axis=0), 0)
        return covariance / np.sqrt(variance + self.noise)[:, None]

    def compute_negative_log_likelihood(
        self, squared_differences: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the negative log likelihood and its gradient in the log hyperparameters."""
        inverse = cho_solve((self._cholesky_factor, True), np.eye(len(self.points)))
        kernel_gradient = (inverse - np.outer(self._weights, self._weights)) / 2
        distance = self._compute_scaled_distance(self.points, self.points)
        decayed = kernel_gradient * self.variance * np.exp(-distance)
        by_lengths = (
            np.tensordot(decayed * (1 + distance), squared_differences) * 5 / 3 / self.lengths**2
        )
        by_variance = (decayed * (1 + distance + distance**2 / 3)).sum()
        loss = self.scores @ self._weights / 2 + np.log(self._cholesky_factor.diagonal()).sum()
        return loss, np.array([*by_lengths, by_variance, self.noise * kernel_gradient.trace()])

    @cached_property
    def _cholesky_factor(self) -> np.ndarray:
        noise = self.noise * np.eye(len(self.points))
        return cholesky(self._compute_covariance(self.points, self.points) + noise, lower=True)

    @cached_property
    def _weights(self) -> np.ndarray:
        return cho_solve((self._cholesky_factor, True), self.scores)

    def _compute_covariance(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        distance = self._compute_scaled_distance(left, right)
        return self.variance * (1 + distance + distance**2 / 3) * np.exp(-distance)

    def _compute_scaled_distance(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.sqrt(5) * cdist(left / self.lengths, right / self.lengths)


def fit_surrogate(
    study: Study,
    space: Mapping[str, BaseDistribution],
    encoder: SearchSpaceEncoder,
    keep_worst: bool,
) -> GaussianProcess:
    """Fit a process to the study's standardized scores, where higher is better."""

    def get_trials(*states: TrialState) -> list[FrozenTrial]:
        study_trials = study.get_trials(deepcopy=False, states=states)
        return [trial for trial in study_trials if space.items() <= trial.distributions.items()]

    def encode_latest_trials(*states: TrialState) -> np.ndarray:
        return encoder.encode([trial.params for trial in get_trials(*states)[-MAX_OBSERVATIONS:]])

    complete = get_trials(TrialState.COMPLETE)
    sign = 1 if study.direction == StudyDirection.MAXIMIZE else -1
    scores = _standardize_scores(sign * np.array([t.value for t in complete], float), keep_worst)
    indices = _subsample_trials(scores)
    process = GaussianProcess.fit(
        encoder.encode([complete[i].params for i in indices]), scores[indices]
    )
    # A partial score is not comparable with complete ones: it only shows that the trial was poor.
    dropped = encode_latest_trials(TrialState.PRUNED, TrialState.FAIL)
    process = process.add_observations(
        dropped, np.minimum(process.predict_mean(dropped), np.quantile(scores, 0.25))
    )
    running = encode_latest_trials(TrialState.RUNNING)
    return process.add_observations(running, process.predict_mean(running))


def _standardize_scores(scores: np.ndarray, keep_worst: bool) -> np.ndarray:
    finite = scores[np.isfinite(scores)]
    if not len(finite):
        return np.sign(scores)
    scores = scores.clip(finite.min(), finite.max()) / (np.abs(finite).max() or 1.0)
    median, best = np.median(scores), scores.max()
    if not keep_worst and best > median:
        # One diverged model would otherwise flatten the differences among all the good ones.
        scores = np.maximum(scores, median - 4 * (best - median))
    scores = scores - scores.mean()
    scores /= np.abs(scores).max() or 1.0
    return scores / (scores.std() or 1.0)


def _subsample_trials(scores: np.ndarray) -> np.ndarray:
    """Return all indices or, in a long study, the best trials and others evenly spaced by rank."""
    if len(scores) <= MAX_OBSERVATIONS:
        return np.arange(len(scores))
    half = MAX_OBSERVATIONS // 2
    ranks = np.append(np.arange(half), np.linspace(half, len(scores) - 1, half).astype(int))
    return np.argsort(-scores, kind="stable")[ranks]
