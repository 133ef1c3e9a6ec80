"""Forest scoring by bitmasks (small trees) or by batched branchless traversal (any size).

The bitmask method follows QuickScorer (Lucchese et al., 2015). Each tree has one bit per leaf, left
to right. A split that sends a row right clears the leaves on its left, and the lowest remaining bit
is the row's leaf. One table row holds a feature value's masks for all trees, so a prediction costs
one AND per feature.
"""

from typing import NamedTuple

import numpy as np
from numba import uint32, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from walkfold.core.jit import jit, jit_inline
from walkfold.models.trees.forest import BY_ASSET, BY_CATEGORY, LEAF, Forest
from walkfold_features import WalkfoldError

MAX_MASK_LEAVES = 64
CACHE_LINE_BYTES = 64

CHUNK_ROWS = 64
TREE_BATCH_SIZE = 32

NODE = np.dtype([("column", "u4"), ("threshold", "f4"), ("left", "u4"), ("category_split", "u4")])

MAX_MASK_BYTES = 1 << 26

# Approximate costs, in traversal steps.
MASK_BYTES_PER_STEP = 48
STEPS_PER_FEATURE = 8


class MaskTables(NamedTuple):
    columns: np.ndarray
    """The features that any tree tests."""
    starts: np.ndarray
    """Each feature's offset in `edges` and `masks`. The asset's section is last."""
    edges: np.ndarray
    """Per feature: its ascending thresholds or codes, infinity, and a slot for missing values."""
    masks: np.ndarray
    """[slots, trees]: the leaves that remain reachable for a value up to the slot's edge."""
    leaves: np.ndarray
    """[trees, leaves]"""


def choose_mask_dtype(forest: Forest) -> np.dtype:
    return np.min_scalar_type(2 ** int(forest.leaves_below.max()) - 1)


