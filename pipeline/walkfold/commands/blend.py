"""`walkfold blend`: a run that is the weighted sum of existing runs, without retraining."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, count
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from walkfold.commands.compare import diff_mappings, flatten_run_settings
from walkfold.commands.run_data import LoadedRuns, Tables, load_run_dataset, prepare_run_training
from walkfold.config.loading import TunedParams
from walkfold.core.cache import compute_digest, compute_file_digest
from walkfold.core.numerics import limit_threads
from walkfold.core.progress import log_info
from walkfold.core.training_set import TrainingSet
from walkfold.evaluation import evaluate_predictions
from walkfold.evaluation.scores import predict_named_baseline
from walkfold.experiment import iter_notices
from walkfold.featurize import TrainingData
from walkfold.forecasting.blend_runs import blend_forecasts
from walkfold.inference import Predictor
from walkfold.inference.builder import build_predictor
from walkfold.metrics import Scored
from walkfold.models.ensemble import Ensemble, EnsembleMember
from walkfold.models.postprocess import Postprocess
from walkfold.pipeline import export_artifacts
from walkfold.runs import Run
from walkfold.runs.run import METRICS_FILE
from walkfold.runs.storage import (
    StageTimer,
    build_input_files,
    build_run,
    describe_inputs,
    iter_identities,
    lock_run_directory,
    write_predictions,
)
from walkfold.splits import Fold, Folds
from walkfold.splits.folds import merge_validation_steps
from walkfold.splits.timeline import parse_cutoff_time
from walkfold.training import TrainingPlan
from walkfold.training.cross_validation import Predictions, blend_oof_predictions
from walkfold.training.ensemble_weights import compute_weighted_sum
from walkfold_features import Expr, FeatureSet, WalkfoldError, time_value

SHARED_TABLES = {
    "target": "target",
    "data": "data",
    "reading": "data",
    "hooks": "data",
    "until": "data",
    "api": "submission API",
    "refit": "way of refitting",
}
PREAMBLE = """\
# This run is a blend, which only `walkfold blend` repeats: metrics.json names its members.
# These are the first member's settings, with the features and side tables of all.
"""

Mismatch = tuple[str, str] | None
"""The aspect that two runs must share, and a description of the difference."""


@limit_threads(None)
def blend_runs(
    *runs: Run | str | PathLike[str],
    out: str | PathLike[str] | None = None,
    note: str | None = None,
    data: Any = None,
    tables: Tables = None,
) -> Run:
    """Fit blend weights on the runs' out-of-fold predictions, under the first one's metric.

    `data` and `tables` are needed only for frames, or moved files, that have left the cache.
    """
    members, timer = [Run.load(run) for run in runs], StageTimer()
    _require_distinct_runs(members)
    note = " + ".join(member.name for member in members) if note is None else note
    if any(member.is_forecast for member in members):
        return blend_forecasts(members, out, note, data, export_artifacts)
    loaded = [(member, member.predictor()) for member in members]
    _validate_inputs(loaded)
    first, predictors = members[0], [predictor for _, predictor in loaded]
    with timer("ingest"):
        dataset = load_run_dataset(loaded, data, tables)
    config = replace(first.experiment, name="blend", note=note, data=dataset.competition.data)
    merged: dict[str, Expr] = {}
    for member in members:
        _merge_expressions(merged, member.features.expressions)
    features = FeatureSet(merged, **first.features.keys.to_dict())
    member_params = (TunedParams(member.name, member.metrics) for member in members)
    tuned_params = max(member_params, key=lambda params: params.tuning_cutoff)
    with timer("split"):
        # The weights need only labels, so the members' features are not computed again.
        featureless = FeatureSet({"time": time_value()}, **features.keys.to_dict())
        labels, folds, plan = prepare_run_training(first, predictors[0], dataset, featureless)
    digests = [(each.name, compute_file_digest(each.folder / METRICS_FILE)) for each in members]
    code = first.read_user_code()
    input_identities = iter_identities(config, dataset, features, code)
    identities = (compute_digest(digests, identity) for identity in input_identities)
    files = build_input_files(config, features, code)
    files["experiment.toml"] = PREAMBLE + files["experiment.toml"]
    input_paths = [data, *config.input_paths]
    with lock_run_directory(out, "blend", identities, files, input_paths) as directory:
        if (directory / METRICS_FILE).exists():
            log_info(f"{directory} already holds this blend.")
            return Run.load(directory)
        with timer("validate"):
            fit = _fit_blend(labels, folds, plan, members)
            predictions = fit.out_of_fold, fit.holdout
            scores = evaluate_predictions(labels, folds, plan, *predictions, api=config.api)
            name = scores["holdout"]["baseline"]["name"]
            baselines = predict_named_baseline(name, labels, folds, plan, predictions, config.api)
            write_predictions(directory, dataset, labels.assets, *predictions, baselines)
        with timer("fit"):
            ensemble, columns = _merge_predictors(fit.weights * fit.scales, predictors, merged)
            cutoff = parse_cutoff_time(config.until, dataset.keys)
            build_predictor(ensemble, columns, labels, dataset, cutoff, config.refit).save(
                directory
            )
        notices = [*iter_notices(config, dataset, labels, folds, tuned_params)]
        scores |= describe_inputs(config, dataset, tuned_params)
        scores |= _describe_members(members, fit, notices)
        return export_artifacts(build_run(directory, plan.metric, timer, **scores), timer)


def _require_distinct_runs(runs: Sequence[Run]) -> None:
    if len(runs) < 2:
        raise WalkfoldError(f"A blend needs two or more runs, not {len(runs)}. Name more.")
    directories = [run.folder.resolve() for run in runs]
    for run, directory in zip(runs, directories, strict=True):
        if directories.count(directory) > 1:
            raise WalkfoldError(f"{run.name} is named twice. Name each run once.")


def _validate_inputs(loaded: LoadedRuns) -> None:
    """Require compatible settings and folds. `load_run_dataset` compares the data itself."""
    for (first, left), (other, right) in combinations(loaded, 2):
        mismatch = _find_setting_mismatch(first, other) or _find_fold_mismatch(first, other)
        if left.competition.kept_hooks != right.competition.kept_hooks:
            mismatch = mismatch or ("data", "the code of their hooks was edited")
        if mismatch:
            aspect, detail = mismatch
            raise WalkfoldError(
                f"Blended runs need the same {aspect}, but {first.name} and {other.name} differ: "
                f"{detail}. Make one of them again, with --params-from to skip its tuning."
            )


def _find_setting_mismatch(first: Run, other: Run) -> Mismatch:
    """Ignore side tables that only one run has, since the blend gets those of both."""
    unshared = first.experiment.data.tables.keys() ^ other.experiment.data.tables.keys()
    ignored = tuple(f"data.tables.{name}." for name in unshared)
    changes = diff_mappings(flatten_run_settings(first), flatten_run_settings(other))
    for key, values in changes.items():
        shared = SHARED_TABLES.get(key.partition(".")[0])
        if shared and not key.startswith(ignored):
            left, right = ("unset" if value is None else repr(value) for value in values)
            return shared, f"{key} is {left} against {right}"
    return None


def _find_fold_mismatch(first: Run, other: Run) -> Mismatch:
    # Only the validation rows matter: a sliding window blends well with an expanding one.
    folds = [run.metrics["folds"] for run in (first, other)]
    if len(folds[0]) != len(folds[1]):
        return "folds", f"{len(folds[0]) - 1} folds against {len(folds[1]) - 1}"
    for a, b in zip(*folds, strict=True):
        if a["valid"] != b["valid"]:
            return "folds", f"{a['name']} covers {a['span']} against {b['span']}"
    return None


def _merge_expressions(merged: dict[str, Expr], expressions: Mapping[str, Expr]) -> dict[str, str]:
    """Add `expressions` to `merged` and return their new names, numbered where names collide."""
    names = {}
    for name, expression in expressions.items():
        numbered = (f"{name}#{number}" for number in count(2))
        for candidate in chain([name], (each for each in numbered if each not in expressions)):
            if merged.setdefault(candidate, expression).digest == expression.digest:
                names[name] = candidate
                break
    return names


def _merge_predictors(
    weights: np.ndarray, predictors: Sequence[Predictor], merged: dict[str, Expr]
) -> tuple[Ensemble, dict[str, Expr]]:
    """Return the weighted sum of the predictors' ensembles, and its input columns."""
    parts = []
    for weight, predictor in zip(weights, predictors, strict=True):
        if not weight:
            continue
        expressions = predictor.features.expressions
        names = _merge_expressions(merged, expressions)
        inputs = {names[name]: expression for name, expression in expressions.items()}
        parts.append((weight, _rename_features(predictor.forecaster, names), inputs))
    return Ensemble.from_weighted_models(parts, Postprocess())


