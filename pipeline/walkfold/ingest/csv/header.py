"""Detects a text file's separator, column names and first data line."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field as dataclass_field
from pathlib import Path
from typing import Any

from walkfold.config.read_options import Notes, Reading, format_read_option
from walkfold.core.column_names import DATE_NAMES, is_identifier_name, is_time_name, normalize_name
from walkfold.ingest.schema.dates import count_dates
from walkfold.ingest.source import validate_column_names
from walkfold_features.errors import WalkfoldError

SEPARATORS = "\t;|,"
SAMPLE_CELLS, MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 5_000, 10, 100
MAX_COLUMNS = 50_000
LEVEL_SEPARATOR = "\x1f"
"""Joins field and asset in the flattened names of a two-level header."""
KLINE_NAMES = [
    *("open_time", "open", "high", "low", "close", "volume", "close_time", "quote_volume"),
    *("count", "taker_buy_volume", "taker_buy_quote_volume", "ignore"),
]
_VALUE = re.compile(
    r"[\W_]*\d[\d\W]*([eET][\d\W]+)?[a-zA-Z ]{0,4}|\d*[ -]?[A-Za-z]{3,9}[ -]\d[\d\W]+"
)
type Row = list[str]


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    """One per field. An empty name marks the field after a trailing separator."""
    line_count: int = dataclass_field(compare=False)
    """The number of lines above the first data row."""


def find_header(path: Path, text: bytes, reading: Reading, notes: Notes) -> Header:
    separator = reading.separator or _infer_separator(text)
    separator = "\t" if separator in ("\\t", "tab") else separator
    if len(separator.encode()) != 1 or separator in '"\r\n':
        raise WalkfoldError(f"A separator is one plain character, not {separator!r}.")
    samples = _read_sample_rows(text, separator)
    if not samples:
        raise WalkfoldError(f"{path} is empty. Give a file that holds a table.")
    rows = [row for _, row in samples]
    width = _find_modal_width(rows)[0]
    if width > MAX_COLUMNS:
        raise WalkfoldError(f"{path} has {width:,} columns. The limit is {MAX_COLUMNS:,}.")
    header_index, start = _locate_header(rows, width)
    if start == len(rows):
        return Header(separator, _complete_names(path, rows[header_index or 0], []), len(text))
    if skipped_count := start - (header_index is not None):
        notes.add(f"Lines above the data were skipped, beside the header: {skipped_count}.")
    if header_index is None:
        names = _create_names(path, rows[start], reading, notes)
    else:
        names = flatten_two_level_header(rows[:start]) or rows[header_index]
    return Header(separator, _complete_names(path, names, rows[start:]), samples[start][0])


def create_csv_reader(text: bytes, separator: str) -> Any:
    lines = io.TextIOWrapper(io.BytesIO(text), "utf-8", "replace", newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def flatten_two_level_header(rows: list[Row]) -> Row | None:
    """Return the names in the three-line header of pandas and yfinance: two levels and an index."""
    if len(rows) < 3 or len({len(row) for row in rows[-3:]}) > 1:
        return None
    fields, assets, index = rows[-3:]
    columns = [i for i, name in enumerate(index) if not name and fields[i]]
    if sum(map(bool, index)) != 1 or not columns or not all(assets[i] for i in columns[:2]):
        return None
    if "close" in map(normalize_name, assets) or "ticker" in map(normalize_name, fields):
        fields, assets = assets, fields
    is_single = len({assets[i] for i in columns} - {""}) == 1
    return [
        name or (field if is_single or not field else f"{field}{LEVEL_SEPARATOR}{asset}")
        for name, field, asset in zip(index, fields, assets, strict=True)
    ]


def _read_sample_rows(text: bytes, separator: str) -> list[tuple[int, Row]]:
    """Return the first non-blank rows, each with its line index."""
    reader = create_csv_reader(text, separator)
    rows, line_index = [], 0
    with suppress(csv.Error):  # A wrong separator can exceed the field size limit.
        for row in reader:
            cells, max_rows = list(map(str.strip, row)), SAMPLE_CELLS // (len(row) + 1)
            if any(cells):
                rows.append((line_index, cells))
            if len(rows) >= max(MIN_SAMPLE_ROWS, min(MAX_SAMPLE_ROWS, max_rows)):
                break
            line_index = reader.line_num
    return rows


def _find_modal_width(rows: list[Row]) -> tuple[int, int]:
    """Return the most common field count and its frequency. Ties go to the larger count."""
    counts = Counter(map(len, rows))
    return max(counts.items(), key=lambda item: (item[0] > 1, item[1], item[0]), default=(0, 0))


def _infer_separator(text: bytes) -> str:
    """Score by consistency of row widths. `csv.Sniffer` fails on titles and decimal commas."""

    def score_separator(separator: str) -> tuple[bool, int, int]:
        rows = [row for _, row in _read_sample_rows(text, separator)]
        width, count = _find_modal_width(rows)
        return width > 1, count - (len(rows) - count), -sum(len(row) == 1 for row in rows)

    candidates = [separator for separator in SEPARATORS if separator.encode() in text]
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=score_separator, default=" " if re.match(rb"[^\n]* ", text) else ",")


def _locate_header(rows: list[Row], width: int) -> tuple[int | None, int]:
    """Return the index of the header row, if there is one, and of the first data row."""
    data_index = next((i for i, row in enumerate(rows) if _is_data_row(row, width)), None)
    candidates = [i for i, row in enumerate(rows[:data_index]) if _is_header_candidate(row, width)]
    if not candidates:
        return _locate_numeric_header(rows, data_index or 0, width)
    if not any(map(_count_values, rows[candidates[0] :])):
        return candidates[0], candidates[0] + 1
    header_index = max(
        candidates, key=lambda i: (any(map(is_time_name, rows[i])), _count_distinct_words(rows[i]))
    )
    below = (i for i in range(header_index + 1, len(rows)) if not _is_subheader(rows[i]))
    return header_index, next(below, header_index + 1)


def _locate_numeric_header(rows: list[Row], first: int, width: int) -> tuple[int | None, int]:
    """A row with values is still a header if it has a word above a column of values, or if it
    labels periods or quantiles."""
    while first and len(rows[first - 1]) == width and rows[first - 1][0][:1].isdigit():
        first -= 1
    below = [row for row in rows[first + 1 :] if len(row) == width]
    starts_with_word = not _VALUE.fullmatch(rows[first][0])
    is_above_values = all(_VALUE.fullmatch(row[0]) for row in below)
    if below and starts_with_word and (is_above_values or _has_value_labels(rows[first], below)):
        return first, first + 1
    return None, first


def _has_value_labels(row: Row, below: list[Row]) -> bool:
    """Return True for `id,0.1,0.9`, and for `Page,2021-01-01` above a row without that date."""
    if is_identifier_name(row[0]):
        return all(other[0] != row[0] for other in below)
    last = max(index for index, cell in enumerate(row) if cell)
    return count_dates([row[last]]) > count_dates([other[last] for other in below])


def _is_data_row(row: Row, width: int) -> bool:
    """One value is not enough, as metadata such as `Exported,2021-02-01,,,` has one too."""
    has_values = _count_values(row) >= (2 if width > 2 else 1)
    return len(row) >= width and has_values and not _is_header_candidate(row, width)


def _is_header_candidate(row: Row, width: int) -> bool:
    is_mostly_filled = 2 * sum(map(bool, row)) > width - (not row[0])
    # A wide table's assets may be numbers, but its time column has a name.
    has_time_name = any(normalize_name(cell) in (*DATE_NAMES, "time", "timestamp") for cell in row)
    return is_mostly_filled and (has_time_name or not _count_values(row))


def _is_subheader(row: Row) -> bool:
    """Return whether a row below the header holds units or tickers."""
    has_numbers = _count_values(row) or re.search("[0-9]{2}", "".join(row))
    return not has_numbers or normalize_name(row[0]) in ("price", "ticker")


def _count_values(row: Row) -> int:
    return sum(_VALUE.fullmatch(cell) is not None for cell in row)


def _count_distinct_words(row: Row) -> int:
    return len({cell for cell in row if cell and not _VALUE.fullmatch(cell)})


def _create_names(path: Path, row: Row, reading: Reading, notes: Notes) -> Row:
    if reading.column_names:
        if len(reading.column_names) != len(row):
            raise WalkfoldError(
                f"{path} has {len(row)} columns, but {len(reading.column_names)} are named by "
                f"{format_read_option('column_names')}. Name each column once."
            )
        return list(reading.column_names)
    is_kline_wide = len(row) >= len(KLINE_NAMES) and not any(row[len(KLINE_NAMES) :])
    if is_kline_wide and all(re.fullmatch(r"1(\D?\d){12,16}", row[i]) for i in (0, 6)):
        notes.add("There is no header, so the columns are named as Binance names its klines.")
        return KLINE_NAMES
    option = format_read_option("column_names")
    notes.add(f"There is no header, so the columns are numbered. See {option}.")
    return [""] * len(row)


def _complete_names(path: Path, names: Row, data: list[Row]) -> Row:
    """Return a unique name for each field, numbering the unnamed fields that hold values."""
    while names and not names[-1]:
        names = names[:-1]
    width = max(len(names), _find_modal_width(data)[0])
    is_used = [any(any(row[i : i + 1]) for row in data) for i in range(width)]
    if names and any(is_used[len(names) :]) and not any(len(row) == len(names) for row in data):
        raise WalkfoldError(
            f"{path} names {len(names)} columns, but its rows have {width} fields. Name every "
            "column, and put numbers that contain the separator in quotes."
        )
    names = names + [""] * (width - len(names))
    names = [name or (f"column_{i + 1}" if is_used[i] else "") for i, name in enumerate(names)]
    return validate_column_names(path, names)
