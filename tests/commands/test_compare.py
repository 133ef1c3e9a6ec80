import shutil

import numpy as np
import polars as pl
import pytest

from walkfold import Run, col, compare_runs


def copy_with_predictions(run, directory, prediction):
    shutil.copytree(run.folder, directory)
    changed = run.stored_predictions().with_columns(prediction=prediction).collect()
    changed.write_parquet(directory / "predictions.parquet")
    return Run.load(directory)


def test_informative_feature_wins_in_either_order(partial_runs, make_run):
    plain = partial_runs[0]
    features = {"x": col("a") * 2, "term": partial_runs[1].features.expressions["x"]}
    better = make_run("better", features=features, seed=3)
    comparison = compare_runs(plain, better)
    assert comparison.winner == compare_runs(better, plain).winner == better
    assert comparison.differences.settings == {"seed": (0, 3)}
    assert comparison.differences.features.keys() == {"x", "shared", "term"}
    words = " ".join(repr(comparison).split())
    for line in ("seed 0 -> 3", "changed x", "removed shared", "added term", "better is better"):
        assert line in words
    folds = [run.predictions("cv") for run in (plain, better)]
    correlation = pl.corr("target", "prediction")
    before, after = (rows.group_by("block").agg(correlation)["target"].mean() for rows in folds)
    assert comparison.paired.gain.value == pytest.approx(after - before)


def test_comparison_ignores_holdout(partial_runs, tmp_path):
    perfect = pl.when(part="holdout").then("target").otherwise("prediction")
    comparison = compare_runs(
        partial_runs[0], copy_with_predictions(partial_runs[0], tmp_path / "run", perfect)
    )
    assert comparison.verdict.startswith("No difference")


def test_false_positive_rate_is_low(partial_runs, tmp_path):
    def add_noise(seed):
        noise = np.random.default_rng(seed).standard_normal(partial_runs[0].predictions().height)
        return copy_with_predictions(
            partial_runs[0], tmp_path / str(seed), pl.col("prediction") + noise
        )

    winners = [compare_runs(add_noise(seed), add_noise(100 + seed)).winner for seed in range(20)]
    assert sum(winner is not None for winner in winners) <= 3


def test_lower_error_is_gain_on_common_rows(partial_runs, make_run):
    uninformative = make_run("blind", columns=["c"], metric="mse", split={"folds": 2})
    comparison = compare_runs(uninformative, partial_runs[0])
    assert comparison.winner == partial_runs[0]
    assert comparison.paired.scores[1] < comparison.paired.scores[0]
    assert comparison.paired.rows < partial_runs[0].metrics["cv"]["rows"]
    assert "that both runs have" in repr(comparison)


def test_different_labels_give_no_verdict(partial_runs, make_run):
    other = make_run("other-label", columns=["a"], target={"column": "b", "horizon": 2})
    text = repr(compare_runs(partial_runs[0], other))
    assert "target.column" in text
    assert "No verdict" in text
