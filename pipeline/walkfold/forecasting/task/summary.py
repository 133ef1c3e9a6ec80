"""Describes an inferred task, for the user to check."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from walkfold.forecasting.config import DISABLED, ForecastConfig
from walkfold.forecasting.panel import ForecastPanel

MAX_LISTED_COLUMNS = 12
ROLE_LABELS = {"static": "Static", "known": "Known", "past": "Past only"}


def describe_task(
    config: ForecastConfig,
    panel: ForecastPanel,
    table_usage: Mapping[str, str],
    revealed_count: int,
) -> str:
    facts = _list_facts(config, panel, table_usage, revealed_count)
    lines = (f"  {label:<10} {text}" for label, text in facts)
    return "\n".join([f"Forecasting {panel.target_name!r}", *lines])


def _list_facts(
    config: ForecastConfig,
    panel: ForecastPanel,
    table_usage: Mapping[str, str],
    revealed_count: int,
) -> Iterator[tuple[str, str]]:
    def format_span(steps: np.ndarray) -> str:
        ends = panel.times[[steps.min(), steps.max()]].tolist()
        return " to ".join(str(time).removesuffix(" 00:00:00") for time in ends)

    is_observed, horizons = ~np.isnan(panel.target), panel.test_rows.horizons
    new_count = np.count_nonzero(~is_observed.any(axis=0))
    by_keys = f" by {', '.join(panel.series_keys)}" if panel.series_keys else ""
    yield (
        "Series",
        f"{panel.series_count:,}{by_keys}"
        + (f", {new_count:,} without history" if new_count else ""),
    )
    seasons = ", ".join(map(str, panel.season_lengths)) or "none"
    yield "Time", f"{panel.time_name}, in steps of {config.frequency}; seasons: {seasons}"
    train_span = format_span(np.flatnonzero(is_observed.any(axis=1)))
    absent = f"absent rows are {config.absent_rows}"
    yield "Train", f"{np.count_nonzero(is_observed):,} values, {train_span}; {absent}"
    ahead = f"{horizons.min()} to {horizons.max()} steps ahead"
    yield "Test", f"{len(horizons):,} values, {format_span(panel.test_steps)}; {ahead}"
    if revealed_count:
        yield "Revealed", f"{revealed_count:,} more test values, submitted from the training data"
    for role, label in ROLE_LABELS.items():
        covariates = {name: each for name, each in panel.covariates.items() if each.role == role}
        if names := [name for name in covariates if name not in panel.series_keys]:
            yield label, _format_names(names)
    for name, usage in table_usage.items():
        yield "Table", f"{name}: {usage}"
    if config.holidays != DISABLED:
        yield (
            "Holidays",
            _format_names([name for name, dates in config.holiday_dates.items() if dates]),
        )
    if config.weight != DISABLED:
        yield "Weight", str(config.weight)
    if config.quantiles:
        yield "Quantiles", ", ".join(map(str, config.quantiles))


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_COLUMNS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:MAX_LISTED_COLUMNS]) + suffix
