"""Finds a dataset's text columns, and binds the expressions that read them as categories."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import polars as pl

from walkfold.ingest.dataset import Dataset, get_side_table_path
from walkfold.ingest.roles import MAX_CATEGORIES, ColumnRoles, Role
from walkfold_features import Expr
from walkfold_features.expr.node import rewrite_graph
from walkfold_features.ops.pointwise import CATEGORY_COLUMN, COLUMN, TABLE_COLUMN


def get_text_columns(dataset: Dataset) -> list[str]:
    schema = dataset.scan_rows().collect_schema()
    return [name for name, dtype in schema.items() if dtype == pl.String]


def find_coded_columns(frame: Any) -> list[str]:
    """Return a pandas frame's unordered category columns, whose numbers ingest as plain ones."""
    if isinstance(dtypes := getattr(frame, "dtypes", []), list):
        return []
    return [str(name) for name, dtype in dtypes.items() if not getattr(dtype, "ordered", True)]


def exclude_unusable_text(roles: ColumnRoles, dataset: Dataset) -> ColumnRoles:
    """Return `roles` with a role of their own for constant text, identifiers and free text."""
    names = [name for name in get_text_columns(dataset) if roles.by_column[name] is Role.AVAILABLE]
    by_column, assets = dict(roles.by_column), dataset.competition.assets
    for name in names:
        if name in dataset.asset_constants:
            count, limit = len({*assets[name]}), len(assets[name]) - 1
        else:
            limit = min(MAX_CATEGORIES, dataset.row_count // 2)
            distinct = dataset.scan_rows().select(pl.selectors.by_name(name)).unique()
            # The estimate avoids holding every value of a large identifier column in memory.
            estimate = dataset.scan_rows().select(pl.selectors.by_name(name).approx_n_unique())
            count = estimate.collect(engine="streaming").item()
            if count <= 2 * limit:
                count = distinct.collect(engine="streaming").height
        if not 1 < count <= limit:
            by_column[name] = Role.FREE_TEXT if count > 1 else Role.CONSTANT_TEXT
    return replace(roles, by_column=by_column)


def bind_categories(
    expressions: Mapping[str, Expr], dataset: Dataset, declared: Collection[str] = ()
) -> dict[str, Expr]:
    """Make the features that are `declared` or that yield text categorical.

    Text of numbers is left alone, because `col` parses it.
    """
    text_columns = get_text_columns(dataset)

    @cache
    def holds_words(table: str | None, name: str) -> bool:
        if table is not None and table not in dataset.table_names:
            return False
        is_file = table is not None and not dataset.competition.data.tables[table].columns
        path = get_side_table_path(dataset.directory, str(table))
        rows = pl.scan_parquet(path) if is_file else dataset.scan_rows()
        if rows.collect_schema().get(name) != pl.String:
            return False
        cells = rows.select(pl.selectors.by_name(name).alias("text")).drop_nulls()
        words = cells.filter(pl.col("text").str.strip_chars().cast(float, strict=False).is_null())
        return not words.head(1).collect(engine="streaming").is_empty()

    def yields_text(expression: Expr) -> bool:
        source = expression._find_source()
        if source.operator is TABLE_COLUMN:
            return holds_words(source.arguments["table"], source.arguments["column"])
        name = source.arguments.get("name")
        return source.operator is COLUMN and name in text_columns and holds_words(None, name)

    def convert_text(children: tuple[Expr, ...]) -> list[Expr]:
        return [each._to_label() if yields_text(each) else each for each in children]

    def mark_text(node: Expr) -> Expr:
        if node.operator is not CATEGORY_COLUMN or node.arguments["name"] not in text_columns:
            return node
        return Expr(CATEGORY_COLUMN, (), {**node.arguments, "is_text": True})

    def bind_node(node: Expr) -> Expr:
        if node.operator.name == "categorical":
            return Expr._apply("categorical", *rewrite_graph(node.inputs, mark_text))
        takes_text = node.operator is TABLE_COLUMN or node.operator.name == "is_null"
        inputs = convert_text(node.inputs) if takes_text else node.inputs
        keys = convert_text(node.by), convert_text(node.restart)
        bound = Expr(node.operator, inputs, node.arguments, *keys)
        return node if bound.digest == node.digest else bound

    def bind_root(name: str, root: Expr) -> Expr:
        is_text_column = root._find_source().arguments.get("name") in text_columns
        if yields_text(root) or (name in declared and is_text_column):
            return root.categorical()
        # A numeric column stays `col`, which reads a tick's "1" as 1.
        is_declared = name in declared and not root.is_categorical
        return Expr._apply("categorical", root) if is_declared else root

    roots = [bind_root(name, root) for name, root in expressions.items()]
    return dict(zip(expressions, rewrite_graph(roots, bind_node), strict=True))
