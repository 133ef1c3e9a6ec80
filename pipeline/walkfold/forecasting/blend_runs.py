"""A forecasting run that is the weighted sum of others. Nothing is trained again."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from walkfold.core.cache import compute_file_digest
from walkfold.core.progress import log_info
from walkfold.forecasting.backtest import cut_backtest, split_backtests
from walkfold.forecasting.blend import Blend, cross_fit_blends
from walkfold.forecasting.experiment import ForecastExperiment, load_run_config, reload_experiment
from walkfold.forecasting.predictor import ForecastPredictor
from walkfold.forecasting.results import (
    BacktestResult,
    Finisher,
    load_backtest_forecasts,
    write_results,
)
from walkfold.forecasting.storage import lock_forecast_directory
from walkfold.forecasting.training import fit_forecaster
from walkfold.runs import Run
from walkfold.runs.run import METRICS_FILE
from walkfold.runs.storage import StageTimer, build_run
from walkfold_features import WalkfoldError


def blend_forecasts(
    runs: Sequence[Run],
    out: str | PathLike[str] | None,
    note: str,
    data: Any,
    finish: Finisher,
) -> Run:
    timer = StageTimer()
    _validate_runs(runs)
    with timer("ingest"):
        experiment = reload_experiment(runs[0], data)
    experiment = replace(experiment, config=replace(experiment.config, name="blend", note=note))
    is_ambiguous = len({run.name for run in runs}) < len(runs)
    named = {str(run.folder) if is_ambiguous else run.name: run for run in runs}
    features = {name: each for run in runs for name, each in run.features.expressions.items()}
    plan = replace(experiment.build_spec().build_plan(experiment.task.panel), features=features)
    digests = [compute_file_digest(run.folder / METRICS_FILE) for run in runs]
    with lock_forecast_directory(out, experiment, plan, digests) as directory:
        if (directory / METRICS_FILE).exists():
            log_info(f"{directory} already holds this blend.")
            return Run.load(directory)
        with timer("validate"):
            results = _collect_backtests(experiment, named)
            blends = cross_fit_blends([result.members for result in results])
        with timer("forecast"):
            predictors = {name: ForecastPredictor.load(run.folder) for name, run in named.items()}
            parts = [
                (model, Blend(blend.weights, blend.bias_factor * weight * blends[-1].bias_factor))
                for name, weight in blends[-1].weights.items()
                for model, blend in predictors[name].parts
            ]
            predictor = replace(next(iter(predictors.values())), parts=parts)
            entries = write_results(directory, experiment, results, blends, predictor)
        return finish(build_run(directory, experiment.metric, timer, **entries), timer)


def _validate_runs(runs: Sequence[Run]) -> None:
    first = runs[0]
    for run in runs:
        if not run.is_forecast:
            raise WalkfoldError(
                f"Forecasting runs blend only with each other, and {run.name} is not one."
            )
    for run in runs[1:]:
        quantiles = [load_run_config(each).forecast.quantiles for each in (first, run)]
        differs = {
            "data": run.metrics["source_digest"] != first.metrics["source_digest"],
            "folds": run.metrics["folds"] != first.metrics["folds"],
            "quantiles": quantiles[0] != quantiles[1],
        }
        for subject in (subject for subject in differs if differs[subject]):
            raise WalkfoldError(
                f"Blended runs need the same {subject}, but {first.name} and {run.name} differ. "
                "Make one of them again with the other's [forecast] table."
            )


def _collect_backtests(
    experiment: ForecastExperiment, runs: dict[str, Run]
) -> list[BacktestResult]:
    panel, results = experiment.task.panel, []
    stored = {name: load_backtest_forecasts(run) for name, run in runs.items()}
    baseline_spec = replace(experiment.build_spec(), members={})
    for index, rows in enumerate(split_backtests(panel, experiment.config.forecast.backtests)):
        backtest = cut_backtest(panel, rows)
        forecasts = {name: each[index] for name, each in stored.items()}
        baselines = fit_forecaster(backtest.panel, baseline_spec).predict_members(backtest.panel)
        results.append(BacktestResult.from_forecasts(experiment, backtest, forecasts, baselines))
    return results
