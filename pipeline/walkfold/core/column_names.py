"""Column name matching, and the roles that conventional names imply."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from walkfold_features.errors import WalkfoldError, suggest_name

if TYPE_CHECKING:
    import polars as pl

ASSET_COLUMN = "asset"
"""The column created for assets named by file names or by a wide table's header."""
# Normalized names, the most likely first.
DATE_NAMES = ("datetime", "date", "tradedate", "datum", "dato", "fecha")
TIME_NAMES = (
    *("timestamp", *DATE_NAMES, "opentime", "time", "unix", "unixtime", "unixtimestamp", "epoch"),
    *("gmttime", "localtime", "ts", "ds", "dt", "dateid", "timeid", "day", "step", "period", "t"),
)
ASSET_NAMES = (
    *("assetid", "asset", "symbol", "symbolid", "ticker", "stockid", "stock", "investmentid"),
    *("securitiescode", "instrument", "instrumentid", "uniqueid", "seriesid", "permno", "isin"),
)
AMBIGUOUS_ASSET_NAMES = ("pair", "coin", "code", "sym", "id", "name")
DEFAULT_DATETIME_COLUMN = "datetime"


@lru_cache(maxsize=2**16)  # Each name of a wide table is normalized many times.
def normalize_name(name: str) -> str:
    """Remove case, spaces and punctuation: `<Open Time>` becomes `opentime`."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def is_time_name(name: str) -> bool:
    normalized = normalize_name(name)
    return normalized in TIME_NAMES or normalized.endswith(("time", "timestamp", "date"))


def is_asset_name(name: str) -> bool:
    return normalize_name(name) in ASSET_NAMES + AMBIGUOUS_ASSET_NAMES


def is_identifier_name(name: str) -> bool:
    return is_asset_name(name) or re.search(r"[\W_](?i:id)$|[a-z]I[dD]$", name) is not None


def is_padded_identifier(text: pl.Series) -> bool:
    """Return whether `text` has zero-padded ids such as 007, which must stay text."""
    return is_identifier_name(text.name) and text.str.contains("^0[0-9]+$").any()


def rank_columns(columns: Iterable[str], ranked_names: tuple[str, ...]) -> list[str]:
    """Return the columns whose normalized name is in `ranked_names`, in that order."""
    matches = [column for column in columns if normalize_name(column) in ranked_names]
    return sorted(matches, key=lambda column: ranked_names.index(normalize_name(column)))


def match_column(name: str, columns: Iterable[str]) -> str | None:
    """Return the column `name`, or else the only one that differs in case or punctuation."""
    matches = [column for column in columns if normalize_name(column) == normalize_name(name)]
    if name in matches:
        return name
    return matches[0] if len(matches) == 1 else None


def split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def require_column(name: str, columns: list[str]) -> str:
    if (column := match_column(name, columns)) is None:
        raise WalkfoldError(f"The data has no column {name!r}. {suggest_name(name, columns)}")
    return column


def normalize_case(frame: pl.LazyFrame, names: Iterable[str]) -> pl.LazyFrame:
    """Rename columns to those of `names` that they match apart from case and punctuation."""
    columns, expected = frame.collect_schema().names(), set(names)
    renames = {match_column(name, columns): name for name in sorted(expected - set(columns))}
    return frame.rename({old: new for old, new in renames.items() if old and old not in expected})


def move_index_to_columns(frame: Any) -> Any:
    """Convert a named or datetime pandas index to columns. Return other frames unchanged."""
    if not hasattr(frame, "reset_index"):
        return frame
    if frame.index.name is None and frame.index.dtype.kind == "M":
        frame = frame.rename_axis(DEFAULT_DATETIME_COLUMN)
    levels = [name for name in frame.index.names if name and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def match_pattern(pattern: str, names: Collection[str]) -> list[str]:
    """Return the name equal to `pattern` if there is one, else the names that match it as a glob.

    So "x[1]" selects the column "x[1]", and selects "x1" only if there is no such column.
    """
    if pattern in names:
        return [pattern]
    return [name for name in names if fnmatchcase(name, pattern)]


def match_patterns(patterns: Collection[str], names: Collection[str]) -> set[str]:
    """Return the names that any of `patterns` selects."""
    return {name for pattern in patterns for name in match_pattern(pattern, names)}
