"""A loss bound to a training set, in the form of a boosting library's custom objective."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from walkfold.core.training_set import TrainingSet
from walkfold.models.base import Task
from walkfold.models.losses import (
    MIN_MEAN,
    Loss,
    LossInput,
    compute_log_link_mean,
    compute_weighted_quantile,
    estimate_robust_std,
)
from walkfold_features import WalkfoldError

MAX_LINK_STEP = 3.0
"""The largest leaf value under a link, before the learning rate. Newton steps there can diverge."""


@dataclass(frozen=True)
class Objective:
    """The library's scores start at 0. The loss sees `offset + scale * scores`."""

    loss: Loss
    rows: LossInput
    offset: float
    scale: float

    @classmethod
    def from_sample(cls, task: Task, sample: TrainingSet) -> Self:
        loss, weight = task.loss_definition, sample.weight / sample.weight.mean()
        target = sample.target.astype(np.float64)
        target.flags.writeable = weight.flags.writeable = False
        _validate_sample(task, sample)
        mean, std = float(np.average(target, weights=weight)), estimate_robust_std(target)
        rows = LossInput(target, target, weight, sample.time, task.loss_parameter, std)
        if loss.link == "log":
            return cls(loss, rows, float(np.log(compute_log_link_mean(sample, task.loss))), 1.0)
        if loss.link == "logit":
            return cls(loss, rows, float(np.log((mean + MIN_MEAN) / (1 - mean + MIN_MEAN))), 1.0)
        if task.quantile is not None:
            constant = compute_weighted_quantile(target, task.quantile, weight)
            return cls(loss, rows, constant, float(target.std()) or 1.0)
        if loss.name == "rank":  # Every constant is optimal.
            return cls(loss, rows, float(np.median(target)), std)
        return cls(loss, rows, mean, std)._fit_offset()

    @property
    def max_delta_step(self) -> float:
        """The libraries' limit on leaf values. 0 means no limit."""
        return 0.0 if self.loss.link == "identity" else MAX_LINK_STEP

    def compute_derivatives(
        self, scores: np.ndarray, round_index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return weighted float32 gradients and Hessians, scaled to a mean Hessian of 1.

        The scaling preserves Newton steps, and the meaning of `leaf_share` and `l2_share`.
        """
        prediction = np.multiply(scores, self.scale, dtype=np.float64) + self.offset
        gradient, hessian = self._evaluate_loss(prediction, round_index)
        mean_hessian = hessian.mean()
        if not (hessian.min() >= 0 and 0 < mean_hessian < np.inf and np.isfinite(gradient.sum())):
            raise WalkfoldError(
                f"The loss {self.loss.name!r} must return finite gradients, and Hessians that are "
                f"at least 0 and not all 0. In round {round_index + 1}, its gradients range from "
                f"{gradient.min():g} to {gradient.max():g} and its Hessians from {hessian.min():g} "
                f"to {hessian.max():g}. Clip them, or return 1 as the Hessian."
            )
        gradient /= mean_hessian * self.scale
        hessian /= mean_hessian
        return gradient.astype(np.float32), hessian.astype(np.float32)

    def _evaluate_loss(
        self, prediction: np.ndarray, round_index: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        result: Any = self.loss(replace(self.rows, prediction=prediction, round_index=round_index))
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        shapes = [np.shape(part) for part in (result if is_pair else [result])]
        if shapes not in ([prediction.shape] * 2, [prediction.shape, ()]):
            raise WalkfoldError(
                f"The loss {self.loss.name!r} must return (gradient, hessian), each of shape "
                f"{prediction.shape}, but returned shapes {shapes}. Return one value per row."
            )
        return np.asarray(result[0]) * self.rows.weight, np.asarray(result[1]) * self.rows.weight

    def _fit_offset(self) -> Self:
        """Return a copy that starts at the optimal constant, if the target's range brackets it."""
        from scipy.optimize import brentq

        target = self.rows.target

        def sum_gradients(constant: float) -> float:
            return float(self._evaluate_loss(np.full(len(target), constant))[0].sum())

        if not sum_gradients(target.min()) < 0 < sum_gradients(target.max()):
            return self
        root = brentq(sum_gradients, target.min(), target.max(), xtol=1e-4 * self.scale, disp=False)
        return replace(self, offset=float(root))


def _validate_sample(task: Task, sample: TrainingSet) -> None:
    if task.loss == "rank" and not (sample.time[1:] == sample.time[:-1]).any():
        raise WalkfoldError(
            "The loss 'rank' compares rows within a time step, but every training step has 1 row. "
            "Choose another loss, or use several assets without per_asset."
        )
