"""One table gives the same result in every file format."""

import bz2
import gzip
import io
import lzma
import re
import time
import zipfile
from datetime import UTC, datetime, timedelta, timezone

import polars as pl
import pyarrow as pa
import pytest

from walkfold_features import WalkfoldError

ROWS = [
    (datetime(2021, 1, day, 15, 30), asset, 1200.5 + day, -0.25 * day, 1_000_000 + day)
    for day in (4, 5, 13, 14)
    for asset in ("NA", "Ørsted")
]
NAMES = ["Date", "Symbol", "Close", "Change", "Volume"]


def format_table(separator=",", date="%Y-%m-%d %H:%M:%S", number=str, cell=str):
    format_date = date if callable(date) else lambda timestamp: timestamp.strftime(date)
    rows = [[format_date(row[0]), row[1], *map(number, row[2:])] for row in ROWS]
    return "".join(separator.join(map(cell, row)) + "\n" for row in [NAMES, *rows])


def quote_cell(text):
    return f'"{text}"'


def build_zip(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("inner.csv", data)
    return buffer.getvalue()


def format_new_york_time(timestamp):
    return timestamp.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=-5))).isoformat()


CLEAN = format_table()
HEADER, *LINES = CLEAN.splitlines(keepends=True)
BODY = "".join(LINES)
EUROPEAN = str.maketrans(",.", ".,")
FORMATS = {
    "clean": CLEAN,
    "tabs": format_table("\t"),
    "pipes": format_table("|"),
    "spaces after separators": format_table(", "),
    "spaces before quotes": format_table(", ", cell=quote_cell),
    "padded cells": format_table(cell=" {} ".format),
    "decimal commas": format_table(";", number=lambda n: str(n).replace(".", ",")),
    "quoted decimal commas": format_table(
        number=lambda n: str(n).replace(".", ","), cell=quote_cell
    ),
    "thousands commas": format_table(number="{:,}".format, cell=quote_cell),
    "thousands points": format_table(";", number=lambda n: f"{n:,}".translate(EUROPEAN)),
    "thousands spaces": format_table(";", number=lambda n: f"{n:,}".replace(",", "\u202f")),
    "suffixes": format_table(number=lambda n: f"{n / 1000}K"),
    "percentages": format_table(number=lambda n: f"{n * 100}%"),
    "currency": format_table(number=lambda n: f"${n}"),
    "brackets": format_table(number=lambda n: f"({-n})" if n < 0 else str(n)),
    "typographic minus": format_table(number=lambda n: str(n).replace("-", "\u2212")),
    "day first": format_table(date="%d/%m/%Y %H:%M"),
    "month first": format_table(date="%m/%d/%Y %I:%M %p"),
    "short years": format_table(date="%d.%m.%y %H:%M"),
    "month names": format_table(date="%B %d, %Y %H:%M", cell=quote_cell),
    "compact dates": format_table(date="%Y%m%d %H%M%S"),
    "digits only": format_table(date="%Y%m%d%H%M"),
    "zulu": format_table(date="%Y-%m-%dT%H:%M:%S.000Z"),
    "offsets": format_table(date=format_new_york_time),
    "zone names": format_table(date=lambda d: f"{d - timedelta(hours=5)} EST"),
    "weekdays": format_table(date="%a, %d %b %Y %H:%M:%S GMT", cell=quote_cell),
    "serials": format_table(
        date=lambda d: f"{(d - datetime(1899, 12, 30)) / timedelta(days=1):.7f}"
    ),
    "two date spellings": CLEAN.replace("2021-01-13 15:30:00", "13 Jan 2021 15:30"),
    "date and time apart": format_table(date="%Y.%m.%d,%H:%M").replace("Date,", "Date,Time,"),
    "date and time as digits": format_table(date="%Y%m%d,%H%M%S").replace("Date,", "Date,Time,"),
    "date and time without seconds": format_table(date="%Y%m%d %H%M"),
    "date and zoned time apart": format_table(
        date=lambda d: format_new_york_time(d).replace("T", ",")
    ).replace("Date,", "Date,Time,"),
    "newest first": HEADER + "".join(reversed(LINES)),
    "title": "Prices, daily\n\n" + CLEAN,
    "export details": "Exported,2021-02-01,,,\nRows,8,,,\n,,,,\n" + CLEAN,
    "separator line": "sep=;\n" + format_table(";"),
    "group names": "Key,Key,Price,Price,Size\n" + CLEAN,
    "units": HEADER + "UTC,,USD,USD,shares\n" + BODY,
    "blank rows": HEADER + "\n".join(LINES) + ",,,,\n  \n\n",
    "many blank rows": HEADER + "\n" * 150 + BODY,
    "header repeated": HEADER + "".join(LINES[:3]) + HEADER + "".join(LINES[3:]),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "no last line end": CLEAN.rstrip(),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": format_table("\t").encode("utf-16"),
    "gzip": {"a.csv.gz": gzip.compress(CLEAN.encode())},
    "bzip2": {"a.csv.bz2": bz2.compress(CLEAN.encode())},
    "xz": {"a.CSV.XZ": lzma.compress(CLEAN.encode())},
    "zstd": {"a.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True)},
    "zip": {"a.zip": build_zip(CLEAN)},
    "parquet": {"a.parquet": pl.DataFrame(ROWS, NAMES, orient="row")},
    "feather": {"a.feather": pl.DataFrame(ROWS, NAMES, orient="row")},
    "parquet with text dates": {
        "a.parquet": pl.read_csv(format_table(date="%d/%m/%Y %H:%M").encode())
    },
    "parquet with a zone": {
        "a.parquet": pl.DataFrame(ROWS, NAMES, orient="row").with_columns(
            pl.col("Date").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"),
            pl.col("Symbol").cast(pl.Categorical),
        )
    },
}


@pytest.mark.parametrize("format_name", FORMATS)
def test_result_equals_that_of_the_clean_file(ingest, format_name):
    table, _ = ingest(FORMATS[format_name])
    assert table.columns == NAMES
    assert table.rows() == ROWS


def test_result_does_not_depend_on_the_time_zone(ingest):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "America/New_York")
        time.tzset()
        table, summary = ingest(CLEAN)
    time.tzset()
    assert table.rows() == ROWS
    assert summary.span == "2021-01-04 15:30:00 to 2021-01-14 15:30:00"