def build_mask_tables(forest: Forest, order: np.ndarray) -> MaskTables:
    """`order` lists the trees in summation order."""
    dtype = choose_mask_dtype(forest)
    tree, first_leaf = _locate_nodes(forest, order)
    left_leaves = forest.leaves_below[forest.left].astype(np.uint64)
    node_masks = ~(((np.uint64(1) << left_leaves) - np.uint64(1)) << first_leaf).astype(dtype)
    per_line = CACHE_LINE_BYTES // dtype.itemsize

    def build_masks(slots: int, slot: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        part = np.full((slots, -(-forest.tree_count // per_line) * per_line), ~dtype.type(0))
        np.bitwise_and.at(part, (slot, tree[nodes]), node_masks[nodes])
        return part

    columns = np.unique(forest.feature[forest.feature >= 0])
    edges, masks = [np.zeros(0)], []
    for column in columns:
        nodes = np.flatnonzero(forest.feature == column)
        thresholds, rank = np.unique(forest.value[nodes], return_inverse=True)
        missing = nodes[forest.missing_right[nodes]]
        edges.append(np.append(thresholds, [np.inf, np.inf]))
        masks.append(np.bitwise_and.accumulate(build_masks(len(thresholds) + 1, rank + 1, nodes)))
        masks.append(build_masks(1, np.zeros_like(missing), missing))
    split, slot = np.nonzero(forest.category_right)
    nodes, slot_count = (
        np.flatnonzero(forest.feature <= BY_ASSET)[split],
        forest.category_right.shape[1],
    )

    def build_category_masks(feature: int) -> np.ndarray:
        is_tested = forest.feature[nodes] == feature
        return build_masks(slot_count, slot[is_tested], nodes[is_tested])

    for column in forest.categorical_columns:
        edges.append(np.append(np.arange(-1, slot_count - 2), [np.inf, np.inf]))
        category_masks = build_category_masks(BY_CATEGORY - column)
        masks += [category_masks, category_masks[:1]]
    masks.append(build_category_masks(BY_ASSET))
    columns = np.append(columns, forest.categorical_columns)

    leaves = np.zeros((forest.tree_count, 8 * dtype.itemsize), np.float32)
    is_leaf = forest.feature == LEAF
    leaves[tree[is_leaf], first_leaf[is_leaf]] = forest.value[is_leaf]
    starts = np.cumsum([len(part) for part in edges])
    all_edges = np.concatenate(edges).astype(np.float32)
    return MaskTables(columns, starts, all_edges, np.concatenate(masks), leaves)


@jit
def sum_by_masks(
    features: np.ndarray,
    asset: np.ndarray,
    bounds: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    edges: np.ndarray,
    masks: np.ndarray,
    leaves: np.ndarray,
) -> np.ndarray:
    """Return [rows, groups]: the leaf values summed over the trees between adjacent `bounds`."""
    sums = np.empty((len(features), len(bounds) - 1))
    reachable = np.empty(masks.shape[1], masks.dtype)
    slots = np.empty(len(columns) + 4, np.uint64)
    for row in range(len(features)):
        slots[len(columns) :] = min(starts[-1] + 1 + asset[row], len(masks) - 1)
        for i in range(len(columns)):
            slots[i] = _find_slot(features[row, columns[i]], edges, starts[i], starts[i + 1] - 1)
        reachable[:] = ~0
        for i in range(0, len(columns) + 1, 4):  # The asset's slot pads the last four.
            a, b, c, d = slots[i], slots[i + 1], slots[i + 2], slots[i + 3]
            for tree in range(len(reachable)):
                reachable[tree] &= masks[a, tree] & masks[b, tree] & masks[c, tree] & masks[d, tree]
        for group in range(len(bounds) - 1):
            sums[row, group] = _sum_leaves(reachable, leaves, bounds[group], bounds[group + 1])
    return sums


class TraversalTables(NamedTuple):
    roots: np.ndarray
    nodes: np.ndarray
    """Feature f is column 2f, or 2f + 1 where missing values go right. A leaf leads to itself."""
    values: np.ndarray
    category_right: np.ndarray
    """[1 + code, 1 + category split]. Other nodes name split 0, which sends nothing right."""
    categorical_columns: np.ndarray | None
    """None if only the asset has categorical splits, for which numba compiles a shorter loop."""


def build_traversal_tables(forest: Forest, order: np.ndarray) -> TraversalTables:
    """`order` lists the trees in summation order."""
    numeric, is_categorical = forest.feature >= 0, forest.feature <= BY_ASSET
    nodes = np.empty(len(numeric), NODE)
    nodes["column"] = np.where(numeric, 2 * forest.feature + forest.missing_right, 0)
    by_category = forest.feature <= BY_CATEGORY
    nodes["column"][by_category] = 2 * (BY_CATEGORY - forest.feature[by_category]) + 1
    nodes["threshold"] = np.where(numeric, forest.value, np.inf)
    nodes["left"] = forest.left
    nodes["category_split"] = np.cumsum(is_categorical) * is_categorical
    values = np.where(forest.feature == LEAF, forest.value, np.float32(0))
    category_right = np.pad(forest.category_right, ((1, 0), (0, 0))).T.astype(np.uint8, order="C")
    columns = forest.categorical_columns if by_category.any() else None
    return TraversalTables(order.astype(np.uint32), nodes, values, category_right, columns)


@jit
def sum_by_traversal(
    features: np.ndarray,
    asset: np.ndarray,
    bounds: np.ndarray,
    roots: np.ndarray,
    nodes: np.ndarray,
    values: np.ndarray,
    category_right: np.ndarray,
    categorical_columns: np.ndarray | None,
) -> np.ndarray:
    """Return [rows, groups]: the leaf values summed over the trees between adjacent `bounds`."""
    sums = np.zeros((len(features), len(bounds) - 1))
    doubled = np.empty((min(len(features), CHUNK_ROWS), 2 * features.shape[1]), np.float32)
    cursor = np.empty(TREE_BATCH_SIZE, np.uint32)
    last_slot = len(category_right) - 1
    if categorical_columns is not None:
        slots = np.zeros(doubled.shape, np.uint32)  # Column 0 is for the asset.
    for first in range(0, len(features), CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, len(features) - first)
        for row in range(row_count):
            for column in range(features.shape[1]):
                value = features[first + row, column]
                doubled[row, 2 * column] = value
                doubled[row, 2 * column + 1] = value if value == value else np.inf
            if categorical_columns is not None:
                slots[row, 0] = min(1 + asset[first + row], last_slot)
                for column in categorical_columns:
                    code = features[first + row, column]
                    slots[row, 2 * column + 1] = min(1 + code, last_slot) if code >= 0 else 0
        for group in range(len(bounds) - 1):
            for start in range(bounds[group], bounds[group + 1], TREE_BATCH_SIZE):
                trees = min(TREE_BATCH_SIZE, bounds[group + 1] - start)
                for row in range(row_count):
                    slot = uint32(min(1 + asset[first + row], last_slot))
                    for tree in range(trees):
                        cursor[tree] = roots[uint32(start + tree)]
                    moved = uint32(1)
                    while moved:
                        moved = uint32(0)
                        for tree in range(trees):
                            node = nodes[cursor[tree]]
                            right = uint32(doubled[row, node.column] > node.threshold)
                            if categorical_columns is not None:
                                slot = slots[row, node.column]
                            right |= category_right[slot, node.category_split]
                            cursor[tree] = node.left + right
                            moved |= nodes[cursor[tree]].left ^ cursor[tree]
                    total = 0.0
                    for tree in range(trees):
                        total += values[cursor[tree]]
                    sums[first + row, group] += total
    return sums


class ForestScorer:
    """Sums leaf values per group of trees: a class, or the range between two checkpoints."""

    def __init__(self, forest: Forest, group_of_tree: np.ndarray, group_count: int) -> None:
        order = np.argsort(group_of_tree, kind="stable")
        bounds = np.searchsorted(group_of_tree[order], np.arange(group_count + 1))
        use_masks = is_mask_scoring_faster(forest)
        self._sum = sum_by_masks if use_masks else sum_by_traversal
        build_tables = build_mask_tables if use_masks else build_traversal_tables
        self._tables = (bounds, *build_tables(forest, order))
        self._column_count = 1 + int(max(0, forest.feature.max(), *forest.categorical_columns))

    def __call__(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        """Return [rows, groups]."""
        if features.shape[1] < self._column_count or len(asset) != len(features):
            raise WalkfoldError(
                f"These trees need {self._column_count} features and an asset for each row, but "
                f"got features of shape {features.shape} and {len(asset)} assets."
            )
        features = np.ascontiguousarray(features, np.float32)
        return self._sum(features, np.ascontiguousarray(asset, np.int32), *self._tables)


def is_mask_scoring_faster(forest: Forest) -> bool:
    if forest.leaves_below.max() > MAX_MASK_LEAVES:
        return False
    numeric = forest.feature >= 0
    categorical_count = len(forest.categorical_columns)
    column_count = len(np.unique(forest.feature[numeric])) + categorical_count
    tests = forest.feature[numeric] << 32 | forest.value[numeric].view(np.uint32)
    test_count = len(np.unique(tests))
    slot_bytes = forest.tree_count * choose_mask_dtype(forest).itemsize
    category_slots = (1 + categorical_count) * forest.category_right.shape[1]
    if (test_count + 2 * column_count + category_slots) * slot_bytes > MAX_MASK_BYTES:
        return False
    mask_cost = column_count * (STEPS_PER_FEATURE + slot_bytes / MASK_BYTES_PER_STEP)
    return mask_cost < forest.tree_count * len(forest.splits_by_level)


def _locate_nodes(forest: Forest, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, per node, its tree's index in `order` and the index of its leftmost leaf."""
    tree, first_leaf = np.zeros((2, len(forest.feature)), np.int64)
    tree[order] = np.arange(forest.tree_count)
    for splits in forest.splits_by_level:
        left = forest.left[splits]
        tree[left] = tree[left + 1] = tree[splits]
        first_leaf[left] = first_leaf[splits]
        first_leaf[left + 1] = first_leaf[splits] + forest.leaves_below[left]
    return tree, first_leaf.astype(np.uint64)


@jit_inline
def _find_slot(value: float, edges: np.ndarray, start: int, missing: int) -> int:
    """Return the index of the first edge not below `value`, by branchless binary search."""
    size = missing - start
    while size > 1:
        half = size >> 1
        start += half * (edges[uint64(start + half - 1)] < value)
        size -= half
    return start if value == value else missing


@jit_inline
def _sum_leaves(reachable: np.ndarray, leaves: np.ndarray, start: int, stop: int) -> float:
    # Four accumulators in a fixed order: faster than one, and bitwise reproducible.
    a = b = c = d = 0.0
    tail_start = stop - (stop - start) % 4
    for tree in range(start, tail_start, 4):
        a += _get_leaf_value(reachable, leaves, tree)
        b += _get_leaf_value(reachable, leaves, tree + 1)
        c += _get_leaf_value(reachable, leaves, tree + 2)
        d += _get_leaf_value(reachable, leaves, tree + 3)
    for tree in range(tail_start, stop):
        a += _get_leaf_value(reachable, leaves, tree)
    return (a + b) + (c + d)


@jit_inline
def _get_leaf_value(reachable: np.ndarray, leaves: np.ndarray, tree: int) -> float:
    # Unsigned indices skip numba's negative-index check.
    return leaves[uint64(tree), trailing_zeros(uint64(reachable[uint64(tree)]))]
