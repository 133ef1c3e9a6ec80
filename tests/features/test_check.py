"""check_features passes valid features and detects each kind of invalid one."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from walkfold_features import Expr, FeatureSet, WalkfoldError, col, table_col
from walkfold_features.check import check_features
from walkfold_features.engine.abi import DONE, as_floats, get_call, get_operand
from walkfold_features.ops.base import Operator

ROWS = 120
NEXT_ROW, FIRST_IN_BLOCK, RANDOM = range(3)
x = col("x")


def compute_invalid(address, rows):
    """A raw kernel, because the expression language cannot express these errors."""
    call = get_call(address)
    out, xs, mode = (
        as_floats(get_operand(call, 0)),
        as_floats(get_operand(call, 1)),
        as_floats(call.settings)[0],
    )
    for row in range(rows):
        if mode == RANDOM:
            out[row] = np.random.random()
        else:
            out[row] = xs[min(row + 1, rows - 1) if mode == NEXT_ROW else 0]
    return DONE


def build_invalid_feature(mode):
    return Expr(Operator(f"cheat{mode}", compute_invalid, modes=(mode,)), [x])


def make_descending_rows():
    time = np.arange(ROWS)[::-1]
    return {"t": time, "x": np.sqrt(time)}


def run_check(features, frame=None):
    return check_features(
        FeatureSet(features, "t"), make_descending_rows() if frame is None else frame
    )


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_valid_features_pass(kind):
    report = run_check(
        {"mean": x.rolling_mean(5), "change": x.diff()}, kind(make_descending_rows())
    )
    assert report.ok
    assert str(report).startswith("Checked 2 features on 120 rows: no look-ahead")


@pytest.mark.parametrize(
    ("invalid", "kind", "row"),
    [
        (build_invalid_feature(NEXT_ROW), "look-ahead", ROWS - 1),
        (build_invalid_feature(FIRST_IN_BLOCK), "parity", ROWS - 2),
        (build_invalid_feature(RANDOM), "unrepeatable", ROWS - 1),
        (x.rolling_mean(ROWS + 1), "empty", None),
        (x.diff() * 0, "constant", None),
    ],
    ids=["leaky", "forgetful", "random", "empty", "constant"],
)
def test_failure_names_its_feature_and_row(invalid, kind, row):
    report = run_check({"good": x.diff(), "bad": invalid})
    assert not report.ok
    assert [(each.feature, each.kind, each.row) for each in report.faults] == [("bad", kind, row)]


def test_report_lists_a_leak_first_and_is_truncated():
    constants = {f"flat{index}": x * 0 for index in range(12)}
    lines = str(run_check(constants | {"peek": build_invalid_feature(NEXT_ROW)})).splitlines()
    assert lines[1].startswith("  'peek' at row 119 (t = 0) looks ahead: it is 1.0 with later rows")
    assert lines[-1] == "  ... and 3 more."


def test_single_step_is_rejected():
    with pytest.raises(WalkfoldError, match="at least two time steps"):
        run_check({"x": x}, {"t": np.array([1]), "x": np.array([1.0])})


def test_side_tables_are_checked_too():
    prices = {"t": np.arange(0, ROWS, 10), "price": np.arange(12.0)}
    features = FeatureSet({"price": table_col("gas", "price", by=())}, "t")
    assert check_features(features, make_descending_rows(), {"gas": prices}).ok
