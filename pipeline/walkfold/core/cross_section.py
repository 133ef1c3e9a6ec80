"""Means and ranks across the rows of each time step."""

from collections.abc import Callable

import numpy as np

from walkfold.core.jit import jit, jit_inline

MAX_PAIRWISE_RANK_ROWS = 128
"""Up to this row count, pairwise comparison is faster than sorting."""


def apply_per_step(
    transform: Callable[[np.ndarray, np.ndarray], np.ndarray], values: np.ndarray, time: np.ndarray
) -> np.ndarray:
    """Apply `transform` per time step. The result is bitwise independent of row order."""
    bounds, is_ordered = find_step_bounds(time)
    if is_ordered:
        return transform(values, bounds)
    order, result = time.argsort(), np.empty(len(values))
    result[order] = transform(values[order], find_step_bounds(time[order])[0])
    return result


@jit
def find_step_bounds(time: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return each step's first row followed by the row count, and whether `time` is sorted."""
    changes = decreases = 0
    for row in range(len(time) - 1):
        changes += time[row + 1] != time[row]
        decreases += time[row + 1] < time[row]
    bounds, step = np.zeros(changes + 1 + min(1, len(time)), np.int64), 1
    for row in range(len(time) - 1):
        bounds[np.uint64(step)] = row + 1
        step += time[row + 1] != time[row]
    bounds[-1] = len(time)
    return bounds, decreases == 0


@jit_inline
def get_step_rows(bounds: np.ndarray, step: int) -> range:
    """Return unsigned row indices, which skip numba's negative-index check."""
    return range(np.uint64(bounds[step]), np.uint64(bounds[step + 1]))


@jit
def demean_per_step(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Subtract each step's mean. Fixed-point sums make it independent of row order."""
    result = np.empty(len(values))
    for step in range(len(bounds) - 1):
        rows = get_step_rows(bounds, step)
        low, high, count, total = np.inf, -np.inf, 0, 0
        for row in rows:
            if np.isfinite(values[row]):
                low, high, count = min(low, values[row]), max(high, values[row]), count + 1
        scale = 2.0**62 / max(count * (high - low), 1e-280)
        for row in rows:
            total += int((values[row] - low) * scale) if np.isfinite(values[row]) else 0
        mean_offset = total / (scale * count)
        for row in rows:
            result[row] = values[row] - low - mean_offset
    return result


def rank_per_step(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return each value's average rank within its step, scaled to [-0.5, 0.5]."""
    result, large_steps = _rank_small_steps(values, bounds)
    for step in large_steps:
        rows = slice(bounds[step], bounds[step + 1])
        _assign_ranks(values[rows], values[rows].argsort(), result[rows])
    return result


@jit
def _rank_small_steps(values: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, list[int]]:
    result, large_steps = np.empty(len(values)), []
    for step in range(len(bounds) - 1):
        if bounds[step + 1] - bounds[step] > MAX_PAIRWISE_RANK_ROWS:
            large_steps.append(step)
            continue
        rows, count = get_step_rows(bounds, step), 0
        for row in rows:
            count += values[row] == values[row]
        for row in rows:
            value, double_rank = values[row], 0
            for other in rows:
                double_rank += (values[other] < value) + (values[other] <= value)
            result[row] = double_rank / 2 / count - 0.5 if value == value else np.nan
    return result, large_steps


@jit
def _assign_ranks(values: np.ndarray, order: np.ndarray, result: np.ndarray) -> None:
    first, count = 0, len(order)
    while count and np.isnan(values[order[count - 1]]):  # NaNs sort last.
        count -= 1
        result[order[count]] = np.nan
    while first < count:
        stop = first + 1
        while stop < count and values[order[stop]] == values[order[first]]:
            stop += 1
        for index in range(first, stop):
            result[order[index]] = (first + stop) / 2 / count - 0.5
        first = stop
