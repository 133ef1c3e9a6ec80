"""Writes generated files in Enefit's layout: `python make_data.py [FOLDER]`."""

import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

SECONDS = "%Y-%m-%d %H:%M:%S"


def make_data(folder, units=4):
    random = np.random.default_rng(0)
    hours = pl.datetime_range(datetime(2023, 3, 1), datetime(2023, 5, 27, 23), "1h", eager=True)
    blocks = hours.to_frame("datetime").with_columns(
        data_block_id=546 + pl.int_range(pl.len()) // 24
    )
    segments = pl.DataFrame(
        {"prediction_unit_id": range(units), "installed_capacity": random.uniform(50, 900, units)}
    ).with_columns(county=0, is_business=0, product_type=pl.col("prediction_unit_id") + 1)

    rows = blocks.join(segments, how="cross").join(
        pl.DataFrame({"is_consumption": [0, 1]}), how="cross"
    )
    sun = np.sin((rows["datetime"].dt.hour().to_numpy() - 6.0) * np.pi / 12).clip(0)
    share = np.where(rows["is_consumption"] == 1, 0.3 - 0.2 * sun, 0.6 * sun)
    target = rows["installed_capacity"] * share * random.lognormal(0, 0.15, len(rows))
    train = rows.with_columns(target=target.round(3)).with_row_index("row_id")

    days = blocks.gather_every(24)
    yesterday = pl.col("datetime").dt.offset_by("-1d")
    tables = {
        "train": train.drop("installed_capacity"),
        "client": days.join(segments, how="cross").drop("prediction_unit_id", "datetime"),
        "electricity_prices": blocks.select(
            "data_block_id", forecast_date=yesterday, euros_per_mwh=random.gamma(9, 9, len(blocks))
        ),
        "gas_prices": days.select(
            "data_block_id", highest_price_per_mwh=random.gamma(36, 1, len(days))
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table.write_csv(folder / f"{name}.csv", datetime_format=SECONDS)


if __name__ == "__main__":
    make_data(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("data"))
