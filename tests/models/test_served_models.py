"""End-to-end inference for every model, blended into one run so that one kernel covers all."""

from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import walkfold
from support.kernels import SLUG, generate_market, start_kernel, wait_for_kernel
from support.tables import learnable_table, quick_run
from walkfold.submission.runner import load_requests
from walkfold.training import cross_validation

USER_MODEL_SOURCE = """
from sklearn.linear_model import BayesianRidge

from walkfold import Estimator, model


@model("bayesian")
class Bayesian(Estimator):
    def build(self, params, seed):
        return BayesianRidge(**params)
"""
NETWORKS = ["rnn", "gru", "lstm", "mlp"] if find_spec("torch") else []
MODELS = {
    "ridge": {"per_asset": True},
    "lightgbm": {"params": {"trees": 40}},
    "xgboost": {"params": {"trees": 3, "max_depth": 8, "leaf_share": 0}},
    "ramps": {},
    "esn": {"params": {"units": 20}},
    "bayesian": {},
} | {name: {"params": {"epochs": 1, "epoch_rows": 500, "units": 4}} for name in NETWORKS}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory, (data, _, until) = tmp_path_factory.mktemp("kinds"), generate_market()
    (directory / "own.py").write_text(USER_MODEL_SOURCE)
    settings = {"code": directory / "own.py", "features": ["notebook"], "models": MODELS}
    with pytest.MonkeyPatch.context() as patch:
        equal_weights = np.full(len(MODELS), 1 / len(MODELS))
        patch.setattr(cross_validation, "fit_weights", lambda *_: equal_weights)
        result = walkfold.run(data, directory / "run", until=until, trials=0, **settings)
    assert {
        m.model_spec.model_class.name for m in result.predictor().forecaster.iter_members()
    } >= set(MODELS)
    return result


@pytest.fixture(scope="module")
def script(run):
    return load_requests(
        run.predictor().competition, generate_market()[0], after=generate_market()[2]
    )


def test_ticks_equal_bulk(run, script):
    predictor = run.predictor()
    ticks = script.rows.partition_by("timestamp", maintain_order=True)
    streamed = np.concatenate([predictor.predict(tick) for tick in ticks])
    assert_allclose(streamed, run.predictor().predict(script.rows), rtol=0, atol=1e-15)


def test_the_kernel_equals_bulk(run, script, tmp_path):
    script.write_mock_api(tmp_path / "input" / SLUG)
    wait_for_kernel(start_kernel([run.folder / "kaggle_kernel.py"], tmp_path / "input", tmp_path))
    submitted = pl.read_csv(tmp_path / "submission.csv")["Target"].to_numpy()
    assert_allclose(submitted, run.predictor().predict(script.rows), rtol=0, atol=1e-15)


@pytest.fixture(scope="module")
def by_asset(tmp_path_factory):
    """Return a run on assets 10, 20 and 30 whose target is the asset index plus a, and a tick."""
    table = learnable_table(assets=3).with_columns(y=pl.col("id") + pl.col("a"))
    table = table.with_columns(id=10 + 10 * pl.col("id"), b=1 - pl.col("a"))
    models = {"lightgbm": {"params": {"learning_rate": 0.2}}}
    run = quick_run(tmp_path_factory.mktemp("assets"), table, trials=0, models=models)
    tick = {"t": [400] * 3, "id": [30, 10, 20], "a": [0.0] * 3, "b": [1.0] * 3, "c": [0.0] * 3}
    return run, pl.DataFrame(tick)


def test_assets_mean_the_same_as_integers_categories_and_arrays(by_asset):
    run, tick = by_asset
    categories = tick.to_pandas().astype({"id": "category"})
    arrays = {name: tick[name].to_numpy() for name in tick.columns}
    for frame in (tick, categories, arrays):
        assert_allclose(run.predictor().predict(frame), [2, 0, 1], atol=0.2)


def test_columns_are_found_by_name(by_asset):
    run, tick = by_asset
    reordered = tick.select(reversed(tick.columns)).to_pandas()
    assert_array_equal(run.predictor().predict(reordered), run.predictor().predict(tick))
