"""H-Entropy Search on the Ackley function: two far-apart peaks, then the lowest and highest point.

    python examples/ackley.py

It needs no data.
"""

from pathlib import Path

import numpy as np
import optuna
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from walkfold.tuning.h_entropy import HEntropySampler, MinMax, TopK

RANDOM_POINTS = 10
SPACE = {name: optuna.distributions.FloatDistribution(-1, 1) for name in ("x", "y")}


def ackley(x, y):
    bowl = 20 * np.exp(-0.2 * np.sqrt((x**2 + y**2) / 2))
    ripples = np.exp((np.cos(2 * np.pi * x) + np.cos(2 * np.pi * y)) / 2)
    return 20 + np.e - bowl - ripples


def two_peaks(first: dict, second: dict) -> float:
    apart = sum(abs(first[name] - second[name]) for name in SPACE)
    return ackley(**first) + ackley(**second) + 10 * min(apart, 1)


def low_to_high(lowest: dict, highest: dict) -> float:
    return ackley(**highest) - ackley(**lowest)


# Each task's utility, its true worth and the best possible. The sampler measures distance as a
# share of the whole space, 4 across here, so 10 a unit up to 1 becomes 40 a share up to 0.25.
TASKS = {
    "Top 2": (TopK(k=2, weight=40, threshold=0.25), two_peaks, 19.3504),
    "Min-max": (MinMax(), low_to_high, 4.6752),
}


def run_search(sampler: HEntropySampler, queries: int) -> optuna.Study:
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for _ in range(RANDOM_POINTS + queries):
        trial = study.ask(SPACE)
        study.tell(trial, ackley(**trial.params))
    return study


def plot_search(axes: Axes, tried: list[dict], action: list[dict], following: dict) -> None:
    x, y = np.meshgrid(*[np.linspace(-1, 1, 200)] * 2)
    axes.figure.colorbar(axes.contourf(x, y, ackley(x, y), levels=20, cmap="viridis"))
    for label, points, marker, colour, size in (
        ("data", tried, "o", "white", 25),
        ("chosen action", action, "*", "red", 280),
        ("next query", [following], "X", "orange", 120),
    ):
        where = ([point[name] for point in points] for name in SPACE)
        axes.scatter(*where, size, colour, marker=marker, ec="black", label=label, clip_on=False)
    axes.set(xlabel="x", ylabel="y", aspect="equal")


def main(queries: int = 30, seed: int = 0, out: Path = Path("plots")) -> dict[str, float]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    figure = Figure(figsize=(11, 5), layout="constrained")
    reached = {}
    for axes, (name, (utility, worth, best)) in zip(
        figure.subplots(1, 2), TASKS.items(), strict=True
    ):
        sampler = HEntropySampler(utility, seed, RANDOM_POINTS)
        study = run_search(sampler, queries)
        action = sampler.bayes_action(study)
        reached[name] = worth(*action)
        tried = [trial.params for trial in study.trials]
        plot_search(axes, tried, action, following=study.ask(SPACE).params)
        axes.set_title(f"{name}: utility {reached[name]:.3f} of {best:.3f}", pad=12)
        print(axes.get_title())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "ackley.png")
    return reached


if __name__ == "__main__":
    typer.run(main)
