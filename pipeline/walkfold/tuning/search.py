"""The search for one model: subsampled trials in fixed batches, then finalists on more rows."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from math import inf, isfinite, log2, prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from walkfold.config.settings import SearchConfig
from walkfold.core.cache import compute_digest
from walkfold.core.progress import track_progress
from walkfold.models.base import Dimension, Params, Range
from walkfold.runs.migrations import find_inherited_trials
from walkfold.training import TrainingPlan
from walkfold.tuning.h_entropy import HEntropySampler, TopK
from walkfold.tuning.trial_runner import TrialResult, TrialSpec, Workers
from walkfold_features.serialization.archive import FORMAT_VERSION, check_version
from walkfold_features.serialization.files import write_text

SPEC_KEYS = ("model", "params", "fidelity", "seeds", "pinned", "bars")
RESULT_KEYS = ("params", "scores", "pruned", "seconds", "is_block_mean", "segment_scores")
"""The stored keys of TrialSpec's and TrialResult's fields. The former determine file names."""
STARTUP_TRIALS = 8
TRIALS_BEFORE_PRUNING = 4
SEARCH_BUDGET_FRACTION = 0.7
"""The finalists get the rest."""
MAX_COST_RATIO = 4
"""On large folds, the cost limit of a starting point relative to the defaults, until a trial beats
them, and that of a finalist relative to the best trial."""
MAX_REDUCED_COST_RATIO = 10
"""Up to this cost, a deferred starting point is first tried with the defaults' binning."""
REDUCED_FEATURE_COUNT = 32


class TrialSampler:
    """Seeds its sampler by trial number, so that the search does not depend on the workers."""

    def __init__(
        self,
        space: Mapping[str, Dimension],
        starts: Sequence[Params],
        sampler: str,
        seed: int,
        k: int,
    ) -> None:
        self.distributions = {name: _to_distribution(values) for name, values in space.items()}
        self.sampler, self.seed, self.k = sampler, seed, k
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(direction="maximize")
        self.trial_count = 0
        for start in starts:
            self.study.enqueue_trial(restrict_to_space(start, space))

    def ask(self) -> optuna.Trial:
        self.study.sampler = self._build_sampler()
        self.trial_count += 1
        return self.study.ask(self.distributions)

    def tell(self, trial: optuna.Trial, objectives: list[float], pruned: bool) -> None:
        """`objectives` has one value for each fold that the trial ran."""
        if np.isfinite(objectives[-1]) and not pruned:
            self.study.tell(trial, objectives[-1])
            return
        if np.isfinite(objectives[-1]):
            trial.report(objectives[-1], len(objectives))
        self.study.tell(trial, state=TrialState.PRUNED)

    def select_diverse_params(self) -> list[Params]:
        """Return the Bayes action of H-Entropy Search, or nothing for another sampler."""
        sampler = self._build_sampler()
        finished = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        if isinstance(sampler, HEntropySampler) and self.distributions and len(finished) > 1:
            return sampler.bayes_action(self.study)
        return []

    def _build_sampler(self) -> BaseSampler:
        seed = int(np.random.SeedSequence([self.seed, self.trial_count]).generate_state(1)[0])
        if self.sampler == "random":
            return RandomSampler(seed)
        if self.sampler == "h-entropy":
            return HEntropySampler(TopK(k=self.k), seed=seed, startup_trials=STARTUP_TRIALS)
        return TPESampler(seed=seed, n_startup_trials=STARTUP_TRIALS)


@dataclass(frozen=True)
class Trial:
    model: str
    number: int
    fidelity: str
    proposed_params: Params
    result: TrialResult

    def to_record(self) -> dict[str, Any]:
        """Return a row of the run's table of trials."""
        score = self.result.score
        state = "pruned" if self.result.pruned else "complete" if isfinite(score) else "undefined"
        return {
            "model": self.model,
            "number": self.number,
            "fidelity": self.fidelity,
            "state": state,
            "score": score,
            "seconds": self.result.seconds,
            "params": self.result.params,
        }


