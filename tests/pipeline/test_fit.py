"""`walkfold.fit`, and the quick settings that it shares with `walkfold.run`."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import walkfold
from support.shortcuts import without_report  # noqa: F401
from support.stages import load_inputs, prepare_training
from support.tables import SETTINGS, learnable_table
from walkfold import WalkfoldError, col, table_col

table = learnable_table(steps=440).with_columns(price=100 + pl.col("c"))
earlier, later = table.filter(pl.col("t") < 400), table.filter(pl.col("t") >= 400)
WEATHER = pl.DataFrame({"t": range(400), "rain": np.random.default_rng(1).normal(size=400)})
WITH_MEMORY = {"a": col("a"), "b": col("b"), "usual": col("a").rolling_mean(9)}
UNTUNED = SETTINGS | {"trials": 0, "models": "lightgbm", "features": WITH_MEMORY}
NEXT_PRICE = {"formula": "forward_return", "of": "price", "horizon": 1}
QUICK = SETTINGS | {"trials": None, "quick": True, "features": WITH_MEMORY}

CASES = {
    "tuned": (earlier, SETTINGS | {"trials": 2, "features": WITH_MEMORY}),
    "pandas": (earlier.to_pandas(), UNTUNED),
    "messy": (pl.concat([earlier, earlier[:9]]).sample(fraction=1, shuffle=True, seed=0), UNTUNED),
    "until": (table, UNTUNED | {"until": 399}),
    "windows": (earlier, UNTUNED | {"models": {"esn": {"params": {"units": 8}}}}),
    "refit": (earlier, UNTUNED | {"models": "ridge", "refit": {"every": 10}, "target": NEXT_PRICE}),
    "classes": (earlier, QUICK | {"target": {"column": "y", "horizon": 2, "bins": [-1, 1]}}),
}


@pytest.mark.parametrize("case", CASES)
def test_fit_gives_the_model_of_a_run(case, tmp_path):
    frame, settings = CASES[case]
    expected = walkfold.run(frame, tmp_path, **settings).predictor().predict(later)
    assert np.std(expected, axis=0).all()
    assert_array_equal(walkfold.fit(frame, **settings).predict(later), expected)


def test_fit_takes_side_tables(tmp_path):
    features = WITH_MEMORY | {"wet": table_col("weather", "rain", by=()).rolling_mean(3) * col("a")}
    settings = UNTUNED | {"models": "ridge", "features": features, "tables": {"weather": WEATHER}}
    expected = walkfold.run(earlier, tmp_path, **settings).predictor().predict(later)
    assert_array_equal(walkfold.fit(earlier, **settings).predict(later), expected)


def test_cached_features_give_the_same_stream_state(tmp_path):
    earlier.with_columns(pl.col("a") * 3).write_parquet(path := tmp_path / "rows.parquet")
    settings = UNTUNED | {"models": "ridge"}
    computed, cached = (walkfold.fit(path, **settings).predict(later) for _ in range(2))
    assert_array_equal(computed, cached)


def test_fit_on_a_frame_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WALKFOLD_CACHE", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    walkfold.fit(earlier, **SETTINGS | {"trials": 1})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("steps", [60, 400])
def test_a_quick_fit_learns_from_few_rows_too(steps):
    predicted = walkfold.fit(earlier.filter(pl.col("t") < steps), **QUICK).predict(later)
    assert np.mean((predicted - later["y"].to_numpy()) ** 2) < 0.3 * later["y"].var()


def test_quick_overrides_the_file_but_not_the_arguments(tmp_path):
    earlier.write_parquet(tmp_path / "rows.parquet")
    text = 'source = "rows.parquet"\nsearch = {time_budget = "1h"}\n[models.xgboost]'
    (path := tmp_path / "experiment.toml").write_text(text)
    run = walkfold.run(path, tmp_path / "quick", **QUICK)
    assert [member["model"] for member in run.metrics["members"]] == ["ramps"]
    assert not run.metrics["trials"]
    repeated = walkfold.fit(run.folder / "experiment.toml")
    assert_array_equal(repeated.predict(later), run.predictor().predict(later))
    assert list(load_inputs(path, **QUICK, models="ridge").config.models) == ["ridge"]


@pytest.mark.parametrize("search", [{"trials": 5}, {"time_budget": "1m"}])
def test_quick_with_a_search_raises(search):
    with pytest.raises(WalkfoldError, match=f"no search, but {next(iter(search))} is"):
        walkfold.fit(earlier, **QUICK | search)


@pytest.mark.parametrize(
    ("training", "rows"),
    [
        ({"rows": 600}, 600),
        ({"rows": 600, "every": 2}, 600),
        ({"rows": 600, "every": 6}, 400),
        ({"rows": 600, "start": 200}, 600),
        ({"rows": 9000}, 2400),
    ],
)
def test_training_rows_subsamples_the_final_fit(training, rows):
    inputs = load_inputs(earlier, **SETTINGS, training=training)
    data, folds, plan = prepare_training(inputs)
    sample = data.select_trainable_rows(folds.final_steps, plan.final_stride)
    assert len(sample) == pytest.approx(rows, rel=0.05)
