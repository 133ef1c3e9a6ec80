"""An extreme label or a missing scale leaves predictions within the range of the labels."""

import numpy as np
import polars as pl
import pytest

import walkfold
from support.tables import learnable_table
from walkfold.models.outliers import clip_outliers

SETTINGS = {"time": "t", "asset": "id", "target": {"column": "y", "horizon": 1}}


@pytest.mark.parametrize(
    ("rows", "value", "settings"),
    [
        ([700], 999_999, {"trials": 0}),
        ([700], 999_999, {"metric": "rmse", "quick": True}),
        ([5, 900, 1700], -9999, {"metric": "mse", "models": "ridge"}),
        (range(0, 1800, 150), 1e12, {"metric": "r2", "models": "lightgbm", "trials": 0}),
    ],
)
def test_extreme_labels_do_not_reach_predictions(rows, value, settings):
    table = learnable_table()
    train = table[:1800].with_columns(table["y"][:1800].scatter(list(rows), value))
    predictions = walkfold.fit(train, **SETTINGS | settings).predict(table[1800:].drop("y"))
    assert np.abs(predictions).max() < table["y"].abs().max()
    assert np.corrcoef(predictions, table["y"][1800:])[0, 1] > 0.6


@pytest.mark.parametrize("kind", ["lognormal", "rare events", "promotions", "one large series"])
def test_skewed_labels_are_not_clipped(kind):
    rng, asset = np.random.default_rng(0), np.arange(5000) % 500
    labels = {
        "lognormal": rng.lognormal(0, 2, 5000),
        "rare events": (np.arange(5000) == 7) * 50.0,
        "promotions": rng.poisson(3, 5000) * np.where(np.arange(5000) % 199 == 0, 100.0, 1),
        "one large series": rng.uniform(1, 2, 5000) * np.where(asset == 3, 1e6, 1),
    }[kind]
    assert clip_outliers(labels, asset) is labels


@pytest.mark.parametrize(
    ("key", "case"),
    [("scale_by", "gap"), ("scale_by", "new series"), ("scale_by", "zero"), ("relative_to", "gap")],
)
def test_a_missing_reference_gives_bounded_predictions(key, case):
    t, asset = np.indices((120, 8)).reshape(2, -1)
    size = np.array([1, 1, 30, 100, 100, 300, 1000, 5000.0])[asset]
    level = np.where((t < 10) | (t >= 100), 0 if case == "zero" else np.nan, size)
    labels = size * np.random.default_rng(0).uniform(0.8, 1.2, len(t))
    table = pl.DataFrame({"t": t, "id": asset, "level": level, "y": labels})
    train = table.filter((t < 100) & ((asset > 0) | (case != "new series")))
    settings = SETTINGS | {"models": "lightgbm", "metric": "rmse", "trials": 0}
    predictor = walkfold.fit(train, training={key: "level"}, **settings)
    errors = predictor.predict(table.filter(t >= 100).drop("y")) - size[t >= 100]
    limit = 0.2 * size[t >= 100] + (0 if key == "scale_by" else 50)
    assert (np.abs(errors) < limit).all()
