"""Serve a predictor through a competition's API. Bad data gets valid, logged fallback values."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from walkfold.competitions import Competition
from walkfold.inference.api import protocols
from walkfold.inference.api.fallbacks import log
from walkfold.inference.api.protocols import find_competition_directory, import_api
from walkfold.inference.api.session import RequestHandler
from walkfold.inference.predictor import Predictor
from walkfold_features import WalkfoldError


def serve_predictor(
    load: Callable[[], Predictor], competition: Competition, inputs: Path
) -> Counter[str]:
    """Serve every request, and return the fallback counts by category.

    `load` is called after the API starts, because a server has a short startup timeout. An error in
    every request raises on Kaggle's example run, where its message is visible.
    """
    directory = find_competition_directory(competition, inputs)
    handler = RequestHandler(load, competition, directory)
    protocols.run_protocol(handler, import_api(competition.interface, directory, inputs), Path())
    refitter = handler.predictor.refitter if handler.counter.request_count else None
    if refitter and (reason := refitter.explain_missing_refit()):
        log.warning("No refit ran: %s.", reason)
    errors = handler.counter.find_persistent_errors()
    if errors and protocols.RERUN_ENVIRONMENT_VARIABLE not in os.environ:
        raise WalkfoldError(f"{' '.join(errors)} Correct that before you submit these answers.")
    return handler.counter.counts
