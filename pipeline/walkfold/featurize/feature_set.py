"""Resolves an experiment's feature set, and rejects features that are unavailable at inference."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from math import tau
from pathlib import Path

import numpy as np
import polars as pl

from walkfold.config.settings import ExperimentConfig
from walkfold.config.user_code import locate_user_errors
from walkfold.core.column_names import match_pattern
from walkfold.core.toml import read_text
from walkfold.featurize.categories import bind_categories, get_text_columns
from walkfold.ingest.dataset import Dataset
from walkfold.ingest.roles import TRAIN_ONLY_ROLES, ColumnRoles, Role
from walkfold.splits.timeline import has_calendar
from walkfold_features import (
    FEATURE_SETS,
    Expr,
    FeatureSet,
    Keys,
    WalkfoldError,
    by_asset,
    calendar,
    col,
    time_value,
)
from walkfold_features.errors import suggest_name
from walkfold_features.expr.node import walk_graph
from walkfold_features.ops.pointwise import COLUMN
from walkfold_features.registry import BUILTIN_PACKAGES

KEY_FEATURE_SET = "calendar_and_asset"
MAX_INDICATORS_PER_COLUMN = 64
SAMPLE_STEP_COUNT = 20_000
DAYS_PER_YEAR = 365.25
BAR_PARTS = ("high", "low", "volume")


def build_key_features(dataset: Dataset) -> dict[str, Expr]:
    """Return elapsed time, calendar parts and asset indicators."""
    first_time, last_time = dataset.summary.first_time, dataset.summary.last_time
    features = {"elapsed_time": (time_value() - first_time) / max(1, last_time - first_time)}
    if has_calendar(dataset.keys):
        features |= _build_calendar_features(dataset)
    return features | _build_asset_indicators(dataset)


def _build_calendar_features(dataset: Dataset) -> dict[str, Expr]:
    """Return the calendar parts that vary in the data, also encoded for linear models."""
    weekday, hour = calendar("weekday"), calendar("hour")
    candidates = {part: calendar(part) for part in ("minute", "hour", "weekday", "day")}
    candidates |= {f"weekday_{value}": weekday == value for value in range(1, 8)}
    candidates |= {f"hour_{value}": hour == value for value in range(24)}
    keys, summary = dataset.keys, dataset.summary
    # With less than a year of rows, an annual cycle would be extrapolated from a part of it.
    if summary.last_time - summary.first_time >= keys.to_time_units("364d"):
        angle = calendar("ordinal_day") * (tau / DAYS_PER_YEAR)
        candidates |= {part: calendar(part) for part in ("month", "ordinal_day")}
        candidates |= {"annual_sin": angle.sin(), "annual_cos": angle.cos()}
    steps = dataset.scan_rows().select(pl.selectors.by_name(*keys.time_columns)).unique()
    sample = steps.sort(pl.all()).head(SAMPLE_STEP_COUNT).collect(engine="streaming")
    values = FeatureSet(candidates, **replace(keys, asset=None).to_dict()).transform(sample)
    is_varying = np.ptp(values.to_numpy(), axis=0) > 0
    is_varying |= np.isin(values.columns, ("month", "ordinal_day", "annual_sin", "annual_cos"))
    return {name: candidates[name] for name in np.array(values.columns)[is_varying].tolist()}


def _build_asset_indicators(dataset: Dataset) -> dict[str, Expr]:
    """One-hot encode each asset column of low cardinality, and make the others categorical."""
    keys = dataset.keys
    if not keys.asset_columns:
        return {}
    assets = dataset.scan_rows().select(pl.selectors.by_name(*keys.asset_columns)).unique()
    table = assets.sort(pl.all()).collect(engine="streaming")
    asset_ids = keys.read_asset_ids(table)
    indicators = {
        f"{column.name}={value}": by_asset(
            dict.fromkeys(asset_ids[column.eq_missing(value).to_numpy()].tolist(), 1)
        ).fill_null(0)
        for column in table
        if 1 < column.n_unique() <= MAX_INDICATORS_PER_COLUMN
        for value in column.unique(maintain_order=True)
    }
    others = [column.name for column in table if column.n_unique() > MAX_INDICATORS_PER_COLUMN]
    return indicators | {name: col(name).categorical() for name in others}


def build_feature_set(
    experiment: ExperimentConfig,
    dataset: Dataset,
    roles: ColumnRoles,
    inline: Sequence[Mapping[str, Expr]],
    coded_columns: Collection[str] = (),
) -> FeatureSet:
    """`inline` holds the features that were passed as expressions rather than by name.

    `coded_columns` are numeric columns whose dtype in the source frame was categorical.
    """
    groups = [*(_load_named_set(name, dataset) for name in experiment.features), *inline]
    if experiment.columns:
        groups.append(_select_raw_columns(experiment.columns, dataset, roles))
    keys = dataset.keys.to_dict()
    expressions = FeatureSet(
        groups or [_build_default_features(dataset, roles)], **keys
    ).expressions
    dropped = match_patterns(experiment.drop, expressions, "drop")
    kept = {name: expr for name, expr in expressions.items() if name not in dropped}
    coded = {col(name).digest for name in coded_columns}
    declared = {name for name, expr in kept.items() if expr.digest in coded}
    declared.update(match_patterns(experiment.categorical, expressions, "categorical"))
    kept = bind_categories(kept, dataset, declared)
    _require_numeric_constants(kept, dataset)
    features = _bind_to_dataset(kept, dataset, dataset.keys)
    _require_servable(features, dataset, roles)
    return features


def find_builtin_features(features: FeatureSet, dataset: Dataset) -> set[str]:
    """Return the names of the features whose expression occurs in a built-in set."""
    factories = [factory for _, factory in FEATURE_SETS.items()]
    builtin = (
        factory()
        for factory in factories
        if factory.__module__.partition(".")[0] in BUILTIN_PACKAGES
    )
    sets = [*builtin, _build_price_features(dataset.competition.target.of, dataset.columns)]
    numbered = {str(n): each for n, each in enumerate(e for one in sets for e in one.values())}
    # With a unit, so that no set is rejected for its durations.
    planned = _bind_to_dataset(numbered, dataset, replace(dataset.keys, time_unit="ns"))
    builtin_digests = {each.digest for each in planned.expressions.values()}
    return {name for name, each in features.expressions.items() if each.digest in builtin_digests}


def find_bar_columns(close: str, columns: Iterable[str]) -> dict[str, str]:
    """Return the high, low and volume columns for `close`, if the data has all three."""
    by_folded_name = {name.casefold(): name for name in columns}
    matches = {part: by_folded_name[part] for part in BAR_PARTS if part in by_folded_name}
    return matches if len(matches) == len(BAR_PARTS) and close.casefold() == "close" else {}


def _bind_to_dataset(expressions: Mapping[str, Expr], dataset: Dataset, keys: Keys) -> FeatureSet:
    # Ticks lack the asset table's columns, so they become constants of the plan.
    constants = {name: by_asset(values) for name, values in dataset.asset_constants.items()}
    return FeatureSet(expressions, **keys.to_dict()).substitute(constants)


def _require_numeric_constants(expressions: Mapping[str, Expr], dataset: Dataset) -> None:
    """The asset table's text becomes hashes, on which arithmetic would raise no error."""
    texts = dataset.asset_constants.keys() & get_text_columns(dataset)
    for node in walk_graph(expressions.values()) if texts else ():
        if node.operator is COLUMN and (name := node.arguments["name"]) in texts:
            raise WalkfoldError(
                f"Features compute with numbers, and {name!r} in the asset file holds text. "
                f"Compare it with a string, group by it, or use col({name!r}).categorical()."
            )


