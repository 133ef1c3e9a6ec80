"""A run stored by release 0.1.0 opens whole. `first.zip` is never made again.

It holds a run of LightGBM and ridge on generated rows, with a user's operator and metric, beside
its training rows, some later rows, and what that release predicted for them.
"""

import shutil
from operator import itemgetter
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import walkfold
from support.shortcuts import without_report  # noqa: F401
from walkfold import Predictor, Run


@pytest.fixture
def home(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("first.zip"), tmp_path)
    return tmp_path


@pytest.fixture
def experiment(home, monkeypatch):
    """Points the run at its rows. It was made from a frame, whose hash was that of the file that
    the polars of the day wrote."""
    then = "7b0391824367be189b8cf9c86a27489a"
    monkeypatch.setattr("walkfold.ingest.inputs.compute_file_digest", lambda _: then)
    file = home / "run" / "experiment.toml"
    file.write_text('source = "../rows.parquet"\n' + file.read_text())
    return file


def test_its_predictor_resumes_with_the_same_answers(home):
    later = pl.read_parquet(home / "later.parquet")
    predicted = Predictor.load(home / "run").predict(later)
    np.testing.assert_allclose(predicted, later["predicted"], rtol=1e-9)


def test_its_scores_follow_from_its_predictions_and_its_own_metric(home):
    run = Run.load(home / "run")
    rows = run.predictions("holdout")
    columns = (rows[name].to_numpy() for name in ("target", "prediction", "weight", "t"))
    assert run.metric(walkfold.Scored(*columns)) == pytest.approx(run.metrics["holdout"]["score"])
    assert len(run.trials()) == len(list((run.folder / "study").iterdir()))


def test_it_is_reported_exported_and_replayed(home):
    run = Run.load(home / "run")
    walkfold.write_report(run)
    walkfold.export_run(run)
    assert {"report.html", "kaggle_kernel.py"} <= {path.name for path in run.folder.iterdir()}
    later = pl.read_parquet(home / "later.parquet")
    replay = walkfold.replay_run(run, later.drop("predicted"))
    assert not replay.faults
    np.testing.assert_allclose(replay.predictions["prediction"], later["predicted"], rtol=1e-9)


def test_it_lends_its_parameters_and_is_compared_pruned_and_blended(home, experiment):
    run = Run.load(home / "run")
    again = walkfold.run(experiment, home / "again", params_from=run)
    assert again.metrics["trials"] == []
    assert again.metrics["cv"]["score"] == pytest.approx(run.metrics["cv"]["score"], rel=0.05)
    comparison = walkfold.compare_runs(run, again)
    assert comparison.paired.rows == run.metrics["cv"]["rows"]
    assert not comparison.differences.features
    assert walkfold.select_features(run).groups
    assert walkfold.blend_runs(run, again, out=home / "blend").is_blend


@pytest.mark.usefixtures("experiment")
def test_it_knows_its_frame(home):
    rows = pl.read_parquet(home / "rows.parquet")
    assert walkfold.select_features(Run.load(home / "run"), data=rows).groups


def test_its_study_resumes(home, experiment):
    """This fails if a new setting has a default other than None, which changes the identity."""
    stored = Run.load(home / "run").metrics["trials"]
    (home / "run" / "metrics.json").unlink()
    resumed = walkfold.run(experiment, home / "run")
    # Trials that were run again would have taken other times.
    outcome = itemgetter("model", "number", "score", "seconds")
    assert [*map(outcome, resumed.metrics["trials"])] == [*map(outcome, stored)]
