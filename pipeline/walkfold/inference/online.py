"""Refit the ensemble on served rows, on a schedule and within a time budget.

The base ensemble is kept, since its training rows are unavailable. The refit is blended in,
weighted by its fraction of the rows or by `estimate_refit_weight`, whichever is greater.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from time import perf_counter
from typing import Any

import numpy as np

from walkfold.competitions import Competition
from walkfold.config.refit import RefitConfig
from walkfold.core.target import RowKeys, Target, find_outcome_rows, look_up_labels, take_outcomes
from walkfold.core.training_set import LabelTimes, Panel, TrainingSet
from walkfold.models.ensemble import Ensemble
from walkfold.models.postprocess import Postprocess
from walkfold_features import FeatureSet, Keys, Stream, WalkfoldError
from walkfold_features.frames.columns import read_columns
from walkfold_features.frames.conversion import to_numeric
from walkfold_features.serialization.archive import StateDict

UNSEEN_ASSET_CODE = -1
Columns = dict[str, np.ndarray]
"""Arrays of equal length."""
MAX_CHUNKS = 4096
BLOCK_COUNT = 20
Z_SCORE = 2
INITIAL_REFIT_ROWS = 2_000
ROW_GROWTH_FACTOR = 4
TIME_BUDGET_FRACTION = 0.8
STORED_STATS = {"rows_a_second": "rows_per_second", "share": "weight"}
"""The `RefitStats` field of each stored key. A key that a file lacks takes the default."""
log = logging.getLogger("walkfold")


class AssetEncoder:
    """`ids[code]` is an asset's id. Any other asset gets `UNSEEN_ASSET_CODE`."""

    def __init__(self, ids: np.ndarray) -> None:
        self._code_of = {asset: code for code, asset in enumerate(ids.tolist())}
        self._sorted_codes = np.argsort(ids).astype(np.int32)
        self._sorted_ids = ids[self._sorted_codes]

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        if not ids.dtype.kind == self._sorted_ids.dtype.kind == "i":
            mapped = map(self._code_of.get, ids.tolist(), repeat(UNSEEN_ASSET_CODE))
            return np.fromiter(mapped, np.int32)
        index = self._sorted_ids.searchsorted(ids)
        codes = self._sorted_codes.take(index, mode="clip")
        codes[self._sorted_ids.take(index, mode="clip") != ids] = UNSEEN_ASSET_CODE
        return codes


