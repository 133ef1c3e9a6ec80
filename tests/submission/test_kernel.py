"""Exported kernels in processes of their own: on the image's versions where .ci/image-env has
built them, and otherwise on this interpreter."""

import shutil
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import walkfold
from support.entries import get_preset_run
from support.kernels import (
    IMAGE,
    SLUG,
    TEMPORARY_DIRECTORY,
    generate_market,
    get_default_run,
    get_user_code_run,
    start_kernel,
    wait_for_kernel,
)
from support.shortcuts import reporting_by
from walkfold import export_run
from walkfold.submission.runner import load_requests
from walkfold.training import blending, cross_validation

# A cell has no file behind it. Serving must also do without the training side's libraries.
AS_A_CELL = """
import sys
sys.modules.update(dict.fromkeys("lightgbm xgboost sklearn pydantic rich filelock tomlkit".split()))
exec(open(sys.argv[1]).read(), {"__name__": "__main__"})
"""


def mount_api(run, directory, after):
    """Puts the API under `folder`, set to serve the rows after a time, and returns those."""
    sequence = load_requests(run.predictor().competition, generate_market()[0], after=after)
    sequence.write_mock_api(directory)
    return sequence.rows


def mount_training_rows(directory, until):
    data, rows, _ = generate_market()
    rows.filter(pl.col("timestamp") <= until).write_csv(directory / "train.csv")
    shutil.copy(data / "asset_details.csv", directory)


def split_at(rows, time):
    return rows.filter(pl.col("timestamp") <= time), rows.filter(pl.col("timestamp") > time)


def read_submission(directory):
    submission = pl.read_csv(directory / "submission.csv")
    assert submission["row_id"].to_list() == list(range(len(submission)))
    return submission["Target"].to_numpy()


@pytest.mark.skipif(not IMAGE, reason="run .ci/image-env FOLDER, and set WALKFOLD_IMAGE_ENV to it")
def test_the_image_has_kaggles_versions_and_no_walkfold(tmp_path):
    probe = (
        "from importlib import metadata, util; "
        "print(*map(metadata.version, ['numpy', 'pandas', 'polars', 'numba']), "
        "util.find_spec('walkfold'), util.find_spec('walkfold_features'))"
    )
    assert (
        wait_for_kernel(start_kernel(["-c", probe], tmp_path, tmp_path))
        == "2.0.2 2.2.2 1.35.2 0.60.0 None None\n"
    )


def test_a_kernel_equals_bulk_also_after_steps_from_inside_the_training_range(tmp_path):
    run, until = get_default_run(), generate_market()[2]
    rows = mount_api(run, tmp_path / "input" / SLUG, after=until - 600)
    log = wait_for_kernel(
        start_kernel([run.folder / "kaggle_kernel.py"], tmp_path / "input", tmp_path)
    )
    old, new = split_at(rows, until)
    expected = [run.predictor().fresh().predict(old), run.predictor().predict(new)]
    assert_array_equal(read_submission(tmp_path), np.concatenate(expected))
    assert "time jumped back" in log
    assert list((TEMPORARY_DIRECTORY / "cache").rglob("*.nbi")), (
        "numba kept nothing for the next start"
    )


def test_a_kernel_catches_up_on_newer_training_rows(tmp_path):
    run, (_, rows, until) = get_default_run(), generate_market()
    competition, newest = tmp_path / "input/competitions" / SLUG, until + 6000
    served = mount_api(run, competition, after=newest)
    mount_training_rows(competition, newest)
    wait_for_kernel(
        start_kernel(
            ["-c", AS_A_CELL, run.folder / "kaggle_kernel.py"], tmp_path / "input", tmp_path
        )
    )
    expected = run.predictor().predict(split_at(rows, until)[1].sort("timestamp", "Asset_ID"))
    assert_array_equal(read_submission(tmp_path), expected[-len(served) :])
    assert not np.allclose(run.predictor().predict(served), expected[-len(served) :])


