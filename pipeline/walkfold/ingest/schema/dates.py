"""Parses dates and times to UTC from text, Unix times, 20210131 and spreadsheet serials."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import compress, product
from typing import Any, Literal

import polars as pl

from walkfold.config.read_options import format_read_option
from walkfold.core.column_names import DATE_NAMES, is_time_name, normalize_name
from walkfold.ingest.source import mask_values
from walkfold_features.errors import WalkfoldError

type Precision = Literal["us", "ns"]
DATE_ORDERS = ("dmy", "mdy", "ymd")
DATETIME_RANGE = (datetime(1678, 1, 1), datetime(2262, 1, 1))
TWO_DIGIT_YEAR_PIVOT = 2050
"""A two-digit year of 50 or more is read as 19xx."""
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d %B %Y", "%d-%B-%Y", "%d%B%Y", "%B %d, %Y"),
    *("%B %d %Y", "%Y-%B-%d", "%d-%B-%y", "%d %B %y", "%a, %d %B %Y", "%A, %B %d, %Y"),
)
_MONTH_FORMATS = ("%Y-%m", "%B %Y")
_ORDERED_FORMATS = {
    "dmy": ("%d/%m/%Y", "%d/%m/%y"),
    "mdy": ("%m/%d/%Y", "%m/%d/%y"),
    "ymd": ("%y/%m/%d",),
}
# Whole seconds come first, as polars has a faster parser for formats of fixed width.
_TIME_FORMATS = (
    *("%H:%M:%S", "%H:%M:%S%.f", "%H:%M"),
    *("%I:%M:%S %p", "%I:%M %p", "%I:%M%p", "%H%M%S", "%H%M"),
)
_OFFSET_FORMATS = ("", "%#z", " GMT%#z", " UTC%#z")
UTC_OFFSET_HOURS = {
    **{"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"MSK": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"NZST": 12, "NZDT": 13, "EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
}
"""CST and IST are left out, since each stands for zones of several large markets."""
MAX_DATE_LENGTH = 60
_TIME_SEPARATOR = r"(?<=.{6})(T|,? +)(?=[0-9]{1,2}:[0-9]{2}|[0-9]{4})"
_ZONE_ABBREVIATION = r"(.*[0-9M]) ([A-Z]{3,4})"
_NUMERIC_DATE = r"^[0-9]{1,2}[-./][0-9]{1,2}[-./][0-9]{2,}"
_NANOSECONDS = r"\.[0-9]{6}0*[1-9]"
_WEEKDAY = "(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,"
_MONTH_NAME = "(?i)(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CANONICAL_DIGITS = {1: "1", 2: "01", 4: "2001", 6: "010101", 8: "20010101"}
UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
EPOCH_RANGES = {unit: (10**8 * n, 41 * 10**8 * n) for unit, n in UNITS_PER_SECOND.items()}
"""From 1973 to 2099. The ranges are disjoint, so a value's magnitude determines its unit."""
UNIX_EPOCH_SERIAL = 25_569
SERIAL_DATE_RANGE = (20_000, 70_000)


def to_datetimes(text: pl.Series, order: str | None, precision: Precision = "us") -> pl.Series:
    """Parse stripped text one format at a time, and stop at the first invalid value.

    That value is the first null of the result. Without an `order`, 01/02/2021 is invalid.
    """
    dates = pl.Series(text.name, dtype=pl.Datetime(precision)).extend_constant(None, len(text))
    rest = text
    while rest.count():
        first = rest.is_not_null().arg_max() or 0
        if (date_format := _infer_format(_canonicalize(rest[first]), order)) is None:
            break
        parsed = _parse_format(rest, date_format, precision)
        dates = parsed if rest is text else dates.fill_null(parsed)
        if parsed.count() == rest.count() or parsed[first] is None:
            break
        rest = mask_values(rest, parsed.is_not_null())
    return dates


def to_durations(times: pl.Series, precision: Precision) -> pl.Series:
    """Return times of day as durations since midnight UTC, with nulls as in `to_datetimes`."""
    datetimes = to_datetimes("1970-01-01 " + times, None, precision)
    return datetimes.cast(pl.Int64).cast(pl.Duration(precision))


def count_dates(values: list[str]) -> int:
    """Count the values that are dates in any order of day and month."""
    two_parts = r"[0-9][^0-9]+[0-9]|[A-Za-z]{3} [0-9]{4}"
    number = r"[-+]?[0-9]*[.,][0-9]*([eE][-+]?[0-9]+)?"
    unparsed = [re.sub(_NANOSECONDS, ".0", v) for v in values if re.search(two_parts, v)]
    unparsed = candidates = [value for value in unparsed if not re.fullmatch(number, value)]
    for order in DATE_ORDERS:
        for date_format in {
            _infer_format(_canonicalize(value), order) or "" for value in unparsed
        } - {""}:
            failed = _parse_format(pl.Series(unparsed, dtype=pl.String), date_format).is_null()
            unparsed = list(compress(unparsed, failed))
    return len(candidates) - len(unparsed)