def _rename_features(ensemble: Ensemble, names: Mapping[str, str]) -> Ensemble:
    """Rename the `relative_to` and `scale_by` features, which a refit looks up by name."""

    def rename_in_model(model: EnsembleMember | Ensemble) -> EnsembleMember | Ensemble:
        if isinstance(model, Ensemble):
            return _rename_features(model, names)
        old = model.model_spec.target_transform
        offset, scale = (name and names[name] for name in (old.relative_to, old.scale_by))
        transform = replace(old, relative_to=offset, scale_by=scale)
        return replace(model, model_spec=replace(model.model_spec, target_transform=transform))

    parts = (replace(part, model=rename_in_model(part.model)) for part in ensemble.parts)
    return replace(ensemble, parts=tuple(parts))


@dataclass(frozen=True)
class _BlendFit:
    weights: np.ndarray
    scores: list[float]
    scales: np.ndarray
    """The factor applied to each run's predictions before weighting."""
    out_of_fold: Predictions
    holdout: Predictions


def _fit_blend(data: TrainingData, folds: Folds, plan: TrainingPlan, runs: list[Run]) -> _BlendFit:
    sample, block, predictions = _read_predictions(data, runs, "cv", folds.tuning)
    scales = _compute_scales(plan, runs, sample, predictions)
    for scale, predicted in zip(scales, predictions, strict=True):
        predicted *= scale
    plan = replace(plan, postprocess=Postprocess())
    weights, scores, out_of_fold = blend_oof_predictions(data, plan, sample, predictions, block)
    sample, block, predictions = _read_predictions(data, runs, "holdout", [folds.holdout])
    holdout = Predictions(sample, compute_weighted_sum(weights * scales, predictions), block)
    return _BlendFit(weights, scores, scales, out_of_fold, holdout)


