"""The rows on which a metric scores a backtest, with what the forecasting metrics read.

An aggregate of a hierarchy is scored as one more series, and each quantile as one more row. Any
metric then applies, and stored predictions can be compared and blended like other runs'.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from walkfold.forecasting.backtest import Backtest
from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.panel import ForecastPanel
from walkfold.metrics import Metric, Scored
from walkfold.metrics.forecasting import NAIVE_MAE, NAIVE_MSE, QUANTILE, SERIES_INDEX
from walkfold.runs.storage import build_metric_input
from walkfold_features import WalkfoldError
from walkfold_features.errors import suggest_name

HIERARCHICAL_METRIC = "wrmsse"
KEY_PREFIX = "key_"
CHUNK_CELL_COUNT = 1 << 22

Level = tuple[str, ...]
"""The static columns whose values identify an aggregate."""


@dataclass(frozen=True)
class ScoredRows:
    table: pl.DataFrame
    """A run's stored predictions for one backtest, less `part`, `block` and `prediction`."""
    scored: Scored
    aggregation: Any
    """Sparse `[scored cells, test rows]`."""

    def expand(self, forecast: np.ndarray) -> np.ndarray:
        """Return the prediction for each row of `table`, from `[test rows, outputs]`."""
        return (self.aggregation @ forecast).ravel()

    def attach(self, forecast: np.ndarray) -> Scored:
        return self.scored.replace_prediction(self.expand(forecast))


def build_scored_rows(backtest: Backtest, metric: Metric, config: ForecastConfig) -> ScoredRows:
    panel, rows = backtest.panel, backtest.panel.test_rows
    weight = np.ones(len(rows))
    if panel.sample_weight is not None:
        weight = panel.gather(panel.sample_weight, rows.steps, rows.series).astype(np.float64)
    labeled = np.flatnonzero(~np.isnan(backtest.target) & (weight > 0))
    is_hierarchical = metric.name == HIERARCHICAL_METRIC
    levels = _list_levels(panel, config) if is_hierarchical else [panel.series_keys]
    node_keys, nodes = _build_nodes(panel, levels)

    cell_ids = rows.steps[labeled] * len(node_keys) + nodes[:, rows.series[labeled]]
    cell_ids, first, cells = np.unique(cell_ids.ravel(), return_index=True, return_inverse=True)
    row_indices = np.tile(labeled, len(levels))
    aggregation = _build_indicator(cells, row_indices, (len(cell_ids), len(rows)))
    steps, cell_nodes = np.divmod(cell_ids, len(node_keys))
    series = np.tile(np.arange(panel.series_count), len(levels))
    membership = _build_indicator(nodes.ravel(), series, (len(node_keys), panel.series_count))

    columns = {
        "time": steps,
        "asset": cell_nodes,
        "horizon": rows.horizons[row_indices[first]],
        "target": aggregation @ np.nan_to_num(backtest.target),
        "weight": weight[row_indices[first]],
    }
    if is_hierarchical:
        columns["weight"] = (membership @ _compute_recent_values(panel, config))[cell_nodes]
    for name in metric.columns:
        if name in (NAIVE_MAE, NAIVE_MSE):
            values = _compute_naive_errors(panel, name, membership)[cell_nodes]
        elif name == SERIES_INDEX:
            values = cell_nodes
        else:
            grid = _get_covariate(panel, name, f"The metric {metric.name!r}")
            values = panel.gather(grid, rows.steps, rows.series)[row_indices[first]]
        columns[f"extra_{name}"] = values.astype(np.float64)
    times = panel.times.astype("datetime64[ms]") if panel.step_seconds else panel.times
    keys = pl.DataFrame({panel.time_name: times[steps], **node_keys[cell_nodes].to_dict()})
    table = pl.DataFrame(columns).hstack(keys.select(pl.all().name.prefix(KEY_PREFIX)))
    if config.quantiles:
        quantiles = pl.DataFrame({f"extra_{QUANTILE}": config.quantiles})
        table = table.join(quantiles, how="cross", maintain_order="left_right")
    return ScoredRows(
        table, build_metric_input(table.with_columns(prediction="target")), aggregation
    )


def compute_series_weights(panel: ForecastPanel, metric: Metric) -> np.ndarray:
    """Return the training weight of one unit of each series' error."""
    # A hierarchy's weights grow with the size of a series, and so offset its scale.
    if NAIVE_MSE not in metric.columns or metric.name == HIERARCHICAL_METRIC:
        return np.ones(panel.series_count)
    scales = np.sqrt(_compute_naive_errors(panel, NAIVE_MSE, sparse.eye_array(panel.series_count)))
    is_defined = scales > 0
    return 1 / np.where(is_defined, scales, scales[is_defined].max(initial=1))


