"""Infers a forecasting task from its inputs, and builds its panel and submission layout."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from walkfold.forecasting.config import DISABLED, ForecastConfig
from walkfold.forecasting.panel import ForecastPanel
from walkfold.forecasting.task.covariates import CovariateBuilder
from walkfold.forecasting.task.inputs import find_inputs
from walkfold.forecasting.task.keys import TaskKeys, infer_keys, stack_targets
from walkfold.forecasting.task.public_holidays import add_holidays
from walkfold.forecasting.task.requests import find_request
from walkfold.forecasting.task.seasons import infer_season_lengths
from walkfold.forecasting.task.side_tables import organize_side_tables
from walkfold.forecasting.task.submission import SubmissionLayout, build_layout
from walkfold.forecasting.task.summary import describe_task
from walkfold.forecasting.task.target import TargetGrid, build_target_grid
from walkfold.forecasting.task.task_tables import TaskTables, read_task_tables
from walkfold.forecasting.task.weights import build_weights, find_weight_column
from walkfold.ingest import Reading


@dataclass(frozen=True)
class ForecastTask:
    config: ForecastConfig
    """With every inferred value set, so that it reproduces `panel`."""
    panel: ForecastPanel
    layout: SubmissionLayout
    table_usage: dict[str, str]
    """How each side table is used, or why it is not."""

    def __str__(self) -> str:
        revealed_count = len(self.layout.observed_values)
        return describe_task(self.config, self.panel, self.table_usage, revealed_count)


def load_task(
    source: Any,
    config: ForecastConfig | None = None,
    reading: Reading | None = None,
    *,
    test: Any = None,
    sample_submission: Any = None,
    tables: Mapping[str, Any] | None = None,
) -> ForecastTask:
    """`source` is a directory or, like the other inputs, a file or a pandas or polars frame."""
    config, reading = config or ForecastConfig(), reading or Reading()
    inputs = find_inputs(source, config, reading, test, sample_submission, tables)
    data = read_task_tables(inputs, config, reading)
    keys = infer_keys(data, config)
    data, table_usage = organize_side_tables(data, keys, config.tables or ())
    request = find_request(data, keys, config)
    data = stack_targets(data, keys)
    target = build_target_grid(data, keys, request.cells, config)
    config, layout = build_layout(inputs, data, keys, request, target, config)
    config, panel, joins = _build_panel(data, keys, target, config)
    table_usage |= joins
    config = replace(
        config,
        train=inputs.train.file_name,
        test=(inputs.test and inputs.test.file_name) or config.test,
        sample_submission=(inputs.sample and inputs.sample.file_name) or config.sample_submission,
        tables=tuple(name for name, use in table_usage.items() if not use.startswith("unused")),
        target=keys.targets[0] if len(keys.targets) == 1 else keys.targets,
        time=time_keys.to_dict()["time"] if (time_keys := data.time_format.keys) else None,
        series=keys.series_columns,
        frequency=target.grid.frequency,
        seasons=panel.season_lengths,
        absent_rows=target.absent_rows,
    )
    return ForecastTask(config, panel, layout, table_usage)


def _build_panel(
    data: TaskTables, keys: TaskKeys, target: TargetGrid, config: ForecastConfig
) -> tuple[ForecastConfig, ForecastPanel, dict[str, str]]:
    """Return `config` with roles, weight and holidays, the panel, and each table's join."""
    grid, is_observed = target.grid, ~np.isnan(target.values)
    builder = CovariateBuilder(grid, target.series, is_observed, target.test_cells, config.roles)
    builder.add_main_table(data.train.rows.drop(keys.target_name, strict=False), data.test)
    builder.add_side_tables(data.side_tables)
    covariates, sample_weight = builder.finish(), None
    if (weight := find_weight_column(config, builder.covariates)) != DISABLED:
        sample_weight = build_weights(weight, builder.covariates[weight], config.weight_map)
        if not (config.weight_map or weight in config.roles):
            covariates.pop(weight, None)
    roles = {name: each.role for name, each in covariates.items() if name not in keys.series_keys}
    config = replace(config, roles={**roles, **config.roles}, weight=weight)
    config, holidays = add_holidays(config, grid, builder.series)
    if (seasons := config.seasons) is None:
        seasons = infer_season_lengths(grid.frequency, target.values)
    panel = ForecastPanel(
        keys.target_name,
        target.values,
        covariates | holidays,
        keys.series_keys,
        data.time_format.name,
        grid.labels,
        tuple(sorted(seasons)),
        *target.test_cells,
        sample_weight,
    )
    return config, panel, builder.describe_joins(panel.time_name)
