import numpy as np
import pandas as pd
import polars as pl
import pytest

import walkfold
from support.forecast_panels import FAST_MODELS, make_frame, split_frame
from walkfold import WalkfoldError, col
from walkfold.forecasting import pipeline

TRAIN, TEST, LABELS = split_frame(make_frame())
SETTINGS = {"metric": "mae", "models": FAST_MODELS, "training": {"rows": 1500}}


@pytest.fixture(autouse=True, scope="module")
def skip_report_and_kernel():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("walkfold.pipeline.export_run", lambda run: None)
        patch.setattr("walkfold.pipeline.write_report", lambda run: None)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stores")
    TRAIN.write_csv(directory / "train.csv")
    TEST.with_row_index("id").write_csv(directory / "test.csv")
    return directory


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    return walkfold.run(source, tmp_path_factory.mktemp("runs") / "first", **SETTINGS)


@pytest.fixture(scope="module")
def linear_run(source, tmp_path_factory):
    changes = {"models": "ridge", "drop": ["*promo*"], "features": {"x": col("sales").shift(2)}}
    return walkfold.run(source, tmp_path_factory.mktemp("runs") / "linear", **SETTINGS | changes)


def compute_mae(submission, labels=LABELS):
    return np.abs(submission["sales"].to_numpy() - labels).mean()


def test_a_directory_gives_a_submission_that_beats_the_baselines(run):
    holdout = run.metrics["holdout"]
    assert run.submission()["id"].to_list() == list(range(len(TEST)))
    assert compute_mae(run.submission()) < 0.6 * min(holdout["baselines"].values())
    assert holdout["score"] < 0.6 * holdout["baseline"]["score"]
    assert (len(holdout["horizons"]), len(holdout["assets"])) == (10, 6)


def test_the_holdout_equals_a_real_submission_cut_at_its_origin(run, tmp_path):
    train, test, labels = split_frame(TRAIN)
    cut_run = walkfold.run(train, tmp_path / "cut", test=test, **SETTINGS)
    holdout = run.predictions("holdout")
    assert holdout["store"].to_list() == test["store"].to_list()
    np.testing.assert_allclose(cut_run.submission()["sales"], holdout["prediction"], rtol=1e-5)
    expected = run.metrics["holdout"]["score"]
    assert compute_mae(cut_run.submission(), labels) == pytest.approx(expected, rel=1e-5)


