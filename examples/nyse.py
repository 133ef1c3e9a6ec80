"""A day's log trading volume on the NYSE: three linear forecasts and two networks.

    python examples/nyse.py NYSE.csv

The data is that of chapter 10 of An Introduction to Statistical Learning (James et al.). The ISLP
package holds it as ISLP/data/NYSE.csv: https://pypi.org/project/ISLP/
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import typer
from matplotlib.figure import Figure

import walkfold
from walkfold import col

SERIES = ("DJ_return", "log_volume", "log_volatility")
LAGS = 5
WEEKDAYS = ("mon", "tues", "wed", "thur", "fri")

YESTERDAY = {name: col(f"last_{name}") for name in SERIES}
LAGGED = {f"{name}_{n + 1}": YESTERDAY[name].shift(n) for name in SERIES for n in range(LAGS)}
WEEKDAY = {day: col(day) for day in WEEKDAYS}

LEAST_SQUARES = {"penalty": 0, "winsor": 0}
NETWORK = {"optimizer": "rmsprop", "learning_rate": 0.001, "batch_size": 64, "winsor": 0}
# The book trains for a set number of epochs, so no rows are kept back for stopping.
RNN = NETWORK | {"window": LAGS, "units": 12, "dropout": 0.1, "epochs": 200, "validation_share": 0}
MLP = NETWORK | {"units": 32, "dropout": 0.5, "epochs": 20, "validation_share": 0}
FORECASTS = {
    "AR(5)": (LAGGED, "ridge", LEAST_SQUARES),
    "AR(5) + weekday": (LAGGED | WEEKDAY, "ridge", LEAST_SQUARES),
    "RNN": (YESTERDAY, "rnn", RNN),
    "Non-linear AR + weekday": (LAGGED | WEEKDAY, "mlp", MLP),
}


def read_days(path: Path) -> pl.DataFrame:
    """Each day with what is known on its morning."""
    return pl.read_csv(path, try_parse_dates=True).with_columns(
        pl.col(*SERIES).shift().name.prefix("last_"),
        **{day: (pl.col("day_of_week") == day).cast(float) for day in WEEKDAYS},
    )


def fit_and_predict(days: pl.DataFrame, features: dict, model: str, params: dict) -> tuple:
    """The scores on the test days, and the forecasts for them."""
    with TemporaryDirectory() as folder:
        run = walkfold.run(
            days,
            folder,
            time="date",
            features=features,
            target={"column": "log_volume", "horizon": 0},
            metric="r2",
            training={"start": days["date"][LAGS]},
            split={"folds": 1, "holdout": days.filter(train=False)["date"][0]},
            models={model: {"params": params}},
            trials=0,
        )
        return run.metrics["holdout"], run.predictions().filter(part="holdout")


def plot_predictions(
    dates: pl.Series, predicted: pl.DataFrame, name: str, scores: dict[str, float]
) -> Figure:
    figure = Figure(figsize=(12, 4), layout="constrained")
    series, bars = figure.subplots(1, 2, width_ratios=[3, 1])
    series.plot(dates, predicted["target"], color="silver", linewidth=0.6, label="observed")
    series.plot(dates, predicted["prediction"], linewidth=0.6, label=name)
    series.set(title="Log volume on the test days")
    series.legend()
    bars.bar_label(bars.barh(list(scores), list(scores.values())), fmt="%.4f", padding=3)
    bars.set(title="Test R²", xmargin=0.35)
    bars.invert_yaxis()
    return figure


def main(data: Path, epochs: int | None = None, out: Path = Path("plots")) -> dict[str, float]:
    days = read_days(data)
    scores, predictions = {}, {}
    for name, (features, model, params) in FORECASTS.items():
        shortened = {"epochs": epochs} if epochs and "epochs" in params else {}
        holdout, predictions[name] = fit_and_predict(days, features, model, params | shortened)
        scores["Straw man"] = holdout["baselines"]["last known label"]
        scores[name] = holdout["score"]
    for name, score in scores.items():
        print(f"{name:<24} R² {score:.4f}")
    best = max(predictions, key=scores.get)
    out.mkdir(parents=True, exist_ok=True)
    plot_predictions(days.filter(train=False)["date"], predictions[best], best, scores).savefig(
        out / "nyse.png"
    )
    return scores


if __name__ == "__main__":
    typer.run(main)
