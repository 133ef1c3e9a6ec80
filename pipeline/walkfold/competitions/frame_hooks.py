"""The `Hooks` base class, and its default conversions between wide and long frames."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from walkfold_features import Keys, WalkfoldError
from walkfold_features.registry import Registry

if TYPE_CHECKING:
    import polars as pl

    from walkfold.competitions.competition import Competition

    Frames = dict[str, pl.DataFrame]

HOOKS: Registry[type[Hooks]] = Registry("hook class")


class Hooks:
    """Converts between a competition's frames and the long layout used in training.

    The default methods handle `data.layout = "wide"`.
    """

    def __init__(self, competition: Competition) -> None:
        self.competition = competition

    def amend(self, name: str, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Add columns after `prepare` or `receive`. Each output row may depend only on its input
        row.

        `name` is a side table's name, or the first frame's name for the main rows.
        """
        return rows

    def prepare(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Convert a training file to training rows."""
        if self.competition.data.layout == "long":
            return rows
        return unpivot_to_long(rows, self.competition)

    def receive(self, frames: Frames) -> Frames:
        """Convert one request's frames to the long layout, keyed by frame or side table name.

        The frames are already renamed and parsed as in training. Those that were None are omitted.
        """
        if self.competition.data.layout == "long":
            return frames
        test = self.competition.rows_name
        return frames | {test: unpivot_to_long(frames[test].lazy(), self.competition).collect()}

    def send(self, frames: Frames) -> Frames:
        """Invert `receive`. Only the simulator calls it, to serve training rows."""
        if self.competition.data.layout == "long":
            return frames
        test = self.competition.rows_name
        return frames | {test: pivot_to_wide(frames[test], self.competition)}


def hooks[H: Hooks](name: str) -> Callable[[type[H]], type[H]]:
    """Register a subclass of `Hooks`, for use as `hooks = "NAME"`."""

    def register_class(definition: type[H]) -> type[H]:
        HOOKS.add(name, definition)
        return definition

    return register_class


def unpivot_to_long(rows: pl.LazyFrame, competition: Competition) -> pl.LazyFrame:
    """Return one row per asset and time step, omitting those whose values are all null."""
    import polars as pl

    template, keys = competition.data.wide_names, competition.keys
    pattern = re.escape(template).replace(r"\{asset\}", "(?P<asset>.+)")
    pattern = pattern.replace(r"\{column\}", "(?P<column>.+?)")
    reserved = _get_reserved_columns(competition)
    shared, by_asset = [], dict[str, dict[str, str]]()
    for name, dtype in rows.collect_schema().items():
        if name in reserved or dtype == pl.Boolean or not (match := re.fullmatch(pattern, name)):
            shared.append(name)
        else:
            column = match.groupdict().get("column", competition.target.of)
            by_asset.setdefault(match["asset"], {})[column] = name
    if not by_asset:
        raise WalkfoldError(
            f"No column is named like {template!r} among {shared[:8]}. Correct data.wide_names."
        )
    columns = list(dict.fromkeys(column for mapping in by_asset.values() for column in mapping))

    def concat_assets(column: str) -> pl.Expr:
        parts = (
            pl.col(mapping[column]) if column in mapping else pl.lit(None)
            for mapping in by_asset.values()
        )
        return pl.concat_list(part.cast(pl.Float64, strict=False) for part in parts).alias(column)

    assets = pl.lit(pl.Series([list(by_asset)])).first().alias(keys.asset_columns[0])
    nested = rows.select(*shared, assets, *map(concat_assets, columns))
    long = nested.explode(keys.asset_columns[0], *columns)
    return long.filter(pl.any_horizontal(pl.col(columns).is_not_null()))


def pivot_to_wide(rows: pl.DataFrame, competition: Competition) -> pl.DataFrame:
    """Return one row per time step: the inverse of `unpivot_to_long`."""
    import polars as pl

    template, keys = competition.data.wide_names, competition.keys
    (asset_column,), times = keys.asset_columns, list(keys.time_columns)
    value_columns = [competition.target.of]
    if "{column}" in template:
        value_columns = rows.drop(
            asset_column, *_get_reserved_columns(competition), strict=False
        ).columns
    shared = pl.exclude(asset_column, *value_columns).first()
    values = (
        pl.col(column)
        .filter(pl.col(asset_column) == asset)
        .first()
        .alias(template.format(asset=asset, column=column))
        for asset in rows[asset_column].unique(maintain_order=True)
        for column in value_columns
    )
    return rows.group_by(times, maintain_order=True).agg(shared, *values)


def join_labels(
    rows: pl.LazyFrame, labels: pl.LazyFrame, keys: Keys, label: str | None
) -> pl.LazyFrame:
    import polars as pl

    if label not in labels.collect_schema():
        labels = labels.select(*keys.time_columns, pl.exclude(keys.time_columns).cast(pl.Float64))
        labels = labels.unpivot(
            index=list(keys.time_columns), variable_name=keys.asset_columns[0], value_name=label
        )
    schema = rows.collect_schema()
    labels = labels.select(*(pl.col(name).cast(schema[name]) for name in keys.columns), label)
    return rows.join(labels, on=list(keys.columns), how="left", maintain_order="left")


def _get_reserved_columns(competition: Competition) -> set[str]:
    api = competition.interface
    return {*competition.keys.time_columns, *api.ids, *api.group}
