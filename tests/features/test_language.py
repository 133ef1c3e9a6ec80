"""Expression semantics, text form and argument validation."""

import functools
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import walkfold_features
from support.ragged import KEYS, compute_batch, compute_series, generate_ragged_panel
from support.references import compute_reference
from walkfold_features import (
    OPERATORS,
    Expr,
    FeatureSet,
    Steps,
    WalkfoldError,
    by_asset,
    calendar,
    col,
    feature_set,
    lit,
    max_horizontal,
    when,
)
from walkfold_features.expr import expr
from walkfold_features.expr.node import MAX_DEPTH
from walkfold_features.sets.indicators import rsi
from walkfold_features.windows import MAX_WINDOW

x, y = col("x"), col("y")
CLOSED = ("left", "right", "none")
PANEL = generate_ragged_panel()
FRAME = pl.DataFrame(PANEL).with_columns(
    pl.when(pl.col(name).is_finite()).then(name) for name in "xyz"
)


@pytest.mark.parametrize(
    "build",
    [
        lambda lib, x, y: (1 + x - 2) * y / 3 + (2 - x) * (4 / (y + 9)) + np.float64(2) * -x,
        lambda lib, x, y: y // 0.25 + y % 0.25 + abs(x) ** y.abs() + 2**x + x.pow(2),
        lambda lib, x, y: ((x > y) | (x <= 0)) & ~(y >= 1) & (x != 0.5) | (x == 1) | (x < -1),
        lambda lib, x, y: (x + 9).log(2) + (y + 9).log1p() + x.exp().sqrt() + x.sign() * y.floor(),
        lambda lib, x, y: x.tanh() + x.sin() * y.cos() + x.clip(0) + x.clip(upper_bound=y),
        lambda lib, x, y: x.fill_null(y).fill_null(3) * x.is_not_null() + y.is_null(),
        lambda lib, x, y: lib.when(x > 1).then(y).when(x > 0).then(2).otherwise(x),
        lambda lib, x, y: lib.when(x > 0).then(y) + lib.lit(1),
        lambda lib, x, y: lib.when(x > 0, y > 0).then(1).when(x < 0, y < 0).then(-1),
        lambda lib, x, y: 5 // (y + 9) + 5 % (y + 9) + (True & (x > 0)) + (False | (y > 0)),
        lambda lib, x, y: y.ceil() + (5 * x).round() + y.round(2),
        lambda lib, x, y: x.is_between(0, y) * 2.0 + x.is_in([0.5, 1.0, -0.1]),
        lambda lib, x, y: sum(x.is_between(0, 1, c) * k for k, c in enumerate(CLOSED, 1)),
        lambda lib, x, y: lib.min_horizontal(x, y, 1) + lib.max_horizontal([x, y, "z"]),
        lambda lib, x, y: lib.mean_horizontal(x, y, "z") + lib.sum_horizontal(x, y, 1),
    ],
)
def test_row_expressions_match_polars(build):
    expected = FRAME.select(build(pl, pl.col("x"), pl.col("y")).cast(pl.Float64)).to_numpy()
    assert_allclose(
        compute_batch(FeatureSet({"f": build(walkfold_features, x, y)}, **KEYS), PANEL), expected
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x.shift() + x.diff(2) + x.shift(0),
        lambda x: x.rolling_sum(3) + x.rolling_mean(4, min_samples=2) + x.rolling_median(5),
        lambda x: x.rolling_std(4, ddof=0) + x.rolling_var(3) + x.rolling_rank(4),
        lambda x: x.rolling_min(3) * x.rolling_max(2) + x.rolling_skew(5) + x.rolling_kurtosis(6),
        lambda x: x.cum_sum() + x.cum_min() * x.cum_max() + x.cum_count() + x.cum_prod(),
        lambda x: x.forward_fill() + x.forward_fill(1) + x.ewm_var(com=1, min_samples=2),
        lambda x: x.ewm_mean(span=3) + x.ewm_mean(half_life=2, adjust=False) + x.pct_change(2),
        lambda x: x.ewm_std(com=2) + x.ewm_std(alpha=0.3, adjust=False, bias=True),
    ],
)
def test_series_methods_match_polars(build):
    expected = FRAME.select(build(pl.col("y")).over("asset")).to_numpy()
    assert_allclose(compute_batch(FeatureSet({"f": build(y)}, **KEYS), PANEL), expected)


