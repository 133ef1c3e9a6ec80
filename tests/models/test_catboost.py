"""CatBoost's trees in our scorer, compared with the library's own predictions."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

from support.panels import ASSET_COUNT, make_panel, replace_features, save_and_load, split_panel
from walkfold import WalkfoldError
from walkfold.models import MODELS, Task
from walkfold.models.trees.forest import BY_ASSET

catboost = pytest.importorskip("catboost")


def fit_model(train, task, **params):
    model = MODELS["catboost"](task)
    return model.fit(model.prepare(train), {"trees": 12, "learning_rate": 0.3} | params, 0)


def make_samples(task, steps=300):
    panel = make_panel(steps, task.classes)
    return split_panel(panel if task.classes else replace(panel, target=np.exp(500 * panel.target)))


@pytest.mark.parametrize(
    ("task", "depth"),
    [
        *((Task(name), 4) for name in ("l2", "quantile:0.8", "huber", "tweedie:1.2", "rank")),
        (Task("poisson"), 8),
        (Task("log", 2), 4),
        (Task("log", 3), 4),
    ],
    ids=lambda value: f"{value.loss}-{value.classes}" if isinstance(value, Task) else None,
)
def test_the_scorer_matches_the_library(task, depth, monkeypatch):
    boosters, fit = [], catboost.CatBoost.fit
    monkeypatch.setattr(catboost.CatBoost, "fit", lambda *a: boosters.append(fit(*a)) or a[0])
    train, valid = make_samples(task)
    fitted = fit_model(train, task, depth=depth)
    assert BY_ASSET in fitted.forest.feature
    features, asset = valid.features.copy(), valid.asset.copy()
    borders = fitted.forest.value[fitted.forest.feature == 0][:100]
    features[: len(borders), 0] = borders
    features[-6:-3], asset[-3:] = [[np.nan], [np.inf], [-np.inf]], [-1, ASSET_COUNT, 999]
    inputs = np.column_stack([features, asset[:, None] == np.arange(ASSET_COUNT)])
    scores = sum(booster.predict(inputs, "RawFormulaVal") for booster in boosters)
    scores = fitted.base + fitted.scale * scores
    predictions = fitted.predict(features, asset)
    if task.classes == 2:
        predictions, scores = predictions[:, 1], expit(scores)
    elif task.classes:
        scores = softmax(scores, axis=1)
    assert_allclose(predictions, np.exp(scores) if task.link == "log" else scores, atol=1e-6)


@pytest.mark.parametrize(
    "task", [Task(), Task("l1"), Task("tweedie"), Task("rank"), Task("log", 3)]
)
def test_sampling_rows_does_not_depend_on_threads(task):
    train, valid = make_samples(task, steps=10_000)
    one, four = (fit_model(train, replace(task, threads=n), trees=3, subsample=0.5) for n in (1, 4))
    assert_array_equal(one.predict_sample(valid), four.predict_sample(valid))


def test_constant_features_give_the_mean():
    train, valid = split_panel(make_panel())
    features = np.zeros_like(train.panel.features) + np.float32([0, 1, np.nan, 2])
    fitted = fit_model(replace_features(train, features), Task(), use_asset=False)
    assert_allclose(
        fitted.predict_sample(valid), np.average(train.target, weights=train.weight), 1e-5
    )


def test_only_training_needs_the_library(monkeypatch, tmp_path):
    train, valid = split_panel(make_panel())
    fitted, model = fit_model(train, Task()), MODELS["catboost"](Task())
    monkeypatch.setitem(sys.modules, "catboost", None)
    loaded = model.load(save_and_load(fitted.to_stored(), tmp_path))
    assert_array_equal(loaded.predict_sample(valid), fitted.predict_sample(valid))
    with pytest.raises(WalkfoldError, match="pip install catboost"):
        model.check({})


def test_an_alias_is_rejected():
    with pytest.raises(WalkfoldError, match="iterations is named 'trees'"):
        MODELS["catboost"](Task()).check({"iterations": 5})
