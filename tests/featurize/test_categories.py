"""Categorical features, from frames and files to ticks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import walkfold
from support.shortcuts import without_report  # noqa: F401
from walkfold import FeatureSet, WalkfoldError, col, table_col
from walkfold.evaluation.diagnostics import Diagnostics, compute_total_variation
from walkfold.experiment import describe_column_roles, load_inputs, prepare_training

EFFECTS = np.array([0, 5, 0, -2])
LABELS = np.array(["0", "promotion", "holiday", None], object)
LABEL_TABLE = {"columns": ["y"], "delay": 1}
KEYS = {"time": "day", "asset": "store"}
SETTINGS = KEYS | {"target": "y", "horizon": 1, "metric": "r2", "trials": 0, "models": "ridge"}


def make_frame(days=150, stores=4, seed=0):
    rng = np.random.default_rng(seed)
    day, store = np.divmod(np.arange(days * stores), stores)
    codes, x = rng.integers(4, size=len(day)), rng.normal(size=len(day))
    y = EFFECTS[codes] + rng.normal(0, 0.1, len(day))
    return pd.DataFrame({"day": day, "store": store, "x": x, "event": LABELS[codes], "y": y})


def compute_holdout_r2(frame, source=None, **settings):
    """Fit up to day 119, and predict the later rows of `frame`."""
    predictor = walkfold.fit(frame if source is None else source, until=119, **SETTINGS | settings)
    later = frame[frame.day > 119]
    return 1 - np.mean((predictor.predict(later) - later.y) ** 2) / later.y.var()


def test_a_category_column_drives_a_run_and_its_blend_and_selection(tmp_path):
    frame = make_frame().astype({"event": "category"})
    settings = SETTINGS | {"until": 139, "categorical": "event"}
    trees = walkfold.run(
        frame,
        tmp_path / "trees",
        **settings | {"models": {"lightgbm": {"params": {"learning_rate": 0.3}}}},
    )
    linear = walkfold.run(frame, tmp_path / "linear", **settings)
    assert min(run.metrics["holdout"]["score"] for run in (trees, linear)) > 0.99
    assert linear.experiment.categorical == ()  # The stored features carry the declaration.
    top = Diagnostics.load(trees.folder).features[0]
    assert top.name == "event"
    assert top.drift < 0.2
    assert walkfold.select_features(linear).drop == ["x"]
    later = frame[frame.day > 139]
    blended = walkfold.blend_runs(trees, linear, out=tmp_path / "blend").predictor()
    assert_allclose(blended.predict(later), later.y, atol=0.5)


@pytest.mark.parametrize("kind", ["declared", "pandas dtype", "large codes", "only text"])
def test_codes_and_text_are_categories(kind):
    frame = make_frame()
    codes = frame.event.map({"0": 1, "promotion": 2, "holiday": 3})
    frame, settings = {
        "declared": (frame.assign(event=codes), {"categorical": "ev*"}),
        "pandas dtype": (frame.assign(event=codes.fillna(4).astype(int).astype("category")), {}),
        "large codes": (frame.assign(event=codes + 10**12), {"categorical": ["event"]}),
        "only text": (frame.drop(columns="x"), {}),
    }[kind]
    assert compute_holdout_r2(frame, **settings) > 0.99


def test_text_in_the_asset_file_is_a_feature_and_a_group(tmp_path):
    frame = make_frame().drop(columns="event")
    frame["y"] = np.array([1, 7, 1, 3])[frame.store] + frame.x * 0.1
    frame.to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "stores.csv").write_text("store,kind,name\n0,a,p\n1,b,q\n2,a,r\n3,,s\n")
    settings = {"data": {"train": "train.csv", "assets": "stores.csv"}}
    assert compute_holdout_r2(frame, tmp_path, **settings) > 0.99
    features = {"size": col("x").cs_count(by="kind"), "is_b": col("kind") == "b"}
    inputs = load_inputs(tmp_path, features=features, columns="*", **SETTINGS | settings)
    assert inputs[3].names == ["size", "is_b", "x", "kind"]
    expected = [[2, 0], [1, 1], [2, 0], [1, np.nan]]
    assert_array_equal(inputs[3].transform(frame[:4])[["size", "is_b"]], expected)
    with pytest.raises(WalkfoldError, match="'kind' in the asset file holds text"):
        load_inputs(tmp_path, features={"twice": 2 * col("kind")}, **SETTINGS | settings)


def test_text_in_a_side_table_is_a_feature_and_a_group():
    frame = make_frame()
    tables, event = {"events": frame[["day", "store", "event"]]}, table_col("events", "event")
    expressions = {
        "event": event,
        "previous": event.shift(1),
        "was_holiday": event.shift(1) == "holiday",
        "is_holiday": event.categorical() == "holiday",
        "is_missing": event.is_null(),
        "size": col("x").cs_count(by=event),
    }
    rows = frame.drop(columns="event")
    features = load_inputs(rows, tables=tables, features=expressions, **SETTINGS)[3]
    assert features.categorical_names == {"event", "previous"}
    values = features.transform(rows, tables)
    assert_array_equal(values.event.factorize()[0], frame.event.factorize()[0])
    assert_array_equal(values.previous[4:], values.event[:-4])
    assert_array_equal(values.is_holiday == 1, frame.event == "holiday")
    assert_array_equal(values.was_holiday[4:], values.is_holiday[:-4])
    assert_array_equal(values.is_missing, frame.event.isna())
    sizes = frame.groupby(["day", "event"], dropna=False).x.transform("size")
    assert_array_equal(values["size"], sizes)


def test_ids_depend_on_neither_other_rows_nor_the_frame_library():
    features, frame = load_inputs(make_frame(), **SETTINGS)[3], make_frame(days=2600)
    expected = features.transform(frame).event.to_numpy()
    assert len(np.unique(expected)) == 4
    polars_frame = pl.from_pandas(frame)
    for rows in (
        frame.astype({"event": "category"}),
        frame.assign(event=frame.event.astype(object).replace({"0": 0})),
        polars_frame,
        polars_frame.cast({"event": pl.Categorical}),
    ):
        assert_array_equal(features.transform(rows)["event"], expected)
        assert_array_equal(features.transform(rows[40:60])["event"], expected[40:60])
    is_zero = frame.event == "0"
    assert_array_equal(features.transform(frame[is_zero].assign(event=0)).event, expected[is_zero])


def test_ten_thousand_labels_and_large_codes_keep_distinct_ids():
    numbers = np.arange(10_000)
    rows = {"t": numbers, "text": np.char.add("item", numbers.astype(str)), "code": numbers + 2**40}
    features = FeatureSet({name: col(name).categorical() for name in ("text", "code")}, "t")
    assert [len(np.unique(ids)) for ids in features.transform(rows).values()] == [10_000] * 2


def test_identifiers_and_constant_text_are_excluded_and_reported():
    frame = make_frame().assign(note=lambda rows: "n" + rows.index.astype(str), currency="EUR")
    inputs = load_inputs(frame, **SETTINGS)
    assert inputs[3].names == ["x", "event"]
    free_text, constant = describe_column_roles(*inputs)
    assert "over 100,000 distinct values" in free_text
    assert free_text.endswith("'note'.")
    assert constant.endswith("(constant text): 'currency'.")
    assert load_inputs(frame, columns="note", **SETTINGS)[3].categorical_names == {"note"}


def test_a_linear_model_learns_the_levels_of_many_assets_from_the_keys():
    frame = make_frame(stores=70)[["day", "store"]]
    frame["y"] = np.random.default_rng(0).normal(size=70)[frame.store]
    assert compute_holdout_r2(frame) > 0.95


def test_ticks_equal_bulk_and_a_refit_learns_a_new_category():
    frame = make_frame()
    frame["item"] = [f"item{n}" for n in np.random.default_rng(1).integers(90, size=len(frame))]
    is_new = (frame.day > 99) & (frame.store == 0)
    frame.loc[is_new, ["event", "y"]] = "strike", 20
    target = {"column": "y", "revealed_in": "labels"}
    settings = SETTINGS | {"target": target, "data": {"tables": {"labels": LABEL_TABLE}}}
    predictor = walkfold.fit(frame, until=99, refit={"every": 10, "min_rows": 30}, **settings)
    later = frame[frame.day > 99]
    bulk, ticks = predictor.fresh().predict(later), []
    for day, rows in later.groupby("day"):
        labels = frame[frame.day == day - 1][["day", "store", "y"]].assign(known_at=day)
        ticks.append(predictor.predict(rows, {"labels": labels}))
    assert_array_equal(np.concatenate(ticks)[:40], bulk[:40])
    assert_allclose(bulk[later.store == 0], 0.75, atol=0.7)
    assert ticks[-1][0] > 10


def test_noise_categories_do_not_raise_the_holdout_under_overlapping_labels():
    frame, rng = make_frame(days=400), np.random.default_rng(3)
    frame["y"] = np.convolve(rng.normal(size=409), np.ones(10), "valid")[frame.day]
    frame["batch"] = "batch" + (frame.day // 3).astype(str)
    config, dataset, _, features = load_inputs(frame, **SETTINGS | {"horizon": 10})
    data, folds, plan = prepare_training(config, dataset, features)
    spec, train = plan.model_specs["ridge"], data.select_trainable_rows(folds.holdout.train)
    member = spec.fit(spec.prepare(train), {}, 0)
    assert member.predict_sample(train).std() < 0.15 * train.target.std()
    leaky = replace(train, panel=replace(train.panel, label_times=None))
    assert spec.fit(spec.prepare(leaky), {}, 0).predict_sample(train).std() > train.target.std() / 2


def test_drift_does_not_depend_on_the_order_of_ids():
    first, second = np.array([1, 1, 3, np.nan]), np.array([2, 2, 4, np.nan])
    assert compute_total_variation(first, second) == 0.75


def test_a_text_copy_of_a_class_label_is_a_leak():
    frame = make_frame()
    frame["y"] = np.random.default_rng(0).integers(3, size=len(frame))
    frame["grade"] = np.array(["mid", "low", "high"])[frame.y]
    settings = SETTINGS | {"target": {"column": "y", "classes": 3}, "metric": "log_loss"}
    with pytest.raises(WalkfoldError, match="'grade' all but equals the label"):
        walkfold.fit(frame, **settings)


def test_init_writes_the_text_columns_and_check_accepts_them(tmp_path):
    frame = make_frame()
    frame["holiday"] = frame.event.where(frame.event == "holiday")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    scaffold = walkfold.init_experiment(
        tmp_path / "project", tmp_path / "rows.csv", label="y", **KEYS
    )
    assert load_inputs(scaffold.experiment)[3].categorical_names == {"event", "holiday"}
    assert walkfold.check(scaffold.experiment).ok