@pytest.mark.parametrize("place", ["walkfold-big-model", "datasets/me/walkfold-big-model"])
def test_a_pasted_kernel_brings_the_users_code_and_finds_its_dataset(tmp_path, place):
    run, inputs = get_user_code_run(), tmp_path / "input"
    rows = mount_api(run, inputs / SLUG, after=generate_market()[2])
    shutil.copytree(run.folder / "dataset", inputs / place)
    wait_for_kernel(
        start_kernel(["-c", AS_A_CELL, run.folder / "kaggle_kernel.py"], inputs, tmp_path)
    )
    assert_array_equal(read_submission(tmp_path), run.predictor().predict(rows))


def test_a_scored_server_kernel_answers_every_call(tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLE_IS_COMPETITION_RERUN", "1")
    hull = get_preset_run("hull")
    sequence = hull.build_requests()
    sequence.write_mock_api(tmp_path / "competitions" / sequence.competition.api.slug)
    wait_for_kernel(start_kernel([hull.run.folder / "kaggle_kernel.py"], tmp_path, tmp_path))
    expected = hull.run.predictor().predict(sequence.rows, sequence.tables)
    assert_array_equal(pl.read_parquet(tmp_path / "submission.parquet")["prediction"], expected)


def test_a_missing_dataset_stops_the_kernel_before_it_answers(tmp_path):
    mount_api(get_user_code_run(), tmp_path / SLUG, after=generate_market()[2])
    kernel = get_user_code_run().folder / "kaggle_kernel.py"
    assert "Upload the dataset folder" in wait_for_kernel(
        start_kernel([kernel], tmp_path, tmp_path), False
    )
    assert not (tmp_path / "submission.csv").exists()


def test_a_training_kernel_equals_local_training(tmp_path):
    run, until, inputs = get_default_run(), generate_market()[2], tmp_path / "input"
    kernel = export_run(run, tmp_path / "export", train=True).kernel
    rows = mount_api(run, inputs / SLUG, after=until)
    assert "there is no train.csv" in wait_for_kernel(
        start_kernel([kernel], inputs, tmp_path), succeeds=False
    )

    mount_training_rows(inputs / SLUG, until)
    # The run's last labels were unknown at `until`, so it did not learn from them.
    training = pl.read_csv(inputs / SLUG / "train.csv", schema_overrides={"Target": pl.Float64})
    is_known = pl.col("timestamp") < training["timestamp"].unique().sort()[-16]
    training.with_columns(pl.when(is_known).then("Target")).write_csv(inputs / SLUG / "train.csv")
    wait_for_kernel(start_kernel([kernel], inputs, tmp_path))
    assert_allclose(read_submission(tmp_path), run.predictor().predict(rows), atol=1e-9)


def test_a_kernel_equals_bulk_with_a_transform_a_log_link_categories_and_fitted_steps(tmp_path):
    (directory, _, until), inputs = generate_market(), tmp_path / "input"
    ranked = {"tuned": [{"training": {"per_step": "rank"}}]}
    settings = {
        "target": {"formula": "future_value", "of": "Volume", "horizon": 1},
        "metric": "rmse",
        "features": ["notebook"],
        "columns": ["Asset_Name"],
        "models": {"lightgbm": {"loss": "tweedie", "params": {"trees": 20}}, "ridge": ranked},
        "ensemble": {"baselines": True},
        "postprocess": {"neutralize": [0.2, 0.4], "scale": {"low": 0.5, "high": 0.9}},
    }
    # Every member must reach the kernel, whatever it scores.
    with (
        reporting_by(),
        patch.object(cross_validation, "fit_weights", return_value=np.full(2, 0.5)),
        patch.object(blending, "fit_baseline_weights", return_value=np.full(4, 0.25)),
    ):
        run = walkfold.run(directory, tmp_path / "run", until=until, trials=0, **settings)
    ensemble = run.predictor().forecaster
    trees, linear, *baselines = (member.model_spec for member in ensemble.iter_members())
    assert (trees.task.link, linear.target_transform.per_step) == ("log", "rank")
    assert len(baselines) == 3
    assert "Asset_Name" in run.features.names
    assert ensemble.postprocess.exposure_columns
    assert ensemble.postprocess.scale < 1
    rows = mount_api(run, inputs / SLUG, after=until)
    arguments = ["-c", AS_A_CELL, run.folder / "kaggle_kernel.py"]
    wait_for_kernel(start_kernel(arguments, inputs, tmp_path))
    assert_array_equal(read_submission(tmp_path), run.predictor().predict(rows))
