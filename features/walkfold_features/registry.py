"""Extensible registries of operators, feature sets, models and metrics, by name."""

import inspect
import linecache
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from walkfold_features.errors import WalkfoldError, suggest_name

BUILTIN_PACKAGES = ("walkfold", "walkfold_features")

_suspended: ContextVar[bool] = ContextVar("suspended", default=False)


@contextmanager
def suspend_registration() -> Iterator[None]:
    """Let a stored run's code execute without replacing the current definitions."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


class Registry[T]:
    def __init__(self, kind: str, replaceable_names: Collection[str] = ()) -> None:
        """A user's definition may replace the built-in ones in `replaceable_names`."""
        self.kind = kind
        self.replaceable_builtins: dict[str, T] = {}
        self._replaceable_names = replaceable_names
        self._items: dict[str, T] = {}
        self._origins: dict[str, str] = {}

    def add(self, name: str, item: T, definition: object = None) -> T:
        """Register `item`, which was created from the function or class `definition`.

        A user's definition may replace one of the same name, as when a notebook cell is rerun.
        """
        if _suspended.get():
            return item
        defined_by = item if definition is None else definition
        origin = getattr(defined_by, "__qualname__", name)
        if defined_by.__module__.partition(".")[0] in BUILTIN_PACKAGES:
            if name in self._replaceable_names:
                self.replaceable_builtins[name] = item
                self._items.setdefault(name, item)
                return item
            origin = f"{defined_by.__module__}.{origin}"
        else:
            _cache_source(defined_by)
        if self._origins.setdefault(name, origin) != origin:
            raise WalkfoldError(
                f"The {self.kind} name {name!r} is taken by {self._origins[name]}. "
                "Choose another name."
            )
        self._items[name] = item
        return item

    def __getitem__(self, name: str) -> T:
        if name not in self._items:
            raise WalkfoldError(
                f"There is no {self.kind} named {name!r}. {suggest_name(name, self)}"
            )
        return self._items[name]

    def __contains__(self, name: str) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._items))

    def items(self) -> list[tuple[str, T]]:
        return [(name, self._items[name]) for name in self]


def _cache_source(definition: object) -> None:
    """Cache the definition's file now, since it may be edited before a run stores it."""
    if inspect.isfunction(definition):
        file = inspect.unwrap(definition).__code__.co_filename
    else:
        file = getattr(sys.modules.get(definition.__module__), "__file__", None) or ""
    linecache.checkcache(file)
    linecache.getlines(file)
