"""The recipe of the G-Research LightGBM notebook that competitors copy, faults included."""

from pathlib import Path

import numpy as np
import optuna
import pandas as pd
from lightgbm import LGBMRegressor

WINDOWS = (15, 60, 240)
INPUTS = [f"{kind}{w}" for w in WINDOWS for kind in ("sma", "return")] + ["Asset_ID", "Weight"]
PUBLISHED = {"learning_rate": 0.01026, "max_depth": 4, "n_estimators": 1550}
TRIALS = 25


def read_table(folder: Path) -> pd.DataFrame:
    """Its training table: six features for each asset in turn, and 0 for whatever is missing."""
    csv = folder / "train.csv"
    rows = pd.read_csv(csv) if csv.exists() else pd.read_parquet(folder / "train.parquet")
    parts = []
    for asset in pd.read_csv(folder / "asset_details.csv").itertuples():
        own = rows[rows["Asset_ID"] == asset.Asset_ID].sort_values("timestamp")
        close, features = own["Close"], {"Weight": asset.Weight}
        for window in WINDOWS:
            features[f"sma{window}"] = close.rolling(window).mean() / close - 1
            features[f"return{window}"] = close / close.shift(window) - 1
        own = own[["timestamp", "Asset_ID", "Target"]].assign(**features)
        parts.append(own.assign(labelled=own["Target"].notna()).fillna(0))
    return pd.concat(parts)


def split_table(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    early = table["timestamp"] < table["timestamp"].quantile(0.8)
    return table[early], table[~early]


def fit_model(train: pd.DataFrame, params: dict, inputs: list[str] = INPUTS) -> LGBMRegressor:
    return LGBMRegressor(**params, verbosity=-1).fit(train[inputs], train["Target"])


def compute_pearson(
    predicted: np.ndarray, actual: np.ndarray, weight: np.ndarray | None = None
) -> float:
    covariance = np.cov(predicted, actual, aweights=weight)
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])


def tune_model(table: pd.DataFrame, inputs: list[str] = INPUTS) -> optuna.Study:
    train, test = split_table(table)

    def score(trial: optuna.Trial) -> float:
        params = {
            "learning_rate": trial.suggest_float("learning_rate", 0.01, 0.2, log=True),
            "max_depth": trial.suggest_int("max_depth", 4, 10),
            "n_estimators": trial.suggest_int("n_estimators", 200, 2000, step=50),
            "boosting_type": trial.suggest_categorical("boosting_type", ["goss", "gbdt"]),
        }
        predicted = fit_model(train, params, inputs).predict(test[inputs])
        return compute_pearson(predicted, test["Target"], test["Weight"])

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=20, seed=0)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(score, n_trials=TRIALS)
    return study
