"""Hull Tactical, Market Prediction."""

from __future__ import annotations

from typing import TYPE_CHECKING

from walkfold.competitions.frame_hooks import Hooks, hooks
from walkfold_features import Expr, feature_set, table_col

if TYPE_CHECKING:
    from walkfold.competitions.frame_hooks import Frames

PREFIX = "lagged_"


@feature_set("hull")
def build_hull_features() -> dict[str, Expr]:
    """Return the market's recent returns and their volatility."""
    latest = table_col("revealed", "forward_returns")
    features = {"return1": latest, "risk_free": table_col("revealed", "risk_free_rate")}
    for days in (5, 21, 63):
        features[f"return{days}"] = latest.rolling_mean(days, min_samples=3)
        features[f"volatility{days}"] = latest.rolling_std(days, min_samples=3)
    return features


@hooks("hull")
class HullHooks(Hooks):
    """The previous day's outcomes arrive as `lagged_` columns of the test row."""

    def receive(self, frames: Frames) -> Frames:
        test = frames["test"]
        lagged = [name for name in test.columns if name.startswith(PREFIX)]
        revealed = test.select(test["date_id"] - 1, *lagged)
        return frames | {"revealed": revealed.rename(lambda name: name.removeprefix(PREFIX))}

    def send(self, frames: Frames) -> Frames:
        revealed = frames["revealed"].drop("date_id")
        latest = revealed.tail(1) if len(revealed) else revealed.clear(1)
        test = frames["test"].with_columns(is_scored=True)
        return {"test": test.hstack(latest.rename(lambda name: PREFIX + name))}
