from itertools import combinations

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.testing import pytest_samplers as contract
from optuna.trial import TrialState

from walkfold.tuning.h_entropy import (
    HEntropySampler,
    KnowledgeGradient,
    MinMax,
    TopK,
    sampler as decision,
)
from walkfold_features import WalkfoldError

LINE = {"x": FloatDistribution(0, 1)}
GRID = np.linspace(0, 1, 9)


class TestOptunasContract(
    contract.BasicSamplerTestCase,
    contract.RelativeSamplerTestCase,
    contract.SingleOnlySamplerTestCase,
):
    @pytest.fixture
    def sampler(self, monkeypatch):
        # The contract asks a thousand times and never for quality, so small pools will do.
        monkeypatch.setattr(decision, "SOBOL_POINT_COUNT", 8)
        monkeypatch.setattr(decision, "NEIGHBOR_COUNT", 4)
        monkeypatch.setattr(decision, "REFINEMENT_COUNT", 0)
        return lambda: HEntropySampler(KnowledgeGradient(), seed=0, startup_trials=1)


def create_study(sampler, xs, scores, direction="maximize"):
    study = optuna.create_study(direction=direction, sampler=sampler)
    for x, score in zip(xs, scores, strict=True):
        study.add_trial(optuna.create_trial(params={"x": x}, distributions=LINE, value=score))
    return study


def find_action(utility, xs, scores, direction="maximize"):
    sampler = HEntropySampler(utility, seed=0)
    return [
        chosen["x"] for chosen in sampler.bayes_action(create_study(sampler, xs, scores, direction))
    ]


@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_the_action_follows_the_direction_at_any_scale(direction, sign, scale):
    scores = sign * scale * np.sin(2 * np.pi * GRID)
    assert find_action(MinMax(), GRID, scores, direction) == pytest.approx([0.75, 0.25], abs=0.02)


def test_the_weight_buys_diversity():
    xs = np.linspace(0, 1, 21)
    peaks = np.exp(-(((xs - 0.2) / 0.1) ** 2)) + 0.9 * np.exp(-(((xs - 0.8) / 0.1) ** 2))
    assert find_action(TopK(2, weight=0), xs, peaks) == pytest.approx([0.2, 0.2], abs=0.02)
    assert find_action(TopK(2), xs, peaks) == pytest.approx([0.2, 0.8], abs=0.02)


@pytest.mark.parametrize("disaster", [-1e12, -np.inf])
def test_one_diverged_trial_does_not_hide_the_best(disaster):
    scores = np.append(-np.abs(GRID[:-1] - 0.25), disaster)
    assert find_action(KnowledgeGradient(), GRID, scores) == pytest.approx([0.25], abs=0.06)


@pytest.mark.parametrize("score", [0.0, 3.0, np.inf])
def test_equal_scores_still_give_proposals(score):
    study = create_study(HEntropySampler(seed=0, startup_trials=2), [0.0, 0.1], [score, score])
    assert study.ask(LINE).params["x"] > 0.1


def test_the_best_of_a_mixed_space_is_found():
    def loss(trial):
        rate = trial.suggest_float("rate", 1e-5, 1, log=True)
        depth = trial.suggest_int("depth", 2, 20, step=2)
        kind = trial.suggest_categorical("kind", ["a", None, "c"])
        trial.suggest_int("fixed", 7, 7)
        return abs(np.log10(rate) + 3) ** 2 + ((depth - 14) / 5) ** 2 + 2 * (kind is not None)

    sampler = HEntropySampler(KnowledgeGradient(), seed=0)
    study = optuna.create_study(sampler=sampler)
    study.optimize(loss, 30)
    rate = pytest.approx(1e-3, rel=0.3)
    assert sampler.bayes_action(study) == [{"rate": rate, "depth": 14, "kind": None, "fixed": 7}]


def test_a_batch_spreads_out_although_each_ask_has_a_new_sampler():
    study = create_study(None, [0.0, 0.5, 1.0], [0.0, 1.0, 0.2])
    batch = []
    for _ in range(3):
        study.sampler = HEntropySampler(KnowledgeGradient(), seed=0, startup_trials=3)
        batch.append(study.ask(LINE).params["x"])
    assert min(abs(a - b) for a, b in combinations(batch, 2)) > 0.03


@pytest.mark.parametrize("state", [TrialState.PRUNED, TrialState.FAIL])
def test_a_dropped_trial_counts_as_poor(state):
    sampler = HEntropySampler(KnowledgeGradient(), seed=0)
    study = create_study(sampler, [0.0, 0.3, 0.7, 1.0], [0.0, 1.0, 1.0, 0.0])
    (best,) = sampler.bayes_action(study)
    study.add_trial(optuna.create_trial(params=best, distributions=LINE, state=state))
    assert abs(sampler.bayes_action(study)[0]["x"] - best["x"]) > 0.1


def test_a_seed_gives_one_search():
    def tried(seed):
        study = optuna.create_study(sampler=HEntropySampler(seed=seed, startup_trials=3))
        study.optimize(lambda trial: np.sin(9 * trial.suggest_float("x", 0, 1)), 6)
        return [trial.params for trial in study.trials], study.sampler.bayes_action(study)

    assert tried(1) == tried(1) != tried(2)


def test_a_small_space_gives_each_configuration_once():
    space = {"on": CategoricalDistribution([True, False]), "depth": IntDistribution(1, 2, log=True)}
    sampler = HEntropySampler(TopK(k=6), seed=0, startup_trials=2)
    study = optuna.create_study(sampler=sampler)
    for score in range(5):
        study.tell(study.ask(space), score)
    chosen = sorted((params["on"], params["depth"]) for params in sampler.bayes_action(study))
    assert chosen == [(False, 1), (False, 2), (True, 1), (True, 2)]


def test_a_long_study_keeps_both_ends():
    xs = np.random.default_rng(0).random(2000)
    assert find_action(MinMax(), xs, np.sin(2 * np.pi * xs)) == pytest.approx(
        [0.75, 0.25], abs=0.02
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: TopK(k=0), "integer k from 1 to 32, not 0"),
        (lambda: TopK(k=33), "integer k from 1 to 32, not 33"),
        (lambda: TopK(weight=np.nan), "finite weight"),
        (lambda: TopK(threshold=0), "threshold above 0"),
        (lambda: HEntropySampler(MinMax), "must be TopK"),
        (lambda: HEntropySampler().bayes_action(optuna.create_study()), "Run some trials first"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(WalkfoldError, match=message):
        mistake()
