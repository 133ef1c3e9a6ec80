"""`serve_predictor`: finding inputs, starting the API and catching up."""

import shutil
import sys

import numpy as np
import polars as pl
import pytest

from support.entries import get_preset_run, predict_in_bulk
from walkfold import WalkfoldError
from walkfold.competitions import list_presets, load_preset
from walkfold.inference.api import serve_predictor
from walkfold.inference.api.protocols import import_api
from walkfold.submission.runner import load_requests, read_submission, read_submitted_values


@pytest.fixture(autouse=True)
def isolate_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    apis = {load_preset(name)["api"]["module"].partition(".")[0] for name in list_presets()}
    for name in [name for name in sys.modules if name.partition(".")[0] in apis]:
        del sys.modules[name]


def serve_run(run, sequence, root):
    counts = serve_predictor(run.predictor, sequence.competition, root)
    output = root.parent / sequence.competition.interface.output
    return read_submitted_values(sequence, read_submission(sequence, output)), counts


@pytest.mark.parametrize("mount", ["{slug}", "competitions/{slug}", "renamed", "."])
def test_inputs_are_found_under_any_mount(mount, tmp_path):
    run, sequence = get_preset_run("g-research").run, get_preset_run("g-research").build_requests()
    sequence.write_mock_api(tmp_path / "input" / mount.format(slug=sequence.competition.api.slug))
    submitted, _ = serve_run(run, sequence, tmp_path / "input")
    np.testing.assert_allclose(submitted, run.predictor().predict(sequence.rows), atol=1e-12)


@pytest.mark.parametrize(
    "preset", ["g-research", "optiver", "jpx", "hull", "mitsui", "jane-street"]
)
def test_newer_training_rows_are_observed_up_to_the_first_step(preset, tmp_path):
    run, full_sequence = get_preset_run(preset).run, get_preset_run(preset).build_requests()
    times = full_sequence.competition.keys.read_times(full_sequence.rows)
    middle = int(times[len(times) // 2])
    sequence = load_requests(full_sequence.competition, get_preset_run(preset).data, after=middle)
    shutil.copytree(get_preset_run(preset).data, tmp_path / "input")
    sequence.write_mock_api(tmp_path / "input")
    submitted, counts = serve_run(run, sequence, tmp_path / "input")
    bulk = predict_in_bulk(run.predictor(), full_sequence.rows, full_sequence.tables)[
        times > middle
    ]
    if preset == "jpx":
        first_day = sequence.starts[1]
        submitted, bulk = submitted[:first_day].argsort(), (-bulk[:first_day]).argsort()
    np.testing.assert_allclose(submitted, bulk, atol=1e-9)
    assert not counts


def test_a_scored_server_starts_before_the_model_is_loaded(tmp_path, monkeypatch):
    run, sequence, events = get_preset_run("hull").run, get_preset_run("hull").build_requests(), []
    sequence.write_mock_api(tmp_path / "input")
    server = import_api(sequence.competition.api, tmp_path / "input", tmp_path).InferenceServer
    start = server.serve
    monkeypatch.setattr(server, "serve", lambda self: events.append("up") or start(self))
    monkeypatch.delattr(server, "run_local_gateway")
    monkeypatch.setenv("KAGGLE_IS_COMPETITION_RERUN", "")
    serve_predictor(
        lambda: events.append("load") or run.predictor(), sequence.competition, tmp_path / "input"
    )
    assert events == ["up", "load"]
    assert len(pl.read_parquet("submission.parquet")) == len(sequence)


def test_configuration_errors_raise(tmp_path):
    run, sequence = get_preset_run("g-research").run, get_preset_run("g-research").build_requests()
    with pytest.raises(WalkfoldError, match="gresearch_crypto, cannot be imported"):
        serve_predictor(run.predictor, sequence.competition, tmp_path / "input")
    sequence.write_mock_api(tmp_path / "input")
    with pytest.raises(WalkfoldError, match="no stored model"):
        serve_predictor(
            lambda: run.predictor().load("nowhere"), sequence.competition, tmp_path / "input"
        )
    assert not (tmp_path / "submission.csv").exists()
