"""Infers the target and the series keys."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import polars as pl

from walkfold.core.column_names import (
    is_identifier_name,
    match_column,
    normalize_name,
    require_column,
    split_words,
)
from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.task.frames import count_distinct, repeat_for_each
from walkfold.forecasting.task.inputs import TARGET_WORDS
from walkfold.forecasting.task.periods import find_period_columns
from walkfold.forecasting.task.tables import TIME
from walkfold.forecasting.task.task_tables import TaskTables
from walkfold.ingest.roles import ROW_ID_NAMES, find_named_label, is_measurement
from walkfold.ingest.schema.keys import find_asset_columns
from walkfold_features import WalkfoldError

MAX_KEY_SEARCH_ROWS = 200_000
MIN_KEY_SEARCH_TIMES = 8
TARGET_KEY, STACKED_TARGET = "variable", "value"
"""With several targets: the series key that names each, and the column of their values."""


@dataclass(frozen=True)
class TaskKeys:
    targets: tuple[str, ...]
    series_columns: tuple[str, ...]
    answer_columns: tuple[str, ...]
    """The sample submission's columns of predictions."""

    @property
    def target_name(self) -> str:
        return self.targets[0] if len(self.targets) == 1 else STACKED_TARGET

    @property
    def series_keys(self) -> tuple[str, ...]:
        return self.series_columns + ((TARGET_KEY,) if len(self.targets) > 1 else ())


def infer_keys(tables: TaskTables, config: ForecastConfig) -> TaskKeys:
    rows, test_columns = tables.train.rows, tables.test_columns
    answers = [] if tables.sample is None else _find_answer_columns(tables.sample, test_columns)
    if tables.train.period_labels:
        words = [word for word in split_words(tables.train.name) if word != "train"]
        names = [config.target, *(answers if len(answers) == 1 else ()), *words, STACKED_TARGET]
        targets = [next(name for name in names if isinstance(name, str))]
    else:
        targets = _infer_targets(rows, config.target, test_columns, answers)
    if config.series is not None:
        series = [require_column(name, rows.columns) for name in config.series]
    else:
        available = test_columns if TIME in test_columns else rows.columns
        excluded = {TIME, *targets, *answers}
        candidates = [name for name in rows.columns if name in available and name not in excluded]
        series = _infer_series_keys(rows, candidates)
    return TaskKeys(tuple(targets), tuple(series), tuple(answers))


def stack_targets(tables: TaskTables, keys: TaskKeys) -> TaskTables:
    """Return `tables` with one row per target, if there are several."""
    if len(keys.targets) == 1:
        return tables
    names = pl.Series(TARGET_KEY, keys.targets)
    rows, test = tables.train.rows, tables.test
    values = pl.concat(rows[name].cast(pl.Float64) for name in keys.targets).alias(STACKED_TARGET)
    others = rows.drop(TIME, *keys.targets, *keys.series_columns)
    row_ids = [column.name for column in others if is_row_id(column)]
    rows = repeat_for_each(rows.drop(*keys.targets, *row_ids), names).with_columns(values)
    test = None if test is None else repeat_for_each(test, names)
    return replace(tables, train=replace(tables.train, rows=rows), test=test)


def _find_answer_columns(sample: pl.DataFrame, test_columns: Collection[str]) -> list[str]:
    """Return the sample's columns that hold predictions, as opposed to ids."""

    def is_answer(index: int, column: pl.Series) -> bool:
        if column.name in test_columns or not is_measurement(column.name):
            return False
        is_placeholder = column.n_unique() == 1 or index == sample.width - 1
        follows_id = index > 0 and (bool(test_columns) or not column.dtype.is_integer())
        return column.dtype.is_numeric() and (is_placeholder or follows_id)

    answers = [column.name for index, column in enumerate(sample) if is_answer(index, column)]
    if sample.width == 1:
        raise WalkfoldError(
            f"The sample submission needs a column for predictions, but has only {sample.columns}. "
            'Correct it, or set forecast.sample_submission = "none".'
        )
    return find_period_columns(sample.columns) or answers or sample.columns[-1:]


