"""Turns the columns of the training, test and side tables into covariates with roles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import polars as pl

from walkfold.core.column_names import is_identifier_name, match_column
from walkfold.forecasting.config import ColumnRole
from walkfold.forecasting.panel import Covariate, Role
from walkfold.forecasting.task.frames import (
    ROW_INDEX,
    concat_frames,
    count_distinct,
    find_dependent_columns,
    find_row_indices,
)
from walkfold.forecasting.task.joins import AxisMatch, get_cell_codes, scatter_values
from walkfold.forecasting.task.keys import is_row_id
from walkfold.forecasting.task.tables import TIME, Table
from walkfold.forecasting.task.time_grid import TimeGrid
from walkfold_features import WalkfoldError
from walkfold_features.errors import suggest_name

MIN_KEY_MATCH_FRACTION = 0.5
MAX_SPARSE_COVERAGE = 0.5


@dataclass
class CovariateBuilder:
    grid: TimeGrid
    series: pl.DataFrame
    """One row per series: its keys, and the static columns joined so far."""
    is_observed: np.ndarray
    test_cells: tuple[np.ndarray, np.ndarray]
    declared_roles: Mapping[str, ColumnRole]
    covariates: dict[str, Covariate] = field(default_factory=dict)
    join_keys: dict[str, list[str]] = field(default_factory=dict)
    """For each side table that was joined, its key columns."""
    unmatched_counts: dict[str, int] = field(default_factory=dict)
    """For each table, the number of series that it has no row for."""

    def __post_init__(self) -> None:
        self.series_keys = self.series.columns
        # Roles are judged on series with a history, since side tables may lack the others.
        steps, series = self.test_cells
        has_history = self.is_observed.any(axis=0)[series]
        self.test_cells = steps[has_history], series[has_history]
        self.steps = pl.DataFrame({TIME: self.grid.times})
        self.year_keys: list[str] = []
        for column in self.series:
            values, categories = _encode_column(
                column.fill_null(strategy="zero"), is_categorical=True
            )
            self.covariates[column.name] = Covariate(values[None], "static", categories)

    def add_main_table(self, train: pl.DataFrame, test: pl.DataFrame | None) -> None:
        """Add each column at the smallest shape that holds it: by series, by time or by both."""
        time = [TIME] if TIME in train.columns else []
        keys = [*self.series_keys, *time]
        names = [each.name for each in train.drop(keys) if not (time and is_row_id(each))]
        known = []
        if test is not None and {*keys} <= {*test.columns}:
            known = [name for name in names if name in test and test[name].count()]
            self._add_columns(concat_frames([each[keys + known] for each in (train, test)]), time)
        train_only = [name for name in names if name not in known]
        self._add_columns(train[keys + train_only], time, role="past")

    def _add_columns(self, rows: pl.DataFrame, time: list[str], role: Role | None = None) -> None:
        all_keys = [*self.series_keys, *time]
        for keys in (self.series_keys, time, all_keys):
            names = rows.drop(all_keys).columns
            if keys is not all_keys:
                names = find_dependent_columns(rows, keys, names)
            if keys and names:
                groups = rows[keys + names].unique(keys, keep="first", maintain_order=True)
                self._join(Table("train", groups), keys, role)
            rows = rows.drop(names)

    def add_side_tables(self, tables: Sequence[Table]) -> None:
        """Join tables whose keys identify their rows first, as they may supply others' keys."""
        pending = list(tables)
        while pending:
            keyed = [(table, self._find_join_keys(table)) for table in pending]
            joinable = [each for each in keyed if each[1] and _has_unique_rows(*each)]
            # A table with a time can be aggregated over keys that the training rows lack.
            joinable = joinable or [each for each in keyed if TIME in each[1]]
            if not joinable:
                if self._add_year_keys(pending):
                    continue
                return
            table, keys = min(joinable, key=lambda each: len(each[1]))
            self._join(table, keys)
            self.join_keys[table.name] = keys
            pending = [each for each in pending if each is not table]

    def describe_joins(self, time_name: str) -> dict[str, str]:
        def describe_join(name: str) -> str:
            keys = ", ".join(time_name if key == TIME else key for key in self.join_keys[name])
            count = self.unmatched_counts[name]
            return f"joined by {keys}" + (f"; no rows for {count:,} series" if count else "")

        return {name: describe_join(name) for name in self.join_keys}

    def finish(self) -> dict[str, Covariate]:
        """Return the covariates that hold information and are not declared as ignored."""
        covariates = _merge_families(self.covariates, self.declared_roles)
        for name, role in self.declared_roles.items():
            if name not in covariates and role != "ignored":
                raise WalkfoldError(
                    f"forecast.roles names {name!r}, which is not a covariate. "
                    f"{suggest_name(name, covariates)}"
                )
        # Keys such as a week number only restate the time.
        time_keys = {*self.steps.columns}.intersection(chain(*self.join_keys.values()))

        def is_used(name: str) -> bool:
            if name in self.series_keys or name in self.declared_roles:
                return name in self.series_keys or self.declared_roles[name] != "ignored"
            values = covariates[name].values
            is_constant = np.isnan(values).all() or (values == values.flat[0]).all()
            return not (is_constant or name in time_keys)

        return {name: covariates[name] for name in covariates if is_used(name)}

    def _add_year_keys(self, tables: Sequence[Table]) -> bool:
        """Add each step's year under the name that `tables` use. Return whether a name is new."""
        names = {match_column("year", table.rows.columns) for table in tables}
        new_names = sorted({*filter(None, names)} - {*self.steps.columns, *self.series.columns})
        if not (new_names and self.grid.is_dated):
            return False
        self.year_keys += new_names
        year = pl.from_epoch(TIME, "s").dt.year()
        self.steps = self.steps.with_columns(year.alias(name) for name in new_names)
        return True

    def _find_join_keys(self, table: Table) -> list[str]:
        """Return the series keys and time of `table`, with further shared columns if required."""
        rows, has_time = table.rows, table.period_times is not None or TIME in table.rows.columns
        direct = [name for name in self.series_keys if name in rows.columns]
        time = [TIME] if has_time else []
        if direct and _has_unique_rows(table, [*direct, *time]):
            return [*direct, *time]
        attributes = [*self.series, *(() if has_time else self.steps)]
        indirect = [
            column.name
            for column in attributes
            if column.name not in direct
            and column.name in rows
            and (column.name in self.year_keys or _is_shared_key(column, rows))
        ]
        return [*direct, *indirect, *time]

    def _join(self, table: Table, keys: Sequence[str], role: Role | None = None) -> None:
        series_keys = [key for key in keys if key in self.series.columns]
        time_keys = [key for key in keys if key not in series_keys]
        series = AxisMatch.from_columns(table.rows, self.series, series_keys)
        is_matched = np.isin(series.axis_codes, series.row_codes)
        self.unmatched_counts[table.name] = int(np.count_nonzero(~is_matched))
        if TIME in keys:
            time = AxisMatch.from_times(table.times, self.grid)
        else:
            time = AxisMatch.from_columns(table.rows, self.steps, time_keys)
        if table.period_values is not None:
            self._add(table, table.name, table.period_values, None, time, series)
            return
        rows = table.rows.drop(keys)
        if not rows.width:  # A list of events.
            rows = pl.DataFrame({table.name: np.ones(table.rows.height)})
        rows, time, series = _aggregate_duplicates(rows, time, series)
        for column in rows:
            is_time_id = time_keys and column.count() > len(self.steps) / 2 and is_row_id(column)
            if not (is_time_id or column.dtype.is_nested()):
                is_categorical = column.dtype.is_integer() and is_identifier_name(column.name)
                values, categories = _encode_column(column, is_categorical)
                self._add(table, column.name, values, categories, time, series, role)
        new_columns = rows.drop(*self.series.columns, *self.steps.columns, strict=False)
        if new_columns.width and not time_keys:
            self.series = self.series.hstack(series.gather_rows(new_columns))
        elif new_columns.width and not series_keys and time.is_aligned:
            self.steps = self.steps.hstack(time.gather_rows(new_columns))

    def _add(
        self,
        table: Table,
        name: str,
        values: np.ndarray,
        categories: tuple[str, ...] | None,
        time: AxisMatch,
        series: AxisMatch,
        role: Role | None = None,
    ) -> None:
        grid = scatter_values(values, time, series)
        role = "static" if len(grid) == 1 else role or self._infer_role(grid)
        covariate = Covariate(grid, role, categories)
        if (existing := self.covariates.get(name)) is not None:
            if not _is_same_column(existing, covariate):
                name = f"{table.name}.{name}"
            elif existing.role != "past" or role == "past":
                return
        covariate = self._apply_declared_role(name, covariate)
        if covariate.role == "past" and not time.is_aligned:
            delayed = scatter_values(values, time.delay_by_one_period(), series)
            covariate = replace(covariate, values=delayed)
        self.covariates[name] = covariate

    def _measure_coverage(self, values: np.ndarray) -> tuple[float, float]:
        """Return the fractions of training cells and of test cells that have a value."""
        has_value = np.broadcast_to(~np.isnan(values), self.is_observed.shape)
        train_count = np.count_nonzero(has_value & self.is_observed)
        return train_count / np.count_nonzero(self.is_observed), has_value[self.test_cells].mean()

    def _infer_role(self, values: np.ndarray) -> Role:
        """A dense column must cover half as much of the test rows, and sparse events a fifth."""
        train_coverage, test_coverage = self._measure_coverage(values)
        required_ratio = 0.2 if train_coverage < MAX_SPARSE_COVERAGE else 0.5
        is_known = test_coverage > required_ratio * train_coverage
        return "known" if is_known else "past"

    def _apply_declared_role(self, name: str, covariate: Covariate) -> Covariate:
        declared = self.declared_roles.get(name)
        if declared is None or declared == "ignored" or declared == covariate.role:
            return covariate
        if declared == "static":
            raise WalkfoldError(
                f'forecast.roles has {name} = "static", but the column varies within a series. '
                f'Set it to "{covariate.role}".'
            )
        train_coverage, test_coverage = self._measure_coverage(covariate.values)
        if declared == "known" and not test_coverage and train_coverage >= MAX_SPARSE_COVERAGE:
            raise WalkfoldError(
                f'forecast.roles has {name} = "known", but the rows to forecast have no value for '
                'it. Supply those values, or set it to "past".'
            )
        return replace(covariate, role=declared)


