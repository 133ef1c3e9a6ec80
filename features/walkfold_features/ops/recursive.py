"""Operators with a fixed-size state per series: exponentially weighted, cumulative, reservoir."""

import math

import numpy as np

from walkfold_features.engine.abi import Pointer
from walkfold_features.ops.base import register_operator
from walkfold_features.ops.stepwise import StepwiseOperator, infer_operator_fields, stepwise

COUNT, WEIGHT, MEAN_X, MEAN_Y, COVARIANCE, SQUARED_WEIGHTS = range(6)
_ADJUSTED_EXAMPLE = {"window": 2, "decay": 0.7, "adjust": True, "min_samples": 1}
_UNADJUSTED_EXAMPLE = {"window": 1, "decay": 0.5, "adjust": False, "min_samples": 3}
_RESERVOIR_EXAMPLE = {
    "scaling": np.array([[-1e3], [1e3], [1.0], [0.01]]),
    "offsets": np.array([1.0]),
    "diagonals": np.array([[0.5, -0.8]]),
    "driving": np.array([[1.0, -1.0], [0.0, 0.3]]),
    "leak": 0.6,
}


@stepwise(_ADJUSTED_EXAMPLE, _UNADJUSTED_EXAMPLE, state=3)
def ewm_mean(
    state: Pointer,
    x: float,
    *,
    gap: float,
    window: float,
    decay: float,
    adjust: bool,
    min_samples: int,
) -> float:
    factor = _decay_weight(state, gap, window, decay)
    if math.isnan(x):
        return math.nan
    state[MEAN_X] += _add_observation(state, 1 - factor, adjust) * (x - state[MEAN_X])
    return state[MEAN_X] if state[COUNT] >= min_samples else math.nan


@stepwise(_ADJUSTED_EXAMPLE | {"bias": False}, _UNADJUSTED_EXAMPLE | {"bias": True}, state=6)
def ewm_cov(
    state: Pointer,
    x: float,
    y: float,
    *,
    gap: float,
    window: float,
    decay: float,
    adjust: bool,
    bias: bool,
    min_samples: int,
) -> float:
    factor = _decay_weight(state, gap, window, decay)
    if math.isnan(x) or math.isnan(y):
        return math.nan
    alpha = _add_observation(state, 1 - factor, adjust)
    retained, dx, dy = 1 - alpha, x - state[MEAN_X], y - state[MEAN_Y]
    state[MEAN_X] += alpha * dx
    state[MEAN_Y] += alpha * dy
    state[COVARIANCE] = retained * state[COVARIANCE] + retained * alpha * dx * dy
    state[SQUARED_WEIGHTS] = retained * retained * state[SQUARED_WEIGHTS] + alpha * alpha
    if state[COUNT] < min_samples:
        return math.nan
    return state[COVARIANCE] if bias else state[COVARIANCE] / (1 - state[SQUARED_WEIGHTS])


@stepwise(state=1)
def cum_sum(state: Pointer, x: float) -> float:
    if math.isnan(x):
        return x
    state[0] += x
    return state[0]


@stepwise(state=1)
def cum_count(state: Pointer, x: float) -> float:
    state[0] += not math.isnan(x)
    return state[0]


@stepwise(state=2)
def cum_prod(state: Pointer, x: float) -> float:
    return _accumulate_value(state, x, state[0] * x)


@stepwise(state=2)
def cum_min(state: Pointer, x: float) -> float:
    return _accumulate_value(state, x, min(state[0], x))


@stepwise(state=2)
def cum_max(state: Pointer, x: float) -> float:
    return _accumulate_value(state, x, max(state[0], x))


@stepwise({"window": 2, "is_limited": True}, {"window": 1, "is_limited": False}, state=3)
def forward_fill(state: Pointer, x: float, *, gap: float, window: float, is_limited: bool) -> float:
    value, age, has_value = state[0], state[1] + gap, state[2]
    if not math.isnan(x):
        value, age, has_value = x, 0.0, 1.0
    state[0], state[1], state[2] = value, age, has_value
    return value if has_value and (age <= window or not is_limited) else math.nan


