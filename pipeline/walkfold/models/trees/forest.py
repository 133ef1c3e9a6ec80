"""A compact tree representation, with readers for LightGBM's and XGBoost's saved models."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from walkfold_features.serialization.archive import StateDict

LEAF = -1
BY_ASSET = -2
BY_CATEGORY = -3
"""A split on the category codes in column c has the feature `BY_CATEGORY - c`."""

FLOAT32_MAX = float(np.finfo(np.float32).max)
ZERO_LIMIT = np.float32(1e-35)
"""LightGBM reads a value up to this size as zero."""

# The bits of LightGBM's decision_type.
CATEGORICAL, DEFAULT_LEFT, MISSING_NAN = 1, 2, 8


@dataclass(frozen=True)
class Forest:
    """Nodes in breadth-first order across all trees, so that child indices are implicit.

    The roots come first, and the children of the k-th split are nodes `trees + 2k` and the next.
    """

    feature: np.ndarray
    """Per node: the column that it tests, `LEAF`, `BY_ASSET` or a value from `BY_CATEGORY` down."""
    value: np.ndarray
    """Per node, float32: a leaf's value, or the greatest value that goes left."""
    missing_right: np.ndarray
    category_right: np.ndarray
    """[asset and category splits, 1 + code]. The first column is for code -1 and missing codes,
    and the last for all later codes."""

    @classmethod
    def from_links(
        cls,
        roots: np.ndarray,
        children: np.ndarray,
        feature: np.ndarray,
        value: np.ndarray,
        missing_right: np.ndarray,
        category_right: np.ndarray,
    ) -> Self:
        """Build a forest from nodes in any order, linked by `children` [nodes, 2]."""
        levels = [roots]
        while len(splits := levels[-1][feature[levels[-1]] != LEAF]):
            levels.append(children[splits].ravel())
        order = np.concatenate(levels)
        category_split = np.cumsum(feature <= BY_ASSET) - 1
        category_right = category_right[category_split[order][feature[order] <= BY_ASSET]]
        return cls(feature[order], value[order], missing_right[order], category_right)

    @cached_property
    def tree_count(self) -> int:
        return len(self.feature) - 2 * int((self.feature != LEAF).sum())

    @cached_property
    def categorical_columns(self) -> np.ndarray:
        return np.unique(BY_CATEGORY - self.feature[self.feature <= BY_CATEGORY])

    @cached_property
    def left(self) -> np.ndarray:
        """Each split's left child, which its right child follows. A leaf points at itself."""
        is_split = self.feature != LEAF
        children = self.tree_count + 2 * (np.cumsum(is_split) - 1)
        return np.where(is_split, children, np.arange(len(is_split)))

    @cached_property
    def splits_by_level(self) -> list[np.ndarray]:
        levels, start, stop = [], 0, self.tree_count
        while len(splits := start + np.flatnonzero(self.feature[start:stop] != LEAF)):
            levels.append(splits)
            start, stop = stop, stop + 2 * len(splits)
        return levels

    @cached_property
    def leaves_below(self) -> np.ndarray:
        count = np.ones(len(self.feature), np.int64)
        for splits in reversed(self.splits_by_level):
            count[splits] = count[self.left[splits]] + count[self.left[splits] + 1]
        return count

    def to_stored(self) -> StateDict:
        # Thresholds repeat, since they are bin edges: a split names one of the distinct tests.
        is_numeric = self.feature >= 0
        fields = (self.feature, self.value.view(np.int32), self.missing_right)
        tests, test = np.unique(np.column_stack(fields)[is_numeric], axis=0, return_inverse=True)
        return {
            "kinds": self.feature.clip(BY_CATEGORY, 0).astype(np.int8),
            "category_columns": BY_CATEGORY - self.feature[self.feature <= BY_CATEGORY],
            "tests": tests.T.astype(np.int32, order="C"),
            "test": test.ravel().astype(np.min_scalar_type(len(tests))),
            # Byte planes are stored separately, so that signs and exponents compress well.
            "leaves": self.value[self.feature == LEAF].view(np.uint8).reshape(-1, 4).T.copy(),
            "asset_right": np.packbits(self.category_right, axis=1),
            "asset_columns": self.category_right.shape[1],
        }

    @classmethod
    def from_stored(cls, stored: StateDict) -> Self:
        feature = stored["kinds"].astype(np.int64)
        value, missing_right = np.zeros(len(feature), np.float32), np.zeros(len(feature), bool)
        is_numeric = feature == 0
        feature[feature == BY_CATEGORY] -= stored.get("category_columns", 0)
        columns, thresholds, sides = stored["tests"].take(stored["test"], axis=1)
        feature[is_numeric], missing_right[is_numeric] = columns, sides
        value[is_numeric] = thresholds.view(np.float32)
        value[feature == LEAF] = stored["leaves"].T.copy().view(np.float32).ravel()
        category_right = np.unpackbits(stored["asset_right"], axis=1, count=stored["asset_columns"])
        return cls(feature, value, missing_right, category_right.astype(bool))


