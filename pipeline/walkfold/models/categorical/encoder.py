"""Lookup tables that replace category ids by native codes, indicators or target encodings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from walkfold.core.jit import jit, jit_inline
from walkfold.core.training_set import Panel, TrainingSet, gather_rows
from walkfold.models.categorical.target_encoding import TargetEncoding, expand_targets
from walkfold_features import Expr
from walkfold_features.serialization.archive import StateDict

MAX_ONE_HOT_CATEGORIES = 64
MISSING_ID = float(np.finfo(np.float32).max)
"""Missing values form a category, which sorts last."""
BATCH_ROWS = 1 << 16


class LookupTable(NamedTuple):
    column: int
    ids: np.ndarray
    """The sorted category ids of the training rows."""
    values: np.ndarray
    """float32 [ids + 1, outputs]. The last row is for unseen ids."""
    is_native: bool
    """Whether the first output is a code from 0, for the model's own categorical splits."""


@dataclass(frozen=True)
class CategoryEncoder:
    """A column's first output replaces it, and its others are appended after all features."""

    feature_count: int
    tables: list[LookupTable]

    @cached_property
    def output_columns(self) -> list[np.ndarray]:
        """For each table, the indices of its outputs in the encoded matrix."""
        stops = self.feature_count + np.cumsum([t.values.shape[1] - 1 for t in self.tables])
        return [
            np.append(table.column, np.arange(stop - table.values.shape[1] + 1, stop))
            for table, stop in zip(self.tables, stops, strict=True)
        ]

    @cached_property
    def width(self) -> int:
        return self.feature_count + sum(table.values.shape[1] - 1 for table in self.tables)

    def transform_features(self, features: np.ndarray) -> np.ndarray:
        """Return the encoded matrix, followed by any further columns of `features`."""
        count, width = self.feature_count, self.width
        features = np.ascontiguousarray(features, np.float32)
        encoded = np.empty((len(features), features.shape[1] + width - count), np.float32)
        encoded[:, :count], encoded[:, width:] = features[:, :count], features[:, count:]
        for table, outputs in zip(self.tables, self.output_columns, strict=True):
            _write_outputs(encoded, table.column, table.ids, table.values, outputs)
        return encoded

    def transform_sample(
        self, sample: TrainingSet, ordered: Mapping[int, TargetEncoding] | None = None
    ) -> TrainingSet:
        """Return `sample` on an encoded panel. `ordered` maps table indices to encodings."""
        source = sample.panel
        features: Any = _EncodedFeatures(source, self, ordered or {})
        names = [*source.names]
        for table in self.tables:
            names += [f"{names[table.column]}@{n}" for n in range(1, table.values.shape[1])]
        native = frozenset(names[table.column] for table in self.tables if table.is_native)
        panel = replace(source, names=tuple(names), features=features, categorical=native)
        return replace(sample, panel=panel)

    def build_expressions(self, features: Mapping[str, Expr]) -> dict[str, Expr]:
        """Return the encoded columns as expressions, from which models derive lags and states."""
        columns = dict(enumerate(features.items()))
        for table, outputs in zip(self.tables, self.output_columns, strict=True):
            name, source = columns[table.column]
            for output, values in zip(outputs.tolist(), table.values.T.astype(float), strict=True):
                constants = {"keys": table.ids.astype(float), "table": values}
                expression = Expr._apply("lookup", source.fill_null(MISSING_ID), **constants)
                columns[output] = f"{name}@{output}.{expression.digest[:12]}", expression
        return dict(columns.values())

    def to_stored(self) -> StateDict:
        return {"feature_count": self.feature_count, "tables": [t._asdict() for t in self.tables]}

    @classmethod
    def from_stored(cls, stored: StateDict) -> Self:
        return cls(stored["feature_count"], [LookupTable(**table) for table in stored["tables"]])


