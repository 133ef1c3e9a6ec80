"""A small market whose label is a known function of its inputs, and predictors fitted to it."""

import numpy as np
import polars as pl

from walkfold.competitions import Competition, DataConfig
from walkfold.core.target import Target
from walkfold.core.training_set import Panel
from walkfold.inference import Predictor
from walkfold.models import MODELS, Task
from walkfold.models.ensemble import Ensemble, ModelSpec
from walkfold.models.postprocess import Postprocess
from walkfold_features import FeatureSet, col

ASSETS = np.array([7, 3, 10])
TRAINING_STEPS = 400
NEXT_VALUE = Target(horizon=1, formula="future_value", of="value")
FEATURES = FeatureSet(
    {"x": col("x"), "other": col("other"), "lag": col("x").shift(1)}, time="time", asset="asset"
)


def generate_market(steps=800, later_slope=1.0):
    """`label` is x plus noise, and is next step's `value`. Its slope may change after training."""
    rng = np.random.default_rng(0)
    x, other, noise = rng.normal(size=(3, steps, len(ASSETS)))
    slope = np.where(np.arange(steps) < TRAINING_STEPS, 1.0, later_slope)[:, None]
    label = slope * x + 0.5 * noise
    columns = {"x": x, "other": other, "label": label, "value": np.roll(label, 1, axis=0)}
    keys = {"time": np.arange(steps).repeat(len(ASSETS)), "asset": np.tile(ASSETS, steps)}
    return pl.DataFrame(keys | {name: values.ravel() for name, values in columns.items()})


def select_test_rows(rows):
    return rows.filter(pl.col("time") >= TRAINING_STEPS)


def split_ticks(rows):
    return rows.partition_by("time", maintain_order=True)


def train_predictor(
    rows, refit=None, model_class=MODELS["ridge"], target=NEXT_VALUE, tables=None, **settings
):
    """Return a predictor fitted and warmed on the first `TRAINING_STEPS` of `rows`."""
    rows = rows.filter(pl.col("time") < TRAINING_STEPS)
    codes = np.tile(np.arange(len(ASSETS), dtype=np.int32), TRAINING_STEPS)
    arrays = (FEATURES.stream().update(rows), rows["time"].to_numpy(), codes)
    labels = target.encode_values(rows["label"].to_numpy())
    panel = Panel(tuple(FEATURES.names), *arrays, labels, np.ones(len(rows)))
    classes = target.class_count
    spec = ModelSpec(model_class, Task("log" if classes else "l2", classes), **settings)
    member = spec.fit(spec.prepare(panel.sample(np.arange(len(rows)))), model_class.defaults, 0)
    ensemble, _ = Ensemble.from_weighted_models(
        [(1.0, member, FEATURES.expressions)], Postprocess()
    )
    data = DataConfig(time="time", asset="asset", tables=tables or {})
    competition = Competition("small", data, target, "weighted_pearson")
    predictor = Predictor(competition, FEATURES, ensemble, ASSETS, refit)
    predictor.warm(rows)
    return predictor


def predict_ticks(predictor, rows):
    return np.concatenate([predictor.predict(tick) for tick in split_ticks(rows)])
