"""Directories, partitions, wide tables and key inference."""

from datetime import date, datetime

import polars as pl
import pytest

from walkfold.core.column_names import normalize_case
from walkfold.ingest import find_keys, scan, scan_table
from walkfold_features import Keys, WalkfoldError

EARLY, LATE = "t,Close\n1,10\n2,20\n", "t,Close\n3,30\n4,40\n"
JANUARY_13, JANUARY_14 = datetime(2021, 1, 13), datetime(2021, 1, 14)


@pytest.mark.parametrize(
    ("names", "assets"),
    [
        (["AAPL.csv", "BRK.B.csv"], ["AAPL", "BRK.B"]),
        (["BTC-USD.csv", "MAR.csv"], ["BTC-USD", "MAR"]),
        (["AAPL/prices.csv", "MSFT/prices.csv"], ["AAPL", "MSFT"]),
        (["BTCUSDT-1m-2024-12.csv", "ETHUSDT-1m-2024-12.csv"], ["BTCUSDT", "ETHUSDT"]),
        (["2002.T.csv", "7203.T.csv"], ["2002.T", "7203.T"]),
    ],
)
def test_each_file_names_its_asset(ingest, names, assets):
    table, _ = ingest(dict.fromkeys(names, EARLY))
    assert table.select("t", "asset").rows() == [(t, asset) for t in (1, 2) for asset in assets]


@pytest.mark.parametrize(
    "names",
    [
        ["BTCUSDT-5m-2024-12.csv", "BTCUSDT-5m-2025-01.csv"],
        ["part-0.csv", "part-1.csv"],
        ["0.csv", "1.csv"],
        ["old_BTCUSDT.csv", "new_BTCUSDT.csv"],
        ["prices_jan.csv", "prices_feb.csv"],
        ["train.csv", "supplemental_train.csv"],
    ],
)
def test_files_of_successive_periods_are_one_series(ingest, names):
    table, _ = ingest(dict(zip(names, [EARLY, LATE], strict=True)))
    assert table.rows() == [(1, 10), (2, 20), (3, 30), (4, 40)]


def test_the_files_setting_overrides_the_names(ingest):
    assert ingest({"old.csv": EARLY, "new.csv": LATE}, files="parts")[1].assets == 1
    assert ingest({"1.csv": EARLY, "2.csv": LATE}, files="assets")[1].assets == 2


def test_files_may_differ_in_case_order_types_and_extra_columns(ingest):
    other = "CLOSE ; T;Volume\n1,5;1;7\n"
    table, summary = ingest({"A.csv": EARLY, "B.csv": other, "README.txt": "x"}, asset="coin")
    assert table.select("t", "coin", "Close", "Volume").rows() == [
        (1, "A", 10, None),
        (1, "B", 1.5, 7),
        (2, "A", 20, None),
    ]
    assert "README.txt" in str(summary)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("cached_bytes", [0, 10**6])
def test_concatenated_files_keep_their_own_rows(ingest, monkeypatch, suffix, cached_bytes):
    monkeypatch.setattr(scan, "MAX_CACHED_BYTES", cached_bytes)
    frames = {asset: pl.DataFrame({"t": range(asset), "x": asset}) for asset in (3, 1, 70, 2)}
    table, _ = ingest(
        {
            f"{asset}.{suffix}": frame.write_csv() if suffix == "csv" else frame
            for asset, frame in frames.items()
        }
    )
    assert table.rows() == sorted(
        ((t, asset, str(asset)) for asset in frames for t in range(asset)),
        key=lambda row: (row[0], row[2]),
    )


def test_files_with_equal_headers_may_differ_in_format(ingest):
    table, _ = ingest({"A.csv": "date;x\n13/01/2021;1,5\n", "B.csv": "date;x\n01/13/2021;2.5\n"})
    assert table.rows() == [(JANUARY_13, 1.5, "A"), (JANUARY_13, 2.5, "B")]


def test_files_keep_the_finest_of_their_times(ingest):
    times = {
        "A": pl.Series([1], dtype=pl.Datetime("ms")),
        "B": pl.Series([1]).cast(pl.Datetime("ns")),
    }
    table, _ = ingest(
        {f"{name}.parquet": column.to_frame("time") for name, column in times.items()}
    )
    assert table["time"].to_physical().to_list() == [1, 10**6]


@pytest.mark.parametrize("by", ["farm", "x"])
def test_the_asset_is_found_in_any_order_of_rows(by):
    rows = pl.select(n=pl.int_range(9000)).select(
        t=pl.col("n") // 3, farm=pl.format("f{}", pl.col("n") % 3), x=pl.col("n").hash()
    )
    assert find_keys(rows.sort(by).lazy()).asset == "farm"


def test_a_declared_time_of_day_stays_a_column(tmp_path):
    (tmp_path / "a.csv").write_text("date,time\n2021-01-13,930\n2021-01-13,1000\n")
    table = scan_table([tmp_path], time={"date": 10_000, "time": 1})
    assert table.collect().rows() == [(JANUARY_13, 930), (JANUARY_13, 1000)]


