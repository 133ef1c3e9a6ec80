import numpy as np
import polars as pl
import pytest

from support.stages import build_data, load_inputs
from walkfold import WalkfoldError, col
from walkfold.core.target import Target
from walkfold.core.training_set import Panel
from walkfold.featurize import targets
from walkfold.models.target_transform import TargetTransform


def build_labels(frame, **target):
    inputs = load_inputs(
        frame, time="t", time_unit="s", target=target, features={"p": col("Close")}
    )
    return np.array(build_data(inputs).panel.target)


def test_labels_at_the_end_stay_missing():
    close = np.arange(1.0, 101)
    actual = build_labels(pl.DataFrame({"t": np.arange(100), "Close": close}), horizon=16)
    np.testing.assert_allclose(actual[:84], close[16:] / close[:-16] - 1)
    assert np.isnan(actual[84:]).all()


def test_a_timed_label_does_not_span_a_gap():
    frame = pl.DataFrame({"t": [0, 60, 6000], "Close": [100.0, 101, 200]})
    np.testing.assert_allclose(build_labels(frame, horizon="1m"), [0.01, np.nan, np.nan])


def test_labels_match_assets_across_chunks(monkeypatch):
    monkeypatch.setattr(targets, "CHUNK_ROWS", 37)
    rng = np.random.default_rng(1)
    prices = np.where(rng.random((80, 5)) < 0.8, rng.uniform(1, 2, (80, 5)), np.nan)
    prices[:, 0] = 1.5
    step, asset = np.nonzero(~np.isnan(prices))
    frame = pl.DataFrame({"t": step, "asset": asset, "Close": prices[step, asset]})
    later = np.vstack([prices[3:], np.full((3, 5), np.nan)])
    actual = build_labels(frame, horizon=3, formula="future_value")
    np.testing.assert_array_equal(actual, later[step, asset])


@pytest.mark.parametrize("market", ["crypto-2021", "crypto-2023"])
def test_the_g_research_target_is_rebuilt_from_closes(real_data, market):
    published, rebuilt = (
        build_data(load_inputs(real_data / market, features="notebook", target=target)).panel.target
        for target in ({}, {"formula": "market_residual", "horizon": 16})
    )
    assert not np.shares_memory(published, rebuilt)
    assert np.isfinite(published).mean() > 0.99
    np.testing.assert_allclose(rebuilt, published, rtol=0, atol=1e-12)


def test_a_class_counts_the_edges_at_or_below_the_label():
    encoded = Target(1, bins=(-5, 0, 5)).encode_values(
        np.array([-9, -5, -1, 0, 5, 9, np.nan, np.inf])
    )
    np.testing.assert_array_equal(encoded, [0, 1, 1, 2, 3, 3, np.nan, np.nan])


def test_out_of_range_classes_are_rejected():
    with pytest.raises(WalkfoldError, match="holds -1"):
        Target(1, column="y", classes=2).encode_values(np.array([-1.0, 1.0]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"horizon": "-5m", "column": "y"}, "0 or more, not '-5m'"),
        ({"horizon": -1, "column": "y"}, "0 or more, not -1"),
        ({"horizon": "0s", "formula": "future_value"}, "above 0, not '0s'"),
        ({"horizon": 1, "column": "y", "classes": 1}, "2 or more, not 1"),
        ({"horizon": 1, "bins": (0, np.nan)}, "must rise"),
    ],
)
def test_invalid_target_is_rejected(settings, message):
    with pytest.raises(WalkfoldError, match=message):
        Target(**settings)


def make_training_set(target):
    rng, rows = np.random.default_rng(0), len(target)
    features = rng.uniform(0.5, 2, (rows, 2)).astype(np.float32)
    features[::9] = np.nan
    arrays = (features, np.arange(rows), np.zeros(rows, np.int32), target, np.ones(rows))
    return Panel(("level", "spread"), *arrays).sample(np.arange(rows))


@pytest.mark.parametrize(
    "transform",
    [
        TargetTransform(scale_by="spread"),
        TargetTransform(relative_to="level", scale_by="spread"),
        TargetTransform(scale_by="spread", rank=True),
    ],
)
def test_inverse_transform_recovers_the_label(transform):
    train = make_training_set(np.random.default_rng(1).uniform(-1, 1, 5000))
    inverse, transformed = transform.fit(train)
    assert not np.allclose(transformed.target, train.target)
    for rows in (train, train.features):
        error = np.abs(inverse(transformed.target, rows) - train.target)
        assert np.quantile(error, 0.99) < (0.01 if transform.rank else 1e-12)


def test_outliers_do_not_widen_their_own_clip():
    target = np.append(np.random.default_rng(0).normal(size=5000), 1e9)
    assert TargetTransform(clip=3).fit(make_training_set(target))[1].target.max() == pytest.approx(
        3, abs=0.2
    )


def test_weights_halve_with_each_half_life():
    weight = TargetTransform(half_life=10).fit(make_training_set(np.zeros(100)))[1].weight
    np.testing.assert_allclose(weight[10:] / weight[:-10], 2)
