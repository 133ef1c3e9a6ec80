"""Adversarial validation: how well a classifier tells the latest rows from the training rows."""

from dataclasses import dataclass

import numpy as np

from walkfold.core.cross_section import rank_per_step
from walkfold.core.training_set import TrainingSet

PERIOD_COUNT = 10
MIN_ROWS, MAX_VALUES = 50, 200_000
TREE_COUNT = 15
PARAMS = {"objective": "binary", "num_leaves": 8, "max_bin": 31, "learning_rate": 0.3}


@dataclass(frozen=True)
class AdversarialValidation:
    auc: float
    """0.5 if the rows cannot be told apart, and 1 if they always can."""
    gains: dict[str, float]
    """The fraction of the classifier's gain for each feature that it uses, largest first."""


def compute_adversarial_validation(
    train: TrainingSet, latest: TrainingSet
) -> AdversarialValidation | None:
    """Fit on alternate periods and score the others, or return None for too few rows.

    Neighboring rows are alike, so a random split would separate any two ranges of time.
    """
    if min(len(train), len(latest)) < MIN_ROWS:
        return None
    import lightgbm

    names = train.panel.names
    max_rows = max(MIN_ROWS, MAX_VALUES // len(names))
    sides = [each.features[:: 1 + len(each) // max_rows] for each in (train, latest)]
    period = np.concatenate([np.arange(len(side)) * PERIOD_COUNT // len(side) for side in sides])
    features, is_test = np.vstack(sides), period % 2 == 1
    is_latest = np.arange(len(features)) >= len(sides[0])
    dataset = lightgbm.Dataset(features[~is_test], is_latest[~is_test])
    booster = lightgbm.train(PARAMS | {"num_threads": 1, "verbosity": -1}, dataset, TREE_COUNT)
    scores = np.asarray(booster.predict(features[is_test], num_threads=1))
    ranks, is_latest = rank_per_step(scores, np.array([0, len(scores)])), is_latest[is_test]
    gains = booster.feature_importance("gain")
    used = np.argsort(-gains, kind="stable")[: np.count_nonzero(gains)]
    return AdversarialValidation(
        float(0.5 + ranks[is_latest].mean() - ranks[~is_latest].mean()),
        {names[index]: float(gains[index] / gains.sum()) for index in used},
    )