def _infer_targets(
    rows: pl.DataFrame,
    declared: str | Sequence[str] | None,
    test_columns: Collection[str],
    answer_columns: Sequence[str],
) -> list[str]:
    """Return the declared columns, else the sample's, else the one that the test rows lack."""
    if declared:
        names = [declared] if isinstance(declared, str) else declared
        return [_require_numeric(rows[require_column(name, rows.columns)]) for name in names]
    requested = [match for name in answer_columns if (match := match_column(name, rows.columns))]
    if len(requested) > 1:
        raise WalkfoldError(
            f"The sample submission has several targets: {requested}. Set forecast.target to one "
            "of them (option --series of `init`), which leaves the others as in the sample, or to "
            "the list of all, which forecasts them as separate series of one model."
        )
    if requested:
        return [_require_numeric(rows[requested[0]])]
    withheld = find_withheld_columns(rows, test_columns)
    for matches in (
        withheld,
        [
            name
            for name in withheld
            if any(normalize_name(name) in normalize_name(each) for each in answer_columns)
        ],
        [name for name in withheld if not TARGET_WORDS.isdisjoint(split_words(name))],
        [*filter(None, [find_named_label(withheld)])],
    ):
        if len(matches) == 1:
            return matches
    candidates = f"any of {withheld}" if withheld else "no column, since the test rows have all"
    raise WalkfoldError(
        f"The target could be {candidates}. Set forecast.target (option --series of `init`)."
    )


def find_withheld_columns(rows: pl.DataFrame, test_columns: Collection[str]) -> list[str]:
    return [
        name
        for name in rows.select(pl.selectors.numeric()).columns
        if name != TIME and name not in test_columns and is_measurement(name)
    ]


def _infer_series_keys(rows: pl.DataFrame, candidates: Sequence[str]) -> list[str]:
    """Return a minimal set of `candidates` that separates the rows of each time.

    Greedy selection prefers columns that separate many rows with few series, which excludes
    covariates that are unique by chance.
    """
    time = [TIME] if TIME in rows.columns else []
    sample = _sample_times(rows) if time else rows
    candidates = [
        name
        for name in candidates
        if not (rows[name].dtype.is_float() or (time and is_row_id(rows[name])))
    ]

    def count_rows(keys: Sequence[str]) -> int:
        return count_distinct(sample, [*time, *keys])

    def is_useful(name: str) -> bool:
        """A covariate that only separates a few duplicate rows would fragment every series."""
        row_gain = count_rows([*keys, name]) / count_rows(keys)
        series_gain = count_distinct(sample, [*keys, name]) / count_distinct(sample, keys)
        return row_gain > 1 and (row_gain > 1.05 or series_gain < 1.2)

    def score_key(name: str) -> tuple[float, bool]:
        density = count_rows([*keys, name]) ** 2 / count_distinct(sample, [*keys, name])
        return density, is_identifier_name(name)

    keys = find_asset_columns(sample[candidates])[:1] if candidates else []
    while useful := list(filter(is_useful, candidates)):
        keys.append(max(useful, key=score_key))
    for name in list(keys):
        if count_rows(others := [key for key in keys if key != name]) == count_rows(keys):
            keys = others
    return [name for name in candidates if name in keys]


def is_row_id(column: pl.Series) -> bool:
    """Return whether `column` is unique, and is text, a counter or named like an id."""
    column = column.drop_nulls()
    if column.dtype.is_float() or column.head(10_000).is_duplicated().any():
        return False
    is_counter = column.dtype.is_integer() and (column.diff() == 1).all()
    is_named = normalize_name(column.name) in ROW_ID_NAMES or is_identifier_name(column.name)
    is_id_like = is_counter or is_named or column.dtype == pl.String
    return is_id_like and column.n_unique() > 0.99 * len(column)


def _sample_times(rows: pl.DataFrame) -> pl.DataFrame:
    """Return all rows of evenly spaced times."""
    times = rows[TIME].unique().sort()
    stride = min(rows.height // MAX_KEY_SEARCH_ROWS, len(times) // MIN_KEY_SEARCH_TIMES) + 1
    return rows.filter(pl.col(TIME).is_in(times.reverse().gather_every(stride).implode()))


def _require_numeric(column: pl.Series) -> str:
    if not column.dtype.is_numeric():
        raise WalkfoldError(
            f"The target must hold numbers, but {column.name!r} holds values such as "
            f"{column.drop_nulls().first()!r}. Correct the column, or set forecast.target."
        )
    return column.name
