"""The loss registry, and the gradients and Hessians of the built-in losses.

A loss is declared as one string: its name, optionally followed by a parameter ("quantile:0.9").
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal, get_args

import numpy as np

from walkfold.core.cross_section import find_step_bounds
from walkfold.core.jit import jit
from walkfold.core.training_set import TrainingSet
from walkfold_features.errors import WalkfoldError
from walkfold_features.registry import Registry

Link = Literal["identity", "log", "logit"]
Derivatives = tuple[np.ndarray, np.ndarray | float]

POINTWISE_LOSSES = ("l2", "log", "l1", "quantile", "huber", "poisson", "tweedie")
"""The built-in losses that are sums over rows. Linear models and networks implement these."""
MIN_MEAN = 1e-12
MAX_LOG_SCORE = 100.0
MAD_TO_STD = 1.4826
IRLS_STEP_FACTOR = 3
"""For the median, 2 gives the IRLS step, which is too short, and up to 4 still converges."""
RANK_OFFSET_COUNT = 4
"""Each round compares a row with at most twice this many rows of its time step."""
RANK_SLOPE = 1.13
"""For normal errors, the log odds that one target exceeds another, per standard deviation of
difference in their means. With this slope, rank predictions are in about the target's units."""


@dataclass(frozen=True)
class LossInput:
    """Training rows in time order: the input of a loss function."""

    target: np.ndarray
    prediction: np.ndarray
    """The raw score: under a log or logit link, the log or the logit of the prediction."""
    weight: np.ndarray
    """Sample weights of mean 1. The caller multiplies the function's results by them."""
    time: np.ndarray
    parameter: float
    target_scale: float
    """A robust estimate of the target's standard deviation."""
    round_index: int = 0


@dataclass(frozen=True)
class Loss:
    """A registered training objective."""

    name: str
    function: Callable[[LossInput], Derivatives]
    link: Link
    parameter: float | None
    """The default value, or None if the loss has no parameter."""
    bounds: tuple[float, float]
    """The open interval of valid parameter values."""

    @property
    def __wrapped__(self) -> Callable[[LossInput], Derivatives]:
        return self.function

    def __call__(self, rows: LossInput) -> Derivatives:
        return self.function(rows)

    def parse_parameter(self, declaration: str) -> float:
        """Return the parameter in `declaration`, the default, or NaN if the loss has none."""
        _, separator, text = declaration.partition(":")
        if not separator:
            return math.nan if self.parameter is None else self.parameter
        if self.parameter is None:
            raise WalkfoldError(
                f"The loss {self.name!r} has no parameter, but got {declaration!r}. "
                f'Write "{self.name}".'
            )
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        low, high = self.bounds
        if not low < value < high:
            raise WalkfoldError(
                f"The parameter of the loss {self.name!r} must be a number above {low:g} and below "
                f'{high:g}, not {text!r}. Write, for example, "{self.name}:{self.parameter:g}".'
            )
        return value


LOSSES: Registry[Loss] = Registry("loss")


