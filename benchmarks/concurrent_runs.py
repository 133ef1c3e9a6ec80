"""Two small runs at once beside the same two in turn, with no thread variable set."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.harness import Figure, race, show

THREAD_VARIABLES = ("OMP_", "GOMP_", "KMP_", "OPENBLAS_", "MKL_", "LOKY_", "NUMBA_NUM", "POLARS_")
SCRIPT = """
import sys, {first_import}, walkfold
import numpy as np, polars as pl

rng = np.random.default_rng(0)
step, asset = np.indices(({row_count} // 20, 20)).reshape(2, -1)
columns = {{f"x{{index}}": rng.normal(size=len(step)) for index in range(40)}}
label = columns["x0"] * columns["x1"] + rng.normal(size=len(step))
rows = pl.DataFrame({{"step": step, "asset": asset, "y": label, **columns}})
walkfold.run(rows, sys.argv[1], time="step", asset="asset", target="y", horizon=1, trials={trials})
"""
CASES = {
    "4,000 rows, 4 trials": {"first_import": "walkfold", "row_count": 4000, "trials": 4},
    # Large enough for a fit to use several threads.
    "150,000 rows, LightGBM imported first": {
        "first_import": "lightgbm",
        "row_count": 150_000,
        "trials": 0,
    },
}


def run_script(script: str) -> None:
    environment = {k: v for k, v in os.environ.items() if not k.startswith(THREAD_VARIABLES)}
    with tempfile.TemporaryDirectory() as directory:
        environment["WALKFOLD_CACHE"] = f"{directory}/cache"
        command = [sys.executable, "-c", script, f"{directory}/run"]
        subprocess.run(command, env=environment, check=True, capture_output=True)


def run_twice(script: str, concurrency: int) -> None:
    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(run_script, [script, script]))


def measure() -> Iterator[Figure]:
    for name, values in CASES.items():
        run = partial(run_twice, SCRIPT.format(**values))
        seconds = race({"at once": partial(run, 2), "in turn": partial(run, 1)}, repeats=1)
        work, peer = f"Two runs at once, {name}", "the same two in turn"
        yield Figure(work, seconds["at once"], peer, seconds["in turn"], target="0.8x")


if __name__ == "__main__":
    show(measure())
