"""Reads columns of pandas frames, polars frames and dicts of arrays, and encodes categories."""

import hashlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import cache, lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from walkfold_features.errors import WalkfoldError, suggest_name

Frame = Any
"""A pandas frame, a polars frame or a mapping from names to arrays."""
Values = Any
"""Numeric columns: a list of arrays, or the rows of one."""
MIN_FACTORIZE_ROWS = 10_000
_MISSING_TYPES = ("NoneType", "NAType", "NaTType")  # By name, so that pandas need not be imported.


class Factors(NamedTuple):
    """A text column as its distinct `labels` and each row's index into them."""

    codes: np.ndarray
    labels: np.ndarray


def get_frame_library(frame: Frame) -> str:
    frame_type: Any = type(frame)
    return _detect_library(frame_type)


@cache
def _detect_library(frame_type: type) -> str:
    if issubclass(frame_type, Mapping):
        return "dict"
    for library in ("pandas", "polars"):
        if library in sys.modules and issubclass(frame_type, sys.modules[library].DataFrame):
            return library
    raise WalkfoldError(
        f"Rows come as a pandas frame, a polars frame or a dict of arrays, not a "
        f"{frame_type.__name__}. Convert it first (a lazy frame needs .collect())."
    )


def get_column_names(frame: Frame) -> list[Any]:
    library = get_frame_library(frame)
    if library == "pandas":
        return frame.columns.tolist() + _get_index_levels(frame)
    return frame.columns if library == "polars" else list(frame)


def read_columns(frame: Frame, names: Sequence[str]) -> list[np.ndarray]:
    """Return arrays of equal length, without copying where possible. Datetimes are in UTC."""
    if type(frame) is dict or (library := get_frame_library(frame)) == "dict":
        return _read_mapping(frame, names)
    return _read_pandas(frame, names) if library == "pandas" else _read_polars(frame, names)


def read_matrix(frame: Frame, names: tuple[str, ...]) -> np.ndarray | None:
    """Return the columns as the rows of one array, or None unless all exist and are numeric.

    For many short columns, this is several times faster than `read_columns`.
    """
    if (indices := _find_column_indices(tuple(get_column_names(frame)), names)) is None:
        return None
    if get_frame_library(frame) == "polars":
        selected, pl = frame[list(names)], sys.modules["polars"]
        numeric = {pl.Float64, pl.Float32, pl.Int64, pl.Int32, pl.Int16, pl.Int8, pl.UInt8}
        return selected.to_numpy().T if numeric.issuperset(map(type, selected.dtypes)) else None
    if indices.max() >= frame.shape[1]:  # A level of the index.
        return None
    matrix = frame.take(indices, axis=1).to_numpy()
    return matrix.T if matrix.dtype.kind in "fiu" else None


@lru_cache(maxsize=16)
def _find_column_indices(present: tuple[str, ...], names: tuple[str, ...]) -> np.ndarray | None:
    indices = {name: index for index, name in enumerate(present)}
    is_unambiguous = len(indices) == len(present) and indices.keys() >= set(names)
    return np.array([indices[name] for name in names]) if is_unambiguous else None


def build_frame_like(frame: Frame, names: Sequence[str], matrix: np.ndarray) -> Frame:
    """Wrap a column-major matrix, without copying, in a frame of the same library as `frame`."""
    library = get_frame_library(frame)
    if library == "pandas":
        return sys.modules["pandas"].DataFrame(matrix, frame.index, list(names), copy=False)
    columns = dict(zip(names, matrix.T, strict=True))
    return sys.modules["polars"].DataFrame(columns) if library == "polars" else columns


def _build_missing_error(frame: Frame, names: Sequence[str]) -> WalkfoldError:
    present = get_column_names(frame)
    name = next(name for name in names if name not in present)
    return WalkfoldError(
        f"There is no column named {name!r}. {suggest_name(name, map(str, present))}"
    )


