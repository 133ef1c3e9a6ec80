"""Identifies, locks and writes a run directory, so that an interrupted run can resume."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from walkfold.config.loading import TunedParams
from walkfold.config.settings import NO_PRESET, ExperimentConfig
from walkfold.config.validation import dump_config_tables, dump_config_toml
from walkfold.core.cache import compute_digest
from walkfold.core.training_set import gather_rows
from walkfold.ingest.dataset import Dataset
from walkfold.metrics import Metric, Scored
from walkfold.runs.migrations import iter_hashed_settings, remove_new_defaults
from walkfold.runs.run import (
    BASELINE_COLUMN,
    KEY_TYPES_FILE,
    METRICS_FILE,
    PREDICTIONS_FILE,
    RUN_VERSION,
    SUBMISSIONS_DIRECTORY,
    Run,
)
from walkfold.training.cross_validation import Predictions
from walkfold_features import FeatureSet, WalkfoldError
from walkfold_features.serialization.files import (
    RUN_ENTRIES,
    RUN_MARKER,
    require_safe_outputs,
    write_atomically,
    write_text,
)
from walkfold_features.serialization.user_code import serialize_definition

FEATURES_FILE = "features.json"
LOCK_FILE = ".lock"
CHUNK_ROWS = 1 << 20


@dataclass
class StageTimer:
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] = round(self.seconds.get(stage, 0) + time.perf_counter() - start, 3)


def iter_identities(
    config: ExperimentConfig, dataset: Dataset, features: FeatureSet, code: Mapping[str, str]
) -> Iterator[str]:
    """Yield the hash that identifies a new run, then those that earlier releases gave it."""
    search = replace(config.search, workers=None, cluster=None)
    settings = replace(_to_stored_config(config, code), source=None, note="", search=search)
    tables, plan = dump_config_tables(settings), features.to_dict()
    remove_new_defaults(settings, tables)
    variants = list(iter_hashed_settings(tables))
    return (compute_digest(each, data, plan, code) for data in dataset.digests for each in variants)


def read_identity(directory: Path) -> str | None:
    """Return the identity of the run in `directory`, if it has trials or results to preserve."""
    marker = directory / RUN_MARKER
    has_results = (directory / METRICS_FILE).exists() or _has_visible_files(directory / "study")
    return marker.read_text("ascii", "replace") if has_results and marker.is_file() else None


def build_input_files(
    config: ExperimentConfig, features: FeatureSet, code: Mapping[str, str]
) -> dict[str, str]:
    """Return the text of the files that repeat a run, by path within its directory."""
    settings = dump_config_toml(_to_stored_config(config, code))
    return {**code, FEATURES_FILE: json.dumps(features.to_dict()), "experiment.toml": settings}


def describe_inputs(
    config: ExperimentConfig, dataset: Dataset, tuned_params: TunedParams | None
) -> dict[str, Any]:
    """Return the entries of metrics.json that record a run's provenance."""
    return {
        "note": config.note,
        "lender_tuned_until": tuned_params and tuned_params.tuning_cutoff,
        "data": dataset.summary.to_dict(),
        "fingerprint": dataset.fingerprint,
        "source_digest": dataset.digests.content,
    }


def _to_stored_config(config: ExperimentConfig, code: Mapping[str, str]) -> ExperimentConfig:
    """Return settings that depend on no preset and on no file outside the run directory."""
    config = replace(config, preset=NO_PRESET, threads=None, code=tuple(code))
    return replace(config, features=(FEATURES_FILE,), columns=(), categorical=(), drop=())


@contextmanager
def lock_run_directory(
    out: str | PathLike[str] | None,
    name: str,
    identities: Iterator[str],
    files: Mapping[str, str],
    inputs: Sequence[object] = (),
) -> Iterator[Path]:
    """Lock and yield the directory of the run with `identities`: new, unfinished or finished."""
    identity = next(identities)
    slug = re.sub(r"[^A-Za-z0-9_.]+", "-", name)
    directory = Path(out or SUBMISSIONS_DIRECTORY / f"{slug}-{identity[:6]}")
    marker = directory / RUN_MARKER
    if not marker.exists() and (directory.is_file() or _has_visible_files(directory)):
        raise WalkfoldError(
            f"{directory} holds other files. Choose a new or empty directory for the run."
        )
    if marker.exists() and not re.fullmatch(b"[0-9a-f]{%d}" % len(identity), marker.read_bytes()):
        raise WalkfoldError(
            f"{marker} is damaged, or is not walkfold's. Copy the run again, or choose a new or "
            "empty directory."
        )
    require_safe_outputs([directory])
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise WalkfoldError(
            f"Another process is running in {directory}. Wait for it, or choose another directory."
        ) from None
    except OSError as error:
        raise WalkfoldError(
            f"Cannot write to {directory}: {error.strerror}. Choose another."
        ) from None
    with lock:
        stored_identity = read_identity(directory)
        if stored_identity and stored_identity not in chain([identity], identities):
            raise WalkfoldError(
                f"{directory} holds a run with other settings, features or data, and is never "
                "overwritten. Choose another directory, or delete this one."
            )
        if not (directory / METRICS_FILE).exists():
            # A run that is repeated from its own experiment.toml leaves that file as it is.
            input_paths = {Path(p).resolve() for p in inputs if isinstance(p, str | PathLike)}
            preserved = {
                name
                for name, text in files.items()
                if (directory / name).resolve() in input_paths
                and (stored_identity or _has_text(directory / name, text))
            }
            outputs = [directory / name for name in sorted({*RUN_ENTRIES, *files} - preserved)]
            require_safe_outputs(outputs, inputs, own_run=directory)
            for partial_file in directory.rglob(".*.partial"):
                partial_file.unlink()
            for relative_path, text in {marker.name: identity, **files}.items():
                if relative_path not in preserved:
                    write_text(directory / relative_path, text)
        yield directory


