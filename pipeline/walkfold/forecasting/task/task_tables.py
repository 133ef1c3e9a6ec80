"""Reads all inputs of a task, and gives each table its times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.task.inputs import Input, TaskInputs
from walkfold.forecasting.task.periods import (
    find_period_columns,
    get_label_numbers,
    get_label_prefix,
    is_date_label,
)
from walkfold.forecasting.task.tables import Table, TableReader, TimeFormat, find_label_dates
from walkfold.ingest import Reading
from walkfold_features import WalkfoldError


@dataclass(frozen=True)
class TaskTables:
    train: Table
    time_format: TimeFormat
    test: pl.DataFrame | None
    sample: pl.DataFrame | None
    side_tables: list[Table]
    """Long ones do not have their times yet, which depend on the series keys."""
    reading: Reading

    @cached_property
    def test_columns(self) -> list[str]:
        """The test file's columns that have values."""
        return [each.name for each in self.test if each.count()] if self.test is not None else []

    def find_period_times(self, labels: Sequence[str]) -> np.ndarray | None:
        """Return the times of period headers, or None if they count from the forecast origin."""
        if self.time_format.is_dated:
            # The training table's headers may be needed to tell the day from the month.
            context = self.train.period_labels if is_date_label(labels[0]) else []
            calendars = [each.rows for each in self.side_tables]
            times = find_label_dates(
                [*labels, *filter(is_date_label, context)], calendars, self.reading
            )
            return None if times is None else times[: len(labels)]
        train_prefix = get_label_prefix(next(iter(self.train.period_labels), ""))
        is_numbered = all(label.removeprefix(train_prefix).isdecimal() for label in labels)
        return np.array(get_label_numbers(labels)) if is_numbered else None


def read_task_tables(inputs: TaskInputs, config: ForecastConfig, reading: Reading) -> TaskTables:
    reader = TableReader(reading)
    labels = [] if config.time else reader.find_period_labels(inputs.train)
    if labels:
        train = reader.read_wide_table(inputs.train, labels)
    else:
        train = Table(inputs.train.name, reader.read_rows(inputs.train))
    if train.rows.is_empty():
        raise WalkfoldError(f"{train.name!r} has no rows. Check forecast.train.")
    side_tables = [
        table for each in inputs.side_tables if (table := _read_side_table(reader, each, labels))
    ]
    if labels:
        dates = find_label_dates(labels, [each.rows for each in side_tables], reading)
        time_format = TimeFormat(is_dated=dates is not None)
    else:
        time_format = TimeFormat.from_rows(train.rows, config.time)
        train = replace(train, rows=time_format.add_times(train.rows))
    test, sample = (
        reader.read_rows(each) if each else None for each in (inputs.test, inputs.sample)
    )
    for name, rows in (("test file", test), ("sample submission", sample)):
        if rows is not None and rows.is_empty():
            raise WalkfoldError(f"The {name} has no rows. Supply the rows to forecast.")
    tables = TaskTables(train, time_format, test, sample, side_tables, reader.reading)

    def add_period_times(table: Table) -> Table:
        if not table.period_labels:
            return table
        return replace(table, period_times=tables.find_period_times(table.period_labels))

    return replace(
        tables,
        train=add_period_times(train),
        test=None if test is None else time_format.add_times(test),
        side_tables=list(map(add_period_times, side_tables)),
    )


def _read_side_table(
    reader: TableReader, source: Input, train_labels: Sequence[str]
) -> Table | None:
    """Return None for a text file that is not a table."""
    try:
        labels = find_period_columns(source.columns)
        if labels and (is_date_label(labels[0]) or not {*labels}.isdisjoint(train_labels)):
            return reader.read_wide_table(source, labels)
        return Table(source.name, reader.read_rows(source))
    except WalkfoldError:
        if isinstance(source.data, Path) and source.data.suffix.lower() == ".txt":
            return None
        raise
