"""Infers a table's time columns and series key from column names and contents."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from math import prod

import polars as pl

from walkfold.core import column_names
from walkfold.core.column_names import is_identifier_name, rank_columns, require_column
from walkfold.ingest.blocks import unwrap_polars_errors
from walkfold.ingest.schema.converters import to_exact_integers
from walkfold.ingest.schema.dates import infer_epoch_units, suggest_date_fix
from walkfold_features import Keys
from walkfold_features.errors import WalkfoldError, suggest_name

PROBED_TIME_COUNT = 24
MAX_SCANNED_ROWS = 500_000
MAX_CANDIDATES = 10
MAX_KEY_COLUMNS = 4
MAX_VALUE_COLUMNS = 8
MIN_REPEATED_TIME_FRACTION = 0.1
"""Fewer rows with a repeated time are more likely duplicates than a second series."""
MAX_SERIES_PER_STEP_ROW = 4
"""A measurement can be unique within each step, but has far more values than a step has rows."""
CALENDAR_CYCLE_LENGTHS = (4, 5, 6, 7, 12, 24)
ENTITY_WORDS = frozenset(
    {"store", "shop", "item", "product", "sku", "dept", "department", "series", "station"}
    | {"sensor", "device", "meter", "site", "warehouse", "client", "customer", "entity"}
)
TIME_WORDS = frozenset({"time", "date", "hour", "minute", "second", "seconds"})
COVARIATE_WORDS = frozenset(
    {"day", "weekday", "dayofweek", "dow", "week", "month", "quarter", "season", "year"}
    | {"weekend", "holiday", "weather", "promo", "event"}
)
SAMPLE_ROWS = 2_000
EMPTY_TABLE_MESSAGE = "The table has no rows. Give data with at least one row under the header."
SECONDS_PER_DAY = 86_400
TIME_OF_DAY_PARTS = {"hour": (3600, 24), "minute": (60, 60), "second": (1, 60)}
"""Each component's stride in seconds and its number of values."""
type TimeSpec = str | Mapping[str, int] | None
type AssetSpec = str | Sequence[str] | None


def find_keys(
    frame: pl.LazyFrame,
    time: TimeSpec = None,
    asset: AssetSpec = None,
    time_unit: str | None = None,
) -> Keys:
    """Validate the declared keys and infer the others."""
    with unwrap_polars_errors():
        sample = frame.head(SAMPLE_ROWS).collect()
    if sample.is_empty():
        raise WalkfoldError(EMPTY_TABLE_MESSAGE)
    keys = _resolve_keys(sample, time, asset, time_unit)
    if not time and (parts := _infer_composite_time(sample, keys)):
        return find_keys(frame, parts, asset)
    if asset is None:
        columns = _infer_series_key(frame, sample, keys)
        keys = replace(keys, asset=columns[0] if len(columns) == 1 else columns)
    return keys


def _resolve_keys(
    sample: pl.DataFrame, time: TimeSpec, asset: AssetSpec, time_unit: str | None
) -> Keys:
    if isinstance(time, Mapping):
        time = {require_column(name, sample.columns): stride for name, stride in time.items()}
        dates = (sample[name] for name, stride in time.items() if stride == SECONDS_PER_DAY)
        time_unit = time_unit or ("s" if any(map(is_date_only, dates)) else None)
    else:
        time = require_column(time, sample.columns) if time else _infer_time_column(sample)
        time_unit = time_unit or _infer_time_unit(sample[time])
    times = [time] if isinstance(time, str) else list(time)
    for name in times:
        _validate_time_column(sample[name])
    if asset is None:
        asset = next(iter(find_asset_columns(sample.drop(times))), None)
    elif isinstance(asset, str):
        asset = require_column(asset, sample.columns)
    else:
        asset = tuple(require_column(name, sample.columns) for name in asset) or None
    return Keys(time, asset, time_unit)


# Time columns


