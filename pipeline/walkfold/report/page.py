"""Builds report.html, one file with no script and no network access, from a stored run."""

from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from walkfold.core.target import Target
from walkfold.evaluation.diagnostics import Diagnostics
from walkfold.forecasting.diagnostics import load_forecast_diagnostics
from walkfold.ingest.summary import Summary
from walkfold.report import run_charts
from walkfold.report.forecast_charts import plot_horizon_errors, plot_series
from walkfold.report.plotting import Chart
from walkfold.report.portfolio_charts import compute_portfolio, plot_portfolio
from walkfold.report.run_charts import (
    confusion_matrix,
    learning_curves,
    load_metric_input,
    score_periods,
)
from walkfold.report.tuning_charts import (
    TrialTable,
    filter_search_trials,
    marginal_plot,
    pairwise_plot,
    tuning_history,
)
from walkfold.runs import Run
from walkfold.runs.formatting import format_score, has_holdout_leakage, summarize_holdout
from walkfold.runs.keys import unpack_assets
from walkfold.training.metric_traits import is_position_metric
from walkfold_features import Keys
from walkfold_features.serialization.files import write_text

Scores = dict[str, float | None]
MIN_TRIALS_FOR_PARAM_PLOTS = 8
REPORT_FILE = "report.html"
MAX_TABLE_ROWS = 5000


def load_asset_scores(run: Run) -> tuple[Scores, Scores]:
    """Return per-asset holdout scores, best first, and CV scores if they use the same metric."""
    metric, holdout, cv = (run.metrics[key] for key in ("metric", "holdout", "cv"))
    # A cross-sectional metric is undefined for one asset, so a correlation replaces it.
    sign = 1 if holdout["asset_metric"] == metric["name"] and not metric["higher_is_better"] else -1
    pairs = holdout["assets"].items()
    ranked = dict(sorted(pairs, key=lambda pair: inf if pair[1] is None else sign * pair[1]))
    cv_scores = cv["assets"] if cv["asset_metric"] == holdout["asset_metric"] else {}
    return _rename_assets(ranked, run), _rename_assets(cv_scores, run)


def _rename_assets(scores: Scores, run: Run) -> Scores:
    if run.is_forecast or len(run.keys.asset_columns) < 2:
        return scores
    packed = run.stored_predictions().collect_schema()["asset"]
    parts = unpack_assets(pl.Series(list(scores), dtype=pl.String).cast(packed), run.keys)
    names = (", ".join(map(str, row)) for row in zip(*parts, strict=True))
    return dict(zip(names, scores.values(), strict=True))


@dataclass(frozen=True)
class Card:
    name: str
    section: str
    title: str
    caption: str
    chart: Chart


def charts(run: Run | str | PathLike[str]) -> dict[str, Chart]:
    """Return every chart of a run's report by name, as matplotlib figures."""
    run = Run.load(run)
    return {card.name: card.chart for card in build_cards(run, Diagnostics.load(run.folder))}


def build_cards(run: Run, diagnostics: Diagnostics) -> Iterator[Card]:
    caption = "Bands are 95% intervals. Grey dots are baselines on the holdout."
    yield Card("scores", "Verdict", "Scores", caption, run_charts.plot_score_intervals(run.metrics))
    yield from _build_forecast_cards(run) if run.is_forecast else _build_validation_cards(run)
    yield from _build_feature_cards(run, diagnostics)
    yield from _build_tuning_cards(run)
    for model, curves in diagnostics.curves.items():
        caption = "In the last fold. Validation here is the tail of its training rows."
        chart = learning_curves(curves)
        yield Card(f"{model} learning", "Model", f"Learning curves: {model}", caption, chart)
    if not run.is_forecast and run.experiment.target.class_count:
        rows = load_metric_input(run, "holdout")
        chart = confusion_matrix(
            rows.target, rows.prediction, _format_class_names(run.experiment.target)
        )
        caption = "Holdout rows by their likeliest class, shaded by share of the actual class."
        yield Card("confusion", "Model", "Confusion matrix", caption, chart)
    chart = run_charts.plot_stage_durations(run.metrics["seconds"])
    yield Card("stages", "Run", "Time per stage", "Up to the writing of this report.", chart)


