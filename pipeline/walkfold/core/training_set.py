"""The feature panel and the row subsets that models train on."""

import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

CHUNK_BYTES = 1 << 26


class LabelTimes(NamedTuple):
    step_times: np.ndarray
    known_at: np.ndarray
    """When the labels of each time step become known."""


@dataclass(frozen=True)
class Panel:
    """Feature rows in time order. Any array may be memory-mapped."""

    names: tuple[str, ...]
    features: np.ndarray
    """float32 [rows, names], NaN where missing."""
    time: np.ndarray
    asset: np.ndarray
    """int32 codes from 0. When serving, an asset that training never saw has -1."""
    target: np.ndarray
    """float64, NaN where missing."""
    weight: np.ndarray
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Extra columns that the metric reads."""
    categorical: frozenset[str] = frozenset()
    """The names of the features whose values are category ids."""
    label_times: LabelTimes | None = None
    """None if each label is known just after its row's time."""

    @property
    def categorical_columns(self) -> list[int]:
        return [index for index, name in enumerate(self.names) if name in self.categorical]

    def sample(self, rows: np.ndarray) -> "TrainingSet":
        target, weight = gather_rows(self.target, rows), gather_rows(self.weight, rows)
        return TrainingSet(self, rows, target, weight)


@dataclass(frozen=True)
class TrainingSet:
    """Ascending row indices into a panel, with their targets and sample weights.

    For training, no target is missing and no weight is zero. Models that need history may read the
    features of any earlier panel row.
    """

    panel: Panel
    rows: np.ndarray
    target: np.ndarray
    weight: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> "TrainingSet":
        return TrainingSet(self.panel, self.rows[index], self.target[index], self.weight[index])

    @cached_property
    def features(self) -> np.ndarray:
        """The feature matrix, loaded into memory. Use `chunks` for large samples."""
        return gather_rows(self.panel.features, self.rows)

    @cached_property
    def asset(self) -> np.ndarray:
        return gather_rows(self.panel.asset, self.rows)

    @cached_property
    def time(self) -> np.ndarray:
        return gather_rows(self.panel.time, self.rows)

    @cached_property
    def known_at(self) -> np.ndarray:
        """When each row's label becomes known, which is always after the row's time."""
        if self.panel.label_times is None:
            return self.time + 1
        step_times, known_at = self.panel.label_times
        return np.maximum(known_at[step_times.searchsorted(self.time)], self.time + 1)

    @property
    def counts(self) -> np.ndarray:
        """A mask of the rows with a target and a positive weight."""
        return ~np.isnan(self.target) & (self.weight > 0)

    def feature(self, column: int) -> np.ndarray:
        return np.concatenate([chunk.features[:, column].copy() for chunk in self.chunks()])

    def chunks(self) -> Iterator["TrainingSet"]:
        """Yield consecutive subsets with at most `CHUNK_BYTES` of features each."""
        chunk_rows = max(1, CHUNK_BYTES // (4 * len(self.panel.names)))
        if len(self) <= chunk_rows:
            yield self
        else:
            yield from (
                self[start : start + chunk_rows] for start in range(0, len(self), chunk_rows)
            )

    def detached(self, columns: np.ndarray | None = None) -> "TrainingSet":
        """Return a copy whose panel holds only these rows and, if given, these `columns`."""
        extras = {
            name: gather_rows(values, self.rows) for name, values in self.panel.extras.items()
        }
        arrays = (self.features, self.time, self.asset, self.target, self.weight)
        source = self.panel
        panel = Panel(source.names, *arrays, extras, source.categorical, source.label_times)
        if columns is not None:
            names = tuple(panel.names[column] for column in columns)
            features = panel.features.take(columns, axis=1)
            categorical = panel.categorical.intersection(names)
            panel = replace(panel, names=names, features=features, categorical=categorical)
        return TrainingSet(panel, np.arange(len(self)), self.target, self.weight)


def gather_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]` for ascending `rows`, releasing memory-mapped pages afterward."""
    if compute_rows := getattr(array, "compute_rows", None):  # A lazily encoded matrix.
        return np.asarray(compute_rows(rows))
    mapping = array.base
    if not isinstance(mapping, mmap.mmap) or not hasattr(mmap, "MADV_DONTNEED"):
        return np.asarray(array).take(rows, axis=0)
    gathered = np.empty((len(rows), *array.shape[1:]), array.dtype)
    chunk_rows = max(1, CHUNK_BYTES // array.strides[0])
    start = 0
    while start < len(rows):
        stop = int(np.searchsorted(rows, rows[start] + chunk_rows))
        np.asarray(array).take(rows[start:stop], axis=0, out=gathered[start:stop], mode="clip")
        if array.nbytes > CHUNK_BYTES:
            mapping.madvise(mmap.MADV_DONTNEED)
        start = stop
    return gathered
