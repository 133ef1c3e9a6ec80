from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from support.panels import make_panel, split_panel
from walkfold.models import MODELS, Task
from walkfold.models.per_asset import PerAsset

RIDGE = MODELS["ridge"](Task())


def fit_model(model, train):
    return model.fit(model.prepare(train), {}, 0)


def test_each_asset_gets_the_model_of_its_own_rows():
    train, valid = split_panel(make_panel())
    train = replace(train, target=train.target * (-1.0) ** train.asset)
    predictions = fit_model(PerAsset(RIDGE), train).predict_sample(valid)
    for code in range(4):
        alone = fit_model(RIDGE, train[train.asset == code]).predict_sample(
            valid[valid.asset == code]
        )
        assert_array_equal(predictions[valid.asset == code], alone)


def test_small_absent_and_unseen_assets_get_the_pooled_model():
    train, valid = split_panel(make_panel())
    train = train[(train.asset % 2 == 0) | ((train.asset == 1) & (train.time < 20))]
    fitted, rows = fit_model(PerAsset(RIDGE), train), valid.features[:4]
    pooled = fit_model(RIDGE, train).predict(rows, valid.asset[:4])
    assert_allclose(fitted.predict(rows, np.array([1, 3, -1, 99], np.int32)), pooled)
    assert not np.allclose(fitted.predict(rows, np.zeros(4, np.int32)), pooled)
