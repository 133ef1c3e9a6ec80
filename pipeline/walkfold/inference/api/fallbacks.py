"""Turn predictions into valid submission values, and count the fallbacks that this takes."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from walkfold.competitions import Competition
from walkfold.ingest.requests import FallbackCallback
from walkfold_features import WalkfoldError
from walkfold_features.frames.columns import read_columns

MAX_LOGS_PER_CATEGORY = 3
REQUEST_ERRORS = ("failed call", "absent column", "unreadable column")


log = logging.getLogger("walkfold")
PROBABILITY_METRICS = ("log_loss", "auc")
CROSS_SECTIONAL_METRICS = ("step_pearson", "step_spearman")
TIE_BREAK_STEP = 1e-9


class FallbackCounter:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.request_count = 0
        self.side_table_request_count = 0
        """Both count only requests that have such rows."""
        self._first_details: dict[str, str] = {}

    def record_fallback(self, category: str, detail: object) -> None:
        self.counts[category] += 1
        self._first_details.setdefault(category, str(detail))
        if self.counts[category] <= MAX_LOGS_PER_CATEGORY:
            exception = detail if isinstance(detail, Exception) else None
            log.warning("%s: %s", category, detail, exc_info=exception)

    def find_persistent_errors(self) -> list[str]:
        """Describe the errors that occurred in every request. They indicate a misconfiguration."""
        trial_counts = dict.fromkeys(REQUEST_ERRORS, self.request_count)
        trial_counts["unreadable side table"] = self.side_table_request_count
        return [
            f"Every call had the same fault ({name}): {self._first_details[name].rstrip('.')}."
            for name, count in trial_counts.items()
            if self.counts[name] >= count > 0
        ]

    def log_summary(self) -> None:
        if self.counts:
            totals = ", ".join(f"{name} {count:,}" for name, count in self.counts.most_common())
            log.warning("Fallbacks by kind: %s", totals)


def requires_distinct_values(competition: Competition) -> bool:
    return competition.interface.must_vary or competition.metric in CROSS_SECTIONAL_METRICS


def create_missing_predictions(competition: Competition, row_count: int) -> np.ndarray:
    classes = competition.target.class_count
    return np.full((row_count, classes) if classes else row_count, np.nan)


def build_submission_values(
    competition: Competition, predicted: np.ndarray, on_fallback: FallbackCallback
) -> np.ndarray:
    """Return one request's values: [rows], or [rows, classes] if the API takes probabilities."""
    api, values = competition.interface, np.asarray(predicted, np.float64)
    if not (finite := np.isfinite(values)).all():
        on_fallback("no prediction", f"{(~finite).sum()} of {finite.size} answers are fallbacks")
        values = np.where(finite, values, 1 / values.shape[1] if values.ndim > 1 else api.fallback)
    if values.ndim > 1:
        if len(api.columns) > 1:
            return values
        is_probability = competition.metric in PROBABILITY_METRICS and values.shape[1] == 2
        return values[:, 1] if is_probability else values.argmax(axis=1)
    if api.answer == "rank":
        return np.argsort(np.argsort(-values, kind="stable"))
    bounds = api.bounds
    if bounds and len(values) and not bounds[0] <= values.min() <= values.max() <= bounds[1]:
        on_fallback("answer out of range", f"{values.min()} to {values.max()} is clipped")
        values = values.clip(*bounds)
    if requires_distinct_values(competition) and len(values) > 1 and values.min() == values.max():
        on_fallback("equal answers", "their ties are broken by position")
        direction = -1 if bounds and values[0] == bounds[1] else 1
        step = direction * TIE_BREAK_STEP * max(abs(values[0]), 1)
        values = values + step * np.arange(len(values))
    return values


def has_same_ids(rows: Any, requested: Any, ids: Sequence[str]) -> bool:
    """Return whether the `ids` columns that both frames have are equal row by row."""
    if rows is requested:
        return True
    return len(rows) == len(requested) and all(
        np.array_equal(*pair) for pair in _read_id_pairs(rows, requested, ids)
    )


def align_predictions(
    predicted: np.ndarray, rows: Any, requested: Any, ids: Sequence[str]
) -> np.ndarray:
    """Reorder the predictions for `rows` to match the `ids` of the frame `requested`."""
    # An id that is a string in one frame and a date in the other cannot be matched.
    pairs = _read_id_pairs(rows, requested, ids)
    pairs = [(a, b) for a, b in pairs if _get_id_type(a) == _get_id_type(b)]
    if len(rows) == len(requested) and all(np.array_equal(a, b) for a, b in pairs):
        return predicted
    pairs = [(a, b.astype(a.dtype)) if _get_id_type(a) == "date" else (a, b) for a, b in pairs]
    predicted_ids, requested_ids = (
        [*zip(*(pair[side].tolist() for pair in pairs), strict=True)] for side in (0, 1)
    )
    if len(requested) and {*predicted_ids}.isdisjoint(requested_ids):
        raise WalkfoldError(
            f"The answers go by {list(ids)}, but no row has any of the ids that are asked for. "
            "Set api.ids to columns that the test rows and the answer have alike."
        )
    return look_up_predictions(predicted, predicted_ids, requested_ids)


def look_up_predictions(
    predicted: np.ndarray, predicted_ids: Sequence[Any], requested_ids: Sequence[Any]
) -> np.ndarray:
    """Return the prediction for each of `requested_ids`, or NaN if there is none."""
    index_of = {key: row for row, key in enumerate(predicted_ids)}
    padded = np.concatenate([predicted, np.full((1, *predicted.shape[1:]), np.nan)])
    return padded[[index_of.get(key, -1) for key in requested_ids]]


def _read_id_pairs(rows: Any, requested: Any, ids: Sequence[str]) -> list[tuple[Any, Any]]:
    try:
        return [*zip(read_columns(rows, ids), read_columns(requested, ids), strict=True)]
    except WalkfoldError:  # Checking the names first would slow the common path.
        shared = [name for name in ids if name in rows.columns and name in requested.columns]
        return [*zip(read_columns(rows, shared), read_columns(requested, shared), strict=True)]


def _get_id_type(ids: np.ndarray) -> str:
    return "number" if ids.dtype.kind in "biuf" else "date" if ids.dtype.kind == "M" else "text"
