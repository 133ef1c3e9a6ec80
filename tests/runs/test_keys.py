from datetime import date, datetime

import polars as pl
import pytest

from support.shortcuts import without_report  # noqa: F401
from support.tables import learnable_table, quick_run
from walkfold import Keys, Run, WalkfoldError
from walkfold.report.page import load_asset_scores
from walkfold.runs.keys import unpack_keys

ROWS = pl.DataFrame(
    {
        "day": [date(1969, 12, 31), date(2024, 2, 29), date(2400, 1, 1)],
        "moment": [datetime(1969, 12, 31, 23), datetime(2024, 2, 29, 1), datetime(2400, 1, 1)],
        "nano": pl.Series([-1, 0, 2**62 + 1]).cast(pl.Datetime("ns")),
        "count": pl.Series([-3, 0, 7], dtype=pl.Int16),
        "hour": pl.Series([23, 0, 5], dtype=pl.UInt8),
        "signed": [-(2**20), 2**20 - 1, -1],
        "name": ["=1+1", "", "7"],
        "flag": [True, False, True],
    }
)


@pytest.mark.parametrize(
    "keys",
    [
        Keys("moment", "name", "us"),
        Keys("moment", None, "s"),
        Keys("nano", "flag", "ns"),
        Keys("day", ["signed", "count", "flag"], "us"),
        Keys("day", ["count", "name", "flag"], "d"),
        Keys({"day": 86_400, "hour": 3600}, "count", "s"),
        Keys({"count": 24, "hour": 1}, ["signed", "flag"]),
    ],
    ids=str,
)
def test_unpacking_inverts_packing(keys):
    packed = pl.DataFrame(
        {"time": keys.read_times(ROWS), "asset": keys.read_asset_ids(ROWS).tolist()}
    )
    unpacked, expected = unpack_keys(packed, keys, ROWS.schema), ROWS.select(keys.columns)
    assert unpacked.schema == expected.schema
    assert unpacked.equals(expected)


@pytest.mark.parametrize("time", ["at", {"date": 86_400, "hour": 3600}], ids=["one", "two"])
def test_predictions_join_the_input_rows_with_or_without_stored_dtypes(tmp_path, time):
    at = pl.datetime(2024, 1, 1) + pl.duration(hours="t")
    table = learnable_table(steps=100).with_columns(
        at=at, date=at.dt.date(), hour=pl.col("t") % 24, shop=pl.col("id") // 2 - 1
    )
    table = table.with_columns(part=pl.col("id") % 2)
    keys = {"time": time, "asset": ["shop", "part"]}
    run = quick_run(tmp_path, table, **keys, columns=["a"], models="ridge", trials=0)
    rows, on = run.predictions("holdout"), list(run.keys.columns)
    joined = rows.join(table, left_on=[*on[:-1], "key_part"], right_on=on)
    assert joined.height == run.metrics["holdout"]["rows"]
    assert joined["target"].equals(joined["y"])
    assert load_asset_scores(run)[0].keys() == {f"{s}, {p}" for s in (-1, 0, 1) for p in (0, 1)}
    (tmp_path / "key-types.parquet").unlink()
    assert Run.load(tmp_path).predictions("holdout").equals(rows)
    with pytest.raises(WalkfoldError, match="Did you mean 'holdout'"):
        run.predictions("hold-out")
