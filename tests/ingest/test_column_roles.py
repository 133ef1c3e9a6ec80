"""Column roles, name patterns, the leak check and the default metric."""

import glob

import numpy as np
import polars as pl
import pytest

import walkfold
from support.shortcuts import without_report  # noqa: F401
from support.stages import build_data, load_inputs
from walkfold import WalkfoldError, col
from walkfold.cli import app
from walkfold.core.column_names import match_pattern
from walkfold.evaluation.leaks import find_leaks
from walkfold.experiment import describe_column_roles
from walkfold.inference.api import serve_predictor

UNTUNED = {"models": "ridge", "trials": 0}
SALES = {"target": "sales", "horizon": 1}
DAY_COUNT, STORE_COUNT, TEST_ROW_COUNT = 200, 3, 42


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    day, store = np.divmod(np.arange(DAY_COUNT * STORE_COUNT), STORE_COUNT)
    promo, noise, error = rng.normal(size=(3, len(day)))
    sales = 50 + 20 * (store == 1) + 10 * (day % 7 == 2) + promo + noise
    dates = np.datetime64("2024-01-01") + day
    columns = {"date": dates, "store_id": store, "promo": promo, "sales": sales}
    return pl.DataFrame(columns | {"customers": sales + 2 * error})


def write_competition(directory, rows, withheld_columns, test_expressions=()):
    """Write train.csv, and a test.csv and a sample submission that alone have `id`."""
    directory.mkdir(exist_ok=True)
    rows.head(-TEST_ROW_COUNT).write_csv(directory / "train.csv")
    test_rows = rows.tail(TEST_ROW_COUNT).with_row_index("id")
    test_rows.select("id", sales=0).write_csv(directory / "sample_submission.csv")
    test_rows = test_rows.drop(withheld_columns).with_columns(*test_expressions)
    test_rows.write_csv(directory / "test.csv")
    return directory


def compute_submission_error(run, directory, rows):
    assert not serve_predictor(run.predictor, run.predictor().competition, directory)
    submission = pl.read_csv("submission.csv")
    assert submission.columns == ["id", "sales"]
    return (submission["sales"] - rows["sales"].tail(TEST_ROW_COUNT)).pow(2).mean() ** 0.5


def test_run_excludes_and_reports_a_column_absent_from_test(rows, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    directory = write_competition(tmp_path / "data", rows, ["sales", "customers"])
    run = walkfold.run(directory, "run", **SALES, **UNTUNED)
    assert run.features.columns == ["promo"]
    assert "(absent from the test file): 'customers'" in capfd.readouterr().err
    assert run.predictor().competition.data.future_columns == ("customers",)
    expected_error = run.metrics["holdout"]["score"]
    assert compute_submission_error(run, directory, rows) == pytest.approx(expected_error, rel=0.1)


@pytest.mark.parametrize(
    ("withheld_columns", "test_expressions", "source", "settings"),
    [
        (["sales"], [pl.lit(None).alias("customers")], "", SALES),
        ([], [pl.lit(np.nan).alias(name) for name in ("sales", "customers")], "", SALES),
        (["sales", "customers"], [], "train.csv", SALES),
        (["sales", "customers"], [], "", SALES | {"columns": ["*"]}),
        (["sales", "customers"], [], "", {"horizon": 1}),
        (
            ["sales", "customers"],
            [],
            "",
            {"target": {"formula": "future_value", "of": "sales", "horizon": 1}},
        ),
    ],
    ids=["empty", "nan", "file source", "wildcard", "no target", "formula"],
)
def test_the_test_file_decides_the_features(
    rows, tmp_path, withheld_columns, test_expressions, source, settings
):
    write_competition(tmp_path, rows, withheld_columns, test_expressions)
    pl.DataFrame({"store_id": [0, 1, 2], "area": [5, 6, 7]}).write_csv(tmp_path / "stores.csv")
    inputs = load_inputs(tmp_path / source, **settings, **UNTUNED)
    assert inputs.features.columns == ["promo"]
    assert (inputs.config.target.column, inputs.config.target.formula) == ("sales", None)
    assert inputs.dataset.row_count == len(rows) - TEST_ROW_COUNT


def test_a_return_of_a_withheld_column_uses_the_other_columns(rows, tmp_path):
    write_competition(tmp_path, rows.rename({"customers": "Close"}), ["sales", "Close"])
    scaffold = walkfold.init_experiment(tmp_path, series="Close", horizon=1)
    for inputs in (
        load_inputs(tmp_path, horizon=1, **UNTUNED),
        load_inputs(scaffold.experiment, **UNTUNED),
    ):
        assert inputs.config.target.formula == "forward_return"
        assert inputs.features.columns == ["promo"]
    with pytest.raises(WalkfoldError, match=r"'Close', but that column is absent"):
        load_inputs(tmp_path, horizon=1, refit={"every": 5}, **UNTUNED)


@pytest.mark.parametrize(
    "settings", [{"columns": "customers"}, {"features": {"x": col("customers")}}]
)
def test_a_withheld_column_cannot_be_requested(rows, tmp_path, settings):
    write_competition(tmp_path, rows, ["sales", "customers"])
    with pytest.raises(WalkfoldError, match=r"reads 'customers'.*absent from the test file"):
        load_inputs(tmp_path, **SALES, **UNTUNED, **settings)


def test_a_sparse_column_may_be_empty_in_a_short_test_file(rows, tmp_path):
    rows = rows.with_columns(pl.when(pl.int_range(pl.len()) < 10).then("customers"))
    write_competition(tmp_path, rows, ["sales"])
    assert load_inputs(tmp_path, **SALES, **UNTUNED).features.columns == ["promo", "customers"]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("w", {"weight": "w"}, ["promo"]),
        ("w", {"weight": "w", "columns": ["*"]}, ["promo"]),
        ("prior", {"weight": "prior", "columns": ["pr*"]}, ["promo"]),
        ("w", {"weight": "w", "columns": ["*", "w"]}, ["promo", "w"]),
        ("sample_weight", {}, ["promo"]),
        ("target_5", {}, ["promo"]),
        ("fwdReturn", {"columns": ["*"]}, ["promo"]),
        ("row_id", {}, ["promo"]),
        ("target_lag_5", {}, ["promo", "target_lag_5"]),
        ("next_holiday", {"columns": ["next_*"]}, ["next_holiday"]),
        ("next_holiday", {"data": {"known_columns": ["next_*"]}}, ["promo", "next_holiday"]),
    ],
)
def test_weights_and_label_like_columns_are_not_default_features(rows, name, settings, expected):
    frame = rows.rename({"customers": name})
    assert load_inputs(frame, **SALES, **UNTUNED, **settings).features.columns == expected


