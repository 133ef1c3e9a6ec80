"""`walkfold select`: feature selection by grouped permutation importance on the CV folds."""

import glob
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isnan
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import tomlkit
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from walkfold.commands.run_data import Tables, load_run_dataset, prepare_run_training
from walkfold.core.numerics import limit_threads
from walkfold.core.toml import read_toml
from walkfold.evaluation.diagnostics import compute_permutation_importance, sample_rows
from walkfold.featurize import TrainingData
from walkfold.featurize.feature_set import match_patterns
from walkfold.forecasting.tabular import validate_forecast_model
from walkfold.metrics.bootstrap import Estimate
from walkfold.runs import Run
from walkfold.runs.formatting import escape_control_characters, format_score, format_table
from walkfold.splits import Folds
from walkfold.training import TrainingPlan
from walkfold.training.cross_validation import CrossValidationResult, cross_validate
from walkfold_features import FeatureSet, WalkfoldError
from walkfold_features.serialization.files import write_text

GROUP_CORRELATION_THRESHOLD = 0.7
"""The minimum mean absolute rank correlation within a group."""
MAX_VALUES = 4_000_000
MAX_ROWS = 50_000
MAX_NAMES_SHOWN = 3
PRUNED_FILE = "pruned.toml"


@dataclass(frozen=True)
class FeatureGroup:
    name: str
    features: list[str]
    loss: Estimate
    """The out-of-fold score loss when the group is permuted. Positive means useful."""
    dropped: list[str]


@dataclass(frozen=True, repr=False)
class FeatureSelection:
    run: Run
    groups: list[FeatureGroup]
    """In descending order of loss."""

    @property
    def drop(self) -> list[str]:
        """The value for the `drop` setting."""
        return [glob.escape(name) for group in self.groups for name in group.dropped]

    @property
    def features(self) -> FeatureSet:
        """The run's features without the dropped ones."""
        original = self.run.features
        dropped = {name for group in self.groups for name in group.dropped}
        kept = {k: v for k, v in original.expressions.items() if k not in dropped}
        return FeatureSet(kept, **original.keys.to_dict())

    @property
    def experiment(self) -> Path:
        """The run's settings with `drop` filled in."""
        return self.run.folder / PRUNED_FILE

    def __repr__(self) -> str:
        header = ("Group", "Score lost if shuffled", "Standard error", "Advice")
        lines = [*format_table([header, *map(_format_group_row, self.groups)]), ""]
        if not self.drop:
            return "\n".join([*lines, "Every feature earns its place."])
        lines += [
            f"Keep {len(self.features.names)} of {len(self.run.features.names)} features. "
            "Add the others to `drop` in your experiment.toml:",
            "  " + tomlkit.dumps({"drop": self.drop}).strip(),
        ]
        if self.run.is_forecast or self.run.experiment.source:
            command = ["walkfold", "run", self.experiment, "--params-from", self.run.folder]
            lines += ["Or try it at once:", "  " + shlex.join(map(str, command))]
        return "\n".join(map(escape_control_characters, lines))


