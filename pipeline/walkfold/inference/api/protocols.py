"""Locate a competition's API and serve it by its protocol: loop, server or files."""

import importlib
import os
import sys
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import polars as pl

from walkfold.competitions import ApiConfig, Competition
from walkfold.competitions.config import SAMPLE_SUBMISSION
from walkfold.core.table_files import find_table_file, require_table_file
from walkfold.inference.api.session import RequestHandler
from walkfold.ingest import requests
from walkfold_features import WalkfoldError
from walkfold_features.frames.columns import read_columns
from walkfold_features.serialization.files import write_atomically

RERUN_ENVIRONMENT_VARIABLE = "KAGGLE_IS_COMPETITION_RERUN"


def run_protocol(handler: RequestHandler, module: Any, output_directory: Path) -> None:
    """Serve the imported API `module`. The "files" protocol writes into `output_directory`."""
    style = handler.competition.interface.style
    if style == "loop":
        _run_loop(handler, module)
    elif style == "server":
        _run_server(handler, module)
    else:
        _write_submission(handler, output_directory)
    handler.counter.log_summary()


def find_competition_directory(competition: Competition, root: Path) -> Path | None:
    """Find the competition in either mount layout: by its slug, or else by its files."""
    api = competition.interface
    for parent in (root / "competitions", root):
        if api.slug and (parent / api.slug).is_dir():
            return parent / api.slug
    directories = [root, *sorted(root.glob("competitions/*/")), *sorted(root.glob("*/"))]
    package = api.module.partition(".")[0] if api.module else None
    markers = [package and f"{package}.py", package, api.test_file, *competition.training_names]
    pairs = product(filter(None, markers), directories)
    return next((path for marker, path in pairs if find_table_file(path, marker)), None)


def import_api(api: ApiConfig, directory: Path | None, root: Path) -> ModuleType | None:
    if directory is None and api.style == "files":
        raise WalkfoldError(f"There is no {api.test_file} under {root}. Attach the competition.")
    if api.module is None:
        return None
    if directory and str(directory) not in sys.path:
        sys.path.append(str(directory))
    try:
        return importlib.import_module(api.module)
    except ImportError as error:
        raise WalkfoldError(
            f"The competition's API, {api.module}, cannot be imported ({error}). Attach the "
            f"competition's data under {root}, on an image whose Python that API supports."
        ) from error


def _run_loop(handler: RequestHandler, module: Any) -> None:
    api, environment = handler.competition.interface, module.make_env()
    for *frames, response in environment.iter_test():
        columns = _split_columns(api, handler.handle_request(frames, response))
        names = response.columns.tolist()
        if len(response) == 1:
            columns |= _restore_integer_ids(response, [name for name in api.ids if name in names])
        for name, values in columns.items():
            if name in names:
                response.isetitem(names.index(name), values)  # Twice as fast as by name.
            else:
                response[name] = values
        environment.predict(response)


def _restore_integer_ids(response: Any, names: list[str]) -> dict[str, np.ndarray]:
    """Cast a single row's float ids to integers, or the submission's column becomes float."""
    first_row = zip(names, (ids[0] for ids in read_columns(response, names)), strict=True)
    floats = {name: value for name, value in first_row if isinstance(value, np.floating)}
    return {name: np.array([int(value)]) for name, value in floats.items() if value.is_integer()}


def _run_server(handler: RequestHandler, module: Any) -> None:
    api = handler.competition.interface

    def predict(*frames: Any) -> Any:  # The gateway requires a function of this name.
        return _build_response(handler, frames)

    if not hasattr(module, api.server or ""):
        raise WalkfoldError(f"{api.module} has no class {api.server}. Correct api.server.")
    server = getattr(module, api.server or "")(predict)
    if RERUN_ENVIRONMENT_VARIABLE in os.environ:
        server.serve()
    elif directory := handler.directory:
        server.run_local_gateway(tuple(str(directory / path) for path in api.local_paths))
    else:
        raise WalkfoldError("The competition's example files are not found. Attach its data.")


def _build_response(handler: RequestHandler, frames: tuple[Any, ...]) -> Any:
    api, test = handler.competition.interface, frames[0]
    if api.answer in ("column", "rank"):
        requested = requests.get_submission_rows(handler.predictor.competition, test)
        return _build_submission(api, requested, handler.handle_request(frames, requested))
    values = handler.handle_request(frames, test)
    if api.answer == "number":
        # A Python float would be cut to 32 bits on its way.
        return np.float64(values[-1] if len(values) else api.fallback)
    cells = zip(handler.wide_columns, requests.split_into_series(values, len(values)), strict=True)
    return pl.DataFrame([cell.alias(str(asset)) for asset, cell in cells])


def _write_submission(handler: RequestHandler, output_directory: Path) -> None:
    competition, directory = handler.predictor.competition, handler.directory or Path()
    api = competition.interface
    test_path = require_table_file(directory, api.test_file, "api.examples")
    test = requests.read_raw_fields(competition, test_path)
    sample = requests.read_sample_submission(competition, directory)
    requested = requests.get_submission_rows(competition, test) if sample is None else sample
    if missing := [name for name in api.ids if name not in requested.columns]:
        raise WalkfoldError(
            f"The submission repeats the columns in api.ids, but "
            f"{api.test_file if sample is None else SAMPLE_SUBMISSION} has no {missing[0]!r}. "
            "Set api.ids to those that it has."
        )
    with write_atomically(output_directory / api.output) as temporary_path:
        values = handler.handle_request([test], requested)
        _build_submission(api, requested, values).write_csv(temporary_path)


def _build_submission(api: ApiConfig, requested: Any, values: np.ndarray) -> Any:
    ids = {name: requested[name] for name in api.ids if name in requested.columns}
    return pl.DataFrame(ids | _split_columns(api, values))


def _split_columns(api: ApiConfig, values: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(api.columns, values.T if values.ndim > 1 else [values], strict=True))
