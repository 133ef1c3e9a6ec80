"""The design matrix of some rows, with the references that normalize their target."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from walkfold.forecasting.features import FeaturePlan
from walkfold.forecasting.matrix import FeatureReader
from walkfold.forecasting.panel import ForecastPanel, ForecastRows


@dataclass(frozen=True)
class Design:
    plan: FeaturePlan
    features: np.ndarray
    """float32 `[rows, plan.features]`."""
    references: Mapping[str, np.ndarray]
    baselines: Mapping[str, np.ndarray]

    def __getitem__(self, indices: slice | np.ndarray) -> "Design":
        references, baselines = (
            {name: values[indices] for name, values in columns.items()}
            for columns in (self.references, self.baselines)
        )
        return Design(self.plan, self.features[indices], references, baselines)

    def normalize(self, target: np.ndarray) -> np.ndarray:
        values = np.log1p(np.maximum(target, 0)) if self.plan.log_target else target
        return (values - self.references["level"]) / self.references["scale"]

    def denormalize(self, prediction: np.ndarray) -> np.ndarray:
        values = prediction * self.references["scale"] + self.references["level"]
        return self.constrain(np.expm1(values) if self.plan.log_target else values)

    def constrain(self, forecast: np.ndarray) -> np.ndarray:
        """Return `forecast` without missing values, within the target's range, and 0 if closed."""
        forecast = np.nan_to_num(forecast) * self.references["is_open"]
        return np.maximum(forecast, 0) if self.plan.is_non_negative else forecast


class DesignReader(FeatureReader):
    def __init__(self, panel: ForecastPanel, plan: FeaturePlan, rows: ForecastRows) -> None:
        auxiliary = {f"__{name}": e for name, e in (plan.references | plan.baselines).items()}
        super().__init__(panel, plan.features | auxiliary, rows)
        self._plan = plan

    def compute_design(self, indices: slice | np.ndarray = slice(None)) -> Design:
        plan, matrix = self._plan, self.compute_matrix(indices)
        columns = iter(matrix[:, len(plan.features) :].T.astype(np.float64, order="C"))
        references = {name: next(columns) for name in plan.references}
        baselines = {name: next(columns) for name in plan.baselines}
        return Design(plan, matrix[:, : len(plan.features)], references, baselines)


def compute_design(panel: ForecastPanel, plan: FeaturePlan, rows: ForecastRows) -> Design:
    """Return the design of `rows`, each as of its origin."""
    reader = DesignReader(panel, plan, rows)
    reader.advance(int(rows.origins.max()) + 1)
    return reader.compute_design()
