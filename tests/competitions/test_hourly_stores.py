"""A competition with a date and an hour, padded store ids, a text group and a daily side table."""

from dataclasses import replace
from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import walkfold
from support.entries import FAST_SETTINGS
from support.shortcuts import without_report  # noqa: F401
from support.stages import load_inputs
from walkfold import Keys, WalkfoldError, col, table_col
from walkfold.competitions import SideTableConfig
from walkfold.competitions.side_tables import add_known_at
from walkfold.inference.api import serve_predictor

DAYS, STORES = 12, ["001", "002", "010", "020"]
WEATHER = {"file": "weather.csv"}


@pytest.fixture
def rows():
    day, hour, store = np.indices((DAYS, 24, len(STORES))).reshape(3, -1)
    frame = pl.DataFrame(
        {
            "id": range(len(day)),
            "date": np.datetime64("2024-01-01") + day,
            "hour": hour,
            "store_id": np.array(STORES)[store],
            "kind": np.array(["mall", "street"])[store % 2],
            "visits": np.random.default_rng(0).normal(size=len(day)),
        }
    )
    return frame.with_columns(sales=pl.col("visits").mean().over("date", "hour", "kind") + day % 2)


@pytest.fixture
def directory(rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "stores").mkdir()
    rows.head(-96).write_csv(directory / "train.csv")
    rows.tail(96).drop("sales").write_csv(directory / "test.csv")
    rows.tail(96).select("id", sales=0).write_csv(directory / "sample_submission.csv")
    days = rows.select(pl.col("date").unique().sort())
    days.with_columns(rain=np.arange(DAYS) % 2).write_csv(directory / "weather.csv")
    return directory


def trained_run(directory, features, tables):
    api = {"ids": ["id"], "columns": ["sales"]}
    data = {"train": "train.csv", "tables": tables}
    return walkfold.run(
        directory,
        "run",
        data=data,
        api=api,
        features=features,
        target="sales",
        horizon=1,
        **FAST_SETTINGS,
    )


def test_init_finds_the_hour_and_the_store(directory):
    scaffold = walkfold.init_experiment(directory, horizon="1d")
    assert "2024-01-01 to 2024-01-11 23:00:00" in repr(scaffold)
    assert load_inputs(scaffold.experiment).dataset.keys == Keys(
        {"date": 86400, "hour": 3600}, "store_id", "s"
    )


def test_the_kernel_reads_groups_and_padded_ids_as_training_did(directory, rows):
    features = {
        "group": col("visits").cs_mean(by="kind"),
        "own": col("visits").shift(1),
        "rain": table_col("weather", "rain", by=()),
    }
    run = trained_run(directory, features, {"weather": WEATHER | {"known_at": "date"}})
    competition = run.predictor().competition
    assert not serve_predictor(run.predictor, competition, directory)
    weather = add_known_at(
        pl.read_csv(directory / "weather.csv")[-1:],
        SideTableConfig(known_at="date"),
        competition.keys,
    )
    expected = run.predictor().predict(rows.tail(96), {"weather": weather})
    np.testing.assert_allclose(pl.read_csv("submission.csv")["sales"], expected)
    assert np.corrcoef(expected, rows["sales"].tail(96))[0, 1] > 0.95
    replayed = walkfold.replay_run(run, directory)
    np.testing.assert_allclose(replayed.predictions["prediction"], expected)
    assert replayed.bulk_difference < 1e-9

    rows.tail(96).with_columns(date=pl.lit("12 Jan")).write_csv(directory / "test.csv")
    with pytest.raises(WalkfoldError, match=r"No row of test\.csv"):
        serve_predictor(run.predictor, competition, directory)


def test_a_daily_table_requires_a_known_at_setting(directory):
    with pytest.raises(WalkfoldError, match=r'known_at = "date" .* or delay = 1'):
        trained_run(directory, {"visits": col("visits")}, {"weather": WEATHER})


def test_labels_that_a_test_file_cannot_reveal_are_flagged_by_the_run(directory, capfd):
    features = {"last": table_col("past", "sales"), "visits": col("visits")}
    trained_run(directory, features, {"past": {"columns": ["sales"], "delay": 1}})
    assert "a plain test file reveals nothing" in "".join(capfd.readouterr())


@pytest.mark.parametrize("day", [3, date(1970, 1, 4)])
def test_a_daily_table_gets_known_at_on_the_packed_clock(day):
    keys, table = Keys({"day": 24, "hour": 1}), SideTableConfig("weather.csv")
    rows = pl.DataFrame({"day": [day], "issued": [datetime(1970, 1, 4, 5, 30)]})
    timings = [{"known_at": "day"}, {"delay": 1}, {"known_at": "issued"}]
    known = [
        add_known_at(rows, replace(table, **each), keys)["known_at"].item() for each in timings
    ]
    assert known == [72, 96, 78]


def test_a_predictor_takes_the_indexed_frames_that_trained_it(tmp_path):
    times = pd.date_range("2024-03-25", periods=300, freq="h", tz="Europe/Berlin").repeat(2)
    x = np.random.default_rng(0).normal(size=600)
    frame = pd.DataFrame({"shop": pd.Categorical(["a", "b"] * 300), "x": x, "y": x}, times)
    settings = {"target": "y", "horizon": 1, "metric": "mse", "data": {"known_columns": ["x"]}}
    run = walkfold.run(frame[:-2], tmp_path / "run", **settings, **FAST_SETTINGS)
    np.testing.assert_allclose(run.predictor().predict(frame[-2:]), x[-2:], atol=0.2)
    with pytest.raises(WalkfoldError, match="names files, not a DataFrame"):
        walkfold.init_experiment(tmp_path / "new", frame)


def test_rows_get_the_side_rows_of_their_batch_also_inside_the_training_range(directory, rows):
    batch = pl.col("date").cast(pl.String).str.tail(2).cast(int).alias("batch")
    rows.head(-96).with_columns(batch).write_csv(directory / "train.csv")
    pl.read_csv(directory / "weather.csv").select(batch, "rain").write_csv(
        directory / "weather.csv"
    )
    test = rows.tail(192).with_columns(batch)
    test.drop("sales").write_csv(directory / "test.csv")
    (directory / "sample_submission.csv").unlink()
    rain = {"rain": table_col("weather", "rain", by=())}
    run = trained_run(directory, rain, {"weather": WEATHER | {"known_with": "batch"}})
    assert serve_predictor(run.predictor, run.predictor().competition, directory) == {
        "time jumped back": 1
    }
    dry, wet = pl.read_csv("submission.csv")["sales"].to_numpy().reshape(2, 96)
    assert wet.min() - dry.max() > 0.5
    assert dry.max() < rows["sales"].mean() - 0.25
