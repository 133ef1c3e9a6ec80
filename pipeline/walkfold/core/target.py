"""The target's definition, and the label computation that training and online refits share.

A formula is a backward-looking expression, the outcome. A row's label is the outcome of the same
asset `horizon` later. No other code in walkfold reads future rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from walkfold.core.jit import jit
from walkfold_features import (
    Expr,
    Keys,
    Steps,
    WalkfoldError,
    by_asset,
    col,
    lit,
    step_number,
    when,
)
from walkfold_features.windows import to_nanoseconds

MAX_KNOWN_AT = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Target:
    """The `[target]` table."""

    horizon: int | str
    """When a label becomes known: a number of time steps, or a duration such as "15m"."""
    column: str | None = None
    """The column of given labels."""
    formula: Literal["forward_return", "future_value", "market_residual"] | None = None
    """How to compute labels wherever `column` is not given."""
    of: str = "Close"
    """The column that the formula reads."""
    beta_window: int = 3750
    """The time steps over which "market_residual" estimates each asset's beta."""
    bins: tuple[float, ...] = ()
    """Rising edges that turn labels into classes: a class counts the edges at or below it."""
    classes: int = 0
    """The number of classes, where `column` already holds 0, 1, 2 and so on."""
    revealed_in: str | None = None
    """The side table through which the submission API reveals past labels."""
    clock: Literal["shared", "series"] | None = None
    """Whether a horizon in steps counts the time steps of all series, or each series' own rows.
    By default, "series" where their sampling times differ."""

    def __post_init__(self) -> None:
        if self.column is None and self.formula is None:
            object.__setattr__(self, "formula", "forward_return")
        length = to_nanoseconds(self.horizon) if isinstance(self.horizon, str) else self.horizon
        if length < (1 if self.formula else 0):
            expected = "above 0" if self.formula else "0 or more"
            raise WalkfoldError(
                f"target.horizon must be {expected}, not {self.horizon!r}. It says how long after "
                "its row a label becomes known."
            )
        if self.formula == "market_residual" and (
            isinstance(self.horizon, str) or self.horizon < 2
        ):
            raise WalkfoldError(
                f"The market residual needs a horizon of 2 or more time steps, not "
                f"{self.horizon!r}. G-Research used 16."
            )
        if self.clock == "series" and not self.supports_series_clock:
            raise WalkfoldError(
                'target.clock = "series" needs a horizon of 1 or more steps and a formula other '
                f"than market_residual, but horizon is {self.horizon!r} and formula is "
                f"{self.formula!r}. Remove target.clock."
            )
        if np.isnan(self.bins).any() or any(low >= high for low, high in pairwise(self.bins)):
            raise WalkfoldError(f"target.bins must rise, but are {list(self.bins)}. Sort them.")
        if self.classes < 0 or self.classes == 1:
            raise WalkfoldError(
                f"target.classes must be 2 or more, not {self.classes}. For numbers, leave it out."
            )

    @property
    def class_count(self) -> int:
        """The number of classes, or 0 for regression."""
        return len(self.bins) + 1 if self.bins else self.classes

    @property
    def supports_series_clock(self) -> bool:
        """The market residual is cross-sectional, so it is defined on shared time steps only."""
        is_step_count = isinstance(self.horizon, int) and self.horizon > 0
        return is_step_count and self.formula != "market_residual"

    def compute_known_at(self, step_times: np.ndarray, keys: Keys) -> np.ndarray:
        """Return the time at which each step's labels become known on the shared clock."""
        if isinstance(self.horizon, str):
            return keys.add_duration(step_times, self.horizon)
        padding = np.full(min(self.horizon, len(step_times)), MAX_KNOWN_AT)
        return np.concatenate([step_times[self.horizon :], padding])

    def build_expressions(
        self,
        keys: Keys,
        weight_column: str | None,
        asset_table: Mapping[str, list[Any]],
        mask_base: bool = True,
    ) -> dict[str, Expr]:
        """Return the expressions "outcome" and "weight". Without a formula, the outcome is NaN.

        With `mask_base`, a return from a base at or below 0 is missing.
        """
        weight, total_weight = col(weight_column) if weight_column else lit(1.0), None
        if weight_column and weight_column in asset_table:
            asset_ids = keys.read_asset_ids(asset_table).tolist()
            weights = dict(zip(asset_ids, asset_table[weight_column], strict=True))
            weight, total_weight = by_asset(weights), sum(weights.values())
        outcome = self._build_outcome(weight, total_weight, mask_base)
        return {"outcome": outcome, "weight": weight}

    def _build_outcome(self, weight: Expr, total_weight: float | None, mask_base: bool) -> Expr:
        """`total_weight` is the sum over the asset table, including absent assets."""
        if not self.formula:
            return lit(np.nan)
        value = col(self.of)
        if self.formula == "future_value":
            return value
        horizon = self.horizon
        if self.formula == "market_residual":
            horizon = int(horizon) - 1  # The position is entered one step after the labelled row.
        is_shared = isinstance(horizon, int) and self.clock != "series"
        base = value.shift(Steps(int(horizon)) if is_shared else horizon)
        if mask_base:
            base = when(base > 0).then(base).otherwise(float("nan"))
        change = value / base - 1
        if self.formula == "forward_return":
            return change
        return self._build_residual(change, weight, total_weight)

    def _build_residual(self, change: Expr, weight: Expr, total_weight: float | None) -> Expr:
        """Return the market residual that reproduces G-Research's published `Target`."""
        assert isinstance(self.horizon, int)
        returns = when(step_number() >= self.horizon).then(change).otherwise(float("nan"))
        market = (returns.fill_null(0) * weight).cs_sum() / (total_weight or weight.cs_sum())
        window = Steps(self.beta_window)
        covariance = (returns * market).rolling_mean(window, min_samples=self.beta_window)
        variance = (market * market).rolling_mean(window, min_samples=self.beta_window)
        return returns - (covariance / variance).fill_null(0) * market

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Return float64 labels or class indices, with NaN for missing and infinite values."""
        values = np.where(np.isfinite(values), values, np.nan).astype(np.float64, copy=False)
        if self.bins:
            return np.where(np.isnan(values), np.nan, np.searchsorted(self.bins, values, "right"))
        if self.classes:
            invalid = values[~np.isnan(values) & ~np.isin(values, np.arange(self.classes))]
            if len(invalid):
                raise WalkfoldError(
                    f"With target.classes = {self.classes}, labels are 0 to {self.classes - 1}, "
                    f"but {self.column!r} holds {invalid[0]:g}. Renumber them, or use target.bins."
                )
        return values


class RowKeys(NamedTuple):
    """The keys of rows that are sorted by time."""

    step_times: np.ndarray
    step_starts: np.ndarray
    """The first row of each time step, followed by the row count."""
    asset: np.ndarray
    """The code of each row's asset, at least -1."""

    @classmethod
    def from_rows(cls, time: np.ndarray, asset: np.ndarray) -> Self:
        starts = np.flatnonzero(np.diff(time, prepend=time[:1] - 1))
        return cls(time[starts], np.append(starts, len(time)), asset)


