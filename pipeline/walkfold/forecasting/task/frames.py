"""Frame operations that tolerate different dtypes and null keys."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from walkfold.ingest.schema.converters import mask_values, to_exact_integers

ROW_INDEX = "\x1frow"


def normalize_dtypes(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with booleans and whole floats as integers, and NaN and infinities as null."""

    def normalize(column: pl.Series) -> pl.Series:
        if column.dtype == pl.Boolean:
            return column.cast(pl.Int8)
        if not column.dtype.is_float():
            return column
        column = mask_values(column, ~column.is_finite())
        integers = to_exact_integers(column)
        return integers if integers.count() == column.count() else column

    return pl.DataFrame([normalize(column) for column in frame])


def unify_dtypes(frames: Sequence[pl.DataFrame]) -> list[pl.DataFrame]:
    """Cast columns of one name to one dtype, which is text if any of them holds text."""
    populated = [frame[[each.name for each in frame if each.count()]].clear() for frame in frames]
    schema = pl.concat([frame.clear() for frame in frames], how="diagonal_relaxed").schema
    schema.update(pl.concat(populated, how="diagonal_relaxed").schema)
    return [frame.cast({name: schema[name] for name in frame.columns}) for frame in frames]


def concat_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(unify_dtypes(frames), how="diagonal")


def find_row_indices(rows: pl.DataFrame, table: pl.DataFrame) -> np.ndarray:
    """Return the index of each row's first match in `table`, or -1."""
    rows, table = unify_dtypes([rows, table.select(rows.columns)])
    indices = table.with_row_index(ROW_INDEX).unique(table.columns, keep="first")
    matches = rows.lazy().join(
        indices.lazy(), on=table.columns, how="left", nulls_equal=True, maintain_order="left"
    )
    column = pl.col(ROW_INDEX).cast(pl.Int32).fill_null(-1)
    return matches.select(column).collect().to_series().to_numpy()


def count_distinct(frame: pl.DataFrame, columns: Sequence[str]) -> int:
    return frame[list(dict.fromkeys(columns))].hash_rows().n_unique() if columns else 1


def find_dependent_columns(
    frame: pl.DataFrame, keys: Sequence[str], columns: Sequence[str]
) -> list[str]:
    """Return the `columns` that are constant within each group of `keys`."""
    group_count = count_distinct(frame, keys)
    return [name for name in columns if count_distinct(frame, [*keys, name]) == group_count]


def repeat_for_each(rows: pl.DataFrame, values: pl.Series) -> pl.DataFrame:
    """Return a copy of `rows` for each of `values`, which become a column."""
    if not rows.width:
        return values.to_frame()
    indices = np.arange(rows.height * len(values))
    return rows[indices % rows.height].with_columns(values.gather(indices // rows.height))
