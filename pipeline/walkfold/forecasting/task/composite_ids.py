"""Parses ids that are composed of series keys and a time, such as 1_1_2012-11-02."""

from collections.abc import Iterator
from itertools import permutations, product

import numpy as np
import polars as pl

from walkfold.forecasting.task.frames import concat_frames, find_row_indices
from walkfold.forecasting.task.periods import parse_dates
from walkfold.forecasting.task.tables import TIME, convert_to_seconds
from walkfold.ingest import Reading

SEPARATORS = ("_", "-", "|", " ", "/", ":", ".", "__")
MAX_PERMUTED_KEYS = 5
_DATE = r"(?:19|20)\d\d(?:[-/]\d\d(?:[-/]\d\d)?|[01]\d[0-3]\d)(?:[ T]\d\d:\d\d(?::\d\d)?)?"


def split_ids(ids: pl.Series, is_dated: bool) -> pl.DataFrame | None:
    """Return the columns "label" and "time" as text, or None if an id holds no time."""
    time = f"(?<time>{_DATE if is_dated else '[0-9]+'})"
    patterns = [rf"^(?<label>.*?)[\W_]+{time}$", rf"^{time}[\W_]+(?<label>.*)$"]
    for pattern in [*patterns, f"^(?<label>){time}$"] if ids.dtype == pl.String else ():
        parts = ids.str.extract_groups(pattern).struct.unnest()
        if not parts["time"].has_nulls():
            return parts
    return None


def parse_ids(ids: pl.Series, series: pl.DataFrame, is_dated: bool) -> pl.DataFrame | None:
    """Return the keys and `TIME` of each id, or None if the ids do not match `series`."""
    if (parts := split_ids(ids, is_dated)) is None:
        return None
    dates = parse_dates(parts["time"], Reading()) if is_dated else None
    times = parts["time"].cast(pl.Int64) if dates is None else convert_to_seconds(dates)
    if not series.width:
        return pl.DataFrame({TIME: times})
    keys = parse_series_labels(parts["label"], series)
    return None if keys is None else keys.with_columns(pl.Series(TIME, times))


def parse_series_labels(labels: pl.Series, series: pl.DataFrame) -> pl.DataFrame | None:
    """Return the keys of each label, for the key order and separator that match most labels."""
    distinct = labels.cast(pl.String).unique(maintain_order=True).to_frame("label")

    def match_labels() -> Iterator[tuple[tuple[str, ...], str, np.ndarray]]:
        is_small = series.width <= MAX_PERMUTED_KEYS
        orders = permutations(series.columns) if is_small else [tuple(series.columns)]
        for separator, order in product(SEPARATORS, orders):
            parts = [series[name].cast(pl.String).fill_null("") for name in order]
            composed = pl.select(label=pl.concat_str(parts, separator=separator))
            yield order, separator, find_row_indices(distinct, composed)

    order, separator, indices = max(match_labels(), key=lambda match: (match[2] >= 0).sum())
    is_known = indices >= 0
    if not is_known.any():
        return None
    new_labels = distinct.filter(~is_known)
    new_keys = new_labels["label"].str.splitn(separator, len(order)).struct.rename_fields(order)
    keys = concat_frames(
        [series[indices[is_known]], new_keys.struct.unnest().cast(series.schema, strict=False)]
    )
    ordered_labels = pl.concat([distinct.filter(is_known), new_labels])
    return keys[find_row_indices(labels.cast(pl.String).to_frame("label"), ordered_labels)]
