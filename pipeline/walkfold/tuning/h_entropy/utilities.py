"""Utilities: the decisions that a search can be optimized for.

Each utility is linear in the scores of the chosen points, so only their posterior means matter.
Observing a query moves those means along `slopes` by one standard normal draw. Every decision is
then a line, and the value of the query is the expected gain of the upper envelope.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from walkfold_features import WalkfoldError

MAX_CROSSING = 8.0
"""Beyond this many standard deviations a crossing adds less than float64 rounding."""
MAX_K = 32
JOINT_SEARCH_TRIALS = 28
FANTASY_Z_SCORES = np.array([-3.0, -2.0, -1.2, -0.5, 0.5, 1.2, 2.0, 3.0], np.float32)
"""The outcomes of a query, in standard deviations, for which the best k are chosen anew."""


def expected_gain(intercepts: ArrayLike, slopes: ArrayLike) -> np.ndarray:
    """E max(intercepts + slopes * Z) - max(intercepts), over the last axis, for Z ~ N(0, 1)."""
    heights, tilts = np.broadcast_arrays(np.asarray(intercepts, float), np.asarray(slopes, float))
    *problems, lines = heights.shape
    heights, tilts = heights.reshape(-1, lines), tilts.reshape(-1, lines)
    return (
        _integrate_right_envelope(heights, tilts) + _integrate_right_envelope(heights, -tilts)
    ).reshape(problems)


def _integrate_right_envelope(heights: np.ndarray, tilts: np.ndarray) -> np.ndarray:
    """Integrate each row's upper envelope over z >= 0, one crossing per iteration."""
    gain = np.zeros(len(heights))
    active_rows = np.arange(len(heights))
    top = heights.argmax(axis=1)
    while len(active_rows):
        rows = np.arange(len(active_rows))
        slope_changes = tilts - tilts[rows, top, None]
        gaps = heights[rows, top, None] - heights
        with np.errstate(all="ignore"):
            crossings = np.where(slope_changes > 0, gaps / slope_changes, np.inf)
        top = crossings.argmin(axis=1)
        crossing, slope_change = crossings[rows, top], slope_changes[rows, top]
        near = crossing < MAX_CROSSING
        active_rows, top, heights, tilts = active_rows[near], top[near], heights[near], tilts[near]
        gain[active_rows] += slope_change[near] * _compute_mean_excess(
            np.maximum(crossing[near], 0)
        )
    return gain


def _compute_mean_excess(z: np.ndarray) -> np.ndarray:
    """E max(Z - z, 0)."""
    return np.exp(-z * z / 2) / np.sqrt(2 * np.pi) - z * ndtr(-z)