def test_results_of_runs_are_not_read_as_data(ingest):
    run = {"submissions/first/identity": "", "submissions/first/predictions.csv": LATE}
    assert ingest({"A.csv": EARLY, "requirements.txt": "walkfold", **run})[1].rows == 2


def test_directory_links_are_followed_without_cycles(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.csv").write_text(EARLY)
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/circle").symlink_to(tmp_path / "data")
    assert scan_table([tmp_path / "data"]).collect().height == 2


def test_partition_directories_become_columns(ingest):
    part = pl.DataFrame({"symbol_id": [1, 0], "x": [0.5, 1.5]})
    table, _ = ingest({f"date_id={day}/part-0.parquet": part for day in (10, 2)} | {"_SUCCESS": ""})
    assert table.rows() == [(2, 0, 1.5), (2, 1, 0.5), (10, 0, 1.5), (10, 1, 0.5)]


def test_files_in_different_epoch_units_are_brought_to_the_finest(ingest):
    files = {"2024.csv": "time,x\n1735689300000,1\n", "2025.csv": "time,x\n1735689600000000,2\n"}
    table, summary = ingest(files)
    assert table["time"].to_list() == [1735689300000000, 1735689600000000]
    assert summary.span == "2024-12-31 23:55:00 to 2025-01-01"


@pytest.mark.parametrize(
    ("header", "settings"),
    [
        ("Date,Close_A,Close_B,Open_A,Open_B", {"layout": "wide"}),
        ("Date,A.Close,B.Close,A.Open,B.Open", {"layout": "wide"}),
        ("Price,Close,Close,Open,Open\nTicker,A,B,A,B\nDate,,,,", {}),
        ("Ticker,A,B,A,B\nPrice,Close,Close,Open,Open\nDate,,,,", {}),
    ],
)
def test_wide_table_with_several_fields(ingest, header, settings):
    table, _ = ingest(f"{header}\n2021-01-13,1,,3,\n2021-01-14,5,6,7,8\n", **settings)
    assert table.columns == ["Date", "asset", "Close", "Open"]
    assert table.rows() == [
        (JANUARY_13, "A", 1, 3),
        (JANUARY_14, "A", 5, 7),
        (JANUARY_14, "B", 6, 8),
    ]


def test_wide_table_of_numbered_assets(ingest):
    table, _ = ingest("Date,7203,6758\n2021-01-13,1.5,2.5\n", layout="wide", value_name="Price")
    assert table.select("asset", "Price").rows() == [("6758", 2.5), ("7203", 1.5)]


def test_scan_honors_projection_filter_and_limit(tmp_path, small_blocks):
    frame = pl.DataFrame({"t": range(200), "x": range(200), "y": 0.5})
    frame.write_parquet(tmp_path / "a.parquet")
    table = scan_table([tmp_path / "a.parquet"])
    for query in (
        lambda rows: rows.filter(pl.col("x") > 90).select("t").head(40),
        lambda rows: rows.head(120).filter(pl.col("x") > 90),
        lambda rows: rows.select(pl.len()),
    ):
        assert query(table).collect().equals(query(frame))


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        ({"x": [0.5], "when": [JANUARY_13]}, Keys("when", None, "us")),
        ({"Date": [date(2021, 1, 1)], "TICKER": ["A"]}, Keys("Date", "TICKER", "us")),
        ({"timestamp": [1514764860], "Asset_ID": [2]}, Keys("timestamp", "Asset_ID", "s")),
        ({"open_time": [1514764860000], "x": [1]}, Keys("open_time", None, "ms")),
        ({"ts": [1514764860 * 10**9]}, Keys("ts", None, "ns")),
        ({"id": [1, 2], "time_id": [7, 8]}, Keys("time_id", None, None)),
        ({"t": [1, 1, 2, 2], "farm": list("abab")}, Keys("t", "farm", None)),
        ({"date": [JANUARY_13] * 2, "unix": [1610496000, 1610496060]}, Keys("unix", None, "s")),
    ],
)
def test_unambiguous_keys_are_inferred(columns, keys):
    assert find_keys(pl.LazyFrame(columns)) == keys


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({}, "could be 'date_id' or 'time_id'"),
        ({"time": "date_idd"}, "Did you mean 'date_id'"),
        ({"time": "x"}, "dates or whole numbers"),
        ({"time": "date_id", "asset": "coin"}, "no column 'coin'"),
    ],
)
def test_ambiguous_or_invalid_keys_are_rejected(declared, message):
    with pytest.raises(WalkfoldError, match=message):
        find_keys(pl.LazyFrame({"date_id": [1], "time_id": [1], "x": [0.5]}), **declared)


def test_keys_of_narrow_integer_types(ingest):
    frame = pl.DataFrame({"date": [3], "symbol_id": [1]}, {"date": pl.Int16, "symbol_id": pl.Int8})
    assert ingest({"a.parquet": frame})[0].equals(frame)


def test_names_match_whatever_their_case():
    frame = pl.LazyFrame({"<DATE>": [1], "close": [1.0], "Open": [1.0], "open": [2.0]})
    assert find_keys(frame, time="date").time == "<DATE>"
    renamed = normalize_case(frame, ["Close", "Open", "Volume"])
    assert renamed.collect_schema().names() == ["<DATE>", "Close", "Open", "open"]
