"""Lists runs and records their leaderboard scores. It imports no heavy library."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import combinations, pairwise
from numbers import Real
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from walkfold.runs.formatting import escape_control_characters, format_score, format_table
from walkfold.runs.run import METRICS_FILE, SUBMISSIONS_DIRECTORY, Run
from walkfold_features.errors import WalkfoldError
from walkfold_features.serialization.files import write_text

RECORD_FILE = "record.json"
RECORD_VERSION = 1
MIN_RELIABLE_RUN_COUNT = 5
"""With fewer runs, the probability of a correct ranking by chance exceeds 1%."""
SECONDS_PER_UNIT = {"d": 86_400, "h": 3_600, "min": 60}


@dataclass(frozen=True, repr=False)
class RunRecord:
    folder: Path
    leaderboard: float | None
    note: str

    @classmethod
    def from_run(cls, run: Run) -> RunRecord:
        path = run.folder / RECORD_FILE
        if not path.exists():
            return cls(run.folder, None, run.metrics["note"])
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            if stored["version"] > RECORD_VERSION:
                raise WalkfoldError(f"{path} is from a later release. Upgrade walkfold.")
            score = stored["leaderboard"]
            return cls(run.folder, None if score is None else float(score), str(stored["note"]))
        except ValueError, KeyError, TypeError:
            raise WalkfoldError(f"{path} is damaged. Delete it, and record again.") from None

    def __repr__(self) -> str:
        score = "none yet" if self.leaderboard is None else format_score(self.leaderboard)
        return escape_control_characters(f"{self.folder}: leaderboard {score}, note {self.note!r}")


def record_run(
    run: Run | str | PathLike[str], *, leaderboard: float | None = None, note: str | None = None
) -> RunRecord:
    """Store `leaderboard`, `note` or both. An omitted value is unchanged."""
    from filelock import FileLock

    run = Run.load(run)
    if leaderboard is None and note is None:
        raise WalkfoldError("There is nothing to record. Give --leaderboard, --note or both.")
    if leaderboard is not None and not (
        isinstance(leaderboard, Real) and math.isfinite(leaderboard)
    ):
        raise WalkfoldError(f"A leaderboard score is a finite number, not {leaderboard!r}.")
    with FileLock(run.folder / f".{RECORD_FILE}.lock"):
        previous = RunRecord.from_run(run)
        stored = {
            "version": RECORD_VERSION,
            "leaderboard": previous.leaderboard if leaderboard is None else float(leaderboard),
            "note": previous.note if note is None else note,
        }
        write_text(run.folder / RECORD_FILE, json.dumps(stored, indent=1))
        return RunRecord.from_run(run)


@dataclass(frozen=True, repr=False)
class LeaderboardConcordance:
    metric: str
    part: str
    """Either "cv" or "holdout"."""
    runs: int
    pairs: int
    """Pairs of runs that are tied on neither side."""
    agreeing: int
    """The pairs that the leaderboard ranks in the same order."""
    offset: float
    """The mean of the leaderboard score minus the local one."""

    @classmethod
    def from_scores(
        cls, metric: str, part: str, scores: Sequence[tuple[float, float]]
    ) -> LeaderboardConcordance:
        """`scores` holds the local score and the leaderboard score of each run."""
        products = [(a[0] - b[0]) * (a[1] - b[1]) for a, b in combinations(scores, 2)]
        offset = fmean(public - local for local, public in scores)
        pairs, agreeing = (
            sum(product != 0 for product in products),
            sum(product > 0 for product in products),
        )
        return cls(metric, part, len(scores), pairs, agreeing, offset)

    def __repr__(self) -> str:
        order = f"orders {self.agreeing} of {self.pairs} pairs alike and " if self.pairs else ""
        part_name = "folds" if self.part == "cv" else self.part
        caveat = ", too few to rely on" if self.runs < MIN_RELIABLE_RUN_COUNT else ""
        return (
            f"Against {self.metric} on the {part_name}, the leaderboard {order}differs by "
            f"{format_score(self.offset, '+')} on average ({self.runs} recorded{caveat})."
        )


@dataclass(frozen=True)
class RunListEntry:
    name: str
    status: str
    """One of "finished", "unfinished" and "unreadable"."""
    created: str
    metric: str | None = None
    cv: float | None = None
    holdout: float | None = None
    leaderboard: float | None = None
    note: str = ""
    """For a run that cannot be read, the reason."""


@dataclass(frozen=True, repr=False)
class RunList:
    folder: Path
    rows: list[RunListEntry]
    """Oldest first."""

    @property
    def concordances(self) -> list[LeaderboardConcordance]:
        """For each metric that has a recorded run, on the folds and on the holdout."""
        scores: dict[tuple[str, str], list[tuple[float, float]]] = {}
        for row in self.rows:
            for part, local in (("cv", row.cv), ("holdout", row.holdout)):
                if row.metric and local is not None and row.leaderboard is not None:
                    scores.setdefault((row.metric, part), []).append((local, row.leaderboard))
        return [LeaderboardConcordance.from_scores(*key, pairs) for key, pairs in scores.items()]

    def to_json(self) -> str:
        return json.dumps([asdict(row) for row in self.rows], indent=1)

    def __repr__(self) -> str:
        if not self.rows:
            return f"There are no runs in {self.folder}. Make one with `walkfold run`."
        header = ("Run", "Metric", "CV", "Holdout", "Leaderboard", "Age", "Note")
        table = format_table([header, *map(_format_cells, self.rows)])
        concordances = [escape_control_characters(repr(line)) for line in self.concordances]
        return "\n".join([*table, "", *concordances] if concordances else table)


def list_runs(folder: str | PathLike[str] | None = None) -> RunList:
    """Return the runs directly inside `folder`, by default `submissions/`."""
    if folder is not None and not Path(folder).is_dir():
        raise WalkfoldError(f"There is no folder {folder}. Name the one that holds the runs.")
    directory = Path(folder or SUBMISSIONS_DIRECTORY)
    return RunList(
        directory, sorted(_iter_entries(directory), key=lambda row: (row.created, row.name))
    )


def _iter_entries(directory: Path) -> Iterator[RunListEntry]:
    finished = {file.parent for file in directory.glob(f"*/{METRICS_FILE}")}
    for path in {file.parent for file in directory.glob("*/identity")} - finished:
        yield _build_unscored_entry(path, "unfinished", "Unless it is running, repeat its command.")
    for path in finished:
        try:
            yield _read_entry(Run.load(path))
        except (WalkfoldError, OSError) as error:
            yield _build_unscored_entry(path, "unreadable", str(error))
        except KeyError, TypeError, ValueError:
            yield _build_unscored_entry(path, "unreadable", f"Its {METRICS_FILE} is damaged.")


def _read_entry(run: Run) -> RunListEntry:
    metrics, record = run.metrics, RunRecord.from_run(run)
    created = datetime.fromisoformat(metrics["created"]).astimezone(UTC).isoformat()
    scores = (_read_cv_score(metrics), metrics["holdout"]["score"])
    cv, holdout = (None if score is None else float(score) for score in scores)
    metric, note = str(metrics["metric"]["name"]), str(record.note)
    return RunListEntry(
        run.folder.name, "finished", created, metric, cv, holdout, record.leaderboard, note
    )


def _read_cv_score(metrics: dict[str, Any]) -> float | None:
    """Return the mean over validation blocks, or None if it cannot be derived.

    A run without `block_count` stored a pooled score, which is not comparable with that mean.
    """
    cv = metrics["cv"]
    if "block_count" in cv or "folds" not in cv:
        return cv["score"]
    ranges = [fold["valid"] for fold in metrics["folds"]]
    folds_overlap = any(first[-1][-1] >= second[0][0] for first, second in pairwise(ranges))
    return None if folds_overlap or None in cv["folds"] else fmean(cv["folds"])


def _build_unscored_entry(path: Path, status: str, reason: str) -> RunListEntry:
    modified_at = datetime.fromtimestamp(int(path.stat().st_mtime), UTC)
    return RunListEntry(path.name, status, modified_at.isoformat(), note=reason)


def _format_cells(row: RunListEntry) -> tuple[str, ...]:
    scores = ("-" if s is None else format_score(s) for s in (row.cv, row.holdout, row.leaderboard))
    return (row.name, row.metric or f"({row.status})", *scores, _format_age(row.created), row.note)


def _format_age(created: str) -> str:
    seconds = (datetime.now(UTC) - datetime.fromisoformat(created)).total_seconds()
    ages = (
        f"{seconds // size:.0f} {unit}"
        for unit, size in SECONDS_PER_UNIT.items()
        if seconds >= size
    )
    return next(ages, "now")
