"""Turns `[models.chronos]` into a spec whose estimated cost is within the time budget.

The cost is counted in floating-point operations, not measured, so the spec does not depend on
the machine's speed or load.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from math import ceil

import numpy as np

from walkfold.config.settings import ModelConfig, SearchConfig
from walkfold.forecasting.chronos.checkpoint import (
    BOLT,
    CHRONOS_3,
    Checkpoint,
    detect_device,
    require_chronos,
)
from walkfold.forecasting.chronos.member import ChronosSpec
from walkfold.forecasting.panel import ForecastPanel
from walkfold.metrics import Metric
from walkfold.models import Task
from walkfold_features import WalkfoldError
from walkfold_features.errors import suggest_name

DEFAULT_MODELS = {"cpu": "amazon/chronos-3-mini", "cuda": "amazon/chronos-3-base"}
OPERATIONS_PER_SECOND = {"cpu": 5e10, "cuda": 3e12}
"""Nominal float32 rates of a small CPU and of a GPU such as Kaggle's T4."""
DEFAULT_SECONDS = 600
TIME_BUDGET_SHARE = 0.5
"""Of `search.time_budget`. Tuning gets the rest."""
MIN_CONTEXT_LENGTH, PREFERRED_CONTEXT_LENGTH = 128, 512
AUGMENTATION_COST_FACTOR = 8
BOLT_STEPS_PER_PASS, BOLT_PATH_COUNT = 64, 9


@dataclass(frozen=True)
class ChronosParams:
    """The `[models.chronos.params]` table."""

    model: str = ""
    """A hub name or a directory. By default it follows the device."""
    device: str = "auto"
    context_length: int = 2048
    max_covariates: int = 8

    @classmethod
    def from_config(cls, config: ModelConfig) -> "ChronosParams":
        if config.space or config.tuned or config.per_asset:
            raise WalkfoldError(
                "chronos is pretrained, so models.chronos takes no space, tuned or per_asset. "
                "Remove them."
            )
        names = [field.name for field in fields(cls)]
        for name, value in config.params.items():
            if name not in names:
                raise WalkfoldError(
                    f"chronos has no parameter {name!r}. {suggest_name(name, names)}"
                )
            is_valid, rule = {
                "model": (isinstance(value, str), "a hub name or a directory"),
                "device": (value in ("auto", "cpu"), '"auto" or "cpu"'),
                "context_length": (type(value) is int and value >= 1, "an integer of at least 1"),
                "max_covariates": (type(value) is int and value >= 0, "an integer of at least 0"),
            }[name]
            if not is_valid:
                raise WalkfoldError(f"models.chronos.params.{name} must be {rule}, not {value!r}.")
        return cls(**config.params)


def plan_chronos(
    config: ModelConfig,
    search: SearchConfig,
    panel: ForecastPanel,
    metric: Metric,
    quantiles: Sequence[float],
    pass_count: int,
) -> ChronosSpec:
    """`pass_count` is the number of backtests, plus one for the submission."""
    params = ChronosParams.from_config(config)
    require_chronos()
    device = "cpu" if params.device == "cpu" else detect_device()
    checkpoint = Checkpoint.resolve(params.model or DEFAULT_MODELS[device])
    level = Task(config.loss or metric.loss).quantile
    if level is None and metric.log_target and not config.loss:
        level = 0.5  # The mean of the logarithm is near the median.
    covariate_count = sum(each.role != "static" for each in panel.covariates.values())
    spec = ChronosSpec(
        checkpoint,
        list(quantiles) or ([] if level is None else [level]),
        min(params.context_length, checkpoint.max_context_length),
        0 if checkpoint.pipeline_class == BOLT else min(params.max_covariates, covariate_count),
        augment=checkpoint.pipeline_class == CHRONOS_3,
        device=params.device,
    )
    seconds = TIME_BUDGET_SHARE * search.seconds if search.seconds else DEFAULT_SECONDS
    return reduce_spec(spec, panel, seconds * OPERATIONS_PER_SECOND[device] / pass_count)


def reduce_spec(spec: ChronosSpec, panel: ForecastPanel, max_operations: float) -> ChronosSpec:
    """Return the least reduced spec that forecasts the test rows within `max_operations`."""
    for reduced in _iter_reductions(spec):
        if (operation_count := count_operations(reduced, panel)) <= max_operations:
            return reduced
    return replace(reduced, series_fraction=max_operations / operation_count)


def count_operations(spec: ChronosSpec, panel: ForecastPanel) -> float:
    """A transformer takes about two operations per parameter and patch."""
    rows, checkpoint = panel.test_rows, spec.checkpoint
    origins = np.unique(rows.origins * panel.series_count + rows.series) // panel.series_count
    horizon = int(rows.horizons.max())
    step_count = float((np.minimum(origins + 1, spec.context_length) + horizon).sum())
    factor = AUGMENTATION_COST_FACTOR if spec.augment else 1
    if checkpoint.pipeline_class == BOLT:  # Each further pass extends several quantile paths.
        factor += BOLT_PATH_COUNT * (ceil(horizon / BOLT_STEPS_PER_PASS) - 1)
    patch_count = (step_count / checkpoint.patch_size + len(origins)) * (1 + spec.covariate_count)
    return 2 * checkpoint.parameter_count * patch_count * factor * spec.series_fraction


def describe_spec(spec: ChronosSpec) -> str:
    text = (
        f"Chronos: {spec.checkpoint.model}, on up to {spec.context_length} steps and "
        f"{spec.covariate_count} covariates."
    )
    if spec.series_fraction < 1:
        text += (
            f" The time budget covers the largest {spec.series_fraction:.1%} of the series, and "
            "the others get a naive forecast. Raise --time-budget, or use a GPU."
        )
    return text


def _iter_reductions(spec: ChronosSpec) -> Iterator[ChronosSpec]:
    yield spec
    yield (spec := replace(spec, augment=False))
    for min_length, min_count in ((PREFERRED_CONTEXT_LENGTH, 2), (MIN_CONTEXT_LENGTH, 0)):
        while spec.covariate_count > min_count:
            yield (spec := replace(spec, covariate_count=spec.covariate_count - 1))
        while spec.context_length > min_length:
            yield (spec := replace(spec, context_length=max(min_length, spec.context_length // 2)))
