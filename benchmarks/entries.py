"""Runs, times and stores the entries of the benchmarks on real competitions.

An entry is walkfold's or one peer's predictions for one task.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

OURS = "walkfold"


@dataclass(frozen=True)
class Entry:
    label: str
    predict: Callable[..., pl.DataFrame]
    """Takes the task, and walkfold's seconds if `has_equal_time`."""
    is_reusable: bool = False
    """Whether it is independent of walkfold's code and time, so a stored result stays valid."""
    has_equal_time: bool = False


@dataclass(frozen=True)
class Result:
    predictions: pl.DataFrame
    seconds: float
    cpu_seconds: float

    def save(self, directory: Path, name: str) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.predictions.write_parquet(directory / f"{name}.parquet")
        times = {"seconds": self.seconds, "cpu_seconds": self.cpu_seconds}
        (directory / f"{name}.json").write_text(json.dumps(times))

    @classmethod
    def load(cls, directory: Path, name: str) -> Result:
        times = json.loads((directory / f"{name}.json").read_text())
        return cls(pl.read_parquet(directory / f"{name}.parquet"), **times)

    def format_time(self, entry: Entry) -> str:
        """A reusable result may come from a busy machine, where only CPU time is meaningful."""
        seconds = self.cpu_seconds if entry.is_reusable else self.seconds
        return f"{seconds:,.{int(seconds < 10)}f} s" + " of CPU" * entry.is_reusable


def measure_entry(predict: Callable[..., pl.DataFrame], *arguments: Any) -> Result:
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    predictions = predict(*arguments)
    return Result(predictions, time.perf_counter() - start, sum(os.times()[:4]) - cpu_start)


def iter_results(
    task: Any, entries: Mapping[str, Entry], selected: Collection[str], directory: Path
) -> Iterator[tuple[str, Result]]:
    """Run the `selected` entries in order, and yield each result that `directory` then holds."""

    def is_stored(name: str) -> bool:
        return (directory / f"{name}.json").exists()

    for name, entry in entries.items():
        if name in selected and not (entry.is_reusable and is_stored(name)):
            if entry.has_equal_time and not is_stored(OURS):
                sys.exit(f"{name} needs the time of {OURS} in {directory}. Add it to --entries.")
            time_budget = [Result.load(directory, OURS).seconds] if entry.has_equal_time else []
            measure_entry(entry.predict, task, *time_budget).save(directory, name)
            if name == OURS:  # Results at its previous time are no longer comparable.
                for stale in (key for key, other in entries.items() if other.has_equal_time):
                    (directory / f"{stale}.json").unlink(missing_ok=True)
        if is_stored(name):
            yield name, Result.load(directory, name)


@contextmanager
def parse_options(
    description: str, tasks: Collection[str], entries: Collection[str]
) -> Iterator[argparse.Namespace]:
    """Yield the command's options. Without --cache, results go to a temporary directory."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tasks", nargs="+", choices=list(tasks), default=list(tasks))
    parser.add_argument(
        "--entries", nargs="*", choices=list(entries), help="run only these; read others from cache"
    )
    with TemporaryDirectory() as temporary_directory:
        parser.add_argument(
            "--cache", type=Path, default=temporary_directory, help="directory of stored results"
        )
        yield parser.parse_args()


def run_peer(module: str, *arguments: object) -> None:
    """Run a module of this package in the peers' environment."""
    if not (python := os.environ.get("PEER_PYTHON")):
        sys.exit(f"{module} needs PEER_PYTHON, the Python of an environment with the peers.")
    command = [python, "-E", "-m", f"benchmarks.{module}", *map(str, arguments)]
    subprocess.run(command, cwd=Path(__file__).parents[1], stdout=sys.stderr, check=True)


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
