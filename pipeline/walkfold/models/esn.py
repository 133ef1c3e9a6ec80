"""The echo state network: a fixed random reservoir with a ridge readout.

Training and the feature engine advance the reservoir with the same kernel.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import ClassVar, Self

import numpy as np
from numba.extending import register_jitable

from walkfold.core.jit import jit
from walkfold.core.training_set import Panel, TrainingSet, gather_rows
from walkfold.models.base import Fitted, Model, ParamBounds, Params, Range, model, validate_params
from walkfold.models.linear import FittedLinear, Regression, build_regression, predict_penalty_path
from walkfold.models.losses import POINTWISE_LOSSES, Link
from walkfold.models.scaling import WINSOR_BOUNDS, Scaler, build_identity_scaling
from walkfold_features import Expr
from walkfold_features.ops.pointwise import OUTPUT
from walkfold_features.ops.recursive import RESERVOIR, advance_reservoir, compute_recurrent_input
from walkfold_features.serialization.archive import StateDict

BATCH_VALUES = 1 << 20
FLOAT32_MAX = float(np.finfo(np.float32).max)
POWER_ITERATIONS = 2000
PENALTIES = (10.0, 1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4, 1e-6, 1e-8, 1e-10, 1e-12)

PARAM_CONSTRAINTS = {
    "units": ParamBounds(2, 5000, is_integer=True),
    "leak_rate": ParamBounds(1e-6, 1),
    "spectral_radius": ParamBounds(0, 1e6),
    "input_scaling": ParamBounds(1e-12, 1e6),
    "bias_scaling": ParamBounds(0, 1e6),
    "density": ParamBounds(0, 1),
    "input_density": ParamBounds(0, 1),
    "warm_up": ParamBounds(0, is_integer=True),
    "penalty": ParamBounds(0),
    "winsor": WINSOR_BOUNDS,
}

for _kernel in (compute_recurrent_input, advance_reservoir):
    register_jitable(forceinline=True, error_model="numpy")(_kernel)  # The engine's options.


@dataclass(frozen=True)
class Reservoir:
    """The arguments of the reservoir operator."""

    scaling: np.ndarray
    offsets: np.ndarray
    diagonals: np.ndarray
    input_weights: np.ndarray
    leak_rate: float

    @property
    def units(self) -> int:
        return self.diagonals.shape[1]

    def to_stored(self) -> StateDict:
        """The keys are the operator's argument names, in the kernel's order."""
        arrays = {"scaling": self.scaling, "offsets": self.offsets, "diagonals": self.diagonals}
        return arrays | {"driving": self.input_weights, "leak": self.leak_rate}

    @classmethod
    def from_stored(cls, stored: StateDict) -> Self:
        return cls(*(stored[key] for key in ("scaling", "offsets", "diagonals", "driving", "leak")))

    def build_expressions(self, inputs: Sequence[Expr]) -> dict[str, Expr]:
        node = Expr(RESERVOIR, inputs, self.to_stored())
        return {
            f"reservoir@{node.digest[:12]}.{unit}": Expr(OUTPUT, [node], {"index": unit})
            for unit in range(self.units)
        }


class ReservoirRunner:
    """Runs a reservoir over a panel from its first row, resuming at the last processed row."""

    def __init__(self, reservoir: Reservoir) -> None:
        self._reservoir = reservoir
        self._panel: Panel | None = None
        self._next_row = 0
        self._states = np.zeros((0, 0))

    def iter_batches(self, sample: TrainingSet) -> Iterator[tuple[np.ndarray, TrainingSet]]:
        """Yield the float32 states after the sample's rows, identical to the engine's."""
        panel, reservoir = sample.panel, self._reservoir
        if panel is not self._panel or sample.rows[0] < self._next_row:
            self._panel, self._next_row = panel, 0
            self._states = np.zeros((panel.asset.max() + 2, reservoir.units))
        batch_size = BATCH_VALUES // max(reservoir.units, len(panel.names))
        arguments = reservoir.to_stored().values()
        while self._next_row <= sample.rows[-1]:
            start, stop = self._next_row, min(self._next_row + batch_size, sample.rows[-1] + 1)
            rows = np.arange(start, stop)
            batch = sample[slice(*sample.rows.searchsorted([start, stop]))]
            features, asset = gather_rows(panel.features, rows), gather_rows(panel.asset, rows)
            states = _compute_states(features, asset, batch.rows - start, self._states, *arguments)
            self._next_row = stop
            if len(batch):
                yield states, batch


def sample_reservoir(params: Params, scaling: np.ndarray, seed: int) -> Reservoir:
    units, inputs, rng = params["units"], scaling.shape[1], np.random.default_rng([seed, 1])
    is_connected = np.arange(units) < _count_connections(params["input_density"], units)
    connections = rng.permuted(np.tile(is_connected, (inputs + 1, 1)), axis=1)
    scales = np.array([params["input_scaling"]] * inputs + [params["bias_scaling"]])
    signs = rng.choice([-1.0, 1.0], connections.shape)
    input_weights = np.where(connections, signs * scales[:, None], 0.0)
    offsets, diagonals = _sample_diagonals(units, params["density"], seed)
    diagonals = params["spectral_radius"] * diagonals
    scaling = scaling.clip(-FLOAT32_MAX, FLOAT32_MAX)
    return Reservoir(scaling, offsets, diagonals, input_weights, float(params["leak_rate"]))


_Prepared = tuple[Callable[[float], Scaler], Callable[[int], TrainingSet]]


@model("esn")
class EchoStateNetwork(Model):
    needs_history = True
    supported_losses = POINTWISE_LOSSES
    defaults: ClassVar[Params] = {
        "units": 100,
        "leak_rate": 0.7,
        "spectral_radius": 0.9,
        "input_scaling": 0.3,
        "bias_scaling": 0.5,
        "density": 0.1,
        "input_density": 0.1,
        "warm_up": 30,
        "penalty": 1e-3,
        "winsor": 0.005,
    }
    space: ClassVar[Mapping[str, Range]] = {
        "leak_rate": Range(0.03, 1.0, log=True),
        "spectral_radius": Range(0.1, 1.5, log=True),
        "input_scaling": Range(0.03, 3.0, log=True),
    }

    def check(self, params: Params) -> None:
        validate_params(self.name, params, PARAM_CONSTRAINTS)

    def prepare(self, train: TrainingSet) -> _Prepared:
        return cache(partial(Scaler.fit, train)), cache(partial(_drop_warm_up_rows, train))

    def fit(self, prepared: _Prepared, params: Params, seed: int) -> Fitted:
        params = self.defaults | params
        reservoir, _, readout = self._build_readout_problem(prepared, params, seed)
        return FittedEchoStateNetwork(reservoir, readout.solve(params["penalty"]), self.task.link)

    def path(
        self, prepared: _Prepared, params: Params, seed: int, valid: TrainingSet
    ) -> Iterator[tuple[Params, np.ndarray]]:
        params = self.defaults | params
        _, runner, readout = self._build_readout_problem(prepared, params, seed)
        penalties = {*PENALTIES, params["penalty"]}
        return predict_penalty_path(readout, penalties, runner.iter_batches(valid))

    def load(self, stored: StateDict) -> Fitted:
        reservoir = Reservoir.from_stored(stored["reservoir"])
        return FittedEchoStateNetwork(reservoir, stored["readout"], self.task.link)

    def _build_readout_problem(
        self, prepared: _Prepared, params: Params, seed: int
    ) -> tuple[Reservoir, ReservoirRunner, Regression]:
        fit_scaler, drop_warm_up_rows = prepared
        reservoir = sample_reservoir(params, fit_scaler(params["winsor"]).table, seed)
        runner, train = ReservoirRunner(reservoir), drop_warm_up_rows(params["warm_up"])
        return reservoir, runner, build_regression(runner.iter_batches, train, self.task)


@dataclass(frozen=True)
class FittedEchoStateNetwork(Fitted):
    reservoir: Reservoir
    readout: np.ndarray
    link: Link = "identity"

    @cached_property
    def _linear(self) -> FittedLinear:
        return FittedLinear(build_identity_scaling(self.reservoir.units), self.readout, self.link)

    def derived(self, features: Mapping[str, Expr]) -> dict[str, Expr]:
        return self.reservoir.build_expressions(list(features.values()))

    def predict(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        states = np.ascontiguousarray(features[:, -self.reservoir.units :])
        return self._linear.predict(states, asset)

    def predict_sample(self, sample: TrainingSet) -> np.ndarray:
        batches = ReservoirRunner(self.reservoir).iter_batches(sample)
        return np.concatenate([self.predict(states, rows.asset) for states, rows in batches])

    def to_stored(self) -> StateDict:
        return {"reservoir": self.reservoir.to_stored(), "readout": self.readout}


@jit
def _compute_states(
    features: np.ndarray,
    asset: np.ndarray,
    output_rows: np.ndarray,
    states: np.ndarray,
    scaling: np.ndarray,
    offsets: np.ndarray,
    diagonals: np.ndarray,
    weights: np.ndarray,
    leak: float,
) -> np.ndarray:
    outputs, count = np.empty((len(output_rows), states.shape[1]), np.float32), 0
    for row in range(len(features)):
        inputs, state = features[row], states[asset[row] + 1]
        advance_reservoir(state, inputs[0], inputs[1:], scaling, offsets, diagonals, weights, leak)
        if count < len(output_rows) and output_rows[count] == row:
            for unit in range(len(state)):
                outputs[count, unit] = state[unit]
            count += 1
    return outputs


def _count_connections(density: float, units: int) -> int:
    return max(1, round(density * units))


@lru_cache(maxsize=8)
def _sample_diagonals(units: int, density: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return normal weights on random diagonals, scaled to a spectral radius of 1."""
    rng = np.random.default_rng([seed, 0])
    offsets = rng.choice(units, _count_connections(density, units), replace=False).astype(float)
    diagonals = rng.normal(size=(len(offsets), units))
    return offsets, diagonals / _estimate_radius(offsets, diagonals, rng.normal(size=units))


@jit
def _estimate_radius(offsets: np.ndarray, diagonals: np.ndarray, vector: np.ndarray) -> float:
    """Estimate the spectral radius by power iteration, to a relative error of about 1e-3.

    A full eigendecomposition takes longer than a trial, and iterative solvers can converge to the
    wrong eigenvalue, since a random matrix has many near the largest.
    """
    log_growth = 0.0
    for step in range(POWER_ITERATIONS):
        vector = compute_recurrent_input(vector, offsets, diagonals)
        norm = np.sqrt((vector * vector).sum())
        vector /= norm
        if step >= POWER_ITERATIONS // 2:
            log_growth += np.log(norm)
    return np.exp(log_growth / (POWER_ITERATIONS // 2))


def _drop_warm_up_rows(train: TrainingSet, count: int) -> TrainingSet:
    """Drop each asset's first `row_count` panel rows, unless that would leave none."""
    asset = train.panel.asset[: train.rows[-1] + 1]
    order = asset.argsort(kind="stable")
    is_warm = np.zeros(len(asset), bool)
    is_warm[order[count:]] = asset[order[count:]] == asset[order[: max(len(order) - count, 0)]]
    return train[is_warm[train.rows]] if is_warm[train.rows].any() else train
