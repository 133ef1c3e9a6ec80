"""Per-step transforms of predictions, applied identically in validation and inference."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from walkfold.core.cross_section import apply_per_step, demean_per_step, rank_per_step
from walkfold.core.training_set import TrainingSet
from walkfold_features.serialization.archive import StateDict

MAX_LEVERAGE = 2.0
"""The largest factor by which volatility targeting increases a position."""
MIN_VARIANCE_FRACTION = 1e-9
"""An exposure with less of its variance left is collinear with the earlier ones."""
FEATURE_KEYS = {"weight_column": "demean_weight", "volatility_column": "volatility"}

FeatureRows = np.ndarray | TrainingSet
"""The feature matrix or the sample that was predicted."""


@dataclass(frozen=True)
class Postprocess:
    """The steps of `[postprocess]`, with their fitted values. Columns index the features."""

    demean: bool = False
    rank: bool = False
    scale: float = 1.0
    shift: float = 0.0
    clip: tuple[float, float] | None = None
    weight_column: int | None = None
    neutralize: float = 0.0
    exposure_columns: tuple[int, ...] = ()
    volatility_target: float = 0.0
    volatility_power: float = 1.0
    volatility_column: int | None = None
    class_weights: tuple[float, ...] = ()

    @property
    def columns(self) -> list[int]:
        """The features that the steps read."""
        optional = (self.weight_column, self.volatility_column)
        return [*self.exposure_columns, *(column for column in optional if column is not None)]

    def restrict_range(self, bounds: tuple[float, float] | None) -> Self:
        """Return a copy whose predictions also lie within `bounds`."""
        if bounds is None:
            return self
        low, high = np.clip(self.clip or bounds, *bounds).tolist()
        return replace(self, clip=(low, high))

    def __call__(
        self, predictions: np.ndarray, time: np.ndarray, rows: FeatureRows | None = None
    ) -> np.ndarray:
        """`rows` is required if `columns` is not empty. The row order does not affect results."""
        if self.class_weights:
            weighted = predictions * self.class_weights
            return weighted / weighted.sum(axis=1, keepdims=True)
        if self.neutralize:
            exposures = [_read_column(rows, column) for column in self.exposure_columns]
            predictions = predictions - self.neutralize * _project(predictions, exposures, time)
        if self.rank:
            predictions = apply_per_step(rank_per_step, predictions, time)
        elif self.demean:
            predictions = apply_per_step(demean_per_step, predictions, time)
            if self.weight_column is not None:
                weight = np.fmax(_read_column(rows, self.weight_column), 0)
                weighted_mean = _compute_step_means(weight * predictions, time)
                predictions -= _divide(weighted_mean, _compute_step_means(weight, time))
        if self.scale != 1 or self.shift != 0:
            predictions = predictions * self.scale + self.shift
        if self.volatility_column is not None:
            volatility = _read_column(rows, self.volatility_column)
            volatility = np.where(volatility > 0, volatility, self.volatility_target)
            leverage = (self.volatility_target / volatility) ** self.volatility_power
            predictions = predictions * np.minimum(leverage, MAX_LEVERAGE)
        return predictions.clip(*self.clip) if self.clip else predictions

    def describe_steps(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the active steps as a `[postprocess]` table. `names` are those of the features."""
        defaults, values = asdict(Postprocess()), asdict(self)
        table = {key: value for key, value in values.items() if value != defaults[key]}
        if columns := table.pop("exposure_columns", None):
            table["neutralize_features"] = [names[column] for column in columns]
        for field, key in FEATURE_KEYS.items():
            if field in table:
                table[key] = names[table.pop(field)]
        if self.clip and not np.isfinite(self.clip).all():  # JSON has no infinity.
            del table["clip"]
        return table

    def restore_steps(self, table: Mapping[str, Any], names: Sequence[str]) -> Self:
        """Return the steps that `describe_steps` gave `table` for, within this `clip`."""
        values = {"clip": self.clip, **table}
        values["exposure_columns"] = [*map(names.index, values.pop("neutralize_features", []))]
        for field, key in FEATURE_KEYS.items():
            values[field] = names.index(values.pop(key)) if key in values else None
        return self.from_stored(values)

    def to_stored(self) -> StateDict:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: StateDict) -> Self:
        values: StateDict = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(**values)


def _read_column(rows: FeatureRows | None, column: int) -> np.ndarray:
    """Return float64 values, with NaN for infinite ones."""
    assert rows is not None
    values = rows.feature(column) if isinstance(rows, TrainingSet) else rows[:, column]
    return np.where(np.isfinite(values), values, np.nan).astype(np.float64)


def _compute_step_means(values: np.ndarray, time: np.ndarray) -> np.ndarray:
    return values - apply_per_step(demean_per_step, values, time)


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)


def _project(values: np.ndarray, exposures: list[np.ndarray], time: np.ndarray) -> np.ndarray:
    """Return each step's least-squares fit of `values` on the centered `exposures`.

    Gram-Schmidt needs only step means, which are independent of the row order. A missing exposure
    counts as the step's mean.
    """
    basis: list[np.ndarray] = []

    def project_on_basis(vector: np.ndarray) -> np.ndarray:
        terms = (unit * _compute_step_means(unit * vector, time) for unit in basis)
        return sum(terms, np.zeros(len(vector)))

    for exposure in exposures:
        centered = np.nan_to_num(apply_per_step(demean_per_step, exposure, time))
        residual = centered - project_on_basis(centered)
        variance = _compute_step_means(residual**2, time)
        variance[variance <= MIN_VARIANCE_FRACTION * _compute_step_means(centered**2, time)] = 0
        basis.append(_divide(residual, np.sqrt(variance)))
    return project_on_basis(values)
