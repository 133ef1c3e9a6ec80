"""Kernels run on an older Python than the one that writes them."""

import ast
import runpy

import pytest

from support.shortcuts import without_report  # noqa: F401
from support.tables import quick_run
from walkfold.submission import export, retrain
from walkfold_features.serialization.user_code import capture_source, execute_definition

BARE_EXCEPT = """
def as_number(value):
    try:
        return float(value)
    except TypeError, ValueError:
        return 0.0
"""
TEMPLATE_STRING = """
from walkfold import Hooks, hooks

@hooks("templated")
class Templated(Hooks):
    def describe(self):
        return t"{self}"
"""


def test_all_that_a_kernel_can_bundle_has_the_syntax_of_kaggles_python():
    bundled = export.collect_module_sources(["walkfold.inference.api", retrain.__name__])
    assert "walkfold/training/fitting.py" in bundled
    for path, source in bundled.items():
        ast.parse(source, path, feature_version=(3, 12))


def test_exceptions_without_brackets_get_them_back(tmp_path):
    with pytest.raises(SyntaxError):
        ast.parse(BARE_EXCEPT, feature_version=(3, 12))
    (tmp_path / "own.py").write_text(BARE_EXCEPT)
    kept = capture_source(runpy.run_path(tmp_path / "own.py")["as_number"])
    ast.parse(kept, feature_version=(3, 12))
    assert [execute_definition(kept, "as_number")(value) for value in (None, "x", "2")] == [0, 0, 2]


def test_syntax_that_kaggle_lacks_is_named_at_export(tmp_path, capsys):
    (tmp_path / "own.py").write_text(TEMPLATE_STRING)
    settings = {"code": tmp_path / "own.py", "hooks": "templated", "models": "ridge", "trials": 0}
    quick_run(tmp_path / "run", **settings)
    assert "until Templated is rewritten: t-strings" in capsys.readouterr().err
