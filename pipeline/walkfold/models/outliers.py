"""Clips isolated extreme labels, such as typos and sentinel values, but not skewed tails."""

import numpy as np

MAX_OUTLIER_FRACTION = 0.02
MIN_GAP_RATIO = 10
"""k outliers deviate from the median at least k times this much more than every other value."""
MIN_ROW_COUNT = 20


def clip_outliers(values: np.ndarray, asset: np.ndarray) -> np.ndarray:
    """Return `values` with outliers clipped to the range of the others, or `values` itself.

    Outliers lie beyond a wide gap in the sorted deviations, which a heavy tail does not have. A
    series that lies mostly beyond the gap is only larger than the others. NaNs are kept.
    """
    labeled = values[~np.isnan(values)]
    if len(labeled) < MIN_ROW_COUNT:
        return values
    median = np.median(labeled[:: 1 + len(labeled) // 10_000])
    tail_size = 2 + int(MAX_OUTLIER_FRACTION * len(labeled))
    tail = np.sort(np.partition(np.abs(labeled - median), -tail_size)[-tail_size:])
    outlier_counts = np.arange(tail_size - 1, 0, -1)
    is_gap = (tail[:-1] > 0) & (tail[1:] > MIN_GAP_RATIO * outlier_counts * tail[:-1])
    for max_deviation in tail[:-1][is_gap]:
        is_outlier = np.abs(values - median) > max_deviation
        row_counts = np.bincount(asset + 1, ~np.isnan(values))
        is_large_series = np.bincount(asset + 1, is_outlier) > np.maximum(1, row_counts / 2)
        if not is_large_series.any():
            inliers = values[~is_outlier]
            return values.clip(np.nanmin(inliers), np.nanmax(inliers))
    return values
