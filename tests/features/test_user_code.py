import linecache
import math
import runpy

import numpy as np
import pytest

from walkfold import WalkfoldError
from walkfold_features.registry import Registry
from walkfold_features.serialization.user_code import capture_source, execute_definition

LIMITS = {"high": math.inf, "low": -1.0}
WEIGHTS = np.array([1.0, 2.0])
UNSTORABLE = object()


def helper(x):
    return min(x, LIMITS["high"]) * WEIGHTS.sum()


def uses_everything(x):
    UNSTORABLE = 1  # A local of the same name is not the global.
    return np.sqrt(helper(x)) + UNSTORABLE


def uses_an_object():
    return UNSTORABLE


def test_captured_source_stands_alone():
    namespace = {}
    exec(capture_source(uses_everything), namespace)
    assert namespace["uses_everything"](3) == 4


def test_a_class_from_a_notebook_cell_is_captured():
    cell = "RATE = 2\nclass Doubler:\n    def of(self, x):\n        return RATE * x\n"
    source = capture_source(from_cell(cell, "Doubler"))
    restored = execute_definition(source, "Doubler")
    assert restored().of(4) == 8
    assert capture_source(restored) == source


def test_what_cannot_travel_is_refused():
    with pytest.raises(WalkfoldError, match="'UNSTORABLE' is a object"):
        capture_source(uses_an_object)
    with pytest.raises(WalkfoldError, match="cannot be found"):
        capture_source(lambda: 1)


def test_a_name_is_taken_once_but_a_rerun_cell_may_replace_it():
    registry = Registry("thing")
    registry.add("name", 1, helper)
    registry.add("name", 2, helper)
    assert registry["name"] == 2
    with pytest.raises(WalkfoldError, match="is taken"):
        registry.add("name", 3, uses_everything)


def from_cell(cell, name):
    linecache.cache[cell] = (len(cell), None, cell.splitlines(keepends=True), cell)
    namespace = {"__name__": "__main__"}
    exec(compile(cell, cell, "exec"), namespace)
    return namespace[name]


def test_a_class_keeps_a_constant_that_was_set_later():
    cell = "class Power:\n    of = 2\n    def __call__(self, x): return x**self.of\nPower.of = 3\n"
    assert execute_definition(capture_source(from_cell(cell, "Power")), "Power")()(2) == 8


@pytest.mark.parametrize(
    "cell",
    [
        "if True:\n    def f():\n# At the margin.\n        return 1\n",
        "if True:\n    def f():\n        return '''a\n        b'''\n",
        "import numpy\nEMPTY = numpy.zeros((0, 3))\ndef f(): return EMPTY.shape\n",
    ],
)
def test_captured_source_means_the_same(cell):
    original = from_cell(cell, "f")
    assert execute_definition(capture_source(original), "f")() == original()


def test_what_is_registered_keeps_the_source_that_was_loaded(tmp_path):
    file, registry = tmp_path / "mine.py", Registry("thing")
    for version in ("first", "second one"):
        file.write_text(f"def f(): return {version!r}\n")
        function = runpy.run_path(str(file), run_name="__main__")["f"]
        registry.add("f", function)
        file.write_text("def f(): return 'edited since'\n")
        assert execute_definition(capture_source(function), "f")() == version


def test_a_submodule_is_imported_with_its_package():
    cell = "import xml.dom\ndef f(): return xml.dom.Node\n"
    assert "__import__('xml.dom')" in capture_source(from_cell(cell, "f"))


@pytest.mark.parametrize(
    "cell",
    [
        "q = 1\ndef f(q=q): return q\nq = 2\n",
        "def by(n):\n    def g(x): return n * x\n    return g\n"
        "two, three = by(2), by(3)\ndef f(x): return two(x) + three(x)\n",
    ],
)
def test_source_that_would_mean_something_else_is_refused(cell):
    with pytest.raises(WalkfoldError, match=r"has changed since|has two"):
        capture_source(from_cell(cell, "f"))
