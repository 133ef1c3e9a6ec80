"""Ridge regression on clipped, standardized features.

Least squares is solved from accumulated products, so rows are read once for all penalties.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import Any, ClassVar

import numpy as np

from walkfold.core.jit import jit
from walkfold.core.numerics import limit_blas_threads, normalize_rows
from walkfold.core.training_set import TrainingSet
from walkfold.models.base import Fitted, Model, ParamBounds, Params, Task, model, validate_params
from walkfold.models.linear_solver import Batches, IterativeRegression
from walkfold.models.losses import POINTWISE_LOSSES, Link, apply_inverse_link
from walkfold.models.scaling import WINSOR_BOUNDS, Scaler, standardize_value
from walkfold_features.serialization.archive import StateDict

MIN_RELATIVE_PENALTY = 1e-13
"""The lower bound on the penalty, relative to the magnitude of the inputs."""

MIN_PROBABILITY = 1e-3
BATCH_VALUES = 1 << 18
PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4, 1e-6)
RIDGE_CONSTRAINTS = {"penalty": ParamBounds(0), "winsor": WINSOR_BOUNDS}


@dataclass(frozen=True)
class LeastSquares:
    """The normal equations of centered inputs and targets. Classes are one-hot encoded."""

    input_mean: np.ndarray
    target_mean: np.ndarray
    gram: np.ndarray
    right_side: np.ndarray
    dual_inputs: np.ndarray | None = None
    """The centered inputs in the dual form, which is used with fewer rows than inputs."""

    @classmethod
    def fit(cls, batches: Batches, classes: int, allow_dual: bool = True) -> "LeastSquares":
        """`allow_dual` permits the dual form if its Gram matrix is smaller."""
        blocks = (_build_weighted_block(inputs, rows, classes) for inputs, rows in batches)
        head = list(islice(blocks, 2))
        row_count, width = len(head[0]), head[0].shape[1] - 1 - (classes or 1)
        with limit_blas_threads():
            if allow_dual and len(head) == 1 and row_count < width:
                return cls._build_dual(head[0], width)
            return cls._build_primal(sum(block.T @ block for block in chain(head, blocks)), width)

    @classmethod
    def _build_primal(cls, sums: Any, width: int) -> "LeastSquares":
        mean = sums[0, 1:] / sums[0, 0]
        covariance = sums[1 : width + 1, 1:] / sums[0, 0] - np.outer(mean[:width], mean)
        return cls(mean[:width], mean[width:], covariance[:, :width], covariance[:, width:])

    @classmethod
    def _build_dual(cls, block: np.ndarray, width: int) -> "LeastSquares":
        sqrt_weight = block[:, 0] / np.linalg.norm(block[:, 0])
        centered = block[:, 1:] / np.linalg.norm(block[:, 0])
        mean = sqrt_weight @ centered
        centered -= np.outer(sqrt_weight, mean)
        inputs, targets = np.hsplit(centered, [width])
        return cls(mean[:width], mean[width:], inputs @ inputs.T, targets, inputs)

    def solve(self, *penalties: float) -> np.ndarray:
        """Return [inputs + 1, outputs] per penalty, stacked horizontally, with the intercept last.

        Penalties are per unit of sample weight, and do not apply to the intercept.
        """
        from scipy.linalg import cho_solve

        with limit_blas_threads():
            factors = ((self.compute_cholesky_factor(penalty), True) for penalty in penalties)
            slopes = np.hstack([cho_solve(f, self.right_side, check_finite=False) for f in factors])
            if self.dual_inputs is not None:
                slopes = self.dual_inputs.T @ slopes
            intercepts = np.tile(self.target_mean, len(penalties)) - self.input_mean @ slopes
        return np.vstack([slopes, intercepts])

    def compute_cholesky_factor(self, penalty: float) -> np.ndarray:
        """Return the Cholesky factor of the penalized Gram matrix, in the lower triangle."""
        from scipy.linalg import cho_factor

        magnitude = max(self.gram.trace(), self.input_mean @ self.input_mean) or 1
        penalized = self.gram.copy()
        penalized.flat[:: len(penalized) + 1] += max(penalty, MIN_RELATIVE_PENALTY * magnitude)
        return cho_factor(penalized.T, lower=True, overwrite_a=True, check_finite=False)[0]


Regression = LeastSquares | IterativeRegression


def iter_input_batches(
    transform: Callable[[np.ndarray], np.ndarray], sample: TrainingSet
) -> Batches:
    """Yield batches that fit the CPU cache, but have at least as many rows as columns."""
    width = len(sample.panel.names)
    batch_size = max(width, BATCH_VALUES // width)
    for chunk in sample[:].chunks():
        for start in range(0, len(chunk), batch_size):
            rows = slice(start, start + batch_size)
            yield transform(chunk.features[rows]), chunk[rows]


def build_regression(
    inputs: Callable[[TrainingSet], Batches], train: TrainingSet, task: Task
) -> Regression:
    """Return the regression problem for `task.loss`, solvable for any penalty."""
    if task.classes or task.loss == "l2":
        return LeastSquares.fit(inputs(train), task.classes)
    least_squares = LeastSquares.fit(inputs(train), classes=0, allow_dual=False)
    return IterativeRegression(lambda: inputs(train), train, task, least_squares)


def predict_penalty_path(
    problem: Regression, penalties: Collection[float], valid: Batches
) -> Iterator[tuple[Params, np.ndarray]]:
    penalties = sorted(penalties, reverse=True)
    coefficients = problem.solve(*penalties)
    link = problem.task.link if isinstance(problem, IterativeRegression) else "identity"
    with limit_blas_threads():
        outputs = [inputs @ coefficients[:-1] + coefficients[-1] for inputs, _ in valid]
    outputs_by_penalty = np.split(np.concatenate(outputs), len(penalties), axis=1)
    for penalty, output in zip(penalties, outputs_by_penalty, strict=True):
        yield {"penalty": penalty}, _convert_outputs(np.ascontiguousarray(output), link)


@dataclass(frozen=True)
class FittedLinear(Fitted):
    scaling: np.ndarray
    coefficients: np.ndarray
    link: Link = "identity"

    def predict(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        outputs = _compute_linear_outputs(features, self.scaling, self.coefficients)
        return _convert_outputs(outputs, self.link)

    def to_stored(self) -> StateDict:
        return {"scaling": self.scaling, "weights": self.coefficients}


Prepared = Callable[[float], tuple[Scaler, Regression]]


@model("ridge")
class Ridge(Model):
    fits_side_by_side = True
    supported_losses = POINTWISE_LOSSES
    defaults: ClassVar[Params] = {"penalty": 0.01, "winsor": 0.005}

    def check(self, params: Params) -> None:
        validate_params(self.name, params, RIDGE_CONSTRAINTS)

    def prepare(self, train: TrainingSet) -> Prepared:
        @cache
        def build_problem(winsor: float) -> tuple[Scaler, Regression]:
            scaler = Scaler.fit(train, winsor)
            return scaler, build_regression(partial(iter_input_batches, scaler), train, self.task)

        return build_problem

    def fit(self, prepared: Prepared, params: Params, seed: int) -> Fitted:
        params = self.defaults | params
        scaler, problem = prepared(params["winsor"])
        return FittedLinear(scaler.table, problem.solve(params["penalty"]), self.task.link)

    def path(
        self, prepared: Prepared, params: Params, seed: int, valid: TrainingSet
    ) -> Iterator[tuple[Params, np.ndarray]]:
        params = self.defaults | params
        scaler, problem = prepared(params["winsor"])
        penalties = {*PENALTIES, params["penalty"]}
        return predict_penalty_path(problem, penalties, iter_input_batches(scaler, valid))

    def load(self, stored: StateDict) -> Fitted:
        return FittedLinear(stored["scaling"], stored["weights"], self.task.link)


def _build_weighted_block(inputs: np.ndarray, rows: TrainingSet, classes: int) -> np.ndarray:
    """Return the columns [1, inputs, targets], with each row scaled by sqrt(weight)."""
    targets = np.eye(classes)[rows.target.astype(int)] if classes else rows.target[:, None]
    sqrt_weight, width = np.sqrt(rows.weight)[:, None], inputs.shape[1]
    block = np.empty((len(rows), 1 + width + targets.shape[1]))
    block[:, :1], block[:, 1 + width :] = sqrt_weight, sqrt_weight * targets
    np.multiply(inputs, sqrt_weight, out=block[:, 1 : 1 + width])
    return block


def _convert_outputs(outputs: np.ndarray, link: Link) -> np.ndarray:
    """Return a single output in the target's units, or several normalized to probabilities."""
    if outputs.shape[1] == 1:
        return apply_inverse_link(outputs[:, 0], link)
    return normalize_rows(np.maximum(outputs, MIN_PROBABILITY))


@jit
def _compute_linear_outputs(
    features: np.ndarray, scaling: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Process four rows at a time. BLAS would make a row's rounding depend on its batch."""
    row_count, width = len(features), len(coefficients) - 1
    outputs, tile = np.empty((row_count + 3, coefficients.shape[1])), np.zeros((4, width))
    for first in range(0, row_count, 4):
        for row in range(min(4, row_count - first)):
            for column in range(width):
                value = features[first + row, column]
                tile[row, column] = standardize_value(value, scaling, column)
        for output in range(coefficients.shape[1]):
            a = b = c = d = coefficients[width, output]
            for column in range(width):
                slope = coefficients[column, output]
                a, b = a + tile[0, column] * slope, b + tile[1, column] * slope
                c, d = c + tile[2, column] * slope, d + tile[3, column] * slope
            outputs[first, output], outputs[first + 1, output] = a, b
            outputs[first + 2, output], outputs[first + 3, output] = c, d
    return outputs[:row_count]