@pytest.mark.parametrize(
    ("expression", "polars_expression"),
    [
        (x.cs_zscore(), (pl.col("x") - pl.mean("x")) / pl.std("x")),
        (x.cs_count() * x.cs_sum() + x.cs_min(), pl.count("x") * pl.sum("x") + pl.min("x")),
        (x.cs_value(3), pl.col("x").filter(pl.col("asset") == 3).first()),
        (
            x.cs_demean(by_asset({3: 1, 2: np.nan})),
            pl.col("x") - pl.col("x").filter(asset=3).first(),
        ),
    ],
)
def test_cross_sections_match_polars_over_time(expression, polars_expression):
    expected = FRAME.select(polars_expression.over("t")).to_numpy()
    assert_allclose(
        compute_batch(FeatureSet({"f": expression}, **KEYS), PANEL), expected, atol=1e-12
    )


@pytest.mark.parametrize("name", [name for name in OPERATORS if name.startswith("rolling_")])
def test_each_rolling_operator_has_its_method(name):
    leading = [0.5] if name == "rolling_quantile" else [y] * (OPERATORS[name].arity - 1)
    expression = getattr(x, name)(*leading, "5m")
    assert expression.operator is OPERATORS[name]
    assert repr(expression).startswith(f"col('x').{name}(")


def test_restart_on_applies_to_nested_windows():
    nested = (y.diff().cs_rank().rolling_mean(3) - y.cum_mean()).restart_on("day").cs_max()
    assert_allclose(
        compute_batch(FeatureSet({"f": nested}, **KEYS), PANEL)[:, 0],
        compute_reference(nested, PANEL),
    )
    assert repr(nested).count(".restart_on(col('day'))") == 3


def test_restart_on_applies_to_windows_in_group_keys():
    def build(change):
        return y.cs_rank(by=change.sign()).cum_sum()

    scoped = build(x.diff()).restart_on("day")
    assert repr(scoped.inputs[0]) == repr(build(x.diff().restart_on("day")).inputs[0])
    assert x.shift().over(["a", "b"]).digest == x.shift().over("a", "b").digest


def test_shared_subexpressions_and_when_chains_are_visited_once(monkeypatch):
    shared, visits = sum(x.shift(rows) for rows in range(200)), []
    monkeypatch.setattr(Expr, "__init__", record_calls(Expr.__init__, visits))
    monkeypatch.setattr(expr, "_render_call", record_calls(expr._render_call, visits))
    chain = when(x == 0).then(0)
    for index in range(200):
        feature = (shared * index).restart_on("day")
        assert (feature.warmup.rows, repr(feature)[:2]) == (199, "((")
        chain = chain.when(x == index).then(index)
    assert chain.depth == 203
    assert len(visits) < 25 * 200


def record_calls(function, calls):
    return lambda *arguments: calls.append(1) or function(*arguments)


def test_a_pandas_duration_keeps_its_nanoseconds():
    assert x.shift(pd.Timedelta("1500ns")).digest == x.shift("1500ns").digest


@pytest.mark.parametrize(
    "text",
    [
        "(col('x').rolling_mean(15) / col('x')) - 1",
        "col('x').pct_change(Steps(2)).rolling_std('4h', min_samples=5).over(col('hour'))",
        "when(col('x') < 0.5).then(col('y').cs_rank(by=[col('sector')])).otherwise(None)",
        "col('x').ewm_mean(alpha=0.1).ewm_mean(half_life='1h').forward_fill().forward_fill(3)",
        "col('x').rolling_quantile(0.8, 20).cs_mean(by_asset({1: 2.0}))",
        "max_horizontal(col('x').rolling_corr(col('y'), 9), calendar(part='hour'))",
        "(lit(1).cum_sum() > 3) | ((col('sector') == 'oil') & ((lit(-1) ** col('x')) >= 0))",
        "table_col('news', 'v', by=['site']) - table_col('news', 'v', by=[], max_age='1h')",
        "table_col('news', 'v') * table_col('news', 'v', by={'t': time_value() - 60})",
    ],
)
def test_repr_round_trips(text):
    names = {name: getattr(walkfold_features, name) for name in walkfold_features.__all__}
    assert repr(eval(text, names)) == text


def test_warmup_is_the_longest_path_per_window_type():
    expression = x.diff(3).rolling_mean(5) + y.shift(2).ewm_mean(span=3, min_samples=2)
    assert (
        expression.warmup.rows
        == np.isnan(compute_series(x.diff(3).rolling_mean(5), range(20))).sum()
    )
    assert expression.shift(Steps(4)).rolling_max("1h").warmup == (7, 4, timedelta(hours=1))


def test_equal_nodes_share_one_call():
    features = FeatureSet(
        {"a": x.rolling_sum("60m") + 1, "b": x.rolling_sum(timedelta(hours=1))}, **KEYS
    )
    assert [call.operator.name for call in features.plan.calls].count("rolling_sum") == 1


