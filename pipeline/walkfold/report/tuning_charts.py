"""Charts of a search, from records like those of `run.metrics["trials"]`.

A record needs only `params` and `score`. Give the trials of one model kind at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from walkfold.report import plotting
from walkfold.report.plotting import BLUE, GREY, ORANGE, RED, TEXT_COLOR, Chart
from walkfold_features.errors import WalkfoldError

Trials = Sequence[Mapping[str, Any]]

MAX_BEST_TRIALS = 10
MAX_MARGINALS = 8
MAX_PAIRED_PARAMS = 4
LOG_SCALE_SPAN = 15
PRUNED_MARKER_STYLE: dict[str, Any] = {
    "ls": "",
    "marker": "o",
    "mfc": "none",
    "mec": GREY,
    "ms": 4,
    "zorder": 1,
}


def tuning_history(trials: Trials, metric: str = "score", higher_is_better: bool = True) -> Chart:
    """Plot each trial's score in order, and the best so far."""
    table = TrialTable.from_trials(trials, higher_is_better)
    order, is_complete = np.arange(1, len(table.scores) + 1), ~table.pruned
    best = (np.fmax if higher_is_better else np.fmin).accumulate(
        np.where(is_complete, table.scores, np.nan)
    )
    chart, (axes,) = plotting.create_subplots()
    axes.plot(order[is_complete], table.scores[is_complete], "o", color=BLUE, ms=4, label="trial")
    if table.pruned.any():
        axes.plot(
            order[~is_complete],
            table.scores[~is_complete],
            label="stopped early",
            **PRUNED_MARKER_STYLE,
        )
    axes.plot(order, best, color=ORANGE, drawstyle="steps-post", label="best so far")
    plotting.limit_ticks(axes.xaxis, 6, integer=True)
    _Dimension(metric, table.scores).format_axis(axes, "y")
    plotting.set_axis_labels(axes, "trial", metric)
    plotting.add_legend(axes)
    return chart


def marginal_plot(trials: Trials, metric: str = "score", higher_is_better: bool = True) -> Chart:
    """Plot the score against each parameter that varies, with the best trials in red."""
    table = TrialTable.from_trials(trials, higher_is_better)
    dimensions, best = (
        table.select_top_dimensions(MAX_MARGINALS, min_count=1),
        table.compute_best_mask(),
    )
    chart, plots = plotting.create_subplots(
        len(dimensions), 2, height=1.25, column_gap=0.25, top=0.1
    )
    for index, (axes, dimension) in enumerate(zip(plots, dimensions, strict=True)):
        x, y, rest = dimension.values, table.scores, ~table.pruned & ~best
        axes.plot(x[table.pruned], y[table.pruned], **PRUNED_MARKER_STYLE)
        axes.plot(x[rest], y[rest], "o", color=TEXT_COLOR, ms=3.5)
        axes.plot(x[best], y[best], "o", color=RED, ms=4.5)
        dimension.format_axis(axes, "x")
        _Dimension(metric, y).format_axis(axes, "y")
        axes.tick_params(labelleft=index % 2 == 0)
        plotting.set_axis_labels(
            axes, dimension.name, "" if index % 2 else plotting.escape_label(metric, 20)
        )
    return chart


def pairwise_plot(trials: Trials, metric: str = "score", higher_is_better: bool = True) -> Chart:
    """Plot trials by each pair of the most influential parameters. Yellow is the best score."""
    table = TrialTable.from_trials(trials, higher_is_better)
    pairs = list(combinations(table.select_top_dimensions(MAX_PAIRED_PARAMS, min_count=2), 2))
    is_complete = ~table.pruned & ~np.isnan(table.scores)
    scores = table.scores[is_complete]
    norm = (LogNorm if _should_use_log_scale(scores) else Normalize)(scores.min(), scores.max())
    colormap = "viridis" if higher_is_better else "viridis_r"
    chart, plots = plotting.create_subplots(
        len(pairs), 2, height=1.4 if pairs[1:] else 2.4, top=0.75
    )
    for axes, (x, y) in zip(plots, pairs, strict=True):
        axes.plot(x.values[~is_complete], y.values[~is_complete], **PRUNED_MARKER_STYLE)
        points = axes.scatter(
            x.values[is_complete], y.values[is_complete], 26, scores, cmap=colormap, norm=norm
        )
        x.format_axis(axes, "x")
        y.format_axis(axes, "y")
        plotting.set_axis_labels(axes, x.name, y.name)
    height = chart.get_figheight()
    colorbar_axes = chart.add_axes((0.3, 1 - 0.36 / height, 0.5, 0.1 / height))
    chart.colorbar(points, colorbar_axes, orientation="horizontal").outline.set_visible(False)
    colorbar_axes.set_title(
        plotting.escape_label(metric),
        size=plotting.FONT_SIZE,
        color=plotting.MUTED_COLOR,
        y=1,
        pad=4,
    )
    colorbar_axes.tick_params(labelsize=plotting.FONT_SIZE - 0.5, colors=plotting.MUTED_COLOR)
    plotting.limit_ticks(colorbar_axes.xaxis, 3)
    return chart


