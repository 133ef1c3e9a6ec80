"""The format inferred from a table's training files, and its application to later data."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import polars as pl

from walkfold.competitions import Competition
from walkfold.config.read_options import DEFAULT_READ_OPTIONS, Notes, Reading
from walkfold.core import column_names
from walkfold.core.column_names import ASSET_COLUMN, normalize_case, normalize_name
from walkfold.ingest import reshape
from walkfold.ingest.blocks import unwrap_polars_errors
from walkfold.ingest.scan import TableInput, scan_table
from walkfold.ingest.schema import converters, dates
from walkfold.ingest.schema.converters import DATE_DTYPES, NUMERIC_DTYPES, ColumnConverter
from walkfold.ingest.source import Source
from walkfold_features import WalkfoldError

SAMPLE_ROWS = 2_000
type Converted = tuple[pl.DataFrame, list[ParseFailures]]


@dataclass(frozen=True)
class SourceSchema:
    """Kept because a test file is often too short to disambiguate 01/02/2024 or 1.234."""

    reading: Reading = DEFAULT_READ_OPTIONS
    inferred_options: dict[str, str] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    """Each column's `ColumnConverter.dtype`."""
    epoch_units: dict[str, str] = field(default_factory=dict)
    id_widths: dict[str, int] = field(default_factory=dict)
    """The width of each column of zero-padded ids such as 007."""
    file: str | None = None
    """The file name, if there was only one file."""

    @classmethod
    def from_competition(cls, competition: Competition, table: str | None = None) -> "SourceSchema":
        """Return the schema of a side table's own file, or else of the training rows."""
        declared = competition.data.tables.get(table or "")
        name = table if table and not (declared and declared.columns) else competition.rows_name
        return cls.from_stored(competition.dialects.get(name))

    @classmethod
    def from_stored(cls, stored: dict[str, Any] | None) -> Self:
        if not stored:
            return cls()
        mappings = [stored.get(key, {}) for key in ("found", "kinds", "units", "widths")]
        return replace(cls(Reading(**stored["reading"]), *mappings), file=stored.get("file"))

    def to_stored(self) -> dict[str, Any]:
        keys = ("reading", "found", "kinds", "units", "widths", "file")
        return dict(zip(keys, asdict(self).values(), strict=True))

    @cached_property
    def resolved_options(self) -> Reading:
        """The read options with every choice fixed as it was in training."""
        reading, units = self.reading, {*self.epoch_units.values()}
        options: dict[str, Any] = {
            "date_order": self.inferred_options.get("date_order", reading.date_order),
            "decimal": self.inferred_options.get("decimal", "."),
            "epoch_unit": units.pop() if len(units) == 1 else reading.epoch_unit,
            "text_columns": tuple(name for name in self.dtypes if self.dtypes[name] == "text"),
        }
        return replace(reading, **options)

    def scan_files(
        self, inputs: TableInput, names: Iterable[str], notes: Notes, **keys: Any
    ) -> tuple[pl.LazyFrame, "SourceSchema"]:
        """Return the table and its schema: this one if it matches, or else an inferred one.

        Columns take the letter case of `names`. `keys` are passed to `scan_table`.
        """
        if self.dtypes:
            with suppress(WalkfoldError):
                table = scan_table(inputs, self.resolved_options, notes=notes, **keys)
                table = normalize_case(table, self.dtypes)
                texts = [n for n, dtype in table.collect_schema().items() if dtype == pl.String]
                if all(self.dtypes.get(name, "text") == "text" for name in texts):
                    return table, self
        options: dict[str, str] = {}
        table = scan_table(inputs, self.reading, notes=notes, inferred_options=options, **keys)
        table = normalize_case(table, [*names, *self.dtypes])
        paths = [] if isinstance(inputs, pl.DataFrame) else inputs
        file = paths[0].name if len(paths) == 1 and paths[0].is_file() else None
        return table, _infer_columns(table, SourceSchema(self.reading, options, file=file))


def scan_training_rows(
    inputs: TableInput, competition: Competition, expected: SourceSchema, notes: Notes
) -> tuple[pl.LazyFrame, SourceSchema]:
    """Return the training rows after the hooks, and their schema."""
    data = competition.data
    asset = data.asset if isinstance(data.asset, str) and data.layout == "long" else None
    rows, schema = expected.scan_files(
        inputs, competition.named_columns, notes, time=data.time, asset=asset
    )
    prepared = competition.hooks_instance.prepare(rows)
    # A column whose dtype the hooks change is also left to the hooks in a kernel.
    prepared_dtypes = {
        name: _get_dtype_name(dtype) for name, dtype in prepared.collect_schema().items()
    }
    dtypes = {
        n: dtype for n, dtype in schema.dtypes.items() if prepared_dtypes.get(n, dtype) == dtype
    }
    amended = competition.hooks_instance.amend(competition.rows_name, prepared)
    return amended, replace(schema, dtypes=dtypes)


