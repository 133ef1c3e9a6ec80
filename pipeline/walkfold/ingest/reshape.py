"""Converts a source to the long layout: one time column, and one row per time and asset."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from walkfold.config.read_options import Notes, Reading
from walkfold.core.column_names import ASSET_COLUMN, normalize_name
from walkfold.ingest.csv.header import LEVEL_SEPARATOR
from walkfold.ingest.schema.dates import Precision, infer_precision, suggest_date_fix, to_durations
from walkfold.ingest.schema.keys import find_time_columns, is_date_only
from walkfold.ingest.schema.time_inference import ZONE_PREFIX, has_zone_suffix, infer_time_zone
from walkfold.ingest.source import FILE_INDEX_COLUMN, Source
from walkfold_features.errors import WalkfoldError


def combine_date_and_time(source: Source, notes: Notes) -> Source:
    """Add a time-of-day column, if there is one, to the date column."""
    sample = source.sample
    dtypes = zip(sample.columns, sample.dtypes, strict=True)
    temporal = (name for name, dtype in dtypes if dtype.is_temporal())
    if (day := next((name for name in temporal if is_date_only(sample[name])), None)) is None:
        return source
    if not (options := _find_time_of_day(sample, day)):
        return source
    clock, declared = options["clock"], getattr(sample[day].dtype, "time_unit", "auto")
    precision = infer_precision(_to_text(sample[clock]), declared)
    notes.add(f"The time of day in {clock!r} was added to {day!r}.")
    if has_zone_suffix(str(_to_text(sample[clock]).drop_nulls().first())):
        text = sample[day].dt.to_string("%Y-%m-%d ") + _to_text(sample[clock])
        options[ZONE_PREFIX + day.casefold()] = infer_time_zone([text], None)

    def combine_columns(block: pl.DataFrame) -> pl.DataFrame:
        times = parse_times_of_day(block[clock], options, precision)
        if times.count() < block[clock].count():
            row = (times.is_null() & block[clock].is_not_null()).arg_true()[0]
            path = source.paths[block[row, FILE_INDEX_COLUMN] if FILE_INDEX_COLUMN in block else 0]
            hint = suggest_date_fix(f"1970-01-01 {block[row, clock]}") or "Correct it."
            raise WalkfoldError(
                f"Column {clock!r} of {path} holds {block[row, clock]!r}, which is not a time of "
                f"day. {hint}"
            )
        return block.with_columns(block[day].cast(pl.Datetime(precision)) + times).drop(clock)

    options = source.inferred_options | options | {"day": day}
    return replace(source.map_blocks(combine_columns), inferred_options=options)


def parse_times_of_day(
    times: pl.Series, options: Mapping[str, str], precision: Precision
) -> pl.Series:
    """Return durations since midnight, with nulls as in `to_datetimes`."""
    text = _to_text(times)
    if digits := options.get("clock_digits"):
        text = text.str.strip_suffix(".0").str.zfill(int(digits))
    return to_durations(text, precision)


def unpivot_source(source: Source, reading: Reading, time: str | None, notes: Notes) -> Source:
    """Convert a wide table's asset columns to rows. Return a long table unchanged."""
    dtypes = dict(zip(source.sample.columns, source.sample.dtypes, strict=True))
    if reading.layout == "long" and not any(LEVEL_SEPARATOR in name for name in dtypes):
        return source
    time = time or next(iter(find_time_columns(source.sample)), source.sample.columns[0])
    keys = [time, FILE_INDEX_COLUMN] if FILE_INDEX_COLUMN in dtypes else [time]
    parts = _split_wide_names([name for name in dtypes if name not in keys], reading.value_name)
    if text := [name for name in parts if not dtypes[name].is_numeric()]:
        raise WalkfoldError(
            f"A wide table holds only a time and numbers, but column {text[0]!r} of "
            f"{source.path} holds something else. Remove it, or read the table as long."
        )
    fields = list(dict.fromkeys(field for field, _ in parts.values()))
    assets = sorted({asset for _, asset in parts.values()})
    by_part = {part: name for name, part in parts.items()}
    notes.add("Each asset's columns became rows, leaving out times at which it has no value.")

    def unpivot_block(block: pl.DataFrame) -> pl.DataFrame:
        values = np.full((len(fields), block.height, len(assets)), np.nan)
        for grid, field in zip(values, fields, strict=True):
            indices = [i for i, asset in enumerate(assets) if (field, asset) in by_part]
            grid[:, indices] = block[[by_part[field, assets[i]] for i in indices]].to_numpy()
        has_value = ~np.isnan(values).all(axis=0)
        steps, codes = has_value.nonzero()
        columns = {ASSET_COLUMN: pl.Series(assets, dtype=pl.String).gather(codes)}
        for grid, field in zip(values, fields, strict=True):
            columns[field] = pl.Series(grid[has_value], nan_to_null=True)
        return block[keys][steps].with_columns(**columns)

    return source.map_blocks(unpivot_block)


def _split_wide_names(names: list[str], value_name: str) -> dict[str, tuple[str, str]]:
    """Map names such as Close_AAPL or AAPL.Close to (field, asset). Other names are assets."""
    for pattern in (
        f"(?P<field>.+){LEVEL_SEPARATOR}(?P<asset>.+)",
        "(?P<field>(?i:adj.)?[^_. ]+)[_. ](?P<asset>.+)",
        "(?P<asset>.+?)[_. ](?P<field>(?i:adj.)?[^_. ]+)",
    ):
        matches = {name: re.fullmatch(pattern, name) for name in names}
        parts = {name: (m["field"], m["asset"]) for name, m in matches.items() if m}
        fields = {normalize_name(field) for field, _ in parts.values()}
        has_value_field = LEVEL_SEPARATOR in pattern or normalize_name(value_name) in fields
        if len(parts) == len(names) and has_value_field:
            return parts
    return {name: (value_name, name) for name in names}


def _find_time_of_day(sample: pl.DataFrame, day: str) -> dict[str, str]:
    """Return the entries of `Source.inferred_options` for the first time-of-day column."""
    for name, dtype in zip(sample.columns, sample.dtypes, strict=True):
        if dtype.is_integer() and normalize_name(name) == "time":
            digits = _infer_time_digits(sample[name].cast(pl.Int64), sample[day])
            is_candidate, options = digits > 0, {"clock": name, "clock_digits": str(digits)}
        elif dtype in (pl.String, pl.Time):
            options = {"clock": name}
            is_candidate = _to_text(sample[name]).str.contains("^[0-9]{1,2}:[0-9]{2}").all()
        else:
            continue
        first = sample[name].drop_nulls().head(1)
        if is_candidate and parse_times_of_day(first, options, "ns").count():
            return options
    return {}


def _infer_time_digits(numbers: pl.Series, days: pl.Series) -> int:
    """Return 6 for times such as 93000, 4 for 930, and 0 for what may be hours or steps."""
    if (numbers >= 10_000).any() or (numbers == 0).all():
        return 6
    is_valid = numbers.is_between(0, 2359).all() and (numbers % 100 < 60).all()
    distinguishes_rows = pl.DataFrame([days, numbers]).n_unique() > days.n_unique()
    return 4 if is_valid and (numbers >= 100).any() and distinguishes_rows else 0


def _to_text(times: pl.Series) -> pl.Series:
    if times.dtype == pl.Time:
        return times.dt.to_string("%H:%M:%S%.f")
    return times.cast(pl.String)
