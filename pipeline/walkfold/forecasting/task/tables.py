"""Reads inputs as long or wide tables, with times as integers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from walkfold.core.column_names import match_column
from walkfold.forecasting.task.frames import normalize_dtypes
from walkfold.forecasting.task.inputs import Input
from walkfold.forecasting.task.periods import find_period_columns, is_date_label, parse_dates
from walkfold.ingest import Reading, find_keys
from walkfold.ingest.blocks import unwrap_polars_errors
from walkfold.ingest.schema.keys import find_time_columns, is_date_only
from walkfold.ingest.schema.source_schema import SourceSchema
from walkfold.ingest.schema.time_inference import get_column_zone
from walkfold_features import Keys, WalkfoldError
from walkfold_features.windows import NANOSECONDS

TIME = "\x1fgrid_time"
"""The column of times: Unix seconds, or the integers of an undated task."""
SAMPLE_ROW_COUNT = 2_000
DATE_PARTS = ("year", "month", "day")


@dataclass(frozen=True)
class Table:
    """A long table has one row per time. A wide table has its times and values beside `rows`."""

    name: str
    rows: pl.DataFrame
    period_labels: Sequence[str] = ()
    period_values: np.ndarray | None = None
    """float32 `[periods, rows]`."""
    period_times: np.ndarray | None = None

    @property
    def times(self) -> np.ndarray:
        return self.rows[TIME].to_numpy() if self.period_times is None else self.period_times


@dataclass(frozen=True)
class TimeFormat:
    """How the training table states its times."""

    is_dated: bool
    keys: Keys | None = None
    """The time columns of a long table."""

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, time: str | Mapping[str, int] | None) -> "TimeFormat":
        if time is None and len(candidates := find_time_columns(rows.head(SAMPLE_ROW_COUNT))) != 1:
            raise WalkfoldError(
                f"The time column could be any of {candidates or rows.columns}. Set forecast.time "
                "(option --time)."
            )
        keys = find_keys(rows.lazy(), time, asset=())
        return cls(keys.time_unit is not None, keys)

    @property
    def name(self) -> str:
        return self.keys.time_columns[0] if self.keys else "date" if self.is_dated else "step"

    def find_time_keys(self, rows: pl.DataFrame) -> Keys | None:
        """Return the training table's time columns, or else the obvious time of `rows`."""
        if self.keys and {*self.keys.time_columns} <= {*rows.columns}:
            return self.keys
        if len(find_time_columns(rows.head(SAMPLE_ROW_COUNT))) != 1 or (
            self.keys and not self.is_dated
        ):
            return None
        other = TimeFormat.from_rows(rows, None)
        return other.keys if other.is_dated == self.is_dated else None

    def add_times(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Replace the time columns, if any, by `TIME`, and drop the rows without a time."""
        if (keys := self.find_time_keys(rows)) is None:
            return rows
        rows = rows.drop_nulls(keys.time_columns)
        times = keys.read_times(rows)
        if keys.time_unit:
            scale = NANOSECONDS[keys.time_unit]
            times = times * (scale // 10**9) if scale >= 10**9 else times // (10**9 // scale)
        return rows.with_columns(pl.Series(TIME, times)).drop(keys.time_columns)


class TableReader:
    """Reads the training table first, and other inputs in its date and number formats."""

    def __init__(self, reading: Reading) -> None:
        self._schema = SourceSchema(reading)

    @property
    def reading(self) -> Reading:
        """The read options, with the training table's order of day and month."""
        return replace(self._schema.reading, date_order=self._schema.resolved_options.date_order)

    def scan(self, source: Input) -> tuple[pl.LazyFrame, SourceSchema]:
        data = [source.data] if isinstance(source.data, Path) else source.data
        frame, schema = self._schema.scan_files(data, (), set())
        if not self._schema.dtypes:
            # Competitions mix decimal marks between files, so each file shows its own.
            options = schema.inferred_options | {"decimal": schema.reading.decimal}
            self._schema = replace(schema, inferred_options=options)
        return frame, schema

    def read_rows(self, source: Input, row_limit: int | None = None) -> pl.DataFrame:
        frame, schema = self.scan(source)
        with unwrap_polars_errors():
            rows = (frame if row_limit is None else frame.head(row_limit)).collect()
        return _compose_date(_restore_local_dates(normalize_dtypes(rows), schema.inferred_options))

    def read_wide_table(self, source: Input, labels: Sequence[str]) -> Table:
        frame, _ = self.scan(source)
        schema = frame.collect_schema()
        if text_labels := [label for label in labels if not schema[label].is_numeric()]:
            raise WalkfoldError(
                f"The period columns of {source.name!r} must hold numbers, but "
                f"{text_labels[0]!r} holds {schema[text_labels[0]]}. Correct that column."
            )
        with unwrap_polars_errors():
            rows = frame.collect()
        values = np.empty((len(labels), rows.height), np.float32)
        for index, label in enumerate(labels):
            values[index] = rows[label].to_numpy()
        return Table(source.name, normalize_dtypes(rows.drop(labels)), labels, values)

    def find_period_labels(self, source: Input) -> list[str]:
        """Return the period columns. Beside a column of dates, f1, f2, f3 are not periods."""
        labels = find_period_columns(source.columns)
        if not labels or is_date_label(labels[0]):
            return labels
        dtypes = self.scan(source)[0].collect_schema().dtypes()
        return [] if any(dtype.is_temporal() for dtype in dtypes) else labels


def _compose_date(rows: pl.DataFrame) -> pl.DataFrame:
    """Add a date column if `rows` has none, but has integer columns of years and months."""
    year, month, day = (match_column(part, rows.columns) for part in DATE_PARTS)
    parts = [name for name in (year, month, day) if name]
    has_dates = any(dtype.is_temporal() for dtype in rows.dtypes)
    if has_dates or not (year and month and all(rows[name].dtype.is_integer() for name in parts)):
        return rows
    try:
        return rows.with_columns(date=pl.date(year, month, day or 1))
    except pl.exceptions.ComputeError:  # The columns are not the parts of a date.
        return rows


def convert_to_seconds(dates: pl.Series) -> np.ndarray:
    return dates.dt.epoch("s").to_numpy()


def find_label_dates(
    labels: Sequence[str], calendars: Sequence[pl.DataFrame], reading: Reading
) -> np.ndarray | None:
    """Return Unix seconds for labels that are dates, or that a calendar table maps to dates."""
    if (dates := parse_dates(pl.Series(labels), reading)) is not None:
        return convert_to_seconds(dates)
    for calendar in calendars:
        date_columns = calendar.select(pl.selectors.temporal()).columns
        for column in calendar.select(pl.selectors.string()) if date_columns else ():
            if labels[0] in column:
                seconds = convert_to_seconds(calendar[date_columns[0]])
                by_label = dict(zip(column, seconds, strict=True))
                if by_label.keys() >= {*labels}:
                    return np.array([by_label[label] for label in labels])
    return None


def _restore_local_dates(rows: pl.DataFrame, inferred_options: Mapping[str, str]) -> pl.DataFrame:
    """Undo the conversion to UTC for columns of local midnights, which stand for dates."""
    for column in rows.select(pl.selectors.datetime()):
        if zone := get_column_zone(inferred_options, column.name):
            keys = Keys(column.name, time_unit="us", time_zone=zone)
            local = keys.convert_to_local(column.dt.epoch("us").fill_null(0).to_numpy())
            dates = pl.Series(column.name, local).cast(pl.Datetime("us"))
            if not column.has_nulls() and is_date_only(dates):
                rows = rows.with_columns(dates)
    return rows
