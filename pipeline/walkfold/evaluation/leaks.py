"""Detection of label leakage through input columns that were computed from later rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from walkfold.core.column_names import match_patterns
from walkfold.core.progress import log_info
from walkfold.evaluation.diagnostics import sample_rows
from walkfold.featurize import TrainingData, build_training_data
from walkfold.ingest.dataset import Dataset
from walkfold.ingest.roles import ColumnRoles
from walkfold_features import FeatureSet, WalkfoldError, lit

SAMPLE_ROW_COUNT = 10_000
PAIR_COUNT = 4000
MIN_MINORITY_ROWS = 20
MAX_CLASS_COUNT = 20
MIN_COPY_CONCORDANCE = 0.95
MAX_COPY_DISCORDANCE = 0.0003
MIN_NEAR_COPY_SOMERS_D = 0.97  # A rank correlation of about 0.999.
MIN_INCREMENT_SOMERS_D = 0.25
INCREMENT_ROW_COUNT = 200_000

Encoder = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Leak:
    feature: str
    columns: list[str]
    is_exact: bool
    """Whether the feature is a monotone transform of the label, and not merely close to one."""

    def __str__(self) -> str:
        relation = "is a monotone transform of it" if self.is_exact else "nearly ranks rows alike"
        return (
            f"The feature {self.feature!r} all but equals the label: it {relation}. If "
            f"{self.columns} is unknown at prediction time, add it to data.future_columns or "
            "remove the feature. If it is known, add it to data.known_columns."
        )


def require_no_label_copy(
    data: TrainingData, dataset: Dataset, roles: ColumnRoles, features: FeatureSet
) -> None:
    """Raise on an exact copy. A near copy may be a good predictor, so it is only reported."""
    for leak in find_leaks(data, dataset, roles, features):
        if leak.is_exact:
            raise WalkfoldError(str(leak))
        log_info(str(leak))


def find_leaks(
    data: TrainingData, dataset: Dataset, roles: ColumnRoles, features: FeatureSet
) -> list[Leak]:
    """Compare the label with each feature whose inputs are not verified as known in time."""
    if not _find_unverified_columns(dataset, roles, features):
        return []
    sample = sample_rows(data, np.arange(len(data.timeline)), SAMPLE_ROW_COUNT)
    leaks: dict[str, Leak] = {}
    for labels in _iter_labels(dataset, data):
        values, sample_labels = sample.features.copy(), labels[sample.rows]
        encoders = {
            index: _fit_mean_encoder(sample.features[:, index], sample_labels)
            for index in data.panel.categorical_columns
        }
        for index, encode in encoders.items():
            values[:, index] = encode(values[:, index])
        for index, is_exact in _find_copies(values, sample_labels):
            name = features.names[index]
            single = FeatureSet({name: features.expressions[name]}, **features.keys.to_dict())
            columns = _find_unverified_columns(dataset, roles, single)
            if columns and _follows_label_increments(data, index, labels, encoders.get(index)):
                leaks.setdefault(name, Leak(name, columns, is_exact))
    return list(leaks.values())


def _fit_mean_encoder(ids: np.ndarray, labels: np.ndarray) -> Encoder:
    """Order categories by their mean label. Rare ones would fit any labels, so they are NaN."""
    is_valid = np.isfinite(ids) & np.isfinite(labels)
    seen, codes, counts = np.unique(ids[is_valid], return_inverse=True, return_counts=True)
    means = np.bincount(codes, labels[is_valid]) / counts
    table = np.append(np.where(counts >= MIN_MINORITY_ROWS, means, np.nan), np.nan)
    return lambda values: table[np.where(np.isin(values, seen), seen.searchsorted(values), -1)]


def _find_unverified_columns(
    dataset: Dataset, roles: ColumnRoles, features: FeatureSet
) -> list[str]:
    config = dataset.competition.data
    lookups = [node.arguments for join in features.joins for node in join.nodes]
    # A table that is cut from the training rows always has a delay.
    columns = [each["column"] for each in lookups if not config.tables[each["table"]].columns]
    unverified = {*features.columns} - roles.verified_columns
    unverified |= {*columns} - match_patterns(config.known_columns or (), columns)
    return sorted(unverified)


def _iter_labels(dataset: Dataset, data: TrainingData) -> Iterator[np.ndarray]:
    """Yield the label of every row and, under `target.bins`, its value before binning."""
    yield data.panel.target
    competition = dataset.competition
    if competition.target.bins:
        target = replace(competition.target, bins=())
        dataset = dataset.replace_config(target=target, api=None)
        placeholder = FeatureSet({"zero": lit(0)}, **dataset.keys.to_dict())
        yield build_training_data(dataset, placeholder).panel.target


def _find_copies(features: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, bool]]:
    """Yield the index of each feature that orders rows as `labels` does, and whether exactly."""
    concordant, discordant = _compare_pairs(features, labels)
    concordant, discordant = np.maximum(concordant, discordant), np.minimum(concordant, discordant)
    for index in np.flatnonzero(concordant > MIN_COPY_CONCORDANCE).tolist():
        is_valid = np.isfinite(features[:, index]) & np.isfinite(labels)
        values, valid_labels = features[is_valid, index], labels[is_valid]
        counts = np.unique_counts(valid_labels).counts
        if counts.sum() - counts.max() < MIN_MINORITY_ROWS:
            continue
        if len(counts) <= MAX_CLASS_COUNT:
            # Good predictors separate classes almost perfectly, so only perfection is evidence.
            ordered = valid_labels[np.argsort(values, kind="stable")]
            if np.count_nonzero(np.diff(ordered)) == len(counts) - 1:
                yield index, True
        elif discordant[index] <= MAX_COPY_DISCORDANCE:
            yield index, True
        elif concordant[index] - discordant[index] > MIN_NEAR_COPY_SOMERS_D:
            yield index, False


def _compare_pairs(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's concordant and discordant share of row pairs with unequal labels.

    Their difference estimates Somers' D, which ties among the labels do not reduce.
    """
    labeled_rows = np.flatnonzero(np.isfinite(labels))
    if not len(labeled_rows):
        return np.zeros(features.shape[1]), np.zeros(features.shape[1])
    first, second = np.random.default_rng(0).choice(labeled_rows, (2, 20 * PAIR_COUNT))
    pairs = np.flatnonzero(labels[first] != labels[second])[:PAIR_COUNT]
    first, second = first[pairs], second[pairs]
    with np.errstate(invalid="ignore", over="ignore"):
        signs = np.sign(features[first] - features[second])
    signs *= np.sign(labels[first] - labels[second])[:, None]
    pair_counts = np.maximum(1, np.isfinite(signs).sum(axis=0))
    return (signs > 0).sum(axis=0) / pair_counts, (signs < 0).sum(axis=0) / pair_counts


