"""Hyperparameter search on the tuning folds. It never reads the holdout."""

from walkfold.tuning.tune import tune_models
