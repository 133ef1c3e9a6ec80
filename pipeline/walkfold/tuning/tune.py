"""Searches the parameters of each model, and returns the candidates for the ensemble."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from walkfold.config.settings import DEFAULT_MODELS, ModelConfig, SearchConfig
from walkfold.core.progress import log_info
from walkfold.featurize import TrainingData
from walkfold.models import Model, Params, Range, Task
from walkfold.models.base import Dimension
from walkfold.models.ensemble import Candidate
from walkfold.models.outliers import clip_outliers
from walkfold.runs.migrations import has_pooled_trials, read_stored_recipes
from walkfold.splits import Fold, Folds
from walkfold.splits.folds import compute_block_starts
from walkfold.training import TrainingPlan
from walkfold.training.plan import SMALL_FIT_VALUE_COUNT
from walkfold.training.recipes import split_recipe
from walkfold.tuning.screening import RecipeScreening
from walkfold.tuning.trial_runner import FoldSamples, TrialResult, TrialRunner
from walkfold.tuning.workers import open_workers
from walkfold_features import WalkfoldError

SEARCH_ROWS = 50_000
"""Trials subsample the largest fold to this many rows, or to `SEARCH_ROW_FRACTION` if more."""
SEARCH_ROW_FRACTION = 1 / 6
VALIDATION_ROWS_PER_SEARCH_ROW = 3
FINALISTS_ROWS_PER_SEARCH_ROW = 3
MAX_TOP_COUNT = 3


@dataclass
class TuningResult:
    candidates: list[Candidate] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def tune_models(
    data: TrainingData,
    folds: Folds,
    plan: TrainingPlan,
    search: SearchConfig,
    top_count: int | None = None,
    study_directory: Path | None = None,
) -> TuningResult:
    """Return up to `top_count` candidates for each model. Only `folds.tuning` is read.

    A search resumes from the trials in `study_directory`. By default, trials are not kept.
    """
    result, deadline = TuningResult(), time.monotonic() + (search.seconds or inf)
    untuned_names = [name for name in plan.model_specs if not plan.model_configs[name].tuned]
    searched_names = untuned_names if search.trials != 0 else []
    get_samples = cache(partial(_subsample_folds, data, folds.tuning, plan, search))
    block_starts = compute_block_starts(folds.tuning, data.timeline.times)
    recipes = read_stored_recipes(study_directory) if study_directory else None
    has_choices = len(plan.transforms) > 1 or plan.recency_choices
    needs_choice = searched_names or plan.has_declared_choices
    if not recipes and has_choices and needs_choice:
        samples = get_samples()["search"]
        step_count = sum(len(np.unique(valid.time)) for _, valid in samples)
        kept_fraction = step_count / sum(len(fold.valid) for fold in folds.tuning)
        horizon = round(data.timeline.horizon_steps * kept_fraction)
        recipes = RecipeScreening(plan, samples, block_starts, horizon).select_recipes()
    recipes = recipes or [plan.default_recipe]
    defaults = {name: plan.build_default_candidate(name, recipes[0]) for name in plan.model_specs}
    best_params = {name: [defaults[name].params] for name in untuned_names}
    if searched_names:
        from walkfold.tuning.search import ModelSearch, StoredStudy  # Optuna is slow to import.

        top_count = top_count or _choose_top_count(search)
        searches = [ModelSearch(name, plan, search, top_count) for name in searched_names]
        # Small spaces come first, so that their unused time goes to the larger ones.
        searches.sort(key=lambda model_search: len(model_search.space))
        specs = {name: candidate.model_spec for name, candidate in defaults.items()}
        runner = TrialRunner(specs, plan.metric, plan.postprocess, get_samples())
        # Pooled scores and block means are not comparable, so a study continues as it began.
        if not (study_directory and has_pooled_trials(study_directory)):
            runner.block_starts = block_starts
        rerank = get_samples()["search"] is not get_samples()["final"]
        is_large = max(runner.count_values("search")) > SMALL_FIT_VALUE_COUNT
        width = len(data.panel.names) if is_large else None
        with (
            TemporaryDirectory(prefix="walkfold-") as temporary,
            open_workers(runner, search) as workers,
        ):
            study = StoredStudy(study_directory or Path(temporary), workers, recipes)
            for index, each in enumerate(searches):
                seconds = max(1e-3, deadline - time.monotonic()) / (len(searches) - index)
                best = best_params[each.name] = each.run_search(study, seconds, rerank, width)
                result.trials += [trial.to_record() for trial in each.trials]
                result.notices += _iter_notices(each.model_class(Task()), each.space, best)
                if each.has_stopped_early:
                    log_info(f"Tuning {each.name} stopped early: no trial beat its defaults.")
        if _is_ramps_redundant(plan, {each.name: each.best_result for each in searches}):
            best_params["ramps"] = []
    for name in plan.model_specs:
        if name not in best_params:
            result.candidates += _build_tuned_candidates(plan, name, recipes[0], data.panel.names)
            continue
        pairs = [(params, recipes[0]) for params in best_params[name]]
        pairs += product(best_params[name][:1], recipes[1:])
        result.candidates += [plan.build_candidate(name, *pair) for pair in pairs]
    if not result.candidates:
        raise WalkfoldError(
            f"No trial has a defined {plan.metric.name}: the predictions or the labels are "
            "constant. Check the features with `walkfold check`."
        )
    # On noisy labels the best trial often overfits the folds, so the defaults remain a candidate.
    name, untuned = next(iter(defaults.items()))
    if name in searched_names and untuned not in result.candidates:
        result.candidates.append(untuned)
    return result


def _is_ramps_redundant(plan: TrainingPlan, results: Mapping[str, TrialResult | None]) -> bool:
    """ramps is ridge with nonlinear terms, so by default it is a member only if they gain."""
    if plan.model_configs != dict.fromkeys(DEFAULT_MODELS, ModelConfig()):
        return False
    ramps, ridge = results.get("ramps"), results.get("ridge")
    return bool(ramps and ridge and not ramps.may_outperform(ridge, plan.metric))


def _build_tuned_candidates(
    plan: TrainingPlan, name: str, default_recipe: Params, feature_names: Sequence[str]
) -> Iterator[Candidate]:
    """A `tuned` table keeps its recipe, except for settings that this run declares."""
    config, defaults = plan.model_configs[name], plan.model_specs[name].model_class.defaults
    for params, recipe in map(split_recipe, config.tuned):
        references = {recipe.get(key) for key in ("scale_by", "relative_to")} if recipe else set()
        if recipe is None or references - {None, "", *feature_names}:
            recipe = default_recipe
        elif plan.declared_keys:
            recipe = {k: v for k, v in recipe.items() if k not in plan.declared_keys} | {
                k: v for k, v in default_recipe.items() if k in plan.declared_keys
            }
        yield plan.build_candidate(name, defaults | params | config.params, recipe)


def _iter_notices(
    model: Model, space: Mapping[str, Dimension], best: list[Params]
) -> Iterator[str]:
    if not best:
        yield f"{model.name} is left out: no trial's score was defined."
    for name, values in space.items() if best else ():
        if not isinstance(values, Range):
            continue
        outside_value = values.find_value_beyond_bound(best[0][name])
        if outside_value is not None and _accepts_params(model, {name: outside_value}):
            yield (
                f"The best {model.name} has {name} = {best[0][name]:.4g}, on a bound of "
                f"{values.low:g} to {values.high:g}. A wider range may do better."
            )


def _accepts_params(model: Model, params: Params) -> bool:
    try:
        model.check(params)
    except WalkfoldError:
        return False
    return True


def _choose_top_count(search: SearchConfig) -> int:
    """Selection bias grows with the number of trials, and averaging the best few reduces it."""
    if search.trials is None or search.sampler == "h-entropy":
        return MAX_TOP_COUNT
    return min(MAX_TOP_COUNT, 1 + search.trials // 10)


def _subsample_folds(
    data: TrainingData, folds: list[Fold], plan: TrainingPlan, search: SearchConfig
) -> dict[str, FoldSamples]:
    """Return each fold's training and validation rows, for the trials and for the finalists."""
    max_rows = max(data.count_rows(fold.train) for fold in folds)
    search_rows = max(SEARCH_ROWS, SEARCH_ROW_FRACTION * max_rows / plan.stride)
    search_stride = search.every or max_rows / search_rows
    valid_rows = sum(data.count_rows(fold.valid) for fold in folds)
    needs_history = any(spec.model_class.needs_history for spec in plan.model_specs.values())

    def select_rows(stride: float) -> FoldSamples:
        valid_stride = valid_rows * stride / (VALIDATION_ROWS_PER_SEARCH_ROW * max_rows)
        valid_stride = max(1, valid_stride, min(stride, plan.stride))
        train = [data.select_trainable_rows(fold.train, stride) for fold in folds]
        valid = [data.select_all_rows(fold.valid, valid_stride) for fold in folds]
        if not plan.class_count:  # One extreme label would decide every comparison.
            valid = [replace(each, target=clip_outliers(each.target, each.asset)) for each in valid]
        pairs = list(zip(train, valid, strict=True))
        return pairs if needs_history else [(a.detached(), b.detached()) for a, b in pairs]

    final = select_rows(max(plan.stride, search_stride / FINALISTS_ROWS_PER_SEARCH_ROW))
    # A second ranking is worthwhile only if the first is clearly cheaper.
    is_cheaper = search_stride >= (1.01 if search.every else 1.5) * plan.stride
    return {"search": select_rows(search_stride) if is_cheaper else final, "final": final}
