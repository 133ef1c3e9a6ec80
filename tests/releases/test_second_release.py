"""What commit 81006f7 stored opens whole. `second.zip` is never generated again.

It holds a predictor of every model, a refit in progress, runs with hooks, a user's metric, model
and `Estimator`, a blend and a run from a frame, with the predictions that the commit gave.
"""

import importlib
import json
import shutil
from operator import itemgetter
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import walkfold
from support.shortcuts import without_report  # noqa: F401
from walkfold import Predictor, Run

MODELS = ["lightgbm", "xgboost", "ridge", "ramps", "esn", "mlp", "rnn", "gru", "lstm"]


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("second.zip"), tmp_path)
    return tmp_path


def assert_predictions_match(root, name, actual):
    expected = json.loads((root / "expected.json").read_text())[name]
    # Networks compute in float32, whose rounding depends on the processor.
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_every_exported_name_resolves(root):
    for module, names in json.loads((root / "names.json").read_text()).items():
        assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []


@pytest.mark.parametrize("name", [*MODELS, "per-asset", "classes", "refit"])
def test_a_stored_predictor_gives_the_same_predictions(root, name):
    predictor = Predictor.load(root / "models" / name)
    rows = pl.read_parquet(root / "rows.parquet").filter(pl.col("day") > predictor.last_time)
    assert_predictions_match(root, f"models/{name}", predictor.predict(rows))


@pytest.mark.parametrize("name", ["estimator", "own-model", "trees", "blend"])
def test_a_run_with_user_code_replays_the_same(root, name):
    replay = walkfold.replay_run(root / name, pl.read_parquet(root / "rows.parquet"))
    assert not replay.faults
    assert_predictions_match(root, name, replay.predictions["prediction"])


def test_a_run_from_a_frame_predicts_the_same_and_recognises_its_frame(root):
    run, rows = Run.load(root / "frame"), pl.read_parquet(root / "dated.parquet")
    assert_predictions_match(root, "frame", run.predictor().predict(rows[1200:]))
    assert walkfold.select_features(run, data=rows[:1200]).groups


@pytest.mark.parametrize("name", ["estimator", "own-model", "trees", "frame"])
def test_a_study_resumes_without_repeating_a_trial(root, name):
    stored_trials = Run.load(root / name).metrics["trials"]
    (root / name / "metrics.json").unlink()
    if name == "frame":
        rows = pl.read_parquet(root / "dated.parquet")[:1200]
        resumed = walkfold.run(rows, root / name, horizon=2, trials=5)
    else:
        resumed = walkfold.run(root / name / "experiment.toml", root / name)
    get_result = itemgetter("model", "seconds")  # A repeated trial would take another time.
    expected, actual = (
        sorted(map(get_result, t)) for t in (stored_trials, resumed.metrics["trials"])
    )
    assert actual == expected


def test_runs_are_listed_compared_blended_and_reported(root):
    assert len(json.loads(walkfold.list_runs(root).to_json())) == 5
    assert walkfold.compare_runs(root / "own-model", root / "trees").paired.rows
    assert walkfold.blend_runs(root / "own-model", root / "trees", out=root / "new").is_blend
    walkfold.write_report(Run.load(root / "estimator"))
    assert "sklearn-ridge" in (root / "estimator" / "report.html").read_text("utf-8")
