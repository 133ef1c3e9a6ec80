from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from support.stages import build_data, list_notices, load_inputs, prepare_training
from support.tables import SETTINGS, learnable_table
from walkfold import WalkfoldError, col
from walkfold.config.loading import load_experiment

TARGET = "[target]\nhorizon = 1\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sede = 1\n" + TARGET, "no setting 'sede'. Did you mean 'seed'"),
        (TARGET + "[search]\ntrails = 3", "no setting 'search.trails'. Did you mean 'trials'"),
        ("[target]\nhorizn = 3", "no setting 'target.horizn'. Did you mean 'horizon'"),
        (TARGET + "[models.ridge]\nparms = {}", "'models.ridge.parms'. Did you mean 'params'"),
        (TARGET + "[models.ridge.space]\nx = {low = 1, hihg = 2}", "Did you mean 'high'"),
        ("trials = 3\n" + TARGET, r"belongs under \[search\]"),
        (TARGET + "seed = 3", "belongs at the top"),
        ("[target]\ncolumn = 'y'", "'target.horizon' is required"),
        (TARGET + "[search]\nsampler = 'grid'", "'search.sampler' cannot be 'grid'"),
        (TARGET + "[search]\ntime_budget = 'soon'", "soon"),
        (TARGET + "[ensemble]\nseeds = 0", "ensemble.seeds must be above 0"),
        ("source = C:\\data", "not valid TOML"),
    ],
)
def test_invalid_settings_are_named_in_the_error(tmp_path, text, message):
    (tmp_path / "experiment.toml").write_text(text)
    with pytest.raises(WalkfoldError, match=message):
        load_experiment(tmp_path / "experiment.toml")


def test_windows_encoded_file_gives_the_same_config(tmp_path):
    text = "source = 'data'\nfeatures = 'notebook'\n" + TARGET
    (tmp_path / "clean.toml").write_text(text)
    (tmp_path / "windows.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    clean = load_experiment(tmp_path / "clean.toml")
    assert load_experiment(tmp_path / "windows.toml") == clean
    assert clean.source == str(tmp_path / "data")


def test_the_call_overrides_the_file_and_the_file_the_preset(tmp_path):
    path = tmp_path / "experiment.toml"
    path.write_text("preset = 'g-research'\nseed = 1\nmetric = 'mae'\n[models.ridge]")
    experiment = load_experiment(path, seed=2)
    assert (experiment.seed, experiment.metric, experiment.target.horizon) == (2, "mae", 16)
    assert list(experiment.models) == ["ridge"]


@pytest.mark.parametrize("horizon", [timedelta(hours=36), np.timedelta64(2160, "m")])
def test_a_duration_may_be_given_as_an_object(horizon):
    assert load_experiment(horizon=horizon).target.horizon == "36h"


def test_another_target_does_not_inherit_the_presets_column():
    experiment = load_experiment(
        preset="g-research", target={"formula": "forward_return", "horizon": 5}
    )
    assert experiment.target.column is None
    assert "Target" in experiment.data.future_columns


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": {"leak": col("y").shift(1)}}, "reads 'y', which is not known"),
        ({"features": {"x": col("aa")}}, "reads the column 'aa', which the data lacks"),
        ({"features": "notebok"}, "Did you mean 'notebook'"),
        ({"columns": ["f_*"]}, "matches no usable name"),
        ({"models": "lightgmb"}, "Did you mean 'lightgbm'"),
        ({"models": {"lightgbm": {"params": {"lerning_rate": 1}}}}, "learning_rate"),
        ({"models": {"lightgbm": {"space": {"boosting": ["gbdt", "dart"]}}}}, "dart"),
        ({"split": {"method": "purged_kfold", "window": 9}}, "split.window must go"),
        ({"metric": "accuracy"}, "does not suit a target of numbers"),
        ({"training": {"scale_by": "vol"}}, "must name a feature"),
        ({"target": {"column": "z", "horizon": 1}}, "'z'"),
        ({"search": 3}, "'search' cannot be 3"),
        ({"time_budget": 60}, 'cannot be 60. It is a duration such as "10m"'),
        ({"tables": [learnable_table()]}, "maps names to frames"),
        ({"until": -5}, "before the first row"),
        ({"split": {"folds": 200}}, "Too little history"),
    ],
)
def test_invalid_settings_raise_before_tuning(settings, message):
    def prepare_invalid_training():
        inputs = load_inputs(learnable_table(), **SETTINGS | settings)
        prepare_training(inputs)

    with pytest.raises(WalkfoldError, match=message):
        prepare_invalid_training()


