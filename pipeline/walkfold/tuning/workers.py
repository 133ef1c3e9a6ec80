"""Runs trials in this thread, in a thread pool, in a process pool or on a cluster."""

import functools
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import psutil
from joblib.externals.loky import ProcessPoolExecutor, process_executor

from walkfold.config.settings import SearchConfig
from walkfold.core.numerics import limit_threads
from walkfold.training.plan import SMALL_FIT_VALUE_COUNT
from walkfold.tuning.trial_runner import TrialResult, TrialRunner, TrialSpec, Workers, execute_trial
from walkfold_features.engine.parallel import get_thread_count

PARENT_POLL_SECONDS = 0.2
MIN_VALUES_FOR_WORKERS = 30_000_000
"""Below this many training values over all trials, binning for each worker outweighs the gain."""


def start_process_pool(worker_count: int, temporary_directory: Path) -> Any:
    """If the calling process is killed, the workers delete `temporary_directory` and exit.

    loky's workers, unlike the standard library's, do not execute the user's script again.
    """
    arguments = (os.getpid(), temporary_directory)
    return ProcessPoolExecutor(worker_count, initializer=_initialize_worker, initargs=arguments)


@contextmanager
def open_workers(runner: TrialRunner, search: SearchConfig) -> Iterator[Workers]:
    if search.cluster:
        from walkfold.tuning.cluster import open_cluster_workers

        with open_cluster_workers(runner, search.cluster) as workers:
            yield workers
    elif (worker_count := search.workers or _choose_worker_count(runner, search)) > 1:
        use_threads = _can_use_threads(runner) and not search.workers
        open_pool = _open_thread_workers if use_threads else _open_process_workers
        with open_pool(runner, worker_count) as workers:
            yield workers
    else:
        try:
            yield lambda trials: (execute_trial(runner, t, get_thread_count()) for t in trials)
        finally:  # Optuna stores import errors, whose tracebacks keep the caller's locals alive.
            runner.clear_prepared()


def _choose_worker_count(runner: TrialRunner, search: SearchConfig) -> int:
    trials = search.trials or int(search.seconds or 0)
    is_large = sum(runner.count_values("search")) * trials > MIN_VALUES_FOR_WORKERS
    return min(get_thread_count(), search.batch) if is_large else 1


def _can_use_threads(runner: TrialRunner) -> bool:
    """Threads avoid the startup time of processes, but Ctrl-C must wait for a running trial."""
    is_small = max(runner.count_values("search")) <= SMALL_FIT_VALUE_COUNT
    specs = runner.model_specs.values()
    return is_small and all(spec.model_class.fits_side_by_side for spec in specs)


@contextmanager
def _open_thread_workers(runner: TrialRunner, worker_count: int) -> Iterator[Workers]:
    threads, local = max(1, get_thread_count() // worker_count), threading.local()
    pool = ThreadPoolExecutor(worker_count)

    def execute_in_thread(trial: TrialSpec) -> tuple[TrialSpec, TrialResult]:
        local.runner = getattr(local, "runner", None) or replace(runner)
        return execute_trial(local.runner, trial, threads)

    def run_trials(trials: list[TrialSpec]) -> Iterator[tuple[TrialSpec, TrialResult]]:
        futures = [pool.submit(execute_in_thread, trial) for trial in trials]
        return (future.result() for future in as_completed(futures))

    try:
        yield run_trials
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _open_process_workers(runner: TrialRunner, worker_count: int) -> Iterator[Workers]:
    threads = max(1, get_thread_count() // worker_count)
    with tempfile.TemporaryDirectory(prefix="walkfold-") as directory:
        path = Path(directory, "runner")
        joblib.dump(runner, path)
        pool = start_process_pool(worker_count, Path(directory))

        def run_trials(trials: list[TrialSpec]) -> Iterator[tuple[TrialSpec, TrialResult]]:
            futures = [pool.submit(_execute_in_process, path, trial, threads) for trial in trials]
            return (future.result() for future in as_completed(futures))

        try:
            yield run_trials
        finally:  # Before `directory` is deleted: Windows cannot delete a mapped file.
            pool.shutdown(kill_workers=True)


@functools.lru_cache(maxsize=1)
def _load_runner(path: Path) -> TrialRunner:
    return joblib.load(path, mmap_mode="r")


def _execute_in_process(
    path: Path, trial: TrialSpec, threads: int
) -> tuple[TrialSpec, TrialResult]:
    runner = _load_runner(path)
    with limit_threads(threads):
        return execute_trial(runner, trial, threads)


def _initialize_worker(parent_pid: int, temporary_directory: Path) -> None:
    # loky restarts a worker that grows by 300 MB, which would discard its binned folds.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    arguments = (parent_pid, temporary_directory)
    threading.Thread(target=_exit_with_parent, args=arguments, daemon=True).start()


def _exit_with_parent(parent_pid: int, temporary_directory: Path) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(PARENT_POLL_SECONDS)
    shutil.rmtree(temporary_directory, ignore_errors=True)
    os._exit(1)
