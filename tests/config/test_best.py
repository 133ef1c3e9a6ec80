import pytest

import walkfold
from support.stages import list_identities, load_inputs
from support.tables import SETTINGS, learnable_table
from walkfold import WalkfoldError
from walkfold.config import best
from walkfold.config.loading import load_experiment
from walkfold.config.validation import dump_config_tables


def test_best_adds_installed_models_seeds_and_a_time_budget(monkeypatch):
    monkeypatch.setattr(best, "find_spec", lambda library: library == "xgboost")
    config = load_experiment(horizon=1, best=True)
    assert list(config.models) == ["lightgbm", "ridge", "ramps", "xgboost"]
    assert (config.search.trials, config.search.seconds) == (None, 900)
    assert (config.ensemble.seeds, config.ensemble.baselines) == (3, True)


def test_declared_settings_take_precedence():
    config = load_experiment(horizon=1, best=True, models="ridge", trials=2, ensemble={"seeds": 1})
    assert (list(config.models), config.search.seconds, len(config.seeds)) == (["ridge"], None, 1)
    assert load_experiment(horizon=1, best=True, time_budget="1m").search.seconds == 60
    with pytest.raises(WalkfoldError, match="but best is set"):
        load_experiment(horizon=1, best=True, quick=True)


def test_resolved_settings_repeat_the_same_run():
    inputs = load_inputs(learnable_table(), **SETTINGS, best=True)
    assert inputs.config.training.half_life == (0, 200, 50)
    repeated = load_inputs(learnable_table(), **dump_config_tables(inputs.config))
    assert list_identities(repeated)[0] == list_identities(inputs)[0]


def test_best_fits_every_member_with_three_seeds():
    predictor = walkfold.fit(learnable_table(), **SETTINGS, best=True, models="ridge")
    assert {member.seed for member in predictor.forecaster.iter_members()} == {0, 1, 2}
