"""Fits post-processing to OOF predictions, one step at a time, for the metric itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from walkfold.config.postprocess import PostprocessConfig
from walkfold.core.cross_section import apply_per_step, demean_per_step
from walkfold.featurize.feature_set import match_patterns
from walkfold.metrics import Metric
from walkfold.metrics.bootstrap import Bootstrap
from walkfold.models.postprocess import Postprocess
from walkfold.training.metric_traits import is_position_metric
from walkfold.training.oof_rows import OofRows
from walkfold_features import WalkfoldError
from walkfold_features.errors import suggest_name

Z_SCORE = 2.0
"""A proposed step must gain this many standard errors, and gain in most validation blocks."""
SCALE_FACTORS = (0.0, 0.25, 0.5, 0.75, 0.9, 1.1, 1.25, 1.5, 2.0)
BIAS_FACTORS = (0.9, 0.95, 0.975, 0.99, 1.01, 1.025, 1.05, 1.1)
BIAS_SHIFTS = (-0.5, -0.25, -0.1, -0.03, 0.03, 0.1, 0.25, 0.5)
"""In units of the median absolute residual."""
POSITION_SPREADS = (0.0, 0.05, 0.1, 0.2, 0.4)
"""Standard deviations of the position, as fractions of its valid range."""
VOLATILITY_FACTORS = (1.0, 0.8, 1.2)
"""Targets, as multiples of the median volatility."""
VOLATILITY_POWER = 0.5
"""Below 1, since volatility estimates are noisy and their level drifts from a fixed target."""
VOLATILITY_FEATURE_COUNT = 3
CLASS_FACTORS = (0.25, 0.5, 0.7, 0.85, 1.2, 1.4, 2.0, 4.0)
NEUTRALIZE_FRACTIONS = (0.5, 1.0)
EXPOSURE_COUNT = 5
MIN_ASSETS_TO_NEUTRALIZE = 30
MAX_SCREENING_VALUES = 1_000_000
MAX_PROPOSAL_CLASSES = 10

Proposal = Callable[[Postprocess], list[Postprocess]]


def validate_postprocess(
    config: PostprocessConfig, names: tuple[str, ...], class_count: int
) -> None:
    """Reject unknown features and classes, before any training."""
    if len(config.class_weights) not in (0, class_count):
        raise WalkfoldError(
            f"postprocess.class_weights has {len(config.class_weights)} values, but the target has "
            f"{class_count} classes. Give one for each class."
        )
    match_patterns(config.neutralize_features, names, "postprocess.neutralize_features")
    for key in ("demean_weight", "volatility"):
        if (name := getattr(config, key)) and name not in names:
            raise WalkfoldError(
                f"postprocess.{key} must name a feature, not {name!r}. {suggest_name(name, names)}"
            )


@dataclass(frozen=True)
class PostprocessSearch:
    config: PostprocessConfig
    metric: Metric
    is_scale_free: bool
    rows: OofRows
    prediction: np.ndarray
    """The blended predictions for `rows`, before post-processing."""

    def fit_steps(self, initial: Postprocess, declared_only: bool = False) -> Postprocess:
        """With `declared_only`, take the first declared value of each step without scoring it."""
        current, config = initial, self.config
        setters: tuple[tuple[str, Callable[[Postprocess, Any], Postprocess]], ...] = (
            ("neutralize", self._set_neutralize),
            ("demean", self._set_demean),
            *((key, partial(_set_value, key)) for key in ("rank", "scale", "shift")),
            ("volatility_target", self._set_volatility_target),
        )
        for name, build_option in setters:
            choices = config.list_choices(name) or [getattr(current, name)]
            options = [build_option(current, value) for value in choices]
            current = options[0] if declared_only else self._choose_best(options)
        if config.proposes_steps and not declared_only:
            for propose in self._iter_proposals(current):
                best = self._choose_best([current, *propose(current)])
                current = best if best != current and self._has_gain(best, current) else current
            current = self._size_positions(current) if is_position_metric(self.metric) else current
        return current

    def _iter_proposals(self, current: Postprocess) -> Iterator[Proposal]:
        """Yield the unset steps that suit the metric."""
        config = self.config
        if self.prediction.ndim == 2:
            class_count = self.prediction.shape[1]
            if not config.class_weights and class_count <= MAX_PROPOSAL_CLASSES:
                for index in range(class_count == 2, class_count):
                    yield partial(self._propose_class_weights, index)
            return
        width = len(self.rows.scored) / len(self.rows.scored.step_starts)
        if config.neutralize is None and self.is_scale_free and width >= MIN_ASSETS_TO_NEUTRALIZE:
            yield self._propose_neutralization
        if is_position_metric(self.metric):
            return
        if config.demean is None and not (current.rank or current.demean) and width > 1:
            yield self._propose_demeaning
        if config.scale is None and not self.is_scale_free:
            yield self._propose_shrinkage
        if config.shift is None and not self.is_scale_free:
            yield self._propose_bias

    def _size_positions(self, current: Postprocess) -> Postprocess:
        """Take the best sizes on the folds, without a test: Sharpe ratios are too noisy for one.

        A volatility target is still tried only with a feature that clearly predicts label sizes.
        """
        if self.config.scale is None:
            current = self._choose_best(self._propose_position_sizes(current))
        if self.config.volatility_target is None:
            current = self._choose_best([current, *self._iter_volatility_targets(current)])
        return current

    def _choose_best(self, options: list[Postprocess]) -> Postprocess:
        if len(options) == 1:
            return options[0]
        scores = [self.metric(self.rows.apply(option, self.prediction)) for option in options]
        return options[int(np.argmax([self.metric.to_objective(score) for score in scores]))]

    def _has_gain(self, option: Postprocess, current: Postprocess) -> bool:
        after, before = (self.rows.apply(each, self.prediction) for each in (option, current))
        blocks = (self.metric.score_blocks(each.split_blocks()) for each in (after, before))
        differences = np.subtract(*blocks) * (1 if self.metric.higher_is_better else -1)
        gain = Bootstrap(self.metric, before, self.rows.horizon_steps).estimate_gain(after, before)
        return bool(
            np.nansum(np.sign(differences)) > 0 and gain.value > Z_SCORE * gain.standard_error
        )

    def _set_neutralize(self, current: Postprocess, fraction: float) -> Postprocess:
        columns = self._exposure_columns if fraction else ()
        return replace(current, neutralize=fraction, exposure_columns=columns)

    def _set_demean(self, current: Postprocess, demean: bool) -> Postprocess:
        name = self.config.demean_weight
        column = self.rows.names.index(name) if name and demean else None
        return replace(current, demean=demean, weight_column=column)

    def _set_volatility_target(self, current: Postprocess, target: float) -> Postprocess:
        column = next(iter(self._volatility_columns), None) if target else None
        if target and column is None:
            raise WalkfoldError(
                f"postprocess.volatility_target is {target:g}, but no feature is positive and "
                "follows the size of the labels. Name one in postprocess.volatility."
            )
        current = replace(current, volatility_power=self.config.volatility_power or 1.0)
        return replace(current, volatility_target=target, volatility_column=column)

    def _propose_neutralization(self, current: Postprocess) -> list[Postprocess]:
        return [self._set_neutralize(current, fraction) for fraction in NEUTRALIZE_FRACTIONS]

    def _propose_demeaning(self, current: Postprocess) -> list[Postprocess]:
        sample = self.rows.sample[:: 1 + len(self.rows.sample) // 1000]
        is_weight = np.isclose(sample.features, sample.weight[:, None]).all(axis=0)
        columns = [None, *np.flatnonzero(is_weight)[:1].tolist()]
        return [replace(current, demean=True, weight_column=column) for column in columns]

    def _propose_shrinkage(self, current: Postprocess) -> list[Postprocess]:
        """Shrink toward the mean prediction, or toward a declared shift."""
        center = 0.0 if self.config.shift is not None else self._compute_moments(current)[0]
        return [
            replace(current, scale=factor, shift=current.shift + (1 - factor) * center)
            for factor in SCALE_FACTORS
        ]

    def _propose_bias(self, current: Postprocess) -> list[Postprocess]:
        scored = self.rows.apply(current, self.prediction)
        unit = float(np.median(np.abs(scored.target - scored.prediction)))
        options = [replace(current, shift=current.shift + unit * each) for each in BIAS_SHIFTS]
        if self.config.scale is None and scored.target.min() >= 0:
            options += [
                replace(current, scale=current.scale * factor, shift=current.shift * factor)
                for factor in BIAS_FACTORS
            ]
        return options

    def _propose_position_sizes(self, current: Postprocess) -> list[Postprocess]:
        assert self.metric.bounds
        (low, high), (mean, spread) = self.metric.bounds, self._compute_moments(current)
        unit = (high - low) / spread if spread > 1e-9 * abs(mean) else 0.0
        options = [replace(current, scale=unit * each) for each in POSITION_SPREADS]
        if self.config.shift is not None:
            return options
        return [replace(each, shift=(low + high) / 2 - each.scale * mean) for each in options]

    def _iter_volatility_targets(self, current: Postprocess) -> Iterator[Postprocess]:
        current = replace(
            current, volatility_power=self.config.volatility_power or VOLATILITY_POWER
        )
        for column in self._volatility_columns:
            values = self.rows.sample.feature(column)
            for factor in VOLATILITY_FACTORS if (values > 0).any() else ():
                target = factor * float(np.median(values[values > 0]))
                yield replace(current, volatility_target=target, volatility_column=column)

    def _propose_class_weights(self, index: int, current: Postprocess) -> list[Postprocess]:
        weights = np.array(current.class_weights or np.ones(self.prediction.shape[1]))
        options = np.where(np.arange(len(weights)) == index, np.c_[[*CLASS_FACTORS]], 1) * weights
        return [replace(current, class_weights=tuple(option)) for option in options.tolist()]

    def _compute_moments(self, current: Postprocess) -> tuple[float, float]:
        """Return the mean and the standard deviation of the values that `scale` multiplies."""
        unscaled = replace(current, scale=1.0, shift=0.0, clip=None, volatility_column=None)
        values = self.rows.apply(unscaled, self.prediction).prediction
        return float(values.mean()), float(values.std())

    @cached_property
    def _exposure_columns(self) -> tuple[int, ...]:
        names, sample = self.rows.names, self.rows.sample
        if patterns := self.config.neutralize_features:
            return tuple(map(names.index, match_patterns(patterns, names, "postprocess")))
        recent = slice(-max(1, MAX_SCREENING_VALUES // len(names)), None)
        time, columns = sample.time[recent], sample[recent].features.T.astype(np.float64)
        prediction, *exposures = (
            np.nan_to_num(apply_per_step(demean_per_step, values.copy(), time), posinf=0, neginf=0)
            for values in (self.prediction[recent], *columns)
        )
        slopes = [abs(prediction @ each) / (np.linalg.norm(each) or 1) for each in exposures]
        order = np.argsort(np.negative(slopes), kind="stable").tolist()
        return tuple(c for c in order if names[c] not in sample.panel.categorical)[:EXPOSURE_COUNT]

    @cached_property
    def _volatility_columns(self) -> list[int]:
        """The features with the best Gaussian likelihood as the labels' scale, best first."""
        if name := self.config.volatility:
            return [self.rows.names.index(name)]
        sample = self.rows.sample[self.rows.sample.counts]
        sample = sample[:: 1 + len(sample) * len(self.rows.names) // MAX_SCREENING_VALUES]

        def compute_deviance(scale: np.ndarray) -> float:
            is_valid = scale > 0
            if (scale < 0).any() or is_valid.mean() < 0.5:
                return np.inf
            scale = np.where(is_valid, scale, np.median(scale[is_valid])).astype(np.float64)
            return np.log(np.mean((sample.target / scale) ** 2)) + 2 * np.log(scale).mean()

        deviances = np.array([*map(compute_deviance, sample.features.T)])
        deviances[sample.panel.categorical_columns] = np.inf
        gains = len(sample) * (compute_deviance(np.ones(len(sample))) - deviances)
        best = np.argsort(-gains, kind="stable")[:VOLATILITY_FEATURE_COUNT].tolist()
        return [column for column in best if gains[column] > Z_SCORE**2]


def _set_value(name: str, current: Postprocess, value: float) -> Postprocess:
    return replace(current, **{name: value})  # type: ignore[arg-type]