def test_a_class_weight_does_not_reveal_random_labels(rows, tmp_path):
    label = (np.random.default_rng(1).random(len(rows)) < 0.15).astype(int)
    frame = rows.select("date", "store_id", "promo", y=label, w=1.0 + 4 * label)
    settings = {"target": {"column": "y", "classes": 2, "horizon": 1}, "weight": "w"}
    run = walkfold.run(frame, tmp_path, metric="accuracy", **settings, **UNTUNED)
    assert run.metrics["holdout"]["score"] < 0.7


def test_a_label_like_column_of_the_test_file_is_a_feature(rows, tmp_path):
    write_competition(tmp_path, rows.rename({"customers": "next_holiday"}), ["sales"])
    for source in (tmp_path, walkfold.init_experiment(tmp_path, horizon=1).experiment):
        assert load_inputs(source, **SALES, **UNTUNED).features.columns == ["promo", "next_holiday"]


@pytest.mark.parametrize(("name", "glob_match"), [("x[1]", "x1"), ("x?", "xa"), ("x*", "xyz")])
@pytest.mark.parametrize("encode", [str, glob.escape])
def test_patterns_match_literally_first(rows, name, glob_match, encode):
    frame = rows.rename({"promo": name, "customers": glob_match})
    assert match_pattern(name, [glob_match]) == [glob_match]
    for settings, expected in [
        ({"data": {"future_columns": [encode(name)]}}, [glob_match]),
        ({"drop": [encode(name)]}, [glob_match]),
        ({"columns": [encode(name)]}, [name]),
    ]:
        inputs = load_inputs(frame, **SALES, **UNTUNED, **settings)
        assert inputs.features.columns == expected
        assert not inputs.dataset.competition.select_train_only_columns(expected)


def test_future_columns_ignore_letter_case_and_report_unmatched_patterns(rows):
    inputs = load_inputs(rows, data={"future_columns": ["Customers", "typo"]}, **SALES, **UNTUNED)
    assert inputs.features.columns == ["promo"]
    assert "'typo' in data.future_columns matches no column." in describe_column_roles(*inputs)