def find_time_columns(sample: pl.DataFrame) -> list[str]:
    """Return the candidate time columns, or only one if it is unambiguous."""
    named = rank_columns(sample.columns, column_names.TIME_NAMES)
    dtypes = zip(sample.columns, sample.dtypes, strict=True)
    temporal = [name for name, dtype in dtypes if isinstance(dtype, pl.Date | pl.Datetime)]
    if absolute := [name for name in named if _infer_time_unit(sample[name])]:
        # Files often give one time twice, or a day beside the full time.
        return [max(absolute, key=lambda name: (sample[name].n_unique(), name in temporal))]
    first_is_epoch = sample.width and _infer_time_unit(sample.to_series())
    ordinal = [name for name in named if _is_integral(sample[name])]
    return temporal or ordinal or (sample.columns[:1] if first_is_epoch else [])


def find_time_component(rows: pl.DataFrame, keys: Keys) -> str | None:
    """Return a further time column that makes `keys` unique in `rows`."""
    row_count = rows.n_unique()
    names = (name for name in rows.drop(keys.columns).columns if _split_words(name) & TIME_WORDS)
    return next((name for name in names if rows.n_unique([*keys.columns, name]) == row_count), None)


def is_date_only(column: pl.Series) -> bool:
    if column.dtype == pl.Datetime:
        return column.count() > 0 and (column == column.dt.truncate("1d")).all()
    return column.dtype == pl.Date


def _infer_time_column(sample: pl.DataFrame) -> str:
    candidates = find_time_columns(sample)
    for name in [] if candidates else rank_columns(sample.columns, column_names.TIME_NAMES):
        _validate_time_column(sample[name])
    if len(candidates) != 1:
        names = " or ".join(map(repr, candidates))
        reason = f"It could be {names}" if candidates else "None looks like it"
        raise WalkfoldError(
            f"Which column is the time? {reason}. Name it with time = in the experiment "
            f"(option --time). {suggest_name('', sample.columns)}"
        )
    return candidates[0]


def _infer_composite_time(sample: pl.DataFrame, keys: Keys) -> dict[str, int] | None:
    """Return the strides of a date and the hour, minute or second columns that subdivide it."""
    day = sample[keys.time_columns[0]]
    parts = {
        name: stride
        for part, (stride, count) in TIME_OF_DAY_PARTS.items()
        if (name := column_names.match_column(part, sample.columns))
        and _is_integral(sample[name])
        and sample[name].is_between(0, count - 1).all()
    }
    if not (parts and is_date_only(day)):
        return None
    distinguishes_rows = sample.n_unique([*keys.columns, *parts]) > sample.n_unique(keys.columns)
    return {day.name: SECONDS_PER_DAY} | parts if distinguishes_rows else None


def _infer_time_unit(times: pl.Series) -> str | None:
    if times.dtype in (pl.Date, pl.Datetime):
        is_finer = times.dtype == pl.Datetime("ns") and (times.dt.nanosecond() % 1000 != 0).any()
        return "ns" if is_finer else "us"
    units = infer_epoch_units(times) if _is_integral(times) else []
    return units[0] if len(units) == 1 else None


def _validate_time_column(column: pl.Series) -> None:
    if column.dtype not in (pl.Date, pl.Datetime) and not _is_integral(column):
        value = column.drop_nulls().first()
        hint = suggest_date_fix(str(value)) or "Correct it, or name another column."
        raise WalkfoldError(
            f"The time must be dates or whole numbers, but column {column.name!r} holds values "
            f"such as {value!r}. {hint}"
        )


def _is_integral(column: pl.Series) -> bool:
    if column.dtype.is_float():
        return to_exact_integers(column).count() == column.fill_nan(None).count()
    return column.dtype.is_integer()


# Series key


def find_asset_columns(sample: pl.DataFrame) -> list[str]:
    """Return the columns whose names indicate assets, the most likely first."""
    ambiguous = rank_columns(sample.columns, column_names.AMBIGUOUS_ASSET_NAMES)
    repeating = [name for name in ambiguous if sample[name].n_unique() < sample.height]
    names = rank_columns(sample.columns, column_names.ASSET_NAMES) + repeating
    columns = map(sample.get_column, names)
    return [c.name for c in columns if c.count() and (not c.dtype.is_float() or _is_integral(c))]


