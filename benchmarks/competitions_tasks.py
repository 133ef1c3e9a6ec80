"""Each competition's protocol: its labels, its test period and walkfold's arguments."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.harness import REAL_DATA

COMPETITIONS = REAL_DATA / "competitions"
CSI300_FILE = COMPETITIONS / "csi300" / "prices.parquet"
CSI300_TEST_START = date(2017, 1, 1)
CSI300_SETTINGS = {"time": "date", "asset": "instrument", "target": "target", "horizon": 2} | {
    "features": "alpha158",
    "metric": "step_pearson",
}
HOLDOUT_FRACTION = 0.2
SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Task:
    source: Path
    time_columns: list[str]
    asset_column: str | None
    table: pl.DataFrame
    """Every row's keys, `day`, `target` and `weight`."""
    metric: str
    horizon_steps: int
    block_length: int
    """The days in one bootstrap block, which must exceed the overlap of the labels."""
    test_start: int | None = None
    """The first test step, if the test period is streamed. Otherwise it is the run's holdout."""
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def keys(self) -> list[str]:
        return [*self.time_columns, *filter(None, [self.asset_column])]

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The labeled rows in time order, with `step`, `is_train` and `is_test`."""
        step = pl.col("step")
        rows = self.table.with_columns(
            pl.col("target", "weight").cast(pl.Float64),
            step=pl.struct(self.time_columns).rank("dense").cast(pl.Int64) - 1,
        )
        step_count = rows["step"].max() + 1
        start = self.test_start or step_count - math.ceil(step_count * HOLDOUT_FRACTION)
        rows = rows.with_columns(is_train=step + self.horizon_steps < start, is_test=step >= start)
        return rows.filter(pl.col("target").is_finite()).sort(self.keys)


def read_csi300(end: date = date.max) -> pl.DataFrame:
    """Return the bars before `end`, with labels that use no later price."""
    prices = pl.read_parquet(CSI300_FILE).filter(pl.col("date") < end).sort("instrument", "date")
    close = pl.col("close").cast(pl.Float64)
    forward_return = (close.shift(-2) / close.shift(-1) - 1).over("instrument")
    return prices.select(
        "date",
        "instrument",
        pl.col("open", "high", "low", "close", "volume").name.map(str.title),
        VWAP=(pl.col("high") + pl.col("low") + pl.col("close")) / 3,
        target=pl.when("in_csi300").then(forward_return),
    )


def load_csi300(_: Path) -> Task:
    table = read_csi300().select("date", "instrument", "target", day="date", weight=1)
    test_start = table.filter(pl.col("date") < CSI300_TEST_START)["date"].n_unique()
    return Task(
        CSI300_FILE,
        ["date"],
        "instrument",
        table,
        "daily_pearson",
        horizon_steps=2,
        block_length=5,
        test_start=test_start,
        settings=CSI300_SETTINGS,
    )


def load_mitsui(temporary_directory: Path, day_count: int | None = None) -> Task:
    source = COMPETITIONS / "mitsui"
    if day_count:
        for name in ("train.parquet", "train_labels.parquet"):
            pl.read_parquet(source / name).tail(day_count).write_parquet(temporary_directory / name)
        for name in ("target_pairs.csv", "test.csv"):
            shutil.copyfile(source / name, temporary_directory / name)
        source = temporary_directory
    labels = pl.read_parquet(source / "train_labels.parquet").unpivot(index="date_id")
    table = labels.select("date_id", asset="variable", target="value", day="date_id", weight=1)
    return Task(
        source,
        ["date_id"],
        "asset",
        table,
        "spearman_sharpe",
        horizon_steps=5,
        block_length=10,
        settings={"preset": "mitsui"},
    )


def load_hull(_: Path) -> Task:
    source = COMPETITIONS / "hull"
    table = pl.read_parquet(source / "train.parquet").select(
        "date_id", "risk_free_rate", target="forward_returns", day="date_id", weight=1
    )
    return Task(
        source,
        ["date_id"],
        None,
        table,
        "adjusted_sharpe",
        horizon_steps=1,
        block_length=20,
        settings={"preset": "hull"},
    )


def load_optiver(_: Path) -> Task:
    source, time_columns = COMPETITIONS / "optiver-sample", ["date_id", "seconds_in_bucket"]
    rows = pl.read_parquet(source / "train.parquet")
    return Task(
        source,
        time_columns,
        "stock_id",
        rows.select(*time_columns, "stock_id", "target", day="date_id", weight=1),
        "mae_saved",
        horizon_steps=6,
        block_length=1,
        settings={"preset": "optiver"},
    )


def load_crypto(_: Path, market: str) -> Task:
    source = REAL_DATA / market
    rows = pl.read_parquet(source / "train.parquet").join(
        pl.read_csv(source / "asset_details.csv"), on="Asset_ID"
    )
    day, times = pl.col("timestamp") // SECONDS_PER_DAY, rows["timestamp"].unique().sort()
    return Task(
        source,
        ["timestamp"],
        "Asset_ID",
        rows.select("timestamp", "Asset_ID", target="Target", weight="Weight", day=day),
        "daily_pearson",
        horizon_steps=16,
        block_length=1,
        test_start=len(times) // 2,
        settings={"until": times[len(times) // 2 - 1]},
    )


CRYPTO_MARKETS = ("crypto-2021", "crypto-2023")
TASK_LOADERS: dict[str, Callable[[Path], Task]] = {
    "csi300": load_csi300,
    "mitsui-700": partial(load_mitsui, day_count=700),
    "mitsui": load_mitsui,
    "hull": load_hull,
    "optiver-sample": load_optiver,
} | {market: partial(load_crypto, market=market) for market in CRYPTO_MARKETS}
"""Each takes a temporary directory, for a task whose files are cut from the competition's."""
