from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from support.forecast_tasks import (
    START,
    TEST_START,
    TRAIN_DAYS,
    build_rows,
    build_submission,
    get_roles,
    split_rows,
    write_tables,
)
from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.task import load_task

ROWS = build_rows(items=["a"])
TRAIN, TEST, EXPECTED = split_rows(ROWS)
DAYS = ROWS.select("date").unique().sort("date").with_row_index("index")
STEPS = np.arange(len(DAYS))


def load_covariates(**tables):
    return load_task(TRAIN, test=TEST, tables=tables).panel.covariates


def test_role_depends_on_whether_the_table_covers_the_test_dates():
    oil = DAYS.select(day="date", oil=pl.col("index") / 2)
    tickets = TRAIN.select("date", "store", tickets=pl.col("visitors") + 1)
    covariates = load_covariates(oil=oil, tickets=tickets)
    assert (covariates["oil"].role, covariates["tickets"].role) == ("known", "past")
    np.testing.assert_array_equal(covariates["oil"].values, STEPS[:, None] / 2)
    np.testing.assert_array_equal(covariates["tickets"].values, covariates["visitors"].values + 1)


def test_weekly_prices_join_through_a_calendar():
    calendar = DAYS.select("date", week=pl.col("index") // 7 + 100)
    prices = calendar.select("week").unique().join(TRAIN.select("store").unique(), how="cross")
    prices = prices.with_columns(price=pl.col("week") + pl.col("store") / 4)
    covariates = load_covariates(prices=prices, z_calendar=calendar)
    expected = STEPS[:, None] // 7 + 100 + np.array([1, 2, 3]) / 4
    np.testing.assert_array_equal(covariates["price"].values, expected)
    assert covariates["price"].role == "known"
    assert "week" not in covariates


def test_weather_files_are_concatenated_and_join_through_a_static_table():
    sites = pl.DataFrame({"store": [1, 2, 3], "site_id": [7, 8, 7]})
    weather = DAYS.join(sites.select("site_id").unique(), how="cross")
    weather = weather.select("date", "site_id", wind=pl.col("index") * pl.col("site_id"))
    is_test = pl.col("date") >= TEST_START
    wind = load_covariates(
        weather_train=weather.filter(~is_test), weather_test=weather.filter(is_test), z_sites=sites
    )["wind"]
    assert wind.role == "known"
    np.testing.assert_array_equal(wind.values, STEPS[:, None] * np.array([7, 8, 7]))


def test_events_may_be_sparse_repeat_dates_and_reuse_column_names():
    stores = pl.DataFrame({"store": [1, 2, 3], "type": ["A", "B", "A"]})
    events = pl.DataFrame({"date": [START, START, TEST_START], "type": ["Sale", "Fair", "Sale"]})
    covariates = load_covariates(stores=stores, events=events, closures=events.select("date"))
    event = covariates["events.type"]
    assert (covariates["type"].role, event.role) == ("static", "known")
    assert event.categories == ("Fair", "Sale")
    assert event.values[[0, TRAIN_DAYS], 0].tolist() == [0, 1]
    assert np.flatnonzero(covariates["closures"].values == 1).tolist() == [0, TRAIN_DAYS]


def test_past_only_weekly_values_appear_after_their_week():
    weekly = DAYS.gather_every(7).select("date", survey=pl.col("index") * 1.5)
    known = load_covariates(survey=weekly)["survey"]
    past = load_covariates(survey=weekly.filter(pl.col("date") < TEST_START))["survey"]
    assert (known.role, past.role) == ("known", "past")
    np.testing.assert_array_equal(known.values[:, 0], STEPS // 7 * 10.5)
    np.testing.assert_array_equal(past.values[:, 0], [np.nan] * 7 + [*known.values[:-7, 0]])


def test_hourly_values_are_averaged_over_each_day():
    start = datetime(2022, 1, 3)
    hours = pl.datetime_range(start, start + timedelta(len(DAYS)), "12h", eager=True)
    weather = pl.DataFrame({"observed_at": hours, "rain": np.arange(len(hours)) * 0.5})
    np.testing.assert_array_equal(
        load_covariates(weather=weather)["rain"].values[:, 0], STEPS + 0.25
    )


def test_opening_date_is_a_static_column():
    stores = pl.DataFrame({"store": [1, 2, 3], "opened_on": DAYS["date"].head(3)})
    assert load_covariates(stores=stores)["opened_on"].role == "static"


def test_columns_named_after_a_static_value_are_merged():
    stores = pl.DataFrame({"store": [1, 2, 3], "region": ["north", "south", "north"]})
    rain = DAYS.select("date", rain_north=pl.col("index") / 2, rain_south=pl.col("index") / 4)
    covariates = load_covariates(stores=stores, rain=rain)
    np.testing.assert_array_equal(covariates["rain"].values, STEPS[:, None] / [2, 4, 2])
    assert "rain_north" not in covariates


def test_repeated_column_is_kept_once():
    assert "copy.promo" not in load_covariates(copy=ROWS.select("date", "store", "promo"))


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (ROWS.select("store", booked_for="date", booked_on="date", guests="visitors"), "no shared"),
        (ROWS.select("date", "store", "sales"), "holds the target"),
    ],
)
def test_tables_that_could_leak_are_unused(table, reason):
    task = load_task(TRAIN, test=TEST, tables={"other": table})
    assert get_roles(task) == get_roles(load_task(TRAIN, test=TEST))
    assert reason in str(task)


