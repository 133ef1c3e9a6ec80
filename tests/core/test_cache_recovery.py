"""Damaged data caches, numba caches and unpacked kernel modules are rebuilt."""

import py_compile
import runpy
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest

from support.stages import build_data, load_inputs
from support.tables import SETTINGS, learnable_table
from walkfold.core.cache import ensure_cache_entry, find_cache_entry
from walkfold.core.jit import jit
from walkfold.submission.export import get_template_path, pack_files
from walkfold_features.engine import compiler

RUN_SETTINGS = SETTINGS | {"models": "ridge", "trials": 0}


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [truncate, Path.unlink])
@pytest.mark.parametrize(
    "pattern",
    ["data/*/rows.parquet", "data/*/dataset.json", "labels/*/target", "features/*/features"],
)
def test_damaged_cache_entry_is_rebuilt(tmp_path, monkeypatch, pattern, damage):
    monkeypatch.setenv("WALKFOLD_CACHE", str(tmp_path))

    def build_panel():
        return build_data(load_inputs(learnable_table(steps=20), **RUN_SETTINGS)).panel

    build_panel()
    [path] = tmp_path.glob(pattern)
    expected = path.read_bytes()
    damage(path)
    np.testing.assert_array_equal(build_panel().target, learnable_table(steps=20)["y"])
    assert path.read_bytes() == expected


def test_damaged_cache_entry_is_not_found():
    entry = ensure_cache_entry(
        "bundles", "damaged", lambda path: (path / "code").write_text("contents")
    )
    assert find_cache_entry("bundles", "damaged") == entry
    truncate(entry / "code")
    assert find_cache_entry("bundles", "damaged") is None


@pytest.mark.parametrize("damage", [truncate, Path.unlink])
@pytest.mark.parametrize("pattern", ["*.py", "*.pyc"])
def test_kernel_repairs_unpacked_modules(tmp_path, monkeypatch, pattern, damage):
    monkeypatch.setenv("WALKFOLD_CACHE", str(tmp_path))
    install = runpy.run_path(str(get_template_path()))["install_modules"]
    monkeypatch.setitem(install.__globals__, "sys", SimpleNamespace(path=[], modules={}))
    packed = pack_files({"package/module.py": b"VALUE = 123456789"})
    install(packed)
    [source] = tmp_path.rglob("module.py")
    py_compile.compile(source)
    damage(next(tmp_path.rglob(pattern)))
    install(packed)
    namespace = {}
    exec(SourceFileLoader("module", str(source)).get_code("module"), namespace)
    assert namespace["VALUE"] == 123456789


def add_integers(first, second):
    return first + second


COMPILERS = {
    "model": lambda: jit(add_integers),
    "feature": lambda: compiler._compile.__wrapped__(add_integers, False).ctypes,
}


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("name", COMPILERS)
def test_truncated_numba_cache_is_rebuilt(tmp_path, monkeypatch, name, pattern):
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert COMPILERS[name]()(2, 3) == 5
    [path] = tmp_path.rglob(pattern)
    truncate(path)
    truncated_size = path.stat().st_size
    assert COMPILERS[name]()(2, 3) == 5
    assert path.stat().st_size > truncated_size
