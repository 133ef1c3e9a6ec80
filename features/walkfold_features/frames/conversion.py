"""The time and asset keys of rows, and the conversion of frames to the engine's input arrays."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from walkfold_features.errors import WalkfoldError
from walkfold_features.frames.columns import (
    Factors,
    Frame,
    Values,
    factorize_column,
    factorize_ids,
    format_numbers,
    get_frame_library,
    hash_categories,
    is_large_frame,
    is_missing,
    read_columns,
    read_matrix,
)
from walkfold_features.frames.temporal import UTC, LocalClock, build_local_clock, parse_time_zone
from walkfold_features.windows import NANOSECONDS, Steps, to_nanoseconds

AssetId = int | str
TIME_UNITS = ("d", "s", "ms", "us", "ns")
INT64 = np.dtype(np.int64)
MIN_MATRIX_COLUMNS, MAX_MATRIX_ROWS = 64, 256  # Limits for using `read_matrix`.
_NANOSECONDS_BY_DTYPE = {
    np.dtype(f"M8[{unit.replace('d', 'D')}]"): NANOSECONDS[unit] for unit in TIME_UNITS
}


@dataclass(frozen=True)
class Keys:
    """`time` is a column, or {column: stride} to be packed as the sum of column * stride.

    `asset` is None for a single series, a column, or several. Without a `time_unit`, integer
    times are ordinal and datetimes count nanoseconds. With a `time_zone`, times are in UTC, and
    calendar features and durations of whole days use that zone's local time.
    """

    time: str | Mapping[str, int]
    asset: str | Sequence[str] | None = None
    time_unit: str | None = None
    time_zone: str | None = None

    def __post_init__(self) -> None:
        if self.time_zone is not None:
            parse_time_zone(self.time_zone)
        if self.time_unit is not None and self.time_unit not in TIME_UNITS:
            raise WalkfoldError(
                f"time_unit is one of {', '.join(TIME_UNITS)}, not {self.time_unit!r}. "
                "Leave it out if time is a datetime or only gives an order."
            )
        strides = self.time.values() if isinstance(self.time, Mapping) else ()
        has_strides = strides and all(isinstance(each, int) and each > 0 for each in strides)
        if not (isinstance(self.time, str) or has_strides):
            raise WalkfoldError(
                f"time is a column, or columns with positive whole strides, not {self.time!r}. "
                "Write it like 'timestamp' or {'date_id': 86400, 'second': 1}."
            )
        if not (self.asset is None or isinstance(self.asset, str)):
            object.__setattr__(self, "asset", tuple(self.asset) or None)

    def __hash__(self) -> int:
        return hash((frozenset(self.columns), self.time_unit))

    @cached_property
    def time_columns(self) -> tuple[str, ...]:
        return (self.time,) if isinstance(self.time, str) else tuple(self.time)

    @cached_property
    def asset_columns(self) -> tuple[str, ...]:
        return (self.asset,) if isinstance(self.asset, str) else tuple(self.asset or ())

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return self.time_columns + self.asset_columns

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor's keyword arguments as JSON values."""
        time = self.time if isinstance(self.time, str) else dict(self.time)
        asset = list(self.asset) if isinstance(self.asset, tuple) else self.asset
        zone = {"time_zone": self.time_zone} if self.time_zone else {}
        return {"time": time, "asset": asset, "time_unit": self.time_unit, **zone}

    def resolve_time_unit(self, frame: Frame) -> "Keys":
        """Return these keys with the unit that datetimes imply, if none is declared."""
        has_dates = is_datetime_like(read_columns(frame, self.time_columns)[0])
        return self.with_default_time_unit() if has_dates else self

    def with_default_time_unit(self) -> "Keys":
        return self if self.time_unit else replace(self, time_unit="ns")

    def to_time_units(self, duration: str | timedelta) -> int:
        length = to_nanoseconds(duration)
        if self.time_unit is None:
            raise WalkfoldError(
                f"The duration {duration!r} needs to know what time counts. "
                "Declare time_unit (such as 's'), or count rows or Steps(n) instead."
            )
        ticks, remainder = divmod(length, NANOSECONDS[self.time_unit])
        if remainder:
            raise WalkfoldError(
                f"A duration is a whole number of time units ({self.time_unit!r}), and "
                f"{duration!r} is not. Round it, or declare a finer time_unit."
            )
        return ticks

    @cached_property
    def local_clock(self) -> LocalClock | None:
        """None where local time equals the stored time."""
        if self.time_zone in (None, UTC) or self.time_unit in (None, "d"):
            return None
        return build_local_clock(self.time_zone, self.time_unit)

    def get_duration_clock(self, duration: object) -> LocalClock | None:
        """Return the local clock if `duration` is a whole number of days, which are local."""
        if self.local_clock and isinstance(duration, str):
            return None if to_nanoseconds(duration) % NANOSECONDS["d"] else self.local_clock
        return None

    def add_duration(self, times: Any, duration: str, sign: int = 1) -> Any:
        """Return `times + sign * duration`. Whole days preserve the local time of day."""
        ticks, clock = sign * self.to_time_units(duration), self.get_duration_clock(duration)
        return clock.add_local_ticks(times, ticks) if clock else times + ticks

    def convert_to_local(self, times: Any) -> Any:
        return self.local_clock.convert_to_local(times) if self.local_clock else times

    def convert_to_utc(self, times: Any) -> Any:
        return self.local_clock.convert_to_utc(times) if self.local_clock else times

    def get_window_span(self, window: int | Steps | str) -> int:
        """Return the length of `window` in its own unit: rows, steps or time units."""
        if isinstance(window, str):
            return self.to_time_units(window)
        return window.count if isinstance(window, Steps) else window

    def read_times(self, frame: Frame) -> np.ndarray:
        return self.pack_times(read_columns(frame, self.time_columns))

    def read_asset_ids(self, frame: Frame) -> np.ndarray:
        """Return one id per row: int64, or strings if any asset column holds them."""
        if not self.asset_columns:
            return np.zeros(len(read_columns(frame, self.time_columns)[0]), np.int64)
        return self.pack_assets(read_columns(frame, self.asset_columns))

    def pack_times(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        if isinstance(self.time, str):
            return to_int64_times(columns[0], self.time, self.time_unit)
        packed = np.zeros(len(columns[0]), np.int64)
        for (name, stride), column in zip(self.time.items(), columns, strict=True):
            # A date's stride says how many ticks a day has, as that of a day's number does.
            part = to_int64_times(column, name, "d" if stride > 1 else self.time_unit)
            larger = [other for other in self.time.values() if other > stride]
            period = min(larger) if larger else 2**62
            _check_range(part, name, 0 if larger else -period // stride, -(-period // stride))
            packed += part * stride
        return packed

    def pack_assets(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        if len(columns) == 1:
            return _convert_ids(columns[0], self.asset_columns[0])
        parts = [_convert_ids(*pair) for pair in zip(columns, self.asset_columns, strict=True)]
        if any(part.dtype != INT64 for part in parts):
            rows = zip(*(part.tolist() for part in parts), strict=True)
            return np.array(["\t".join(map(str, row)) for row in rows], object)
        bits = 63 // len(parts)
        packed = np.zeros(len(parts[0]), np.int64)
        for part, name in zip(parts, self.asset_columns, strict=True):
            _check_range(part, name, -(1 << bits - 1), 1 << bits - 1)
            packed = (packed << bits) + part
        return packed

    def pack_asset_id(self, asset: AssetId | Sequence[AssetId]) -> AssetId:
        """Return the id of one asset, given as a sequence if it has several columns."""
        if isinstance(asset, int | str):
            return asset
        if len(asset) != len(self.asset_columns):
            raise WalkfoldError(
                f"An asset is named by one value for each of {self.asset_columns}, "
                f"not by {asset!r}. Give them in that order."
            )
        return self.pack_assets([np.array([part]) for part in asset]).tolist()[0]


def is_datetime_like(column: np.ndarray) -> bool:
    """Return whether a time column holds datetimes, dates or text rather than numbers."""
    if column.dtype.kind == "O" and len(column):
        return not isinstance(column[0], int | float | Decimal | np.number)
    return column.dtype.kind in "MU"


def to_int64_times(column: np.ndarray, name: str, unit: str | None) -> np.ndarray:
    if column.dtype is INT64:
        return column
    if not is_datetime_like(column):
        if column.dtype == np.uint64 and column.max(initial=0) >= 2**63:
            raise WalkfoldError(f"Times fit in int64, but {name!r} has {column.max()}. Shift it.")
        return _convert_to_int64(column, name)
    datetimes = parse_datetimes(column, name)
    # The usual case, into a finer unit, has only the two extremes to check. NaT is the lowest.
    factor = _NANOSECONDS_BY_DTYPE.get(datetimes.dtype, 0) // NANOSECONDS[unit or "ns"]
    counts = datetimes.view(np.int64)
    if factor > 1 and max(-int(counts.min(initial=0)), int(counts.max(initial=0))) * factor < 2**63:
        return counts * factor
    try:
        converted = datetimes.astype(f"M8[{'D' if unit == 'd' else unit or 'ns'}]", copy=False)
    except OverflowError as error:  # Older numpy wraps around, which the next check catches.
        raise WalkfoldError(
            f"{name!r} runs from {np.nanmin(datetimes)} to {np.nanmax(datetimes)}, which is too "
            f"far to count in {unit or 'ns'!r}. Fix the rows, or change time_unit."
        ) from error
    if (invalid := converted.astype(datetimes.dtype, copy=False) != datetimes).any():
        row = invalid.argmax()
        raise WalkfoldError(
            f"Every {name!r} must be present and a whole number of {unit or 'ns'!r}, but row "
            f"{row} has {datetimes[row]}. Fix the row, or change time_unit."
        )
    return converted.view(np.int64)


def parse_datetimes(column: np.ndarray, name: str) -> np.ndarray:
    if column.dtype.kind == "M":
        return column
    try:
        # The rows of a time step share their time, so each run of equal ones is read once.
        starts = np.flatnonzero(np.append(True, column[1:] != column[:-1])[: len(column)])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # numpy says that it converts offsets to UTC.
            # It would also drop the nanoseconds of pandas' timestamps.
            exact = [getattr(each, "asm8", each) for each in column[starts].tolist()]
            datetimes = np.array(exact, "datetime64").repeat(np.diff(starts, append=len(column)))
    except (ValueError, TypeError) as error:
        raise WalkfoldError(
            f"Times are numbers, datetimes or ISO text, and {name!r} is not ({error}). "
            "Convert the column first."
        ) from None
    if np.datetime_data(datetimes.dtype)[0] == "Y":  # numpy parses any digits as a year.
        raise WalkfoldError(
            f"{name!r} holds numbers as text, such as {column[0]!r}. Convert them to integers."
        )
    return datetimes


def _convert_ids(column: np.ndarray, name: str) -> np.ndarray:
    if column.dtype is INT64 or column.dtype.kind == "U":
        return column
    if column.dtype.kind == "T":
        column = column.astype(object)
    if column.dtype.kind == "O" and set(map(type, column.tolist())) <= {str, np.str_}:
        return column
    return _convert_to_int64(column, name)


def _convert_to_int64(column: np.ndarray, name: str) -> np.ndarray:
    if column.dtype.kind == "O":
        if all(isinstance(each, Decimal) and each == each.to_integral() for each in column):
            column = np.array([int(each) for each in column], object)
        non_numeric = (not isinstance(each, int | float | np.number) for each in column)
        invalid = np.fromiter(non_numeric, bool)
        if not invalid.any() and (numbers := np.array(column.tolist())).dtype.kind != "O":
            return _convert_to_int64(numbers, name)
        invalid = absent if (absent := np.equal(column, np.array(None))).any() else invalid
    elif column.dtype.kind == "f":
        # Larger floats cannot represent every integer.
        exact = np.abs(column) <= 2.0 ** (np.finfo(column.dtype).nmant + 1)
        invalid = ~(exact & (np.rint(column) == column))
        if not invalid.any():
            return column.astype(np.int64)
    elif column.dtype.kind in "biu":
        return column.astype(np.int64, copy=False)
    else:
        invalid = np.ones(len(column), bool)
    row = int(invalid.argmax())
    raise WalkfoldError(
        f"The key {name!r} must hold exact whole numbers, or for assets only strings, but row "
        f"{row} has {column[row]} ({column.dtype}). Drop the row, or read the column as int64."
    )


def _check_range(part: np.ndarray, name: str, low: int, high: int) -> None:
    if (invalid := (part < low) | (part >= high)).any():
        raise WalkfoldError(
            f"To be packed with the other key columns, {name!r} must lie in [{low}, {high}), but "
            f"it has {part[invalid.argmax()]}. Declare larger strides, or combine the columns."
        )


def normalize_asset_id(asset: object) -> Any:
    """Return an asset id as a JSON value: an integer, a string or a list of those."""
    if isinstance(asset, tuple | list):
        return [normalize_asset_id(part) for part in asset]
    if isinstance(asset, str):
        return str(asset)
    if isinstance(asset, int | float | np.integer | np.floating) and float(asset).is_integer():
        return int(asset)
    raise WalkfoldError(
        f"An asset's id is an integer or a string, not {asset!r}. Write it as the data does."
    )


class Tick(NamedTuple):
    """Rows as arrays, which may share memory with the frame."""

    times: np.ndarray
    """int64."""
    assets: np.ndarray
    """int64 or strings."""
    values: Values
    """One numeric array for each of the feature set's `columns`, then for keys used as values."""


class FrameReader:
    """`categories` are the columns that may hold text, and `texts` those of them in which 0 means
    "0". `timed` is an expression needing a unit."""

    def __init__(
        self,
        keys: Keys,
        columns: Sequence[str],
        categories: Collection[str],
        timed: str | None,
        texts: Collection[str] = (),
    ) -> None:
        self._text_indices = [index for index, name in enumerate(columns) if name in texts]
        self._keys, self.columns, self._categories = keys, tuple(columns), categories
        self._is_wide = len(columns) >= MIN_MATRIX_COLUMNS and not categories
        self._timed = None if keys.time_unit else timed
        self._names = (*keys.columns, *columns)
        has_one_id = len(keys.asset_columns) == 1
        self._has_simple_keys = has_one_id and isinstance(keys.time, str) and not self._timed

    def read_arrays(self, frame: Frame) -> tuple[np.ndarray, np.ndarray | Factors, Values]:
        """Return the fields of a `Tick`, with the string ids of a large frame as `Factors`."""
        matrix = None
        if type(frame) is not dict:
            if is_large_frame(frame):
                return self._read_large_frame(frame)
            is_wide_frame = self._is_wide and get_frame_library(frame) != "dict"
            if is_wide_frame and len(frame) <= MAX_MATRIX_ROWS:
                matrix = read_matrix(frame, self.columns)
        arrays = read_columns(frame, self._names if matrix is None else self._keys.columns)
        first_value = len(self._keys.columns)
        for index in self._text_indices:
            arrays[first_value + index] = format_numbers(arrays[first_value + index])
        values = self._convert_values(arrays[first_value:]) if matrix is None else matrix
        if self._has_simple_keys and arrays[0].dtype is INT64 is arrays[1].dtype:
            return arrays[0], arrays[1], values
        first_asset = len(self._keys.time_columns)
        times, ids = self._pack_times(arrays[:first_asset]), arrays[first_asset:first_value]
        assets = self._keys.pack_assets(ids) if ids else np.zeros(len(times), np.int64)
        return times, assets, values

    def read_tick(self, frame: Frame) -> Tick:
        times, assets, values = self.read_arrays(frame)
        ids = assets.labels[assets.codes] if isinstance(assets, Factors) else assets
        return Tick(times, ids, values)

    def _read_large_frame(
        self, frame: Frame
    ) -> tuple[np.ndarray, np.ndarray | Factors, list[np.ndarray]]:
        keys = self._keys
        times = self._pack_times(read_columns(frame, keys.time_columns))
        factors = factorize_ids(frame, keys.asset_columns, keys.pack_assets)
        assets = factors or keys.read_asset_ids(frame)
        texts = {name: factorize_column(frame, name) for name in self._categories}
        values = {name: hash_categories(t.labels)[t.codes] for name, t in texts.items() if t}
        others = [name for name in self.columns if name not in values]
        values.update(zip(others, read_columns(frame, others), strict=True))
        for name in {self.columns[index] for index in self._text_indices}.intersection(others):
            values[name] = format_numbers(values[name])
        return times, assets, self._convert_values([values[name] for name in self.columns])

    def _pack_times(self, columns: list[np.ndarray]) -> np.ndarray:
        if self._timed and len(columns[0]) and not is_datetime_like(columns[0]):
            raise WalkfoldError(
                f"{self._timed} needs to know what time counts, but {self._names[0]!r} holds "
                "plain numbers. Declare time_unit (such as 's'), or count rows or Steps(n) instead."
            )
        return self._keys.pack_times(columns)

    def _convert_values(self, values: list[np.ndarray]) -> list[np.ndarray]:
        for index, column in enumerate(values):
            if column.dtype.kind not in "fiub":
                name = self.columns[index]
                values[index] = to_numeric(column, name, self._keys, name in self._categories)
        return values


def to_numeric(column: np.ndarray, name: str, keys: Keys, is_category: bool) -> np.ndarray:
    """Convert a column to numbers, and times to time units. Only a category may be text."""
    if column.dtype.kind in "fiub":
        return column
    if column.dtype.kind == "O" and isinstance(find_first_valid(column), date):
        column = parse_datetimes(_replace_missing(column), name)
    if column.dtype.kind == "m" and not is_category:
        return column / np.timedelta64(NANOSECONDS[keys.time_unit or "ns"], "ns")
    if column.dtype.kind == "M":
        numbers, is_present = np.full(len(column), np.nan), ~np.isnat(column)
        numbers[is_present] = to_int64_times(column[is_present], name, keys.time_unit)
        return numbers
    if is_category:
        return hash_categories(column)
    try:
        if column.dtype.kind in "OU":
            with suppress(TypeError):  # Raised by pandas.NA.
                return column.astype(np.float64)
            return _replace_missing(column).astype(np.float64)
        reason = f"it is {column.dtype}"
    except (TypeError, ValueError) as error:
        reason = str(error)
    raise WalkfoldError(
        f"Features compute with numbers, and {name!r} holds something else ({reason}). Convert "
        "it. Text can only be compared with a string, given to by=, over() and restart_on(), or "
        "made a feature with categorical()."
    )


def find_first_valid(column: np.ndarray) -> object:
    return next((each for each in column if not is_missing(each)), None)


def _replace_missing(column: np.ndarray) -> np.ndarray:
    return np.where(np.fromiter(map(is_missing, column), bool), np.array(None), column)
