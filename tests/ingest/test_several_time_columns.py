"""Composite times: a day column with a time-of-day column."""

import numpy as np
import polars as pl

from walkfold import Keys
from walkfold.ingest import Summary, find_keys, write_sorted


def test_consecutive_numbered_days_have_no_gap(tmp_path):
    day, second = np.repeat([4, 5, 7], 5), np.tile([0, 10, 20, 30, 40], 3)
    rows = pl.LazyFrame({"date_id": day, "second": second}).filter((day != 5) | (second != 20))
    keys = Keys({"date_id": 86400, "second": 1}, time_unit="s")
    summary = write_sorted([rows], tmp_path / "rows.parquet", keys)
    assert (summary.span, summary.gaps) == ("date_id 4 to 7", 2)
    assert summary.longest_gap == 2 * 86400 - 40
    assert Summary.from_dict(summary.to_dict()) == summary


def test_an_hour_is_combined_with_the_date_only_if_it_distinguishes_rows():
    day, store = np.indices((6, 2)).reshape(2, -1)
    rows = pl.LazyFrame({"store_id": store, "hour": day + store})
    daily = rows.with_columns(date=pl.Series(np.datetime64("2024-01-01") + day))
    assert find_keys(daily, asset="store_id").time == "date"
    hourly = rows.with_columns(date=pl.date(2024, 1, 1), hour=pl.Series(day))
    assert find_keys(hourly) == Keys({"date": 86400, "hour": 3600}, "store_id", "s")
