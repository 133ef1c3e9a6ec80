"""A random search over echo state networks, against the same search with reservoirpy."""

import itertools
from collections.abc import Iterator
from functools import cache

import numpy as np
from reservoirpy.mat_gen import normal
from reservoirpy.nodes import Reservoir, Ridge
from threadpoolctl import threadpool_limits

from benchmarks.harness import Figure, race, show
from walkfold.core.training_set import Panel
from walkfold.models import MODELS, Task

# The sizes of the hospital load example: (training rows, first scored row, end) of two folds.
FOLDS = ((219, 232, 384), (370, 383, 583))
UNITS, WARM_UP, LEAK_RATE, TRIALS, REPLICATES = 500, 30, 0.7, 30, 2

_unused_seeds = itertools.count()


def make_sine_panel() -> Panel:
    rng, time = np.random.default_rng(0), np.arange(FOLDS[-1][-1] + 14)
    series = np.sin(time[:, None] / [23, 31, 47]) + 0.05 * rng.normal(size=(len(time), 3))
    features, rows = series[:-14].astype(np.float32), len(time) - 14
    asset = np.zeros(rows, np.int32)
    return Panel(("a", "b", "c"), features, time[:-14], asset, series[14:, 0], np.ones(rows))


def sample_configurations() -> list[tuple[float, float, float, int]]:
    """Spectral radius, input scaling, ridge penalty and seed.

    Trials share their replicates' seeds, as in a run. No search inherits another's reservoirs.
    """
    draws = np.random.default_rng(1).uniform([-5, -5, -10], [2, 2, -1], (TRIALS, 3))
    seeds = list(itertools.islice(_unused_seeds, REPLICATES))
    return [(*draw, seed) for draw in 10**draws for seed in seeds]


def search_with_walkfold(panel: Panel) -> list[float]:
    """Each trial also scores twelve further penalties."""
    model, errors = MODELS["esn"](Task()), []
    folds = [
        (model.prepare(panel.sample(np.arange(train_stop))), panel.sample(np.arange(start, stop)))
        for train_stop, start, stop in FOLDS
    ]
    fixed = {"units": UNITS, "warm_up": WARM_UP, "leak_rate": LEAK_RATE}
    for radius, scaling, ridge, seed in sample_configurations():
        params = fixed | {"spectral_radius": radius, "input_scaling": scaling}
        for prepared, valid in folds:
            path = model.path(prepared, params | {"penalty": ridge / 300}, seed, valid)
            errors += [np.mean((predicted - valid.target) ** 2) for _, predicted in path]
    return errors


def search_with_reservoirpy(panel: Panel, reuses_weights: bool) -> list[float]:
    """One pass over the series serves both folds. W is built each time, or once and rescaled."""
    unit_radius = cache(lambda seed: normal(UNITS, UNITS, connectivity=0.1, sr=1.0, seed=seed))
    inputs, target, errors = panel.features.astype(np.float64), panel.target[:, None], []
    for radius, scaling, ridge, seed in sample_configurations():
        recurrent = {"W": radius * unit_radius(seed)} if reuses_weights else {"sr": radius}
        reservoir = Reservoir(UNITS, lr=LEAK_RATE, input_scaling=scaling, seed=seed, **recurrent)
        states = reservoir.run(inputs)
        for train_stop, start, stop in FOLDS:
            readout = Ridge(ridge).fit(states[:train_stop], target[:train_stop], warmup=WARM_UP)
            errors.append(np.mean((readout.run(states[start:stop]) - target[start:stop]) ** 2))
    return errors


def measure() -> Iterator[Figure]:
    panel = make_sine_panel()
    searches = {
        "ours": lambda: search_with_walkfold(panel),
        "reservoirpy": lambda: search_with_reservoirpy(panel, reuses_weights=False),
        "reservoirpy, W reused by hand": lambda: search_with_reservoirpy(
            panel, reuses_weights=True
        ),
    }
    with threadpool_limits(1):
        best = race(searches, repeats=1)
    work = f"Echo state search: {TRIALS} trials of {REPLICATES} reservoirs, {UNITS} units, 2 folds"
    ours = best.pop("ours")
    for peer, theirs in best.items():
        yield Figure(work, ours, peer, theirs, target="2x")


if __name__ == "__main__":
    show(measure())
