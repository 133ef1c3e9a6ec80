"""Scores of the folds, the holdout and the naive baselines, as entries of metrics.json."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from walkfold.competitions import ApiConfig
from walkfold.core.training_set import TrainingSet
from walkfold.featurize import TrainingData
from walkfold.metrics import METRICS, Metric, Scored
from walkfold.metrics.bootstrap import Bootstrap, Estimate
from walkfold.models.baseline import CONSTANT, FALLBACK
from walkfold.models.target_transform import TargetTransform
from walkfold.splits import Folds, format_time
from walkfold.training import TrainingPlan
from walkfold.training.baseline_members import build_baseline, list_baseline_kinds
from walkfold.training.cross_validation import Predictions
from walkfold_features.windows import NANOSECONDS

ASSET_METRIC = "weighted_pearson"
LOOK_BACK_HORIZONS = 20
MAX_BASELINE_OOF_ROWS = 3_000_000
SPACING_STEP_COUNT = 100
SEASON_DAYS = ((0.9, 1), (6, 7), (27, 364), (200, 365.25))
"""Pairs of an exclusive upper limit on the row spacing and the season, both in days."""
REVERSED_BASELINE_NAME = "last known label, reversed"
FALLBACK_BASELINE_NAME = FALLBACK

Entry = dict[str, Any]
Baseline = Callable[[TrainingSet, TrainingSet], np.ndarray]
"""Maps the training rows and the rows to predict to one prediction per row."""


def evaluate_predictions(
    data: TrainingData,
    folds: Folds,
    plan: TrainingPlan,
    out_of_fold: Predictions,
    holdout: Predictions,
    untuned: Predictions | None = None,
    api: ApiConfig | None = None,
) -> Entry:
    baselines = predict_baselines(data, folds, plan, holdout.sample, api)
    return {
        "holdout": _score_holdout(data, plan.metric, holdout, untuned, baselines),
        "cv": _score_folds(data, folds, plan.metric, out_of_fold),
        "folds": _describe_folds(data, folds),
        "horizon_steps": data.timeline.horizon_steps,
        "training_every": plan.stride,
    }


def split_consecutive_steps(steps: np.ndarray) -> list[np.ndarray]:
    return np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)


def predict_baselines(
    data: TrainingData,
    folds: Folds,
    plan: TrainingPlan,
    holdout: TrainingSet,
    api: ApiConfig | None = None,
) -> dict[str, np.ndarray]:
    train = data.select_trainable_rows(folds.holdout.train, plan.stride)
    predictions = {
        name: plan.postprocess(predict(train, holdout), holdout.time)
        for name, predict in _list_baselines(data, plan).items()
    }
    if api and not plan.class_count:  # The kernel submits the fallback without post-processing.
        predictions[FALLBACK_BASELINE_NAME] = np.full(len(holdout), float(api.fallback))
    return predictions


def predict_named_baseline(
    name: str,
    data: TrainingData,
    folds: Folds,
    plan: TrainingPlan,
    parts: tuple[Predictions, Predictions],
    api: ApiConfig | None = None,
) -> list[np.ndarray]:
    """Return one baseline's predictions for the OOF and holdout `parts`, for the report's charts.

    The OOF predictions are NaN beyond `MAX_BASELINE_OOF_ROWS`.
    """
    if name == FALLBACK_BASELINE_NAME and api:
        return [np.full(len(part.sample), float(api.fallback)) for part in parts]
    predict, results = _list_baselines(data, plan)[name], []
    for part, part_folds in zip(parts, (folds.tuning, [folds.holdout]), strict=True):
        result = np.full(part.prediction.shape, np.nan)
        results.append(result)
        is_missing = np.full(len(result), part is parts[1] or len(result) <= MAX_BASELINE_OOF_ROWS)
        for fold in part_folds if is_missing.any() else ():
            mask = is_missing & np.isin(part.sample.time, data.timeline.times[fold.valid])
            if mask.any():  # Combinatorial folds share blocks, and the first fold's is used.
                train, rows = data.select_trainable_rows(fold.train, plan.stride), part.sample[mask]
                result[mask] = plan.postprocess(predict(train, rows), rows.time)
                is_missing &= ~mask
    return results


def _score_folds(data: TrainingData, folds: Folds, metric: Metric, oof: Predictions) -> Entry:
    rows, times = oof.to_metric_input(), data.timeline.times
    bootstrap = Bootstrap(metric, rows, data.timeline.horizon_steps)
    step_times, sizes = rows.time[rows.step_starts], np.diff(rows.step_starts, append=len(rows))
    masks = (np.repeat(np.isin(step_times, times[fold.valid]), sizes) for fold in folds.tuning)
    return {
        **_to_entry("score", bootstrap.estimate_score(rows)),
        "rows": len(rows),
        "block_count": len(rows.split_blocks()),
        "folds": [metric(rows[mask]) for mask in masks],
        **_score_assets(data, metric, oof, rows),
    }


def _score_holdout(
    data: TrainingData,
    metric: Metric,
    holdout: Predictions,
    untuned: Predictions | None,
    baselines: dict[str, np.ndarray],
) -> Entry:
    rows, mask = holdout.to_metric_input(), holdout.sample.counts
    bootstrap = Bootstrap(metric, rows, data.timeline.horizon_steps)

    def compare_with(prediction: np.ndarray) -> Entry:
        other = rows.replace_prediction(prediction[mask])
        return {"score": metric(other), **_to_entry("gain", bootstrap.estimate_gain(rows, other))}

    scores = {name: metric(rows.replace_prediction(each[mask])) for name, each in baselines.items()}
    best = max(scores, key=lambda name: metric.to_objective(scores[name]))
    asset_entry = _score_assets(data, metric, holdout, rows)
    asset_metric = metric if asset_entry["asset_metric"] == metric.name else METRICS[ASSET_METRIC]
    baseline_rows = rows.replace_prediction(baselines[best][mask])
    assets = {k: asset_metric(baseline_rows[v]) for k, v in _group_by_asset(data, holdout).items()}
    return {
        **_to_entry("score", bootstrap.estimate_score(rows)),
        "rows": len(rows),
        "baseline": {"name": best, **compare_with(baselines[best]), "assets": assets},
        "baselines": scores,
        **({"untuned": compare_with(untuned.prediction)} if untuned else {}),
        **asset_entry,
    }


def _group_by_asset(data: TrainingData, source: Predictions) -> dict[str, np.ndarray]:
    """Return each asset's indices among the scored rows."""
    codes = source.sample.asset[source.sample.counts]
    # The narrowest type lets numpy use its radix sort.
    order = codes.astype(np.min_scalar_type(len(data.assets))).argsort(kind="stable")
    groups = zip(data.assets, np.split(order, np.cumsum(np.bincount(codes))), strict=False)
    return {str(asset): indices for asset, indices in groups if len(indices)}


