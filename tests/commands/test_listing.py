import json
import shutil
import subprocess
import sys

import pytest

from walkfold import WalkfoldError, list_runs, record_run
from walkfold.cli import app

HEAVY = {"numpy", "polars", "numba", "pandas", "scipy", "pyarrow", "optuna", "matplotlib"}
PRINTS_IMPORTS = """
import sys
from walkfold.cli import app
app(sys.argv[1:], standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""


@pytest.fixture
def add_run(partial_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def add(name, **entries):
        directory = shutil.copytree(partial_runs[0].folder, tmp_path / "submissions" / name)
        (directory / "metrics.json").write_text(json.dumps(partial_runs[0].metrics | entries))
        return directory

    return add


def test_runs_are_listed_oldest_first_in_any_state(add_run, partial_runs, capsys):
    add_run("young", note="mine")
    add_run("zeroth", created="2020-01-01T00:00:00+00:00", cv={"score": None})
    (add_run("killed") / "metrics.json").unlink()
    (add_run("cut") / "metrics.json").write_text('{"version": 1, "cv"')
    (add_run("bad-record") / "record.json").write_text("[]")
    add_run("hollow", cv=None)
    add_run("later", version=99)
    app(["runs", "--json"], standalone_mode=False)
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)}
    assert next(iter(rows)) == "zeroth"
    assert rows["young"]["holdout"] == partial_runs[0].metrics["holdout"]["score"]
    assert (rows["young"]["note"], rows["killed"]["status"]) == ("mine", "unfinished")
    unreadable = {name for name, row in rows.items() if row["status"] == "unreadable"}
    assert unreadable == {"cut", "bad-record", "hollow", "later"}
    assert len(repr(list_runs()).splitlines()) == 1 + len(rows)


def test_record_keeps_omitted_fields(add_run):
    add_run("one", note="first")
    assert record_run("one", leaderboard=0.0).note == "first"
    app(["record", "one", "--note", "second"], standalone_mode=False)
    (row,) = list_runs().rows
    assert (row.leaderboard, row.note) == (0.0, "second")
    for given in ({}, {"leaderboard": float("nan")}):
        with pytest.raises(WalkfoldError):
            record_run("one", **given)


def test_notes_are_escaped(add_run):
    add_run("one")
    note = "[bold]=1+1\x1b[2J\n</script>"
    record_run("one", note=note)
    assert repr(list_runs()).endswith(r"[bold]=1+1\x1b[2J\n</script>")
    assert json.loads(list_runs().to_json())[0]["note"] == note


def test_concordance_counts_pairs_in_same_order(add_run):
    for name, cv, leaderboard in (("a", 0.1, 0.0), ("b", 0.2, 0.2), ("c", 0.3, 0.1)):
        record_run(add_run(name, cv={"score": cv}), leaderboard=leaderboard)
    add_run("never-submitted")
    folds, holdout = list_runs().concordances
    assert (folds.runs, folds.pairs, folds.agreeing, holdout.pairs) == (3, 3, 2, 0)
    assert folds.offset == pytest.approx(-0.1)
    assert "2 of 3 pairs" in repr(list_runs())


def test_empty_directory_is_valid_and_missing_one_is_not(add_run):
    assert "no runs" in repr(list_runs())
    with pytest.raises(WalkfoldError, match="no folder"):
        list_runs("submisions")


@pytest.mark.parametrize("arguments", ["--help", "runs", "record one --leaderboard 1"])
def test_quick_commands_import_no_heavy_library(add_run, arguments):
    add_run("one")
    command = [sys.executable, "-c", PRINTS_IMPORTS, *arguments.split()]
    imported = set(
        subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    )
    assert "typer" in imported
    assert not HEAVY & imported
