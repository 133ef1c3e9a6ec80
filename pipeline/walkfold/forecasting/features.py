"""Default features, generated from the frequency, the seasons and the covariates' roles.

Every feature of the target is normalized by the series' level at the origin, so that one model
serves series of any size. The target is normalized in the same way.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import and_

import numpy as np

from walkfold.forecasting.panel import ForecastPanel
from walkfold.metrics import Metric
from walkfold_features import (
    Expr,
    calendar,
    col,
    horizon,
    lit,
    mean_horizontal,
    min_horizontal,
    step_number,
    time_value,
    when,
)
from walkfold_features.expr.expr import deserialize_graph, serialize_graph
from walkfold_features.serialization.archive import StateDict

DAY_SECONDS = 86_400
MIN_YEARLY_SEASON_SECONDS = 300 * DAY_SECONDS
MAX_GROUP_COUNT = 3
MAX_EXPANDED_COVARIATE_COUNT = 12
MAX_DISCRETE_VALUE_COUNT = 12
MIN_CLOSED_CELL_COUNT, MIN_CLOSED_ZERO_FRACTION = 20, 0.999
MIN_ZERO_FRACTION = MIN_NEGATIVE_FRACTION = 0.02

ESTIMATE_PREFIXES = ("mean_", "median_", "ewm_", "seasonal_", "yearly_")
"""Features that estimate the normalized target by themselves."""
CHANGE_PREFIXES = ("change_",)
"""Features that are differences of two normalized values."""
NOISE_FEATURES = re.compile(
    r"(median|std|zero|volatility|change)_.*|mean_[123]|seasonal_\d+_(lag|drift|median).*"
)
"""Features that depend on the noise of single values, which a sequence of forecasts lacks."""

EXPRESSION_FIELDS = ("features", "baselines", "references", "definitions")

NamedExpressions = Iterator[tuple[str, Expr]]


@dataclass(frozen=True)
class FeaturePlan:
    features: dict[str, Expr]
    baselines: dict[str, Expr]
    """Naive forecasts, in the target's units."""
    references: dict[str, Expr]
    """`level` and `scale` normalize the target, `volatility` is the typical normalized error,
    and the target is 0 wherever `is_open` is."""
    definitions: dict[str, Expr]
    """Names for the subexpressions that most features contain."""
    log_target: bool
    is_non_negative: bool

    def to_stored(self) -> StateDict:
        stored: StateDict = {name: serialize_graph(vars(self)[name]) for name in EXPRESSION_FIELDS}
        return stored | {"log_target": self.log_target, "is_non_negative": self.is_non_negative}

    @classmethod
    def from_stored(cls, stored: StateDict) -> "FeaturePlan":
        expressions = {name: deserialize_graph(stored[name]) for name in EXPRESSION_FIELDS}
        return cls(
            **expressions,
            log_target=stored["log_target"],
            is_non_negative=stored["is_non_negative"],
        )


def build_feature_plan(panel: ForecastPanel, metric: Metric) -> FeaturePlan:
    """Return the default features for `panel`."""
    builder = _FeatureBuilder(panel, metric)
    return FeaturePlan(
        dict(builder.build_features()),
        dict(builder.build_baselines()),
        builder.build_references(),
        {"value": builder.value, "level": builder.level, "scale": builder.scale},
        builder.log_target,
        builder.is_non_negative,
    )


def get_yearly_season_length(panel: ForecastPanel) -> int | None:
    """Return the season that spans a year, unless it has so few steps that it counts as short."""
    lengths = (length for length in panel.season_lengths if length > MAX_DISCRETE_VALUE_COUNT)
    return next((n for n in lengths if n * panel.step_seconds >= MIN_YEARLY_SEASON_SECONDS), None)


def _rolling_mean(values: Expr, window: int) -> Expr:
    return values if window == 1 else values.rolling_mean(window, min_samples=1)


def _count_steps_since(condition: Expr) -> Expr:
    latest = when(condition).then(step_number()).forward_fill()
    return step_number() - latest


