"""A frame's digest depends on its values and not on their memory layout."""

from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pytest

from walkfold.competitions import Competition, DataConfig
from walkfold.core.target import Target
from walkfold.ingest.inputs import compute_digests, find_dataset_inputs

COLUMNS = {
    "float": pl.Series([1.5, None, 2.5]),
    "large integer": pl.Series([2**60, None, 2**60 + 1]),
    "flag": pl.Series([True, None, False]),
    "text": pl.Series(["a", None, "aa"]),
    "category": pl.Series(["b", None, "a"], dtype=pl.Categorical),
    "date": pl.Series([date(2024, 1, 1), None, date(2024, 1, 2)]),
    "datetime": pl.Series([datetime(2024, 1, 1), None, datetime(2024, 1, 2)]),
    "decimal": pl.Series([Decimal("1.10"), None, Decimal("1.11")]),
    "bytes": pl.Series([b"\xff", None, b"\xfe"]),
    "list": pl.Series([[1], None, [1, 2]]),
}


@pytest.fixture
def compute_content_digest(tmp_path):
    competition = Competition("c", DataConfig(), Target(1, "y"), "mse")
    return lambda frame: (
        compute_digests(find_dataset_inputs(frame, competition, {}, tmp_path)).content
    )


def test_digest_is_independent_of_chunks_and_batches(compute_content_digest, monkeypatch):
    chunked = pl.concat([pl.DataFrame(COLUMNS)] * 50, rechunk=False)
    expected = compute_content_digest(chunked.rechunk())
    monkeypatch.setattr("walkfold.ingest.inputs.VALUES_PER_BATCH", 80)
    assert compute_content_digest(chunked) == expected


@pytest.mark.parametrize("name", COLUMNS)
def test_digest_depends_on_every_value_and_null(compute_content_digest, name):
    orders = ([0, 1, 2], [2, 1, 0], [1, 0, 2], [0, 1, 0], [0, 2])
    assert len(
        {compute_content_digest(COLUMNS[name][order].to_frame("x")) for order in orders}
    ) == len(orders)


def test_digest_depends_on_names_and_dtypes(compute_content_digest):
    frame = pl.DataFrame({"x": [1, 2]})
    times = [frame.cast(dtype) for dtype in (pl.Datetime("ms"), pl.Datetime("ms", "UTC"))]
    assert (
        len(
            {
                compute_content_digest(variant)
                for variant in (frame, frame.rename({"x": "y"}), *times)
            }
        )
        == 4
    )


def test_eager_and_lazy_frames_have_equal_digests(compute_content_digest):
    frame = pl.DataFrame(COLUMNS)
    assert compute_content_digest(frame) == compute_content_digest(frame.lazy())
