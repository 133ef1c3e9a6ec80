"""Small synthetic panels with a known signal, for model tests."""

from dataclasses import replace

import numpy as np

from walkfold.core.training_set import Panel
from walkfold_features import FeatureSet, col
from walkfold_features.serialization import archive

NAMES = ("a", "b", "c", "noise")
ASSET_COUNT = 4


def make_panel(steps=300, classes=0, seed=0):
    """Return a panel with return-sized targets, missing values and missing rows."""
    rng = np.random.default_rng(seed)
    time, asset = np.divmod(np.flatnonzero(rng.random(steps * ASSET_COUNT) < 0.9), ASSET_COUNT)
    features = rng.normal(size=(len(time), len(NAMES))).astype(np.float32)
    a, b, c, _ = features.T
    signal = a + 0.5 * b * (c > 0) + 0.4 * (asset % 2) + 0.3 * rng.normal(size=len(time))
    edges = np.quantile(signal, np.linspace(0, 1, classes + 1)[1:-1])
    target = edges.searchsorted(signal).astype(float) if classes else 1e-3 * signal
    features[rng.random(features.shape) < 0.03] = np.nan
    return Panel(NAMES, features, time, asset.astype(np.int32), target, rng.uniform(0.5, 2, len(a)))


def split_panel(panel, train_fraction=0.7):
    split_index = panel.time.searchsorted(panel.time[int(train_fraction * len(panel.time))])
    rows = np.arange(len(panel.time))
    return panel.sample(rows[:split_index]), panel.sample(rows[split_index:])


def to_frame(panel):
    columns = dict(zip(panel.names, panel.features.T, strict=True))
    return {"time": panel.time, "asset": panel.asset, **columns}


def compute_inputs(fitted, panel):
    """Return the panel's features and the model's derived ones, computed by the engine."""
    features = {name: col(name) for name in panel.names}
    feature_set = FeatureSet(features | fitted.derived(features), time="time", asset="asset")
    return feature_set.stream().update(to_frame(panel))


def replace_features(sample, features):
    return replace(sample, panel=replace(sample.panel, features=features))


def save_and_load(stored, directory):
    archive.save_archive(directory / "model.zip", "model", stored)
    return archive.load_archive(directory / "model.zip", "model")
