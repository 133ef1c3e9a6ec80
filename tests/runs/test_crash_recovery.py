"""A run is terminated at each of its writes in turn, without cleanup, and is then resumed."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import walkfold
from support.shortcuts import without_report  # noqa: F401
from support.tables import decisions, learnable_table
from walkfold import Run, WalkfoldError

SETTINGS = {"time": "t", "asset": "id", "target": "y", "horizon": 2, "trials": 2}
LAST_WRITE_OF_EACH_STAGE = {
    "ingest": "data/",
    "labels": "labels/",
    "features": "features/",
    "tune": "study/",
    "holdout": "predictions.parquet",
    "fit": "state.zip",
    "export": "kaggle_kernel.py",
    "finish": "metrics.json",
}
KILLED_RUN = f"""
import os, pathlib, signal, sys, walkfold

replace = pathlib.Path.replace
def exit_before_replace(self, target):
    if "/study/" in str(target) and list(target.parent.glob("*.json")):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)

pathlib.Path.replace = exit_before_replace
walkfold.run(sys.argv[1], sys.argv[2], **{SETTINGS!r})
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("kills") / "rows.parquet"
    learnable_table().write_parquet(path)
    return path


@pytest.fixture(scope="module")
def uninterrupted_run(data):
    return walkfold.run(data, data.parent / "whole", **SETTINGS)


def assert_resumes(data, out, uninterrupted_run):
    with pytest.raises(WalkfoldError):
        Run.load(out)
    resumed = walkfold.run(data, out, **SETTINGS)
    assert decisions(resumed) == decisions(uninterrupted_run)
    assert resumed.metrics["holdout"] == uninterrupted_run.metrics["holdout"]
    for name in ("model.zip", "state.zip"):
        assert (out / name).read_bytes() == (uninterrupted_run.folder / name).read_bytes()
    assert not list(out.rglob("*.partial"))


@pytest.mark.parametrize("written", LAST_WRITE_OF_EACH_STAGE.values(), ids=LAST_WRITE_OF_EACH_STAGE)
def test_a_full_disk_or_a_kill_in_any_stage_resumes(
    data, uninterrupted_run, tmp_path, monkeypatch, written
):
    live, frozen = tmp_path / "live", tmp_path / "frozen"
    replace = Path.replace

    def fail_write(self, target):
        if f"/{written}" in str(target).removeprefix(str(live)) and ".partial" not in str(target):
            shutil.copytree(live, frozen)  # The disk as a kill at this instant would leave it.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(self, target)

    monkeypatch.setenv("WALKFOLD_CACHE", str(live / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_write)
        with pytest.raises(WalkfoldError, match="No space left"):
            walkfold.run(data, live / "run", **SETTINGS)
    assert not list(live.rglob("*.partial"))
    assert list(frozen.rglob("*.partial"))
    monkeypatch.setenv("WALKFOLD_CACHE", str(frozen / "cache"))
    assert_resumes(data, frozen / "run", uninterrupted_run)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_a_killed_process_leaves_no_lock_behind(data, uninterrupted_run, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, data, tmp_path], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert_resumes(data, tmp_path, uninterrupted_run)
