"""numba's `njit`, with a reliable disk cache.

With `cache=True`, numba ignores edits to a function's callees, lets concurrent processes swap the
machine code of two signatures, and fails in read-only directories.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache, NullCache

from walkfold_features.engine.compiler import TRUNCATION_ERRORS, copy_with_versioned_name


def jit[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile `function` lazily, without the GIL and with numpy's error model."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
    dispatcher._cache = _DiskCache(function, dict(dispatcher.targetoptions))
    return dispatcher


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` to be inlined into its callers."""
    return jit(function, forceinline=True)


def jit_fastmath[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with reassociation, so rounding may differ between processor types."""
    return jit(function, fastmath={"reassoc": True, "contract": True})


class _DiskCache(NullCache):  # type: ignore[misc]
    """Uses separate cache files for each signature and code version."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        self._function, self._options = function, options

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(RuntimeError, OSError):
            cache = self._open_cache(sig, target_context)
            try:
                return cache.load_overload(sig, target_context)
            except TRUNCATION_ERRORS:
                cache.flush()
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        with suppress(RuntimeError, OSError):
            self._open_cache(sig, cres.target_context).save_overload(sig, cres)

    def _open_cache(self, signature: Any, context: Any) -> Any:
        machine = (context.codegen().magic_tuple(), numba.__version__)
        return FunctionCache(
            copy_with_versioned_name(self._function, signature, machine, self._options)
        )
