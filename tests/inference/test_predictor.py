import zipfile
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.predictors import (
    ASSETS,
    FEATURES,
    generate_market,
    predict_ticks,
    select_test_rows,
    split_ticks,
    train_predictor,
)
from walkfold import Predictor, WalkfoldError
from walkfold.inference.online import AssetEncoder

ROWS = generate_market(440)
LATER = select_test_rows(ROWS)


@pytest.fixture
def predictor():
    return train_predictor(ROWS)


def test_ticks_give_the_models_predictions_for_features_computed_in_bulk(predictor):
    features = FEATURES.transform(ROWS).to_numpy(order="c")[-len(LATER) :]
    codes = np.tile(np.arange(3, dtype=np.int32), 40)
    expected = predictor.forecaster.predict(features, codes, LATER["time"].to_numpy())
    assert_array_equal(predict_ticks(predictor.copy(), LATER), expected)
    assert_array_equal(predictor.predict(LATER), expected)
    assert np.corrcoef(expected, LATER["label"])[0, 1] > 0.8


@pytest.mark.parametrize(
    "convert",
    [
        pl.DataFrame.to_pandas,
        lambda frame: {column.name: column.to_numpy() for column in frame},
        lambda frame: frame.select(reversed(frame.columns)).with_columns(note=pl.lit("text")),
        lambda frame: frame.to_pandas()[frame.columns[::-1]],
    ],
    ids=["pandas", "arrays", "reordered and extra columns", "reordered pandas"],
)
def test_columns_are_found_by_name_in_any_kind_of_frame(predictor, convert):
    assert_array_equal(predictor.copy().predict(convert(LATER)), predictor.predict(LATER))


def test_predictions_follow_the_input_row_order():
    predictor = train_predictor(ROWS, per_asset=True)
    order = np.lexsort((np.random.default_rng(0).random(len(LATER)), LATER["time"]))
    assert_array_equal(predictor.copy().predict(LATER[order]), predictor.predict(LATER)[order])


@pytest.mark.parametrize("per_asset", [False, True])
def test_assets_may_be_absent_or_new(per_asset):
    predictor = train_predictor(ROWS, per_asset=per_asset)
    first, second, third = split_ticks(LATER)[:3]
    whole = predictor.copy().predict(pl.concat([first, second, third]))
    new_asset = third[:1].with_columns(asset=pl.lit(99, pl.Int64))
    assert_array_equal(predictor.predict(first), whole[:3])
    assert_array_equal(predictor.predict(second[1:2]), whole[4:5])
    with_new_asset = predictor.predict(pl.concat([third, new_asset]))
    assert with_new_asset[1] == whole[7]
    assert np.isfinite(with_new_asset).all()


@pytest.mark.parametrize(("known", "requested"), [(ASSETS, [10, 4, 7]), (["c", "a", "b"], "bzc")])
def test_unseen_assets_have_the_code_minus_one(known, requested):
    codes = AssetEncoder(np.array(known))
    assert codes(np.array(list(requested))).tolist() == [2, -1, 0]
    assert codes(np.array(known)).tolist() == [0, 1, 2]


def test_two_members_see_the_same_features(predictor):
    half = replace(predictor.forecaster.parts[0], weight=0.5)
    ensemble = replace(predictor.forecaster, parts=(half, half))
    pair = Predictor(predictor.competition, FEATURES, ensemble, ASSETS)
    pair.observe(ROWS[: -len(LATER)])
    assert_allclose(predict_ticks(pair, LATER), predict_ticks(predictor, LATER), rtol=1e-15)


@pytest.mark.parametrize(
    "corrupt",
    [lambda tick: ROWS[:3], lambda tick: pl.concat([tick, tick[:1]]), lambda tick: tick.drop("x")],
    ids=["old step", "repeated asset", "missing column"],
)
def test_a_rejected_tick_changes_nothing(predictor, corrupt):
    expected = predictor.copy().predict(LATER)
    with pytest.raises(WalkfoldError):
        predictor.predict(corrupt(LATER[:3]))
    assert_array_equal(predictor.predict(LATER), expected)


def test_an_empty_tick_has_no_predictions(predictor):
    assert predictor.predict(LATER.clear()).shape == (0,)
    assert predictor.last_time == 399


def test_a_fresh_predictor_has_the_model_and_an_empty_state(predictor):
    fresh = predictor.fresh()
    assert fresh.last_time is None
    fresh.observe(ROWS[: -len(LATER)])
    assert_array_equal(fresh.predict(LATER), predictor.predict(LATER))


def test_a_saved_predictor_resumes_exactly_and_holds_no_pickle(predictor, tmp_path):
    predictor.observe(LATER[:30])
    predictor.save(tmp_path)
    assert_array_equal(Predictor.load(tmp_path).predict(LATER[30:]), predictor.predict(LATER[30:]))
    for path in tmp_path.iterdir():
        with zipfile.ZipFile(path) as archive:
            for name in {*archive.namelist()} - {"manifest.json"}:
                assert np.load(archive.open(name), allow_pickle=False).dtype != object


def test_a_directory_without_a_model_is_rejected(tmp_path):
    with pytest.raises(WalkfoldError, match="no stored model"):
        Predictor.load(tmp_path)
