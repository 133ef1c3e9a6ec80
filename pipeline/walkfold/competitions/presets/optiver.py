"""Optiver, Trading at the Close."""

from __future__ import annotations

from typing import TYPE_CHECKING

from walkfold.competitions.frame_hooks import Hooks, hooks
from walkfold_features import Expr, col, feature_set, table_col, when

if TYPE_CHECKING:
    from walkfold.competitions.frame_hooks import Frames

BASIS_POINTS = 10_000
SECONDS_PER_STEP = 10


@feature_set("optiver")
def build_optiver_features() -> dict[str, Expr]:
    """Return imbalances, price premiums over the WAP, recent returns and past targets."""
    wap, second = col("wap"), col("seconds_in_bucket")
    bid, ask = col("bid_size"), col("ask_size")
    imbalance = col("imbalance_size") * col("imbalance_buy_sell_flag") / col("matched_size")
    features = {
        "second": second,
        "auction_imbalance": imbalance,
        "book_imbalance": (bid - ask) / (bid + ask),
        "spread": (col("ask_price") - col("bid_price")) * BASIS_POINTS,
        "since_open": (wap - wap.cs_mean()) * BASIS_POINTS,
    }
    for price in ("reference", "far", "near", "bid", "ask"):
        features[f"{price}_premium"] = (col(f"{price}_price") / wap - 1) * BASIS_POINTS
    for steps in (1, 3, 6, 18):
        # Prices start from 1 each day, so nothing may be compared with yesterday's.
        today = second >= steps * SECONDS_PER_STEP
        move = when(today).then(wap.pct_change(steps) * BASIS_POINTS).otherwise(float("nan"))
        features[f"own_move{steps}"] = move - move.cs_mean()
        change = when(today).then(imbalance.diff(steps)).otherwise(float("nan"))
        features[f"imbalance_change{steps}"] = change
    same_second = ("stock_id", "seconds_in_bucket")
    features["target_yesterday"] = table_col("revealed_targets", "target", by=same_second)
    features["last_target"] = table_col("revealed_targets", "target")
    return features


@hooks("optiver")
class OptiverHooks(Hooks):
    def send(self, frames: Frames) -> Frames:
        """Send one row of nulls when nothing is revealed, as the API does."""
        revealed = frames["revealed_targets"]
        return frames | {"revealed_targets": revealed if len(revealed) else revealed.clear(1)}
