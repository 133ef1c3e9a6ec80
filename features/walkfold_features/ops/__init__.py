"""The built-in operators. Importing this package registers them, and compiles nothing."""

from walkfold_features.ops import (
    categorical,
    cross_section,
    order_statistics,
    pointwise,
    recursive,
    rolling,
)
from walkfold_features.ops.base import OPERATORS, Operator
