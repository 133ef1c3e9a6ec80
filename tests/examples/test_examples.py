"""Each example runs from its data to its plots, at a tiny size where the real one is slow."""

from importlib import import_module
from pathlib import Path

import numpy as np
import polars as pl
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def import_example(monkeypatch, tmp_path):
    """Return an importer for the examples, and change to an empty directory."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return import_module


def list_plots():
    return sorted(path.stem for path in Path("plots").glob("*.png"))


def test_ackley_is_within_two_percent_of_optimal_utilities(import_example):
    assert import_example("ackley").main() == pytest.approx(
        {"Top 2": 19.3504, "Min-max": 4.6752}, rel=0.02
    )
    assert list_plots() == ["ackley"]


def test_nyse_matches_published_linear_scores(import_example, real_data):
    pytest.importorskip("torch")
    scores = import_example("nyse").main(real_data / "classic/NYSE.csv", epochs=2)
    linear = [round(scores[name], 4) for name in ("Straw man", "AR(5)", "AR(5) + weekday")]
    assert linear == [0.1803, 0.4129, 0.4596]
    assert min(scores["RNN"], scores["Non-linear AR + weekday"]) > 0
    assert list_plots() == ["nyse"]


def test_hospital_beats_persistence_on_half_open_folds(import_example, real_data):
    scores = import_example("hospital").main(real_data / "classic/dfCovid.csv", trials=3, units=20)
    assert round(scores["Folds"]["persistence"], -1) == 24_730
    assert scores["Folds"]["network"] < scores["Folds"]["persistence"]
    drawn = ["2022", "stage1_marginals", "stage1_pairs", "stage2_marginals"]
    assert list_plots() == [f"hospital_{name}" for name in drawn]


def test_return_classes_reports_no_skill_on_random_walk(import_example, capsys):
    pytest.importorskip("torch")
    dates = np.arange("2020-01-01", "2025-01-01", dtype="datetime64[D]")
    closes = np.exp(np.random.default_rng(0).normal(0, 0.025, len(dates)).cumsum())
    pl.DataFrame({"Date": dates, "Close": closes}).write_csv("prices.csv")
    scores = import_example("return_classes").main(Path("prices.csv"), window=5, units=4, epochs=1)
    for classes in (2, 4, 6):
        assert scores[classes]["majority"]["balanced accuracy"] == pytest.approx(1 / classes)
    assert capsys.readouterr().out.count("does not beat the baseline") == 3
    assert list_plots() == ["return_classes_2", "return_classes_4", "return_classes_6"]


@pytest.mark.parametrize("layout", ["folder", "parquet"])
def test_imdb_learns_predictive_word(import_example, layout):
    pytest.importorskip("torch")
    imdb, data = import_example("imdb"), Path("aclImdb")
    for split, count in (("train", 300), ("test", 10)):
        for directory, word in (("neg", "Awful"), ("pos", "Superb")):
            (data / split / directory).mkdir(parents=True)
            for number in range(count):
                text = f"{'So ' * (number % 7)}{word}<br />film{number}"
                (data / split / directory / f"{number}.txt").write_text(text)
    if layout == "parquet":
        imdb.read_reviews(data).write_parquet(data := Path("imdb.parquet"))
    assert imdb.main(data, epochs=6, length=4) == 1
    assert list_plots() == ["imdb"]
