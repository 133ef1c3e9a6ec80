"""Compiles kernels on first use, under versioned names in numba's disk cache.

That cache detects edits to one file only, and concurrent processes can corrupt a shared index. A
name that hashes all reachable code gives each version its own cache files.
"""

import hashlib
import pickle
import threading
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from walkfold_features.engine.abi import Kernel

TRUNCATION_ERRORS = (EOFError, pickle.UnpicklingError)
"""The exceptions that numba raises for a truncated cache file."""
_PACKAGE = __name__.partition(".")[0]

_lock = threading.RLock()
_registered_callees: set[FunctionType] = set()


def copy_with_versioned_name(function: Any, *context: object) -> FunctionType:
    """Return a copy whose name hashes its code, the code of its callees and `context`."""
    digest = hashlib.sha256(repr(context).encode())
    for callee in _find_reachable(function):
        python_function = getattr(callee, "py_func", callee)
        digest.update(
            repr((python_function.__defaults__, getattr(callee, "targetoptions", None))).encode()
        )
        for code in _iter_code_objects(python_function.__code__):
            constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
            digest.update(code.co_code + repr((code.co_names, constants)).encode())
            for name in code.co_names:
                digest.update(_encode_constant(python_function.__globals__.get(name)))
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{digest.hexdigest()[:16]}"
    return renamed


def find_python_callees(function: Any) -> list[FunctionType]:
    """Return the transitive callees that are plain Python functions, not numba dispatchers."""
    return [callee for callee in _find_reachable(function)[1:] if isinstance(callee, FunctionType)]


def compile_kernel(kernel: Kernel, check_bounds: bool = False) -> Any:
    """Return the kernel as a numba `cfunc`, from the memory or disk cache if possible."""
    with _lock:
        return _compile(kernel, check_bounds)


def _find_reachable(root: Any) -> list[Any]:
    reachable = [root]
    for callee in reachable:
        caller = getattr(callee, "py_func", callee)
        for name in (
            name for code in _iter_code_objects(caller.__code__) for name in code.co_names
        ):
            value = caller.__globals__.get(name)
            if _is_followed(value, caller) and value not in reachable:
                reachable.append(value)
    return reachable


def _is_followed(value: Any, caller: FunctionType) -> bool:
    """Exclude plain functions of other libraries, which numba implements itself."""
    if not isinstance(value, FunctionType):
        return isinstance(getattr(value, "py_func", None), FunctionType)
    return value.__globals__ is caller.__globals__ or (value.__module__ or "").startswith(_PACKAGE)


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _encode_constant(value: object) -> bytes:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    is_constant = isinstance(value, int | float | str | tuple | np.generic)
    return repr(value).encode() if is_constant else b""


@cache
def _compile(kernel: FunctionType, check_bounds: bool) -> Any:
    from numba import cfunc
    from numba.core.caching import FunctionCache
    from numba.extending import register_jitable

    options = {"error_model": "numpy", "boundscheck": check_bounds}
    entry = copy_with_versioned_name(kernel, _install_lowering(), check_bounds)
    for function in find_python_callees(kernel):
        if (
            function not in _registered_callees
            and "NotImplementedError" not in function.__code__.co_names
        ):
            _registered_callees.add(function)
            register_jitable(forceinline=True, **options)(function)
    compile_cached = cfunc("int64(int64, int64)", cache=True, **options)
    try:
        try:
            return compile_cached(entry)
        except TRUNCATION_ERRORS:
            FunctionCache(entry).flush()
            return compile_cached(entry)
    except (RuntimeError, OSError):  # No source file, or no writable cache directory.
        return cfunc("int64(int64, int64)", **options)(entry)


@cache
def _install_lowering() -> str:
    from walkfold_features.engine import abi, lowering

    lowering.install_intrinsics()
    return copy_with_versioned_name(lowering.install_intrinsics, abi.BLOCK, abi.CALL).__qualname__