def _has_text(path: Path, text: str) -> bool:
    return path.is_file() and path.read_text(encoding="utf-8", errors="replace") == text


def _has_visible_files(directory: Path) -> bool:
    return any(not path.name.startswith(".") for path in directory.glob("*"))


def write_predictions(
    directory: Path,
    dataset: Dataset,
    assets: np.ndarray,
    cv: Predictions,
    holdout: Predictions,
    baselines: Sequence[np.ndarray] = (),
) -> None:
    """`baselines` holds the best baseline's predictions for `cv` and for `holdout`."""
    with write_atomically(directory / KEY_TYPES_FILE) as temporary_path:
        dtypes = dataset.scan_rows().select(dataset.keys.columns).collect_schema()
        pl.DataFrame(schema=dtypes).write_parquet(temporary_path)
    ids, parts = pl.Series(assets), {"cv": cv, "holdout": holdout}
    with write_atomically(directory / PREDICTIONS_FILE) as temporary_path:
        tables = (
            _build_prediction_frame(
                each, slice(start, start + CHUNK_ROWS), part, ids, baseline
            ).to_arrow()
            for (part, each), baseline in zip(parts.items(), baselines or (None, None), strict=True)
            for start in range(0, len(each.sample), CHUNK_ROWS)
        )
        first = next(tables)
        dictionary_columns = ["asset", "part", "block", "weight", BASELINE_COLUMN]
        with pq.ParquetWriter(
            temporary_path, first.schema, use_dictionary=dictionary_columns
        ) as writer:
            for table in chain([first], tables):
                writer.write_table(table)


def _build_prediction_frame(
    predictions: Predictions, rows: slice, part: str, ids: pl.Series, baseline: np.ndarray | None
) -> pl.DataFrame:
    sample = predictions.sample[rows]
    extras = {
        f"extra_{n}": gather_rows(values, sample.rows) for n, values in sample.panel.extras.items()
    }
    columns = {
        "time": sample.time,
        "asset": ids.gather(sample.asset),
        "part": pl.repeat(part, len(sample), eager=True),
        "block": predictions.block[rows],
        "target": pl.Series(sample.target, nan_to_null=True),
        "weight": sample.weight,
        "prediction": predictions.prediction[rows],
    }
    if baseline is not None:
        columns[BASELINE_COLUMN] = baseline[rows]
    return pl.DataFrame(columns | extras)


def build_run(directory: Path, metric: Metric, timer: StageTimer, **entries: Any) -> Run:
    """Return the run with the metrics that `write_metrics` will store."""
    metrics = {
        "version": RUN_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "metric": serialize_definition(metric.name, metric)
        | {"higher_is_better": metric.higher_is_better},
        **entries,
    }
    # JSON has no NaN, so an undefined score becomes null.
    json_metrics = json.loads(json.dumps(metrics), parse_constant=lambda _: None)
    return Run(directory, json_metrics | {"seconds": timer.seconds})


def write_metrics(run: Run) -> Run:
    write_text(run.folder / METRICS_FILE, json.dumps(run.metrics, indent=1))
    return run


def scan_labeled_predictions(run: Run, part: str | None = None) -> pl.LazyFrame:
    """Return the stored rows that have a label and a positive weight."""
    return run.stored_predictions(part).filter(pl.col("target").is_not_null(), pl.col("weight") > 0)


def build_metric_input(rows: pl.DataFrame) -> Scored:
    def to_array(name: str) -> np.ndarray:
        # numba would compile the metric once more, for seconds, to take read-only arrays.
        return rows[name].to_numpy(writable=True)

    extra_names = (name for name in rows.columns if name.startswith("extra_"))
    extras = {name.removeprefix("extra_"): to_array(name) for name in extra_names}
    return Scored(
        to_array("target"), to_array("prediction"), to_array("weight"), to_array("time"), extras
    )
