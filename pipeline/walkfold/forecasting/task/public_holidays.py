"""Public holidays by country, as a categorical covariate that is known in advance."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from walkfold.core.column_names import match_column, normalize_name, rank_columns
from walkfold.forecasting.config import DISABLED, ForecastConfig
from walkfold.forecasting.panel import Covariate
from walkfold.forecasting.task.time_grid import SECONDS_PER_DAY, TimeGrid, get_period_length
from walkfold_features import WalkfoldError

COVARIATE_NAME = "public_holiday"
COUNTRY_NAMES = ("country", "countrycode", "countryname")
MAX_STEP_DAYS = 7
"""Longer steps nearly always hold a holiday."""
EXTRA_YEAR_COUNT = 2
"""Holidays are stored this far past the test rows, for later test files."""


def add_holidays(
    config: ForecastConfig, grid: TimeGrid, series: pl.DataFrame
) -> tuple[ForecastConfig, dict[str, Covariate]]:
    """Return `config` with the holiday dates, and their covariate if a country is known."""
    setting = config.holidays or next(iter(rank_columns(series.columns, COUNTRY_NAMES)), DISABLED)
    is_applicable = grid.is_dated and (
        get_period_length(grid.frequency) <= MAX_STEP_DAYS * SECONDS_PER_DAY
    )
    if not is_applicable and config.holidays not in (None, DISABLED):
        raise WalkfoldError(
            f"forecast.holidays = {setting!r} requires dates at most {MAX_STEP_DAYS} days apart, "
            f"but the frequency is {grid.frequency!r}. Remove the setting."
        )
    if setting == DISABLED or not is_applicable:
        return replace(config, holidays=DISABLED), {}
    column = match_column(setting, series.columns)
    names = series[column].cast(pl.String).fill_null("").to_list() if column else [setting]
    countries, country_indices = np.unique(names, return_inverse=True)
    first_year, last_year = (label.year for label in grid.labels[[0, -1]].tolist())
    years = range(first_year, last_year + EXTRA_YEAR_COUNT + 1)
    stored = config.holiday_dates
    dates = {
        country: stored[country] if country in stored else _look_up_holidays(country, years)
        for country in countries.tolist()
    }
    if any(dates.values()):
        covariate = _build_covariate(dates, grid, country_indices)
        return replace(config, holidays=setting, holiday_dates=dates), {COVARIATE_NAME: covariate}
    if config.holidays:
        raise WalkfoldError(
            f'forecast.holidays must be a country, such as "DE", "Germany" or "DE-BY", or a static '
            f"column of countries, not {setting!r}. Correct it."
        )
    return replace(config, holidays=DISABLED), {}


def _look_up_holidays(name: str, years: Iterable[int]) -> dict[str, str]:
    """Return holiday names by ISO date, or none for an unknown country."""
    import holidays
    from holidays.registry import COUNTRIES

    codes = {
        normalize_name(alias): aliases[1] for aliases in COUNTRIES.values() for alias in aliases
    }
    country, _, subdivision = (
        (name, "", "") if normalize_name(name) in codes else name.partition("-")
    )
    try:
        calendar = holidays.country_holidays(
            codes[normalize_name(country)],
            subdiv=subdivision or None,
            years=years,
            language="en_US",
        )
    except (KeyError, NotImplementedError):
        return {}
    return {date.isoformat(): holiday for date, holiday in sorted(calendar.items())}


def _build_covariate(
    dates: Mapping[str, Mapping[str, str]], grid: TimeGrid, country_indices: np.ndarray
) -> Covariate:
    categories = (DISABLED, *sorted({name for each in dates.values() for name in each.values()}))
    values = np.zeros((len(grid.times), len(dates)), np.float32)
    for index, names in enumerate(dates.values()):
        for date, name in names.items():
            start = np.datetime64(date, "s").astype(np.int64)
            first_step = grid.bounds[1:].searchsorted(start, side="right")
            end_step = grid.times.searchsorted(start + SECONDS_PER_DAY)
            values[first_step:end_step, index] = categories.index(name)
    return Covariate(values[:, country_indices] if len(dates) > 1 else values, "known", categories)
