"""Streams: parity with bulk computation, key validation and stored size."""

import copy
import json
import pickle
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.ragged import (
    KEYS,
    assert_same_bits,
    compute_in_chunks,
    find_step_starts,
    generate_ragged_panel,
    select_rows,
    split_panel,
)
from walkfold_features import FeatureSet, Steps, Stream, WalkfoldError, by_asset, col, table_col
from walkfold_features.engine import parallel, state

x, y = col("x"), col("y")
MIXED = {
    "mean": x.rolling_mean(5),
    "timed": x.rolling_std("3h") / x.rolling_mean(5),
    "keyed": y.cum_sum().over("slot").restart_on("day") * by_asset({1: 2.0, 70: 3.0}).fill_null(1),
    "rank": y.diff().cs_rank(),
    "change": y.diff(),
    "steps": x.shift(Steps(2)).over("slot"),
    "median": y.rolling_median(20, min_samples=1),
}
LONG_RANK = {"long rank": y.rolling_rank(150, min_samples=1)}


@pytest.mark.parametrize("ids", [int, str])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_blocks_threads_and_slices_equal_single_ticks_bitwise(ids, is_sorted, monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 3)
    monkeypatch.setattr(parallel, "MIN_THREADED_ROWS", 5000)
    monkeypatch.setattr(parallel, "MIN_SLICED_STATE_BYTES", 0)
    panel = generate_ragged_panel(steps=300, assets=100)
    panel["asset"] = panel["asset"].astype(ids)
    features, starts = FeatureSet(MIXED | LONG_RANK, **KEYS), find_step_starts(panel)
    expected = compute_in_chunks(features, panel, starts)
    assert_same_bits(compute_in_chunks(features, panel, starts[[5, 120, 121, 290]]), expected)
    order = np.argsort(panel["t" if is_sorted else "asset"], kind="stable")
    table = features.transform(pd.DataFrame(select_rows(panel, order)))
    assert_same_bits(table.to_numpy(), expected[order].astype(np.float32))


def serialize_state(stream):
    return json.dumps(stream.to_stored(), default=np.ndarray.tolist)


@pytest.mark.parametrize("steps", [3, 3000])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda rows: rows | {"t": rows["t"] - 86_400}, "must come after the last one"),
        (lambda rows: select_rows(rows, np.r_[: len(rows["t"]), -1]), "has two at time"),
        (lambda rows: rows | {"asset": rows["asset"].astype(str)}, "all integers or all strings"),
        (lambda rows: rows | {"x": rows["x"][:-1]}, "equally long"),
    ],
)
def test_rejected_update_leaves_the_state_unchanged(steps, corrupt, message):
    panel = generate_ragged_panel(steps + 10)
    history, later = split_panel(panel, find_step_starts(panel)[[10]])
    stream = FeatureSet(MIXED, **KEYS).stream(history)
    reference, before = stream.copy(), serialize_state(stream)
    with pytest.raises(WalkfoldError, match=message):
        stream.update(corrupt(later | {"asset": later["asset"] + 2}))
    assert serialize_state(stream) == before
    assert_same_bits(stream.update(later), reference.update(later))


def test_assets_may_be_absent_or_new():
    stream = FeatureSet({"lag": x.shift()}, **KEYS).stream(
        {"t": [0, 0], "asset": [0, 1], "x": [1, 2]}
    )
    assert stream.update({"t": [1], "asset": [1], "x": [3]}) == 2
    lags = stream.update({"t": [2, 2, 2], "asset": [99, 1, 0], "x": [4, 5, 6]})
    assert_array_equal(lags[:, 0], [np.nan, 3, 1])
    assert stream.last_time == 2


def test_an_update_fills_a_given_array_from_a_tick_read_earlier():
    features, panel = FeatureSet(MIXED, **KEYS), generate_ragged_panel(2000)
    stream, expected = features.stream(), features.stream().update(panel)
    wide = np.zeros((len(expected), len(MIXED) + 2), np.float32)
    cut = find_step_starts(panel)[3]
    for rows in (slice(cut), slice(cut, cut), slice(cut, None)):
        stream.update(stream.read(select_rows(panel, rows)), out=wide[rows, 1:-1])
    assert_same_bits(wide[:, 1:-1], expected)
    assert not wide[:, [0, -1]].any()
    with pytest.raises(WalkfoldError, match="writable float32 array of shape"):
        stream.update(panel, out=wide)


def test_memory_is_constant_after_warm_up():
    stream, assets = FeatureSet("notebook", "t", "asset").stream(), np.arange(200)
    sizes = []
    for time in range(5000):
        stream.update({"t": np.full(200, time), "asset": assets, "Close": assets + 1.0})
        if time in (300, 4999):
            sizes.append([memory.words.nbytes for memory in stream._state.operator_states.values()])
    assert sizes[0] == sizes[1]


