"""A finished run, read lazily from its directory."""

from __future__ import annotations

import html
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from walkfold.runs.formatting import format_run_summary, summarize_holdout
from walkfold_features.errors import WalkfoldError, suggest_name

if TYPE_CHECKING:
    import polars as pl

    from walkfold.config.settings import ExperimentConfig
    from walkfold.inference import Predictor
    from walkfold.metrics import Metric
    from walkfold_features import FeatureSet, Keys

SUBMISSIONS_DIRECTORY = Path("submissions")
METRICS_FILE = "metrics.json"
"""Written last, so only a finished run has one."""
PREDICTIONS_FILE = "predictions.parquet"
SUBMISSION_FILE = "submission.csv"
PARTS = ("cv", "holdout")
BASELINE_COLUMN = "baseline"
KEY_TYPES_FILE = "key-types.parquet"
"""The key columns with no rows. Runs of the first release lack it."""
RUN_VERSION = 1


@dataclass(frozen=True, repr=False)
class Run:
    folder: Path
    metrics: dict[str, Any]
    """The content of metrics.json. An undefined score is None."""

    @classmethod
    def load(cls, run: Run | str | PathLike[str]) -> Run:
        """Load a run from its directory, or by its name under `submissions/`."""
        if isinstance(run, Run):
            return run
        if not isinstance(run, str | PathLike):
            raise WalkfoldError(
                f"A run is a Run, a directory or a name, not a {type(run).__name__}. "
                "Pass each run as an argument of its own."
            )
        paths = (Path(run), SUBMISSIONS_DIRECTORY / run)
        directory = next((path for path in paths if (path / METRICS_FILE).is_file()), None)
        if directory is None:
            raise _build_missing_run_error(*paths)
        try:
            metrics = json.loads((directory / METRICS_FILE).read_text(encoding="utf-8"))
            version = metrics["version"]
        except (ValueError, KeyError, TypeError):
            raise WalkfoldError(
                f"{directory / METRICS_FILE} is damaged, or is not walkfold's. Copy the run again."
            ) from None
        if version > RUN_VERSION:
            raise WalkfoldError(
                f"{directory} has format version {version}, and this release reads up to "
                f"{RUN_VERSION}. Upgrade walkfold."
            )
        return cls(directory, metrics)

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def is_forecast(self) -> bool:
        return self.metrics.get("task") == "forecast"

    @property
    def is_blend(self) -> bool:
        """Whether its members are other runs, not models with parameters."""
        return any("params" not in member for member in self.metrics["members"])

    @cached_property
    def experiment(self) -> ExperimentConfig:
        from walkfold.config.loading import load_experiment

        with _report_damage(path := self.folder / "experiment.toml"):
            path.stat()
        return load_experiment(path)

    @cached_property
    def features(self) -> FeatureSet:
        from walkfold_features import FeatureSet

        with _report_damage(path := self.folder / "features.json"):
            plan = json.loads(path.read_bytes())
        return FeatureSet.from_dict(plan)

    @cached_property
    def keys(self) -> Keys:
        from walkfold_features import Keys

        data = self.experiment.data
        return Keys(data.time or "time", data.asset, data.time_unit, data.time_zone)

    @cached_property
    def metric(self) -> Metric:
        from walkfold.metrics import METRICS
        from walkfold_features.serialization.user_code import load_definition

        return load_definition(self.metrics["metric"], METRICS)

    def read_user_code(self) -> dict[str, str]:
        """Return the stored source of the user's definitions, by path within the run."""
        directory, paths = self.folder.resolve(), map(Path, self.experiment.code)
        return {path.relative_to(directory).as_posix(): path.read_text("utf-8") for path in paths}

    def predictor(self) -> Predictor:
        from walkfold.inference import Predictor

        if self.is_forecast:
            raise WalkfoldError(
                f"{self.name} is a forecasting run, which serves no ticks. Use `walkfold predict`."
            )
        return Predictor.load(self.folder)

    def submission(self) -> pl.DataFrame:
        """Return the submission.csv of a forecasting run."""
        import polars as pl

        if not self.is_forecast:
            raise WalkfoldError(f"{self.name} is not a forecasting run. Use `walkfold replay`.")
        with _report_damage(path := self.folder / SUBMISSION_FILE, pl.exceptions.PolarsError):
            return pl.read_csv(path, infer_schema_length=None, glob=False)

    def predictions(self, part: str | None = None) -> pl.DataFrame:
        """Return every out-of-sample row: its key columns, `part` ("cv" or "holdout"), `block`,
        `target`, `weight`, `prediction`, and `extra_NAME` for each column of the metric.

        A key column that has one of those names is called `key_NAME`.
        """
        from walkfold.ingest import Summary
        from walkfold.runs.keys import unpack_keys
        from walkfold.runs.migrations import infer_key_dtypes

        rows = self.stored_predictions(part).drop(BASELINE_COLUMN, strict=False).collect()
        if self.is_forecast:
            keys = rows.select("^key_.*$").rename(lambda name: name.removeprefix("key_"))
        elif (path := self.folder / KEY_TYPES_FILE).exists():
            keys = unpack_keys(rows, self.keys, _scan_parquet(path).collect_schema())
        else:
            summary = Summary.from_dict(self.metrics["data"])
            keys = unpack_keys(rows, self.keys, infer_key_dtypes(self.keys, summary))
        values = rows.drop("time", "asset", "^key_.*$")
        return keys.rename(lambda name: f"key_{name}" if name in values else name).hstack(values)

    def stored_predictions(self, part: str | None = None) -> pl.LazyFrame:
        """Return the same rows as stored, with the keys packed into `time` and `asset`."""
        if part not in (None, *PARTS):
            raise WalkfoldError(
                f"Predictions have no part {part!r}. {suggest_name(str(part), PARTS)}"
            )
        rows = _scan_parquet(self.folder / PREDICTIONS_FILE)
        return rows.filter(part=part) if part else rows

    def trials(self) -> pl.DataFrame:
        """Return one row for each trial, with one column for each parameter."""
        import polars as pl

        rows = []
        for trial in self.metrics["trials"]:
            entries = {key: value for key, value in trial.items() if key != "params"}
            rows.append(
                entries | {name: v for name, v in trial["params"].items() if name not in entries}
            )
        return pl.DataFrame(rows, infer_schema_length=None, strict=False)

    def _repr_html_(self) -> str:
        with _report_damage(path := self.folder / "report.html"):
            text = path.read_text(encoding="utf-8")
            if not text.rstrip().endswith("</html>"):
                raise ValueError("it does not end in </html>")
        page = html.escape(text)
        style = "width:100%;height:640px;border:0"
        return f'<iframe sandbox srcdoc="{page}" title="Report" style="{style}"></iframe>'

    def __repr__(self) -> str:
        summary = summarize_holdout(self.metrics)
        return format_run_summary(
            self.folder, self.metrics, f"{summary.headline}. {summary.reason}"
        )


@contextmanager
def _report_damage(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    caught_types: tuple[type[Exception], ...] = (OSError, ValueError, *error_types)
    try:
        yield
    except caught_types as error:
        raise WalkfoldError(
            f"{path} is damaged or missing ({error}). Copy the run again."
        ) from None


def _scan_parquet(path: Path) -> pl.LazyFrame:
    import polars as pl

    with _report_damage(path, pl.exceptions.PolarsError):
        rows = pl.scan_parquet(path, glob=False)
        rows.collect_schema()  # Reads the footer, which a truncated file lacks.
    return rows


def _build_missing_run_error(*paths: Path) -> WalkfoldError:
    for path in paths:
        if (path / "identity").is_file():
            return WalkfoldError(f"The run in {path} is unfinished. Repeat its command to resume.")
    names = [path.parent.name for path in SUBMISSIONS_DIRECTORY.glob(f"*/{METRICS_FILE}")]
    advice = suggest_name(paths[0].name, names) if names else "Make one with `walkfold run`."
    return WalkfoldError(f"There is no run at {paths[0]}. {advice}")
