"""Writes what a forecasting run and a blend of such runs both hold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from walkfold.forecasting.backtest import Backtest, is_interleaved
from walkfold.forecasting.blend import BacktestForecasts, Blend, Forecasts
from walkfold.forecasting.diagnostics import BacktestForecast, save_forecast_diagnostics
from walkfold.forecasting.evaluation import (
    describe_folds,
    evaluate_backtests,
    stack_predictions,
    write_forecast_predictions,
)
from walkfold.forecasting.experiment import ForecastExperiment
from walkfold.forecasting.panel import ForecastRows
from walkfold.forecasting.predictor import ForecastPredictor
from walkfold.forecasting.scoring import ScoredRows, build_scored_rows
from walkfold.forecasting.task import ForecastTask
from walkfold.runs import Run
from walkfold.runs.run import SUBMISSION_FILE
from walkfold.runs.storage import StageTimer
from walkfold_features.serialization.archive import load_archive, save_archive

BACKTESTS_FILE, BACKTESTS_KIND = "backtests.zip", "set of backtest forecasts"

Finisher = Callable[[Run, StageTimer], Run]
"""Writes the kernel and the report, and then metrics.json."""


@dataclass(frozen=True)
class BacktestResult:
    rows: ForecastRows
    scored_rows: ScoredRows
    members: BacktestForecasts
    baselines: Forecasts

    @classmethod
    def from_forecasts(
        cls,
        experiment: ForecastExperiment,
        backtest: Backtest,
        forecasts: Forecasts,
        baselines: Forecasts,
    ) -> "BacktestResult":
        metric = experiment.metric
        rows = build_scored_rows(backtest, metric, experiment.config.forecast)
        members = BacktestForecasts(
            forecasts, lambda forecast: metric.to_objective(metric(rows.attach(forecast)))
        )
        return cls(backtest.panel.test_rows, rows, members, baselines)


def write_results(
    directory: Path,
    experiment: ForecastExperiment,
    results: Sequence[BacktestResult],
    blends: Sequence[Blend],
    predictor: ForecastPredictor,
) -> dict[str, Any]:
    """Write the model, the submission and the backtests, and return entries of metrics.json.

    `blends` holds one for each of `results`, and then that of the submission.
    """
    task, panel, metric = experiment.task, experiment.task.panel, experiment.metric
    predictor.save(directory)
    forecast = predictor.predict(panel)
    task.layout.write_csv(forecast, directory / SUBMISSION_FILE)

    blended, tables, charted = [], [], []
    for result, blend in zip(results, blends, strict=False):
        blended.append(prediction := blend.apply(result.members.forecasts))
        rows, baselines = result.scored_rows, result.baselines
        tables.append(rows.table.with_columns(prediction=rows.expand(prediction)))
        naive = baselines.get("seasonal_naive", baselines["naive"])
        charted.append(BacktestForecast(result.rows, prediction, naive))
    save_archive(directory / BACKTESTS_FILE, BACKTESTS_KIND, {"forecasts": blended}, compress=False)
    save_forecast_diagnostics(directory, panel, charted, forecast)
    predictions = stack_predictions(tables, len(panel.times))
    write_forecast_predictions(directory, predictions)

    *folds, holdout = results
    *_, holdout_blend, final_blend = blends
    sign = 1 if metric.higher_is_better else -1
    members = [
        {
            "model": name,
            "weight": holdout_blend.weights.get(name, 0.0),
            "submission_weight": final_blend.weights.get(name, 0.0),
            "score": sign * float(np.mean([fold.members.score_member(name) for fold in folds])),
        }
        for name in holdout.members.forecasts
    ]
    baselines = {name: holdout.scored_rows.expand(f) for name, f in holdout.baselines.items()}
    return {
        "task": "forecast",
        "description": str(task),
        "note": experiment.config.note,
        "source_digest": experiment.data_digest,
        **evaluate_backtests(predictions, metric, baselines, panel),
        "folds": describe_folds(panel, [result.rows for result in results]),
        "members": members,
        "bias_factor": holdout_blend.bias_factor,
        "submission_bias_factor": final_blend.bias_factor,
        "trials": [],
        "notices": list(_iter_notices(task, holdout.rows)),
    }


def load_backtest_forecasts(run: Run) -> list[np.ndarray]:
    """Return the run's blended forecast for each fold and the holdout."""
    return load_archive(run.folder / BACKTESTS_FILE, BACKTESTS_KIND)["forecasts"]


def _iter_notices(task: ForecastTask, holdout_rows: ForecastRows) -> Iterator[str]:
    horizon, holdout_horizon = task.panel.test_rows.horizons.max(), holdout_rows.horizons.max()
    if holdout_horizon < horizon:
        yield f"The history is short, so backtests reach {holdout_horizon} of {horizon} steps."
    if is_interleaved(task.panel.test_rows) and not task.config.fit_per_origin:
        yield (
            "Test blocks lie between training blocks. Features use only rows before each block, "
            "but the models are fitted on all training rows. If the rules forbid that, set "
            "forecast.fit_per_origin."
        )