def test_oversized_state_is_rejected_before_allocation(monkeypatch):
    monkeypatch.setattr(state, "MAX_STATE_BYTES", 2**20)
    stream = FeatureSet({"mean": x.rolling_mean(1000)}, **KEYS).stream()
    with pytest.raises(WalkfoldError, match="for 500 series"):
        stream.update({"t": [0] * 500, "asset": np.arange(500), "x": np.ones(500)})
    assert stream.update({"t": [0], "asset": [0], "x": [1]}).shape == (1, 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copied_and_pickled_streams_are_independent(clone):
    history, later = split_panel(panel := generate_ragged_panel(), find_step_starts(panel)[[30]])
    stream = FeatureSet({name: clone(each) for name, each in MIXED.items()}, **KEYS).stream(history)
    assert_same_bits(clone(stream).update(later), stream.update(later))


def test_windows_of_one_column_cost_little_more_to_store_than_its_values(tmp_path):
    time, asset = np.divmod(np.arange(13 * 5000), 13)
    panel = {"t": 60 * time, "asset": asset, "x": np.random.default_rng(0).normal(size=len(time))}
    windows = [x.rolling_mean(Steps(3750)), x.rolling_std(3750), x.rolling_max("2d"), x.shift(240)]
    FeatureSet(dict(zip("abcd", windows, strict=True)), **KEYS).stream(panel).save(tmp_path / "s")
    assert (tmp_path / "s").stat().st_size < 1.03 * 8 * 13 * 3750


def test_state_of_other_features_is_rejected():
    stored = FeatureSet({"a": x.shift(1)}, "t").stream({"t": [0], "x": [1]}).to_stored()
    with pytest.raises(WalkfoldError, match="does not belong"):
        Stream.from_stored(FeatureSet({"a": x.shift(2)}, "t"), stored)


@pytest.mark.parametrize("market", ["crypto-2021", "crypto-2023"])
def test_the_notebook_set_on_a_real_market(real_data, market):
    columns = ["timestamp", "Asset_ID", "Close"]
    frame = pd.read_parquet(real_data / market / "train.parquet", columns=columns)
    features = FeatureSet("notebook", "timestamp", "Asset_ID", "s")
    table, closes = features.transform(frame), frame.groupby("Asset_ID")["Close"]
    for rows in (15, 60, 240):
        mean = closes.rolling(rows).mean().droplevel(0).sort_index()
        assert_allclose(table[f"sma{rows}"], mean / frame["Close"] - 1, 1e-6, 1e-12)
        assert_allclose(
            table[f"return{rows}"], frame["Close"] / closes.shift(rows) - 1, 1e-6, 1e-12
        )
    stream, arrays = features.stream(), {name: frame[name].to_numpy() for name in columns}
    ticks = split_panel(
        arrays | {"t": arrays["timestamp"]}, find_step_starts({"t": arrays["timestamp"]})
    )
    assert_same_bits(np.vstack([stream.update(tick) for tick in ticks]), table.to_numpy())


def test_stream_saved_by_the_first_release_resumes():
    """The file holds MIXED and a side table after 30 steps. It must never be written again."""
    stream = Stream.load(Path(__file__).with_name("stream_of_the_first_release.zip"))
    steps = np.arange(40).repeat(2)
    panel = {"t": 60 * steps, "asset": np.tile([1, 2], 40), "day": steps // 25, "slot": steps % 2}
    panel |= {"x": np.arange(80.0) ** 2 % 17, "y": np.arange(80.0) ** 3 % 23}
    features = FeatureSet(MIXED | {"late": table_col("late", "x", ["asset", "slot"])}, **KEYS)
    expected = features.stream().update(panel, {"late": panel | {"known_at": panel["t"] + 120}})
    assert_same_bits(stream.update(select_rows(panel, steps >= 30)), expected[60:])


@pytest.mark.parametrize("window", [5, "5s"])
@pytest.mark.parametrize("series", [(0, 1, 2), (0, 1, 0)], ids=["contiguous", "split"])
def test_asset_order_equals_time_order_bitwise(window, series):
    rng = np.random.default_rng(0)
    times = np.concatenate([3 * np.arange(1200) + offset for offset in range(3)])
    rows = {"t": times, "id": np.repeat(series, 1200), "x": rng.normal(size=3600)}
    features = FeatureSet({"mean": col("x").rolling_mean(window)}, "t", "id", "s")
    order = np.argsort(times)
    in_time = features.transform({name: values[order] for name, values in rows.items()})
    np.testing.assert_array_equal(features.transform(rows)["mean"][order], in_time["mean"])
    with pytest.raises(WalkfoldError, match="has two at time"):
        features.transform(rows | {"t": times // 6})