def _encode_column(
    column: pl.Series, is_categorical: bool
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Return float32 values, with sorted categories for text. Dates become days since 1970."""
    if column.dtype.is_numeric() and not is_categorical:
        return column.cast(pl.Float32).to_numpy(), None
    if column.dtype in (pl.Date, pl.Datetime) and not is_categorical:
        return column.dt.epoch("d").cast(pl.Float32).to_numpy(), None
    if column.dtype == pl.String and not is_categorical:
        column = column.replace("", None)
    categories = column.drop_nulls().unique().sort()
    codes = find_row_indices(column.to_frame(), categories.to_frame())
    return np.where(codes < 0, np.nan, codes).astype(np.float32), tuple(map(str, categories))


def _has_unique_rows(table: Table, keys: Sequence[str]) -> bool:
    columns = [key for key in keys if key in table.rows.columns]
    return count_distinct(table.rows, columns) >= 0.99 * table.rows.height


def _is_shared_key(attribute: pl.Series, rows: pl.DataFrame) -> bool:
    """Return whether a column has the same values in `rows`, and not just the same name."""
    own, other = (
        each.drop_nulls().unique().to_frame() for each in (attribute, rows[attribute.name])
    )
    match_count = np.count_nonzero(find_row_indices(own, other) >= 0)
    required_count = MIN_KEY_MATCH_FRACTION * min(own.height, other.height)
    return not attribute.dtype.is_float() and int(match_count) > required_count


def _aggregate_duplicates(
    rows: pl.DataFrame, time: AxisMatch, series: AxisMatch
) -> tuple[pl.DataFrame, AxisMatch, AxisMatch]:
    """Combine the rows of one cell: numbers by their mean, and text by its smallest value."""
    cells = get_cell_codes(time, series).alias("\x1fcell")
    if cells.drop_nulls().n_unique() == cells.count():
        return rows, time, series
    numbers = [name for name, dtype in rows.schema.items() if dtype.is_numeric()]
    combined = (
        rows.with_row_index(ROW_INDEX)
        .group_by(cells, maintain_order=True)
        .agg(pl.selectors.by_name(*numbers).mean(), pl.exclude(*numbers, cells.name).min())
    )
    indices = combined[ROW_INDEX].to_numpy()
    time, series = (replace(each, row_codes=each.row_codes[indices]) for each in (time, series))
    return combined[rows.columns], time, series


def _is_same_column(first: Covariate, second: Covariate) -> bool:
    differences = np.abs(first.values - second.values)
    has_overlap = bool(np.isfinite(differences).any())
    return first.categories == second.categories and has_overlap and not (differences > 0).any()


def _merge_families(
    covariates: dict[str, Covariate], declared_roles: Mapping[str, ColumnRole]
) -> dict[str, Covariate]:
    """Merge columns such as rain_north and rain_south, where a static column holds the suffixes."""
    merged = dict(covariates)
    for group in covariates.values():
        suffixes = group.categories or ()
        if group.role != "static" or len(suffixes) < 2 or np.isnan(group.values).any():
            continue
        ending = f"_{suffixes[0]}"
        for prefix in [name.removesuffix(ending) for name in merged if name.endswith(ending)]:
            names = [f"{prefix}_{suffix}" for suffix in suffixes]
            members = [merged[name] for name in names if name in merged]
            is_family = len(members) == len(names) and prefix not in merged
            if is_family and all(
                each.values.shape[1] == 1 and not each.categories for each in members
            ):
                values = np.hstack([merged.pop(name).values for name in names])
                roles = {each.role for each in members} | {declared_roles.get(prefix)}
                role: Role = "past" if "past" in roles else "known"
                merged[prefix] = Covariate(values[:, group.values[0].astype(np.intp)], role)
    return merged
