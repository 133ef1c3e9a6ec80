"""The metric interface and registry, and scoring by validation block.

A block is the consecutive time steps that one fold's models predict, with their own intercept. If
the target drifts, a score pooled over blocks would reward that intercept for predicting nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from walkfold.core.cross_section import find_step_bounds, get_step_rows
from walkfold.core.jit import jit_fastmath
from walkfold.core.training_set import TrainingSet, gather_rows
from walkfold_features.registry import Registry

MIN_BLOCK_STEPS_RANGE = (4, 10)
"""A block needs a tenth of all time steps, clipped to this range, to be scored separately."""


def find_block_starts(time: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Return the start time of every block but the first, from each row's time and block index."""
    return time[1:][block[1:] != block[:-1]]


def compute_block_bounds(step_times: np.ndarray, block_starts: np.ndarray) -> list[int]:
    """Return the first step index of each block, followed by the step count.

    Blocks too short for a correlation or a variance are merged with their successors.
    """
    step_count, bounds = len(step_times), [0]
    min_steps = np.clip(step_count // 10, *MIN_BLOCK_STEPS_RANGE)
    block = block_starts.searchsorted(step_times, "right")
    for start in (np.flatnonzero(np.diff(block)) + 1).tolist():
        if min(start - bounds[-1], step_count - start) >= min_steps:
            bounds.append(start)
    return [*bounds, step_count]


def average_block_scores(scores: np.ndarray) -> np.ndarray:
    """Return the mean over the first axis without the NaN entries, or NaN if all are NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(scores, axis=0) / np.count_nonzero(~np.isnan(scores), axis=0)


@dataclass(frozen=True)
class Scored:
    """Targets and predictions in time order: the input of a metric."""

    target: np.ndarray
    prediction: np.ndarray
    """[rows], or class probabilities [rows, classes]."""
    weight: np.ndarray
    time: np.ndarray
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The extra columns that the metric declares."""
    block_starts: np.ndarray | None = None
    """The times at which validation blocks begin. A metric averages the blocks' scores."""

    @classmethod
    def from_samples(cls, *samples: TrainingSet) -> "Scored":
        """Concatenate the samples' targets, with NaN as a placeholder for the predictions."""
        panel = samples[0].panel
        target, weight, time = (
            np.concatenate([getattr(sample, name) for sample in samples])
            for name in ("target", "weight", "time")
        )
        extras = {
            name: np.concatenate([gather_rows(s.panel.extras[name], s.rows) for s in samples])
            for name in panel.extras
        }
        return cls(target, np.broadcast_to(np.nan, len(target)), weight, time, extras)

    def replace_prediction(self, prediction: np.ndarray) -> "Scored":
        """Return a copy with `prediction` replaced, reusing the cached bounds."""
        copy = replace(self, prediction=prediction)
        vars(copy).update(step_bounds=self.step_bounds, _block_bounds=self._block_bounds)
        return copy

    def with_blocks(self, block_starts: np.ndarray | None) -> "Scored":
        """Return the same rows, divided into validation blocks at the times `block_starts`."""
        return replace(self, block_starts=block_starts)

    def split_blocks(self) -> list["Scored"]:
        """Return one view per validation block."""
        if self.block_starts is None:
            return [self]
        blocks = []
        for first, last in pairwise(self._block_bounds):
            bounds = self.step_bounds[first : last + 1]
            block = self[bounds[0] : bounds[-1]].with_blocks(None)
            blocks.append(block.replace_step_bounds(bounds - bounds[0]))
        return blocks

    @cached_property
    def _block_bounds(self) -> list[int]:
        if self.block_starts is None:
            return []
        return compute_block_bounds(self.time[self.step_starts], self.block_starts)

    def replace_step_bounds(self, bounds: np.ndarray) -> "Scored":
        """Return a copy that treats the rows between adjacent `bounds` as one time step."""
        copy = replace(self)
        vars(copy)["step_bounds"] = bounds
        return copy

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: slice | np.ndarray) -> "Scored":
        extras = {name: values[rows] for name, values in self.extras.items()}
        arrays = (self.target, self.prediction, self.weight, self.time)
        target, prediction, weight, time = (values[rows] for values in arrays)
        return Scored(target, prediction, weight, time, extras, self.block_starts)

    @cached_property
    def step_bounds(self) -> np.ndarray:
        """The first row of each time step, and then the number of rows."""
        return find_step_bounds(self.time)[0]

    @property
    def step_starts(self) -> np.ndarray:
        """The first row of each time step, as `np.add.reduceat` takes them."""
        return self.step_bounds[:-1]

    def weighted_sums(self, *terms: np.ndarray | float) -> np.ndarray:
        """Return the weighted sum of each per-row term, as [time steps, terms]."""

        def sum_term(term: Any) -> np.ndarray:
            if not np.ndim(term):
                return term * np.add.reduceat(self.weight, self.step_starts)
            values = np.broadcast_to(np.ascontiguousarray(term, np.float64), self.weight.shape)
            return _compute_weighted_sums(self.step_bounds, self.weight, values)

        return np.column_stack([sum_term(term) for term in terms])


