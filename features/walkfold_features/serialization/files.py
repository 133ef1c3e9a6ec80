"""Atomic writes, and the guard that keeps an output from replacing an input or a run's file."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from walkfold_features.errors import WalkfoldError

RUN_MARKER = "identity"
"""The file that marks a run directory, whose tables are outputs and not data."""
RUN_ENTRIES = frozenset(
    {
        *(RUN_MARKER, "metrics.json", "experiment.toml", "features.json", "diagnostics.json"),
        *("model.zip", "state.zip", "predictions.parquet", "key-types.parquet", "report.html"),
        *("kaggle_kernel.py", "kernel-metadata.json", "record.json", "pruned.toml"),
        *("submission.csv", "user-features.json", "forecast-diagnostics.json", "backtests.zip"),
        *("features.txt", "study", "code", "data", "dataset"),
    }
)
"""The files and directories that walkfold writes into a run's directory."""


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, which becomes `path` once it is complete."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise WalkfoldError(
            f"Could not write {path}: {os.strerror(error.errno) if error.errno else error}. "
            "Free some space or choose another path, then try again."
        ) from error
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        elif temporary_path.exists():
            temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def require_safe_outputs(
    outputs: Iterable[Path], inputs: Iterable[object] = (), own_run: Path | None = None
) -> None:
    """Raises if one of `outputs` belongs to a run other than `own_run`, or is an input file.

    `inputs` are files and directories; other values, such as frames, are ignored. Files are
    compared by device and inode, which covers links and every spelling of a path.
    """
    existing_outputs = {}
    for output in outputs:
        run_directory = _find_owning_run(output)
        if run_directory and not (own_run and run_directory == own_run.resolve()):
            raise WalkfoldError(
                f"The output {output} belongs to the run in {run_directory}, whose files are "
                "never overwritten. Choose another output path."
            )
        if file_id := _get_file_id(output):
            existing_outputs[file_id] = output
    input_paths = [
        Path(each).expanduser() for each in inputs if isinstance(each, str | os.PathLike)
    ]
    for path in input_paths if existing_outputs else ():
        for file in _walk_files(path, set()):
            if (file_id := _get_file_id(file)) and file_id in existing_outputs:
                raise WalkfoldError(
                    f"The output {existing_outputs[file_id]} is among the files to read, as "
                    f"{file}. Inputs are never overwritten. Choose another output path."
                )


def is_run_entry(path: Path) -> bool:
    """Return whether a run in the parent directory of `path` writes that entry itself."""
    if path.name == "submission.csv":  # Only a forecasting run does, and it has no stream state.
        return not path.with_name("state.zip").exists()
    return path.name.lower() in RUN_ENTRIES


def _find_owning_run(output: Path) -> Path | None:
    # If `output` is a symlink, both the link and its target count.
    for path in (output.parent.resolve() / output.name, output.resolve()):
        for entry in (path, *path.parents):
            if is_run_entry(entry) and (entry.parent / RUN_MARKER).is_file():
                return entry.parent
    return None


def _get_file_id(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _walk_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Follows symlinks. Like ingestion, it skips the runs inside a directory."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        with suppress(PermissionError):
            for entry in path.iterdir():
                if not os.path.isfile(entry / RUN_MARKER):  # noqa: PTH113  (It never raises.)
                    yield from _walk_files(entry, visited)