def _score_assets(data: TrainingData, metric: Metric, source: Predictions, rows: Scored) -> Entry:
    assets = _group_by_asset(data, source)
    scores = {asset: metric(rows[indices]) for asset, indices in assets.items()}
    if np.isnan(list(scores.values())).all() and not metric.for_classes:
        metric = METRICS[ASSET_METRIC]  # A cross-sectional metric is undefined for one asset.
        scores = {asset: metric(rows[indices]) for asset, indices in assets.items()}
    return {"asset_metric": metric.name, "assets": scores}


def _describe_folds(data: TrainingData, folds: Folds) -> list[Entry]:
    """Return each fold's row counts and inclusive time ranges, with the holdout last."""
    times, keys = data.timeline.times, data.timeline.keys

    def list_time_ranges(steps: np.ndarray) -> list[list[int]]:
        return [times[block[[0, -1]]].tolist() for block in split_consecutive_steps(steps)]

    return [
        {
            "name": "Holdout" if fold is folds.holdout else fold.name,
            "train": list_time_ranges(fold.train),
            "valid": list_time_ranges(fold.valid),
            "train_rows": data.count_rows(fold.train),
            "valid_rows": data.count_rows(fold.valid),
            "span": " to ".join(format_time(time, keys) for time in times[fold.valid[[0, -1]]]),
        }
        for fold in (*folds.tuning, folds.holdout)
    ]


def _to_entry(name: str, estimate: Estimate) -> Entry:
    error, interval = estimate.standard_error, list(estimate.interval)
    return {name: estimate.value, "standard_error": error, "interval": interval}


