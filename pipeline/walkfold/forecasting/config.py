"""The `[forecast]` table."""

from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any, Literal

from walkfold_features import WalkfoldError
from walkfold_features.errors import require_positive

ColumnRole = Literal["static", "known", "past", "ignored"]
DISABLED = "none"


@dataclass(frozen=True)
class ForecastConfig:
    """The `[forecast]` table. Unset values are inferred from the files, which are named with or
    without their suffix."""

    train: str | None = None
    """The file that holds the target's history."""
    test: str | None = None
    """The file of rows to forecast. Without one, they come from the sample or from `horizon`."""
    sample_submission: str | None = None
    """The file that sets the submission's columns, row order and ids, or "none"."""
    tables: tuple[str, ...] | None = None
    """The side tables. By default, every other file that shares keys with the training rows."""
    target: str | tuple[str, ...] | None = None
    """The column to forecast. Several columns become separate series of one model."""
    time: str | dict[str, int] | None = None
    """The time column, or several with their strides, as in `data.time`."""
    series: tuple[str, ...] | None = None
    """The columns that identify a series, or [] for a single series."""
    frequency: str | int | None = None
    """The time step: a duration such as "1h" or "7d", "1bd" for business days, months such as
    "3mo", or an integer where time is one."""
    seasons: tuple[int, ...] | None = None
    """The season lengths, in time steps."""
    horizon: int | None = None
    """The number of time steps to forecast, if there is no test file or sample submission."""
    absent_rows: Literal["missing", "zero"] | None = None
    """The target of a time step without a row, after a series' first row. By default "zero" if
    the target is a count whose zeros were evidently omitted."""
    roles: dict[str, ColumnRole] = field(default_factory=dict)
    """By column: "static" (constant within a series), "known" (in advance), "past" (observed up
    to the forecast origin) or "ignored"."""
    holidays: str | None = None
    """A country such as "DE", "Germany" or "DE-BY", a static column of countries, or "none". By
    default, a column named country."""
    holiday_dates: dict[str, dict[str, str]] = field(default_factory=dict)
    """Holiday names by country and ISO date. A run fills in the countries that are absent."""
    weight: str | None = None
    """The column of the metric's weights, or "none". By default, a column named weight."""
    weight_map: dict[str, float] = field(default_factory=dict)
    """The weight for each value of that column, such as `{true = 5}`. Other values weigh 1."""
    id_columns: tuple[str, ...] | None = None
    """The test file's columns that the submission repeats, if there is no sample submission."""
    quantiles: tuple[float, ...] | None = None
    """The quantiles to forecast. By default, those that the sample submission names."""
    hierarchy: tuple[tuple[str, ...], ...] | None = None
    """The aggregation levels that "wrmsse" scores, each as a list of static columns."""
    value_column: str | None = None
    """The column, such as a price, that converts units to the value that weights a series."""
    backtests: int | None = None
    """The number of backtest folds."""
    strategies: tuple[Literal["direct", "residual", "recursive"], ...] | None = None
    """How tree models forecast. By default, all three are blended."""
    fit_per_origin: bool = False
    """Where test blocks lie between training blocks, fit each block's models on earlier rows."""

    def __post_init__(self) -> None:
        require_positive(self, "forecast", "frequency", "horizon", "backtests")
        if self.seasons and min(self.seasons) < 2:
            raise WalkfoldError(
                f"forecast.seasons must be lengths of at least 2 steps, not {list(self.seasons)}. "
                "Set it to [] for no seasons."
            )
        if any(lower >= upper for lower, upper in pairwise((0, *(self.quantiles or ()), 1))):
            raise WalkfoldError(
                f"forecast.quantiles must ascend between 0 and 1, but is {self.quantiles}. "
                "Write it like [0.1, 0.5, 0.9]."
            )
        if self.weight_map and not self.weight:
            raise WalkfoldError("forecast.weight_map requires a column. Set forecast.weight.")

    def to_stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "ForecastConfig":
        """Keys that older runs lack keep their defaults."""
        return cls(**{key: _convert_lists(value) for key, value in stored.items()})


def _convert_lists(value: Any) -> Any:
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value