def _read_predictions(
    data: TrainingData, runs: Sequence[Run], part: str, folds: Sequence[Fold]
) -> tuple[TrainingSet, np.ndarray, list[np.ndarray]]:
    """Return the validation rows of `folds`, their block indices and each run's predictions."""
    sample = data.select_all_rows(merge_validation_steps(folds))
    stored = (run.stored_predictions(part).select("time", "block", "prediction") for run in runs)
    frames = pl.collect_all(stored)
    for run, frame in zip(runs, frames, strict=True):
        if not np.array_equal(frame["time"], sample.time):
            raise WalkfoldError(
                f"The predictions of {run.name} are not for the rows that its folds hold now. "
                "Make it again, with --params-from to skip its tuning."
            )
    predictions = [frame["prediction"].to_numpy(writable=True) for frame in frames]
    return sample, frames[0]["block"].to_numpy(), predictions


def _compute_scales(
    plan: TrainingPlan, runs: Sequence[Run], sample: TrainingSet, predictions: Sequence[np.ndarray]
) -> np.ndarray:
    """Return factors that equalize the spread of differently post-processed runs, or ones.

    They apply only under a scale-invariant metric, where ranks would otherwise dominate returns.
    """
    scales = np.ones(len(runs))
    differs = [run.experiment.postprocess != runs[0].experiment.postprocess for run in runs]
    if any(differs):
        rows = Scored.from_samples(sample).replace_prediction(predictions[0])[sample.counts]
        if plan.metric(rows) == plan.metric(rows.replace_prediction(2 * rows.prediction)):
            spreads = np.array([predicted.std() for predicted in predictions])
            np.divide(spreads[0], spreads, out=scales, where=differs & (spreads > 0))
    return scales


def _describe_members(runs: Sequence[Run], fit: _BlendFit, notices: list[str]) -> dict[str, Any]:
    rows = zip(runs, fit.weights.tolist(), fit.scores, fit.scales.tolist(), strict=True)
    members = [
        {"model": run.name, "weight": weight, "score": score, "scale": scale}
        for run, weight, score, scale in rows
    ]
    unused = [f"{m['model']} adds nothing, and is left out." for m in members if not m["weight"]]
    return {"members": members, "trials": [], "notices": notices + unused}