def _read_mapping(frame: Frame, names: Sequence[str]) -> list[np.ndarray]:
    columns: list[np.ndarray] = []
    for name in names:
        try:
            column = frame[name]
        except KeyError:
            raise _build_missing_error(frame, names) from None
        if type(column) is not np.ndarray:
            is_masked = isinstance(column, np.ma.MaskedArray)
            column = _apply_mask(column.data, column.mask) if is_masked else np.asarray(column)
        if column.ndim != 1 or (columns and len(column) != len(columns[0])):
            raise WalkfoldError(
                f"Columns are one-dimensional and equally long, but {name!r} has shape "
                f"{column.shape}. Give one value a row in every column."
            )
        columns.append(column)
    return columns


def _read_polars(frame: Frame, names: Sequence[str]) -> list[np.ndarray]:
    pl = sys.modules["polars"]
    columns = []
    for name in names:
        try:
            series = frame.get_column(name)
        except pl.exceptions.ColumnNotFoundError:
            raise _build_missing_error(frame, names) from None
        is_too_wide = type(series.dtype) is pl.Int128  # numpy has no 128-bit integer.
        column = np.array(series.to_list(), object) if is_too_wide else series.to_numpy()
        if column.ndim != 1:
            raise WalkfoldError(
                f"A column holds one value a row, but {name!r} is {series.dtype}. Unnest it."
            )
        columns.append(column)
    return columns


def _get_index_levels(frame: Frame) -> list[str]:
    return [name for name in frame.index.names if name is not None and name not in frame.columns]


def _read_pandas(frame: Frame, names: Sequence[str]) -> list[np.ndarray]:
    present = frame.columns.tolist()
    indices = dict(zip(present, range(len(present)), strict=True))
    if len(indices) < len(present) and (duplicates := [n for n in names if present.count(n) > 1]):
        raise WalkfoldError(
            f"The frame has two columns named {duplicates[0]!r}. Drop or rename one."
        )
    try:
        # Every public accessor builds a Series, which costs more than a tick's features.
        columns = [frame._get_column_array(indices[name]) for name in names]
    except KeyError:
        if levels := [name for name in _get_index_levels(frame) if name in names]:
            return _read_pandas(frame.reset_index(levels), names)
        raise _build_missing_error(frame, names) from None
    return [each if type(each) is np.ndarray else _convert_extension(each) for each in columns]


def _convert_extension(column: Any) -> np.ndarray:
    if column.dtype.name == "category" and len(column.categories):
        return _apply_mask(
            _convert_extension(column.categories.array)[column.codes], column.codes < 0
        )
    if (kind := column.dtype.kind) in "mM":
        if hasattr(column, "unit"):
            return column.to_numpy(f"{kind}8[{column.unit}]")
        return column.__arrow_array__().to_numpy()
    if kind not in "biuf":
        return column.to_numpy(object, na_value=None)
    if column.isna().any():
        return column.to_numpy(np.float64, na_value=np.nan)
    return column.to_numpy(getattr(column.dtype, "numpy_dtype", None))


def _apply_mask(values: np.ndarray, is_absent: np.ndarray) -> np.ndarray:
    if not is_absent.any():
        return values
    missing = np.array(None, values.dtype if values.dtype.kind in "fmM" else object)
    return np.where(is_absent, missing, values)


def is_missing(value: object) -> bool:
    return type(value).__name__ in _MISSING_TYPES or (
        isinstance(value, float) and math.isnan(value)
    )


@lru_cache(maxsize=65_536, typed=True)
def hash_category(label: object) -> float:
    """Return a number unchanged, and text as a 52-bit hash that is equal in every process."""
    if is_missing(label):
        return math.nan
    if isinstance(label, Real | Decimal | np.bool_):
        return float(label)
    digest = hashlib.sha256(str(label).encode(errors="surrogatepass")).digest()
    return float(int.from_bytes(digest[:7], "big") >> 4)


def hash_categories(column: np.ndarray) -> np.ndarray:
    try:
        return np.fromiter(map(hash_category, column.tolist()), np.float64, len(column))
    except TypeError as error:
        raise WalkfoldError(f"A label is a number, date or text ({error}). Convert it.") from None