@limit_threads(None)
def select_features(
    run: Run | str | PathLike[str],
    groups: Sequence[str] = (),
    *,
    data: Any = None,
    tables: Tables = None,
) -> FeatureSelection:
    """Drop each feature group whose out-of-fold permutation loss is within one standard error.

    `groups` are patterns such as "market_*". `data` and `tables` are as for `blend_runs`.
    """
    run = Run.load(run)
    if run.is_blend:
        raise WalkfoldError(f"{run.name} is a blend. Select in one of its runs, and blend again.")
    validate = validate_forecast_model if run.is_forecast else partial(_validate_run, tables=tables)
    train_data, folds, plan, cv = validate(run, data)
    grouped = _group_features(train_data, folds, [groups] if isinstance(groups, str) else groups)
    losses = compute_permutation_importance(train_data, folds, plan, cv, grouped)
    specs = [each.model_spec for _, each in cv.weighted_candidates]
    transforms = [spec.target_transform for spec in (*specs, *plan.model_specs.values())]
    references = (name for each in transforms for name in (each.scale_by, each.relative_to))
    # The best group is always kept, since a run needs at least one feature.
    required = {*references, *grouped[next(iter(losses))]}
    required |= {train_data.panel.names[column] for column in cv.postprocess.columns}
    results = []
    for name, loss in losses.items():
        is_negligible = loss.value <= np.nan_to_num(loss.standard_error)
        dropped = [
            feature for feature in grouped[name] if is_negligible and feature not in required
        ]
        results.append(FeatureGroup(name, grouped[name], loss, dropped))
    selection = FeatureSelection(run, results)
    settings = read_toml(run.folder / "experiment.toml")
    changes = {"drop": [*settings.get("drop", ()), *selection.drop], "note": f"{run.name}, pruned"}
    write_text(selection.experiment, tomlkit.dumps(settings | changes))
    return selection


def _validate_run(
    run: Run, data: Any, tables: Tables
) -> tuple[TrainingData, Folds, TrainingPlan, CrossValidationResult]:
    """Fit the run's members on its folds again, with their stored weights."""
    predictor = run.predictor()
    dataset = load_run_dataset([(run, predictor)], data, tables)
    train_data, folds, plan = prepare_run_training(run, predictor, dataset, run.features)
    members = [member for member in run.metrics["members"] if member["weight"]]
    candidates = [plan.restore_candidate(each) for each in members]
    weights = np.array([member["weight"] for member in members])
    cv = cross_validate(train_data, folds, plan.remove_blend_steps(), candidates)
    cv = replace(cv, weights=weights, postprocess=predictor.forecaster.postprocess)
    return train_data, folds, plan, cv


def _group_features(
    data: TrainingData, folds: Folds, patterns: Sequence[str]
) -> dict[str, list[str]]:
    """Return one group per pattern, then clusters, since near copies mask each other's loss."""
    remaining, groups = dict.fromkeys(data.panel.names), {}
    for pattern in patterns:
        groups[pattern] = match_patterns([pattern], remaining, "group")
        for name in groups[pattern]:
            del remaining[name]
    for members in _cluster_features(data, folds, list(remaining)):
        hidden_count = len(members) - MAX_NAMES_SHOWN
        suffix = f" and {hidden_count} more" if hidden_count > 0 else ""
        groups[", ".join(members[:MAX_NAMES_SHOWN]) + suffix] = members
    return groups


def _cluster_features(data: TrainingData, folds: Folds, names: list[str]) -> list[list[str]]:
    if len(names) < 2:
        return [[name] for name in names]
    max_rows = min(MAX_ROWS, MAX_VALUES // len(data.panel.names))
    sample = sample_rows(data, folds.holdout.train, max_rows)
    table = pl.from_numpy(sample.features, list(data.panel.names), orient="row")[names]
    ranks = table.fill_nan(None).select(pl.all().rank()).fill_null(strategy="mean").to_numpy()
    with np.errstate(all="ignore"):  # A constant feature correlates with nothing.
        distances = 1 - np.nan_to_num(np.abs(np.corrcoef(ranks, rowvar=False)))
    tree = linkage(squareform(distances, checks=False), "average")
    cluster_ids = fcluster(tree, 1 - GROUP_CORRELATION_THRESHOLD, "distance")
    clusters: dict[int, list[str]] = {}
    for name, cluster in zip(names, cluster_ids, strict=True):
        clusters.setdefault(cluster, []).append(name)
    return list(clusters.values())


def _format_group_row(group: FeatureGroup) -> tuple[str, ...]:
    loss, error = (None if isnan(n) else n for n in (group.loss.value, group.loss.standard_error))
    advice = "drop in part" if group.dropped else "keep"
    advice = "drop" if group.dropped == group.features else advice
    return group.name, format_score(loss, "+"), format_score(error), advice
