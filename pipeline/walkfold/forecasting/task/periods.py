"""The headers of wide tables, which have one column per period."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import polars as pl

from walkfold.core.column_names import TIME_NAMES, rank_columns
from walkfold.ingest import Reading, scan_table

MIN_PERIOD_COUNT = 3
_NUMBERED_LABEL = re.compile(r"(\D*)(\d+)")
_DATE_LABEL = re.compile(
    r"(?i)(\d{1,4}|[a-z]{3,9})[-/. ](\d{1,4}|[a-z]{3,9}[-/. ]\d+)([-/.,: T\d]*)"
)


def find_period_columns(columns: Sequence[str]) -> list[str]:
    """Return the headers that are dates or consecutive labels such as d_1, d_2, d_3."""
    if rank_columns(columns, TIME_NAMES):
        return []
    by_prefix = defaultdict(list)
    for name in columns:
        if match := _NUMBERED_LABEL.fullmatch(name):
            by_prefix[match[1]].append(name)
    numbered = max(by_prefix.values(), key=len, default=[])
    numbers = get_label_numbers(numbered)
    if len(numbers) >= MIN_PERIOD_COUNT and all(a + 1 == b for a, b in pairwise(numbers)):
        return numbered
    return [name for name in columns if is_date_label(name)]


def get_label_prefix(label: str) -> str:
    return label.rstrip("0123456789")


def get_label_numbers(labels: Iterable[str]) -> list[int]:
    return [int(label.removeprefix(get_label_prefix(label))) for label in labels]


def parse_dates(labels: pl.Series, reading: Reading) -> pl.Series | None:
    """Return `labels` as dates, or None if they are not dates."""
    if not is_date_label(labels[0]):
        return None
    dates = scan_table(labels.to_frame("date"), reading).collect().to_series()
    return dates if dates.dtype.is_temporal() else None


def is_date_label(label: str) -> bool:
    is_date = _DATE_LABEL.fullmatch(label) and re.search(r"\d{4}|\d[-/.]\d+[-/.]\d", label)
    return bool(is_date or re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", label))
