"""Decides whether a directory holds a forecasting competition."""

from pathlib import Path
from typing import Any

import polars as pl

from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.task.composite_ids import split_ids
from walkfold.forecasting.task.inputs import TaskInputs, find_inputs, has_test_files
from walkfold.forecasting.task.keys import find_withheld_columns
from walkfold.forecasting.task.tables import SAMPLE_ROW_COUNT, TIME, TableReader, TimeFormat
from walkfold.ingest import Reading
from walkfold.ingest.blocks import unwrap_polars_errors
from walkfold.ingest.schema.keys import find_time_columns


def is_forecasting_source(source: Any, reading: Reading | None = None) -> bool:
    """Return whether the test rows of a path reach past its training rows, without the target."""
    if not isinstance(source, str | Path) or not (path := Path(source).expanduser()).exists():
        return False
    reading = reading or Reading()
    if not has_test_files(path, reading):
        return False
    return _has_future_test_rows(find_inputs(path, ForecastConfig(), reading), reading)


def _has_future_test_rows(inputs: TaskInputs, reading: Reading) -> bool:
    if (requested := inputs.test or inputs.sample) is None:
        return False
    reader = TableReader(reading)
    if labels := reader.find_period_labels(inputs.train):
        return not requested.has_column(labels[0]) or requested is inputs.sample
    train = reader.read_rows(inputs.train, SAMPLE_ROW_COUNT)
    if not (candidates := find_time_columns(train)):
        return False
    time_format = TimeFormat.from_rows(train, candidates[0] if len(candidates) > 1 else None)
    test = time_format.add_times(reader.read_rows(requested))
    if test.is_empty():
        return False
    if TIME not in test.columns:
        has_dated_ids = any(split_ids(each, time_format.is_dated) is not None for each in test)
        return has_dated_ids or inputs.test is None
    test_columns = [each.name for each in test if each.count() and inputs.test]
    if not find_withheld_columns(time_format.add_times(train), test_columns):
        return False
    columns = pl.selectors.by_name(*candidates, "year", "month", require_all=False)
    with unwrap_polars_errors():
        times = reader.scan(inputs.train)[0].select(columns).unique().collect(engine="streaming")
    return bool(test[TIME].to_numpy().max() > time_format.add_times(times)[TIME].to_numpy().max())
