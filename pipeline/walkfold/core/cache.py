"""A content-addressed cache: directories of derived data, named by a hash of their inputs."""

import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from walkfold_features.errors import WalkfoldError
from walkfold_features.serialization.files import write_atomically

DIGEST_LENGTH = 32
DEFAULT_GIGABYTES = 20
MANIFEST_FILE = ".sizes"
"""The size of each file of an entry, by which a truncated or missing one is detected."""


def get_cache_root() -> Path:
    return Path(os.environ.get("WALKFOLD_CACHE") or user_cache_path("walkfold"))


def compute_digest(*parts: Any) -> str:
    """Hash JSON values."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:DIGEST_LENGTH]


def compute_file_digest(path: Path) -> str:
    """Hash a file's bytes. Its size and modification time would miss some edits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def find_cache_entry(kind: str, key: str) -> Path | None:
    """Return the directory for `key`, if it has been built and is intact."""
    directory = _get_entry_path(kind, key)
    return directory if touch_cache_entry(directory) else None


def touch_cache_entry(directory: Path) -> bool:
    """Mark an entry as recently used, and return whether it is intact."""
    try:
        os.utime(directory)
    except FileNotFoundError:
        return False
    return _is_intact(directory)


def ensure_cache_entry(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """Return the directory for `key`, which `build` fills unless it is already intact."""
    directory = _get_entry_path(kind, key)
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WalkfoldError(
            f"The cache directory {directory.parent} cannot be made: {error.strerror}. "
            "Set WALKFOLD_CACHE to a directory that you can write to."
        ) from error
    with FileLock(directory.with_suffix(".lock")):
        if not _is_intact(directory):
            if directory.exists():
                shutil.rmtree(directory)
            for incomplete in directory.parent.glob(f".{directory.name}.*"):
                shutil.rmtree(incomplete)
            with write_atomically(directory) as temporary:
                temporary.mkdir()
                build(temporary)
                _write_manifest(temporary)
            _evict_entries()
        directory.touch()
    return directory


def _write_manifest(entry: Path) -> None:
    files = (path for path in entry.rglob("*") if path.is_file())
    sizes = {path.relative_to(entry).as_posix(): path.stat().st_size for path in files}
    (entry / MANIFEST_FILE).write_text(json.dumps(sizes), encoding="ascii")


def _is_intact(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / MANIFEST_FILE).read_bytes())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _get_entry_path(kind: str, key: str) -> Path:
    return get_cache_root() / kind / compute_digest(key, compute_source_digests())


def _get_max_bytes() -> float:
    gigabytes = os.environ.get("WALKFOLD_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise WalkfoldError(
            f"WALKFOLD_CACHE_GB is a number of gigabytes, not {gigabytes!r}. Write it like 50."
        ) from None


def _evict_entries() -> None:
    """Delete the least recently used entries, except those that a process may be using."""
    limit = _get_max_bytes()
    with suppress(FileNotFoundError):  # Another process is evicting too.
        # Only entries of `ensure_cache_entry`, which have a lock file of the same name.
        locks = get_cache_root().glob(f"*/{'[0-9a-f]' * DIGEST_LENGTH}.lock")
        entries = [lock.with_suffix("") for lock in locks if lock.with_suffix("").is_dir()]
        total_bytes = 0
        for directory in sorted(entries, key=lambda directory: -directory.stat().st_mtime):
            total_bytes += sum(file.stat().st_size for file in directory.rglob("*"))
            if total_bytes > limit and _is_idle(directory):
                # Renamed first, so that a partly deleted entry is never found.
                shutil.rmtree(directory.rename(directory.with_name(f".{directory.name}.evicted")))


def _is_idle(directory: Path) -> bool:
    # A run maps its arrays at once, but reads its rows again after even the longest search.
    hours = 7 * 24 if directory.parent.name == "data" else 1
    return time.time() - directory.stat().st_mtime > 3600 * hours


@functools.cache
def compute_source_digests() -> list[str]:
    """Hash walkfold's source, since another release may compute other values."""
    import walkfold_features

    roots = (Path(__file__).parents[1], Path(walkfold_features.__file__).parent)
    return [compute_file_digest(file) for root in roots for file in sorted(root.rglob("*.py"))]