@pytest.mark.parametrize(
    ("copy", "target"),
    [
        (pl.col("promo"), {"column": "promo", "bins": [0]}),
        (pl.col("promo") > 0, {"column": "promo", "bins": [0]}),
        (-pl.col("promo").exp(), {"column": "promo", "bins": [-1, 2.5]}),
        (pl.col("promo").round(2), {"column": "promo"}),
        (pl.col("promo"), {"column": "is_high", "classes": 2}),
        (pl.col("level") * 2, {"column": "level"}),
        (pl.col("level").shift(-STORE_COUNT), {"formula": "future_value", "of": "level"}),
    ],
    ids=["bins", "class copy", "decreasing", "rounded", "classes", "trend", "formula"],
)
def test_a_copy_of_the_label_stops_check_run_and_fit(rows, tmp_path, copy, target):
    level = pl.col("sales").cum_sum().over("store_id")
    frame = rows.with_columns(is_high=pl.col("promo") > 1, level=level).with_columns(copy=copy)
    settings = {"target": target | {"horizon": 1}, "columns": ["customers", "copy"]} | UNTUNED
    (leak,) = walkfold.check(frame, **settings).leaks
    assert "'copy' all but equals the label" in leak
    with pytest.raises(WalkfoldError, match="'copy' all but equals the label"):
        walkfold.run(frame, tmp_path / "run", **settings)
    with pytest.raises(WalkfoldError, match=r"data\.known_columns"):
        walkfold.fit(frame, **settings)
    assert not (tmp_path / "run").exists()


def find_exact_leaks(source, **settings):
    inputs = load_inputs(source, **settings, **UNTUNED)
    return [
        leak.feature
        for leak in find_leaks(build_data(inputs), inputs.dataset, inputs.roles, inputs.features)
        if leak.is_exact
    ]


def test_strong_predictors_are_not_copies(rows, tmp_path):
    level = pl.col("sales").cum_sum()
    trend = rows.filter(store_id=0).select("date", level=level, sales=level.shift(-1))
    assert not find_exact_leaks(trend, **SALES)
    future_level = {"formula": "future_value", "of": "level", "horizon": 1}
    assert not find_exact_leaks(trend.drop("sales"), target=future_level)
    assert not find_exact_leaks(
        rows.with_columns(sales=pl.col("promo") + pl.col("sales") / 1e3), **SALES
    )
    noise_free = rows.with_columns(sales=2 * pl.col("promo"))
    assert find_exact_leaks(noise_free, **SALES) == ["promo"]
    assert not find_exact_leaks(noise_free, data={"known_columns": ["promo"]}, **SALES)
    assert not find_exact_leaks(write_competition(tmp_path, noise_free, ["sales"]), **SALES)


@pytest.mark.parametrize("entry_point", ["init", "run", "init with text ids"])
def test_keys_alone_predict_the_test_file(rows, tmp_path, monkeypatch, entry_point):
    monkeypatch.chdir(tmp_path)
    rows = rows.drop("promo", "customers")
    if entry_point == "init with text ids":
        rows = rows.with_columns(store_id=pl.format("store {}", "store_id"))
    directory = write_competition(tmp_path / "data", rows, ["sales"])
    source = (
        directory
        if entry_point == "run"
        else walkfold.init_experiment(".", directory, horizon=1).experiment
    )
    run = walkfold.run(source, "run", horizon=1, **UNTUNED)
    # The noise has a standard deviation of 1.41, and the sales one of 10.
    assert (run.metric.name, run.features.columns) == ("rmse", [])
    assert run.metrics["holdout"]["score"] < 2
    assert compute_submission_error(run, directory, rows) < 2
    assert walkfold.check(source, horizon=1, **UNTUNED).ok


@pytest.mark.parametrize(
    ("label", "option", "expected"),
    [
        (pl.col("sales"), "label", "rmse"),
        ((pl.col("promo") > 1).cast(int) * 3, "label", "rmse"),
        (pl.col("promo") / 100, "label", "weighted_pearson"),
        (pl.col("promo") / 100, "series", "weighted_pearson"),
        ((pl.int_range(pl.len()) / 50).sin(), "series", "rmse"),
    ],
    ids=["sales", "counts", "returns", "future returns", "level around zero"],
)
def test_the_default_metric_suits_the_target(rows, tmp_path, label, option, expected):
    rows.with_columns(sales=label).write_csv(path := tmp_path / "rows.csv")
    target = (
        {"column": "sales"} if option == "label" else {"formula": "future_value", "of": "sales"}
    )
    assert load_inputs(path, target=target, horizon=1, **UNTUNED).config.metric == expected
    scaffold = walkfold.init_experiment(tmp_path, path, horizon=1, **{option: "sales"})
    assert f'metric = "{expected}"' in scaffold.experiment.read_text()


def test_run_has_a_metric_option(rows, tmp_path):
    directory = write_competition(tmp_path / "data", rows, ["sales"])
    options = ["--metric", "mae", "--horizon", "1", "--quick", "--out", str(tmp_path / "run")]
    app(["run", str(directory), *options], standalone_mode=False)
    assert walkfold.Run.load(tmp_path / "run").experiment.metric == "mae"
