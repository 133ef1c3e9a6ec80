"""Time and memory on generated data of competition size. Needs 40 GB of free disk."""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import reference
from benchmarks.harness import Figure, show
from benchmarks.processes import python, walkfold
from walkfold.demo import generate

MEAN_TREES = 1100
TIMED_TREES = (30, 70)
INGEST_AND_FEATURES = """
import sys
from walkfold.experiment import load_inputs
from walkfold.featurize import build_training_data
_, dataset, _, features = load_inputs(sys.argv[1], features="notebook", horizon=16)
build_training_data(dataset, features)
"""
SHORT_FIT = """
source = "data"
preset = "none"
columns = ["feature_*"]
metric = "zero_mean_r2"
data = {time = {date_id = 1000, time_id = 1}, asset = "symbol_id"}
target = {column = "responder_6", horizon = 20}
split = {folds = 1}
training = {every = 1}
search = {trials = 0}
models.lightgbm.params = {trees = 10}
"""


def time_notebook(folder: Path) -> float:
    """Its reading and features as timed, and 25 trials scaled from short ones on all rows.

    Each boosting type is timed at two tree counts, at the middle of the notebook's ranges. The
    line through them gives the cost at its mean of 1,100 trees.
    """
    start = time.perf_counter()
    train, test = reference.split_table(reference.read_table(folder))
    preparation, trials = time.perf_counter() - start, []
    for boosting in ("gbdt", "goss"):
        seconds = []
        for trees in TIMED_TREES:
            params = {"learning_rate": 0.045, "max_depth": 7, "boosting_type": boosting}
            start = time.perf_counter()
            reference.fit_model(train, params | {"n_estimators": trees}).predict(
                test[reference.INPUTS]
            )
            seconds.append(time.perf_counter() - start)
        trials.append(np.polyval(np.polyfit(TIMED_TREES, seconds, 1), MEAN_TREES))
    return preparation + reference.TRIALS * float(np.mean(trials))


def g_research(scratch: Path) -> Iterator[Figure]:
    market = generate("g-research", scratch / "data", steps=1_750_000)
    cost = walkfold("run", market.folder, "--out", scratch / "run", cache=scratch / "cache")
    work = f"Whole run, 25 trials, CSV of {market.rows / 1e6:.0f}M rows"
    peer = "the notebook's recipe, scaled"
    yield Figure(work, cost.seconds, peer, time_notebook(market.folder), target="50x")
    yield Figure(f"{work}: memory", cost.gigabytes, unit="GB", target="under 6 GB")


def growth(scratch: Path) -> Iterator[Figure]:
    rng, assets, steps, written = np.random.default_rng(0), 16, 150_000, 0
    (scratch / "data").mkdir()
    for parts in (1, 10, 100):
        for part in range(written, parts):
            walk = rng.normal(0, 1e-3, (steps, assets)).cumsum(axis=0)
            columns = {
                "timestamp": 10**9 + 60 * np.repeat(part * steps + np.arange(steps), assets),
                "Asset_ID": np.tile(np.arange(assets), steps),
                "Close": 100 * np.exp(walk).ravel(),
            }
            pl.DataFrame(columns).write_parquet(scratch / "data" / f"part-{part:03}.parquet")
        written, rows = parts, parts * steps * assets
        with tempfile.TemporaryDirectory() as cache:
            cost = python("-c", INGEST_AND_FEATURES, scratch / "data", cache=Path(cache))
        work = f"Ingest, labels and six features, {rows / 1e6:g}M rows"
        yield Figure(work, cost.seconds, target="linear")
        yield Figure(f"{work}: memory", cost.gigabytes, unit="GB", target="under 6 GB")


def jane_street(scratch: Path) -> Iterator[Figure]:
    """Features take 200 distinct values, which spares the disk and no memory."""
    rng, days, steps, symbols = np.random.default_rng(0), 25, 968, 39
    rows, levels = days * steps * symbols, rng.standard_normal(200).astype(np.float32)
    (scratch / "data").mkdir()
    for part in range(50):
        day, step, symbol = np.indices((days, steps, symbols), np.int16).reshape(3, -1)
        columns = {"date_id": day + part * days, "time_id": step, "symbol_id": symbol}
        for number in range(79):
            columns[f"feature_{number:02}"] = levels[rng.integers(200, size=rows, dtype=np.uint8)]
        columns["responder_6"] = 0.1 * columns["feature_00"] + rng.standard_normal(rows, np.float32)
        pl.DataFrame(columns).write_parquet(scratch / "data" / f"part-{part:02}.parquet")
    (scratch / "experiment.toml").write_text(SHORT_FIT)
    cost = walkfold(
        "run", scratch / "experiment.toml", "--out", scratch / "run", cache=scratch / "c"
    )
    work = f"A run of 10 trees on all of {50 * rows / 1e6:.0f}M rows by 79 features"
    yield Figure(work, cost.seconds)
    yield Figure(f"{work}: memory", cost.gigabytes, unit="GB", target="under 12 GB")


def measure(*only: str) -> Iterator[Figure]:
    for part in (g_research, growth, jane_street):
        if not only or part.__name__ in only:
            with tempfile.TemporaryDirectory() as scratch:
                yield from part(Path(scratch))


if __name__ == "__main__":
    show(measure(*sys.argv[1:]))
