"""A fitted member of a forecasting ensemble: models, and the strategy that applies them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

import numpy as np

from walkfold.forecasting.design import Design, DesignReader
from walkfold.forecasting.features import CHANGE_PREFIXES, ESTIMATE_PREFIXES, FeaturePlan
from walkfold.forecasting.panel import ForecastPanel, ForecastRows
from walkfold.models.ensemble import EnsembleMember
from walkfold_features.serialization.archive import StateDict

Strategy = Literal["direct", "residual", "recursive"]
"""A direct member predicts every horizon from the origin. A residual one does too, but corrects
the best average of naive estimates. A recursive one predicts one step, and is fed its output."""

MIN_VOLATILITY_FACTOR = 0.05


@dataclass(frozen=True)
class InputEncoder:
    """Selects a member's features. With anchors, it also rescales them around the anchors' mean."""

    feature_names: list[str]
    anchor_names: list[str] = field(default_factory=list)
    median_volatility: float = 0.0

    def encode(self, design: Design) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the model's inputs, and the offset and scale of its output."""
        inputs = select_columns(design, self.feature_names)
        if not self.anchor_names:
            return inputs, np.zeros(len(inputs)), np.ones(len(inputs))
        offset = average_columns(select_columns(design, self.anchor_names))
        # Series that are more regular than most are magnified; the others stay comparable.
        median = self.median_volatility or 1.0
        volatility = np.nan_to_num(design.references["volatility"], nan=median)
        scale = np.maximum(2 * volatility / (volatility + median), MIN_VOLATILITY_FACTOR)
        is_estimate, is_change = (
            np.array([name.startswith(prefixes) for name in self.feature_names])
            for prefixes in (ESTIMATE_PREFIXES, CHANGE_PREFIXES)
        )
        np.subtract(inputs, offset[:, None], out=inputs, where=is_estimate)
        np.divide(inputs, scale[:, None], out=inputs, where=is_estimate | is_change)
        return np.column_stack([inputs, offset]), offset, scale


@dataclass(frozen=True)
class FittedMember:
    strategy: Strategy
    encoder: InputEncoder
    models: list[list[EnsembleMember]]
    """By output, which is a quantile or the point forecast, and by seed. With no seeds, the
    forecast is the encoder's offset."""
    calibration_factor: float = 1.0

    def predict(self, design: Design, rows: ForecastRows) -> np.ndarray:
        """Return `[rows, outputs]` in the target's units."""
        inputs, offset, scale = self.encoder.encode(design)
        series = rows.series.astype(np.int32)
        outputs = (
            sum(model.predict(inputs, series, rows.steps) / len(seeds) for model in seeds)
            for seeds in self.models
        )
        forecasts = [design.denormalize(offset + scale * each) for each in outputs]
        return self.calibration_factor * np.column_stack(forecasts)

    def predict_recursively(self, panel: ForecastPanel, plan: FeaturePlan) -> np.ndarray:
        """Return the forecast of `panel.test_rows`, feeding each step's into the stream."""
        test_rows = panel.test_rows
        last_steps = np.zeros(panel.series_count, np.int64)
        origins = np.full(panel.series_count, len(panel.times))
        np.maximum.at(last_steps, test_rows.series, test_rows.steps)
        np.minimum.at(origins, test_rows.series, test_rows.origins)
        all_steps = np.arange(len(panel.times))[:, None]
        steps, series = np.nonzero((origins < all_steps) & (all_steps <= last_steps))
        rows = ForecastRows(steps, series, steps - 1)

        panel = replace(panel, target=panel.target.copy())
        features = {name: plan.features[name] for name in self.encoder.feature_names}
        reader = DesignReader(panel, replace(plan, features=features, baselines={}), rows)
        for step in np.unique(steps):
            selected = slice(*steps.searchsorted([step, step + 1]))
            reader.advance(step)
            forecast = self.predict(reader.compute_design(selected), rows[selected])
            panel.target[step, series[selected]] = forecast[:, 0]
        return panel.target[test_rows.steps, test_rows.series, None].astype(np.float64)

    def to_stored(self) -> StateDict:
        models = [[model.to_stored() for model in seeds] for seeds in self.models]
        return {
            "strategy": self.strategy,
            "encoder": asdict(self.encoder),
            "models": models,
            "calibration_factor": self.calibration_factor,
        }

    @classmethod
    def from_stored(cls, stored: StateDict) -> "FittedMember":
        models = [[*map(EnsembleMember.from_stored, seeds)] for seeds in stored["models"]]
        encoder = InputEncoder(**stored["encoder"])
        return cls(stored["strategy"], encoder, models, stored["calibration_factor"])


def select_columns(design: Design, names: Sequence[str]) -> np.ndarray:
    indices = {name: index for index, name in enumerate(design.plan.features)}
    return design.features[:, [indices[name] for name in names]].astype(np.float32, order="C")


def average_columns(matrix: np.ndarray) -> np.ndarray:
    """Return each row's mean, skipping missing values. With none it is 0: the series' level."""
    counts = (~np.isnan(matrix)).sum(axis=1, dtype=np.float32)
    return np.nansum(matrix, axis=1) / np.maximum(counts, 1)
