"""The model interface and registry, search dimensions, and parameter validation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from walkfold.core.training_set import TrainingSet
from walkfold.models.losses import LOSSES, Link, Loss
from walkfold_features import Expr
from walkfold_features.errors import WalkfoldError, suggest_name
from walkfold_features.registry import Registry
from walkfold_features.serialization import user_code
from walkfold_features.serialization.archive import StateDict

Params = dict[str, Any]

BOUND_TOLERANCE = 0.02


@dataclass(frozen=True)
class Range:
    """The closed interval from `low` to `high`, restricted to integers if both bounds are."""

    low: int | float
    high: int | float
    log: bool = False

    def __post_init__(self) -> None:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise WalkfoldError(
                f"A range needs low < high, and low > 0 on a log scale, but has low = {self.low} "
                f"and high = {self.high}. To fix a value, set it under `params`."
            )

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def find_value_beyond_bound(self, value: float) -> float | None:
        """Return a value just outside the bound that `value` is near, or None if there is none."""
        if not self.low <= value <= self.high:
            return None
        low, high, position = map(math.log if self.log else float, (self.low, self.high, value))
        if min(position - low, high - position) > BOUND_TOLERANCE * (high - low):
            return None
        bound, direction = (self.low, -1) if position - low < high - position else (self.high, 1)
        return bound + direction if self.is_integer else math.nextafter(bound, direction * math.inf)


Dimension = Range | tuple[bool | int | float | str, ...]
"""A numeric range or a tuple of categorical choices."""


@dataclass(frozen=True)
class Task:
    loss: str = "l2"
    """The name of a loss, optionally followed by its parameter, as in "quantile:0.9"."""
    classes: int = 0
    """0 for regression."""
    threads: int = 1
    """The thread count. It must not affect the result."""
    stored_loss: Loss | None = None
    """A user's loss as a run stored it, which takes precedence over the registry."""

    @property
    def loss_name(self) -> str:
        return self.loss.partition(":")[0]

    @property
    def loss_definition(self) -> Loss:
        is_stored = self.stored_loss and self.stored_loss.name == self.loss_name
        return self.stored_loss if self.stored_loss and is_stored else LOSSES[self.loss_name]

    @property
    def loss_parameter(self) -> float:
        return self.loss_definition.parse_parameter(self.loss)

    @property
    def link(self) -> Link:
        return self.loss_definition.link

    @property
    def quantile(self) -> float | None:
        """The level of the quantile that the loss predicts, if it predicts one."""
        return {"l1": 0.5, "quantile": self.loss_parameter}.get(self.loss_name)

    @property
    def variance_power(self) -> float:
        """The power of the Tweedie family, in which Poisson has 1."""
        return self.loss_parameter if self.loss_name == "tweedie" else 1.0

    def to_stored(self) -> StateDict:
        stored: StateDict = {"loss": self.loss, "classes": self.classes}
        definition = user_code.serialize_definition(self.loss_name, self.loss_definition)
        return stored | {"loss_definition": definition} if "source" in definition else stored

    @classmethod
    def from_stored(cls, stored: StateDict) -> "Task":
        definition = stored.get("loss_definition")
        stored_loss = user_code.load_definition(definition, LOSSES) if definition else None
        return cls(stored["loss"], stored["classes"], stored_loss=stored_loss)


