"""What the exported kernel of a forecasting run does."""

from pathlib import Path

from walkfold.core.progress import log_info
from walkfold.forecasting.chronos.attachments import unpack_attachments
from walkfold.forecasting.predictor import ForecastPredictor
from walkfold.forecasting.task.inputs import get_stem
from walkfold_features import WalkfoldError

OUTPUT_PATH = Path("submission.csv")
MOUNT_PATTERNS = ("*", "competitions/*/*", "*/*", "datasets/*/*/*")


def write_submission(run_directory: Path, input_root: Path) -> None:
    """Forecast the competition that is attached under `input_root`."""
    unpack_attachments(run_directory, input_root)
    predictor = ForecastPredictor.load(run_directory)
    task = predictor.load_task(_find_data_directory(predictor.config.train or "train", input_root))
    log_info(str(task))
    task.layout.write_csv(predictor.predict(task.panel), OUTPUT_PATH)
    log_info(f"Wrote {task.layout.template.height:,} rows to {OUTPUT_PATH}.")


def _find_data_directory(train_name: str, root: Path) -> Path:
    for pattern in MOUNT_PATTERNS:
        for path in sorted(root.glob(pattern)):
            if get_stem(path.name) == get_stem(train_name):
                return path.parent
    raise WalkfoldError(f"There is no {train_name} under {root}. Attach the competition.")