@pytest.mark.parametrize("missing", ["", "null", "NULL", "N/A", "#N/A", "NaN", "None", "-"])
def test_missing_numbers_are_counted(ingest, missing):
    table, summary = ingest(CLEAN.replace("1204.5", missing, 1))
    assert table["Close"].fill_nan(None).to_list() == [None] + [row[2] for row in ROWS[1:]]
    assert summary.missing == {"Close": 1}


@pytest.mark.parametrize(
    ("format_name", "note"),
    [
        ("percentages", "Percentages in 'Close'"),
        ("suffixes", "Suffixes in 'Volume'"),
        ("decimal commas", "decimal comma"),
        ("offsets", "brought to UTC"),
        ("title", "Lines above the data"),
        ("blank rows", "Blank rows"),
        ("serials", "serial numbers"),
        ("date and time apart", "time of day in 'Time'"),
        ("windows", "cp1252"),
    ],
)
def test_summary_reports_each_conversion(ingest, format_name, note):
    assert note in str(ingest(FORMATS[format_name])[1])
    assert note not in str(ingest(CLEAN)[1])


@pytest.mark.parametrize(
    ("text", "name", "value", "expected"),
    [
        ("date,x\n01/02/2021,1\n01/03/2021,2", "date_order", "dmy", (datetime(2021, 2, 1), 1)),
        ("date,x\n01/02/2021,1\n01/03/2021,2", "date_order", "mdy", (datetime(2021, 1, 2), 1)),
        ("date,x\n21-01-13,1\n21-01-14,2", "date_order", "ymd", (datetime(2021, 1, 13), 1)),
        ("t;x\n1;1,234\n2;2,345", "decimal", ",", (1, 1.234)),
        ("t;x\n1;1,234\n2;2,345", "decimal", ".", (1, 1234)),
        ("t;x\n1;1.234\n2;2.345", "decimal", ",", (1, 1234)),
        ("t,x\n1,halted\n2,5\n3,6", "missing_values", ("Halted",), (1, None)),
        ("t,x\n1,halted\n2,5\n3,6", "text_columns", ("x",), (1, "halted")),
        ("t,x\n1,5\n1,6", "duplicates", "last", (1, 6)),
    ],
)
def test_ambiguity_error_names_the_option_that_resolves_it(ingest, text, name, value, expected):
    with pytest.raises(WalkfoldError, match=name):
        ingest(text)
    assert ingest(text, **{name: value})[0].row(0) == expected


def test_an_invalid_choice_is_rejected(ingest):
    with pytest.raises(WalkfoldError, match='duplicates = "refuse" or "first" or "last"'):
        ingest(CLEAN, duplicates="frist")


@pytest.mark.parametrize("header", ["date,x,y\n", ""])
def test_a_first_row_with_no_numbers_is_still_data(ingest, header):
    assert ingest(f"{header}2021-01-13,,\n2021-01-14,1,2\n2021-01-15,3,4\n")[1].rows == 3


def test_declared_encoding_and_column_names(ingest):
    text = "1,Жилищ,2.5\n2,Жилищ,3.5\n".encode("cp1251")
    table, _ = ingest(text, encoding="cp1251", column_names=("t", "asset", "x"))
    assert table.row(0, named=True) == {"t": 1, "asset": "Жилищ", "x": 2.5}


def test_utf8_with_only_symbols_is_not_taken_for_windows_text(ingest):
    table, _ = ingest("t,x\n" + "".join(f"{t},\u22120.2{t}\n" for t in range(9)))
    assert table["x"][0] == -0.2


