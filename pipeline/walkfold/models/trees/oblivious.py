"""Converts CatBoost's oblivious trees, which have one split per level, to a `Forest`."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from walkfold.models.trees.forest import BY_ASSET, LEAF, Forest


class ObliviousTree(NamedTuple):
    columns: list[int]
    """From the root down. A value above the level's border goes right, and a missing one left."""
    borders: list[float]
    leaves: np.ndarray
    """[2 ** depth, outputs], from left to right."""


def read_catboost_trees(booster: Any) -> list[ObliviousTree]:
    """Return the trees of a fitted `CatBoost` with numeric features only, without its bias."""
    with tempfile.TemporaryDirectory() as directory:  # It exports its splits only to a file.
        path = Path(directory, "model.json")
        booster.save_model(str(path), format="json")
        stored_trees = json.loads(path.read_bytes())["oblivious_trees"]
    trees = []
    for tree in stored_trees:
        splits = (tree["splits"] or [])[::-1]  # The last split is the leaf index's highest bit.
        columns, borders = ([s[key] for s in splits] for key in ("float_feature_index", "border"))
        leaves = np.reshape(tree["leaf_values"], (2 ** len(splits), -1))
        trees.append(ObliviousTree(columns, borders, leaves))
    return trees


def build_forest(trees: Sequence[ObliviousTree], feature_count: int, assets: np.ndarray) -> Forest:
    """Return a forest with one tree per output of each tree.

    Column `feature_count + i` is the indicator of the asset code `assets[i]`.
    """
    roots, columns, values, children, node_count = [], [], [], [], 0
    for tree in trees:
        # Heap order: the children of node i are nodes 2i + 1 and 2i + 2.
        level_sizes = 2 ** np.arange(len(tree.columns) + 1)
        tree_columns = np.repeat([*tree.columns, LEAF], level_sizes)
        borders = np.repeat(tree.borders, level_sizes[:-1])
        for leaves in tree.leaves.T:
            roots.append(node_count)
            columns.append(tree_columns)
            values.append(np.concatenate([borders, leaves]))
            children.append(node_count + 1 + np.arange(2 * len(tree_columns)).reshape(-1, 2))
            node_count += len(tree_columns)
    column = np.concatenate(columns)
    is_asset_split = column >= feature_count
    split_assets = assets[column[is_asset_split] - feature_count]
    return Forest.from_links(
        np.array(roots),
        np.concatenate(children),
        np.where(is_asset_split, BY_ASSET, column),
        np.concatenate(values).astype(np.float32),
        np.zeros(node_count, bool),
        split_assets[:, None] == np.arange(-1, split_assets.max(initial=-1) + 2),
    )
