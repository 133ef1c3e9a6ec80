"""Random expressions on random panels match the reference, and every execution mode agrees.

Each case is determined by its seed. WALKFOLD_RANDOM_ROUNDS=100 runs a hundred times as many.
"""

import os
from itertools import pairwise

import numpy as np
import pytest

from support.ragged import KEYS, assert_same_bits, compute_batch, find_step_starts, select_rows
from support.random_expressions import ExpressionGenerator
from support.random_panels import (
    choose_one,
    generate_frame,
    generate_panel,
    generate_row_order,
    generate_side_table,
)
from support.references import REFERENCE_NAMES, evaluate_node
from walkfold_features import OPERATORS, Expr, FeatureSet, Stream, operator
from walkfold_features.expr.node import walk_graph

ROUNDS = int(os.environ.get("WALKFOLD_RANDOM_ROUNDS", "1"))
SMALL_SHAPES = [(30, 4), (40, 2), (8, 12), (150, 1), (2, 250), (20, 5)]
LARGE_SHAPES = [(60_000, 1), (20_000, 5), (7_000, 14), (400, 250), (16, 6_000)]
"""(step count, asset count). The large shapes span many blocks and use several threads."""


@operator(state=2, outputs=2, examples=[{"window": 2}])
def decay_pair(state, x, y, *, gap, window=1):
    """An example of a user-defined operator."""
    if gap > window or np.isnan(x + y):
        state[:] = 0
    else:
        state[0], state[1] = state[1] / 2 + x, state[0] / 2 - y
    return state


BUILT_IN = [each for _, each in OPERATORS.items() if type(each).__name__ != "CustomOperator"]


class Case:
    def __init__(self, seed, shapes, get_max_window):
        self.rng = rng = np.random.default_rng([seed, len(shapes)])
        steps, assets = shapes[seed % len(shapes)]
        self.panel = generate_panel(rng, steps, assets)
        self.tables = {"late": generate_side_table(rng, self.panel)}
        ids = sorted(set(self.panel["asset"].tolist()))
        generator = ExpressionGenerator(
            rng, [*BUILT_IN, decay_pair.operator.captured], ids, get_max_window(steps)
        )
        self.roots = [
            generator.generate_expression(rng.integers(1, 5))
            for _ in range(choose_one(rng, 1, 3, 6, 11))
        ]
        self.features = build_features(self.roots)

    def stream_chunks(self, count, after_update=lambda stream: stream):
        """Return a stream's float64 output, passing each update in a random frame type."""
        rng, panel, table = self.rng, self.panel, self.tables["late"]
        cuts = np.unique([0, *rng.choice(find_step_starts(panel), count), len(panel["t"])])
        stream = self.features.stream(dtype=np.float64)
        result = np.empty((cuts[-1], len(self.roots)))
        is_delivered = np.zeros(len(table["t"]), bool)
        for start, stop in pairwise(cuts):
            rows = start + generate_row_order(rng, select_rows(panel, slice(start, stop)))
            is_due = ~is_delivered & (
                table["known_at"] <= panel["t"][stop - 1] + choose_one(rng, 0, 500)
            )
            new_rows = self.convert_tables({"late": select_rows(table, is_due)})
            result[rows] = stream.update(generate_frame(rng, select_rows(panel, rows)), new_rows)
            stream, is_delivered = after_update(stream), is_delivered | is_due
        return result

    def stream_ticks(self, steps):
        stream = self.features.stream(tables=self.tables, dtype=np.float64)
        cuts = [*find_step_starts(self.panel)[::steps], None]
        return np.vstack(
            [stream.update(select_rows(self.panel, slice(*c))) for c in pairwise(cuts)]
        )

    def transform_frame(self):
        order = generate_row_order(self.rng, self.panel)
        frame = generate_frame(self.rng, select_rows(self.panel, order))
        table = self.features.transform(frame, self.convert_tables(self.tables))
        return np.column_stack([table[name] for name in self.features.names])[np.argsort(order)]

    def convert_tables(self, tables):
        return {name: generate_frame(self.rng, tables[name]) for name in self.features.tables}


def build_features(expressions):
    named = {str(index): each for index, each in enumerate(expressions)}
    return FeatureSet(named, **KEYS, time_zone="UTC")  # Random frames have random zones.


