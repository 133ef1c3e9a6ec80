"""Every preset goes from generated files, through a run, to answers that its scorer accepts."""

from dataclasses import fields, replace

import numpy as np
import polars as pl
import pytest

from support.entries import get_preset_run, predict_in_bulk
from walkfold import WalkfoldError
from walkfold.competitions import (
    ApiConfig,
    Competition,
    CompetitionConfig,
    DataConfig,
    DatasetSchema,
    detect_preset,
    list_presets,
    load_preset,
)
from walkfold.competitions.competition import STORED_KEYS
from walkfold.core.target import Target
from walkfold.demo import generate
from walkfold.submission.runner import simulate_api
from walkfold_features import Keys
from walkfold_features.serialization import archive

every_preset = pytest.mark.parametrize("preset", list_presets())


@every_preset
def test_generated_data_is_detected(preset):
    assert detect_preset(get_preset_run(preset).data) == preset


@every_preset
def test_answers_are_valid_and_equal_to_bulk(preset):
    run, sequence = get_preset_run(preset).run, get_preset_run(preset).build_requests()
    simulation = simulate_api(run.predictor(), sequence)
    bulk = predict_in_bulk(run.predictor(), simulation.rows, simulation.tables)
    assert simulation.errors == []
    assert set(simulation.fallbacks) <= {"gap in time"}
    assert len(simulation.seconds) == len(sequence) > 5
    assert simulation.compute_max_difference(bulk) < 1e-9
    assert simulation.compute_max_difference(bulk[::-1]) > 1e-6


@every_preset
def test_requests_have_no_train_only_columns(preset):
    sequence = get_preset_run(preset).build_requests()
    competition = sequence.competition
    assert competition.select_train_only_columns(sequence.rows.columns)
    assert not competition.select_train_only_columns(
        sequence.frames[competition.interface.frames[0]].columns
    )


@every_preset
def test_revealed_labels_feed_the_features(preset):
    run = get_preset_run(preset).run
    assert set(run.features.tables) == set(load_preset(preset)["data"].get("tables", ()))


@every_preset
def test_a_competition_round_trips_through_storage(preset, tmp_path):
    competition = get_preset_run(preset).run.predictor().competition
    archive.save_archive(tmp_path / "c.zip", "competition", competition.to_stored())
    assert (
        Competition.from_stored(archive.load_archive(tmp_path / "c.zip", "competition"))
        == competition
    )


def test_other_directories_are_not_detected(tmp_path):
    pl.DataFrame({"date_id": [1], "Close": [2.0]}).write_csv(tmp_path / "train.csv")
    assert detect_preset(tmp_path) is None
    with pytest.raises(WalkfoldError, match="Did you mean 'optiver'"):
        load_preset("optivar")


def test_generated_market_is_seeded_and_has_a_signal_only_when_asked(tmp_path):
    first, again, silent = (
        generate("g-research", tmp_path / str(number), signal=signal, steps=2000)
        for number, signal in enumerate([True, True, False])
    )
    assert (first.folder / "train.csv").read_bytes() == (again.folder / "train.csv").read_bytes()
    assert 0.1 < first.best_score < 0.4
    assert silent.best_score == 0
    with pytest.raises(WalkfoldError, match="holds files already"):
        generate("g-research", first.folder)


def test_generated_targets_follow_the_formula_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("walkfold.demo.generators.BLOCK_STEPS", 1495)
    directory = generate("g-research", tmp_path, steps=4500, assets=7).folder
    rows = pl.read_csv(directory / "train.csv").to_pandas()
    weights = pl.read_csv(directory / "asset_details.csv").to_pandas().set_index("Asset_ID").Weight
    close, target = (
        rows.pivot(index="timestamp", columns="Asset_ID", values=name)
        for name in ("Close", "Target")
    )
    returns = close.shift(-16) / close.shift(-1) - 1
    market = (returns * weights).sum(axis=1) / weights.sum()
    covariance = returns.mul(market, axis=0).rolling(3750).mean()
    beta = covariance.div((market**2).rolling(3750).mean(), axis=0).fillna(0)
    assert beta.to_numpy().any()
    expected = (returns - beta.mul(market, axis=0)).where(close.notna())
    np.testing.assert_allclose(target, expected[target.columns], atol=1e-12)


def test_every_setting_has_a_stored_key():
    for config_class, keys in STORED_KEYS.items():
        assert {*keys.split()} == {field.name for field in fields(config_class)}


def test_a_schema_resolves_only_the_open_settings():
    config = CompetitionConfig("c", DataConfig(weight="w"), Target(1, "y"), "mse")
    schema = DatasetSchema({"id": [1]}, keys=Keys("date"), train_only_columns=("z",))
    competition = Competition.resolve(config, schema)
    assert competition.data == DataConfig("date", (), weight="w", future_columns=("z",))
    assert competition.assets == {"id": [1]}
    assert competition.interface.ids == ("date",)
    declared = replace(config, api=ApiConfig(ids=("id",)))
    assert Competition.resolve(declared, DatasetSchema(api=ApiConfig())).api == declared.api
