"""Default runs beside their peers on real submission-loop competitions."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch
from zlib import crc32

import numpy as np
import polars as pl

import walkfold
from benchmarks import competitions_peers as peers
from benchmarks.competitions_scores import METRICS, resample_days
from benchmarks.competitions_tasks import (
    CRYPTO_MARKETS,
    CSI300_FILE,
    CSI300_SETTINGS,
    CSI300_TEST_START,
    TASK_LOADERS,
    Task,
    read_csi300,
)
from benchmarks.entries import OURS, Entry, Result, iter_results, parse_options, print_row

STEPS_PER_BATCH = 60
WARM_UP_ROW_COUNT = 20_000
EFFORTS = {"quick": {"quick": True}, "untuned": {"trials": 0}}
"""The cheaper fits that may reach qlib's IC sooner than the default run."""
ENTRY_NAMES = ("trivial", "lightgbm", "standardized", "published", *EFFORTS, OURS, "flaml")

type Scores = dict[str, np.ndarray]
"""By entry: its score, followed by its scores on the bootstrap resamples."""


@contextmanager
def use_empty_cache() -> Iterator[Path]:
    with TemporaryDirectory() as name, patch.dict(os.environ, WALKFOLD_CACHE=f"{name}/cache"):
        yield Path(name)


def predict_walkfold(task: Task, **effort: Any) -> pl.DataFrame:
    """Return the predictions of a whole default run, or with `effort` those of `walkfold.fit`."""
    source = read_csi300(CSI300_TEST_START) if task.source == CSI300_FILE else task.source
    with use_empty_cache() as directory:
        if effort:
            return stream_test_period(task, walkfold.fit(source, **task.settings, **effort))
        run = walkfold.run(source, directory / "run", **task.settings)
        if task.test_start:
            return stream_test_period(task, run.predictor())
        key_columns = pl.nth(range(len(task.keys)))
        predictions = run.predictions().select(key_columns, "prediction")
        return predictions.rename(dict(zip(predictions.columns, task.keys, strict=False)))


def stream_test_period(task: Task, predictor: walkfold.Predictor) -> pl.DataFrame:
    if task.source == CSI300_FILE:
        ticks = read_csi300().filter(pl.col("date") >= CSI300_TEST_START).drop("target")
    else:
        ticks = pl.read_parquet(task.source / "train.parquet").drop("Target")
        ticks = ticks.filter(pl.col("timestamp") > task.settings["until"])
    ticks = ticks.sort(task.keys)
    batches = ticks.group_by(
        pl.col(task.keys[0]).rle_id().alias("batch") // STEPS_PER_BATCH, maintain_order=True
    )
    prediction = np.concatenate([predictor.predict(batch) for _, batch in batches])
    return ticks.select(*task.keys, prediction=prediction)


@cache
def warm_up() -> None:
    """Import and compile walkfold's code, so that no timed run does."""
    rows = read_csi300(CSI300_TEST_START).head(WARM_UP_ROW_COUNT)
    with use_empty_cache() as directory:
        walkfold.run(rows, directory / "run", trials=2, **CSI300_SETTINGS)


def build_entries(task_name: str) -> dict[str, Entry]:
    """Return the task's entries, with the cheap peers first."""
    trivial = Entry("predict 0", partial(peers.build_predictions, prediction=0.0))
    if task_name == "hull":
        trivial = Entry("position 1", partial(peers.build_predictions, prediction=1.0))
    elif task_name.startswith("mitsui"):
        trivial = Entry("each target's mean rank", peers.predict_mean_rank)
    entries = {"trivial": trivial, "lightgbm": Entry("plain LightGBM", peers.predict_lightgbm)}
    if task_name in CRYPTO_MARKETS:
        entries["published"] = Entry("the notebook", peers.predict_notebook, is_reusable=True)
    elif task_name == "csi300":
        predict: Callable = partial(peers.predict_lightgbm, target=peers.STANDARDIZED_TARGET)
        entries["standardized"] = Entry("plain LightGBM, labels standardised by day", predict)
        entries["published"] = Entry("qlib's recipe", peers.predict_qlib)
        for name, effort in EFFORTS.items():
            entries[name] = Entry(f"`walkfold.fit`, {name}", partial(predict_walkfold, **effort))
    entries[OURS] = Entry("**walkfold**", predict_walkfold)
    return entries | {"flaml": Entry("FLAML", peers.predict_flaml, has_equal_time=True)}