def _build_validation_cards(run: Run) -> Iterator[Card]:
    metrics, keys = run.metrics, run.keys
    caption = "Training rows whose labels reach into a validation block are left out."
    if len(metrics["folds"]) > run_charts.MAX_FOLDS_SHOWN + 1:
        caption += f" The first {run_charts.MAX_FOLDS_SHOWN} folds are shown."
    chart = run_charts.plot_folds(metrics["folds"], keys)
    yield Card("folds", "Validation", "Folds", caption, chart)

    periods, baseline_name = score_periods(run), metrics["holdout"]["baseline"]["name"]
    if not np.isnan([period.score for period in periods]).all():
        caption = "Each dot scores one period. A model worth keeping holds up in most of them."
        if np.isfinite([period.baseline_score for period in periods]).any():
            caption += f" The baseline is the best on the holdout ({baseline_name})."
        chart = run_charts.plot_score_over_time(periods, run.metric.name, keys)
        yield Card("time", "Validation", "Score over time", caption, chart)

    if (portfolio := compute_portfolio(run)) is not None:
        caption, exposure_name = "Each prediction is held as a position.", "position"
        if not is_position_metric(run.metric):
            caption = "Long-short, weighted by rank: gross exposure 1, net exposure 0."
            exposure_name = "turnover"
        caption += " Labels count as returns, before costs."
        chart = plot_portfolio(portfolio, exposure_name, keys)
        yield Card("equity", "Validation", "Equity curve and exposure", caption, chart)

    holdout, cv_scores = load_asset_scores(run)
    if len(holdout) > 1 and any(score is not None for score in holdout.values()):
        caption = "One asset's score is far noisier than the whole market's."
        baseline = _rename_assets(metrics["holdout"]["baseline"].get("assets", {}), run)
        if any(score is not None for score in baseline.values()):
            caption += f" The baseline ({baseline_name}) is scored on the holdout."
        metric_name = metrics["holdout"]["asset_metric"]
        chart = run_charts.plot_asset_scores(holdout, cv_scores, metric_name, baseline)
        yield Card("assets", "Assets", "Score per asset", caption, chart)


def _build_forecast_cards(run: Run) -> Iterator[Card]:
    stored = load_forecast_diagnostics(run.folder)
    for name, caption in (
        ("largest", "By their total over the backtests, which are the folds and the holdout."),
        ("worst", "Where the model falls furthest short of its usual gain over seasonal naive."),
    ):
        if stored[name]:
            chart = plot_series(stored[name], stored["target"])
            yield Card(name, "Forecasts", f"The {name} series", caption, chart)

    keys = Keys("time", time_unit="s" if stored["is_dated"] else None)
    caption = "Each backtest repeats the test's horizon from an earlier origin."
    chart = run_charts.plot_folds(run.metrics["folds"], keys)
    yield Card("folds", "Validation", "Folds", caption, chart)
    chart = plot_horizon_errors(stored["horizons"], stored["model_errors"], stored["naive_errors"])
    yield Card("horizons", "Validation", "Error by horizon", "Over all backtests.", chart)

    holdout, cv_scores = load_asset_scores(run)
    if len(holdout) > 1 and any(score is not None for score in holdout.values()):
        caption = "One series' score is far noisier than the overall score."
        chart = run_charts.plot_asset_scores(holdout, cv_scores, run.metric.name)
        yield Card("assets", "Assets", "Score per series", caption, chart)


