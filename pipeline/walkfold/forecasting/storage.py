"""The identity and the input files of a forecasting run's directory."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path

from walkfold.config.validation import dump_config_tables, dump_config_toml
from walkfold.core.cache import compute_digest
from walkfold.experiment import serialize_user_code
from walkfold.forecasting.experiment import ForecastExperiment
from walkfold.forecasting.feature_listing import LISTING_FILE, format_features
from walkfold.forecasting.features import FeaturePlan
from walkfold.forecasting.task.inputs import Input
from walkfold.models import MODELS
from walkfold.runs.migrations import remove_new_defaults
from walkfold.runs.run import METRICS_FILE
from walkfold.runs.storage import FEATURES_FILE, lock_run_directory
from walkfold_features import Expr, FeatureSet
from walkfold_features.serialization.files import write_atomically

USER_FEATURES_FILE = "user-features.json"
DATA_DIRECTORY = "data"


@contextmanager
def lock_forecast_directory(
    out: str | PathLike[str] | None,
    experiment: ForecastExperiment,
    plan: FeaturePlan,
    blended_digests: Sequence[str] = (),
    source: object = None,
) -> Iterator[Path]:
    """Lock and yield the run's directory, which then holds the files that repeat the run."""
    config = experiment.config
    tasks = (experiment.build_candidate(name).model_spec.task for name in config.trained_models)
    definitions: list[tuple[str, object]] = [(name, MODELS[name]) for name in config.trained_models]
    definitions += [(task.loss_name, task.loss_definition) for task in tasks]
    files = serialize_user_code([*definitions, (experiment.metric.name, experiment.metric)])
    stored = replace(config, threads=None, code=tuple(files), features=())
    if experiment.features:
        files[USER_FEATURES_FILE] = _dump_features(experiment.features)
        stored = replace(stored, features=(USER_FEATURES_FILE,))
    if "train" in experiment.frames:
        stored = replace(stored, source=DATA_DIRECTORY)

    search = replace(stored.search, workers=None, cluster=None)
    forecast = replace(stored.forecast, train=None, test=None, sample_submission=None, tables=None)
    hashed = replace(stored, source=None, note="", search=search, forecast=forecast)
    tables = dump_config_tables(hashed)
    remove_new_defaults(hashed, tables)
    if experiment.chronos:  # The weights and the device matter, and no setting names them.
        tables["chronos"] = asdict(experiment.chronos)
    identity = compute_digest(
        json.dumps(tables, sort_keys=True), files, experiment.data_digest, *blended_digests
    )

    files |= {FEATURES_FILE: _dump_features(plan.features), LISTING_FILE: format_features(plan)}
    files["experiment.toml"] = dump_config_toml(stored)
    inputs = [source, config.source, *config.code, *config.features, *experiment.frames.values()]
    with lock_run_directory(out, str(config.name), iter([identity]), files, inputs) as directory:
        if "train" in experiment.frames and not (directory / METRICS_FILE).exists():
            _write_frames(directory / DATA_DIRECTORY, experiment)
        yield directory


def _dump_features(features: Mapping[str, Expr]) -> str:
    return json.dumps(FeatureSet(features, "time", time_unit="s").to_dict())


def _write_frames(directory: Path, experiment: ForecastExperiment) -> None:
    """Forecasts need the history, so a run on frames keeps them as a competition's files."""
    for name, frame in experiment.frames.items():
        with write_atomically(directory / f"{name}.parquet") as temporary_path:
            fields = Input.from_source(name, frame, experiment.config.reading).read_fields()
            fields.write_parquet(temporary_path)