class Utility(ABC):
    needs_worst_scores: ClassVar[bool] = False

    @abstractmethod
    def select_action(self, means: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Return the indices of the points to choose, given [points] means and their distances."""

    @abstractmethod
    def compute_gains(
        self, means: np.ndarray, slopes: np.ndarray, distances: np.ndarray
    ) -> np.ndarray:
        """Return each query's expected utility gain; slopes are [queries, points]."""

    def get_trial_utility(self, trial_number: int) -> Utility:
        """Return the utility whose gains select trial `trial_number`."""
        return self


@dataclass(frozen=True)
class KnowledgeGradient(Utility):
    """Find the one best configuration."""

    def select_action(self, means: np.ndarray, distances: np.ndarray) -> np.ndarray:
        return np.array([means.argmax()])

    def compute_gains(
        self, means: np.ndarray, slopes: np.ndarray, distances: np.ndarray
    ) -> np.ndarray:
        return expected_gain(means, slopes)


@dataclass(frozen=True)
class MinMax(Utility):
    """Find the worst configuration and the best, in that order."""

    needs_worst_scores = True

    def select_action(self, means: np.ndarray, distances: np.ndarray) -> np.ndarray:
        return np.array([means.argmin(), means.argmax()])

    def compute_gains(
        self, means: np.ndarray, slopes: np.ndarray, distances: np.ndarray
    ) -> np.ndarray:
        return expected_gain(means, slopes) + expected_gain(-means, -slopes)

    def get_trial_utility(self, trial_number: int) -> Utility:
        # One kernel serves the whole space, so it understates what is left to gain at a sharp end,
        # and a broad end would take nearly every trial. Later, each gets one in four to itself.
        if trial_number < JOINT_SEARCH_TRIALS:
            return self
        return {1: _OneSidedMinMax(1), 3: _OneSidedMinMax(-1)}.get(trial_number % 4, self)


@dataclass(frozen=True)
class _OneSidedMinMax(MinMax):
    sign: int

    def compute_gains(
        self, means: np.ndarray, slopes: np.ndarray, distances: np.ndarray
    ) -> np.ndarray:
        return expected_gain(self.sign * means, self.sign * slopes)


@dataclass(frozen=True)
class TopK(Utility):
    """Find k configurations, best first, whose scores plus a reward for spread sum highest."""

    k: int = 3
    weight: float = 1.0
    """The reward per unit of mean pairwise distance, in standard deviations of the scores."""
    threshold: float = 0.5
    """The distance beyond which a pair earns no more. Opposite corners of the space are 1 apart."""

    def __post_init__(self) -> None:
        if not (isinstance(self.k, int) and 1 <= self.k <= MAX_K):
            raise WalkfoldError(f"TopK needs an integer k from 1 to {MAX_K}, not {self.k!r}.")
        if not (0 <= self.weight < np.inf and self.threshold > 0):
            raise WalkfoldError(
                f"TopK needs a finite weight of 0 or more and a threshold above 0, not "
                f"{self.weight} and {self.threshold}."
            )

    def select_action(self, means: np.ndarray, distances: np.ndarray) -> np.ndarray:
        selected = self._select_greedily(means[None], self._compute_pair_rewards(distances))[0]
        return selected[np.argsort(-means[selected], kind="stable")]

    def compute_gains(
        self, means: np.ndarray, slopes: np.ndarray, distances: np.ndarray
    ) -> np.ndarray:
        """Exact over the sets that win at some z score, and so a close lower bound."""
        rewards = self._compute_pair_rewards(distances)
        coarse_means, coarse_slopes, coarse_rewards = (
            values.astype(np.float32) for values in (means, slopes, rewards)
        )
        winners = [
            self._select_greedily(coarse_means + z * coarse_slopes, coarse_rewards)
            for z in FANTASY_Z_SCORES
        ]
        current = np.broadcast_to(self.select_action(means, distances), winners[0].shape)
        sets = np.stack([current, *winners], axis=1)
        diversity = rewards[sets[..., :, None], sets[..., None, :]].sum(axis=(-2, -1)) / 2
        tilts = np.take_along_axis(slopes[:, None], sets, axis=-1).sum(axis=-1)
        return expected_gain(means[sets].sum(axis=-1) + diversity, tilts)

    def _compute_pair_rewards(self, distances: np.ndarray) -> np.ndarray:
        """Return what each pair of points adds to the utility of a set that holds both."""
        pairs = max(1, self.k * (self.k - 1) // 2)
        return self.weight / pairs * np.minimum(distances, self.threshold)

    def _select_greedily(self, means: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """For each row of `means`, select distinct points greedily, then refine by swaps."""
        rows, points = means.shape
        selected = np.empty((rows, min(self.k, points)), int)
        row_indices = np.arange(rows)[:, None]
        marginal_gains = means.copy()
        for swapping in (False, True):
            for slot in range(selected.shape[1]):
                others = np.delete(selected, slot, axis=1) if swapping else selected[:, :slot]
                if swapping:
                    marginal_gains -= rewards[selected[:, slot]]
                saved_gains = marginal_gains[row_indices, others]
                marginal_gains[row_indices, others] = -np.inf
                selected[:, slot] = marginal_gains.argmax(axis=1)
                marginal_gains[row_indices, others] = saved_gains
                marginal_gains += rewards[selected[:, slot]]
        return selected
