"""Small cached runs of each preset, and bulk predictions to compare a simulation with."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import walkfold
from support.shortcuts import reporting_by
from support.stages import load_inputs
from walkfold.competitions.side_tables import get_leading_time_column
from walkfold.demo import generate
from walkfold.submission.runner import load_requests

FAST_SETTINGS = {"models": ["ridge"], "trials": 1}
SIZES = {
    "g-research": {"steps": 3000, "assets": 7},
    "hull": {"steps": 900},
    "jane-street": {"steps": 800, "assets": 4},
    "mitsui": {"steps": 300, "assets": 16},
    "optiver": {"steps": 770, "assets": 6},
    "ubiquant": {"steps": 160, "assets": 12},
}

_temporary_directory = TemporaryDirectory()


@dataclass(frozen=True)
class PresetRun:
    run: walkfold.Run
    data: Path

    def build_requests(self):
        """Return the requests that follow the training rows."""
        predictor = self.run.predictor()
        return load_requests(predictor.competition, self.data, after=predictor.last_time)


@cache
def get_preset_run(preset):
    """Train on all but the last 5% of the preset's generated data."""
    directory = Path(_temporary_directory.name, preset)
    data = generate(preset, directory / "data", **SIZES.get(preset, {})).folder
    dataset = load_inputs(data).dataset
    first, last = dataset.summary.first_time, dataset.summary.last_time
    until = (last - (last - first) // 20) // get_leading_time_column(dataset.keys)[1] - 1
    with reporting_by():
        return PresetRun(walkfold.run(data, directory / "run", until=until, **FAST_SETTINGS), data)


def predict_in_bulk(predictor, rows, tables):
    """Predict new rows in one call, and rows in the training range from an empty state."""
    is_new = predictor.competition.keys.read_times(rows) > predictor.last_time
    later = {name: t.filter(pl.col("known_at") > predictor.last_time) for name, t in tables.items()}
    parts = [(predictor.fresh(), ~is_new, tables), (predictor.copy(), is_new, later)]
    return np.concatenate([p.predict(rows.filter(mask), t) for p, mask, t in parts if mask.any()])