def find_identifying_columns(rows: pl.DataFrame, keys: Keys) -> tuple[str, ...]:
    """Return the fewest columns that make `keys` unique in `rows`, which hold whole time steps."""
    rows = rows.unique()
    step_size = rows.group_by(keys.time_columns).len("\0")["\0"].sort()[-1]
    key_count = rows.n_unique(keys.columns)
    is_single_step = step_size == rows.height

    def is_plausible(columns: Sequence[str], series_count: int) -> bool:
        if all(map(_is_identifier, columns)):
            return series_count < rows.height or is_single_step
        if is_single_step:
            return all(_is_identifier(name) or _is_text(rows[name]) for name in columns)
        return series_count < rows.height and series_count <= MAX_SERIES_PER_STEP_ROW * step_size

    value_counts = {name: rows[name].n_unique() for name in _list_candidates(rows, keys)}
    candidates = [
        name
        for name, value_count in value_counts.items()
        if is_plausible([name], value_count) and rows.n_unique([*keys.columns, name]) > key_count
    ][:MAX_CANDIDATES]
    best: tuple[str, ...] = ()
    best_count = rows.height + 1
    for size in range(1, MAX_KEY_COLUMNS + 1):
        for columns in combinations(candidates, size):
            if key_count * prod(value_counts[name] for name in columns) < rows.height:
                continue
            series_count = rows.n_unique([*keys.asset_columns, *columns])
            if (
                series_count < best_count
                and is_plausible(columns, series_count)
                and rows.n_unique([*keys.columns, *columns]) == rows.height
            ):
                best, best_count = columns, series_count
        if best and (best_count == step_size or all(map(_is_identifier, best))):
            break
    return tuple(name for name in rows.columns if name in best)


def _infer_series_key(frame: pl.LazyFrame, sample: pl.DataFrame, keys: Keys) -> tuple[str, ...]:
    """Return the series columns of `frame`, starting with those in `keys`. `sample` is its head."""
    candidates = _list_candidates(sample, keys)
    if not candidates:
        return keys.asset_columns
    if not _has_repeated_keys(sample, keys):
        # Both cases are common, and avoid a second pass over the file.
        if keys.asset:
            return keys.asset_columns
        limit = 0.9 * sample.height
        if not any(_is_identifier(name) or sample[name].n_unique() < limit for name in candidates):
            return ()
    with unwrap_polars_errors():
        steps = _read_probed_steps(frame, sample, keys)
        if _has_repeated_keys(steps, keys):
            return keys.asset_columns + find_identifying_columns(steps, keys)
        if keys.asset:
            return keys.asset_columns
        values = sample.drop(keys.columns).select(pl.selectors.numeric()).columns
        columns = dict.fromkeys([*keys.columns, *candidates, *values[:MAX_VALUE_COLUMNS]])
        return _find_asynchronous_key(frame.select(*columns).head(MAX_SCANNED_ROWS).collect(), keys)


