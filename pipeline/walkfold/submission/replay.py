"""Replay a run through a mock API, then validate and score its submission."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import psutil

from walkfold.competitions import ApiConfig, Competition
from walkfold.competitions.side_tables import KNOWN_AT
from walkfold.config.read_options import Reading
from walkfold.core import table_files
from walkfold.featurize import build_training_data
from walkfold.inference import Predictor
from walkfold.inference.api.fallbacks import create_missing_predictions
from walkfold.inference.online import Refitter
from walkfold.ingest.dataset import load_dataset
from walkfold.metrics import Metric, Scored
from walkfold.runs import Run
from walkfold.submission.request_builder import RequestSequence, find_example
from walkfold.submission.runner import SimulationResult, load_requests, simulate_api
from walkfold_features import FeatureSet, WalkfoldError, lit
from walkfold_features.serialization.files import RUN_ENTRIES, is_run_entry, require_safe_outputs

DURATION_UNITS = (("h", 3600.0), ("min", 60.0), ("s", 1.0), ("ms", 1e-3), ("us", 1e-6))
BULK_TOLERANCE = 1e-4
"""The largest accepted difference from bulk, in standard deviations of the answers."""


@dataclass(frozen=True, repr=False)
class ReplayResult:
    predictions: pl.DataFrame
    """The key columns and `prediction` of every served row, read back from the submission."""
    metric: str
    score: float | None
    """None where no served row has a label."""
    scored_rows: int
    faults: list[str]
    """Invalid submission values, errors in every call, and differences from bulk prediction."""
    fallbacks: dict[str, int]
    bulk_difference: float
    """NaN if rows had to be repaired or a time budget limited a refit."""
    seconds: np.ndarray
    """For each call. The first includes start-up work, such as loading compiled code."""
    memory: int
    """The process's resident bytes after the last call, the simulator's included."""
    api: ApiConfig
    refitter: Refitter | None
    out: Path | None

    @property
    def ok(self) -> bool:
        """Whether the answers are valid. If not, `walkfold replay` exits with status 1."""
        return not self.faults

    @property
    def latency(self) -> dict[str, float]:
        """Percentiles in seconds, over the calls after the first."""
        values = np.percentile(self._steady_seconds, [50, 90, 99, 100]).tolist()
        return dict(zip(("p50", "p90", "p99", "max"), values, strict=True))

    @property
    def projected_seconds(self) -> float:
        """The estimated time of the hidden test on this machine, excluding the API's overhead."""
        growth = ((self.api.hidden_steps or len(self.seconds)) - 1) / len(self._steady_seconds)
        refitting = self.refitter.stats.seconds if self.refitter else 0.0
        budget = self.refitter.settings.total_seconds if self.refitter else 0.0
        serving = (self._steady_seconds.sum() - refitting) * growth
        return float(self.seconds[0] + serving + min(refitting * growth, budget))

    @property
    def _steady_seconds(self) -> np.ndarray:
        return self.seconds[1:] if len(self.seconds) > 1 else self.seconds

    def __repr__(self) -> str:
        latency = ", ".join(f"{name} {_format_duration(s)}" for name, s in self.latency.items())
        fallbacks = ", ".join(f"{name}: {count:,}" for name, count in self.fallbacks.items())
        first, is_single = _format_duration(self.seconds[0]), len(self.seconds) == 1
        calls = "one call" if is_single else f"{len(self.seconds):,} calls"
        rows = {
            "Served": f"{len(self.predictions):,} rows in {calls}",
            "Score": self._format_score(),
            "Answers": " ".join(self.faults) or "all valid",
            "Fallbacks": fallbacks or "none",
            "Bulk": self._format_bulk_difference(),
            "Refits": self._format_refits(),
            "Latency": first if is_single else f"{latency}; the first call took {first}",
            "Memory": f"{self.memory / 1e6:,.0f} MB resident, the simulator included",
            "Projected": self._format_projection(),
            "Wrote": self.out,
        }
        return "\n".join(f"{label:<10} {text}" for label, text in rows.items() if text)

    def _format_score(self) -> str:
        if self.score is None:
            return "none: no row after the end of training has a label"
        score = "undefined" if np.isnan(self.score) else f"{self.score:.4g}"
        return f"{score} ({self.metric}, {self.scored_rows:,} rows after the end of training)"

    def _format_bulk_difference(self) -> str:
        if np.isnan(self.bulk_difference):
            if self.refitter and self.refitter.stats.is_time_limited:
                return "not compared, since a time budget limited the refits"
            return "not compared, since only a kernel mends such rows"
        return f"the largest difference is {self.bulk_difference:.3g}"

    def _format_refits(self) -> str | None:
        if self.refitter is None:
            return None
        if reason := self.refitter.explain_missing_refit():
            return f"none: {reason}"
        stats = self.refitter.stats
        done = f"{stats.refits} in {_format_duration(stats.seconds)}, {stats.failures} failed"
        return f"{done}; the last has a share of {stats.weight:.0%}"

    def _format_projection(self) -> str | None:
        steps, limit, projected = self.api.hidden_steps, self.api.time_limit, self.projected_seconds
        if not (steps or limit):
            return None
        line = f"{_format_duration(projected)} for {steps or len(self.seconds):,} calls"
        if limit:
            comparison = "OVER" if projected > limit else f"{projected / limit:.1%} of"
            line += f", {comparison} the limit of {_format_duration(limit)}"
        return line