def scan_side_table(
    path: Path, competition: Competition, expected: SourceSchema, notes: Notes
) -> tuple[pl.LazyFrame, SourceSchema]:
    return expected.scan_files([path], competition.keys.columns, notes, time=competition.data.time)


@dataclass(frozen=True)
class ParseFailures:
    """The invalid cells of one column, which were converted to null."""

    cells: pl.Series
    is_majority: bool

    def __str__(self) -> str:
        return f"{len(self.cells):,} of {self.cells.name!r}, such as {str(self.cells[0])[:60]!r}"


@dataclass(frozen=True)
class RequestConverter:
    """Converts test rows to the training schema. Invalid values become null and are reported."""

    schema: SourceSchema

    def __call__(self, frame: pl.DataFrame) -> Converted:
        dtypes, reading = self.schema.dtypes, self.schema.reading
        frame, failures = self.cast_columns(self._rename_columns(frame), dtypes)
        if (clock := self.schema.inferred_options.get("clock")) and clock in frame.columns:
            frame, time_failures = self._add_time_of_day(frame, clock)
            failures += time_failures
        if ASSET_COLUMN in dtypes and ASSET_COLUMN not in frame.columns:
            wide = self.infer_unknown_dtypes(frame)
            source = Source(Path("the test rows"), wide, lambda _: iter([wide]))
            frame = reshape.unpivot_source(source, reading, next(iter(dtypes)), set()).sample
        return frame, failures

    def cast_columns(self, frame: pl.DataFrame, dtypes: dict[str, str]) -> Converted:
        """Use training's decimal mark, unless most cells of a column require the other one."""
        converted = self._convert_columns(frame, dtypes, self._decimal)
        if any(failures.is_majority for failures in converted[1]):
            retried = self._convert_columns(frame, dtypes, "." if self._decimal == "," else ",")
            if not any(failures.is_majority for failures in retried[1]):
                return retried
        return converted

    def infer_unknown_dtypes(self, fields: pl.DataFrame) -> pl.DataFrame:
        """Convert text columns that training did not have to numbers or booleans, if valid."""
        clock = self.schema.inferred_options.get("clock")
        for text in fields.select(pl.col(pl.String)):
            if normalize_name(text.name) in self._names or text.name == clock or _is_text_id(text):
                continue
            cells = self._clean_cells(text)
            guesses = (self._coerce_cells(cells, t, self._decimal) for t in ("integer", "boolean"))
            valid = (guess for guess in guesses if guess.count() == cells.count())
            fields = fields.with_columns(next(valid, text))
        return fields

    def restore_format(self, parsed: pl.Series, original: pl.Series) -> pl.Series:
        """Map values parsed from the column `original` back to their form in that column."""
        distinct = original.unique(maintain_order=True)
        values = self.cast_columns(distinct.to_frame(), self.schema.dtypes)[0].to_series()
        if values.dtype != parsed.dtype:
            return parsed
        first = values.is_first_distinct()
        return parsed.replace_strict(values.filter(first), distinct.filter(first), default=None)

    @cached_property
    def _decimal(self) -> str:
        return self.schema.inferred_options.get("decimal", ".")

    @cached_property
    def _names(self) -> dict[str, str]:
        return {normalize_name(name): name for name in self.schema.dtypes}

    def _rename_columns(self, frame: pl.DataFrame) -> pl.DataFrame:
        present = {*frame.columns}
        matches = {self._names.get(normalize_name(n)): n for n in present - {*self.schema.dtypes}}
        renames = {old: new for new, old in matches.items() if new and new not in present}
        return frame.rename(renames) if renames else frame

    def _convert_columns(self, frame: pl.DataFrame, dtypes: dict[str, str], mark: str) -> Converted:
        converted, failures = [], []
        for name, actual in frame.schema.items():
            if (dtype := dtypes.get(name)) is None or (dtype == "number" and actual.is_numeric()):
                continue
            original = column = frame.get_column(name)
            if dtype == "text":
                column = self._convert_text(column)
            elif actual in (pl.String, pl.Categorical, pl.Null):
                cells = self._clean_cells(column.cast(pl.String))
                column = self._coerce_cells(cells, dtype, mark)
                failures += _find_failures(cells, column)
            if (column := self._convert_time_unit(column, dtype)) is not original:
                converted.append(column.alias(name))
        return frame.with_columns(converted) if converted else frame, failures

    def _clean_cells(self, text: pl.Series) -> pl.Series:
        stripped = converters.strip_whitespace(text)
        return converters.mask_missing_values(stripped, self.schema.reading)

    def _coerce_cells(self, cells: pl.Series, dtype: str, decimal: str) -> pl.Series:
        """A date order that training did not determine is not guessed."""
        options = self.schema.resolved_options
        order = None if options.date_order == "auto" else options.date_order
        return ColumnConverter(dtype, options, decimal, order).coerce_cells(cells)

    def _convert_text(self, column: pl.Series) -> pl.Series:
        if column.dtype == pl.String and "encoding" in self.schema.inferred_options:
            cells = converters.strip_whitespace(column)
            return ColumnConverter("text", self.schema.reading).convert_cells(cells)
        # An API that parses the CSV itself passes the id 007 as 7.
        ids = converters.to_exact_integers(column) if column.dtype.is_numeric() else None
        if ids is None or ids.count() != column.count():
            return column
        return ids.cast(pl.String).str.zfill(self.schema.id_widths.get(column.name, 0))

    def _convert_time_unit(self, column: pl.Series, dtype: str) -> pl.Series:
        if dtype in NUMERIC_DTYPES and (unit := self.schema.epoch_units.get(column.name)):
            return dates.convert_epoch_unit(column, unit)
        if dtype not in DATE_DTYPES or column.dtype == DATE_DTYPES[dtype]:
            return column
        if column.dtype.is_numeric():
            column = dates.convert_numeric_dates(column)
        if column.dtype not in (pl.Date, pl.Datetime):
            return column
        naive_utc = column.cast(pl.Datetime(converters.get_precision(dtype)))
        return naive_utc.cast(DATE_DTYPES[dtype])

    def _add_time_of_day(self, frame: pl.DataFrame, name: str) -> Converted:
        dtypes, options = self.schema.dtypes, self.schema.inferred_options
        day = self._names.get(normalize_name(options["day"]))
        if day is None or day not in frame.columns:
            return frame, []
        cells = self._clean_cells(frame[name]) if frame[name].dtype == pl.String else frame[name]
        precision = converters.get_precision(dtypes[day])
        parse = partial(reshape.parse_times_of_day, options=options, precision=precision)
        times = converters.skip_invalid_times(parse, cells)
        combined = (frame[day].dt.truncate("1d") + times).cast(DATE_DTYPES[dtypes[day]])
        return frame.with_columns(combined).drop(name), _find_failures(cells, times)


