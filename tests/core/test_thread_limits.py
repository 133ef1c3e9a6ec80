"""The `threads` setting, and the thread limits of BLAS and OpenMP."""

import os
import subprocess
import sys
import threading

import joblib
import psutil
import pytest
from threadpoolctl import threadpool_info, threadpool_limits
from typer.testing import CliRunner

import walkfold
from support.stages import list_identities, load_inputs
from support.tables import SETTINGS, learnable_table
from walkfold import WalkfoldError
from walkfold.cli import app
from walkfold.core import numerics
from walkfold.core.numerics import limit_threads
from walkfold.models import MODELS
from walkfold_features.engine.parallel import choose_thread_count, get_thread_count


def test_threads_is_not_part_of_run_identity():
    all_inputs = [
        load_inputs(learnable_table(20), **SETTINGS, threads=count) for count in (None, 1, 7)
    ]
    assert [inputs.config.threads for inputs in all_inputs] == [None, 1, 7]
    assert len({list_identities(inputs)[0] for inputs in all_inputs}) == 1


def test_invalid_thread_count_is_refused(tmp_path):
    learnable_table(20).write_csv(tmp_path / "rows.csv")
    arguments = ["run", str(tmp_path / "rows.csv"), "--horizon", "1", "--threads", "0"]
    with pytest.raises(WalkfoldError, match="threads must be 1 or more, not 0"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize("model_name", ["lightgbm", "xgboost"])
def test_threads_limits_large_fits_and_keeps_result(monkeypatch, model_name):
    thread_counts, kind = [], MODELS[model_name]
    fit = kind.fit

    def record_fit(self, *arguments):
        thread_counts.append(self.task.threads)
        return fit(self, *arguments)

    def predict(threads):
        settings = SETTINGS | {"models": {model_name: {"params": {"trees": 5}}}, "trials": 0}
        settings |= {"training": {"transforms": [{}]}, "postprocess": {"fit": False}}  # One fit.
        table = learnable_table(60)
        return walkfold.fit(table[:-6], threads=threads, **settings).predict(table[-6:]).tolist()

    monkeypatch.setattr(kind, "fit", record_fit)
    expected = predict(threads=3)
    monkeypatch.setattr(numerics, "MIN_VALUES_PER_THREAD", 1)
    assert predict(threads=3) == predict(threads=1) == expected
    assert thread_counts == [1, 3, 1]


def test_limit_covers_features_blas_and_openmp():
    import lightgbm  # noqa: F401

    with threadpool_limits(2), limit_threads(1):
        assert choose_thread_count(10**9) == 1
        assert {pool["num_threads"] for pool in threadpool_info()} == {1}
    assert get_thread_count() == joblib.cpu_count()


def test_import_sets_passive_wait_policy():
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "OPENBLAS_"))}
    code = "import os, walkfold; print(os.environ['OMP_WAIT_POLICY'])"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [
        b"passive"
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs libgomp")
def test_loaded_libgomp_is_oversubscribed_so_that_it_does_not_spin():
    import lightgbm  # noqa: F401

    def get_native_thread_ids():
        python_ids = {thread.native_id for thread in threading.enumerate()}
        return {thread.id for thread in psutil.Process().threads()} - python_ids

    before = get_native_thread_ids()
    with limit_threads(2):
        assert len(get_native_thread_ids() - before) >= os.cpu_count()
