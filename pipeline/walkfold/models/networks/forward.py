"""The networks' forward pass in numba, so that inference needs no torch.

Unlike in BLAS, a row's result is bitwise independent of its batch: every sum runs over its inputs
in order, in a tile that stays in vector registers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from walkfold.core.jit import jit, jit_inline

TILE_ROWS, TILE_COLUMNS = 4, 32

GATES = {"mlp": 1, "rnn": 1, "gru": 3, "lstm": 4}

Layer = Sequence[np.ndarray]
"""torch's parameters in torch's order, the matrices transposed."""


class Affine(NamedTuple):
    strips: np.ndarray
    """[gates, strips, inputs + 1, TILE_COLUMNS]: each strip's weights, and then its bias."""

    @classmethod
    def from_weights(cls, weights: np.ndarray, bias: np.ndarray, gates: int, dtype: str) -> Self:
        """The columns of `weights` are `gates` equally wide blocks."""
        by_gate = np.vstack([weights, bias]).reshape(len(weights) + 1, gates, -1)
        padded = np.pad(by_gate, ((0, 0), (0, 0), (0, -by_gate.shape[2] % TILE_COLUMNS)))
        strips = padded.reshape(len(padded), gates, -1, TILE_COLUMNS).transpose(1, 2, 0, 3)
        return cls(np.ascontiguousarray(strips, dtype))

    @property
    def width(self) -> int:
        """The column count per gate, zero-padded to a multiple of `TILE_COLUMNS`."""
        return self.strips.shape[1] * TILE_COLUMNS

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return [gates, rows, width]. Surplus columns of `values` are ignored."""
        return _apply_affine(values, self.strips)


class ForwardPass:
    def __init__(self, architecture: str, layers: Sequence[Layer], dtype: str) -> None:
        def build_affines(layer: Layer, gates: int) -> list[Affine]:
            matrices, biases = layer[: len(layer) // 2], layer[len(layer) // 2 :]
            pairs = zip(matrices, biases, strict=True)
            return [Affine.from_weights(*pair, gates, dtype) for pair in pairs]

        self._architecture, self._output_count = architecture, len(layers[-1][1])
        self._hidden = [build_affines(layer, GATES[architecture]) for layer in layers[:-1]]
        (self._head,) = build_affines(layers[-1], 1)

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        """Return float64 [rows, outputs] from [rows, steps, inputs]."""
        run = self._run_dense if self._architecture == "mlp" else self._run_recurrent
        return self._head(run(windows))[0, :, : self._output_count].astype(np.float64)

    def _run_dense(self, windows: np.ndarray) -> np.ndarray:
        values = windows.reshape(len(windows), windows.shape[1] * windows.shape[2])
        for (layer,) in self._hidden:
            values = layer(values)[0]
            _apply_relu(values.ravel())
        return values

    def _run_recurrent(self, windows: np.ndarray) -> np.ndarray:
        shape = (len(self._hidden), 2, len(windows), self._hidden[0][0].width)
        layers = list(zip(self._hidden, map(tuple, np.zeros(shape, windows.dtype)), strict=True))
        for values in windows.transpose(1, 0, 2):
            for (input_affine, state_affine), (state, memory) in layers:
                CELLS[self._architecture](input_affine(values), state_affine(state), state, memory)
                values = state
        return values


# A cell updates `state` and `memory` in place from the gate pre-activations of the input (`wx`) and
# the state (`wh`). A single loop over rows and units vectorizes best.


@jit
def _step_rnn(wx: np.ndarray, wh: np.ndarray, state: np.ndarray, memory: np.ndarray) -> None:
    wx, wh, state = wx.ravel(), wh.ravel(), state.ravel()
    for i in range(len(state)):
        state[i] = tanh(wx[i] + wh[i])


@jit
def _step_gru(wx: np.ndarray, wh: np.ndarray, state: np.ndarray, memory: np.ndarray) -> None:
    wx, wh, state = wx.reshape(3, state.size), wh.reshape(3, state.size), state.ravel()
    for i in range(len(state)):
        candidate = tanh(wx[2, i] + _sigmoid(wx[0, i] + wh[0, i]) * wh[2, i])
        state[i] = candidate + _sigmoid(wx[1, i] + wh[1, i]) * (state[i] - candidate)


@jit
def _step_lstm(wx: np.ndarray, wh: np.ndarray, state: np.ndarray, memory: np.ndarray) -> None:
    wx, wh = wx.reshape(4, state.size), wh.reshape(4, state.size)
    state, memory = state.ravel(), memory.ravel()
    for i in range(len(state)):
        update = _sigmoid(wx[0, i] + wh[0, i]) * tanh(wx[2, i] + wh[2, i])
        memory[i] = _sigmoid(wx[1, i] + wh[1, i]) * memory[i] + update
    for i in range(len(state)):
        state[i] = _sigmoid(wx[3, i] + wh[3, i]) * tanh(memory[i])


@jit_inline
def tanh(x: Any) -> Any:
    """Return tanh(x), exact to the rounding of its type, using only vectorizable arithmetic.

    Lambert's continued fraction gives tanh(x / 8) as p / q, whose angle is doubled three times.
    """
    real = type(x)
    y = min(max(x, real(-20)), real(20)) * real(1 / 8)
    square = y * y
    p = y + y * square * (real(5 / 39) + square * (real(2 / 715) + square * real(1 / 135135)))
    q = real(1) + square * (real(6 / 13) + square * (real(10 / 429) + square * real(4 / 19305)))
    p, q = (p + p) * q, p * p + q * q
    p, q = (p + p) * q, p * p + q * q
    return (p + p) * q / (p * p + q * q)


CELLS = {"rnn": _step_rnn, "gru": _step_gru, "lstm": _step_lstm}


@jit
def _apply_affine(values: np.ndarray, strips: np.ndarray) -> np.ndarray:
    gates, count = strips.shape[:2]
    result = np.empty((gates, len(values), count * TILE_COLUMNS), strips.dtype)
    for gate in range(gates):
        for strip in range(count):
            for row in range(0, len(values), TILE_ROWS):
                _multiply_tile(values, strips[gate, strip], result[gate], row, strip * TILE_COLUMNS)
    return result


@intrinsic
def _multiply_tile(_: Any, values: Any, strip: Any, result: Any, row: Any, column: Any) -> Any:
    """Fill the tile of `result` at (row, column). A partial tile repeats its last row."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        dtypes, (first, start) = signature.args[:3], arguments[3:]
        arrays = [context.make_array(k)(context, builder, a) for k, a in zip(dtypes, arguments)]  # noqa: B905
        scalar, index = context.get_value_type(strip.dtype), cgutils.intp_t
        vector = ir.VectorType(scalar, TILE_COLUMNS)
        name = f"llvm.fmuladd.v{TILE_COLUMNS}f{strip.dtype.bitwidth}"
        multiply_add = builder.module.declare_intrinsic(
            name, fnty=ir.FunctionType(vector, [vector] * 3)
        )

        def get_pointer(array: int, llvm_type: Any, *indices: Any) -> Any:
            pointer = cgutils.get_item_pointer(
                context, builder, dtypes[array], arrays[array], indices
            )
            return builder.bitcast(pointer, llvm_type.as_pointer())

        def get_last(array: int) -> Any:
            return builder.sub(builder.extract_value(arrays[array].shape, 0), index(1))

        rows = [builder.add(first, index(offset)) for offset in range(TILE_ROWS)]
        last = get_last(0)
        rows = [builder.select(builder.icmp_signed("<", r, last), r, last) for r in rows]
        bias = builder.load(get_pointer(1, vector, get_last(1), index(0)), align=1)
        sums = [cgutils.alloca_once_value(builder, bias) for _ in rows]
        splat_mask = ir.VectorType(cgutils.int32_t, TILE_COLUMNS)(None)
        with cgutils.for_range(builder, get_last(1)) as loop:
            weights = builder.load(get_pointer(1, vector, loop.index, index(0)), align=1)
            for r, total in zip(rows, sums, strict=True):
                value = builder.load(get_pointer(0, scalar, r, loop.index))
                splat = builder.insert_element(vector(None), value, cgutils.int32_t(0))
                splat = builder.shuffle_vector(splat, splat, splat_mask)
                updated = builder.call(multiply_add, [splat, weights, builder.load(total)])
                builder.store(updated, total)
        for r, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), get_pointer(2, vector, r, start), align=1)

    return types.void(values, strip, result, types.intp, types.intp), generate_code


@jit
def _apply_relu(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = max(values[i], values.dtype.type(0))


@jit_inline
def _sigmoid(x: Any) -> Any:
    half = type(x)(0.5)
    return half + half * tanh(half * x)
