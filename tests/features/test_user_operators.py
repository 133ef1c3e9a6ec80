"""User-defined operators, and the disk cache of compiled kernels."""

import importlib.util
import inspect
import math
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.ragged import KEYS, compute_batch, compute_series
from walkfold_features import OPERATORS, FeatureSet, WalkfoldError, col, operator
from walkfold_features.ops import stepwise

x, y, nan = col("x"), col("y"), np.nan
USER_MODULE = """
from walkfold_features import FeatureSet, col, operator

def scaled(x):
    return {factor} * x

@operator(state=1)
def scaled_total(state, x):
    state[0] += scaled(x)
    return state[0]

features = FeatureSet(dict(total=scaled_total(col("x"))), "t")
"""
RESUME_SCRIPT = """
import sys
from walkfold_features import Stream
print("result", Stream.load(sys.argv[1]).update({"t": [1], "x": [1.0]}).item())
"""


@operator(state=lambda mixing: len(mixing), outputs=lambda mixing: len(mixing))
def mix_inputs(state, *inputs, mixing, leak=0.5):
    for unit in range(len(mixing)):
        state[unit] += leak * (np.sum(mixing[unit] * inputs) - state[unit])
    return state


@operator(state=1)
def count_streak(state, x, *, gap, window=1, start=0):
    state[0] = state[0] + 1 if gap <= window and x > 0 else start
    return state[0]


@operator
def compute_hypotenuse(a, b):
    return math.hypot(a, b)


def return_input(x):
    return x


def test_any_number_of_inputs_and_outputs_with_array_constants():
    first, second = mix_inputs(x, y, 1, mixing=[[2, 0, 0], [0, 2, 4]])
    features = FeatureSet.from_dict(FeatureSet({"a": first, "b": second}, **KEYS).to_dict())
    panel = {"t": [0, 0, 1], "asset": [0, 1, 0], "x": [1, 2, 3], "y": [4, 5, 6]}
    assert_allclose(compute_batch(features, panel), [[1, 6], [2, 7], [3.5, 11]])


def test_operator_receives_gap():
    streaks = compute_series(
        count_streak(x, window="1m"), [1, 1, 1, 1, -1], times=[0, 60, 200, 230, 240]
    )
    assert_array_equal(streaks, [1, 2, 0, 1, 0])


def test_an_operator_without_state_is_a_function_of_its_row():
    assert_array_equal(compute_series(compute_hypotenuse(x, 4), [3, np.inf]), [5, nan])


@pytest.mark.parametrize(
    "tested", [OPERATORS["add"], count_streak.operator], ids=["built-in", "user"]
)
def test_generated_kernel_is_attributed_to_the_start_of_a_function(tested):
    kernel = stepwise._generate_kernel(tested, ("float",) * len(tested.constants))
    code = kernel.__code__
    assert {line for _, _, line in code.co_lines() if line} == {code.co_firstlineno}
    assert inspect.getsource(kernel).startswith("def _define_kernel(")


def load_user_features(path, factor):
    path.write_text(USER_MODULE.format(factor=factor))
    spec = importlib.util.spec_from_file_location("my_features", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.features


def start_resume_process(path, **environment):
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1"} | environment
    command = [sys.executable, "-c", RESUME_SCRIPT, path]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_stored_stream_ignores_source_edits_and_loads_from_cache(tmp_path):
    tick, file = {"t": [0], "x": [1.0]}, tmp_path / "my_features.py"
    load_user_features(file, factor=2).stream(tick).save(tmp_path / "stream")
    assert load_user_features(file, factor=300).stream().update(tick) == 300
    file.unlink()
    output = start_resume_process(tmp_path / "stream").communicate()[0]
    assert "result 4.0" in output
    assert "data loaded" in output
    assert "data saved" not in output


def test_concurrent_processes_can_populate_the_cache(tmp_path):
    for factor in (2, 30):
        features = load_user_features(tmp_path / f"file{factor}.py", factor)
        features.stream({"t": [0], "x": [1.0]}).save(tmp_path / str(factor))
    processes = [
        start_resume_process(tmp_path / n, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
        for n in ("2", "30")
    ]
    assert [each.communicate()[0].split()[-1] for each in processes] == ["4.0", "60.0"]


def test_compilation_works_without_a_writable_cache(monkeypatch):
    from numba.core import caching

    def raise_permission_error(locator):
        raise PermissionError

    @operator
    def halve_value(x):
        return x / 2

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert compute_series(halve_value(x), [3]) == 1.5


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_operator_that_overruns_its_state_stops_the_stream():
    @operator(state=1)
    def overrun_state(state, x):
        state[1] = x
        return x

    stream = FeatureSet({"f": overrun_state(x)}, "t").stream()
    with pytest.raises(WalkfoldError, match="'overrun_state' raised"):
        stream.update({"t": [0], "x": [1]})
    for action in (lambda: stream.update({"t": [1], "x": [1]}), stream.copy):
        with pytest.raises(WalkfoldError, match="stopped halfway"):
            action()


def test_compilation_error_reports_the_cause():
    @operator
    def add_pid(x):
        return os.getpid() + x

    with pytest.raises(WalkfoldError, match=r"(?s)'add_pid' cannot be compiled.*getpid"):
        compute_series(add_pid(x), [1])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: compute_hypotenuse(x), "takes 2 inputs, and got 1"),
        (lambda: mix_inputs(x), "needs the argument 'mixing'"),
        (lambda: mix_inputs(x, mixing=[[1]], leek=1), "Did you mean 'leak'"),
        (lambda: mix_inputs(x, mixing=y), "Pass expressions by position"),
        (lambda: count_streak(x, window=-1), "cannot look ahead"),
        (lambda: operator(return_input)(x), "above its `def`"),
        (lambda: operator(3), "give sizes by keyword"),
        (lambda: operator(numba.njit(lambda x: x)), "Drop other decorators"),
        (lambda: operator(lambda state, x: x), "declares state=N"),
        (lambda: operator(lambda x, decay=1: x), r"after a `\*`"),
    ],
)
def test_invalid_usage_raises(action, message):
    with pytest.raises(WalkfoldError, match=message):
        action()
