"""A small table whose label is a known function of its columns."""

import numpy as np
import polars as pl

import walkfold


def learnable_table(steps=400, assets=6, seed=0, noise=0.3):
    rng = np.random.default_rng(seed)
    rows = steps * assets
    a, b, c = rng.standard_normal((3, rows))
    return pl.DataFrame(
        {
            "t": np.repeat(np.arange(steps), assets),
            "id": np.tile(np.arange(assets), steps),
            "a": a,
            "b": b,
            "c": c,
            "y": a + np.sign(b) * np.abs(a) + noise * rng.standard_normal(rows),
        }
    )


SETTINGS = {"time": "t", "asset": "id", "target": {"column": "y", "horizon": 2}, "trials": 4}


def quick_run(out, table=None, **settings):
    return walkfold.run(learnable_table() if table is None else table, out, **SETTINGS | settings)


def decisions(run):
    """Return the trials, members and CV scores of `run`, without timings."""
    trials = [{k: v for k, v in t.items() if k != "seconds"} for t in run.metrics["trials"]]
    return trials, run.metrics["members"], run.metrics["cv"]
