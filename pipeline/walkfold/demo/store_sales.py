"""Writes a generated forecasting competition: daily sales by store and product."""

from datetime import date
from pathlib import Path

import numpy as np
import polars as pl

START = np.datetime64(date(2022, 1, 3))
TEST_DAYS = 14
PRODUCTS = ("bread", "coffee", "milk")
WEEKDAY_EFFECTS = np.array([-0.15, -0.2, -0.1, 0.0, 0.2, 0.4, -0.15])


def write_store_sales(
    directory: Path, rng: np.random.Generator, signal: bool, steps: int = 420, assets: int = 4
) -> tuple[int, None]:
    """Write `steps` days for `assets` stores. Without `signal`, only the levels differ."""
    shape = (steps, assets, len(PRODUCTS))
    day, store, product = np.indices(shape)
    area = rng.integers(200, 900, assets)
    is_promoted = rng.random(shape) < 0.15
    effects = (
        WEEKDAY_EFFECTS[day % 7]
        + 0.15 * np.sin(2 * np.pi * day / 364 + product)
        + rng.normal(0, 0.01, shape).cumsum(axis=0)
        + 0.4 * is_promoted
    )
    sales = rng.poisson(area[store] / 10 * (1 + product) * np.exp(signal * effects))
    columns = {
        "date": START + day.astype("m8[D]"),
        "store": store + 1,
        "product": np.array(PRODUCTS)[product],
        "promotion": is_promoted.astype(np.int8),
        "customers": rng.binomial(sales, 0.7),
        "sales": sales,
    }
    rows = pl.DataFrame({name: each.ravel() for name, each in columns.items()}).with_row_index("id")
    train_count = (steps - min(TEST_DAYS, steps // 5)) * assets * len(PRODUCTS)
    tables = {
        "train": rows[:train_count],
        "test": rows[train_count:].drop("customers", "sales"),
        "sample_submission": rows[train_count:].select("id", sales=0),
        "stores": pl.DataFrame({"store": np.arange(assets) + 1, "area": area}),
    }
    for name, table in tables.items():
        table.write_csv(directory / f"{name}.csv")
    return train_count, None
