from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.panels import make_panel, replace_features, split_panel
from walkfold import WalkfoldError
from walkfold.core.training_set import Panel, TrainingSet
from walkfold.models import MODELS, Task
from walkfold.models.trees.forest import BY_ASSET, LEAF

for_each_library = pytest.mark.parametrize("name", ["lightgbm", "xgboost"])


def fit_model(name, train, task=Task(), **params):  # noqa: B008
    model = MODELS[name](task)
    model.check(params)
    return model.fit(model.prepare(train), params, 0)


@for_each_library
def test_one_categorical_split_separates_interleaved_assets(name):
    train, _ = split_panel(make_panel(steps=1500))
    panel = replace(train.panel, asset=(np.arange(len(train.panel.time)) % 12).astype(np.int32))
    train = TrainingSet(panel, train.rows, panel.asset[train.rows] % 2.0, train.weight)
    column_fraction_param = {"lightgbm": "feature_fraction", "xgboost": "colsample_bytree"}[name]
    exact = {
        "trees": 1,
        "learning_rate": 1,
        "l2_share": 0,
        "leaf_share": 0,
        column_fraction_param: 1,
    }
    fitted = fit_model(name, train, **exact)
    assert fitted.forest.feature[0] == BY_ASSET
    assert_allclose(fitted.predict_sample(train), train.target, atol=0.02)
    assert BY_ASSET not in fit_model(name, train, use_asset=False).forest.feature


def test_many_assets_do_not_mask_a_weak_signal():
    panel, rng = make_panel(steps=5000), np.random.default_rng(1)
    signal = 0.07 * np.nan_to_num(panel.features[:, 0])
    asset, noise = rng.integers(200, size=len(signal), dtype=np.int32), rng.normal(size=len(signal))
    train, valid = split_panel(replace(panel, asset=asset, target=signal + noise))
    predictions = fit_model("lightgbm", train, trees=30, feature_fraction=1).predict_sample(valid)
    assert np.corrcoef(predictions, signal[valid.rows])[0, 1] > 0.75


@for_each_library
def test_l1_loss_predicts_the_median(name):
    train, valid = split_panel(make_panel())
    skewed = replace(train, target=np.random.default_rng(0).lognormal(0, 1.5, len(train)))
    assert fit_model(name, skewed, Task("l1")).predict_sample(valid).mean() == pytest.approx(
        1, abs=0.3
    )
    assert fit_model(name, skewed, Task("l2")).predict_sample(valid).mean() > 2


@for_each_library
def test_leaf_size_and_penalty_scale_with_the_row_count(name):
    train, valid = split_panel(make_panel())
    params = {"leaf_share": 0.1, "l2_share": 0.5, "use_asset": False}
    baseline = fit_model(name, train, **params).predict_sample(valid)
    repeated = train[np.arange(len(train)).repeat(8)]
    assert (
        np.std(fit_model(name, repeated, **params).predict_sample(valid) - baseline)
        < 0.1 * baseline.std()
    )


@for_each_library
def test_trials_share_one_binning(name, monkeypatch):
    model, calls = MODELS[name](Task()), []
    bin_dataset = model.bin_dataset
    monkeypatch.setattr(
        model, "bin_dataset", lambda *arguments: calls.append(arguments) or bin_dataset(*arguments)
    )
    train, valid = split_panel(make_panel())
    prepared = model.prepare(train)
    for share in (0.2, 0.001):
        shared = model.fit(prepared, {"leaf_share": share}, 0).predict_sample(valid)
        assert_array_equal(shared, fit_model(name, train, leaf_share=share).predict_sample(valid))
    assert len(calls) == 1


def test_the_path_counts_rounds_that_grow_no_tree():
    train, valid = split_panel(make_panel())
    features = np.zeros_like(train.panel.features)
    features[:, 0] = train.panel.features[:, 0]
    train, valid = replace_features(train, features), replace_features(valid, features)
    model, params = MODELS["lightgbm"](Task()), {"trees": 30, "use_asset": False}
    prepared = model.prepare(train)
    assert model.fit(prepared, params, 0).forest.tree_count < 30
    for changes, predictions in model.path(prepared, params, 0, valid):
        expected = model.fit(prepared, params | changes, 0).predict_sample(valid)
        assert_allclose(predictions, expected, atol=1e-15)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("lightgbm", {"boosting": "goss", "learning_rate": 0.5}),
        ("lightgbm", {"bagging_fraction": 0.5, "extra_trees": True}),
        ("xgboost", {"subsample": 0.5}),
    ],
    ids=str,
)
def test_sampling_rows_does_not_depend_on_threads(name, params):
    train, valid = split_panel(make_panel(steps=5000))
    one, four = (fit_model(name, train, Task(threads=n), trees=8, **params) for n in (1, 4))
    assert_array_equal(one.predict_sample(valid), four.predict_sample(valid))


def test_native_parameters_reach_the_library():
    train, _ = split_panel(make_panel())
    assert len(fit_model("lightgbm", train, max_depth=1).forest.splits_by_level) == 1
    assert (fit_model("lightgbm", train, min_child_samples=500).forest.feature == LEAF).all()
    assert (fit_model("xgboost", train, gamma=1e9, device="cpu").forest.feature == LEAF).all()


