"""Small irregular panels, and helpers that run them through a stream."""

import numpy as np

from walkfold_features import FeatureSet

KEYS = {"time": "t", "asset": "asset", "time_unit": "s"}


def generate_ragged_panel(steps=60, assets=4, seed=0):
    """Include uneven times, absent rows, a late listing, shuffled assets, ties, NaN and inf."""
    rng = np.random.default_rng(seed)
    is_present = rng.random((steps, assets)) < 0.9
    is_present[: steps // 3, -1] = False
    is_present[:, 0] |= ~is_present.any(axis=1)
    step, asset = np.nonzero(is_present)
    order = np.lexsort((rng.random(len(step)), step))
    step, asset = step[order], asset[order]
    times = 1_582_934_400 - 600 + 60 * rng.choice([1, 1, 1, 1, 1, 2, 5], steps).cumsum()
    panel = {"t": times[step], "asset": asset, "day": step // 25, "slot": step % 2}
    for name in "xyz":
        values = rng.normal(0.5, 1, len(step)).round(1 if name == "x" else 6)
        is_missing = rng.random(len(step)) < 0.04
        panel[name] = np.where(is_missing, rng.choice([np.nan, np.inf, -np.inf], len(step)), values)
    return panel | {"sector": np.where(rng.random(len(step)) < 0.1, np.nan, asset % 2)}


def select_rows(panel, rows):
    return {name: column[rows] for name, column in panel.items()}


def find_step_starts(panel):
    return np.flatnonzero(np.diff(panel["t"], prepend=panel["t"][0] - 1))


def split_panel(panel, split_indices):
    return [
        select_rows(panel, rows) for rows in np.split(np.arange(len(panel["t"])), split_indices)
    ]


def compute_batch(features, panel, tables=None):
    """Compute in float64, so that rounding to float32 cannot hide a difference."""
    return features.stream(dtype=np.float64).update(panel, tables)


def compute_in_chunks(features, panel, split_indices, after_update=lambda stream: stream):
    stream, results = features.stream(dtype=np.float64), []
    for chunk in split_panel(panel, split_indices):
        results.append(stream.update(chunk))
        stream = after_update(stream)
    return np.vstack(results)


def compute_series(expression, values, times=None):
    """Evaluate an expression of `x` on a single series."""
    times = np.arange(len(values)) if times is None else times
    features = FeatureSet({"f": expression}, "t", time_unit="s")
    return compute_batch(features, {"t": times, "x": values})[:, 0]


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual.tobytes() == expected.tobytes()