def fit_category_encoder(
    train: TrainingSet, class_count: int, max_native_categories: int
) -> tuple[CategoryEncoder, TrainingSet]:
    """Return the encoder for later rows, and `train` with ordered target encodings."""
    columns = train.panel.categorical_columns
    matrix = np.concatenate([chunk.features[:, columns] for chunk in train[:].chunks()])
    tables: list[LookupTable] = []
    ordered = {}
    for column, values in zip(columns, matrix.T, strict=True):
        filled = np.where(np.isnan(values), np.float32(MISSING_ID), values)
        ids, codes = np.unique(filled, return_inverse=True)
        parts: list[np.ndarray] = []
        is_native = len(ids) <= max_native_categories
        if is_native:
            unseen_code = _find_neutral_code(train, codes, class_count)
            parts.append(np.append(np.arange(len(ids)), unseen_code))
        if len(ids) > MAX_ONE_HOT_CATEGORIES:
            ordered[len(tables)] = encoding = TargetEncoding(train, codes, class_count)
            parts.append(encoding.encode_codes(np.arange(len(ids) + 1), np.iinfo(np.int64).max))
        elif not is_native:
            parts.append(np.eye(len(ids) + 1, len(ids)))
        outputs = np.column_stack(parts).astype(np.float32, order="C")
        tables.append(LookupTable(column, ids, outputs, is_native))
    encoder = CategoryEncoder(len(train.panel.names), tables)
    return encoder, encoder.transform_sample(train, ordered)


def _find_neutral_code(train: TrainingSet, codes: np.ndarray, class_count: int) -> int:
    """Return the category whose expected label is nearest to the overall mean."""
    targets = expand_targets(train, class_count)
    residuals = targets - np.average(targets, axis=0, weights=train.weight)
    weights = np.bincount(codes, train.weight)
    means = np.array([np.bincount(codes, train.weight * each) / weights for each in residuals.T])
    # The squared standard error keeps a rare category from being chosen by chance.
    errors = (means**2).sum(axis=0) + residuals.var(axis=0).sum() / np.bincount(codes)
    return int(errors.argmin())


@dataclass(frozen=True, eq=False)
class _EncodedFeatures:
    """A read-only matrix that encodes rows on access, so that a large panel is not copied."""

    source: Panel
    encoder: CategoryEncoder
    ordered: Mapping[int, TargetEncoding]

    def __len__(self) -> int:
        return len(self.source.time)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.encoder.width

    def compute_rows(self, rows: np.ndarray) -> np.ndarray:
        features = gather_rows(self.source.features, rows)
        encoded = self.encoder.transform_features(features)
        for index, encoding in self.ordered.items():
            table = self.encoder.tables[index]
            codes = _find_codes(table.ids, features[:, table.column].astype(np.float32))
            outputs = self.encoder.output_columns[index][int(table.is_native) :]
            encoded[:, outputs] = encoding.encode_codes(codes, gather_rows(self.source.time, rows))
        return encoded

    @cached_property
    def _matrix(self) -> np.ndarray:
        matrix = np.empty(self.shape, np.float32)
        for start in range(0, len(self), BATCH_ROWS):
            rows = np.arange(start, min(start + BATCH_ROWS, len(self)))
            matrix[rows] = self.compute_rows(rows)
        return matrix

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._matrix[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._matrix, dtype, copy=copy)


@jit_inline
def _find_code(ids: np.ndarray, value: float) -> int:
    """Return the index of `value` in `ids`, or `len(ids)` if it is absent."""
    value = value if value == value else MISSING_ID
    code, size = 0, len(ids)
    while size > 1:
        half = size >> 1
        code += half * (ids[code + half] <= value)
        size -= half
    return code if ids[code] == value else len(ids)


@jit
def _find_codes(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    codes = np.empty(len(values), np.int64)
    for row in range(len(values)):
        codes[row] = _find_code(ids, values[row])
    return codes


@jit
def _write_outputs(
    encoded: np.ndarray, column: int, ids: np.ndarray, values: np.ndarray, outputs: np.ndarray
) -> None:
    for row in range(len(encoded)):
        code = _find_code(ids, encoded[row, column])
        for index in range(len(outputs)):
            encoded[row, outputs[index]] = values[code, index]
