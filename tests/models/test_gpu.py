"""Models that train on a CUDA device, and are served without one."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import walkfold
from support.panels import make_panel, split_panel
from support.shortcuts import without_report  # noqa: F401
from support.tables import SETTINGS, decisions, learnable_table, quick_run
from walkfold import WalkfoldError
from walkfold.models import MODELS, Task
from walkfold.models.trees.boosting import append_asset_column

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

MODEL_NAMES = [
    name for name, cls in MODELS.items() if name == "xgboost" or "device" in cls.defaults
]
SERVE = """
import sys, numpy, polars, walkfold
predictor = walkfold.Predictor.load(sys.argv[1])
numpy.save("served.npy", predictor.predict(polars.read_parquet("later.parquet")))
"""
table = learnable_table(steps=900)
earlier, later = table.filter(table["t"] < 800), table.filter(table["t"] >= 800)


def make_models_config(device, name):
    return {name: {"params": {"device": device}}}


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_model_learns_as_well_as_on_the_cpu_and_is_served_without_the_device(name, tmp_path):
    cpu, gpu = (
        quick_run(tmp_path / device, earlier, models=make_models_config(device, name), trials=0)
        for device in ("cpu", "cuda")
    )
    assert gpu.metrics["holdout"]["score"] > max(0.5, cpu.metrics["holdout"]["score"] - 0.05)
    later.write_parquet(tmp_path / "later.parquet")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, "-c", SERVE, gpu.folder], cwd=tmp_path, env=environment, check=True
    )
    assert_array_equal(np.load(tmp_path / "served.npy"), gpu.predictor().predict(later))


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_seed_makes_training_deterministic(name, tmp_path):
    first, second = (
        quick_run(tmp_path / n, models=make_models_config("cuda", name), trials=2) for n in "ab"
    )
    assert decisions(first) == decisions(second)


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_trees_grown_on_the_device_are_scored_as_xgboost_scores_them(classes, monkeypatch):
    import xgboost

    boosters, train_booster = [], xgboost.train

    def record_booster(*arguments, **options):
        boosters.append(train_booster(*arguments, **options))
        return boosters[-1]

    monkeypatch.setattr(xgboost, "train", record_booster)
    train, valid = split_panel(make_panel(classes=classes))
    model = MODELS["xgboost"](Task("log" if classes else "l2", classes))
    fitted = model.fit(model.prepare(train), {"device": "cuda"}, 0)
    (booster,) = boosters
    assert '"device":"cuda' in booster.save_config()
    rows = xgboost.DMatrix(
        append_asset_column(valid),
        base_margin=np.zeros((len(valid), model.output_count)),
        feature_types=booster.feature_types,
        enable_categorical=True,
    )
    sums = booster.predict(rows, output_margin=True).reshape(len(valid), -1)
    predictions = fitted.predict(valid.features, valid.asset)
    assert_allclose(predictions, fitted.transform_leaf_sums(sums), rtol=1e-4, atol=1e-7)


def test_training_restores_the_device_rng_state():
    before = torch.cuda.get_rng_state()
    walkfold.fit(earlier, **SETTINGS | {"models": make_models_config("cuda", "mlp"), "trials": 0})
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_missing_device_is_rejected():
    missing_device = f"cuda:{torch.cuda.device_count()}"
    with pytest.raises(WalkfoldError, match=f"cannot use the device '{missing_device}'"):
        walkfold.fit(
            earlier, **SETTINGS | {"models": make_models_config(missing_device, "mlp"), "trials": 0}
        )
