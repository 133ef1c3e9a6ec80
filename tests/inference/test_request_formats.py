"""A test file, or an API's frame, is read as the training file was."""

import gzip
from dataclasses import replace
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import walkfold
from support.kernels import start_kernel, wait_for_kernel
from support.shortcuts import without_report  # noqa: F401
from walkfold import WalkfoldError, col, table_col
from walkfold.competitions import ApiConfig, Competition, DataConfig
from walkfold.config.read_options import Reading
from walkfold.core.target import Target
from walkfold.inference.api import serve_predictor
from walkfold.ingest.dataset import load_dataset
from walkfold.ingest.requests import RequestParser, get_submission_rows, read_raw_fields

DAY, NOON = datetime(2024, 2, 1), datetime(2024, 2, 1, 12, 30)
LOOP = ApiConfig(style="loop", module="next")

# The training file, a test file that could not be read by itself, and the test file's one row.
FORMATS = {
    "semicolons and decimal commas": (
        "Date;asset;x;y\n31.01.2024;a;1.037,8;1\n",
        "Date;asset;x\n01.02.2024;a;1.234\n",
        {"Date": DAY, "asset": "a", "x": 1234.0},
    ),
    "month first": (
        "Date,asset,x,y\n1/31/24 3:30 PM,a,1.5,1\n",
        'Date,asset,x\n2/1/24 12:30 PM,a,"1,234"\n',
        {"Date": NOON, "asset": "a", "x": 1234.0},
    ),
    "a zone, suffixes and letter case": (
        "Date,asset,x,y\n2024-01-31T00:00+01:00,a,5%,1\n",
        "DATE,Asset,X\n2024-02-01T14:30+02:00,a,1.5K\n",
        {"Date": NOON, "asset": "a", "x": 1500.0},
    ),
    "a clock column": (
        "Date,Time,asset,x,y\n20240131,093000,a,1,1\n",
        "Date,Time,asset,x\n20240201,000500,a,1\n",
        {"Date": datetime(2024, 2, 1, 0, 5), "asset": "a", "x": 1},
    ),
    "another unit of Unix time": (
        "timestamp,asset,x,y\n1700000000000,a,1.5,1\n",
        "timestamp,asset,x\n1700000060,a,-\n",
        {"timestamp": 1700000060000, "asset": "a", "x": None},
    ),
    "padded ids and booleans": (
        "day,asset,x,y\n1,007,true,1\n",
        "day,asset,x\n2,070,FALSE\n",
        {"day": 2, "asset": "070", "x": False},
    ),
    "a plain copy of a spreadsheet's file": (
        "Date;asset;x;y\n31.01.2024;a;0,25;1\n",
        "Date,asset,x\n2024-02-01,a,0.75\n",
        {"Date": DAY, "asset": "a", "x": 0.75},
    ),
}


def infer_competition(directory, training, reading=None, api=None, encoding="utf-8"):
    (directory / "train.csv").write_text(training, encoding=encoding)
    declared = Competition("new", DataConfig(), Target(column="y", horizon=1), "mse", api)
    return load_dataset(directory / "train.csv", declared, reading or Reading()).competition


def read_test_rows(competition, path):
    return RequestParser(competition)([read_raw_fields(competition, path)]).rows


@pytest.mark.parametrize(("training", "test", "row"), FORMATS.values(), ids=FORMATS)
def test_a_test_file_and_an_apis_frame_are_read_as_training_was(training, test, row, tmp_path):
    competition = infer_competition(tmp_path, training)
    (tmp_path / "test.csv").write_text(test)
    assert read_test_rows(competition, tmp_path / "test.csv").to_dicts() == [row]
    if ";" not in test:
        parser = RequestParser(replace(competition, api=LOOP), ["x"])
        first, second = (parser([pd.read_csv(tmp_path / "test.csv")]).rows for _ in range(2))
        assert first.to_dicts() == [row]
        assert competition.keys.read_times(second) == competition.keys.read_times(first)


def test_an_id_that_an_api_reads_as_a_number_is_zero_padded_again(tmp_path):
    competition = infer_competition(tmp_path, "day,asset,y\n1,007,1\n1,120,1\n", api=LOOP)
    frame = pd.DataFrame({"day": 2, "asset": [120, 7]})
    assert RequestParser(competition)([frame]).rows["asset"].to_list() == ["120", "007"]


def test_declared_settings_apply_to_a_compressed_file_with_no_header(tmp_path):
    names, words = ("Date", "asset", "y", "x"), {"missing_values": ("нет",), "encoding": "cp1251"}
    reading = Reading(date_order="mdy", separator="~", column_names=names, **words)
    competition = infer_competition(tmp_path, "01/02/2024~юг~1~2.5\n", reading, encoding="cp1251")
    test = "02/01/2024~юг~нет\n02/01/2024~ют~3.5\n"
    (tmp_path / "test.csv.gz").write_bytes(gzip.compress(test.encode("cp1251")))
    expected = pl.DataFrame({"Date": DAY, "asset": ["юг", "ют"], "x": [None, 3.5]})
    assert_frame_equal(read_test_rows(competition, tmp_path / "test.csv.gz"), expected)


