"""Jane Street Real-Time Market Data Forecasting."""

from __future__ import annotations

from typing import TYPE_CHECKING

from walkfold.competitions.frame_hooks import Hooks, hooks
from walkfold_features import Expr, col, feature_set, table_col

if TYPE_CHECKING:
    from walkfold.competitions.frame_hooks import Frames

RESPONDERS = [f"responder_{number}" for number in range(9)]


@feature_set("jane-street")
def build_jane_street_features() -> dict[str, Expr]:
    """Return the time of day and each responder's last value of the previous day."""
    lags = {f"last_{name}": table_col("lags", name) for name in RESPONDERS}
    return {"time_of_day": col("time_id")} | lags


@hooks("jane-street")
class JaneStreetHooks(Hooks):
    """The previous day's responders arrive with a day's first step, under the current date."""

    def receive(self, frames: Frames) -> Frames:
        if "lags" not in frames:
            return frames
        lags = frames["lags"].rename(lambda name: name.removesuffix("_lag_1"))
        return frames | {"lags": lags.with_columns(lags["date_id"] - 1)}

    def send(self, frames: Frames) -> Frames:
        test, lags = frames["test"].with_columns(is_scored=True), frames["lags"]
        if lags.is_empty():
            return {"test": test}
        lags = lags.rename({name: f"{name}_lag_1" for name in RESPONDERS})
        return {"test": test, "lags": lags.with_columns(lags["date_id"] + 1)}
