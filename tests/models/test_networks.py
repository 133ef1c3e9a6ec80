import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.panels import make_panel, split_panel
from walkfold import WalkfoldError
from walkfold.models import MODELS, Task
from walkfold.models.networks import models
from walkfold.models.networks.forward import ForwardPass
from walkfold.models.networks.models import Windows
from walkfold.models.scaling import Scaler, build_identity_scaling

torch = pytest.importorskip("torch")
modules = pytest.importorskip("walkfold.models.networks.modules")
training = pytest.importorskip("walkfold.models.networks.training")


@pytest.mark.parametrize("architecture", ["rnn", "gru", "lstm", "mlp"])
def test_the_compiled_forward_pass_matches_torch(architecture):
    torch.manual_seed(0)
    shape = {"units": 37, "outputs": 1, "layers": 2, "dropout": 0.3}
    is_mlp = architecture == "mlp"
    network = (
        modules.Perceptron(15, **shape) if is_mlp else modules.Recurrent(architecture, 3, **shape)
    )
    windows = np.random.default_rng(0).normal(size=(21, 5, 3)).astype(np.float32)
    expected = training.predict(network, windows)
    outputs = ForwardPass(architecture, network.layer_weights(), "float32")(windows)
    assert_allclose(outputs[:, 0], expected, atol=1e-6)


def test_a_network_stored_without_a_dtype_uses_float64():
    torch.manual_seed(0)
    network = modules.Recurrent("lstm", 3, units=7, outputs=1)
    stored = {
        "kind": "lstm",
        "window": 5,
        "scaling": build_identity_scaling(3),
        "centre": 0.0,
        "spread": 1.0,
    }
    fitted = MODELS["lstm"](Task()).load(stored | {"layers": network.layer_weights(), "curves": {}})
    lags = (np.random.default_rng(0).normal(size=(3, 20, 15)).T * [1, 10, 1e3]).T.reshape(60, 15)
    lags = lags.astype(np.float32)
    expected = network.double()(torch.tensor(lags).double().reshape(-1, 5, 3).flip(1)).detach()
    assert_allclose(fitted.predict(lags, np.zeros(60)), expected[:, 0], rtol=0, atol=1e-13)


def test_a_window_holds_the_latest_rows_of_its_asset_oldest_first():
    panel = make_panel()
    rows = panel.sample(np.array([0, 5, 6, 400]))
    scaler = Scaler.fit(split_panel(panel)[0], winsor=0)
    windows = Windows.from_sample(rows, 3, scaler.table, "float32")[:]
    for row, window in zip(rows.rows, windows, strict=True):
        asset_rows = np.flatnonzero(panel.asset[: row + 1] == panel.asset[row])[-3:]
        expected = np.pad(scaler(panel.features[asset_rows]), ((3 - len(asset_rows), 0), (0, 0)))
        assert_array_equal(window, expected.astype(np.float32))


def test_stopping_rows_are_the_latest_and_follow_a_gap_of_whole_steps():
    rows, _ = split_panel(make_panel(steps=1000))
    train, valid = models.split_for_early_stopping(rows, fraction=0.2, gap=0.05)
    assert_array_equal(train.rows, rows.rows[rows.time <= train.time[-1]])
    assert_array_equal(valid.rows, rows.rows[rows.time >= valid.time[0]])
    assert valid.time[0] - train.time[-1] == pytest.approx(0.05 * 700, abs=3)
    assert len(valid) == pytest.approx(0.2 * len(rows), abs=4)


def test_training_stops_early_and_keeps_the_best_epoch():
    rng = np.random.default_rng(0)
    train, valid = (training.Examples(rng.normal(size=(60, 9)), rng.normal(size=60)) for _ in "ab")
    schedule = training.Schedule(epochs=200, patience=3, learning_rate=0.02)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    network, curves = training.train_network(
        lambda: modules.Perceptron(9, 32, 1), train, valid, Task(), schedule
    )
    losses = curves["valid_loss"]
    assert len(losses) == len(curves["train_loss"]) == np.argmin(losses) + 4
    error = np.mean((training.predict(network, valid.inputs) - valid.target) ** 2)
    assert error == pytest.approx(min(losses), rel=1e-5)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_the_training_loop_learns_from_tokens():
    tokens = np.random.default_rng(0).integers(10, size=(600, 6))
    label = (tokens == 3).any(axis=1).astype(int)
    network, curves = training.train_network(
        lambda: modules.Recurrent("lstm", 8, 8, outputs=2, vocabulary=10),
        training.Examples(tokens[:500], label[:500]),
        training.Examples(tokens[500:], label[500:]),
        Task("log", classes=2),
        training.Schedule(epochs=6, batch_size=50, learning_rate=0.03),
    )
    accuracy = (training.predict(network, tokens[500:]).argmax(axis=1) == label[500:]).mean()
    assert accuracy > 0.95
    assert accuracy == pytest.approx(curves["valid_accuracy"][np.argmin(curves["valid_loss"])])


def test_a_loss_that_is_never_finite_is_rejected():
    broken = training.Examples(np.full((4, 2), np.nan), np.zeros(4))
    with pytest.raises(WalkfoldError, match="never finite"):
        training.train_network(
            lambda: modules.Perceptron(2, 2, 1), broken, None, Task(), training.Schedule()
        )


def test_an_unknown_device_is_rejected():
    with pytest.raises(WalkfoldError, match="cannot use the device 'abacus'"):
        MODELS["gru"](Task()).fit(split_panel(make_panel())[0], {"device": "abacus"}, 0)


def test_without_torch_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setattr(models, "find_spec", lambda name: None)
    with pytest.raises(WalkfoldError, match="pip install torch"):
        MODELS["lstm"](Task()).check({})
