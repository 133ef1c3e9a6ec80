"""One tick, from a frame to predictions, beside the reference notebook's serving pattern."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import psutil

import walkfold
from benchmarks.harness import Figure, race, show
from walkfold import Predictor
from walkfold.demo import generate
from walkfold.experiment import load_inputs, prepare_training
from walkfold.inference.api import protocols
from walkfold.inference.api.session import RequestHandler
from walkfold.inference.builder import build_predictor
from walkfold.models.ensemble import Candidate
from walkfold.splits.timeline import parse_cutoff_time
from walkfold.submission.runner import load_requests
from walkfold.training import fit_final_ensemble

PUBLISHED = {"learning_rate": 0.01026, "max_depth": 4, "num_leaves": 31, "verbosity": -1}
TREES = 1550
UNREGULARIZED = {"leaf_share": 0, "l2_share": 0, "feature_fraction": 1, "bagging_fraction": 1}
WINDOWS = (15, 60, 240)
BUFFER_ROWS = 250
REPEATS = 5
HIDDEN_TICKS = 130_000
WIDE_COLUMNS = [f"f_{number}" for number in range(300)]
WIDE_TREES = {"num_leaves": 31, "learning_rate": 0.05}
REPLAYED_TICKS = 1_000
NOTEBOOK_START = """
import lightgbm, pandas
lightgbm.Booster(model_file="booster.txt").predict(pandas.DataFrame([[0] * 7]))
"""

Arrays = dict[str, np.ndarray]


def generate_ticks(assets: int, after: int, is_irregular: bool = False) -> Iterator[Arrays]:
    """Endless ticks with the columns and types of G-Research's API. An untidy one has string ids,
    and a step holds some of them in any order."""
    rng, close = np.random.default_rng(0), np.full(assets, 100.0)
    for minute in range(1, 10**9):
        opening, close = close, close * np.exp(rng.normal(0, 1e-3, assets))
        tick = {
            "timestamp": np.full(assets, after + 60 * minute),
            "Asset_ID": create_asset_ids(assets, is_irregular),
            "Count": rng.integers(1, 500, assets, np.int32),
            "Open": opening,
            "High": np.maximum(opening, close) * 1.001,
            "Low": np.minimum(opening, close) * 0.999,
            "Close": close,
            "Volume": rng.lognormal(3, 1, assets),
            "VWAP": (opening + close) / 2,
            "row_id": np.arange(assets, dtype=np.int32) + minute * assets,
        }
        if is_irregular:
            present = rng.permutation(assets)[: rng.integers(assets * 3 // 4, assets) + 1]
            tick = {name: values[present] for name, values in tick.items()}
        yield tick


@cache
def create_asset_ids(assets: int, as_text: bool) -> np.ndarray:
    ids = np.arange(assets, dtype=np.int8 if assets < 128 else np.int16)
    return np.array([f"S{number}" for number in ids], object) if as_text else ids


def compute_features_per_asset(buffer: pd.DataFrame) -> pd.DataFrame:
    """As the notebook computes its features."""
    parts = []
    for asset in buffer["Asset_ID"].unique():
        rows = buffer[buffer["Asset_ID"] == asset].sort_values("timestamp")
        for window in WINDOWS:
            rows[f"sma{window}"] = rows["Close"].rolling(window).mean() / rows["Close"] - 1
            rows[f"return{window}"] = rows["Close"] / rows["Close"].shift(window) - 1
        parts.append(rows)
    return pd.concat(parts)


def compute_features_grouped(buffer: pd.DataFrame) -> pd.DataFrame:
    """The same without a loop over the assets."""
    close, by_asset, features = buffer["Close"], buffer.groupby("Asset_ID")["Close"], {}
    for window in WINDOWS:
        features[f"sma{window}"] = by_asset.rolling(window).mean().droplevel(0) / close - 1
        features[f"return{window}"] = close / by_asset.shift(window) - 1
    return buffer.assign(**features)


def build_model_inputs(rows: pd.DataFrame) -> pd.DataFrame:
    inputs = rows.filter(regex="^(Asset_ID|sma|return)").fillna(0)
    if inputs["Asset_ID"].dtype.kind != "i":
        inputs["Asset_ID"] = inputs["Asset_ID"].str[1:].astype(int)
    return inputs


def build_notebook_server(
    booster: lightgbm.Booster, features: Callable[[pd.DataFrame], pd.DataFrame], past: list[Arrays]
) -> Callable[[pd.DataFrame], Any]:
    buffer = pd.concat(map(pd.DataFrame, past), ignore_index=True)

    def serve(tick: pd.DataFrame) -> Any:
        nonlocal buffer
        buffer = pd.concat([buffer, tick], ignore_index=True).groupby("Asset_ID").tail(BUFFER_ROWS)
        rows = features(buffer)
        latest = rows[rows["timestamp"] == tick["timestamp"].iloc[0]]
        return booster.predict(build_model_inputs(latest), num_threads=1)

    return serve


def fit_predictor(source: Any, params: dict[str, Any], **settings: Any) -> Predictor:
    config, dataset, _, features = load_inputs(
        source, models=["lightgbm"], training={"every": 1}, **settings
    )
    data, folds, plan = prepare_training(config, dataset, features)
    spec = plan.model_specs["lightgbm"]
    params = spec.model_class.defaults | params | UNREGULARIZED | {"max_bin": 255}
    weighted = [(1.0, Candidate(spec, params))]
    ensemble, columns = fit_final_ensemble(data, folds, plan, weighted, features.expressions)
    cutoff = parse_cutoff_time(config.until, dataset.keys)
    return build_predictor(ensemble, columns, data, dataset, cutoff, config.refit)


def fit_published_models(directory: Path) -> tuple[Predictor, lightgbm.Booster]:
    """The six features and 1,550 trees of depth 4, fitted by each side to the same rows."""
    predictor = fit_predictor(directory, PUBLISHED | {"trees": TREES}, features=["notebook"])
    rows = compute_features_grouped(pd.read_csv(directory / "train.csv"))
    labeled = lightgbm.Dataset(build_model_inputs(rows), rows["Target"].fillna(0))
    return predictor, lightgbm.train(PUBLISHED, labeled, TREES)


def build_kernel_server(
    predictor: Predictor,
) -> Callable[[tuple[pd.DataFrame, pd.DataFrame]], None]:
    """A kernel's loop over one call, from the API's frames to the filled answer frame."""
    handler = RequestHandler(lambda: predictor, predictor.competition, None)

    def serve(frames: tuple[pd.DataFrame, pd.DataFrame]) -> None:
        api = SimpleNamespace(iter_test=lambda: [frames], predict=lambda _: None)
        protocols.run_protocol(handler, SimpleNamespace(make_env=lambda: api), Path())

    return serve


def add_response_frame(tick: Arrays) -> tuple[pd.DataFrame, pd.DataFrame]:
    return pd.DataFrame(tick), pd.DataFrame({"row_id": tick["row_id"], "Target": 0.0})


def time_per_tick(
    servers: dict[str, tuple[Any, Any, int]], ticks: list[Arrays]
) -> dict[str, float]:
    """Races (function, kind of frame, ticks a turn). Every call gets a frame of its own."""

    def turn(serve: Any, kind: Any, count: int) -> Callable[[], object]:
        frames = iter([kind(tick) for tick in ticks[: count * (REPEATS + 1)]])
        return lambda: [serve(frame) for frame in islice(frames, count)]

    best = race({name: turn(*server) for name, server in servers.items()}, REPEATS)
    return {name: seconds / servers[name][2] for name, seconds in best.items()}


def warm_predictor(predictor: Predictor, past: list[Arrays]) -> Predictor:
    predictor = predictor.copy()
    predictor.observe({name: np.concatenate([tick[name] for tick in past]) for name in past[0]})
    return predictor


def measure_fourteen_assets(six: Predictor, default: Predictor, booster: Any) -> Iterator[Figure]:
    ticks = generate_ticks(14, six.last_time or 0)
    past, next_ticks = list(islice(ticks, BUFFER_ROWS)), list(islice(ticks, 200 * (REPEATS + 1)))
    kinds = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrays": dict}
    servers = {name: (warm_predictor(six, past).predict, kind, 200) for name, kind in kinds.items()}
    servers["kernel"] = (build_kernel_server(warm_predictor(six, past)), add_response_frame, 200)
    servers["default"] = (warm_predictor(default, past).predict, pd.DataFrame, 200)
    for features in (compute_features_per_asset, compute_features_grouped):
        servers[features.__name__] = (
            build_notebook_server(booster, features, past),
            pd.DataFrame,
            3,
        )
    elapsed = time_per_tick(servers, next_ticks)
    notebook = {
        "peer": "the notebook's serving pattern",
        "theirs": elapsed["compute_features_per_asset"],
    }
    work = "One tick of 14 assets, six features and 1,550 trees"
    yield Figure(f"{work}, pandas in", elapsed["pandas"], **notebook, target="200x")
    yield Figure(
        f"{work}, pandas in",
        elapsed["pandas"],
        "the same with groupby",
        elapsed["compute_features_grouped"],
    )
    yield Figure(f"{work}, polars in", elapsed["polars"], **notebook)
    yield Figure(f"{work}, arrays in", elapsed["arrays"], **notebook)
    yield Figure(
        "One tick of the default G-Research run, pandas in", elapsed["default"], **notebook
    )
    yield Figure(f"{work}, in the kernel's loop", elapsed["kernel"], **notebook)


def measure_other_markets(six: Predictor, booster: Any, assets: int, is_irregular: bool) -> Figure:
    ticks, count = generate_ticks(assets, 0, is_irregular), 100 if assets < 100 else 5
    past, next_ticks = list(islice(ticks, BUFFER_ROWS)), list(islice(ticks, count * (REPEATS + 1)))
    competition, ids = replace(six.competition, dialects={}), create_asset_ids(assets, is_irregular)
    predictor = warm_predictor(Predictor(competition, six.features, six.forecaster, ids), past)
    servers = {
        "ours": (build_kernel_server(predictor), add_response_frame, count),
        "theirs": (build_notebook_server(booster, compute_features_grouped, past), pd.DataFrame, 1),
    }
    elapsed = time_per_tick(servers, next_ticks)
    rows = "one asset" if assets == 1 else f"{assets:,} assets"
    rows += ", ragged and unsorted, with string ids," if is_irregular else ""
    peer = "the notebook's serving pattern with groupby"
    return Figure(
        f"One tick of {rows} in the kernel's loop", elapsed["ours"], peer, elapsed["theirs"]
    )


def measure_precomputed_columns() -> Iterator[Figure]:
    """No feature has to be computed, so the peer is the model alone."""
    rng = np.random.default_rng(0)

    def ticks(assets: int, times: range) -> Iterator[Arrays]:
        for step in times:
            values = dict(zip(WIDE_COLUMNS, rng.normal(size=(300, assets)), strict=True))
            keys = {"step": np.full(assets, step), "asset": np.arange(assets)}
            yield keys | values | {"row_id": step * assets + keys["asset"]}

    rows = pd.concat(map(pd.DataFrame, ticks(100, range(30))), ignore_index=True)
    label = rows[WIDE_COLUMNS[:20]].sum(axis=1)
    api = {"style": "loop", "module": "any", "columns": ["Target"]}
    declared = {"target": "y", "horizon": 1, "columns": ["f_*"], "api": api}
    predictor = fit_predictor(rows.assign(y=label), WIDE_TREES | {"trees": 100}, **declared)
    labeled = lightgbm.Dataset(rows[WIDE_COLUMNS], label)
    booster = lightgbm.train(WIDE_TREES | {"verbosity": -1}, labeled, 100)

    def serve_manually(frames: tuple[pd.DataFrame, pd.DataFrame]) -> None:
        frames[1]["Target"] = booster.predict(frames[0][WIDE_COLUMNS].to_numpy(), num_threads=1)

    for assets, count in ((14, 20), (3000, 2)):
        servers = {"ours": build_kernel_server(predictor.fresh()), "theirs": serve_manually}
        next_ticks = list(ticks(assets, range(count * (REPEATS + 1))))
        elapsed = time_per_tick(
            {n: (serve, add_response_frame, count) for n, serve in servers.items()}, next_ticks
        )
        work = (
            f"One tick of {assets:,} assets, 300 given columns and 100 trees, in the kernel's loop"
        )
        yield Figure(work, elapsed["ours"], "`Booster.predict` on an array", elapsed["theirs"])


def measure_replay(run: walkfold.Run, booster: Any) -> Figure:
    ticks = list(islice(generate_ticks(14, run.predictor().last_time or 0), REPLAYED_TICKS))
    rows = pl.concat(map(pl.DataFrame, ticks)).drop("row_id")
    ours = race({"ours": lambda: walkfold.replay_run(run, rows)}, 2)["ours"]
    server = build_notebook_server(booster, compute_features_grouped, ticks[:BUFFER_ROWS])
    theirs = time_per_tick({"theirs": (server, pd.DataFrame, 3)}, ticks[BUFFER_ROWS:])["theirs"]
    work = f"`replay` of the default run over {REPLAYED_TICKS:,} ticks, with its checks"
    return Figure(work, ours, "a loop with groupby, scaled from a few ticks", theirs * len(ticks))


def measure_startup(
    run: walkfold.Run, booster: Any, data: Path, directory: Path
) -> Iterator[Figure]:
    """Whole processes. The kernel answers the four example steps, and the peer one row."""
    load_requests(run.predictor().competition, data, examples=True).write_mock_api(directory)
    booster.save_model(directory / "booster.txt")
    variables = {"WALKFOLD_INPUT": str(directory), "WALKFOLD_CACHE": str(directory / "cache")}

    def seconds(*arguments: str | Path) -> float:
        start, command = time.perf_counter(), [sys.executable, *arguments]
        subprocess.run(
            command, cwd=directory, env=os.environ | variables, check=True, capture_output=True
        )
        return time.perf_counter() - start

    theirs = min(seconds("-c", NOTEBOOK_START) for _ in range(2))
    for state in ("nothing compiled yet", "compiled code cached"):
        ours = seconds(run.folder / "kaggle_kernel.py")
        peer = "loading a booster and predicting"
        yield Figure(f"Start of the default G-Research kernel, {state}", ours, peer, theirs)


def measure_hidden_test(default: Predictor) -> Iterator[Figure]:
    young, old, resident = default.copy(), default.copy(), []
    ticks = generate_ticks(14, default.last_time or 0)
    for _ in range(HIDDEN_TICKS // 10_000):
        for tick in islice(ticks, 10_000):
            old.predict(tick)
        resident.append(psutil.Process().memory_info().rss)
    servers = {"old": (old.predict, dict, 500), "young": (young.predict, dict, 500)}
    elapsed = time_per_tick(servers, list(islice(ticks, 500 * (REPEATS + 1))))
    work = f"Default run after {HIDDEN_TICKS:,} ticks, arrays in"
    yield Figure(f"{work}: one tick", elapsed["old"], "at its start", elapsed["young"], "s", "flat")
    growth = (resident[-1] - resident[0]) / 1e6
    yield Figure(f"{work}: memory gained after the first 10,000", growth, unit="MB", target="flat")


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = generate("g-research", Path(temporary_directory, "data"), steps=5000).folder
        six, booster = fit_published_models(directory)
        run = walkfold.run(directory, Path(temporary_directory, "run"), trials=0)
        yield from measure_fourteen_assets(six, run.predictor(), booster)
        for assets, is_irregular in ((1, False), (200, True), (3000, False)):
            yield measure_other_markets(six, booster, assets, is_irregular)
        yield from measure_precomputed_columns()
        yield measure_replay(run, booster)
        yield from measure_startup(run, booster, directory, Path(temporary_directory, "input"))
        yield from measure_hidden_test(run.predictor())


if __name__ == "__main__":
    show(measure())