def _read_probed_steps(frame: pl.LazyFrame, sample: pl.DataFrame, keys: Keys) -> pl.DataFrame:
    """Return all rows of some time steps, which can be anywhere in an unsorted table."""
    name = keys.time_columns[0]
    times = sample[name].unique().sort()
    if len(times) < 3:  # One step cannot distinguish a row id from a series id.
        times = frame.select(name).head(MAX_SCANNED_ROWS).collect()[name].unique().sort()
    probed = times.gather_every(len(times) // PROBED_TIME_COUNT + 1).implode()
    return frame.filter(pl.col(name).is_in(probed)).collect(engine="streaming")


def _has_repeated_keys(rows: pl.DataFrame, keys: Keys) -> bool:
    key_count = rows.n_unique(keys.columns)
    limit = 1 - MIN_REPEATED_TIME_FRACTION
    return key_count < limit * rows.height and key_count < limit * rows.n_unique()


def _find_asynchronous_key(rows: pl.DataFrame, keys: Keys) -> tuple[str, ...]:
    """Return the key of series whose timestamps rarely coincide, so uniqueness is no evidence."""
    selected: list[str] = []
    candidates = _list_candidates(rows, keys)[:MAX_CANDIDATES]
    rows = rows.drop_nulls(keys.time_columns)
    times = pl.Series(keys.read_times(rows))
    for name in candidates:
        if _separates_series(rows.drop(keys.columns), times, selected, name):
            selected.append(name)
    return tuple(name for name in rows.columns if name in selected)


def _separates_series(rows: pl.DataFrame, times: pl.Series, selected: list[str], name: str) -> bool:
    """Return whether `name` splits the groups of `selected` into series and is no covariate."""
    series_count = rows.n_unique([*selected, name])
    group_count = rows.n_unique(selected) if selected else 1
    if not group_count < series_count <= rows.height / 3:
        return False
    identifiers = {*selected, name, *filter(_is_identifier, rows.columns)}
    values = rows.drop(identifiers).select(pl.selectors.numeric().cast(pl.Float64))
    value_names = [f"value{index}" for index in range(values.width)]
    table = rows.select(
        group=pl.struct(selected).hash() if selected else pl.lit(0),
        series=pl.struct(*selected, name).hash(),
        time=times,
        **dict(zip(value_names, values.fill_nan(None), strict=True)),
    )
    is_grouped_in_file = table["series"].rle().len() == series_count
    table = table.sort("group", "time")
    series, group = pl.col("series"), pl.col("group")
    is_switch = (series != series.shift()) & (group == group.shift())
    switch_count = table.select(is_switch.sum()).item()
    is_interleaved = switch_count > 2 * series_count
    # Far below 1 for separate series. Above 1 where a covariate subsamples one smooth series.
    ratios = (
        table.select(
            pl.col(value).diff().over("series").abs().mean()
            / pl.col(value).diff().filter(is_switch).abs().mean()
        ).item()
        for value in value_names
    )
    change_ratio = min((ratio for ratio in ratios if ratio and ratio > 0), default=1.0)
    if _is_identifier(name) and _split_words(name) & ENTITY_WORDS:
        return bool(is_interleaved or change_ratio < 0.2)
    is_cyclic = switch_count > 0.9 * table.height and _has_regular_times(table, "series")
    has_own_times = is_grouped_in_file or not _has_regular_times(table, "group")
    if _is_identifier(name):
        return is_interleaved and (has_own_times or is_cyclic) and change_ratio < 1.2
    if is_cyclic and _is_text(rows[name]) and series_count not in CALENDAR_CYCLE_LENGTHS:
        has_own_times = has_own_times or change_ratio < 0.1
    return is_interleaved and has_own_times and change_ratio < 0.2


def _has_regular_times(table: pl.DataFrame, partition: str) -> bool:
    """The tolerances admit months of unequal length and business days."""
    interval = pl.col("time").diff()
    is_usual = (interval - interval.median()).abs() <= 0.12 * interval.median()
    return bool(table.select(is_usual.over(partition).mean().fill_null(0)).item() >= 0.75)


def _list_candidates(rows: pl.DataFrame, keys: Keys) -> list[str]:
    """Return the possible series key columns: identifiers, then text, then integers."""

    def is_candidate(column: pl.Series) -> bool:
        words = _split_words(column.name)
        if column.has_nulls() or column_names.is_time_name(column.name) or words & TIME_WORDS:
            return False
        if words & COVARIATE_WORDS and not words & ENTITY_WORDS:
            return False
        if column.dtype.is_float():  # A large text file's integers are read as floats.
            return not any(to_exact_integers(v).has_nulls() for v in (column.head(20), column))
        return _is_text(column) or column.dtype.is_integer() or column.dtype == pl.Boolean

    names = [column.name for column in rows.drop(keys.columns) if is_candidate(column)]
    return sorted(names, key=lambda name: (not _is_identifier(name), not _is_text(rows[name])))


def _is_identifier(name: str) -> bool:
    words = _split_words(name) - {"nbr", "number", "no", "code", "name"}
    return is_identifier_name(name) or (bool(words) and words <= ENTITY_WORDS)


def _is_text(column: pl.Series) -> bool:
    return column.dtype in (pl.String, pl.Categorical, pl.Enum)


def _split_words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