def _list_baselines(data: TrainingData, plan: TrainingPlan) -> dict[str, Baseline]:
    """Return the baselines that apply to the target, the metric and the data, by name."""

    def predict_kind(kind: str, train: TrainingSet, rows: TrainingSet) -> np.ndarray:
        candidate = build_baseline(kind, plan.metric, plan.class_count)
        model = candidate.model_spec.model_class(candidate.model_spec.task)
        if power := plan.metric.relative_error_power:
            train = TargetTransform(relative_error_power=power).fit(train)[1]
        return model.fit(train, candidate.params, 0).predict_sample(rows)

    kinds = list_baseline_kinds(plan.metric, len(data.assets) > 1)
    baselines: dict[str, Baseline] = {kind: partial(predict_kind, kind) for kind in kinds}
    if plan.class_count:
        return baselines

    def predict_last_label(train: TrainingSet, rows: TrainingSet) -> np.ndarray:
        labels = _find_last_labels(data, rows)
        return np.where(np.isnan(labels), predict_kind(CONSTANT, train, rows), labels)

    def predict_reversed_label(train: TrainingSet, rows: TrainingSet) -> np.ndarray:
        return 2 * predict_kind(CONSTANT, train, rows) - predict_last_label(train, rows)

    baselines["last known label"] = predict_last_label
    baselines[REVERSED_BASELINE_NAME] = predict_reversed_label
    if season := _infer_season(data):

        def predict_seasonal_naive(train: TrainingSet, rows: TrainingSet) -> np.ndarray:
            labels = _find_seasonal_labels(data, rows, *season)
            if (is_missing := np.isnan(labels)).any():
                labels[is_missing] = predict_last_label(train, rows[is_missing])
            return labels

        baselines["seasonal naive"] = predict_seasonal_naive
    return baselines


def _infer_season(data: TrainingData) -> tuple[int, int] | None:
    """Return the period (a day, a week or a year) and its tolerance, in time column units."""
    timeline = data.timeline
    if timeline.keys.time_unit is None:
        return None
    step_count = len(timeline)
    rows_per_step = int(data.step_starts[-1]) / step_count
    # Where assets do not share timestamps, more steps are needed to cover each of them twice.
    window = max(SPACING_STEP_COUNT, int(4 * len(data.assets) / rows_per_step))
    steps = np.arange(max(0, step_count - window), step_count)
    recent = data.panel.sample(data.get_row_indices(steps))
    frame = pl.DataFrame({"time": recent.time, "asset": recent.asset})
    spacing = frame.select(pl.col("time").diff().over("asset").median()).item()
    day = NANOSECONDS["d"] / NANOSECONDS[timeline.keys.time_unit]
    for limit, days in SEASON_DAYS if spacing else ():
        if spacing < limit * day:
            # Half the row spacing absorbs unequal months and daylight saving time.
            return round(days * day), int(spacing / 2)
    return None


def _find_last_labels(data: TrainingData, rows: TrainingSet) -> np.ndarray:
    """Return the latest known label of each row's asset, or NaN."""
    requested = pl.DataFrame({"known_at": rows.time, "asset": rows.asset})
    labels = _read_labels(data, rows)
    matches = requested.join_asof(labels, on="known_at", by="asset", check_sortedness=False)
    return matches["label"].to_numpy(writable=True)


def _find_seasonal_labels(
    data: TrainingData, rows: TrainingSet, period: int, tolerance: int
) -> np.ndarray:
    """Return the asset's label from the fewest whole seasons ago at which it is known, or NaN."""
    times, known_at = data.timeline.times, data.timeline.known_at
    latest_known = times[(known_at.searchsorted(times, "right") - 1).clip(0)]
    season_counts = (-((latest_known + tolerance - times) // period)).clip(1)
    source_times = (times - season_counts * period)[times.searchsorted(rows.time)]
    requested = pl.DataFrame({"time": source_times, "asset": rows.asset, "now": rows.time})
    requested = requested.with_row_index().sort("time")
    earlier = _read_labels(data, rows, int(source_times.min()) - tolerance)
    join = partial(requested.join_asof, on="time", by="asset", check_sortedness=False)
    matches = join(earlier, strategy="nearest", tolerance=tolerance)
    matches = matches.filter(pl.col("known_at") <= pl.col("now"))
    labels = np.full(len(rows), np.nan)
    labels[matches["index"].to_numpy()] = matches["label"].to_numpy()
    return labels


def _read_labels(
    data: TrainingData, rows: TrainingSet, start_time: int | None = None
) -> pl.DataFrame:
    """Return the labels from `start_time`, by default some horizons before `rows`, to their end."""
    timeline = data.timeline
    first, last = timeline.times.searchsorted(rows.time[[0, -1]])
    if start_time is None:
        first -= LOOK_BACK_HORIZONS * (1 + timeline.horizon_steps)
    else:
        first = timeline.times.searchsorted(start_time)
    recent = data.select_trainable_rows(np.arange(max(0, first), last + 1))
    # Even a label with no horizon is unknown while its own row is being predicted.
    known_at = np.maximum(timeline.known_at, timeline.times + 1)
    columns = {"time": recent.time, "asset": recent.asset, "label": recent.target}
    return pl.DataFrame(columns | {"known_at": known_at[timeline.times.searchsorted(recent.time)]})
