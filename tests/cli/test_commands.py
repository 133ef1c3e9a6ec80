import json
import sys

import numpy as np
import polars as pl
import pytest

import walkfold
from support.tables import learnable_table
from walkfold.cli import main
from walkfold.demo import generate


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    """Runs a command line, and gives its exit code, output and messages."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["walkfold", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


def test_demo_recovers_most_of_its_signal(run_command, tmp_path):
    code, output, _ = run_command("demo", "--out", "demo")
    assert code == 0
    assert "generated" in output
    assert "walkfold replay demo demo/data" in output
    best = float(output.partition("best possible score is ")[2][:6])
    holdout = json.loads((tmp_path / "demo" / "metrics.json").read_text())["holdout"]
    assert holdout["score"] > 0.8 * best
    assert holdout["interval"][0] < best
    assert (tmp_path / "demo" / "kaggle_kernel.py").stat().st_size < 1_000_000


def test_quick_run_has_no_trials(run_command, tmp_path):
    learnable_table().with_columns(close=100 + pl.col("y")).write_csv("rows.csv")
    keys = ["--time", "t", "--asset", "id", "--horizon", 2]
    code, output, _ = run_command("run", "rows.csv", *keys, "--quick", "--out", "quick")
    assert (code, "100% ramps" in output) == (0, True)
    assert not walkfold.Run.load(tmp_path / "quick").metrics["trials"]


def test_demo_without_signal_scores_zero(tmp_path):
    demo = walkfold.run_demo(tmp_path, signal=False)
    low, high = demo.run.metrics["holdout"]["interval"]
    assert -0.06 < low < demo.best_score == 0 < high < 0.06


@pytest.mark.parametrize("market", ["crypto-2021", "crypto-2023"])
def test_real_market_runs_with_defaults_and_streams_as_in_bulk(real_data, tmp_path, market):
    run = walkfold.run(real_data / market, tmp_path, trials=0, training={"every": 32})
    assert run.metrics["holdout"]["interval"][0] is not None
    rows = pl.read_parquet(real_data / market / "train.parquet")
    last_day = rows["timestamp"] > rows["timestamp"].max() - 86_400
    stream = run.features.stream(history=rows.filter(~last_day))
    ticks = [stream.update(tick) for tick in rows.filter(last_day).partition_by("timestamp")]
    bulk = run.features.transform(rows).filter(last_day).to_numpy()
    np.testing.assert_array_equal(np.concatenate(ticks), bulk)


def make_editor(change):
    def edit_data(directory):
        change(pl.read_csv(directory / "train.csv")).write_csv(directory / "train.csv")
        (directory / "supplemental_train.csv").unlink()

    return edit_data


FAULTS = {
    "no rows file": (lambda directory: (directory / "train.csv").unlink(), "train.csv"),
    "no weights file": (
        lambda directory: (directory / "asset_details.csv").unlink(),
        "asset_details",
    ),
    "no close": (make_editor(lambda rows: rows.drop("Close")), "'Close'"),
    "no time": (make_editor(lambda rows: rows.drop("timestamp")), "'timestamp'"),
    "empty": (make_editor(lambda rows: rows.head(0)), "no rows"),
    "short": (make_editor(lambda rows: rows.head(200)), "Too little history"),
}


@pytest.mark.parametrize(("edit_data", "cause"), FAULTS.values(), ids=FAULTS)
def test_invalid_input_gives_one_error_and_no_output(run_command, tmp_path, edit_data, cause):
    edit_data(generate("g-research", tmp_path / "data", steps=300, assets=4).folder)
    code, output, messages = run_command("run", "data", "--out", "run")
    assert (code, output) == (1, "")
    assert cause in messages
    assert len(messages.splitlines()) == 1
    assert not (tmp_path / "run").exists()
