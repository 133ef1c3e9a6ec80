"""Assign each column a role, from the settings, the test file and the sample submission."""

import glob
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import polars as pl

from walkfold.competitions import ApiConfig, Competition, CompetitionConfig, DatasetSchema
from walkfold.competitions.config import SAMPLE_SUBMISSION
from walkfold.config.read_options import Reading
from walkfold.core.column_names import (
    is_identifier_name,
    is_time_name,
    match_column,
    match_pattern,
    match_patterns,
    normalize_name,
    split_words,
)
from walkfold.core.progress import log_info
from walkfold.core.table_files import find_table_file
from walkfold.core.target import Target
from walkfold.ingest.dataset import Dataset
from walkfold.ingest.discovery import list_files
from walkfold.ingest.inputs import find_dataset_inputs
from walkfold.ingest.requests import RequestParser, read_raw_fields, read_sample_submission
from walkfold.ingest.scan import scan_fields
from walkfold_features import WalkfoldError

SAMPLE_ROW_COUNT = 10_000
MAX_ALL_NULL_PROBABILITY = 0.01
"""An empty test column is withheld if its missing rate in training makes that less likely."""
WEIGHT_NAMES = ("weight", "weights", "sampleweight")
ROW_ID_NAMES = ("id", "rowid")
LABEL_WORDS = frozenset(("target", "label", "y", "resp", "response", "responder", "outcome"))
FUTURE_WORDS = frozenset(("fwd", "forward", "future", "next"))
PAST_WORDS = frozenset(("lag", "lagged", "prev", "previous", "past", "last"))
MAX_LISTED_COLUMNS = 10
MAX_CATEGORIES = 100_000


@dataclass(frozen=True)
class PredictionSchema:
    """The columns of the test rows, named as in training, and of the sample submission."""

    file_name: str
    columns: frozenset[str]
    empty_columns: frozenset[str]
    id_columns: tuple[str, ...]
    """The columns of the sample submission that identify a test row."""
    answer_columns: tuple[str, ...]
    """Its other columns."""

    def has_values(self, name: str) -> bool:
        return name in self.columns and name not in self.empty_columns

    def infer_api(self) -> ApiConfig | None:
        """Return the API that the sample submission implies, if it has one answer column."""
        if self.id_columns and len(self.answer_columns) == 1:
            return ApiConfig(ids=self.id_columns, columns=self.answer_columns)
        return None


def read_prediction_schema(
    source: Path, competition: Competition, training_rows: pl.LazyFrame
) -> PredictionSchema | None:
    """Read the test file in or beside `source` as the kernel will. Return None without one."""
    api = competition.interface
    if not (source.is_dir() or competition.api or "train" in source.name.lower()):
        return None
    directory = source if source.is_dir() else source.parent
    path = find_table_file(directory, api.test_file)
    # Under a loop or a server, hooks may derive columns from frames that have no example file.
    if path is None or (api.style != "files" and competition.has_frame_hooks):
        return None
    try:
        fields = read_raw_fields(competition, path, row_limit=SAMPLE_ROW_COUNT)
        test_rows = RequestParser(competition)([fields]).rows
        empty_columns = _find_empty_columns(test_rows, training_rows)
        if empty_columns and len(fields) == SAMPLE_ROW_COUNT:
            test_rows = RequestParser(competition)([read_raw_fields(competition, path)]).rows
            empty_columns = _find_empty_columns(test_rows, training_rows)
        sample = None if competition.api else read_sample_submission(competition, directory)
    except (WalkfoldError, pl.exceptions.PolarsError) as error:
        log_info(f"Column roles ignore {path.name}, because the test files are unreadable: {error}")
        return None
    if {*competition.keys.columns}.isdisjoint(test_rows.columns):
        return None
    if api.style != "files":
        empty_columns = frozenset()  # Example files of an API may hold placeholders only.
    sample_columns = [] if sample is None else sample.columns
    identifying = {*fields.columns} - empty_columns - {competition.target.column}
    return PredictionSchema(
        path.name,
        frozenset(test_rows.columns),
        empty_columns,
        tuple(name for name in sample_columns if name in identifying),
        tuple(name for name in sample_columns if name not in identifying),
    )


