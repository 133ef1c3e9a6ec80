"""Read API requests and competition files with the names and dtypes used in training."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from walkfold.competitions import Competition
from walkfold.competitions.config import SAMPLE_SUBMISSION
from walkfold.competitions.frame_hooks import join_labels
from walkfold.competitions.side_tables import (
    KNOWN_AT,
    add_known_at,
    add_known_at_to_file,
    get_leading_time_column,
)
from walkfold.config.read_options import Reading
from walkfold.core.table_files import find_table_file
from walkfold.ingest.blocks import unwrap_polars_errors
from walkfold.ingest.scan import scan_fields
from walkfold.ingest.schema.source_schema import (
    ParseFailures,
    RequestConverter,
    SourceSchema,
    scan_side_table,
    scan_training_rows,
)
from walkfold_features import Keys
from walkfold_features.errors import WalkfoldError, suggest_name
from walkfold_features.frames.columns import get_column_names, read_columns

FallbackCallback = Callable[[str, object], None]


def convert_to_polars(frame: Any) -> pl.DataFrame:
    """Return `frame` as polars. NaN becomes null, and mixed-type columns become strings."""
    if isinstance(frame, pl.DataFrame):
        return frame
    names = get_column_names(frame)
    arrays = dict(zip(names, read_columns(frame, names), strict=True))
    floats = [values for values in arrays.values() if values.dtype == np.float64]
    float_series = split_into_series(np.concatenate(floats), len(floats)) if floats else iter(())

    def convert_column(name: Any, values: np.ndarray) -> pl.Series:
        if values.dtype == np.float64:
            return next(float_series)
        if values.dtype.kind in "biuf":
            return pl.Series(values, nan_to_null=True)
        if values.dtype == object and {*map(type, cells := values.tolist())} == {str}:
            return pl.Series(cells, dtype=pl.String)
        return _convert_objects(frame[name])

    columns = [convert_column(name, values).alias(str(name)) for name, values in arrays.items()]
    return pl.DataFrame(columns)


def split_into_series(values: np.ndarray, count: int) -> Iterator[pl.Series]:
    """Split `values` into `count` series. Slicing takes a third of the time of creating each."""
    series, size = pl.Series(values, nan_to_null=True), len(values) // count
    return (series.slice(part * size, size) for part in range(count))


def rename_columns(frame: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
    """Rename columns. A renamed column replaces any existing column of its new name."""
    present = {old: new for old, new in names.items() if old in frame.columns}
    if not present:
        return frame
    kept = (each for each in frame if each.name in present or each.name not in present.values())
    return pl.DataFrame([each.alias(present.get(each.name, each.name)) for each in kept])


def drop_rows_without_keys(frame: pl.DataFrame, keys: Iterable[str]) -> pl.DataFrame:
    """Drop rows with a null in any of `keys`, and cast float keys to integers."""
    for name in keys:
        if name not in frame.columns:
            raise WalkfoldError(
                f"There is no column named {name!r}. {suggest_name(name, frame.columns)}"
            )
        key = frame.get_column(name)
        if key.null_count() == len(key):
            return frame.clear()
        if key.dtype.is_float():
            key = key.cast(pl.Int64, strict=False).set(key != key.floor(), None)
            frame = frame.with_columns(key)
        if key.has_nulls():
            frame = frame.filter(key.is_not_null())
    return frame


def add_missing_columns(frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """Add each of `names` that `frame` lacks as a null Float64 column."""
    missing = {*names} - {*frame.columns}
    return frame.with_columns(pl.lit(None, pl.Float64).alias(name) for name in missing)


def deduplicate_keys(
    times: np.ndarray, assets: np.ndarray, keep: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the unique (time, asset) rows in time order, and the inverse indices.

    The last duplicate is kept, unless `keep` is "first".
    """
    if assets.dtype.kind != "i":  # numpy would compare strings one Python call at a time.
        assets = pl.Series(assets.tolist(), dtype=pl.String).rank("dense").to_numpy()
    order = np.lexsort((assets, times))
    times, assets = times[order], assets[order]
    is_first = np.append(True, (times[1:] != times[:-1]) | (assets[1:] != assets[:-1]))
    inverse = np.empty(len(order), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return order[is_first if keep == "first" else np.roll(is_first, -1)], inverse


@dataclass(frozen=True)
class Request:
    rows: Any
    """The API's frame itself if it needs no conversion, and else a polars frame."""
    tables: dict[str, pl.DataFrame]


class RequestParser:
    """Renames a request's frames, parses them as in training, then applies the hooks."""

    def __init__(
        self,
        competition: Competition,
        used_columns: Collection[str] = (),
        on_fallback: FallbackCallback = lambda *_: None,
    ) -> None:
        self._competition, self._on_fallback = competition, on_fallback
        self._used_columns = {*used_columns, *competition.keys.asset_columns}
        self._rows_name, self._tables = competition.rows_name, competition.data.tables
        names = {name: name for name in self._tables} | {self._rows_name: None}
        schemas = {key: SourceSchema.from_competition(competition, n) for key, n in names.items()}
        self._converters = {name: RequestConverter(schema) for name, schema in schemas.items()}
        self._can_skip_parsing = False

    def __call__(self, frames: Sequence[Any]) -> Request:
        competition, test = self._competition, self._rows_name
        has_hooks = competition.has_frame_hooks
        received = {
            name: self._parse_rows(frame) if name == test else self.parse_frame(frame, name)
            for name, frame in zip(competition.interface.frames, frames, strict=False)
            if frame is not None and (has_hooks or name == test or name in self._tables)
        }
        if has_hooks:
            received = self._apply_hooks(received)
        return Request(received[test], {n: received[n] for n in self._tables if n in received})

    def parse_frame(self, frame: Any, name: str) -> pl.DataFrame:
        """Return the API frame `name` with the column names and dtypes of training."""
        return self._convert_frame(self._rename_frame(frame, name), name)

    def cast_numeric_columns(self, rows: pl.DataFrame, names: Collection[str]) -> pl.DataFrame:
        """Cast the columns `names` to numbers, whatever their dtype in this request."""
        dtypes = dict.fromkeys(names, "number")
        rows, failures = self._converters[self._rows_name].cast_columns(rows, dtypes)
        self._report_failures(failures)
        return rows

    def _parse_rows(self, frame: Any) -> Any:
        competition, test = self._competition, self._rows_name
        if self._can_skip_parsing:
            changes = competition.has_frame_hooks or test in competition.interface.rename
            return self._rename_frame(frame, test) if changes else frame
        raw = self._rename_frame(frame, test)
        rows = self._convert_frame(raw, test)
        self._can_skip_parsing = len(rows) > 0 and self._is_equivalent(raw, rows)
        return rows

    def _is_equivalent(self, raw: pl.DataFrame, parsed: pl.DataFrame) -> bool:
        """Return whether parsing changed nothing that a predictor reads. It accepts ISO times."""
        keys = self._competition.keys
        if self._competition.has_frame_hooks:
            return raw.schema == parsed.schema and raw.equals(parsed)
        if raw.columns != parsed.columns or not {*keys.columns} <= {*parsed.columns}:
            return False
        names = sorted(self._used_columns & {*parsed.columns})
        before, after = raw.select(names), parsed.select(names)
        try:
            same_times = np.array_equal(keys.read_times(raw), keys.read_times(parsed))
        except WalkfoldError:
            return False
        return same_times and before.schema == after.schema and before.equals(after)

    def _rename_frame(self, frame: Any, name: str) -> pl.DataFrame:
        names = self._competition.interface.rename.get(name, {})
        return rename_columns(convert_to_polars(frame), names)

    def _convert_frame(self, frame: pl.DataFrame, name: str) -> pl.DataFrame:
        if (converter := self._converters.get(name)) is None:
            return frame
        if self._competition.interface.style == "files":
            frame = converter.infer_unknown_dtypes(frame)
        frame, failures = converter(frame)
        self._report_failures(failures)
        return frame

    def _report_failures(self, failures: list[ParseFailures]) -> None:
        if failures:
            is_severe = any(f.is_majority and f.cells.name in self._used_columns for f in failures)
            category = "unreadable column" if is_severe else "unreadable value"
            self._on_fallback(category, "; ".join(map(str, failures[:3])))

    def _apply_hooks(self, received: dict[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
        competition = self._competition
        received = competition.hooks_instance.receive(received)
        if not competition.has_hook("amend"):
            return received
        amend, names = competition.hooks_instance.amend, [self._rows_name, *self._tables]
        return {n: amend(n, received[n].lazy()).collect() for n in names if n in received}


def get_submission_rows(competition: Competition, test: pl.DataFrame) -> pl.DataFrame:
    """Return one row of ids per prediction, unpivoting `test` if it is wide."""
    if competition.has_row_per_prediction(test.columns):
        return test
    return restore_id_format(competition, RequestParser(competition)([test]).rows, test)


def restore_id_format(
    competition: Competition, rows: pl.DataFrame, test: pl.DataFrame
) -> pl.DataFrame:
    """Return the id columns of `rows`, formatted as in their source frame `test`."""
    converter = RequestConverter(SourceSchema.from_competition(competition))
    rows = rows.select(name for name in competition.interface.ids if name in rows.columns)
    formatted = (converter.restore_format(ids, test[ids.name]) for ids in rows if ids.name in test)
    return rows.with_columns(formatted)


def add_known_at_column(competition: Competition, request: Request, name: str) -> pl.DataFrame:
    """Return the request's side table `name` with a `known_at` column.

    Rows without keys, which some APIs send instead of an empty frame, are dropped.
    """
    keys, table, rows = competition.keys, competition.data.tables[name], request.tables[name]
    present = [key for key in (*keys.asset_columns, *keys.time_columns) if key in rows.columns]
    rows = drop_rows_without_keys(rows, present)
    if rows.is_empty():
        return pl.DataFrame()
    if table.known_with:
        rows = rows.with_columns(pl.lit(get_first_time(keys, request), pl.Int64).alias(KNOWN_AT))
    return add_known_at(rows, table, keys)


def get_first_time(keys: Keys, request: Request) -> int:
    times = convert_to_polars(request.rows[list(keys.time_columns)])
    return int(keys.read_times(drop_rows_without_keys(times, keys.time_columns)).min())


def shift_request_time(keys: Keys, request: Request, periods: int) -> Request:
    """Return `request` with `periods` added to its first time column."""
    column, span = get_leading_time_column(keys)

    def shift_times(frame: pl.DataFrame) -> pl.DataFrame:
        offsets = {column: periods, KNOWN_AT: periods * span}
        present = [name for name in offsets if name in frame.columns]
        return frame.with_columns(frame[name].cast(pl.Int64) + offsets[name] for name in present)

    tables = {name: shift_times(table) for name, table in request.tables.items()}
    return Request(shift_times(convert_to_polars(request.rows)), tables)


def scan_training_files(competition: Competition, directory: Path) -> Iterator[pl.LazyFrame]:
    data, schema = competition.data, SourceSchema.from_competition(competition)
    labels = find_table_file(directory, data.labels) if data.labels else None
    supplements = (find_table_file(directory, name) for name in data.supplements)
    for path in filter(None, [competition.find_training_path(directory), *supplements]):
        rows, _ = scan_training_rows([path], competition, schema, set())
        if labels:
            label_rows = _scan_side_file(competition, labels, data.labels)
            rows = join_labels(rows, label_rows, competition.keys, competition.target.column)
        yield rows


def read_side_tables(
    competition: Competition, directory: Path | None, names: Iterable[str], missing_ok: bool = False
) -> dict[str, pl.DataFrame]:
    """Read side tables from their files. With `missing_ok`, skip those that have no file."""
    if missing_ok and directory:
        names = [name for name in names if competition.find_table_path(directory, name)]
    return {name: _read_side_table(competition, directory, name) for name in names}


def read_raw_fields(
    competition: Competition, path: Path, table: str | None = None, row_limit: int | None = None
) -> pl.DataFrame:
    """Read a test file, or the file of the side `table`, without parsing its values."""
    reading = SourceSchema.from_competition(competition, table).reading
    if train_only := competition.select_train_only_columns(reading.column_names):
        names = tuple(name for name in reading.column_names if name not in train_only)
        with suppress(WalkfoldError):
            return _read_fields(path, replace(reading, column_names=names), row_limit=row_limit)
    asset = None if table else competition.data.asset
    return _read_fields(path, reading, asset if isinstance(asset, str) else None, row_limit)


def read_sample_submission(competition: Competition, directory: Path) -> pl.DataFrame | None:
    """Read the sample submission with the training file's options, or else the defaults."""
    if (path := find_table_file(directory, SAMPLE_SUBMISSION)) is None:
        return None
    with suppress(WalkfoldError):
        sample = _read_fields(path, SourceSchema.from_competition(competition).reading)
        if {*competition.interface.ids} <= {*sample.columns}:
            return sample
    return _read_fields(path, Reading())


def _read_side_table(competition: Competition, directory: Path | None, name: str) -> pl.DataFrame:
    """Read the side table `name` from its file, with a `known_at` column."""
    table, keys = competition.data.tables[name], competition.keys
    if table.columns:
        raise WalkfoldError(competition.explain_stale_table(name))
    if not (directory and (path := competition.find_table_path(directory, name))):
        raise WalkfoldError(
            f"Features read the side table {name!r}, but the API does not deliver it and "
            f"there is no {table.get_file_name(name)} in {directory}. Attach that file."
        )
    with unwrap_polars_errors():
        file = _scan_side_file(competition, path, name)
        side = competition.hooks_instance.amend(name, file).collect()
        if not table.known_with or KNOWN_AT in side.columns:
            return add_known_at(side, table, keys)
        if reason := competition.explain_stale_table(name):
            raise WalkfoldError(reason)
        batches = list(scan_training_files(competition, directory))
        batches += _scan_test_rows(competition, directory)
        return add_known_at_to_file(side, table, pl.concat(batches, how="diagonal_relaxed"), keys)


def _convert_objects(column: Any) -> pl.Series:
    column = column.infer_objects()
    if (zone := getattr(column.dtype, "tz", None)) and zone.utcoffset(None):
        column = column.dt.tz_convert("UTC")  # polars has no type for a fixed offset.
    series: Any = pl.from_pandas(column.astype("string") if column.dtype == object else column)
    return series


def _scan_test_rows(competition: Competition, directory: Path) -> Iterator[pl.LazyFrame]:
    api = competition.interface
    if api.style == "files" and (path := find_table_file(directory, api.test_file)):
        yield RequestParser(competition)([read_raw_fields(competition, path)]).rows.lazy()


def _read_fields(
    path: Path, reading: Reading, asset: str | None = None, row_limit: int | None = None
) -> pl.DataFrame:
    with unwrap_polars_errors():
        fields = scan_fields(path, reading, asset if path.is_dir() else None)
        return (fields if row_limit is None else fields.head(row_limit)).collect()


def _scan_side_file(competition: Competition, path: Path, name: str | None) -> pl.LazyFrame:
    schema = SourceSchema.from_competition(competition, name)
    return scan_side_table(path, competition, schema, set())[0]
