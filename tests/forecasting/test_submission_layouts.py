import numpy as np
import polars as pl
import pytest

from support.forecast_tasks import (
    TEST_DAYS,
    TRAIN_DAYS,
    build_rows,
    build_submission,
    extrapolate_linearly,
    split_rows,
    write_tables,
)
from walkfold import WalkfoldError
from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.task import is_forecasting_source, load_task

ROWS = build_rows(items=("a_x", "b"))
TRAIN, TEST, EXPECTED = split_rows(ROWS)
WIDE = ROWS.pivot("date", index=["store", "item"], values="sales")
PERIODS = WIDE.columns[2:]
WIDE_EXPECTED = WIDE[PERIODS[TRAIN_DAYS:]].rows()


def submit(directory, config=None, **tables):
    write_tables(directory, **tables)
    assert is_forecasting_source(directory)
    return build_submission(load_task(directory, config))


def test_sample_sets_columns_order_and_spelling(tmp_path):
    test = TEST.with_columns(Id=pl.row_index().cast(pl.String).str.zfill(4))
    sample = test.select("Id", Prediction=0).reverse()
    task = load_task(write_tables(tmp_path, train=TRAIN, test=test, sampleSubmission=sample))
    task.layout.write_csv(extrapolate_linearly(task.panel), tmp_path / "out" / "submission.csv")
    lines = (tmp_path / "out" / "submission.csv").read_text().splitlines()
    assert lines[:2] == ["Id,Prediction", f"0041,{EXPECTED[-1]}.0"]


@pytest.mark.parametrize("has_test_file", [True, False])
@pytest.mark.parametrize(
    ("parts", "separator"),
    [
        (["store", "item", "date"], "_"),
        (["date", "item", "store"], "|"),
        (["item", "store", "date"], "-"),
    ],
)
def test_ids_composed_of_keys(tmp_path, parts, separator, has_test_file):
    sample = TEST.select(id=pl.concat_str(parts, separator=separator), sales=0).reverse()
    tables = {"test": TEST} if has_test_file else {}
    submission = submit(tmp_path, history=TRAIN, sample_submission=sample, **tables)
    assert submission["sales"].to_list() == EXPECTED[::-1]


def test_composite_id_of_a_new_series(tmp_path):
    sample = pl.DataFrame({"id": ["1_b_2022-02-14", "9_c_2022-02-14"], "sales": 0})
    panel = load_task(write_tables(tmp_path, train=TRAIN, sample_submission=sample)).panel
    assert panel.covariates["store"].categories == ("1", "2", "3", "9")
    assert panel.test_series.tolist() == [1, 6]


def test_wide_tables_with_dated_headers(tmp_path):
    sales = WIDE.drop(PERIODS[TRAIN_DAYS:])
    prices = sales.with_columns(pl.col(PERIODS[:TRAIN_DAYS]) / 2)
    sample = WIDE.drop(PERIODS[:TRAIN_DAYS]).with_columns(pl.col(PERIODS[TRAIN_DAYS:]) * 0)
    submission = submit(tmp_path, sales=sales, prices=prices, sample_submission=sample)
    assert submission[PERIODS[TRAIN_DAYS:]].rows() == WIDE_EXPECTED
    panel = load_task(tmp_path).panel
    np.testing.assert_array_equal(panel.covariates["prices"].values, panel.target / 2)


@pytest.mark.parametrize("has_calendar", [True, False])
def test_wide_tables_with_numbered_headers(tmp_path, has_calendar):
    labels = {date: f"d_{index + 1}" for index, date in enumerate(PERIODS)}
    sales = WIDE.with_columns(id=pl.concat_str("item", "store")).drop(PERIODS[TRAIN_DAYS:])
    sample = sales.select("id", **{f"F{index + 1}": 0 for index in range(TEST_DAYS)})
    calendar = pl.DataFrame({"date": [*labels], "d": [*labels.values()]})
    tables = {"calendar": calendar} if has_calendar else {}
    sales = sales.rename(labels, strict=False)
    submission = submit(tmp_path, sales_train=sales, sample_submission=sample, **tables)
    assert submission.drop("id").rows() == WIDE_EXPECTED
    assert load_task(tmp_path).config.frequency == ("1d" if has_calendar else 1)


def test_long_history_with_a_wide_sample(tmp_path):
    sample = WIDE.select("store", "item", **{f"h{index + 1}": 0.0 for index in range(TEST_DAYS)})
    assert submit(tmp_path, train=TRAIN, sample_submission=sample)[:, 2:].rows() == WIDE_EXPECTED


def test_wide_history_with_a_key_file_of_opaque_ids(tmp_path):
    page = pl.concat_str("item", "store", separator="_")
    train = WIDE.select(page.alias("Page"), *PERIODS[:TRAIN_DAYS])
    key = TEST.select(
        Page=pl.concat_str(page, "date", separator="_"), Id="x" + pl.row_index().cast(pl.String)
    )
    sample = key.select("Id", Visits=0).reverse()
    submission = submit(tmp_path, train_2=train, key_2=key, sample_submission_2=sample)
    assert submission["Visits"].to_list() == EXPECTED[::-1]


