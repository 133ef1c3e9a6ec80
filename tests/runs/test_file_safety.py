"""No output replaces an input or a run's file, and errors name damaged run files."""

import shutil
from pathlib import Path

import polars as pl
import pytest

import walkfold
from support.shortcuts import without_report  # noqa: F401
from support.tables import SETTINGS, learnable_table
from walkfold import Run, WalkfoldError

RUN_SETTINGS = SETTINGS | {"models": "ridge", "trials": 0}


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    (directory / "data").mkdir()
    learnable_table(steps=110).write_csv(directory / "data" / "rows.csv")
    walkfold.run(directory / "data" / "rows.csv", directory / "run", until=99, **RUN_SETTINGS)
    return directory


@pytest.fixture
def workspace(original_directory, tmp_path, monkeypatch):
    """The working directory, with data/rows.csv and the runs `run` and `other`."""
    shutil.copytree(original_directory, tmp_path, dirs_exist_ok=True)
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def create_alias(path, kind):
    if kind == "relative":
        return path.parent / ".." / path.parent.name / path.name
    if kind == "directory_symlink":
        Path("alias").symlink_to(path.parent.resolve())
        return "alias" / Path(path.name)
    create_link = Path("alias").symlink_to if kind == "symlink" else Path("alias").hardlink_to
    create_link(path.resolve())
    return Path("alias")


@pytest.mark.parametrize("kind", ["relative", "symlink", "directory_symlink", "hard_link"])
@pytest.mark.parametrize("source", ["data/rows.csv", "data"])
@pytest.mark.parametrize("command", ["replay", "ingest"])
def test_output_over_input_is_refused(workspace, command, source, kind):
    output = create_alias(Path("data/rows.csv"), kind)
    before = read_tree(workspace)
    commands = {
        "replay": lambda: walkfold.replay_run("run", source, output),
        "ingest": lambda: walkfold.ingest_files([source], output),
    }
    with pytest.raises(WalkfoldError, match="among the files to read"):
        commands[command]()
    assert read_tree(workspace) == before


WRITES_INTO_RUN = {
    "replay": lambda: walkfold.replay_run("run", "data/rows.csv", "run/model.zip"),
    "replay_other_run": lambda: walkfold.replay_run("run", "data", "other/metrics.json"),
    "replay_symlink": lambda: walkfold.replay_run("run", "data", "link"),
    "ingest": lambda: walkfold.ingest_files(["data"], "run/predictions.parquet"),
    "export": lambda: walkfold.export_run("run", "other"),
    "export_into_study": lambda: walkfold.export_run("run", "run/study"),
    "run": lambda: walkfold.run("data", "run/code", **RUN_SETTINGS),
    "save_predictor": lambda: walkfold.Predictor.load("run").save("run"),
}


@pytest.mark.parametrize("name", WRITES_INTO_RUN)
def test_output_over_run_file_is_refused(workspace, name):
    Path("link").symlink_to("other/state.zip")
    before = read_tree(workspace)
    with pytest.raises(WalkfoldError, match="belongs to the run"):
        WRITES_INTO_RUN[name]()
    assert read_tree(workspace) == before


def test_replay_keeps_training_data_that_it_does_not_read(workspace, original_directory):
    with pytest.raises(WalkfoldError, match="among the files to read"):
        walkfold.replay_run(
            "run", "data", create_alias(original_directory / "data/rows.csv", "symlink")
        )


@pytest.mark.parametrize("output", ["submission.csv", "run/submission.csv"])
def test_replay_replaces_its_earlier_submission(workspace, output):
    Path(output).write_text("earlier")
    walkfold.replay_run("run", "data/rows.csv", output)
    assert pl.read_csv(output).height == 60


def test_run_keeps_data_stored_in_unfinished_run(workspace):
    Path("run/metrics.json").unlink()
    learnable_table().write_parquet("run/predictions.parquet")
    before = read_tree(workspace)
    with pytest.raises(WalkfoldError, match="among the files to read"):
        walkfold.run("run/predictions.parquet", "run", **RUN_SETTINGS)
    assert read_tree(workspace) == before


def test_run_keeps_directory_with_unrelated_identity_file(workspace):
    Path("project").mkdir()
    for name in ("identity", "experiment.toml"):
        Path("project", name).write_text("the user's own")
    before = read_tree(workspace)
    with pytest.raises(WalkfoldError, match="identity is damaged, or is not walkfold's"):
        walkfold.run("data", "project", **RUN_SETTINGS)
    assert read_tree(workspace) == before


RUN_READERS = {
    "metrics.json": Run.load,
    "features.json": lambda path: Run.load(path).features,
    "experiment.toml": lambda path: Run.load(path).experiment,
    "predictions.parquet": lambda path: Run.load(path).predictions(),
    "key-types.parquet": lambda path: Run.load(path).predictions(),
    "model.zip": walkfold.export_run,
    "state.zip": walkfold.Predictor.load,
    "diagnostics.json": walkfold.write_report,
}


@pytest.mark.parametrize("name", RUN_READERS)
def test_truncated_run_file_is_named(workspace, name):
    truncate(Path("run", name))
    with pytest.raises(WalkfoldError, match=name):
        RUN_READERS[name]("run")


def test_settings_truncated_to_valid_toml_are_named(workspace):
    path = Path("run/experiment.toml")
    path.write_text(path.read_text().partition("[split]")[0])
    with pytest.raises(WalkfoldError, match=r"experiment\.toml is damaged"):
        walkfold.select_features("run")