def look_up_labels(query: RowKeys, source: RowKeys, values: np.ndarray) -> np.ndarray:
    """Return the last of `values` whose `source` key equals each `query` key, or NaN."""
    first, stop = (
        source.step_starts[source.step_times.searchsorted(query.step_times, side)]
        for side in ("left", "right")
    )
    # The extra slot, at index -1, is for unseen assets.
    buffer = np.full(max(query.asset.max(initial=0), source.asset.max(initial=0)) + 2, np.nan)
    return _join_on_asset(query.asset, query.step_starts, source.asset, values, first, stop, buffer)


def find_outcome_rows(asset: np.ndarray, horizon: int) -> np.ndarray:
    """For rows in time order, return the same asset's row `horizon` rows later, or -1."""
    order = np.argsort(asset, kind="stable")
    earlier, later = order[:-horizon], order[horizon:]
    outcome_rows = np.full(len(asset), -1)
    outcome_rows[earlier] = np.where(asset[earlier] == asset[later], later, -1)
    return outcome_rows


def take_outcomes(outcomes: np.ndarray, outcome_rows: np.ndarray) -> np.ndarray:
    return np.where(outcome_rows >= 0, outcomes[outcome_rows], np.nan)


@jit
def _join_on_asset(
    asset: np.ndarray,
    step_starts: np.ndarray,
    source_asset: np.ndarray,
    source_values: np.ndarray,
    source_starts: np.ndarray,
    source_stops: np.ndarray,
    value_by_asset: np.ndarray,
) -> np.ndarray:
    labels = np.empty(len(asset))
    for step in range(len(source_starts)):
        source_rows = range(source_starts[step], source_stops[step])
        for row in source_rows:
            value_by_asset[source_asset[row]] = source_values[row]
        for row in range(step_starts[step], step_starts[step + 1]):
            labels[row] = value_by_asset[asset[row]]
        for row in source_rows:
            value_by_asset[source_asset[row]] = np.nan
    return labels
