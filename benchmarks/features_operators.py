"""Benchmarks each operator against its polars equivalent. `--all` prints every result."""

import statistics
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks import features_peers as peers
from benchmarks.features import KEYS, generate_bars
from benchmarks.harness import Figure, race, show
from walkfold_features import OPERATORS, Expr, FeatureSet, col

ROWS = 420_000
SHORT, LONG = 15, 3750
ORDER_STATISTICS = ("rolling_quantile", "rolling_rank")


def build_window_features(window: int) -> dict[str, Expr]:
    close, volume = col("Close"), col("Volume")
    rolling = {
        name: getattr(close, name)(*[volume] * (operator.arity - 1), window)
        for name, operator in OPERATORS.items()
        if name.startswith("rolling_")
        and name in peers.POLARS_TRANSLATIONS
        and name != "rolling_quantile"
    }
    return rolling | {
        "rolling_quantile": close.rolling_median(window),
        "ewm_mean": close.ewm_mean(span=window),
        "ewm_std": close.ewm_std(span=window),
        **{name: getattr(close, name)(window) for name in ("shift", "diff", "pct_change")},
    }


def build_windowless_features() -> dict[str, Expr]:
    names = "cum_sum cum_min cum_max cum_count forward_fill cs_sum cs_mean cs_std cs_min cs_rank"
    return {name: getattr(col("Close"), name)() for name in names.split()}


def compare_operators(expressions: dict[str, Expr], assets: int, detail: str) -> dict[str, Figure]:
    frame, figures = generate_bars(ROWS, assets), {}
    for name, expression in expressions.items():
        run_walkfold = FeatureSet({name: expression}, **KEYS).transform
        run_polars = peers.translate_to_polars({name: expression}, "time", "asset")
        if name not in ("rolling_skew", "rolling_kurtosis"):  # polars' lose all their digits.
            peers.check_agreement(run_walkfold(frame), run_polars(frame))
        best = race(
            {"": lambda f=run_walkfold: f(frame), "polars": lambda f=run_polars: f(frame)},
            repeats=3,
        )
        figures[name] = Figure(
            f"{name}, {detail}, a row",
            best[""] / ROWS,
            "polars",
            best["polars"] / ROWS,
            target="1x",
        )
    return figures


def run_comparisons() -> list[dict[str, Figure]]:
    return [
        *(
            compare_operators(build_window_features(window), 14, f"window {window:,}")
            for window in (SHORT, LONG)
        ),
        *(
            compare_operators(build_windowless_features(), assets, f"{assets:,} assets")
            for assets in (14, 3000)
        ),
    ]


def measure_window_scaling() -> dict[str, float]:
    """Return time(LONG) / time(SHORT) per operator, on enough rows to amortize allocation."""
    frame, ratios = generate_bars(5 * ROWS, 14), {}
    for name in build_window_features(SHORT).keys() - {*ORDER_STATISTICS}:
        sets = {
            str(w): FeatureSet({name: build_window_features(w)[name]}, **KEYS)
            for w in (SHORT, LONG)
        }
        short, long = race({w: partial(each.transform, frame) for w, each in sets.items()}).values()
        ratios[name] = long / short
    return ratios


def measure() -> Iterator[Figure]:
    for group in run_comparisons():
        worst = min(group.values(), key=lambda figure: (figure.theirs or 0) / figure.ours)
        work = f"The closest of {len(group)} operators: {worst.work}"
        yield Figure(work, worst.ours, worst.peer, worst.theirs, target=worst.target)
    growth = measure_window_scaling()
    work = f"Cost at window {LONG:,} over that at {SHORT}, order statistics aside"
    yield Figure(f"{work}: median", statistics.median(growth.values()), unit="x", target="1 x")
    worst = max(growth, key=growth.__getitem__)
    yield Figure(f"{work}: most ({worst})", growth[worst], unit="x", target="1 x")


if __name__ == "__main__":
    show_all = "--all" in sys.argv
    show([f for group in run_comparisons() for f in group.values()] if show_all else measure())