@dataclass(frozen=True)
class Metric:
    """A registered score, with its direction and the loss that suits it."""

    name: str
    function: Callable[[Scored], Any]
    higher_is_better: bool
    loss: str
    """The training objective that matches the metric."""
    for_classes: bool
    columns: tuple[str, ...]
    finish: Callable[[np.ndarray], float] | None
    """If set, `function` returns terms [time steps, k] and this scores their column sums.

    Resamples of time steps are then scored without reading any row.
    """
    pooled: bool = False
    """Whether its terms are sums over rows, so that any row range can serve as a time step."""
    log_target: bool = False
    """Whether it scores relative errors, so that models are fitted on log1p of the target."""
    balance_classes: bool = False
    """Whether it weights all classes equally, so that models are fitted that way too."""
    bounds: tuple[float, float] | None = None
    """The lowest and highest valid prediction."""
    ignores_zero_target: bool = False
    """Whether it leaves out labels of 0, so that models do too."""

    @property
    def relative_error_power(self) -> int:
        """The power of the relative error that it averages, or 0 if it is no such metric."""
        is_relative = self.log_target and self.ignores_zero_target
        return {"l1": 1, "l2": 2}.get(self.loss, 0) if is_relative else 0

    @property
    def __wrapped__(self) -> Callable[[Scored], Any]:
        return self.function

    def __call__(self, rows: Scored) -> float:
        """Return the score, or NaN if it is undefined. Validation blocks are scored separately."""
        if rows.block_starts is None or not len(rows):
            return self._score_pooled(rows)
        return float(average_block_scores(self.score_blocks(rows.split_blocks())))

    def score_blocks(self, blocks: Sequence[Scored]) -> np.ndarray:
        """Return each block's score, with NaN for those to exclude from the mean.

        A block is excluded if its labels cannot be scored. If its predictions are the cause,
        excluding it would reward the model: constant ones score 0, as a correlation or a Sharpe
        ratio without skill does, and any others make every block undefined.
        """
        scores = np.array([self._score_pooled(block) for block in blocks])
        if np.isnan(scores).all():
            return scores
        for index in np.flatnonzero(np.isnan(scores)).tolist():
            block = blocks[index]
            probe = np.random.default_rng(0).uniform(size=block.prediction.shape)
            if np.isnan(self._score_pooled(block.replace_prediction(probe))):
                continue
            if not (self.higher_is_better and _has_constant_predictions(block)):
                return np.full(len(blocks), np.nan)
            scores[index] = 0
        return scores

    def _score_pooled(self, rows: Scored) -> float:
        if not len(rows) or not np.isfinite(rows.prediction).all():
            return float("nan")
        with np.errstate(all="ignore"):
            if self.finish:
                score = float(self.finish(self.compute_sums(rows, np.array([0, len(rows)]))[0]))
            else:
                score = float(self.function(rows))
        return score if np.isfinite(score) else float("nan")

    def compute_sums(self, rows: Scored, bounds: np.ndarray) -> np.ndarray:
        """Return [segments, terms] for `finish`. `bounds` are the first rows of time steps."""
        if self.pooled:
            return self.function(rows.replace_step_bounds(bounds))
        return np.add.reduceat(self.function(rows), rows.step_starts.searchsorted(bounds[:-1]))

    def to_objective(self, score: float) -> float:
        """Return the score as a value to maximize, with -inf for an undefined score."""
        if np.isnan(score):
            return -np.inf
        return score if self.higher_is_better else -score


def compute_ratio(sums: np.ndarray) -> float:
    return sums[0] / sums[1]


def compute_root_ratio(sums: np.ndarray) -> float:
    return np.sqrt(compute_ratio(sums))


METRICS: Registry[Metric] = Registry(
    "metric",
    replaceable_names=["auc", "mape", "mase", "pinball", "rmspe", "rmsse", "wape", "wrmsse"],
)


def metric(
    name: str,
    *,
    higher_is_better: bool,
    loss: str = "l2",
    for_classes: bool = False,
    columns: tuple[str, ...] = (),
    finish: Callable[[np.ndarray], float] | None = None,
    pooled: bool = False,
    log_target: bool = False,
    balance_classes: bool = False,
    bounds: tuple[float, float] | None = None,
    ignores_zero_target: bool = False,
) -> Callable[[Callable[[Scored], Any]], Metric]:
    """Register a function from `Scored` rows to a score, for use as `metric = "NAME"`."""

    def register(function: Callable[[Scored], Any]) -> Metric:
        scoring = (higher_is_better, loss, for_classes, columns, finish, pooled)
        training = (log_target, balance_classes, bounds, ignores_zero_target)
        instance = Metric(name, function, *scoring, *training)
        return METRICS.add(name, instance, function)

    return register


@jit_fastmath
def _compute_weighted_sums(bounds: np.ndarray, weight: np.ndarray, term: np.ndarray) -> np.ndarray:
    sums = np.empty(len(bounds) - 1)
    for step in range(len(sums)):
        total = 0.0
        for row in get_step_rows(bounds, step):
            total += weight[row] * term[row]
        sums[step] = total
    return sums


def _has_constant_predictions(rows: Scored) -> bool:
    """Return whether predictions are equal within each time step or, for one series, overall."""
    starts = rows.step_starts if len(rows.step_starts) < len(rows) else [0]
    low, high = (ufunc.reduceat(rows.prediction, starts) for ufunc in (np.minimum, np.maximum))
    return np.array_equal(low, high)
