"""Locates a competition's files, for the layers that cannot import `ingest`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from walkfold_features import WalkfoldError

if TYPE_CHECKING:
    import polars as pl

COMPRESSED_SUFFIXES = tuple(f".csv.{suffix}" for suffix in ("gz", "zip", "bz2", "xz", "zst", "lz4"))
ALTERNATIVE_SUFFIXES = (".parquet", ".csv", *COMPRESSED_SUFFIXES, ".feather", ".tsv", "")


def find_table_file(directory: Path, name: str) -> Path | None:
    """Return the file or directory `name`, or else the same table in another format."""
    path = directory / name
    candidates = [path, *(path.with_name(path.stem + suffix) for suffix in ALTERNATIVE_SUFFIXES)]
    return next((candidate for candidate in candidates if candidate.exists()), None)


def require_table_file(directory: Path, name: str, setting: str) -> Path:
    if path := find_table_file(directory, name):
        return path
    raise WalkfoldError(f"{directory} has no {name}. Put the file there, or correct {setting}.")


def scan_table_file(path: Path) -> pl.LazyFrame:
    """Scan a machine-written table without format inference. CSV columns stay text."""
    import polars as pl

    if path.is_dir():
        parts = (pl.scan_parquet(part, glob=False) for part in sorted(path.rglob("*.parquet")))
        return pl.concat(parts, how="diagonal_relaxed")
    if path.suffix == ".parquet":
        return pl.scan_parquet(path, glob=False)
    if path.suffix == ".feather":
        return pl.scan_ipc(path)
    return pl.scan_csv(path, infer_schema=False, glob=False)
