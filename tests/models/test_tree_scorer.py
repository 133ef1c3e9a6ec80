"""The compiled scorer against the libraries' own predictions."""

from unittest.mock import patch

import lightgbm
import numpy as np
import pytest
import xgboost
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from support.panels import save_and_load
from walkfold.core.training_set import Panel
from walkfold.models import MODELS, Task
from walkfold.models.trees import scorer
from walkfold.models.trees.forest import BY_ASSET, Forest, read_lightgbm, read_xgboost
from walkfold_features import WalkfoldError

ASSET_COLUMN = 5


def make_rows(count, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(count, ASSET_COLUMN + 1)).astype(np.float32)
    matrix[:, 2] = matrix[:, 2].round()
    matrix[:, ASSET_COLUMN] = rng.integers(40, size=count)
    matrix[:, :2][rng.random((count, 2)) < 0.2] = np.nan
    imputed = np.nan_to_num(matrix, nan=0.7)
    target = (
        imputed[:, :ASSET_COLUMN].sum(axis=1)
        + np.sin(imputed[:, ASSET_COLUMN])
        + 2 * np.isnan(matrix[:, 0])
    )
    return matrix, target


def make_edge_case_rows(forest):
    """Values on, just below and just above thresholds, missing ones, and unknown assets."""
    matrix, rng = make_rows(600, seed=1)[0], np.random.default_rng(2)
    for column in range(ASSET_COLUMN):
        edges = forest.value[forest.feature == column]
        if len(edges := edges[np.abs(edges) < 1e9]):
            thresholds = rng.choice(edges, 100)
            matrix[:300, column] = np.hstack(
                [thresholds, np.nextafter(thresholds, 9), np.nextafter(thresholds, -9)]
            )
    matrix[rng.random(matrix.shape) < 0.1] = np.nan
    matrix[::50, ASSET_COLUMN] = 5000
    return matrix


def score_forest(forest, matrix, outputs=1):
    forest_scorer = scorer.ForestScorer(forest, np.arange(forest.tree_count) % outputs, outputs)
    return forest_scorer(
        matrix[:, :ASSET_COLUMN], np.nan_to_num(matrix[:, ASSET_COLUMN], nan=-1).astype(np.int32)
    )


@pytest.fixture(params=["masks", "traversal"])
def scoring_method(request, monkeypatch):
    def should_use_masks(forest):
        return request.param == "masks" and forest.leaves_below.max() <= 64

    monkeypatch.setattr(scorer, "is_mask_scoring_faster", should_use_masks)


def train_lightgbm(leaves, classes=0, rounds=37):
    matrix, target = make_rows(3000, seed=0)
    params = {"num_leaves": leaves, "min_data_in_leaf": 2, "min_data_per_group": 5}
    if classes:
        target = target.round() % classes
        params |= {"objective": "multiclass", "num_class": classes}
    data = lightgbm.Dataset(matrix, target, categorical_feature=[ASSET_COLUMN])
    return lightgbm.train(params | {"verbosity": -1, "num_threads": 1}, data, rounds)


@pytest.mark.parametrize(("leaves", "classes"), [(2, 0), (8, 3), (16, 0), (64, 0), (300, 0)])
def test_scores_match_lightgbm(scoring_method, leaves, classes):
    booster = train_lightgbm(leaves, classes)
    forest = read_lightgbm(booster.model_to_string())
    assert forest.leaves_below.max() == leaves
    assert leaves == 2 or (forest.feature == BY_ASSET).any()
    matrix = make_edge_case_rows(forest)
    expected = booster.predict(matrix, raw_score=True, num_threads=1).reshape(len(matrix), -1)
    assert_allclose(score_forest(forest, matrix, classes or 1), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": 4},
        {"max_depth": 10},
        {"max_depth": 6, "max_cat_to_onehot": 100, "gamma": 1.0},
        {"max_depth": 3, "objective": "multi:softprob", "num_class": 3},
    ],
    ids=str,
)
def test_scores_match_xgboost(scoring_method, params):
    def make_dmatrix(matrix, target=None):
        margin = np.zeros((len(matrix), outputs))
        types = {"feature_types": ["q"] * ASSET_COLUMN + ["c"], "enable_categorical": True}
        return xgboost.DMatrix(matrix, target, base_margin=margin, nthread=1, **types)

    outputs = params.get("num_class", 1)
    matrix, target = make_rows(3000, seed=0)
    train = make_dmatrix(matrix, target.round() % outputs if outputs > 1 else target)
    booster = xgboost.train(params | {"nthread": 1}, train, 21)
    forest = read_xgboost(booster.save_raw("json"))
    assert (forest.feature == BY_ASSET).any()
    matrix = make_edge_case_rows(forest)
    expected = booster.predict(make_dmatrix(matrix), output_margin=True).reshape(len(matrix), -1)
    assert_allclose(score_forest(forest, matrix, outputs), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "xgboost without the asset"])
