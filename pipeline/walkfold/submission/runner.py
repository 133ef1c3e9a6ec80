"""Run the serving code against a mock API, then read and validate its submission."""

import importlib.util
import json
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from walkfold.competitions import Competition
from walkfold.config.read_options import DEFAULT_READ_OPTIONS, Reading
from walkfold.core import table_files
from walkfold.core.progress import track_progress
from walkfold.inference.api import protocols
from walkfold.inference.api.fallbacks import build_submission_values, requires_distinct_values
from walkfold.inference.api.session import RequestHandler
from walkfold.inference.predictor import Predictor
from walkfold.ingest import requests
from walkfold.ingest.dataset import load_dataset
from walkfold.submission.request_builder import (
    CALL_COLUMN,
    RequestSequence,
    build_example_requests,
    build_requests,
    find_example,
)
from walkfold_features.serialization.files import write_atomically

PROGRESS_INTERVAL_CALLS = 200


def find_submission_errors(
    sequence: RequestSequence, submission: pl.DataFrame, assets: list[str]
) -> list[str]:
    """Return the errors that a scorer would reject. `assets` are a wide submission's columns."""
    api, requested = sequence.competition.interface, sequence.requested_ids
    columns = assets if api.answer == "wide" else list(api.columns)
    if submission.columns != [*api.ids, *columns]:
        return [f"The columns are {submission.columns[:8]}, not {[*api.ids, *columns][:8]}."]
    if len(submission) != len(requested):
        return [f"There are {len(submission):,} answers for {len(requested):,} rows."]
    values = submission.select(pl.col(columns).cast(pl.Float64, strict=False)).to_numpy()
    id_errors = _find_id_errors(submission, requested.drop(CALL_COLUMN))
    return [*id_errors, *_find_value_errors(sequence, values, requested[CALL_COLUMN])]


@dataclass(frozen=True)
class SimulationResult:
    sequence: RequestSequence
    rows: pl.DataFrame
    """The served rows, shifted to the predictor's clock if the test clock restarted."""
    tables: dict[str, pl.DataFrame]
    submission: pl.DataFrame
    submitted: np.ndarray
    """The submitted value for each of `rows`."""
    errors: list[str]
    fallbacks: Counter[str]
    persistent_errors: list[str]
    """The errors of every request, on which a kernel would fail Kaggle's example run."""
    seconds: np.ndarray
    """The duration of each request."""

    @property
    def predictions(self) -> np.ndarray:
        """The submitted values as metrics take them: higher is better, with a column per class."""
        competition, submitted = self.sequence.competition, self.submitted
        classes = competition.target.class_count
        if classes and submitted.ndim == 1:
            if classes == 2:
                return np.column_stack([1 - submitted, submitted])
            return np.eye(classes)[submitted.astype(int)]
        return -submitted if competition.interface.answer == "rank" else submitted

    def compute_max_difference(self, bulk: np.ndarray) -> float:
        """Return the largest absolute difference from the values that `bulk` would submit."""
        competition = self.sequence.competition
        expected = [
            build_submission_values(competition, bulk[start:stop], lambda *_: None)
            for start, stop in pairwise(self.sequence.starts)
        ]
        return float(np.abs(np.concatenate(expected) - self.submitted).max())


def simulate_api(
    predictor: Predictor, sequence: RequestSequence, output_path: Path | None = None
) -> SimulationResult:
    """Advance `predictor` through `sequence`, and copy the submission to `output_path`."""
    competition, api = sequence.competition, sequence.competition.interface
    with (
        tempfile.TemporaryDirectory(prefix="walkfold-") as temporary,
        track_progress("Replaying", len(sequence)) as advance,
    ):
        inputs, outputs = Path(temporary, "input"), Path(temporary)
        sequence.write_mock_api(inputs)
        handler = _ProgressHandler(predictor, inputs, advance)
        start = time.perf_counter()
        protocols.run_protocol(handler, load_mock_api(sequence, inputs, outputs), outputs)
        seconds = [time.perf_counter() - start]
        if api.style != "files":
            seconds = json.loads((outputs / "seconds.json").read_text(encoding="utf-8"))
        submission = read_submission(sequence, outputs / api.output)
        if output_path:
            with write_atomically(output_path) as copy:
                shutil.copyfile(outputs / api.output, copy)
    assets = list(map(str, handler.wide_columns)) if api.answer == "wide" else []
    errors = find_submission_errors(sequence, submission, assets)
    if api.call_limit and (late_count := sum(each > api.call_limit for each in seconds[1:])):
        errors.append(f"Calls that took over {api.call_limit:g} s: {late_count:,}.")
    served = requests.Request(sequence.rows, sequence.tables)
    if shift := handler.session.clock_shift:
        served = requests.shift_request_time(competition.keys, served, shift)
    values, counter = read_submitted_values(sequence, submission), handler.counter
    diagnostics = (errors, counter.counts, counter.find_persistent_errors(), np.array(seconds))
    return SimulationResult(sequence, served.rows, served.tables, submission, values, *diagnostics)