class StoredTrial(NamedTuple):
    spec: TrialSpec
    result: TrialResult
    starting_points: list[Params] | None
    """Those of the study, or None in a study of an earlier release."""


@dataclass(frozen=True)
class StoredStudy:
    """One file for each finished trial. The search is deterministic, so it resumes by replay."""

    directory: Path
    workers: Workers
    recipes: Sequence[Params] = ({},)
    """Stored with each trial, so that a resumed search needs no screening."""

    def run_trials(
        self, specs: list[TrialSpec], starting_points: list[Params], on_finish: Callable[[], None]
    ) -> list[TrialResult]:
        """Return the result of each trial, running only those that are not stored."""
        paths = [self._get_path(spec) for spec in specs]
        results = {path: trial.result for path in paths if (trial := _read_trial(path))}
        pending = {p: spec for p, spec in zip(paths, specs, strict=True) if p not in results}
        for spec, result in self.workers(list(pending.values())) if pending else ():
            outcome = dict(zip(RESULT_KEYS, astuple(result), strict=True))
            record = {"version": FORMAT_VERSION, "job": _dump_spec(spec), "outcome": outcome}
            text = json.dumps(
                record | {"starting_points": starting_points, "recipes": self.recipes}
            )
            write_text(path := self._get_path(spec), text)
            # As a resumed search would read it: JSON turns tuples into lists.
            results[path] = TrialResult(*json.loads(text)["outcome"].values())
            on_finish()
        for _ in range(len(specs) - len(pending)):
            on_finish()
        return [results[path] for path in paths]

    def load_search_trials(self, model_name: str) -> list[StoredTrial]:
        trials = filter(None, map(_read_trial, sorted(self.directory.glob("*.json"))))
        return [t for t in trials if (t.spec.model, t.spec.fidelity) == (model_name, "search")]

    def _get_path(self, spec: TrialSpec) -> Path:
        return self.directory / f"{compute_digest(_dump_spec(spec))}.json"


