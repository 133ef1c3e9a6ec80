"""Decides which input is the training table, the test table and the sample submission."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from walkfold.core.column_names import match_column, normalize_name, split_words
from walkfold.forecasting.config import DISABLED, ForecastConfig
from walkfold.forecasting.task.periods import find_period_columns
from walkfold.ingest import Reading, scan_fields
from walkfold.ingest.blocks import unwrap_polars_errors
from walkfold.ingest.discovery import IGNORED_STEMS, SUFFIXES
from walkfold.ingest.inputs import to_polars
from walkfold_features import WalkfoldError
from walkfold_features.errors import suggest_name

TARGET_WORDS = frozenset(
    ("target", "y", "sales", "sold", "demand", "orders", "units", "quantity", "consumption", "load")
)


@dataclass(frozen=True, eq=False)
class Input:
    """A named file, partitioned directory or frame."""

    name: str
    data: Path | pl.DataFrame
    reading: Reading
    file_name: str | None = None
    """Its name in the source directory, if it lies there."""

    @classmethod
    def from_source(cls, name: str, source: Any, reading: Reading) -> "Input":
        if isinstance(source, str | PathLike):
            return cls(name, Path(source).expanduser(), reading)
        return cls(name, to_polars(source).lazy().collect(), reading)

    @cached_property
    def _fields(self) -> pl.LazyFrame:
        data = self.data
        return scan_fields(data, self.reading) if isinstance(data, Path) else data.lazy()

    @cached_property
    def columns(self) -> list[str]:
        return self._fields.collect_schema().names()

    @cached_property
    def words(self) -> list[str]:
        return split_words(self.name)

    def has_column(self, name: str) -> bool:
        return match_column(name, self.columns) is not None

    def read_fields(self, row_limit: int | None = None) -> pl.DataFrame:
        """Return the cells as they are written."""
        with unwrap_polars_errors():
            return self._fields.slice(0, row_limit).collect()


@dataclass(frozen=True)
class TaskInputs:
    train: Input
    test: Input | None
    sample: Input | None
    side_tables: list[Input]


def find_inputs(
    source: Any,
    config: ForecastConfig,
    reading: Reading,
    test_source: Any = None,
    sample_source: Any = None,
    table_sources: Mapping[str, Any] | None = None,
) -> TaskInputs:
    """Assign the files of `source`. The other sources replace files with the same purpose."""
    given = Input.from_source("train", source, reading)
    path = given.data if isinstance(given.data, Path) else None
    if path and not path.exists():
        raise WalkfoldError(f"There is no file or directory {path}. Check the path.")
    is_directory = path is not None and path.is_dir()
    files = _list_tables(path if is_directory else path.parent, reading) if path else []
    # The siblings of a single file belong to the task only if that file is named like train.csv.
    is_competition = is_directory or (path is not None and "train" in split_words(path.name))
    candidates = files if is_competition else []

    def select(setting: str, find_default: Callable[[], Input | None]) -> Input | None:
        name = getattr(config, setting)
        if name == DISABLED:
            return None
        return _get_file(name, files, setting) if name and path else find_default()

    sample = None
    if sample_source is None:
        sample = select("sample_submission", lambda: _find_sample(candidates))
    candidates = [each for each in candidates if each is not sample and not _is_submission(each)]
    if sample_source is not None:
        sample = Input.from_source("sample_submission", sample_source, reading)
    if sample:
        candidates = [each for each in candidates if not _is_filled_sample(each, sample)]
    train = next((each for each in files if each.data == path), given)
    if is_directory:
        train = select("train", lambda: _find_train(candidates, sample, config)) or given
    candidates = [each for each in candidates if each is not train]
    test = select("test", lambda: _find_test(candidates, train, sample))
    side_tables = [each for each in candidates if each is not test]
    if path and config.tables is not None:
        names = [name for name in config.tables if name not in (table_sources or {})]
        side_tables = [_get_file(name, files, "tables") for name in names]
    if config.horizon and test_source is None and (found := test or sample):
        raise WalkfoldError(
            f"forecast.horizon = {config.horizon} conflicts with {found.name!r}, which holds the "
            "rows to forecast. Remove the setting, or set forecast.test and "
            'forecast.sample_submission to "none".'
        )
    if test_source is not None:
        test = Input.from_source("test", test_source, reading)
        sample = None if sample_source is None else sample
    given_tables = {
        name: Input.from_source(name, each, reading) for name, each in (table_sources or {}).items()
    }
    by_name = {each.name: each for each in side_tables} | given_tables
    return TaskInputs(train, test, sample, [by_name[name] for name in sorted(by_name)])


def has_test_files(path: Path, reading: Reading) -> bool:
    """Return whether a test file or a sample submission is in, or beside, `path`."""
    files = _list_tables(path if path.is_dir() else path.parent, reading)
    return any("test" in each.words or _is_submission(each) for each in files)


def _list_tables(directory: Path, reading: Reading) -> list[Input]:
    """Return one input per stem. Of two formats of one table, the larger file is ignored."""
    paths = [
        path
        for path in sorted(directory.iterdir())
        if not path.name.startswith((".", "_"))
        and get_stem(path.name).lower() not in IGNORED_STEMS
        and (path.suffix.lower() in SUFFIXES or path.name in ("train", "test"))
    ]
    by_stem: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: (len(path.suffixes), path.stat().st_size)):
        by_stem.setdefault(get_stem(path.name), path)
    return [Input(stem, by_stem[stem], reading, by_stem[stem].name) for stem in sorted(by_stem)]


def get_stem(name: str) -> str:
    while Path(name).suffix.lower() in SUFFIXES:
        name = Path(name).stem
    return name


def _get_file(name: str, files: Sequence[Input], setting: str) -> Input:
    by_name = {each.name: each for each in files}
    if (stem := get_stem(name)) not in by_name:
        raise WalkfoldError(
            f"forecast.{setting} names {name!r}, which is not among the source's files. "
            f"{suggest_name(stem, by_name)}"
        )
    return by_name[stem]


def _is_submission(candidate: Input) -> bool:
    name = normalize_name(candidate.name)
    return "submission" in name or name == "sample" or "solution" in candidate.words


def _is_filled_sample(candidate: Input, sample: Input) -> bool:
    """Return whether `candidate` has the sample's columns and ids, like an earlier submission."""
    if {"train", "test"} & {*candidate.words} or candidate.columns != sample.columns:
        return False
    ids = sample.read_fields().to_series()
    return candidate.read_fields(len(ids) + 1).to_series().equals(ids)


