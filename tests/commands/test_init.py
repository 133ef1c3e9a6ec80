import re

import numpy as np
import polars as pl
import pytest

import walkfold
from support.entries import SIZES
from support.stages import load_inputs
from walkfold import WalkfoldError, init_experiment
from walkfold.cli import app
from walkfold.competitions import list_presets
from walkfold.demo import generate

RIDGE_SETTINGS = {"models": ["ridge"], "trials": 0}


def make_random_walk(steps=300, seed=0):
    close = 100 + np.random.default_rng(seed).standard_normal(steps).cumsum()
    days = np.datetime64("2020-01-01") + np.arange(steps)
    return pl.DataFrame({"Date": days, "close": close})


@pytest.mark.parametrize("preset", list_presets())
def test_preset_scaffold_adds_one_feature(preset, tmp_path):
    data = generate(preset, tmp_path / "download", **SIZES.get(preset, {"steps": 30})).folder
    inputs = load_inputs(init_experiment(tmp_path).experiment)
    assert inputs.config.preset == preset
    assert set(inputs.features.names) == {*load_inputs(data).features.names, "zscore_30"}


def test_price_scaffold_ignores_run_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("AAA", "BBB")):
        bars = make_random_walk(seed=seed).with_columns(
            high=pl.col("close") + 1, low=1.0, volume=5.0
        )
        bars.write_csv(f"{name}.csv")
    scaffold = init_experiment(horizon=3)
    assert "forward return of 'close'" in repr(scaffold)
    first = walkfold.run(scaffold.experiment, **RIDGE_SETTINGS)
    assert (first.experiment.target.horizon, first.metrics["data"]["assets"]) == (3, 2)

    text = scaffold.features.read_text().replace("import ", "import operator, ")
    example = text[text.index("# @operator") :].replace("# ", "")
    text = text.replace('# "change_rank"', '"rises": rises(value.diff(1)), "change_rank"')
    scaffold.features.write_text(text + example)
    second = walkfold.run(scaffold.experiment, params_from=first)
    differences = walkfold.compare_runs(first, second).differences
    assert not differences.settings
    assert differences.features.keys() == {"rises", "change_rank"}
    assert second.metrics["data"] == first.metrics["data"]


def test_single_series_gets_future_value_target(tmp_path):
    make_random_walk().rename({"Date": "ds", "close": "y"}).write_csv(tmp_path / "demand.csv")
    run = walkfold.run(init_experiment(tmp_path).experiment, tmp_path / "run", **RIDGE_SETTINGS)
    assert run.experiment.target.formula == "future_value"
    assert run.metric.name == "rmse"
    assert run.metrics["holdout"]["score"] < 1.3  # The walk's steps have a deviation of 1.


def test_train_and_test_files_determine_label_features_and_api(tmp_path, table):
    rows = table.rename({"y": "sold"}).with_row_index("row_id").with_columns(later=pl.col("sold"))
    rows.head(2400).write_csv(tmp_path / "train.csv")
    rows.tail(240).drop("sold", "later").write_csv(tmp_path / "test.csv")
    rows.tail(240)["row_id", "sold"].write_csv(tmp_path / "sample_submission.csv")
    scaffold = init_experiment(tmp_path, horizon=1)
    run = walkfold.run(scaffold.experiment, tmp_path / "run", **RIDGE_SETTINGS)
    assert run.features.columns == ["a", "b", "c"]
    assert (run.experiment.api.ids, run.experiment.api.columns) == (("row_id",), ("sold",))


def test_commented_settings_work_when_uncommented(tmp_path, table):
    table.write_csv(tmp_path / "train.csv")
    table.filter(id=0)["t", "c"].write_csv(tmp_path / "the weather.csv")
    scaffold = init_experiment(tmp_path, horizon=2)
    assert "Not read yet: 'the weather.csv'" in repr(scaffold)
    for file, lines in (
        (scaffold.experiment, r"until|\[data\.|file"),
        (scaffold.features, '"side'),
    ):
        text = re.sub(f"# (?={lines})", "", file.read_text())
        file.write_text(text.replace('"COLUMN"', '"c"').replace("import ", "import table_col, "))
    inputs = load_inputs(scaffold.experiment)
    assert (list(inputs.features.tables), inputs.config.until) == (["the weather"], 417)


def test_asset_key_may_have_several_columns(tmp_path, table):
    rows = table.with_columns(shop=pl.col("id") // 2, item=pl.col("id") % 2, fwdSales="y")
    rows.drop("id").write_csv(tmp_path / "rows.csv")
    app(["init", str(tmp_path), "--asset", "shop", "--asset", "item"], standalone_mode=False)
    inputs = load_inputs(tmp_path / "experiment.toml")
    assert (inputs.dataset.summary.assets, inputs.features.columns) == (6, ["a", "b", "c"])


def test_estimated_horizon_is_reported_and_covers_overlap(tmp_path):
    rows = make_random_walk(4000).with_columns(target=pl.col("close").shift(-20) - pl.col("close"))
    rows.write_parquet(tmp_path / "rows.parquet")
    guessed = init_experiment(tmp_path)
    assert 20 <= load_inputs(guessed.experiment).config.target.horizon <= 45
    assert "is a guess" in repr(guessed)
    assert "GUESS" in guessed.experiment.read_text()
    explicit = init_experiment(tmp_path / "told", tmp_path / "rows.parquet", horizon=20)
    assert "is a guess" not in (repr(explicit) + explicit.experiment.read_text()).lower()


def test_special_characters_in_column_names_are_escaped(tmp_path, table):
    names = {"t": 'ti"me\\', "id": "{{ id }}", "a": "'''\n\"\"\"", "b": "=1+1*", "y": "</b>\x1b\n#"}
    file = tmp_path / "it's [odd].parquet"
    table.rename(names).write_parquet(file)
    keys = {"time": names["t"], "asset": names["id"], "label": names["y"]}
    scaffold = init_experiment(tmp_path, horizon=2, **keys)
    inputs = load_inputs(scaffold.experiment)
    assert inputs.features.columns == [names["a"], names["b"], "c"]
    assert inputs.config.target.column == names["y"]
    assert "\x1b" not in repr(scaffold)


def test_ambiguous_target_is_rejected(tmp_path, table):
    table.drop("y").write_csv(tmp_path / "rows.csv")
    with pytest.raises(WalkfoldError, match=r"--label.*--series.*a, b, c"):
        init_experiment(tmp_path)
    assert load_inputs(init_experiment(tmp_path, series="b").experiment).config.target.of == "b"


@pytest.mark.parametrize("name", ["experiment.toml", "features.py"])
def test_existing_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(WalkfoldError, match="never overwritten"):
        init_experiment(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_missing_source_is_rejected(tmp_path):
    with pytest.raises(WalkfoldError, match="no file or directory"):
        init_experiment(tmp_path, tmp_path / "absent")
    assert not list(tmp_path.iterdir())
