"""The organisers' own example files, served to entries trained on generated data."""

import numpy as np
import polars as pl
import pytest

import walkfold
from support.entries import FAST_SETTINGS, get_preset_run, predict_in_bulk
from support.shortcuts import without_report  # noqa: F401
from walkfold.submission.runner import load_requests, simulate_api


def simulate_examples(preset, directory):
    predictor = get_preset_run(preset).run.predictor()
    return simulate_api(predictor, load_requests(predictor.competition, directory))


@pytest.mark.parametrize(
    ("preset", "directory", "calls"),
    [
        ("g-research", "gresearch", 4),
        ("ubiquant", "ubiquant", 4),
        ("jane-street", "janestreet2024", 1),
        ("hull", "hull", 10),
    ],
)
def test_example_files_get_valid_values_equal_to_bulk(preset, directory, calls, real_data):
    simulation = simulate_examples(preset, real_data / "kaggle" / directory)
    bulk = predict_in_bulk(
        get_preset_run(preset).run.predictor(), simulation.rows, simulation.tables
    )
    assert len(simulation.seconds) == calls
    assert simulation.errors == []
    assert set(simulation.fallbacks) <= {"gap in time"}
    assert simulation.compute_max_difference(bulk) < 1e-9


def test_optiver_steps_equal_bulk_with_revealed_targets(real_data):
    directory, run = real_data / "kaggle" / "optiver", get_preset_run("optiver").run
    simulation = simulate_examples("optiver", directory)
    rows = pl.read_csv(directory / "test.csv", infer_schema_length=None)
    revealed = pl.read_csv(directory / "revealed_targets.csv").drop_nulls()
    revealed = revealed.select(
        "stock_id",
        "seconds_in_bucket",
        date_id="revealed_date_id",
        target="revealed_target",
        known_at=pl.col("date_id") * 86400,
    )
    assert (len(simulation.seconds), simulation.errors) == (165, [])
    assert simulation.fallbacks == {"gap in time": 1}
    with_targets = run.predictor().predict(rows, {"revealed_targets": revealed})
    np.testing.assert_allclose(simulation.predictions, with_targets, rtol=0, atol=1e-9)
    assert np.abs(run.predictor().predict(rows) - with_targets).max() > 1e-4


def test_mitsui_answers_all_targets_in_order_from_its_own_files(real_data, tmp_path):
    directory = real_data / "kaggle" / "mitsui"
    labels = pl.DataFrame({"date_id": range(1827, 1927)})
    for lag in range(1, 5):
        known = pl.read_csv(directory / f"test_labels_lag_{lag}.csv").drop("date_id")
        labels = labels.join(known, left_on="date_id", right_on="label_date_id")
    labels.write_parquet(tmp_path / "train_labels.parquet")
    pl.read_csv(directory / "test.csv").head(100).write_parquet(tmp_path / "train.parquet")
    pl.read_csv(directory / "target_pairs.csv").write_csv(tmp_path / "target_pairs.csv")
    run = walkfold.run(tmp_path, tmp_path / "run", split={"folds": 2}, **FAST_SETTINGS)
    simulation = simulate_api(
        run.predictor(), load_requests(run.predictor().competition, directory)
    )
    assert simulation.submission.columns == ["date_id", *(f"target_{n}" for n in range(424))]
    assert simulation.errors == []
    assert simulation.fallbacks == {"time jumped back": 100}
    assert (
        simulation.compute_max_difference(
            predict_in_bulk(run.predictor(), simulation.rows, simulation.tables)
        )
        < 1e-9
    )
