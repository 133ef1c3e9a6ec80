"""A share's return over the next 22 days in 2, 4 and 6 classes, from an LSTM over the last 365.

    python examples/return_classes.py B3SA3.csv

The data is the daily history of B3SA3.SA on Yahoo Finance, with `Date` and a `Close` that is
adjusted for splits and dividends. With the yfinance package:
yfinance.download("B3SA3.SA", period="max", multi_level_index=False).to_csv("B3SA3.csv")
"""

from datetime import date
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import typer
from sklearn.metrics import accuracy_score, balanced_accuracy_score, log_loss

import walkfold
from walkfold import col
from walkfold.report import confusion_matrix

HORIZON = 22
TEST_FROM = date(2022, 1, 1)
EDGES = ([0], [-0.05, 0, 0.05], [-0.15, -0.05, 0, 0.05, 0.15])


def classify_returns(days: pl.DataFrame, edges: list[float], params: dict, seed: int) -> tuple:
    """The scores on the test days, and the forecasts for them."""
    with TemporaryDirectory() as folder:
        run = walkfold.run(
            days,
            folder,
            time="Date",
            features={"return": col("Close").log().diff(1)},
            target={"formula": "forward_return", "horizon": HORIZON, "bins": edges},
            training={"start": days["Date"][params["window"]]},
            split={"folds": 1, "holdout": TEST_FROM},
            models={"lstm": {"params": params}},
            trials=0,
            seed=seed,
        )
        return run.metrics["holdout"], run.predictions().filter(part="holdout").drop_nulls("target")


def compute_class_priors(days: pl.DataFrame, edges: list[float], window: int) -> np.ndarray:
    """The baseline's forecast: how often each class occurred in training."""
    returns = days.filter(pl.col("Date") < TEST_FROM)["Close"][window:].pct_change(HORIZON)
    classes = np.searchsorted(edges, returns.drop_nulls(), side="right")
    return np.bincount(classes, minlength=len(edges) + 1) / len(classes)


def score_probabilities(actual: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    likeliest = probabilities.argmax(axis=1)
    return {
        "accuracy": accuracy_score(actual, likeliest),
        "balanced accuracy": balanced_accuracy_score(actual, likeliest),
        "log loss": log_loss(actual, probabilities, labels=range(probabilities.shape[1])),
    }


def format_class_names(edges: list[float]) -> list[str]:
    between = (f"{low:.0%} to {high:.0%}" for low, high in pairwise(edges))
    return [f"< {edges[0]:.0%}", *between, f"≥ {edges[-1]:.0%}"]


def main(
    data: Path,
    window: int = 365,
    units: int = 32,
    epochs: int = 100,
    seed: int = 0,
    out: Path = Path("plots"),
) -> dict[int, dict[str, dict[str, float]]]:
    days = pl.read_csv(data, try_parse_dates=True)
    params = {"window": window, "units": units, "epochs": epochs, "dropout": 0.2, "batch_size": 32}
    out.mkdir(parents=True, exist_ok=True)
    scores = {}
    for edges in EDGES:
        holdout, forecasts = classify_returns(days, edges, params, seed)
        actual, predicted = forecasts["target"].to_numpy(), forecasts["prediction"].to_numpy()
        baseline = np.broadcast_to(compute_class_priors(days, edges, window), predicted.shape)
        classes = len(edges) + 1
        scores[classes] = {
            "LSTM": score_probabilities(actual, predicted),
            "majority": score_probabilities(actual, baseline),
        }
        for name, found in scores[classes].items():
            print(
                f"{classes} classes, {name:<8}",
                *(f"{k} {v:.4f}" for k, v in found.items()),
                sep="  ",
            )
        # The interval resamples long blocks of days, since neighbouring labels overlap.
        low, high = np.array(holdout["baseline"]["interval"], float)
        verdict = "beats" if low > 0 else "does not beat"
        print(f"The LSTM {verdict} the baseline: it saves {low:+.4f} to {high:+.4f} of log loss.")
        chart = confusion_matrix(actual, predicted, format_class_names(edges))
        chart.savefig(out / f"return_classes_{classes}.png")
    return scores


if __name__ == "__main__":
    typer.run(main)
