"""Arranges forecasts as the sample submission does."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from walkfold.core.column_names import match_column
from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.task.inputs import Input, TaskInputs
from walkfold.forecasting.task.keys import TaskKeys, is_row_id
from walkfold.forecasting.task.quantiles import index_quantiles
from walkfold.forecasting.task.requests import Request
from walkfold.forecasting.task.tables import DATE_PARTS
from walkfold.forecasting.task.target import TargetGrid
from walkfold.forecasting.task.task_tables import TaskTables
from walkfold.ingest.schema.keys import is_date_only
from walkfold_features import WalkfoldError
from walkfold_features.serialization.files import write_atomically


@dataclass(frozen=True)
class SubmissionLayout:
    template: pl.DataFrame
    """The submission's rows. The ids keep the sample's text."""
    answer_columns: tuple[str, ...]
    row_indices: np.ndarray
    """Each answer's index in the panel's test rows followed by `observed_values`."""
    output_indices: np.ndarray
    """Each answer's quantile index. Both broadcast to `[template rows, answer columns]`."""
    observed_values: np.ndarray
    """The target of requested cells that the training data already holds."""

    def build_frame(self, forecast: np.ndarray) -> pl.DataFrame:
        """Return the submission for `forecast`, which is `[test rows, outputs]`."""
        if invalid_count := np.count_nonzero(~np.isfinite(forecast)):
            raise WalkfoldError(
                f"A submission must be finite, but {invalid_count} forecasts are not. Check the "
                "target for infinite values."
            )
        observed = np.repeat(self.observed_values[:, None], forecast.shape[1], axis=1)
        answers = np.concatenate([forecast, observed])[self.row_indices, self.output_indices]
        return self.template.with_columns(
            pl.Series(name, column)
            for name, column in zip(self.answer_columns, answers.T, strict=True)
        )

    def write_csv(self, forecast: np.ndarray, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            frame = self.build_frame(forecast)
            times = map(_format_datetimes, frame.select(pl.selectors.datetime()))
            frame.with_columns(times).write_csv(temporary_path)


def _format_datetimes(column: pl.Series) -> pl.Series:
    """Format as competition files and pandas do. polars would add a "T" and microseconds."""
    if getattr(column.dtype, "time_zone", None):
        return column.dt.to_string("%F %T%.f%:z")
    return column.dt.to_string("%F" if is_date_only(column) else "%F %T%.f")


def build_layout(
    inputs: TaskInputs,
    tables: TaskTables,
    keys: TaskKeys,
    request: Request,
    target: TargetGrid,
    config: ForecastConfig,
) -> tuple[ForecastConfig, SubmissionLayout]:
    """Return the layout, and `config` with the quantiles and id columns that it implies."""
    answers, levels = list(keys.targets), request.quantile_levels
    if inputs.sample:
        template = inputs.sample.read_fields()
        names = answers if {*answers} <= {*keys.answer_columns} else keys.answer_columns
        answers = [match_column(name, template.columns) or name for name in names]
        id_columns = [name for name in template.columns if name not in answers]
        config = replace(config, id_columns=tuple(id_columns))
    elif inputs.test:
        template = _read_id_columns(inputs.test, tables, keys, config)
    else:
        times = target.grid.get_labels(target.request_steps).alias(tables.time_format.name)
        columns = [*(request.cells[name] for name in keys.series_columns), times]
        template = pl.DataFrame(columns).head(request.row_count)
    if not inputs.sample and levels is None and config.quantiles and len(answers) == 1:
        levels = np.array(config.quantiles)
        answers = [f"{keys.target_name}_q{level}" for level in config.quantiles]
    if (untimed_count := template.height - request.row_count) != 0:
        raise WalkfoldError(
            f"Every row to forecast needs a time, but {untimed_count} rows have none. Correct the "
            "test file or the sample submission."
        )
    quantiles, output_indices = index_quantiles(levels, config.quantiles)
    row_indices = target.request_indices.reshape(-1, request.row_count).T
    layout = SubmissionLayout(
        template, tuple(answers), row_indices, output_indices, target.observed_values
    )
    return replace(config, quantiles=quantiles), layout


def _read_id_columns(
    test: Input, tables: TaskTables, keys: TaskKeys, config: ForecastConfig
) -> pl.DataFrame:
    """Return the declared id columns, or else the test file's columns that are not covariates."""
    fields = test.read_fields()
    if config.id_columns and {*config.id_columns} <= {*fields.columns}:
        return fields.select(config.id_columns)
    is_time_composed = not test.has_column(tables.time_format.name)
    keys_and_time = [*keys.series_columns, *(DATE_PARTS if is_time_composed else ())]
    covariates = [
        column.name
        for column in tables.train.rows
        if not (match_column(column.name, keys_and_time) or is_row_id(column))
    ]
    excluded = [*covariates, *keys.targets]
    return fields.drop(name for name in fields.columns if match_column(name, excluded))
