"""Metrics and bootstrap confidence intervals. Importing a metric's module registers it."""

from walkfold.metrics import classification, forecasting, regression, sharpe
from walkfold.metrics.base import METRICS, Metric, Scored, metric
