"""Stateless operators on categories: their ids, and lookups by id."""

import math

import numpy as np

from walkfold_features.ops.stepwise import stepwise

MANTISSA_BITS = 23
MAX_EXACT_INTEGER = 2.0**24
ID_COUNT = 536_870_909  # The largest prime below 2**29.
LOOKUP_EXAMPLE = {"keys": np.array([-1.0, 0.0, 2.0]), "table": np.array([5.0, 6.0, 7.0, 8.0])}


@stepwise()
def categorical(x: float) -> float:
    """Return an id that float32 represents exactly. Small codes are their own ids.

    Text hashes and large codes are mapped to float32 values above the small codes, so an id
    depends on no other row. Two of 10,000 such categories share an id with probability 0.09.
    """
    rounded = float(np.float32(x))
    if rounded == x or not abs(x) > MAX_EXACT_INTEGER:
        return rounded + 0.0
    index = int(x % ID_COUNT)
    mantissa = 1 << MANTISSA_BITS | index & (1 << MANTISSA_BITS) - 1
    return mantissa * math.pow(2.0, 2 + (index >> MANTISSA_BITS))


@stepwise(LOOKUP_EXAMPLE)
def lookup(x: float, *, keys: np.ndarray, table: np.ndarray) -> float:
    """Return the entry of `table` at the index of `x` in the sorted `keys`, or its last entry."""
    index, size = 0, len(keys)
    while size > 1:
        half = size >> 1
        index += half * (keys[index + half] <= x)
        size -= half
    return table[index if keys[index] == x else len(keys)]
