"""Operators that choose the time step of a forecasting feature, between origin and target.

They have no kernel: a forecasting run resolves them to lookups before it builds a plan.
"""

from walkfold_features.ops.base import Operator

LEAD = Operator("lead")
AT_ORIGIN = Operator("at_origin")
SEASONAL_LAG = Operator("seasonal_lag")
HORIZON = Operator("horizon", arity=0)
ALIGNMENT_OPERATORS = (LEAD, AT_ORIGIN, SEASONAL_LAG, HORIZON)