def find_training_file(
    source: Path, config: CompetitionConfig, reading: Reading, frame_tables: Collection[str]
) -> str | None:
    """Return the value for `data.train`.

    By default every table in a directory is training data. In a competition's directory, a table
    that lacks values for a column of train.csv is not, so only train.csv is read.
    """
    data, competition = config.data, Competition.resolve(config, DatasetSchema())
    if data.train or not (train := source.is_dir() and find_table_file(source, "train.csv")):
        return data.train
    test = find_table_file(source, competition.interface.test_file)
    if not (test or find_table_file(source, SAMPLE_SUBMISSION)):
        return None
    file_tables = {name: t for name, t in data.tables.items() if name not in frame_tables}
    declared = replace(data, tables=file_tables)
    target = replace(competition.target, revealed_in=None)
    competition = replace(competition, data=declared, target=target)
    paths = find_dataset_inputs(source, competition, {}, Path()).train
    assert isinstance(paths, list)
    others = [path for path in list_files(paths, set()) if not path.is_relative_to(train)]

    def read_populated_columns(path: Path) -> set[str]:
        head = scan_fields(path, reading).head(SAMPLE_ROW_COUNT).collect()
        return {normalize_name(each.name) for each in head if each.cast(pl.String).ne("").any()}

    expected_columns = read_populated_columns(train) if others else set()
    is_uniform = all(expected_columns <= read_populated_columns(path) for path in others)
    return None if is_uniform else train.name


class Role(Enum):
    """Each value describes the role in messages."""

    KEY = "a key"
    TARGET = "the target"
    WEIGHT = "the sample weight"
    ROW_ID = "a row id"
    DECLARED_TRAIN_ONLY = "declared as unknown at prediction time"
    ABSENT = "absent from the test file"
    EMPTY = "empty in the test file"
    LABEL_LIKE = "named like a label or sample weight, and not in data.known_columns"
    FREE_TEXT = (
        f"an identifier or free text: over {MAX_CATEGORIES:,} distinct values, over one for every "
        "two rows, or one for each row of the asset file"
    )
    CONSTANT_TEXT = "constant text"
    AVAILABLE = "available at prediction time"


TRAIN_ONLY_ROLES = (Role.TARGET, Role.DECLARED_TRAIN_ONLY, Role.ABSENT, Role.EMPTY)


@dataclass(frozen=True)
class ColumnRoles:
    by_column: dict[str, Role]
    verified_columns: frozenset[str]
    """The columns that the test file or the settings show to be known at prediction time."""

    def get_columns(self, *roles: Role) -> list[str]:
        return [name for name, role in self.by_column.items() if role in roles]

    def match_columns(self, pattern: str) -> list[str]:
        """Return the columns that one entry of the setting `columns` selects.

        A weight or excluded text is selected by its exact name only. Label-like columns and row
        ids are selected by any pattern except "*".
        """
        allowed = {Role.AVAILABLE}
        if pattern != "*":
            allowed |= {Role.LABEL_LIKE, Role.ROW_ID}
        if pattern in self.by_column:
            allowed |= {Role.WEIGHT, Role.FREE_TEXT, Role.CONSTANT_TEXT}
        matches = match_pattern(pattern, self.by_column)
        return [name for name in matches if self.by_column[name] in allowed]

    def describe_exclusions(self, used_columns: Collection[str]) -> Iterator[str]:
        """Yield one line for each role that keeps columns out of the features."""
        for role in Role:
            names = [repr(name) for name in self.get_columns(role) if name not in used_columns]
            if names and role not in (Role.KEY, Role.TARGET, Role.AVAILABLE):
                omitted_count = len(names) - MAX_LISTED_COLUMNS
                suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
                listed = ", ".join(names[:MAX_LISTED_COLUMNS]) + suffix
                yield f"Excluded from the features ({role.value}): {listed}."


def assign_roles(
    columns: Sequence[str], competition: Competition, schema: PredictionSchema | None
) -> ColumnRoles:
    """Decide by the settings first, then by the test file, then by the column's name."""
    data, target = competition.data, competition.target
    label_column = target.column if target.column in columns else None
    patterns = [
        pattern if match_pattern(pattern, columns) else match_column(pattern, columns) or pattern
        for pattern in data.future_columns
    ]
    declared_future = match_patterns(patterns, columns)
    declared_future.update(name for table in data.tables.values() for name in table.columns)
    # The asset table is stored with the model, so test rows do not need its columns.
    declared_known = match_patterns(data.known_columns or (), columns) | {*competition.assets}
    verified = {*declared_known, *competition.keys.columns}
    if target.formula:
        verified.add(target.of)
    # A test file that holds the label may hold copies of the label too.
    if schema and not (label_column and schema.has_values(label_column)):
        verified.update(filter(schema.has_values, columns))

    def assign_role(name: str) -> Role:
        if name in competition.keys.columns:
            return Role.KEY
        if name == label_column:
            return Role.TARGET
        if name in declared_future:
            return Role.DECLARED_TRAIN_ONLY
        if schema and name not in declared_known and not schema.has_values(name):
            return Role.EMPTY if name in schema.columns else Role.ABSENT
        if name == data.weight:
            return Role.WEIGHT
        if normalize_name(name) in ROW_ID_NAMES and name not in declared_known:
            return Role.ROW_ID
        if name not in verified and (is_label_like(name) or normalize_name(name) == "sampleweight"):
            return Role.LABEL_LIKE
        return Role.AVAILABLE

    return ColumnRoles({name: assign_role(name) for name in columns}, frozenset(verified))