@stepwise({"window": 1}, state=1)
def time_since_last_row(state: Pointer, *, gap: float, window: float) -> float:
    is_first, state[0] = state[0] == 0, 1.0
    return math.nan if is_first else gap / window


def compute_recurrent_input(
    state: Pointer, offsets: np.ndarray, diagonals: np.ndarray
) -> np.ndarray:
    """Return W x, where W[i, (i + offsets[k]) % unit_count] = diagonals[k, i].

    Circular diagonals are as sparse as an edge list, but need no gather operations.
    """
    unit_count = diagonals.shape[1]
    tiled_state, preactivation = np.empty(2 * unit_count), np.zeros(unit_count)
    for unit in range(unit_count):
        tiled_state[unit] = tiled_state[unit_count + unit] = state[unit]
    for k in range(len(offsets)):
        source = tiled_state[int(offsets[k]) :]
        for unit in range(unit_count):
            preactivation[unit] += diagonals[k, unit] * source[unit]
    return preactivation


def advance_reservoir(
    state: Pointer,
    first: float,
    others: np.ndarray,
    scaling: np.ndarray,
    offsets: np.ndarray,
    diagonals: np.ndarray,
    driving: np.ndarray,
    leak: float,
) -> np.ndarray:
    """Set and return the echo state x = (1 - leak) x + leak tanh(W x + W_in u + b).

    `driving` holds W_in transposed and then b. `scaling` holds each input's lower bound, upper
    bound, mean and scale factor. Missing inputs are imputed with their mean.
    """
    preactivation = compute_recurrent_input(state, offsets, diagonals)
    for k in range(len(others) + 1):
        # Round to float32, the dtype of stored features.
        value = np.float64(np.float32(others[k - 1] if k else first))
        if math.isfinite(value):
            scaled = (min(max(value, scaling[0, k]), scaling[1, k]) - scaling[2, k]) * scaling[3, k]
            for unit in range(len(preactivation)):
                preactivation[unit] += driving[k, unit] * scaled
    for unit in range(len(preactivation)):
        total = min(preactivation[unit] + driving[-1, unit], 20.0)
        activation = 1 - 2 / (math.exp(2 * total) + 1)  # tanh, but faster.
        preactivation[unit] = state[unit] = (1 - leak) * state[unit] + leak * activation
    return preactivation


def step_reservoir(
    state: Pointer,
    first: float,
    *others: float,
    scaling: np.ndarray,
    offsets: np.ndarray,
    diagonals: np.ndarray,
    driving: np.ndarray,
    leak: float,
) -> np.ndarray:
    return advance_reservoir(state, first, others, scaling, offsets, diagonals, driving, leak)  # type: ignore[arg-type]


def _decay_weight(state: Pointer, gap: float, window: float, decay: float) -> float:
    """Decay the accumulated weight over `gap`, and return the decay factor."""
    factor = decay if gap == window else math.pow(decay, gap / window)
    state[WEIGHT] *= factor
    return factor


def _add_observation(state: Pointer, new_weight: float, adjust: bool) -> float:
    """Count a valid observation, and return its fraction of the total weight."""
    weight = 1.0 if adjust or state[COUNT] == 0 else new_weight
    total = state[WEIGHT] + weight
    state[COUNT] += 1
    state[WEIGHT] = total if adjust else 1.0
    return weight / total


def _accumulate_value(state: Pointer, x: float, combined: float) -> float:
    """Update a state of (result, has_result): to `x` at first, and then to `combined`."""
    if math.isnan(x):
        return x
    state[0], state[1] = combined if state[1] else x, 1.0
    return state[0]


def _count_units(diagonals: np.ndarray) -> int:
    return diagonals.shape[1]


_FIELDS = infer_operator_fields(step_reservoir, _count_units)
_FIELDS["examples"] = (_RESERVOIR_EXAMPLE,)
RESERVOIR = register_operator(StepwiseOperator("reservoir", outputs=_count_units, **_FIELDS))
