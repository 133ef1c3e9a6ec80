"""Softmax, and thread limits for BLAS and OpenMP.

Idle OpenMP threads are kept from busy-waiting, which stalls a fit on a shared machine.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from walkfold.core.jit import jit
from walkfold_features.engine.parallel import get_thread_count, limit_thread_count

_lock = threading.Lock()
_limits = ExitStack()
_reference_count = 0

MIN_VALUES_PER_THREAD = 1_000_000
"""With fewer feature values per thread, synchronising threads costs more than they save."""


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, since its rounding depends on the thread count.

    The limit is process-wide, so it is reference-counted across threads.
    """
    global _reference_count
    with _lock:
        blas = _get_blas_controller("scipy.linalg" in sys.modules)
        if any(library.num_threads > 1 for library in blas.lib_controllers):
            _limits.enter_context(blas.limit(limits=1))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _limits.close()


def softmax(logits: np.ndarray) -> np.ndarray:
    columns = np.ascontiguousarray(logits.T)  # numpy is slow along a short last axis.
    exponentials = np.exp(columns - columns.max(axis=0))
    return normalize_rows(np.ascontiguousarray(exponentials.T))


@jit
def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Divide each row by its sum, in place."""
    for row in range(len(values)):
        total = 0.0
        for column in range(values.shape[1]):
            total += values[row, column]
        for column in range(values.shape[1]):
            values[row, column] /= total
    return values


def choose_fit_thread_count(value_count: int, available_count: int) -> int:
    return max(1, min(available_count, value_count // MIN_VALUES_PER_THREAD))


@contextmanager
def limit_threads(thread_count: int | None) -> Iterator[None]:
    """BLAS gets one thread whatever `thread_count` is, since its rounding depends on the count."""
    from threadpoolctl import ThreadpoolController

    import_module("scipy.linalg")  # Its own BLAS must be loaded to be limited.
    openmp = ThreadpoolController().select(user_api="openmp")
    with limit_thread_count(thread_count), limit_blas_threads(), ExitStack() as stack:
        stack.enter_context(openmp.limit(limits=get_thread_count()))
        for runtime in openmp.lib_controllers:
            _stop_busy_waiting(runtime.dynlib, stack)
        yield


@cache
def _get_blas_controller(has_scipy: bool) -> Any:
    """scipy loads a second BLAS, so `has_scipy` is part of the cache key."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _stop_busy_waiting(runtime: Any, stack: ExitStack) -> None:
    """For an OpenMP runtime that was loaded before `import walkfold` set OMP_WAIT_POLICY."""
    if hasattr(runtime, "kmp_set_defaults"):  # LLVM's and Intel's.
        runtime.kmp_set_defaults(b"KMP_BLOCKTIME=0")
    elif hasattr(runtime, "GOMP_parallel"):
        # libgomp has no such call, but spins 100 times rather than 300,000 while it manages more
        # threads than there are CPUs (see GOMP_SPINCOUNT in its manual). A team of sleeping
        # threads meets that condition, and lasts as long as the thread that started it.
        team_owner = stack.enter_context(ThreadPoolExecutor(1))
        no_op = ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p)
        team_size = (os.cpu_count() or 1) + 1
        team_owner.submit(runtime.GOMP_parallel, no_op, None, team_size, 0).result()
