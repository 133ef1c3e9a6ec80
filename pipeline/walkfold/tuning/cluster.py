"""Trials on an existing Dask cluster, with no shared disk assumed."""

import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from walkfold.core.cache import compute_source_digests
from walkfold.core.numerics import limit_threads
from walkfold.tuning.trial_runner import TrialResult, TrialRunner, TrialSpec, Workers, execute_trial
from walkfold_features import WalkfoldError

try:
    import distributed
except ImportError as error:
    raise WalkfoldError(
        "Tuning on a cluster needs Dask. Install walkfold with its `cluster` extra, here and on "
        "the workers."
    ) from error

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 120


class _RunnerPlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """The scheduler sends a plugin once to every worker, including those that join later."""

    def __init__(self, runner: TrialRunner) -> None:
        self.runner = runner


@contextmanager
def open_cluster_workers(runner: TrialRunner, address: str) -> Iterator[Workers]:
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise WalkfoldError(
            f"No Dask scheduler answers at {address!r}. Start one with `dask scheduler`, and "
            "give the address that it prints."
        ) from error
    name = f"walkfold-{uuid.uuid4().hex}"

    def run_trials(trials: list[TrialSpec]) -> Iterator[tuple[TrialSpec, TrialResult]]:
        pending = {client.submit(_execute_on_worker, name, trial, pure=False) for trial in trials}
        while pending:
            try:
                done, pending = distributed.wait(
                    pending, CONNECT_TIMEOUT_SECONDS, "FIRST_COMPLETED"
                )
                yield from (future.result() for future in done)
            except TimeoutError:
                _require_workers(client, address)
            except CancelledError as error:
                raise WalkfoldError(
                    f"The scheduler at {address!r} went away or cancelled the trials. Repeat the "
                    "command once it is back: finished trials are kept."
                ) from error
            except distributed.KilledWorker as error:
                raise WalkfoldError(
                    "One trial brought down several workers in turn, most likely for lack of "
                    "memory. Give them more, or raise search.every, and repeat the command."
                ) from error

    with client:
        _require_workers(client, address)
        _require_same_release(client)
        client.register_plugin(_RunnerPlugin(runner), name=name)
        try:
            yield run_trials
        finally:
            if client.status == "running":
                client.unregister_worker_plugin(name)


def _require_workers(client: Any, address: str) -> None:
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise WalkfoldError(
            f"The scheduler at {address!r} has no workers. Start one with `dask worker {address}`, "
            "and repeat the command."
        ) from None


def _require_same_release(client: Any) -> None:
    for worker, code in client.run(compute_source_digests, on_error="return").items():
        if isinstance(code, Exception) or list(code) != compute_source_digests():
            raise WalkfoldError(
                f"The worker at {worker} lacks this release of walkfold. Install the same one on "
                "every machine."
            )


def _execute_on_worker(name: str, trial: TrialSpec) -> tuple[TrialSpec, TrialResult]:
    worker = distributed.get_worker()
    with limit_threads(worker.state.nthreads):
        return execute_trial(worker.plugins[name].runner, trial, worker.state.nthreads)
