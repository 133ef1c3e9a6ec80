"""Standard errors and confidence intervals of scores, by block bootstrap over time."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from walkfold.metrics.base import Metric, Scored, average_block_scores

MAX_BLOCKS = 40
HORIZONS_PER_BLOCK = 10  # Targets overlap at block ends, so short blocks narrow the interval.
TARGET_MIN_BLOCKS, MIN_HORIZONS_PER_BLOCK = 5, 4  # Blocks are shortened this far to get that many.
MIN_BLOCKS = 3
RESAMPLE_COUNT = 400
ROW_RESAMPLE_COUNT = 100
MIN_DRAWS_PER_STRATUM = 20
SCORE_TOLERANCE, PREDICTION_TOLERANCE = 1e-7, 1e-12
"""Relative differences up to these are rounding errors."""


@dataclass(frozen=True)
class Estimate:
    value: float
    standard_error: float
    interval: tuple[float, float]
    """The 95% confidence interval, or NaN if the rows span too few horizons."""


@dataclass(frozen=True)
class _Stratum:
    """The resamples of one validation block."""

    bounds: np.ndarray
    """The first row of each resampled segment, followed by the row count."""
    draws: np.ndarray
    """Segment indices [resamples, segments]."""
    order: np.ndarray
    """The resample that each draw of the mean score uses."""


class Bootstrap:
    """Fixed resamples of time blocks, so that all predictions for the same rows are paired.

    A block holds all assets and spans many horizons, since its rows are correlated. Resampling is
    stratified by validation block. If those are too short to divide, their scores are resampled
    instead.
    """

    def __init__(self, metric: Metric, rows: Scored, horizon_steps: int) -> None:
        steps = len(rows.step_starts)
        horizons = steps // max(1, horizon_steps)
        block_count = max(
            horizons // HORIZONS_PER_BLOCK,
            min(TARGET_MIN_BLOCKS, horizons // MIN_HORIZONS_PER_BLOCK),
        )
        self.metric = metric
        self.blocks = max(1, min(MAX_BLOCKS, block_count))
        self._draw_count = RESAMPLE_COUNT if metric.finish else ROW_RESAMPLE_COUNT
        self._strata: list[_Stratum] = []
        rng, strata = np.random.default_rng(0), rows.split_blocks()
        if 2 * len(strata) > self.blocks + 1:
            group_count = min(self.blocks, len(strata))
            self._group = np.arange(len(strata)) * group_count // len(strata)
            self._group_draws = rng.integers(group_count, size=(self._draw_count, group_count))
            self._degrees_of_freedom = group_count - 1
            return
        # Strata are independent, so recombining fewer resamples of each keeps the total cost.
        resample_count = max(MIN_DRAWS_PER_STRATUM, self._draw_count // len(strata))
        for stratum in strata:
            step_count = len(stratum.step_starts)
            count = max(min(2, self.blocks), round(self.blocks * step_count / max(1, steps)))
            bounds = stratum.step_bounds[np.arange(count + 1) * step_count // count]
            draws = rng.integers(count, size=(resample_count, count))
            order = np.arange(self._draw_count) % resample_count
            order = rng.permutation(order) if self._strata else order
            self._strata.append(_Stratum(bounds, draws, order))
        self._degrees_of_freedom = sum(stratum.draws.shape[1] - 1 for stratum in self._strata)

    def score_resamples(self, rows: Scored) -> np.ndarray:
        """Return the score of each resample."""
        blocks = rows.split_blocks()
        block_scores = self.metric.score_blocks(blocks)
        if np.isnan(block_scores).all():
            return np.full(self._draw_count, np.nan)
        if not self._strata:
            copies = (self._group_draws[:, :, None] == self._group).sum(axis=1)
            copies = copies * ~np.isnan(block_scores)
            with np.errstate(invalid="ignore"):
                scores = copies @ np.nan_to_num(block_scores) / copies.sum(axis=1)
            mean = float(average_block_scores(block_scores))
            return _correct_variance(scores, mean, self._group_draws.shape[1])
        resampled = np.array([*map(self._score_stratum, self._strata, blocks, block_scores)])
        is_undefined = ~np.isfinite(resampled)
        means = average_block_scores(np.where(is_undefined, block_scores[:, None], resampled))
        return np.where(is_undefined.all(axis=0), np.nan, means)

    def estimate_score(self, rows: Scored) -> Estimate:
        return self._build_estimate(self.metric(rows), self.score_resamples(rows))

    def estimate_gain(self, rows: Scored, over: Scored) -> Estimate:
        """Estimate the improvement of `rows` on `over`: positive is better, for any metric."""
        max_difference = np.abs(rows.prediction - over.prediction).max(initial=0)
        if max_difference <= PREDICTION_TOLERANCE * np.abs(rows.prediction).max(initial=0):
            over = rows
        sign = 1 if self.metric.higher_is_better else -1
        difference = float(_subtract_scores(self.metric(rows), self.metric(over)))
        scores = _subtract_scores(self.score_resamples(rows), self.score_resamples(over))
        return self._build_estimate(sign * difference + 0.0, scores)

    def _score_stratum(self, stratum: _Stratum, rows: Scored, score: float) -> np.ndarray:
        if self.metric.finish is None:
            resamples = (self._select_blocks(rows, stratum.bounds, draw) for draw in stratum.draws)
            scores = [*map(self.metric, resamples)]
        else:
            with np.errstate(all="ignore"):
                sums = self.metric.compute_sums(rows, stratum.bounds)
                scores = [self.metric.finish(sums[draw].sum(axis=0)) for draw in stratum.draws]
        return _correct_variance(np.array(scores), score, stratum.draws.shape[1])[stratum.order]

    @staticmethod
    def _select_blocks(rows: Scored, bounds: np.ndarray, draw: np.ndarray) -> Scored:
        """Shift repeated blocks past the last time, so that grouping by time keeps them apart."""
        copies = np.repeat(np.bincount(draw, minlength=len(draw)), np.diff(bounds))
        repeats = [np.flatnonzero(copies > repeat) for repeat in range(copies.max())]
        resample, times = rows[np.concatenate(repeats)], rows.time[rows.step_starts]
        span = times[-1] + times[min(1, len(times) - 1)] - 2 * times[0]
        shifted = [rows.time[indices] + repeat * span for repeat, indices in enumerate(repeats)]
        return replace(resample, time=np.concatenate(shifted))

    def _build_estimate(self, value: float, scores: np.ndarray) -> Estimate:
        scores = scores[np.isfinite(scores)]
        if self.blocks < MIN_BLOCKS or len(scores) < self._draw_count / 2:
            return Estimate(value, np.nan, (np.nan, np.nan))
        # Percentiles of the draws would be too narrow with so few blocks; Student's t is not.
        error = float(scores.std())
        half_width = float(stdtrit(self._degrees_of_freedom, 0.975)) * error
        return Estimate(value, error, (value - half_width, value + half_width))


def _correct_variance(scores: np.ndarray, score: float, segment_count: int) -> np.ndarray:
    """Apply Bessel's correction: resampling n segments underestimates variance by (n - 1) / n."""
    return score + (scores - score) * np.sqrt(segment_count / max(1, segment_count - 1))


def _subtract_scores(first: np.ndarray | float, second: np.ndarray | float) -> np.ndarray:
    """Return `first - second`, with rounding errors replaced by exactly 0."""
    is_tie = np.isclose(first, second, rtol=SCORE_TOLERANCE, atol=0)
    return np.where(is_tie, 0.0, np.subtract(first, second))
