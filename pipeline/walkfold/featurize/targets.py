"""Writes each row's keys, weight and label to the cache, and resolves the clock of the horizon."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from walkfold.core.jit import jit
from walkfold.core.progress import track_progress
from walkfold.core.target import (
    MAX_KNOWN_AT,
    RowKeys,
    find_outcome_rows,
    look_up_labels,
    take_outcomes,
)
from walkfold.ingest.dataset import Dataset
from walkfold_features import FeatureSet, WalkfoldError

MIN_ABSENT_FRACTION = 0.1
"""A series that is absent from fewer of the time steps only has occasional missing rows."""
MAX_CHANCE_REGULARITY = 0.25
"""The largest fraction of equal intervals between gaps that randomly missing rows produce."""
CYCLE_TOLERANCE = 0.15
MIN_ISOLATED_ROWS = 10
MAX_DELAY_FACTOR = 5
"""A label delayed by more than this multiple of its series' median spans a suspension."""
TOLERATED_STEP_FRACTION = 0.05
"""A delay within this fraction of all time steps purges few rows, so its label is kept."""
MAX_STEP_FRACTION = 0.15
"""The maximum delay for a series that is much sparser than the others."""
CHUNK_ROWS = 1 << 21
KNOWN_AT_FILE = "known_at.npy"
NOTICES_FILE = "notices.json"


def write_targets(directory: Path, dataset: Dataset, extras: Sequence[str]) -> None:
    """Write one raw file for each key, the weight, the label and each column of `extras`."""
    competition, keys = dataset.competition, dataset.keys
    target, weight = competition.target, competition.data.weight
    label_column = target.column if target.column in dataset.columns else None
    outcome_stream = None
    if not label_column:
        outcome = target.build_expressions(keys, weight, competition.assets)["outcome"]
        outcome_stream = FeatureSet({"outcome": outcome}, **keys.to_dict()).stream(dtype=np.float64)
    inputs = [label_column or target.of, *([weight] if weight else []), *extras]
    asset_codes: dict[Any, int] = {}
    step_times, step_starts, row_count = [], [], 0
    is_return, non_positive_count = not label_column and target.formula != "future_value", 0
    with ExitStack() as stack:
        advance = stack.enter_context(track_progress("Labels", dataset.row_count))
        names = ["time", "asset", "weight", "target", *(f"extra{n}" for n in range(len(extras)))]
        files = [stack.enter_context((directory / name).open("wb")) for name in names]
        for block in dataset.iter_blocks(inputs):
            frame, time = block.frame, keys.read_times(block.frame)
            rows = RowKeys.from_rows(time, _encode_assets(keys.read_asset_ids(frame), asset_codes))
            if outcome_stream:
                labels = outcome_stream.update(frame)[:, 0]
            else:
                labels = _read_floats(frame, inputs[0])
            if is_return:
                non_positive_count += int((_read_floats(frame, target.of) <= 0).sum())
            weights = _read_floats(frame, weight) if weight else np.ones(len(time))
            columns = [time, rows.asset, weights, target.encode_values(labels)]
            columns += [_read_floats(frame, name) for name in extras]
            for file, values in zip(files, columns, strict=True):
                file.write(np.ascontiguousarray(values).data)
            step_times.append(rows.step_times)
            step_starts.append(rows.step_starts[:-1] + row_count)
            row_count += len(time)
            advance(len(time))
    times, starts = np.concatenate(step_times), np.concatenate([*step_starts, [row_count]])
    np.save(directory / "step_times.npy", times)
    np.save(directory / "step_starts.npy", starts)
    np.save(directory / "assets.npy", np.array(list(asset_codes)))
    if non_positive_count == row_count:
        raise WalkfoldError(
            f"A return needs a base above 0, but all {row_count:,} values of {target.of!r} are at "
            'or below 0. Set target.formula = "future_value", or another column as target.of.'
        )
    suspended_count = 0
    if target.clock == "series":
        horizon = int(target.horizon)
        suspended_count = _align_series_labels(directory, times, starts, horizon, not label_column)
    elif outcome_stream:
        _align_shared_labels(directory, times, starts, target.compute_known_at(times, keys))
    counts = {
        f"Rows with {target.of!r} at or below 0, which is no base for a return": non_positive_count,
        "Labels removed because they span a long gap in their series": suspended_count,
    }
    notices = [f"{text}: {count:,}." for text, count in counts.items() if count]
    (directory / NOTICES_FILE).write_text(json.dumps(notices), encoding="utf-8")


