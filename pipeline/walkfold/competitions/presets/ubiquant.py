"""Ubiquant Market Prediction."""

from __future__ import annotations

from typing import TYPE_CHECKING

from walkfold.competitions.frame_hooks import Hooks, hooks

if TYPE_CHECKING:
    from walkfold.competitions.frame_hooks import Frames


@hooks("ubiquant")
class UbiquantHooks(Hooks):
    """Test rows have no time column. It is the first part of a `row_id` such as "1220_1"."""

    def receive(self, frames: Frames) -> Frames:
        test = frames["test"]
        time = test["row_id"].cast(str).str.extract(r"^(\d+)_").cast(int)
        return {"test": test.with_columns(time_id=time)}

    def send(self, frames: Frames) -> Frames:
        import polars as pl

        row_id = pl.format("{}_{}", "time_id", "investment_id")
        return {"test": frames["test"].with_columns(row_id=row_id).drop("time_id")}
