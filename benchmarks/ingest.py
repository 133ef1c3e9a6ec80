"""Reading and sorting files, beside bare polars.

    python -m benchmarks.ingest                      files of many kinds, beside polars
    python -m benchmarks.ingest SHAPE ROWS...        time and peak memory at each size

SHAPE is gresearch, narrow, shuffled or partitioned. The files go to the temporary directory.
"""

import gzip
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks.harness import Figure, race, show
from walkfold.competitions import Competition, DataConfig
from walkfold.config.read_options import Reading
from walkfold.core.target import Target
from walkfold.ingest import ingest_files, scan_table
from walkfold.ingest.dataset import load_dataset

ASSET_ORDER = np.array([2, 0, 1, 5, 7, 6, 9, 11, 13, 12, 3, 8, 10, 4])
CHUNK_ROWS = 14 * 50_000
KEYS = ["time", "symbol"]
PEER = "polars read, sort and write"
TARGET = "at least 0.77x (1.3x the time)"


def generate_chunks(rows: int, values: list[str]) -> Iterator[pl.DataFrame]:
    """Minute bars in time order, but not in asset order within a minute."""
    rng = np.random.default_rng(0)
    for start in range(0, rows, CHUNK_ROWS):
        row = np.arange(start, min(start + CHUNK_ROWS, rows))
        keys = {"timestamp": 1514764860 + row // 14 * 60, "Asset_ID": ASSET_ORDER[row % 14]}
        yield pl.DataFrame(keys | {name: rng.random(len(row)) * 1000 for name in values})


def write_gresearch(directory: Path, rows: int) -> None:
    prices = ["Open", "High", "Low", "Close"]
    with (directory / "train.csv").open("wb") as file:
        for chunk in generate_chunks(rows, ["Count", *prices, "Volume", "VWAP", "Target"]):
            chunk.with_columns(
                pl.col("Count").round(),
                pl.col(prices).round(5),
                pl.col("Volume").round(8),
                Target=pl.when(pl.col("Target") > 31).then(pl.col("Target") / 1e5 - 0.005),
            ).write_csv(file, include_header=not file.tell())


def write_narrow(directory: Path, rows: int, shuffle: bool = False) -> None:
    schema = next(generate_chunks(1, ["Close"])).to_arrow().schema
    with pq.ParquetWriter(directory / "train.parquet", schema) as writer:
        for chunk in generate_chunks(rows, ["Close"]):
            if shuffle:  # Multiplying by a prime scatters the rows and keeps their keys distinct.
                minute = pl.col("timestamp") // 60 * 7_368_787 % (rows // 14 + 1)
                chunk = chunk.with_columns(timestamp=1514764860 + minute * 60)
            writer.write_table(chunk.to_arrow())


def write_partitioned(directory: Path, rows: int) -> None:
    for number, chunk in enumerate(generate_chunks(rows, [f"feature_{i:02}" for i in range(88)])):
        (partition := directory / f"partition_id={number // 7}").mkdir(exist_ok=True)
        chunk.cast({pl.Float64: pl.Float32}).write_parquet(
            partition / f"part-{number}.parquet", compression="lz4"
        )


SHAPES: dict[str, Callable[[Path, int], None]] = {
    "gresearch": write_gresearch,
    "narrow": write_narrow,
    "shuffled": lambda directory, rows: write_narrow(directory, rows, shuffle=True),
    "partitioned": write_partitioned,
}


def measure_time_and_memory(source: Path, out: Path) -> tuple[float, float]:
    start = time.perf_counter()
    ingest_files([source], out)
    seconds = time.perf_counter() - start
    # Unlike getrusage, this peak does not include the parent's.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return seconds, int(peak) * 1024 / 1e9


def measure_size(shape: str, rows: int) -> Iterator[Figure]:
    """Ingests in a new process, so that the peak memory is that of ingest alone."""
    spawn = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as temporary_directory, ProcessPoolExecutor(1, spawn) as process:
        (directory := Path(temporary_directory, "data")).mkdir()
        SHAPES[shape](directory, rows)
        job = process.submit(
            measure_time_and_memory, directory, Path(temporary_directory, "out.parquet")
        )
        seconds, gigabytes = job.result()
    yield Figure(f"Ingest, {shape}, {rows:,} rows", seconds, target="linear")
    yield Figure(f"Ingest, {shape}, {rows:,} rows: memory", gigabytes, unit="GB", target="under 6")


def generate_panel(rows: int, assets: int, columns: int = 8) -> pl.DataFrame:
    """Minute bars with dates and tickers, in time order, of which a tenth are absent."""
    rng, row = np.random.default_rng(1), pl.int_range(rows, eager=True)
    keys = {"time": 1_600_000_020 + row // assets * 60, "symbol": row % assets}
    values = {f"x{n}": (rng.random(rows) * 1000).round(4) for n in range(columns)}
    frame = pl.DataFrame(keys | values).filter(rng.random(rows) < 0.9)
    return frame.with_columns(pl.from_epoch("time"), symbol=pl.format("S{}", "symbol"))


def parse_times(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col("time").str.to_datetime("%F %T"))


def to_csv_bytes(frame: pl.DataFrame) -> bytes:
    return frame.write_csv(datetime_format="%F %T").encode()


def generate_cases(
    directory: Path,
) -> Iterator[tuple[str, Path, Reading, Callable[[], pl.DataFrame]]]:
    """Yield each case's label, path and read options, and the equivalent polars function."""
    csv, gzip_path, parquet = directory / "a.csv", directory / "a.csv.gz", directory / "a.parquet"
    for label, frame in {
        "1,000 rows of one asset": lambda: generate_panel(1_100, 1),
        "1M rows, 200 tickers, ISO times": lambda: generate_panel(1_100_000, 200),
        "1M rows sorted by 3,000 tickers": lambda: generate_panel(1_100_000, 3_000).sort(
            KEYS[::-1]
        ),
        "30,000 rows by 300 columns": lambda: generate_panel(33_000, 14, 300),
    }.items():
        csv.write_bytes(to_csv_bytes(frame()))
        yield f"a CSV of {label}", csv, Reading(), lambda: parse_times(pl.read_csv(csv))
    gzip_path.write_bytes(gzip.compress(to_csv_bytes(generate_panel(550_000, 14)), 1))
    yield (
        "a gzipped CSV of 500,000 rows",
        gzip_path,
        Reading(),
        lambda: parse_times(pl.read_csv(gzip_path)),
    )
    generate_panel(1_100_000, 200).sample(fraction=1, shuffle=True, seed=0).write_parquet(parquet)
    yield "Parquet of 1M shuffled rows", parquet, Reading(), lambda: pl.read_parquet(parquet)

    def read_wide_csv() -> pl.DataFrame:
        return (
            parse_times(pl.read_csv(csv)).unpivot(index="time", variable_name="symbol").drop_nulls()
        )

    csv.write_bytes(to_csv_bytes(generate_panel(1_100_000, 3_000, 1).pivot("symbol", index="time")))
    yield "a wide CSV of 3,000 assets", csv, Reading(layout="wide"), read_wide_csv

    def read_each_file() -> pl.DataFrame:
        files = (pl.read_csv(f).with_columns(symbol=pl.lit(f.stem)) for f in tickers.iterdir())
        return parse_times(pl.concat(files))

    (tickers := directory / "tickers").mkdir()
    for (symbol,), rows in generate_panel(165_000, 300, 5).group_by("symbol"):
        (tickers / f"{symbol}.csv").write_bytes(to_csv_bytes(rows.drop("symbol")))
    yield "a folder of 300 small CSVs", tickers, Reading(), read_each_file


def measure_clean_csv(directory: Path, repeats: int, rows: int = 2_400_000) -> Iterator[Figure]:
    write_gresearch(directory, rows)
    csv, out, keys = directory / "train.csv", directory / "out.parquet", ["timestamp", "Asset_ID"]
    label = f"a clean CSV of {rows:,} rows"
    walkfold_seconds, polars_seconds = race(
        {"ours": lambda: scan_table([csv]).collect(), "polars": lambda: pl.read_csv(csv)},
        2 * repeats,
    ).values()
    yield Figure(
        f"Read {label}", walkfold_seconds, "polars read_csv", polars_seconds, target=TARGET
    )
    walkfold_seconds, polars_seconds = race(
        {
            "ours": lambda: ingest_files([csv], out),
            "polars": lambda: pl.read_csv(csv).sort(keys).write_parquet(out),
        },
        repeats,
    ).values()
    yield Figure(f"Ingest {label}", walkfold_seconds, PEER, polars_seconds, target=TARGET)


def measure_other_files(directory: Path, repeats: int) -> Iterator[Figure]:
    out = directory / "out.parquet"
    for label, path, reading, read in generate_cases(directory):
        candidates = {
            "ours": partial(ingest_files, [path], out, reading=reading),
            "polars": lambda read=read: read().sort(KEYS).write_parquet(out),
        }
        walkfold_seconds, polars_seconds = race(candidates, repeats).values()
        yield Figure(f"Ingest {label}", walkfold_seconds, PEER, polars_seconds, target="1x")


def measure_pandas_frame(directory: Path, repeats: int) -> Iterator[Figure]:
    frame, competition = (
        generate_panel(1_100_000, 200).to_pandas(),
        Competition("bare", DataConfig(), Target(1), "mse"),
    )

    def load_frame() -> None:
        with patch.dict(os.environ, WALKFOLD_CACHE=mkdtemp(dir=directory)):
            load_dataset(frame, competition)

    def convert_frame() -> None:
        pl.from_pandas(frame).sort(KEYS).write_parquet(directory / "out.parquet")

    walkfold_seconds, polars_seconds = race(
        {"ours": load_frame, "polars": convert_frame}, repeats
    ).values()
    label = "Hash, check and store a pandas frame of 1M rows"
    yield Figure(
        label, walkfold_seconds, "polars convert, sort and write", polars_seconds, target="1x"
    )


def measure(repeats: int = 3) -> Iterator[Figure]:
    for measure_cases in (measure_clean_csv, measure_other_files, measure_pandas_frame):
        with TemporaryDirectory() as temporary_directory:
            yield from measure_cases(Path(temporary_directory), repeats)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        for size in sys.argv[2:]:
            show(measure_size(sys.argv[1], int(float(size))))
    else:
        show(measure())