def _build_feature_cards(run: Run, diagnostics: Diagnostics) -> Iterator[Card]:
    features, shown_count = diagnostics.features, run_charts.MAX_FEATURES_SHOWN
    truncation_note = (
        f" The top {shown_count} of {len(features):,} are shown."
        if len(features) > shown_count
        else ""
    )
    if any(feature.importance is not None for feature in features):
        caption = (
            "On a sample of the validation folds, with 95% intervals. Grey may be luck. "
            f"Correlated features can all show zero importance.{truncation_note}"
        )
        chart = run_charts.plot_feature_importance(features, run.metric.name)
        yield Card("importance", "Features", "Feature importance", caption, chart)
    if features:
        caption = (
            "How far each feature's distribution moved (Kolmogorov-Smirnov, or total "
            "variation for categories): "
            f"0 is alike, 1 is no overlap.{truncation_note}"
        )
        chart = run_charts.plot_feature_drift(features)
        yield Card("drift", "Features", "Drift from training to holdout", caption, chart)
    if (adversarial := diagnostics.adversarial) and adversarial.gains:
        title = f"Adversarial validation: AUC {adversarial.auc:.2f}"
        caption = (
            "A classifier tells holdout rows from training rows by these features. At an AUC of "
            "0.5 it cannot. Near 1, models extrapolate in the leading features."
        )
        chart = run_charts.plot_adversarial_gains(adversarial.gains)
        yield Card("adversarial", "Features", title, caption, chart)


def _build_tuning_cards(run: Run) -> Iterator[Card]:
    trials = filter_search_trials(run.metrics["trials"])
    scoring = (run.metric.name, run.metric.higher_is_better)
    for model in dict.fromkeys(trial["model"] for trial in trials):
        model_trials = [trial for trial in trials if trial["model"] == model]
        if len(model_trials) < 2 or all(trial["state"] != "complete" for trial in model_trials):
            continue
        caption = "Scores on the folds. A trial that stopped early was scored on fewer of them."
        chart = tuning_history(model_trials, *scoring)
        yield Card(f"{model} history", "Tuning", f"History: {model}", caption, chart)
        if len(model_trials) < MIN_TRIALS_FOR_PARAM_PLOTS:
            continue
        dimension_count = len(
            TrialTable.from_trials(model_trials, run.metric.higher_is_better).dimensions
        )
        if dimension_count >= 2:
            caption = "The parameters on which the best trials agree most. Yellow is best."
            chart = pairwise_plot(model_trials, *scoring)
            yield Card(f"{model} pairs", "Tuning", f"Pairs of parameters: {model}", caption, chart)
        if dimension_count >= 1:
            caption = "The best trials are red. If they crowd an edge, widen that range."
            chart = marginal_plot(model_trials, *scoring)
            yield Card(f"{model} marginals", "Tuning", f"Each parameter: {model}", caption, chart)


def _format_class_names(target: Target) -> list[str] | None:
    if not target.bins:
        return None
    inner_names = [f"{low:g} to {high:g}" for low, high in pairwise(target.bins)]
    return [f"< {target.bins[0]:g}", *inner_names, f"≥ {target.bins[-1]:g}"]


def write_report(run: Run | str | PathLike[str]) -> Path:
    """Write the report into the run directory, from the files stored there."""
    run = Run.load(run)
    diagnostics = Diagnostics.load(run.folder)
    assets, earlier_assets = load_asset_scores(run)
    page = _load_template().render(
        name=run.name,
        is_blend=run.is_blend,
        metrics=run.metrics,
        verdict=summarize_holdout(run.metrics),
        holdout_was_seen=has_holdout_leakage(run.metrics),
        cards=list(build_cards(run, diagnostics)),
        assets=list(assets.items()),
        earlier_assets=earlier_assets,
        features=diagnostics.features,
        data=str(run.metrics.get("description") or Summary.from_dict(run.metrics["data"])),
        is_forecast=run.is_forecast,
        most_rows=MAX_TABLE_ROWS,
    )
    write_text(run.folder / REPORT_FILE, page)
    return run.folder / REPORT_FILE


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader("walkfold.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": format_score,
        "setting": _format_setting,
        "embedded": _encode_data_uri,
    }
    return environment.get_template(REPORT_FILE)


def _format_setting(value: Any) -> str:
    return format_score(value) if isinstance(value, float) else str(value)


def _encode_data_uri(chart: Chart) -> str:
    """Return `chart` as an image source, which isolates its text from the page."""
    return f"data:image/svg+xml;base64,{b64encode(chart._repr_svg_().encode()).decode()}"
