"""Converts text to typed values, for training files and inference requests alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import polars as pl

from walkfold.config.read_options import Notes, Reading, format_read_option
from walkfold.ingest.schema import dates
from walkfold.ingest.source import mask_values

DATE_DTYPES = {"date": pl.Date(), **{unit: pl.Datetime(unit) for unit in ("ms", "us", "ns")}}
"""In order of increasing resolution."""
NUMERIC_DTYPES: dict[str, pl.DataType] = {"integer": pl.Int64(), "number": pl.Float64()}
BOOLEANS = {"true": True, "false": False}
POWERS_OF_TEN = {"%": -2, "k": 3, "K": 3, "M": 6, "B": 9, "T": 12}
MAX_INVALID_TIMES = 20
MISSING_VALUES = (
    *("", "null", "na", "n/a", "n.a.", "none", "nat", "<na>", "nil", "\\n", "#n/a", "#na"),
    # Not available, in Danish, German, Dutch, the Romance languages and Russian.
    *("i/t", "#i/t", "k.a.", "n.v.", "#nv", "n/b", "#n/b", "n/d", "n.d.", "#n/d", "#\u043d/\u0434"),
    *("-", "--", "\u2013", "\u2014", ".", "?"),
)

type Conversion = Callable[[pl.Series], pl.Series]


class InvalidValueError(Exception):
    """A value that does not match its column's dtype. `row_index` is relative to the block."""

    def __init__(self, row_index: int, message: str) -> None:
        super().__init__(message)
        self.row_index = row_index


@dataclass(frozen=True)
class ColumnConverter:
    """Training calls `parse_values`, which raises on an invalid value; inference coerces it."""

    dtype: str
    """One of "text", "boolean" and the keys of `NUMERIC_DTYPES` and `DATE_DTYPES`."""
    reading: Reading
    decimal: str = "."
    date_order: str | None = None
    notes: Notes | None = None
    custom_conversion: Conversion | None = None

    @property
    def csv_dtype(self) -> pl.DataType:
        """The dtype in which the CSV parser can read well-formed values without conversion."""
        dtype = None if self.custom_conversion else NUMERIC_DTYPES.get(self.dtype)
        return dtype or pl.String()

    def convert_cells(self, cells: pl.Series) -> pl.Series:
        """Convert stripped text. Invalid values become null."""
        if self.custom_conversion:
            return self.custom_conversion(cells)
        if self.dtype == "number":
            return to_floats(cells, self.decimal, self.notes)
        if self.dtype == "integer":
            return to_integers(cells, self.decimal)
        if self.dtype == "boolean":
            lowercase = cells.str.to_lowercase()
            return lowercase.replace_strict(BOOLEANS, default=None, return_dtype=pl.Boolean)
        if self.dtype == "text":
            is_ascii = cells.str.len_bytes().equals(cells.str.len_chars())
            return cells if is_ascii else cells.str.normalize("NFC")
        return dates.to_datetimes(cells, self.date_order, get_precision(self.dtype))

    def parse_values(self, values: pl.Series) -> pl.Series:
        """Convert raw values, and raise `InvalidValueError` for the first invalid one."""
        cells = strip_whitespace(values) if values.dtype == pl.String else values
        parsed = self.convert_cells(cells)
        if parsed.null_count() > cells.null_count():
            cells = mask_missing_values(cells, self.reading) if cells.dtype == pl.String else cells
            parsed = self.convert_cells(cells)
            if len(indices := (parsed.is_null() & cells.is_not_null()).arg_true()):
                message = self._format_error(values.name, str(cells[indices[0]]))
                raise InvalidValueError(indices[0], message)
        return parsed.alias(values.name)

    def coerce_cells(self, cells: pl.Series) -> pl.Series:
        """Like `convert_cells`, but accept fractions as integers and numbers as dates."""
        if self.dtype in DATE_DTYPES:
            if (parsed := skip_invalid_times(self.convert_cells, cells)).count():
                return parsed
            converted = dates.convert_numeric_dates(to_floats(cells, self.decimal))
            return converted if converted.dtype.is_temporal() else parsed
        parsed = self.convert_cells(cells)
        if self.dtype != "integer" or parsed.count() == cells.count():
            return parsed
        floats = to_floats(cells, self.decimal)
        return parsed if parsed.count() == floats.count() else floats

    def _format_error(self, name: str, value: str) -> str:
        expected = {
            "boolean": "true or false",
            "integer": "a whole number",
            "number": f"a number with the decimal mark {self.decimal!r}",
        }.get(self.dtype, "a date")
        hint = (self.dtype in DATE_DTYPES and dates.suggest_date_fix(value)) or (
            f"Correct it, or list it in {format_read_option('missing_values')}, or the column in "
            "text_columns."
        )
        return f"column {name!r} holds {value[:60]!r}, which is not {expected}. {hint}"