def test_ticker_keeps_its_leading_zeros(ingest):
    table, _ = ingest("t,symbol,x\n1,000001,2\n1,600000,3\n")
    assert table["symbol"].to_list() == ["000001", "600000"]


def test_nanoseconds_are_preserved(ingest):
    table, _ = ingest("time,x\n2021-01-01 00:00:00.000000001,1\n2021-01-01 00:00:00.000000002,2")
    assert (table["time"].to_physical() % 1000).to_list() == [1, 2]


def test_two_digit_years_can_be_in_the_twentieth_century(ingest):
    table, _ = ingest("date,x\n12/31/62,1\n12/31/21,2\n")
    assert table["date"].dt.year().to_list() == [1962, 2021]


def test_a_zone_name_with_several_meanings_is_rejected(ingest):
    with pytest.raises(WalkfoldError, match="CST does not name one time zone"):
        ingest("time,x\n2021-03-13 09:30 CST,1\n")


def test_hours_and_minutes_join_their_date_unless_they_may_be_steps(ingest):
    table, _ = ingest("date,time,x\n20210313,5,1\n20210313,930,2\n20210313,1600,3\n")
    assert table["date"].dt.strftime("%d %R").to_list() == ["13 00:05", "13 09:30", "13 16:00"]
    with pytest.raises(WalkfoldError, match="'time' is 90 in one and 100"):
        ingest("date,time\n20210313,90\n20210313,100\n")


def test_quoted_text_is_kept_as_it_is(ingest):
    table, _ = ingest('t, note\n1, "a, ""b"""\n2, NA\n')
    assert table["note"].to_list() == ['a, "b"', "NA"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_nonstandard_quotes_are_read_literally(ingest, line_end):
    lines = ["t,note", '1,5" nail', '2,"a"b', "", '3,""', '4,"a\rb"']
    table, _ = ingest(line_end.join(lines))
    assert table["note"].to_list() == ['5" nail', "ab", None, "a\rb"]


def test_ids_too_large_for_integers_stay_distinct(ingest):
    assert ingest(f"t,symbol\n1,{2**64}\n1,{2**64 + 1}\n")[1].assets == 2


@pytest.mark.usefixtures("small_blocks")
class TestBeyondTheSample:
    DAYS = "date,symbol,x\n" + "".join(f"2020-01-01,{600000 + n},1.5\n" for n in range(99))

    @pytest.mark.parametrize(
        ("late", "name", "value", "expected"),
        [
            ("01/02/2021,600000,1", "date_order", "mdy", ("2021-01-02 00:00:00.000000", "600000")),
            ("2021-01-02,000001,1", "text_columns", ["symbol"], ("2021-01-02", "000001")),
            ("2021-01-02 00:00:00.000000001,600000,1", "epoch_unit", "ns", ("0001", "600000")),
        ],
    )
    def test_a_late_ambiguous_format_is_rejected(self, ingest, late, name, value, expected):
        with pytest.raises(WalkfoldError, match=name):
            ingest(self.DAYS + late)
        date, symbol, _ = ingest(self.DAYS + late, **{name: value})[0].cast(pl.String).row(-1)
        assert expected[0] in date
        assert symbol == expected[1]

    def test_a_late_percentage_is_reported(self, ingest):
        table, summary = ingest(self.DAYS + "2021-01-02,600000,5%")
        assert table["x"][-1] == 0.05
        assert "Percentages in 'x'" in str(summary)

    def test_a_point_among_decimal_commas_separates_thousands(self, ingest):
        table, _ = ingest("t;x\n" + "".join(f"{t};1,5\n" for t in range(99)) + "99;1.234\n")
        assert table["x"][-1] == 1234

    def test_a_late_date_determines_the_date_order(self, ingest):
        times = [datetime(2021, 2, 1) + timedelta(hours=3 * step) for step in range(120)]
        table, _ = ingest(
            "date,x\n" + "".join(f"{timestamp:%d/%m/%Y %H:%M},1\n" for timestamp in times)
        )
        assert table["date"].to_list() == times

    def test_integer_prices_may_become_fractional(self, ingest):
        table, _ = ingest("t,x\n" + "".join(f"{t},100\n" for t in range(300)) + "300,100.5\n")
        assert table["x"][-1] == 100.5

    def test_line_ends_in_quotes_stay_in_their_row(self, ingest):
        table, _ = ingest("t,note\n" + "".join(f'{t},"a\n""b"",\nc"\n' for t in range(200)))
        assert table.rows() == [(t, 'a\n"b",\nc') for t in range(200)]

    def test_finer_epochs_need_their_unit_declared(self, ingest):
        text = "time,x\n" + "".join(f"{1_600_000_000 + t},1\n" for t in range(99))
        text += "1600000100500,1\n"
        with pytest.raises(WalkfoldError, match=re.escape('epoch_unit = "ms"')):
            ingest(text)
        times = ingest(text, epoch_unit="ms")[0]["time"]
        assert (times[0], times[-1]) == (1_600_000_000_000, 1_600_000_100_500)