def loss(
    name: str,
    *,
    link: Link = "identity",
    parameter: float | None = None,
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> Callable[[Callable[[LossInput], Any]], Loss]:
    """Register a function from `LossInput` to unweighted per-row gradients and Hessians."""
    if ":" in name or link not in get_args(Link):
        raise WalkfoldError(
            f"A loss needs a name without a colon and a link from {list(get_args(Link))}, but got "
            f"name = {name!r} and link = {link!r}."
        )

    def register(function: Callable[[LossInput], Any]) -> Loss:
        instance = Loss(name, function, link, parameter, bounds)
        return LOSSES.add(name, instance, function)

    return register


def apply_inverse_link(scores: np.ndarray, link: Link) -> np.ndarray:
    """Return regression predictions for raw `scores`."""
    return np.exp(np.minimum(scores, MAX_LOG_SCORE)) if link == "log" else scores


def compute_log_link_mean(sample: TrainingSet, declaration: str) -> float:
    """Return the weighted mean target, above 0. Raise if a target is negative."""
    if (lowest := sample.target.min()) < 0:
        raise WalkfoldError(
            f"The loss {declaration!r} has a log link and needs labels of at least 0, but the "
            f"lowest is {lowest:g} after the [training] transforms. Choose another loss, or clip "
            "the labels at 0."
        )
    return max(float(np.average(sample.target, weights=sample.weight)), MIN_MEAN)


def compute_weighted_quantile(values: np.ndarray, level: float, weight: np.ndarray) -> float:
    return float(np.quantile(values, level, weights=weight, method="inverted_cdf"))


def estimate_scale(errors: np.ndarray) -> float:
    """Return the median absolute error, or the mean if that is zero."""
    absolute_errors = np.abs(errors)
    return float(np.median(absolute_errors) or absolute_errors.mean())


def estimate_robust_std(target: np.ndarray) -> float:
    """Return the standard deviation that the median absolute deviation implies, or 1 if 0."""
    return MAD_TO_STD * estimate_scale(target - np.median(target)) or 1.0


@loss("l2")
def compute_l2_derivatives(rows: LossInput) -> Derivatives:
    """Squared error, which predicts the mean."""
    return rows.prediction - rows.target, 1.0


@loss("log", link="logit")
def compute_log_loss_derivatives(rows: LossInput) -> Derivatives:
    """Log loss, which predicts class probabilities."""
    probability = (1 + np.tanh(rows.prediction / 2)) / 2
    return probability - rows.target, probability * (1 - probability)


@loss("l1")
def compute_l1_derivatives(rows: LossInput) -> Derivatives:
    """Absolute error, which predicts the median."""
    return _compute_pinball_derivatives(rows, 0.5)


@loss("quantile", parameter=0.5, bounds=(0, 1))
def compute_quantile_derivatives(rows: LossInput) -> Derivatives:
    """Pinball loss, which predicts the quantile that the parameter gives."""
    return _compute_pinball_derivatives(rows, rows.parameter)


@loss("huber", parameter=1.345, bounds=(0, math.inf))
def compute_huber_derivatives(rows: LossInput) -> Derivatives:
    """Squared error up to this many robust standard deviations of the target, then linear."""
    errors, threshold = rows.prediction - rows.target, rows.parameter * rows.target_scale
    # The IRLS weight replaces the Hessian, which is zero beyond the threshold.
    hessian = threshold / np.maximum(np.abs(errors), threshold)
    return errors * hessian, hessian


@loss("poisson", link="log")
def compute_poisson_derivatives(rows: LossInput) -> Derivatives:
    """Poisson deviance, which predicts the mean of counts."""
    mean = np.exp(rows.prediction)
    return mean - rows.target, mean


@loss("tweedie", link="log", parameter=1.5, bounds=(1, 2))
def compute_tweedie_derivatives(rows: LossInput) -> Derivatives:
    """Tweedie deviance with this variance power, which predicts the mean of amounts with zeros."""
    power, mean = rows.parameter, np.exp(rows.prediction)
    factor = np.exp((1 - power) * rows.prediction)
    return factor * (mean - rows.target), factor * ((2 - power) * mean + (power - 1) * rows.target)


@loss("rank")
def compute_rank_derivatives(rows: LossInput) -> Derivatives:
    """Pairwise logistic loss on the order of the targets within each time step."""
    bounds, unit = find_step_bounds(rows.time)[0], rows.target_scale / RANK_SLOPE
    draws = np.random.default_rng(rows.round_index).random((len(bounds) - 1, RANK_OFFSET_COUNT))
    gradient, hessian = _compare_pairs(bounds, rows.target, rows.prediction / unit, draws)
    return gradient * unit, hessian


def _compute_pinball_derivatives(rows: LossInput, level: float) -> Derivatives:
    """The Hessian is zero, so IRLS weights replace it: a leaf's step follows its own errors."""
    errors = rows.prediction - rows.target
    magnitudes = np.abs(errors)
    mean_error = np.minimum(magnitudes, np.quantile(magnitudes, 0.99)).mean() or magnitudes.mean()
    # The density of the errors falls in the tails, where the optimal step is longer.
    step_factor = IRLS_STEP_FACTOR * math.exp(NormalDist().inv_cdf(level) ** 2 / 4)
    gradient = (errors > 0) * (1 - level) - (errors < 0) * level
    return step_factor * gradient, 1 / np.maximum(magnitudes, mean_error or 1)


@jit
def _compare_pairs(
    bounds: np.ndarray, target: np.ndarray, scores: np.ndarray, draws: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pair each row with the rows at random cyclic offsets in its step, or in a small step all."""
    gradient, hessian = np.zeros(len(target)), np.zeros(len(target))
    for step in range(len(bounds) - 1):
        start, size = bounds[step], bounds[step + 1] - bounds[step]
        offset_count = min(size - 1, draws.shape[1])
        for index in range(offset_count):
            offset = 1 + (
                index if offset_count == size - 1 else int(draws[step, index] * (size - 1))
            )
            for first in range(start, start + size):
                second = first + offset - size * (first + offset >= start + size)
                probability = 1 / (1 + np.exp(scores[second] - scores[first]))
                error = probability - (1 + np.sign(target[first] - target[second])) / 2
                gradient[first] += error / offset_count
                gradient[second] -= error / offset_count
                hessian[first] += probability * (1 - probability) / offset_count
                hessian[second] += probability * (1 - probability) / offset_count
    return gradient, hessian