def test_revealed_test_rows_extend_the_history_and_are_submitted_as_they_are(tmp_path):
    revealed = ROWS.filter(pl.col("date") == TEST_START)
    task = load_task(write_tables(tmp_path, train=TRAIN, test=TEST, revealed_test=revealed))
    assert task.panel.test_steps.min() == TRAIN_DAYS + 1
    assert build_submission(task)["sales"].to_list() == EXPECTED


def test_declared_tables_replace_the_discovered_ones(tmp_path):
    oil = DAYS.select("date", oil=pl.col("index") / 2)
    write_tables(tmp_path, train=TRAIN, test=TEST, oil=oil, gas=oil.rename({"oil": "gas"}))
    (tmp_path / "description.txt").write_text("Daily sales, by store.\n\nSee the forum.\n")
    assert load_task(tmp_path).config.tables == ("gas", "oil")
    assert "gas" not in get_roles(load_task(tmp_path, ForecastConfig(tables=("oil.csv",))))


def test_each_file_has_its_own_decimal_mark(tmp_path):
    write_tables(tmp_path, test=TEST, oil=DAYS.select("date", oil=pl.col("index") + 0.25))
    train = TRAIN.with_columns(pl.col("sales") + 0.5)
    train.write_csv(tmp_path / "train.csv", separator=";", decimal_comma=True)
    panel = load_task(tmp_path).panel
    assert (panel.target[0, 0], panel.covariates["oil"].values[1, 0]) == (1000.5, 1.25)


def test_series_without_a_row_are_reported():
    sizes = pl.DataFrame({"store": [1, 2], "size": [5.5, np.inf]})
    task = load_task(TRAIN, test=TEST, tables={"sizes": sizes})
    assert "sizes: joined by store; no rows for 1 series" in str(task)
    np.testing.assert_array_equal(task.panel.covariates["size"].values, [[5.5, np.nan, np.nan]])


@pytest.mark.parametrize("time", [pl.col("Year"), pl.date("Year", 1, 1).alias("date")])
@pytest.mark.parametrize(
    ("years", "role", "expected"),
    [([2020, 2021, 2022], "known", [2021, 2022]), ([2020, 2021], "past", [np.nan, 2021])],
)
def test_annual_values_hold_for_their_year(time, years, role, expected):
    # The training rows end on 31 December 2021.
    train, test = (each.with_columns(pl.col("date") - timedelta(44)) for each in (TRAIN, TEST))
    gdp = pl.DataFrame({"Year": years}).join(TRAIN.select("store").unique(), how="cross")
    gdp = gdp.select("store", time, gdp=pl.col("Year") + pl.col("store") / 4)
    covariate = load_task(train, test=test, tables={"gdp": gdp}).panel.covariates["gdp"]
    assert covariate.role == role
    by_step = np.repeat(expected, [TRAIN_DAYS, len(STEPS) - TRAIN_DAYS])
    np.testing.assert_array_equal(covariate.values, by_step[:, None] + np.array([1, 2, 3]) / 4)


def test_annual_event_holds_for_one_day():
    events = pl.DataFrame({"date": [START.replace(year=year) for year in range(2017, 2024)]})
    assert np.flatnonzero(load_covariates(fair=events)["fair"].values == 1).tolist() == [0]


def test_summary_counts_revealed_test_rows():
    task = load_task(ROWS.filter(pl.col("date") <= TEST_START), test=TEST)
    assert "Revealed   3 more test values" in str(task)
