"""Numerical edge cases, and the kernels' rarely executed branches."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from support.ragged import (
    KEYS,
    assert_same_bits,
    compute_batch,
    compute_in_chunks,
    compute_series,
    find_step_starts,
    generate_ragged_panel,
    select_rows,
)
from support.references import compute_reference
from walkfold_features import FeatureSet, Steps, Stream, calendar, col
from walkfold_features.ops.pointwise import CALENDAR_PARTS

x, nan = col("x"), np.nan


def test_update_advances_cumulative_state():
    features = FeatureSet({"lowest": x.shift().cum_min()}, "t")
    stream = features.stream({"t": [0, 1, 2], "x": [100, 100, 100]})
    assert_array_equal(stream.update({"t": [3, 4], "x": [1, 100]}), [[100], [1]])


def test_saved_stream_preserves_ewm_state(tmp_path):
    features = FeatureSet({"ema": x.ewm_mean(alpha=0.5, adjust=False)}, "t")
    features.stream({"t": [0], "x": [100]}).save(tmp_path / "stream")
    assert Stream.load(tmp_path / "stream").update({"t": [1, 2, 3], "x": [0, 0, 0]})[-1] == 12.5


def test_short_series_does_not_read_another_series():
    history = {"t": [0, 1, 2, 3, 4, 4], "asset": list("AAAAAB"), "x": [1, 2, 3, 4, 5, 100]}
    stream = FeatureSet({"lag": x.shift(3)}, **KEYS).stream(history)
    lags = [stream.update({"t": [t], "asset": ["B"], "x": [100 + t]})[0, 0] for t in range(5, 9)]
    assert_array_equal(lags, [nan, nan, 100, 105])


def test_stream_copy_returns_equal_features():
    stream = FeatureSet({"lag": x.shift()}, "t").stream({"t": [0, 1, 2], "x": [1, 2, 3]})
    duplicate, tick = stream.copy(), {"t": [3], "x": [4]}
    assert stream.update(tick) == duplicate.update(tick) == 3


def test_evicted_value_leaves_no_rounding_error():
    assert compute_series(x.rolling_std(3), [1e9, 1, 2, 3, 4])[-2:].tolist() == [1, 1]
    assert compute_series(x.rolling_sum(2), [1e30, 1, 2])[-1] == 3


def test_a_shift_by_time_does_not_span_a_gap():
    changes = compute_series(x.pct_change("1m"), [100, 101, 200], times=[0, 60, 6000])
    assert_allclose(changes, [nan, 0.01, nan])


def test_a_step_that_an_asset_missed_is_a_missing_value():
    panel = {"t": [0, 1, 2, 3, 0, 2, 3], "asset": [0, 0, 0, 0, 1, 1, 1], "x": np.arange(7.0)}
    features = FeatureSet({"lag": x.shift(Steps(1)), "sum": x.rolling_sum(Steps(2))}, **KEYS)
    assert_array_equal(compute_batch(features, panel)[4:], [[nan, nan], [nan, nan], [5, 11]])


@pytest.mark.parametrize("missing_value", [nan, np.inf, -np.inf])
def test_missing_value_affects_only_its_windows(missing_value):
    clean = 100 + np.random.default_rng(0).normal(size=800).cumsum()
    means = compute_series(
        x.rolling_mean(15), np.where(np.arange(800) == 399, missing_value, clean)
    )
    assert np.isnan(means[399:414]).all()
    assert_allclose(means[414:], sliding_window_view(clean, 15).mean(axis=1)[400:], rtol=1e-14)


def test_rolling_std_is_precise_at_a_large_mean():
    rng = np.random.default_rng(0)
    changes = [rng.normal(0, 30, 20_000), rng.choice([-0.01, 0.01], 500), np.zeros(200)]
    closes = 60_000 + np.concatenate(changes).cumsum()
    deviations = compute_series(x.rolling_std(15), closes)
    assert_allclose(
        deviations[14:-190], sliding_window_view(closes, 15).std(1, ddof=1)[:-190], 1e-9, 1e-10
    )
    assert (deviations[-186:] == 0).all()


def test_results_beyond_float32_are_missing():
    result = FeatureSet({"big": x * 1e30}, "t").transform({"t": [0, 1], "x": [1.0, 1e30]})
    assert_array_equal(result["big"], np.float32([1e30, nan]))


@pytest.mark.parametrize("window", [64, 255, 256, 257, 700, "9h"])
@pytest.mark.parametrize("shape", ["noise", "walk", "ties", "sawtooth", "sparse"])
def test_order_statistics_of_long_windows(shape, window):
    rng, rows = np.random.default_rng(0), np.arange(6000)
    values = {
        "noise": rng.normal(size=len(rows)),
        "walk": rng.normal(size=len(rows)).cumsum(),
        "ties": rng.integers(3, size=len(rows)) * (rows % 2000 < 1000) * 1.0,
        "sawtooth": np.where(rows % 30, -1.0 * rows, rows * 1.0) * np.sign(3000 - rows),
        "sparse": np.where(rows % 1500 < 700, rng.normal(size=len(rows)), nan),
    }[shape]
    times = (rng.integers(1, 120, len(rows)) + 30_000 * (rows % 1900 == 0)).cumsum()
    rolling = pd.Series(values, pd.to_datetime(times, unit="s")).rolling(window, min_periods=1)
    expressions = {
        "quantile": x.rolling_quantile(0.3, window, min_samples=1),
        "rank": x.rolling_rank(window, min_samples=1),
    }
    features, panel = FeatureSet(expressions, "t", time_unit="s"), {"t": times, "x": values}
    computed = compute_batch(features, panel)
    assert_allclose(computed, np.column_stack([rolling.quantile(0.3), rolling.rank()]), 1e-12)
    assert_same_bits(compute_in_chunks(features, panel, [1000, 3333], Stream.copy), computed)


def test_windows_grow_past_their_first_allocation():
    values = np.random.default_rng(0).integers(100, size=12_000) * 1.0
    assert_array_equal(
        compute_series(x.rolling_sum(5000), values), pd.Series(values).rolling(5000).sum()
    )
    for window in (4096, 9000, "9000s", Steps(9000)):
        rows = 4096 if window == 4096 else 9000
        assert_array_equal(compute_series(x.shift(window), values), pd.Series(values).shift(rows))


def test_wide_cross_sections_are_ranked_and_grouped():
    panel = generate_ragged_panel(steps=3, assets=300)
    expressions = {"all": x.cs_rank(), "grouped": x.cs_rank(by="sector"), "z": x.cs_zscore()}
    features = FeatureSet(expressions, **KEYS)
    expected = np.column_stack([compute_reference(each, panel) for each in expressions.values()])
    assert_allclose(compute_in_chunks(features, panel, find_step_starts(panel)), expected, 1e-12)


@pytest.mark.parametrize("adjust", [True, False])
@pytest.mark.parametrize("rate", [{"com": 2}, {"span": 9}, {"half_life": 3}, {"alpha": 0.2}])
def test_ewm_matches_polars(rate, adjust):
    values = np.random.default_rng(0).normal(size=50)
    values[[0, 7, 8, 30]] = nan
    series = pl.Series(values, nan_to_null=True)
    for method in ("ewm_mean", "ewm_std"):
        actual = compute_series(getattr(x, method)(adjust=adjust, min_samples=2, **rate), values)
        assert_allclose(actual, getattr(series, method)(adjust=adjust, min_samples=2, **rate))


def test_calendar_matches_reference_across_centuries():
    panel = {"t": np.arange(-26_000, 48_000) * 86_401}
    parts = {part: calendar(part) for part in CALENDAR_PARTS}
    expected = np.column_stack([compute_reference(each, panel) for each in parts.values()])
    assert_array_equal(compute_batch(FeatureSet(parts, "t", time_unit="s"), panel), expected)


@pytest.mark.parametrize("window", [100, 300])
def test_sorted_windows_are_valid_after_reallocation(window):
    panel = generate_ragged_panel(steps=700, assets=6)
    panel = select_rows(panel, np.arange(len(panel["t"])) >= 300 * panel["asset"])
    median = col("y").rolling_median(window, min_samples=1)
    streamed = compute_in_chunks(
        FeatureSet({"median": median}, **KEYS), panel, find_step_starts(panel)
    )
    assert_allclose(streamed[:, 0], compute_reference(median, panel))


def test_means_of_integers_tie_exactly():
    flags = np.random.default_rng(0).integers(2, size=500)
    assert_array_equal(
        compute_series(x.rolling_mean(7), flags)[6:], np.convolve(flags, [1] * 7, "valid") / 7
    )
