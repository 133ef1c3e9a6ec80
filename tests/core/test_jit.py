"""The disk cache of compiled code. Each import simulates a new process."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.core import caching, config

import walkfold

IMPORT_LINE = "from walkfold.core.jit import jit\n"
CALLER = f"""{IMPORT_LINE}from callee import OFFSET, scaled

@jit
def shifted(x):
    return scaled(x) + OFFSET
"""


@pytest.fixture
def import_caller(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "compiled"))
    (tmp_path / "caller.py").write_text(CALLER)

    def import_fresh(factor=2, offset=1):
        callee = f"{IMPORT_LINE}OFFSET = {offset}\n@jit\ndef scaled(x):\n    return {factor} * x\n"
        (tmp_path / "callee.py").write_text(callee)
        importlib.invalidate_caches()
        for name in ("caller", "callee"):
            sys.modules.pop(name, None)
        return importlib.import_module("caller").shifted

    yield import_fresh
    del sys.modules["caller"], sys.modules["callee"]


def test_the_cache_is_invalidated_when_a_callee_changes(import_caller):
    assert import_caller()(10) == 21
    reloaded = import_caller()
    assert reloaded(10) == 21
    assert reloaded.stats.cache_hits
    assert import_caller(factor=3)(10) == 31
    assert import_caller(offset=5)(10) == 25


def test_each_signature_has_a_separate_cache_file(import_caller, tmp_path):
    function = import_caller()
    assert function(10) == function(np.float32(10))
    assert len(list(tmp_path.rglob("caller.*.nbi"))) == 2


def test_compilation_works_without_a_writable_cache(import_caller, monkeypatch):
    def raise_permission_error(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert import_caller()(10) == 21


def test_nothing_relies_on_numbas_own_cache():
    files = Path(walkfold.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "cache=True" in file.read_text("utf-8")] == ["jit.py"]
