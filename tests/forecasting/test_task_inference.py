import json
from dataclasses import asdict
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from support.forecast_tasks import (
    START,
    TEST_DAYS,
    TEST_START,
    TRAIN_DAYS,
    build_rows,
    build_submission,
    get_roles,
    split_rows,
    write_tables,
)
from walkfold import Reading, WalkfoldError
from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.task import is_forecasting_source, load_task
from walkfold.forecasting.task.seasons import detect_season_lengths

TRAIN, TEST, EXPECTED = split_rows(build_rows())


def test_directory_needs_no_settings(tmp_path):
    train, test, expected = split_rows(build_rows().with_row_index("id"))
    train = train.with_columns(region="r" + (pl.col("store") // 2).cast(pl.String))
    sample = test.select("id", sales=0)
    write_tables(tmp_path, train=train, test=test, sample_submission=sample)
    task = load_task(tmp_path)
    assert is_forecasting_source(tmp_path)
    config = task.config
    assert (config.target, config.time, config.series) == ("sales", "date", ("store", "item"))
    assert (config.frequency, config.seasons) == ("1d", (7, 364))
    assert config.roles == {"region": "static", "promo": "known", "visitors": "past"}
    assert build_submission(task)["sales"].to_list() == expected
    assert "1 to 7 steps ahead" in str(task)


def test_resolved_config_reproduces_the_panel(tmp_path):
    stores = pl.DataFrame({"store": [1, 2, 3], "country": ["Finland", "Italy", "Italy"]})
    task = load_task(write_tables(tmp_path, train=TRAIN, test=TEST, stores=stores))
    stored = json.loads(json.dumps(task.config.to_stored()))
    again = load_task(tmp_path, ForecastConfig.from_stored(stored))
    assert again.config == task.config
    np.testing.assert_equal(asdict(again.panel), asdict(task.panel))


@pytest.mark.parametrize("convert", [pl.DataFrame.lazy, pl.DataFrame.to_pandas])
def test_frames_are_accepted(convert):
    sizes = pl.DataFrame({"Store": [1, 2, 3], "size": [5.5, 6.5, 7.5]})
    task = load_task(convert(TRAIN), test=convert(TEST), tables={"sizes": convert(sizes)})
    submission = build_submission(task)
    assert submission.columns == ["date", "store", "item", "sales"]
    assert submission["sales"].to_list() == EXPECTED
    assert get_roles(task)["size"] == "static"


@pytest.mark.parametrize(
    "tables",
    [
        {"train": TRAIN},
        {"train": TRAIN, "test": build_rows().filter(pl.col("date") >= TEST_START)},
        {"train": TRAIN[::2], "test": TRAIN[1::2].drop("sales")},
        {"train": TRAIN.drop("date"), "test": TEST.drop("date")},
    ],
    ids=["no test file", "labeled test file", "random split", "no time"],
)
def test_other_directories_are_not_forecasting_tasks(tmp_path, tables):
    assert not is_forecasting_source(write_tables(tmp_path, **tables))


def test_covariates_that_are_unique_by_chance_are_not_series_keys():
    rows = build_rows().with_columns(code_a=pl.col("visitors") * 7 + pl.col("sales"))
    train, test, _ = split_rows(rows, withheld=["sales"])
    assert load_task(train, test=test).config.series == ("store", "item")


def test_null_is_a_value_of_a_series_key():
    train, test, expected = split_rows(build_rows(items=("a", None)))
    assert build_submission(load_task(train, test=test))["sales"].to_list() == expected


def test_series_that_are_new_in_the_test_file_get_their_static_values():
    train, test, _ = split_rows(build_rows().with_columns(size=pl.col("store") * 1.5))
    panel = load_task(train.filter(pl.col("store") != 2), test=test).panel
    assert np.isnan(panel.target).all(axis=0).tolist() == [False, False, True, True, False, False]
    assert panel.covariates["size"].values.tolist() == [[1.5, 1.5, 3, 3, 4.5, 4.5]]


def test_column_that_the_test_file_leaves_empty_is_past_only():
    task = load_task(TRAIN, ForecastConfig(target="sales"), test=TEST.with_columns(visitors=None))
    assert get_roles(task)["visitors"] == "past"


def test_declared_roles_override_inferred_ones():
    config = ForecastConfig(roles={"promo": "past", "visitors": "ignored"})
    roles = get_roles(load_task(TRAIN, config, test=TEST))
    assert roles == {"store": "static", "item": "static", "promo": "past"}


def test_test_blocks_between_training_blocks_have_their_own_origins():
    times = pl.datetime_range(datetime(2022, 1, 1), datetime(2022, 1, 4, 23), "1h", eager=True)
    rows = pl.DataFrame({"time": times, "count": range(len(times))})
    is_test = pl.col("time").dt.hour() >= 20
    panel = load_task(rows.filter(~is_test), test=rows.filter(is_test).drop("count")).panel
    assert panel.season_lengths == (24, 168)
    assert panel.test_rows.horizons.tolist() == [1, 2, 3, 4] * 4


def test_undated_series_continue_from_their_own_ends():
    rows = [(name, step, step * 1.0) for name, end in (("a", 9), ("b", 20)) for step in range(end)]
    train = pl.DataFrame(rows, ["series", "step", "value"], orient="row")
    submission = build_submission(load_task(train, ForecastConfig(horizon=2)))
    assert submission.rows() == [("a", 9, 9), ("a", 10, 10), ("b", 20, 20), ("b", 21, 21)]


@pytest.mark.parametrize(
    ("times", "frequency", "seasons", "next_time"),
    [
        ([date(2021, month, 1) for month in range(1, 13)], "1mo", (12,), date(2022, 1, 1)),
        ([date(2021, m, 1) - timedelta(1) for m in (1, 4, 7, 10)], "3mo", (4,), date(2021, 12, 31)),
        ([START + timedelta(7 * week) for week in range(6)], "7d", (52,), date(2022, 2, 14)),
        (
            [START + timedelta(d) for d in range(12) if d % 7 < 5],
            "1bd",
            (5, 260),
            date(2022, 1, 17),
        ),
        (
            [datetime(2022, 1, 1, 0, minute) for minute in (0, 20, 40)],
            "20m",
            (72, 504),
            datetime(2022, 1, 1, 1),
        ),
    ],
)
def test_frequency_sets_the_grid_and_the_seasons(times, frequency, seasons, next_time):
    train = pl.DataFrame({"when": times, "load": range(len(times))})
    task = load_task(train, ForecastConfig(horizon=1))
    assert (task.config.frequency, task.config.seasons) == (frequency, seasons)
    assert build_submission(task).rows() == [(next_time, len(times))]


def test_year_and_month_columns_form_the_time():
    rows = pl.DataFrame({"year": [2020] * 12 + [2021] * 12, "month": [*range(1, 13)] * 2})
    task = load_task(rows.head(20).with_columns(orders=pl.row_index()), test=rows.tail(4))
    assert build_submission(task).rows()[0] == (2021, 9, 20)


def test_local_midnights_are_dates():
    days = pl.datetime_range(date(2022, 3, 20), date(2022, 4, 5), "1d", eager=True)
    train = pl.DataFrame({"day": days.dt.replace_time_zone("Europe/Berlin"), "y": range(len(days))})
    submission = build_submission(load_task(train, ForecastConfig(horizon=1)))
    assert submission.rows() == [(date(2022, 4, 6), len(days))]


@pytest.mark.parametrize(
    ("lengths", "expected"), [((), ()), ((12,), (12,)), ((24, 168), (24, 168)), ((7,), (7,))]
)
def test_seasons_are_detected_from_the_data(lengths, expected):
    rng, steps = np.random.default_rng(0), np.arange(800)[:, None]
    target = rng.normal(size=(800, 20)) + 0.1 * rng.normal(size=(800, 20)).cumsum(axis=0)
    for index, length in enumerate(lengths):
        target += 2 * np.sin(2 * np.pi * steps / length) / (1 + index)
    assert detect_season_lengths(target) == expected


@pytest.mark.parametrize(("mean", "expected"), [(0.7, "zero"), (30, "missing")])
def test_absent_rows_are_zeros_only_for_counts_truncated_at_zero(mean, expected):
    rng = np.random.default_rng(0)
    counts = rng.poisson(mean, len(TRAIN)) * (rng.random(len(TRAIN)) < 0.8)
    task = load_task(TRAIN.with_columns(sales=counts).filter(pl.col("sales") > 0), test=TEST)
    assert task.config.absent_rows == expected
    assert (task.panel.target[:TRAIN_DAYS] == 0).any() == (expected == "zero")
    assert np.isnan(task.panel.target[TRAIN_DAYS:]).all()


def test_duplicate_rows_follow_the_read_option():
    train = pl.concat(
        [TRAIN, TRAIN.head(1).with_columns(sales=pl.lit(5, pl.Int64), promo=pl.lit(9, pl.Int64))]
    )
    with pytest.raises(WalkfoldError, match=r"several for .*2022-01-03.*duplicates"):
        load_task(train, test=TEST)
    assert load_task(train, None, Reading(duplicates="last"), test=TEST).panel.target[0, 0] == 5


def test_holidays_follow_the_country_column_and_are_stored():
    countries = pl.col("store").replace_strict({1: "Finland", 2: "Norway", 3: "Atlantis"})
    train, test, _ = split_rows(build_rows(items=["a"]).with_columns(country=countries))
    task = load_task(train, test=test)
    holiday = task.panel.covariates["public_holiday"]
    assert [holiday.categories[int(code)] for code in holiday.values[3]] == [
        "Epiphany",
        "none",
        "none",
    ]

    stored = ForecastConfig(holidays="XX", holiday_dates={"XX": {"2022-01-04": "Stored"}})
    values = load_task(train, stored, test=test).panel.covariates["public_holiday"].values
    assert np.flatnonzero(values).tolist() == [1]


def test_weight_map_gives_the_sample_weight():
    train, test, _ = split_rows(build_rows().with_columns(sunday=pl.col("date").dt.weekday() == 7))
    panel = load_task(
        train, ForecastConfig(weight="sunday", weight_map={"true": 5}), test=test
    ).panel
    assert panel.sample_weight[:TEST_DAYS, 0].tolist() == [1] * 6 + [5]


def test_weight_column_is_not_a_covariate():
    weights = pl.DataFrame({"item": ["a", "b"], "weight": [1.0, 1.25]})
    panel = load_task(TRAIN, test=TEST, tables={"weights": weights}).panel
    assert panel.sample_weight.tolist() == [[1, 1.25] * 3]
    assert "weight" not in panel.covariates


@pytest.mark.parametrize(
    ("train", "test", "settings", "message"),
    [
        (TRAIN.rename({"sales": "a"}), TEST, {}, "forecast.target"),
        (TRAIN, None, {}, "forecast.horizon"),
        (TRAIN.drop("date"), TEST, {}, "forecast.time"),
        (TRAIN, TEST, {"series": ("store",)}, "forecast.series"),
        (TRAIN, TEST, {"frequency": "daily"}, "forecast.frequency"),
        (TRAIN, TEST, {"roles": {"promos": "past"}}, "Did you mean 'promo'"),
        (TRAIN, TEST, {"roles": {"visitors": "known"}}, "no value"),
        (TRAIN, TEST, {"roles": {"promo": "static"}}, "varies"),
        (TRAIN, TEST, {"holidays": "Atlantis"}, "forecast.holidays"),
        (TRAIN, TEST, {"weight": "promo", "weight_map": {"7": 2}}, "forecast.weight_map"),
        (TRAIN, TRAIN.drop("sales"), {}, "already holds"),
    ],
)
def test_errors_name_the_setting(train, test, settings, message):
    with pytest.raises(WalkfoldError, match=message):
        load_task(train, ForecastConfig(**settings), test=test)


def test_two_training_files_are_ambiguous(tmp_path):
    write_tables(tmp_path, train_1=TRAIN, train_2=TRAIN, test=TEST)
    with pytest.raises(WalkfoldError, match=r"'train_1' or 'train_2'. Set forecast.train"):
        load_task(tmp_path)
    assert load_task(tmp_path, ForecastConfig(train="train_2")).config.tables == ()


@pytest.mark.parametrize(
    ("name", "series_count", "horizon", "seasons", "past_columns"),
    [
        ("bike", 1, 288, (24, 168), {"casual", "registered"}),
        ("m4-hourly", 414, 48, (24, 168), set()),
        ("vn1", 15_053, 13, (52,), {"prices"}),
        ("walmart", 3_331, 39, (52,), set()),
    ],
)
def test_real_competitions(real_data, name, series_count, horizon, seasons, past_columns):
    task = load_task(real_data / "competitions" / name)
    panel = task.panel
    assert (panel.series_count, panel.test_rows.horizons.max()) == (series_count, horizon)
    assert panel.season_lengths == seasons
    assert {name for name, role in get_roles(task).items() if role == "past"} == past_columns


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (TEST.drop("date"), "need a time"),
        (
            TEST.with_columns(pl.col("item").str.to_uppercase()),
            "No series to forecast has a history",
        ),
    ],
)
def test_test_rows_that_do_not_match_the_training_rows(test, message):
    with pytest.raises(WalkfoldError, match=message):
        load_task(TRAIN, ForecastConfig(target="sales"), test=test)


def test_horizon_conflicts_with_a_test_file(tmp_path):
    write_tables(tmp_path, train=TRAIN, test=TEST)
    with pytest.raises(WalkfoldError, match=r"forecast\.horizon = 3 conflicts"):
        load_task(tmp_path, ForecastConfig(horizon=3))
    assert len(load_task(tmp_path, ForecastConfig(horizon=3, test="none")).panel.test_steps) == 18
