"""`walkfold run` on real minute bars beside the notebook's recipe, both with 25 trials.

Ours is the whole command, from starting Python to the kernel and the report, with compiled code
warm and the data cache empty. The notebook's time leaves out its imports and any final fit.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import reference
from benchmarks.harness import REAL_DATA, Figure, show
from benchmarks.processes import walkfold
from walkfold import Run

MARKET = REAL_DATA / "crypto-2021"
ONE_MORE_FEATURE = """
from walkfold import col, feature_set

@feature_set("extra")
def extra():
    return {"stretch": col("Close").rolling_zscore(%d)}
"""
EXPERIMENT = 'source = "{}"\ncode = ["extra.py"]\nfeatures = ["g-research", "extra"]'


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        scratch, cache = Path(name), Path(name, "cache")
        edited = scratch / "experiment.toml"
        edited.write_text(EXPERIMENT.format(MARKET.as_posix()))
        (scratch / "extra.py").write_text(ONE_MORE_FEATURE % 100)
        walkfold("run", edited, "--trials", 2, "--out", scratch / "w", cache=scratch / "warm-up")
        whole = walkfold("run", MARKET, "--out", scratch / "run", cache=cache)
        repeats = []
        for window in (120, 140, 160):
            (scratch / "extra.py").write_text(ONE_MORE_FEATURE % window)
            reuse = ("--params-from", scratch / "run", "--out", scratch / f"again-{window}")
            repeats.append(walkfold("run", edited, *reuse, cache=cache).seconds)
        holdout = Run.load(scratch / "run").metrics["holdout"]["score"]

    start = time.perf_counter()
    study = reference.tune_model(reference.read_table(MARKET))
    theirs, peer = time.perf_counter() - start, "the notebook's recipe"
    yield Figure("Whole run, 25 trials, `crypto-2021`", whole.seconds, peer, theirs, target="10x")
    work = "The same with one more feature, `--params-from` (median of three edits)"
    yield Figure(work, statistics.median(repeats), peer, theirs, target="30x")
    selected = "the notebook's best trial, chosen on those rows"
    yield Figure("Score on the last fifth, unseen", holdout, selected, study.best_value, unit="")


if __name__ == "__main__":
    show(measure())
