"""The models to train, the metric to optimize and the subsampling of time steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, Self

from walkfold.config.losses import build_task
from walkfold.config.postprocess import PostprocessConfig
from walkfold.config.settings import TRANSFORM_KEYS, ExperimentConfig, ModelConfig, TrainingConfig
from walkfold.featurize import TrainingData
from walkfold.metrics import METRICS, Metric, Scored
from walkfold.models import MODELS, Params, Range
from walkfold.models.baseline import Baseline
from walkfold.models.ensemble import Candidate, ModelSpec
from walkfold.models.postprocess import Postprocess
from walkfold.models.target_transform import TargetTransform
from walkfold.splits import Fold, Folds, Timeline
from walkfold.training.baseline_members import build_baseline, list_baseline_members
from walkfold.training.metric_traits import is_position_metric, is_scale_free_metric
from walkfold.training.recipes import list_recency_choices, propose_transforms, resolve_recipe
from walkfold_features import WalkfoldError

PROBE_ROW_COUNT = 2_000
SAMPLES_PER_HORIZON = 4
TARGET_ROW_COUNT = 1_500_000
MIN_ROWS_TO_SUBSAMPLE = 100_000
PROPOSAL_ROW_COUNT = 20_000
SMALL_FIT_VALUE_COUNT = 4_000_000  # A fit on this many feature values takes about a second.


@dataclass(frozen=True)
class TrainingPlan:
    model_specs: dict[str, ModelSpec]
    model_configs: dict[str, ModelConfig]
    """The fixed parameters and the search space for each key of `model_specs`."""
    metric: Metric
    postprocess: Postprocess
    seeds: range
    stride: int = 1
    """The folds and the holdout are trained on one time step in this many."""
    final_stride: float = 1
    baselines: tuple[Candidate, ...] = ()
    """The baselines, of which the best on the folds may join the ensemble."""
    postprocess_config: PostprocessConfig | None = None
    """If set, cross-validation fits post-processing, starting from `postprocess`."""
    is_scale_free: bool = False
    """Whether the metric ignores the scale and the offset of predictions."""
    transforms: Sequence[Params] = ({},)
    """The recipes for the target that CV chooses from. The first is the default."""
    recency_choices: Sequence[Sequence[Params]] = ()
    """The recipes for `start` and for `half_life`, each of which CV chooses from."""
    has_declared_choices: bool = False
    """Whether the user listed any of these, so that they are compared even without trials."""
    declared_keys: frozenset[str] = frozenset()
    """The `[training]` keys that a reused recipe may not override."""
    timeline: Timeline | None = None
    """Converts the times in recipes."""

    @property
    def class_count(self) -> int:
        return next(iter(self.model_specs.values())).task.classes

    @property
    def default_recipe(self) -> Params:
        recipes = (self.transforms[0], *(choices[0] for choices in self.recency_choices))
        return {key: value for recipe in recipes for key, value in recipe.items()}

    @property
    def untuned_candidate(self) -> Candidate:
        """The first model with its default parameters and the default recipe."""
        return self.build_default_candidate(next(iter(self.model_specs)), self.default_recipe)

    def build_default_candidate(self, name: str, recipe: Params) -> Candidate:
        params = self.model_configs[name].get_default_params(self.model_specs[name].model_class)
        return self.build_candidate(name, params, recipe)

    def build_candidate(self, name: str, params: Params, recipe: Params) -> Candidate:
        spec = self.model_specs[name]
        if recipe:
            assert self.timeline is not None
            transform = replace(spec.target_transform, **resolve_recipe(recipe, self.timeline))
            spec = replace(spec, target_transform=transform)
        return Candidate(spec, params, recipe)

    def remove_blend_steps(self) -> Self:
        """Return a copy whose cross-validation adds no baseline and fits no post-processing."""
        return replace(self, baselines=(), postprocess_config=None)

    def restore_candidate(self, member: Mapping[str, Any]) -> Candidate:
        """Return the candidate for an entry of `members` in metrics.json."""
        if member["model"] == Baseline.name and Baseline.name not in self.model_configs:
            kind, value = member["params"]["kind"], member["params"]["value"]
            return build_baseline(kind, self.metric, self.class_count, value)
        return self.build_candidate(member["model"], member["params"], member.get("training", {}))


def build_training_plan(
    data: TrainingData,
    folds: Folds,
    config: ExperimentConfig,
    metric: Metric | None = None,
    model_specs: dict[str, ModelSpec] | None = None,
) -> TrainingPlan:
    """A stored run passes its own `metric` and `model_specs`, which may not be registered."""
    for fold in (*folds.tuning, folds.holdout):
        _require_labels(data, fold)
    metric, api = metric or METRICS[str(config.metric)], config.api
    postprocess = config.postprocess.build_initial()
    if not config.target.class_count:
        api_bounds = api.bounds if api and api.answer != "rank" else None
        postprocess = postprocess.restrict_range(metric.bounds).restrict_range(api_bounds)
    transform = _build_target_transform(config, metric, data.timeline)
    model_specs = {
        name: replace(spec, target_transform=transform)
        for name, spec in (model_specs or _build_model_specs(config, metric)).items()
    }
    strides = _compute_strides(data, data.count_rows(folds.final_steps), config)
    has_log_link = any(spec.model.task.link == "log" for spec in model_specs.values())
    recency_choices = list_recency_choices(config.training)
    plan = TrainingPlan(
        model_specs,
        config.models,
        metric,
        postprocess,
        config.seeds,
        *strides,
        transforms=_list_transforms(data, folds, config, metric, has_log_link),
        recency_choices=recency_choices,
        has_declared_choices=bool(recency_choices or config.training.listed_transforms),
        declared_keys=_find_declared_keys(config.training),
        timeline=data.timeline,
    )
    return _add_blend_steps(plan, data, folds, config)


def _add_blend_steps(
    plan: TrainingPlan, data: TrainingData, folds: Folds, config: ExperimentConfig
) -> TrainingPlan:
    """Return `plan` with the baselines and the post-processing that cross-validation fits."""
    steps, metric = folds.holdout.train, plan.metric
    probe = data.select_trainable_rows(steps, data.count_rows(steps) / PROBE_ROW_COUNT)
    plan = replace(plan, is_scale_free=is_scale_free_metric(metric, Scored.from_samples(probe)))
    if config.postprocess.needs_fitting:
        plan = replace(plan, postprocess_config=config.postprocess)
    # Fitted position sizes include a constant one, and no baseline is a position before that fit.
    fits_positions = is_position_metric(metric) and config.postprocess.scale is None
    if not config.ensemble.baselines or Baseline.name in config.models or fits_positions:
        return plan
    is_panel, fallback = len(data.assets) > 1, config.api.fallback if config.api else None
    baselines = list_baseline_members(
        metric, plan.class_count, is_panel, plan.is_scale_free, plan.postprocess, fallback
    )
    return replace(plan, baselines=baselines)


def _find_declared_keys(training: TrainingConfig) -> frozenset[str]:
    keys = [key for key in ("start", "half_life") if getattr(training, key) is not None]
    return frozenset(keys if training.proposes_transforms else [*keys, *TRANSFORM_KEYS])


def _list_transforms(
    data: TrainingData, folds: Folds, config: ExperimentConfig, metric: Metric, has_log_link: bool
) -> list[Params]:
    training, steps = config.training, folds.holdout.train
    # A log link replaces the log transform, and the other transforms give negative labels.
    if not training.proposes_transforms or config.target.class_count or has_log_link:
        return training.listed_transforms or [{}]
    sample = data.select_trainable_rows(steps, data.count_rows(steps) / PROPOSAL_ROW_COUNT)
    return propose_transforms(training, metric, sample) if len(sample) else [{}]


def _compute_strides(
    data: TrainingData, row_count: int, config: ExperimentConfig
) -> tuple[int, float]:
    """Return the stride of the folds and that of the final fit, which can afford more rows."""
    training, target = config.training, config.target
    min_stride = max(1, round(row_count / (training.rows or row_count)))
    if training.every:
        return max(training.every, min_stride), max(training.every, min_stride)
    # On the series clock, the steps of other series add no overlap.
    horizon = int(target.horizon) if target.clock == "series" else data.timeline.horizon_steps
    stride = max(_compute_overlap_stride(row_count, horizon), min_stride)
    small_fit_stride = row_count * len(data.panel.names) / SMALL_FIT_VALUE_COUNT
    return stride, min(stride, max(min_stride, small_fit_stride))


def _compute_overlap_stride(row_count: int, horizon_steps: int) -> int:
    """Return a stride of at most `horizon_steps`, which drops only overlapping targets."""
    if row_count < MIN_ROWS_TO_SUBSAMPLE:
        return 1
    size_stride = min(horizon_steps, ceil(row_count / TARGET_ROW_COUNT))
    return max(1, horizon_steps // SAMPLES_PER_HORIZON, size_stride)


def _require_labels(data: TrainingData, fold: Fold) -> None:
    for side, steps in (("training", fold.train), ("validation", fold.valid)):
        if not any(len(data.select_trainable_rows(steps, stride)) for stride in (1000, 1)):
            raise WalkfoldError(
                f"{fold.name} has no {side} row with both a label and a weight above 0. Check the "
                "target and the weights, or begin later with training.start."
            )


def _build_target_transform(
    config: ExperimentConfig, metric: Metric, timeline: Timeline
) -> TargetTransform:
    values = {key: getattr(config.training, key) for key in (*TRANSFORM_KEYS, "half_life")}
    recipe = {k: v for k, v in values.items() if not isinstance(v, tuple | Range | None)}
    default = TargetTransform(
        log_target=metric.log_target,
        balance_classes=metric.balance_classes,
        relative_error_power=metric.relative_error_power,
        limit_outliers=not config.target.class_count,
    )
    return replace(default, **resolve_recipe(recipe, timeline))


def _build_model_specs(config: ExperimentConfig, metric: Metric) -> dict[str, ModelSpec]:
    return {
        name: ModelSpec(MODELS[name], build_task(config, metric, name), per_asset=each.per_asset)
        for name, each in config.models.items()
    }
