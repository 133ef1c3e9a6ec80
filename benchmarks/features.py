"""Benchmarks feature sets against polars and KunQuant: batch, per tick and process startup."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
import polars as pl

from benchmarks import features_peers as peers
from benchmarks.harness import Figure, race, show
from walkfold_features import FEATURE_SETS, FeatureSet

KEYS = {"time": "time", "asset": "asset", "time_unit": "s"}
NOTEBOOK_FEATURES = FeatureSet("notebook", **KEYS)
STARTUP_SCRIPT = """
from walkfold_features import FeatureSet
FeatureSet("notebook", time="time").transform({"time": [1, 2], "Close": [1.0, 2.0]})
"""


def generate_bars(rows: int, assets: int) -> pl.DataFrame:
    """Return minute bars whose prices are random walks."""
    rng, steps = np.random.default_rng(0), rows // assets
    close = 100 * np.exp(1e-3 * rng.standard_normal((steps, assets)).cumsum(axis=0)).ravel()
    start, range_factor = close * rng.normal(1, 1e-3, len(close)), rng.uniform(1, 1.001, len(close))
    bars = {
        "time": 1_600_000_020 + 60 * np.arange(steps).repeat(assets),
        "asset": np.tile(np.arange(assets), steps),
        "Open": start,
        "High": np.maximum(start, close) * range_factor,
        "Low": np.minimum(start, close) / range_factor,
        "Close": close,
        "VWAP": (start + close) / 2,
        "Volume": rng.lognormal(3, 1, len(close)),
    }
    return pl.DataFrame(bars)


def measure_notebook_batch(rows: int = 4_200_000) -> Iterator[Figure]:
    frame = generate_bars(rows, 14).select("time", "asset", "Close")
    pandas_frame = frame.to_pandas()
    candidates = {
        "from polars": lambda: NOTEBOOK_FEATURES.transform(frame),
        "from pandas": lambda: NOTEBOOK_FEATURES.transform(pandas_frame),
        "as one update of a stream": lambda: NOTEBOOK_FEATURES.stream().update(frame),
        "polars": lambda: peers.compute_notebook_polars(frame),
    }
    baselines = {}
    if kunquant := peers.compile_notebook_kunquant(os.cpu_count() or 1):
        baselines["KunQuant float64, pivoting by the keys"] = lambda: kunquant(frame, is_grid=False)
        baselines["KunQuant float64, on a ready grid"] = lambda: kunquant(frame, is_grid=True)
    for baseline in baselines.values():
        peers.check_agreement(NOTEBOOK_FEATURES.transform(frame), baseline())
    peers.check_agreement(NOTEBOOK_FEATURES.transform(frame), peers.compute_notebook_polars(frame))
    best = {name: seconds / rows for name, seconds in race(candidates | baselines).items()}
    work = "Six features, 14 assets, a row"
    for variant in ("from polars", "from pandas", "as one update of a stream"):
        yield Figure(f"{work}, {variant}", best[variant], "polars", best["polars"], target="5x")
    for peer in baselines:
        yield Figure(f"{work}, from polars", best["from polars"], peer, best[peer])


def measure_alpha158_batch(assets: int, rows: int) -> Iterator[Figure]:
    shared = {
        name: e for name, e in FEATURE_SETS["alpha158"]().items() if peers.is_supported_by_polars(e)
    }
    feature_set, run_polars = (
        FeatureSet(shared, **KEYS),
        peers.translate_to_polars(shared, "time", "asset"),
    )
    frame = generate_bars(rows, assets)
    pandas_frame = frame.to_pandas()
    peers.check_agreement(feature_set.transform(frame), run_polars(frame))
    candidates = {
        "from polars": lambda: feature_set.transform(frame),
        "from pandas": lambda: feature_set.transform(pandas_frame),
        "polars": lambda: run_polars(frame),
    }
    best = {name: seconds / rows for name, seconds in race(candidates, repeats=4).items()}
    for variant in ("from polars", "from pandas"):
        work = f"The {len(shared)} of Alpha158 that polars has, {assets:,} assets, a row, {variant}"
        yield Figure(work, best[variant], "polars", best["polars"], target="5x")


def measure_tick(ticks: int = 1000, repeats: int = 5) -> Iterator[Figure]:
    frame = generate_bars(14 * (250 + ticks * (repeats + 1)), 14).select("time", "asset", "Close")
    history, steps = frame[: 14 * 250], list(frame[14 * 250 :].iter_slices(14))
    inputs = {
        "arrays": [{c.name: c.to_numpy() for c in step} for step in steps],
        "polars": steps,
        "pandas": [step.to_pandas() for step in steps],
    }

    def build_runner(input_format: str) -> object:
        update, remaining = NOTEBOOK_FEATURES.stream(history).update, iter(inputs[input_format])
        return lambda: [update(next(remaining)) for _ in range(ticks)]

    def run_polars_on_buffer(buffer: pl.DataFrame = history) -> None:
        for step in steps[:ticks]:
            buffer = pl.concat([buffer[14:], step], rechunk=True)
            peers.compute_notebook_polars(buffer).tail(14).to_numpy()

    best = race(
        {input_format: build_runner(input_format) for input_format in inputs}
        | {"peer": run_polars_on_buffer},
        repeats,
    )
    for input_format in inputs:
        work, peer = f"Six features, one tick, {input_format} in", "polars on a 250-row buffer"
        target = "100x" if input_format == "arrays" else ""
        yield Figure(work, best[input_format] / ticks, peer, best["peer"] / ticks, target=target)


def measure_startup() -> Iterator[Figure]:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", STARTUP_SCRIPT], check=True)
        seconds.append(time.perf_counter() - start)
    yield Figure("A new process, up to its first features", min(seconds), target="under 2 s")


def measure() -> Iterator[Figure]:
    yield from measure_notebook_batch()
    yield from measure_alpha158_batch(14, 420_000)
    yield from measure_alpha158_batch(3000, 750_000)
    yield from measure_tick()
    yield from measure_startup()


if __name__ == "__main__":
    show(measure())
