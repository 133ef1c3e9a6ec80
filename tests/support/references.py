"""Naive reference implementations of the operators, independent of the engine.

Each row is computed from its entire window, and moments take two passes instead of running sums.
"""

from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl

from walkfold_features import Steps
from walkfold_features.frames.columns import hash_categories
from walkfold_features.windows import to_nanoseconds

nan = np.nan


def propagate_nan(values, *inputs):
    return np.where(np.isnan(inputs).any(axis=0), nan, values)


def to_nullable_bool(x):
    return pd.Series(x != 0, dtype="boolean").mask(np.isnan(x))


def compute_category_ids(x):
    """Build the float32 bit pattern of each large id directly."""
    bits = np.nan_to_num(x % 536_870_909).astype(np.int32) + ((127 + 25) << 23)
    is_hashed = (abs(x) > 2**24) & (x.astype(np.float32) != x)
    return np.where(is_hashed, bits.view(np.float32), x.astype(np.float32))


ROW = {
    "categorical": compute_category_ids,
    "lookup": lambda x, keys, table: table[pd.Index(keys).get_indexer(x)],
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "mod": lambda x, y: pl.Series(x) % pl.Series(y),
    "pow": lambda x, y: propagate_nan(x**y, x, y),
    "lt": lambda x, y: propagate_nan(x < y, x, y),
    "le": lambda x, y: propagate_nan(x <= y, x, y),
    "eq": lambda x, y: propagate_nan(x == y, x, y),
    "ne": lambda x, y: propagate_nan(x != y, x, y),
    "and": lambda x, y: (to_nullable_bool(x) & to_nullable_bool(y)).to_numpy(float, na_value=nan),
    "or": lambda x, y: (to_nullable_bool(x) | to_nullable_bool(y)).to_numpy(float, na_value=nan),
    "when": lambda x, y, z: np.where(np.nan_to_num(x) != 0, y, z),
    "is_null": np.isnan,
    "fill_null": lambda x, y: pd.Series(x).fillna(pd.Series(y)),
    "clip": lambda x, low, high: np.select([x < low, x > high], [low, high], x),
    "min_horizontal": np.fmin,
    "max_horizontal": np.fmax,
    "sum_horizontal": lambda x, y: pd.DataFrame({"x": x, "y": y}).sum(axis=1, min_count=1),
    "lit": lambda value: value,
    "missing": lambda: nan,
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "sqrt", "log", "log1p")},
    **{name: getattr(np, name) for name in ("exp", "tanh", "sin", "cos")},
}


def center_values(x, weights=None):
    shifted = x - x[-1]  # Avoids cancellation when the variance is small and the mean large.
    return shifted - (shifted.mean() if weights is None else weights @ shifted)


def compute_cov(x, y, ddof=0):
    return center_values(x) @ center_values(y) / (len(x) - ddof) if len(x) > ddof else nan


def compute_corr(x, y):
    return compute_cov(x, y) / np.sqrt(compute_cov(x, x) * compute_cov(y, y))


def compute_slope(x, y):
    return compute_cov(x, y) / compute_cov(y, y)


def compute_skew(x, bias, **_):
    n, biased = len(x), np.mean(center_values(x) ** 3) / compute_cov(x, x) ** 1.5
    return biased if bias else biased * np.sqrt(n * (n - 1)) / (n - 2)


def compute_kurtosis(x, bias, **_):
    n, ratio = len(x), np.mean(center_values(x) ** 4) / compute_cov(x, x) ** 2
    return ratio - 3 if bias else ((n * n - 1) * ratio - 3 * (n - 1) ** 2) / ((n - 2) * (n - 3))


def compute_rank(x, now):
    return (x < now).sum() + ((x == now).sum() + 1) / 2 + 0 * now


