"""The training rows as memory-mapped arrays, and their selection by time step."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from walkfold.core.training_set import LabelTimes, Panel, TrainingSet
from walkfold.featurize.feature_cache import build_feature_matrix
from walkfold.featurize.targets import KNOWN_AT_FILE, NOTICES_FILE, write_targets
from walkfold.ingest.dataset import Dataset
from walkfold.splits import Timeline, format_time
from walkfold_features import FeatureSet, WalkfoldError

GOLDEN_RATIO = (5**0.5 - 1) / 2
MIN_SUBSAMPLED_STEPS = 50


@dataclass(frozen=True)
class TrainingData:
    panel: Panel
    timeline: Timeline
    step_starts: np.ndarray
    """The first row of each time step, followed by the row count."""
    assets: np.ndarray
    """The id of each asset code."""
    labeled_step_count: int
    """The labels of later steps were not yet known when the data was cut off."""
    notices: tuple[str, ...] = ()
    """The counts of rows that got no label, with the reasons."""

    def count_rows(self, steps: np.ndarray) -> int:
        return int(np.diff(self.step_starts)[steps].sum())

    def get_row_indices(self, steps: np.ndarray) -> np.ndarray:
        sizes = self.step_starts[steps + 1] - self.step_starts[steps]
        rows = np.repeat(self.step_starts[steps] - (np.cumsum(sizes) - sizes), sizes)
        rows += np.arange(len(rows))
        return rows

    def select_all_rows(self, steps: np.ndarray, every: float = 1) -> TrainingSet:
        """Return the rows of about one in `every` of `steps`, including unlabeled ones."""
        steps = steps[steps < self.labeled_step_count]
        return self.panel.sample(self.get_row_indices(subsample_steps(steps, every)))

    def select_trainable_rows(self, steps: np.ndarray, every: float = 1) -> TrainingSet:
        """Like `select_all_rows`, but only rows with a label and a positive weight."""
        sample = self.select_all_rows(steps, every)
        is_trainable = sample.counts
        return sample if is_trainable.all() else sample[is_trainable]


def subsample_steps(steps: np.ndarray, every: float) -> np.ndarray:
    """Return about one step in `every`, chosen by a low-discrepancy sequence.

    A fixed stride would alias with periodic patterns, such as the minute of the hour.
    """
    every = min(every, len(steps) / MIN_SUBSAMPLED_STEPS)
    return steps if every <= 1 else steps[steps * GOLDEN_RATIO % 1 < 1 / every]


def build_training_data(
    dataset: Dataset, features: FeatureSet, extras: Sequence[str] = (), until: int | None = None
) -> TrainingData:
    """Return the rows up to the time `until`. `extras` are further columns for the metric."""
    competition, keys = dataset.competition, dataset.keys
    label_directory = dataset.get_or_build_cache(
        "labels",
        (keys, competition.target, competition.data.weight, extras),
        lambda directory: write_targets(directory, dataset, extras),
    )
    all_times = np.load(label_directory / "step_times.npy")
    times = all_times if until is None else all_times[all_times <= until]
    if not len(times):
        raise WalkfoldError(
            f"`until` is {format_time(until or 0, keys)}, before the first row at "
            f"{format_time(all_times[0], keys)}. Give a later date, or a value of the time column."
        )
    step_starts = np.load(label_directory / "step_starts.npy")[: len(times) + 1]

    def open_column(name: str, dtype: type = np.float64) -> np.ndarray:
        return np.memmap(label_directory / name, dtype, "r", shape=(int(step_starts[-1]),))

    if competition.target.clock == "series":
        known_at = np.load(label_directory / KNOWN_AT_FILE)[: len(times)]
    else:
        known_at = competition.target.compute_known_at(times, keys)
    panel = Panel(
        tuple(features.names),
        build_feature_matrix(dataset, features, until),
        open_column("time", np.int64),
        open_column("asset", np.int32),
        open_column("target"),
        open_column("weight"),
        {name: open_column(f"extra{index}") for index, name in enumerate(extras)},
        features.categorical_names,
        LabelTimes(times, known_at),
    )
    is_cut = len(times) < len(all_times)
    labeled_step_count = int(known_at.searchsorted(times[-1], "right")) if is_cut else len(times)
    assets = np.load(label_directory / "assets.npy")
    notices = tuple(json.loads((label_directory / NOTICES_FILE).read_text(encoding="utf-8")))
    timeline = Timeline(keys, times, known_at)
    return TrainingData(panel, timeline, step_starts, assets, labeled_step_count, notices)
