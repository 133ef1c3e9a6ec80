"""Runs the user's Python files, which register what they define."""

import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from walkfold.core.cache import compute_digest
from walkfold.core.toml import read_text
from walkfold_features import WalkfoldError
from walkfold_features.serialization.import_map import mark_as_stored

MODULE_PREFIX = "walkfold_user_"


def execute_user_file(path: Path) -> None:
    text = read_text(path)
    module = ModuleType(MODULE_PREFIX + compute_digest(str(path)))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    is_stored = path.parent.name == "code" and (path.parent.parent / "features.json").exists()
    if is_stored:
        mark_as_stored(module, text)  # It is the copy in a run directory.
    # An entry without an mtime is never refreshed, so the source that a run stores is the source
    # that ran, even if the file is saved again meanwhile.
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    sys.path.insert(0, str(path.parent))
    try:
        with locate_user_errors():
            exec(compile(text, path, "exec"), vars(module))
    except SyntaxError as error:
        raise WalkfoldError(f"{path.name}, line {error.lineno}: {error.msg}.") from error
    finally:
        sys.path.remove(str(path.parent))
    if is_stored and (path.parent.parent / "identity").exists() and not hasattr(module, path.stem):
        raise WalkfoldError(f"{path} is truncated, or lacks {path.stem!r}. Copy the run again.")


@contextmanager
def locate_user_errors() -> Iterator[None]:
    """Raise an error from the user's files as a WalkfoldError with its file and line."""
    try:
        yield
    except Exception as error:
        locations = [
            f"{Path(frame.f_code.co_filename).name}, line {line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").startswith(MODULE_PREFIX)
        ]
        if not locations:
            raise
        prefix = "" if isinstance(error, WalkfoldError) else f"{type(error).__name__}: "
        raise WalkfoldError(f"{locations[-1]}: {prefix}{error}") from error