def _find_sample(candidates: Sequence[Input]) -> Input | None:
    return _select_unique(
        "sample_submission",
        [each for each in candidates if _is_submission(each)],
        lambda each: "sample" in normalize_name(each.name),
        lambda each: normalize_name(each.name) != "submission",
        lambda each: True,
    )


def _find_train(
    candidates: Sequence[Input], sample: Input | None, config: ForecastConfig
) -> Input | None:
    targets = [config.target] if isinstance(config.target, str) else config.target
    target = targets[0] if targets else sample.columns[-1] if sample else ""
    return _select_unique(
        "train",
        [each for each in candidates if "test" not in each.words],
        lambda each: normalize_name(each.name) == "train",
        lambda each: "train" in each.words and each.has_column(target),
        lambda each: normalize_name(each.name) == normalize_name(target),
        lambda each: each.has_column(target),
        lambda each: "train" in each.words,
        lambda each: not TARGET_WORDS.isdisjoint(each.words),
        lambda each: bool(find_period_columns(each.columns)),
        lambda each: True,
    )


def _find_test(candidates: Sequence[Input], train: Input, sample: Input | None) -> Input | None:
    id_column = sample.columns[0] if sample else ""
    return _select_unique(
        "test",
        candidates,
        lambda each: (
            normalize_name(each.name)
            in ("test", normalize_name(train.name).replace("train", "test"))
        ),
        lambda each: (
            bool(id_column) and not train.has_column(id_column) and each.has_column(id_column)
        ),
        lambda each: (
            "test" in each.words and sum(not train.has_column(name) for name in each.columns) <= 1
        ),
    )


def _select_unique(
    setting: str, candidates: Collection[Input], *rules: Callable[[Input], bool]
) -> Input | None:
    """Return the only match of the first rule that has any."""
    for rule in rules:
        matches = list(filter(rule, candidates))
        if len(matches) > 1:
            names = " or ".join(repr(each.name) for each in matches)
            raise WalkfoldError(f"The {setting} file could be {names}. Set forecast.{setting}.")
        if matches:
            return matches[0]
    return None
