"""A study resumes after a truncated trial file or a change of starting points."""

import json
from functools import partial
from unittest.mock import patch

import pytest

from support.stages import load_inputs, prepare_training
from support.tables import SETTINGS, learnable_table
from walkfold.models.trees.lightgbm import LightGBM
from walkfold.tuning.trial_runner import TrialRunner
from walkfold.tuning.tune import tune_models


@pytest.fixture(scope="module")
def run_search():
    settings = SETTINGS | {"models": {"lightgbm": {"params": {"trees": 3}}}, "trials": 6}
    inputs = load_inputs(learnable_table(steps=60), **settings)
    return partial(
        tune_models, *prepare_training(inputs), inputs.config.search, inputs.config.ensemble.top
    )


@pytest.fixture
def executed_jobs(monkeypatch):
    jobs, run_job = [], TrialRunner.run_trial
    monkeypatch.setattr(
        TrialRunner,
        "run_trial",
        lambda self, job, threads: (jobs.append(job), run_job(self, job, threads))[1],
    )
    return jobs


def get_scores(tuning):
    return [(trial["params"], trial["score"]) for trial in tuning.trials]


@pytest.mark.parametrize("kept_bytes", [0, 40, -1])
def test_truncated_trial_is_run_again(run_search, tmp_path, executed_jobs, kept_bytes):
    expected = get_scores(run_search(tmp_path))
    path = min(tmp_path.iterdir())
    path.write_bytes(path.read_bytes()[:kept_bytes])
    executed_jobs.clear()
    assert get_scores(run_search(tmp_path)) == expected
    assert len(executed_jobs) == 1


STARTING_POINTS = LightGBM.starting_points
EARLIER_STARTING_POINTS = {
    "changed": [STARTING_POINTS[0], STARTING_POINTS[1] | {"num_leaves": 40}, STARTING_POINTS[2]],
    "fewer": STARTING_POINTS[:1],
    "unchanged": STARTING_POINTS,
}


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("name", EARLIER_STARTING_POINTS)
def test_study_keeps_trials_after_starting_points_change(
    run_search, tmp_path, executed_jobs, name, is_recorded
):
    with patch.object(LightGBM, "starting_points", EARLIER_STARTING_POINTS[name]):
        expected = get_scores(run_search(tmp_path))
    for path in [] if is_recorded else tmp_path.iterdir():
        record = json.loads(path.read_text())
        del record["starting_points"]
        path.write_text(json.dumps(record))
    executed_jobs.clear()
    resumed = get_scores(run_search(tmp_path))
    assert executed_jobs == []
    if is_recorded or name == "unchanged":
        assert resumed == expected
    else:  # The files do not say in which order the trials ran.
        assert sorted(resumed, key=repr) == sorted(expected, key=repr)
