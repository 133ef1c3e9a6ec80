import subprocess
import sys

import pytest

from support.tables import decisions, quick_run
from walkfold import WalkfoldError
from walkfold.tuning import search

distributed = pytest.importorskip("distributed", reason="the cluster extra is not installed")


@pytest.fixture
def cluster(tmp_path):
    """A scheduler, and two worker processes that can be killed."""
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": True}
    with distributed.LocalCluster(n_workers=0, **settings) as scheduler:
        address = scheduler.scheduler_address
        options = ["--nthreads=1", "--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
        command = [sys.executable, "-m", "dask", "worker", address, *options]
        workers = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
        try:
            scheduler.wait_for_workers(2, timeout=120)
            yield address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_a_study_survives_a_killed_worker(cluster, tmp_path, monkeypatch):
    address, workers = cluster
    local = quick_run(tmp_path / "local", trials=8)
    stored, write = [], search.write_text

    def write_and_kill_worker(path, text):
        write(path, text)
        stored.append(path)
        if len(stored) == 3:
            workers[0].kill()

    monkeypatch.setattr(search, "write_text", write_and_kill_worker)
    remote = quick_run(tmp_path / "remote", trials=8, cluster=address)
    assert workers[0].poll() is not None
    assert decisions(remote) == decisions(local)
    assert len(stored) == len(set(stored)) == len(local.metrics["trials"])


def test_a_lost_scheduler_is_reported(tmp_path, monkeypatch):
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, **settings) as cluster:
        write = search.write_text
        monkeypatch.setattr(
            search, "write_text", lambda *arguments: (write(*arguments), cluster.close())
        )
        with pytest.raises(WalkfoldError, match="went away"):
            quick_run(tmp_path, models="lightgbm", trials=8, cluster=cluster.scheduler_address)
