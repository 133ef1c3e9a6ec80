"""Competitions that have no preset, entered from outside the package."""

import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import walkfold
from support.entries import FAST_SETTINGS, predict_in_bulk
from support.shortcuts import without_report  # noqa: F401
from walkfold import WalkfoldError, col, table_col
from walkfold.competitions import ApiConfig, SideTableConfig
from walkfold.inference.api import serve_predictor
from walkfold.submission.runner import load_requests, simulate_api

ENEFIT = Path(__file__).parents[2] / "examples" / "enefit"
SERVER = {"style": "server", "module": "kaggle_evaluation.next", "server": "NextServer"}


@pytest.fixture(scope="module")
def enefit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("enefit")
    runpy.run_path(str(ENEFIT / "make_data.py"))["make_data"](directory / "data", units=2)
    text = (ENEFIT / "experiment.toml").read_text()
    (directory / "experiment.toml").write_text(
        text.replace('"enefit_code.py"', repr(str(ENEFIT / "enefit_code.py")))
    )
    until = int(np.datetime64("2023-05-22").astype(int))
    return walkfold.run(
        directory / "experiment.toml", directory / "run", until=until, **FAST_SETTINGS
    ), directory / "data"


def assert_equal_to_bulk(run, sequence):
    simulation = simulate_api(run.predictor(), sequence)
    assert simulation.errors == []
    assert set(simulation.fallbacks) <= {"gap in time"}
    assert (
        simulation.compute_max_difference(
            predict_in_bulk(run.predictor(), simulation.rows, simulation.tables)
        )
        < 1e-9
    )
    return simulation


def test_enefit_is_served_a_day_a_call(enefit):
    run, data = enefit
    sequence = load_requests(run.predictor().competition, data, after=run.predictor().last_time)
    simulation = assert_equal_to_bulk(run, sequence)
    assert np.diff(sequence.starts).tolist() == [24 * 4] * 5
    assert "prediction_datetime" in sequence.frames["test"].columns
    target = simulation.rows["target"].to_numpy()
    assert (
        np.abs(simulation.predictions - target).mean()
        < 0.5 * np.abs(target - np.median(target)).mean()
    )


def test_enefit_answers_the_organizers_examples(enefit, real_data):
    run, _ = enefit
    sequence = load_requests(run.predictor().competition, real_data / "kaggle" / "enefit")
    simulation = assert_equal_to_bulk(run, sequence)
    assert simulation.submission.shape == (12_480, 2)
    assert set(simulation.tables) == set(run.features.tables)


@pytest.fixture
def sales():
    rng = np.random.default_rng(0)
    day, shop = np.divmod(np.arange(900), 3)
    promotion = rng.normal(size=900)
    sold = 2 * promotion + day % 2 + rng.normal(0, 0.1, 900)
    return pl.DataFrame(
        {"id": range(900), "day": day, "shop": shop, "promotion": promotion, "sold": sold}
    )


def test_a_plain_test_file_becomes_a_submission(sales, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "input" / "sales"
    directory.mkdir(parents=True)
    test = sales.tail(60).sample(fraction=1, shuffle=True, seed=0)
    sales.head(840).write_csv(directory / "train.csv")
    test.drop("sold").write_csv(directory / "test.csv")
    pl.DataFrame({"day": range(300), "odd": np.arange(300) % 2}).write_csv(
        directory / "calendar.csv"
    )
    run = walkfold.run(
        directory,
        "run",
        data={"time": "day", "asset": "shop", "tables": {"calendar": {"file": "calendar.csv"}}},
        target={"column": "sold", "horizon": 1},
        features={"promotion": col("promotion"), "odd": table_col("calendar", "odd", by=())},
        api={"ids": ["id"], "columns": ["sold"]},
        metric="mse",
        **FAST_SETTINGS,
    )
    competition = run.predictor().competition
    assert not serve_predictor(run.predictor, competition, tmp_path / "input")
    submission = pl.read_csv("submission.csv")
    assert submission.columns == ["id", "sold"]
    assert submission["id"].equals(test["id"])
    assert (submission["sold"] - test["sold"]).abs().mean() < 0.35
    (directory / "calendar.csv").unlink()
    with pytest.raises(WalkfoldError, match=r"no calendar\.csv"):
        serve_predictor(run.predictor, competition, tmp_path / "input")


@pytest.mark.parametrize(
    ("metric", "columns"), [("accuracy", ["class"]), ("log_loss", ["low", "middle", "high"])]
)
def test_classes_answer_as_the_metric_asks(sales, metric, columns, tmp_path):
    run = walkfold.run(
        sales.head(840),
        tmp_path / "run",
        data={"time": "day", "asset": "shop"},
        target={"column": "sold", "horizon": 1, "bins": [-1, 1]},
        columns=["promotion"],
        api={"style": "loop", "module": "shops", "ids": ["id"], "columns": columns},
        metric=metric,
        **FAST_SETTINGS,
    )
    simulation = assert_equal_to_bulk(
        run, load_requests(run.predictor().competition, sales.tail(60))
    )
    assert simulation.submission.columns == ["id", *columns]
    classes = np.searchsorted([-1, 1], sales["sold"].tail(60))
    assert (simulation.predictions.argmax(axis=1) == classes).mean() > 0.6


@pytest.mark.parametrize(
    "api",
    [
        SERVER | {"answer": "wide", "ids": ["day"]},
        SERVER | {"ids": ["day", "asset"]},
        {"style": "loop", "module": "next", "ids": ["day", "asset"]},
        {"ids": ["day", "asset"]},
    ],
    ids=["wide answer", "server", "loop", "files"],
)
def test_a_wide_layout_needs_no_hook(api, tmp_path):
    prices = np.exp(np.random.default_rng(0).normal(0, 0.01, (300, 6)).cumsum(axis=0))
    names = [f"{asset}_{column}" for asset in ("B_2", "A", "C") for column in ("Close", "Open")]
    wide = pl.from_numpy(prices, names).with_columns(day=pl.int_range(300))
    run = walkfold.run(
        wide.head(280),
        tmp_path / "run",
        data={"time": "day", "layout": "wide", "wide_names": "{asset}_{column}"},
        horizon=1,
        features={"bar": col("Close") / col("Open"), "move": col("Close").pct_change(2)},
        api=api,
        **FAST_SETTINGS,
    )
    sequence = load_requests(run.predictor().competition, wide.tail(20))
    assert set(names) < set(sequence.frames["test"].columns)
    simulation = assert_equal_to_bulk(run, sequence)
    assert simulation.rows.filter(asset="B_2")["Open"].equals(wide["B_2_Open"].tail(20))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: SideTableConfig(columns=("target",)), "delay of at least 1"),
        (lambda: SideTableConfig(file="a.csv", delay=1, known_at="t"), "more than one"),
        (lambda: ApiConfig(style="loop"), "needs api.module"),
        (lambda: ApiConfig(rename={"tset": {}}), "mention 'tset'"),
        (lambda: ApiConfig(bounds=(1, 2)), "fallback must be a valid answer"),
    ],
)
def test_invalid_settings_are_rejected(declare, message):
    with pytest.raises(WalkfoldError, match=message):
        declare()
