"""Runs one trial. Each worker has one runner, so that its folds are prepared once."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import ceil
from typing import Any

import numpy as np

from walkfold.core.numerics import choose_fit_thread_count
from walkfold.core.training_set import TrainingSet
from walkfold.metrics import METRICS, Metric, Scored
from walkfold.models import Params
from walkfold.models.ensemble import ModelSpec, Prepared
from walkfold.models.postprocess import Postprocess
from walkfold_features.serialization import user_code

FoldSamples = list[tuple[TrainingSet, TrainingSet]]

PRUNABLE_FOLDS = 4
SEGMENT_COUNT = 12
MIN_T_STATISTIC = 2.0


@dataclass(frozen=True)
class TrialSpec:
    model: str
    params: Params
    fidelity: str
    seeds: tuple[int, ...]
    fixed_params: tuple[str, ...]
    """Parameters that the user fixed or searches, which no staged prediction may change."""
    pruning_thresholds: tuple[float, ...] = ()
    """The minimum objective after each of the first folds."""


@dataclass(frozen=True)
class TrialResult:
    params: Params
    """Those of the trial, updated with the best stage of its staged predictions."""
    scores: list[float]
    """Over the folds so far: after each of the first few, and after the last."""
    pruned: bool
    seconds: float
    is_block_mean: bool = False
    """Whether `scores` are means over validation blocks, or pooled over their rows."""
    segment_scores: Sequence[float] = ()
    """The scores of consecutive time segments, by which two complete trials are compared."""

    @property
    def score(self) -> float:
        return self.scores[-1]

    def may_outperform(self, other: TrialResult, metric: Metric) -> bool:
        """Return False if a paired t-test over time segments applies and shows no gain."""
        if not (self.segment_scores and other.segment_scores):
            return True
        gains = np.subtract(self.segment_scores, other.segment_scores)
        gains = gains[np.isfinite(gains)] * (1 if metric.higher_is_better else -1)
        if len(gains) < 2:
            return True
        return bool(gains.mean() > MIN_T_STATISTIC * gains.std(ddof=1) / np.sqrt(len(gains)))


Workers = Callable[[list[TrialSpec]], Iterable[tuple[TrialSpec, TrialResult]]]
"""Runs trials, and yields each result as soon as it is available."""


@dataclass
class TrialRunner:
    model_specs: dict[str, ModelSpec]
    metric: Metric
    postprocess: Postprocess
    folds: dict[str, FoldSamples]
    """By fidelity."""
    block_starts: np.ndarray | None = None
    """The times at which validation blocks begin. None pools all rows into one score."""
    _prepared: dict[tuple[str, str, int], Prepared] = field(default_factory=dict, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def run_trial(self, trial: TrialSpec, threads: int) -> TrialResult:
        with self._lock:  # Binned data is not safe to train on from two threads.
            return self._evaluate_trial(
                trial, self.model_specs[trial.model].replace_thread_count(threads)
            )

    def clear_prepared(self) -> None:
        self._prepared.clear()

    def count_values(self, fidelity: str) -> list[int]:
        """Return the number of training feature values in each fold."""
        return [len(train) * len(train.panel.names) for train, _ in self.folds[fidelity]]

    def _evaluate_trial(self, trial: TrialSpec, spec: ModelSpec) -> TrialResult:
        start = time.perf_counter()
        folds = self.folds[trial.fidelity]
        predictions: dict[str, list[list[np.ndarray]]] = {}  # By setting, seed and fold.
        scores: list[float] = []
        stop_early, stage_count = "trees" not in trial.fixed_params, None
        for fold_index, (train, valid) in enumerate(folds):
            key = (trial.model, trial.fidelity, fold_index)
            if key not in self._prepared:
                self._prepared[key] = spec.prepare(train)
            for replicate, seed in enumerate(trial.seeds):
                path = spec.staged_predict(
                    self._prepared[key], trial.params, seed, valid, stop_early
                )
                stages = list(islice(path, stage_count))
                # A path that stopped early rules out the later settings on every fold.
                stage_count = len(stages)
                predictions = dict(islice(predictions.items(), stage_count))
                for changes, prediction in stages:
                    if any(
                        changes[n] != trial.params[n] for n in trial.fixed_params if n in changes
                    ):
                        continue
                    by_seed = predictions.setdefault(json.dumps(changes), [[] for _ in trial.seeds])
                    by_seed[replicate].append(
                        self.postprocess(prediction, valid.time)[valid.counts]
                    )
            if PRUNABLE_FOLDS <= fold_index < len(folds) - 1:
                continue
            # One setting for all folds: each fold's own best would bias the score upward.
            by_setting = self._score_settings(predictions, [v for _, v in folds[: fold_index + 1]])
            best = max(
                by_setting, key=lambda setting: self.metric.to_objective(by_setting[setting])
            )
            scores.append(by_setting[best])
            if (
                fold_index < len(trial.pruning_thresholds)
                and self.metric.to_objective(scores[-1]) < trial.pruning_thresholds[fold_index]
            ):
                break
        params = trial.params | json.loads(best)
        is_pruned, seconds = fold_index < len(folds) - 1, time.perf_counter() - start
        segments = [] if is_pruned else self._score_segments(predictions[best][0], folds)
        is_block_mean = self.block_starts is not None
        return TrialResult(params, scores, is_pruned, seconds, is_block_mean, segments)

    def _score_segments(self, predictions: list[np.ndarray], folds: FoldSamples) -> list[float]:
        segment_count = ceil(SEGMENT_COUNT / len(folds))
        scores: list[float] = []
        for prediction, (_, valid) in zip(predictions, folds, strict=True):
            rows = Scored.from_samples(valid[valid.counts]).replace_prediction(prediction)
            starts = rows.time[:: max(1, ceil(len(rows) / segment_count))]
            scores += map(self.metric, rows.with_blocks(starts).split_blocks())
        return scores

    def _score_settings(
        self, predictions: dict[str, list[list[np.ndarray]]], valid: list[TrainingSet]
    ) -> dict[str, float]:
        rows = Scored.from_samples(*(sample[sample.counts] for sample in valid))
        rows = rows.with_blocks(self.block_starts)

        def score_folds(fold_predictions: list[np.ndarray]) -> float:
            return self.metric(rows.replace_prediction(np.concatenate(fold_predictions)))

        return {
            setting: float(np.mean([score_folds(folds) for folds in by_seed]))
            for setting, by_seed in predictions.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        # A user's model or metric cannot be imported on a worker, so it is sent as source.
        model_specs = {name: spec.to_stored() for name, spec in self.model_specs.items()}
        metric = user_code.serialize_definition(self.metric.name, self.metric)
        return _restore_runner, (
            model_specs,
            metric,
            self.postprocess,
            self.folds,
            self.block_starts,
        )


def execute_trial(
    runner: TrialRunner, trial: TrialSpec, available_threads: int
) -> tuple[TrialSpec, TrialResult]:
    value_count = max(runner.count_values(trial.fidelity))
    return trial, runner.run_trial(trial, choose_fit_thread_count(value_count, available_threads))


def _restore_runner(
    model_specs: dict[str, Any],
    metric: dict[str, str],
    postprocess: Postprocess,
    folds: dict[str, FoldSamples],
    block_starts: np.ndarray | None,
) -> TrialRunner:
    restored = {name: ModelSpec.from_stored(stored) for name, stored in model_specs.items()}
    restored_metric = user_code.load_definition(metric, METRICS)
    return TrialRunner(restored, restored_metric, postprocess, folds, block_starts)
