import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.panels import compute_inputs, make_panel, split_panel, to_frame
from walkfold import FeatureSet, col
from walkfold.models import MODELS, Task, esn
from walkfold.models.esn import Reservoir, ReservoirRunner

ESN = MODELS["esn"](Task())


def fit_model(train, **params):
    return ESN.fit(ESN.prepare(train), params, 0)


def test_states_match_reservoirpy_given_the_same_weights():
    nodes = pytest.importorskip("reservoirpy.nodes")
    panel, units = make_panel(), np.arange(40)
    panel.features[np.isnan(panel.features)] = 0
    reference = nodes.Reservoir(len(units), lr=0.4, sr=1.1, bias=np.sin(units), seed=0)
    reference.initialize(panel.features.astype(float))
    diagonals = reference.W.toarray()[units, (units + units[:, None]) % len(units)]
    input_weights = np.vstack([reference.Win.toarray().T, reference.bias])
    unscaled = np.array([[-99.0], [99], [0], [1]]).repeat(4, axis=1)
    reservoir = Reservoir(unscaled, units.astype(float), diagonals, input_weights, 0.4)
    columns = reservoir.build_expressions([col(name) for name in panel.names])
    stream = FeatureSet(columns, time="time", asset="asset").stream(dtype=np.float64)
    states = stream.update(to_frame(panel))
    for code in range(4):
        reference.reset()
        expected = reference.run(panel.features[panel.asset == code].astype(float))
        assert_allclose(states[panel.asset == code], expected, rtol=0, atol=1e-12)


def test_training_states_equal_the_engine_states(monkeypatch):
    monkeypatch.setattr(esn, "BATCH_VALUES", 5000)
    train, valid = split_panel(make_panel())
    fitted = fit_model(train)
    engine_states, runner = (
        compute_inputs(fitted, train.panel)[:, 4:],
        ReservoirRunner(fitted.reservoir),
    )
    for rows in (train[::70], valid, train):
        states = np.concatenate([states for states, _ in runner.iter_batches(rows)])
        assert_array_equal(states, engine_states[rows.rows])


@pytest.mark.parametrize("units", [5, 100, 300])
def test_weights_have_the_requested_spectral_radius_and_density(units):
    reservoir = fit_model(split_panel(make_panel())[0], units=units, spectral_radius=1.3).reservoir
    matrix, unit = np.zeros((units, units)), np.arange(units)
    matrix[unit, (unit + reservoir.offsets.astype(int)[:, None]) % units] = reservoir.diagonals
    assert np.abs(np.linalg.eigvals(matrix)).max() == pytest.approx(1.3, rel=2e-3)
    assert np.count_nonzero(matrix) == units * max(1, units // 10)


def test_esn_learns_a_lagged_signal():
    panel = make_panel(steps=600)
    for code in range(4):
        rows = np.flatnonzero(panel.asset == code)
        panel.target[rows] = np.roll(np.nan_to_num(panel.features[rows, 0]), 2)
    train, valid = split_panel(panel)
    assert (
        np.corrcoef(fit_model(train, leak_rate=1).predict_sample(valid), valid.target)[0, 1] > 0.8
    )


def test_each_assets_warm_up_rows_drive_the_state_but_are_not_fitted():
    train, valid = split_panel(make_panel())
    expected = fit_model(train, warm_up=20).predict_sample(valid)
    for code in range(4):
        train.target[np.flatnonzero(train.asset == code)[:20]] = 1e6
    assert_array_equal(fit_model(train, warm_up=20).predict_sample(valid), expected)
    assert not np.allclose(fit_model(train, warm_up=19).predict_sample(valid), expected)


@pytest.mark.parametrize("name", sorted(ESN.defaults.keys() - ESN.space.keys()))
def test_each_untuned_parameter_changes_the_predictions(name):
    train, valid = split_panel(make_panel())
    doubled = fit_model(train, **{name: 2 * ESN.defaults[name]})
    assert not np.allclose(doubled.predict_sample(valid), fit_model(train).predict_sample(valid))