def _get_distinct_values(grid: np.ndarray) -> np.ndarray:
    """Return those of about 500 series, which is enough to tell flags from continuous values."""
    values = np.unique(grid[:, :: max(1, grid.shape[1] // 500)])
    return values[~np.isnan(values)]


class _FeatureBuilder:
    def __init__(self, panel: ForecastPanel, metric: Metric) -> None:
        self.panel = panel
        self.year = get_yearly_season_length(panel)
        self.seasons = [length for length in panel.season_lengths if length != self.year]
        self.period = self.seasons[0] if self.seasons else 2
        """The unit of window lengths."""
        week = self.seasons[-1] if len(self.seasons) > 1 else 0
        self.window = week or (4 * self.period if self.seasons else 8)
        """The steps over which the level is measured."""

        # A few returns in sales data do not make the target a signed quantity.
        negative_count, positive_count = (panel.target < 0).sum(), (panel.target > 0).sum()
        is_signed = bool(negative_count > MIN_NEGATIVE_FRACTION * positive_count)
        self.is_non_negative = not is_signed
        self.log_target = metric.log_target and not is_signed

        self.raw = raw = col(panel.target_name)
        self.closures = dict(self._find_closures())
        is_open = (col(name).fill_null(value + 1) != value for name, value in self.closures.items())
        self.is_open = reduce(and_, is_open, lit(1))
        ignores_zeros = metric.ignores_zero_target
        self.has_zeros = not (ignores_zeros or self.closures) and bool(
            (panel.target == 0).sum() > MIN_ZERO_FRACTION * positive_count
        )
        # Zeros before the first other value mean that the series had not started.
        is_valid = raw != 0 if ignores_zeros else raw.abs().cum_max() > 0
        valid = when(is_valid, self.is_open).then(raw).otherwise(None)
        self.value = valid.clip(0).log1p() if self.log_target else valid
        self.slow_mean = self.value.ewm_mean(half_life=4 * self.window)
        self.std = self.value.rolling_std(2 * self.window, min_samples=2)

        level = _rolling_mean(self.value, self.window).forward_fill()
        if not self.log_target:
            level = 0.8 * level + 0.2 * self.slow_mean
        self.level = self._fill_from_groups(level.fill_null(raw.cum_mean()))
        size = self._fill_from_groups(self.std.forward_fill()) if is_signed else self.level.abs()
        size = size + 0.01 * size.cs_mean()
        self.scale = lit(1) if self.log_target else when(size > 0).then(size).otherwise(1)

    @cached_property
    def groups(self) -> list[str]:
        """The static categories that pool several series: keys first, then the finest."""
        panel = self.panel
        sizes = {
            name: len(covariate.categories)
            for name, covariate in panel.covariates.items()
            if covariate.role == "static" and covariate.categories
        }
        names = [name for name, size in sizes.items() if 2 <= size <= panel.series_count / 3]
        names.sort(key=lambda name: (name not in panel.series_keys, -sizes[name]))
        return names[:MAX_GROUP_COUNT]

    def build_references(self) -> dict[str, Expr]:
        errors = [self._measure_volatility(length) for length in self.seasons]
        return {
            "level": self.level.at_origin(),
            "scale": self.scale.at_origin(),
            "volatility": min_horizontal(errors) if errors else lit(1),
            "is_open": self.is_open,
        }

    def build_baselines(self) -> NamedExpressions:
        valid = when(self.is_open).then(self.raw).otherwise(None)
        last, mean = valid.forward_fill(), _rolling_mean(valid, self.window).forward_fill()
        yield "naive", last
        yield "moving_average", mean
        for index, length in enumerate(self.panel.season_lengths):
            suffix = f"_{length}" if index else ""
            yield f"seasonal_naive{suffix}", valid.seasonal_lag(length).fill_null(mean)
        for length in self.seasons[:1]:
            same_phase = _rolling_mean(valid, 4).over(step_number() % length)
            yield "seasonal_moving_average", same_phase.fill_null(mean)

    def build_features(self) -> NamedExpressions:
        yield "horizon", horizon()
        yield "level", self.level.at_origin()
        yield from self._build_history_features()
        for length in self.seasons:
            yield from self._build_seasonal_features(length)
        if self.year:
            yield from self._build_yearly_features(self.year)
        yield from self._build_calendar_features()
        expanded_count = 0
        for name, covariate in self.panel.covariates.items():
            if covariate.role != "past" or covariate.categories:
                yield name, col(name)
            if covariate.role == "past" and not covariate.categories:
                usual = col(name).abs().ewm_mean(half_life=2 * self.window)
                yield f"{name}_trend", _rolling_mean(col(name), self.period) / usual
            if covariate.role == "known" and expanded_count < MAX_EXPANDED_COVARIATE_COUNT:
                expanded = list(self._expand_known_covariate(name))
                expanded_count += bool(expanded)
                yield from expanded

    def _build_history_features(self) -> NamedExpressions:
        value, period, window = self.value, self.period, self.window
        windows = {1, 2, 3, period, 2 * period, 4 * period, 8 * period, self.year or 1}
        for length in sorted(windows):
            yield f"mean_{length}", self._normalize(_rolling_mean(value, length).at_origin())
        for half_life in (period, 4 * window, 16 * window):
            yield f"ewm_{half_life}", self._normalize(value.ewm_mean(half_life=half_life))
        yield f"median_{window}", self._normalize(value.rolling_median(window, min_samples=1))
        yield f"std_{2 * window}", self.std / self.scale.at_origin()
        yield "age", value.cum_count().clip(None, 8 * window)
        yield "zero_run_length", _count_steps_since(value != 0).at_origin()
        for half_life in (period, 2 * window) if self.has_zeros else ():
            yield f"zero_fraction_{half_life}", (value == 0).ewm_mean(half_life=half_life)
        for group in self.groups:
            level = self.level.cs_mean(by=group)
            for label, mean in (("fast", _rolling_mean(value, period)), ("slow", self.slow_mean)):
                yield f"trend_{label}_by_{group}", self._compare(mean.cs_mean(by=group), level)

    def _build_seasonal_features(self, length: int) -> NamedExpressions:
        value, phase = self.value, step_number() % length
        change = value.diff(length)
        mean_change = _rolling_mean(change, length)
        latest, cycle_count = value.seasonal_lag(length), (horizon() / length).ceil()
        estimates = {
            "lag_1": latest,
            "lag_2": value.seasonal_lag(length, cycles=2),
            "mean": _rolling_mean(value, 4).over(phase),
            "median": value.rolling_median(7, min_samples=1).over(phase),
            "drift": latest + cycle_count * mean_change,
            "drift_last": latest + cycle_count * change,
        }
        for label, estimate in estimates.items():
            yield f"seasonal_{length}_{label}", self._normalize(estimate)
        yield f"seasonal_{length}_profile", self._estimate_profile([phase], half_life=12)
        yield f"change_{length}", change / self.scale.at_origin()
        yield f"change_{length}_mean", mean_change / self.scale.at_origin()
        yield f"volatility_{length}", self._measure_volatility(length)

    def _build_yearly_features(self, year: int) -> NamedExpressions:
        value, radius = self.value, self.period // 2
        smooth = _rolling_mean(value, 2 * radius + 1)

        def measure_change(values: Expr, base: Expr, lead: int = 0, year_count: int = 3) -> Expr:
            """From `base` at the origin to `values` at the target, in earlier years."""
            lags = range(year, year * year_count + 1, year)
            return mean_horizontal(
                self._compare(values.seasonal_lag(lag - lead), base.shift(lag).at_origin())
                for lag in lags
            )

        yield "yearly_lag", self._normalize(value.seasonal_lag(year))
        yield "yearly_smooth", self._normalize(smooth.seasonal_lag(year - radius))
        if not self.seasons:  # Holidays move between weeks.
            yield "yearly_next", self._normalize(value.seasonal_lag(year - 1))
            yield "yearly_previous", self._normalize(value.seasonal_lag(year + 1))
        yield "yearly_change", measure_change(value, self.level, year_count=1)
        yield "yearly_change_smooth", measure_change(smooth, self.level, radius)
        wide = _rolling_mean(value, self.window)
        yield "yearly_change_wide", measure_change(wide, self.level, self.window // 2)
        recent = _rolling_mean(value, 2 * self.period if self.seasons else self.window)
        yield "level_last_year", self._normalize(self.level.shift(year))
        yield "growth", self._compare(recent.at_origin(), recent.shift(year).at_origin())
        for group in [None, *self.groups] if self.panel.series_count > 1 else []:
            pooled, level = value.cs_mean(by=group), self.level.cs_mean(by=group)
            suffix = f"by_{group}" if group else "overall"
            yield f"yearly_change_{suffix}", measure_change(pooled, level)
            yield (
                f"yearly_change_smooth_{suffix}",
                measure_change(smooth.cs_mean(by=group), level, radius),
            )
        # A year's mean has no seasonality and little noise; all series together add the season.
        annual = _rolling_mean(value, year)
        index = measure_change(value.cs_mean(), annual.cs_mean(), year_count=2)
        expected = annual + index if self.log_target else annual + index * annual.abs()
        yield "yearly_pooled", self._normalize(expected)

    def _build_calendar_features(self) -> NamedExpressions:
        seconds = self.panel.step_seconds
        if not seconds:
            yield from ((f"phase_{n}", time_value() % n) for n in self.panel.season_lengths)
            return
        is_used = {
            "second_of_day": seconds < DAY_SECONDS,
            "weekday": seconds < 7 * DAY_SECONDS,
            "day": DAY_SECONDS <= seconds < 28 * DAY_SECONDS,
            "ordinal_day": seconds < MIN_YEARLY_SEASON_SECONDS,
        }
        yield from ((f"calendar_{part}", calendar(part)) for part in is_used if is_used[part])

    def _expand_known_covariate(self, name: str) -> NamedExpressions:
        covariate, values = self.panel.covariates[name], col(name)
        distinct = _get_distinct_values(covariate.values)
        is_intraday = 0 < self.panel.step_seconds < DAY_SECONDS
        is_event = bool(covariate.categories) and np.isnan(covariate.values).mean() > 0.5
        is_flag = len(distinct) == 2 and not is_event
        if is_flag or covariate.categories:
            event = values.is_not_null() if is_event else values
            offset = self.period if is_intraday else 1
            yield f"{name}_lag", event.shift(offset)
            yield f"{name}_lead", event.lead(offset).fill_null(event)
        elif len(distinct) > MAX_DISCRETE_VALUE_COUNT:
            usual = {
                "origin": _rolling_mean(values, self.window).at_origin(),
                "usual": values.ewm_mean(half_life=4 * self.window),
            }
            for label, base in usual.items():
                yield f"{name}_vs_{label}", values / base if distinct[0] > 0 else values - base
        if is_flag:
            yield from self._expand_flag(name)
        elif is_intraday and not covariate.categories:
            yield f"{name}_recent", _rolling_mean(values, 4)

    def _expand_flag(self, name: str) -> NamedExpressions:
        flag = col(name)
        recent = _rolling_mean(flag, self.period)
        yield f"{name}_recent", recent.shift(1)
        yield f"{name}_upcoming", recent.lead(self.period).fill_null(recent)
        yield f"{name}_run_length", _count_steps_since(flag.diff() != 0).clip(None, self.window)
        if name in self.closures:
            return
        yield f"{name}_at_origin", _rolling_mean(flag, self.window).at_origin()
        if self.year:
            yield f"{name}_last_year", flag.seasonal_lag(self.year)
        for length in self.seasons[:1]:
            keys = [step_number() % length, flag]
            mean = self.value.ewm_mean(half_life=2).over(*keys)
            yield f"seasonal_mean_by_{name}", self._normalize(mean)
            yield f"seasonal_profile_by_{name}", self._estimate_profile(keys, half_life=8)

    def _find_closures(self) -> Iterator[tuple[str, float]]:
        """Yield each known flag with the value under which the target is always 0."""
        target = self.panel.target
        for name, covariate in self.panel.covariates.items():
            distinct = _get_distinct_values(covariate.values) if covariate.role == "known" else ()
            for value in distinct if len(distinct) == 2 else ():
                is_selected = (covariate.values == value) & ~np.isnan(target)
                count, zero_count = is_selected.sum(), (is_selected & (target == 0)).sum()
                if zero_count >= max(MIN_CLOSED_CELL_COUNT, MIN_CLOSED_ZERO_FRACTION * count):
                    yield name, float(value)

    def _fill_from_groups(self, values: Expr) -> Expr:
        """Give a series without history the mean of its group."""
        for group in [*self.groups[:1], None]:
            values = values.fill_null(values.cs_mean(by=group))
        return values

    def _normalize(self, values: Expr) -> Expr:
        return (values - self.level.at_origin()) / self.scale.at_origin()

    def _compare(self, values: Expr, base: Expr) -> Expr:
        if self.log_target:
            return values - base
        return (values - base) / (base.abs() if self.is_non_negative else self.scale.at_origin())

    def _measure_volatility(self, length: int) -> Expr:
        error = self.value.diff(length).abs().ewm_mean(half_life=self.window)
        return error / self.scale.at_origin()

    def _estimate_profile(self, keys: list[Expr], half_life: int) -> Expr:
        """Return the usual normalized deviation from the level, among steps with equal `keys`."""
        # `over` would also partition the windows of the level, so it is applied to a placeholder.
        mean = lit(0).ewm_mean(half_life=half_life).over(*keys)
        deviation = (self.value - self.level) / self.scale
        return Expr(mean.operator, [deviation], mean.arguments, mean.by)
