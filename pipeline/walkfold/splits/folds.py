"""Splits a timeline into tuning folds and a final holdout.

With times 0 to 9, a horizon of 2 and validation from 6, training ends at 3: the labels of
4 and 5 are not known until validation has begun.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from walkfold.config.settings import TWO_SIDED_METHODS, Moment, SplitConfig
from walkfold.core.target import Target
from walkfold.models import Range
from walkfold.splits.timeline import Timeline, format_time
from walkfold_features import Keys, WalkfoldError
from walkfold_features.errors import suggest_name
from walkfold_features.frames.temporal import UNKNOWN_ZONE, detect_time_zone


@dataclass(frozen=True)
class Fold:
    """Ascending step indices."""

    name: str
    train: np.ndarray
    valid: np.ndarray


@dataclass(frozen=True)
class Folds:
    tuning: list[Fold]
    holdout: Fold
    final_steps: np.ndarray
    """The training steps of the final fit, including those of the holdout."""


def split_folds(
    timeline: Timeline,
    config: SplitConfig,
    start: Moment | tuple[Moment, ...] | Range | None = None,
) -> Folds:
    """Return purged folds over the steps at or after `start`, or its earliest choice."""
    start = round(start.low) if isinstance(start, Range) else start
    starts = start if isinstance(start, tuple) else (start,)
    first_step = min(0 if each is None else timeline.find_step(each) for each in starts)
    tuning, holdout = _build_folds(timeline, config, first_step)
    if holdout is None:
        raise WalkfoldError("A run needs a holdout, but split.holdout is 0. Try 0.2.")
    final_steps = _apply_window(timeline, config, np.arange(first_step, len(timeline)))
    return Folds(tuning, holdout, final_steps)


def merge_validation_steps(folds: Sequence[Fold]) -> np.ndarray:
    return np.unique(np.concatenate([fold.valid for fold in folds]))


def compute_block_starts(folds: Sequence[Fold], step_times: np.ndarray) -> np.ndarray:
    """Return each time at which the set of validating folds changes, except the first."""
    starts = [fold.valid[np.diff(fold.valid, prepend=-2) > 1] for fold in folds]
    ends = [fold.valid[np.diff(fold.valid, append=len(step_times) + 1) > 1] + 1 for fold in folds]
    return step_times[np.unique(np.concatenate([*starts, *ends]))[1:-1]]


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidator:
    """A scikit-learn `cv=` object."""

    row_steps: np.ndarray
    folds: list[Fold]
    holdout: "CrossValidator | None" = None
    """The final fold, if `holdout` was set."""

    def split(
        self, X: Any = None, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if X is not None and np.shape(X)[0] != len(self.row_steps):
            raise WalkfoldError(
                f"These folds were cut for {len(self.row_steps):,} rows, but were given "
                f"{np.shape(X)[0]:,}. Pass the time of every row to `cv`."
            )
        for fold in self.folds:
            yield self._get_row_indices(fold.train), self._get_row_indices(fold.valid)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return len(self.folds)

    def _get_row_indices(self, steps: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.row_steps, steps))


def cv(
    time: Any, horizon: int | str, *, time_unit: Any = None, holdout: Any = 0.0, **split: Any
) -> CrossValidator:
    """Return purged folds for rows at `time`, in any order. `split` takes the `[split]` keys."""
    valid = [field.name for field in fields(SplitConfig)]
    for name in split.keys() - valid:
        raise WalkfoldError(f"A split has no setting {name!r}. {suggest_name(name, valid)}")
    values = np.asarray(time)
    keys = Keys("time", None, time_unit or (None if values.dtype.kind in "iuf" else "us"))
    if (zone := detect_time_zone({"time": time}, "time")) != UNKNOWN_ZONE:
        keys = replace(keys, time_zone=zone)
    times, row_steps = np.unique(keys.read_times({"time": values}), return_inverse=True)
    timeline = Timeline(keys, times, Target(horizon, column="given").compute_known_at(times, keys))
    tuning, holdout_fold = _build_folds(timeline, SplitConfig(holdout=holdout, **split))
    holdout_cv = CrossValidator(row_steps, [holdout_fold]) if holdout_fold else None
    return CrossValidator(row_steps, tuning, holdout_cv)


def _build_folds(
    timeline: Timeline, config: SplitConfig, start: int = 0
) -> tuple[list[Fold], Fold | None]:
    end = holdout_start = len(timeline)
    if isinstance(config.holdout, float):
        holdout_start -= int(np.ceil((end - start) * config.holdout))
    elif config.holdout:
        holdout_start = timeline.find_step(config.holdout)
    steps = np.arange(start, holdout_start)
    if holdout_start < end:  # Not even a validation label may depend on the holdout.
        steps = steps[timeline.target_end_steps[steps] < holdout_start]
    tuning = [
        _build_fold(f"Fold {number}", timeline, config, steps, blocks)
        for number, blocks in enumerate(_split_validation_blocks(timeline, config, steps), 1)
    ]
    if not config.holdout:
        return tuning, None
    holdout_steps = np.arange(holdout_start, end)
    return tuning, _build_fold("The holdout", timeline, config, steps, [holdout_steps])


def _split_validation_blocks(
    timeline: Timeline, config: SplitConfig, steps: np.ndarray
) -> list[list[np.ndarray]]:
    if config.method == "accumulate_forward":
        edges = [*map(timeline.find_step, config.dates), len(timeline)]
        return [[steps[(steps >= start) & (steps < stop)]] for start, stop in pairwise(edges)]
    if config.method == "walk_forward":
        return [[block] for block in np.array_split(steps, config.folds + 1)[1:]]
    blocks = np.array_split(steps, config.folds)
    return [list(selected) for selected in combinations(blocks, config.blocks_per_fold)]


def _build_fold(
    name: str, timeline: Timeline, config: SplitConfig, train: np.ndarray, blocks: list[np.ndarray]
) -> Fold:
    """Purge from `train` the steps whose targets overlap the validation `blocks`."""
    target_ends = timeline.target_end_steps
    for block in blocks:
        if not len(block):
            raise _build_empty_fold_error(name, "validation", timeline)
        is_kept = target_ends[train] < timeline.offset_step(block[0], config.gap, -1)
        if config.method in TWO_SIDED_METHODS:
            is_kept |= train > timeline.offset_step(target_ends[block[-1]], config.embargo, +1)
        train = train[is_kept]
    if not len(train):
        raise _build_empty_fold_error(name, "training", timeline)
    return Fold(name, _apply_window(timeline, config, train), np.concatenate(blocks))


def _apply_window(timeline: Timeline, config: SplitConfig, steps: np.ndarray) -> np.ndarray:
    """Return the `steps` within the sliding window that ends at the last of them."""
    if not config.window or not len(steps):
        return steps
    return steps[steps > timeline.offset_step(int(steps[-1]), config.window, -1)]


def _build_empty_fold_error(name: str, side: str, timeline: Timeline) -> WalkfoldError:
    first, last = (format_time(time, timeline.keys) for time in timeline.times[[0, -1]])
    return WalkfoldError(
        f"Too little history for the folds: {name.lower()} has no {side} rows. The data has "
        f"{len(timeline):,} time steps, from {first} to {last}, and each fold must outlast the "
        "target's horizon. Add history, use fewer folds, or move the split's dates inside it."
    )