# Given a window's valid values, their `age` and the current value `now`.
ROLLING = {
    "sum": lambda x, **_: x.sum(),
    "mean": lambda x, **_: x.mean(),
    "var": lambda x, ddof, **_: compute_cov(x, x, ddof),
    "std": lambda x, ddof, **_: compute_cov(x, x, ddof) ** 0.5,
    "zscore": lambda x, now, ddof, **_: (now - x.mean()) / compute_cov(x, x, ddof) ** 0.5,
    "weighted_mean": lambda x, y, **_: x @ y / y.sum(),
    "linear_mean": lambda x, age, span, **_: np.average(x, weights=span - age),
    "skew": compute_skew,
    "kurtosis": compute_kurtosis,
    "min": lambda x, **_: x.min(),
    "max": lambda x, **_: x.max(),
    "arg_min": lambda x, age, **_: age[x.argmin()],
    "arg_max": lambda x, age, **_: age[x.argmax()],
    "quantile": lambda x, quantile, **_: np.quantile(x, quantile),
    "rank": lambda x, now, **_: compute_rank(x, now),
    "cov": lambda x, y, ddof, **_: compute_cov(x, y, ddof),
    "corr": lambda x, y, **_: compute_corr(x, y),
    "beta": lambda x, y, **_: compute_slope(x, y),
    "slope": lambda x, age, **_: compute_slope(x, -age),
    "rsquare": lambda x, age, **_: compute_corr(x, age) ** 2,
    "residual": lambda x, age, now, **_: now - x.mean() - compute_slope(x, -age) * age.mean(),
}


def get_lagged(x, age, span):
    return next(iter(x[age == span]), nan)


def compute_ewm(x, y, now, age, span, row_ages, decay, adjust, min_samples, bias=None, **_):
    """Without `adjust`, a value enters with the weight that the past lost since the last row."""
    if len(x) < min_samples or age[-1] > 0:
        return nan
    weights = decay ** (age / span)
    if not adjust:
        weights = np.ones(1)
        for before, then in pairwise(age):
            gap = row_ages[row_ages > then].min() - then
            weights = np.append(
                weights * decay ** ((before - then) / span), 1 - decay ** (gap / span)
            )
            weights /= weights.sum()
    fractions = weights / weights.sum()
    if bias is None:
        return fractions @ x
    biased = fractions @ (center_values(x, fractions) * center_values(y, fractions))
    return biased if bias else biased / (1 - fractions @ fractions)


def build_cumulative(reduce):
    return lambda x, now, **_: nan if np.isnan(now) else reduce(x)


# Given all of a series' valid values so far, and the `row_ages` of all its rows.
RUNNING = {
    "shift": lambda x, age, span, **_: get_lagged(x, age, span),
    "diff": lambda x, age, span, now, **_: now - get_lagged(x, age, span),
    "pct_change": lambda x, age, span, now, **_: now / get_lagged(x, age, span) - 1,
    "ewm_mean": lambda x, **rest: compute_ewm(x, x, **rest),
    "ewm_cov": compute_ewm,
    "cum_count": lambda x, **_: len(x),
    **{
        f"cum_{name}": build_cumulative(getattr(np, name)) for name in ("sum", "prod", "min", "max")
    },
    "forward_fill": lambda x, age, span, is_limited, **_: (
        x[-1] if len(x) and (age[-1] <= span or not is_limited) else nan
    ),
    "time_since_last_row": lambda x, row_ages, span, **_: np.append(nan, row_ages)[-2] / span,
}

# Given a cross-section's valid values.
SECTION = {
    **{
        f"cs_{name}": ROLLING[name]
        for name in ("sum", "mean", "weighted_mean", "std", "min", "max")
    },
    "cs_rank": lambda x, now, **_: compute_rank(x, now) / len(x),
}


def compute_calendar(panel, part):
    timestamps = pd.to_datetime(panel["t"], unit="s")
    irregular = {
        "weekday": timestamps.day_of_week + 1,
        "ordinal_day": timestamps.day_of_year,
        "second_of_day": (timestamps - timestamps.normalize()).total_seconds(),
    }
    return irregular[part] if part in irregular else getattr(timestamps, part)


def compute_step_numbers(panel):
    return np.unique(panel["t"], return_inverse=True)[1]