def has_zone(value: str) -> bool:
    has_offset = re.search(r":[0-9.]+ ?(GMT|UTC)?[-+][0-9:]+$", value) is not None
    return has_offset or bool(UTC_OFFSET_HOURS.get(value.rpartition(" ")[2]))


def suggest_date_fix(value: str) -> str | None:
    """Return a hint for a value that is invalid only because of its suffix."""
    match = re.fullmatch(_ZONE_ABBREVIATION, value)
    if match and match[2] not in UTC_OFFSET_HOURS and count_dates([match[1]]):
        return f"{match[2]} does not name one time zone. Replace it with an offset such as -06:00."
    if re.search(_NANOSECONDS, value):
        return f"If only later rows have nanoseconds, set {format_read_option('epoch_unit', 'ns')}."
    return None


def has_ambiguous_date_order(text: pl.Series) -> bool:
    return text.str.contains(_NUMERIC_DATE).any()


def infer_precision(text: pl.Series, declared: str = "auto") -> Precision:
    return "ns" if declared == "ns" or text.str.contains(_NANOSECONDS).any() else "us"


def infer_date_orders(blocks: Iterable[pl.Series]) -> tuple[list[str], str | None]:
    """Return the valid date orders and an example date. Stop once one order remains."""
    orders, example = list(DATE_ORDERS), None
    for text in blocks:
        days = text.str.extract(_NUMERIC_DATE, 0).drop_nulls().unique(maintain_order=True)
        if days.is_empty():
            continue
        parsed, example = {order: to_datetimes(days, order) for order in orders}, days[0]
        max_count = max(dates.count() for dates in parsed.values())
        orders = [order for order in orders if parsed[order].count() == max_count]
        # 31/01/24 could always be 2031-01-24, so year first must also give the shortest span.
        is_ymd_valid = max_count and "ymd" in orders
        if is_ymd_valid and _compute_span(parsed["ymd"]) > _compute_span(parsed[orders[0]]):
            orders.remove("ymd")
        if len(orders) == 1 or not max_count:
            return orders[:1], example
    return orders, example


def infer_epoch_units(times: pl.Series) -> list[str]:
    """Return the units present, coarsest first, or none if any value is not a Unix time."""
    if unit := _find_single_unit(times):
        return [unit]
    counts = {unit: _is_in_unit(times, unit).sum() for unit in UNITS_PER_SECOND}
    units = [unit for unit, count in counts.items() if count]
    return units if sum(counts.values()) == times.count() else []


