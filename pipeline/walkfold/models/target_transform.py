"""Transforms of the training target and sample weights, and their inverse for predictions."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from walkfold.core.cross_section import apply_per_step, demean_per_step, rank_per_step
from walkfold.core.training_set import TrainingSet
from walkfold.models.outliers import clip_outliers
from walkfold_features import WalkfoldError
from walkfold_features.serialization.archive import StateDict

RANK_KNOTS = np.linspace(0, 1, 257)
LOG_MARGIN = 3.0
"""How far a log-scale prediction may exceed the training targets: a factor of about 20."""
MIN_START_FRACTION = 0.05
"""A `start` that leaves a smaller fraction of the rows, as in an early fold, is ignored."""
UNSEEN_ASSET_QUANTILE = 0.05
"""A small reference value bounds the error for a series of unknown size by the series itself."""
MIN_RELATIVE_MAGNITUDE = 1e-3
"""Relative to the median. It bounds the weight of a target near 0 under a relative error."""

PerStepForm = Literal["demean", "standardize", "rank"]


@dataclass(frozen=True)
class TargetTransform:
    """Feature names are those of the panel; `half_life` and `start` are in units of its time."""

    relative_to: str | None = None
    scale_by: str | None = None
    clip: float | None = None
    rank: bool = False
    half_life: float | None = None
    log_target: bool = False
    balance_classes: bool = False
    per_step: PerStepForm | None = None
    start: int | None = None
    limit_outliers: bool = False
    relative_error_power: int = 0
    """1 or 2 weights rows so that absolute or squared errors count relative to the target."""

    def fit(self, train: TrainingSet) -> tuple["FittedTargetTransform", TrainingSet]:
        """Return the fitted inverse transform and the transformed training set."""
        if self.start is not None and np.mean(train.time >= self.start) >= MIN_START_FRACTION:
            train = train[train.time >= self.start]
        if self.relative_error_power and train.target.any():
            train = train[train.target != 0]
        if self.limit_outliers:
            train = replace(train, target=clip_outliers(train.target, train.asset))
        offset = _Reference.fit(train, self.relative_to, positive=False)
        scale = _Reference.fit(train, self.scale_by, positive=True)
        for reference in filter(None, (offset, scale)):
            if not (has_reference := reference.has_value[train.asset + 1]).all():
                train = train[has_reference]
        target, weight = train.target, train.weight.astype(np.float64)
        if self.log_target:  # On a log scale, a divisor is an offset.
            target, offset, scale = apply_signed_log(target), offset or scale, None
        if offset:
            values = offset.get_values(train)
            target = target - (apply_signed_log(values) if self.log_target else values)
        if scale:
            target = target / scale.get_values(train)
        if self.limit_outliers and (offset or scale):
            target = clip_outliers(target, train.asset)
        if self.per_step:
            target = _transform_per_step(self.per_step, target, train.time)
        if self.clip:
            median, max_deviation = np.median(target), self.clip * estimate_robust_scale(target)
            target = np.clip(target, median - max_deviation, median + max_deviation)
        quantiles = None
        if self.rank:
            ordered = np.sort(target)
            quantiles = np.quantile(ordered, RANK_KNOTS)
            tied_ranks = ordered.searchsorted(target) + ordered.searchsorted(target, "right")
            target = tied_ranks / (2 * len(target))
        if self.relative_error_power and train.target.all():
            # The derivative of the inverse transform converts an error to the target's units.
            magnitudes = np.abs(train.target)
            slope = 1 + magnitudes if self.log_target else scale.get_values(train) if scale else 1
            floor = MIN_RELATIVE_MAGNITUDE * np.median(magnitudes)
            weight *= (slope / np.maximum(magnitudes, floor)) ** self.relative_error_power
        if self.half_life:
            weight *= np.maximum(0.5 ** ((train.time[-1] - train.time) / self.half_life), 1e-12)
        if self.balance_classes:
            classes = target.astype(np.int64)
            weight /= np.bincount(classes, weight)[classes]
        transformed = replace(train, target=target, weight=weight / weight.mean())
        log_range = None
        if self.log_target:
            low, high = apply_signed_log(np.array([train.target.min(), train.target.max()]))
            log_range = (0.0 if low >= 0 else float(low - LOG_MARGIN), float(high + LOG_MARGIN))
        return FittedTargetTransform(offset, scale, quantiles, log_range), transformed

    def to_stored(self) -> StateDict:
        return {
            "relative_to": self.relative_to,
            "scale_by": self.scale_by,
            "clip": self.clip,
            "rank": self.rank,
            "half_life": self.half_life,
            "log_target": self.log_target,
            "balance_classes": self.balance_classes,
            "per_step": self.per_step,
            "start": self.start,
            "limit_outliers": self.limit_outliers,
            "relative_error_power": self.relative_error_power,
        }

    @classmethod
    def from_stored(cls, stored: StateDict) -> Self:
        keys = ("relative_to", "scale_by", "clip", "rank", "half_life")
        values = [stored[key] for key in keys]
        values += [stored.get("log_target", False), stored.get("balance_classes", False)]
        values += [stored.get("per_step"), stored.get("start"), stored.get("limit_outliers", False)]
        values += [stored.get("relative_error_power", 0)]
        return cls(*values)


def apply_signed_log(values: np.ndarray) -> np.ndarray:
    """Return log1p of `values`, mirrored for negative ones."""
    return np.sign(values) * np.log1p(np.abs(values))


def estimate_robust_scale(values: np.ndarray) -> float:
    """Return a standard deviation from the quartiles, which outliers cannot widen."""
    low, high = np.quantile(values, [0.25, 0.75])
    return float((high - low) / 1.349 or values.std())


def _transform_per_step(form: PerStepForm, target: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Give all steps one mean and, unless `form` is "demean", one standard deviation.

    Both are those of the labels, so predictions need no inverse and blend with other members.
    """
    deviations = apply_per_step(demean_per_step, target, time)
    if target.std() and not deviations.any():
        raise WalkfoldError(
            f"training.per_step = {form!r} needs different labels within a time step, but no "
            "training step has them. Remove it, or set data.asset."
        )
    if form == "demean":
        return target.mean() + deviations
    step = np.unique(time, return_inverse=True)[1]
    step_scales = np.sqrt(np.bincount(step, deviations**2) / np.bincount(step))[step]
    if form == "rank":
        from scipy.special import ndtri

        scores = ndtri(apply_per_step(rank_per_step, target, time) + 0.5)
    else:
        scores = deviations / np.where(step_scales > 0, step_scales, 1)
    return target.mean() + scores * step_scales.mean()


