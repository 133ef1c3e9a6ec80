"""Computes the feature matrix of forecast rows by streaming the grid through the engine."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from walkfold.core.jit import jit
from walkfold.forecasting.lookups import (
    HORIZON_COLUMN,
    Alignment,
    Lookup,
    get_column_names,
    is_known_in_advance,
    split_expressions,
)
from walkfold.forecasting.panel import ForecastPanel, ForecastRows
from walkfold_features import Expr, FeatureSet
from walkfold_features.expr.node import walk_graph
from walkfold_features.ops.pointwise import CATEGORY_COLUMN, COLUMN

TIME_COLUMN, SERIES_COLUMN = "__time", "__series"
BLOCK_CELL_COUNT = 1 << 21


class FeatureReader:
    """Features of `rows`, which become available as `advance` passes their origins.

    `panel.target` is read no further than that, so a caller may write forecasts into it.
    """

    def __init__(
        self, panel: ForecastPanel, expressions: Mapping[str, Expr], rows: ForecastRows
    ) -> None:
        row_expressions, lookups = split_expressions(expressions, panel)
        self._row_features = FeatureSet(row_expressions, TIME_COLUMN).stream()
        self._columns = {name: np.full(len(rows), np.nan, np.float32) for name in lookups}
        self._columns[HORIZON_COLUMN] = rows.horizons.astype(np.float32)
        self._computed_row_count = 0

        # Calendar features, for example, are equal for all series and are computed for one.
        groups: dict[tuple[bool, bool], dict[str, Lookup]] = defaultdict(dict)
        for name, lookup in lookups.items():
            is_known = is_known_in_advance(lookup.expression, panel)
            groups[is_known, _varies_by_series(lookup.expression, panel)][name] = lookup
        self._past_streams: list[_LookupStream] = []
        for (is_known, varies_by_series), group in groups.items():
            width = panel.series_count if varies_by_series else 1
            stream = _LookupStream(panel, group, rows, width, self._columns)
            if is_known:
                stream.advance(len(panel.times))
            else:
                self._past_streams.append(stream)

    def advance(self, stop_step: int) -> None:
        """Observe the target and the past-only covariates before `stop_step`."""
        for stream in self._past_streams:
            stream.advance(stop_step)
        # The state of a wide panel takes gigabytes, so it is released before the matrix is built.
        self._past_streams = [stream for stream in self._past_streams if not stream.is_finished]

    def compute_matrix(self, indices: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Return float32 `[rows, features]`."""
        columns = {name: values[indices] for name, values in self._columns.items()}
        first_row = self._computed_row_count
        self._computed_row_count += len(columns[HORIZON_COLUMN])
        row_numbers = np.arange(first_row, self._computed_row_count)
        return self._row_features.update(columns | {TIME_COLUMN: row_numbers})


class _GridStream:
    """Evaluates expressions on consecutive steps of the first `width` series."""

    def __init__(self, panel: ForecastPanel, expressions: list[Expr], width: int) -> None:
        self._panel, self._width = panel, width
        self._computed = {
            e.digest: e for e in expressions if e.operator not in (COLUMN, CATEGORY_COLUMN)
        }
        self._plain = {
            e.digest: e.arguments["name"] for e in expressions if e.digest not in self._computed
        }
        time_unit = "s" if panel.times.dtype.kind == "M" else None
        keys = (TIME_COLUMN, SERIES_COLUMN, time_unit)
        self._stream = FeatureSet(self._computed, *keys).stream() if self._computed else None

    def evaluate(self, steps: slice) -> dict[str, np.ndarray]:
        """Return a `[steps, width]` array for each expression's digest."""
        grids = {digest: self._get_grid(name)[steps] for digest, name in self._plain.items()}
        if self._stream:
            times = self._panel.times[steps].astype(np.int64)
            names = self._stream.features.columns
            frame = {name: self._get_grid(name)[steps].ravel() for name in names}
            frame[TIME_COLUMN] = np.repeat(times, self._width)
            frame[SERIES_COLUMN] = np.tile(np.arange(self._width), len(times))
            values = self._stream.update(frame).reshape(len(times), self._width, -1)
            grids |= zip(self._computed, np.moveaxis(values, 2, 0), strict=True)
        return grids

    def _get_grid(self, name: str) -> np.ndarray:
        return np.broadcast_to(_get_values(self._panel, name), self._panel.target.shape)[
            :, : self._width
        ]


