"""Packs what a kernel needs to run Chronos offline: its weights, and wheels."""

import subprocess
import sys
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from walkfold.core.cache import compute_digest, ensure_cache_entry
from walkfold.core.progress import log_info
from walkfold.forecasting.chronos.checkpoint import Checkpoint, list_model_files, require_chronos
from walkfold_features import WalkfoldError
from walkfold_features.serialization.files import write_atomically
from walkfold_features.serialization.user_code import KAGGLE_PYTHON_VERSION

PYTHON_VERSION = ".".join(map(str, KAGGLE_PYTHON_VERSION))
OMITTED_PACKAGES = {"numpy", "packaging", "pandas", "psutil", "pyyaml", "torch", "typer", "hf-xet"}
"""Kaggle's image has these, except for hf-xet, which only downloads."""
PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 36)))
MARKER_ENVIRONMENT = {
    "python_version": PYTHON_VERSION,
    "python_full_version": f"{PYTHON_VERSION}.0",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
    "os_name": "posix",
    "extra": "",
}


class WheelDownloadError(WalkfoldError):
    """pip could not fetch the kernel's wheels."""


@dataclass(frozen=True)
class ChronosDataset:
    manifest: dict[str, object]
    archives: dict[str, list[Path]]
    """The files to pack, by the archive's name."""

    @classmethod
    def collect(cls, checkpoints: Iterable[Checkpoint], suffix: str) -> "ChronosDataset":
        require_chronos()
        requirements = list_requirements()
        key = compute_digest(requirements, PYTHON_VERSION)
        directory = ensure_cache_entry("wheels", key, lambda to: download_wheels(requirements, to))
        wheels, weights = f"wheels-{key}{suffix}", {}
        archives = {wheels: sorted(directory.glob("*.whl"))}
        for checkpoint in checkpoints:
            name = weights[checkpoint.digest] = f"weights-{checkpoint.digest}{suffix}"
            archives[name] = list_model_files(checkpoint.find_directory())
        return cls({"wheels": wheels, "weights": weights}, archives)

    def write_archives(self, directory: Path) -> None:
        """Flat archives, since `kaggle datasets create` skips subdirectories."""
        for name, paths in self.archives.items():
            with (
                write_atomically(directory / name) as temporary_path,
                zipfile.ZipFile(temporary_path, "w", strict_timestamps=False) as archive,
            ):
                for path in paths:
                    archive.write(path, path.name)


def list_requirements() -> list[str]:
    """Return chronos-forecasting and its dependencies on Kaggle, at the installed versions."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    pending, pinned = [Requirement("chronos-forecasting")], {}
    for requirement in pending:
        name, marker = canonicalize_name(requirement.name), requirement.marker
        is_required = marker is None or marker.evaluate(MARKER_ENVIRONMENT)
        if is_required and name not in pinned and name not in OMITTED_PACKAGES:
            pinned[name] = f"{name}{requirement.specifier}"
            with suppress(metadata.PackageNotFoundError):  # Only Kaggle's platform requires it.
                pinned[name] = f"{name}=={metadata.version(name)}"
                pending += map(Requirement, metadata.requires(name) or ())
    return sorted(pinned.values())


def download_wheels(requirements: Sequence[str], directory: Path) -> None:
    log_info(f"Downloading {len(requirements)} wheels for the kernel.")
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    command += ["--no-deps", "--only-binary=:all:", f"--python-version={PYTHON_VERSION}"]
    command += [*(f"--platform={each}" for each in PLATFORMS), f"--dest={directory}"]
    process = subprocess.run([*command, *requirements], capture_output=True, text=True)
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2]
        raise WheelDownloadError(
            f"The kernel needs wheels for Chronos, but pip could not download them ({reason}). "
            "Run `walkfold export` where pip reaches a package index."
        )
