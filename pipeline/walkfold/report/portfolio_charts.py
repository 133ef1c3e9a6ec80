"""The equity curve and the exposure of the portfolio that a run's predictions imply."""

import numpy as np
import polars as pl

from walkfold.report import plotting
from walkfold.report.plotting import BLUE, MUTED_COLOR, ORANGE, Chart
from walkfold.report.run_charts import format_time_axis, to_axis_values
from walkfold.runs import Run
from walkfold.runs.run import BASELINE_COLUMN
from walkfold.runs.storage import scan_labeled_predictions
from walkfold.training.metric_traits import is_position_metric
from walkfold_features import Keys

MAX_POINTS = 500
MAX_ROWS = 5_000_000
"""Beyond this, only the holdout is drawn, since a long-short portfolio ranks every step."""


def compute_portfolio(run: Run) -> pl.DataFrame | None:
    """Return `time`, `part`, `exposure` and each step's returns, if the metric implies a portfolio.

    Positions are held as predicted. A long-short portfolio is weighted by centered rank with a
    gross exposure of 1, and its `exposure` is the part of that which differs from the last step.
    """
    metric, holdout = run.metric, run.metrics["holdout"]
    is_long_short = metric.higher_is_better and not (metric.pooled or metric.for_classes)
    # A metric that is undefined for each single asset compares the assets of a step.
    is_long_short &= holdout["asset_metric"] != metric.name and len(holdout["assets"]) > 1
    if not (is_position_metric(metric) or is_long_short):
        return None
    rows = scan_labeled_predictions(
        run, "holdout" if run.metrics["cv"]["rows"] > MAX_ROWS else None
    )
    columns = [name for name in ("prediction", BASELINE_COLUMN) if name in rows.collect_schema()]
    weights, exposure = pl.col(columns).fill_nan(None), pl.col("prediction")
    rows = rows.with_columns(weights)
    if not is_position_metric(metric):
        centered = pl.col(columns).rank() - (pl.col(columns).count() + 1) / 2
        rows = rows.with_columns((centered / centered.abs().sum()).fill_nan(0).over("time"))
        exposure = (exposure - exposure.shift().over("asset").fill_null(0)).abs()
    steps = rows.with_columns(exposure=exposure).group_by("time", "part")
    returns = [(pl.col(name) * pl.col("target")).sum() for name in columns]
    return steps.agg(*returns, pl.col("exposure").sum()).sort("time").collect()


def plot_portfolio(steps: pl.DataFrame, exposure_name: str, keys: Keys) -> Chart:
    """Plot `compute_portfolio`, with the mean exposure of the steps in each point."""
    chart, (equity_axes, exposure_axes) = plotting.create_subplots(2, height=1.35)
    returns = pl.exclude("time", "part", "exposure", "point")
    point = pl.int_range(pl.len()) * MAX_POINTS // pl.len()
    points = (
        steps.with_columns(returns.cum_sum(), point=point)
        .group_by("part", "point", maintain_order=True)
        .agg(pl.col("time").last(), returns.last(), pl.col("exposure").mean())
    )
    times = to_axis_values(points["time"].to_numpy(), keys)
    if BASELINE_COLUMN in points:
        equity_axes.plot(times, points[BASELINE_COLUMN], color=MUTED_COLOR, lw=1, label="baseline")
    for part, name, color in (("cv", "validation", BLUE), ("holdout", "holdout", ORANGE)):
        mask = np.asarray(points["part"] == part)
        equity_axes.plot(times[mask], points["prediction"].filter(mask), color=color, label=name)
        exposure_axes.plot(times[mask], points["exposure"].filter(mask), color=color, lw=0.8)
    for axes, label in ((equity_axes, "sum of returns"), (exposure_axes, exposure_name)):
        plotting.set_axis_labels(axes, y=label)
        format_time_axis(axes, keys)
    plotting.add_legend(equity_axes)
    return chart
