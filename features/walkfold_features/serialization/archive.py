"""The stored format: a zip of one readable manifest and its arrays, versioned and pickle-free."""

import json
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from walkfold_features.errors import WalkfoldError
from walkfold_features.serialization.files import require_safe_outputs, write_atomically

FORMAT_VERSION = 1
MAX_COMPRESSED_BYTES = 2**24  # More would take minutes to compress, and still fit in no kernel.

_CORRUPTION_ERRORS = (
    OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError,
    zipfile.BadZipFile, lzma.LZMAError, zlib.error,
)  # fmt: skip

StateDict = dict[str, Any]
"""JSON values, with numpy arrays allowed at any depth."""


def save_archive(path: Path, kind: str, content: StateDict, compress: bool = True) -> None:
    is_finished_run = path.with_name("metrics.json").exists()
    require_safe_outputs([path], own_run=None if is_finished_run else path.parent)
    arrays: list[np.ndarray] = []

    def extract_array(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a {type(value).__name__} cannot be stored")
        arrays.append(value)
        return {"$array": len(arrays) - 1}

    manifest = {"kind": kind, "version": FORMAT_VERSION, "content": content}
    text = json.dumps(manifest, default=extract_array, indent=1)
    is_small = sum(array.nbytes for array in arrays) <= MAX_COMPRESSED_BYTES
    method = zipfile.ZIP_LZMA if compress and is_small else zipfile.ZIP_STORED
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(_create_entry("manifest.json", method), text)
        for index, array in enumerate(arrays):
            with archive.open(_create_entry(f"{index}.npy", method), "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def load_archive(path: Path, kind: str) -> StateDict:
    try:
        with zipfile.ZipFile(path) as archive:

            def insert_array(node: StateDict) -> Any:
                if node.keys() != {"$array"}:
                    return node
                with archive.open(f"{node['$array']}.npy") as file:
                    return np.load(file, allow_pickle=False)

            manifest = json.loads(archive.read("manifest.json"), object_hook=insert_array)
        stored_kind, version, content = manifest["kind"], manifest["version"], manifest["content"]
    except FileNotFoundError:
        raise WalkfoldError(f"There is no stored {kind} at {path}. Check the path.") from None
    except _CORRUPTION_ERRORS as error:
        raise WalkfoldError(
            f"{path} is not a whole stored {kind} ({error}). Copy or save it again."
        ) from error
    if stored_kind != kind:
        raise WalkfoldError(f"{path} holds a {stored_kind}, not a {kind}. Check the path.")
    check_version(version, path)
    return content


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise WalkfoldError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade walkfold."
        )


def _create_entry(name: str, method: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)  # Undated, so that equal content gives equal bytes.
    entry.compress_type = method
    return entry