def replay_run(
    run: Run | str | PathLike[str],
    data: Any,
    out: str | PathLike[str] | None = None,
    tables: Mapping[str, Any] | None = None,
) -> ReplayResult:
    """Serve the rows of `data` that follow the run's training rows, and score them.

    `data` is a file, directory or frame in the training layout. If a directory has no such rows,
    its test or example files are served. The submission is written to `out`. `tables` are side
    tables, as `run` takes them.
    """
    run = Run.load(run)
    predictor = run.predictor()
    competition, bulk_predictor = predictor.competition, predictor.copy()
    if out:
        require_safe_outputs([Path(out)], _list_inputs(run, competition, data, tables or {}))
    sequence = _load_new_requests(predictor, data, run.experiment.reading, tables or {})
    simulation = simulate_api(predictor, sequence, Path(out) if out else None)
    memory = psutil.Process().memory_info().rss
    scored = _build_metric_input(simulation, run.metric)
    keys = simulation.rows.select(competition.keys.columns)
    bulk_difference = _compute_bulk_difference(bulk_predictor, simulation)
    if predictor.refitter and bulk_predictor.refitter:
        # Under a binding time budget, the two passes refit on different rows.
        predictor.refitter.stats.is_time_limited |= bulk_predictor.refitter.stats.is_time_limited
        if bulk_difference and predictor.refitter.stats.is_time_limited:
            bulk_difference = np.nan
    return ReplayResult(
        predictions=keys.with_columns(prediction=pl.Series(simulation.predictions)),
        metric=run.metric.name,
        score=run.metric(scored) if scored else None,
        scored_rows=len(scored) if scored else 0,
        faults=[*_find_errors(simulation, bulk_difference, predictor.refitter)],
        fallbacks=dict(simulation.fallbacks),
        bulk_difference=bulk_difference,
        seconds=simulation.seconds,
        memory=memory,
        api=competition.interface,
        refitter=predictor.refitter,
        out=Path(out) if out else None,
    )


def _format_duration(seconds: float) -> str:
    unit, size = next((pair for pair in DURATION_UNITS if seconds >= pair[1]), DURATION_UNITS[-1])
    return f"{seconds / size:.3g} {unit}"


def _find_errors(
    simulation: SimulationResult, bulk_difference: float, refitter: Refitter | None
) -> Iterator[str]:
    yield from simulation.errors
    yield from simulation.persistent_errors
    if simulation.persistent_errors:
        return  # It explains any of the following.
    if failed_count := simulation.fallbacks["failed call"]:
        yield f"Calls that failed and got the fallback answer: {failed_count:,}."
    answers = simulation.submitted[np.isfinite(simulation.submitted)]
    if bulk_difference > 0:
        float32_error = np.finfo(np.float32).eps * np.abs(answers).max()
        if bulk_difference > BULK_TOLERANCE * answers.std() + float32_error:
            yield f"Answers differ from bulk predictions by up to {bulk_difference:.3g}."
    if refitter and refitter.stats.failures and not refitter.stats.refits:
        yield f"Every refit failed: {refitter.explain_missing_refit()}."