def iter_asof_values(panel, stored, *labels, column, by, max_age=np.inf, table):
    rows = stored[table]
    key_pairs = [(rows["asset"], panel["asset"])]
    if by is not None:
        key_pairs = [
            (hash_categories(rows[name]), each) for name, each in zip(by, labels, strict=True)
        ]
    for row, now in enumerate(panel["t"]):
        age = now - rows["known_at"]
        matches = [
            age >= 0,
            age <= max_age,
            *(table_key == panel_key[row] for table_key, panel_key in key_pairs),
        ]
        selected = np.flatnonzero(np.all(matches, axis=0))
        ranked = sorted(
            selected, key=lambda index: (rows["known_at"][index], rows["t"][index], index)
        )
        yield rows[column][ranked[-1]] if ranked else nan


SOURCES = {
    "col": lambda panel, name: panel[name],
    "label": lambda panel, name: hash_categories(panel[name]),
    "step_number": compute_step_numbers,
    "time_value": lambda panel: panel["t"],
    "calendar": compute_calendar,
    "by_asset": lambda panel, values: pd.Series(panel["asset"]).map(dict(values)),
}
REFERENCE_NAMES = {*ROW, *RUNNING, *SECTION, *SOURCES, *(f"rolling_{name}" for name in ROLLING)}


def compute_reference(node, panel, tables=None):
    """Evaluate an expression on a time-sorted panel whose time unit is seconds."""
    children = {child.digest: compute_reference(child, panel, tables) for child in node.children}
    return evaluate_node(
        node, [children[each.digest] for each in node.inputs], children, panel, tables
    )


def evaluate_node(node, inputs, labels, panel, tables=None):
    """Evaluate one node from its `inputs`, and from its keys in `labels` by digest."""
    name = node.operator.name
    with np.errstate(all="ignore"):
        if name == "table_col":
            values = list(iter_asof_values(panel, tables, *inputs, **node.arguments))
        elif name in SOURCES:
            values = SOURCES[name](panel, **node.arguments)
        elif name in ROW:
            values = ROW[name](*inputs, **node.arguments)
        else:
            values = _evaluate_groups(node, inputs, labels, panel)
    values = np.broadcast_to(np.asarray(values, float), len(panel["t"]))
    return np.where(np.isfinite(values), values, nan)


def _evaluate_groups(node, inputs, labels, panel):
    is_section = node.operator.scope == "section"
    keys = [panel["t" if is_section else "asset"], *(labels[key.digest] for key in node.by)]
    for label in node.restart:
        categories = pd.Series(labels[label.digest]).fillna(np.inf)
        changes = categories != categories.groupby(keys, dropna=False).shift()
        keys.append(changes.groupby(keys, dropna=False).cumsum().to_numpy())
    result = np.empty(len(panel["t"]))
    groups = pd.Series(result).groupby(keys, dropna=False).ngroup().to_numpy()
    for rows in (np.flatnonzero(groups == group) for group in np.unique(groups)):
        columns = [each[rows] for each in inputs] or [np.zeros(len(rows))]
        compute = _iter_section_values if is_section else _iter_series_values
        result[rows] = list(compute(node, columns, *_get_clock(node, panel, rows)))
    return result


def _get_clock(node, panel, rows):
    window = node.arguments.get("window", 1)
    if isinstance(window, str):
        return panel["t"][rows], to_nanoseconds(window) // 10**9
    if isinstance(window, Steps):
        return compute_step_numbers(panel)[rows], window.count
    return np.arange(len(rows)), window


def _iter_section_values(node, columns, clock, span):
    is_valid = ~np.isnan(columns).any(axis=0)
    valid = [each[is_valid] for each in columns]
    for now in columns[0]:
        yield (
            SECTION[node.operator.name](*valid, now=now, **node.arguments)
            if is_valid.any()
            else nan
        )


def _iter_series_values(node, columns, clock, span):
    name, is_valid = node.operator.name, ~np.isnan(columns).any(axis=0)
    for row, now in enumerate(columns[0]):
        age = clock[row] - clock
        selected = is_valid & (age >= 0) & (name in RUNNING or age < span)
        arguments = {"age": age[selected], "row_ages": age[: row + 1], "now": now, "span": span}
        compute = RUNNING.get(name) or ROLLING[name.removeprefix("rolling_")]
        if name in RUNNING or selected.sum() >= node.arguments["min_samples"]:
            yield compute(*(each[selected] for each in columns), **arguments, **node.arguments)
        else:
            yield nan
