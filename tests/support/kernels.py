"""Cached runs to export, and subprocesses that start their kernels as Kaggle does."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import walkfold
from support.shortcuts import reporting_by
from walkfold.demo import generate

IMAGE = os.environ.get("WALKFOLD_IMAGE_ENV")
PYTHON = str(Path(IMAGE, "bin", "python").absolute()) if IMAGE else sys.executable
SLUG = "g-research-crypto-forecasting"
SPECIAL_CHARACTER_NAME = "it's \"big\" ''' <script> \\ é"
SETTINGS = {"trials": 0, "features": ["notebook"], "models": {"lightgbm": {}, "ridge": {}}}

USERS_CODE = """
import numpy as np

from walkfold import Fitted, Hooks, Model, col, feature_set, hooks, model, operator


@operator(state=1)
def running_peak(state, x):
    state[0] = max(state[0], x)
    return state[0]


@feature_set("from the peak")
def from_the_peak():
    return {"</script> it's \\"low\\"": col("Doubled") / running_peak(col("Doubled"))}


@hooks("doubling")
class Doubling(Hooks):
    def amend(self, name, rows):
        import polars as pl

        return rows.with_columns(Doubled=2 * pl.col("Close"))


class Weights(Fitted):
    def __init__(self, weights):
        self.weights = weights

    def predict(self, features, asset):
        return features[:, 0] * self.weights[asset]

    def to_stored(self):
        return {"weights": self.weights}


@model("heavy")
class Heavy(Model):
    def fit(self, prepared, params, seed):
        return Weights(np.random.default_rng(seed).random(120_000))

    def load(self, stored):
        return Weights(stored["weights"])
"""

_temporary_directory = TemporaryDirectory()
TEMPORARY_DIRECTORY = Path(_temporary_directory.name)


@cache
def generate_market():
    """Return a G-Research directory, its rows, and the time before its last 200 steps."""
    directory = generate("g-research", TEMPORARY_DIRECTORY / "data", steps=2500, assets=7).folder
    rows = pl.read_csv(directory / "train.csv", schema_overrides={"Target": pl.Float64})
    return directory, rows, rows["timestamp"].unique().sort()[-201]


@cache
def get_default_run():
    directory, _, until = generate_market()
    with reporting_by():
        return walkfold.run(directory, TEMPORARY_DIRECTORY / "plain", until=until, **SETTINGS)


@cache
def get_user_code_run():
    """Return a run with a user's operator and hooks, and a model too large for one file."""
    directory, _, until = generate_market()
    (TEMPORARY_DIRECTORY / "mine.py").write_text(USERS_CODE, encoding="utf-8")
    settings = {
        "code": TEMPORARY_DIRECTORY / "mine.py",
        "features": ["from the peak"],
        "hooks": "doubling",
    }
    settings["trials"] = 0
    with reporting_by():
        return walkfold.run(
            directory,
            TEMPORARY_DIRECTORY / SPECIAL_CHARACTER_NAME,
            until=until,
            models=["heavy"],
            **settings,
        )


def start_kernel(arguments, inputs, directory):
    """All kernels share one cache, so that only the first of each kind compiles."""
    directory.mkdir(exist_ok=True)
    variables = {
        "WALKFOLD_INPUT": str(inputs),
        "WALKFOLD_CACHE": str(TEMPORARY_DIRECTORY / "cache"),
    }
    return subprocess.Popen(
        [PYTHON, "-I", *map(str, arguments)],
        cwd=directory,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_kernel(process, succeeds=True):
    output, _ = process.communicate(timeout=280)
    assert (process.returncode == 0) == succeeds, output
    return output
