"""An `amend` hook may read its own time step, and no other."""

import numpy as np
import polars as pl
import pytest

import walkfold
from walkfold import Hooks, WalkfoldError, hooks

KIND = "own step"
SETTINGS = {"time": "day", "asset": "shop", "target": "y", "horizon": 1, "trials": 0}


@hooks("derived column")
class DerivedColumn(Hooks):
    def amend(self, name, rows):
        x = pl.col("x")
        expressions = {
            "own step": x - x.mean().over("day"),
            "lead": x.shift(-1).over("shop"),
            "overall mean": x - x.mean(),
            "running sum": x.cum_sum().over("shop"),
        }
        return rows.with_columns(derived=expressions[KIND])


def fit_with_hook():
    day, shop = np.divmod(np.arange(400), 4)
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    rows = pl.DataFrame({"day": day, "shop": shop, "x": x, "y": x + noise})
    return walkfold.fit(rows, hooks="derived column", models="ridge", **SETTINGS)


def test_a_hook_may_read_its_own_time_step():
    assert "derived" in fit_with_hook().features.names


@pytest.mark.parametrize("kind", ["lead", "overall mean", "running sum"])
def test_a_hook_that_reads_other_time_steps_is_refused(kind, monkeypatch):
    monkeypatch.setitem(globals(), "KIND", kind)
    with pytest.raises(WalkfoldError, match="computes 'derived' from other time steps"):
        fit_with_hook()
