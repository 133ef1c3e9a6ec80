"""The expression language. An expression is plain data, and building one reads no rows."""

from walkfold_features.expr.expr import Expr
from walkfold_features.expr.functions import (
    by_asset,
    calendar,
    col,
    horizon,
    lit,
    max_horizontal,
    mean_horizontal,
    min_horizontal,
    step_number,
    sum_horizontal,
    table_col,
    time_since_last_row,
    time_value,
    when,
)
