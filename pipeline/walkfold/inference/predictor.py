"""A trained model with the feature state that it serves from."""

from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from walkfold.competitions import Competition
from walkfold.config.refit import RefitConfig
from walkfold.core.column_names import move_index_to_columns
from walkfold.inference import online
from walkfold.inference.online import AssetEncoder, Columns, Refitter
from walkfold.models.ensemble import Ensemble
from walkfold_features import FeatureSet, Stream, WalkfoldError
from walkfold_features.expr.node import walk_graph
from walkfold_features.ops.pointwise import CATEGORY_COLUMN
from walkfold_features.serialization import archive
from walkfold_features.serialization.archive import StateDict

MODEL_FILE = "model.zip"
STATE_FILE = "state.zip"
REFIT_KEYS = ("every", "rows", "min_rows", "seconds", "total_seconds", "max_share")

Tables = Mapping[str, Any] | None


class Predictor:
    """Predicts ticks, at a cost per tick that does not depend on the length of the history.

    A tick is a pandas or polars frame, or a dict of arrays, with one or more complete time steps.
    """

    def __init__(
        self,
        competition: Competition,
        features: FeatureSet,
        forecaster: Ensemble,
        assets: np.ndarray,
        refit: RefitConfig | None = None,
        stream: Stream | None = None,
    ) -> None:
        """`assets[code]` is an asset's id. `stream` is a stream of `features` to continue."""
        self.competition, self.features, self.forecaster = competition, features, forecaster
        self.assets, self.refit = assets, refit
        self._encode_assets = AssetEncoder(assets)
        # The time zone is the one in training, whatever zone the ticks are expressed in.
        self._stream = stream or Stream(features)
        self.refitter: Refitter | None = None
        if refit:
            self.refitter = Refitter(refit, competition.target, features, forecaster)
            self._label_features = online.build_target_features(competition)
            self._label_stream = Stream(self._label_features, np.float64)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that a tick must have, besides its keys."""
        label_columns = self._label_features.columns if self.refitter else ()
        return tuple(dict.fromkeys([*self.features.columns, *label_columns]))

    @cached_property
    def group_columns(self) -> set[str]:
        """The columns that features group, match or compare by, which may hold text."""
        nodes = walk_graph(self.features.expressions.values())
        return {node.arguments["name"] for node in nodes if node.operator is CATEGORY_COLUMN}

    @property
    def last_time(self) -> int | None:
        return self._stream.last_time

    def predict(self, tick: Any, tables: Tables = None) -> np.ndarray:
        """Return [rows], or class probabilities [rows, classes], in the order of the tick's rows.

        A time step that is not after `last_time` raises an error and leaves the state unchanged.
        """
        rows = self._update_state(tick, tables)
        if not len(rows["time"]):
            classes = self.competition.target.class_count
            return np.empty((0, classes) if classes else 0)
        if self.refitter:
            return self.refitter.predict(rows)
        return self.forecaster.predict(rows["features"], rows["asset"], rows["time"])

    def observe(self, frame: Any, tables: Tables = None) -> None:
        """Advance the state over new rows without predicting them. Refits train on them."""
        rows = self._update_state(frame, tables)
        if self.refitter and len(rows["time"]):
            self.refitter.observe_rows(rows)

    def find_unreadable_tables(self, tables: Mapping[str, Any]) -> dict[str, str]:
        """Return the error message of each side table that `predict` would reject."""
        reasons = {}
        for name, table in tables.items():
            try:
                for join in self.features.joins:
                    if join.table == name:
                        join.read_entries(table)
                if self.refitter:
                    online.read_revealed_targets(
                        {name: table}, self.competition, self._encode_assets
                    )
            except WalkfoldError as error:
                reasons[name] = str(error)
        return reasons

    def warm(self, frame: Any, tables: Tables = None) -> None:
        """Advance the state over the rows that the model was trained on."""
        self._stream.update(frame, tables)
        if self.refitter:
            self.refitter.stats.trained_rows += len(self._label_stream.update(frame))

    def set_label_stream(self, stream: Stream, trained_row_count: int) -> None:
        """Give the refitter the target features' state after the rows of training."""
        assert self.refitter
        self._label_stream, self.refitter.stats.trained_rows = stream, trained_row_count

    def _update_state(self, frame: Any, tables: Tables) -> Columns:
        frame = move_index_to_columns(frame)
        # Validate all inputs before the first change of state.
        tick = self._stream.read(frame, tables)
        rows = {"time": tick.times, "asset": self._encode_assets(tick.assets)}
        if not self.refitter:
            rows["features"] = self._stream.update(tick, tables)
            return rows
        label_tick = self._label_stream.read(frame)
        revealed = online.read_revealed_targets(tables, self.competition, self._encode_assets)
        rows["features"] = self._stream.update(tick, tables)
        rows["outcome"], rows["weight"] = self._label_stream.update(label_tick).T
        rows["time"] = tick.times.copy()  # It is buffered, and may be the caller's array.
        if revealed:
            self.refitter.buffer.append_targets(revealed)
        return rows

    def fresh(self) -> "Predictor":
        """Return the trained model with an empty state and no refitting."""
        return Predictor(self.competition, self.features, self.forecaster, self.assets)

    def copy(self) -> "Predictor":
        copied = Predictor(
            self.competition, self.features, self.forecaster, self.assets, self.refit
        )
        copied._restore_state(self._dump_state())
        return copied

    def save(self, folder: str | PathLike[str]) -> None:
        model = {
            "competition": self.competition.to_stored(),
            "features": self.features.to_dict(),
            "forecaster": self.forecaster.to_stored(),
            "assets": self.assets.tolist(),
            "refit": self.refit and {key: getattr(self.refit, key) for key in REFIT_KEYS},
        }
        archive.save_archive(Path(folder, MODEL_FILE), "model", model)
        archive.save_archive(Path(folder, STATE_FILE), "predictor state", self._dump_state())

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> "Predictor":
        """Load the predictor in a run's directory, with its state at the end of training."""
        model = archive.load_archive(Path(folder, MODEL_FILE), "model")
        predictor = cls(
            Competition.from_stored(model["competition"]),
            FeatureSet.from_dict(model["features"]),
            Ensemble.from_stored(model["forecaster"]),
            np.array(model["assets"]),
            model["refit"] and RefitConfig(**{key: model["refit"][key] for key in REFIT_KEYS}),
        )
        predictor._restore_state(archive.load_archive(Path(folder, STATE_FILE), "predictor state"))
        return predictor

    def _dump_state(self) -> StateDict:
        state = {"features": self._stream.to_stored()}
        if self.refitter:
            state |= {"labels": self._label_stream.to_stored(), "refit": self.refitter.to_stored()}
        return state

    def _restore_state(self, state: StateDict) -> None:
        self._stream = Stream.from_stored(self.features, state["features"])
        if self.refitter:
            self._label_stream = online.restore_label_stream(self.competition, state["labels"])
            self.refitter.restore_state(state["refit"])
