"""Reloads and verifies the dataset and folds of finished runs, for `blend` and `select`."""

import filecmp
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from walkfold.competitions import Competition
from walkfold.core.cache import find_cache_entry
from walkfold.experiment import prepare_training
from walkfold.featurize import TrainingData
from walkfold.inference import Predictor
from walkfold.ingest import Summary
from walkfold.ingest.dataset import Dataset, load_dataset
from walkfold.ingest.inputs import DataDigests, compute_digests, find_dataset_inputs
from walkfold.runs import Run
from walkfold.splits import Folds
from walkfold.training import TrainingPlan
from walkfold_features import FeatureSet, WalkfoldError

Tables = Mapping[str, Any] | None
LoadedRuns = Sequence[tuple[Run, Predictor]]


def load_run_dataset(loaded: LoadedRuns, data: Any = None, tables: Tables = None) -> Dataset:
    """Return the runs' dataset, with the side tables of all. Reject runs made from other data.

    `data` and `tables` are needed only for frames, or moved files, that have left the cache.
    """
    runs = [run for run, _ in loaded]
    run, predictor = max(loaded, key=lambda pair: len(pair[1].competition.data.tables))
    stored, source = predictor.competition, run.experiment.source
    side_tables = {k: v for each in (run, *runs) for k, v in each.experiment.data.tables.items()}
    declared = replace(stored, data=replace(stored.data, tables=side_tables), assets={})
    if data is None and source and Path(source).exists():
        data = Path(source)
    if data is None:
        _require_equal_cached_data(runs)
    else:
        _require_unchanged_data(runs, declared, data, tables)

    if len(side_tables) == len(stored.data.tables) and (directory := _find_cached_data(run)):
        summary = Summary.from_dict(run.metrics["data"])
        digests = DataDigests(_get_digest(run), lambda: _get_digest(run))
        fingerprint = run.metrics["fingerprint"]
        dataset = Dataset(stored, stored.schema, directory, fingerprint, summary, digests)
    elif data is None:
        raise _build_missing_data_error(run)
    else:
        dataset = load_dataset(data, declared, run.experiment.reading, tables)
    return dataset.replace_config(metric=runs[0].metric.name)


def prepare_run_training(
    run: Run, predictor: Predictor, dataset: Dataset, features: FeatureSet
) -> tuple[TrainingData, Folds, TrainingPlan]:
    """Use the run's stored metric and model specs, which may not be registered."""
    specs = (member.model_spec for member in predictor.forecaster.iter_members())
    model_specs = {spec.model_class.name: spec for spec in specs}
    return prepare_training(run.experiment, dataset, features, run.metric, model_specs)


def _require_unchanged_data(
    runs: list[Run], declared: Competition, data: Any, tables: Tables
) -> None:
    with tempfile.TemporaryDirectory(prefix="walkfold-") as temporary:
        sources = find_dataset_inputs(data, declared, tables or {}, Path(temporary))
        # One run for each digest, so that a large file is not read for every member of a blend.
        for expected, run in {_get_digest(run): run for run in reversed(runs)}.items():
            names = [name for name in run.experiment.data.tables if name in sources.tables]
            side_tables = {name: sources.tables[name] for name in names}
            if expected not in compute_digests(replace(sources, tables=side_tables)):
                subject = data if isinstance(data, str | Path) else "The frame"
                raise WalkfoldError(
                    f"{subject} has changed since {run.name} was made, or is not its data. Give "
                    "the data as it was with --data, or make the run again."
                )


def _require_equal_cached_data(runs: list[Run]) -> None:
    """Compare the cached files that runs share, since side tables alone change a digest."""
    for pair in combinations({_get_digest(run): run for run in runs}.values(), 2):
        first, second = (_find_cached_data(run) for run in pair)
        if not (first and second):
            raise _build_missing_data_error(pair[1] if first else pair[0])
        names = [file.name for file in first.glob("*.parquet")]
        _, mismatches, _ = filecmp.cmpfiles(first, second, names, shallow=False)
        if mismatches:
            raise WalkfoldError(
                f"{pair[0].name} and {pair[1].name} were made from files or frames of different "
                "content. Make one of them again, with --params-from to skip its tuning."
            )


def _get_digest(run: Run) -> str:
    return str(run.metrics["source_digest"])


def _find_cached_data(run: Run) -> Path | None:
    return find_cache_entry("data", run.metrics["fingerprint"])


def _build_missing_data_error(run: Run) -> WalkfoldError:
    source = run.experiment.source
    advice = "Pass its path as --data." if source else "Pass the frame as data=, with any tables=."
    origin = source or "a frame"
    return WalkfoldError(f"The data of {run.name} ({origin}) is needed again. {advice}")
