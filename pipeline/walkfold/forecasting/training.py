"""Fits the members of a forecasting ensemble on one panel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import ceil
from typing import Any

import numpy as np

from walkfold.core.column_names import match_pattern
from walkfold.forecasting.chronos.covariates import select_covariates
from walkfold.forecasting.chronos.member import ChronosMember, ChronosSpec
from walkfold.forecasting.design import Design, compute_design
from walkfold.forecasting.features import (
    ESTIMATE_PREFIXES,
    NOISE_FEATURES,
    FeaturePlan,
    build_feature_plan,
)
from walkfold.forecasting.forecaster import Forecaster, MemberSet
from walkfold.forecasting.lookups import get_column_names
from walkfold.forecasting.members import (
    FittedMember,
    InputEncoder,
    Strategy,
    average_columns,
    select_columns,
)
from walkfold.forecasting.panel import ForecastPanel, ForecastRows
from walkfold.forecasting.sampling import choose_row_count, sample_training_rows
from walkfold.forecasting.scoring import compute_series_weights
from walkfold.metrics import Metric, Scored
from walkfold.metrics.forecasting import NAIVE_MAE
from walkfold.models import Panel, Params, Task, TrainingSet
from walkfold.models.ensemble import Candidate
from walkfold.training.fitting import fit_candidates
from walkfold_features import Expr, WalkfoldError

ONE_STEP_ROW_FRACTION = 0.5
MAX_ANCHOR_COUNT, ANCHOR_ROW_COUNT = 5, 30_000
CALIBRATION_FACTORS, CALIBRATION_ROW_COUNT = np.arange(100, 131) / 100, 100_000
HUBER_THRESHOLD = 0.4
"""In mean absolute deviations of the target. Below it the loss is quadratic."""


@dataclass(frozen=True)
class MemberSpec:
    strategy: Strategy
    candidate: Candidate | None
    """None for the residual strategy's average of naive estimates, uncorrected."""
    chronos: ChronosSpec | None = None
    """A pretrained model in place of `candidate`."""


@dataclass(frozen=True)
class ForecasterSpec:
    """Everything but the data that determines a fit."""

    metric: Metric
    members: Mapping[str, MemberSpec]
    features: Mapping[str, Expr] = field(default_factory=dict)
    """Added to the default features."""
    drop_patterns: tuple[str, ...] = ()
    quantiles: tuple[float, ...] = ()
    row_count: int | None = None
    seeds: range = range(1)
    fit_per_origin: bool = False

    def build_plan(self, panel: ForecastPanel) -> FeaturePlan:
        plan = build_feature_plan(panel, self.metric)
        features = {**plan.features, **self.features}
        dropped = {name for each in self.drop_patterns for name in match_pattern(each, features)}
        if dropped == features.keys():
            raise WalkfoldError(f"drop={list(self.drop_patterns)} matches every feature. Keep one.")
        return replace(plan, features={n: e for n, e in features.items() if n not in dropped})

    def describe_member(self, name: str) -> dict[str, Any]:
        """Return a member's settings for metrics.json. Naive forecasts have none."""
        if name in self.members and (chronos := self.members[name].chronos):
            params = asdict(chronos) | {"checkpoint": chronos.checkpoint.digest}
            return {"per_asset": False, "params": {"model": chronos.checkpoint.model, **params}}
        if name not in self.members or (candidate := self.members[name].candidate) is None:
            return {"per_asset": False, "params": {}}
        return {"per_asset": candidate.model_spec.per_asset, "params": candidate.params}