def read_lightgbm(text: str) -> Forest:
    """Parse the output of `Booster.model_to_string()`. The last column is the asset."""

    def read_lines(key: str) -> list[str]:
        return re.findall(f"\n{key}=(.*)", text)

    def read_array(key: str, dtype: type = np.int64) -> np.ndarray:
        return np.array(" ".join(read_lines(key)).split(), dtype)

    # All splits come first, then all leaves. In the text, a child ~n is the tree's n-th leaf.
    leaves, decision = read_array("num_leaves"), read_array("decision_type")
    first_split = np.cumsum(leaves - 1) - (leaves - 1)
    first_leaf = len(decision) + np.cumsum(leaves) - leaves
    tree = np.repeat(np.arange(len(leaves)), leaves - 1)[:, None]
    links = np.column_stack([read_array("left_child"), read_array("right_child")])
    children = np.where(links >= 0, first_split[tree] + links, first_leaf[tree] + ~links)

    threshold = read_array("threshold", np.float64).clip(-FLOAT32_MAX, FLOAT32_MAX)
    around_zero = np.where(threshold < 0, _step_down(np.asarray(-ZERO_LIMIT)), ZERO_LIMIT)
    threshold = np.where(np.abs(threshold) <= ZERO_LIMIT, around_zero, threshold)
    # A feature that was never missing in training reads missing as zero.
    missing_right = np.where(decision & MISSING_NAN, decision & DEFAULT_LEFT == 0, threshold < 0)
    asset_column = read_array("max_feature_idx")[0]
    feature = _encode_features(read_array("split_feature"), decision & CATEGORICAL, asset_column)
    leaf_value = read_array("leaf_value", np.float32)
    categories = zip(read_lines("cat_boundaries"), read_lines("cat_threshold"), strict=True)
    codes_going_left = [
        np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
        for bounds, bits in categories
        for words in np.split(np.array(bits.split(), "<u4"), np.array(bounds.split()[1:-1], int))
    ]
    return Forest.from_links(
        np.where(leaves > 1, first_split, first_leaf),
        children,
        np.concatenate([feature, np.full(len(leaf_value), LEAF)]),
        np.concatenate([_round_down(threshold), leaf_value]),
        np.concatenate([missing_right, np.zeros(len(leaf_value), bool)]),
        ~_build_membership_table(codes_going_left),
    )


def read_xgboost(raw: bytes | bytearray, has_asset: bool = True) -> Forest:
    """Parse `Booster.save_raw("json")`, without the base score. The last column is the asset."""
    learner = json.loads(raw)["learner"]
    trees = learner["gradient_booster"]["model"]["trees"]
    asset_column = int(learner["learner_model_param"]["num_feature"]) - has_asset

    def read_array(key: str, dtype: type = np.int64) -> np.ndarray:
        return np.array([number for tree in trees for number in tree[key]], dtype)

    sizes = np.array([len(tree["left_children"]) for tree in trees])
    roots = np.cumsum(sizes) - sizes
    links = np.column_stack([read_array("left_children"), read_array("right_children")])
    is_leaf, is_categorical = links[:, 0] < 0, read_array("split_type") == 1
    tested = _encode_features(read_array("split_indices"), is_categorical, asset_column)
    feature = np.where(is_leaf, LEAF, tested)
    condition = read_array("split_conditions", np.float32)
    missing_right = read_array("default_left") == 0
    codes_going_right = [
        tree["categories"][start : start + size]
        for tree in trees
        for start, size in zip(tree["categories_segments"], tree["categories_sizes"], strict=True)
    ]
    category_right = _build_membership_table(codes_going_right)
    category_right[:, 0] = missing_right[is_categorical]
    return Forest.from_links(
        roots,
        links + np.repeat(roots, sizes)[:, None],
        feature,
        np.where(is_leaf, condition, _step_down(condition)),  # Its test is `<`, ours `<=`.
        missing_right,
        category_right[~is_leaf[is_categorical]],
    )


def _encode_features(
    columns: np.ndarray, is_categorical: np.ndarray, asset_column: int
) -> np.ndarray:
    categorical = np.where(columns == asset_column, BY_ASSET, BY_CATEGORY - columns)
    return np.where(is_categorical, categorical, columns)


def _step_down(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.nextafter(values, np.float32(-np.inf))


def _round_down(thresholds: np.ndarray) -> np.ndarray:
    """Return float32 thresholds that partition all float32 values as `thresholds` do."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, _step_down(nearest), nearest)


def _build_membership_table(sets: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """Return a boolean table [sets, 1 + code], with a padding column at each end."""
    codes = np.concatenate([[], *sets]).astype(np.int64)
    table = np.zeros((len(sets), codes.max(initial=-1) + 3), bool)
    table[np.repeat(np.arange(len(sets)), [len(each) for each in sets]), 1 + codes] = True
    return table