def _list_inputs(
    run: Run, competition: Competition, data: Any, tables: Mapping[str, Any]
) -> Iterator[object]:
    """Yield the paths that `out` must not overwrite: the inputs of the replay and of the run."""
    yield from tables.values()
    yield from filter(is_run_entry, (run.folder / name for name in RUN_ENTRIES))
    declared, submission_name = competition.data, competition.interface.output
    side_names = [table.get_file_name(name) for name, table in declared.tables.items()]
    for source in (data, run.experiment.source):
        path = Path(source) if isinstance(source, str | PathLike) else None
        if path and path.is_dir() and competition.find_training_path(path):
            # Beside a named training file, an earlier submission is not data.
            yield from (entry for entry in path.iterdir() if entry.name != submission_name)
        else:
            yield path
        directory = Path() if path is None else path if path.is_dir() else path.parent
        for name in filter(None, [*side_names, declared.labels, declared.assets]):
            yield table_files.find_table_file(directory, name) if directory.is_dir() else None


def _load_new_requests(
    predictor: Predictor, data: Any, reading: Reading, tables: Mapping[str, Any]
) -> RequestSequence:
    competition, end = predictor.competition, predictor.last_time or 0
    is_path = isinstance(data, str | PathLike)
    for name, table in competition.data.tables.items():
        is_given = is_path or table.columns or name in tables
        if not (is_given or competition.find_table_path(Path(), name)):
            raise WalkfoldError(
                f"The run has the side table {name!r}, and a frame comes with no file of it. "
                f"Pass tables={{{name!r}: frame}}."
            )
    has_no_new_rows = (
        is_path
        and find_example(Path(data), competition.interface.test_file)
        and competition.find_training_path(Path(data))
        and load_dataset(data, competition, reading, tables).summary.last_time <= end
    )
    return load_requests(competition, data, end, True if has_no_new_rows else None, reading, tables)


def _compute_bulk_difference(warm: Predictor, simulation: SimulationResult) -> float:
    """Compare with one bulk call. Rows in the training range use an empty state, as in a kernel."""
    rows, end = simulation.rows, warm.last_time or 0
    unseen = {name: t.filter(pl.col(KNOWN_AT) > end) for name, t in simulation.tables.items()}
    bulk = create_missing_predictions(warm.competition, len(rows))
    try:
        is_new = warm.competition.keys.read_times(rows) > end
        parts = [(warm.fresh(), ~is_new, simulation.tables), (warm, is_new, unseen)]
        for predictor, mask, tables in parts:
            if mask.any():
                bulk[mask] = predictor.predict(rows.filter(mask), tables)
    except WalkfoldError:
        if not simulation.fallbacks:
            raise
        return np.nan  # A predictor rejects the rows that the kernel repaired.
    return simulation.compute_max_difference(bulk)


def _build_metric_input(simulation: SimulationResult, metric: Metric) -> Scored | None:
    """Return the served rows that have labels. They are the last rows of their dataset."""
    dataset, target = simulation.sequence.dataset, simulation.sequence.competition.target
    if dataset is None or not {*metric.columns} <= {*dataset.columns}:
        return None
    if not {target.column, target.formula and target.of} & {*dataset.columns}:
        return None
    no_features = FeatureSet({"zero": lit(0)}, **dataset.keys.to_dict())
    panel = build_training_data(dataset, no_features, metric.columns).panel
    served = panel.sample(np.arange(dataset.row_count - len(simulation.rows), dataset.row_count))
    if not served.counts.any():
        return None
    predictions = simulation.predictions[served.counts]
    return Scored.from_samples(served[served.counts]).replace_prediction(predictions)