def _infer_columns(table: pl.LazyFrame, schema: SourceSchema) -> SourceSchema:
    """Return `schema` with the dtypes, epoch units and id widths of `table`."""
    dtypes = {
        n: name for n, dtype in table.collect_schema().items() if (name := _get_dtype_name(dtype))
    }
    times = [n for n in dtypes if dtypes[n] == "integer" and column_names.is_time_name(n)]
    ids = [n for n in dtypes if dtypes[n] == "text" and column_names.is_identifier_name(n)]
    if not (times or ids):
        return replace(schema, dtypes=dtypes)
    with unwrap_polars_errors():
        sample = table.head(SAMPLE_ROWS).select(pl.selectors.by_name(*times, *ids)).collect()
    epoch_units = {n: units[-1] for n in times if (units := dates.infer_epoch_units(sample[n]))}
    padded = (sample[name] for name in ids if column_names.is_padded_identifier(sample[name]))
    widths = {column.name: min(map(len, column.drop_nulls())) for column in padded}
    return replace(schema, dtypes=dtypes, epoch_units=epoch_units, id_widths=widths)


def _get_dtype_name(dtype: pl.DataType) -> str | None:
    if dtype.is_numeric():
        return "integer" if dtype.is_integer() else "number"
    named = {"text": pl.String(), "boolean": pl.Boolean(), **DATE_DTYPES}
    return next((name for name in named if named[name] == dtype), None)


def _find_failures(cells: pl.Series, parsed: pl.Series) -> list[ParseFailures]:
    if parsed.null_count() == cells.null_count():
        return []
    invalid = cells.filter(parsed.is_null()).drop_nulls()
    return [ParseFailures(invalid, 2 * len(invalid) > cells.count())]


def _is_text_id(text: pl.Series) -> bool:
    has_letters = column_names.is_identifier_name(text.name) and text.str.contains("[^-0-9 ]").any()
    return has_letters or column_names.is_padded_identifier(text)