def to_float32(values):
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    return np.where(np.isinf(rounded), np.float32(np.nan), rounded)


def compute_max_magnitude(node, column, values, case):
    family = node.operator.name.partition("_")[0].replace("ewm", "cum")
    arguments = {"window": node.arguments.get("window", 1), "min_samples": 1}
    largest = Expr(OPERATORS[f"{family}_max"], (), arguments, node.by, node.restart)
    return evaluate_node(largest, [abs(column)], values, case.panel)


def iter_error_bounds(node, inputs, values, case, exact):
    """Yield bounds on the effect of input rounding errors. Satisfying any one suffices."""
    name = node.operator.name
    if node.operator.scope == "row" or any(word in name for word in ("rank", "_min", "_max")):
        return
    # These can cancel exactly or skip a large value, so perturbation may underestimate the error.
    if name in ("rolling_skew", "rolling_rsquare"):
        yield 1e-13
    if name.endswith(("weighted_mean", "slope", "residual", "ewm_mean")):
        yield 1e-14 * compute_max_magnitude(node, inputs[0], values, case)
    if name == "ewm_cov":
        yield 1e-14 * np.prod(
            [compute_max_magnitude(node, each, values, case) for each in inputs], 0
        )
    for _ in range(6):
        perturbed = [each * case.rng.normal(1, 1e-13, len(exact)) for each in inputs]
        yield abs(evaluate_node(node, perturbed, values, case.panel) - exact)


def assert_matches_reference(node, values, case):
    inputs = [values[each.digest] for each in node.inputs]
    actual, exact = (
        values[node.digest],
        evaluate_node(node, inputs, values, case.panel, case.tables),
    )
    is_wrong = ~np.isclose(actual, exact, rtol=1e-9, atol=0, equal_nan=True)
    bounds = iter_error_bounds(node, inputs, values, case, exact)
    while is_wrong.any() and (bound := next(bounds, None)) is not None:
        is_wrong &= ~(abs(actual - exact) <= bound)
    rows = np.flatnonzero(is_wrong)[:5]
    assert not is_wrong.any(), f"{node!r} at rows {rows} is {actual[rows]}, not {exact[rows]}"


@pytest.mark.parametrize("seed", range(12 * ROUNDS))
def test_every_node_matches_the_reference(seed):
    """Use the engine's values as each node's inputs, so that rounding cannot break ties."""
    case = Case(seed, SMALL_SHAPES, lambda steps: steps)
    parts = [n for n in walk_graph(case.roots) if n.operator.count_outputs(n.arguments) == 1]
    computed = compute_batch(build_features(parts), case.panel, case.tables)
    values = {node.digest: column for node, column in zip(parts, computed.T, strict=True)}
    for node in parts:
        if node.operator.name in {*REFERENCE_NAMES, "table_col"}:
            assert_matches_reference(node, values, case)
    roots = np.column_stack([values[root.digest] for root in case.roots])
    assert_same_bits(compute_batch(case.features, case.panel, case.tables), roots)


@pytest.mark.parametrize("seed", range(12 * ROUNDS))
def test_batch_ticks_chunks_and_saved_streams_are_bitwise_equal(seed, tmp_path):
    def reload_stream(stream):
        stream.save(tmp_path / "stream")
        return Stream.load(tmp_path / "stream")

    case = Case(seed, SMALL_SHAPES, lambda steps: steps)
    expected = case.stream_ticks(steps=1)
    assert_same_bits(case.stream_chunks(4, Stream.copy), expected)
    assert_same_bits(case.stream_chunks(1, reload_stream), expected)
    assert_same_bits(case.transform_frame(), to_float32(expected))
    alone = [compute_batch(build_features([root]), case.panel, case.tables) for root in case.roots]
    assert_same_bits(np.hstack(alone), expected)


@pytest.mark.parametrize("seed", range(5 * ROUNDS))
def test_large_batches_are_bitwise_equal_to_small_updates(seed):
    case = Case(seed, LARGE_SHAPES, lambda steps: min(4 * steps, 5000))
    expected = case.stream_ticks(steps=max(1, 700 // LARGE_SHAPES[seed % len(LARGE_SHAPES)][1]))
    assert_same_bits(case.transform_frame(), to_float32(expected))
    assert_same_bits(
        case.stream_chunks(1, choose_one(case.rng, Stream.copy, lambda each: each)), expected
    )
