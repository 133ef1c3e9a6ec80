"""Finds the series and time of every value that the submission must hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.task.composite_ids import parse_ids, parse_series_labels
from walkfold.forecasting.task.frames import (
    concat_frames,
    count_distinct,
    find_row_indices,
    repeat_for_each,
)
from walkfold.forecasting.task.keys import TARGET_KEY, TaskKeys
from walkfold.forecasting.task.quantiles import find_row_quantiles, parse_column_quantiles
from walkfold.forecasting.task.tables import TIME, TimeFormat
from walkfold.forecasting.task.task_tables import TaskTables
from walkfold_features import WalkfoldError

HORIZON = "\x1fhorizon"
"""Replaces `TIME` where the time is a number of steps after the training data."""


@dataclass(frozen=True)
class Request:
    """What the submission must hold."""

    cells: pl.DataFrame
    """The series keys with `TIME` or `HORIZON`, column by column of the submission."""
    row_count: int
    quantile_levels: np.ndarray | None = None
    """Each answer's quantile, broadcastable to `[rows, answer columns]`."""


def find_request(tables: TaskTables, keys: TaskKeys, config: ForecastConfig) -> Request:
    """Read the sample submission, else the test file, else `config.horizon`."""
    request = _find_single_target_request(tables, keys.series_columns, keys.answer_columns, config)
    if len(keys.targets) == 1:
        return request
    return replace(
        request, cells=repeat_for_each(request.cells, pl.Series(TARGET_KEY, keys.targets))
    )


def _find_single_target_request(
    tables: TaskTables, keys: Sequence[str], answer_columns: Sequence[str], config: ForecastConfig
) -> Request:
    resolver = _CellResolver(tables.train.rows, tables.test, keys, tables.time_format)
    if tables.sample is not None:
        ids = tables.time_format.add_times(tables.sample.drop(answer_columns))
        rows = resolver.attach_test_columns(ids)
    elif tables.test is not None:
        rows = tables.test
    elif config.horizon:
        series = list_series([tables.train.rows], keys)
        cells = resolver.find_period_cells(series, config.horizon, None)
        cells = cells.sort(*keys, HORIZON)
        return Request(cells, cells.height)
    else:
        raise WalkfoldError(
            "There is no test file or sample submission to show what to forecast. Set "
            "forecast.test, or forecast.horizon to a number of time steps."
        )
    levels = parse_column_quantiles(answer_columns, config.quantiles)
    quantile_levels = np.array(levels) if levels else find_row_quantiles(rows)
    has_targets = any(name in tables.train.rows.columns for name in answer_columns)
    is_wide = len(answer_columns) > 1 and not (levels or has_targets)
    if is_wide or (found := resolver.find_cells(rows)) is None:
        times = tables.find_period_times(answer_columns) if answer_columns else None
        # Headers such as 1, 2, 3 count from the origin if the training data already has them.
        times = times if times is not None and times.max() > tables.train.times.max() else None
        period_count = len(answer_columns) if is_wide else 1
        found = resolver.find_period_cells(rows, period_count, times)
        if count_distinct(found, found.columns) < found.height and quantile_levels is None:
            raise WalkfoldError(
                f"The rows to forecast repeat a series, so they need a time, but have only the "
                f"columns {rows.columns}. Add {tables.time_format.name!r} to them."
            )
    return Request(found, max(rows.height, 1), quantile_levels)


@dataclass(frozen=True)
class _CellResolver:
    train_rows: pl.DataFrame
    test_rows: pl.DataFrame | None
    series_keys: Sequence[str]
    time_format: TimeFormat

    def attach_test_columns(self, ids: pl.DataFrame) -> pl.DataFrame:
        """Return the test row of each of the sample's `ids`, where they share unique columns."""
        if (test := self.test_rows) is None:
            return ids
        shared = [name for name in ids.columns if name in test.columns]
        if not shared or count_distinct(test, shared) < 0.99 * test.height:
            is_positional = ids.height == test.height and self.find_cells(ids) is None
            return test if is_positional else ids
        indices = find_row_indices(ids[shared], test)
        if (indices < 0).any():
            raise WalkfoldError(
                f"Every row of the sample submission must be in the test file, but row "
                f"{indices.argmin() + 1} is not. Check forecast.test and "
                "forecast.sample_submission."
            )
        return test[indices].hstack(ids.drop(shared))

    def find_cells(self, rows: pl.DataFrame) -> pl.DataFrame | None:
        """Return the keys and `TIME` of `rows`, or None if they state no time."""
        if TIME in rows.columns:
            return pl.DataFrame([*self.find_series(rows.drop(TIME)), rows[TIME]])
        series = self._list_series()
        parsed = (parse_ids(column, series, self.time_format.is_dated) for column in rows)
        return next((cells for cells in parsed if cells is not None), None)

    def find_period_cells(
        self, rows: pl.DataFrame, period_count: int, times: np.ndarray | None
    ) -> pl.DataFrame:
        """Return the cells of rows with one column per period, column by column."""
        periods = pl.Series(HORIZON, np.arange(1, period_count + 1))
        periods = periods if times is None else pl.Series(TIME, times)
        return repeat_for_each(self.find_series(rows), periods)

    def find_series(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the keys of `rows`: their own, or from other shared columns or a composite id."""
        keys = list(self.series_keys)
        if {*keys} <= {*rows.columns}:
            return rows[keys] if keys else pl.DataFrame()
        if shared := [name for name in rows.columns if name in self.train_rows.columns]:
            known = self.train_rows.select(*{*keys, *shared}).unique()
            indices = find_row_indices(rows[shared], known)
            if count_distinct(known, shared) == known.height and (indices >= 0).all():
                return known[keys][indices]
        for column in rows.select(pl.selectors.string()):
            if (series := parse_series_labels(column, self._list_series())) is not None:
                return series
        raise WalkfoldError(
            f"The rows to forecast must identify a series by {keys}, or by an id composed of "
            f"them, but have the columns {rows.columns}. Check forecast.series and forecast.test."
        )

    def _list_series(self) -> pl.DataFrame:
        frames, test = [self.train_rows], self.test_rows
        if test is not None and {TIME, *self.series_keys} <= {*test.columns}:
            frames.append(test)
        return list_series(frames, self.series_keys)


def list_series(frames: Sequence[pl.DataFrame], keys: Sequence[str]) -> pl.DataFrame:
    """Return the distinct `keys` of `frames`, sorted. A single series has no columns."""
    if not keys:
        return pl.DataFrame()
    return concat_frames([frame.select(keys).unique() for frame in frames]).unique().sort(keys)
