import pytest

import walkfold
from support.shortcuts import (
    reporting_by,
    without_report,  # noqa: F401
)
from support.tables import SETTINGS, learnable_table

RIDGE_SETTINGS = SETTINGS | {"models": ["ridge"], "trials": 0}


@pytest.fixture(scope="session")
def table():
    return learnable_table(steps=440)


@pytest.fixture(scope="session")
def make_run(table, tmp_path_factory):
    """Return a function that runs ridge, by default on the first 400 steps of `table`."""
    root = tmp_path_factory.mktemp("runs")

    def run_ridge(name, source=None, **settings):
        source = table.head(2400) if source is None else source
        with reporting_by():  # Session fixtures may come before the module's.
            return walkfold.run(source, root / name, **RIDGE_SETTINGS | settings)

    return run_ridge


@pytest.fixture(scope="session")
def partial_runs(make_run):
    """Return two runs that share one feature, and each have one term of the label as `x`."""
    a, b, c = map(walkfold.col, "abc")
    shared = {"shared": c.rolling_mean(5)}
    return (
        make_run("plain", features={"x": a} | shared),
        make_run("signed", features={"x": b.sign() * a.abs()} | shared),
    )


@pytest.fixture(scope="session")
def blend(partial_runs):
    with reporting_by(walkfold.write_report):
        return walkfold.blend_runs(*partial_runs, out=partial_runs[0].folder.parent / "blend")
