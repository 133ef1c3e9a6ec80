"""The peers on the submission-loop competitions. Each returns test keys with `prediction`."""

from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import lightgbm
import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import reference
from benchmarks.competitions_scores import METRICS, TARGET
from benchmarks.competitions_tasks import CSI300_FILE, Task, read_csi300
from benchmarks.entries import run_peer
from benchmarks.features_peers import is_supported_by_polars, translate_to_polars
from walkfold import FEATURE_SETS
from walkfold.experiment import load_inputs
from walkfold.featurize import build_training_data

# From workflow_config_lightgbm_Alpha158.yaml and LGBModel in microsoft/qlib.
QLIB_PARAMS = {
    "objective": "mse",
    "colsample_bytree": 0.8879,
    "learning_rate": 0.2,
    "subsample": 0.8789,
    "lambda_l1": 205.6999,
    "lambda_l2": 580.9768,
    "max_depth": 8,
    "num_leaves": 210,
}
QLIB_MAX_ROUNDS, QLIB_EARLY_STOPPING_ROUNDS = 1000, 50
QLIB_VALIDATION_START = date(2015, 1, 1)
ALPHA158_WINDOWS = (5, 10, 20, 30, 60)
BATCH_COUNT = 8
STANDARDIZED_TARGET = ((TARGET - TARGET.mean()) / TARGET.std()).over("day")


def build_predictions(task: Task, prediction: np.ndarray | pl.Expr | float) -> pl.DataFrame:
    return task.rows.filter("is_test").select(*task.keys, prediction=prediction)


def predict_mean_rank(task: Task) -> pl.DataFrame:
    rank = (TARGET.rank() / (pl.len() + 1)).over("day")
    training_rank = pl.when("is_train").then(pl.col("rank"))
    rows = task.rows.with_columns(rank=rank).with_columns(
        prediction=training_rank.mean().over(task.asset_column).fill_null(0.5)
    )
    return rows.filter("is_test").select(*task.keys, "prediction")


def build_walkfold_features(task: Task) -> np.ndarray:
    """Return the features that walkfold's run has, for each of `task.rows`."""
    settings = {name: value for name, value in task.settings.items() if name != "until"}
    _, dataset, _, features = load_inputs(
        read_csi300() if task.source == CSI300_FILE else task.source, **settings
    )
    data = build_training_data(dataset, features)
    keys = {"step": data.timeline.times.searchsorted(data.panel.time)}
    if asset := task.asset_column:
        keys[asset] = pl.Series(data.assets).cast(task.rows[asset].dtype).gather(data.panel.asset)
    indices = task.rows.join(
        pl.DataFrame(keys).with_row_index(), on=list(keys), how="left", maintain_order="left"
    )["index"].to_numpy()
    np.testing.assert_allclose(data.panel.target[indices], task.rows["target"], rtol=1e-5)
    return data.panel.features[indices]


def predict_lightgbm(task: Task, target: pl.Expr = TARGET) -> pl.DataFrame:
    rows, features, metric = task.rows, build_walkfold_features(task), METRICS[task.metric]
    train = rows.filter("is_train").select(target, "weight").to_numpy()
    dataset = lightgbm.Dataset(features[rows["is_train"]], train[:, 0], weight=train[:, 1])
    booster = lightgbm.train({"objective": metric.objective, "verbosity": -1}, dataset)
    prediction = booster.predict(features[rows["is_test"]])
    return build_predictions(task, metric.from_regression(prediction))


def predict_flaml(task: Task, time_budget: float) -> pl.DataFrame:
    rows, features = task.rows, build_walkfold_features(task)
    with TemporaryDirectory() as name:
        directory = Path(name)
        rows.filter("is_train").write_parquet(directory / "train.parquet")
        np.save(directory / "train.npy", features[rows["is_train"]])
        np.save(directory / "test.npy", features[rows["is_test"]])
        run_peer("flaml_peer", directory, task.metric, time_budget)
        return build_predictions(task, np.load(directory / "prediction.npy"))


def predict_notebook(task: Task) -> pl.DataFrame:
    table = reference.read_table(task.source)
    is_train = table["timestamp"] <= task.settings["until"]
    model, test = reference.fit_model(table[is_train], reference.PUBLISHED), table[~is_train]
    prediction = model.predict(test[reference.INPUTS])
    return pl.from_pandas(test[task.keys].assign(prediction=prediction))


def compute_extreme_positions(bars: pl.DataFrame) -> dict[str, np.ndarray]:
    """Return Alpha158's 15 arg-max and arg-min features, for bars sorted by instrument."""
    row_number = bars.select(pl.int_range(pl.len()).over("instrument")).to_series().to_numpy()
    features = {}
    for window in ALPHA158_WINDOWS:
        high, low = (
            sliding_window_view(np.pad(bars[name].to_numpy(), (window - 1, 0)), window)
            for name in ("High", "Low")
        )
        scale = np.where(row_number >= window - 1, 1 / window, np.nan)
        features[f"IMAX{window}"] = (high.argmax(1) + 1) * scale
        features[f"IMIN{window}"] = (low.argmin(1) + 1) * scale
        features[f"IMXD{window}"] = features[f"IMAX{window}"] - features[f"IMIN{window}"]
    return features


def compute_alpha158(bars: pl.DataFrame) -> pl.DataFrame:
    """Return the labeled rows' keys and Alpha158, computed by polars and numpy."""
    expressions = FEATURE_SETS["alpha158"]()
    supported = {name: each for name, each in expressions.items() if is_supported_by_polars(each)}
    compute_features = translate_to_polars(supported, "date", "instrument")
    bars = bars.with_columns(
        pl.col(pl.Float32).cast(pl.Float64), batch=pl.col("instrument").hash() % BATCH_COUNT
    )
    return pl.concat(
        compute_features(batch)
        .with_columns(**compute_extreme_positions(batch))
        .select(*expressions)
        .cast(pl.Float32)
        .hstack(batch.select("date", "instrument"))
        .filter(batch["target"].is_finite())
        for batch in bars.partition_by("batch")
    )


def predict_qlib(task: Task) -> pl.DataFrame:
    features = compute_alpha158(read_csi300())
    names = features.drop(task.keys).columns
    rows = task.rows.with_columns(STANDARDIZED_TARGET).join(
        features, on=task.keys, how="left", maintain_order="left"
    )
    is_early = pl.col("date") < QLIB_VALIDATION_START
    train, valid = (
        lightgbm.Dataset(part.select(names).to_numpy(), part["target"].to_numpy())
        for part in (rows.filter(is_early), rows.filter(~is_early, "is_train"))
    )
    booster = lightgbm.train(
        QLIB_PARAMS | {"verbosity": -1},
        train,
        QLIB_MAX_ROUNDS,
        valid_sets=[valid],
        callbacks=[lightgbm.early_stopping(QLIB_EARLY_STOPPING_ROUNDS, verbose=False)],
    )
    return build_predictions(task, booster.predict(rows.filter("is_test").select(names).to_numpy()))
