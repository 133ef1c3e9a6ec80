"""Chooses the covariates that Chronos reads, since each costs as much as the target."""

import numpy as np

from walkfold.forecasting.panel import ForecastPanel

SAMPLE_SERIES_COUNT, SAMPLE_STEP_COUNT = 200, 2048


def select_covariates(panel: ForecastPanel, count: int) -> list[str]:
    """Return up to `count` covariates that vary within a series: known ones, then past-only
    ones, each in order of their correlation with the target."""
    end = panel.latest_observed_steps[-1] + 1
    stride = max(1, panel.series_count // SAMPLE_SERIES_COUNT)
    cells = np.s_[max(0, end - SAMPLE_STEP_COUNT) : end, ::stride]
    target, scores = _standardize_columns(panel.target[cells]), {}
    is_observed = ~np.isnan(panel.target[cells])
    for name, covariate in panel.covariates.items():
        if covariate.role == "static" or not count:
            continue
        values = np.broadcast_to(covariate.values, panel.target.shape)[cells]
        if covariate.categories:  # Each category is replaced by its mean target.
            codes = np.nan_to_num(values, nan=len(covariate.categories)).astype(np.int64)
            sums = np.bincount(codes.ravel(), target.ravel())
            counts = np.bincount(codes.ravel(), is_observed.ravel())
            values = (sums / np.maximum(counts, 1))[codes].astype(np.float32)
        values = _standardize_columns(np.where(is_observed, values, np.nan))
        if values.any():
            scores[name] = (covariate.role == "past", -np.abs((values * target).sum(axis=0)).sum())
    return sorted(scores, key=scores.__getitem__)[:count]


def _standardize_columns(grid: np.ndarray) -> np.ndarray:
    """Missing values and constant columns become 0."""
    masked = np.ma.masked_invalid(grid.astype(np.float64))
    return ((masked - masked.mean(axis=0)) / masked.std(axis=0)).filled(0)
