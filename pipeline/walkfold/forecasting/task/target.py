"""Puts the target on the grid, and locates the requested cells in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from walkfold.config.read_options import format_read_option
from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.task.frames import count_distinct
from walkfold.forecasting.task.joins import AxisMatch, get_cell_codes, scatter_values
from walkfold.forecasting.task.keys import TaskKeys
from walkfold.forecasting.task.requests import HORIZON, list_series
from walkfold.forecasting.task.tables import TIME, Table
from walkfold.forecasting.task.task_tables import TaskTables
from walkfold.forecasting.task.time_grid import TimeGrid, build_time_grid
from walkfold.ingest import Reading
from walkfold_features import WalkfoldError

MIN_ABSENT_FRACTION = 0.05
MAX_CELL_COUNT = 2_000_000_000


@dataclass(frozen=True)
class TargetGrid:
    grid: TimeGrid
    series: pl.DataFrame
    """The keys of each series, sorted."""
    values: np.ndarray
    absent_rows: Literal["missing", "zero"]
    test_cells: tuple[np.ndarray, np.ndarray]
    """The steps and series indices of the requested cells that have no target."""
    observed_values: np.ndarray
    """The target of the other requested cells."""
    request_steps: np.ndarray
    request_indices: np.ndarray
    """For each request, its index in `test_cells` followed by `observed_values`."""


def build_target_grid(
    tables: TaskTables, keys: TaskKeys, cells: pl.DataFrame, config: ForecastConfig
) -> TargetGrid:
    """`cells` holds the series keys of each request, with `TIME` or `HORIZON`."""
    train = _drop_duplicates(tables.train, keys.series_keys, tables.reading)
    series = list_series([train.rows, cells], keys.series_keys)
    grid = _build_grid(tables, cells, max(series.height, 1), config)
    values = _scatter_target(train, keys.target_name, grid, series)
    series_indices = AxisMatch.from_columns(cells, series, series.columns).row_codes
    if TIME in cells.columns:
        steps = grid.find_steps(cells[TIME].to_numpy())
    else:
        # Undated series have no common clock, so each continues from its own end.
        last_steps = _find_last_observed_steps(values)
        origins = (
            grid.find_steps(train.times.max()) if grid.is_dated else last_steps[series_indices]
        )
        steps = origins + cells[HORIZON].to_numpy()
    flat_cells = np.ravel_multi_index((steps, series_indices), values.shape)
    is_observed = ~np.isnan(values.ravel()[flat_cells])
    if is_observed.all():
        raise WalkfoldError(
            f"The training data already holds {keys.target_name!r} for every row to forecast. "
            "Check forecast.test, forecast.tables and forecast.time."
        )
    if np.isnan(values).all(axis=0)[series_indices].all():
        example = series.row(int(series_indices[0]), named=True)
        raise WalkfoldError(
            f"No series to forecast has a history, such as {example}. "
            "Check forecast.series, and the spelling of those columns in each file."
        )
    distinct, indices = np.unique(flat_cells + is_observed * values.size, return_inverse=True)
    test_steps, test_series = np.divmod(distinct[distinct < values.size], values.shape[1])
    observed_values = values.ravel()[distinct[len(test_steps) :] - values.size]
    test_cells, absent_rows = (test_steps, test_series), config.absent_rows
    absent_rows = absent_rows or ("zero" if _has_omitted_zeros(values, *test_cells) else "missing")
    if absent_rows == "zero":
        values[_find_absent_cells(values, *test_cells)] = 0
    return TargetGrid(
        grid, series, values, absent_rows, test_cells, observed_values, steps, indices
    )


def _drop_duplicates(train: Table, keys: Sequence[str], reading: Reading) -> Table:
    """Drop exact repeats of a row, or all but one per key if `reading` chooses one."""
    rows = train.rows
    if train.period_labels or count_distinct(rows, [*keys, TIME]) == rows.height:
        return train
    if reading.duplicates == "refuse":
        return replace(train, rows=rows.unique(maintain_order=True))
    return replace(
        train, rows=rows.unique([*keys, TIME], keep=reading.duplicates, maintain_order=True)
    )


def _build_grid(
    tables: TaskTables, cells: pl.DataFrame, series_count: int, config: ForecastConfig
) -> TimeGrid:
    times, extra_step_count = np.unique(tables.train.times), 0
    if TIME in cells.columns:
        times = np.union1d(times, cells[TIME].unique())
    else:
        extra_step_count = int(cells[HORIZON].to_numpy().max())
    grid = build_time_grid(times, tables.time_format.is_dated, config.frequency, extra_step_count)
    if len(grid.times) * series_count > MAX_CELL_COUNT:
        raise WalkfoldError(
            f"{series_count:,} series of {len(grid.times):,} steps exceed the limit of "
            f"{MAX_CELL_COUNT:,} values. Check forecast.series and forecast.frequency, or use "
            "a shorter history."
        )
    return grid


def _scatter_target(train: Table, name: str, grid: TimeGrid, series: pl.DataFrame) -> np.ndarray:
    time = AxisMatch.from_steps(grid.find_steps(train.times), grid)
    match = AxisMatch.from_columns(train.rows, series, series.columns)
    if train.period_values is None:
        values, cells = train.rows[name].to_numpy(), get_cell_codes(time, match)
    else:
        values, cells = train.period_values, pl.Series(match.row_codes)
    if cells.n_unique() < len(cells):
        row = train.rows.row(int(cells.is_duplicated().arg_true()[0]), named=True)
        example = {key: row[key] for key in series.columns}
        if TIME in row:
            example["time"] = str(grid.get_labels(grid.find_steps(np.array([row[TIME]])))[0])
        raise WalkfoldError(
            f"A series has one row per step of {grid.frequency}, but {train.name!r} has several "
            f"for {example}. Set forecast.series or forecast.frequency, or keep one row with "
            f"{format_read_option('duplicates', 'first', 'last')}."
        )
    target = scatter_values(values, time, match)
    target[np.isinf(target)] = np.nan
    if np.isnan(target).all():
        raise WalkfoldError(f"The target {name!r} has no values. Set forecast.target.")
    return target


def _find_last_observed_steps(target: np.ndarray) -> np.ndarray:
    """Return each series' last step with a target, or the last of all series if it has none."""
    is_observed = ~np.isnan(target)
    last_steps = len(target) - 1 - is_observed[::-1].argmax(axis=0)
    has_any = is_observed.any(axis=0)
    return np.where(has_any, last_steps, last_steps[has_any].max())


def _find_absent_cells(target: np.ndarray, steps: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Return a mask of the missing training cells, given the requested `steps` and `series`."""
    is_missing = np.isnan(target)
    is_absent = is_missing & np.logical_or.accumulate(~is_missing)
    last_steps = _find_last_observed_steps(target)
    end_steps = np.full(target.shape[1], last_steps.max() + 1)
    is_later = steps > last_steps[series]
    np.minimum.at(end_steps, series[is_later], steps[is_later])
    is_absent &= np.arange(len(target))[:, None] < end_steps
    is_absent[steps, series] = False
    return is_absent


def _has_omitted_zeros(target: np.ndarray, steps: np.ndarray, series: np.ndarray) -> bool:
    """Return whether the target is a count truncated at 0, and the test rows omit no cell."""
    is_complete = len(steps) == len(np.unique(steps)) * len(np.unique(series))
    if not is_complete or (target == 0).any():
        return False
    values = target[~np.isnan(target)]
    counts = [int(np.count_nonzero(values == value)) for value in (1, 2, 3)]
    if counts[0] < max(*counts, 0.1 * len(values)):
        return False
    return bool(_find_absent_cells(target, steps, series).sum() > MIN_ABSENT_FRACTION * len(values))
