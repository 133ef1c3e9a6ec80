"""Build a mock API's requests from training rows or from a competition's example files."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from walkfold.competitions import ApiConfig, Competition, SideTableConfig
from walkfold.competitions.config import SAMPLE_SUBMISSION
from walkfold.competitions.side_tables import KNOWN_AT, concat_tables, convert_time_zone
from walkfold.core.column_names import is_padded_identifier, match_column
from walkfold.core.table_files import find_table_file
from walkfold.ingest import requests
from walkfold.ingest.dataset import Dataset
from walkfold.ingest.requests import read_raw_fields, rename_columns, restore_id_format
from walkfold_features import WalkfoldError
from walkfold_features.serialization.files import write_atomically, write_text

CALL_COLUMN = "walkfold call"
"""The request index, by which frames are sorted."""
MOCK_API_FILES = {"loop": "mock_loop_api.py", "server": "mock_server_api.py"}
Frames = dict[str, pl.DataFrame]


@dataclass(frozen=True)
class RequestSequence:
    competition: Competition
    frames: dict[str, pl.DataFrame]
    """The frames of all requests in the API's format, with `CALL_COLUMN`."""
    rows: pl.DataFrame
    """The same rows in the training layout and in the order served, with any labels."""
    starts: np.ndarray
    """The offset of each request in `rows`, followed by the row count."""
    tables: dict[str, pl.DataFrame]
    """The complete side tables in the training layout."""
    none_when_empty: frozenset[str] = frozenset()
    dataset: Dataset | None = None
    """The dataset that the requests were built from, if any."""

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def requested_ids(self) -> pl.DataFrame:
        """The ids that the submission must repeat, with `CALL_COLUMN`."""
        api, test = self.competition.interface, self.frames[self.competition.rows_name]
        is_single_row = api.answer in ("wide", "number")
        if is_single_row or self.competition.has_row_per_prediction(test.columns):
            return test.select(CALL_COLUMN, *api.ids)
        calls = np.repeat(np.arange(len(self)), np.diff(self.starts))
        ids = format_dates_as_strings(restore_id_format(self.competition, self.rows, test))
        return ids.select(pl.Series(CALL_COLUMN, calls), *api.ids)

    def write_mock_api(self, directory: Path) -> None:
        """Write a competition directory with a mock module under the API's name."""
        api = self.competition.interface
        for name, rows in self.tables.items():
            table = self.competition.data.tables[name]
            if not table.columns and (api.style == "files" or name not in api.frames):
                original = convert_time_zone(rows, table, self.competition.keys, inverse=True)
                _write_parquet(original, directory / table.get_file_name(name))
        if api.style == "files":
            _write_parquet(self.frames[api.frames[0]].drop(CALL_COLUMN), directory / api.test_file)
            sample = self._build_sample_submission().drop(CALL_COLUMN)
            _write_parquet(sample, directory / SAMPLE_SUBMISSION)
            return
        frames = [*(self.frames[name] for name in api.frames), self._build_sample_submission()]
        module = self.get_module_path(directory)
        for index, frame in enumerate(frames):
            _write_parquet(frame, module.parent / "calls" / f"{index}.parquet")
        write_text(module.parent / "calls" / "manifest.json", self._dump_manifest(len(frames)))
        source = Path(__file__).with_name(MOCK_API_FILES[api.style]).read_text(encoding="utf-8")
        alias = f"\n\nglobals()[{api.server!r}] = InferenceServer\n" if api.server else ""
        write_text(module, source + alias)

    def get_module_path(self, directory: Path) -> Path:
        module = self.competition.interface.module or ""
        return directory.joinpath(*module.split("."), "__init__.py")

    def _build_sample_submission(self) -> pl.DataFrame:
        api = self.competition.interface
        placeholder = pl.lit(0 if api.answer == "rank" else 0.0)
        return self.requested_ids.with_columns(placeholder.alias(name) for name in api.columns)

    def _dump_manifest(self, frame_count: int) -> str:
        api = self.competition.interface
        optional = [api.frames.index(name) for name in sorted(self.none_when_empty)]
        sizes = {"calls": len(self), "frames": frame_count, "call_column": CALL_COLUMN}
        response = {"answer": api.answer, "ids": api.ids, "columns": api.columns}
        return json.dumps(sizes | response | {"none_when_empty": optional})


def format_dates_as_strings(frame: pl.DataFrame) -> pl.DataFrame:
    """Format dates as strings, because APIs do not parse them."""
    return frame.with_columns(
        pl.col(pl.Date).cast(pl.String),
        pl.selectors.datetime().dt.to_string("%Y-%m-%d %H:%M:%S%.f"),
    )