@dataclass(frozen=True)
class LabeledRows:
    rows: ForecastRows
    design: Design
    target: np.ndarray
    """Normalized."""
    weight: np.ndarray

    def subsample(self, row_count: int) -> "LabeledRows":
        """Return at least `row_count` evenly spaced rows, or all of them."""
        kept = slice(None, None, max(1, len(self.rows) // row_count))
        return LabeledRows(self.rows[kept], self.design[kept], self.target[kept], self.weight[kept])


def fit_forecaster(
    panel: ForecastPanel, spec: ForecasterSpec, advance: Callable[[float], None] = lambda _: None
) -> Forecaster:
    """`advance` receives fractions of the work, which add up to 1."""
    blocks = list(_split_by_origin(panel)) if spec.fit_per_origin else [panel]
    member_sets = [
        _fit_member_set(block, spec, lambda fraction: advance(fraction / len(blocks)))
        for block in blocks
    ]
    return Forecaster(member_sets, len(spec.quantiles) or 1)


def sample_labeled_rows(
    panel: ForecastPanel, plan: FeaturePlan, spec: ForecasterSpec, is_recursive: Sequence[bool]
) -> list[LabeledRows]:
    """Return training rows for each of `is_recursive`, from one pass over the panel.

    Their horizons are 1 for the recursive strategy, and otherwise distributed like the test rows'.
    """
    row_count = spec.row_count or choose_row_count(panel) // (2 if spec.quantiles else 1)
    samplings = {  # Sorted, since the order of the test file must not matter.
        False: (row_count, np.sort(panel.test_rows.horizons)),
        True: (ceil(ONE_STEP_ROW_FRACTION * row_count), np.ones(1, np.int64)),
    }
    is_relative = _uses_relative_errors(plan, spec.metric)
    series_weights = None if is_relative else compute_series_weights(panel, spec.metric)
    samples = [
        sample_training_rows(panel, *samplings[key], series_weights, spec.seeds[0])
        for key in is_recursive
    ]
    all_rows = ForecastRows.concatenate(rows for rows, _ in samples)
    if not all(len(rows) for rows, _ in samples):
        raise WalkfoldError(
            f"Training requires a value of {panel.target_name!r} that has an earlier value and a "
            "positive weight, and there is none. Add history."
        )
    design, labeled = compute_design(panel, replace(plan, baselines={}), all_rows), []
    for rows, weight in samples:
        target = panel.target[rows.steps, rows.series]
        labeled.append(label_rows(rows, design[: len(rows)], target, weight, spec.metric))
        design = design[len(rows) :]
    return labeled


def label_rows(
    rows: ForecastRows, design: Design, target: np.ndarray, weight: np.ndarray, metric: Metric
) -> LabeledRows:
    """Return those of `rows` that can be learned from.

    `weight` applies to the target's units, or to the normalized target if errors are relative.
    """
    normalized = design.normalize(target.astype(np.float64))
    is_usable = np.isfinite(normalized) & (design.references["is_open"] > 0)
    if metric.ignores_zero_target:
        is_usable &= target != 0
    if not _uses_relative_errors(design.plan, metric):
        weight = weight * design.references["scale"]
    return LabeledRows(rows[is_usable], design[is_usable], normalized[is_usable], weight[is_usable])


def _uses_relative_errors(plan: FeaturePlan, metric: Metric) -> bool:
    """Whether training weights the normalized errors of all series equally.

    MASE's exact weights, 1 / naive error, concentrate on the most regular series. Those then set
    the sample, the anchors and the Huber threshold, and the other series are underfitted.
    """
    return plan.log_target or NAIVE_MAE in metric.columns


def _split_by_origin(panel: ForecastPanel) -> Iterator[ForecastPanel]:
    """Yield the task of each origin's test rows, with no target after that origin."""
    origins, steps = panel.test_rows.origins, np.arange(len(panel.times))[:, None]
    for origin in np.unique(origins):
        target = np.where(steps > origin, np.nan, panel.target)
        yield replace(panel.select_test_rows(origins == origin), target=target)


def _fit_member_set(
    panel: ForecastPanel, spec: ForecasterSpec, advance: Callable[[float], None]
) -> MemberSet:
    plan = spec.build_plan(panel)
    members: dict[str, FittedMember | ChronosMember] = {}
    keys = sorted({m.strategy == "recursive" for m in spec.members.values() if not m.chronos})
    labeled = sample_labeled_rows(panel, plan, spec, keys) if keys else []
    samples = dict(zip(keys, labeled, strict=True))
    encoders: dict[Strategy, InputEncoder] = {}
    for name, member in spec.members.items():
        if member.chronos:
            covariate_names = select_covariates(panel, member.chronos.covariate_count)
            members[name] = ChronosMember(member.chronos, covariate_names)
        else:
            train = samples[member.strategy == "recursive"]
            if member.strategy not in encoders:
                encoders[member.strategy] = _fit_encoder(member.strategy, panel, train, spec)
            members[name] = _fit_member(member, encoders[member.strategy], train, spec)
        advance(1 / len(spec.members))
    last_time = panel.times[panel.latest_observed_steps[-1]].astype(np.int64)
    return MemberSet(int(last_time), plan, members)


def _fit_member(
    member: MemberSpec, encoder: InputEncoder, train: LabeledRows, spec: ForecasterSpec
) -> FittedMember:
    if (candidate := member.candidate) is None or not len(train.rows):
        return FittedMember(member.strategy, encoder, [[]])
    inputs, offset, scale = encoder.encode(train.design)
    names = (*encoder.feature_names, "anchor")[: inputs.shape[1]]
    target, series = (train.target - offset) / scale, train.rows.series.astype(np.int32)
    panel = Panel(names, inputs, train.rows.steps, series, target, train.weight * scale)
    sample = panel.sample(np.arange(len(target)))
    model_spec = candidate.model_spec
    candidates = [
        replace(candidate, model_spec=replace(model_spec, task=Task(f"quantile:{quantile}")))
        for quantile in spec.quantiles
    ] or [replace(candidate, params=candidate.params | _choose_objective(candidate, sample))]
    fitted = fit_candidates(candidates, spec.seeds, sample, lambda _: None)
    result = FittedMember(member.strategy, encoder, [each.members for each in fitted])
    predicts_median = model_spec.task.loss == "l1" and not spec.quantiles
    if predicts_median and not (train.design.plan.log_target or spec.metric.columns):
        return _calibrate(result, train.subsample(CALIBRATION_ROW_COUNT), spec.metric)
    return result


def _calibrate(member: FittedMember, train: LabeledRows, metric: Metric) -> FittedMember:
    """Medians of skewed sales add up to less than the total, which a metric may penalize."""
    design = train.design
    target, weight = design.denormalize(train.target), train.weight / design.references["scale"]
    prediction = member.predict(design, train.rows)[:, 0]

    def score_factor(factor: float) -> float:
        rows = Scored(target, factor * prediction, weight, train.rows.steps)
        return metric.to_objective(metric(rows))

    return replace(member, calibration_factor=float(max(CALIBRATION_FACTORS, key=score_factor)))


def _choose_objective(candidate: Candidate, sample: TrainingSet) -> Params:
    """A narrow Huber loss scores like LightGBM's L1 in a third of the time."""
    spec, params = candidate.model_spec, candidate.params
    if spec.model_class.name != "lightgbm" or spec.task.loss != "l1" or "objective" in params:
        return {}
    errors = sample.target - np.average(sample.target, weights=sample.weight)
    deviation = np.average(np.abs(errors), weights=sample.weight) / (sample.target.std() or 1)
    return {
        "objective": "huber",
        "alpha": float(HUBER_THRESHOLD * deviation) or 1.0,
        "learning_rate": 2 * params["learning_rate"],  # Its gradients are clipped.
    }


def _fit_encoder(
    strategy: Strategy, panel: ForecastPanel, train: LabeledRows, spec: ForecasterSpec
) -> InputEncoder:
    features = train.design.plan.features
    if strategy == "direct":
        return InputEncoder(list(features))
    if strategy == "recursive":
        past = {name for name, covariate in panel.covariates.items() if covariate.role == "past"}
        names = [
            name
            for name, expression in features.items()
            if not (NOISE_FEATURES.fullmatch(name) or get_column_names(expression) & past)
        ]
        return InputEncoder(names)
    volatility = train.design.references["volatility"]
    median = np.median(volatility[volatility > 0]) if (volatility > 0).any() else 0
    anchors = _select_anchors(train, error_exponent=2 if spec.metric.loss == "l2" else 1)
    return InputEncoder(list(features), anchors, float(median))


def _select_anchors(train: LabeledRows, error_exponent: int) -> list[str]:
    """Greedily select estimates, with replacement, whose mean has the lowest training error."""
    subset = train.subsample(ANCHOR_ROW_COUNT)
    design, target, weight = subset.design, subset.target, subset.weight

    def compute_error(names: list[str]) -> float:
        errors = average_columns(select_columns(design, names)) - target
        return float((weight * np.abs(errors) ** error_exponent).sum())

    estimates = [name for name in design.plan.features if name.startswith(ESTIMATE_PREFIXES)]
    selections: list[list[str]] = [[]]
    for _ in range(MAX_ANCHOR_COUNT if estimates else 0):
        selections.append(min(([*selections[-1], name] for name in estimates), key=compute_error))
    return min(selections[1:], key=compute_error, default=[])
