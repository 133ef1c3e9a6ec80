"""RNN, GRU, LSTM and MLP over each asset's latest feature rows."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any, ClassVar, Self

import numpy as np

from walkfold.core.jit import jit
from walkfold.core.numerics import softmax
from walkfold.core.training_set import Panel, TrainingSet
from walkfold.models.base import Fitted, Model, ParamBounds, Params, Range, model, validate_params
from walkfold.models.losses import (
    POINTWISE_LOSSES,
    Link,
    apply_inverse_link,
    compute_log_link_mean,
    estimate_robust_std,
)
from walkfold.models.networks.forward import ForwardPass
from walkfold.models.scaling import (
    WINSOR_BOUNDS,
    Scaler,
    compute_target_moments,
    standardize_target,
    standardize_value,
    subsample_rows,
)
from walkfold_features import Expr, WalkfoldError
from walkfold_features.serialization.archive import StateDict

_previous_by_panel: dict[int, np.ndarray] = {}
MIN_BATCH_ROWS = 16
BATCH_VALUES = 1 << 15
"""Input plus hidden values per batch, sized to fit the CPU cache."""

DTYPE = "float32"
COUNT_BOUNDS = ParamBounds(1, is_integer=True)
PARAM_CONSTRAINTS: dict[str, Any] = {
    "window": ParamBounds(1, 4096, is_integer=True),
    "units": ParamBounds(1, 4096, is_integer=True),
    "layers": ParamBounds(1, 16, is_integer=True),
    "dropout": ParamBounds(0, 0.95),
    "winsor": WINSOR_BOUNDS,
    "validation_share": ParamBounds(0, 0.5),
    "gap_share": ParamBounds(0, 0.25),
    "optimizer": ("adam", "rmsprop"),
    "learning_rate": ParamBounds(1e-8, 10),
    "weight_decay": ParamBounds(0),
    **dict.fromkeys(("epochs", "patience", "batch_size", "epoch_rows", "threads"), COUNT_BOUNDS),
}


@dataclass(frozen=True)
class Windows:
    """A lazy standardized array [rows, steps, features], with the oldest step first.

    Steps before an asset's first row are treated as missing.
    """

    features: np.ndarray
    previous: np.ndarray
    """Per row of `features`, the index of the previous step's row, or -1."""
    last_rows: np.ndarray
    """The index of the last row of each window."""
    steps: int
    scaling: np.ndarray
    dtype: str

    @classmethod
    def from_sample(cls, sample: TrainingSet, steps: int, scaling: np.ndarray, dtype: str) -> Self:
        features, previous = np.asarray(sample.panel.features), _get_previous_rows(sample.panel)
        return cls(features, previous, sample.rows, steps, scaling, dtype)

    @classmethod
    def from_lags(cls, lags: np.ndarray, scaling: np.ndarray, dtype: str) -> Self:
        """Build windows from rows that hold their features at lag 0, lag 1 and so on."""
        features, steps = lags.reshape(-1, scaling.shape[1]), lags.shape[1] // scaling.shape[1]
        last_rows = np.arange(0, len(features), steps)
        return cls(features, np.arange(1, len(features) + 1), last_rows, steps, scaling, dtype)

    def __len__(self) -> int:
        return len(self.last_rows)

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        rows = self.last_rows[index]
        windows = np.empty((len(rows), self.steps, self.features.shape[1]), self.dtype)
        _fill_windows(windows, self.features, self.previous, rows, self.scaling)
        return windows


