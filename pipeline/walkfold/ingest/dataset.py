"""Load a competition's training data: sorted, validated, and cached by content."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

import numpy as np
import polars as pl

from walkfold.competitions import Competition, CompetitionConfig, DatasetSchema, SideTableConfig
from walkfold.competitions.frame_hooks import join_labels
from walkfold.competitions.side_tables import DelayedTableBuffer, add_known_at_to_file
from walkfold.config.read_options import DEFAULT_READ_OPTIONS, Notes, Reading
from walkfold.core import table_files
from walkfold.core.cache import compute_digest, ensure_cache_entry
from walkfold.core.column_names import normalize_case
from walkfold.ingest.blocks import read_blocks, unwrap_polars_errors
from walkfold.ingest.command import track_read_progress
from walkfold.ingest.inputs import (
    EMPTY_DIGESTS,
    ROWS_FILE,
    DataDigests,
    DatasetInputs,
    compute_digests,
    find_dataset_inputs,
)
from walkfold.ingest.scan import scan_table
from walkfold.ingest.schema.keys import find_keys
from walkfold.ingest.schema.source_schema import SourceSchema, scan_side_table, scan_training_rows
from walkfold.ingest.schema.time_inference import TimeInference
from walkfold.ingest.sort import collect_sorted, write_sorted
from walkfold.ingest.source import compute_block_rows
from walkfold.ingest.summary import Summary
from walkfold.ingest.validation import (
    validate_amend_hook,
    validate_asset_table,
    validate_side_table_times,
    validate_weights,
)
from walkfold_features import Keys, WalkfoldError
from walkfold_features.errors import suggest_name
from walkfold_features.frames.columns import hash_categories

BLOCK_ROWS = 500_000
BLOCK_VALUES = 20_000_000
MANIFEST_FILE = "dataset.json"


@dataclass(frozen=True)
class Block:
    frame: pl.DataFrame
    """Complete time steps in order, with their key columns."""
    tables: dict[str, pl.DataFrame]
    """The side rows that become known after the previous block and up to the end of this one."""


@dataclass(frozen=True)
class Dataset:
    config: CompetitionConfig
    schema: DatasetSchema

    directory: Path
    fingerprint: str
    summary: Summary
    digests: DataDigests
    """Hashes of the data alone. `fingerprint` also covers the read options."""

    @cached_property
    def competition(self) -> Competition:
        return Competition.resolve(self.config, self.schema)

    def replace_config(self, **changes: Any) -> Self:
        return replace(self, config=replace(self.config, **changes))

    @property
    def keys(self) -> Keys:
        return self.competition.keys

    @property
    def row_count(self) -> int:
        return self.summary.rows

    @cached_property
    def columns(self) -> list[str]:
        return self.scan_rows().collect_schema().names()

    @property
    def table_names(self) -> list[str]:
        return list(self.competition.data.tables)

    @cached_property
    def asset_constants(self) -> dict[str, dict[Any, float]]:
        """The asset table's numbers and hashed text, as {column: {asset id: value}}."""
        table = pl.DataFrame(self.schema.assets)
        if table.is_empty():
            return {}
        ids = self.keys.read_asset_ids(table).tolist()
        # A text column that the rows have too is read from the rows.
        in_rows = pl.selectors.by_name(
            *self._scan_stored_rows().collect_schema(), require_all=False
        )
        selector = pl.selectors.numeric() | (pl.selectors.string() - in_rows)
        return {
            column.name: dict(zip(ids, hash_categories(column.to_numpy()).tolist(), strict=True))
            for column in table.drop(self.keys.asset_columns).select(selector)
        }

    def scan_rows(self) -> pl.LazyFrame:
        return self._join_asset_constants(self._scan_stored_rows(), list(self.asset_constants))

    def iter_blocks(self, columns: Sequence[str], rows: int = BLOCK_ROWS) -> Iterator[Block]:
        """Yield the keys and `columns` of all rows in time order, with the side tables."""
        file_tables = {
            name: pl.read_parquet(get_side_table_path(self.directory, name))
            for name, table in self.competition.data.tables.items()
            if not table.columns
        }
        table_buffer = DelayedTableBuffer(self.competition.data.tables, self.keys, file_tables)
        required = table_buffer.get_required_columns(columns)
        for name in required:
            if name not in self.columns:
                raise WalkfoldError(
                    f"The data has no column {name!r}. {suggest_name(name, self.columns)}"
                )
        constants = [name for name in required if name in self.asset_constants]
        stored = [name for name in required if name not in constants]
        rows = min(rows, BLOCK_VALUES // len(required))
        for frame in self._read_blocks(stored, rows):
            frame = self._join_asset_constants(frame.lazy(), constants).collect()
            table_buffer.add_rows(frame)
            tables = table_buffer.release_rows(int(self.keys.read_times(frame.tail(1))[0]))
            yield Block(frame.select(list(dict.fromkeys([*self.keys.columns, *columns]))), tables)

    def get_or_build_cache(
        self, kind: str, parts: Sequence[Any], build: Callable[[Path], None]
    ) -> Path:
        """Return the cache directory for this data and `parts`. `build` fills it on a miss."""
        return ensure_cache_entry(kind, compute_digest(self.fingerprint, *parts), build)

    def _scan_stored_rows(self) -> pl.LazyFrame:
        return pl.scan_parquet(self.directory / ROWS_FILE)

    def _read_blocks(self, columns: list[str], rows: int) -> Iterable[pl.DataFrame]:
        return read_blocks(self.directory / ROWS_FILE, self.keys, columns, rows)

    def _join_asset_constants(self, rows: pl.LazyFrame, names: list[str]) -> pl.LazyFrame:
        if not names:
            return rows
        schema, on = rows.collect_schema(), list(self.keys.asset_columns)
        ids = (pl.col(name).cast(schema[name], strict=False) for name in on)
        table = pl.LazyFrame(self.schema.assets).select(*ids, *names)
        return rows.drop(names, strict=False).join(table, on, how="left", maintain_order="left")


@dataclass(frozen=True)
class InMemoryDataset(Dataset):
    """A small frame that is used once, for which hashing and caching would dominate the time."""

    frame: pl.DataFrame

    def get_or_build_cache(
        self, kind: str, parts: Sequence[Any], build: Callable[[Path], None]
    ) -> Path:
        directory = Path(mkdtemp(dir=self.directory))
        build(directory)
        return directory

    def _scan_stored_rows(self) -> pl.LazyFrame:
        return self.frame.lazy()

    def _read_blocks(self, columns: list[str], rows: int) -> Iterable[pl.DataFrame]:
        return [self.frame[list(dict.fromkeys([*self.keys.columns, *columns]))]]


def get_side_table_path(directory: Path, name: str) -> Path:
    return directory / f"table-{compute_digest(name)}.parquet"


def load_dataset(
    source: Any,
    config: CompetitionConfig,
    reading: Reading = DEFAULT_READ_OPTIONS,
    tables: Mapping[str, Any] | None = None,
    temporary_directory: Path | None = None,
    infer_time: bool = False,
) -> Dataset:
    """Read `source` as `config` declares it, and infer its schema. A stored run's is reused.

    `source` and the side `tables` are files, directories, or pandas or polars frames. Given
    `temporary_directory`, a small frame is held in memory and not cached. `infer_time` infers the
    time zone and the side tables' timing, which a stored run already has.
    """
    declared = dict.fromkeys(tables or (), SideTableConfig()) | config.data.tables
    known_schema = config.schema if isinstance(config, Competition) else DatasetSchema()
    competition = Competition.resolve(config, replace(known_schema, tables=declared))
    with tempfile.TemporaryDirectory(prefix="walkfold-") as frame_directory:
        inputs = find_dataset_inputs(source, competition, tables or {}, Path(frame_directory))
        train = inputs.train
        test_path = _find_test_file(source, competition) if infer_time and inputs.tables else None
        build = partial(
            _write_dataset,
            inputs=inputs,
            competition=competition,
            reading=reading,
            infer_time=infer_time,
            test_path=test_path,
        )
        if (
            temporary_directory
            and isinstance(train, pl.DataFrame)
            and train.height <= compute_block_rows(train.width)
        ):
            rows = build(temporary_directory, in_memory=True).collect()
            schema, summary = _read_manifest(temporary_directory)

            return InMemoryDataset(
                config,
                schema,
                temporary_directory,
                temporary_directory.name,
                summary,
                EMPTY_DIGESTS,
                rows,
            )
        digests = compute_digests(inputs)
        test_inputs = test_path and DatasetInputs([test_path], [], None, None, {}, frozenset())
        declaration = [asdict(competition.data), competition.assets, competition.kept_hooks]
        fingerprint = compute_digest(
            digests.content,
            declaration,
            asdict(reading),
            competition.named_columns,
            competition.dialects,
            infer_time,
            test_inputs and compute_digests(test_inputs).content,
        )
        directory = ensure_cache_entry("data", fingerprint, build)
    schema, summary = _read_manifest(directory)
    return Dataset(config, schema, directory, fingerprint, summary, digests)


def _read_asset_table(path: Path, reading: Reading, names: list[str]) -> dict[str, list[Any]]:
    """Return the asset table by column, with dates as strings."""
    table = normalize_case(scan_table([path], reading), names).collect().unique(maintain_order=True)
    if table.is_empty():
        raise WalkfoldError(f"The asset table {path} has no rows. List each asset in it.")
    return table.with_columns(pl.selectors.temporal().cast(pl.String)).to_dict(as_series=False)


def _find_test_file(source: Any, competition: Competition) -> Path | None:
    """Return the test file beside the training files. That of an API is only an example."""
    api = competition.interface
    if api.style != "files" or not isinstance(source, str | PathLike):
        return None
    directory = Path(source) if Path(source).is_dir() else Path(source).parent
    return table_files.find_table_file(directory, api.test_file)


def _write_dataset(
    directory: Path,
    inputs: DatasetInputs,
    competition: Competition,
    reading: Reading,
    infer_time: bool,
    test_path: Path | None,
    in_memory: bool = False,
) -> pl.LazyFrame:
    """Write the rows, side tables and manifest into `directory`, and return the sorted rows."""
    data, notes, dialects = competition.data, Notes(), dict[str, SourceSchema]()
    if inputs.assets:
        assets = _read_asset_table(inputs.assets, reading, competition.named_columns)
        competition = replace(competition, assets=assets)

    def get_known_schema(name: str | None) -> SourceSchema:
        """Return the file's schema in a stored run, or else an empty one."""
        return replace(SourceSchema.from_competition(competition, name), reading=reading)

    def scan_side_file(name: str, path: Path) -> pl.LazyFrame:
        file, dialects[name] = scan_side_table(path, competition, get_known_schema(name), notes)
        return file

    train, dialect = scan_training_rows(inputs.train, competition, get_known_schema(None), notes)
    frames = [
        train,
        *(scan_training_rows([p], competition, dialect, notes)[0] for p in inputs.supplements),
    ]
    dialects[competition.rows_name] = dialect
    keys = find_keys(train, data.time, data.asset, data.time_unit)
    competition = Competition.resolve(competition, replace(competition.schema, keys=keys))
    if inputs.labels:
        labels = scan_side_file(str(data.labels), inputs.labels)
        frames = [join_labels(frame, labels, keys, competition.target.column) for frame in frames]
    if in_memory:
        rows, summary = collect_sorted(frames, keys, reading, notes)
    else:
        paths = [] if isinstance(inputs.train, pl.DataFrame) else inputs.train
        with track_read_progress([*paths, *inputs.supplements], reading) as advance:
            summary = write_sorted(
                frames, directory / ROWS_FILE, keys, reading, notes=notes, advance=advance
            )
        rows = pl.scan_parquet(directory / ROWS_FILE)

    asset_table = pl.DataFrame(competition.assets)
    if competition.assets:
        validate_asset_table(asset_table, keys, data.assets)
    validate_amend_hook(rows, competition, keys)
    validate_weights(rows, asset_table, data, keys)

    def read_test_times() -> np.ndarray:
        times = np.empty(0, np.int64)
        if test_path:
            with suppress(WalkfoldError), unwrap_polars_errors():
                test = scan_side_table(test_path, competition, dialect, set())[0]
                steps = test.select(keys.time_columns).drop_nulls().unique().collect()
                times = keys.read_times(steps)
        return times[times > summary.last_time]

    inference = TimeInference(keys, rows, dialect.inferred_options, data.time_zone, read_test_times)
    keys = inference.zoned_keys if infer_time else replace(keys, time_zone=data.time_zone)
    tables = {
        name: inference.resolve_revealed_table(table) if infer_time and table.columns else table
        for name, table in data.tables.items()
    }
    for name, path in inputs.tables.items():
        table = tables[name]
        side_rows = competition.hooks_instance.amend(name, scan_side_file(name, path)).collect()
        validate_side_table_times(name, table, side_rows, keys, rows)
        if infer_time:
            tables[name] = table = inference.resolve_file_table(
                name, table, side_rows, dialects[name].inferred_options
            )
            keys = inference.get_table_keys(table) if table.time_zone else keys
        add_known_at_to_file(side_rows, table, rows, keys).write_parquet(
            get_side_table_path(directory, name)
        )
    manifest = {
        "assets": competition.assets,
        "dialects": {name: each.to_stored() for name, each in dialects.items()},
        "keys": keys.to_dict(),
        "tables": {name: asdict(table) for name, table in tables.items()},
        "summary": summary.to_dict(),
    }
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest), encoding="utf-8")
    return rows


def _read_manifest(directory: Path) -> tuple[DatasetSchema, Summary]:
    manifest = json.loads((directory / MANIFEST_FILE).read_text(encoding="utf-8"))
    tables = {
        name: SideTableConfig(**table | {"columns": tuple(table["columns"])})
        for name, table in manifest["tables"].items()
    }
    schema = DatasetSchema(
        manifest["assets"], manifest["dialects"], Keys(**manifest["keys"]), tables
    )
    return schema, Summary.from_dict(manifest["summary"])
