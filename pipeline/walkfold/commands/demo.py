"""`walkfold demo`: the whole pipeline on generated data."""

import json
import shlex
import shutil
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from walkfold.competitions.side_tables import get_leading_time_column
from walkfold.core.cache import compute_digest, ensure_cache_entry
from walkfold.core.progress import log_info
from walkfold.demo import FORECASTING_COMPETITION, generate
from walkfold.experiment import load_inputs, prepare_training
from walkfold.pipeline import run
from walkfold.runs import Run
from walkfold_features.serialization.files import write_atomically

TRIAL_COUNT = 8
REPLAY_FRACTION = 0.05


@dataclass(frozen=True, repr=False)
class DemoResult:
    run: Run
    data: Path
    best_score: float | None
    """The score of the generating signal, an upper bound on any model's expected score."""

    def __repr__(self) -> str:
        if self.run.is_forecast:
            return (
                f"{self.run}\n\nThe generated competition is in {self.data}.\n"
                f"Next: open {self.run.folder / 'report.html'} and submission.csv beside it."
            )
        score = self.best_score
        best = "" if score is None else f" The best possible score is {score:.4f}."
        replay = shlex.join(["walkfold", "replay", str(self.run.folder), str(self.data)])
        return (
            f"{self.run}\n\nThis data is generated, and says nothing of real markets.{best}\n"
            f"Next: open {self.run.folder / 'report.html'}, or run the submission loop:\n  {replay}"
        )


def run_demo(
    out: str | PathLike[str] | None = None,
    *,
    competition: str = "g-research",
    seed: int = 0,
    signal: bool = True,
) -> DemoResult:
    """Generate data in a competition's layout, and run on all but its last time steps."""

    def write_market(directory: Path) -> None:
        best_score = generate(competition, directory / competition, seed, signal).best_score
        (directory / "best_score").write_text(json.dumps(best_score), encoding="ascii")

    log_info(f"Generating data in the layout of {competition}.")
    market = ensure_cache_entry("demo", compute_digest(competition, seed, signal), write_market)
    data = market / competition
    settings: dict[str, Any] = {"metric": "wape"}
    if competition != FORECASTING_COMPETITION:
        settings = {"until": _find_replay_cutoff(data), "trials": TRIAL_COUNT}
    result = run(data, out, name="demo", seed=seed, note="generated data", **settings)
    copy = result.folder / "data"  # The cache entry may be evicted.
    if not copy.exists():
        with write_atomically(copy) as temporary_path:
            shutil.copytree(data, temporary_path)
    return DemoResult(result, copy, json.loads((market / "best_score").read_text(encoding="ascii")))


def _find_replay_cutoff(data: Path) -> int:
    config, dataset, _, features = load_inputs(data)
    timeline = prepare_training(config, dataset, features)[0].timeline
    last_time = int(timeline.times[int(len(timeline) * (1 - REPLAY_FRACTION))])
    return last_time // get_leading_time_column(timeline.keys)[1] - 1
