"""Lists the baselines that suit a metric, and blends the best one with the models."""

from collections.abc import Sequence

import numpy as np

from walkfold.core.cross_section import demean_per_step
from walkfold.metrics import Metric, Scored
from walkfold.metrics.bootstrap import Bootstrap
from walkfold.models import Task, baseline as kinds
from walkfold.models.baseline import Baseline
from walkfold.models.ensemble import Candidate, ModelSpec
from walkfold.models.postprocess import Postprocess
from walkfold.models.target_transform import TargetTransform
from walkfold.training.ensemble_weights import fit_weights
from walkfold.training.oof_rows import OofRows

Z_SCORE = 2.0


def list_baseline_kinds(metric: Metric, is_panel: bool) -> list[str]:
    """Return the constant first. The last kind is the one that suits the metric best."""
    if metric.for_classes:
        return [kinds.CLASS_PRIORS, kinds.ASSET_CLASS_PRIORS][: 1 + is_panel]
    applies = {
        kinds.ASSET_MEAN: True,
        kinds.ASSET_MEDIAN: metric.loss.partition(":")[0] in ("l1", "quantile"),
        kinds.ASSET_MEAN_RANK: metric.higher_is_better and not metric.pooled,
    }
    return [kinds.CONSTANT, *(kind for kind, flag in applies.items() if flag and is_panel)]


def build_baseline(kind: str, metric: Metric, class_count: int, value: float = 0.0) -> Candidate:
    # Its task has no loss of the user's, which may be unregistered.
    task = Baseline(Task("log" if class_count else metric.loss, class_count)).task
    power = metric.relative_error_power
    transform = TargetTransform(limit_outliers=not class_count, relative_error_power=power)
    params = {"kind": kind, "log": metric.log_target and not power, "value": value}
    return Candidate(ModelSpec(Baseline, task, transform), params)


def list_baseline_members(
    metric: Metric,
    class_count: int,
    is_panel: bool,
    is_scale_free: bool,
    postprocess: Postprocess,
    fallback: float | None,
) -> tuple[Candidate, ...]:
    constant, *by_asset = list_baseline_kinds(metric, is_panel)
    members = [build_baseline(kind, metric, class_count) for kind in by_asset[-1:]]
    if is_scale_free:  # A constant has no score, and would not change that of a blend.
        return tuple(members)
    members.append(build_baseline(constant, metric, class_count))
    if fallback is not None and postprocess.scale and not class_count:
        value = (fallback - postprocess.shift) / postprocess.scale
        members.append(build_baseline(kinds.FALLBACK, metric, class_count, value))
    return tuple(members)


def fit_baseline_weights(
    rows: OofRows,
    blended: np.ndarray,
    baselines: Sequence[np.ndarray],
    metric: Metric,
    is_scale_free: bool,
    postprocess: Postprocess,
) -> np.ndarray:
    """Return the weight of the models' blend, followed by that of each baseline."""
    weights, scored = np.eye(1 + len(baselines))[0], rows.scored
    scores = [metric.to_objective(metric(rows.apply(postprocess, each))) for each in baselines]
    index = int(np.argmax(scores))
    if scores[index] == -np.inf:
        return weights
    pair, factors = [blended, baselines[index]], np.ones(2)
    if is_scale_free:  # The member with the larger spread would decide every blend on the grid.
        spreads = [_compute_spread(metric, rows.apply(Postprocess(), each)) for each in pair]
        factors[1] = spreads[0] / spreads[1] if all(spreads) else 1
    scaled = [factor * each[rows.is_scored] for factor, each in zip(factors, pair, strict=True)]
    shares = factors * fit_weights(scored, scaled, metric, rows.horizon_steps, postprocess)
    shares /= shares.sum()
    bootstrap, models = (
        Bootstrap(metric, scored, rows.horizon_steps),
        rows.apply(postprocess, blended),
    )

    def is_clearly_better(first: Scored, second: Scored) -> bool:
        gain = bootstrap.estimate_gain(first, second)
        return gain.value > Z_SCORE * gain.standard_error

    mixed = rows.apply(postprocess, shares[0] * pair[0] + shares[1] * pair[1])
    baseline = rows.apply(postprocess, pair[1])
    is_candidate = not is_clearly_better(models, baseline)
    if is_scale_free:  # Chance scores 0. A baseline without skill would only add noise.
        skill = bootstrap.estimate_score(baseline)
        is_candidate &= skill.value > skill.standard_error
    if is_candidate or is_clearly_better(mixed, models):
        weights[[0, 1 + index]] = shares
    return weights


def _compute_spread(metric: Metric, rows: Scored) -> float:
    """Return the standard deviation within time steps, or within blocks for a pooled metric."""
    if not metric.pooled and len(rows.step_starts) < len(rows):
        return float(demean_per_step(rows.prediction, rows.step_bounds).std())
    return float(np.mean([block.prediction.std() for block in rows.split_blocks()]))