def get_precision(dtype: str) -> dates.Precision:
    return "ns" if dtype == "ns" else "us"


def skip_invalid_times(parse: Conversion, cells: pl.Series) -> pl.Series:
    """`parse` stops at the first invalid time, so mask that value and retry."""
    for _ in range(MAX_INVALID_TIMES):
        if (parsed := parse(cells)).count() == cells.count():
            break
        cells = cells.replace(cells.filter(parsed.is_null()).drop_nulls()[0], None)
    return parsed


def strip_whitespace(text: pl.Series) -> pl.Series:
    stripped = text.str.strip_chars()
    return mask_values(stripped, stripped == "")


def mask_missing_values(text: pl.Series, reading: Reading) -> pl.Series:
    markers = [*MISSING_VALUES, *(marker.strip().lower() for marker in reading.missing_values)]
    if not (text.str.len_chars() <= max(map(len, markers))).any():
        return text
    return mask_values(text, text.str.to_lowercase().is_in(markers))


def to_floats(text: pl.Series, decimal: str, notes: Notes | None = None) -> pl.Series:
    """Parse stripped text such as 1.234,5, (12.5), 65.59K or 4.96%. Other text becomes null."""
    plain = text
    if decimal == ",":
        plain = text.str.replace(".", "_", literal=True).str.replace(",", ".", literal=True)
    numbers = plain.cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    indices = (numbers.is_null() & text.is_not_null()).arg_true()
    values = _parse_formatted_numbers(cells := text.gather(indices), decimal)
    if notes is not None:
        notes.update(_describe_rescaling(cells.filter(values.is_not_null())))
    return numbers.scatter(indices, values)


def to_integers(text: pl.Series, decimal: str) -> pl.Series:
    """Like `to_floats`, but exact beyond 2**53, and null for a fraction or a suffix."""
    integers = text.cast(pl.Int64, strict=False)
    if integers.null_count() == text.null_count():
        return integers
    without_suffixes = mask_values(text, text.str.contains("[^0-9)]$"))
    return integers.fill_null(to_exact_integers(to_floats(without_suffixes, decimal)))


def to_exact_integers(numbers: pl.Series) -> pl.Series:
    """Cast to Int64, with null for non-integral values."""
    return mask_values(numbers, numbers != numbers.floor()).cast(pl.Int64, strict=False)


def _describe_rescaling(text: pl.Series) -> Iterator[str]:
    if text.str.contains("%").any():
        yield f"Percentages in {text.name!r} became fractions: 5% is 0.05."
    if text.str.contains("[kKMBT]").any():
        yield f"Suffixes in {text.name!r} were multiplied out: 1.5K is 1500."


def _parse_formatted_numbers(text: pl.Series, decimal: str) -> pl.Series:
    """Rewrite each number in exponent notation, so that 65.59K is rounded only once."""
    grouping = "[, '\u2019]" if decimal == "." else "[. '\u2019]"
    pattern = (
        r"^(?<open>\()?(?<sign>[-+\u2212])? ?\p{Sc}? ?(?<inner_sign>[-\u2212])?"
        rf"(?<integer>[1-9][0-9]{{0,2}}(?:(?:{grouping}[0-9]{{2,3}})*{grouping}[0-9]{{3}})|[0-9]*)"
        rf"(?:[{decimal}](?<fraction>[0-9]*))?(?:[eE](?<exponent>[-+]?[0-9]{{1,3}}))?"
        r" ?(?<suffix>[%kKMBT])? ?\p{Sc}?(?<trailing_sign>-)?(?<close>\))?$"
    )
    parts = text.str.normalize("NFKC").str.extract_groups(pattern).struct.unnest()
    signs = pl.col("open", "sign", "inner_sign", "trailing_sign")
    minus_count = pl.sum_horizontal(signs.is_in(["(", "-", "\u2212"]))
    scale = pl.col("suffix").replace_strict(POWERS_OF_TEN, default=0, return_dtype=pl.Int64)
    exponent = pl.col("exponent").cast(pl.Int64).fill_null(0) + scale
    digits = pl.col("integer").str.replace_all("[^0-9]", "")
    magnitude = pl.format("{}.{}e{}", digits, pl.col("fraction").fill_null(""), exponent)
    is_balanced = pl.col("open").is_null() == pl.col("close").is_null()
    number = magnitude.cast(pl.Float64, strict=False) * (1 - 2 * minus_count.cast(pl.Float64))
    return parts.select(pl.when(is_balanced & (minus_count <= 1)).then(number)).to_series()
