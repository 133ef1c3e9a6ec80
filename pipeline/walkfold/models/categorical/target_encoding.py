"""Ordered target encoding: a row's value uses only the labels that were known at its time."""

import numpy as np

from walkfold.core.training_set import TrainingSet

PRIOR_WEIGHT = 10
"""The number of rows at which a category's mean is shrunk halfway to the overall mean."""


def expand_targets(train: TrainingSet, class_count: int) -> np.ndarray:
    """Return [rows, outputs]: the target, or an indicator of each class if there are over two."""
    if class_count > 2:
        return np.eye(class_count)[train.target.astype(np.int64)]
    return train.target[:, None]


class TargetEncoding:
    """Cumulative label sums by category, in the order in which the labels become known."""

    def __init__(self, train: TrainingSet, codes: np.ndarray, class_count: int) -> None:
        order = np.argsort(train.known_at, kind="stable")
        self._known_at = train.known_at[order]
        weight = train.weight[:, None] / train.weight.mean()
        terms = np.hstack([weight, weight * expand_targets(train, class_count)])[order]
        by_category = np.argsort(codes[order], kind="stable")
        self._keys = codes[order][by_category] * len(train) + by_category
        self._overall_sums = _accumulate_rows(terms)
        self._category_sums = _accumulate_rows(terms[by_category])

    def encode_codes(self, codes: np.ndarray, time: np.ndarray | int) -> np.ndarray:
        """Return [rows, outputs]: each category's shrunk mean minus the overall mean at `time`."""
        known_count = self._known_at.searchsorted(np.broadcast_to(time, len(codes)), "right")
        first_key = codes * len(self._known_at)
        start, stop = (self._keys.searchsorted(first_key + count) for count in (0, known_count))
        sums = self._category_sums[stop] - self._category_sums[start]
        overall = self._overall_sums[known_count]
        mean = overall[:, 1:] / np.where(overall[:, :1] > 0, overall[:, :1], 1)
        return (sums[:, 1:] - sums[:, :1] * mean) / (sums[:, :1] + PRIOR_WEIGHT)


def _accumulate_rows(terms: np.ndarray) -> np.ndarray:
    return np.vstack([np.zeros(terms.shape[1]), terms.cumsum(axis=0)])
