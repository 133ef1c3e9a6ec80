"""The kernel, the report, `init` and the demo of a forecasting run."""

import shutil
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import walkfold
from support.forecast_tasks import write_tables
from support.kernels import start_kernel, wait_for_kernel
from support.shortcuts import reporting_by
from walkfold import WalkfoldError, col, operator
from walkfold.demo import generate


@operator(state=1)
def running_total(state, x):
    if not np.isnan(x):
        state[0] += x
    return state[0]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("input") / "competitions" / "sales"
    return generate("store-sales", directory, steps=120, assets=2).folder


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return walkfold.run(
        data,
        tmp_path_factory.mktemp("runs") / "run",
        metric="wape",
        features={"total": running_total(col("customers"))},
        models={"lightgbm": {"params": {"trees": 20}}, "ridge": {}},
        forecast={"holidays": "DE", "backtests": 1},
    )


def test_kernel_writes_the_same_submission(run, data, tmp_path):
    process = start_kernel([run.folder / "kaggle_kernel.py"], data.parents[1], tmp_path)
    assert "Forecasting 'sales'" in wait_for_kernel(process)
    submission, expected = pl.read_csv(tmp_path / "submission.csv"), run.submission()
    assert submission["id"].equals(expected["id"])
    np.testing.assert_allclose(submission["sales"], expected["sales"], rtol=1e-6)


def test_kernel_names_the_file_that_is_not_attached(run, tmp_path):
    process = start_kernel([run.folder / "kaggle_kernel.py"], tmp_path, tmp_path)
    assert "There is no train.csv under" in wait_for_kernel(process, succeeds=False)


def test_kernel_cannot_train(run, tmp_path):
    with pytest.raises(WalkfoldError, match="without --train"):
        walkfold.export_run(run, tmp_path, train=True)


def test_charts_show_the_largest_series_and_its_forecast(run, data):
    charts = walkfold.charts(run)
    axes = charts["largest"].axes[0]
    train = pl.read_csv(data / "train.csv")
    store, product, _ = (
        train.group_by("store", "product")
        .agg(pl.col("sales").tail(28).sum())
        .top_k(1, by="sales")
        .row(0)
    )
    assert axes.texts[0].get_text() == f"store {store}, product {product}"
    ids = pl.read_csv(data / "test.csv").filter(store=store, product=product).select("id")
    forecast = next(line.get_ydata() for line in axes.lines if line.get_label() == "forecast")
    expected = ids.join(run.submission(), on="id", maintain_order="left")["sales"]
    np.testing.assert_allclose(forecast[np.isfinite(forecast)], expected, rtol=1e-4)


def test_horizon_chart_shows_the_backtest_errors(run):
    naive, model = walkfold.charts(run)["horizons"].axes[0].lines
    error = (pl.col("prediction") - pl.col("target")).abs().mean()
    expected = run.predictions().group_by("horizon").agg(error).sort("horizon")["prediction"]
    np.testing.assert_allclose(model.get_ydata(), expected, rtol=1e-5)
    assert naive.get_label() == "seasonal naive"
    assert np.mean(naive.get_ydata()) > np.mean(model.get_ydata())


def test_report_needs_only_the_run_directory(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.html"))
    page = walkfold.write_report(copy).read_text("utf-8")
    assert all(text in page for text in ("The worst series", "Error by horizon", "joined by store"))


def test_init_writes_the_inferred_task(data, tmp_path):
    scaffold = walkfold.init_experiment(tmp_path, data)
    forecast = tomllib.loads(scaffold.experiment.read_text("utf-8"))["forecast"]
    assert (forecast["target"], forecast["series"]) == ("sales", ["store", "product"])
    assert forecast["roles"] == {"promotion": "known", "customers": "past", "area": "static"}
    run = walkfold.run(scaffold.experiment, tmp_path / "run", models="ridge")
    assert "target_max_7" in run.features.names
    assert run.metrics["description"] in repr(scaffold)


@pytest.mark.parametrize("options", [{"horizon": 1}, {"label": "sales"}])
def test_init_with_a_horizon_or_label_is_not_a_forecasting_experiment(data, tmp_path, options):
    scaffold = walkfold.init_experiment(tmp_path, data, **options)
    assert "forecast" not in tomllib.loads(scaffold.experiment.read_text("utf-8"))


def test_m5_example_runs_on_files_in_that_layout(tmp_path):
    rng, days = np.random.default_rng(0), np.arange(140)
    series = pl.DataFrame({"item_id": ["A", "B", "C"], "dept_id": ["x", "x", "y"]}).join(
        pl.DataFrame({"store_id": ["CA_1", "TX_1"], "state_id": ["CA", "TX"]}), how="cross"
    )
    series = series.with_columns(
        id=pl.format("{}_{}_evaluation", "item_id", "store_id"), cat_id="dept_id"
    )
    sales = series.with_columns(**{f"d_{day + 1}": rng.poisson(3, 6) for day in days[:-7]})
    earlier = sales[:, :-7].with_columns(pl.col("id").str.replace("evaluation", "validation"))
    calendar = pl.DataFrame(
        {"date": days.astype("M8[D]"), "wm_yr_wk": days // 7, "d": [f"d_{day + 1}" for day in days]}
    )
    prices = series["store_id", "item_id"].join(calendar.select("wm_yr_wk").unique(), how="cross")
    sample = pl.concat([earlier.select("id"), sales.select("id")])
    write_tables(
        tmp_path / "data",
        sales_train_evaluation=sales,
        sales_train_validation=earlier,
        calendar=calendar,
        sell_prices=prices.with_columns(sell_price=rng.uniform(1, 2, len(prices))),
        sample_submission=sample.with_columns(**{f"F{step}": 0 for step in range(1, 8)}),
    )
    example = shutil.copy(Path(__file__).parents[2] / "examples/m5/experiment.toml", tmp_path)
    with reporting_by():
        run = walkfold.run(example, tmp_path / "run", models="ridge")
    assert "sales_train_validation: unused" in run.metrics["description"]
    assert "Known      sell_price" in run.metrics["description"]
    assert run.submission()["id"].equals(sample["id"])
    assert 2 < run.submission()[6:, 1:].to_numpy().mean() < 4
    assert 0.3 < run.metrics["holdout"]["score"] < 1


def test_check_explains_that_it_does_not_apply(data):
    with pytest.raises(WalkfoldError, match="this is a forecasting task"):
        walkfold.check(data)


def test_demo_keeps_the_generated_competition(tmp_path, monkeypatch):
    monkeypatch.setattr("walkfold.commands.demo.run", partial(walkfold.run, models="ridge"))
    with reporting_by():
        demo = walkfold.run_demo(tmp_path, competition="store-sales")
    holdout = demo.run.metrics["holdout"]
    assert holdout["score"] < 0.8 * holdout["baseline"]["score"]
    assert demo.run.submission()["id"].equals(pl.read_csv(demo.data / "test.csv")["id"])
    assert "submission.csv" in repr(demo)
