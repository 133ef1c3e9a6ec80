"""Default runs beside their peers on real forecasting competitions."""

import json
import warnings
from collections.abc import Collection
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks import processes
from benchmarks.entries import OURS, Entry, iter_results, parse_options, print_row, run_peer
from benchmarks.forecasting_scores import build_scorer, format_position
from benchmarks.forecasting_tasks import TASKS, Task

NAIVE_CYCLE_COUNTS = (1, 2, 4, 8)
CHRONOS_DEFAULT_TASKS = ("bike", "m4-hourly", "walmart", "store-item")
"""The others are too slow on a CPU, so they need `--entries chronos`."""


def predict_naive(task: Task) -> pl.DataFrame:
    """Return one column for each naive forecast: a mean of the last values at the same phase."""
    grid, forecasts = task.grid, {}
    history = grid.history
    if task.metric == "rmspe":  # Zeros are not scored.
        history = np.where(history > 0, history, np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # All-NaN slices.
        last_index = -1 - np.isfinite(history[:, ::-1]).argmax(axis=1)
        fallback = np.nan_to_num(history[grid.test_series, last_index[grid.test_series]])
        for season in (1, *task.seasons):
            for count in (n for n in NAIVE_CYCLE_COUNTS if n * season <= history.shape[1]):
                cycles = history[:, -count * season :].reshape(len(history), count, season)
                values = np.nanmean(cycles, axis=1)[grid.test_series, grid.test_step % season]
                name = f"season {season}, mean of {count}"
                forecasts[name] = np.where(np.isnan(values), fallback, values)
    return pl.DataFrame(forecasts)


def predict_peer(peer: str, task: Task, *time_budget: float) -> pl.DataFrame:
    with TemporaryDirectory() as directory:
        output_file = Path(directory, "forecast.npy")
        run_peer("forecasting_peers", task.name, peer, output_file, *time_budget)
        return pl.DataFrame({"forecast": np.load(output_file)})


def predict_walkfold(task: Task) -> pl.DataFrame:
    with TemporaryDirectory() as name:
        source, output_directory = task.directory, Path(name, "run")
        if task.settings:
            source = Path(name, "experiment.toml")
            source_value = json.dumps(str(task.directory.resolve()))
            source.write_text(f"source = {source_value}\n[forecast]\n{task.settings}\n")
        options = ("--metric", task.metric, "--out", output_directory)
        cost = processes.walkfold("run", source, *options, cache=Path(name, "cache"))
        print(f"{task.name}, {OURS}: peak memory {cost.gigabytes:.1f} GB", flush=True)
        submission = pl.read_csv(output_directory / "submission.csv", infer_schema_length=None)
        return pl.DataFrame({"forecast": task.get_cells(submission)})


ENTRIES = {
    "naive": Entry("best naive", predict_naive, is_reusable=True),
    "mlforecast": Entry("mlforecast", partial(predict_peer, "mlforecast"), is_reusable=True),
    OURS: Entry("**walkfold**", predict_walkfold),
    "auto": Entry("AutoMLForecast", partial(predict_peer, "auto"), has_equal_time=True),
    "chronos": Entry("Chronos-2", partial(predict_peer, "chronos"), is_reusable=True),
}


def score_task(task: Task, selected: Collection[str], directory: Path) -> None:
    """Run the `selected` entries, print the task's rows, and store its errors in `directory`."""
    compute_error, errors, rows = build_scorer(task), {}, {}
    for name, result in iter_results(task, ENTRIES, selected, directory):
        by_column = {each.name: compute_error(each.to_numpy()) for each in result.predictions}
        if not np.isfinite(list(by_column.values())).all():
            raise ValueError(f"{task.name}: {name} has an error that is not finite: {by_column}")
        best = min(by_column, key=by_column.get)
        errors[name] = error = by_column[best]
        print(f"{task.name}, {name}: {error:.5g}", flush=True)
        label = ENTRIES[name].label + f" ({best})" * (len(by_column) > 1)
        duration = result.format_time(ENTRIES[name])
        rows[name] = (label, f"{error:#.4g}".rstrip("."), format_position(task, error), duration)
    for name in sorted(rows, key=lambda name: name != OURS):
        print_row(f"`{task.name}`", *rows[name])
    if errors:
        (directory / "errors.json").write_text(json.dumps(errors))


def print_geometric_means(cache_directory: Path) -> None:
    by_task = [json.loads(path.read_text()) for path in cache_directory.glob("*/errors.json")]
    for name in sorted(ENTRIES, key=lambda name: name != OURS):
        ratios = [
            errors[name] / errors["mlforecast"]
            for errors in by_task
            if {name, "mlforecast"} <= errors.keys()
        ]
        if ratios and name != "mlforecast":
            label = f"{ENTRIES[name].label}, {len(ratios)} of {len(TASKS)} tasks"
            print_row("Error over mlforecast's", label, f"{geometric_mean(ratios):.3f}", "", "")


if __name__ == "__main__":
    with parse_options(__doc__, TASKS, ENTRIES) as options:
        for task_name in options.tasks:
            skipped = () if task_name in CHRONOS_DEFAULT_TASKS else ("chronos",)
            selected = ENTRIES.keys() - skipped if options.entries is None else options.entries
            score_task(TASKS[task_name], selected, options.cache / task_name)
        print_geometric_means(options.cache)
