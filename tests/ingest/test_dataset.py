"""From a competition's files, or a frame, to blocks of rows and side tables."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from walkfold import WalkfoldError
from walkfold.competitions import Competition, DataConfig, SideTableConfig
from walkfold.core.target import Target
from walkfold.ingest.dataset import load_dataset

ROWS = pl.DataFrame(
    {"t": [0, 0, 1, 1, 2, 2, 3], "id": [2, 1, 2, 1, 2, 1, 1], "Close": np.arange(1.0, 8), "y": 0.5}
)
FILES = {"train": "train.csv", "supplements": ("more.csv",), "assets": "assets.csv", "weight": "w"}


def create_competition(**data):
    return Competition(
        "c", DataConfig(**{"time": "t", "asset": "id"} | data), Target(1, "y"), "mse"
    )


@pytest.fixture
def directory(tmp_path):
    ROWS.head(6).write_parquet(tmp_path / "train.parquet")
    ROWS.tail(3).write_csv(tmp_path / "more.csv")
    (tmp_path / "assets.csv").write_text("id,w,name\n2,3.0,two\n1,1.5,one\n9,1,absent\n")
    return tmp_path


def test_rows_are_merged_sorted_and_weighted(directory):
    dataset = load_dataset(directory, create_competition(**FILES))
    expected = ROWS.sort("t", "id").with_columns(w=pl.col("id") * 1.5)
    expected = expected.with_columns(name=pl.col("id").replace_strict({1: "one", 2: "two"}))
    assert dataset.scan_rows().collect().equals(expected)
    assert dataset.asset_constants["w"] == {2: 3.0, 1: 1.5, 9: 1.0}
    assert (dataset.row_count, dataset.summary.duplicates) == (7, 2)
    frames = [block.frame for block in dataset.iter_blocks(["w"], rows=3)]
    assert pl.concat(frames).equals(expected["t", "id", "w"])
    assert len(frames) > 1
    assert sum(frame["t"].n_unique() for frame in frames) == 4


def test_the_cache_key_depends_on_content(directory):
    first = load_dataset(directory, create_competition(**FILES))
    assert load_dataset(directory, create_competition(**FILES)).directory == first.directory
    (directory / "assets.csv").write_text("id,w,name\n2,4.0,two\n1,1.5,one\n9,1,absent\n")
    edited = load_dataset(directory, create_competition(**FILES))
    assert edited.fingerprint != first.fingerprint
    assert edited.asset_constants["w"][2] == 4


@pytest.mark.parametrize(
    ("assets", "message"),
    [
        ("id,w\n1,1\n2,-1\n", "'w' is -1.* at id = 2"),
        ("id,w\n1,inf\n2,1\n", "'w' is inf at id = 1"),
        ("id,w\n1,1\n2,\n", "'w' is None at id = 2"),
        ("id,w\n1,0\n2,0\n", "0 throughout"),
        ("id,w\n1,1\n", "has none for id = 2"),
        ("id,w\n1,1\n2,1\n2,2\n", "several for id = 2"),
        ("id,mass\n1,1\n2,1\n", "no weight column 'w'"),
        ("key,w\n1,1\n2,1\n", "needs the rows' asset columns"),
    ],
)
def test_invalid_weights_are_rejected(directory, assets, message):
    (directory / "assets.csv").write_text(assets)
    with pytest.raises(WalkfoldError, match=message):
        load_dataset(directory, create_competition(**FILES))


def test_weights_in_the_rows_are_checked_too():
    with pytest.raises(WalkfoldError, match="at t = 0, id = 1"):
        load_dataset(ROWS.with_columns(w=float("nan")), create_competition(weight="w"))


@pytest.mark.parametrize(
    ("name", "message"), [("train.parquet", "train.csv"), ("assets.csv", "data.assets")]
)
def test_a_missing_file_is_named(directory, name, message):
    (directory / name).unlink()
    with pytest.raises(WalkfoldError, match=message):
        load_dataset(directory, create_competition(**FILES))


def test_an_empty_table_and_a_missing_column_are_rejected():
    with pytest.raises(WalkfoldError, match="no rows"):
        load_dataset(ROWS.clear(), create_competition())
    with pytest.raises(WalkfoldError, match="Did you mean 'Close'"):
        next(load_dataset(ROWS, create_competition()).iter_blocks(["Clos"]))


def test_frames_and_price_files_need_no_declaration(tmp_path):
    days = pd.date_range("2021-01-01", periods=4)
    prices = {name: pd.DataFrame({"Close": [1.0, 2, 3, 4]}, days.rename("Date")) for name in "AB"}
    for name, frame in prices.items():
        frame.to_csv(tmp_path / f"{name}.csv")
    undeclared = Competition("c", DataConfig(), Target(1), "mse")
    from_files = load_dataset(tmp_path, undeclared)
    from_frame = load_dataset(pd.concat(prices, names=["asset"]), undeclared)
    for dataset in (from_files, from_frame):
        assert dataset.keys.columns == ("Date", "asset")
        assert dataset.scan_rows().collect()["asset"].to_list() == ["A", "B"] * 4
    assert load_dataset(prices["A"].rename_axis(None), undeclared).summary.assets == 1


def test_side_rows_come_with_the_block_in_which_they_become_known():
    tables = {
        "labels": SideTableConfig(columns=("y",), delay=2),
        "reports": SideTableConfig(known_at="published"),
        "batches": SideTableConfig(known_with="batch"),
    }
    frames = {
        "reports": pl.DataFrame({"t": [0, 0, 0], "published": [2, 1, 9], "value": 1.0}),
        "batches": pd.DataFrame({"batch": [1, 0], "value": 1.0}),
        "news": pl.DataFrame({"t": [3], "value": 1.0}),
    }
    rows = ROWS.with_columns(batch=pl.col("t") // 2)
    dataset = load_dataset(rows, create_competition(tables=tables), tables=frames)
    known, previous = {name: [] for name in dataset.table_names}, -1
    for block in dataset.iter_blocks([], rows=2):
        for name, table in block.tables.items():
            assert table["known_at"].is_between(previous + 1, block.frame["t"][-1]).all()
            known[name] += table["known_at"].to_list()
        previous = block.frame["t"][-1]
    assert known == {"labels": [2, 2, 3, 3], "reports": [1, 2], "batches": [0, 2], "news": [3]}
    with pytest.raises(WalkfoldError, match="needs the column 't'"):
        load_dataset(rows, create_competition(), tables={"undated": pl.DataFrame({"value": [1.0]})})


@pytest.mark.parametrize("dated", [True, False])
def test_a_side_table_in_another_time_unit_is_rejected(dated):
    milliseconds = pl.col("t") * 1000 + 1_609_459_200_000
    rows = ROWS.with_columns(milliseconds.cast(pl.Datetime("ms")) if dated else milliseconds)
    news = pl.DataFrame({"known_at": [1_609_459_202], "value": 1.0})
    with pytest.raises(WalkfoldError, match="'news' must tell time as the rows do"):
        load_dataset(rows, create_competition(), tables={"news": news})
    news = news.with_columns(pl.from_epoch("known_at"))
    blocks = load_dataset(rows, create_competition(), tables={"news": news}).iter_blocks([], rows=2)
    assert [block.tables["news"].height for block in blocks] == [0, 0, 1, 0]


def test_columns_by_field_and_asset_become_rows():
    columns = pd.MultiIndex.from_product([["Close", "Open"], ["A", "B"]])
    frame = pd.DataFrame([[1.0, 2, 3, 4]], pd.DatetimeIndex(["2021-01-04"], name="Date"), columns)
    table = (
        load_dataset(frame, Competition("c", DataConfig(), Target(1), "mse")).scan_rows().collect()
    )
    assert table.select("asset", "Close", "Open").rows() == [("A", 1, 3), ("B", 2, 4)]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pl.Series("x", [object()], pl.Object), "'x' holds Object, which cannot be saved"),
        (pl.Series("x", [2**100], pl.Int128), "'x' holds Int128"),
        (pl.Series("^x$", [1]), "takes for a pattern"),
        (pl.Series("id", [[1]]), "Every row needs .* in 'id'"),
        (pl.Series("id", [2**63], pl.UInt64), "Every row needs .* in 'id'"),
    ],
)
def test_columns_that_cannot_be_stored_or_sorted_are_rejected(column, message):
    with pytest.raises(WalkfoldError, match=message):
        load_dataset(ROWS.head(1).with_columns(column), create_competition())
