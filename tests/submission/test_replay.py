import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import walkfold
from support.kernels import SETTINGS, generate_market, get_default_run
from support.shortcuts import without_report  # noqa: F401
from walkfold import Predictor, WalkfoldError, replay_run


@cache
def replayed():
    return replay_run(get_default_run(), generate_market()[0])


def test_only_rows_after_training_are_scored():
    directory, rows, until = generate_market()
    later = rows.filter(pl.col("timestamp") > until)
    assert len(replayed().predictions) == len(later)
    scored = (
        later.join(replayed().predictions, ["timestamp", "Asset_ID"])
        .join(pl.read_csv(directory / "asset_details.csv"), "Asset_ID")
        .filter(pl.col("Target").is_not_nan())
    )
    covariance = np.cov(scored["Target"], scored["prediction"], aweights=scored["Weight"])
    assert replayed().score == pytest.approx(covariance[0, 1] / np.diag(covariance).prod() ** 0.5)
    assert replayed().scored_rows == len(scored)


def test_valid_values_equal_bulk_and_the_summary_says_so():
    replay = replayed()
    assert (replay.faults, replay.bulk_difference) == ([], 0)
    for words in ("200 calls", "all valid", "p99", "MB resident", "of the limit of 9 h"):
        assert words in str(replay)


def test_the_training_rows_alone_are_rejected():
    _, rows, until = generate_market()
    with pytest.raises(WalkfoldError, match="no row after"):
        replay_run(get_default_run(), rows.filter(pl.col("timestamp") <= until))


def test_a_directory_with_no_later_row_has_its_test_file_served(tmp_path):
    directory, rows, until = generate_market()
    rows.filter(pl.col("timestamp") <= until).write_csv(tmp_path / "train.csv")
    shutil.copy(directory / "example_test.csv", tmp_path)
    replay = replay_run(get_default_run(), tmp_path)
    assert len(replay.predictions) == len(pl.read_csv(tmp_path / "example_test.csv"))
    assert (replay.score, replay.faults) == (None, [])


def test_the_organizers_example_is_served_but_not_scored(real_data, tmp_path):
    replay = replay_run(get_default_run(), real_data / "kaggle/gresearch", tmp_path / "answers.csv")
    assert (len(replay.seconds), replay.score, replay.faults) == (4, None, [])
    assert_array_equal(pl.read_csv(replay.out)["Target"], replay.predictions["prediction"])
    assert "no row after the end of training has a label" in str(replay)


def test_a_loop_that_differs_from_bulk_is_reported(monkeypatch):
    original_predict = Predictor.predict

    def predict_with_offset(self, tick, tables=None):
        return original_predict(self, tick, tables) + (0.5 if len(tick) < 10 else 0)

    monkeypatch.setattr(Predictor, "predict", predict_with_offset)
    assert replay_run(get_default_run(), generate_market()[0]).bulk_difference == pytest.approx(0.5)


def test_nan_from_the_model_becomes_a_counted_fallback(monkeypatch):
    monkeypatch.setattr(Predictor, "predict", lambda _, tick, __=None: np.full(len(tick), np.nan))
    replay = replay_run(get_default_run(), generate_market()[0])
    assert (replay.predictions["prediction"] == 0).all()
    (error,) = replay.faults
    assert "Every prediction is NaN" in error
    assert replay.fallbacks["no prediction"] == 200
    assert "undefined" in str(replay)


def test_time_is_projected_from_the_calls_after_the_first():
    slow = replace(replayed(), seconds=np.array([30, 0.2, 0.4, 0.3]))
    assert slow.latency == pytest.approx({"p50": 0.3, "p90": 0.38, "p99": 0.398, "max": 0.4})
    assert slow.projected_seconds == pytest.approx(30 + 129_999 * 0.3)
    assert "OVER the limit" in str(slow)


def test_refits_are_replayed_as_the_kernel_runs_them(tmp_path):
    directory, _, until = generate_market()
    run = walkfold.run(directory, tmp_path, until=until, refit={"every": "1h"}, **SETTINGS)
    replay = replay_run(run, directory)
    assert (replay.refitter.stats.refits, replay.bulk_difference) == (3, 0)
    refitted, fixed = (each.predictions["prediction"] for each in (replay, replayed()))
    assert_array_equal(refitted[:200], fixed[:200])
    assert (refitted[-200:] != fixed[-200:]).all()
