"""`Source`, a file as a sample and an iterator of blocks, and the decoding of text files."""

import codecs
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import charset_normalizer
import numpy as np
import polars as pl
import pyarrow as pa

from walkfold.config.read_options import format_read_option
from walkfold_features.errors import WalkfoldError

SMALL_FILE_BYTES = 1 << 22
FIRST_CHUNK_BYTES = 1 << 18
SAMPLE_LINES = 10
LINE_END = re.compile(rb"\r\n?|\n")
CHUNK_BYTES = 1 << 23
MAX_ROW_BYTES = 1 << 24
ENCODING_SAMPLE_BYTES = 1 << 16
COMMON_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
MAX_MESS_RATIO = 0.08
"""Above this, Windows-1252 text is taken to be mojibake of another encoding."""
READ_ERRORS = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile),
    *(pa.ArrowException, pl.exceptions.PolarsError),
)
ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
COMPRESSED_SUFFIXES = (*ARROW_CODECS, ".xz", ".zip")
BLOCK_CELLS = 4_000_000
SAMPLE_ROWS = 64
FILE_INDEX_COLUMN = "\x1e"
"""The column with the index of each row's file, in a source of several files."""


@dataclass(frozen=True)
class Source:
    """One file, or several with the same schema."""

    path: Path
    sample: pl.DataFrame
    """Rows from the first block, with the schema of every block."""
    iter_blocks: Callable[[Collection[str] | None], Iterator[pl.DataFrame]]
    """Takes the normalized names of the required columns, and may omit the others."""
    inferred_options: dict[str, str] = field(default_factory=dict)
    """The `encoding`, `date_order` and `decimal`; a combined `day`, `clock` and `clock_digits`."""
    other_paths: tuple[Path, ...] = ()

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path, *self.other_paths)

    def map_blocks(
        self, transform: Callable[[pl.DataFrame], pl.DataFrame], needs_all_columns: bool = True
    ) -> Self:
        def iter_blocks(columns: Collection[str] | None) -> Iterator[pl.DataFrame]:
            return map(transform, self.iter_blocks(None if needs_all_columns else columns))

        return replace(self, sample=transform(self.sample), iter_blocks=iter_blocks)

    def add_constant_column(self, values: pl.Series) -> Self:
        """Return this source with a column that holds one of `values` for each file."""

        def add_column(block: pl.DataFrame) -> pl.DataFrame:
            if self.other_paths:
                return block.hstack([values.gather(block[FILE_INDEX_COLUMN])])
            return block.hstack([values.new_from_index(0, block.height)])

        return self.map_blocks(add_column, needs_all_columns=False)


def compute_block_rows(column_count: int) -> int:
    """Return the rows per block, so that block memory does not grow with the column count."""
    return max(1, BLOCK_CELLS // max(column_count, 16))


def sample_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `SAMPLE_ROWS` evenly spaced rows, and the first row of every file."""
    if frame.height <= SAMPLE_ROWS:
        return frame
    indices = np.linspace(0, frame.height - 1, SAMPLE_ROWS, dtype=np.int64)
    if FILE_INDEX_COLUMN in frame:
        indices = np.union1d(indices, frame[FILE_INDEX_COLUMN].arg_unique())
    return frame[indices]


def build_file_index(row_counts: Sequence[int]) -> pl.Series:
    file_indices = np.arange(len(row_counts), dtype=np.uint32)
    return pl.Series(FILE_INDEX_COLUMN, np.repeat(file_indices, row_counts))


def mask_values(values: pl.Series, mask: pl.Series) -> pl.Series:
    """Return `values` with null where `mask` is true."""
    if not mask.any():
        return values
    return values.zip_with(~mask.fill_null(False), values.clear(len(values)))


def validate_column_names(path: Path, names: list[str]) -> list[str]:
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise WalkfoldError(f"{path} has two columns named {name!r}. Rename one of them.")
        if name == "*" or (name.startswith("^") and name.endswith("$")):
            raise WalkfoldError(
                f"{path} has a column named {name!r}, which polars takes for a pattern. Rename it."
            )
    return names


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Re-raise library read errors as a `WalkfoldError` that names `path`."""
    try:
        yield
    except UnicodeError as error:
        message = f"{path} cannot be decoded. Set {format_read_option('encoding')}."
        raise WalkfoldError(message) from error
    except READ_ERRORS as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise WalkfoldError(
            f"{path} cannot be read: {reason}. If it is cut off or damaged, fetch it again."
        ) from error


def detect_encoding(path: Path, declared: str | None) -> str:
    if declared:
        try:
            "".encode(declared)
            return codecs.lookup(declared).name
        except LookupError:
            message = f"There is no encoding {declared!r}. Use a name such as utf-8, cp1251 or gbk."
            raise WalkfoldError(message) from None
    with translate_read_errors(path), _open_stream(path) as stream:
        sample = stream.read(ENCODING_SAMPLE_BYTES)
        # Read on to a character boundary. Pairs of bytes keep UTF-16 aligned.
        while not sample[-1:].isascii() and (pair := stream.read(2)):
            sample += pair
    match = charset_normalizer.from_bytes(
        sample, cp_isolation=COMMON_ENCODINGS, threshold=MAX_MESS_RATIO, preemptive_behaviour=False
    ).best()
    if match is None:
        raise WalkfoldError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. "
            f"Set {format_read_option('encoding')}, for example to gbk, shift_jis or cp1251."
        )
    return codecs.lookup(match.encoding).name


