import numpy as np
import polars as pl
import pytest
from scipy.stats import ks_2samp

from support.stages import load_inputs, prepare_training
from support.tables import SETTINGS, learnable_table
from walkfold import WalkfoldError
from walkfold.evaluation.diagnostics import (
    Diagnostics,
    compute_diagnostics,
    compute_ks_distance,
    compute_permutation_importance,
)
from walkfold.models.ensemble import Candidate
from walkfold.training.cross_validation import cross_validate
from walkfold.training.fitting import SeedEnsemble

a, b, c = pl.col("a"), pl.col("b"), pl.col("c")
LINEAR = learnable_table().with_columns(y=2 * a + b)


def validate_model(table, model="ridge", params=None, **settings):
    inputs = load_inputs(table, **SETTINGS | {"models": model, "metric": "mse"} | settings)
    data, folds, plan = prepare_training(inputs)
    spec = plan.model_specs[model]
    candidate = Candidate(spec, spec.model_class.defaults | (params or {}))
    return data, folds, plan, cross_validate(data, folds, plan, [candidate])


def validate_least_squares(table, **settings):
    return validate_model(table, params={"penalty": 0.0, "winsor": 0.0}, **settings)


@pytest.mark.parametrize(
    "split", [{}, {"method": "combinatorial", "folds": 4}], ids=["forward", "combinatorial"]
)
def test_linear_term_importance_is_twice_its_variance(split):
    *arguments, validation = validate_least_squares(LINEAR, split=split)
    losses = compute_permutation_importance(*arguments, validation)
    assert list(losses) == ["a", "b", "c"]
    assert [loss.value for loss in losses.values()] == pytest.approx([8, 2, 0], rel=0.1, abs=1e-6)
    term = 2 * validation.out_of_fold.sample.features[:, 0]
    assert losses["a"].interval[0] < 2 * term.var() < losses["a"].interval[1]


def test_group_shares_one_permutation():
    # With independent permutations, the loss would be 6.
    duplicated = LINEAR.with_columns(c=a + 0.01 * c).with_columns(y=a + c)
    losses = compute_permutation_importance(
        *validate_least_squares(duplicated), {"twins": ["a", "c"], "rest": ["b"]}
    )
    assert losses["twins"].value == pytest.approx(8, rel=0.1)


def test_unknown_feature_is_rejected():
    with pytest.raises(WalkfoldError, match="'mine' has the unknown feature 'aa'"):
        compute_permutation_importance(*validate_least_squares(LINEAR), {"mine": ["aa"]})


def test_importance_ignores_holdout():
    late = pl.col("t") >= 320
    altered = LINEAR.with_columns(y=pl.when(late).then(c).otherwise("y"), a=a + 5 * late)
    assert compute_permutation_importance(
        *validate_least_squares(altered)
    ) == compute_permutation_importance(*validate_least_squares(LINEAR))


@pytest.mark.parametrize(("steps", "assets"), [(8000, 5), (120, 1000)], ids=["long", "wide"])
def test_importance_respects_max_rows(steps, assets, monkeypatch):
    fitted = validate_least_squares(learnable_table(steps, assets).with_columns(y=2 * a + b))
    sizes, predict = [], SeedEnsemble.predict_sample
    monkeypatch.setattr(
        SeedEnsemble,
        "predict_sample",
        lambda self, rows: sizes.append(len(rows)) or predict(self, rows),
    )
    loss = compute_permutation_importance(*fitted, {"a": ["a"]}, max_rows=4000)["a"]
    assert 3000 < sum(sizes) / 2 < 5500
    assert loss.value == pytest.approx(8, rel=0.1)
    assert 0 < loss.standard_error < 0.5


def test_sequence_model_importance_includes_lags():
    table = LINEAR.with_columns(y=b.shift(1).over("id"))
    fitted = validate_model(table, "esn", {"units": 50, "leak_rate": 1.0, "spectral_radius": 0.5})
    losses = compute_permutation_importance(*fitted, max_rows=600)
    assert losses["b"].interval[0] > 10 * max(losses["a"].value, losses["c"].value, 0.01)


def test_ks_distance_matches_scipy():
    rng = np.random.default_rng(0)
    before, after = rng.normal(size=300).round(1), rng.normal(0.4, 2, 200).round(1)
    assert compute_ks_distance(before, after) == pytest.approx(ks_2samp(before, after).statistic)


def test_drift_detects_shift_and_missing_values(tmp_path):
    late = pl.col("t") >= 320
    table = LINEAR.with_columns(b=b + 10 * late, c=pl.when(~late).then(c))
    compute_diagnostics(*validate_least_squares(table)).save(tmp_path)
    features = {feature.name: feature for feature in Diagnostics.load(tmp_path).features}
    assert features["a"].drift < 0.1
    assert features["b"].drift == features["c"].drift == 1
    assert features["c"].missing == (0, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "damaged"), ('{"version": 1}', "damaged"), ('{"version": 99}', "version 99")],
)
def test_corrupt_diagnostics_are_rejected(tmp_path, content, message):
    (tmp_path / "diagnostics.json").write_text(content)
    with pytest.raises(WalkfoldError, match=message):
        Diagnostics.load(tmp_path)
