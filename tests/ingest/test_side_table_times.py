"""Frequencies, time zones, and the times at which side tables become known."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import walkfold
from support.shortcuts import without_report  # noqa: F401
from walkfold import FeatureSet, WalkfoldError, calendar, col, table_col
from walkfold.competitions import Competition, DataConfig, SideTableConfig
from walkfold.core.target import Target
from walkfold.ingest.dataset import load_dataset
from walkfold.splits import format_time, parse_time
from walkfold_features import Keys, Stream

NEW_YORK = "America/New_York"
RIDGE_ONLY = {"trials": 0, "models": "ridge"}


def make_frame(start, frequency, row_count, time_zone=None):
    times = pd.date_range(start, periods=row_count, freq=frequency, tz=time_zone)
    close = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, row_count).cumsum())
    return pd.DataFrame({"time": times, "Close": close, "number": np.arange(float(row_count))})


def load_rows(source, side=None, table=None, **data):
    declared = DataConfig(tables={"side": table} if table else {}, **data)
    competition = Competition("test", declared, Target(1), "mse")
    tables = None if side is None else {"side": side}
    return load_dataset(source, competition, tables=tables, infer_time=True)


def read_side_numbers(dataset):
    """Return, for each row, the `number` of the latest known side row."""
    features = FeatureSet({"x": table_col("side", "number", by=())}, **dataset.keys.to_dict())
    (block,) = dataset.iter_blocks([])
    return features.transform(block.frame, block.tables)["x"].to_numpy()


def find_first_index(dataset, number):
    return int(np.flatnonzero(read_side_numbers(dataset) == number)[0])


@pytest.mark.parametrize(
    ("row_frequency", "table_frequency", "time_zone", "expected"),
    [
        ("h", "D", None, "2021-03-03"),
        ("h", "B", None, "2021-03-03"),
        ("min", "h", None, "2021-03-01 02:00"),
        ("D", "W-MON", None, "2021-03-15"),
        ("D", "MS", None, "2021-05-01"),
        ("D", "ME", None, "2021-05-01"),
        ("D", "QS-MAR", None, "2021-09-01"),
        ("h", "W-MON", NEW_YORK, "2021-03-15"),
        ("D", "D", None, "2021-03-02"),
    ],
)
def test_coarser_table_is_known_when_its_period_ends(
    row_frequency, table_frequency, time_zone, expected
):
    rows = make_frame("2021-03-01", row_frequency, 400, time_zone)
    side = make_frame("2021-03-01", table_frequency, 12, time_zone)
    index = find_first_index(load_rows(rows, side), 1)
    assert rows["time"][index] == pd.Timestamp(expected, tz=time_zone)


def test_irregular_dates_are_known_when_their_day_ends():
    side = make_frame("2021-03-01", "D", 20).iloc[[0, 1, 5, 7, 16]].reset_index(drop=True)
    assert find_first_index(load_rows(make_frame("2021-03-01", "h", 200), side), 5) == 6 * 24


def test_daily_table_in_another_zone_is_known_when_its_own_day_ends():
    rows = make_frame("2021-03-01", "h", 100, "UTC")
    side = make_frame("2021-03-01", "D", 5, "Asia/Tokyo")
    assert find_first_index(load_rows(rows, side), 1) == 48 - 9
    naive = make_frame("2021-03-01", "D", 5)
    assert (
        find_first_index(load_rows(rows, naive, SideTableConfig(time_zone="Asia/Tokyo")), 1)
        == 48 - 9
    )


@pytest.mark.parametrize(("day_count", "expected"), [(12, 24), (10, 48)])
def test_table_that_covers_the_test_file_is_known_in_advance(tmp_path, day_count, expected):
    rows = make_frame("2021-03-01", "h", 12 * 24)
    rows[:240].to_csv(tmp_path / "train.csv", index=False)
    rows[240:][["time"]].to_csv(tmp_path / "test.csv", index=False)
    dataset = load_rows(tmp_path, make_frame("2021-03-01", "D", day_count), train="train.csv")
    assert find_first_index(dataset, 1) == expected


def test_declared_known_at_overrides_the_inferred_delay():
    rows, side = make_frame("2021-03-01", "h", 100), make_frame("2021-03-01", "D", 5)
    assert find_first_index(load_rows(rows, side, SideTableConfig(known_at="time")), 1) == 24


def test_stored_competition_keeps_its_timing():
    rows, side = make_frame("2021-03-01", "h", 100), make_frame("2021-03-01", "D", 5)
    stored = Competition("test", DataConfig(time="time", time_unit="us"), Target(1), "mse")
    assert find_first_index(load_dataset(rows, stored, tables={"side": side}), 1) == 24


def test_feature_set_requires_known_at_for_a_coarser_table():
    rows, side = make_frame("2021-03-01", "h", 100), make_frame("2021-03-01", "D", 5)
    features = FeatureSet({"x": table_col("side", "number")}, time="time")
    with pytest.raises(WalkfoldError, match=r"frequency 1d and the rows 1h.*'known_at'"):
        features.transform(rows, {"side": side})


@pytest.mark.parametrize("file_format", ["frame", "csv"])
@pytest.mark.parametrize("zoned_side", ["rows", "table"])
@pytest.mark.parametrize("time_zone", [NEW_YORK, "Asia/Tokyo", "+05:30"])
def test_zoned_beside_naive_times_require_a_zone(tmp_path, file_format, zoned_side, time_zone):
    zoned = make_frame("2021-03-12", "h", 100, time_zone)
    frames = [zoned, zoned.assign(time=zoned["time"].dt.tz_localize(None))]
    if file_format == "csv":
        for index, frame in enumerate(frames):
            frames[index] = tmp_path / f"{index}.csv"
            frame.to_csv(frames[index], index=False)
    rows, side = frames if zoned_side == "rows" else frames[::-1]
    with pytest.raises(WalkfoldError, match=r"Set time_zone.*\[data.tables.side\]"):
        load_rows(rows, side)
    for settings in ({"table": SideTableConfig(time_zone=time_zone)}, {"time_zone": time_zone}):
        assert read_side_numbers(load_rows(rows, side, **settings)).tolist() == list(range(100))


@pytest.mark.parametrize("order", [1, -1])
def test_feature_set_rejects_zoned_beside_naive_times(order):
    rows, side = [make_frame("2021-03-01", "h", 9, zone) for zone in (None, NEW_YORK)][::order]
    with pytest.raises(WalkfoldError, match="Set its time zone"):
        FeatureSet({"x": table_col("side", "Close")}, time="time").transform(rows, {"side": side})


@pytest.mark.parametrize(
    ("frequency", "time_zone", "delay", "expected_lag"),
    [
        ("D", None, 28, 28),
        ("D", None, "28d", 28),
        ("D", NEW_YORK, 28, 28),
        ("D", NEW_YORK, "28d", 28),
        ("B", None, 28, 28),
        ("B", None, "28d", 20),
        ("W", None, 4, 4),
        ("MS", None, 13, 13),
        ("ME", None, 2, 2),
        ("h", NEW_YORK, 28, 28),
        ("epoch", None, 28, 28),
    ],
)
def test_delay_counts_periods_of_the_frequency(frequency, time_zone, delay, expected_lag):
    rows = make_frame("2021-10-20", frequency.replace("epoch", "D"), 60, time_zone)
    if frequency == "epoch":
        rows["time"] = rows["time"].dt.as_unit("s").astype("int64")
    expected = rows["number"].shift(expected_lag)
    revealed = load_rows(rows, table=SideTableConfig(columns=("number",), delay=delay))
    np.testing.assert_array_equal(read_side_numbers(revealed), expected)
    from_file = load_rows(rows, rows, SideTableConfig(delay=delay))
    np.testing.assert_array_equal(read_side_numbers(from_file), expected)


def test_invalid_time_settings_are_rejected():
    rows = make_frame("2021-03-01", "D", 9)
    with pytest.raises(WalkfoldError, match=r"delay must be .* not '28 days'"):
        load_rows(rows, rows, SideTableConfig(delay="28 days"))
    with pytest.raises(WalkfoldError, match="delay of at least 1"):
        SideTableConfig(columns=("number",), delay="0d")
    with pytest.raises(WalkfoldError, match="not 'daily'"):
        SideTableConfig(frequency="daily")
    with pytest.raises(WalkfoldError, match="not 'New York'"):
        DataConfig(time_zone="New York")


@pytest.mark.parametrize("time_zone", [NEW_YORK, "Europe/London", "Australia/Sydney", "+05:30"])
def test_durations_in_days_and_calendar_use_local_time(time_zone):
    zoned = make_frame("2021-01-04", "B", 400, time_zone)
    expressions = {
        "lag": col("Close").pct_change("7d"),
        "window": col("Close").rolling_mean("7d"),
        **{part: calendar(part) for part in ("year", "day", "weekday", "hour")},
    }
    features = FeatureSet(expressions, time="time")
    expected = features.transform(make_frame("2021-01-04", "B", 400))
    assert expected["lag"].count() == 395
    np.testing.assert_array_equal(features.transform(zoned), expected)
    stream, updates = features.stream().copy(), []
    for start in range(0, 400, 50):
        updates.append(stream.update(zoned[start : start + 50]))
        stream = Stream.from_stored(features, stream.to_stored())
    np.testing.assert_array_equal(np.vstack(updates), expected)


def test_hourly_rows_across_a_repeated_hour():
    rows, number = make_frame("2021-11-05", "h", 100, NEW_YORK), col("number")
    expressions = {"hour": calendar("hour"), "day": number.diff("1d"), "two": number.diff("2h")}
    features = FeatureSet(expressions, time="time")
    actual = features.transform(pl.from_pandas(rows))
    assert actual["hour"].to_list() == rows["time"].dt.hour.tolist()
    assert actual["two"][2:].to_list() == [2] * 98
    np.testing.assert_array_equal(actual["day"][48:53], [24, 24, np.nan, 25, 25])
    stream = features.stream()
    ticks = [stream.update(rows[index : index + 1]) for index in range(100)]
    np.testing.assert_array_equal(np.vstack(ticks), actual.to_numpy())


def test_max_age_counts_local_days():
    rows = make_frame("2021-11-05", "D", 6, NEW_YORK)
    features = FeatureSet({"x": table_col("side", "number", max_age="3d")}, time="time")
    actual = features.transform(rows, {"side": rows[:1]})["x"]
    np.testing.assert_array_equal(actual, [0, 0, 0, 0, np.nan, np.nan])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("time_zone", [NEW_YORK, "Europe/London", "+05:30"])
def test_ingest_infers_the_zone(tmp_path, suffix, time_zone):
    rows, path = make_frame("2021-01-04", "D", 400, time_zone), tmp_path / f"rows.{suffix}"
    getattr(rows, f"to_{suffix}")(path, index=False)
    dataset = load_rows(path)
    assert dataset.keys.time_zone == time_zone
    times = dataset.keys.read_times(dataset.scan_rows().collect())
    assert parse_time("2021-07-01", dataset.keys) == times[178]
    assert format_time(times[178], dataset.keys) == "2021-07-01"


def test_keys_without_a_zone_keep_their_stored_form():
    assert Keys("t").to_dict() == {"time": "t", "asset": None, "time_unit": None}
    assert load_rows(make_frame("2021-01-04", "D", 9, "UTC")).keys.time_zone is None


@pytest.mark.parametrize("time_zone", [NEW_YORK, "Australia/Sydney", "+05:30"])
def test_zoned_run_equals_the_naive_run(tmp_path, time_zone):
    features = {"lag": col("Close").pct_change("7d"), "weekday": calendar("weekday")}
    results = []
    for index, zone in enumerate([None, time_zone]):
        rows, output_directory = make_frame("2021-01-04", "B", 400, zone), tmp_path / str(index)
        run = walkfold.run(
            rows[:-5], output_directory, features=features, horizon="7d", **RIDGE_ONLY
        )
        results.append((run.predictions().drop("time"), run.predictor().predict(rows[-5:])))
    assert results[0][0].equals(results[1][0])
    np.testing.assert_array_equal(results[0][1], results[1][1])


@pytest.mark.parametrize("zoned_side", ["rows", "table", None])
def test_daily_closes_do_not_leak_in_training_or_replay(tmp_path, zoned_side):
    rows = make_frame("2021-02-01", "h", 3000, NEW_YORK if zoned_side == "rows" else None)
    dates = rows["time"].dt.tz_localize(None).dt.floor("D")
    closes = rows.groupby(dates)["Close"].last()
    side = (closes.tz_localize(NEW_YORK) if zoned_side == "table" else closes).reset_index()
    features = {"gap": table_col("side", "Close", by=()) / col("Close") - 1}
    settings = {"horizon": 1, "time_zone": zoned_side and NEW_YORK, **RIDGE_ONLY}
    run = walkfold.run(
        rows[:2800], tmp_path / "run", tables={"side": side}, features=features, **settings
    )
    assert abs(run.metrics["holdout"]["score"]) < 0.12
    replay = walkfold.replay_run(run, rows, tables={"side": side})
    assert not replay.faults
    assert replay.bulk_difference == 0
    expected_gap = (dates.map(closes.shift()) / rows["Close"] - 1)[2800:]
    assert abs(np.corrcoef(expected_gap, replay.predictions["prediction"])[0, 1]) > 0.99
