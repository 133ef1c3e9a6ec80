"""MITSUI&CO. Commodity Prediction. Each target is an asset, whose row holds its two prices."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from walkfold.competitions.frame_hooks import Hooks, hooks
from walkfold_features import Expr, col, feature_set, table_col

if TYPE_CHECKING:
    import polars as pl

    from walkfold.competitions.frame_hooks import Frames

LEGS = ("long_leg", "short_leg")
DATES = ("date_id", "label_date_id")


@feature_set("mitsui")
def build_mitsui_features() -> dict[str, Expr]:
    """Return the pair's recent returns, volatility and past labels."""
    level = col("long_leg").forward_fill().log() - col("short_leg").forward_fill().log()
    label = table_col("revealed", "label")
    features = {
        "lag": col("lag"),
        "volatility": level.diff(1).rolling_std(60, min_samples=5),
        "last_label": label,
        "usual_label_rank": label.cs_rank().ewm_mean(alpha=0.01),
    }
    return features | {f"move{days}": level.diff(days) for days in (1, 5, 20, 60)}


@hooks("mitsui")
class MitsuiHooks(Hooks):
    @cached_property
    def pairs(self) -> dict[str, list[str]]:
        assets = self.competition.assets
        return {
            t: pair.split(" - ") for t, pair in zip(assets["target"], assets["pair"], strict=True)
        }

    @cached_property
    def lags(self) -> dict[str, int]:
        return dict(zip(self.pairs, self.competition.assets["lag"], strict=True))

    def prepare(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        import polars as pl

        table = rows.collect()
        prices = table.cast(pl.Float64, strict=False).with_columns(one=1.0, absent=np.nan)
        index_of = {name: index for index, name in enumerate(prices.columns)}
        series = [[*legs, "one"][:2] for legs in self.pairs.values()]
        indices = np.array([[index_of.get(name, -1) for name in legs] for legs in series])
        legs = dict(zip(LEGS, prices.to_numpy()[:, indices].reshape(-1, 2).T, strict=True))
        targets = pl.DataFrame(
            {"target": list(self.lags), "delay": np.add([*self.lags.values()], 1)}
        )
        keys = table.select("date_id").join(targets, how="cross", maintain_order="left_right")
        return keys.hstack(pl.DataFrame(legs, nan_to_null=True)).lazy()

    def receive(self, frames: Frames) -> Frames:
        import polars as pl

        received = {"test": self.prepare(frames["test"].lazy()).collect()}
        labels = [
            frame.cast(pl.Float64, strict=False).unpivot(
                index=DATES, variable_name="target", value_name="label"
            )
            for name, frame in frames.items()
            if name != "test" and len(frame)
        ]
        if labels:
            today, label_date = (pl.col(name).cast(pl.Int64) for name in DATES)
            received["revealed"] = pl.concat(labels).select(
                "target", "label", date_id=label_date, delay=today - label_date
            )
        return received

    def send(self, frames: Frames) -> Frames:
        import polars as pl

        rows, today = frames["test"], frames["test"]["date_id"][0]
        prices = {
            series: price
            for target, *legs in rows.select("target", *LEGS).iter_rows()
            for series, price in zip(self.pairs[target], legs, strict=False)
        }
        sent = {"test": _build_row({"date_id": today}, prices).with_columns(is_scored=True)}
        for lag in range(1, 5):
            revealed = frames["revealed"].filter(pl.col("date_id") == today - lag - 1)
            labels = dict(revealed.select("target", "label").iter_rows())
            lag_labels = {
                target: labels.get(target) for target in self.pairs if self.lags[target] == lag
            }
            frame = _build_row({"date_id": today, "label_date_id": today - lag - 1}, lag_labels)
            sent[f"lag_{lag}"] = frame if lag_labels.keys() & labels.keys() else frame.clear()
        return sent


def _build_row(dates: dict[str, int], values: dict[str, float | None]) -> pl.DataFrame:
    import polars as pl

    schema = dict.fromkeys(dates, pl.Int64()) | dict.fromkeys(values, pl.Float64())
    return pl.DataFrame([dates | values], schema)
