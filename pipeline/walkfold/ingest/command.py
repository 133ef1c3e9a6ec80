"""`ingest_files`, which converts data files to one sorted Parquet file, and its progress bar."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq

from walkfold.config.read_options import DEFAULT_READ_OPTIONS, Notes, Reading
from walkfold.ingest.columnar import read_parquet
from walkfold.ingest.csv.reader import TextFile
from walkfold.ingest.discovery import list_files
from walkfold.ingest.scan import open_file, scan_table
from walkfold.ingest.schema.keys import find_keys
from walkfold.ingest.sort import ProgressCallback, ignore_progress, write_sorted
from walkfold.ingest.source import COMPRESSED_SUFFIXES
from walkfold.ingest.summary import Summary
from walkfold_features.errors import WalkfoldError
from walkfold_features.serialization.files import require_safe_outputs

MIN_PROGRESS_BYTES = 1 << 27


def ingest_files(
    files: Sequence[str | Path],
    out: str | Path,
    *,
    time: str | None = None,
    asset: str | Sequence[str] | None = None,
    reading: Reading = DEFAULT_READ_OPTIONS,
) -> Summary:
    """Read files and directories, and write their rows to `out` sorted by time and asset."""
    paths, out = [Path(file) for file in files], Path(out)
    if out.is_dir():
        raise WalkfoldError(f"{out} is a directory. Name a file to write, such as data.parquet.")
    require_safe_outputs([out], paths)
    notes: Notes = set()
    single_asset = asset if isinstance(asset, str) else None
    frame = scan_table(paths, reading, time=time, asset=single_asset, notes=notes)
    keys = find_keys(frame, time, asset)
    assets = f"the asset is {keys.asset!r}" if keys.asset else "there is no asset column"
    notes.add(f"The time is {keys.time!r} and {assets}.")
    with track_read_progress(paths, reading) as advance:
        return write_sorted([frame], out, keys, reading, notes=notes, advance=advance)


@contextmanager
def track_read_progress(paths: Sequence[Path], reading: Reading) -> Iterator[ProgressCallback]:
    """Yield a callback that takes each count of rows read. Small inputs show no progress bar."""
    sizes = {file: file.stat().st_size for file in (list_files(paths, Notes()) if paths else ())}
    if (size := sum(sizes.values())) < MIN_PROGRESS_BYTES:
        yield ignore_progress
        return
    from walkfold.core.progress import track_progress  # Not part of exported kernels.

    largest = max(sizes, key=sizes.__getitem__)
    with track_progress("Reading", size * _estimate_rows_per_byte(largest, reading)) as advance:
        yield advance


def _estimate_rows_per_byte(path: Path, reading: Reading) -> float:
    file = open_file(path, reading, Notes())
    if isinstance(file, TextFile):
        is_compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
        density = len(file.head.splitlines()) / len(zlib.compress(file.head, int(is_compressed)))
    elif file.reader is read_parquet:
        density = pq.read_metadata(path).num_rows / path.stat().st_size
    else:
        density = file.head.num_rows / max(file.byte_count, 1)
    return density * (file.open_raw_source().sample.width if reading.layout == "wide" else 1)
