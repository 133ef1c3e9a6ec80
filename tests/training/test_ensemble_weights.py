import numpy as np
import pytest

from support.stages import load_inputs, prepare_training
from support.tables import SETTINGS, learnable_table
from walkfold.metrics import METRICS, Scored
from walkfold.models.ensemble import Candidate
from walkfold.models.postprocess import Postprocess
from walkfold.training import cross_validation
from walkfold.training.ensemble_weights import cross_fit_weights, fit_weights

ROWS = 6000
JUDGING = (METRICS["mse"], 1, Postprocess())


def make_metric_input(target):
    return Scored(target, target, np.ones(ROWS), np.arange(ROWS) // 3)


def test_equally_good_models_share_the_weight_and_a_bad_one_gets_none():
    truth, *errors = np.random.default_rng(0).normal(size=(5, ROWS))
    predictions = [truth + error for error in errors[:3]] + [5 * errors[3]]
    weights = fit_weights(make_metric_input(truth), predictions, *JUDGING)
    assert weights == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0], abs=0.05)


def test_a_blocks_weights_do_not_depend_on_its_own_labels():
    truth, *errors = np.random.default_rng(0).normal(size=(3, ROWS))
    predictions, block = [truth + error for error in errors], np.arange(ROWS) // 2000
    bent = np.where(block == 1, predictions[0], truth)
    before, after = (
        cross_fit_weights(make_metric_input(y), predictions, block, *JUDGING) for y in (truth, bent)
    )
    np.testing.assert_array_equal(before[1], after[1])
    assert after[0, 0] > before[0, 0]


def test_concurrent_and_sequential_fold_fits_are_equal(monkeypatch):
    inputs = load_inputs(learnable_table(), **SETTINGS)
    data, folds, plan = prepare_training(inputs)
    candidates = [Candidate(each, each.model_class.defaults) for each in plan.model_specs.values()]
    abreast = cross_validation.cross_validate(data, folds, plan, candidates).out_of_fold.prediction
    monkeypatch.setattr(cross_validation, "SMALL_FIT_VALUE_COUNT", 0)
    assert (
        cross_validation.cross_validate(data, folds, plan, candidates).out_of_fold.prediction
        == abreast
    ).all()
