"""Properties of a metric that decide which baselines and post-processing steps suit it."""

import numpy as np

from walkfold.metrics import Metric, Scored


def is_position_metric(metric: Metric) -> bool:
    """Return whether predictions are bounded positions, whose returns are scored over time."""
    is_bounded = metric.bounds is not None and bool(np.isfinite(metric.bounds).all())
    return is_bounded and metric.higher_is_better and not (metric.pooled or metric.for_classes)


def is_scale_free_metric(metric: Metric, rows: Scored) -> bool:
    """Return whether an increasing linear map of the predictions leaves the score unchanged."""
    if metric.for_classes or metric.bounds or not metric.higher_is_better or not len(rows):
        return False
    probe = np.random.default_rng(0).normal(rows.target.mean(), rows.target.std(), len(rows))
    scores = [metric(rows.replace_prediction(each)) for each in (probe, 2 * probe + probe.std())]
    return bool(np.isclose(scores[0], scores[1], rtol=1e-9, atol=0))
