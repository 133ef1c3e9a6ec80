"""H-Entropy Search: its time against BoTorch's, its decisions, and its blend against TPE's."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import optuna
from examples.ackley import SPACE, TASKS, ackley, run_search

import walkfold
from benchmarks.harness import Figure, race, show
from walkfold.demo import generate
from walkfold.tuning.h_entropy import HEntropySampler

QUERIES = 30
SEEDS = range(100, 120)
# The settings of BoTorch's tutorial.
FANTASIES, RESTARTS, STEPS, RATE = 64, 128, 1000, 0.05
TIMED_STEPS = 5
MARKETS, TRIALS, BLENDED = 8, 25, 3


def measure() -> Iterator[Figure]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    yield from measure_speed()
    yield from measure_quality()
    yield from measure_blend()


def measure_speed() -> Iterator[Figure]:
    """Ours is a whole query with the fit of its process; BoTorch's is its ascent alone."""
    for name, (utility, _, _) in TASKS.items():
        study = run_search(HEntropySampler(utility, seed=0), queries=0)

        def query(study: optuna.Study = study) -> object:
            return study.sampler.sample_relative(study, study.trials[-1], SPACE)

        seconds = race({"ours": query, "step": build_botorch_step(name, study)}, TIMED_STEPS)
        yield Figure(
            f"One H-Entropy query, {name.lower()} on Ackley",
            seconds["ours"],
            f"botorch_community, {STEPS:,} times the fastest of {TIMED_STEPS} Adam steps",
            seconds["step"] * STEPS,
            target="20x",
        )


def build_botorch_step(task: str, study: optuna.Study) -> Callable[[], None]:
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch_community.acquisition import hentropy_search as peer
    from gpytorch.mlls import ExactMarginalLogLikelihood

    points = torch.tensor([list(trial.params.values()) for trial in study.trials], dtype=float)
    process = SingleTaskGP((points + 1) / 2, torch.tensor(ackley(*points.numpy().T))[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(process.likelihood, process))
    process.requires_grad_(False)
    loss = {
        "Top 2": (peer.qLossFunctionTopK, {"dist_weight": 20, "dist_threshold": 0.5}),
        "Min-max": (peer.qLossFunctionMinMax, {}),
    }[task]
    gain = peer.qHEntropySearch(process, *loss, FANTASIES, FANTASIES)
    queries = torch.randn(RESTARTS, 1, 2, dtype=float, requires_grad=True)
    actions = torch.randn(RESTARTS, FANTASIES, 2, 2, dtype=float, requires_grad=True)
    adam = torch.optim.Adam([queries, actions], lr=RATE)

    def step() -> None:
        adam.zero_grad()
        (-gain(queries.sigmoid(), actions.sigmoid()).sum()).backward()
        adam.step()

    return step


def measure_quality() -> Iterator[Figure]:
    for name, (utility, worth, best) in TASKS.items():
        samplers = [HEntropySampler(utility, seed) for seed in SEEDS]
        shares = np.array([worth(*s.bayes_action(run_search(s, QUERIES))) / best for s in samplers])
        work = f"{name} on Ackley after 10 random points and {QUERIES} queries"
        near = int((shares >= 0.98).sum())
        yield Figure(f"{work}: within 2% of the best", near, unit=f"of {len(SEEDS)}", target="most")
        yield Figure(f"{work}: median share of the best", 100 * np.median(shares), unit="%")


def measure_blend() -> Iterator[Figure]:
    ours, theirs = np.array([compute_holdout_scores(seed) for seed in range(MARKETS)]).T
    work = f"Blend of {BLENDED} from {TRIALS} H-Entropy trials, {MARKETS} generated markets"
    peer = f"TPE's best {BLENDED}"
    yield Figure(f"{work}: mean holdout Pearson", ours.mean(), peer, theirs.mean(), unit="")
    gains = ours - theirs
    error = gains.std(ddof=1) / np.sqrt(MARKETS)
    yield Figure(f"{work}: gain over {peer}", gains.mean(), unit=f"± {error:.4f} (standard error)")


def compute_holdout_scores(seed: int) -> list[float]:
    """LightGBM's on the second half of one market, under each sampler."""
    with TemporaryDirectory() as folder:
        market = generate("g-research", Path(folder, "market"), seed, steps=8000, assets=6)
        return [
            walkfold.run(
                market.folder,
                Path(folder, sampler),
                models="lightgbm",
                split={"holdout": 0.5},
                search={"sampler": sampler, "trials": TRIALS},
                ensemble={"top": BLENDED},
                seed=seed,
            ).metrics["holdout"]["score"]
            for sampler in ("h-entropy", "tpe")
        ]


if __name__ == "__main__":
    show(measure())