def load_mock_api(sequence: RequestSequence, inputs: Path, outputs: Path) -> Any:
    """Import the module written by `write_mock_api`, without adding it to `sys.modules`."""
    if sequence.competition.interface.style == "files":
        return None
    spec = importlib.util.spec_from_file_location("mock_api", sequence.get_module_path(inputs))
    assert spec is not None
    assert spec.loader is not None
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.OUTPUT_DIRECTORY = outputs
    return module


def read_submission(sequence: RequestSequence, path: Path) -> pl.DataFrame:
    """Read a submission. The ids of a CSV file stay strings, as the scorer sees them."""
    submission = table_files.scan_table_file(path).collect()
    return submission.with_columns(pl.exclude(sequence.competition.interface.ids).cast(pl.Float64))


def read_submitted_values(sequence: RequestSequence, submission: pl.DataFrame) -> np.ndarray:
    """Return the submitted value for each row of `sequence`."""
    api = sequence.competition.interface
    values = submission.drop(api.ids)
    if api.answer != "wide":
        return values.to_numpy() if len(api.columns) > 1 else values.to_series().to_numpy()
    assets = sequence.rows[sequence.competition.keys.asset_columns[0]].cast(pl.String)
    column = assets.replace_strict(values.columns, range(values.width), default=-1).to_numpy()
    padded = np.column_stack([values.to_numpy(), np.full(len(values), np.nan)])
    return padded[np.repeat(np.arange(len(sequence)), np.diff(sequence.starts)), column]


def load_requests(
    competition: Competition,
    data: Any,
    after: int | None = None,
    examples: bool | None = None,
    reading: Reading = DEFAULT_READ_OPTIONS,
    tables: Mapping[str, Any] | None = None,
) -> RequestSequence:
    """Return the requests for the rows of `data` whose time is greater than `after`.

    A directory with example files and no training rows is served from those files.
    """
    if examples is None and isinstance(data, str | PathLike):
        has_examples = find_example(Path(data), competition.interface.test_file)
        examples = bool(has_examples) and not competition.find_training_path(Path(data))
    if examples:
        return build_example_requests(competition, Path(data))
    return build_requests(load_dataset(data, competition, reading, tables), after)


def _find_id_errors(submission: pl.DataFrame, requested: pl.DataFrame) -> Iterator[str]:
    for expected in requested:
        actual = submission[expected.name].cast(pl.String)
        if mismatches := actual.ne_missing(expected.cast(pl.String)).arg_true().to_list():
            row = mismatches[0]
            yield f"Row {row} has {expected.name} {actual[row]}, where {expected[row]} was asked."


def _find_value_errors(
    sequence: RequestSequence, values: np.ndarray, calls: pl.Series
) -> Iterator[str]:
    api = sequence.competition.interface
    if count := int(np.count_nonzero(~np.isfinite(values))):
        yield f"Answers that are missing or not finite: {count:,}."
    low, high = api.bounds or (-np.inf, np.inf)
    if count := int(np.count_nonzero((values < low) | (values > high))):
        yield f"Answers outside {[low, high]}: {count:,}."
    starts = calls.to_numpy().searchsorted(np.arange(len(sequence) + 1))
    per_call = (values[start:stop].ravel() for start, stop in pairwise(starts))
    is_constant = (len(v) > 1 and not np.ptp(v) for v in per_call)
    if api.answer == "rank":
        if count := sum(not np.array_equal(np.sort(v), np.arange(len(v))) for v in per_call):
            yield f"Calls whose ranks are not 0 to n-1, each once: {count:,}."
    elif requires_distinct_values(sequence.competition) and (count := sum(is_constant)):
        yield f"Calls whose answers are all equal, where the metric is undefined: {count:,}."


class _ProgressHandler(RequestHandler):
    """Reports progress at intervals, so that the median latency is unaffected."""

    def __init__(
        self, predictor: Predictor, directory: Path, advance: Callable[[float], None]
    ) -> None:
        super().__init__(lambda: predictor, predictor.competition, directory)
        self._advance, self._call_numbers = advance, count(1)

    def handle_request(self, frames: Sequence[Any], requested: Any) -> np.ndarray:
        if next(self._call_numbers) % PROGRESS_INTERVAL_CALLS == 0:
            self._advance(PROGRESS_INTERVAL_CALLS)
        return super().handle_request(frames, requested)
