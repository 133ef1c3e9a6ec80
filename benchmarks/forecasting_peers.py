"""The forecasting peers, run by `benchmarks.forecasting` in the peers' environment.

Usage: python -m benchmarks.forecasting_peers TASK PEER OUTPUT_FILE [SECONDS]
"""

import sys
import warnings

import lightgbm
import numpy as np
import optuna
import pandas as pd
from mlforecast import MLForecast
from mlforecast.auto import AutoLightGBM, AutoMLForecast
from mlforecast.lag_transforms import RollingMean
from mlforecast.target_transforms import Differences, LocalStandardScaler

from benchmarks.forecasting_scores import UNWEIGHTED_ERRORS, compute_mae
from benchmarks.forecasting_tasks import TASKS, Grid, Task

LAGS_BY_SEASON = {
    24: [1, 2, 3, *range(24, 169, 24)],
    7: [1, 2, 3, 7, 14, 21, 28, 364],
    52: [1, 2, 3, 4, 13, 26, 51, 52, 53],
}
WINDOWS_BY_SEASON = {24: (24, 168), 7: (7, 28, 91), 52: (4, 13, 52)}
LIGHTGBM_PARAMS = {"n_estimators": 300, "learning_rate": 0.05, "num_leaves": 63}
RELATIVE_METRICS = ("rmsle", "rmspe", "smape")
CHRONOS_MODEL = "amazon/chronos-2"


def build_frames(grid: Grid, min_length: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and future rows.

    mlforecast needs consecutive rows without missing targets, so absent ones are filled and get a
    weight of 0. Every series has at least `min_length` training rows.
    """
    is_observed = np.isfinite(grid.history)
    series_count, length = is_observed.shape
    is_kept = np.maximum.accumulate(is_observed, axis=1) | (
        np.arange(length) >= length - min_length
    )
    filled = pd.DataFrame(grid.history.T).interpolate(limit_area="inside").fillna(0).to_numpy().T

    def select_rows(series: np.ndarray, step: np.ndarray) -> pd.DataFrame:
        shape = (series_count, length + grid.horizon)
        covariates = {
            name: np.broadcast_to(values.astype(np.float32), shape)[series, step]
            for name, values in (grid.known | grid.calendar).items()
        }
        return pd.DataFrame({"unique_id": series, "ds": step, **covariates})

    series, step = np.nonzero(is_kept)
    train = select_rows(series, step).assign(
        y=filled[is_kept],
        weight=is_observed[is_kept].astype(np.float32),
        **{name: codes[series] for name, codes in grid.static.items()},
    )
    series, step = np.indices((series_count, grid.horizon)).reshape(2, -1)
    return train, select_rows(series, length + step)


def reshape_forecast(rows: pd.DataFrame) -> np.ndarray:
    return rows.pivot(index="unique_id", columns="ds", values="model").to_numpy()


def predict_mlforecast(task: Task) -> np.ndarray:
    grid, season = task.grid, task.seasons[0]
    train, future = build_frames(grid, 2 * season)
    if is_logarithmic := task.metric in RELATIVE_METRICS:
        train["y"] = np.log1p(train["y"])
    objective = "tweedie" if task.metric in ("wrmsse", "wape_bias") else "l2"
    model = lightgbm.LGBMRegressor(objective=objective, verbosity=-1, n_jobs=-1, **LIGHTGBM_PARAMS)
    # Series of very different scales share one model only after differencing and scaling.
    transforms = [Differences([season]), LocalStandardScaler()] if task.metric == "mase" else None
    forecaster = MLForecast(
        {"model": model},
        freq=1,
        lags=LAGS_BY_SEASON[season],
        lag_transforms={
            1: [RollingMean(size, min_samples=1) for size in WINDOWS_BY_SEASON[season]]
        },
        target_transforms=transforms,
        num_threads=-1,
    )
    forecaster.fit(train, static_features=list(grid.static), dropna=False, weight_col="weight")
    forecast = reshape_forecast(forecaster.predict(grid.horizon, X_df=future))
    return np.expm1(forecast) if is_logarithmic else forecast


def predict_auto_mlforecast(task: Task, time_budget: float) -> np.ndarray:
    grid, season = task.grid, task.seasons[0]
    train, future = build_frames(grid, grid.horizon + 4 * season)
    compute_error = UNWEIGHTED_ERRORS.get(task.metric, compute_mae)
    if task.metric == "mase":
        compute_error = UNWEIGHTED_ERRORS["smape"]

    def compute_loss(rows: pd.DataFrame, **_: object) -> float:
        rows = rows[np.isfinite(grid.history[rows["unique_id"], rows["ds"]])]
        return compute_error(rows["y"].to_numpy(), rows["model"].clip(lower=0).to_numpy())

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    forecaster = AutoMLForecast(
        {"model": AutoLightGBM()},
        freq=1,
        season_length=season,
        fit_config=lambda _: {"static_features": list(grid.static), "dropna": False},
        num_threads=-1,
    )
    forecaster.fit(
        train,
        n_windows=1,
        h=grid.horizon,
        num_samples=sys.maxsize,
        loss=compute_loss,
        optimize_kwargs={"timeout": time_budget},
        weight_col="weight",
    )
    return reshape_forecast(forecaster.predict(grid.horizon, X_df=future))


def predict_chronos(task: Task) -> np.ndarray:
    from chronos import Chronos2Pipeline

    grid, inputs = task.grid, []
    series_count, length = grid.history.shape
    known = {
        name: np.broadcast_to(values.astype(np.float32), (series_count, length + grid.horizon))
        for name, values in grid.known.items()
    }
    for series, history in enumerate(grid.history):
        start = np.isfinite(history).argmax()
        inputs.append(
            {
                "target": history[start:],
                "past_covariates": {
                    name: each[series, start:length] for name, each in known.items()
                },
                "future_covariates": {name: each[series, length:] for name, each in known.items()},
            }
        )
    pipeline = Chronos2Pipeline.from_pretrained(CHRONOS_MODEL, device_map="auto")
    quantiles, _ = pipeline.predict_quantiles(inputs, grid.horizon, quantile_levels=[0.5])
    forecast = np.stack([each[0, :, 0].numpy() for each in quantiles])
    return np.where(np.isfinite(grid.history).any(axis=1, keepdims=True), forecast, 0)


PEERS = {
    "mlforecast": predict_mlforecast,
    "auto": predict_auto_mlforecast,
    "chronos": predict_chronos,
}

if __name__ == "__main__":
    task_name, peer, output_file, *time_budget = sys.argv[1:]
    warnings.filterwarnings("ignore", "Found null values")
    task = TASKS[task_name]
    forecast = PEERS[peer](task, *map(float, time_budget))
    np.save(output_file, forecast[task.grid.test_series, task.grid.test_step].clip(0))