class _LookupStream:
    """Copies the grid values that `lookups` select into `columns`, a block of steps at a time."""

    def __init__(
        self,
        panel: ForecastPanel,
        lookups: Mapping[str, Lookup],
        rows: ForecastRows,
        width: int,
        columns: Mapping[str, np.ndarray],
    ) -> None:
        self._grid = _GridStream(panel, [each.expression for each in lookups.values()], width)
        self._block_length = max(1, BLOCK_CELL_COUNT // width)
        self._next_step, self._stop_step = panel.first_step, 0
        self._selections = []
        groups: dict[Alignment, dict[str, Expr]] = defaultdict(dict)
        for name, lookup in lookups.items():
            groups[lookup.alignment][name] = lookup.expression
        for alignment, group in groups.items():
            steps = _select_steps(alignment, next(iter(group.values())), panel, rows)
            order = np.argsort(steps, kind="stable").astype(np.int32)
            step_starts = steps[order].searchsorted(np.arange(len(panel.times) + 1))
            cells = steps[order].astype(np.int32), (rows.series[order] % width).astype(np.int32)
            outputs = [(each.digest, columns[name]) for name, each in group.items()]
            self._selections.append((order, step_starts, cells, outputs))
            self._stop_step = max(self._stop_step, int(steps.max()) + 1)

    @property
    def is_finished(self) -> bool:
        return self._next_step >= self._stop_step

    def advance(self, stop_step: int) -> None:
        while (start := self._next_step) < min(stop_step, self._stop_step):
            stop = self._next_step = min(start + self._block_length, stop_step)
            grids = self._grid.evaluate(slice(start, stop))
            for order, step_starts, (steps, series), outputs in self._selections:
                selected = slice(step_starts[start], step_starts[stop])
                cells = steps[selected] - start, series[selected]
                for digest, column in outputs:
                    _copy_cells(grids[digest], *cells, column, order[selected])


def _select_steps(
    alignment: Alignment, expression: Expr, panel: ForecastPanel, rows: ForecastRows
) -> np.ndarray:
    """Return the step to look up for each row. One outside the grid gives a missing value."""
    match alignment.anchor:
        case "target":
            steps = rows.steps
        case "origin":
            steps = rows.origins
        case "season":
            steps = rows.origins - (rows.origins - rows.steps) % alignment.season_length
        case "keys":
            keys = [_evaluate_key(key, panel) for key in expression.by]
            stacked = np.stack(np.broadcast_arrays(*keys), axis=2)
            series = rows.series % stacked.shape[1]
            steps = _find_matching_steps(stacked, rows.steps, series, rows.origins)
    return steps + alignment.offset


def _evaluate_key(key: Expr, panel: ForecastPanel) -> np.ndarray:
    width = panel.series_count if _varies_by_series(key, panel) else 1
    return _GridStream(panel, [key], width).evaluate(slice(None))[key.digest]


def _get_values(panel: ForecastPanel, name: str) -> np.ndarray:
    return panel.target if name == panel.target_name else panel.covariates[name].values


def _varies_by_series(expression: Expr, panel: ForecastPanel) -> bool:
    return any(node.operator.scope == "section" for node in walk_graph([expression])) or any(
        _get_values(panel, name).shape[1] > 1 for name in get_column_names(expression)
    )


@jit
def _copy_cells(
    grid: np.ndarray, steps: np.ndarray, series: np.ndarray, column: np.ndarray, rows: np.ndarray
) -> None:
    for index in range(len(rows)):
        column[rows[index]] = grid[steps[index], series[index]]


@jit
def _find_matching_steps(
    keys: np.ndarray, steps: np.ndarray, series: np.ndarray, origins: np.ndarray
) -> np.ndarray:
    """Return the latest step up to each origin whose `keys` equal the target step's, or -1."""
    matches = origins.copy()
    for row in range(len(steps)):
        column, key = series[row], 0
        for value in keys[steps[row], column]:
            if np.isnan(value):
                matches[row] = -1
        while key < keys.shape[2] and matches[row] >= 0:
            if keys[matches[row], column, key] == keys[steps[row], column, key]:
                key += 1
            else:
                matches[row], key = matches[row] - 1, 0
    return matches