def _follows_label_increments(
    data: TrainingData, index: int, labels: np.ndarray, encode: Encoder | None
) -> bool:
    """Return whether a feature changes with its own row's label rather than with a known one.

    The current level of a slow or trending series orders rows as its future level does. Its
    increments are those of the label one horizon earlier, whereas a copy's are simultaneous.
    """
    panel, lag = data.panel, max(1, data.timeline.horizon_steps)
    start = max(0, len(panel.asset) - INCREMENT_ROW_COUNT)
    rows = start + np.argsort(panel.asset[start:], kind="stable")
    is_same_asset = np.diff(panel.asset[rows]) == 0
    with np.errstate(invalid="ignore", over="ignore"):
        values = panel.features[rows, index]
        feature_increments = np.diff(encode(values) if encode else values)[:, None]
    label_increments = np.where(is_same_asset, np.diff(labels[rows]), np.nan)

    def compute_somers_d(values: np.ndarray, reference: np.ndarray) -> float:
        return float(abs(np.subtract(*_compare_pairs(values, reference))[0]))

    if not np.isfinite(feature_increments[:, 0] + label_increments).any():
        return True
    simultaneous = compute_somers_d(feature_increments, label_increments)
    lagged = compute_somers_d(feature_increments[lag:], label_increments[:-lag])
    return simultaneous > max(lagged, MIN_INCREMENT_SOMERS_D)
