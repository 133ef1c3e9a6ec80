"""Reads a CSV or other delimited text file in chunks.

`_read_csv` is the only parser. A well-formed chunk is parsed directly into the column dtypes.
Any other chunk is normalized, parsed as text and converted, and errors report their line.
"""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from walkfold.config.read_options import Notes, Reading, format_read_option
from walkfold.ingest import source
from walkfold.ingest.csv.header import Header, create_csv_reader, find_header
from walkfold.ingest.schema.converters import ColumnConverter, InvalidValueError, to_floats
from walkfold.ingest.schema.inference import SchemaInferrer
from walkfold.ingest.source import Source, sample_rows
from walkfold_features.errors import WalkfoldError

COUNT_CHUNK_BYTES = DTYPE_SAMPLE_BYTES = 1 << 18
DTYPE_SAMPLE_LINES = 20
DECIMAL_SAMPLE_CELLS = 20_000
PREFETCH_CHUNKS = 4
COMMON_NULL_VALUES = ["NA", "null", "NULL", "N/A", "#N/A", "None"]
_NULL_BYTES = {b"", *(null.encode() for null in COMMON_NULL_VALUES)}
_TEXT: pl.DataType = pl.String()

type Dtypes = dict[str, pl.DataType]
type Converters = dict[str, ColumnConverter]
type ParseFunction = Callable[[bytes], pl.DataFrame]


class TextFile:
    def __init__(self, path: Path, reading: Reading, notes: Notes) -> None:
        self.path, self.reading, self.notes = path, reading, notes
        self.encoding = source.detect_encoding(path, reading.encoding)
        if self.encoding != "utf-8":
            notes.add(f"Text was decoded as {self.encoding}.")
        with closing(source.read_chunks(path, self.encoding)) as chunks:
            self.head, self.is_fully_read = next(chunks)
        self.byte_count = len(self.head)

    def is_concatenable(self, other: object) -> bool:
        return (
            isinstance(other, TextFile)
            and all(file.is_fully_read and b"\n" in file.head for file in (self, other))
            and (self._shares_preamble(other) or self._header == other._header)
        )

    def open_raw_source(self) -> Source:
        parser = ChunkParser(self.path, self._header, self._iter_chunks, self.notes)
        sample = parser.parse_chunk(parser.parse_text, 0, self.head[len(self._preamble) :])
        return Source(
            self.path, sample_rows(sample), lambda _: parser.iter_frames(parser.parse_text)
        )

    def open_source(self, others: Sequence[Any] = ()) -> Source:
        """Open this file followed by `others`, which must be concatenable with it."""
        if not others:
            parser = ChunkParser(self.path, self._header, self._iter_chunks, self.notes)
            return self._infer_source(parser, self.head[len(self._preamble) :])
        bodies = [self._strip_preamble(file) for file in (self, *others)]
        chunk = b"\n".join([*bodies, b""])
        parser = ChunkParser(self.path, self._header, lambda: iter([chunk]), Notes())
        joined = self._infer_source(parser, chunk)
        frame, line_counts = next(joined.iter_blocks(None)), [b.count(b"\n") + 1 for b in bodies]
        if frame.height != sum(line_counts) or not all(bodies):
            raise WalkfoldError("Files can be concatenated only if each line is a row.")
        self.notes.update(parser.notes)
        frame = frame.hstack([source.build_file_index(line_counts)])
        options, paths = joined.inferred_options, tuple(file.path for file in others)
        return Source(self.path, sample_rows(frame), lambda _: iter([frame]), options, paths)

    def _infer_source(self, parser: "ChunkParser", chunk: bytes) -> Source:
        """Infer the dtypes of the whole file from its first `chunk`."""

        def read_column(name: str) -> Iterator[pl.Series]:
            return (frame[name] for frame in parser.iter_frames(parser.parse_text))

        decimal: str = self.reading.decimal
        decimal = _infer_decimal_mark(parser, chunk) if decimal == "auto" else decimal
        inferrer = SchemaInferrer(
            self.path, self.reading, parser.notes, read_column, decimal, self.is_fully_read
        )
        dtypes = _guess_dtypes(chunk, self._header, decimal, inferrer.is_text_required)
        fields = parser.parse_chunk(partial(parser.parse_fields, dtypes, decimal), 0, chunk)
        if fields.is_empty() and not self.is_fully_read:
            raise WalkfoldError(
                f"{self.path} has no row in its first {self.byte_count:,} bytes. "
                "Delete the lines above the table."
            )
        converters = {column.name: inferrer.infer_converter(column) for column in fields}
        sample = parser.parse_chunk(lambda _: _convert_columns(converters, fields), 0, chunk)
        parse = partial(parser.parse_typed, converters, decimal)

        def iter_blocks(_: object) -> Iterator[pl.DataFrame]:
            return chain([sample], () if self.is_fully_read else parser.iter_frames(parse, 1))

        options = inferrer.inferred_options | {"encoding": self.encoding}
        if decimal == ",":
            options["decimal"] = decimal
        return Source(self.path, sample_rows(sample), iter_blocks, options)

    @cached_property
    def _header(self) -> Header:
        return find_header(self.path, self.head, self.reading, self.notes)

    @cached_property
    def _preamble(self) -> bytes:
        """The lines above the data, including the header."""
        return self.head[: source.find_line_offset(self.head, self._header.line_count)]

    def _shares_preamble(self, other: "TextFile") -> bool:
        return self._preamble.endswith(b"\n") and other.head.startswith(self._preamble)

    def _strip_preamble(self, other: "TextFile") -> bytes:
        preamble = self._preamble if self._shares_preamble(other) else other._preamble
        return other.head[len(preamble) :].rstrip(b"\r\n")

    def _iter_chunks(self) -> Iterator[bytes]:
        chunks = (chunk for chunk, _ in source.read_chunks(self.path, self.encoding))
        yield next(chunks)[len(self._preamble) :]
        yield from chunks