def test_a_wide_test_file_is_unpivoted(tmp_path):
    (tmp_path / "train.csv").write_text("Date;A;B\n31.01.2024;1,5;2,5\n")
    (tmp_path / "test.csv").write_text("Date;A;B\n01.02.2024;3,5;4,5\n")
    declared = Competition("new", DataConfig(), Target(horizon=1, formula="forward_return"), "mse")
    competition = load_dataset(tmp_path / "train.csv", declared, Reading(layout="wide")).competition
    assert read_test_rows(competition, tmp_path / "test.csv").rows() == [
        (DAY, "A", 3.5),
        (DAY, "B", 4.5),
    ]
    requested = get_submission_rows(
        competition, read_raw_fields(competition, tmp_path / "test.csv")
    )
    assert requested.rows() == [("01.02.2024", "A"), ("01.02.2024", "B")]


def test_unparsable_values_become_null_and_are_counted(tmp_path):
    competition, fallbacks = infer_competition(tmp_path, FORMATS["month first"][0], api=LOOP), []
    frame = pl.DataFrame(
        {"Date": ["soon", "2/1/24", "2/1/24"], "asset": "a", "x": ["1", "?!", "3"]}
    )
    rows = RequestParser(competition, ["x"], lambda *fallback: fallbacks.append(fallback))(
        [frame]
    ).rows
    assert rows.rows() == [(None, "a", 1), (DAY, "a", None), (DAY, "a", 3)]
    assert fallbacks == [
        ("unreadable value", "1 of 'Date', such as 'soon'; 1 of 'x', such as '?!'")
    ]


def test_an_ambiguous_date_is_not_guessed(tmp_path):
    competition = infer_competition(tmp_path, "Date,asset,x,y\n2024-01-31,a,1,1\n")
    (tmp_path / "test.csv").write_text("Date,asset,x\n01/02/2024,a,1\n")
    assert read_test_rows(competition, tmp_path / "test.csv")["Date"].to_list() == [None]


def write_spreadsheet(rows, path):
    written = rows.with_columns(pl.col("Datum").dt.to_string("%d.%m.%Y"))
    text = written.write_csv(separator=";", decimal_comma=True)
    path.write_text(text, encoding="cp1252")


def test_a_spreadsheets_files_go_from_training_to_a_submission(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "läden").mkdir()
    rng, days = np.random.default_rng(0), np.datetime64("2023-11-01") + np.arange(98)
    weather = pl.DataFrame({"Datum": days, "Regen": rng.random(98)})
    rows = weather.join(pl.DataFrame({"Laden": ["Süd", "Öhr"]}), how="cross").sort("Datum", "Laden")
    rows = rows.with_columns(x=rng.random(196)).with_columns(y=pl.col("x") + pl.col("Regen"))
    rows = rows.drop("Regen")
    grown, test = (
        rows[:-6],
        rows[-6:],
    )  # Its last days, in February, do not show which is the month.
    write_spreadsheet(rows[:-12], directory / "verkauf.csv")
    write_spreadsheet(weather, directory / "wetter.csv")
    features = {
        "x": col("x"),
        "lag": col("x").shift(1),
        "rain": table_col("wetter", "Regen", by=()),
    }
    data = {"asset": "Laden", "tables": {"wetter": {"file": "wetter.csv"}}}
    settings = {"target": "y", "horizon": 1, "metric": "mse", "models": ["ridge"], "trials": 0}
    run = walkfold.run(directory / "verkauf.csv", "run", data=data, features=features, **settings)
    competition = run.predictor().competition
    expected = run.predictor().predict(rows[-12:], {"wetter": weather[-6:]})
    assert np.abs(expected - rows["y"][-12:].to_numpy()).max() < 0.3

    write_spreadsheet(rows[-12:], directory / "later.csv")
    replayed = walkfold.replay_run(run, directory / "later.csv")
    np.testing.assert_allclose(replayed.predictions["prediction"], expected)
    with pytest.raises(WalkfoldError, match="Pass tables="):
        walkfold.replay_run(run, rows)
    assert walkfold.replay_run(run, rows, tables={"wetter": weather}).score == replayed.score
    (directory / "later.csv").unlink()

    write_spreadsheet(test.drop("y"), directory / "test.csv")
    replayed = walkfold.replay_run(run, directory)
    assert (replayed.faults, replayed.fallbacks, len(replayed.predictions)) == ([], {}, 6)

    write_spreadsheet(grown, directory / "verkauf.csv")
    assert "Fallbacks" not in wait_for_kernel(
        start_kernel([run.folder / "kaggle_kernel.py"], tmp_path, tmp_path)
    )
    submission = pl.read_csv("submission.csv")
    assert submission.row(0)[:2] == ("04.02.2024", "Süd")
    np.testing.assert_allclose(submission["y"], expected[-6:])

    test.reverse().select("Datum", "Laden", y=0).write_csv(directory / "sample_submission.csv")
    assert not serve_predictor(run.predictor, competition, tmp_path)
    submission = pl.read_csv("submission.csv")
    assert submission.row(0)[:2] == ("2024-02-06", "Öhr")
    np.testing.assert_allclose(submission["y"], expected[:-7:-1])

    write_spreadsheet(test.drop("x", "y"), directory / "test.csv")
    with pytest.raises(WalkfoldError, match=r"Every call .*absent column.*'x'"):
        serve_predictor(run.predictor, competition, tmp_path)
    assert "absent column" in walkfold.replay_run(run, directory / "test.csv").faults[0]
    monkeypatch.setenv("KAGGLE_IS_COMPETITION_RERUN", "1")
    assert serve_predictor(run.predictor, competition, tmp_path) == {"absent column": 1}