@pytest.mark.parametrize("weight", [-1.0, np.inf, np.nan, 0.0])
def test_invalid_weights_raise(weight):
    with pytest.raises(WalkfoldError, match="eight"):
        load_inputs(learnable_table().with_columns(w=pl.lit(weight)), weight="w", **SETTINGS)


def test_raw_columns_never_include_keys_or_labels():
    assert list(load_inputs(learnable_table(), **SETTINGS).features.names) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "text",
    [
        "import walkfold\n\nwalkfold.col('a').shift(-1)\n",
        "import walkfold\n\nwalkfold.col('a'\n",
        "import walkfold\n@walkfold.feature_set('faulty')\ndef faulty(): return colum('a')\n",
    ],
)
def test_an_error_in_the_users_code_names_its_line(tmp_path, text):
    (tmp_path / "features.py").write_text(text)
    with pytest.raises(WalkfoldError, match=r"features\.py, line 3: "):
        load_inputs(learnable_table(), code=tmp_path / "features.py", features="faulty", **SETTINGS)


def test_missing_labels_and_features_are_not_turned_into_zeros():
    table = learnable_table().with_columns(
        y=pl.when(pl.col("t") != 5).then("y"),
        a=pl.when(pl.col("t") != 6).then("a").otherwise(np.inf),
    )
    sample = build_data(load_inputs(table, **SETTINGS)).select_trainable_rows(np.arange(10))
    assert 5 not in sample.time
    np.testing.assert_array_equal(np.isnan(sample.features[:, 0]), sample.time == 6)


def test_labels_unknown_at_the_cutoff_are_excluded():
    history = build_data(load_inputs(learnable_table(), until=99, **SETTINGS))
    assert history.timeline.times[-1] == 99
    assert history.select_trainable_rows(np.arange(100)).time.max() == 97


def test_string_labels_raise():
    table = learnable_table().with_columns(y=pl.when(pl.col("y") > 0).then(pl.lit("up")))
    with pytest.raises(WalkfoldError, match="holds String and not numbers"):
        load_inputs(table, **SETTINGS)


def test_training_ignores_labels_before_its_start():
    inputs = load_inputs(learnable_table(), training={"start": 100}, **SETTINGS)
    data, folds, plan = prepare_training(inputs)
    steps = [folds.final_steps, folds.holdout.train, *(fold.train for fold in folds.tuning)]
    assert {data.select_trainable_rows(some, plan.stride).time.min() for some in steps} == {100}


def make_weekday_prices():
    days = pl.date_range(pl.date(2020, 1, 1), pl.date(2021, 1, 1), eager=True)
    days = days.filter(days.dt.weekday() < 6)
    return pl.DataFrame({"Date": days, "Close": np.arange(1.0, len(days) + 1)})


def test_adding_a_feature_keeps_the_target_transform():
    plain = load_inputs(make_weekday_prices(), horizon=1)
    extended = load_inputs(
        make_weekday_prices(), horizon=1, features=["default", {"x": col("Close")}]
    )
    assert plain.config.training == extended.config.training
    assert plain.config.training.scale_by == "volatility"


def test_unlabeled_steps_and_a_redundant_cutoff_give_notices():
    inputs = load_inputs(make_weekday_prices(), horizon="5d", until="2030-01-01")
    idle, lost = list_notices(inputs)
    assert "leaves no row out" in idle
    assert "41% of time steps have no label" in lost


def test_date_cutoff_applies_to_a_composite_time():
    hours = pl.DataFrame({"hour": range(24)})
    inputs = load_inputs(
        make_weekday_prices().join(hours, how="cross"), horizon=1, until="2020-01-03"
    )
    assert len(build_data(inputs).timeline) == 2 * 24 + 1