def test_predict_applies_the_stored_model_to_a_test_file_or_frame(run, source, tmp_path):
    walkfold.predict_run(run, source / "test.csv", tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_bytes() == (run.folder / "submission.csv").read_bytes()
    reversed_rows = walkfold.predict_run(run, TEST.with_row_index("id").reverse().to_pandas())
    assert isinstance(reversed_rows, pd.DataFrame)
    np.testing.assert_allclose(reversed_rows["sales"][::-1], run.submission()["sales"], rtol=1e-5)
    with pytest.raises(WalkfoldError, match=r"test\.csv"):
        walkfold.predict_run(run, source / "test.csv", source / "test.csv")


def test_an_interrupted_run_resumes_after_its_finished_backtests(
    run, source, tmp_path, monkeypatch
):
    fit_forecaster, calls = pipeline.fit_forecaster, []

    def interrupt_third_fit(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return fit_forecaster(*arguments)

    monkeypatch.setattr(pipeline, "fit_forecaster", interrupt_third_fit)
    with pytest.raises(KeyboardInterrupt):
        walkfold.run(source, tmp_path, **SETTINGS)
    resumed = walkfold.run(tmp_path / "experiment.toml", tmp_path)
    assert len(calls) == 5
    assert resumed.submission().equals(run.submission())


def test_features_are_added_and_dropped_and_compared(run, linear_run):
    assert {"x", "mean_7"} <= set(linear_run.features.names)
    assert not [name for name in linear_run.features.names if "promo" in name]
    listing = (linear_run.folder / "features.txt").read_text()
    assert "mean_1 = (value().at_origin() - level().at_origin()) / scale().at_origin()" in listing
    paired = walkfold.compare_runs(linear_run, run).paired
    assert paired.scores == pytest.approx([r.metrics["cv"]["score"] for r in (linear_run, run)])
    assert paired.gain.value > 0
    repeated = walkfold.run(linear_run.folder / "experiment.toml", linear_run.folder)
    assert repeated.metrics["created"] == linear_run.metrics["created"]


def test_a_blend_is_the_weighted_sum_of_its_runs(run, linear_run, tmp_path):
    blend = walkfold.blend_runs(run, linear_run, out=tmp_path)
    weights = [member["submission_weight"] for member in blend.metrics["members"]]
    submissions = [each.submission()["sales"].to_numpy() for each in (run, linear_run)]
    expected = blend.metrics["submission_bias_factor"] * np.dot(weights, submissions)
    assert weights[0] > weights[1]
    np.testing.assert_allclose(blend.submission()["sales"], expected, rtol=1e-5)


def test_select_keeps_the_feature_that_matters(run):
    selection = walkfold.select_features(run, ["*promo*", "customers*"])
    assert selection.groups[0].name == "*promo*"
    assert "promo" in selection.features.names


def test_tuned_parameters_join_the_members_and_can_be_reused(source, tmp_path):
    settings = SETTINGS | {"models": "ridge"}
    tuned = walkfold.run(source, tmp_path / "tuned", trials=2, **settings)
    reused = walkfold.run(source, tmp_path / "reused", params_from=tuned, **settings)
    assert "ridge_tuned_1" in [member["model"] for member in tuned.metrics["members"]]
    assert tuned.metrics["trials"]
    assert not reused.metrics["trials"]
    assert reused.submission().equals(tuned.submission())


def test_quantiles_are_ordered_and_calibrated(tmp_path):
    forecast = {"quantiles": [0.1, 0.5, 0.9], "strategies": ["residual"]}
    settings = SETTINGS | {"metric": None, "forecast": forecast}
    run = walkfold.run(TRAIN.to_pandas(), tmp_path, test=TEST.to_pandas(), **settings)
    low, median, high = run.submission().to_numpy()[:, -3:].astype(float).T
    assert run.metric.name == "pinball"
    assert ((low <= median) & (median <= high)).all()
    assert 0.55 < np.mean((low <= LABELS) & (high >= LABELS)) < 0.98
    assert walkfold.predict_run(run, TEST).height == len(TEST)


def test_fit_per_origin_keeps_later_blocks_out_of_an_earlier_forecast(tmp_path):
    frame = make_frame(step_count=59, series_count=3)
    is_test, settings = pl.col("date").dt.day() > 24, SETTINGS | {"models": "ridge"}
    test = frame.filter(is_test).drop("sales", "customers")
    forecasts = []
    for factor in (1, 3):
        scale = pl.when(pl.col("date").dt.month() > 1).then(factor).otherwise(1)
        train = frame.filter(~is_test).with_columns(pl.col("sales") * scale)
        out, forecast = tmp_path / str(factor), {"fit_per_origin": True}
        run = walkfold.run(train, out, test=test, forecast=forecast, **settings)
        forecasts.append(run.submission()["sales"].to_numpy())
    is_first_block = (test["date"].dt.month() == 1).to_numpy()
    np.testing.assert_array_equal(*(each[is_first_block] for each in forecasts))
    assert forecasts[1][~is_first_block].sum() > 2 * forecasts[0][~is_first_block].sum()


def test_a_short_single_series_is_forecast_without_a_test_file(tmp_path):
    frame = pl.DataFrame({"step": range(14), "y": np.arange(14.0) + 50})
    run = walkfold.run(frame, tmp_path, target="y", time="step", forecast={"horizon": 4})
    np.testing.assert_allclose(run.submission()["y"], np.arange(64, 68), rtol=0.08)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": {"leak": col("sales").lead(1)}}, "known in advance"),
        ({"drop": ["absent_*"]}, "matches no usable name"),
        ({"split": {"folds": 2}}, "no setting 'split'"),
        ({"metric": "log_loss"}, "scores classes"),
    ],
)
def test_invalid_settings_are_rejected_before_a_directory_is_made(
    source, tmp_path, settings, message
):
    with pytest.raises(WalkfoldError, match=message):
        walkfold.run(source, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