class MalformedLineError(Exception):
    """A line that is not a row of the table. `line_index` is relative to the chunk."""

    def __init__(self, line_index: int, message: str) -> None:
        super().__init__(message)
        self.line_index = line_index


@dataclass(frozen=True)
class ChunkParser:
    path: Path
    header: Header
    iter_chunks: Callable[[], Iterator[bytes]]
    notes: Notes

    def iter_frames(self, parse: ParseFunction, start: int = 0) -> Iterator[pl.DataFrame]:
        """Parse the chunks from index `start` in a thread pool, and yield them in order."""
        pool, futures = ThreadPoolExecutor(PREFETCH_CHUNKS), deque[Future[pl.DataFrame]]()
        try:
            for index, chunk in islice(enumerate(self.iter_chunks()), start, None):
                futures.append(pool.submit(self.parse_chunk, parse, index, chunk))
                if index < 2 or len(futures) > PREFETCH_CHUNKS:  # Many callers need only the head.
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            # An abandoned generator may be closed by any thread, even one of this pool.
            pool.shutdown(wait=False, cancel_futures=True)

    def parse_chunk(self, parse: ParseFunction, index: int, chunk: bytes) -> pl.DataFrame:
        """Return `parse(chunk)`, adding the path and the line number to any error."""
        try:
            return parse(chunk)
        except MalformedLineError as error:
            line, message = error.line_index, str(error)
        except InvalidValueError as error:
            line, message = _find_line_index(chunk, self.header, error.row_index), str(error)
        except UnicodeDecodeError as error:
            line = len(source.LINE_END.findall(error.object, 0, error.start))
            message = f"the text is not UTF-8. Set {format_read_option('encoding')}."
        for previous in islice(self.iter_chunks(), index):
            line += previous.count(b"\n") or previous.count(b"\r")
        raise WalkfoldError(f"{self.path}, line {self.header.line_count + line + 1}: {message}")

    def parse_typed(self, converters: Converters, decimal: str, chunk: bytes) -> pl.DataFrame:
        dtypes = {name: converter.csv_dtype for name, converter in converters.items()}
        return _convert_columns(converters, self.parse_fields(dtypes, decimal, chunk))

    def parse_fields(self, dtypes: Dtypes, decimal: str, chunk: bytes) -> pl.DataFrame:
        """Return the fields in `dtypes` if the chunk is well-formed, and otherwise as text."""
        frame = _parse_well_formed(chunk, self.header, dtypes, decimal)
        return self.parse_text(chunk) if frame is None else frame

    def parse_text(self, chunk: bytes) -> pl.DataFrame:
        """Return the fields as text, without blank rows and repeats of the header."""
        header = self.header
        names = [name or f"\0{index}" for index, name in enumerate(header.names)]
        dtypes = dict.fromkeys([*names, "\0"], _TEXT)
        parsed = _read_csv(_normalize_chunk(chunk, header), header, dtypes, [""])
        if parsed is None or parsed.drop_in_place("\0").has_nulls():
            raise _find_malformed_line(chunk, header)
        frame = _drop_filler_rows(parsed.slice(1), header)
        if frame.height < parsed.height - 1:
            self.notes.add("Blank rows or repeats of the header were skipped.")
        for unnamed in (name for name in names if name not in header.names):
            if len(indices := (frame.drop_in_place(unnamed).str.strip_chars() != "").arg_true()):
                message = "there is a value in a column with no name. Name the column."
                raise MalformedLineError(_find_line_index(chunk, header, indices[0]), message)
        return frame