class ModelSearch:
    """The search for the `top_count` best parameter sets of `plan.model_specs[name]`."""

    def __init__(self, name: str, plan: TrainingPlan, search: SearchConfig, top_count: int) -> None:
        self.name, self.search, self.top_count = name, search, top_count
        self.model_class, self.config = plan.model_specs[name].model_class, plan.model_configs[name]
        self.metric, self.seed = plan.metric, plan.seeds[0]
        self.default_params = self.config.get_default_params(self.model_class)
        self.space = self.config.get_search_space(self.model_class)
        self.starting_points = list(self.model_class.starting_points)
        self.trials: list[Trial] = []
        self.has_stopped_early = False
        self.best_result: TrialResult | None = None
        self._deferred: list[Params] = []
        self._stored_count = 0

    def run_search(
        self, study: StoredStudy, seconds: float, rerank: bool, large_width: int | None = None
    ) -> list[Params]:
        """Return the best parameter sets, best first.

        `large_width` is the feature count of large folds, on which costly trials are limited.
        """
        stored = study.load_search_trials(self.name)
        recorded = (t.starting_points for t in stored if t.starting_points is not None)
        self.starting_points = next(recorded, self.starting_points)
        self._stored_count = len(stored)
        limits_cost = large_width and all(trial.starting_points is not None for trial in stored)
        starts = [self.default_params | start for start in ({}, *self.starting_points)]
        starts = self._defer_costly_starts(starts, large_width or 1) if limits_cost else starts
        sampler = self._create_sampler(stored, starts)
        self._run_batches(study, sampler, seconds * (SEARCH_BUDGET_FRACTION if rerank else 1))
        if diverse := sampler.select_diverse_params():
            ranked = self._rerank_finalists(
                study, [self.default_params | params for params in diverse]
            )
        elif rerank:
            finalists = self._rank_trials(self.trials)[: max(self.top_count, self.search.finalists)]
            params = [trial.proposed_params for trial in finalists]
            if limits_cost and params:
                max_cost = MAX_COST_RATIO * _estimate_cost(params[0])
                params[self.top_count :] = [
                    each for each in params[self.top_count :] if _estimate_cost(each) <= max_cost
                ]
            ranked = self._rerank_finalists(study, params)
        else:
            ranked = self._rank_trials(self.trials)
        self.best_result = ranked[0].result if ranked else None
        return [self.default_params | trial.result.params for trial in ranked[: self.top_count]]

    def _defer_costly_starts(self, starts: list[Params], feature_count: int) -> list[Params]:
        """Return the cheap `starts`, and reduced versions of the moderately costly ones."""
        defaults, cheap = self.default_params, []
        reduced: Params = {key: defaults[key] for key in ("max_bin", "screen") if key in defaults}
        if "feature_fraction" in defaults:
            reduced["feature_fraction"] = min(1.0, max(0.2, REDUCED_FEATURE_COUNT / feature_count))
        for start in starts:
            ratio = _estimate_cost(start) / _estimate_cost(defaults)
            self._deferred += [start] * (ratio > MAX_COST_RATIO)
            if ratio <= MAX_REDUCED_COST_RATIO:
                cheap.append(start | reduced if ratio > MAX_COST_RATIO else start)
        return cheap

    def _create_sampler(self, stored: list[StoredTrial], starts: list[Params]) -> TrialSampler:
        """Return a sampler with the inherited trials told and the other starting points queued."""
        legacy = [trial for trial in stored if trial.starting_points is None]
        indices = find_inherited_trials(
            [trial.spec.params for trial in legacy],
            [restrict_to_space(start, self.space) for start in starts],
            self.model_class.defaults,
        )
        inherited = [legacy[index] for index in indices]
        inherited.sort(key=lambda t: self.default_params | t.spec.params != self.default_params)
        tried = [self.default_params | trial.spec.params for trial in inherited]
        starts = tried + [start for start in starts if start not in tried]
        sampler = TrialSampler(self.space, starts, self.search.sampler, self.seed, self.top_count)
        for spec, result, _ in inherited:
            sampler.tell(sampler.ask(), self._compute_objectives(result), result.pruned)
            self._record_trial(spec, result)
        return sampler

    def _run_batches(self, study: StoredStudy, sampler: TrialSampler, seconds: float) -> None:
        choices = [inf if isinstance(v, Range) else len(v) for v in self.space.values()]
        # A sampler may repeat itself, so a small grid gets more asks than it has points.
        limit = min(self.search.trials or inf, 1 + 10 * (prod(choices) - 1))
        deadline = time.monotonic() + seconds
        with track_progress(f"Tuning {self.name}", 1) as advance:
            while len(self.trials) < limit:
                start = time.monotonic()
                size = int(min(self.search.batch, limit - len(self.trials)))
                self._run_batch(study, sampler, size, lambda: advance(1 / limit))
                elapsed = time.monotonic() - start
                advance(max(0, elapsed / seconds - size / limit))
                if time.monotonic() + elapsed / 2 > deadline:
                    break
                if self._has_beaten_defaults():
                    while self._deferred:
                        sampler.study.enqueue_trial(
                            restrict_to_space(self._deferred.pop(), self.space)
                        )
                elif max(self.search.early_stopping or inf, self._stored_count) <= len(self.trials):
                    self.has_stopped_early = len(self.trials) < limit
                    break

    def _has_beaten_defaults(self) -> bool:
        ranked = self._rank_trials(self.trials)
        return not ranked or ranked[0].result.may_outperform(self.trials[0].result, self.metric)

    def _run_batch(
        self, study: StoredStudy, sampler: TrialSampler, size: int, on_finish: Callable[[], None]
    ) -> None:
        proposals = [sampler.ask() for _ in range(size)]
        thresholds = self._compute_thresholds() if self.search.prune else ()
        specs = [
            self._build_spec(self.default_params | trial.params, "search", thresholds)
            for trial in proposals
        ]
        results = study.run_trials(specs, self.starting_points, on_finish)
        for trial, spec, result in zip(proposals, specs, results, strict=True):
            sampler.tell(trial, self._compute_objectives(result), result.pruned)
            self._record_trial(spec, result)

    def _rerank_finalists(self, study: StoredStudy, finalists: list[Params]) -> list[Trial]:
        specs = [self._build_spec(params, "final") for params in finalists]
        with track_progress(f"Ranking the {self.name} finalists", len(specs)) as advance:
            results = study.run_trials(specs, self.starting_points, lambda: advance(1))
        return self._rank_trials(
            [self._record_trial(*pair) for pair in zip(specs, results, strict=True)]
        )

    def _compute_objectives(self, result: TrialResult) -> list[float]:
        return [self.metric.to_objective(score) for score in result.scores]

    def _record_trial(self, spec: TrialSpec, result: TrialResult) -> Trial:
        self.trials.append(Trial(spec.model, len(self.trials), spec.fidelity, spec.params, result))
        return self.trials[-1]

    def _build_spec(
        self, params: Params, fidelity: str, thresholds: tuple[float, ...] = ()
    ) -> TrialSpec:
        seeds = tuple(range(self.seed, self.seed + self.search.replicates))
        fixed_params = (*self.config.params, *(self.config.space or ()))
        return TrialSpec(self.name, params, fidelity, seeds, fixed_params, thresholds)

    def _compute_thresholds(self) -> tuple[float, ...]:
        """Return quantiles of the completed trials, which rise with each fold to the median."""
        completed = [trial.result.scores for trial in self.trials if not trial.result.pruned]
        completed = [scores for scores in completed if np.isfinite(scores).all()]
        if len(completed) < TRIALS_BEFORE_PRUNING:
            return ()
        objectives = np.vectorize(self.metric.to_objective)(completed).T[:-1]
        levels = 0.5 * np.arange(1, len(objectives) + 1) / max(1, len(objectives))
        return tuple(float(np.quantile(*pair)) for pair in zip(objectives, levels, strict=True))

    def _rank_trials(self, trials: list[Trial]) -> list[Trial]:
        """Return the distinct completed trials with a defined score, best first."""
        distinct = {
            repr(trial.result.params): trial
            for trial in trials
            if not trial.result.pruned and isfinite(trial.result.score)
        }
        return sorted(distinct.values(), key=lambda t: -self.metric.to_objective(t.result.score))


