"""CV scores, baselines, verdicts, exit statuses and refit schedules under default settings."""

import json
import shutil
from dataclasses import replace
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import walkfold
from support.predictors import generate_market, predict_ticks, select_test_rows, train_predictor
from support.shortcuts import without_report  # noqa: F401
from support.stages import list_identities, load_inputs, prepare_training
from walkfold import Predictor, Run
from walkfold.cli import app
from walkfold.config.refit import RefitConfig
from walkfold.demo import generate
from walkfold.evaluation.scores import predict_baselines
from walkfold.metrics import METRICS, Scored
from walkfold.metrics.bootstrap import Bootstrap
from walkfold.runs.formatting import summarize_holdout
from walkfold.tuning.tune import tune_models

PEARSON = METRICS["weighted_pearson"]
SETTINGS = {"time": "t", "target": "y", "horizon": 1, "models": "ridge", "trials": 0}


def make_drifting_frame(step_count=600):
    x0, unrelated, noise = np.random.default_rng(0).normal(size=(3, step_count))
    time = np.arange(step_count)
    return pl.DataFrame({"t": time, "x0": x0, "unrelated": unrelated, "y": x0 + noise + time / 15})


def run_on_drift(directory, column, **settings):
    settings = SETTINGS | {"columns": [column], "metric": "weighted_pearson"} | settings
    return walkfold.run(make_drifting_frame(), directory / column, **settings)


def run_search(frame, study_directory, **settings):
    inputs = load_inputs(frame, **SETTINGS | settings)
    search, top_count = inputs.config.search, inputs.config.ensemble.top
    return tune_models(*prepare_training(inputs), search, top_count, study_directory)


def compute_baselines(frame, **settings):
    inputs = load_inputs(frame, **SETTINGS | settings)
    data, folds, plan = prepare_training(inputs)
    holdout = data.select_all_rows(folds.holdout.valid)
    return holdout, predict_baselines(data, folds, plan, holdout, inputs.config.api)


def make_rows(target, prediction, block_size):
    time = np.arange(len(target))
    rows = Scored(target, prediction, np.ones(len(time)), time)
    return rows.with_blocks(time[block_size::block_size])


@pytest.fixture(scope="module")
def drift_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("drift")
    return [run_on_drift(directory, column) for column in ("unrelated", "x0")]


def test_cv_score_and_compare_ignore_drift_between_folds(drift_runs):
    unrelated, informative = drift_runs
    comparison = walkfold.compare_runs(unrelated, informative)
    assert comparison.winner == informative
    for run, score, expected in zip(drift_runs, comparison.paired.scores, (0, 0.35), strict=True):
        cv = run.metrics["cv"]
        assert score == pytest.approx(cv["score"]) == pytest.approx(np.mean(cv["folds"]))
        assert score == pytest.approx(expected, abs=0.1)
        assert run.metrics["members"][0]["score"] == pytest.approx(score)
    (feature,) = json.loads((informative.folder / "diagnostics.json").read_text())["features"]
    assert feature["importance"] == pytest.approx(0.35, abs=0.15)


@pytest.mark.parametrize(
    "split", [{"folds": 3}, {"folds": 30}, {"method": "combinatorial", "folds": 4}]
)
def test_trial_scores_ignore_drift_between_folds(split, tmp_path):
    settings = {"metric": "weighted_pearson", "split": split, "trials": 1}
    (trial,) = run_search(make_drifting_frame(), tmp_path, columns=["unrelated"], **settings).trials
    assert abs(trial["score"]) < 0.15


def test_study_with_pooled_scores_continues_with_pooled_scores(tmp_path):
    settings = {"columns": ["unrelated"], "metric": "weighted_pearson", "trials": 1}
    run_search(make_drifting_frame(), tmp_path, seed=1, **settings)
    for path in tmp_path.glob("*.json"):
        record = json.loads(path.read_text())
        record.get("outcome", {}).pop("is_block_mean", None)
        path.write_text(json.dumps(record))
    (trial,) = run_search(make_drifting_frame(), tmp_path, **settings).trials
    assert trial["score"] > 0.8


def test_run_with_pooled_score_is_listed_and_compared_by_block_mean(drift_runs, tmp_path):
    unrelated, informative = drift_runs
    metrics = json.loads(json.dumps(unrelated.metrics))
    del metrics["cv"]["block_count"]
    metrics["cv"]["score"] = 0.9
    directory = shutil.copytree(unrelated.folder, tmp_path / "pooled")
    (directory / "metrics.json").write_text(json.dumps(metrics))
    (listed,) = walkfold.list_runs(tmp_path).rows
    assert listed.cv == pytest.approx(unrelated.metrics["cv"]["score"])
    assert walkfold.compare_runs(directory, informative).winner == informative


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [("target", 1, 1), ("prediction", 1, 2 / 3), ("prediction", np.nan, np.nan)],
)
def test_undefined_block_is_excluded_only_if_labels_are_the_cause(column, value, expected):
    values = np.random.default_rng(0).normal(size=300)
    rows = make_rows(values, values.copy(), 100)
    getattr(rows, column)[:100] = value
    assert PEARSON(rows) == pytest.approx(expected, nan_ok=True)
    assert Bootstrap(PEARSON, rows, 1).score_resamples(rows) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(("block_size", "horizon"), [(200, 1), (200, 10), (20, 5), (1, 1)])
