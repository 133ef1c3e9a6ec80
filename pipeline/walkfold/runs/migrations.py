"""Readers of the formats that earlier releases stored."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from walkfold.config.settings import DEFAULT_EARLY_STOPPING, DEFAULT_TRIALS
from walkfold.core.progress import log_info
from walkfold.core.toml import Tables
from walkfold.ingest import Summary
from walkfold.models import Params
from walkfold.runs.keys import KeyDtypes
from walkfold_features import Keys, WalkfoldError

ALWAYS_HASHED_SETTINGS = {
    "": "note seed code features columns drop data reading split training models search ensemble "
    "postprocess",
    "target": "of beta_window bins classes",
    "data": "supplements layout wide_names future_columns tables",
    "data.tables": "columns delay",
    "reading": "date_order decimal duplicates layout value_name files epoch_unit column_names "
    "text_columns missing_values",
    "api": "style frames rename answer columns ids fallback must_vary restarts_clock examples "
    "group types local_paths",
    "split": "method folds holdout dates gap embargo test_blocks",
    "training": "rank",
    "models": "params per_asset tuned",
    "search": "sampler replicates finalists prune batch",
    "ensemble": "seeds",
    "postprocess": "demean rank scale shift",
    "refit": "rows seconds total_seconds max_share",
}
"""By table, the settings that released identities include at their default. Never extend it."""
RELEASED_MIN_ROWS = 200
RELEASED_POSTPROCESS = {"demean": False, "rank": False, "scale": 1.0, "shift": 0.0}


def remove_new_defaults(config: Any, tables: Tables, path: str = "") -> None:
    """Delete from `tables`, the dump of `config`, each newer setting that has its default."""
    for field in (field for field in fields(config) if field.name in tables):
        name, value, factory = field.name, getattr(config, field.name), field.default_factory
        is_default = value == (field.default if factory is MISSING else factory())
        if is_default and name not in ALWAYS_HASHED_SETTINGS.get(path, "").split():
            del tables[name]
            continue
        for key, child in value.items() if isinstance(value, dict) else [(None, value)]:
            if is_dataclass(child):
                child_tables = tables[name] if key is None else tables[name][key]
                remove_new_defaults(child, child_tables, f"{path}.{name}".lstrip("."))


def iter_hashed_settings(tables: Tables) -> Iterator[Tables]:
    """Yield the settings to hash for a new run, then equivalent ones that stored runs hashed."""
    if tables["target"].get("clock") == "shared":  # The same labels as a resolved None.
        del tables["target"]["clock"]
    search, resolved = tables["search"], (DEFAULT_TRIALS, DEFAULT_EARLY_STOPPING)
    if (search.get("trials"), search.get("early_stopping")) == resolved:
        del search["early_stopping"]
    variants = [tables]
    if tables["training"].get("transforms") == "auto":  # A study stores its own recipes.
        training = {key: value for key, value in tables["training"].items() if key != "transforms"}
        variants.append(tables | {"training": training})
    refit = tables.get("refit")
    if refit and "min_rows" not in refit:  # It affects no trial and no score.
        leading = {"every": refit["every"], "rows": refit["rows"], "min_rows": RELEASED_MIN_ROWS}
        variants += [each | {"refit": leading | refit} for each in variants]
    yield from variants
    # Baselines and fitted post-processing affect no trial.
    ensemble = {key: value for key, value in tables["ensemble"].items() if key != "baselines"}
    postprocess = {key: value for key, value in tables["postprocess"].items() if key != "fit"}
    released = {"ensemble": ensemble, "postprocess": RELEASED_POSTPROCESS | postprocess}
    yield from (each | released for each in variants)


def load_resumable_inputs[Inputs](
    load_inputs: Callable[[bool], Inputs], matches_stored_run: Callable[[Inputs], bool]
) -> Inputs:
    """Call `load_inputs(infer_time)`, with False only if the stored run was made that way.

    Earlier releases inferred no time zone, `target.clock` or side table frequency.
    """
    for infer_time in (True, False):
        with suppress(WalkfoldError):  # The last call reports it.
            if matches_stored_run(inputs := load_inputs(infer_time)):
                if not infer_time:
                    log_info(
                        "This run keeps its stored time settings: no time zone, target.clock or "
                        "side table delay is inferred. A new run from the data would infer them."
                    )
                return inputs
    return load_inputs(True)


def infer_key_dtypes(keys: Keys, summary: Summary) -> KeyDtypes:
    """For a run without key-types.parquet. By default, ingest counts dates in µs or ns."""
    if isinstance(keys.time, str):
        return {keys.time: pl.Datetime(keys.time_unit)} if keys.time_unit in ("us", "ns") else {}  # type: ignore[arg-type]
    is_dated = keys.time_unit and not summary.counted_by and keys.time[keys.time_columns[0]] > 1
    return {keys.time_columns[0]: pl.Date()} if is_dated else {}


def has_pooled_trials(study_directory: Path) -> bool:
    """Return whether the stored trials were scored on pooled rows instead of block means."""
    for path in study_directory.glob("*.json"):
        with suppress(ValueError, KeyError, TypeError):  # StoredStudy handles a corrupt file.
            return not json.loads(path.read_bytes())["outcome"].get("is_block_mean")
    return False


def read_stored_recipes(study_directory: Path) -> list[Params] | None:
    """Return the recipes that a study began with, or None if it has no trials."""
    for path in study_directory.glob("*.json"):
        with suppress(ValueError, AttributeError):  # StoredStudy handles a corrupt file.
            return list(json.loads(path.read_bytes()).get("recipes", [{}]))
    return None


def find_inherited_trials(
    trial_params: Sequence[Params], starting_points: Sequence[Params], defaults: Params
) -> list[int]:
    """Return the indices of the stored trials that repeating the search would not propose.

    Their release had fewer parameters, or other starting points, which it did not store.
    """
    matches = np.array([[s.items() <= p.items() for s in starting_points] for p in trial_params])
    # Starting points are tried first, so another trial beside an untried one reveals a change.
    has_changed = bool(trial_params) and not (matches.any(0).all() or matches.any(1).all())
    return [i for i, params in enumerate(trial_params) if has_changed or defaults.keys() - params]
