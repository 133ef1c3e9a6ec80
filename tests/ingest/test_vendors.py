"""Vendor export formats: small synthetic samples, and real files where available."""

from datetime import datetime

import pandas as pd
import polars as pl
import pytest

from walkfold.config.read_options import Reading
from walkfold.ingest import ingest_files
from walkfold_features import WalkfoldError

DAY = datetime(2024, 3, 14)


@pytest.mark.parametrize(
    ("text", "first_row"),
    [
        (
            "Price,Close,Volume\nTicker,XYZ,XYZ\nDate,,\n2024-03-14,2.5,100\n",
            {"Date": DAY, "Close": 2.5, "Volume": 100},
        ),
        (
            "Date,Open,Adj Close\n2024-03-14,null,null\n2024-03-15,1.5,2.5\n",
            {"Date": DAY, "Open": None, "Adj Close": None},
        ),
        (
            "https://prices.example\nunix,date,symbol,close,tradecount\n"
            "1710460800000,2024-03-15 00:00:00,A/B,2.0,7\n1710374400.0,2024-03-14,A/B,1.0,NULL\n",
            {"date": DAY, "unix": 1710374400000, "symbol": "A/B", "tradecount": None},
        ),
        (
            "1710374400000,1.0,2.0,0.5,1.5,9.0,1710374459999,12.0,3,4.0,6.0,0\n",
            {"open_time": 1710374400000, "high": 2.0, "close": 1.5, "count": 3},
        ),
        (
            '\ufeff"Date","Price","Vol.","Change %"\n"03/15/2024","1,211.9","1.2M","4.96%"\n'
            '"03/14/2024","1,037.8","65.59K","-0.40%"',
            {"Date": DAY, "Price": 1037.8, "Vol.": 65590, "Change %": -0.004},
        ),
        (
            "Dato;Åbning;Omsætning\r\n2024-03-15;93,05;105\r\n2024-03-14;94;107\r\n".encode(
                "latin-1"
            ),
            {"Dato": DAY, "Åbning": 94, "Omsætning": 107},
        ),
        (
            "<DATE>\t<TIME>\t<CLOSE>\n2024.03.14\t09:05:00\t1.118\n",
            {"<DATE>": DAY.replace(hour=9, minute=5), "<CLOSE>": 1.118},
        ),
    ],
    ids=["yfinance", "yahoo", "cryptodatadownload", "binance", "investing", "danish", "metatrader"],
)
def test_vendor_format_is_read(ingest, text, first_row):
    table, _ = ingest(text)
    assert table.columns[0] == next(iter(first_row))
    assert table.select(list(first_row)).row(0, named=True) == first_row


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("formats/yfinance*", {"skiprows": [1, 2]}),
        ("formats/cryptodatadownload*", {"skiprows": 1, "usecols": range(1, 10)}),
        ("formats/binance_futures*", {}),
        ("formats/binance_klines_headerless_ms*1m*", {"header": None}),
        ("formats/binance_klines_headerless_ms*5m*", {"header": None}),
        ("formats/binance_klines_headerless_us*", {"header": None}),
        ("formats/investing*", {"thousands": ",", "usecols": range(5)}),
        (
            "formats/european*",
            {"sep": ";", "decimal": ",", "encoding": "latin-1", "na_values": "I/T"},
        ),
        ("formats/metatrader*", {"sep": "\t"}),
        ("daily/B3SA3.SA_2007*", {}),
        ("daily/B3SA3.SA_2020*", {}),
        ("daily/SAP*", {}),
    ],
)
def test_real_file_matches_pandas_with_explicit_options(real_data, tmp_path, pattern, options):
    (path,) = real_data.glob(pattern)
    expected = pd.read_csv(path, **options)
    time = expected.columns[0]
    if not pd.api.types.is_numeric_dtype(expected[time]):
        expected[time] = pd.to_datetime(expected[time], format="mixed")
    expected = expected.drop_duplicates(time).sort_values(time)

    ingest_files([path], tmp_path / "out.parquet", reading=Reading(duplicates="first"))
    table = pl.read_parquet(tmp_path / "out.parquet").drop("unix", strict=False)
    actual = table.to_pandas().iloc[:, : expected.shape[1]].set_axis(expected.columns, axis=1)
    pd.testing.assert_frame_equal(
        actual, expected.reset_index(drop=True), check_dtype=False, rtol=1e-14
    )


def test_real_conflict_is_rejected(real_data, tmp_path):
    with pytest.raises(WalkfoldError, match="2017-12-18"):
        ingest_files(list(real_data.glob("formats/cryptodatadownload*")), tmp_path / "out.parquet")


def test_real_klines_continue_across_the_change_of_unit(real_data, tmp_path):
    summary = ingest_files(list(real_data.glob("formats/*BTCUSDT-5m*")), tmp_path / "out.parquet")
    assert (summary.rows, summary.assets, summary.gaps) == (600, 1, 0)
    assert (summary.usual_step, summary.time_unit) == (300 * 10**6, "us")
