"""Validation of a dataset's asset table, sample weights, side table times and hooks."""

from contextlib import suppress

import polars as pl

from walkfold.competitions import Competition, DataConfig, SideTableConfig
from walkfold.competitions.side_tables import KNOWN_AT, get_leading_time_column
from walkfold.ingest.schema.dates import UNITS_PER_SECOND, infer_epoch_units
from walkfold_features import Keys, WalkfoldError
from walkfold_features.errors import suggest_name

HOOK_SAMPLE_ROWS = 5000


def validate_amend_hook(rows: pl.LazyFrame, competition: Competition, keys: Keys) -> None:
    """Reject an `amend` hook that reads other time steps, which a kernel's call does not hold."""
    if not competition.has_hook("amend"):
        return

    def amend_rows(frame: pl.DataFrame) -> pl.DataFrame:
        amended = competition.hooks_instance.amend(competition.rows_name, frame.lazy())
        return amended.sort(keys.columns).collect()

    sample = rows.head(HOOK_SAMPLE_ROWS).collect()
    times = keys.read_times(sample)
    split = int(times.searchsorted(times[len(times) // 2]))
    rounded = pl.selectors.float().round_sig_figs(5)
    with suppress(pl.exceptions.PolarsError):  # The hook may have dropped its own inputs.
        halves = pl.concat([amend_rows(sample[:split]), amend_rows(sample[split:])])
        expected, actual = (frame.with_columns(rounded) for frame in (amend_rows(sample), halves))
        for name in expected.columns:
            if not expected[name].equals(actual[name]):
                raise WalkfoldError(
                    f"The amend hook computes {name!r} from other time steps, which can leak the "
                    "future and would differ in a kernel. Compute it as a feature."
                )


def validate_weights(
    rows: pl.LazyFrame, asset_table: pl.DataFrame, data: DataConfig, keys: Keys
) -> None:
    """Require a valid `data.weight` for every row, from `rows` or from the asset table."""
    if (name := data.weight) is None:
        return
    columns = rows.collect_schema().names()
    if name in asset_table.columns:
        _validate_weight_values(asset_table.lazy(), name, keys.asset_columns)
        _require_listed_assets(rows, asset_table, keys, data.assets)
    elif name in columns:
        _validate_weight_values(rows, name, keys.columns)
    else:
        raise WalkfoldError(
            f"The data has no weight column {name!r}. "
            f"{suggest_name(name, [*columns, *asset_table.columns])}"
        )


def validate_asset_table(asset_table: pl.DataFrame, keys: Keys, file_name: str | None) -> None:
    on = list(keys.asset_columns)
    if not on or not set(on) <= set(asset_table.columns):
        raise WalkfoldError(
            f"{file_name} needs the rows' asset columns, {on}, but has {asset_table.columns}. "
            "Add them, or correct data.asset."
        )
    duplicates = asset_table.filter(asset_table.select(on).is_duplicated())
    if duplicates.height:
        raise WalkfoldError(
            f"{file_name} needs one row for each asset, but has several for "
            f"{_format_first_key(duplicates[on])}. Keep one."
        )


def validate_side_table_times(
    name: str, table: SideTableConfig, side_rows: pl.DataFrame, keys: Keys, rows: pl.LazyFrame
) -> None:
    columns, first_row = side_rows.columns, rows.head(1).collect()
    if table.delay_column and table.delay_column not in columns:
        raise WalkfoldError(
            f'data.tables.{name}.delay must be a number of periods, a duration such as "28d" or '
            f"one of the columns {columns}, not {table.delay!r}."
        )
    timing_column = (
        table.known_at or table.known_with or (KNOWN_AT if KNOWN_AT in columns else None)
    )
    leading = keys.time_columns[0]
    required_columns = (
        [timing_column]
        if timing_column
        else [leading]
        if table.has_period_delay
        else keys.time_columns
    )
    for column in required_columns:
        if column not in columns or (table.known_with and column not in first_row):
            advice = "known_at or known_with"
            if leading in columns and not timing_column:
                advice = (
                    f'known_at = "{leading}" if a row is known as its {leading} begins, or '
                    "delay = 1 if only once that is over,"
                )
            raise WalkfoldError(
                f"The side table {name!r} needs the column {column!r} to tell when its rows become "
                f"known, and has {columns}. Set {advice} under [data.tables.{name}]."
            )
        is_packed = column in keys.time_columns and not isinstance(keys.time, str)
        if not (table.known_with or is_packed):
            _validate_epoch_unit(
                name, side_rows[column], first_row[get_leading_time_column(keys)[0]], keys.time_unit
            )


def _validate_weight_values(table: pl.LazyFrame, name: str, keys: tuple[str, ...]) -> None:
    weight = pl.col(name).cast(pl.Float64, strict=False)
    is_valid = (weight.is_finite() & (weight >= 0)).fill_null(False)
    invalid = table.filter(~is_valid).select(*keys, name).head(1).collect(engine="streaming")
    if invalid.height:
        raise WalkfoldError(
            f"A weight must be a finite number of 0 or more, but {name!r} is {invalid[name][0]!r} "
            f"at {_format_first_key(invalid[list(keys)])}. Correct it."
        )
    if not table.select(weight.max()).collect(engine="streaming").item():
        raise WalkfoldError(
            f"Some weight must be above 0, but {name!r} is 0 throughout. Correct it."
        )


def _require_listed_assets(
    rows: pl.LazyFrame, asset_table: pl.DataFrame, keys: Keys, file_name: str | None
) -> None:
    on = list(keys.asset_columns)
    observed = rows.select(on).unique().collect(engine="streaming")
    unlisted = observed.join(
        asset_table.select(on).cast(observed.schema, strict=False), on, how="anti"
    )
    if unlisted.height:
        raise WalkfoldError(
            f"Every asset needs a weight, but {file_name} has none for "
            f"{_format_first_key(unlisted.sort(on))}. Add a row for it, with weight 0 to "
            "leave it unscored."
        )


def _format_first_key(keys: pl.DataFrame) -> str:
    return ", ".join(f"{name} = {value}" for name, value in keys.row(0, named=True).items())


def _validate_epoch_unit(
    name: str, table_times: pl.Series, row_times: pl.Series, unit: str | None
) -> None:
    """Reject a different epoch unit, which could make every row known from the start."""
    if not (table_times.dtype.is_numeric() and unit in UNITS_PER_SECOND):
        return
    is_dated = row_times.dtype.is_temporal() or infer_epoch_units(row_times) == [unit]
    latest = pl.Series([table_times.max() or 0])  # 0 is the start on any clock.
    if is_dated and latest[0] and infer_epoch_units(latest) != [unit]:
        raise WalkfoldError(
            f"The side table {name!r} must tell time as the rows do, but its "
            f"{table_times.name!r} holds {latest[0]} where their {row_times.name!r} holds "
            f"{row_times[0]}. Convert one of them."
        )