def _load_named_set(name: str, dataset: Dataset) -> Mapping[str, Expr]:
    if name == KEY_FEATURE_SET:
        return build_key_features(dataset)
    if not name.endswith(".json"):
        with locate_user_errors():
            return FEATURE_SETS[name]()
    try:
        return FeatureSet.from_dict(json.loads(read_text(Path(name)))).expressions
    except (ValueError, KeyError, TypeError):
        raise WalkfoldError(f"{name} is not a run's features.json. Check the path.") from None


def _build_default_features(dataset: Dataset, roles: ColumnRoles) -> Mapping[str, Expr]:
    target, available = dataset.competition.target, roles.get_columns(Role.AVAILABLE)
    if target.of in available and target.formula != "future_value":
        return _build_price_features(target.of, available)
    if {*available}.isdisjoint(get_numeric_columns(dataset)):
        texts = [name for name in get_text_columns(dataset) if name in available]
        return build_key_features(dataset) | {name: col(name).categorical() for name in texts}
    return _select_raw_columns(["*"], dataset, roles)


def _build_price_features(close: str, columns: Iterable[str]) -> Mapping[str, Expr]:
    bar = find_bar_columns(close, columns)
    bars = FEATURE_SETS["bars"](close=close, **bar) if bar else {}
    return {**FEATURE_SETS["default"](close=close), **bars}


