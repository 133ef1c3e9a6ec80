"""Studies that commit 81006f7 stored on data whose time settings are now inferred.

`time_settings.zip` holds each study, with the holdout predictions that the commit gave.
"""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import walkfold
from support.shortcuts import without_report  # noqa: F401


@pytest.fixture(params=["zoned", "ragged", "side-table"])
def root(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("time_settings.zip"), tmp_path)
    return tmp_path / request.param


def test_study_resumes_with_its_trials_and_its_time_settings(root):
    run = walkfold.run(root / "run/experiment.toml", root / "run")
    # A repeated trial would have another duration.
    expected_seconds = [
        trial["seconds"] for trial in json.loads((root / "trials.json").read_text())
    ]
    assert run.trials()["seconds"].to_list() == expected_seconds
    actual = run.predictions("holdout").select("target", "prediction")
    assert_frame_equal(actual, pl.read_parquet(root / "holdout.parquet"))
    assert walkfold.run(root / "run/experiment.toml", root / "run").metrics == run.metrics


def test_study_with_other_settings_is_still_rejected(root):
    with pytest.raises(walkfold.WalkfoldError, match="holds a run with other settings"):
        walkfold.run(root / "run/experiment.toml", root / "run", seed=1)
