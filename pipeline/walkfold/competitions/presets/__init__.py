"""Each preset is a partial experiment.toml, with a module for its hooks and feature sets."""

import tomllib
from pathlib import Path
from typing import Any

from walkfold.competitions.presets import hull, jane_street, jpx, mitsui, optiver, ubiquant
from walkfold.core.table_files import find_table_file, scan_table_file
from walkfold_features import Keys, WalkfoldError
from walkfold_features.errors import suggest_name

PRESET_DIRECTORY = Path(__file__).parent


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.toml"))


def load_preset(name: str) -> dict[str, Any]:

    if name not in list_presets():
        raise WalkfoldError(
            f"There is no preset named {name!r}. {suggest_name(name, list_presets())}"
        )
    return tomllib.loads((PRESET_DIRECTORY / f"{name}.toml").read_text(encoding="utf-8"))


def detect_preset(directory: Path) -> str | None:
    """Return the preset whose asset table or training columns are in `directory`.

    Either suffices, so that a missing one is reported later by name.
    """
    if not directory.is_dir():
        return None
    return next((n for n in list_presets() if _matches_preset(directory, load_preset(n))), None)


def _matches_preset(directory: Path, settings: dict[str, Any]) -> bool:
    data, target = settings["data"], settings["target"]
    if "assets" in data and find_table_file(directory, data["assets"]):
        return True
    required_columns = set(Keys(data["time"], data["asset"] or None).columns)
    if "formula" not in target:
        required_columns.add(target["column"])
    train = find_table_file(directory, data["train"])
    return train is not None and required_columns <= _read_column_names(train)


def _read_column_names(path: Path) -> set[str]:
    import polars as pl

    try:
        return set(scan_table_file(path).collect_schema())
    except (pl.exceptions.PolarsError, OSError, ValueError):
        return set()  # Published competition files are always readable.