def build_requests(dataset: Dataset, after: int | None) -> RequestSequence:
    competition, api = dataset.competition, dataset.competition.interface
    rows, tables = _select_rows_after(dataset, after)
    missing_ids = [name for name in api.ids if name not in rows.columns]
    rows = rows.with_columns(_build_id_column(competition, name) for name in missing_ids)
    times = competition.keys.read_times(rows)
    calls = _compute_call_indices(rows, times, api)
    starts = calls.searchsorted(np.arange(calls[-1] + 2))
    dropped = [*competition.select_train_only_columns(rows.columns), *dataset.asset_constants]
    frames = {api.frames[0]: rows.drop(dropped).with_columns(pl.Series(CALL_COLUMN, calls))}
    for name, table in tables.items():
        call_indices = times[starts[1:] - 1].searchsorted(table[KNOWN_AT].to_numpy())
        declared = competition.data.tables[name]
        derived = [] if _has_known_at_column(declared) else [KNOWN_AT]
        original = convert_time_zone(table.drop(derived), declared, competition.keys, inverse=True)
        frames[name] = original.with_columns(pl.Series(CALL_COLUMN, call_indices))
    frames, optional = _apply_send_hook(competition, frames, len(starts) - 1)
    api_frames = {n: _convert_to_api_format(competition, n, frames.get(n)) for n in api.frames}
    return RequestSequence(competition, api_frames, rows, starts, tables, optional, dataset)


def drop_group_columns(competition: Competition, frame: pl.DataFrame) -> pl.DataFrame:
    """Drop the columns that only identify a request, as APIs do."""
    api = competition.interface
    return frame.drop({*api.group} - {*competition.keys.columns, *api.ids}, strict=False)


def find_example(directory: Path, name: str) -> Path | None:
    """Find an example file, also if it was copied without its subdirectory."""
    return find_table_file(directory, name) or find_table_file(directory, Path(name).name)


def build_example_requests(competition: Competition, directory: Path) -> RequestSequence:
    api = competition.interface
    path = find_example(directory, api.test_file)
    if path is None:
        raise WalkfoldError(
            f"{directory} has neither training rows nor {api.test_file}. Pass one with either."
        )
    test = _read_example_file(competition, path)
    group = [] if api.style == "files" else _get_group_columns(competition, test)
    if test.is_empty() or not set(group) <= set(test.columns):
        raise WalkfoldError(f"{path} needs rows, and the columns {group}. Correct api.group.")
    index = pl.struct(group).rle_id() if group else pl.lit(0)
    test = test.with_columns(index.cast(pl.Int64).alias(CALL_COLUMN))
    frames = {competition.rows_name: test}
    for name in api.frames[1:]:
        path = find_example(directory, api.examples[name]) if name in api.examples else None
        side = _read_example_file(competition, path, name) if path and group else None
        empty = pl.DataFrame(schema={CALL_COLUMN: pl.Int64})
        frames[name] = empty if side is None else _add_call_indices(side, test, group[0])
    frames = {name: drop_group_columns(competition, frame) for name, frame in frames.items()}
    sequence = _parse_example_frames(competition, frames)
    names = competition.find_undelivered_tables(competition.data.tables)
    in_files = requests.read_side_tables(competition, directory, names, missing_ok=True)
    return replace(sequence, tables=sequence.tables | in_files)


def _write_parquet(frame: pl.DataFrame, path: Path) -> None:
    """Write Parquet, which does not depend on the run's CSV read options."""
    with write_atomically(path.with_suffix(".parquet")) as temporary_path:
        frame.write_parquet(temporary_path)


def _build_id_column(competition: Competition, name: str) -> pl.Expr:
    """Return an expression for an id column that the training rows lack."""
    if name == competition.clock:
        return pl.col(competition.keys.time_columns[0]).dt.to_string("%H:%M:%S%.f").alias(name)
    if original := competition.interface.rename.get(competition.rows_name, {}).get(name):
        return pl.col(original).alias(name)
    return pl.int_range(pl.len()).alias(name)


def _select_rows_after(dataset: Dataset, after: int | None) -> tuple[pl.DataFrame, Frames]:
    kept, tables = [], []
    is_new = pl.col(KNOWN_AT) >= (-np.inf if after is None else after + 1)
    for block in dataset.iter_blocks(dataset.columns):
        times = dataset.keys.read_times(block.frame)
        start = 0 if after is None else int(times.searchsorted(after + 1))
        kept.append(block.frame[start:] if start < len(block.frame) else block.frame.clear())
        tables.append({name: t.filter(is_new) for name, t in block.tables.items()})
    rows = pl.concat(kept)
    if rows.is_empty():
        raise WalkfoldError(
            f"There is no row after time {after} to serve: the data spans {dataset.summary.span}. "
            "Give later data, or train with --until."
        )
    return rows.select(dataset.columns), concat_tables(*tables)


