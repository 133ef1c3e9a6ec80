"""LLVM implementations of the intrinsics that `abi` declares."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from walkfold_features.engine import abi

LANES = 8
WORD, LANE_INDEX_TYPE = ir.IntType(64), ir.IntType(32)
VECTOR_TYPE = ir.VectorType(ir.DoubleType(), LANES)


def emit_exchange_sorted(
    builder: Any, address: Any, count: Any, removed: Any, inserted: Any
) -> None:
    """Emit explicit vector code, since LLVM does not vectorize the scalar loop."""
    groups = builder.inttoptr(address, VECTOR_TYPE.as_pointer())
    removed, inserted = _broadcast_scalar(builder, removed), _broadcast_scalar(builder, inserted)
    previous = cgutils.alloca_once_value(builder, VECTOR_TYPE([-float("inf")] * LANES))
    with cgutils.for_range(builder, _count_groups(builder, count)) as loop:
        pointer = builder.gep(groups, [loop.index])
        current = builder.load(pointer, align=8)
        following = builder.load(builder.gep(pointer, [WORD(1)]), align=8)
        # Shift values >= `removed` down one lane, then values > `inserted` up one lane.
        is_kept = builder.fcmp_ordered("<", current, removed)
        compacted = builder.select(is_kept, current, _select_lanes(builder, current, following, 1))
        below = _select_lanes(builder, builder.load(previous), compacted, LANES - 1)
        shifted = builder.select(builder.fcmp_ordered(">", below, inserted), below, inserted)
        merged = builder.select(builder.fcmp_ordered("<", compacted, shifted), compacted, shifted)
        builder.store(merged, pointer, align=8)
        builder.store(compacted, previous)


def emit_count_below(builder: Any, address: Any, count: Any, x: Any, with_ties: Any) -> Any:
    groups, x = builder.inttoptr(address, VECTOR_TYPE.as_pointer()), _broadcast_scalar(builder, x)
    total = cgutils.alloca_once_value(builder, WORD(0))
    counts_ties = builder.icmp_signed("!=", with_ties, WORD(0))
    with cgutils.for_range(builder, _count_groups(builder, count)) as loop:
        current = builder.load(builder.gep(groups, [loop.index]), align=8)
        masks = (builder.fcmp_ordered(comparison, current, x) for comparison in ("<=", "<"))
        mask = builder.select(counts_ties, *masks)
        bits = builder.zext(builder.bitcast(mask, ir.IntType(LANES)), WORD)
        builder.store(builder.add(builder.load(total), builder.ctpop(bits)), total)
    return builder.load(total)


def install_intrinsics() -> None:
    _declare_cast(abi.as_floats, types.CPointer(types.float64))
    _declare_cast(abi.as_float32s, types.CPointer(types.float32))
    _declare_cast(abi.as_ints, types.CPointer(types.int64))
    _declare_cast(abi.get_block, from_dtype(abi.BLOCK))
    _declare_cast(abi.get_call, from_dtype(abi.CALL))
    three_integers = [types.Integer] * 3
    tuple_in_array = [types.UniTuple, types.CPointer, types.Integer, types.Integer]

    @_add_builtin(abi.run_kernel, lambda kernel, address, row_count: types.int64, *three_integers)
    def lower_run_kernel(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kernel = builder.inttoptr(arguments[0], ir.FunctionType(WORD, [WORD, WORD]).as_pointer())
        return builder.call(kernel, arguments[1:])

    @_add_builtin(abi.read_tuple, lambda template, pointer, first, step: template, *tuple_in_array)
    def lower_read_tuple(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = _get_field_pointers(builder, arguments, len(signature.return_type))
        return context.make_tuple(builder, signature.return_type, list(map(builder.load, fields)))

    @_add_builtin(abi.write_tuple, lambda values, pointer, first, step: types.none, *tuple_in_array)
    def lower_write_tuple(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = _get_field_pointers(builder, arguments, len(signature.args[0]))
        for index, field in enumerate(fields):
            builder.store(builder.extract_value(arguments[0], index), field)
        return context.get_dummy_value()

    @_add_builtin(abi.allocate_stack, lambda: types.CPointer(types.float64))
    def lower_allocate_stack(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, ir.DoubleType(), abi.STACK_WORDS)

    @_add_builtin(abi.move_words, lambda target, source, count: types.none, *three_integers)
    def lower_move_words(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, source = (builder.inttoptr(pointer, WORD.as_pointer()) for pointer in arguments[:2])
        cgutils.raw_memmove(builder, target, source, arguments[2], 8)
        return context.get_dummy_value()

    exchange_types = [types.Integer, types.Integer, types.Float, types.Float]

    @_add_builtin(
        abi.exchange_sorted, lambda address, count, removed, inserted: types.none, *exchange_types
    )
    def lower_exchange_sorted(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_exchange_sorted(builder, *arguments)
        return context.get_dummy_value()

    count_types = [types.Integer, types.Integer, types.Float, types.Integer]

    @_add_builtin(abi.count_below, lambda address, count, x, with_ties: types.int64, *count_types)
    def lower_count_below(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_count_below(builder, *arguments)


def _count_groups(builder: Any, count: Any) -> Any:
    """Return the number of vectors that hold `count + 1` values."""
    return builder.add(builder.udiv(count, WORD(LANES)), WORD(1))


def _broadcast_scalar(builder: Any, value: Any) -> Any:
    one = builder.insert_element(VECTOR_TYPE(ir.Undefined), value, LANE_INDEX_TYPE(0))
    return builder.shuffle_vector(one, one, ir.VectorType(LANE_INDEX_TYPE, LANES)([0] * LANES))


def _select_lanes(builder: Any, low: Any, high: Any, first: int) -> Any:
    """Return `LANES` lanes of the concatenation of `low` and `high`, starting at `first`."""
    indices = ir.VectorType(LANE_INDEX_TYPE, LANES)(list(range(first, first + LANES)))
    return builder.shuffle_vector(low, high, indices)


def _add_builtin(
    function: Callable[..., Any], typer: Callable[..., Any], *argument_types: Any
) -> Any:
    type_callable(function)(lambda context: typer)
    return lower_builtin(function, *argument_types)


def _declare_cast(function: Callable[..., Any], result: Any) -> None:
    @_add_builtin(function, lambda address: result, types.Integer)
    def lower_cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))


def _get_field_pointers(builder: Any, arguments: Any, length: int) -> list[Any]:
    _, pointer, first, step = arguments
    start = builder.gep(pointer, [first])
    return [builder.gep(start, [builder.mul(step, WORD(field))]) for field in range(length)]
