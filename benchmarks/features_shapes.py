"""Benchmarks 6 and 300 features against polars, on tables of many shapes and input formats."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from benchmarks import features_peers as peers
from benchmarks.features import KEYS, NOTEBOOK_FEATURES, generate_bars
from benchmarks.harness import Figure, race, show
from walkfold_features import Expr, FeatureSet, col

WINDOWS = (3, 7, 12, 24, 48, 72, 96, 120, 168, 200)
CONVERTERS: dict[str, tuple[Callable[[pl.DataFrame], Any], Callable[[Any], pl.DataFrame]]] = {
    "polars": (lambda frame: frame, lambda frame: frame),
    "pandas": (pl.DataFrame.to_pandas, pl.from_pandas),
    "arrays": (lambda frame: {each.name: each.to_numpy() for each in frame}, pl.DataFrame),
}
"""The conversions from a polars frame to each input format, and back."""


@dataclass(frozen=True)
class Shape:
    rows: int
    assets: int
    input_format: str = "polars"
    traits: tuple[str, ...] = ()

    def __str__(self) -> str:
        assets = "one asset" if self.assets == 1 else f"{self.assets:,} assets"
        return ", ".join([f"{self.rows:,} rows", assets, *self.traits, self.input_format])

    def generate_frame(self) -> pl.DataFrame:
        if "ragged" in self.traits:
            dense = generate_bars(self.rows * 5 // 4 + self.assets, self.assets)
            frame = dense[np.sort(np.random.default_rng(0).permutation(len(dense))[: self.rows])]
        else:
            frame = generate_bars(self.rows, self.assets)
        if "string ids" in self.traits:
            frame = frame.with_columns(asset=pl.format("coin {}", "asset"))
        if "sorted by asset" in self.traits:
            return frame.sort("asset", "time")
        return frame.sample(fraction=1, shuffle=True, seed=0) if self.is_shuffled else frame

    @property
    def is_shuffled(self) -> bool:
        return "shuffled" in self.traits


def build_300_features() -> dict[str, Expr]:
    features = {}
    for name in ("Close", "High", "Volume"):
        x, returns = col(name), col(name).pct_change()
        for rows in WINDOWS:
            expressions = [
                x.pct_change(rows),
                x.pct_change(rows).cs_rank(),
                x.pct_change(rows) - x.pct_change(rows).cs_mean(),
                x.rolling_mean(rows) / x,
                x.ewm_mean(span=rows) / x,
                x.rolling_max(rows) / x,
                x.rolling_median(rows) / x,
                returns.rolling_std(rows),
                returns.abs().rolling_sum(rows),
                returns.rolling_corr(col("VWAP").pct_change(), rows),
            ]
            features |= {f"{name} {rows} {index}": each for index, each in enumerate(expressions)}
    return features


def compare_on_shape(
    features: FeatureSet, compute_polars: Callable[..., pl.DataFrame], shape: Shape
) -> Figure:
    convert, read = CONVERTERS[shape.input_format]
    frame = convert(shape.generate_frame().select(*features.keys.columns, *features.columns))

    def run_polars() -> Any:
        """Shuffled rows have to be sorted, but are not put back."""
        return convert(
            compute_polars(read(frame).sort("time") if shape.is_shuffled else read(frame))
        )

    if not shape.is_shuffled:
        peers.check_agreement(read(features.transform(frame)), read(run_polars()))
    best = race({"ours": lambda: features.transform(frame), "polars": run_polars}, repeats=4)
    work = f"{len(features.names)} features, {shape}"
    return Figure(work, best["ours"], "polars", best["polars"], target="1x")


def measure() -> Iterator[Figure]:
    large, irregular = 2_100_000, ("ragged", "string ids")
    for shape in (
        Shape(1000, 1),
        Shape(14_000, 14, "pandas"),
        Shape(large, 1, "arrays"),
        Shape(large, 14, traits=("string ids",)),
        Shape(large, 14, traits=("sorted by asset",)),
        Shape(large, 200, "pandas", irregular),
        Shape(large, 200, traits=("shuffled",)),
        Shape(large, 3000),
        Shape(large, 3000, "pandas", (*irregular, "sorted by asset")),
    ):
        yield compare_on_shape(NOTEBOOK_FEATURES, peers.compute_notebook_polars, shape)
    expressions = build_300_features()
    feature_set, compute_polars = (
        FeatureSet(expressions, **KEYS),
        peers.translate_to_polars(expressions, "time", "asset"),
    )
    for shape in (
        Shape(1000, 1, "pandas"),
        Shape(140_000, 14, "arrays"),
        Shape(200_000, 200, "pandas", (*irregular, "shuffled")),
        Shape(750_000, 3000),
    ):
        yield compare_on_shape(feature_set, compute_polars, shape)


if __name__ == "__main__":
    show(measure())
