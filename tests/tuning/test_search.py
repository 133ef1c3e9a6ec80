import threading

import numpy as np
import polars as pl
import pytest

import walkfold
from support.stages import load_inputs, prepare_training
from support.tables import SETTINGS, decisions, learnable_table, quick_run
from walkfold import Fitted, Model, Range, WalkfoldError
from walkfold.featurize.training_data import subsample_steps
from walkfold.tuning import tune_models
from walkfold.tuning.trial_runner import TrialRunner


class FittedSlope(Fitted):
    def __init__(self, tilt):
        self.tilt = tilt

    def predict(self, features, asset):
        return features[:, 0] + self.tilt * features[:, 2].astype(float)

    def to_stored(self):
        return {"tilt": self.tilt}


@walkfold.model("tilted")
class SlopeModel(Model):
    """Best at a tilt of 0, since the third column is noise."""

    defaults = {"tilt": 3.0}  # noqa: RUF012
    space = {"tilt": Range(-4.0, 4.0)}  # noqa: RUF012

    def fit(self, prepared, params, seed):
        return FittedSlope(params["tilt"])

    def load(self, stored):
        return FittedSlope(**stored)


@walkfold.metric("worst_error", higher_is_better=False)
def worst_error(rows):
    return np.abs(rows.target - rows.prediction).max()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return quick_run(tmp_path_factory.mktemp("run"), trials=6)


def test_shuffling_holdout_labels_changes_no_decision(run, tmp_path):
    in_holdout = pl.col("t") >= run.metrics["folds"][-1]["valid"][0][0]
    scrambled = pl.when(in_holdout).then(pl.col("y").shuffle(seed=1)).otherwise("y")
    other = quick_run(tmp_path, learnable_table().with_columns(y=scrambled), trials=6)
    assert decisions(other) == decisions(run)
    assert run.metrics["holdout"]["score"] > 0.9
    assert abs(other.metrics["holdout"]["score"]) < 0.3


def test_a_seed_gives_one_result_on_any_workers(run, tmp_path):
    assert decisions(quick_run(tmp_path, trials=6, search={"workers": 2})) == decisions(run)


def test_a_seed_gives_the_same_result_in_threads(run, tmp_path, monkeypatch):
    threads, original = set(), TrialRunner.run_trial

    def record_thread(self, trial, cores):
        threads.add(threading.current_thread())
        return original(self, trial, cores)

    monkeypatch.setattr(TrialRunner, "run_trial", record_thread)
    monkeypatch.setattr("walkfold.tuning.workers._choose_worker_count", lambda *_: 3)
    assert decisions(quick_run(tmp_path, trials=6)) == decisions(run)
    assert len(threads - {threading.main_thread()}) > 1


def test_another_seed_tries_other_parameters(tmp_path):
    runs = (quick_run(tmp_path / str(seed), models="tilted", seed=seed) for seed in (0, 1))
    first, second = (run.trials()["tilt"].to_list() for run in runs)
    assert first[0] == second[0] == 3.0
    assert first[1:] != second[1:]


def test_an_interrupt_loses_only_the_running_trial(run, tmp_path, monkeypatch):
    started, original = [], TrialRunner.run_trial

    def interrupt_fourth_trial(self, trial, threads):
        started.append(trial)
        if len(started) == 4:
            raise KeyboardInterrupt
        return original(self, trial, threads)

    monkeypatch.setattr(TrialRunner, "run_trial", interrupt_fourth_trial)
    with pytest.raises(KeyboardInterrupt):
        quick_run(tmp_path, trials=6)
    assert decisions(quick_run(tmp_path, trials=6)) == decisions(run)
    assert len(started) == len(run.metrics["trials"]) + 1


@pytest.mark.parametrize("sampler", ["tpe", "random", "h-entropy"])
def test_each_sampler_improves_on_bad_defaults(tmp_path, sampler):
    run = quick_run(tmp_path, models="tilted", trials=16, search={"sampler": sampler})
    best = max(run.metrics["members"], key=lambda member: member["weight"])
    assert abs(best["params"]["tilt"]) < 1
    assert run.metrics["holdout"]["untuned"]["interval"][0] > 0
    assert len(run.metrics["members"]) == (4 if sampler == "h-entropy" else 3)


@pytest.mark.parametrize(("tilt", "expected_count"), [(0.0, 12), (3.0, 25)])
def test_a_search_stops_early_unless_it_beats_the_defaults(
    tmp_path, monkeypatch, tilt, expected_count
):
    monkeypatch.setattr(SlopeModel, "defaults", {"tilt": tilt})
    settings = {"models": "tilted", "trials": None, "training": {"clip": 0}}
    assert len(quick_run(tmp_path, **settings).trials()) == expected_count