def test_splits_on_categorical_columns_match_the_library(scoring_method, library, tmp_path):
    matrix, target = make_rows(3000, seed=0)
    matrix[:, 3:5] = np.random.default_rng(1).integers([3, 70], size=(3000, 2))
    target += 3 * np.sin(5 * matrix[:, 3]) + 3 * np.sin(5 * matrix[:, 4])
    rows = matrix[:600].copy()
    for offset, code in enumerate([np.nan, 5000]):
        rows[offset::7, 3] = rows[offset::5, 4] = rows[offset::11, ASSET_COLUMN] = code
    if library == "lightgbm":
        data = lightgbm.Dataset(matrix, target, categorical_feature=[3, 4, ASSET_COLUMN])
        params = {"min_data_per_group": 5, "verbosity": -1, "num_threads": 1}
        booster = lightgbm.train(params, data, 20)
        forest, expected = read_lightgbm(booster.model_to_string()), booster.predict(rows)
    else:
        has_asset = library == "xgboost"
        types = [*"qqqcc", *"c" * has_asset]
        options = {"feature_types": types, "enable_categorical": True, "nthread": 1}
        data = xgboost.DMatrix(matrix[:, : len(types)], target, **options)
        booster = xgboost.train({"nthread": 1, "base_score": 0}, data, 20)
        forest = read_xgboost(booster.save_raw("json"), has_asset)
        expected = booster.predict(xgboost.DMatrix(rows[:, : len(types)], **options))
    forest = Forest.from_stored(save_and_load(forest.to_stored(), tmp_path))
    assert forest.categorical_columns.tolist() == [3, 4]
    assert_allclose(score_forest(forest, rows)[:, 0], expected, rtol=0, atol=1e-5)


def predict_with_lightgbm(booster, matrix, _):
    return booster.predict(matrix, num_threads=1)


def predict_with_xgboost(booster, matrix, base):
    return booster.inplace_predict(matrix, base_margin=np.tile(base, (len(matrix), 1)))


LIBRARIES = {
    "lightgbm": (lightgbm.Booster, "model_to_string", predict_with_lightgbm),
    "xgboost": (xgboost.Booster, "save_raw", predict_with_xgboost),
}
EDGE_VALUES = np.array([0, -0.0, 1e-35, -1e-35, 1e-36, -1e-36, 3e38, -3e38, np.nan], np.float32)


@pytest.mark.parametrize("name", LIBRARIES)
@given(
    seed=st.integers(0, 999),
    task=st.sampled_from([Task(), Task("l1"), Task("log", 2), Task("log", 4)]),
    scale=st.sampled_from([1, 1e-34, 1e-8, 1e30]),
    edge_fraction=st.sampled_from([0, 0.05, 0.6]),
    assets=st.sampled_from([1, 3, 70]),
    use_masks=st.booleans(),
)
def test_a_fitted_model_predicts_as_its_library_does(
    name, seed, task, scale, edge_fraction, assets, use_masks
):
    """Covers link functions and base scores, on zeros, NaNs and float32 extremes."""
    (booster_class, save_method, predict), rng = LIBRARIES[name], np.random.default_rng(seed)

    def make_features(fraction):
        clean = (scale * rng.normal(size=(400, 3)).round(seed % 3)).astype(np.float32)
        return np.where(
            rng.random(clean.shape) < fraction, rng.choice(EDGE_VALUES, clean.shape), clean
        )

    features, asset = make_features(edge_fraction), rng.integers(assets, size=400, dtype=np.int32)
    signal = (features[:, 0] < 0) + 2.0 * np.isnan(features[:, 1]) + asset % 3
    target = signal + (rng.random(400) < 0.3)
    target = target % task.classes if task.classes else target
    train = Panel(tuple("abc"), features, np.arange(400), asset, target, rng.uniform(1, 2, 400))
    model, save = MODELS[name](task), getattr(booster_class, save_method)
    features, asset = make_features(0.3), rng.integers(-1, assets + 2, size=400, dtype=np.int32)
    with (
        patch.object(booster_class, save_method, autospec=True, side_effect=save) as saved,
        patch.object(scorer, "is_mask_scoring_faster", return_value=use_masks),
    ):
        prepared = model.prepare(train.sample(np.arange(400)))
        fitted = model.fit(prepared, {"trees": 6, "learning_rate": 0.3, "leaf_share": 0}, seed)
        actual = fitted.predict(features, asset)
    matrix = np.column_stack([features, np.where(asset < 0, np.nan, asset)]).astype(np.float32)
    base = (fitted.base - prepared.mean) / prepared.scale
    expected = prepared.mean + prepared.scale * predict(saved.call_args[0][0], matrix, base)
    assert_allclose(actual[:, 1] if task.classes == 2 else actual, expected, rtol=0, atol=1e-5)


def test_a_forest_without_a_split_gives_its_constant(scoring_method):
    matrix = np.zeros((50, ASSET_COLUMN + 1), np.float32)
    booster = lightgbm.train({"verbosity": -1}, lightgbm.Dataset(matrix, np.full(50, 2.5)), 3)
    assert_array_equal(score_forest(read_lightgbm(booster.model_to_string()), matrix), 2.5)


def test_storing_is_exact_and_takes_under_eight_bytes_per_leaf(tmp_path):
    forest = read_lightgbm(train_lightgbm(16, rounds=300).model_to_string())
    loaded = Forest.from_stored(save_and_load(forest.to_stored(), tmp_path))
    matrix = make_edge_case_rows(forest)
    assert_array_equal(score_forest(loaded, matrix), score_forest(forest, matrix))
    assert (tmp_path / "model.zip").stat().st_size < 8 * 16 * 300


def test_too_few_columns_are_rejected():
    forest = read_lightgbm(train_lightgbm(8).model_to_string())
    with pytest.raises(WalkfoldError, match="need 5 features"):
        scorer.ForestScorer(forest, np.zeros(37, int), 1)(np.zeros((3, 2)), np.zeros(3))