def read_chunks(path: Path, encoding: str) -> Generator[tuple[bytes, bool], None, None]:
    """Yield UTF-8 chunks of whole rows, and whether each is the last. Chunk sizes grow."""
    with translate_read_errors(path), _open_stream(path) as stream:
        if encoding != "utf-8":
            stream = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
        size = SMALL_FILE_BYTES if path.stat().st_size < SMALL_FILE_BYTES else FIRST_CHUNK_BYTES
        pending, is_last = _read_bytes(stream, size)
        pending = pending.removeprefix(codecs.BOM_UTF8)
        min_lines = SAMPLE_LINES
        while not is_last:
            rows = pending[: _find_last_row_end(pending)]
            if len(pending) - len(rows) > MAX_ROW_BYTES:
                raise WalkfoldError(
                    f"{path} has a row of over {MAX_ROW_BYTES:,} bytes, the limit. "
                    "Check that it is a table, and that its quotes are closed."
                )
            if find_line_offset(rows, min_lines):
                yield rows, False
                pending, min_lines = pending[len(rows) :], 1
            more, is_last = _read_bytes(stream, size := min(4 * size, CHUNK_BYTES))
            pending += more
        yield pending, True


def find_line_offset(text: bytes, line_count: int) -> int | None:
    """Return the byte length of the first `line_count` lines, or None if there are fewer."""
    ends = [0, *(end.end() for end in islice(LINE_END.finditer(text), line_count))]
    return ends[-1] if len(ends) > line_count else None


def _read_bytes(stream: Any, size: int) -> tuple[bytes, bool]:
    """Return about `size` bytes and whether they are the last. Plain files end at a line end."""
    if type(stream) is io.BufferedReader:
        start = stream.tell()
        stream.seek(start + size)
        size += len(stream.readline(size))
        stream.seek(start)
    data = stream.read(size)
    return data, len(data) < size


def _open_stream(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix in ARROW_CODECS:
        return pa.input_stream(path, compression=ARROW_CODECS[suffix])
    if suffix != ".zip":
        return lzma.open(path) if suffix == ".xz" else path.open("rb")
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        files = [name for name in names if not name.endswith("/")]
        if len(files) != 1:
            raise WalkfoldError(f"{path} holds {len(files)} files, not one. Unpack it first.")
        return archive.open(files[0])


def _find_last_row_end(chunk: bytes) -> int:
    """Return the offset after the last line end outside quotes."""
    line_end = b"\n" if b"\n" in chunk else b"\r"
    end = chunk.rfind(line_end, 0, -1 if line_end == b"\r" else None) + 1
    quote_count = chunk.count(b'"', 0, end) if b'"' in chunk else 0
    while quote_count % 2:
        previous = chunk.rfind(line_end, 0, chunk.rfind(b'"', 0, end)) + 1
        quote_count -= chunk.count(b'"', previous, end)
        end = previous
    return end
