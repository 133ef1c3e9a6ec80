"""Tests a feature set on real rows: for look-ahead, bulk/stream parity and constant columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from walkfold_features.errors import WalkfoldError
from walkfold_features.features import FeatureSet
from walkfold_features.frames.columns import Frame, read_columns
from walkfold_features.frames.joins import Tables

TRUNCATION_FRACTIONS = (0.03, 0.11, 0.29, 0.53)
"""Where the rows are truncated to test whether earlier values depend on later rows."""
SINGLE_STEP_COUNT = 500
"""The steps at each end that are streamed singly. The others form blocks of random size."""
UNEVEN_BLOCK_COUNT = 50
MAX_FAILURES_SHOWN = 10

FailureKind = Literal["unrepeatable", "look-ahead", "parity", "empty", "constant"]
_MESSAGES: dict[FailureKind, str] = {
    "unrepeatable": "differs between two runs: {}, then {}. Keep chance out of its operators.",
    "look-ahead": "looks ahead: it is {} with later rows and {} without. Use only the past.",
    "parity": "is {} in bulk but {} in the stream. Keep all that its operators know in `state`.",
}


@dataclass(frozen=True)
class CheckFailure:
    kind: FailureKind
    feature: str
    row: int | None
    """The frame index of the earliest failing row, or None if all rows fail."""
    message: str


@dataclass(frozen=True)
class CheckReport:
    features: int
    rows: int
    faults: tuple[CheckFailure, ...]
    """At most one for each feature, the most severe kinds first."""

    @property
    def ok(self) -> bool:
        return not self.faults

    def __str__(self) -> str:
        checked = f"Checked {self.features:,} features on {self.rows:,} rows"
        if self.ok:
            return f"{checked}: no look-ahead, bulk equals stream, none constant or empty."
        lines = [f"  {failure.message}" for failure in self.faults[:MAX_FAILURES_SHOWN]]
        if hidden_count := len(self.faults) - len(lines):
            lines.append(f"  ... and {hidden_count} more.")
        return "\n".join([f"{checked}, and found a fault in {len(self.faults)}:", *lines])


def check_features(features: FeatureSet, frame: Frame, tables: Tables | None = None) -> CheckReport:
    """Compute the features several times, so pass only the first rows of a large table."""
    checker = _Checker(features, frame, tables)
    first_failures: dict[str, CheckFailure] = {}
    for failure in checker.iter_failures():
        first_failures.setdefault(failure.feature, failure)
    return CheckReport(len(features.names), len(checker.order), tuple(first_failures.values()))


class _Checker:
    def __init__(self, features: FeatureSet, frame: Frame, tables: Tables | None) -> None:
        self.features, self.tables = features, tables
        times = features.keys.read_times(frame)
        self.order = np.argsort(times, kind="stable")
        self.step_ends = np.cumsum(np.unique(times, return_counts=True)[1])
        if len(self.step_ends) < 2:
            raise WalkfoldError(
                f"A check needs at least two time steps, and the data has {len(self.step_ends)}. "
                "Give it more rows."
            )
        names = [*features.keys.columns, *features.columns]
        columns = zip(names, read_columns(frame, names), strict=True)
        self.columns = {name: column[self.order] for name, column in columns}
        self.bulk = self._compute_bulk(len(times))

    def iter_failures(self) -> Iterator[CheckFailure]:
        yield from self._find_differences("unrepeatable", self._compute_bulk(len(self.order)))
        for step in sorted(
            {0, *(int(fraction * len(self.step_ends)) for fraction in TRUNCATION_FRACTIONS)}
        ):
            yield from self._find_differences(
                "look-ahead", self._compute_bulk(self.step_ends[step])
            )
        yield from self._find_differences("parity", self._compute_streamed())
        yield from self._find_constants()

    def _slice_rows(self, start: int, stop: int) -> dict[str, np.ndarray]:
        return {name: column[start:stop] for name, column in self.columns.items()}

    def _compute_bulk(self, row_count: int) -> list[np.ndarray]:
        return list(self.features.transform(self._slice_rows(0, row_count), self.tables).values())

    def _compute_streamed(self) -> list[np.ndarray]:
        """Store and restore the stream halfway, as exporting a kernel does."""
        ends = self.step_ends
        uneven = np.random.default_rng(0).choice(ends, UNEVEN_BLOCK_COUNT)
        edges = np.unique([0, *ends[:SINGLE_STEP_COUNT], *uneven, *ends[-SINGLE_STEP_COUNT:]])
        stream = self.features.stream()
        values = np.empty((ends[-1], len(self.bulk)), np.float32)
        for block_index, (start, stop) in enumerate(pairwise(edges)):
            if block_index == len(edges) // 2:
                stream = stream.copy()
            values[start:stop] = stream.update(
                self._slice_rows(start, stop), None if start else self.tables
            )
        return list(values.T)

    def _find_differences(
        self, kind: FailureKind, columns: list[np.ndarray]
    ) -> Iterator[CheckFailure]:
        for name, column, actual in zip(self.features.names, self.bulk, columns, strict=True):
            bulk = column[: len(actual)]
            differs = (bulk != actual) & ~(np.isnan(bulk) & np.isnan(actual))
            if differs.any():
                index = int(differs.argmax())
                row = int(self.order[index])
                key = ", ".join(
                    f"{k} = {self.columns[k][index]}" for k in self.features.keys.columns
                )
                problem = _MESSAGES[kind].format(str(bulk[index]), str(actual[index]))
                yield CheckFailure(kind, name, row, f"{name!r} at row {row} ({key}) {problem}")

    def _find_constants(self) -> Iterator[CheckFailure]:
        for name, column in zip(self.features.names, self.bulk, strict=True):
            valid = column[~np.isnan(column)]
            if not len(valid):
                advice = "Check its inputs, and that its windows are shorter than the data."
                yield CheckFailure(
                    "empty", name, None, f"{name!r} is missing on every row. {advice}"
                )
            elif valid.min() == valid.max():
                message = f"{name!r} is {valid[0]!s} wherever it has a value. Drop or correct it."
                yield CheckFailure("constant", name, None, message)
