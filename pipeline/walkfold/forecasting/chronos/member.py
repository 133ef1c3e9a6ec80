"""The ensemble member that forecasts with a pretrained model."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from math import ceil
from typing import Any

import numpy as np

from walkfold.forecasting.chronos.checkpoint import (
    BOLT,
    CHRONOS_3,
    Checkpoint,
    detect_device,
    load_pipeline,
)
from walkfold.forecasting.panel import ForecastPanel
from walkfold_features.engine.parallel import get_thread_count
from walkfold_features.serialization.archive import StateDict

CHRONOS = "chronos"
"""The name of the model, of its member and of its stored strategy."""
BATCH_VARIATE_COUNT = 128
"""Targets and covariates per forward pass."""


@dataclass(frozen=True)
class ChronosSpec:
    """What every backtest and the submission compute. It is fixed before the first of them."""

    checkpoint: Checkpoint
    quantiles: list[float]
    """Empty for the mean."""
    context_length: int
    covariate_count: int
    augment: bool = False
    """Use Chronos-3's symmetric averaging and context upsampling."""
    series_fraction: float = 1.0
    """The share of the series, largest first, that the model forecasts."""
    device: str = "auto"


@dataclass(frozen=True)
class ChronosMember:
    spec: ChronosSpec
    covariate_names: list[str]

    def predict(self, panel: ForecastPanel) -> np.ndarray:
        """Return `[test rows, outputs]`, with NaN for series that are omitted or lack history."""
        rows, spec = panel.test_rows, self.spec
        forecast = np.full((len(rows), len(spec.quantiles) or 1), np.nan)
        device = "cpu" if spec.device == "cpu" else detect_device()
        pipeline = load_pipeline(spec.checkpoint, device)

        def forecast_rows(indices: np.ndarray) -> None:
            batch = rows[indices]
            series, positions = np.unique(batch.series, return_inverse=True)
            horizon = int(batch.horizons.max())
            inputs = [self._build_input(panel, batch.origins[0], each, horizon) for each in series]
            values = self._run_model(pipeline, inputs, horizon)
            forecast[indices] = values[positions, batch.horizons - 1]

        with warnings.catch_warnings():
            # Longer horizons are unrolled, and the backtests measure what that costs.
            warnings.filterwarnings("ignore", "We recommend keeping prediction length")
            thread_count = get_thread_count() if device == "cpu" else 1
            _run_batches(forecast_rows, self._iter_batches(panel), thread_count)
        return forecast

    def _iter_batches(self, panel: ForecastPanel) -> Iterator[np.ndarray]:
        """Yield indices of test rows. Those of a batch share an origin."""
        rows = panel.test_rows
        batch_size = max(1, BATCH_VARIATE_COUNT // (1 + len(self.covariate_names)))
        for origin in np.unique(rows.origins[rows.origins >= 0]):
            indices = np.flatnonzero(rows.origins == origin)
            row_series = rows.series[indices]
            series = self._select_series(panel, origin, np.unique(row_series))
            for start in range(0, len(series), batch_size):
                yield indices[np.isin(row_series, series[start : start + batch_size])]

    def _get_context_steps(self, origin: int) -> slice:
        return slice(max(0, origin + 1 - self.spec.context_length), origin + 1)

    def _select_series(self, panel: ForecastPanel, origin: int, series: np.ndarray) -> np.ndarray:
        sizes = np.nansum(np.abs(panel.target[self._get_context_steps(origin), series]), axis=0)
        order = np.argsort(-sizes, kind="stable")[: ceil(self.spec.series_fraction * len(series))]
        return np.sort(series[order[sizes[order] > 0]])

    def _run_model(self, pipeline: Any, inputs: list[dict[str, Any]], horizon: int) -> np.ndarray:
        """Return `[series, horizon, outputs]`."""
        import torch

        spec = self.spec
        # With cross-learning, a forecast would depend on the test file's other series.
        options = {"batch_size": BATCH_VARIATE_COUNT, "cross_learning": False}
        if spec.checkpoint.pipeline_class == CHRONOS_3:
            options |= {"symmetric_averaging": spec.augment, "context_upsampling": spec.augment}
        with torch.inference_mode():
            if spec.checkpoint.pipeline_class == BOLT:
                context = torch.from_numpy(np.stack([each["target"] for each in inputs]))
                values = pipeline.predict(context, horizon)
            else:
                values = torch.cat(pipeline.predict(inputs, horizon, **options))
        weights = compute_level_weights(np.array(pipeline.quantiles), spec.quantiles)
        return np.sort(values.cpu().double().numpy().swapaxes(1, 2), axis=2) @ weights

    def _build_input(
        self, panel: ForecastPanel, origin: int, index: int, horizon: int
    ) -> dict[str, Any]:
        """Only known covariates are read after `origin`."""
        steps, history = self._get_context_steps(origin), panel.target[: origin + 1, index]
        # Zeros before the first other value mean that the series had not started.
        has_started = np.logical_or.accumulate(np.abs(history) > 0)
        past, future = {}, {}
        for name in self.covariate_names:
            covariate = panel.covariates[name]
            column = np.broadcast_to(covariate.values, panel.target.shape)[:, index]
            dtype = str if covariate.categories else np.float32
            past[name] = column[steps].astype(dtype)
            if covariate.role == "known":
                future[name] = column[origin + 1 : origin + 1 + horizon].astype(dtype)
        target = np.where(has_started, history, np.nan)[steps].astype(np.float32)
        return {"target": target, "past_covariates": past, "future_covariates": future}

    def to_stored(self) -> StateDict:
        return {"strategy": CHRONOS, **asdict(self)}

    @classmethod
    def from_stored(cls, stored: StateDict) -> "ChronosMember":
        spec = stored["spec"] | {"checkpoint": Checkpoint(**stored["spec"]["checkpoint"])}
        return cls(ChronosSpec(**spec), stored["covariate_names"])


def _run_batches(
    run_batch: Callable[[np.ndarray], None], batches: Iterable[np.ndarray], thread_count: int
) -> None:
    """Each batch gets one thread, since torch's rounding depends on its thread count."""
    import torch

    previous_thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        list(pool.map(run_batch, batches))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(previous_thread_count)


def compute_level_weights(levels: np.ndarray, quantiles: list[float]) -> np.ndarray:
    """Return the `[levels, outputs]` matrix that interpolates `quantiles`, or gives the mean."""
    if not quantiles:
        return np.diff([0, *(levels[1:] + levels[:-1]) / 2, 1])[:, None]
    return np.array([np.interp(quantiles, levels, row) for row in np.eye(len(levels))])