def test_interval_covers_zero_on_noise_with_block_offsets(block_size, horizon):
    rng, covered_count = np.random.default_rng(0), 0
    offsets = 10 * (np.arange(600) // max(10, block_size))
    for _ in range(100):
        rows = make_rows(*offsets + rng.normal(size=(2, 600)), block_size)
        low, high = Bootstrap(PEARSON, rows, horizon).estimate_score(rows).interval
        assert high - low < 0.6
        covered_count += low < 0 < high
    assert covered_count >= 88


@pytest.mark.parametrize(
    ("metric", "name"),
    [("spearman_sharpe", "asset mean rank"), ("rmse", "asset mean"), ("mae", "asset median")],
)
def test_asset_baselines_use_training_labels_only(metric, name):
    time, asset = np.indices((100, 5)).reshape(2, -1)
    x, noise = np.random.default_rng(0).normal(size=(2, 500))
    frame = pl.DataFrame({"t": time, "id": asset, "x": x, "y": asset + noise})
    holdout, forecasts = compute_baselines(frame, asset="id", metric=metric)
    statistic = {
        "asset mean rank": (pl.col("rank").mean() - 3) / 5,
        "asset mean": pl.col("y").mean(),
        "asset median": pl.col("y").quantile(0.5, "lower"),
    }[name]
    train = frame.filter(pl.col("t") < 79).with_columns(rank=pl.col("y").rank().over("t"))
    expected = train.group_by("id").agg(value=statistic).sort("id")["value"].to_numpy()
    if name == "asset mean rank":  # It is mapped to the units of the labels.
        expected = (
            train["y"].median() + 4 * (train["y"] - train["y"].median()).abs().mean() * expected
        )
    np.testing.assert_allclose(forecasts[name], expected[holdout.asset])


@pytest.mark.parametrize(
    ("interval", "horizon", "lag"),
    [("1h", 1, 24), ("1h", 25, 48), ("1d", 7, 7), ("1d", 8, 14), ("1w", 4, 52), ("1mo", 1, 12)],
)
def test_seasonal_naive_uses_the_latest_known_season(interval, horizon, lag):
    times = pl.datetime_range(datetime(2000, 1, 1), datetime(2030, 1, 1), interval, eager=True)
    index = np.arange(300.0)
    frame = pl.DataFrame({"t": times[:300], "x": np.sin(index**2), "y": index})
    holdout, forecasts = compute_baselines(frame, horizon=horizon, metric="mae")
    np.testing.assert_array_equal(forecasts["seasonal naive"], holdout.target - lag)


@pytest.fixture(scope="module")
def hull(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hull")
    data = generate("hull", directory / "data", steps=700).folder
    until = pl.read_csv(data / "train.csv")["date_id"].max() - 180
    settings = {"until": until, "models": "ridge", "trials": 0, "refit": {"every": 5}}
    return walkfold.run(data, directory / "run", **settings), data


def test_declared_fallback_is_scored_without_postprocessing(hull):
    run, _ = hull
    rows = run.predictions("holdout")
    returns, risk_free = rows["target"].to_numpy(), rows["extra_risk_free_rate"].to_numpy()
    expected = np.expm1(np.log1p(returns - risk_free).mean()) / returns.std(ddof=1) * 252**0.5
    assert run.metrics["holdout"]["baselines"]["declared fallback"] == pytest.approx(expected)
    assert f"{expected:.4g} (declared fallback)" in repr(run)


def test_loss_to_the_asset_mean_is_stated_in_summary_and_report(tmp_path):
    time, asset = np.indices((600, 8)).reshape(2, -1)
    x, noise = np.random.default_rng(0).normal(size=(2, 4800))
    frame = pl.DataFrame({"t": time, "id": asset, "x": x, "y": asset + x + 2 * noise})
    run = walkfold.run(frame, tmp_path, asset="id", metric="spearman_sharpe", **SETTINGS)
    assert run.metrics["holdout"]["baseline"]["name"].startswith("asset mean")
    for text in (repr(run), walkfold.write_report(run).read_text(encoding="utf-8")):
        assert "Worse than the baseline" in text
        assert all(name in text for name in run.metrics["holdout"]["baselines"])


@pytest.mark.parametrize(
    ("baseline_gain", "untuned_gain", "headline"),
    [
        (0.2, -0.2, "Worse than the untuned model"),
        (-0.2, -0.2, "Worse than the baseline and the untuned model"),
        (0.2, -9e-16, "Better than the baseline"),
        (-9e-16, 0.2, "Tied with the baseline"),
    ],
)
def test_summary_states_losses_and_ties(drift_runs, baseline_gain, untuned_gain, headline):
    def make_entry(gain):
        return {"score": 0.5 - gain, "gain": gain, "interval": sorted([gain / 2, gain * 2])}

    holdout = drift_runs[1].metrics["holdout"] | {
        "score": 0.5,
        "interval": [0.4, 0.6],
        "baseline": {"name": "last known label", **make_entry(baseline_gain)},
        "untuned": make_entry(untuned_gain),
    }
    run = Run(drift_runs[1].folder, drift_runs[1].metrics | {"holdout": holdout})
    assert summarize_holdout(run.metrics).headline == headline
    assert headline in repr(run)


@pytest.mark.parametrize("name", ["weighted_pearson", "mae", "r2"])
def test_rounding_error_is_a_tie(name):
    target = np.random.default_rng(0).normal(size=600)
    rows = make_rows(target, target.copy(), 200)
    gain = Bootstrap(METRICS[name], rows, 1).estimate_gain(
        rows.replace_prediction(target * (1 + 1e-15)), rows
    )
    assert (gain.value, gain.interval) == (0, (0, 0))


def test_compare_reports_rescaled_predictions_as_a_tie(drift_runs, tmp_path):
    run = drift_runs[1]
    directory = shutil.copytree(run.folder, tmp_path / "scaled")
    rows = run.stored_predictions().collect()
    rows.with_columns(pl.col("prediction") * 3).write_parquet(directory / "predictions.parquet")
    assert walkfold.compare_runs(run, directory).verdict.startswith("No difference")
    rows.with_columns(pl.col("target") + 1).write_parquet(directory / "predictions.parquet")
    assert CliRunner().invoke(app, ["compare", str(run.folder), str(directory)]).exit_code == 1


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Return a run with a loop API, and ten later time steps."""
    directory, frame = tmp_path_factory.mktemp("served"), make_drifting_frame(210)
    api = {"style": "loop", "module": "competition", "ids": ["t"]}
    run = walkfold.run(frame[:200], directory, columns=["x0"], api=api, **SETTINGS)
    return run, frame[200:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values, time: values, "all valid"),
        (lambda values, time: values * (1 + 1e-15), "all valid"),
        (lambda values, time: values + 0.9, "differ from bulk predictions by up to 0.9"),
        (lambda values, time: values * np.nan, "Every call had the same fault (failed call)"),
        (lambda values, time: values * (1 if time == 205 else np.nan), "fallback answer: 9"),
        (None, "Every call had the same fault (absent column)"),
    ],
)
def test_replay_exit_status_reflects_validity(served, change, message, tmp_path, monkeypatch):
    (run, rows), predict = served, Predictor.predict

    def predict_with_fault(self, tick, tables=None):
        values = predict(self, tick, tables)
        return change(values, self.last_time) if change and len(tick) == 1 else values

    monkeypatch.setattr(Predictor, "predict", predict_with_fault)
    (rows if change else rows.drop("x0")).write_csv(tmp_path / "later.csv")
    result = CliRunner().invoke(app, ["replay", str(run.folder), str(tmp_path / "later.csv")])
    assert message in result.output
    assert ("all valid" in result.output) == (result.exit_code == 0) == (message == "all valid")


def test_default_min_rows_refits_within_180_days(hull):
    replay = walkfold.replay_run(*hull)
    assert replay.ok
    assert replay.refitter.stats.refits == 34  # Every fifth day from the tenth.


@pytest.mark.parametrize(
    ("refit", "refit_count", "reason"),
    [
        (RefitConfig(every=5), 5, None),
        (RefitConfig(every=2, rows=30), 13, None),
        (
            RefitConfig(every=5, min_rows=200),
            0,
            "75 served rows had labels, and refit.min_rows is 200",
        ),
        (RefitConfig(every=50), 0, "refit.every = 50 did not elapse in 30 time steps"),
    ],
)
def test_missing_refit_is_explained(refit, refit_count, reason):
    predictor = train_predictor(generate_market(430), refit)
    predict_ticks(predictor, select_test_rows(generate_market(430)))
    assert predictor.refitter.stats.refits == refit_count
    assert predictor.refitter.explain_missing_refit() == reason


def test_run_stored_with_min_rows_200_keeps_it_and_reports_no_refit(hull, tmp_path):
    run, data = hull
    predictor = run.predictor()
    predictor.refit = replace(predictor.refit, min_rows=200)
    predictor.save(tmp_path / "predictor")
    shutil.copy(tmp_path / "predictor/model.zip", shutil.copytree(run.folder, tmp_path / "run"))
    assert "refit.min_rows is 200" in repr(walkfold.replay_run(tmp_path / "run", data))


def test_unset_min_rows_matches_the_identity_of_a_run_stored_with_200():
    def get_identities(**refit):
        target = {"formula": "future_value", "of": "y", "horizon": 1}
        settings = SETTINGS | {"target": target, "refit": {"every": 5, **refit}}
        return list_identities(load_inputs(make_drifting_frame(), **settings))

    stored, unset = get_identities(min_rows=200)[0], get_identities()
    assert stored in unset[1:]
