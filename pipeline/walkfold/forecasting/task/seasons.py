"""Season lengths, from the frequency or from the target's autocorrelation."""

import numpy as np

from walkfold.forecasting.task.time_grid import SECONDS_PER_DAY, get_period_length
from walkfold_features.frames.temporal import BUSINESS_DAY

MAX_SAMPLED_SERIES = 200
MAX_SEASON_LENGTH = 1_100
MIN_CYCLE_COUNT = 3
MIN_PROMINENCE = 0.15
MIN_LONG_SEASON_PROMINENCE = 0.01


def infer_season_lengths(frequency: str | int, target: np.ndarray) -> tuple[int, ...]:
    if isinstance(frequency, int):
        return detect_season_lengths(target)
    if frequency == BUSINESS_DAY:
        return (5, 260)
    step_days = get_period_length(frequency) / SECONDS_PER_DAY
    cycle_days = (1, 7) if step_days < 1 else (7, 364)
    return tuple(length for days in cycle_days if (length := round(days / step_days)) > 1)


def detect_season_lengths(target: np.ndarray) -> tuple[int, ...]:
    """Return the first prominent autocorrelation peak, and a multiple that stands out from it."""
    from scipy.signal import find_peaks

    autocorrelation = _compute_autocorrelation(target)
    peaks, properties = find_peaks(autocorrelation, prominence=MIN_PROMINENCE)
    if not len(peaks):
        return ()
    prominences = properties["prominences"]
    length = int(peaks[prominences >= prominences.max() / 2][0])
    multiples, properties = find_peaks(
        autocorrelation[::length], prominence=MIN_LONG_SEASON_PROMINENCE
    )
    return (length, length * int(multiples[0])) if len(multiples) else (length,)


def _compute_autocorrelation(target: np.ndarray) -> np.ndarray:
    """Return the mean autocorrelation of linearly detrended series, by lag."""
    observed_counts = np.count_nonzero(~np.isnan(target), axis=0)
    lag_count = min(int(np.median(observed_counts)) // MIN_CYCLE_COUNT, MAX_SEASON_LENGTH) + 2
    products, pair_counts = np.zeros(lag_count), np.zeros(lag_count)

    def sum_lagged_products(values: np.ndarray) -> np.ndarray:
        size = len(values) + lag_count
        return np.fft.irfft(np.abs(np.fft.rfft(values, size)) ** 2, size)[:lag_count]

    for series in target.T[:: target.shape[1] // MAX_SAMPLED_SERIES + 1]:
        is_observed = ~np.isnan(series)
        steps, values = np.flatnonzero(is_observed), series[is_observed].astype(np.float64)
        if len(steps) > 2 and np.ptp(np.diff(values)):
            residuals = np.zeros(len(series))
            residuals[steps] = values - np.polynomial.Polynomial.fit(steps, values, 1)(steps)
            products += sum_lagged_products(residuals / residuals[steps].std())
            pair_counts += sum_lagged_products(is_observed.astype(np.float64))
    return products / np.maximum(pair_counts, 1)
