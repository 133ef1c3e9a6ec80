"""Invariants of every registered operator, for each window type and partitioning."""

import json

import numpy as np
import pytest

from support.ragged import (
    KEYS,
    assert_same_bits,
    compute_batch,
    compute_in_chunks,
    find_step_starts,
    generate_ragged_panel,
    select_rows,
)
from support.references import REFERENCE_NAMES, compute_reference
from walkfold_features import OPERATORS, Expr, FeatureSet, Steps, Stream, col, operator
from walkfold_features.engine.abi import DONE, as_floats, get_call, get_operand
from walkfold_features.ops import Operator
from walkfold_features.ops.pointwise import OUTPUT


@operator(state=2, outputs=2, examples=[{"decay": 0.9}])
def track_extremes(state, x, *, decay=0.5):
    """An example of a user-defined operator."""
    if not np.isnan(x):
        state[0], state[1] = min(decay * state[0], x), max(decay * state[1], x)
    return state[0], state[1]


BUILT_IN = [n for n, each in OPERATORS.items() if type(each).__name__ != "CustomOperator"]
CHECKED_ELSEWHERE = {"reservoir": "is compared with reservoirpy, along with its model"}
PANEL = generate_ragged_panel()
STARTS = find_step_starts(PANEL)


def iter_example_nodes(tested):
    """Yield the operator's examples with each window type and each partitioning."""
    inputs = [col(name) for name in "xyz"[: tested.arity]]
    for example in tested.examples:
        count = example.get("window")
        windows = (
            [{"window": each} for each in (count, Steps(count), f"{count}m")] if count else [{}]
        )
        for window in windows:
            node = Expr(tested, inputs, {**example, **window})
            yield node
            if tested.scope == "series":
                yield from (node.over("slot"), node.restart_on("day"))
                yield node.over("slot", "sector").restart_on("day")
            elif tested.scope == "section":
                yield Expr(tested, inputs, example, by=[col("sector")])
                yield Expr(tested, inputs, example, by=[col("sector"), col("x") > 0])


def build_features(tested):
    outputs = [
        Expr(OUTPUT, [node], {"index": index})
        for node in iter_example_nodes(getattr(tested, "captured", tested))
        for index in range(tested.count_outputs(node.arguments))
    ]
    return FeatureSet({repr(each): each for each in outputs}, **KEYS)


def check_chunking_invariance(features):
    for cuts in (STARTS, STARTS[[1, 2, 17, 40]]):
        assert_same_bits(compute_in_chunks(features, PANEL, cuts), compute_batch(features, PANEL))


def check_no_lookahead(features):
    is_early = np.arange(len(PANEL["t"])) < STARTS[31]
    altered = PANEL | {name: np.where(is_early, PANEL[name], 7.0) for name in "xyz"}
    expected = compute_batch(features, PANEL)[is_early]
    assert_same_bits(compute_batch(features, altered)[is_early], expected)
    assert_same_bits(compute_batch(features, select_rows(PANEL, is_early)), expected)


def check_row_order_invariance(features):
    shuffled = np.random.default_rng(1).permutation(len(PANEL["t"]))
    within_steps = shuffled[np.argsort(PANEL["t"][shuffled], kind="stable")]
    for order in (within_steps, shuffled):
        assert_same_bits(
            compute_batch(features, select_rows(PANEL, order)),
            compute_batch(features, PANEL)[order],
        )


def check_serialization_round_trip(features):
    reopened = FeatureSet.from_dict(json.loads(json.dumps(features.to_dict(), allow_nan=False)))

    def restore_stream(stream):
        return Stream.from_stored(reopened, stream.to_stored())

    assert_same_bits(
        compute_in_chunks(features, PANEL, STARTS[::7], restore_stream),
        compute_batch(features, PANEL),
    )


def check_bounded_state(features):
    """Only windows store rows, and the example windows are short."""
    long = generate_ragged_panel(steps=2000)
    stream = features.stream(long)
    assert len(stream.to_stored()["state"]["floats"]) < 200 * len(features.names)


CHECKS = [
    check_chunking_invariance,
    check_no_lookahead,
    check_row_order_invariance,
    check_serialization_round_trip,
    check_bounded_state,
]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", [*BUILT_IN, "track_extremes"])
def test_operator_satisfies_invariant(name, check):
    check(build_features(OPERATORS[name]))


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - CHECKED_ELSEWHERE.keys()))
def test_values_match_an_independent_reference(name):
    assert name in REFERENCE_NAMES, "a new operator needs a reference"
    expressions = {repr(each): each for each in iter_example_nodes(OPERATORS[name])}
    computed = compute_batch(FeatureSet(expressions, **KEYS), PANEL)
    assert np.isfinite(computed).any() or name == "missing"
    for (text, expression), actual in zip(expressions.items(), computed.T, strict=True):
        expected = compute_reference(expression, PANEL)
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11, err_msg=text)


def read_next_row(address, row_count):
    call = get_call(address)
    for row in range(row_count):
        as_floats(get_operand(call, 0))[row] = as_floats(get_operand(call, 1))[
            min(row + 1, row_count - 1)
        ]
    return DONE


@pytest.mark.parametrize("check", CHECKS[:2])
def test_checks_detect_lookahead(check):
    with pytest.raises(AssertionError):
        check(build_features(Operator("read_next_row", read_next_row)))
