"""People in hospital with COVID-19, 14 days ahead, from an echo state network.

    python examples/hospital.py dfCovid.csv

The data is Santé publique France's daily counts for Aquitaine, from the R package reservoirnet:
Rscript -e 'data(dfCovid, package = "reservoirnet"); write.csv(dfCovid, "dfCovid.csv")'
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import typer
from matplotlib.figure import Figure

import walkfold
from walkfold import Range, col
from walkfold.report import marginal_plot, pairwise_plot

HORIZON = 14
POSITIVE, TESTED = (col(name).rolling_mean(7, min_samples=1) for name in ("Positive", "Tested"))
# Each wave outgrows the last, so levels leave the range seen in training and growth rates do not.
FEATURES = {
    "hosp": col("hosp"),
    "hosp growth": col("hosp").log().diff(7),
    "positive growth": POSITIVE.log().diff(7),
    "positivity growth": (POSITIVE / TESTED).log().diff(7),
}
SETTINGS = {
    "time": "date",
    "time_unit": "d",
    "features": FEATURES,
    "target": {"formula": "future_value", "of": "hosp", "horizon": HORIZON},
    "metric": "mse",
    # Learn the relative change, so that a readout which has learnt nothing stays near persistence.
    "training": {"relative_to": "hosp", "scale_by": "hosp"},
    "split": {
        "method": "accumulate_forward",
        "dates": ["2021-01-01", "2021-06-01"],
        "holdout": "2022-01-01",
    },
}
# No stage lists the ridge penalty: every trial tries a dozen on the same reservoir states.
STAGES = (
    {
        "spectral_radius": Range(1e-5, 100.0, log=True),
        "input_scaling": Range(1e-5, 100.0, log=True),
    },
    {"leak_rate": Range(1e-3, 1.0, log=True)},
)


def run_search(days: pl.DataFrame, fixed: dict, space: dict, trials: int, seed: int) -> tuple:
    """A run's metrics, and its forecasts beside the data of the day that each was made on."""
    with TemporaryDirectory() as folder:
        run = walkfold.run(
            days,
            folder,
            **SETTINGS,
            models={"esn": {"params": fixed, "space": space}},
            search={"sampler": "random", "trials": trials, "replicates": 2, "prune": False},
            ensemble={"seeds": 2},
            seed=seed,
        )
        forecasts = run.predictions().drop_nulls("target")
    return run.metrics, days.join(forecasts, on="date")


def compute_errors(forecasts: pl.DataFrame) -> dict[str, float]:
    squared = (pl.col("prediction", "hosp") - pl.col("target")) ** 2
    return dict(
        zip(("network", "persistence"), forecasts.select(squared.mean()).row(0), strict=True)
    )


def plot_forecasts(forecasts: pl.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    dates = forecasts["date"].dt.offset_by(f"{HORIZON}d")
    axes.plot(dates, forecasts["target"], color="black", label="observed")
    axes.plot(dates, forecasts["hosp"], color="silver", label="persistence")
    axes.plot(dates, forecasts["prediction"], label="echo state network")
    axes.set(title=f"People in hospital, as forecast {HORIZON} days before")
    axes.legend()
    return figure


def main(
    data: Path, trials: int = 30, units: int = 500, seed: int = 0, out: Path = Path("plots")
) -> dict[str, dict[str, float]]:
    days = pl.read_csv(data, try_parse_dates=True)
    out.mkdir(parents=True, exist_ok=True)
    fixed = {"units": units}
    for stage, space in enumerate(STAGES, 1):
        metrics, forecasts = run_search(days, fixed, space, trials, seed)
        best = metrics["members"][0]["params"]
        fixed |= {name: best[name] for name in space}
        print(f"Stage {stage}:", *(f"{name}={best[name]:.3g}" for name in (*space, "penalty")))
        tried = {"trials": metrics["trials"], "metric": "mse", "higher_is_better": False}
        marginal_plot(**tried).savefig(out / f"hospital_stage{stage}_marginals.png")
        if len(space) > 1:
            pairwise_plot(**tried).savefig(out / f"hospital_stage{stage}_pairs.png")

    test = forecasts.filter(part="holdout")
    plot_forecasts(test).savefig(out / "hospital_2022.png")
    scores = {"Folds": compute_errors(forecasts.filter(part="cv")), "2022": compute_errors(test)}
    for period, found in scores.items():
        print(f"{period}: MSE {found['network']:,.0f}, persistence {found['persistence']:,.0f}")
    return scores


if __name__ == "__main__":
    typer.run(main)
