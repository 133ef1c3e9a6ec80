"""Shared chart style and label escaping.

Margins are set in inches rather than by a layout engine, which would draw each chart twice.
"""

import io
import warnings
from collections.abc import Iterable, Sequence
from math import ceil

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1c2430", "#5d6878", "#e3e7ed"
BLUE, ORANGE, GREY, RED = "#2f6fce", "#e07b1a", "#b6bfcc", "#cf3a32"
WIDTH = 5.2
FONT_SIZE = 9.5
CHARACTER_WIDTH = 0.078
ROW_HEIGHT = 0.21
MAX_LABEL_LENGTH = 26


class Chart(Figure):
    """A matplotlib figure that a notebook shows without pyplot."""

    def _repr_svg_(self) -> str:
        # Text stays text, so the viewer's fonts supply any glyph that matplotlib's lack.
        settings = {"svg.fonttype": "none", "svg.hashsalt": "walkfold"}
        with matplotlib.rc_context(settings), warnings.catch_warnings(), io.StringIO() as text:  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            self.savefig(text, format="svg", metadata={"Date": None})
            return text.getvalue()


def escape_label(text: object, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return one truncated line that matplotlib will not parse as mathtext."""
    line = "".join(character if character.isprintable() else " " for character in str(text))
    if len(line) > max_length:
        line = f"{line[: max_length // 2]}…{line[1 - max_length // 2 :]}"
    return line.replace("$", r"\$")


def to_finite_array(values: Iterable[float | None]) -> np.ndarray:
    """Return floats, with NaN for None and infinities."""
    array = np.array(list(values), float)
    return np.where(np.isfinite(array), array, np.nan)


def create_subplots(
    count: int = 1,
    columns: int = 1,
    *,
    height: float = 2.1,
    left: float = 0.8,
    right: float = 0.2,
    top: float = 0.35,
    column_gap: float = 0.75,
) -> tuple[Chart, list[Axes]]:
    """Return a chart of `count` axes, each `height` inches high."""
    columns = min(columns, count)
    row_gap, row_count = 0.55, ceil(count / columns)
    width = (WIDTH - left - right - column_gap * (columns - 1)) / columns
    figure_height = top + row_count * (height + row_gap)
    chart = Chart(figsize=(WIDTH, figure_height), facecolor="white")
    chart.set_layout_engine("none")
    for row, column in (divmod(index, columns) for index in range(count)):
        x, y = (
            left + column * (width + column_gap),
            figure_height - top - height - row * (height + row_gap),
        )
        _apply_style(
            chart.add_axes((x / WIDTH, y / figure_height, width / WIDTH, height / figure_height))
        )
    return chart, chart.axes


def create_row_chart(
    names: Sequence[object], row_height: float = ROW_HEIGHT, top: float = 0.35
) -> tuple[Chart, Axes]:
    """Return axes with a row for each name, the first at the top and at y = 0."""
    labels = [escape_label(name) for name in names]
    left = 0.25 + CHARACTER_WIDTH * max(map(len, labels))
    chart, (axes,) = create_subplots(
        height=max(0.7, row_height * len(labels)), left=left, right=0.3, top=top
    )
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.set_yticks([])
    # Plain text costs a fraction of what a tick does.
    edge = axes.get_yaxis_transform()
    for row, label in enumerate(labels):
        axes.text(
            -0.02,
            row,
            label,
            transform=edge,
            ha="right",
            va="center",
            size=FONT_SIZE,
            color=TEXT_COLOR,
        )
    return chart, axes


def draw_bars(
    axes: Axes,
    rows: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    color: str | np.ndarray,
    name: str | None = None,
) -> None:
    """Draw horizontal bars as one artist. The outline keeps thin bars visible."""
    low, high = rows - 0.3, rows + 0.3
    corners = np.array([(starts, low), (ends, low), (ends, high), (starts, high)])
    shapes = list(corners.transpose(2, 0, 1))
    axes.add_collection(PolyCollection(shapes, color=color, linewidth=0.3, label=name))
    axes.autoscale_view()


def draw_zero_line(axes: Axes, side: str) -> None:
    """Draw a line at 0 if the axis range includes it."""
    low, high = axes.get_xlim() if side == "x" else axes.get_ylim()
    if low < 0 < high:
        (axes.axvline if side == "x" else axes.axhline)(0, color=MUTED_COLOR, lw=0.8, zorder=1)


def set_axis_labels(axes: Axes, x: str = "", y: str = "") -> None:
    """Place axis labels at fixed offsets, which avoids measuring the tick labels."""
    _, _, width, height = axes.bbox.bounds / np.float64(axes.figure.dpi)
    for axis, text, position in (
        (axes.xaxis, x, (0.5, -0.27 / height)),
        (axes.yaxis, y, (-0.56 / width, 0.5)),
    ):
        if text:  # Labeling one axis keeps the label of the other.
            axis.set_label_text(escape_label(text, 70), size=FONT_SIZE, color=MUTED_COLOR)
        axis.set_label_coords(*position)


def add_legend(axes: Axes) -> None:
    """Add a one-line legend above the axes."""
    axes.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=4,
        frameon=False,
        fontsize=FONT_SIZE,
        labelcolor=MUTED_COLOR,
        borderaxespad=0.1,
        handlelength=1.3,
        handletextpad=0.4,
        columnspacing=1,
    )


def limit_ticks(axis: Axis, max_count: int = 4, *, integer: bool = False) -> None:
    if axis.get_scale() == "log":
        low, high = axis.get_view_interval()
        within_decades = (1.0,) if high / low > 60 else (1.0, 3.0)
        axis.set_major_locator(LogLocator(subs=within_decades, numticks=max_count + 1))
        axis.set_minor_locator(NullLocator())
    else:
        axis.set_major_locator(MaxNLocator(max_count, steps=[1, 2, 5, 10], integer=integer))
    axis.set_major_formatter(FuncFormatter(lambda value, _: _format_tick(value)))


def _format_tick(value: float) -> str:
    if value == 0 or 1e-3 <= abs(value) < 1e5:
        return f"{value:.7g}"
    return np.format_float_scientific(value, 6, trim="-", exp_digits=1).replace(".e", "e")


def _apply_style(axes: Axes) -> None:
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    axes.tick_params(
        bottom=False, left=False, pad=1, labelsize=FONT_SIZE - 0.5, labelcolor=MUTED_COLOR
    )
    axes.grid(color=GRID_COLOR)
    axes.set_axisbelow(True)
    axes.set_title("", y=1)  # Fixed, or matplotlib measures the whole plot to place it.
    limit_ticks(axes.xaxis, 5)
    limit_ticks(axes.yaxis)