@for_each_library
def test_monotone_constraints_take_one_entry_per_feature(name):
    train, _ = split_panel(make_panel())
    fitted = fit_model(name, train, monotone_constraints=[-1, 0, 0, 0])
    grid = np.linspace(-2, 2, 50)[:, None] * [1, 0, 0, 0]
    assert np.diff(fitted.predict(grid, np.zeros(50, np.int32))).max() <= 0


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("lightgbm", {"n_estimators": 5}, "is named 'trees'"),
        ("lightgbm", {"colsample_bytree": 0.5}, "is named 'feature_fraction'"),
        ("lightgbm", {"linear_tree": True}, "cannot be set"),
        ("lightgbm", {"ignore_column": 1}, "cannot be set"),
        ("lightgbm", {"boosting": "dart"}, r"one of \['gbdt', 'goss'\]"),
        ("lightgbm", {"trees": 2.5}, "an integer"),
        ("lightgbm", {"lambda_l1": -1}, "failed to train.*lambda_l1"),
        ("xgboost", {"eta": 0.1}, "is named 'learning_rate'"),
        ("xgboost", {"device": "abacus"}, "failed to train.*device"),
    ],
    ids=str,
)
def test_bad_parameters_are_rejected(name, params, message):
    with pytest.raises(WalkfoldError, match=message):
        fit_model(name, split_panel(make_panel())[0], **params)


def assign_classes(train, priors):
    """Assign classes with frequencies `priors`, ordered by the first feature."""
    values = np.nan_to_num(train.features[:, 0])
    return replace(train, target=np.quantile(values, np.cumsum(priors)[:-1]).searchsorted(values))


@for_each_library
def test_a_rare_class_is_learned(name):
    train = assign_classes(split_panel(make_panel(steps=3000))[0], [0.998, 0.002])
    probability = fit_model(name, train, Task("log", 2), trees=30).predict_sample(train)[:, 1]
    assert probability[train.target == 1].mean() > 5 * probability[train.target == 0].mean()


@for_each_library
@pytest.mark.parametrize("priors", [(0.9, 0.1), (1 / 3, 1 / 3, 1 / 3)], ids=str)
def test_the_classification_penalty_scales_with_the_row_count(name, priors):
    train = assign_classes(split_panel(make_panel(steps=6000))[0], priors)
    # Mostly noise, as labels are, so that each leaf's curvature is near the average one.
    rng = np.random.default_rng(0)
    is_noise = rng.random(len(train)) < 0.9
    train = replace(train, target=np.where(is_noise, rng.permutation(train.target), train.target))
    column_fraction_param = {"lightgbm": "feature_fraction", "xgboost": "colsample_bytree"}[name]
    stump = {
        "trees": 1,
        "max_depth": 1,
        "leaf_share": 0,
        "learning_rate": 0.1,
        column_fraction_param: 1,
    }

    def compute_leaf_difference(l2_share):
        forest = fit_model(name, train, Task("log", len(priors)), l2_share=l2_share, **stump).forest
        left, right = forest.value[forest.tree_count : forest.tree_count + 2]
        return abs(left - right)

    # A leaf with a share s of the rows keeps s / (s + l2_share) of its value.
    sides = np.array([priors[0], 1 - priors[0]])
    expected = (1 / (sides + 1)).sum() / (1 / sides).sum()
    assert compute_leaf_difference(1) / compute_leaf_difference(0) == pytest.approx(
        expected, rel=0.1
    )


@pytest.mark.parametrize("rows_for_bins", [500, 30_000])
def test_screened_features_are_excluded_from_binning(rows_for_bins, monkeypatch):
    monkeypatch.setattr("walkfold.models.trees.lightgbm.BINNING_ROWS", rows_for_bins)
    train, _ = split_panel(make_panel())
    train = replace(train, target=np.nan_to_num(train.features[:, 2]).astype(float))
    forest = fit_model("lightgbm", train, screen=0.5, trees=20, feature_fraction=0.25).forest
    assert set(forest.feature) == {2, LEAF}
    assert forest.tree_count == 20  # No round drew only columns that it could not use.


@pytest.mark.parametrize("noise", [0.1, 1.5])
def test_screening_keeps_a_feature_that_only_flips_the_sign_of_others(noise):
    rng, rows = np.random.default_rng(0), np.arange(30_000)
    f = rng.standard_normal((12, len(rows)), np.float32)
    signal = np.sin(3 * np.hypot(f[0], f[1])) * np.sign(f[2]) + np.cos(2 * f[3] * f[4])
    target, keys = signal + rng.normal(0, noise, len(rows)), (rows, 0 * rows.astype(np.int32))
    panel = Panel(tuple("abcdefghijkl"), f.T.copy(), *keys, target, np.ones(len(rows)))
    deep = MODELS["lightgbm"].starting_points[1] | {"trees": 60, "screen": 0.45}
    predictions = fit_model("lightgbm", panel.sample(rows), **deep).predict_sample(
        panel.sample(rows)
    )
    assert np.corrcoef(predictions, signal)[0, 1] > 0.8


def test_bins_can_be_set_for_each_feature():
    train, _ = split_panel(make_panel())
    forest = fit_model("lightgbm", train, max_bin_by_feature=[4, 63, 63, 63]).forest
    assert 0 < len(set(forest.value[forest.feature == 0])) <= 3
