"""Captures a user's function or class as standalone source, and loads it again.

A run stores that source, so that it outlives edits and can be shipped in a kernel.
"""

import ast
import builtins
import functools
import hashlib
import inspect
import linecache
import re
import site
import symtable
import sys
import sysconfig
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from walkfold_features.errors import WalkfoldError
from walkfold_features.registry import BUILTIN_PACKAGES, suspend_registration
from walkfold_features.serialization.import_map import get_stored_source, mark_as_stored

SOURCE_HEADER = "from __future__ import annotations\n"
SPECIAL_FLOATS_IMPORT = "from math import inf, nan\n"
KAGGLE_PYTHON_VERSION = (3, 12)
RESTORED_PREFIX = "walkfold_restored_"


def serialize_definition(name: str, definition: Any) -> dict[str, str]:
    """Return the registry name of `definition`, with its source if it is user-defined."""
    definition = unwrap_definition(definition)
    if not is_user_defined(definition):
        return {"name": name}
    return {"name": name, "defines": definition.__name__, "source": capture_source(definition)}


def load_definition(stored: dict[str, str], registry: Any) -> Any:
    """Return the definition that `serialize_definition` described."""
    if "source" in stored:
        return execute_definition(stored["source"], stored["defines"])
    definition = registry[stored["name"]]
    builtin = registry.replaceable_builtins.get(stored["name"])
    # A user's definition would have been stored as source, so the name refers to the built-in one.
    return builtin if builtin and is_user_defined(unwrap_definition(definition)) else definition


def capture_source(definition: Any) -> str:
    """Return the source of `definition`, after the imports, constants and helpers that it uses."""
    definition = unwrap_definition(definition)
    if stored_source := get_stored_source(definition):
        return stored_source
    collector = _SourceCollector()
    collector.add_definition(definition)
    uses_specials = any(re.search(r"= .*\b(inf|nan)\b", line) for line in collector.statements)
    return "\n".join([SOURCE_HEADER + SPECIAL_FLOATS_IMPORT * uses_specials, *collector.statements])


def execute_definition(source: str, name: str) -> Any:
    """Execute captured `source` without registering anything, and return its global `name`."""
    return getattr(_execute_source(source), name)


def is_user_defined(definition: Any) -> bool:
    """Whether `definition` is the user's own, as opposed to walkfold's or a library's."""
    module = definition.__name__ if inspect.ismodule(definition) else definition.__module__
    package = module.partition(".")[0]
    if package in BUILTIN_PACKAGES or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    libraries = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))
    return package == "__main__" or file is None or not file.startswith(libraries)


def unwrap_definition(value: Any) -> Any:
    return value if inspect.isclass(value) else inspect.unwrap(value)


class _SourceCollector:
    def __init__(self) -> None:
        self.statements: list[str] = []
        self._values_by_name: dict[str, Any] = {}

    def add_definition(self, definition: Any) -> None:
        definition_name = definition.__name__
        if not self._register_name(definition_name, definition):
            return
        text, namespace = _read_source(definition)
        scope = symtable.symtable(SOURCE_HEADER + text, definition_name, "exec")
        for name in sorted({*_iter_global_names(scope)} - {definition_name, "annotations"}):
            if name in namespace:
                self._add_dependency(name, namespace[name], text)
            elif not hasattr(builtins, name) and not name.startswith("__"):
                raise WalkfoldError(
                    f"{definition_name} uses the name {name!r}, which is not defined at the top "
                    "level of its file or notebook. Define it there."
                )
        self.statements.append(text)
        if inspect.isclass(definition):  # Its constants may have been set since.
            for name, value in vars(definition).items():
                if not name.startswith("_") and _is_literal(value):
                    self.statements.append(f"{definition_name}.{name} = {value!r}")
        else:
            _require_same_defaults(definition, text, namespace)

    def _register_name(self, name: str, value: Any) -> bool:
        """Return whether `name` is new. Raise if it already has another value."""
        if name not in self._values_by_name:
            self._values_by_name[name] = value
            return True
        previous = self._values_by_name[name]
        if previous is value or (_is_literal(value) and repr(previous) == repr(value)):
            return False
        raise WalkfoldError(
            f"Code stored with a run has one meaning for each name, but {name!r} has two. "
            "Rename one, or pass what differs as an argument."
        )

    def _add_dependency(self, name: str, value: Any, text: str) -> None:
        inner = unwrap_definition(value) if callable(value) else value
        if (inspect.isfunction(inner) or inspect.isclass(inner)) and is_user_defined(inner):
            self.add_definition(inner)
            if name != inner.__name__ and self._register_name(name, inner):
                self.statements.append(f"{name} = {inner.__name__}")
            return
        if self._register_name(name, value):
            self.statements.append(_format_binding(name, value))
        if inspect.ismodule(value):
            parts = sorted({*re.findall(rf"\b{name}\.(\w+)", text)})
            submodules = (f"{value.__name__}.{part}" for part in parts)
            self.statements += [
                f"__import__({path!r})" for path in submodules if path in sys.modules
            ]


