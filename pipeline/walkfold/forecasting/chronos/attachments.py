"""Unpacks the weights and wheels that an export put in the kernel's dataset."""

import io
import json
import sys
import zipfile
from functools import partial
from pathlib import Path

from walkfold.core.cache import ensure_cache_entry
from walkfold.forecasting.chronos.checkpoint import CACHE_KIND
from walkfold_features import WalkfoldError

MANIFEST_FILE = "chronos.json"
"""Names the dataset's archives: `wheels`, and `weights` by checkpoint digest."""
DATASET_PATTERNS = ("*", "datasets/*/*")


def unpack_attachments(run_directory: Path, input_root: Path) -> None:
    """Make Chronos load without a network. It does nothing for a run without Chronos."""
    if not (run_directory / MANIFEST_FILE).exists():
        return
    manifest = json.loads((run_directory / MANIFEST_FILE).read_bytes())
    for digest, name in manifest["weights"].items():
        ensure_cache_entry(CACHE_KIND, digest, partial(_extract_all, _find_file(name, input_root)))
    wheels = _find_file(manifest["wheels"], input_root)
    site = ensure_cache_entry("chronos-site", wheels.name, partial(_extract_wheels, wheels))
    sys.path.insert(0, str(site))


def _find_file(name: str, root: Path) -> Path:
    for pattern in DATASET_PATTERNS:
        for path in root.glob(f"{pattern}/{name}"):
            return path
    raise WalkfoldError(
        f"Chronos needs {name}, but no dataset under {root} has that file. Upload the dataset "
        "directory that was exported with this kernel, and attach it."
    )


def _extract_all(source: Path | io.BytesIO, directory: Path) -> None:
    with zipfile.ZipFile(source) as archive:
        archive.extractall(directory)


def _extract_wheels(path: Path, directory: Path) -> None:
    """A wheel for another interpreter is skipped, which leaves the image's version in use."""
    from packaging.tags import sys_tags
    from packaging.utils import parse_wheel_filename

    supported_tags = set(sys_tags())
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if parse_wheel_filename(name)[3] & supported_tags:
                _extract_all(io.BytesIO(archive.read(name)), directory)