def _list_levels(panel: ForecastPanel, config: ForecastConfig) -> Sequence[Level]:
    """By default: the total, each static category, and the series themselves."""
    static = {name: each for name, each in panel.covariates.items() if each.role == "static"}
    for name in {name for level in config.hierarchy or () for name in level}.difference(static):
        raise WalkfoldError(
            f"forecast.hierarchy lists {name!r}, which is not a static column. "
            f"{suggest_name(name, static)}"
        )
    categories = ((name,) for name, each in static.items() if each.categories)
    return config.hierarchy or list(dict.fromkeys([(), *categories, panel.series_keys]))


def _build_nodes(panel: ForecastPanel, levels: Sequence[Level]) -> tuple[pl.DataFrame, np.ndarray]:
    """Return the keys of each aggregate, and each series' aggregate as `[levels, series]`."""
    tables, nodes, node_count = [], [], 0
    for level in levels:
        codes = [np.nan_to_num(panel.covariates[name].values[0], nan=-np.inf) for name in level]
        stacked = np.column_stack([np.zeros(panel.series_count), *codes])
        _, first, inverse = np.unique(stacked, axis=0, return_index=True, return_inverse=True)
        keys = {name: _decode_static(panel, name)[first] for name in level}
        tables.append(pl.DataFrame({"": first, **keys}))
        nodes.append(inverse.ravel() + node_count)
        node_count += len(first)
    table = pl.concat(tables, how="diagonal")
    return table.drop("") if table.width > 1 else table.rename({"": "series"}), np.array(nodes)


def _decode_static(panel: ForecastPanel, name: str) -> pl.Series:
    covariate = panel.covariates[name]
    values = pl.Series(covariate.values[0], nan_to_null=True)
    if not covariate.categories:
        return values
    return pl.Series(covariate.categories, dtype=pl.Categorical).gather(values.cast(pl.Int64))


def _build_indicator(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Any:
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)


def _compute_naive_errors(panel: ForecastPanel, name: str, membership: Any) -> np.ndarray:
    """Return each aggregate's in-sample naive error, from its first value other than 0.

    MASE compares with the seasonal naive forecast, and RMSSE with the last value.
    """
    lag, exponent = ((*panel.season_lengths, 1)[0], 1) if name == NAIVE_MAE else (1, 2)
    lag = lag if lag <= panel.latest_observed_steps[-1] else 1
    history = np.ascontiguousarray(panel.target.T)
    is_observed, history = (~np.isnan(history)).astype(np.float32), np.nan_to_num(history)
    membership, errors = membership.tocsr().astype(np.float32), []
    chunk_size = max(1, CHUNK_CELL_COUNT // len(panel.times))
    for start in range(0, membership.shape[0], chunk_size):
        chunk = membership[start : start + chunk_size]
        totals = (chunk @ history).astype(np.float64)
        is_valid = (chunk @ is_observed > 0) & np.maximum.accumulate(totals != 0, axis=1)
        is_valid = is_valid[:, lag:] & is_valid[:, :-lag]
        differences = np.abs(totals[:, lag:] - totals[:, :-lag]) ** exponent
        errors.append((differences * is_valid).sum(axis=1) / np.maximum(is_valid.sum(axis=1), 1))
    return np.concatenate(errors)


def _compute_recent_values(panel: ForecastPanel, config: ForecastConfig) -> np.ndarray:
    """Return each series' total over the horizon before the origin, in `value_column` if set."""
    stop = panel.latest_observed_steps[-1] + 1
    recent = slice(max(0, stop - panel.test_rows.horizons.max()), stop)
    values = np.abs(panel.target[recent]).astype(np.float64)
    if config.value_column:
        prices = _get_covariate(panel, config.value_column, "forecast.value_column")
        values *= np.broadcast_to(prices, panel.target.shape)[recent]
    return np.nansum(values, axis=0)


def _get_covariate(panel: ForecastPanel, name: str, reader: str) -> np.ndarray:
    if name not in panel.covariates:
        raise WalkfoldError(
            f"{reader} reads the column {name!r}, which the data lacks. "
            f"{suggest_name(name, panel.covariates)}"
        )
    return panel.covariates[name].values
