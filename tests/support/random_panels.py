"""Random panels with varying rates of missing data, in random frame libraries and dtypes."""

import numpy as np
import pandas as pd
import polars as pl

from support.ragged import select_rows

NUMERIC_COLUMNS = ("x", "y", "z")
CATEGORY_COLUMNS = ("day", "slot", "sector")
MISSING = np.array([np.nan, np.nan, np.inf, -np.inf])


def choose_one(rng, *choices):
    return choices[rng.integers(len(choices))]


def generate_panel(rng, steps, assets):
    """Return time-sorted rows with the columns of the ragged panel. `sector` holds strings."""
    step, asset_index = np.nonzero(_generate_presence_mask(rng, steps, assets))
    if rng.random() < 0.5:
        order = np.lexsort((rng.random(len(step)), step))
        step, asset_index = step[order], asset_index[order]
    gaps = choose_one(rng, [60], [60, 60, 60, 120, 300], [1, 59, 60, 3600])
    times = choose_one(rng, 0, -3000, 1_582_933_800) + rng.choice(gaps, steps).cumsum()
    sectors = np.array(["oil", "gas", "é", choose_one(rng, None, "")], object)
    panel = {
        "t": times[step],
        "asset": _generate_ids(rng, assets)[asset_index],
        "day": step // choose_one(rng, 3, 25, max(steps // 3, 1)),
        "slot": choose_one(rng, step % 3, step // 5 % 2, rng.integers(3, size=len(step))),
        "sector": sectors[choose_one(rng, asset_index % 4, rng.integers(4, size=len(step)))],
    }
    return panel | {
        name: _inject_missing(rng, _generate_numbers(rng, len(step))) for name in NUMERIC_COLUMNS
    }


def generate_side_table(rng, panel):
    """Sample the panel's rows with replacement, each known at or after its own time."""
    table = select_rows(panel, rng.integers(len(panel["t"]), size=1 + len(panel["t"]) // 3))
    return table | {"known_at": table["t"] + 60 * rng.integers(4, size=len(table["t"]))}


def _generate_presence_mask(rng, steps, assets):
    is_present = rng.random((steps, assets)) < choose_one(rng, 1, 1, 0.99, 0.9, 0.4)
    if rng.random() < 0.5:
        listed, delisted = np.sort(rng.integers(-steps, 2 * steps, (2, assets)), axis=0)
        step = np.arange(steps)[:, None]
        is_present &= (listed <= step) & (step <= delisted)
    is_present[:, 0] |= ~is_present.any(axis=1)
    return is_present


def _generate_ids(rng, count):
    numbers = rng.permutation(count)
    names = np.array([f"id{number}" for number in numbers], object)
    return choose_one(rng, np.arange(count), numbers * 7 - 9, (numbers - 1) << 48, names)


def _generate_numbers(rng, rows):
    noise = rng.normal(size=rows)
    return choose_one(
        rng,
        noise,
        noise.astype(np.float32).astype(float),
        noise.round(),
        (noise > 0).astype(float),
        np.repeat(noise, 40)[:rows],
        60_000 + noise.cumsum().round() / 100,
        noise * 10.0 ** choose_one(rng, -30, 30),
        noise * 10.0 ** rng.choice([-12, 0, 0, 0, 0, 0, 12], rows),
    )


def _inject_missing(rng, values):
    is_missing = rng.random(len(values)) < choose_one(rng, 0, 0, 0.002, 0.05, 0.4)
    start = rng.integers(len(values))
    is_missing[start : start + choose_one(rng, 0, 0, len(values) // 4)] = True
    return np.where(is_missing, rng.choice(MISSING, len(values)), values)


def generate_row_order(rng, panel):
    shuffled = rng.permutation(len(panel["t"]))
    within_steps = shuffled[np.argsort(panel["t"][shuffled], kind="stable")]
    by_asset, identity = np.argsort(panel["asset"], kind="stable"), np.arange(len(shuffled))
    return choose_one(rng, identity, identity[::-1], shuffled, within_steps, by_asset, by_asset)


def generate_frame(rng, panel):
    """Convert the panel to a random library, with a random lossless dtype per column."""
    arrays = {name: _cast_losslessly(rng, name, column) for name, column in panel.items()}
    return choose_one(rng, _to_views, _to_pandas, _to_polars)(rng, arrays)


def _cast_losslessly(rng, name, column):
    if column.dtype == object:
        return column if None in column else choose_one(rng, column, column.astype(str))
    if name in ("t", "known_at"):
        if rng.random() < 0.4:
            return column.astype("M8[s]").astype(choose_one(rng, "M8[ms]", "M8[us]", "M8[ns]"))
        return column.astype(choose_one(rng, "i8", "i8", "i4", "f8"))
    dtypes = ["i1", "u2", "i4", "u8", "i8"] + ["?", "f4", "f8"] * (name != "asset")
    with np.errstate(all="ignore"):
        other = column.astype(choose_one(rng, column.dtype, *dtypes))
    is_exact = other.astype(column.dtype).tobytes() == column.tobytes() and (
        other.dtype.kind != "u" or column.min(initial=0) >= 0
    )
    return other if is_exact else column


def _to_views(rng, arrays):
    """Return read-only views, some of them strided."""
    views = {name: choose_one(rng, each[:], each.repeat(2)[::2]) for name, each in arrays.items()}
    for view in views.values():
        view.flags.writeable = False
    return views


def _to_pandas(rng, arrays):
    def convert_column(column):
        series = pd.Series(column)
        if column.dtype.kind == "M":
            return choose_one(
                rng, series, series.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata")
            )
        if column.dtype.kind in "OU":
            return series.astype(choose_one(rng, object, "category", "string", "string[pyarrow]"))
        dtypes = [column.dtype, pd.array(column).dtype, f"{column.dtype}[pyarrow]"]
        return series.astype(choose_one(rng, *dtypes))

    frame = pd.DataFrame({name: convert_column(each) for name, each in arrays.items()})
    return frame.set_axis(rng.permutation(len(frame)) // 2)


def _to_polars(rng, arrays):
    def convert_column(column):
        if column.dtype.kind in "OU":
            text = pl.Series(column.tolist(), dtype=pl.String)
            labels = pl.Enum(text.drop_nulls().unique().sort(descending=True))
            return text.cast(choose_one(rng, pl.String, pl.Categorical, labels))
        series = pl.Series(column)
        if column.dtype.kind == "M":
            return choose_one(rng, series, series.dt.convert_time_zone("America/New_York"))
        return (
            choose_one(rng, series, series.fill_nan(None)) if column.dtype.kind == "f" else series
        )

    frame = pl.DataFrame({name: convert_column(each) for name, each in arrays.items()})
    return choose_one(rng, frame, pl.concat([frame[:3], frame[3:]], rechunk=False))
