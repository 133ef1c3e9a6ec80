"""The batch execution strategies are bitwise equal to a plain stream."""

import numba
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from support.ragged import (
    KEYS,
    assert_same_bits,
    find_step_starts,
    generate_ragged_panel,
    select_rows,
    split_panel,
)
from walkfold_features import FeatureSet, Stream, WalkfoldError, col
from walkfold_features.engine import parallel
from walkfold_features.engine.executor import sort_by_time
from walkfold_features.engine.kernels import SlotTable
from walkfold_features.frames import columns

x, y = col("x"), col("y")
PANEL = generate_ragged_panel(400)
ORDERS = {
    "time and id": np.lexsort([PANEL["asset"], PANEL["t"]]),
    "time": np.lexsort([-PANEL["asset"], PANEL["t"]]),
    "id and time": np.lexsort([PANEL["t"], PANEL["asset"]]),
    "none": np.random.default_rng(0).permutation(len(PANEL["t"])),
}
CROSS_SECTIONAL = {"mean": (x + y).cs_mean(), "rank": x.cs_rank(by="sector"), "std": y.cs_std()}
TIME_SERIES = {"mean": x.rolling_mean(300, min_samples=3), "lag": y.shift(2).over("slot")}


@pytest.fixture(autouse=True)
def lower_size_thresholds(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 3)
    monkeypatch.setattr(parallel, "MIN_THREADED_ROWS", 100)
    monkeypatch.setattr(columns, "MIN_FACTORIZE_ROWS", 100)


def transform_to_array(features, rows):
    return features.transform(pl.DataFrame(rows)).to_numpy(order="c")


@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize(
    ("strategy", "expressions", "order"),
    [
        *(("execute_by_steps", CROSS_SECTIONAL, order) for order in ORDERS),
        ("execute_by_series", TIME_SERIES, "id and time"),
        ("execute_asset_slices", {"median": x.rolling_median(90, min_samples=1)}, "time"),
        ("execute_asset_slices", {"median": x.rolling_median("2h")}, "none"),
    ],
)
def test_strategy_is_bitwise_equal_to_stream(strategy, expressions, order, has_names, monkeypatch):
    panel = PANEL | {"asset": (PANEL["asset"] * 7).astype(str)} if has_names else PANEL
    features, calls, original = FeatureSet(expressions, **KEYS), [], getattr(parallel, strategy)
    monkeypatch.setattr(parallel, strategy, lambda *arguments: calls.append(original(*arguments)))
    computed = transform_to_array(features, select_rows(panel, ORDERS[order]))
    assert calls
    assert_same_bits(computed, features.stream().update(panel)[ORDERS[order]])


@pytest.mark.parametrize("expressions", [CROSS_SECTIONAL, TIME_SERIES])
@pytest.mark.parametrize("order", ORDERS)
def test_every_strategy_rejects_duplicate_keys(expressions, order):
    indices = np.insert(ORDERS[order], -5, ORDERS[order][-5])
    with pytest.raises(WalkfoldError, match="has two at time"):
        FeatureSet(expressions, **KEYS).transform(select_rows(PANEL, indices))


def test_step_that_extends_previous_step_is_validated():
    rows = {"t": [0, 0, 1, 1, 2, 2, 2], "asset": [0, 1, 0, 1, 0, 1, 1], "x": np.arange(7.0)}
    features = FeatureSet({"lag": x.shift(), "sum": x.cs_sum()}, **KEYS)
    with pytest.raises(WalkfoldError, match="has two at time 2"):
        features.transform(rows)
    computed = features.transform(rows | {"asset": [0, 1, 0, 1, 0, 1, 2]})
    assert_array_equal(computed["lag"], [np.nan, np.nan, 0, 1, 2, 3, np.nan])
    assert_array_equal(computed["sum"], [1, 1, 5, 5, 15, 15, 15])


@pytest.mark.parametrize(
    ("unit", "max_time"), [(1, 50), (10**15, 9000), (1, 2**62), (2, 2**62 - 1)]
)
def test_time_sort_is_stable_for_any_range(unit, max_time):
    times = unit * np.random.default_rng(0).integers(-max_time, max_time, 1000)
    order = sort_by_time(times, np.zeros(1000, np.int64), []).order
    assert_array_equal(order, times.argsort(kind="stable"))


def test_sharing_a_window_does_not_change_results():
    expressions = {
        "slope": x.rolling_slope(6),
        "residual": x.rolling_residual(6, min_samples=3),
        "median": x.rolling_median(6),
        "rank": x.rolling_rank(6, min_samples=2),
        "change": x.pct_change(6),
        "lag": x.shift(6),
    }
    features = FeatureSet(expressions, **KEYS)
    assert features.plan.window_count == 3
    early, late = split_panel(PANEL, find_step_starts(PANEL)[[200]])
    stream = features.stream(early)
    stored, together = stream.to_stored(), stream.update(late)
    for index, name in enumerate(expressions):
        alone = FeatureSet({name: expressions[name]}, **KEYS)
        assert_same_bits(alone.stream(early).update(late)[:, 0], together[:, index])
        assert_same_bits(Stream.from_stored(alone, stored).update(late)[:, 0], together[:, index])


def test_slot_table_assigns_slots_in_insertion_order():
    rng, index, expected = np.random.default_rng(0), SlotTable(), {}
    for count in (1, 5, 300, 2, 4000):
        pairs = rng.permutation(np.unique(rng.integers(-40, 40, (count, 2)) << [0, 52], axis=0))
        is_new = [pair not in expected for pair in map(tuple, pairs)]
        expected.update(dict.fromkeys(map(tuple, pairs)))
        assert index.insert_pairs(*pairs.T).tolist() == is_new
    assert_array_equal(index.get_pairs().T, list(expected))