def get_numeric_columns(dataset: Dataset) -> list[str]:
    """Return the numeric and boolean columns, except for the keys."""
    schema, key_columns = dataset.scan_rows().collect_schema(), dataset.keys.columns
    numeric = [name for name, kind in schema.items() if kind.is_numeric() or kind == pl.Boolean]
    return [name for name in numeric if name not in key_columns]


def _select_raw_columns(
    patterns: Iterable[str], dataset: Dataset, roles: ColumnRoles
) -> dict[str, Expr]:
    texts, selected = {*get_text_columns(dataset)}, []
    supported = texts.union(get_numeric_columns(dataset))
    usable = [name for name in roles.get_columns(Role.AVAILABLE) if name in supported]
    for pattern in patterns:
        _require_available(roles, [pattern])
        matches = [name for name in roles.match_columns(pattern) if name in supported]
        selected += _require_matches(matches, pattern, usable, "columns")
    return {name: col(name).categorical() if name in texts else col(name) for name in selected}


def match_patterns(patterns: Iterable[str], names: Collection[str], setting: str) -> list[str]:
    return [
        name
        for pattern in patterns
        for name in _require_matches(match_pattern(pattern, names), pattern, names, setting)
    ]


def _require_matches(
    matches: list[str], pattern: str, names: Collection[str], setting: str
) -> list[str]:
    if not matches:
        raise WalkfoldError(
            f"{pattern!r} in `{setting}` matches no usable name. {suggest_name(pattern, names)}"
        )
    return matches


def _require_available(roles: ColumnRoles, columns: Iterable[str]) -> None:
    for name in columns:
        if (role := roles.by_column.get(name)) and role in TRAIN_ONLY_ROLES:
            raise WalkfoldError(
                f"A feature reads {name!r}, which is not known when its row is predicted: it is "
                f"{role.value}. Remove the feature, or reveal the column through a side table "
                "with a delay and read it with table_col."
            )


def _require_servable(features: FeatureSet, dataset: Dataset, roles: ColumnRoles) -> None:
    _require_available(roles, features.columns)
    for name in features.columns:
        require_column(name, dataset, "One of the chosen `features`")
    for name in features.tables:
        if name not in dataset.table_names:
            raise WalkfoldError(
                f"A feature reads the side table {name!r}, which the data lacks. "
                f"{suggest_name(name, dataset.table_names)}"
            )


def require_column(name: str, dataset: Dataset, reader: str) -> None:
    if name not in dataset.columns:
        raise WalkfoldError(
            f"{reader} reads the column {name!r}, which the data lacks. "
            f"{suggest_name(name, dataset.columns)}"
        )