class Fitted(ABC):
    """A stateless, thread-safe fitted model. The feature engine holds all history."""

    @abstractmethod
    def predict(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        """Return float64 [rows], or probabilities [rows, classes], computed independently per row.

        `features` holds the training features followed by the `derived` ones.
        """

    @abstractmethod
    def to_stored(self) -> StateDict:
        """Return the state from which `Model.load` rebuilds this model."""

    def derived(self, features: Mapping[str, Expr]) -> dict[str, Expr]:
        """Return extra columns, such as lags, for the engine to compute during inference.

        A column name must denote the same expression in every fitted model.
        """
        return {}

    def predict_sample(self, sample: TrainingSet) -> np.ndarray:
        """Return predictions for panel rows. A model with `derived` columns overrides this."""
        return np.concatenate([self.predict(part.features, part.asset) for part in sample.chunks()])

    def training_curves(self) -> dict[str, list[float]]:
        """Return the losses per epoch, for the report."""
        return {}


class Model(ABC):
    name: ClassVar[str]
    defaults: ClassVar[Params] = {}
    """The parameters of the first trial."""
    starting_points: ClassVar[Sequence[Params]] = ()
    """The next initial trials, as overrides of `defaults`."""
    space: ClassVar[Mapping[str, Dimension]] = {}
    needs_history: ClassVar[bool] = False
    """Whether it reads earlier rows of the panel than those of its sample."""
    fits_side_by_side: ClassVar[bool] = False
    """Whether threads may fit it on different samples at once, with the same results."""
    max_native_categories: ClassVar[int] = 0
    """A categorical feature with at most this many categories arrives as codes from 0, and stays
    in `Panel.categorical`. Others arrive one-hot encoded or target encoded."""
    supported_losses: ClassVar[Collection[str] | None] = None
    """The names of the losses that it implements, or None for all. Others become "l2" or "log"."""

    def __init__(self, task: Task) -> None:
        is_supported = self.supported_losses is None or task.loss_name in self.supported_losses
        self.task = task if is_supported else replace(task, loss="log" if task.classes else "l2")

    def prepare(self, train: TrainingSet) -> Any:
        """Return the preprocessed data, such as bins, that all trials on one fold share."""
        return train

    @abstractmethod
    def fit(self, prepared: Any, params: Params, seed: int) -> Fitted: ...

    @abstractmethod
    def load(self, stored: StateDict) -> Fitted: ...

    def path(
        self, prepared: Any, params: Params, seed: int, valid: TrainingSet
    ) -> Iterator[tuple[Params, np.ndarray]]:
        """Yield (parameter overrides, predictions for `valid`) for each stage of a single fit.

        With the overrides (fewer trees, another penalty), `fit` gives the same predictions. They
        depend only on `params`, so that folds can be pooled.
        """
        yield {}, self.fit(prepared, params, seed).predict_sample(valid)

    def has_incremental_path(self, params: Params) -> bool:
        """Return whether `path` trains incrementally, with complexity rising at each stage."""
        return False

    def check(self, params: Params) -> None:  # noqa: B027
        """Raise for unknown or invalid `params`. Called before training starts."""


MODELS: Registry[type[Model]] = Registry("model", replaceable_names=["baseline", "catboost"])


def model[ModelClass: type[Model]](name: str) -> Callable[[ModelClass], ModelClass]:
    """Register a `Model` subclass, for use as `[models.NAME]`."""

    def register(model_class: ModelClass) -> ModelClass:
        model_class.name = name
        MODELS.add(name, model_class)
        return model_class

    return register


@dataclass(frozen=True)
class ParamBounds:
    low: float
    high: float = math.inf
    is_integer: bool = False

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, bool) or not isinstance(value, Integral if self.is_integer else Real):
            return False
        return math.isfinite(value) and self.low <= float(value) <= self.high

    def __str__(self) -> str:
        interval = f"from {self.low:g} " + ("up" if self.high == math.inf else f"to {self.high:,}")
        return f"an integer {interval}" if self.is_integer else f"a number {interval}"


def validate_params(
    model_name: str,
    params: Params,
    constraints: Mapping[str, Any],
    other_names: Collection[str] = (),
) -> None:
    """`constraints` holds `ParamBounds` or tuples of choices. `other_names` take any value."""
    for name, value in params.items():
        if name not in constraints and name not in other_names:
            hint = suggest_name(name, [*constraints, *sorted(other_names)])
            raise WalkfoldError(f"The model {model_name!r} has no parameter {name!r}. {hint}")
        if name in constraints and value not in (rule := constraints[name]):
            expected = rule if isinstance(rule, ParamBounds) else f"one of {list(rule)}"
            raise WalkfoldError(
                f"{name} of the model {model_name!r} must be {expected}, not {value!r}."
            )