def convert_epoch_unit(times: pl.Series, unit: str) -> pl.Series:
    """Convert Unix times to `unit`. Return the same object if no value changes."""
    if _find_single_unit(times) == unit:
        return times
    converted = times
    for other, per_second in UNITS_PER_SECOND.items():
        if other == unit or not (rows := _is_in_unit(times, other).fill_null(False)).any():
            continue
        values = times.filter(rows).cast(pl.Int64)
        if per_second < UNITS_PER_SECOND[unit]:
            values = values * (UNITS_PER_SECOND[unit] // per_second)
        elif (values % (ratio := per_second // UNITS_PER_SECOND[unit]) == 0).all():
            values = values // ratio
        else:
            raise WalkfoldError(
                f"Column {times.name!r} is read in {unit}, but also holds finer Unix times, such "
                f"as {values[0]}. Set {format_read_option('epoch_unit', other)}."
            )
        converted = converted.cast(pl.Int64).scatter(rows.arg_true(), values)
    return converted


def detect_numeric_dates(sample: pl.Series) -> tuple[str, Callable[[pl.Series], pl.Series]] | None:
    """Return a description and a conversion function if the numbers encode dates."""
    if not sample.count() or not is_time_name(sample.name):
        return None
    is_integer = sample.dtype.is_integer() or (sample == sample.floor()).all()
    if not is_integer and infer_epoch_units(sample) == ["s"]:
        return "Unix times with fractions of a second", _convert_seconds
    name = normalize_name(sample.name)
    if "date" not in name and name not in DATE_NAMES:
        return None
    if is_integer and _convert_digits(sample).count() == sample.count():
        return "digits of year, month and day", _convert_digits
    if name in DATE_NAMES and sample.cast(pl.Float64).is_between(*SERIAL_DATE_RANGE).all():
        return "spreadsheet serial numbers", _convert_serials
    return None


def convert_numeric_dates(numbers: pl.Series) -> pl.Series:
    """Return datetimes, or `numbers` unchanged if they do not encode dates."""
    if detected := detect_numeric_dates(numbers):
        return detected[1](numbers)
    if infer_epoch_units(numbers):
        return convert_epoch_unit(numbers, "ns").cast(pl.Int64).cast(pl.Datetime("ns"))
    return numbers


def _compute_span(dates: pl.Series) -> timedelta:
    ordered = dates.drop_nulls().sort()
    return ordered[-1] - ordered[0]


def _canonicalize(value: str) -> str:
    """Return Monday, 1 January 2001 in the format of `value`, as a cache key for the format."""
    value = re.sub(_MONTH_NAME, "Jan", re.sub(_WEEKDAY, "Mon,", value))
    return re.sub(
        "[0-9]+", lambda run: _CANONICAL_DIGITS.get(len(run[0]), "0" * len(run[0])), value
    )


@lru_cache(maxsize=1024)
def _infer_format(value: str, order: str | None) -> str | None:
    """Return the strftime format of `value`, matching the date first and then the time."""
    ordered = _ORDERED_FORMATS.get(order or "", ())
    days = (*_DATE_FORMATS, *(day.replace("/", mark) for day in ordered for mark in "/.-"))
    zone = value.rpartition(" ")[2]
    zones = [f" {zone}"] if zone in UTC_OFFSET_HOURS else _OFFSET_FORMATS
    for match in re.finditer(_TIME_SEPARATOR, value[:MAX_DATE_LENGTH]):
        if day := _match_format(value[: match.start()], days):
            return _match_format(
                value, map("".join, product([day + match[0]], _TIME_FORMATS, zones))
            )
    return _match_format(value, (*days, *_MONTH_FORMATS))


def _match_format(value: str, formats: Iterable[str]) -> str | None:
    series, characters = pl.Series([value]), set(value)
    # Each attempt is a polars query, so skip formats whose punctuation is absent.
    candidates = (f for f in formats if set(re.sub("%[.#]?.", "", f)) <= characters)
    return next((f for f in candidates if _parse_format(series, f).count()), None)


def _parse_format(text: pl.Series, date_format: str, precision: Precision = "us") -> pl.Series:
    date, year = pl.first(), pl.first().dt.year()
    parsed = date.str.to_datetime(date_format, time_unit=precision, strict=False)
    dates = text.to_frame().lazy().select(parsed.dt.replace_time_zone(None))
    if "%y" in date_format:
        century = pl.when(year >= TWO_DIGIT_YEAR_PIVOT).then(pl.lit("-100y"))
        dates = dates.select(date.dt.offset_by(century.otherwise(pl.lit("0y"))))
    if hours := UTC_OFFSET_HOURS.get(date_format.rpartition(" ")[2]):
        dates = dates.select(date.dt.offset_by(f"{-hours}h"))
    datetimes = dates.collect(engine="in-memory").to_series()
    if precision == "us" and "%.f" in date_format:  # polars would drop the finer digits.
        datetimes = mask_values(datetimes, text.str.contains(_NANOSECONDS))
    return mask_values(datetimes, ~datetimes.is_between(*DATETIME_RANGE))


def _find_single_unit(times: pl.Series) -> str | None:
    bounds: list[Any] = [times.min() or 0, times.max() or 0]
    ranges = EPOCH_RANGES.items()
    return next((u for u, (low, high) in ranges if low <= bounds[0] and bounds[1] <= high), None)


def _is_in_unit(times: pl.Series, unit: str) -> pl.Series:
    return times.cast(pl.Int64, strict=False).is_between(*EPOCH_RANGES[unit])


def _convert_seconds(seconds: pl.Series) -> pl.Series:
    microseconds = (seconds.cast(pl.Float64) * 1e6).round()
    return microseconds.cast(pl.Int64, strict=False).cast(pl.Datetime("us"))


def _convert_digits(numbers: pl.Series) -> pl.Series:
    digits = numbers.cast(pl.Int64, strict=False).cast(pl.String)
    padded = digits.str.extract("^((?:19|20)[0-9]{6}(?:[0-9]{4}|[0-9]{6})?)$").str.pad_end(14, "0")
    return padded.str.to_datetime("%Y%m%d%H%M%S", time_unit="us", strict=False)


def _convert_serials(days: pl.Series) -> pl.Series:
    # Spreadsheets save too few digits for fractions of a second to mean anything.
    return _convert_seconds(((days.cast(pl.Float64) - UNIX_EPOCH_SERIAL) * 86_400).round())
