"""Serve API requests from a predictor, recovering from malformed rows and time jumps."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from walkfold.competitions import Competition, side_tables
from walkfold.competitions.side_tables import DelayedTableBuffer, concat_tables
from walkfold.inference.api import fallbacks
from walkfold.inference.api.fallbacks import FallbackCounter, create_missing_predictions, log
from walkfold.inference.predictor import Predictor
from walkfold.ingest import requests
from walkfold.ingest.blocks import stream_batches
from walkfold.ingest.requests import FallbackCallback, Request
from walkfold.ingest.schema.source_schema import SourceSchema
from walkfold_features import WalkfoldError

BLOCK_ROWS = 200_000
MAX_TIME = np.iinfo(np.int64).max
ROW_INDEX_COLUMN = "walkfold row"
Tables = dict[str, pl.DataFrame]


class CatchUpQueue:
    """Training rows that were added to the competition's files after the predictor's last time.

    They may overlap the served period, so they are observed only when a later step is requested.
    """

    def __init__(
        self, predictor: Predictor, directory: Path | None, on_fallback: FallbackCallback
    ) -> None:
        self._predictor, competition = predictor, predictor.competition
        self._keys, declared = competition.keys, competition.data.tables
        self._last_trained_time = -MAX_TIME if predictor.last_time is None else predictor.last_time
        self._rows = pl.DataFrame()
        self._order = self._times = np.empty(0, np.int64)
        self.next_time: int | None = None
        """The earliest time of any queued row."""
        undelivered = competition.find_undelivered_tables(predictor.features.tables)
        self.file_only_tables = requests.read_side_tables(competition, directory, undelivered)
        """The side tables that only files provide. An error in one is not caught."""
        self._tables = DelayedTableBuffer(declared, self._keys, self.file_only_tables)
        try:
            if directory:
                self._load_files(directory)
        except Exception as error:
            on_fallback("unreadable training files", error)
            self._tables = DelayedTableBuffer(declared, self._keys, self.file_only_tables)
        self.release_side_rows(self._last_trained_time)

    def release_side_rows(self, time: int) -> dict[str, pl.DataFrame]:
        """Remove and return the side rows that are known at `time`."""
        released = self._tables.release_rows(time)
        next_times = [*self._times[:1].tolist(), *self._tables.get_next_release_times()]
        self.next_time = min(next_times, default=None)
        return {name: rows for name, rows in released.items() if len(rows)}

    def catch_up(self, before: int = MAX_TIME) -> None:
        """Pass the queued rows with times below `before` to `Predictor.observe`."""
        last, times = self._predictor.last_time, self._times
        start = 0 if last is None else int(times.searchsorted(last, "right"))
        stop = max(start, int(times.searchsorted(before)))
        rows, order = self._rows, self._order
        self._order, self._times = order[stop:], times[stop:]
        if not len(self._times):
            self._rows = rows.clear()
        if start < stop:
            log.warning("Catching up on %s newer training rows.", f"{stop - start:,}")
        while start < stop:
            time = int(times[min(start + BLOCK_ROWS, stop) - 1])
            end = int(times.searchsorted(time, "right"))
            self._predictor.observe(rows[order[start:end]], self.release_side_rows(time))
            start = end

    def _load_files(self, directory: Path) -> None:
        competition, keys = self._predictor.competition, self._keys
        names = {*self._predictor.features.tables} - {*self.file_only_tables}
        other_tables = requests.read_side_tables(competition, directory, names, missing_ok=True)
        file_tables = self.file_only_tables | other_tables
        self._tables = DelayedTableBuffer(competition.data.tables, keys, file_tables)
        files = requests.scan_training_files(competition, directory)
        if newer := [rows for file in files for rows in self._read_new_rows(file)]:
            rows = pl.concat(newer, how="diagonal_relaxed")
            times = keys.read_times(rows)
            keep = SourceSchema.from_competition(competition).reading.duplicates
            order, _ = requests.deduplicate_keys(times, keys.read_asset_ids(rows), keep)
            self._rows, self._order, self._times = rows, order, times[order]

    def _read_new_rows(self, file: pl.LazyFrame) -> Iterator[pl.DataFrame]:
        keys, present = self._keys, file.collect_schema()
        columns = self._tables.get_required_columns(self._predictor.columns)
        with stream_batches(file.select(n for n in columns if n in present), BLOCK_ROWS) as batches:
            for batch in batches:
                batch = requests.drop_rows_without_keys(batch, keys.columns)
                batch = requests.add_missing_columns(batch, columns).select(columns)
                self._tables.add_rows(batch)
                self._tables.release_rows(self._last_trained_time)
                if (newer := keys.read_times(batch) > self._last_trained_time).any():
                    yield batch.filter(newer)


class Session:
    """Predicts past time steps from a temporary state, so that the warm state stays intact."""

    def __init__(
        self, predictor: Predictor, directory: Path | None, counter: FallbackCounter
    ) -> None:
        self._warm, self._counter = predictor, counter
        self._record_fallback = counter.record_fallback
        self._temporary: Predictor | None = None
        self._competition = competition = predictor.competition
        self._keys = competition.keys
        self._keep = SourceSchema.from_competition(competition).reading.duplicates
        used_columns = _list_used_columns(predictor)
        self.parser = requests.RequestParser(competition, used_columns, self._record_fallback)
        self._queue = CatchUpQueue(predictor, directory, self._record_fallback)
        self._deferred: Tables = {}
        self._has_resumed = False
        self.clock_shift: int | None = None if competition.interface.restarts_clock else 0
        """The offset added to the first time column. None until the first request."""
        gap = competition.interface.max_gap
        self._max_gap = self._keys.to_time_units(gap) if isinstance(gap, str) else gap

    def predict(self, request: Request) -> np.ndarray:
        """Return a prediction for each row, or NaN where there is none."""
        if self.clock_shift is None and len(request.rows):
            self.clock_shift = self._compute_clock_shift(request)
        if self.clock_shift:
            request = requests.shift_request_time(self._keys, request, self.clock_shift)
        tables = self._collect_tables(request) if request.tables or self._deferred else {}
        if not len(request.rows):
            self._record_fallback("empty step", "there is no row to predict")
            self._deferred = tables
            return create_missing_predictions(self._competition, 0)
        if self._has_resumed:
            try:
                tables = self._catch_up(request.rows, tables)
                return self._predict_warm(request.rows, tables)
            except WalkfoldError:
                pass  # The state is unchanged. The slow path repairs and counts the cause.
        return self._repair_and_predict(requests.convert_to_polars(request.rows), tables)

    def _compute_clock_shift(self, request: Request) -> int:
        time = requests.get_first_time(self._keys, request)
        if self._warm.last_time is None or time > self._warm.last_time:
            return 0
        self._queue.catch_up()
        column, span = side_tables.get_leading_time_column(self._keys)
        shift = self._warm.last_time // span + 1 - time // span
        log.warning("The test clock restarted: %s is counted %d higher.", column, shift)
        return shift

    def _collect_tables(self, request: Request) -> Tables:
        tables, errors = {}, []
        for name in request.tables:
            try:
                if len(rows := requests.add_known_at_column(self._competition, request, name)):
                    tables[name] = rows
            except Exception as error:
                errors.append(f"In the table {name!r}: {error}")
        self._counter.side_table_request_count += bool(tables or errors)
        if errors:
            self._record_fallback("unreadable side table", " ".join(errors))
        deferred, self._deferred = self._deferred, {}
        return concat_tables(deferred, tables) if deferred else tables

    def _catch_up(self, rows: Any, tables: Tables) -> Tables:
        if self._queue.next_time is None:
            return tables
        times = self._keys.read_times(rows)
        if (last := int(times.max())) < self._queue.next_time:
            return tables
        self._queue.catch_up(before=int(times.min()))
        return concat_tables(self._queue.release_side_rows(last), tables)

    def _predict_warm(self, rows: Any, tables: Tables) -> np.ndarray:
        before = self._warm.last_time
        predicted = self._warm.predict(rows, tables or None)
        if self._max_gap and before is not None:
            after = self._warm.last_time or 0
            if after - before > self._max_gap:
                self._record_fallback("gap in time", f"from {before} to {after}")
        return predicted

    def _repair_and_predict(self, frame: pl.DataFrame, tables: Tables) -> np.ndarray:
        rows, last = self._repair_rows(frame), self._warm.last_time
        times, assets = self._keys.read_times(rows), self._keys.read_asset_ids(rows)
        unique, inverse = requests.deduplicate_keys(times, assets, self._keep)
        if len(unique) < len(rows):
            self._record_fallback("repeated asset", f"at time {times[0]}; one of its rows counts")
        is_first = self._counter.request_count == 1
        if is_first and {*self._warm.assets.tolist()}.isdisjoint(assets.tolist()):
            self._record_fallback("only new assets", f"{assets[0]!r}, not {self._warm.assets[0]!r}")
        past_count = 0 if last is None else int(times[unique].searchsorted(last, "right"))
        parts = []
        if past_count:
            parts.append(self._predict_past(rows[unique[:past_count]], tables))
        if past_count < len(unique):
            parts.append(self._predict_new(rows[unique[past_count:]], tables))
        predicted = create_missing_predictions(self._competition, len(frame))
        predicted[rows[ROW_INDEX_COLUMN].to_numpy()] = np.concatenate(parts)[inverse]
        return predicted

    def _repair_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        keys = self._keys.columns
        rows = requests.drop_rows_without_keys(frame.with_row_index(ROW_INDEX_COLUMN), keys)
        if rows.is_empty():
            raise WalkfoldError(f"No row has a readable value in each of {list(keys)}.")
        if len(rows) < len(frame):
            self._record_fallback("row without a key", f"{len(frame) - len(rows)} in one call")
        if missing := sorted({*self._warm.columns} - {*frame.columns}):
            self._record_fallback("absent column", missing)
        numbers = {*self._warm.columns} - {*keys} - self._warm.group_columns
        return requests.add_missing_columns(
            self.parser.cast_numeric_columns(rows, numbers), missing
        )

    def _predict_past(self, rows: pl.DataFrame, tables: Tables) -> np.ndarray:
        time = int(self._keys.read_times(rows[:1])[0])
        self._record_fallback("time jumped back", f"to {time}, answered from a scratch state")
        if self._temporary is None or time <= (self._temporary.last_time or 0):
            self._temporary = self._warm.fresh()
            tables = concat_tables(self._queue.file_only_tables, tables)
        return self._predict_with_valid_tables(self._temporary.predict, rows, tables)

    def _predict_new(self, rows: pl.DataFrame, tables: Tables) -> np.ndarray:
        tables = self._catch_up(rows, tables)
        if not self._has_resumed:
            time = self._keys.read_times(rows[:1])[0]
            log.info("The state ends at %s, and resumes at %s.", self._warm.last_time, time)
            self._has_resumed = True
        return self._predict_with_valid_tables(self._predict_warm, rows, tables)

    def _predict_with_valid_tables(
        self, predict: Callable[[Any, Tables], np.ndarray], rows: pl.DataFrame, tables: Tables
    ) -> np.ndarray:
        errors = self._warm.find_unreadable_tables(tables)
        if errors:
            self._record_fallback("unreadable side table", " ".join(errors.values()))
        return predict(rows, {name: each for name, each in tables.items() if name not in errors})


class RequestHandler:
    def __init__(
        self, load: Callable[[], Predictor], competition: Competition, directory: Path | None
    ) -> None:
        self.competition, self.directory, self.counter = competition, directory, FallbackCounter()
        self._load, self._api = load, competition.interface

    @cached_property
    def predictor(self) -> Predictor:
        return self._load()

    @cached_property
    def session(self) -> Session:
        return Session(self.predictor, self.directory, self.counter)

    @cached_property
    def wide_columns(self) -> list[Any]:
        """The assets of a wide response, in the asset table's order if there is one."""
        listed = self.competition.assets.get(self.competition.keys.asset_columns[0])
        return listed or self.predictor.assets.tolist()

    def handle_request(self, frames: Sequence[Any], requested: Any) -> np.ndarray:
        """Return a value for each row of the frame `requested`, or for each of `wide_columns`."""
        session, api = self.session, self._api  # Configuration errors are not caught.
        record = self.counter.record_fallback
        try:
            self.counter.request_count += len(frames[0]) > 0
            request = session.parser(frames)
            predicted = session.predict(request)
            predicted = self._align_predictions(predicted, frames[0], request.rows, requested)
            if predicted.size and np.isnan(predicted.flat[0]) and np.isnan(predicted).all():
                raise WalkfoldError("Every prediction is NaN. Check the model on missing values.")
        except Exception as error:
            if api.style == "files":  # One request is the entire submission.
                message = f"No row of {api.test_file} can be predicted: {error}"
                raise WalkfoldError(message) from error
            record("failed call", error)
            count = len(self.wide_columns if api.answer == "wide" else requested)
            predicted = fallbacks.create_missing_predictions(self.competition, count)
        return fallbacks.build_submission_values(self.competition, predicted, record)

    def _align_predictions(
        self, predicted: np.ndarray, test: Any, rows: Any, requested: Any
    ) -> np.ndarray:
        """Order the predictions for `rows`, which were parsed from `test`, as requested."""
        api, competition = self._api, self.competition
        if api.answer == "wide":
            assets = rows[competition.keys.asset_columns[0]].to_list()
            return fallbacks.look_up_predictions(predicted, assets, self.wide_columns)
        keeps_rows = rows is test or (len(rows) == len(test) and not competition.has_frame_hooks)
        if fallbacks.has_same_ids(test if keeps_rows else rows, requested, api.ids):
            return predicted
        # The same id may have two formats, so both sides are parsed before matching.
        parse, name = self.session.parser.parse_frame, competition.rows_name
        parsed_rows = parse(test, name) if keeps_rows else rows
        ids = [api.rename.get(name, {}).get(each, each) for each in api.ids]
        return fallbacks.align_predictions(predicted, parsed_rows, parse(requested, name), ids)


def _list_used_columns(predictor: Predictor) -> set[str]:
    features = predictor.features
    in_tables = (node.arguments["column"] for join in features.joins for node in join.nodes)
    return {*predictor.columns, *features.reader.columns, *in_tables}