def test_several_targets_require_a_choice(tmp_path):
    train = TRAIN.with_columns(visitors=pl.col("sales") + 0.5).with_row_index("Id")
    test = TEST.with_row_index("ForecastId")
    sample = test.select("ForecastId", visitors=1, sales=1)
    with pytest.raises(WalkfoldError, match=r"several targets.*forecast\.target"):
        submit(tmp_path, train=train, test=test, submission=sample)
    one = submit(tmp_path, ForecastConfig(target="sales"))
    assert (one["sales"].to_list(), set(one["visitors"])) == (EXPECTED, {"1"})
    both = submit(tmp_path, ForecastConfig(target=("sales", "visitors")))
    assert both["sales"].to_list() == (both["visitors"] - 0.5).to_list() == EXPECTED
    assert (
        "Id" not in load_task(tmp_path, ForecastConfig(target=("sales", "visitors"))).config.roles
    )


@pytest.mark.parametrize(
    "columns", [["0.9", "0.1"], ["q90", "q10"], ["sales_p90", "sales_p10"], ["90%", "10%"]]
)
def test_quantile_columns(tmp_path, columns):
    ids = pl.concat_str("item", "store", "date", separator="_")
    sample = TEST.select(id=ids, **dict.fromkeys(columns, 0))
    task = load_task(write_tables(tmp_path, train=TRAIN, test=TEST, sample_submission=sample))
    assert task.config.quantiles == (0.1, 0.9)
    submission = task.layout.build_frame(extrapolate_linearly(task.panel) + np.array([0, 5]))
    assert (submission[columns[0]] - 5).to_list() == submission[columns[1]].to_list() == EXPECTED


def test_quantile_rows():
    test = TEST.join(pl.DataFrame({"quantile": [0.25, 0.75]}), how="cross")
    task = load_task(TRAIN, test=test)
    submission = task.layout.build_frame(extrapolate_linearly(task.panel) + np.array([0, 5]))
    assert submission["sales"].to_list()[:2] == [EXPECTED[0], EXPECTED[0] + 5]


def test_declared_quantiles_name_their_columns_without_a_sample():
    task = load_task(TRAIN, ForecastConfig(quantiles=(0.1, 0.5)), test=TEST)
    assert task.layout.answer_columns == ("sales_q0.1", "sales_q0.5")


def test_another_test_file_keeps_the_submission_columns(tmp_path):
    test = TEST.with_row_index("id")
    write_tables(tmp_path, train=TRAIN, test=test, sample_submission=test.select("id", sales=0))
    task = load_task(tmp_path, load_task(tmp_path).config, test=test.tail(2))
    assert build_submission(task).rows() == [(40, EXPECTED[40]), (41, EXPECTED[41])]


def test_sample_row_that_the_test_file_lacks_is_an_error():
    sample = pl.DataFrame({"id": [0, 99], "sales": 0})
    with pytest.raises(WalkfoldError, match="row 2 is not"):
        load_task(TRAIN, test=TEST.with_row_index("id"), sample_submission=sample)


def test_forecast_must_be_finite():
    task = load_task(TRAIN, test=TEST)
    with pytest.raises(WalkfoldError, match="finite"):
        task.layout.build_frame(np.full((len(TEST), 1), np.nan))


@pytest.mark.parametrize("columns", [["sales", "id"], ["id", "sales", "comment"]])
def test_sample_columns_may_be_in_any_order(tmp_path, columns):
    test = TEST.with_row_index("id")
    sample = test.select("id", sales=0.5, comment=pl.lit("x"))[columns]
    submission = submit(tmp_path, train=TRAIN, test=test, sample_submission=sample)
    assert (submission.columns, submission["sales"].to_list()) == (columns, EXPECTED)


def test_day_first_headers_of_the_sample_follow_the_training_table(tmp_path):
    labels = {label: "/".join(reversed(label.split("-"))) for label in PERIODS}
    sales, sample = WIDE.drop(PERIODS[30:]), WIDE.drop(PERIODS[:30] + PERIODS[33:])
    tables = {"sales": sales, "sample_submission": sample}
    renamed = {name: each.rename(labels, strict=False) for name, each in tables.items()}
    assert submit(tmp_path, **renamed)[:, 2:].rows() == sample[:, 2:].rows()


@pytest.mark.parametrize("sample_name", ["solution_example", "sampleSolution", "solution"])
def test_sample_is_found_beside_an_earlier_submission(tmp_path, sample_name):
    sample = TEST.select(id=pl.concat_str("store", "item", "date", separator="_"), sales_hat=0)
    tables = {sample_name: sample, "attempt_2": sample.with_columns(sales_hat=1)}
    write_tables(tmp_path, sales_train=TRAIN, sales_test=TEST, **tables)
    task = load_task(tmp_path)
    assert task.layout.template.columns == sample.columns
    assert (task.config.train, task.table_usage) == ("sales_train.csv", {})


def test_history_may_have_the_columns_of_the_sample(tmp_path):
    keys = ["store", "item", "date"]
    history, sample = TRAIN.select(*keys, "sales"), TEST.select(*keys, sales=0)
    write_tables(tmp_path, history=history, sample_submission=sample)
    assert load_task(tmp_path).config.train == "history.csv"


@pytest.mark.parametrize(("hour", "time_zone"), [(0, None), (6, None), (6, "UTC")])
def test_datetimes_of_frames_are_written_as_pandas_writes_them(tmp_path, hour, time_zone):
    times = pl.col("date").cast(pl.Datetime) + pl.duration(hours=hour)
    times = times.dt.replace_time_zone(time_zone)
    train, test = (each.with_columns(times).to_pandas() for each in (TRAIN, TEST))
    path = tmp_path / "submission.csv"
    load_task(train, test=test).layout.write_csv(np.ones((len(test), 1)), path)
    assert pl.read_csv(path)["date"].to_list() == test["date"].to_csv(index=False).splitlines()[1:]
