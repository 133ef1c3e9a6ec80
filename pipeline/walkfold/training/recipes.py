"""Proposes the recipes that CV compares. A recipe is a table of `[training]` overrides."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from walkfold.config.settings import TrainingConfig
from walkfold.core.training_set import TrainingSet
from walkfold.metrics import Metric, Scored
from walkfold.models import Params, Range
from walkfold.models.outliers import clip_outliers
from walkfold.models.target_transform import estimate_robust_scale
from walkfold.splits import Timeline
from walkfold.splits.timeline import parse_time

GRID_SIZE = 5
"""The number of values that are tried from a range."""
MIN_ROWS_PER_STEP = 5
WINSOR_LIMIT = 3.0
MIN_TAIL_RATIO = 1.15
"""Standard deviation over its estimate from the quartiles. A normal distribution has 1."""
MIN_SKEWNESS = 1.5
MAX_RELATIVE_VARIANCE = 0.2
"""A feature is an offset if subtracting it leaves at most this fraction of the variance."""
VOLATILITY_FEATURE = "volatility"


def propose_transforms(
    training: TrainingConfig, metric: Metric, sample: TrainingSet
) -> list[Params]:
    """Return the target transforms that suit `metric` and the labels of `sample`, default first."""
    target = clip_outliers(sample.target, sample.asset)
    if not target.std():
        return [{}]
    unset: Params = {"scale_by": ""} if training.scale_by else {}
    unset |= {"clip": 0} if training.clip else {}
    recipes = [{}, unset]
    rows = Scored.from_samples(sample)
    has_cross_section = len(rows) >= MIN_ROWS_PER_STEP * len(rows.step_starts)
    if has_cross_section and (forms := _find_per_step_forms(metric, rows)):
        recipes = [*(unset | {"per_step": form} for form in forms), {}]
    elif metric.relative_error_power:  # Weights alone are exact, but noisier than with the log.
        recipes.append(unset | {"log": False})
    elif not metric.log_target:
        recipes += [unset | each for each in _iter_pooled_forms(metric, sample, target)]
    distinct: dict[TrainingConfig, Params] = {}
    for recipe in recipes:
        distinct.setdefault(replace(training, **recipe), recipe)
    return list(distinct.values())


def _iter_pooled_forms(metric: Metric, sample: TrainingSet, target: np.ndarray) -> Iterator[Params]:
    deviations, is_signed = target - target.mean(), target.min() < 0
    if is_signed and target.std() > MIN_TAIL_RATIO * estimate_robust_scale(target):
        winsorized: Params = {"clip": WINSOR_LIMIT}
        if metric.loss == "l2":
            yield winsorized
        if VOLATILITY_FEATURE in sample.panel.names:
            yield winsorized | {"scale_by": VOLATILITY_FEATURE}
    if is_signed and _has_common_factor(sample, deviations):
        yield {"per_step": "demean"}
    if not is_signed and np.mean(deviations**3) > MIN_SKEWNESS * target.std() ** 3:
        yield {"log": True}
    differences = np.nan_to_num(sample.features, nan=float(target.mean())) - target[:, None]
    squared_errors = np.mean(differences**2, axis=0)
    if squared_errors.min() < MAX_RELATIVE_VARIANCE * target.var():
        yield {"relative_to": sample.panel.names[squared_errors.argmin()]}


def _has_common_factor(sample: TrainingSet, deviations: np.ndarray) -> bool:
    """Return whether step means explain twice as much variance as for independent rows."""
    _, starts, counts = np.unique(sample.time, return_index=True, return_counts=True)
    explained = np.sum(np.add.reduceat(deviations, starts) ** 2 / counts)
    is_wide = counts.mean() >= MIN_ROWS_PER_STEP
    return bool(is_wide and explained > 2 * len(counts) * deviations.var())


def _find_per_step_forms(metric: Metric, rows: Scored) -> tuple[str, ...]:
    """Probe the invariances of `metric`, so that a user's metric needs no declaration."""
    rng, ranks = np.random.default_rng(0), rows.target.argsort().argsort() / len(rows)
    prediction = (ranks + rng.uniform(size=len(rows))) / 3
    offsets = np.repeat(rng.uniform(0, 1 / 3, len(rows.step_starts)), np.diff(rows.step_bounds))
    score, shifted_score, warped_score = (
        metric(rows.replace_prediction(each))
        for each in (prediction, prediction + offsets, prediction**4)
    )
    # An error metric can look invariant if the labels are far larger than the probe.
    is_sensitive = not np.isclose(score, metric(rows.replace_prediction(1 - prediction)), 1e-2, 0)
    if not (is_sensitive and np.isclose(score, shifted_score, 1e-9, 0)):
        return ()
    is_rank_based = np.isclose(score, warped_score, 1e-9, 0)
    return ("rank", "standardize") if is_rank_based else ("standardize", "rank")


def list_recency_choices(training: TrainingConfig) -> list[list[Params]]:
    """Return the choices for `start` and for `half_life`, where a list or a range is given."""
    values = {key: getattr(training, key) for key in ("start", "half_life")}
    return [
        [{key: each if isinstance(each, int) else str(each)} for each in _list_values(value)]
        for key, value in values.items()
        if isinstance(value, tuple | Range)
    ]


def _list_values(values: tuple[Any, ...] | Range) -> list[Any]:
    if not isinstance(values, Range):
        return list(values)
    grid = (np.geomspace if values.log else np.linspace)(values.low, values.high, GRID_SIZE)
    return list(dict.fromkeys(round(value) for value in grid.tolist()))


def resolve_recipe(recipe: Params, timeline: Timeline) -> Params:
    """Return the `TargetTransform` fields for `recipe`, with times in the panel's units."""
    fields = {key: value or None for key, value in recipe.items()}
    if "rank" in recipe:
        fields["rank"] = recipe["rank"]
    if "log" in recipe:
        fields["log_target"] = bool(fields.pop("log"))
    if "start" in recipe:
        fields["start"] = parse_time(recipe["start"], timeline.keys)
    if isinstance(half_life := recipe.get("half_life"), str):
        fields["half_life"] = timeline.keys.to_time_units(half_life)
    elif half_life:
        mean_step = float(timeline.times[-1] - timeline.times[0]) / len(timeline)
        fields["half_life"] = half_life * mean_step
    return fields


def split_recipe(tuned: Params) -> tuple[Params, Params | None]:
    """Return the model parameters and the recipe of a `tuned` table."""
    return {key: value for key, value in tuned.items() if key != "training"}, tuned.get("training")