def _estimate_cost(params: Params) -> float:
    """Return the relative time to grow a booster's trees, or 1 for another model."""
    factors = ("trees", "feature_fraction", "bagging_fraction")
    return float(prod(params.get(name, 1) for name in factors) * log2(params.get("num_leaves", 2)))


def restrict_to_space(params: Params, space: Mapping[str, Dimension]) -> Params:
    return {name: params[name] for name in space if _contains_value(space[name], params.get(name))}


def _to_distribution(values: Dimension) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(values)
    if values.is_integer:
        return IntDistribution(int(values.low), int(values.high), log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _contains_value(values: Dimension, value: object) -> bool:
    if isinstance(values, Range):
        return isinstance(value, int | float) and values.low <= value <= values.high
    return value in values


def _dump_spec(spec: TrialSpec) -> dict[str, Any]:
    return dict(zip(SPEC_KEYS, astuple(spec), strict=True))


def _read_trial(path: Path) -> StoredTrial | None:
    """Return None for a missing or truncated file, whose trial is then run again."""
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return None
    check_version(record["version"], path)
    spec = TrialSpec(*(record["job"][key] for key in SPEC_KEYS))
    outcome = {"is_block_mean": False, "segment_scores": ()} | record["outcome"]
    result = TrialResult(*(outcome[key] for key in RESULT_KEYS))
    return StoredTrial(spec, result, record.get("starting_points"))