def resolve_clock(dataset: Dataset) -> Dataset:
    """Set `target.clock` to "series" if it is unset and the series' clocks differ."""
    target, summary = dataset.competition.target, dataset.summary
    if (
        target.clock
        or not target.supports_series_clock
        or summary.absent_rows < MIN_ABSENT_FRACTION * summary.steps
    ):
        return dataset

    def write_result(directory: Path) -> None:
        np.save(directory / "differ.npy", _detect_different_clocks(dataset))

    if not np.load(dataset.get_or_build_cache("clocks", (), write_result) / "differ.npy"):
        return dataset
    return dataset.replace_config(target=replace(target, clock="series"))


def _detect_different_clocks(dataset: Dataset) -> bool:
    gaps, summary = _collect_gaps(dataset), dataset.summary
    if gaps.height > 0.75 * (summary.rows - summary.steps):
        return True  # Rows follow a gap about as often as they coincide with another row.
    cycle, gap_count = pl.col("step").diff(), pl.col("gap_count")
    series = gaps.group_by("asset").agg(
        gap_count=pl.len(),
        isolated_count=pl.col("is_isolated").sum(),
        regular_count=((cycle - cycle.median()).abs() <= CYCLE_TOLERANCE * cycle.median()).sum(),
        absent_fraction=pl.col("length").median() / cycle.median(),
    )
    # A binomial test, stricter for more series because each is a chance of a false positive.
    expected = MAX_CHANCE_REGULARITY * (gap_count - 1)
    margin = (3.5 + np.log10(summary.assets)) * (expected * (1 - MAX_CHANCE_REGULARITY)).sqrt()
    is_periodic = (
        (pl.col("regular_count") > expected + margin)
        & (pl.col("regular_count") >= gap_count / 2)
        & (pl.col("absent_fraction") >= MIN_ABSENT_FRACTION)
    )
    is_off_grid = (gap_count >= MIN_ISOLATED_ROWS) & (pl.col("isolated_count") >= 0.9 * gap_count)
    return not series.filter(is_periodic | is_off_grid).is_empty()


def _collect_gaps(dataset: Dataset) -> pl.DataFrame:
    """Return the rows whose series was absent from the preceding `length` time steps."""
    keys, known_ids = dataset.keys, dict[object, None]()
    last_steps, step_count, chunks = np.full(dataset.summary.assets, -1), 0, []
    for block in dataset.iter_blocks([]):
        time, ids = keys.read_times(block.frame), pl.Series(keys.read_asset_ids(block.frame))
        known_ids |= dict.fromkeys(ids.unique())
        asset = ids.replace_strict(list(known_ids), range(len(known_ids))).to_numpy()
        is_first = np.diff(time, prepend=time[0] - 1) != 0
        step = step_count + np.cumsum(is_first) - 1
        length = _measure_gaps(step, asset, last_steps)
        is_isolated = is_first & np.append(is_first[1:], True)
        columns = {"asset": asset, "step": step, "length": length, "is_isolated": is_isolated}
        chunks.append(pl.DataFrame(columns).filter(pl.col("length") > 0))
        step_count = int(step[-1]) + 1
    return pl.concat(chunks)


@jit
def _measure_gaps(step: np.ndarray, asset: np.ndarray, last_steps: np.ndarray) -> np.ndarray:
    lengths = np.zeros(len(step), np.int64)
    for row in range(len(step)):
        if last_steps[asset[row]] >= 0:
            lengths[row] = step[row] - last_steps[asset[row]] - 1
        last_steps[asset[row]] = step[row]
    return lengths


