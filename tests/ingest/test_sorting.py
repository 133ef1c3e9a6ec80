"""Sorting, duplicates, the summary and reading back, against plain Python."""

import json
import random
import threading

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from polars.io.plugins import register_io_source

from walkfold.config.read_options import Reading
from walkfold.ingest import Summary, read_blocks, sort, write_sorted
from walkfold_features import Keys, WalkfoldError

KEYS = Keys("t", "a", "s")
SCHEMA = {"t": pl.Int64, "a": pl.Int64, "x": pl.Float64}


def sort_tables(tmp_path, *tables, keys=KEYS, schema=SCHEMA, **settings):
    frames = [pl.LazyFrame(rows, schema, orient="row") for rows in tables]
    summary = write_sorted(frames, tmp_path / "out.parquet", keys, Reading(**settings))
    return pl.read_parquet(tmp_path / "out.parquet"), summary


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 1000),
    order=st.sampled_from(["time", "asset", "newest first", "none"]),
    keep=st.sampled_from(["first", "last"]),
)
def test_any_order_gives_each_key_once(tmp_path, small_blocks, monkeypatch, seed, order, keep):
    monkeypatch.setattr(sort, "MERGE_FAN_IN", 3)
    monkeypatch.setattr(sort, "BLOCKS_PER_RUN", 1 + seed % 4)
    rng = random.Random(seed)
    rows = [
        (rng.randrange(-5, 25), rng.randrange(6), rng.choice([None, 1.0, 2.0])) for _ in range(160)
    ]
    if order != "none":
        rows.sort(key=lambda row: row[order == "asset"], reverse=order == "newest first")
    expected = {}
    for t, a, x in rows if keep == "first" else reversed(rows):
        if expected.get((t, a)) is None:
            expected[t, a] = x

    table, summary = sort_tables(tmp_path, rows[:130], rows[130:], duplicates=keep)
    assert table.rows() == [(*key, expected[key]) for key in sorted(expected)]
    assert summary.rows == len(expected) == len(rows) - summary.duplicates - summary.conflicts
    assert summary.steps == len({t for t, _ in expected})
    assert summary.missing.get("x", 0) == list(expected.values()).count(None)


def test_rows_in_time_order_need_no_merge(tmp_path, small_blocks, monkeypatch):
    monkeypatch.delattr(sort._ExternalSorter, "_merge_runs")
    rows = [(t, a, 1.0) for t in range(40) for a in (2, 0, 1)]
    assert sort_tables(tmp_path, rows)[0].rows() == sorted(rows)


def test_a_supplement_repeats_rows_and_fills_in_labels(tmp_path):
    train = [(1, 0, 0.5), (2, 0, None), (3, 0, float("nan")), (4, 0, 0.1)]
    supplement = [(1, 0, 0.5), (2, 0, 0.7), (3, 0, 0.8), (4, 0, None), (5, 0, 0.9)]
    table, summary = sort_tables(tmp_path, train, supplement)
    assert table["x"].to_list() == [0.5, 0.7, 0.8, 0.1, 0.9]
    assert (summary.duplicates, summary.conflicts) == (4, 0)


def test_a_conflict_is_rejected_with_key_values_and_setting(tmp_path):
    with pytest.raises(WalkfoldError, match=r"t = 2, a = 7, but 'x' is 0.5 .* 0.6 .* duplicates"):
        sort_tables(tmp_path, [(1, 7, 0.1), (2, 7, 0.5)], [(2, 7, 0.6)])


def test_composite_keys_are_sorted(tmp_path, small_blocks):
    keys = Keys({"day": 100, "second": 1}, ("county", "kind"))
    rows = [
        (day, second, county, kind)
        for day in range(5)
        for second in (0, 50)
        for county in (-(2**62), 3, 2**62)
        for kind in ("B", "a", "é")
    ]
    shuffled = [row[::-1] for row in random.Random(0).sample(rows, len(rows))]
    table, summary = sort_tables(
        tmp_path, shuffled, keys=keys, schema=["kind", "county", "second", "day"]
    )
    assert table.columns == ["day", "second", "kind", "county"]
    assert table.select(keys.columns).rows() == rows
    assert (summary.assets, summary.steps) == (9, 10)


def test_the_usual_step_does_not_depend_on_the_first_block(tmp_path, small_blocks):
    rows = [(t, a, 1.0) for t in (0, 3, 4, 5, 6) for a in range(20)]
    _, summary = sort_tables(tmp_path, rows)
    assert (summary.usual_step, summary.gaps) == (1, 1)


def test_a_supplement_keeps_its_finer_times(tmp_path):
    frames = [pl.LazyFrame({"t": [1]}, {"t": pl.Datetime(unit)}) for unit in ("ms", "us")]
    assert write_sorted(frames, tmp_path / "out.parquet", Keys("t", None, "us")).first_time == 1


def test_summary_counts_and_round_trips_through_json(tmp_path):
    values = [1.0, None, float("nan"), float("inf"), -float("inf")]
    rows = [(t, 0, x) for t, x in zip([0, 60, 120, 420, 480], values, strict=True)]
    _, summary = sort_tables(tmp_path, [*rows, (60, 1, 1.0), (60, 1, 1.0)])
    assert str(summary).splitlines() == [
        "6 rows, 2 assets, 1970-01-01 to 1970-01-01 00:08:00",
        "5 time steps, usually 0:01:00 apart",
        "Gaps: 1, the longest 0:05:00; 4 rows absent at other steps",
        "Missing values: x 2",
        "Infinite values: x 2",
        "Duplicates collapsed: 1",
    ]
    assert Summary.from_dict(json.loads(json.dumps(summary.to_dict()))) == summary


@pytest.mark.parametrize("rows", [1, 4, 7, 1000])
def test_blocks_hold_whole_steps(tmp_path, small_blocks, rows):
    table, _ = sort_tables(tmp_path, [(t, a, 1.0) for t in range(30) for a in range(1 + t % 5)])
    blocks = list(read_blocks(tmp_path / "out.parquet", KEYS, columns=[], rows=rows))
    assert pl.concat(blocks).equals(table.select("t", "a"))
    assert sum(block["t"].n_unique() for block in blocks) == 30
    assert max(block.height for block in blocks) < rows + 5


def test_unknown_column_is_rejected(tmp_path):
    sort_tables(tmp_path, [(1, 0, 1.0)])
    with pytest.raises(WalkfoldError, match="no column 'Close'"):
        next(read_blocks(tmp_path / "out.parquet", KEYS, ["Close"]))


def test_an_error_cancels_the_scan_before_it_is_raised(tmp_path, small_blocks):
    yielded = []

    def iter_conflicting_blocks(*_):
        for t in range(10_000):
            yielded.append(t)
            yield pl.DataFrame({"t": t, "a": 0, "x": [1.0, 2.0] * 20}, SCHEMA)

    threads_before = set(threading.enumerate())
    with pytest.raises(WalkfoldError, match="Two rows"):
        write_sorted(
            [register_io_source(iter_conflicting_blocks, schema=SCHEMA)], tmp_path / "o", KEYS
        )
    assert len(yielded) < 1000
    assert not [
        thread for thread in set(threading.enumerate()) - threads_before if not thread.daemon
    ]
