"""The stages of a forecasting run, in order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from walkfold.core.cache import compute_digest
from walkfold.core.numerics import limit_threads
from walkfold.core.progress import log_info, track_progress
from walkfold.forecasting.backtest import cut_backtest, split_backtests
from walkfold.forecasting.blend import Blend, cross_fit_blends
from walkfold.forecasting.chronos.planning import describe_spec
from walkfold.forecasting.experiment import ForecastExperiment, load_forecast_experiment
from walkfold.forecasting.panel import ForecastRows
from walkfold.forecasting.predictor import ForecastPredictor, list_categories
from walkfold.forecasting.results import BacktestResult, Finisher, write_results
from walkfold.forecasting.storage import lock_forecast_directory
from walkfold.forecasting.tabular import tune_forecast_models
from walkfold.forecasting.training import ForecasterSpec, fit_forecaster
from walkfold.runs import Run
from walkfold.runs.run import METRICS_FILE
from walkfold.runs.storage import StageTimer, build_run
from walkfold_features.serialization.files import write_atomically

CHECKPOINT_PREFIX = "backtest-"


def run_forecast(
    source: Any,
    out: str | PathLike[str] | None,
    settings: Mapping[str, Any],
    finish: Finisher,
    params_from: Run | None = None,
    quick: bool = False,
) -> Run:
    timer = StageTimer()
    with timer("ingest"):
        experiment = load_forecast_experiment(source, settings, params_from, quick)
    config, task, panel = experiment.config, experiment.task, experiment.task.panel
    plan = experiment.build_spec().build_plan(panel)
    backtest_rows = split_backtests(panel, config.forecast.backtests)
    with (
        limit_threads(config.threads),
        lock_forecast_directory(out, experiment, plan, source=source) as directory,
    ):
        if (directory / METRICS_FILE).exists():
            log_info(f"{directory} already holds this run. `walkfold record` can change its note.")
            return Run.load(directory)
        log_info(str(task))
        if experiment.chronos:
            log_info(describe_spec(experiment.chronos))
        study = directory / "study"
        with timer("tune"):
            tuned_params, tuning = tune_forecast_models(experiment, backtest_rows[:-1], study)
            spec = experiment.build_spec(tuned_params)
        with timer("validate"):
            results = _run_backtests(experiment, spec, backtest_rows, study)
            blends = cross_fit_blends([result.members for result in results])
            if spec.fit_per_origin:  # Fitted weights would carry later rows to earlier origins.
                blends = [_average_models(spec)] * len(blends)
        with timer("fit"), track_progress("Fitting the final model", 1) as advance:
            members = {n: each for n, each in spec.members.items() if n in blends[-1].weights}
            parts = [(fit_forecaster(panel, replace(spec, members=members), advance), blends[-1])]
            predictor = ForecastPredictor(
                task.config, config.reading, list_categories(panel), parts
            )
        with timer("forecast"):
            entries = write_results(directory, experiment, results, blends, predictor)
        for member in entries["members"]:
            member |= spec.describe_member(member["model"])
        entries |= {"tuned_params": tuned_params, "trials": tuning.trials}
        entries["notices"] += tuning.notices
        run = finish(build_run(directory, spec.metric, timer, **entries), timer)
        for checkpoint in study.glob(f"{CHECKPOINT_PREFIX}*"):
            checkpoint.unlink()
        return run


def _run_backtests(
    experiment: ForecastExperiment,
    spec: ForecasterSpec,
    backtest_rows: Sequence[ForecastRows],
    checkpoint_directory: Path,
) -> list[BacktestResult]:
    """Forecast each backtest as the test rows are forecast. An interrupted run keeps those done."""
    results = []
    with track_progress("Backtesting", len(backtest_rows)) as advance:
        for number, rows in enumerate(backtest_rows):
            backtest = cut_backtest(experiment.task.panel, rows)
            # A resumed search under a time budget may end with other parameters.
            digest = compute_digest(number, [spec.describe_member(name) for name in spec.members])
            checkpoint = checkpoint_directory / f"{CHECKPOINT_PREFIX}{digest}.parquet"
            if (forecasts := _load_checkpoint(checkpoint)) is None:
                forecaster = fit_forecaster(backtest.panel, spec, advance)
                forecasts = forecaster.predict_members(backtest.panel)
                with write_atomically(checkpoint) as temporary_path:
                    pl.DataFrame(forecasts).write_parquet(temporary_path)
            else:
                advance(1)
            baselines = {name: each for name, each in forecasts.items() if name not in spec.members}
            results.append(
                BacktestResult.from_forecasts(experiment, backtest, forecasts, baselines)
            )
    return results


def _load_checkpoint(path: Path) -> dict[str, np.ndarray] | None:
    """Return None for a missing or damaged file, whose backtest is then run again."""
    try:
        return {each.name: each.to_numpy() for each in pl.read_parquet(path, glob=False)}
    except (OSError, pl.exceptions.PolarsError):
        return None


def _average_models(spec: ForecasterSpec) -> Blend:
    names = [name for name, member in spec.members.items() if member.candidate or member.chronos]
    names = names or [*spec.members]
    return Blend(dict.fromkeys(names, 1 / len(names)))
