"""Evaluation of a run: scores with confidence intervals, baselines, diagnostics and leaks."""

from walkfold.evaluation.scores import evaluate_predictions