@dataclass(frozen=True)
class _Dimension:
    name: str
    values: np.ndarray
    choices: tuple[str, ...] = ()
    """The categories of a non-numeric parameter, which `values` indexes."""

    @classmethod
    def from_values(cls, name: str, values: list[Any]) -> _Dimension:
        if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
            return cls(name, plotting.to_finite_array(values))
        choices, codes = np.unique([str(value) for value in values], return_inverse=True)
        return cls(name, codes, tuple(choices))

    def format_axis(self, axes: Axes, side: str) -> None:
        axis = axes.xaxis if side == "x" else axes.yaxis
        if self.choices:
            axis.set_ticks(
                range(len(self.choices)), [plotting.escape_label(c, 8) for c in self.choices]
            )
            axes.set(**{f"{side}lim": (-0.5, len(self.choices) - 0.5)})
            return
        if _should_use_log_scale(self.values):
            axes.set(**{f"{side}scale": "log"})
        axes.autoscale_view()
        plotting.limit_ticks(axis, integer=bool((self.values % 1 == 0).all()))


@dataclass(frozen=True)
class TrialTable:
    scores: np.ndarray
    objectives: np.ndarray
    """Higher is better, and -inf for a trial that cannot be compared."""
    pruned: np.ndarray
    dimensions: list[_Dimension]
    """The parameters that vary."""

    @classmethod
    def from_trials(cls, trials: Trials, higher_is_better: bool) -> TrialTable:
        trials = filter_search_trials(trials)
        scores = plotting.to_finite_array(trial["score"] for trial in trials)
        pruned = np.array([trial.get("state") == "pruned" for trial in trials], bool)
        objectives = np.where(
            pruned | np.isnan(scores), -np.inf, scores * (2 * higher_is_better - 1)
        )
        if not np.isfinite(objectives).any():
            raise WalkfoldError("A chart of a search needs a complete trial. Run more trials.")
        names = dict.fromkeys(name for trial in trials for name in trial["params"])
        dimensions = [
            _Dimension.from_values(n, [trial["params"].get(n) for trial in trials]) for n in names
        ]
        return cls(
            scores,
            objectives,
            pruned,
            [dimension for dimension in dimensions if np.ptp(dimension.values)],
        )

    def compute_best_mask(self) -> np.ndarray:
        count = np.clip(np.isfinite(self.objectives).sum() // 3, 1, MAX_BEST_TRIALS)
        return (-self.objectives).argsort(kind="stable").argsort() < count

    def select_top_dimensions(self, max_count: int, min_count: int) -> list[_Dimension]:
        """Return the parameters that vary least among the best trials, in their given order."""
        if len(self.dimensions) < min_count:
            raise WalkfoldError(
                f"This chart needs {min_count} or more parameters that vary, but the trials vary "
                f"{len(self.dimensions)}. Search over more."
            )
        best = self.compute_best_mask()
        ranks = [
            np.sort(dimension.values).searchsorted(dimension.values)
            for dimension in self.dimensions
        ]
        spreads = [rank[best].std() / rank.std() for rank in ranks]
        return [self.dimensions[i] for i in sorted(np.argsort(spreads, kind="stable")[:max_count])]


def filter_search_trials(trials: Trials) -> Trials:
    """Drop the finalists' reruns, whose scores come from other rows."""
    return [trial for trial in trials if trial.get("fidelity") != "final"]


def _should_use_log_scale(values: np.ndarray) -> bool:
    """Return whether `values` are positive, span a wide range and are skewed to the right."""
    low, middle, high = np.nanquantile(values, [0, 0.5, 1])
    return bool(0 < low * LOG_SCALE_SPAN <= high and middle < high / 3)