@pytest.mark.parametrize(("noise", "is_tried"), [(0.3, True), (1000, False)])
def test_the_costly_starting_point_needs_a_gain_on_large_folds(monkeypatch, noise, is_tried):
    monkeypatch.setattr("walkfold.tuning.tune.SMALL_FIT_VALUE_COUNT", 0)
    settings = SETTINGS | {"models": "lightgbm", "trials": 5, "training": {"clip": 0}}
    inputs = load_inputs(learnable_table(noise=noise), **settings)
    trials = tune_models(*prepare_training(inputs), inputs.config.search).trials
    leaf_counts = [trial["params"]["num_leaves"] for trial in trials]
    assert 54 not in leaf_counts[:4]
    assert (leaf_counts[4] == 54) == is_tried


def test_poor_trials_are_pruned_and_finalists_ranked_on_more_rows(tmp_path):
    trials = quick_run(tmp_path, models="tilted", trials=16, search={"every": 3}).trials()
    assert "pruned" in trials["state"]
    best_trials = trials.filter(fidelity="search", state="complete").top_k(3, by="score")
    finalists = trials.filter(fidelity="final")
    assert set(finalists["tilt"]) == set(best_trials["tilt"])
    assert set(finalists["score"]).isdisjoint(best_trials["score"])


def test_best_value_on_a_bound_gives_a_notice(tmp_path):
    models = {"tilted": {"space": {"tilt": {"low": 3.0, "high": 9.0}}}}
    [notice] = quick_run(tmp_path, models=models).metrics["notices"]
    assert "tilt = 3, on a bound" in notice


def test_bound_of_the_valid_range_gives_no_notice(tmp_path):
    space = {"feature_fraction": {"low": 0.3, "high": 1.0}}
    run = quick_run(tmp_path, models={"lightgbm": {"space": space}}, trials=2)
    assert run.metrics["members"][0]["params"]["feature_fraction"] == 1
    assert run.metrics["notices"] == []


def test_replicates_average_a_trials_score_over_seeds(tmp_path):
    def compute_score(seed, replicates):
        models = {"lightgbm": {"params": {"trees": 20}}}
        settings = {"models": models, "seed": seed, "search": {"replicates": replicates}}
        run = quick_run(tmp_path / f"{seed}{replicates}", trials=1, **settings)
        return run.trials()["score"][0]

    first, second = compute_score(0, 1), compute_score(1, 1)
    assert first != second
    assert compute_score(0, 2) == pytest.approx((first + second) / 2)


def test_a_time_budget_ends_an_unlimited_search(tmp_path):
    run = quick_run(tmp_path, models="tilted", trials=None, time_budget="1s")
    assert run.experiment.search.trials is None
    assert len(run.trials()) >= 4


def test_a_users_metric_is_minimized_and_outlives_its_registration(tmp_path):
    run = quick_run(tmp_path, models="tilted", metric="worst_error", trials=12)
    completed = run.trials().filter(state="complete")
    assert run.metrics["members"][0]["params"]["tilt"] == completed.sort("score")["tilt"][0]
    assert walkfold.Run.load(tmp_path).metric is not worst_error
    assert "def worst_error" in (tmp_path / "code" / "worst_error.py").read_text()


def test_an_undefined_score_is_never_selected(tmp_path):
    with pytest.raises(WalkfoldError, match="No trial has a defined weighted_pearson"):
        quick_run(tmp_path, learnable_table().with_columns(a=1.0, c=1.0), models="tilted")


def test_best_params_have_the_types_of_their_space(run):
    params = run.metrics["members"][0]["params"]
    for name, values in walkfold.models.MODELS["lightgbm"].space.items():
        if isinstance(values, Range):
            assert isinstance(params[name], int) or not values.is_integer
        else:
            assert params[name] in values


@pytest.mark.parametrize(("every", "final_rows"), [(None, 2400), (4, 600)])
def test_the_final_fit_uses_all_steps_unless_the_stride_is_set(
    tmp_path, monkeypatch, every, final_rows
):
    sizes = []
    monkeypatch.setattr("walkfold.training.plan.MIN_ROWS_TO_SUBSAMPLE", 0)
    monkeypatch.setattr(SlopeModel, "prepare", lambda self, train: sizes.append(len(train)))
    settings = {"target": {"column": "y", "horizon": 16}, "training": {"every": every}}
    quick_run(tmp_path, models="tilted", trials=0, **settings)
    assert sizes[-2:] == pytest.approx([0.25 * 0.76 * 2400, final_rows], rel=0.05)


def test_subsampling_is_uniform_over_minutes():
    kept = subsample_steps(np.arange(600_000), 4)
    assert len(kept) == pytest.approx(150_000, abs=5)
    assert np.diff(kept).max() <= 8
    assert np.bincount(kept % 60).min() > 0.98 * 2500