def _compute_call_indices(rows: pl.DataFrame, times: np.ndarray, api: ApiConfig) -> np.ndarray:
    if api.style == "files":
        return np.zeros(len(rows), np.int64)
    if api.group and set(api.group) <= set(rows.columns):
        return rows.select(pl.struct(api.group).rle_id()).to_series().to_numpy().astype(np.int64)
    return np.cumsum(np.diff(times, prepend=times[0]) != 0)


def _has_known_at_column(table: SideTableConfig) -> bool:
    """Return whether `known_at` is in the table's source, rather than derived."""
    return not (table.delay or table.known_with or table.known_at not in (None, KNOWN_AT))


def _apply_send_hook(
    competition: Competition, frames: Frames, call_count: int
) -> tuple[Frames, frozenset[str]]:
    """Apply `Hooks.send` to each request. Also return the names of frames that it ever omits."""
    if not competition.has_hook("send"):
        return frames, frozenset()
    steps = np.arange(call_count + 1)
    starts = {name: f[CALL_COLUMN].to_numpy().searchsorted(steps) for name, f in frames.items()}
    unindexed = {name: frame.drop(CALL_COLUMN) for name, frame in frames.items()}
    sent = []
    for call in range(call_count):
        sliced = {n: unindexed[n][int(s[call]) : int(s[call + 1])] for n, s in starts.items()}
        index = pl.lit(call, pl.Int64).alias(CALL_COLUMN)
        request = competition.hooks_instance.send(sliced)
        sent.append({name: frame.with_columns(index) for name, frame in request.items()})
    merged, names = concat_tables(*sent), competition.interface.frames
    return merged, frozenset(name for name in names if any(name not in each for each in sent))


def _convert_to_api_format(
    competition: Competition, name: str, frame: pl.DataFrame | None
) -> pl.DataFrame:
    """Return `frame` with the API's column names and dtypes."""
    api = competition.interface
    if frame is None:
        return pl.DataFrame(schema={CALL_COLUMN: pl.Int64})
    if name == api.frames[0]:
        declared = (frame[column] for column in api.types if column in frame.columns)
        frame = frame.with_columns(_downcast(each, api.types[each.name]) for each in declared)
    api_names = {training: api_name for api_name, training in api.rename.get(name, {}).items()}
    frame = rename_columns(drop_group_columns(competition, frame), api_names)
    return format_dates_as_strings(frame)


def _downcast(column: pl.Series, numpy_type: str) -> pl.Series:
    """Cast `column` to `numpy_type`, unless a value would overflow."""
    cast = column.cast(pl.Series(np.empty(0, numpy_type)).dtype, strict=False)
    return cast if cast.null_count() == column.null_count() else column


def _read_example_file(
    competition: Competition, path: Path, table: str | None = None
) -> pl.DataFrame:
    """Read a file as an API does: parse plain numbers, and leave the rest as strings."""
    fields = read_raw_fields(competition, path, table)
    if competition.interface.style == "files" or {*fields.dtypes} != {pl.String}:
        return fields
    padded = {text.name: pl.String for text in fields if is_padded_identifier(text)}
    content = fields.write_csv().encode()
    return pl.read_csv(content, infer_schema_length=None, schema_overrides=padded)


def _get_group_columns(competition: Competition, test: pl.DataFrame) -> list[str]:
    api, names = competition.interface, competition.interface.rename.get(competition.rows_name, {})
    api_names = {training: name for name, training in names.items()}
    times = (api_names.get(n, n) for n in (*competition.keys.time_columns, competition.clock) if n)
    return list(api.group) or [match_column(name, test.columns) or name for name in times]


def _add_call_indices(side: pl.DataFrame, test: pl.DataFrame, batch: str) -> pl.DataFrame:
    """Assign each side row to the first request with the same value in the `batch` column."""
    first_calls = test.group_by(pl.col(batch).cast(side[batch].dtype)).agg(pl.min(CALL_COLUMN))
    joined = side.join(first_calls, batch, maintain_order="left")
    return joined.sort(CALL_COLUMN, maintain_order=True)


def _parse_example_frames(
    competition: Competition, frames: dict[str, pl.DataFrame]
) -> RequestSequence:
    parts = [f.partition_by(CALL_COLUMN, as_dict=True, include_key=False) for f in frames.values()]
    # A parser may skip parsing after its first request, so each request gets a new one.
    raw_requests = ([part.get(key) for part in parts] for key in parts[0])
    received = [requests.RequestParser(competition)(request) for request in raw_requests]
    rows = pl.concat([call.rows for call in received], how="diagonal_relaxed")
    starts = np.cumsum([0, *(len(call.rows) for call in received)])
    timed_tables = (
        {n: requests.add_known_at_column(competition, call, n) for n in call.tables}
        for call in received
    )
    tables = concat_tables(*({n: t for n, t in each.items() if len(t)} for each in timed_tables))
    return RequestSequence(competition, frames, rows, starts, tables)