def test_sets_combine_by_name_and_columns_can_be_replaced():
    @feature_set("test_language_pair")
    def build_pair(price="Close"):
        return {"double": 2 * col(price), "id": col("asset")}

    features = FeatureSet(["test_language_pair", {"y": y}], **KEYS)
    assert (features.names, features.columns) == (["double", "id", "y"], ["Close", "y"])
    replaced = features.substitute({"Close": x + y})
    assert replaced.columns == ["x", "y"]
    assert replaced.stream().update({"t": [0], "asset": [5], "x": [1], "y": [2]}).tolist() == [
        [6, 5, 2]
    ]


def test_the_deepest_and_most_shared_expressions_work():
    deep = functools.reduce(lambda total, _: total + 1, range(MAX_DEPTH - 1), x)
    doubled = functools.reduce(lambda total, _: total + total, range(100), x)
    features = FeatureSet.from_dict(FeatureSet({"deep": deep, "doubled": doubled}, "t").to_dict())
    assert features.stream().update({"t": [0], "x": [1]}).tolist() == [[MAX_DEPTH, 2.0**100]]
    assert len(repr(features)) < 3000
    with pytest.raises(WalkfoldError, match="nests at most 5,000"):
        deep + 1


def test_max_window_allocates_lazily():
    stream = FeatureSet({"sum": x.rolling_sum(MAX_WINDOW, min_samples=1)}, **KEYS).stream(PANEL)
    assert sum(memory.words.nbytes for memory in stream._state.operator_states.values()) < 10**6


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: x.rolling_mean(0), "cannot be empty: got 0"),
        (lambda: x.rolling_mean("0s"), "cannot be empty"),
        (lambda: x.rolling_mean(Steps(MAX_WINDOW + 1)), "at most 10,000,000"),
        (lambda: x.rolling_mean("40000d"), "at most 100 years"),
        (lambda: x.rolling_mean(2.5), "whole number of rows"),
        (lambda: x.rolling_mean(np.timedelta64(5, "ns")), "whole number of rows"),
        (lambda: x.ewm_mean(half_life=np.timedelta64(5, "ns")), "half_life is a number"),
        (lambda: x + np.timedelta64(5, "s"), "not of a timedelta64"),
        (lambda: x.is_in("abc"), "in a list"),
        (lambda: x.is_between(0, 1, "neither"), "Choose from: both"),
        (lambda: rsi(x, 0), "rows is a whole number of at least 1"),
        (lambda: x.rolling_mean("1mo"), "Write it like '90s'"),
        (lambda: x.shift(-1), "cannot look ahead"),
        (lambda: x.diff(Steps(-1)), "cannot look ahead"),
        (lambda: x.shift("-1h"), "cannot look ahead"),
        (lambda: x.pct_change(timedelta(hours=-1)), "cannot look ahead"),
        (lambda: x.rolling_mean(3, min_samples=4), "from 1 to 3, not 4"),
        (lambda: x.rolling_quantile(80, 5), "from 0 to 1, not 80"),
        (lambda: x.ewm_mean(), "exactly one of"),
        (lambda: x.ewm_std(alpha=2), "alpha is a number"),
        (lambda: x.cs_mean().over("sector"), r"use cs_\*"),
        (lambda: x + "y", r"Write col\('y'\)"),
        (lambda: x > 0 and y > 0, "Use & and |"),
        (lambda: lit([1]), "not of a list"),
        (lambda: max_horizontal([]), "at least one"),
        (lambda: calendar("week_day"), "Did you mean 'weekday'"),
        (lambda: by_asset({1.5: 1}), "integer or a string"),
        (lambda: FeatureSet(["notebook", {"sma15": x}], "t"), "Two features are named 'sma15'"),
        (lambda: FeatureSet("notbook", "t"), "Did you mean 'notebook'"),
        (lambda: FeatureSet({}, "t"), "at least one feature"),
        (lambda: FeatureSet([x], "t"), "Give each expression a name"),
        (lambda: FeatureSet({"f": pl.col("x")}, "t"), "walkfold's col"),
        (lambda: FeatureSet({"f": x.shift("1ms")}, "t", time_unit="s"), "whole number of time"),
    ],
)
def test_invalid_arguments_raise(action, message):
    with pytest.raises(WalkfoldError, match=message):
        action()


def test_every_public_method_is_documented():
    methods = [getattr(Expr, name) for name in dir(Expr) if not name.startswith("_")]
    assert [each for each in methods if not each.__doc__] == []