def _read_csv(
    chunk: bytes, header: Header, dtypes: Dtypes, nulls: list[str] | None, decimal: str = "."
) -> pl.DataFrame | None:
    """Return None if a line has too many fields or a value does not match its dtype."""
    with suppress(pl.exceptions.PolarsError):
        return pl.read_csv(
            chunk,
            has_header=False,
            separator=header.separator,
            schema=dtypes,
            quote_char='"' if b'"' in chunk else None,
            null_values=nulls,
            decimal_comma=decimal == ",",
        )
    return None


def _parse_well_formed(
    chunk: bytes, header: Header, dtypes: Dtypes, decimal: str
) -> pl.DataFrame | None:
    """Return the typed fields, or None unless every line is a complete row."""
    is_quoted = b'"' in chunk
    if "" in header.names or (is_quoted and (b' "' in chunk or _count_character(chunk, '"') % 2)):
        return None
    frame = _read_csv(chunk, header, dtypes, None, decimal)
    if has_null_words := frame is None:
        frame = _read_csv(chunk, header, dtypes, COMMON_NULL_VALUES, decimal)
    if frame is None:
        return None
    texts = [frame[name] for name, dtype in dtypes.items() if dtype == _TEXT]
    if has_null_words and any(text.has_nulls() for text in texts):
        return None  # In a text column, NA may be a ticker.

    def count_outside(character: str, columns: list[pl.Series]) -> int:
        inside = (text.str.count_matches(character, literal=True).sum() for text in columns)
        return _count_character(chunk, character) - int(sum(inside))

    # polars pads a short row with nulls, which would hide a truncated file.
    if frame.to_series(-1).has_nulls():
        separator_count = count_outside(header.separator, texts if is_quoted else [])
        if separator_count != frame.height * (frame.width - 1):
            return None
    # With a decimal comma, polars also reads the point of 1.234 as a decimal mark.
    if decimal == "," and count_outside(".", texts):
        return None
    may_have_filler_rows = all(
        frame[name].has_nulls() or (dtype == _TEXT and _has_filler_cell(frame[name]))
        for name, dtype in sorted(dtypes.items(), key=lambda item: item[1] == _TEXT)
    )
    return None if may_have_filler_rows else frame


def _normalize_chunk(chunk: bytes, header: Header) -> bytes:
    """Return standard CSV with an extra first row and an extra last field.

    The row stops polars from taking text for a zlib header. The field is null only in a short row.
    """
    separator, separator_count = header.separator.encode(), len(header.names) - 1
    quoted = _normalize_quotes(chunk, separator) if b'"' in chunk else chunk.strip() and chunk
    chunk.decode()  # Raises the error that locates invalid UTF-8.

    def filter_blank_line(line: re.Match[bytes]) -> bytes:
        return line[0] if line[1] and line[1].count(separator) == separator_count else b""

    # The even parts are outside quotes. UTF-8 has no byte 0xFF, so it can delimit them.
    parts = quoted.split(b'"')
    text = b"\n%b\n" % b"\xff".join(parts[::2]).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    text = re.sub(rb"\n([%b \t\x1a]*)(?=\n)" % re.escape(separator), filter_blank_line, text)
    parts[::2] = text.replace(b"\n", separator + b"1\n").split(b"\xff")
    return separator * separator_count + b'"'.join(parts)


def _normalize_quotes(chunk: bytes, separator: bytes) -> bytes:
    """Rewrite each field that contains a quote in standard form. Reject an unclosed quote."""
    delimiters = re.escape(separator) + rb"\r\n"
    field = rb'(?<![^%b])(?: *"([^"]*(?:""[^"]*)*)("?)|(?=[^%b"]*+"))([^%b]*)' % ((delimiters,) * 3)

    def normalize_field(match: re.Match[bytes]) -> bytes:
        quoted, closing_quote, unquoted = match.groups(b"")
        is_multiline = b"\n" in quoted or b"\r" in quoted
        if match[2] == b"" or (is_multiline and unquoted):
            raise MalformedLineError(
                len(chunk[: match.start() + 1].splitlines()) - 1,
                "a quote opens here and is never closed. Close or delete it."
                if closing_quote or is_multiline
                else "the file ends inside quotes, so it was cut off.",
            )
        return b'"%b%b"' % (quoted, unquoted.replace(b'"', b'""'))

    return re.sub(field, normalize_field, chunk)


def _has_filler_cell(text: pl.Series) -> bool:
    """Return whether any cell could belong to a blank row or a repeat of the header."""
    return text.str.strip_chars().fill_null("").is_in(["", text.name]).any()


