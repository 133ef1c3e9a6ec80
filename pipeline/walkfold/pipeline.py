"""The stages of a run, in order."""

from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from walkfold.config.loading import TunedParams
from walkfold.core.numerics import limit_threads
from walkfold.core.progress import log_info
from walkfold.evaluation import evaluate_predictions
from walkfold.evaluation.diagnostics import compute_diagnostics
from walkfold.evaluation.leaks import require_no_label_copy
from walkfold.evaluation.scores import predict_named_baseline
from walkfold.experiment import (
    Inputs,
    collect_user_code,
    describe_column_roles,
    iter_notices,
    load_inputs,
    prepare_training,
)
from walkfold.featurize import build_training_data
from walkfold.forecasting.settings import is_forecast
from walkfold.inference import Predictor
from walkfold.inference.builder import build_predictor
from walkfold.metrics import METRICS
from walkfold.report import write_report
from walkfold.runs import Run
from walkfold.runs.migrations import load_resumable_inputs
from walkfold.runs.run import METRICS_FILE
from walkfold.runs.storage import (
    StageTimer,
    build_input_files,
    build_run,
    describe_inputs,
    iter_identities,
    lock_run_directory,
    read_identity,
    write_metrics,
    write_predictions,
)
from walkfold.splits import split_folds
from walkfold.splits.timeline import parse_cutoff_time
from walkfold.submission import export_run
from walkfold.submission.chronos_dataset import WheelDownloadError
from walkfold.training import (
    build_training_plan,
    cross_validate,
    fit_final_ensemble,
    predict_holdout,
)
from walkfold.tuning import tune_models
from walkfold_features import WalkfoldError


def run(
    source: Any = None,
    out: str | PathLike[str] | None = None,
    *,
    params_from: Run | str | PathLike[str] | None = None,
    quick: bool = False,
    **settings: Any,
) -> Run:
    """Tune, score and export a model for an experiment.toml, a data directory or a frame.

    `settings` are the keys of experiment.toml, tables as dicts. `features` may also hold
    expressions, and `tables` the side tables of a frame. Repeating a call resumes it. `quick`
    replaces the search with one fit of the model `ramps`.

    For a forecasting competition it also writes submission.csv. With frames, that takes `test`
    and optionally `sample_submission`, or `forecast={"horizon": n}`.
    """
    if is_forecast(source, settings):
        from walkfold.forecasting.pipeline import run_forecast

        source_run = Run.load(params_from) if params_from else None
        return run_forecast(source, out, settings, export_artifacts, source_run, quick)
    timer, tuned_params = StageTimer(), _load_tuned_params(params_from)
    with timer("ingest"):
        config, dataset, roles, features = _load_run_inputs(
            source, out, tuned_params=tuned_params, quick=quick, **settings
        )
    metric, code = METRICS[str(config.metric)], collect_user_code(config)
    cutoff = parse_cutoff_time(config.until, dataset.keys)
    with limit_threads(config.threads), ExitStack() as stack:
        with timer("features"):
            data = build_training_data(dataset, features, metric.columns, cutoff)
        with timer("split"):
            folds = split_folds(data.timeline, config.split, config.training.start)
            plan = build_training_plan(data, folds, config)
            require_no_label_copy(data, dataset, roles, features)
        identities = iter_identities(config, dataset, features, code)
        files, inputs = build_input_files(config, features, code), [source, *config.input_paths]
        lock = lock_run_directory(out, str(config.name), identities, files, inputs)
        directory = stack.enter_context(lock)
        if (directory / METRICS_FILE).exists():
            log_info(f"{directory} already holds this run. `walkfold record` can change its note.")
            return Run.load(directory)
        for line in (dataset.summary, *describe_column_roles(config, dataset, roles, features)):
            log_info(str(line))
        with timer("tune"):
            top_count, study = config.ensemble.top, directory / "study"
            tuning = tune_models(data, folds, plan, config.search, top_count, study)
        with timer("validate"):
            cv = cross_validate(data, folds, plan, tuning.candidates)
        with timer("holdout"):
            holdout, untuned = predict_holdout(data, folds, plan, cv)
            entries = evaluate_predictions(
                data, folds, plan, cv.out_of_fold, holdout, untuned, config.api
            )
            name, parts = entries["holdout"]["baseline"]["name"], (cv.out_of_fold, holdout)
            baselines = predict_named_baseline(name, data, folds, plan, parts, config.api)
            write_predictions(directory, dataset, data.assets, *parts, baselines)
        with timer("diagnose"):
            compute_diagnostics(data, folds, plan, cv).save(directory)
        with timer("fit"):
            final_plan = replace(plan, postprocess=cv.postprocess)
            ensemble, columns = fit_final_ensemble(
                data, folds, final_plan, cv.weighted_candidates, features.expressions
            )
            build_predictor(ensemble, columns, data, dataset, cutoff, config.refit).save(directory)
        notices = [*iter_notices(config, dataset, data, folds, tuned_params), *tuning.notices]
        entries |= describe_inputs(config, dataset, tuned_params)
        entries["postprocess"] = cv.postprocess.describe_steps(data.panel.names)
        entries |= {"members": cv.describe_members(), "trials": tuning.trials, "notices": notices}
        return export_artifacts(build_run(directory, metric, timer, **entries), timer)