def store_roles(dataset: Dataset, roles: ColumnRoles, schema: PredictionSchema | None) -> Dataset:
    """Return `dataset` with the train-only columns and the submission ids in its schema."""
    train_only = roles.get_columns(Role.DECLARED_TRAIN_ONLY, Role.ABSENT, Role.EMPTY)
    # An unmatched pattern may still match a column of the rows that are replayed later.
    unmatched = find_unmatched_patterns(dataset.config.data.future_columns, roles.by_column)
    patterns = (*map(glob.escape, train_only), *unmatched)
    api = schema.infer_api() if schema else None
    inferred = replace(dataset.schema, train_only_columns=patterns, api=api)
    return replace(dataset, schema=inferred)


def find_unmatched_patterns(patterns: Collection[str], columns: Collection[str]) -> list[str]:
    return [p for p in patterns if not (match_pattern(p, columns) or match_column(p, columns))]


def resolve_target(
    target: Target, numeric_columns: Sequence[str], schema: PredictionSchema | None
) -> Target:
    """Return a target with given labels where the test file asks for a column's own values."""
    if schema is None or target.column:
        return target
    if target.of in numeric_columns:
        is_requested = target.formula == "future_value" or target.of in schema.answer_columns
        label_column = target.of if is_requested and not schema.has_values(target.of) else None
    elif target.of == Target.of and target.formula == "forward_return":  # No target was declared.
        label_column = find_withheld_label(numeric_columns, schema)
    else:
        label_column = None
    return replace(target, column=label_column, formula=None) if label_column else target


def find_withheld_label(
    numeric_columns: Sequence[str], schema: PredictionSchema | None
) -> str | None:
    """Return the likeliest label among the columns that the test file has no values for."""
    if schema is None:
        return None
    return min(
        (name for name in numeric_columns if is_measurement(name) and not schema.has_values(name)),
        key=lambda name: (
            name not in schema.answer_columns,
            LABEL_WORDS.isdisjoint(split_words(name)),
        ),
        default=None,
    )


def find_named_label(numeric_columns: Sequence[str]) -> str | None:
    """Return the likeliest label among the columns that are named like one."""
    candidates = filter(is_label_like, numeric_columns)
    return min(candidates, key=lambda name: LABEL_WORDS.isdisjoint(split_words(name)), default=None)


def is_measurement(name: str) -> bool:
    """Return whether a numeric column of this name could be a target."""
    is_weight = normalize_name(name) in WEIGHT_NAMES
    return not (is_weight or is_identifier_name(name) or is_time_name(name))


def is_label_like(name: str) -> bool:
    """Return True for names such as `fwdReturn` and `target_5`, but not `target_lag_5`."""
    words = set(split_words(name))
    has_label_word = bool(words & (LABEL_WORDS | FUTURE_WORDS))
    return has_label_word and not words & PAST_WORDS and is_measurement(name)


def _find_empty_columns(test_rows: pl.DataFrame, training_rows: pl.LazyFrame) -> frozenset[str]:
    def count_values(rows: pl.LazyFrame, names: Collection[str]) -> dict[str, int]:
        selected = rows.select(pl.selectors.by_name(*names))
        counts = selected.with_columns(pl.selectors.float().fill_nan(None)).count()
        return counts.collect(engine="streaming").row(0, named=True) if names else {}

    shared_columns = {*test_rows.columns} & {*training_rows.collect_schema()}
    test_counts = count_values(test_rows.lazy(), shared_columns)
    if not (candidates := [name for name, count in test_counts.items() if not count]):
        return frozenset()
    row_count = max(1, training_rows.select(pl.len()).collect(engine="streaming").item())
    return frozenset(
        name
        for name, count in count_values(training_rows, candidates).items()
        if (1 - count / row_count) ** len(test_rows) < MAX_ALL_NULL_PROBABILITY
    )
