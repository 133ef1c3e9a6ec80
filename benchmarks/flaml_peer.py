"""FLAML's LightGBM search, run by `benchmarks.competitions` in the peers' environment.

Usage: python -m benchmarks.flaml_peer DIRECTORY METRIC SECONDS

It optimizes the competition's metric on the last fifth of the training rows, then refits on all.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
from flaml import AutoML

from benchmarks.competitions_scores import METRICS, Metric

UNDEFINED_LOSS = 1e6


def search_model(
    features: np.ndarray, rows: pl.DataFrame, metric: Metric, time_budget: float
) -> AutoML:
    def compute_loss(valid_features, valid_target, estimator, *_, **__) -> tuple[float, dict]:
        valid = rows.tail(len(valid_target))
        np.testing.assert_array_equal(valid_target, valid["target"])
        prediction = metric.from_regression(estimator.predict(valid_features))
        score = float(metric.compute_scores(valid.with_columns(prediction=prediction)))
        return (-score if np.isfinite(score) else UNDEFINED_LOSS), {}

    automl = AutoML()
    automl.fit(
        features,
        rows["target"].to_numpy(),
        sample_weight=rows["weight"].to_numpy(),
        task="regression",
        metric=compute_loss,
        estimator_list=["lgbm"],
        custom_hp={"lgbm": {"objective": {"domain": metric.objective}}},
        eval_method="holdout",
        split_type="time",
        split_ratio=0.2,
        time_budget=time_budget,
        retrain_full=True,
        seed=0,
        verbose=0,
    )
    return automl


if __name__ == "__main__":
    directory, metric = Path(sys.argv[1]), METRICS[sys.argv[2]]
    rows = pl.read_parquet(directory / "train.parquet")
    automl = search_model(np.load(directory / "train.npy"), rows, metric, float(sys.argv[3]))
    prediction = automl.predict(np.load(directory / "test.npy"))
    np.save(directory / "prediction.npy", metric.from_regression(prediction))
