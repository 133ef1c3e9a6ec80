"""Charts of a forecasting run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from walkfold.report.plotting import (
    BLUE,
    FONT_SIZE,
    GREY,
    MUTED_COLOR,
    ORANGE,
    TEXT_COLOR,
    Chart,
    add_legend,
    create_subplots,
    escape_label,
    limit_ticks,
    set_axis_labels,
    to_finite_array,
)

CURVE_COLORS = {"actual": GREY, "backtest": BLUE, "forecast": ORANGE}


def plot_series(series: Sequence[Mapping[str, Any]], target_name: str) -> Chart:
    """Plot each series' history, backtests and forecast."""
    chart, all_axes = create_subplots(len(series), height=1.2 if len(series) > 1 else 2.1, top=0.5)
    for axes, curves in zip(all_axes, series, strict=True):
        is_dated = isinstance(curves["times"][0], str)
        times = np.array(curves["times"], "M8[s]" if is_dated else np.int64)
        for name, color in CURVE_COLORS.items():
            values = to_finite_array(curves[name])
            marker = "." if np.isfinite(values).sum() < 30 else ""
            axes.plot(times, values, color=color, lw=1, marker=marker, ms=3, label=name)
        lower, upper = to_finite_array(curves["lower"]), to_finite_array(curves["upper"])
        axes.fill_between(times, lower, upper, color=ORANGE, alpha=0.2, lw=0)
        if is_dated:
            axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        title = escape_label(curves["name"], 56)
        axes.text(0, 1.05, title, transform=axes.transAxes, size=FONT_SIZE, color=TEXT_COLOR)
        set_axis_labels(axes, y=escape_label(target_name, 18))
    add_legend(all_axes[0])
    if legend := all_axes[0].get_legend():
        legend.set_bbox_to_anchor((1, 1.2))  # Above the first title.
    return chart


def plot_horizon_errors(
    horizons: Sequence[int], model_errors: Sequence[float], naive_errors: Sequence[float]
) -> Chart:
    chart, (axes,) = create_subplots()
    marker = "." if len(horizons) < 60 else ""
    axes.plot(
        horizons, naive_errors, color=MUTED_COLOR, lw=1, marker=marker, label="seasonal naive"
    )
    axes.plot(horizons, model_errors, color=BLUE, lw=1.5, marker=marker, label="model")
    axes.set_ylim(bottom=0)
    limit_ticks(axes.xaxis, 7, integer=True)
    set_axis_labels(axes, "steps ahead", "mean absolute error")
    add_legend(axes)
    return chart