def fit(
    source: Any = None,
    *,
    params_from: Run | str | PathLike[str] | None = None,
    quick: bool = False,
    **settings: Any,
) -> Predictor:
    """Return the predictor that `run` would store, without its scores, report and kernel."""
    if is_forecast(source, settings):
        raise WalkfoldError(
            "fit() returns a predictor of ticks, but this is a forecasting task. Call run(), and "
            "then its submission()."
        )
    tuned_params = _load_tuned_params(params_from)
    with ExitStack() as stack:
        temporary = TemporaryDirectory(prefix="walkfold-", ignore_cleanup_errors=True)
        settings["temporary_directory"] = Path(stack.enter_context(temporary))
        config, dataset, roles, features = load_inputs(
            source, tuned_params=tuned_params, quick=quick, **settings
        )
        stack.enter_context(limit_threads(config.threads))
        data, folds, plan = prepare_training(config, dataset, features)
        for line in describe_column_roles(config, dataset, roles, features):
            log_info(line)
        require_no_label_copy(data, dataset, roles, features)
        tuning = tune_models(data, folds, plan, config.search, config.ensemble.top)
        for notice in (*iter_notices(config, dataset, data, folds, tuned_params), *tuning.notices):
            log_info(notice)
        weighted = [(1.0, tuning.candidates[0])]
        if len(tuning.candidates) > 1 or plan.baselines or plan.postprocess_config:
            cv = cross_validate(data, folds, plan, tuning.candidates)
            weighted, plan = cv.weighted_candidates, replace(plan, postprocess=cv.postprocess)
        ensemble, columns = fit_final_ensemble(data, folds, plan, weighted, features.expressions)
        cutoff = parse_cutoff_time(config.until, dataset.keys)
        return build_predictor(ensemble, columns, data, dataset, cutoff, config.refit)


def export_artifacts(result: Run, timer: StageTimer) -> Run:
    with timer("export"):
        try:
            export_run(result)
        except WheelDownloadError as error:  # The submission does not depend on the kernel.
            log_info(str(error))
    with timer("report"):
        write_report(result)
    return write_metrics(result)


def _load_run_inputs(source: Any, out: str | PathLike[str] | None, **settings: Any) -> Inputs:
    """Load the inputs as the run in `out`, or that of a stored experiment.toml, loaded them."""
    is_settings_file = isinstance(source, str | PathLike) and Path(source).name == "experiment.toml"
    directory = out or (Path(source).parent if is_settings_file else None)
    if not (identity := directory and read_identity(Path(directory))):
        return load_inputs(source, **settings)

    def matches_stored_run(inputs: Inputs) -> bool:
        config, dataset, _, features = inputs
        return identity in iter_identities(config, dataset, features, collect_user_code(config))

    return load_resumable_inputs(
        lambda infer_time: load_inputs(source, infer_time=infer_time, **settings),
        matches_stored_run,
    )


def _load_tuned_params(params_from: Run | str | PathLike[str] | None) -> TunedParams | None:
    if not params_from:
        return None
    source_run = Run.load(params_from)
    has_baselines = source_run.experiment.ensemble.baselines
    return TunedParams(source_run.name, source_run.metrics, has_baselines)