def _drop_filler_rows(frame: pl.DataFrame, header: Header) -> pl.DataFrame:
    if not _has_filler_cell(frame.to_series()):
        return frame
    is_blank = pl.all_horizontal(pl.all().str.strip_chars().fill_null("") == "")
    repeats = [pl.col(name).str.strip_chars().eq_missing(name) for name in header.names[:3] if name]
    return frame.filter(~is_blank & ~pl.all_horizontal(repeats))


def _convert_columns(converters: Converters, frame: pl.DataFrame) -> pl.DataFrame:
    converted: list[pl.Series | pl.Expr] = []
    for (name, converter), dtype in zip(converters.items(), frame.dtypes, strict=True):
        if dtype == pl.String:
            converted.append(converter.parse_values(frame[name]))
        elif dtype != converter.csv_dtype:
            converted.append(pl.col(name).cast(converter.csv_dtype))
    return frame.with_columns(converted) if converted else frame


def _guess_dtypes(
    chunk: bytes, header: Header, decimal: str, is_text_required: Callable[[str], bool]
) -> Dtypes:
    """Guess from the first lines. A wrong guess only causes a fallback to parsing text."""
    lines = chunk[:DTYPE_SAMPLE_BYTES].split(b"\n", DTYPE_SAMPLE_LINES)[:-1]
    columns = zip(*(line.split(header.separator.encode()) for line in lines), strict=False)
    dtypes = dict.fromkeys(header.names, _TEXT)
    for name, cells in zip(header.names, columns, strict=False):
        values = [cell for cell in map(bytes.strip, cells) if cell not in _NULL_BYTES]
        if values and not is_text_required(name):
            with suppress(ValueError):
                float(values[0].replace(decimal.encode(), b"."))
                is_integer = b"".join(values).replace(b"-", b"").isdigit()
                dtypes[name] = pl.Int64() if is_integer else pl.Float64()
    return dtypes


def _infer_decimal_mark(parser: ChunkParser, chunk: bytes) -> str:
    """Return the mark with which the most cells parse as numbers."""
    separator = parser.header.separator
    if separator != ";" and (b'"' if separator == "," else b",") not in chunk:
        return "."
    cells = pl.concat(parser.parse_chunk(parser.parse_text, 0, chunk).get_columns())
    if separator != ";" and not cells.str.contains(",", literal=True).any():
        return "."
    cells = cells.filter(cells.str.contains("[0-9][.,][0-9]"))
    cells = cells.gather_every(len(cells) // DECIMAL_SAMPLE_CELLS + 1).str.strip_chars()
    with_point, with_comma = to_floats(cells, "."), to_floats(cells, ",")
    if with_comma.count() > with_point.count():
        parser.notes.add("Numbers were read with a decimal comma.")
        return ","
    if with_comma.count() < with_point.count() or with_point.equals(with_comma):
        return "."
    example = cells.filter(cells.str.contains("^[^.,]*[.,][^.,]*$"))[0]
    raise WalkfoldError(
        f"The numbers in {parser.path}, such as {example}, do not show whether that mark starts "
        f"decimals or separates thousands. Set {format_read_option('decimal', '.', ',')}."
    )


def _count_character(chunk: bytes, character: str) -> int:
    """Several times faster than `bytes.count`, as each slice stays in the CPU cache."""
    data = np.frombuffer(chunk, np.uint8)
    slices = np.split(data, range(COUNT_CHUNK_BYTES, len(data), COUNT_CHUNK_BYTES))
    return sum(int(np.count_nonzero(values == ord(character))) for values in slices)


def _find_line_index(chunk: bytes, header: Header, row_index: int) -> int:
    lines = (line for line, cells in _iter_records(chunk, header) if cells[:3] != header.names[:3])
    return next(islice(lines, row_index, None), 0)


def _find_malformed_line(chunk: bytes, header: Header) -> MalformedLineError:
    width = len(header.names)
    for line_index, cells in _iter_records(chunk, header):
        if len(cells) != width:
            hint = "If the file was cut off, fetch it again. " if len(cells) < width else ""
            return MalformedLineError(
                line_index,
                f"{header.separator.join(cells)[:60]!r} has {len(cells)} fields, where the table "
                f"has {width}. {hint}Correct or delete the line.",
            )
    message = f"the rows from here on cannot be split. Set {format_read_option('separator')}."
    return MalformedLineError(0, message)


def _iter_records(chunk: bytes, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the line index and cells of each non-blank record, in order to locate an error."""
    reader, line_index = create_csv_reader(chunk, header.separator), 0
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line_index, cells
            line_index = reader.line_num
    except csv.Error as error:
        raise MalformedLineError(line_index, "a field never ends. Close its quotes.") from error