@dataclass(frozen=True)
class FittedNetwork(Fitted):
    architecture: str
    window: int
    scaling: np.ndarray
    layers: list[list[np.ndarray]]
    target_mean: float
    target_scale: float
    curves: dict[str, list[float]]
    dtype: str
    link: Link = "identity"

    def derived(self, features: Mapping[str, Expr]) -> dict[str, Expr]:
        return {
            f"{name}@lag{lag}": feature.shift(lag)
            for lag in range(1, self.window)
            for name, feature in features.items()
        }

    def predict(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        return self._predict(Windows.from_lags(features, self.scaling, self.dtype))

    def predict_sample(self, sample: TrainingSet) -> np.ndarray:
        return self._predict(Windows.from_sample(sample, self.window, self.scaling, self.dtype))

    @cached_property
    def _forward(self) -> ForwardPass:
        return ForwardPass(self.architecture, self.layers, self.dtype)

    def _predict(self, windows: Windows) -> np.ndarray:
        inputs, hidden = self.layers[0][0].shape
        size = max(MIN_BATCH_ROWS, BATCH_VALUES // (inputs + hidden))
        starts = range(0, max(len(windows), 1), size)
        outputs = np.concatenate([self._forward(windows[start : start + size]) for start in starts])
        if outputs.shape[1] > 1:
            return softmax(outputs)
        return self.target_mean + self.target_scale * apply_inverse_link(outputs[:, 0], self.link)

    def training_curves(self) -> dict[str, list[float]]:
        return self.curves

    def to_stored(self) -> StateDict:
        return {
            "kind": self.architecture,
            "window": self.window,
            "scaling": self.scaling,
            "layers": self.layers,
            "centre": self.target_mean,
            "spread": self.target_scale,
            "curves": self.curves,
            "dtype": self.dtype,
        }


class Network(Model):
    needs_history = True
    supported_losses = POINTWISE_LOSSES
    defaults: ClassVar[Params] = {
        "window": 8,
        "units": 32,
        "layers": 1,
        "dropout": 0.1,
        "winsor": 0.005,
        "validation_share": 0.15,
        "gap_share": 0.02,
        "epochs": 30,
        "patience": 4,
        "batch_size": 256,
        "epoch_rows": 100_000,
        "optimizer": "adam",
        "learning_rate": 0.003,
        "weight_decay": 0.0,
        "device": "cpu",
        "threads": 1,
    }
    space: ClassVar[Mapping[str, Range]] = {
        "units": Range(8, 96, log=True),
        "dropout": Range(0.0, 0.5),
        "learning_rate": Range(3e-4, 1e-2, log=True),
    }

    def check(self, params: Params) -> None:
        if find_spec("torch") is None:
            raise WalkfoldError(
                f"Training the model {self.name!r} needs torch, which is not installed. "
                "Install it with: pip install torch"
            )
        validate_params(self.name, params, PARAM_CONSTRAINTS, ["device"])

    def fit(self, prepared: TrainingSet, params: Params, seed: int) -> Fitted:
        self.check(params)
        from walkfold.models.networks.modules import Perceptron, Recurrent
        from walkfold.models.networks.training import Examples, Schedule, train_network

        params = self.defaults | params
        window, input_count = params["window"], len(prepared.panel.names)
        scaling = Scaler.fit(prepared, params["winsor"]).table
        mean, scale = self._compute_target_scaling(prepared)

        def build_module() -> Perceptron | Recurrent:
            shape = params["units"], self.task.classes or 1, params["layers"], params["dropout"]
            if self.name == "mlp":
                return Perceptron(window * input_count, *shape)
            return Recurrent(self.name, input_count, *shape)

        def build_examples(rows: TrainingSet) -> Examples:
            target = standardize_target(rows.target, mean, scale)
            return Examples(Windows.from_sample(rows, window, scaling, DTYPE), target, rows.weight)

        train, valid = split_for_early_stopping(
            prepared, params["validation_share"], params["gap_share"]
        )
        valid_examples = build_examples(subsample_rows(valid)) if valid else None
        schedule = Schedule(**{field.name: params[field.name] for field in fields(Schedule)})
        network, curves = train_network(
            build_module, build_examples(train), valid_examples, self.task, schedule, seed
        )
        layers = network.layer_weights()
        link = self.task.link
        return FittedNetwork(self.name, window, scaling, layers, mean, scale, curves, DTYPE, link)

    def load(self, stored: StateDict) -> Fitted:
        keys = ("kind", "window", "scaling", "layers", "centre", "spread", "curves", "dtype")
        values: StateDict = {"dtype": "float64"} | stored  # Older runs store no dtype.
        return replace(FittedNetwork(*(values[key] for key in keys)), link=self.task.link)

    def _compute_target_scaling(self, train: TrainingSet) -> tuple[float, float]:
        """Return the offset and the unit of the target that the network is trained on."""
        if self.task.link == "log":
            return 0.0, compute_log_link_mean(train, self.task.loss)
        if self.task.loss_name == "huber":
            return float(np.median(train.target)), estimate_robust_std(train.target)
        return compute_target_moments(train, self.task.classes)


def split_for_early_stopping(
    rows: TrainingSet, fraction: float, gap: float
) -> tuple[TrainingSet, TrainingSet | None]:
    """Split at step boundaries into training rows, a gap and the latest rows for validation."""
    if not fraction:
        return rows, None

    def find_step_start(position: float) -> int:
        return int(rows.time.searchsorted(rows.time[min(int(position * len(rows)), len(rows) - 1)]))

    stop = find_step_start(1 - fraction - gap)
    return (rows[:stop], rows[find_step_start(1 - fraction) :]) if stop else (rows, None)


@model("rnn")
class RNN(Network):
    """Simple tanh units."""


@model("gru")
class GRU(Network):
    """Gated recurrent units."""


@model("lstm")
class LSTM(Network):
    """Long short-term memory."""


@model("mlp")
class MLP(Network):
    """ReLU layers on the latest row or, with a longer window, on its concatenated rows."""

    defaults: ClassVar[Params] = Network.defaults | {"window": 1}
    space: ClassVar[Mapping[str, Range]] = {**Network.space, "layers": Range(1, 3)}


def _get_previous_rows(panel: Panel) -> np.ndarray:
    """Return the index of each row's predecessor in its asset, or -1. Cached per panel."""
    if id(panel) not in _previous_by_panel:
        _previous_by_panel[id(panel)] = _find_previous_rows(np.asarray(panel.asset))
        weakref.finalize(panel, _previous_by_panel.pop, id(panel))
    return _previous_by_panel[id(panel)]


@jit
def _find_previous_rows(asset: np.ndarray) -> np.ndarray:
    latest, previous = np.full(asset.max() + 2, -1), np.empty(len(asset), np.int64)
    for row in range(len(asset)):
        previous[row], latest[asset[row] + 1] = latest[asset[row] + 1], row
    return previous


@jit
def _fill_windows(
    windows: np.ndarray,
    features: np.ndarray,
    previous: np.ndarray,
    rows: np.ndarray,
    scaling: np.ndarray,
) -> None:
    for index in range(len(rows)):
        row = rows[index]
        for step in range(windows.shape[1] - 1, -1, -1):
            if row < 0:
                windows[index, : step + 1] = 0
                break
            for column in range(features.shape[1]):
                value = standardize_value(features[row, column], scaling, column)
                windows[index, step, column] = value
            row = previous[row]
