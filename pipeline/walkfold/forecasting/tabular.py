"""The folds as ordinary training data, for the stages that tune models and rank features.

Those stages then score the direct strategy, on the normalized target.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from walkfold.featurize import TrainingData
from walkfold.forecasting.backtest import cut_backtest, split_backtests
from walkfold.forecasting.chronos.planning import TIME_BUDGET_SHARE
from walkfold.forecasting.design import compute_design
from walkfold.forecasting.experiment import ForecastExperiment, reload_experiment
from walkfold.forecasting.panel import ForecastRows
from walkfold.forecasting.training import LabeledRows, label_rows, sample_labeled_rows
from walkfold.metrics import METRICS
from walkfold.models import Panel, Params
from walkfold.models.postprocess import Postprocess
from walkfold.runs import Run
from walkfold.splits import Fold, Folds, Timeline
from walkfold.training import TrainingPlan, cross_validate
from walkfold.training.cross_validation import CrossValidationResult
from walkfold.tuning import tune_models
from walkfold.tuning.tune import TuningResult
from walkfold_features import Keys, WalkfoldError


def tune_forecast_models(
    experiment: ForecastExperiment, fold_rows: Sequence[ForecastRows], study_directory: Path
) -> tuple[dict[str, list[Params]], TuningResult]:
    """Return the parameter sets that were given or found, by model, and the search's records."""
    config, tuning = experiment.config, TuningResult()
    top_count, search = config.ensemble.top or 1, config.search
    if experiment.chronos and search.seconds:
        search = replace(search, time_budget=f"{ceil((1 - TIME_BUDGET_SHARE) * search.seconds)}s")
    if search.trials != 0 and not all(each.tuned for each in config.trained_models.values()):
        stage_inputs = build_stage_inputs(experiment, fold_rows)
        tuning = tune_models(*stage_inputs, search, top_count, study_directory)
    tuned_params = {}
    for name, model_config in config.trained_models.items():
        found = [c.params for c in tuning.candidates if c.model_spec.model_class.name == name]
        tuned_params[name] = list(model_config.tuned) or found[:top_count]
    return tuned_params, tuning


def validate_forecast_model(
    run: Run, source: Any = None
) -> tuple[TrainingData, Folds, TrainingPlan, CrossValidationResult]:
    """Return the stage inputs of a finished run, and its first model fitted on the folds."""
    experiment = reload_experiment(run, source)
    if not experiment.config.trained_models:
        raise WalkfoldError(
            f"Features are ranked by a model that reads them, but {run.name} has only chronos. "
            "Add lightgbm to `models`."
        )
    *fold_rows, _ = split_backtests(experiment.task.panel, experiment.config.forecast.backtests)
    candidate = experiment.build_candidate(next(iter(experiment.config.trained_models)))
    stage_inputs = build_stage_inputs(experiment, fold_rows)
    return *stage_inputs, cross_validate(*stage_inputs, [candidate])


def build_stage_inputs(
    experiment: ForecastExperiment, fold_rows: Sequence[ForecastRows]
) -> tuple[TrainingData, Folds, TrainingPlan]:
    """Return the first three arguments of the tuning, training and evaluation stages."""
    spec, panel = experiment.build_spec(), experiment.task.panel
    plan = spec.build_plan(cut_backtest(panel, fold_rows[-1]).panel)
    segments: list[LabeledRows] = []
    for rows in fold_rows:
        backtest = cut_backtest(panel, rows)
        cut, weight = backtest.panel, np.ones(len(rows))
        segments += sample_labeled_rows(cut, plan, spec, is_recursive=[False])
        design = compute_design(cut, plan, cut.test_rows)
        segments.append(label_rows(cut.test_rows, design, backtest.target, weight, spec.metric))

    # Each segment of training or validation rows gets its own range of time.
    segment_times = [each.rows.steps + n * len(panel.times) for n, each in enumerate(segments)]
    table = Panel(
        tuple(plan.features),
        np.concatenate([each.design.features for each in segments]),
        np.concatenate(segment_times),
        np.concatenate([each.rows.series for each in segments]).astype(np.int32),
        np.concatenate([each.target for each in segments]),
        np.concatenate([each.weight for each in segments]),
    )
    times, starts = np.unique(table.time, return_index=True)
    timeline, assets = Timeline(Keys("time"), times, times), np.arange(panel.series_count)
    data = TrainingData(table, timeline, np.append(starts, len(table.time)), assets, len(times))
    steps = [times.searchsorted(np.unique(each)) for each in segment_times]
    folds = [Fold(f"Fold {n // 2 + 1}", steps[n], steps[n + 1]) for n in range(0, len(steps), 2)]

    models = experiment.config.trained_models
    model_specs = {name: experiment.build_candidate(name).model_spec for name in models}
    metric = METRICS["rmse" if spec.metric.loss == "l2" else "mae"]
    training_plan = TrainingPlan(model_specs, models, metric, Postprocess(), spec.seeds)
    return data, Folds(folds, folds[-1], folds[-1].train), training_plan
