"""Readers for user-written text and TOML files."""

from pathlib import Path
from typing import Any

import tomlkit

from walkfold_features.errors import WalkfoldError

Tables = dict[str, Any]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise WalkfoldError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise WalkfoldError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def read_toml(path: Path) -> Tables:
    try:
        return tomlkit.parse(read_text(path)).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        raise WalkfoldError(
            f"{path} is not valid TOML: {error}. Quote strings, and use forward slashes in paths."
        ) from None
