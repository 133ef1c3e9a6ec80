"""From raw time series to a tuned model, an out-of-sample score and a Kaggle kernel.

Names load on first use, so that a kernel, or `walkfold --help`, imports only what it needs.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from walkfold.commands.blend import blend_runs
    from walkfold.commands.check import check
    from walkfold.commands.compare import compare_runs
    from walkfold.commands.demo import run_demo
    from walkfold.commands.init import init_experiment
    from walkfold.commands.predict import predict_run as predict_run
    from walkfold.commands.select import select_features
    from walkfold.competitions import Hooks, hooks
    from walkfold.config.read_options import Reading
    from walkfold.inference import Predictor
    from walkfold.ingest import ingest_files
    from walkfold.metrics import Scored, metric
    from walkfold.models import Estimator, Fitted, LossInput, Model, Range, loss, model
    from walkfold.pipeline import fit, run
    from walkfold.report import charts, write_report
    from walkfold.runs import Run
    from walkfold.runs.listing import list_runs, record_run
    from walkfold.splits import cv
    from walkfold.submission import export_run
    from walkfold.submission.replay import replay_run
    from walkfold_features import *  # noqa: F403

# Idle OpenMP and OpenBLAS threads sleep instead of busy-waiting. Libraries read these as they load;
# `core.numerics` handles those that are already loaded.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

_NAMES_BY_MODULE = {
    "walkfold.commands.check": ("check",),
    "walkfold.competitions": ("Hooks", "hooks"),
    "walkfold.commands.blend": ("blend_runs",),
    "walkfold.commands.compare": ("compare_runs",),
    "walkfold.runs.listing": ("list_runs", "record_run"),
    "walkfold.commands.init": ("init_experiment",),
    "walkfold.commands.predict": ("predict_run",),
    "walkfold.commands.select": ("select_features",),
    "walkfold.submission": ("export_run",),
    "walkfold.ingest": ("Reading", "ingest_files"),
    "walkfold.metrics": ("Scored", "metric"),
    "walkfold.models": ("Estimator", "Fitted", "LossInput", "Model", "Range", "loss", "model"),
    "walkfold.submission.replay": ("replay_run",),
    "walkfold.report": ("charts", "write_report"),
    "walkfold.inference": ("Predictor",),
    "walkfold.splits": ("cv",),
    "walkfold.pipeline": ("fit", "run"),
    "walkfold.runs": ("Run",),
    "walkfold.commands.demo": ("run_demo",),
}


def _map_names_to_modules() -> dict[str, str]:
    feature_names = dict.fromkeys(import_module("walkfold_features").__all__, "walkfold_features")
    return feature_names | {
        name: module for module, names in _NAMES_BY_MODULE.items() for name in names
    }


def __getattr__(name: str) -> Any:
    modules = _map_names_to_modules()
    if name == "__all__":
        return list(modules)
    if name not in modules:
        raise AttributeError(f"module 'walkfold' has no attribute {name!r}")
    return getattr(import_module(modules[name]), name)


def __dir__() -> list[str]:
    return sorted(_map_names_to_modules())
