"""The compiled tree scorer against each library's own prediction, all on one thread."""

from collections.abc import Callable, Iterator
from functools import partial

import lightgbm
import numpy as np
import xgboost

from benchmarks.harness import Figure, race, show
from walkfold.models.trees.boosting import FittedTrees
from walkfold.models.trees.forest import Forest, read_lightgbm, read_xgboost

TRAINING_ROWS = 10_000
ROWS_PER_CALL = (14, 200, 3_000, 20_000)

Predict = Callable[[np.ndarray], np.ndarray]


def make_dataset(rows: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    """Return features with some NaNs followed by the asset code, and a noisy target."""
    rng = np.random.default_rng(rows)
    matrix = rng.normal(size=(rows, features + 1)).astype(np.float32)
    target = 0.3 * np.sin(matrix[:, 0] * matrix[:, 1]) + rng.normal(size=rows)
    matrix[rng.random(matrix.shape) < 0.01] = np.nan
    matrix[:, -1] = rng.integers(14, size=rows)
    return matrix, target


def train_lightgbm(features: int, trees: int, **params: float) -> tuple[Forest, Predict]:
    data = lightgbm.Dataset(*make_dataset(TRAINING_ROWS, features), categorical_feature=[features])
    settings = {"learning_rate": 0.01, "verbosity": -1, "num_threads": 1, **params}
    booster = lightgbm.train(settings, data, trees)
    return read_lightgbm(booster.model_to_string()), partial(booster.predict, num_threads=1)


def train_xgboost(features: int, trees: int, **params: float) -> tuple[Forest, Predict]:
    types = {"feature_types": ["q"] * features + ["c"], "enable_categorical": True}
    data = xgboost.DMatrix(*make_dataset(TRAINING_ROWS, features), nthread=1, **types)
    settings = {"learning_rate": 0.01, "base_score": 0, "nthread": 1, **params}
    booster = xgboost.train(settings, data, trees)
    return read_xgboost(booster.save_raw("json")), booster.inplace_predict


PEERS = {"LightGBM Booster.predict": train_lightgbm, "XGBoost inplace_predict": train_xgboost}
LIGHTGBM, XGBOOST = PEERS
CASES = (
    ("1,550 trees of depth 4", LIGHTGBM, 7, 1550, {"max_depth": 4}),
    ("100 trees of 255 leaves", LIGHTGBM, 80, 100, {"num_leaves": 255, "max_bin": 63}),
    ("1,550 trees of depth 4", XGBOOST, 7, 1550, {"max_depth": 4}),
    ("100 trees of depth 8", XGBOOST, 80, 100, {"max_depth": 8, "max_bin": 64}),
)


def measure_call_seconds(
    forest: Forest, library: Predict, matrix: np.ndarray, rows: int
) -> list[float]:
    """Return walkfold's and the library's seconds per call. Each call gets different rows."""
    fitted = FittedTrees(forest, np.zeros(1), 1.0, 0)
    calls = [matrix[start : start + rows] for start in range(0, max(rows, 1_400), rows)]
    split = [(call[:, :-1].copy(), call[:, -1].astype(np.int32)) for call in calls]
    np.testing.assert_allclose(fitted.predict(*split[0]), library(calls[0]), atol=1e-5)
    best = race(
        {
            "ours": lambda: [fitted.predict(*call) for call in split],
            "theirs": lambda: [library(call) for call in calls],
        },
        repeats=5 if rows < 10_000 else 1,
    )
    return [seconds / len(calls) for seconds in best.values()]


def measure() -> Iterator[Figure]:
    for index, (title, peer, features, trees, params) in enumerate(CASES):
        forest, library = PEERS[peer](features, trees, **params)
        matrix, _ = make_dataset(max(ROWS_PER_CALL), features)
        for rows in ROWS_PER_CALL:
            ours, theirs = measure_call_seconds(forest, library, matrix, rows)
            work = f"{title}, {features} features and the asset, {rows:,} rows"
            yield Figure(work, ours, peer, theirs, target="1x" if index or rows > 14 else "20x")


if __name__ == "__main__":
    show(measure())
