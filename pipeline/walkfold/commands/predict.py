"""`walkfold predict`: a stored run on a test file."""

from os import PathLike
from pathlib import Path
from typing import Any

from walkfold.core.numerics import limit_threads
from walkfold.forecasting.experiment import load_run_config
from walkfold.forecasting.predictor import ForecastPredictor
from walkfold.runs import Run
from walkfold.submission.replay import replay_run
from walkfold_features import WalkfoldError
from walkfold_features.frames.columns import get_frame_library
from walkfold_features.serialization.files import require_safe_outputs


@limit_threads(None)
def predict_run(
    run: Run | str | PathLike[str], data: Any, out: str | PathLike[str] | None = None
) -> Any:
    """Return the run's predictions for `data`, and write its submission to `out`.

    For a forecasting run, `data` is a test file or frame, which follows the run's own history, or
    a directory like its source, whose history may be longer. Other runs are replayed. The result
    is a pandas frame if `data` is one, and otherwise a polars frame.
    """
    run, is_path = Run.load(run), isinstance(data, str | PathLike)
    frame = _forecast(run, data, out) if run.is_forecast else replay_run(run, data, out).predictions
    return frame.to_pandas() if not is_path and get_frame_library(data) == "pandas" else frame


def _forecast(run: Run, data: Any, out: str | PathLike[str] | None) -> Any:
    source, test = load_run_config(run).source, data
    if isinstance(data, str | PathLike):
        if not (path := Path(data).expanduser()).exists():
            raise WalkfoldError(f"There is no file or directory {path}. Check the path.")
        if path.is_dir():
            source, test = str(path), None
    if not Path(str(source)).exists():
        raise WalkfoldError(
            f"A forecast needs the history of {run.name}, which is no longer at {source}. Pass "
            "the directory that holds the training and test files."
        )
    if out:
        require_safe_outputs([Path(out)], [source, data])
    predictor = ForecastPredictor.load(run.folder)
    task = predictor.load_task(source, test)
    forecast = predictor.predict(task.panel)
    if out:
        task.layout.write_csv(forecast, Path(out))
    return task.layout.build_frame(forecast)
