"""The encodings of categorical features, on panels."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.panels import compute_inputs, make_panel, save_and_load, split_panel
from walkfold.core.training_set import LabelTimes
from walkfold.models import MODELS
from walkfold.models.categorical.encoder import fit_category_encoder
from walkfold.models.ensemble import EnsembleMember, ModelSpec

TREE_PARAMS = {"trees": 40, "learning_rate": 0.2}
PARAMS = {
    "lightgbm": TREE_PARAMS | {"monotone_constraints": [1, 0, 0, 0]},
    "xgboost": TREE_PARAMS,
    "ridge": {},
    "ramps": {"penalty": 0.01, "terms": 2},
    "esn": {"leak_rate": 1.0, "spectral_radius": 0.1, "input_density": 0.5},
    "mlp": {"window": 2, "epochs": 5, "batch_size": 64, "learning_rate": 0.01},
}


def make_categorical_panel(horizon=1):
    """`b` has 3 categories and missing values, `c` has 100, and neither effect is monotone."""
    panel, rng = make_panel(steps=800), np.random.default_rng(1)
    few, many = rng.integers([[4], [100]], size=(2, len(panel.time)))
    panel.features[:, 1], panel.features[:, 2] = np.array([7, 1e20, -2, np.nan])[few], many
    target = np.array([2, 0, 0, -1])[few] + rng.normal(size=100)[many]
    times = np.unique(panel.time)
    label_times = LabelTimes(times, times + horizon)
    return replace(panel, target=target, categorical=frozenset("bc"), label_times=label_times)


@pytest.mark.parametrize("name", PARAMS)
def test_a_model_learns_categories_and_serves_as_it_validates(name, tmp_path):
    if name == "mlp" and not find_spec("torch"):
        pytest.skip("torch is not installed")
    panel = make_categorical_panel()
    train, valid = split_panel(panel)
    panel.features[valid.rows[:5], 1:3] = 555  # Unseen categories.
    spec = ModelSpec(MODELS[name], per_asset=name == "ridge")
    member = spec.fit(spec.prepare(train), PARAMS[name], 0)
    expected = member.predict_sample(valid)
    assert np.mean((expected - valid.target)[5:] ** 2) < 0.2 * valid.target.var()
    assert abs(expected[:5] - train.target.mean()).max() < 1
    loaded = EnsembleMember.from_stored(save_and_load(member.to_stored(), tmp_path))
    inputs = compute_inputs(loaded.fitted, panel)[valid.rows]
    assert_array_equal(loaded.predict(inputs, valid.asset, valid.time), expected)


@pytest.mark.parametrize("classes", [0, 3])
def test_target_encoding_averages_exactly_the_labels_known_at_each_row(classes):
    train = split_panel(make_categorical_panel(horizon=20))[0]
    train = replace(train, target=train.target.round() % classes) if classes else train
    encoder, encoded = fit_category_encoder(train, classes, max_native_categories=0)
    actual = encoded.features[:, encoder.output_columns[1]]
    targets = np.eye(classes)[train.target.astype(int)] if classes else train.target[:, None]
    weight, category = train.weight / train.weight.mean(), train.features[:, 2]
    assert not actual[train.time < 20].any()
    for row in range(100, len(train), 37):
        is_known = train.time + 20 <= train.time[row]
        residuals = targets - np.average(targets[is_known], axis=0, weights=weight[is_known])
        matching = weight * (is_known & (category == category[row]))
        assert_allclose(actual[row], matching @ residuals / (matching.sum() + 10), atol=1e-6)


def test_overlapping_noise_labels_do_not_leak_through_short_lived_categories():
    """Each category covers 5 steps, whose labels overlap and are still unknown."""
    panel, rng = make_categorical_panel(horizon=20), np.random.default_rng(2)
    panel.features[:, 2] = panel.time // 5
    target = np.convolve(rng.normal(size=820), np.ones(20), "valid")[panel.time]
    train = split_panel(replace(panel, target=target))[0]
    assert not fit_category_encoder(train, 0, 0)[1].features[:, 2].any()
    leaky = replace(train, panel=replace(train.panel, label_times=None))
    leaked = fit_category_encoder(leaky, 0, 0)[1].features[:, 2]
    assert np.corrcoef(leaked, train.target)[0, 1] > 0.5
