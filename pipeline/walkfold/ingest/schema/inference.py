"""Infers each column's dtype and format from a sample."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import polars as pl

from walkfold.config.read_options import Notes, Reading, format_read_option
from walkfold.core import column_names
from walkfold.core.column_names import is_identifier_name, is_time_name, normalize_name
from walkfold.ingest.schema import converters, dates
from walkfold.ingest.schema.converters import ColumnConverter, Conversion, strip_whitespace
from walkfold.ingest.schema.time_inference import ZONE_PREFIX, has_zone_suffix, infer_time_zone
from walkfold_features.errors import WalkfoldError

MAX_EXACT_INTEGER = 2**53
DATE_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class SchemaInferrer:
    """Chooses the `ColumnConverter` for each column of one file."""

    path: Path
    reading: Reading
    notes: Notes
    read_column: Callable[[str], Iterable[pl.Series]]
    """Yields a whole column's text in blocks, for dates that are ambiguous in the sample."""
    decimal: str = "."
    is_fully_read: bool = False
    inferred_options: dict[str, str] = field(default_factory=dict)

    def is_declared_text(self, name: str) -> bool:
        return normalize_name(name) in self._text_columns

    def is_text_required(self, name: str) -> bool:
        """Return whether inference needs the column's text even if it looks numeric."""
        return self.is_declared_text(name) or is_time_name(name) or is_identifier_name(name)

    def create_converter(self, dtype: str, custom: Conversion | None = None) -> ColumnConverter:
        return ColumnConverter(dtype, self.reading, self.decimal, None, self.notes, custom)

    def infer_converter(self, sample: pl.Series) -> ColumnConverter:
        """`sample` is text, or may be numeric unless `is_text_required`."""
        if sample.dtype != pl.String:
            return self.create_converter("integer" if self._remains_integer(sample) else "number")
        if self.is_declared_text(sample.name):
            return self.create_converter("text")
        numbers = sample.cast(pl.Float64, strict=False)
        if self.decimal == "." and numbers.count() == sample.count():
            return self._infer_number_converter(sample, numbers)
        head = self._drop_missing(sample.head(DATE_SAMPLE_SIZE))
        if converter := self.infer_date_converter(
            head if len(head) else self._drop_missing(sample)
        ):
            return converter
        text = self._drop_missing(sample) if len(sample) > DATE_SAMPLE_SIZE else head
        if len(text) and text.unique().str.to_lowercase().is_in(list(converters.BOOLEANS)).all():
            return self.create_converter("boolean")
        is_identifier = is_identifier_name(sample.name) and not is_time_name(sample.name)
        if not is_identifier or (len(text) and text.str.contains("^[0-9]+$").all()):
            numbers = converters.to_floats(text, self.decimal)
            if 2 * numbers.count() >= len(text):
                return self._infer_number_converter(text, numbers)
        return self.create_converter("text")

    def infer_date_converter(self, text: pl.Series) -> ColumnConverter | None:
        """Return None unless the name and the first values of stripped `text` indicate dates."""
        name, head = text.name, text.head(3).to_list()
        min_count = 1 if normalize_name(name) in column_names.TIME_NAMES else len(head) // 2 + 1
        if column_names.is_asset_name(name) or dates.count_dates(head) < min_count:
            return None
        precision = dates.infer_precision(text, self.reading.epoch_unit)
        if has_zone := dates.has_zone(head[0]):
            self.notes.add(f"The times in {name!r} were brought to UTC.")
        infer_order = cache(lambda: self._infer_date_order(text))
        if order := infer_order() if dates.has_ambiguous_date_order(text) else None:
            self.inferred_options.setdefault("date_order", order)
        if has_zone_suffix(head[0]):
            # Only the whole column shows the daylight saving transitions.
            blocks = map(strip_whitespace, self.read_column(name)) if has_zone else [text]
            self.inferred_options[ZONE_PREFIX + name.casefold()] = infer_time_zone(blocks, order)
        converter = ColumnConverter(precision, self.reading, date_order=order)

        def convert_without_order(cells: pl.Series) -> pl.Series:
            times = converter.convert_cells(cells)
            if times.count() < cells.count() and dates.has_ambiguous_date_order(cells):
                return replace(converter, date_order=infer_order()).convert_cells(cells)
            return times

        return converter if order else self.create_converter(precision, convert_without_order)

    def infer_numeric_date_conversion(self, numbers: pl.Series) -> Conversion | None:
        if not (detected := dates.detect_numeric_dates(numbers)):
            return None
        self.notes.add(f"{numbers.name!r} holds {detected[0]}, which were read as dates.")
        return detected[1]

    @cached_property
    def _text_columns(self) -> set[str]:
        return set(map(normalize_name, self.reading.text_columns))

    def _drop_missing(self, cells: pl.Series) -> pl.Series:
        return converters.mask_missing_values(strip_whitespace(cells), self.reading).drop_nulls()

    def _infer_date_order(self, text: pl.Series) -> str:
        if self.reading.date_order != "auto":
            return self.reading.date_order
        orders, example = dates.infer_date_orders([text])
        if len(orders) > 1:
            blocks = map(strip_whitespace, self.read_column(text.name))
            orders, example = dates.infer_date_orders(blocks)
        if len(orders) > 1:
            raise WalkfoldError(
                f"The dates in column {text.name!r} of {self.path}, such as {example}, do not show "
                "which part is the day and which the month. "
                f"Set {format_read_option('date_order', *orders)}."
            )
        return orders[0]

    def _infer_number_converter(self, text: pl.Series, numbers: pl.Series) -> ColumnConverter:
        if column_names.is_padded_identifier(text):
            return self.create_converter("text")
        is_identifier = is_identifier_name(text.name)
        if is_identifier or is_time_name(text.name):
            is_integer = converters.to_exact_integers(numbers).count() == numbers.count() > 0
            if is_identifier and not is_integer and (numbers > MAX_EXACT_INTEGER).any():
                return self.create_converter("text")
        else:
            integers = text.cast(pl.Int64, strict=False)
            is_integer = integers.count() >= numbers.count() and self._remains_integer(integers)
        converter = self.create_converter("integer" if is_integer else "number")
        convert = converter.convert_cells
        if to_dates := self.infer_numeric_date_conversion(numbers):
            return self.create_converter("us", lambda cells: to_dates(convert(cells)))
        if is_integer and is_identifier and _is_fixed_width(text):
            return self.create_converter("integer", lambda ids: convert(_reject_padding(ids)))
        return converter

    def _remains_integer(self, values: pl.Series) -> bool:
        """A partial sample is no evidence: prices may start with 100, 101 and go on to 101.5."""
        if not (values.dtype.is_integer() and values.count()):
            return False
        limit = MAX_EXACT_INTEGER
        return self.is_fully_read or not values.is_between(-limit, limit).all()


def _is_fixed_width(ids: pl.Series) -> bool:
    """Fixed-width codes such as 600000 may be followed by zero-padded ones such as 000001."""
    widths = ids.str.len_bytes()
    return widths.min() == widths.max() != 1


def _reject_padding(ids: pl.Series) -> pl.Series:
    if column_names.is_padded_identifier(ids):
        index = ids.str.contains("^0[0-9]").arg_true()[0]
        raise converters.InvalidValueError(
            index,
            f"the ids in column {ids.name!r} began as numbers, but {ids[index]!r} would lose its "
            f"zeros. List the column in {format_read_option('text_columns')}.",
        )
    return ids