def format_numbers(column: np.ndarray) -> np.ndarray:
    """Return a text column with the cells that a parser made numbers of as text again."""
    if column.dtype.kind not in "fiuO":
        return column
    cells = column.tolist()
    if {*map(type, cells)} <= {str, type(None)}:
        return column
    is_number = (isinstance(cell, Real) and not is_missing(cell) for cell in cells)
    pairs = zip(cells, is_number, strict=True)
    return np.array([str(c).removesuffix(".0") if flag else c for c, flag in pairs], object)


def is_large_frame(frame: Frame) -> bool:
    """Return whether a pandas or polars frame has enough rows to be worth factorizing."""
    return get_frame_library(frame) != "dict" and len(frame) >= MIN_FACTORIZE_ROWS


def factorize_column(frame: Frame, name: str) -> Factors | None:
    """Return None unless the column holds text. With missing values, the last label is None."""
    if name not in frame.columns:
        return None
    is_pandas = get_frame_library(frame) == "pandas"
    return _factorize_pandas(frame[name]) if is_pandas else _factorize_polars(frame[name])


def factorize_ids(
    frame: Frame, names: Sequence[str], pack: Callable[[Sequence[np.ndarray]], np.ndarray]
) -> Factors | None:
    """Factorize the ids that `pack` builds, if a column holds text and no value is missing."""
    texts = [factorize_column(frame, name) for name in names]
    if not any(texts) or any(each.labels[-1] is None for each in texts if each):
        return None
    parts = []
    for name, text in zip(names, texts, strict=True):
        if text:
            parts.append(text)
        elif (column := read_columns(frame, [name])[0]).dtype.kind in "iu":
            parts.append(_factorize_array(column))
        else:
            return None
    codes, columns = parts[0].codes, [parts[0].labels]
    for part in parts[1:]:
        codes, pairs = _factorize_array(codes.astype(np.int64) * len(part.labels) + part.codes)
        earlier, latest = np.divmod(pairs, len(part.labels))
        columns = [*(column[earlier] for column in columns), part.labels[latest]]
    return Factors(codes, pack(columns))


def _factorize_array(column: np.ndarray) -> Factors:
    labels = np.unique(column)
    return Factors(labels.searchsorted(column), labels)


def _factorize_pandas(column: Any) -> Factors | None:
    if column.ndim != 1 or column.dtype.kind not in "OU":
        return None
    try:
        codes, labels = column.factorize()
    except TypeError:  # It holds lists or other unhashable values.
        return None
    if not all(isinstance(label, str) for label in labels):
        return None
    return Factors(codes, np.array([*labels, *[None] * bool(codes.min() < 0)], object))


def _factorize_polars(column: Any) -> Factors | None:
    pl = sys.modules["polars"]
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum) or column.count() == 0:
        return None
    codes, labels = (_encode_strings if column.dtype == pl.String else _encode_categories)(
        pl, column
    )
    if column.has_nulls():
        codes, labels = codes.cast(pl.Int64).fill_null(len(labels)), np.append(labels, [None])
    return Factors(codes.to_numpy(), labels)


def _encode_strings(pl: Any, column: Any) -> tuple[Any, np.ndarray]:
    """Take the labels from both ends of the column first, which usually saves a full pass."""

    def encode_column(labels: Any) -> Any:
        code = pl.first().cast(pl.Enum(labels), strict=False).to_physical()
        return column.to_frame().lazy().select(code).collect(engine="streaming").to_series()

    ends = pl.concat([column.head(MIN_FACTORIZE_ROWS), column.tail(MIN_FACTORIZE_ROWS)])
    labels = ends.unique().drop_nulls()
    if (codes := encode_column(labels)).null_count() > column.null_count():
        labels = pl.concat([labels, column.filter(codes.is_null()).unique().drop_nulls()])
        codes = encode_column(labels)
    return codes, labels.to_numpy()


def _encode_categories(pl: Any, column: Any) -> tuple[Any, np.ndarray]:
    """Keep the physical codes. Unused ones repeat the first label, so no new label appears."""
    used = column.unique().drop_nulls()
    indices, names = used.to_physical().to_numpy(), used.cast(pl.String).to_numpy()
    labels = np.full(int(indices.max()) + 1, names[0], object)
    labels[indices] = names
    return column.to_physical(), labels