def _format_binding(name: str, value: Any) -> str:
    if inspect.ismodule(value) and not is_user_defined(value):
        return f"import {value.__name__} as {name}"
    if module_name := _find_public_module(value):
        return f"from {module_name} import {value.__name__} as {name}"
    if isinstance(value, np.ndarray | np.generic):
        constructor, items = ("array", value.tolist()) if value.size else ("empty", value.shape)
        return f"import numpy\n{name} = numpy.{constructor}({items!r}, {str(value.dtype)!r})[()]"
    if _is_literal(value):
        return f"{name} = {value!r}"
    raise WalkfoldError(
        f"Code stored with a run may use functions, classes, libraries and plain constants, "
        f"but {name!r} is a {type(value).__name__}. Build it inside the function, or, if it "
        "is a module of your own, import the names that you need from it."
    )


def _require_same_defaults(function: Any, text: str, namespace: dict[str, Any]) -> None:
    """A default such as `q=q` in a loop was read from a name that has changed since."""
    [node] = ast.parse(text).body
    assert isinstance(node, ast.FunctionDef)
    default_nodes = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
    default_values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for expression, value in zip(map(ast.unparse, default_nodes), default_values, strict=True):
        if repr(eval(expression, dict(namespace))) != repr(value):
            raise WalkfoldError(
                f"A default of {function.__name__} is {value!r}, but `{expression}` has changed "
                "since, so its source no longer says so. Make it in a function that takes the "
                "value as an argument."
            )


def _find_public_module(value: Any) -> str | None:
    """Return the shortest module path that exports `value`, which is the most stable."""
    parts = (getattr(value, "__module__", None) or "").split(".")
    module_names = [".".join(parts[: length + 1]) for length in range(len(parts))] + ["numpy"]
    name = getattr(value, "__name__", "")
    exporters = (m for m in module_names if getattr(sys.modules.get(m), name, ...) is value)
    return next(exporters, None)


def _is_literal(value: Any) -> bool:
    if type(value) is dict:
        return _is_literal(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def _iter_global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (s.get_name() for s in scope.get_symbols() if s.is_global() and s.is_referenced())
    for child in scope.get_children():
        yield from _iter_global_names(child)


def _read_source(definition: Any) -> tuple[str, dict[str, Any]]:
    """Return the source and the namespace of `definition`. Classes are found through a method,
    because a notebook keeps no record of the cell that made a class."""
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    functions = [inspect.unwrap(member) for member in members if callable(member)]
    functions = [f for f in functions if getattr(f, "__module__", "") == definition.__module__]
    functions = [f for f in functions if inspect.isfunction(f)]
    module = sys.modules.get(definition.__module__)
    file = functions[0].__code__.co_filename if functions else getattr(module, "__file__", "")
    line = functions[0].__code__.co_firstlineno if functions else None
    lines = linecache.getlines(file)
    for node in ast.walk(ast.parse("".join(lines))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == definition.__name__:
            first = min(part.lineno for part in (node, *node.decorator_list))
            if line is None or first <= line <= (node.end_lineno or first):
                namespace = dict(functions[0].__globals__ if functions else vars(module))
                for function in functions:
                    namespace |= inspect.getclosurevars(function).nonlocals
                return _dedent_source("".join(lines[first - 1 : node.end_lineno]), node), namespace
    raise WalkfoldError(
        f"The source of {definition.__name__} cannot be found, and a run must store it. "
        "Write it with `def` or `class` in a file or a notebook cell."
    )


def _dedent_source(text: str, node: ast.AST) -> str:
    """Return `text` dedented, or unparse `node` if dedenting would change its meaning.

    Unparsing also restores the parentheses of `except A, B`, which Kaggle's Python needs.
    """
    with suppress(SyntaxError):
        dedented = textwrap.dedent(text)
        reparsed = ast.parse(dedented, feature_version=KAGGLE_PYTHON_VERSION).body[0]
        if ast.dump(reparsed) == ast.dump(node):
            return dedented
    return ast.unparse(node) + "\n"


@functools.cache
def _get_source_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="walkfold-")


@functools.cache
def _execute_source(source: str) -> ModuleType:
    name = RESTORED_PREFIX + hashlib.sha256(source.encode()).hexdigest()[:16]
    path = Path(_get_source_directory().name, f"{name}.py")
    path.write_text(source, encoding="utf-8")  # numba's cache needs a real file.
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    mark_as_stored(module, source)
    with suspend_registration():
        exec(compile(source, path, "exec"), vars(module))
    return module
