"""Charts of a run: scores, folds, assets, features, stage durations and model diagnostics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from walkfold.competitions.side_tables import get_leading_time_column
from walkfold.evaluation.diagnostics import FeatureDiagnostics
from walkfold.evaluation.scores import FALLBACK_BASELINE_NAME, REVERSED_BASELINE_NAME
from walkfold.metrics import Scored
from walkfold.metrics.bootstrap import MIN_HORIZONS_PER_BLOCK
from walkfold.report import plotting
from walkfold.report.plotting import BLUE, GREY, MUTED_COLOR, ORANGE, TEXT_COLOR, Chart
from walkfold.runs import Run
from walkfold.runs.run import BASELINE_COLUMN
from walkfold.runs.storage import build_metric_input, scan_labeled_predictions
from walkfold.splits.timeline import has_calendar
from walkfold_features import Keys
from walkfold_features.windows import NANOSECONDS

PERIOD_COUNT = 36
MIN_PERIOD_STEPS = 10
MAX_FOLDS_SHOWN = 30
MAX_DATE_DAYS = 2_900_000
"""In days from 1970. Dates in Python end with the year 9999."""
MAX_FEATURES_SHOWN = 15
MAX_ASSETS_SHOWN = 25
HISTOGRAM_BINS = 30
Scores = Mapping[str, float | None]
MAX_ANNOTATED_CLASSES = 10


@dataclass(frozen=True)
class Period:
    part: str
    first: int
    last: int
    score: float
    baseline_score: float = np.nan


def score_periods(run: Run) -> list[Period]:
    """Score periods of about equal length, one validation block in memory at a time."""
    blocks = (
        scan_labeled_predictions(run)
        .group_by("part", "block")
        .agg(pl.len(), start=pl.col("time").min())
    )
    sizes = blocks.sort("start").collect(engine="streaming")
    min_steps = max(MIN_PERIOD_STEPS, MIN_HORIZONS_PER_BLOCK * run.metrics.get("horizon_steps", 0))
    periods = []
    for part, block, size, _ in sizes.iter_rows():
        frame = _load_block(run, part, block)
        rows = build_metric_input(frame)
        is_stored = BASELINE_COLUMN in frame
        baseline = (
            frame[BASELINE_COLUMN].to_numpy(writable=True)
            if is_stored
            else np.full(len(rows), np.nan)
        )
        steps = len(rows.step_starts)
        count = max(
            1, min(round(PERIOD_COUNT * size / int(sizes["len"].sum())), steps // min_steps)
        )
        edges = [*rows.step_starts[np.arange(count) * steps // count], len(rows)]
        for start, stop in pairwise(edges):
            subset = rows[start:stop]
            scores = run.metric(subset), run.metric(subset.replace_prediction(baseline[start:stop]))
            periods.append(Period(part, int(subset.time[0]), int(subset.time[-1]), *scores))
    return periods


def load_metric_input(run: Run, part: str, block: int = 0) -> Scored:
    return build_metric_input(_load_block(run, part, block))


def _load_block(run: Run, part: str, block: int) -> pl.DataFrame:
    rows = scan_labeled_predictions(run, part).filter(block=block)
    return rows.drop("part", "block", "asset").collect(engine="streaming")


def plot_folds(folds: Sequence[Mapping[str, Any]], keys: Keys) -> Chart:
    """Plot the time ranges that each fold trains and validates on. The holdout comes last."""
    *tuning, holdout = folds
    shown = [*tuning[:MAX_FOLDS_SHOWN], holdout]
    names = [fold["name"] for fold in shown]
    chart, axes = plotting.create_row_chart(names, max(plotting.ROW_HEIGHT, 2.1 / len(shown)))
    rows = list(enumerate(shown))
    for name, color, side, subset in (
        ("training", GREY, "train", rows),
        ("validation", BLUE, "valid", rows[:-1]),
        ("holdout", ORANGE, "valid", rows[-1:]),
    ):
        row, first, last = np.array([(row, *span) for row, fold in subset for span in fold[side]]).T
        first, last = to_axis_values(first, keys), to_axis_values(last, keys)
        plotting.draw_bars(axes, row, first, last, color, name)
    format_time_axis(axes, keys)
    plotting.add_legend(axes)
    return chart


def plot_score_over_time(periods: Sequence[Period], metric: str, keys: Keys) -> Chart:
    chart, (axes,) = plotting.create_subplots()
    for part, name, color in (("cv", "validation", BLUE), ("holdout", "holdout", ORANGE)):
        subset = [period for period in periods if period.part == part]
        middles = to_axis_values(
            np.array([(period.first + period.last) / 2 for period in subset]), keys
        )
        axes.plot(
            middles, [period.score for period in subset], "o-", color=color, ms=3.5, label=name
        )
    if np.isfinite(scores := [period.baseline_score for period in periods]).any():
        middles = to_axis_values(np.array([(p.first + p.last) / 2 for p in periods]), keys)
        axes.plot(
            middles, scores, ".--", color=MUTED_COLOR, ms=3, lw=0.9, label="baseline", zorder=1.5
        )
    plotting.draw_zero_line(axes, "y")
    plotting.set_axis_labels(axes, y=metric)
    format_time_axis(axes, keys)
    plotting.add_legend(axes)
    return chart


def to_axis_values(times: np.ndarray, keys: Keys) -> np.ndarray:
    """Return days since 1970, as matplotlib counts dates, or values of the leading time column."""
    if has_calendar(keys):
        return times * (NANOSECONDS[str(keys.time_unit)] / NANOSECONDS["d"])
    return times / get_leading_time_column(keys)[1]


def format_time_axis(axes: Axes, keys: Keys) -> None:
    first, last = axes.get_xlim()
    if not has_calendar(keys):
        plotting.set_axis_labels(axes, get_leading_time_column(keys)[0])
    elif first > -MAX_DATE_DAYS / 5 and last < MAX_DATE_DAYS:
        locator = AutoDateLocator("UTC", minticks=3, maxticks=8)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, "UTC"))
        axes.xaxis.get_offset_text().set(size=plotting.FONT_SIZE, color=plotting.MUTED_COLOR)
    else:
        plotting.set_axis_labels(axes, "days from 1970: check data.time_unit")


def plot_score_intervals(metrics: Mapping[str, Any]) -> Chart:
    """Plot the holdout and CV scores with their intervals, beside the baselines."""
    holdout, cv = metrics["holdout"], metrics["cv"]
    others = {"untuned": holdout.get("untuned", {}).get("score"), **holdout["baselines"]}
    for name in {REVERSED_BASELINE_NAME, FALLBACK_BASELINE_NAME} - {holdout["baseline"]["name"]}:
        others.pop(name, None)  # If it loses, it can be an outlier that compresses the axis.
    baselines = {name: score for name, score in others.items() if score is not None}
    chart, axes = plotting.create_row_chart(["holdout", *baselines, "folds"], 0.34, top=0.05)
    for row, entry, color in ((0, holdout, ORANGE), (1 + len(baselines), cv, BLUE)):
        ends = plotting.to_finite_array(entry["interval"])
        axes.plot(ends, [row, row], color=color, lw=7, alpha=0.3, solid_capstyle="butt")
        axes.plot(plotting.to_finite_array([entry["score"]]), [row], "o", color=color, ms=8)
    axes.plot(list(baselines.values()), range(1, 1 + len(baselines)), "o", color=MUTED_COLOR, ms=6)
    plotting.draw_zero_line(axes, "x")
    plotting.set_axis_labels(axes, metrics["metric"]["name"])
    return chart


def plot_asset_scores(
    holdout: Scores, cv: Scores, metric: str, baseline: Scores | None = None
) -> Chart:
    """Plot a row per asset in the order of `holdout`, or histograms for many assets."""
    assets = list({**holdout, **cv})
    sides = [
        (name, color, plotting.to_finite_array(map(scores.get, assets)))
        for name, color, scores in (("validation", BLUE, cv), ("holdout", ORANGE, holdout))
    ]
    if np.isfinite(scores := plotting.to_finite_array(map((baseline or {}).get, assets))).any():
        sides.insert(0, ("baseline", GREY, scores))
    if len(assets) <= MAX_ASSETS_SHOWN:
        chart, axes = plotting.create_row_chart(assets, max(plotting.ROW_HEIGHT, 1.5 / len(assets)))
        axes.set_yticks(range(len(assets)), [])
        for name, color, scores in sides:
            axes.plot(scores, range(len(assets)), "o", color=color, ms=5.5, label=name)
        plotting.set_axis_labels(axes, metric)
    else:
        chart, (axes,) = plotting.create_subplots()
        pooled = np.concatenate([scores for _, _, scores in sides])
        low, high = np.nanmin(pooled), np.nanmax(pooled)
        padding = 1e-3 * max(abs(low), abs(high)) or 1  # The scores may all be alike.
        edges = np.linspace(low - padding, high + padding, HISTOGRAM_BINS + 1)
        for name, color, scores in sides:
            counts, _ = np.histogram(scores, edges)
            axes.stairs(counts, edges, fill=True, color=color, alpha=0.55, label=name)
        plotting.set_axis_labels(axes, metric, "assets")
    plotting.draw_zero_line(axes, "x")
    plotting.add_legend(axes)
    return chart


def plot_feature_importance(features: Sequence[FeatureDiagnostics], metric: str) -> Chart:
    shown = features[:MAX_FEATURES_SHOWN]
    low, high = np.array([feature.interval for feature in shown], float).T
    losses = {feature.name: feature.importance for feature in shown}
    chart, axes = _plot_bars(losses, f"{metric} lost when shuffled", np.where(low > 0, BLUE, GREY))
    axes.hlines(range(len(shown)), low, high, TEXT_COLOR, lw=1)
    plotting.draw_zero_line(axes, "x")
    return chart


def plot_feature_drift(features: Sequence[FeatureDiagnostics]) -> Chart:
    shown = sorted(features, key=lambda feature: -feature.drift)[:MAX_FEATURES_SHOWN]
    chart, axes = _plot_bars({feature.name: feature.drift for feature in shown}, "distance", ORANGE)
    axes.set_xlim(0, min(1, max(0.5, 1.1 * shown[0].drift)))  # So that slight drift looks slight.
    return chart


def plot_adversarial_gains(gains: Scores) -> Chart:
    shown = dict(list(gains.items())[:MAX_FEATURES_SHOWN])
    return _plot_bars(shown, "fraction of the classifier's gain", ORANGE)[0]


def plot_stage_durations(seconds: Mapping[str, float]) -> Chart:
    chart, axes = _plot_bars(seconds, "seconds", GREY)
    axes.set_xlim(left=0)
    return chart


def _plot_bars(lengths: Scores, measure: str, color: str | np.ndarray) -> tuple[Chart, Axes]:
    chart, axes = plotting.create_row_chart(list(lengths), top=0.05)
    rows = np.arange(len(lengths))
    plotting.draw_bars(
        axes, rows, 0 * rows, np.nan_to_num(plotting.to_finite_array(lengths.values())), color
    )
    plotting.set_axis_labels(axes, measure)
    return chart, axes


def learning_curves(curves: Mapping[str, Sequence[float | None]]) -> Chart:
    """Plot `Fitted.training_curves()`. Curves such as train_loss and valid_loss share a plot."""
    measures: dict[str, list[str]] = {}
    for name in curves:
        measures.setdefault(name.removeprefix("train_").removeprefix("valid_"), []).append(name)
    chart, plots = plotting.create_subplots(
        len(measures), height=2.1 if len(measures) == 1 else 1.4
    )
    for axes, (measure, names) in zip(plots, measures.items(), strict=True):
        for name in names:
            values, is_validation = (
                plotting.to_finite_array(curves[name]),
                name.startswith("valid_"),
            )
            side, color = ("validation", ORANGE) if is_validation else ("training", BLUE)
            axes.plot(np.arange(1, len(values) + 1), values, ".-", color=color, ms=4, label=side)
        plotting.limit_ticks(axes.xaxis, 6, integer=True)
        plotting.set_axis_labels(axes, "epoch", measure)
    plotting.add_legend(plots[0])
    return chart


def confusion_matrix(
    actual: np.ndarray, predicted: np.ndarray, names: Sequence[str] | None = None
) -> Chart:
    """Plot row counts, shaded by their fraction of the actual class.

    Classes count from 0. `predicted` holds classes, or probabilities [rows, classes].
    """
    actual, predicted = np.asarray(actual).astype(np.int64), np.asarray(predicted)
    selected = predicted.argmax(axis=1) if predicted.ndim == 2 else predicted.astype(np.int64)
    size = max(len(names or ()), *predicted.shape[1:], actual.max() + 1, selected.max() + 1)
    counts = np.bincount(actual * size + selected, minlength=size * size).reshape(size, size)
    fractions = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))

    chart, (axes,) = plotting.create_subplots(height=2.9, left=1.3, top=0.1)
    edges = (-0.5, size - 0.5, size - 0.5, -0.5)
    axes.imshow(
        fractions, "Blues", vmin=0, vmax=1, aspect="auto", extent=edges, interpolation="none"
    )
    axes.grid(False)
    plotting.set_axis_labels(axes, "predicted class")
    axes.set_ylabel("actual class", size=plotting.FONT_SIZE, color=plotting.MUTED_COLOR)
    axes.yaxis.set_label_coords(-0.28, 0.5)
    if size > MAX_ANNOTATED_CLASSES:
        return chart
    labels = [plotting.escape_label(name, 14) for name in names or range(size)]
    axes.set_yticks(range(len(labels)), labels)
    axes.set_xticks(range(len(labels)), labels, size=min(9, 480 / size / max(map(len, labels))))
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if fractions[row, column] > 0.55 else TEXT_COLOR
        font_size = min(plotting.FONT_SIZE, 60 / size)
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=color, size=font_size)
    return chart
