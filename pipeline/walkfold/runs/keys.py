"""Unpacks the stored time and asset of each row into the user's key columns."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from walkfold_features import Keys

KeyDtypes = Mapping[str, pl.DataType]


def unpack_keys(rows: pl.DataFrame, keys: Keys, dtypes: KeyDtypes) -> pl.DataFrame:
    """A key column that is absent from `dtypes` keeps its packed dtype."""
    columns = [*_unpack_times(rows["time"], keys, dtypes), *unpack_assets(rows["asset"], keys)]
    cast = {
        column.name: _cast_column(column, dtypes.get(column.name, column.dtype))
        for column in columns
    }
    return pl.DataFrame(cast).select(keys.columns)


def unpack_assets(ids: pl.Series, keys: Keys) -> list[pl.Series]:
    """Return one integer or string column for each asset column, and none for a single series."""
    names = keys.asset_columns
    if len(names) < 2:
        return [ids.alias(name) for name in names]
    if ids.dtype == pl.String:
        parts = ids.str.splitn("\t", len(names)).struct.rename_fields(names)
        return parts.struct.unnest().get_columns()
    size, remainder = 1 << 63 // len(names), ids
    columns: list[pl.Series] = []
    for name in reversed(names):
        columns.insert(0, ((remainder + size // 2) % size - size // 2).alias(name))  # Signed.
        remainder = (remainder - columns[0]) // size
    return columns


def _unpack_times(packed: pl.Series, keys: Keys, dtypes: KeyDtypes) -> Iterator[pl.Series]:
    strides = {keys.time: 1} if isinstance(keys.time, str) else keys.time
    remainder = packed.to_numpy()
    for name, stride in sorted(strides.items(), key=lambda item: -item[1]):
        values, remainder = np.divmod(remainder, stride)
        if name in dtypes and dtypes[name].is_temporal():
            unit = "D" if stride > 1 or keys.time_unit == "d" else keys.time_unit or "ns"
            datetimes = values.astype(f"datetime64[{unit}]")
            values = datetimes.astype("datetime64[ms]") if unit == "s" else datetimes
        yield pl.Series(name, values)


def _cast_column(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    is_number_as_text = column.dtype == pl.String and (dtype.is_numeric() or dtype == pl.Boolean)
    return (column.cast(pl.Int64) if is_number_as_text else column).cast(dtype)
