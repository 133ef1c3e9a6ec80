"""Side tables enter features when they become known, and not before."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_array_equal

from support.ragged import (
    KEYS,
    assert_same_bits,
    compute_batch,
    find_step_starts,
    generate_ragged_panel,
    select_rows,
    split_panel,
)
from walkfold_features import FeatureSet, Stream, WalkfoldError, col, table_col, time_value

nan = np.nan
MATCH_MODES = [
    (None, lambda table, row: table["asset"] == row["asset"]),
    ((), lambda table, row: table["t"] > 0),
    (["asset", "slot"], lambda t, row: (t["asset"] == row["asset"]) & (t["slot"] == row["slot"])),
    ({"t": time_value() - 120}, lambda table, row: table["t"] == row["t"] - 120),
]


def iter_latest_values(table, panel, matches, max_age):
    for row in (select_rows(panel, row_index) for row_index in range(len(panel["t"]))):
        age = row["t"] - table["known_at"]
        seen = np.flatnonzero(matches(table, row) & (age >= 0) & (age <= (max_age or np.inf)))
        ranked = sorted(
            seen, key=lambda index: (table["known_at"][index], table["t"][index], index)
        )
        yield table["v"][ranked[-1]] if ranked else nan


@given(
    st.integers(0, 1000), st.sampled_from(MATCH_MODES), st.sampled_from([None, 200]), st.booleans()
)
def test_join_returns_the_latest_known_value_for_any_delivery_time(
    seed, match_mode, max_age, is_early
):
    rng, panel = np.random.default_rng(seed), generate_ragged_panel(steps=30, seed=seed)
    table = select_rows(panel, rng.integers(len(panel["t"]), size=70))
    table |= {"v": rng.normal(size=70), "known_at": table["t"] + 60 * rng.integers(0, 4, 70)}
    features = FeatureSet({"v": table_col("late", "v", match_mode[0], max_age)}, **KEYS)
    expected = np.array([*iter_latest_values(table, panel, match_mode[1], max_age)])[:, None]
    assert_array_equal(compute_batch(features, panel, {"late": table}), expected)

    stream = features.stream(tables={"late": table} if is_early else None, dtype=np.float64)
    results = []
    for tick in split_panel(panel, find_step_starts(panel)[1 :: 1 + seed % 3]):
        is_due = (table["known_at"] > (stream.last_time or 0)) & (
            table["known_at"] <= tick["t"][-1]
        )
        results.append(
            stream.update(tick, {"late": None if is_early else select_rows(table, is_due)})
        )
        stream = Stream.from_stored(features, stream.to_stored())
    assert_same_bits(np.vstack(results), expected)


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_known_at_defaults_to_the_time_column_and_null_keys_are_dropped(kind):
    table = kind({"t": [2, 2, 1], "asset": ["a", None, "b"], "v": [1.0, 9.0, 2.0]})
    frame = {"t": [1, 1, 2, 2], "asset": ["a", "b", "a", "b"]}
    features = FeatureSet({"sum": table_col("news", "v").cum_sum()}, **KEYS)
    assert_array_equal(features.transform(frame, {"news": table})["sum"], [nan, 2, 1, 4])


def test_a_key_may_come_from_another_table(tmp_path):
    sectors = {"known_at": [0, 0], "asset": [1, 2], "sector": [7, 8]}
    rates = {"t": [1, 1], "sector": [8, 7], "rate": [0.25, 0.5]}
    rate = table_col("rates", "rate", by={"sector": table_col("sectors", "sector")})
    stream = FeatureSet({"rate": rate}, **KEYS).stream(tables={"sectors": sectors, "rates": rates})
    stream.save(tmp_path / "stream")
    result = Stream.load(tmp_path / "stream").update({"t": [0, 1, 1], "asset": [1, 1, 2]})
    assert_array_equal(result[:, 0], [nan, 0.5, 0.25])


def test_late_row_does_not_replace_a_newer_one_and_rejected_tick_adds_no_entry():
    stream = FeatureSet({"v": table_col("news", "v")}, "t").stream()
    assert stream.update({"t": [5]}, {"news": {"t": [4], "v": [1]}}) == 1
    assert stream.update({"t": [6]}, {"news": {"t": [3], "v": [2]}}) == 1
    with pytest.raises(WalkfoldError):
        stream.update({"t": [6]}, {"news": {"t": [6], "v": [3]}})
    assert stream.update({"t": [7]}) == 1


def test_max_age_bounds_the_state_of_keys_that_never_repeat():
    features = FeatureSet({"v": table_col("news", "v", {"t": col("t") - 1}, "5s")}, "t", None, "s")
    table = {"t": np.arange(1000), "v": np.arange(1000)}
    (join,) = features.stream(table, {"news": table}).to_stored()["joins"].values()
    assert len(join["settled"][0]) == 6


@pytest.mark.parametrize("missing", [None, nan, pd.NA, pd.NaT])
def test_categories_match_across_object_types(missing):
    table = {"t": [0] * 3, "k": np.array([Decimal("1.50"), missing, "a"]), "v": [1, 2, 3]}
    frame = {"t": [0, 1, 2], "k": np.array([1.5, missing, "a"], object)}
    features = FeatureSet({"v": table_col("news", "v", "k"), "a": col("k").is_in(["a"])}, "t")
    assert_array_equal(
        compute_batch(features, frame, {"news": table}), [[1, 0], [nan, nan], [3, 1]]
    )


def test_dates_match_across_libraries():
    rows = {"t": [1], "day": [date(2020, 1, 1)], "v": [7]}
    features = FeatureSet({"v": table_col("news", "v", "day")}, "t")
    assert compute_batch(features, pl.DataFrame(rows), {"news": pd.DataFrame(rows)}) == 7


@pytest.mark.parametrize(
    "deliver_tables",
    [
        FeatureSet.transform,
        FeatureSet.stream,
        lambda features, rows, tables: features.stream().update(rows, tables),
        lambda features, rows, tables: features.stream(tables=tables).update(rows),
    ],
)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"known_at": [1_900_000_000]}, "'known_at' holds plain numbers, but 't' of the rows"),
        ({"t": [1_900_000_000]}, "'t' holds plain numbers"),
        ({"asset": ["1"]}, "'asset' holds text, but 'asset' of the rows holds numbers"),
        ({"site": [1]}, "'site' holds numbers"),
    ],
)
def test_mismatched_time_or_key_types_are_rejected(deliver_tables, change, message):
    rows = {"t": np.array(["2020-01-01"], "M8[s]"), "asset": [1], "site": ["1"], "v": [7]}
    features = FeatureSet(
        {"v": table_col("news", "v") + table_col("news", "v", "site")}, "t", "asset"
    )
    with pytest.raises(WalkfoldError, match=message):
        deliver_tables(features, rows, {"news": rows | change})


def test_missing_asset_column_error_suggests_an_empty_by():
    features = FeatureSet({"v": table_col("weather", "v")}, **KEYS)
    with pytest.raises(WalkfoldError, match=r"no column named 'asset'.*by=\(\)"):
        features.stream(tables={"weather": {"t": [1], "v": [1]}})


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (pd.DataFrame({"t": [1], "v": [1]}), "Pass tables="),
        (None, "side table 'news', which was not given"),
        ({"news": {"v": [1]}}, "when each row becomes known"),
        ({"news": {"t": [1], "w": [1]}}, "In the table 'news': There is no column named 'v'"),
    ],
)
def test_invalid_tables_are_rejected(tables, message):
    with pytest.raises(WalkfoldError, match=message):
        FeatureSet({"v": table_col("news", "v")}, "t").transform({"t": [1]}, tables)