def score_predictions(
    task: Task, rows: pl.DataFrame, predictions: pl.DataFrame, seed: int
) -> np.ndarray:
    """Return the score on `rows`, then on resamples that depend only on `rows` and `seed`."""
    predictions = predictions.cast({key: rows[key].dtype for key in task.keys})
    rows = rows.join(predictions, on=task.keys, how="left", validate="1:1")
    if invalid_count := len(rows) - rows["prediction"].is_finite().sum():
        raise ValueError(f"{invalid_count} of {len(rows)} scored rows have no finite prediction")
    day_count = rows["day"].n_unique()
    indices = np.vstack([np.arange(day_count), resample_days(day_count, task.block_length, seed)])
    rows = rows.with_columns(pl.col("prediction").cast(pl.Float64))
    return METRICS[task.metric].compute_scores(rows, indices)


def format_estimate(scores: np.ndarray, sign: str = "") -> str:
    return f"{scores[0]:{sign}.4f} ± {scores[1:].std(ddof=1):.4f}"


def print_scores(
    title: str, entries: dict[str, Entry], scores: Scores, results: dict[str, Result]
) -> None:
    for name in sorted(scores, key=lambda name: name != OURS):
        is_paired = OURS in scores and name != OURS
        difference = format_estimate(scores[OURS] - scores[name], "+") if is_paired else ""
        duration = results[name].format_time(entries[name]) if results else ""
        print_row(title, entries[name].label, format_estimate(scores[name]), difference, duration)


def print_time_to_qlib(
    entries: dict[str, Entry], scores: Scores, results: dict[str, Result]
) -> None:
    title, qlib_seconds = "`csi300`, time to qlib's IC", results["published"].seconds
    sufficient = [
        name
        for name in (*EFFORTS, OURS)
        if name in scores and scores[name][0] >= scores["published"][0]
    ]
    if name := min(sufficient, key=lambda name: results[name].seconds, default=None):
        ratio = qlib_seconds / results[name].seconds
        print_row(title, entries[name].label, "", "", f"{ratio:.2g}x qlib's speed (target 4x)")
    else:
        print_row(title, entries[OURS].label, "", "", "not reached")


def print_hull_folds(task: Task, entries: dict[str, Entry], predictions: pl.DataFrame) -> None:
    rows = task.rows.filter(~pl.col("is_test")).join(predictions, on=task.keys, how="semi")
    by_entry = {OURS: predictions, "trivial": rows.select(*task.keys, prediction=1.0)}
    scores = {name: score_predictions(task, rows, each, 0) for name, each in by_entry.items()}
    print_scores("`hull`, out of fold", entries, scores, {})


def score_task(
    task_name: str, selected: Collection[str], cache_directory: Path, is_quiet: bool = False
) -> Scores:
    """Run the `selected` entries, and print the task's rows unless `is_quiet`."""
    entries, scores, results = build_entries(task_name), {}, {}
    if {OURS, *EFFORTS} & entries.keys() & set(selected):
        warm_up()
    with use_empty_cache() as directory:
        (source_directory := directory / task_name).mkdir()
        task = TASK_LOADERS[task_name](source_directory)
        test_rows, seed = task.rows.filter("is_test"), crc32(task_name.encode())
        for name, result in iter_results(task, entries, selected, cache_directory / task_name):
            results[name] = result
            scores[name] = score_predictions(task, test_rows, result.predictions, seed)
            if name in selected:
                print(f"{task_name}, {name}: {format_estimate(scores[name])}", flush=True)
    if not is_quiet:
        print_scores(f"`{task_name}`", entries, scores, results)
        if task_name == "csi300" and {OURS, "published"} <= scores.keys():
            print_time_to_qlib(entries, scores, results)
        if task_name == "hull" and OURS in scores:
            print_hull_folds(task, entries, results[OURS].predictions)
    return scores


def print_crypto_mean(cache_directory: Path) -> None:
    first, second = (score_task(name, (), cache_directory, True) for name in CRYPTO_MARKETS)
    scores = {name: (first[name] + second[name]) / 2 for name in first if name in second}
    print_scores("Both crypto markets", build_entries(CRYPTO_MARKETS[0]), scores, {})


if __name__ == "__main__":
    with parse_options(__doc__, TASK_LOADERS, ENTRY_NAMES) as options:
        selected = ENTRY_NAMES if options.entries is None else options.entries
        for task_name in options.tasks:
            score_task(task_name, selected, options.cache)
        if set(CRYPTO_MARKETS) & set(options.tasks):
            print_crypto_mean(options.cache)