@dataclass(frozen=True)
class _Reference:
    """A feature that offsets or scales the target. An asset's median replaces invalid values."""

    column: int
    default: float
    """The value for an asset without a median."""
    positive: bool
    medians: np.ndarray
    """By asset code + 1, with NaN for none. The first and the last are for unseen assets."""

    @classmethod
    def fit(cls, train: TrainingSet, name: str | None, positive: bool) -> Self | None:
        if name is None:
            return None
        column = train.panel.names.index(name)
        values = train.feature(column)
        is_valid = values > 0 if positive else ~np.isnan(values)
        if not is_valid.any():
            raise WalkfoldError(
                f"The target is relative to the feature {name!r}, but it has no "
                f"{'positive ' * positive}value in the training rows. Add history, or name "
                "another feature under [training]."
            )
        values, codes = values[is_valid], train.asset[is_valid] + 1
        ordered = values[np.argsort(codes, kind="stable")]
        counts = np.bincount(codes, minlength=int(train.asset.max()) + 3)
        parts = np.split(ordered, counts.cumsum()[:-1])
        medians = np.array([np.median(p) if len(p) else np.nan for p in parts], values.dtype)
        by_magnitude = sorted(medians[counts > 0].tolist(), key=abs)
        default = by_magnitude[int(UNSEEN_ASSET_QUANTILE * len(by_magnitude))]
        return cls(column, default, positive, medians)

    @property
    def has_value(self) -> np.ndarray:
        return ~np.isnan(self.medians)

    def get_values(
        self, rows: np.ndarray | TrainingSet, asset: np.ndarray | None = None
    ) -> np.ndarray:
        """`asset` holds the codes for a feature matrix, which otherwise count as unseen."""
        if isinstance(rows, TrainingSet):
            values, asset = rows.feature(self.column), rows.asset
        else:
            values = rows[:, self.column]
        if not len(values) or values.min() > (0 if self.positive else -np.inf):  # False for NaN.
            return values
        medians = self.medians.take(0 if asset is None else asset + 1, mode="clip")
        fill_values = np.where(medians == medians, medians, self.default).astype(values.dtype)
        return np.where(values > 0 if self.positive else values == values, values, fill_values)

    def to_stored(self) -> StateDict:
        stored = {"column": self.column, "usual": self.default, "positive": self.positive}
        return stored | {"medians": self.medians}

    @classmethod
    def from_stored(cls, stored: StateDict | None) -> Self | None:
        if not stored:
            return None
        medians = stored.get("medians", np.full(1, np.nan))
        return cls(stored["column"], stored["usual"], stored["positive"], medians)


@dataclass(frozen=True)
class FittedTargetTransform:
    offset: _Reference | None
    scale: _Reference | None
    quantiles: np.ndarray | None
    log_range: tuple[float, float] | None = None
    """For a log target, the limits of a prediction before it is exponentiated."""

    def __call__(
        self,
        predictions: np.ndarray,
        rows: np.ndarray | TrainingSet,
        asset: np.ndarray | None = None,
    ) -> np.ndarray:
        """Apply the inverse transform. `rows` is a sample, or a feature matrix with `asset`."""
        if self.quantiles is not None:
            predictions = np.interp(predictions, RANK_KNOTS, self.quantiles)
        if self.scale:
            predictions = predictions * self.scale.get_values(rows, asset)
        if self.offset:
            offset = self.offset.get_values(rows, asset)
            predictions = predictions + (apply_signed_log(offset) if self.log_range else offset)
        if self.log_range:
            predictions = predictions.clip(*self.log_range)
            predictions = np.sign(predictions) * np.expm1(np.abs(predictions))
        return predictions

    def to_stored(self) -> StateDict:
        return {
            "offset": self.offset and self.offset.to_stored(),
            "scale": self.scale and self.scale.to_stored(),
            "quantiles": self.quantiles,
            "log_range": self.log_range,
        }

    @classmethod
    def from_stored(cls, stored: StateDict) -> Self:
        offset, scale = map(_Reference.from_stored, (stored["offset"], stored["scale"]))
        return cls(offset, scale, stored["quantiles"], stored.get("log_range"))
