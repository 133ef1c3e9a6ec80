import json

import numpy as np
import polars as pl
import pytest

import walkfold
from support.shortcuts import (
    reporting_by,
    without_report,  # noqa: F401
)
from support.tables import SETTINGS, decisions, learnable_table, quick_run
from walkfold import Predictor, Run, WalkfoldError, col
from walkfold.featurize import feature_cache
from walkfold.ingest import dataset
from walkfold.runs.formatting import summarize_holdout

FEATURES = """
from walkfold import col, feature_set

@feature_set("edited")
def edited():
    return {{"a": col("a"), "b": col("b").rolling_mean({window})}}
"""
EXPERIMENT = """
source = "rows.parquet"
code = ["features.py"]
features = ["edited"]
data = {time = "t", asset = "id"}
target = {column = "y", horizon = 2}
search = {trials = 2}
[models.lightgbm.space]
screen = {low = 0, high = 1}
num_leaves = {low = 2, high = 9}
boosting = ["gbdt", "goss"]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with reporting_by(walkfold.write_report):
        return quick_run(tmp_path_factory.mktemp("run"), ensemble={"top": 2, "seeds": 2})


@pytest.fixture
def project(tmp_path):
    learnable_table().write_parquet(tmp_path / "rows.parquet")
    (tmp_path / "features.py").write_text(FEATURES.format(window=2))
    (tmp_path / "experiment.toml").write_text(EXPERIMENT)
    return tmp_path


def test_run_directory_contains_all_artifacts(run):
    names = {path.name for path in run.folder.iterdir()}
    assert names >= {"experiment.toml", "report.html", "kaggle_kernel.py", "kernel-metadata.json"}
    metrics = json.loads((run.folder / "metrics.json").read_text(), parse_constant=pytest.fail)
    assert metrics["seconds"].keys() >= {"ingest", "features", "split", "tune", "fit", "export"}
    assert len(metrics["cv"]["folds"]) == 3
    assert metrics["holdout"]["assets"].keys() == set("012345")


@pytest.mark.parametrize("part", ["cv", "holdout"])
def test_scores_are_those_of_the_stored_predictions(run, part):
    rows = run.predictions().filter(part=part)
    joined = rows.join(learnable_table(), on=["t", "id"])
    assert joined.height == run.metrics[part]["rows"]
    score = joined.group_by("block").agg(pl.corr("y", "prediction"))["y"].mean()
    assert run.metrics[part]["score"] == pytest.approx(score, rel=1e-12)
    low, high = run.metrics[part]["interval"]
    assert low < score < high


def test_model_that_memorizes_noise_has_no_skill(tmp_path):
    noise = learnable_table().with_columns(pl.col("y").shuffle(seed=0))
    greedy = {"trees": 100, "learning_rate": 0.5, "num_leaves": 64, "min_data_in_leaf": 1}
    run = quick_run(tmp_path, noise, models={"lightgbm": {"params": greedy}}, trials=0)
    assert np.corrcoef(run.predictor().fresh().predict(noise), noise["y"])[0, 1] > 0.6
    assert abs(run.metrics["cv"]["score"]) < 0.1
    assert abs(run.metrics["holdout"]["score"]) < 0.15


def test_ensemble_blends_trials_models_and_seeds(run):
    members = run.metrics["members"]
    kinds = [member["model"] for member in members]
    assert kinds == ["lightgbm", "lightgbm", "ridge", "ramps", "lightgbm", "baseline"]
    assert sum(member["weight"] for member in members) == pytest.approx(1)
    assert {member.seed for member in run.predictor().forecaster.iter_members()} == {0, 1}


def test_predictor_state_is_at_the_last_time_step(run):
    later = learnable_table(seed=1, noise=0).with_columns(pl.col("t") + 400)
    predictor = Predictor.load(run.folder)
    assert predictor.last_time == 399
    assert np.corrcoef(predictor.predict(later.drop("y").to_pandas()), later["y"])[0, 1] > 0.95


def test_the_baseline_is_the_last_label_that_was_known(tmp_path):
    trend = learnable_table().with_columns(y=pl.col("t") * 1.0)
    holdout = quick_run(tmp_path, trend, metric="mae", models="ridge").metrics["holdout"]
    assert (holdout["baseline"]["name"], holdout["baseline"]["score"]) == ("last known label", 2)
    assert holdout["baseline"]["gain"] < 0


def test_classes_get_probabilities(tmp_path):
    run = quick_run(tmp_path, target={"column": "y", "horizon": 2, "bins": [-0.5, 0.5]}, trials=1)
    assert run.metrics["holdout"]["score"] < 0.7 * run.metrics["holdout"]["baseline"]["score"]
    probabilities = run.predictor().fresh().predict(learnable_table(steps=3))
    np.testing.assert_allclose(probabilities.sum(axis=1), np.ones(18))


def test_postprocessing_is_the_same_in_validation_and_serving(tmp_path):
    run = quick_run(tmp_path, models="ridge", postprocess={"rank": True})
    served = run.predictor().fresh().predict(learnable_table(steps=3))
    assert set(served) == set(run.predictions()["prediction"])


def test_combinatorial_folds_predict_each_row_once(tmp_path):
    run = quick_run(tmp_path, split={"method": "combinatorial", "folds": 4}, trials=1)
    rows = run.predictions().filter(part="cv")
    assert len(run.metrics["cv"]["folds"]) == 6
    assert rows.height == rows.select("t", "id").n_unique() == 318 * 6
    assert rows["block"].n_unique() == 4


def test_params_from_tunes_nothing(run, tmp_path):
    features = {name: col(name) for name in "ab"}
    again = quick_run(tmp_path, params_from=run, features=features)
    assert again.metrics["trials"] == []
    before, after = ({str(m["params"]) for m in one.metrics["members"]} for one in (run, again))
    assert before == after


def test_params_from_keeps_fixed_params_and_reports_holdout_leakage(run, tmp_path):
    models = {"ridge": {"params": {"winsor": np.float32(0.25)}}}
    again = quick_run(tmp_path, params_from=run, models=models, split={"holdout": 0.6})
    params = {member["model"]: member["params"] for member in again.metrics["members"]}
    assert params["ridge"]["winsor"] == 0.25
    assert "holdout score is optimistic" in again.metrics["notices"][0]
    split = {"holdout": 0.6}
    passed_on = quick_run(tmp_path / ".next", params_from=again, models=models, split=split)
    assert "holdout score is optimistic" in passed_on.metrics["notices"][0]
    assert summarize_holdout(passed_on.metrics).headline == "The holdout score is optimistic"


def test_run_repeats_from_its_directory_after_the_features_file_is_edited(project):
    first = walkfold.run(project / "experiment.toml", project / "first", trials=6)
    (project / "features.py").write_text(FEATURES.format(window=9))
    edited = walkfold.run(project / "experiment.toml", project / "edited", trials=6)
    repeated = walkfold.run(project / "first" / "experiment.toml", project / "repeated")
    assert decisions(repeated) == decisions(first) != decisions(edited)
    assert walkfold.run(first.folder / "experiment.toml", first.folder).metrics == first.metrics


def test_changing_the_model_repeats_neither_ingest_nor_features(project, monkeypatch):
    first = walkfold.run(project / "experiment.toml", project / "first")
    with monkeypatch.context() as patch:
        patch.setattr(dataset, "write_sorted", pytest.fail)
        patch.setattr(feature_cache, "_compute_batch", pytest.fail)
        walkfold.run(project / "experiment.toml", project / "ridge", models="ridge")
    learnable_table(seed=5).write_parquet(project / "rows.parquet")
    changed = walkfold.run(project / "experiment.toml", project / "changed")
    assert changed.metrics["cv"]["score"] != first.metrics["cv"]["score"]


def test_the_same_experiment_is_found_and_another_never_overwrites_it(run):
    before = (run.folder / "metrics.json").read_bytes()
    assert quick_run(run.folder, ensemble={"top": 2, "seeds": 2}).metrics == run.metrics
    with pytest.raises(WalkfoldError, match="never overwritten"):
        quick_run(run.folder, seed=1)
    assert (run.folder / "metrics.json").read_bytes() == before


def test_directory_with_other_files_is_not_modified(project):
    with pytest.raises(WalkfoldError, match="holds other files"):
        quick_run(project)
    assert (project / "experiment.toml").read_text() == EXPERIMENT


def test_two_runs_cannot_share_a_directory(tmp_path, monkeypatch):
    def start_second_run(*_):
        quick_run(tmp_path)

    monkeypatch.setattr("walkfold.pipeline.tune_models", start_second_run)
    with pytest.raises(WalkfoldError, match="Another process is running"):
        quick_run(tmp_path)
    with pytest.raises(WalkfoldError, match="unfinished"):
        Run.load(tmp_path)


def test_price_directory_needs_only_a_horizon(tmp_path):
    rng = np.random.default_rng(0)
    days = pl.date_range(pl.date(2020, 1, 1), pl.date(2022, 12, 31), eager=True)
    for name in ("AAA", "BBB", "CCC"):
        close = 100 * np.exp(rng.normal(0, 0.01, len(days)).cumsum())
        pl.DataFrame({"Date": days, "close": close}).write_csv(tmp_path / f"{name}.csv")
    run = walkfold.run(tmp_path, tmp_path / "out", horizon=5, trials=1)
    assert run.metrics["holdout"]["assets"].keys() == {"AAA", "BBB", "CCC"}


def test_check_reports_a_column_derived_from_the_label():
    assert walkfold.check(learnable_table(), **SETTINGS).ok
    findings = walkfold.check(learnable_table().with_columns(c=pl.col("y") * 2), **SETTINGS)
    assert not findings.ok
    assert "'c' all but equals the label" in str(findings)


def test_check_accepts_a_constant_feature_only_if_it_is_built_in():
    stale = learnable_table().with_columns(Close=100.0 + pl.col("id"))
    features = walkfold.FEATURE_SETS["notebook"]() | {"mine": col("Close").diff(1) * 2}
    flat = walkfold.check_features(walkfold.FeatureSet(features, time="t", asset="id"), stale)
    assert len([fault for fault in flat.faults if fault.kind == "constant"]) > 1
    faults = walkfold.check(stale, features=features, **SETTINGS).features.faults
    assert [fault.feature for fault in faults if fault.kind == "constant"] == ["mine"]


def test_check_detects_empty_features_on_all_rows(monkeypatch):
    monkeypatch.setattr("walkfold.commands.check.CHECK_ROW_COUNT", 600)
    features = {"slow": col("a").shift(300), "never": col("a").shift(500)}
    findings = walkfold.check(learnable_table(), features=features, **SETTINGS)
    assert [fault.feature for fault in findings.features.faults] == ["never"]