def take_rows(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


class ReplayBuffer:
    """The latest served rows. Labels are joined to them only when a refit needs them."""

    def __init__(self, target: Target, keys: Keys, capacity: int) -> None:
        self._target, self._keys, self._capacity = target, keys, capacity
        self._served: list[Columns] = []
        self._revealed: list[Columns] = []
        self._appended_row_count = 0

    def append_rows(self, rows: Columns) -> None:
        """Append complete time steps in order, with time, asset, features, weight and outcome."""
        self._served.append(rows)
        self._appended_row_count += len(rows["time"])
        if self._appended_row_count > self._capacity or len(self._served) > MAX_CHUNKS:
            self._compact()

    def append_targets(self, labels: Columns) -> None:
        """Append revealed labels, with time, asset, value and known_at."""
        self._revealed.append(labels)

    def build_training_set(
        self, names: tuple[str, ...], categorical: frozenset[str] = frozenset()
    ) -> TrainingSet:
        """Return the rows with known labels. Other recorded columns are in the panel's extras."""
        self._compact()
        served = self._served[0]
        rows = take_rows(served, np.lexsort([served["asset"], served["time"]]))
        target = self._target.encode_values(self._compute_labels(rows))
        time, asset, weight = rows["time"], rows["asset"], rows["weight"]
        arrays = rows["features"], time, asset, target, weight
        label_times = self._compute_label_times(rows) if categorical else None
        panel = Panel(names, *arrays, rows, categorical, label_times)
        return panel.sample(np.flatnonzero(~np.isnan(target) & (weight > 0) & (asset >= 0)))

    def _compute_label_times(self, rows: Columns) -> LabelTimes:
        step_times, steps = np.unique(rows["time"], return_inverse=True)
        if self._target.clock != "series":
            return LabelTimes(step_times, self._target.compute_known_at(step_times, self._keys))
        known_at = step_times.copy()
        outcome_rows = find_outcome_rows(rows["asset"], int(self._target.horizon))
        has_outcome = outcome_rows >= 0
        np.maximum.at(known_at, steps[has_outcome], rows["time"][outcome_rows[has_outcome]])
        return LabelTimes(step_times, known_at)

    def _compute_labels(self, rows: Columns) -> np.ndarray:
        time, asset = rows["time"], rows["asset"]
        if self._target.formula and self._target.clock == "series":
            horizon = int(self._target.horizon)
            return take_outcomes(rows["outcome"], find_outcome_rows(asset, horizon))
        row_keys = RowKeys.from_rows(time, asset)
        if self._target.formula:
            known_at = self._target.compute_known_at(row_keys.step_times, self._keys)
            return look_up_labels(row_keys._replace(step_times=known_at), row_keys, rows["outcome"])
        if not self._revealed:
            return np.full(len(time), np.nan)
        known = take_rows(self._revealed[0], self._revealed[0]["known_at"] <= time[-1])
        known = take_rows(known, np.argsort(known["time"], kind="stable"))
        known_keys = RowKeys.from_rows(known["time"], known["asset"])
        return look_up_labels(row_keys, known_keys, known["value"])

    def _compact(self) -> None:
        """Merge each list into one chunk, keeping the latest complete steps within the capacity."""
        self._appended_row_count = 0
        if not self._served:
            return
        served = _concat_chunks(self._served)
        time = served["time"]
        if len(time) > self._capacity:
            oldest_kept = min(time[-self._capacity - 1] + 1, time[-1])
            served = take_rows(served, np.flatnonzero(time >= oldest_kept))
        self._served = [served]
        if self._revealed:
            revealed = _concat_chunks(self._revealed)
            self._revealed = [take_rows(revealed, revealed["time"] >= served["time"][0])]

    def to_stored(self) -> StateDict:
        self._compact()
        return {"served": list(self._served), "revealed": list(self._revealed)}

    def restore_state(self, stored: StateDict) -> None:
        self._served, self._revealed = list(stored["served"]), list(stored["revealed"])


def build_target_features(competition: Competition, mask_base: bool = True) -> FeatureSet:
    """Return the features "outcome" and "weight". A weight that ticks lack is replaced by 1."""
    keys, column, assets = competition.keys, competition.data.weight, competition.assets
    if column and column not in assets and competition.select_train_only_columns([column]):
        column = None
    expressions = competition.target.build_expressions(keys, column, assets, mask_base)
    return FeatureSet(expressions, **keys.to_dict())


def restore_label_stream(competition: Competition, stored: StateDict) -> Stream:
    """Restore a label stream with the expression whose node digests key its state."""
    try:
        return Stream.from_stored(build_target_features(competition), stored)
    except WalkfoldError:  # Earlier releases stored market residuals without the base mask.
        return Stream.from_stored(build_target_features(competition, mask_base=False), stored)


def read_revealed_targets(
    tables: Mapping[str, Any] | None, competition: Competition, codes: AssetEncoder
) -> Columns | None:
    """Return the labels in the table `Target.revealed_in`, for `ReplayBuffer.append_targets`."""
    keys, target = competition.keys, competition.target
    table = (tables or {}).get(target.revealed_in or "")
    if table is None or target.formula:
        return None
    (values,) = read_columns(table, [str(target.column)])
    return {
        "time": keys.read_times(table).copy(),
        "asset": codes(keys.read_asset_ids(table)),
        "value": to_numeric(values, str(target.column), keys, False).astype(np.float64),
        "known_at": Keys("known_at", time_unit=keys.time_unit).read_times(table).copy(),
    }


def estimate_refit_weight(rows: TrainingSet) -> float:
    """Return a lower confidence bound, at least 0, on the refit's blend weight.

    It is the least-squares slope of the base residual on `delta`, the refit's prediction minus the
    base prediction. Both were recorded before the labels were known.
    """
    base, delta = (rows.panel.extras[name][rows.rows] for name in ("trained", "gap"))
    classes = base.shape[1]
    target = rows.target[:, None] if classes == 1 else np.eye(classes)[rows.target.astype(int)]
    numerator = rows.weight * ((target - base) * delta).sum(axis=1)
    denominator = rows.weight * (delta * delta).sum(axis=1)
    valid = np.flatnonzero(np.isfinite(numerator) & (denominator > 0))
    if len(valid) < BLOCK_COUNT:
        return 0.0
    # Neighboring labels overlap, so the standard error is clustered by block.
    starts = np.arange(BLOCK_COUNT) * len(valid) // BLOCK_COUNT
    numerator = np.add.reduceat(numerator[valid], starts)
    denominator = np.add.reduceat(denominator[valid], starts)
    slope = numerator.sum() / denominator.sum()
    error = np.linalg.norm(numerator - slope * denominator) / denominator.sum()
    return max(0.0, float(slope - Z_SCORE * error))


STORED_STATS |= {key: key for key in ("trained_rows", "steps", "since", "refits", "failures")}


STORED_STATS |= {key: key for key in ("seconds", "skip_reason", "is_time_limited")}


@dataclass
class RefitStats:
    trained_rows: int = 0
    steps: int = 0
    """The time steps seen since training."""
    since: int | None = None
    """The step count or time from which the schedule counts."""
    refits: int = 0
    failures: int = 0
    seconds: float = 0.0
    rows_per_second: float = 0.0
    weight: float = 0.0
    skip_reason: str = ""
    """Why the latest scheduled refit that did not complete was skipped or failed."""
    is_time_limited: bool = False
    """Whether a time budget has limited a refit, so that predictions depend on machine speed."""


class Refitter:
    def __init__(
        self, settings: RefitConfig, target: Target, features: FeatureSet, ensemble: Ensemble
    ) -> None:
        specs = (member.model_spec for member in ensemble.iter_members())
        settings.validate_support(target, (spec.model_class for spec in specs))
        self.settings, self.stats = settings, RefitStats()
        self.buffer = ReplayBuffer(target, features.keys, settings.rows)
        self._names, self._categorical = tuple(features.names), features.categorical_names
        self._output_count = target.class_count or 1
        every = settings.every
        self._interval = features.keys.to_time_units(every) if isinstance(every, str) else every
        self._base_ensemble = replace(ensemble, postprocess=Postprocess())
        self._postprocess = ensemble.postprocess
        self._refitted: Ensemble | None = None

    def observe_rows(self, rows: Columns) -> None:
        """Record rows without predicting them. A due refit waits for the next prediction."""
        zeros = np.zeros((len(rows["time"]), self._output_count))
        self._record_rows(take_rows(rows, np.argsort(rows["time"], kind="stable")), zeros, zeros)

    def predict(self, rows: Columns) -> np.ndarray:
        """Predict step by step, so that refit times do not depend on how rows are batched."""
        time = rows["time"]
        if (time == time[0]).all():
            return self._predict_step(rows)
        order = np.argsort(time, kind="stable")
        steps = np.split(order, np.flatnonzero(np.diff(time[order])) + 1)
        in_order = np.concatenate([self._predict_step(take_rows(rows, step)) for step in steps])
        return in_order[np.argsort(order)]

    def explain_missing_refit(self) -> str | None:
        """Return why no refit has completed, or None if one has."""
        stats = self.stats
        if stats.refits:
            return None
        every, elapsed = self.settings.every, f"{stats.steps:,} time steps"
        return stats.skip_reason or f"refit.every = {every!r} did not elapse in {elapsed}"

    def _predict_step(self, rows: Columns) -> np.ndarray:
        inputs = rows["features"], rows["asset"], rows["time"]
        base = self._base_ensemble.predict(*inputs)
        delta = self._refitted.predict(*inputs) - base if self._refitted else 0 * base
        self._record_rows(rows, base, delta)
        if self._check_schedule(int(rows["time"][0])) and (refitted := self._run_refit()):
            delta = refitted.predict(*inputs) - base
        return self._postprocess(base + self.stats.weight * delta, rows["time"], rows["features"])

    def _record_rows(self, rows: Columns, base: np.ndarray, delta: np.ndarray) -> None:
        time, stats = rows["time"], self.stats
        if stats.since is None:
            stats.since = int(time[0]) if isinstance(self.settings.every, str) else 1
        stats.steps += 1 + int(np.count_nonzero(time[1:] != time[:-1]))
        shape = (len(time), self._output_count)
        predictions = {"trained": base.reshape(shape), "gap": delta.reshape(shape)}
        self.buffer.append_rows(rows | predictions)

    def _check_schedule(self, time: int) -> bool:
        stats = self.stats
        assert stats.since is not None
        now = time if isinstance(self.settings.every, str) else stats.steps
        if now - stats.since < self._interval:
            return False
        stats.since = now
        mean_seconds = stats.seconds / max(1, stats.refits + stats.failures)
        is_within_budget = stats.seconds + mean_seconds < self.settings.total_seconds
        stats.is_time_limited |= not is_within_budget
        return is_within_budget

    def _run_refit(self) -> Ensemble | None:
        stats, start = self.stats, perf_counter()
        timeout = min(self.settings.seconds, self.settings.total_seconds - stats.seconds)
        try:
            labeled = self.buffer.build_training_set(self._names, self._categorical)
            if len(labeled) < (required := self.settings.required_row_count):
                stats.skip_reason = (
                    f"{len(labeled):,} served rows had labels, and refit.min_rows is {required:,}"
                )
                return None
            estimate = estimate_refit_weight(labeled)
            self._refitted, row_count = self._fit_before(start + timeout, labeled)
        except Exception as error:  # The submission continues with the previous model.
            stats.skip_reason = f"the fit raised {error!r}"
            stats.failures += 1
            log.exception("A refit failed, so the model stays as it was.")
            return None
        finally:
            stats.seconds += perf_counter() - start
        row_fraction = row_count / (row_count + stats.trained_rows)
        stats.weight = min(max(estimate, row_fraction), self.settings.max_share)
        stats.refits += 1
        stats.is_time_limited |= row_count < len(labeled)
        log.info("Refit %d: %d rows, share %.3f.", stats.refits, row_count, stats.weight)
        return self._refitted

    def _fit_before(self, deadline: float, labeled: TrainingSet) -> tuple[Ensemble, int]:
        """Fit on growing row counts while the measured throughput meets `deadline`."""
        stats = self.stats

        def get_row_budget() -> int:
            return int(TIME_BUDGET_FRACTION * (deadline - perf_counter()) * stats.rows_per_second)

        size = get_row_budget() if stats.refits else INITIAL_REFIT_ROWS
        size = max(size, self.settings.required_row_count)
        while True:
            start, latest = perf_counter(), labeled[-size:]
            refitted = self._base_ensemble.refit(latest)
            stats.rows_per_second = len(latest) / (perf_counter() - start)
            size = min(len(labeled), ROW_GROWTH_FACTOR * size, get_row_budget())
            if size <= len(latest):
                return refitted, len(latest)

    def to_stored(self) -> StateDict:
        stats = {key: getattr(self.stats, name) for key, name in STORED_STATS.items()}
        refitted = self._refitted.to_stored() if self._refitted else None
        return {"tally": stats, "journal": self.buffer.to_stored(), "model": refitted}

    def restore_state(self, stored: StateDict) -> None:
        self.stats = RefitStats(**{STORED_STATS[key]: v for key, v in stored["tally"].items()})
        self.buffer.restore_state(stored["journal"])
        self._refitted = Ensemble.from_stored(stored["model"]) if stored["model"] else None


def _concat_chunks(chunks: list[Columns]) -> Columns:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
