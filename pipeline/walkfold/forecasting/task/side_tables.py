"""Gives side tables their times, and concatenates files that are parts of one table."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from walkfold.core.column_names import TIME_NAMES, normalize_name, split_words
from walkfold.forecasting.task.frames import concat_frames, count_distinct
from walkfold.forecasting.task.inputs import get_stem
from walkfold.forecasting.task.keys import TaskKeys
from walkfold.forecasting.task.tables import TIME, Table, TimeFormat
from walkfold.forecasting.task.task_tables import TaskTables


def organize_side_tables(
    tables: TaskTables, keys: TaskKeys, declared_names: Sequence[str]
) -> tuple[TaskTables, dict[str, str]]:
    """Return `tables` with the side tables that remain to be joined, and each one's usage."""
    timed = [
        _add_side_times(each, tables.time_format, keys.series_columns)
        for each in tables.side_tables
    ]
    (train, *side_tables), parents = _concat_parts([tables.train, *timed])
    usage = dict.fromkeys(
        (each.name for each in timed), "unused, as no shared keys identify its rows"
    )
    usage |= {name: f"appended to {parent}" for name, parent in parents.items()}
    declared = {*map(get_stem, declared_names)}
    copies = [
        each.name
        for each in side_tables
        if each.name not in declared and _holds_target(each, keys.targets[0])
    ]
    usage |= dict.fromkeys(
        copies, "unused, as it holds the target; list it in forecast.tables to join it"
    )
    side_tables = [each for each in side_tables if each.name not in copies]
    return replace(tables, train=train, side_tables=side_tables), usage


def _holds_target(table: Table, target: str) -> bool:
    """The values of a wide table have no name, but a second training table repeats the target."""
    if table.period_labels:
        return {"train", target.lower()} <= {*split_words(table.name)}
    return target in table.rows.columns


def _add_side_times(table: Table, time_format: TimeFormat, series_keys: Sequence[str]) -> Table:
    """Return `table` with its time, unless that is a static attribute such as an opening date."""
    rows, keys = table.rows, time_format.find_time_keys(table.rows)
    if table.period_labels or keys is None:
        return table
    shared = [name for name in series_keys if name in rows.columns]
    is_attribute = (
        keys != time_format.keys and normalize_name(keys.time_columns[0]) not in TIME_NAMES
    )
    if is_attribute and shared and count_distinct(rows, shared) == rows.height:
        return table
    return replace(table, rows=time_format.add_times(rows))


def _concat_parts(tables: Sequence[Table]) -> tuple[list[Table], dict[str, str]]:
    """Append each long table to an earlier one with the same columns and other times.

    Also returns, for each appended table, the name of the one that it continues.
    """
    combined: list[Table] = []
    parents: dict[str, str] = {}
    for table in tables:
        index = next(
            (i for i, each in enumerate(combined) if _continues(each.rows, table.rows)), None
        )
        if index is None:
            combined.append(table)
        else:
            parent = combined[index]
            combined[index] = replace(parent, rows=concat_frames([parent.rows, table.rows]))
            parents[table.name] = parent.name
    return combined, parents


def _continues(first: pl.DataFrame, second: pl.DataFrame) -> bool:
    if TIME not in first.columns or {*first.columns} != {*second.columns}:
        return False
    return not second[TIME].is_in(first[TIME].unique().implode()).any()