def _read_floats(frame: pl.DataFrame, name: str) -> np.ndarray:
    return frame[name].cast(pl.Float64).to_numpy()


def _encode_assets(ids: np.ndarray, codes: dict[Any, int]) -> np.ndarray:
    """Assign codes in order of first appearance, so that later rows change no earlier code."""
    series = pl.Series(ids)
    for asset in series.unique(maintain_order=True):
        codes.setdefault(asset, len(codes))
    return series.replace_strict(codes, return_dtype=pl.Int32).to_numpy()


def _align_shared_labels(
    directory: Path, times: np.ndarray, starts: np.ndarray, known_at: np.ndarray
) -> None:
    """Replace each outcome in the target file by the same asset's outcome at `known_at`."""

    def read_column(name: str, dtype: Any, first: int, stop: int) -> np.ndarray:
        offset = starts[first] * np.dtype(dtype).itemsize
        return np.fromfile(directory / name, dtype, starts[stop] - starts[first], offset=offset)

    def read_keys(step_times: np.ndarray, first: int, stop: int) -> RowKeys:
        asset = read_column("asset", np.int32, first, stop)
        return RowKeys(step_times[first:stop], starts[first : stop + 1] - starts[first], asset)

    edges = np.unique([*starts.searchsorted(np.arange(0, starts[-1], CHUNK_ROWS)), len(times)])
    with (directory / "aligned").open("wb") as file:
        for first, stop in pairwise(edges):
            span = (
                times.searchsorted(known_at[first]),
                times.searchsorted(known_at[stop - 1], "right"),
            )
            query, source = read_keys(known_at, first, stop), read_keys(times, *span)
            file.write(look_up_labels(query, source, read_column("target", np.float64, *span)).data)
    (directory / "aligned").replace(directory / "target")


def _align_series_labels(
    directory: Path, times: np.ndarray, starts: np.ndarray, horizon: int, is_computed: bool
) -> int:
    """Rewrite the target file, and save the time at which each step's labels are all known.

    Return the number of labels removed because they span a suspension. Keeping one would purge
    every series for the length of that suspension.
    """
    asset, labels = np.fromfile(directory / "asset", np.int32), np.fromfile(directory / "target")
    step = np.repeat(np.arange(len(times)), np.diff(starts))
    outcome_rows = find_outcome_rows(asset, horizon)
    if is_computed:
        labels = take_outcomes(labels, outcome_rows)
    columns = {"asset": asset, "delay": step[outcome_rows] - step, "has_outcome": outcome_rows >= 0}
    rows, delay = pl.DataFrame(columns), pl.when("has_outcome").then("delay")
    median = delay.median().fill_null(horizon)
    series_median = delay.median().over("asset").fill_null(median)
    ceiling = (MAX_DELAY_FACTOR * median).clip(MAX_STEP_FRACTION * len(times))
    floor = TOLERATED_STEP_FRACTION * len(times)
    limit = (MAX_DELAY_FACTOR * series_median).clip(None, ceiling).clip(floor)
    # A given label with no later row is assumed to take its series' median delay.
    estimate = delay.fill_null(series_median.clip(None, limit).ceil()).cast(pl.Int64)
    rows = rows.select(delay=estimate, is_suspended=(delay > limit).fill_null(False))
    is_removed = rows["is_suspended"].to_numpy() & ~np.isnan(labels)
    labels[is_removed] = np.nan
    labels.tofile(directory / "target")
    known_steps = step + np.where(np.isnan(labels), horizon, rows["delay"].to_numpy())
    # Purging and as-of joins need known times that never decrease.
    known_steps = np.maximum.accumulate(np.maximum.reduceat(known_steps, starts[:-1]))
    np.save(
        directory / KNOWN_AT_FILE, np.append(times, MAX_KNOWN_AT).take(known_steps, mode="clip")
    )
    return int(is_removed.sum())
