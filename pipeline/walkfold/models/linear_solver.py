"""Penalized linear regression under the losses that have no closed form, by L-BFGS.

The quantile loss is twice the pinball loss, so that the median's is |error|. Its penalty term is
penalty |slopes|² / (2 scale), where scale is the target's median absolute deviation, so that a
penalty shrinks about as much as under squared error, in any units.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from walkfold.core.jit import jit_fastmath, jit_inline
from walkfold.core.numerics import limit_blas_threads
from walkfold.core.training_set import TrainingSet
from walkfold.models.base import Task
from walkfold.models.losses import (
    MAX_LOG_SCORE,
    compute_log_link_mean,
    compute_weighted_quantile,
    estimate_robust_std,
    estimate_scale,
)

if TYPE_CHECKING:
    from walkfold.models.linear import LeastSquares

Batches = Iterable[tuple[np.ndarray, TrainingSet]]
"""Input matrices of about unit scale, each with its training rows."""

MAX_CACHED_VALUES = 1 << 25
"""Larger inputs are recomputed for each evaluation rather than held in memory."""
SMOOTHING_WIDTH = 0.01
"""|error| is smoothed over this fraction of the median absolute error."""
TOLERANCE = 0.01
"""In standard errors of the slopes."""
MAX_ROUNDS = 5
MAX_EVALUATIONS = 150
QUANTILE, HUBER, TWEEDIE = range(3)


@dataclass(frozen=True)
class IterativeRegression:
    batches: Callable[[], Batches]
    train: TrainingSet
    task: Task
    least_squares: "LeastSquares"
    """Its Gram matrix approximates the Hessian, and serves as the preconditioner."""

    def solve(self, *penalties: float) -> np.ndarray:
        """Return coefficients in the layout of `LeastSquares.solve`."""
        problem = self
        if len(self.train) * len(self.least_squares.input_mean) <= MAX_CACHED_VALUES:
            problem = replace(self, batches=list(self.batches()).copy)
        if self.task.link == "log":
            return np.column_stack(problem._solve_tweedie(penalties))
        if (level := self.task.quantile) is not None:
            return np.column_stack(problem._solve_quantile(penalties, level))
        return np.column_stack(problem._solve_huber(penalties))

    def _solve_tweedie(self, penalties: Iterable[float]) -> list[np.ndarray]:
        mean, power = compute_log_link_mean(self.train, self.task.loss), self.task.variance_power
        start, offset = self._build_constant(0), self._build_constant(np.log(mean))
        return [offset + self._minimize(start, mean, p, TWEEDIE, power)[0] for p in penalties]

    def _solve_huber(self, penalties: Iterable[float]) -> list[np.ndarray]:
        unit, threshold = estimate_robust_std(self.train.target), self.task.loss_parameter
        start = self._build_constant(float(np.median(self.train.target))) / unit
        return [unit * self._minimize(start, unit, p, HUBER, threshold)[0] for p in penalties]

    def _solve_quantile(self, penalties: Iterable[float], level: float) -> list[np.ndarray]:
        """Reduce the smoothing width for as long as the error scale keeps halving."""
        constant = compute_weighted_quantile(self.train.target, level, self.train.weight)
        target_scale, solutions = estimate_scale(self.train.target - constant), []
        for penalty in penalties:
            solution, scale, previous_scale = self._build_constant(constant), target_scale, np.inf
            for _ in range(MAX_ROUNDS):
                if not 0 < scale < previous_scale / 2:
                    break
                scaled, errors = self._minimize(
                    solution / scale, scale, penalty * scale / target_scale, QUANTILE, level
                )
                solution = scale * scaled
                scale, previous_scale = estimate_scale(scale * errors), scale
            solutions.append(solution)
        return solutions

    def _build_constant(self, intercept: float) -> np.ndarray:
        return np.append(np.zeros(len(self.least_squares.input_mean)), intercept)

    def _minimize(
        self, start: np.ndarray, unit: float, penalty: float, kind: int, parameter: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the optimal coefficients for the target divided by `unit`, and their errors."""
        from scipy.linalg.blas import dtrsv
        from scipy.optimize import minimize

        input_mean, errors = self.least_squares.input_mean, np.empty(len(self.train))
        total_weight = self.train.weight.sum()

        def apply_step(step: np.ndarray) -> np.ndarray:
            slopes = dtrsv(factor, step[:-1], lower=True, trans=True)
            return start + np.append(slopes, step[-1] - input_mean @ slopes)

        def compute_loss(step: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients, loss, gradient, offset = apply_step(step), 0.0, np.zeros(len(start)), 0
            for inputs, batch in self.batches():
                target, out = batch.target / unit, errors[offset : offset + len(batch)]
                loss += _accumulate_loss(
                    inputs, target, batch.weight, coefficients, kind, parameter, gradient, out
                )
                offset += len(batch)
            slopes, gradient = coefficients[:-1], gradient / total_weight
            slope_gradient = gradient[:-1] - gradient[-1] * input_mean + penalty * slopes
            value = loss / total_weight + penalty * (slopes @ slopes) / 2
            return value, np.append(dtrsv(factor, slope_gradient, lower=True), gradient[-1])

        options = {"gtol": TOLERANCE / len(errors) ** 0.5, "ftol": 0, "maxfun": MAX_EVALUATIONS}
        with limit_blas_threads():
            factor = self.least_squares.compute_cholesky_factor(penalty)
            result = minimize(compute_loss, 0 * start, method="L-BFGS-B", jac=True, options=options)
            return apply_step(result.x), errors


@jit_inline
def _evaluate_loss(score: float, target: float, kind: int, parameter: float) -> tuple[float, float]:
    """Return the loss, up to a constant, and its derivative with respect to `score`."""
    error = score - target
    if kind == QUANTILE:
        smoothed_error = np.sqrt(error * error + SMOOTHING_WIDTH * SMOOTHING_WIDTH)
        tilt = 1 - 2 * parameter
        return smoothed_error + tilt * error, error / smoothed_error + tilt
    if kind == HUBER:
        clipped_error = min(max(error, -parameter), parameter)
        return clipped_error * (error - clipped_error / 2), clipped_error
    score = min(max(score, -MAX_LOG_SCORE), MAX_LOG_SCORE)
    factor, mean = np.exp((1 - parameter) * score), np.exp(score)
    target_term = -score if parameter == 1 else factor / (parameter - 1)
    return factor * mean / (2 - parameter) + target * target_term, factor * (mean - target)


@jit_fastmath
def _accumulate_loss(
    inputs: np.ndarray,
    target: np.ndarray,
    weight: np.ndarray,
    coefficients: np.ndarray,
    kind: int,
    parameter: float,
    gradient: np.ndarray,
    errors: np.ndarray,
) -> float:
    """Return the weighted loss. Add to `gradient` and fill `errors`, in place."""
    loss, width = 0.0, inputs.shape[1]
    for row in range(len(inputs)):
        score = coefficients[width]
        for column in range(width):
            score += inputs[row, column] * coefficients[column]
        value, derivative = _evaluate_loss(score, target[row], kind, parameter)
        derivative *= weight[row]
        for column in range(width):
            gradient[column] += derivative * inputs[row, column]
        gradient[width] += derivative
        errors[row] = score - target[row]
        loss += weight[row] * value
    return loss
