import json
import re
import runpy
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
from numpy.testing import assert_array_equal

from support.kernels import (
    SLUG,
    SPECIAL_CHARACTER_NAME,
    generate_market,
    get_default_run,
    get_user_code_run,
)
from walkfold import Run, WalkfoldError, export_run
from walkfold.submission.export import KaggleMetadata, fill_template, read_template
from walkfold.submission.runner import load_requests

ROOT = Path(__file__).parents[2]


def import_kernel(kernel):
    return SimpleNamespace(**runpy.run_path(str(kernel)))


def read_json(path):
    return json.loads(path.read_text(encoding="ascii"))


def test_a_kernel_is_the_top_level_script_with_its_constants_filled_in():
    text = (get_default_run().folder / "kaggle_kernel.py").read_text(encoding="ascii")
    script = (ROOT / "kaggle_kernel.py").read_text(encoding="ascii")
    assert len(text) < 1_000_000
    readable = script[: script.index('PACKED_CODE = ""')]
    assert text.startswith(readable.replace('RUN_NAME = ""', "RUN_NAME = 'plain'"))


def test_it_bundles_the_serving_modules_unchanged_and_no_others(tmp_path):
    kernel = import_kernel(get_default_run().folder / "kaggle_kernel.py")
    kernel.unpack_files(kernel.decode_payload(kernel.PACKED_CODE), tmp_path)
    for package, home in {"walkfold": "pipeline", "walkfold_features": "features"}.items():
        for file in (tmp_path / package).rglob("*.py"):
            assert file.read_bytes() == (ROOT / home / file.relative_to(tmp_path)).read_bytes()
    parts = {path.stem for path in (tmp_path / "walkfold").iterdir()}
    serving = {"competitions", "config", "core", "inference", "ingest", "models"}
    assert parts == {"__init__", *serving}


def test_the_same_run_gives_the_same_bytes(tmp_path):
    first, second = (export_run(get_default_run(), tmp_path / name).kernel for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_metadata_names_the_competition_and_turns_the_internet_off(tmp_path):
    export = export_run(get_default_run(), tmp_path / "two words", owner="me")
    metadata = read_json(export.metadata)
    assert metadata["id"] == "me/walkfold-plain"
    assert export.metadata.with_name(metadata["code_file"]) == export.kernel
    assert metadata["enable_internet"] is False
    assert (metadata["competition_sources"], metadata["dataset_sources"]) == ([SLUG], [])
    push = ["kaggle", "kernels", "push", "-p", str(tmp_path / "two words")]
    assert [shlex.split(command) for command in export.commands] == [push]
    assert export.commands[0] in str(export)


def test_a_model_too_large_for_the_file_goes_into_a_dataset(tmp_path):
    export = export_run(get_user_code_run(), tmp_path, owner="me")
    assert export.kernel.stat().st_size < 1_000_000
    dataset = read_json(export.dataset / "dataset-metadata.json")
    assert read_json(export.metadata)["dataset_sources"] == [dataset["id"]]
    assert len(dataset["licenses"]) == 1
    assert all(path.is_file() for path in export.dataset.iterdir())
    assert shlex.split(export.commands[0])[:3] == ["kaggle", "datasets", "create"]
    assert import_kernel(export.kernel).RUN_NAME == SPECIAL_CHARACTER_NAME

    assert export_run(get_user_code_run(), tmp_path, train=True).dataset is None
    assert not export.dataset.exists()


@pytest.mark.parametrize(
    "name", [SPECIAL_CHARACTER_NAME, "</script>", '"""\nraise SystemExit', r"\1 \g<0>"]
)
def test_names_stay_text(name, tmp_path):
    script = fill_template(read_template(), RUN_NAME=name)
    (tmp_path / "kernel.py").write_text(script, encoding="ascii")
    assert name == import_kernel(tmp_path / "kernel.py").RUN_NAME
    assert "script>" not in script.replace(r"\x3c/script>", "").replace(r"\x3cscript>", "")


def test_every_name_gets_a_valid_slug_of_its_own():
    names = ["a", "!", "?", "実験", "試験", "x" * 80, "x" * 81, "a-" * 40, SPECIAL_CHARACTER_NAME]
    listings = [KaggleMetadata.from_run_name(name, "me") for name in names]
    assert len({listing.slug for listing in listings}) == len(names)
    for listing in listings:
        for metadata in (
            listing.build_kernel_metadata(None, False),
            listing.build_dataset_metadata(),
        ):
            assert re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", metadata["title"])
            assert 6 <= len(metadata["title"]) <= 50
            assert metadata["id"] == f"me/{metadata['title']}"


def test_an_owner_that_is_no_user_name_is_rejected(tmp_path):
    with pytest.raises(WalkfoldError, match="Kaggle user name"):
        export_run(get_default_run(), tmp_path, owner="me/you")


def test_a_blend_has_no_training_kernel(tmp_path):
    blend = Run(get_default_run().folder, {"members": [{"model": "first", "weight": 1.0}]})
    with pytest.raises(WalkfoldError, match="without --train"):
        export_run(blend, tmp_path, train=True)


@pytest.mark.parametrize("name", ["model.zip", "state.zip"])
def test_a_corrupt_run_is_rejected_before_anything_is_written(tmp_path, name):
    shutil.copytree(get_default_run().folder, tmp_path / "run")
    (tmp_path / "run" / name).write_bytes(b"cut short")
    with pytest.raises(WalkfoldError, match="not a whole"):
        export_run(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_kernels_that_start_together_share_one_complete_copy_of_the_code(tmp_path, monkeypatch):
    monkeypatch.setenv("WALKFOLD_CACHE", str(tmp_path))
    kernel = import_kernel(get_default_run().folder / "kaggle_kernel.py")
    kernel.install_modules.__globals__["sys"] = interpreter = SimpleNamespace(path=[], modules={})
    packed = kernel.decode_payload(kernel.PACKED_CODE)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(kernel.install_modules, [packed] * 4))
    (directory,) = (tmp_path / "kernels").iterdir()
    assert interpreter.path == [str(directory)] * 4
    kernel.unpack_files(packed, tmp_path / "alone")
    assert len(list(directory.rglob("*"))) == len(list((tmp_path / "alone").rglob("*")))


def test_the_top_level_script_serves_a_run_directory(tmp_path, monkeypatch):
    predictor, (data, _, until) = get_default_run().predictor(), generate_market()
    script = load_requests(predictor.competition, data, after=until)
    script.write_mock_api(tmp_path / SLUG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WALKFOLD_INPUT", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["kaggle_kernel.py", str(get_default_run().folder)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "gresearch_crypto", raising=False)
    runpy.run_path(str(ROOT / "kaggle_kernel.py"), run_name="__main__")
    del sys.modules["gresearch_crypto"]
    assert_array_equal(pl.read_csv("submission.csv")["Target"], predictor.predict(script.rows))
