"""The lifetime of worker processes, and early stopping of trials."""

import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

from walkfold.core.training_set import Panel
from walkfold.metrics import METRICS
from walkfold.models.ensemble import ModelSpec
from walkfold.models.postprocess import Postprocess
from walkfold.models.target_transform import TargetTransform
from walkfold.models.trees.lightgbm import LightGBM
from walkfold.tuning.trial_runner import TrialRunner, TrialSpec
from walkfold.tuning.workers import start_process_pool

HANG_TIMEOUT_SECONDS = 120


PARENT_SCRIPT = """
import os, sys, time
from pathlib import Path
from walkfold.tuning.workers import start_process_pool

pool = start_process_pool(2, Path(sys.argv[1]))
pool.submit(time.sleep, 600)
print(pool.submit(os.getpid).result(), flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("method", "is_reaped"), [("terminate", True), ("kill", True), ("kill", False)]
)
def test_workers_exit_with_parent(tmp_path, method, is_reaped):
    scratch_directory = tmp_path / "scratch"
    scratch_directory.mkdir()
    command = [sys.executable, "-c", PARENT_SCRIPT, scratch_directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        worker_pid = int(parent.stdout.readline())
        children = psutil.Process(parent.pid).children(recursive=True)
        try:
            assert worker_pid in [child.pid for child in children]
            getattr(parent, method)()
            if is_reaped:
                parent.wait()
            # The workers share the pipe, so it ends only when all have exited.
            parent.communicate(timeout=HANG_TIMEOUT_SECONDS)
        finally:
            for process in (parent, *children):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    assert not scratch_directory.exists()


GROW_WORKER = """
from joblib.externals.loky import process_executor
process_executor._MEMORY_LEAK_CHECK_DELAY = 0
process_executor.retained = b"x" * 320_000_000
"""


def test_worker_that_grows_is_not_restarted(tmp_path):
    with start_process_pool(1, tmp_path) as pool:
        first_pid = pool.submit(os.getpid).result()
        pool.submit(exec, GROW_WORKER, {}).result()
        assert pool.submit(os.getpid).result() == first_pid


def create_fold(signal, drift, seed):
    """1,000 training rows and 10,000 validation rows, whose labels are `drift` higher."""
    rng, rows = np.random.default_rng(seed), np.arange(11_000)
    features = rng.standard_normal((len(rows), 3)).astype(np.float32)
    target = signal * features[:, 0] + rng.standard_normal(len(rows)) + drift * (rows >= 1000)
    assets = np.zeros(len(rows), np.int32)
    panel = Panel(("a", "b", "c"), features, rows, assets, target, np.ones(len(rows)))
    return panel.sample(rows[:1000]), panel.sample(rows[1000:])


@pytest.mark.parametrize(
    ("signals", "drift", "shaping", "pinned", "expected_rounds"),
    [
        ((0, 0), 0, TargetTransform(), (), 15 + 15),
        ((0, 0), 0, TargetTransform(rank=True), (), 15 + 15),
        ((0, 3), 0, TargetTransform(), (), 15 + 15),
        ((3, 0), 0, TargetTransform(), (), 100 + 15),
        ((3, 3), 10, TargetTransform(), (), 100 + 100),
        ((3, 3), 0, TargetTransform(rank=True), (), 100 + 100),
        ((0, 0), 0, TargetTransform(), ("trees",), 100 + 100),
    ],
)
def test_overfitted_trial_stops_growing(
    monkeypatch, signals, drift, shaping, pinned, expected_rounds
):
    import lightgbm

    rounds, update = [], lightgbm.Booster.update
    monkeypatch.setattr(lightgbm.Booster, "update", lambda booster: rounds.append(update(booster)))
    folds = [create_fold(signal, drift, seed) for seed, signal in enumerate(signals)]
    learners = {"lightgbm": ModelSpec(LightGBM, target_transform=shaping)}
    bench = TrialRunner(learners, METRICS["rmse"], Postprocess(), {"search": folds})
    params = {"trees": 100, "num_leaves": 16, "learning_rate": 0.3, "feature_fraction": 1.0}
    outcome = bench.run_trial(TrialSpec("lightgbm", params, "search", (0,), pinned), 1)
    assert len(rounds) == expected_rounds
    if expected_rounds < 200:
        assert outcome.params["trees"] == 15
    assert np.isfinite(outcome.scores).all()
