"""Conversion of every frame library and dtype, with exact keys."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from walkfold_features import FeatureSet, Keys, WalkfoldError, by_asset, calendar, col
from walkfold_features.frames import columns as frame_columns

x, nan = col("x"), np.nan
FRAME_TYPES = pytest.mark.parametrize("frame_type", [dict, pd.DataFrame, pl.DataFrame])
LAG = FeatureSet({"lag": x.shift()}, "t", "asset")
MIDNIGHT = 1_632_182_400


@FRAME_TYPES
@pytest.mark.parametrize("row_count", [0, 3])
def test_output_has_the_input_frame_type(frame_type, row_count):
    columns = {"t": [2, 1, 1], "asset": [7, 7, 8], "x": [1.0, 2.0, 3.0]}
    table = LAG.transform(
        frame_type({name: values[:row_count] for name, values in columns.items()})
    )
    assert type(table) is frame_type
    assert_array_equal(np.asarray(table["lag"]), np.float32([2, nan, nan])[:row_count], strict=True)


def test_a_pandas_index_is_kept_and_the_result_can_be_edited():
    frame = pd.DataFrame({"x": [1, 2], "asset": 0, "t": [0, 1]}, index=["b", "a"])
    table = LAG.transform(frame)
    table.loc["b", "lag"] = 5
    assert table["lag"].to_dict() == {"b": 5, "a": 1}


@pytest.mark.parametrize("index", [["t"], ["asset", "t"]])
def test_keys_may_be_in_a_pandas_index(index):
    frame = pd.DataFrame({"t": [1, 0], "asset": "a", "x": [2, 1]}).set_index(index)
    expected = pd.DataFrame({"lag": np.float32([1, nan])}, frame.index)
    pd.testing.assert_frame_equal(LAG.transform(frame), expected)


def test_timestamps_held_as_objects_keep_their_nanoseconds():
    times = pd.Series(pd.to_datetime([1, 2], utc=True).tz_convert("Asia/Tokyo"), dtype=object)
    assert Keys("t").read_times(pd.DataFrame({"t": times})).tolist() == [1, 2]


@FRAME_TYPES
@pytest.mark.parametrize("first", [MIDNIGHT, MIDNIGHT * 10**9 + 1])
def test_times_keep_int64_precision(frame_type, first):
    times = first + 60 * np.arange(4)
    frame = frame_type({"t": times, "asset": np.zeros(4, np.int8), "x": np.ones(4, np.float32)})
    assert_array_equal(LAG.stream().read(frame).times, times, strict=True)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"t": pd.to_datetime([MIDNIGHT], unit="s")}),
        pd.DataFrame(
            {"t": pd.to_datetime([MIDNIGHT], unit="s", utc=True).tz_convert("Asia/Tokyo")}
        ),
        pd.DataFrame({"t": ["2021-09-21"]}),
        pd.DataFrame({"t": [dt.date(2021, 9, 21)]}),
        pd.DataFrame({"t": pd.array([MIDNIGHT], "Int64")}),
        pd.DataFrame({"t": pd.array([MIDNIGHT], "int64[pyarrow]")}),
        pd.DataFrame({"t": pd.array([dt.datetime(2021, 9, 21)], "timestamp[ms][pyarrow]")}),
        pl.DataFrame({"t": [dt.date(2021, 9, 21)]}),
        pl.DataFrame({"t": [dt.datetime(2021, 9, 21, tzinfo=dt.UTC)]}),
        pl.DataFrame({"t": ["2021-09-21T02:00:00+02:00"]}),
        {"t": [float(MIDNIGHT)]},
        {"t": [Decimal(MIDNIGHT)]},
    ],
)
def test_times_of_any_type_convert_to_the_declared_unit(frame):
    assert_array_equal(
        Keys("t", time_unit="s").read_times(frame), np.int64([MIDNIGHT]), strict=True
    )


def test_datetimes_need_no_unit_but_numbers_do():
    features = FeatureSet({"sum": x.rolling_sum("2d"), "day": calendar("day")}, "t")
    frame = {"t": np.array(["2021-09-21", "2021-09-22", "2021-09-24"], "M8[D]"), "x": [1, 2, 4]}
    assert_array_equal(features.stream().update(frame), [[1, 21], [3, 22], [4, 24]])
    assert features.keys.resolve_time_unit(frame).to_time_units("1s") == 10**9
    with pytest.raises(WalkfoldError, match="Declare time_unit"):
        features.transform(frame | {"t": [1, 2, 3]})


@pytest.mark.parametrize("min_rows", [1, 10_000])
@pytest.mark.parametrize(
    "ids",
    [
        pd.Series(["b", "a", "b"]),
        pd.Series(["b", "a", "b"], dtype=object),
        pd.Series(["b", "a", "b"], dtype="category"),
        pd.Series([20, 10, 20], dtype="category"),
        pd.Series([2.0, -1.0, 2.0]),
        pd.Series([2**62, -(2**62), 2**62]),
        pl.Series(["b", "a", "b"]),
        pl.Series(["b", "a", "b"], dtype=pl.Categorical),
        pl.Series(["b", "a", "b"], dtype=pl.Enum(["c", "b", "a"])),
        pl.Series([2, 1, 2], dtype=pl.UInt8),
    ],
)
def test_ids_of_any_type_name_the_same_assets_in_bulk_and_in_ticks(ids, min_rows, monkeypatch):
    monkeypatch.setattr(frame_columns, "MIN_FACTORIZE_ROWS", min_rows)
    frame_type = pd.DataFrame if isinstance(ids, pd.Series) else pl.DataFrame
    frame = frame_type({"t": [0, 0, 1], "asset": ids, "x": [1, 2, 3]})
    stream = LAG.stream()
    assert list(stream.read(frame).assets) == list(ids)
    assert_array_equal(stream.update(frame)[:, 0], [nan, nan, 1])
    assert stream.update({"t": [2], "asset": [ids[1]], "x": [0]}) == 2


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.cast({pl.String: pl.Categorical}),
        lambda frame: frame.cast({pl.String: pl.Enum(["unused", *"ucba"])}),
        lambda frame: frame.to_pandas(),
        lambda frame: frame.to_pandas(use_pyarrow_extension_array=True),
        lambda frame: frame.cast({pl.String: pl.Categorical}).to_pandas(),
    ],
)
@pytest.mark.parametrize("asset", ["shop", ["shop", "size"], ["size", "item", "shop"]])
def test_factorized_read_equals_plain_read(convert, asset, monkeypatch):
    texts = {"shop": [*"abcuba"], "item": [*"ccabcc"], "kind": ["a", None, "u", "a", None, "b"]}
    frame = convert(pl.DataFrame(texts | {"t": range(6), "size": [5, -1, 5, 9, 5, 5]}))
    stream = FeatureSet({"f": col("size").cs_sum(by="kind")}, "t", asset).stream()
    expected = stream.read(frame)
    monkeypatch.setattr(frame_columns, "MIN_FACTORIZE_ROWS", 2)
    np.testing.assert_equal(stream.read(frame), expected)
    assert isinstance(stream.features.reader.read_arrays(frame)[1], frame_columns.Factors)
    with pytest.raises(WalkfoldError, match="row 1 has None"):
        FeatureSet({"f": col("size")}, "t", "kind").transform(frame)


@pytest.mark.parametrize("site", [[1, 1, 2, 1], ["n", "n", "s", "n"]])
def test_time_and_asset_may_each_be_several_columns(site):
    frame = {"day": [0, 0, 0, 1], "second": [5, 5, 5, 0], "site": site, "unit": [0, 1, 0, 1]}
    expressions = {"lag": x.shift("95s"), "size": by_asset({(site[0], 1): 9})}
    features = FeatureSet(expressions, {"day": 100, "second": 1}, ["site", "unit"], "s")
    result = FeatureSet.from_dict(features.to_dict()).stream().update(frame | {"x": [1, 2, 3, 4]})
    assert_array_equal(result, [[nan, nan], [nan, 9], [nan, nan], [2, 9]])


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([1, None], dtype="Int32"),
        pd.Series([True, None], dtype="boolean"),
        pd.Series([1, None], dtype="float64[pyarrow]"),
        pd.Series([1, None], dtype=object),
        pd.Series([1, None], dtype="category"),
        pd.Series([1, pd.NA], dtype=object),
        pd.Series([1, None], dtype="Sparse[float]"),
        pd.Series(pd.to_timedelta([1, None])),
        pd.Series(pd.to_datetime([1, None])).astype("category"),
        np.ma.array([1, 2], mask=[False, True]),
        pl.Series([1, None], dtype=pl.Int128),
        pl.Series([1, None], dtype=pl.Duration("ns")),
        pl.Series([1, None]),
        pl.Series([True, None]),
        pl.Series([1, None], dtype=pl.Decimal(9, 2)),
    ],
)
def test_nulls_of_any_type_are_missing(values):
    frame_type = {pd.Series: pd.DataFrame, pl.Series: pl.DataFrame}.get(type(values), dict)
    result = FeatureSet({"x": x}, "t").stream().update(frame_type({"t": [0, 1], "x": values}))
    assert_array_equal(result[:, 0], [1, nan])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.Series([None, dt.date(1970, 1, 3)]), [nan, 2]),
        (pd.Series([None, dt.date(1970, 1, 3)], dtype="date32[pyarrow]"), [nan, 2]),
        (pd.Series([0, 2], dtype="Sparse[int]"), [0, 2]),
        (pd.Series([None, None], dtype="category"), [nan, nan]),
    ],
)
def test_dates_count_time_units_and_rarer_pandas_types_are_read(values, expected):
    table = FeatureSet({"x": x}, "t", time_unit="d").transform(
        pd.DataFrame({"t": [0, 1], "x": values})
    )
    assert_array_equal(table["x"], expected)


@FRAME_TYPES
def test_text_can_be_compared_and_grouped_by(frame_type):
    frame = frame_type(
        {"t": [0] * 4, "id": range(4), "x": [1, 2, 4, 8], "s": ["a", "b", "a", None]}
    )
    features = FeatureSet({"is_a": col("s") == "a", "sum": x.cs_sum(by="s")}, "t", "id")
    assert_array_equal(features.stream().update(frame), [[1, 5], [0, 2], [1, 5], [nan, 8]])


@FRAME_TYPES
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None, "X": [1, 2]}, "no column named 'x'. Did you mean 'X'"),
        ({"x": ["up", "down"]}, "'x' holds something else"),
        ({"t": [0.0, 0.5]}, "row 1 has 0.5"),
        ({"t": [0, None]}, "whole numbers.*row 1"),
        ({"t": np.float32([MIDNIGHT, MIDNIGHT + 600])}, "exact whole numbers"),
        ({"t": ["2021-01-01", None]}, "must be present"),
        ({"t": ["2021-01-01", "yesterday"]}, "ISO text"),
        ({"t": ["20210101", "20210102"]}, "numbers as text"),
        ({"asset": ["a", None]}, "row 1 has None"),
        ({"t": [0, 0]}, "1 has two at time 0"),
    ],
)
def test_invalid_rows_are_rejected(frame_type, change, message):
    columns = {"t": [0, 1], "asset": [1, 1], "x": [1.0, 2.0]} | change
    with pytest.raises(WalkfoldError, match=message):
        LAG.transform(
            frame_type({name: each for name, each in columns.items() if each is not None})
        )


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Keys("t", time_unit="min"), "time_unit is one of"),
        (lambda: Keys(["day", "second"]), "positive whole strides"),
        (lambda: Keys("t").to_time_units("1h"), "Declare time_unit"),
        (lambda: Keys("t", time_unit="d").to_time_units("36h"), "whole number of time units"),
        (
            lambda: Keys("t", time_unit="d").read_times({"t": ["2021-01-01T12"]}),
            "whole number of 'd'",
        ),
        (lambda: Keys({"d": 10, "s": 1}).read_times({"d": [0], "s": [10]}), r"\[0, 10\)"),
        (lambda: Keys("t", ["a", "b"]).read_asset_ids({"a": [2**40], "b": [0]}), "To be packed"),
        (
            lambda: Keys("t").read_times({"t": np.array(["2500-01-01"], "M8[s]")}),
            "change time_unit",
        ),
        (lambda: Keys("t").read_times({"t": np.uint64([2**63])}), "fit in int64"),
        (lambda: Keys("t").read_times(pl.DataFrame({"t": [{"a": 1}]})), "one value a row"),
        (lambda: LAG.transform(pl.LazyFrame()), "collect"),
        (lambda: LAG.transform(pd.DataFrame(columns=["t", "asset", "x", "x"])), "two columns"),
    ],
)
def test_invalid_keys_and_frames_are_rejected(action, message):
    with pytest.raises(WalkfoldError, match=message):
        action()


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int64", "bool", "datetime64[us]", "str"])
def test_matrix_read_equals_column_read(frame_type, dtype):
    rng = np.random.default_rng(0)
    columns = {f"f{index}": rng.normal(size=5).astype("float32") for index in range(70)}
    columns["f3"] = np.array([0, 1, 2, 3, 2**24 + 1]).astype(dtype)
    features = FeatureSet({name: col(name) for name in reversed(columns)}, "t", "asset")
    tick = columns | {"note": list("abcde"), "t": np.zeros(5, int), "asset": np.arange(5)}
    expected = features.stream(dtype=np.float64).update(tick)
    assert_array_equal(features.stream(dtype=np.float64).update(frame_type(tick)), expected)
    del tick["f9"]
    with pytest.raises(WalkfoldError, match="no column named 'f9'"):
        features.stream().update(frame_type(tick))
