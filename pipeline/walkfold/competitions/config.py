"""The `[data]` and `[api]` settings: the training files and the submission API."""

from dataclasses import dataclass, field
from typing import Literal

from walkfold_features import WalkfoldError
from walkfold_features.frames.temporal import BUSINESS_DAY, MONTHS, parse_time_zone
from walkfold_features.windows import is_duration, to_nanoseconds

SAMPLE_SUBMISSION = "sample_submission.csv"


@dataclass(frozen=True)
class SideTableConfig:
    """A `[data.tables.NAME]` table: values that features read through `table_col`, each from
    the time at which it becomes known."""

    file: str | None = None
    """The file that holds it, unless it is taken from the training rows or given as a frame."""
    columns: tuple[str, ...] = ()
    """The columns of the training rows that the API reveals later, such as the label."""
    delay: int | str = 0
    """A row becomes known when the period this many after its own begins. It may also be a
    duration such as "28d", or name the column that holds each row's delay. A file of lower
    frequency than the rows is delayed by one of its periods by default."""
    period: str | None = None
    """A duration such as "1d", to whose multiples times are rounded down before the delay. The
    default is `frequency`, or else one unit of the first time column."""
    known_at: str | None = None
    """The file's column of times at which its rows become known, in place of a delay."""
    known_with: str | None = None
    """A column, such as a batch number, that the file shares with the training rows. A row
    becomes known with the first training row that has the same value."""
    frequency: str | None = None
    """The period that `delay` counts: a duration, "1bd" for business days, or months such as
    "1mo". Inferred as the longer of the table's period and the rows'."""
    time_zone: str | None = None
    """The zone of the naive times, where only one of this table and the rows has zoned times."""

    def __post_init__(self) -> None:
        if self.file and self.columns:
            raise WalkfoldError(
                f"A side table comes from a file or from columns of the training rows, but has "
                f"file = {self.file!r} and columns = {list(self.columns)}. Keep one of them."
            )
        min_delay = 1 if self.columns else 0
        if self.time_zone is not None:
            parse_time_zone(self.time_zone)
        frequency = self.frequency or BUSINESS_DAY
        is_calendar_frequency = frequency == BUSINESS_DAY or MONTHS.fullmatch(frequency)
        if not (is_calendar_frequency or (is_duration(frequency) and to_nanoseconds(frequency))):
            raise WalkfoldError(
                f'frequency must be a positive duration, "1bd" or months, not {frequency!r}. '
                'Write it like "1h", "7d" or "3mo".'
            )
        delay = to_nanoseconds(str(self.delay)) if self.delay_is_duration else self.delay
        if isinstance(delay, int) and delay < min_delay:
            raise WalkfoldError(
                f"The side table of {self.file or list(self.columns)} needs a delay of at least "
                f"{min_delay}, not {self.delay}, or features would read the future. "
                "Set delay to the number of periods that the API waits."
            )
        timings = [self.delay, self.known_at, self.known_with]
        if sum(map(bool, timings)) > 1:
            raise WalkfoldError(
                f"The side table of {self.file or list(self.columns)} sets more than one of "
                "delay, known_at and known_with. Keep one."
            )

    @property
    def has_period_delay(self) -> bool:
        """Whether the first time column alone determines when a row becomes known."""
        return bool(self.delay) and not (self.period or self.frequency or self.delay_is_duration)

    @property
    def delay_is_duration(self) -> bool:
        return isinstance(self.delay, str) and is_duration(self.delay)

    @property
    def delay_column(self) -> str | None:
        return self.delay if isinstance(self.delay, str) and not self.delay_is_duration else None

    def get_file_name(self, name: str) -> str:
        return self.file or f"{name}.csv"


@dataclass(frozen=True)
class DataConfig:
    """The `[data]` table. File names are relative to the source directory."""

    time: str | dict[str, int] | None = None
    """The time column, or several with the time that one unit of each spans, as in
    `{date_id = 86400, seconds = 1}`. Inferred by default."""
    asset: str | tuple[str, ...] | None = None
    """The column or columns that name a series, or [] for a single series. Inferred by default."""
    time_unit: Literal["d", "s", "ms", "us", "ns"] | None = None
    """The unit of an integer time. Without it, such times only give an order."""
    weight: str | None = None
    """The column of row weights, in the rows or in the asset table."""
    train: str | None = None
    """The file or directory of training rows. If it is absent, the same name in another format
    is used. The default is every table in the source directory."""
    supplements: tuple[str, ...] = ()
    """Files of further rows, used where they exist. They may overlap the training rows."""
    labels: str | None = None
    """A separate file of labels: by time and asset, or with one column for each asset."""
    assets: str | None = None
    """A file with one row for each asset, whose numbers and text are joined to the rows."""
    layout: Literal["long", "wide"] = "long"
    """Whether a row holds one asset's values, or one time step's values for all assets."""
    wide_names: str = "{asset}"
    """How wide columns are named, such as "{asset}_{column}". Columns that do not match apply
    to all assets. Without "{column}", the value column is named `target.of`."""
    future_columns: tuple[str, ...] = ()
    """Patterns for the columns that only training rows hold. Features may not read them.
    Columns that the test file lacks or leaves empty are added automatically."""
    known_columns: tuple[str, ...] | None = None
    """Patterns for the columns that are known at prediction time, whatever their names, the test
    file or the leak check suggest."""
    tables: dict[str, SideTableConfig] = field(default_factory=dict)
    """Side tables by name."""
    time_zone: str | None = None
    """The zone of calendar features, durations in days and dates in settings, such as
    "America/New_York" or "+05:30". Inferred from zoned times. Naive times are local to it."""

    def __post_init__(self) -> None:
        if self.time_zone is not None:
            parse_time_zone(self.time_zone)
        if "{asset}" not in self.wide_names:
            raise WalkfoldError(
                f"data.wide_names must contain the placeholder {{asset}}, but is "
                f'{self.wide_names!r}. Write it like "{{asset}}_{{column}}".'
            )
        if self.layout == "wide" and self.time is None:
            raise WalkfoldError("A wide layout needs its time column named. Set data.time.")
        if self.layout == "wide" and not isinstance(self.asset, str):
            object.__setattr__(self, "asset", "asset")


@dataclass(frozen=True)
class ApiConfig:
    """The `[api]` table."""

    style: Literal["files", "loop", "server"] = "files"
    """A test file to a submission file, `iter_test` and `predict`, or `kaggle_evaluation`."""
    slug: str | None = None
    """The competition's URL slug on Kaggle."""
    module: str | None = None
    """The module that holds `make_env` or the server class."""
    server: str | None = None
    """The name of the server class."""
    frames: tuple[str, ...] = ("test",)
    """Names for the frames of a call, in order and without a loop's answer frame. The first
    holds the rows to predict. One named like a side table feeds that table."""
    rename: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each frame, the API's column names and what the training files call them."""
    answer: Literal["column", "rank", "wide", "number"] = "column"
    """A value for each row, ranks from 0 for the highest prediction, one row with a column for
    each asset, or a bare number."""
    columns: tuple[str, ...] = ("target",)
    """The answer's column. Classes answer with one probability in each of several columns, or
    in one column with the likeliest class (under log loss or AUC, the probability of class 1)."""
    ids: tuple[str, ...] = ("row_id",)
    """The columns of the test rows that the answer repeats."""
    bounds: tuple[float, float] | None = None
    """The minimum and maximum valid prediction."""
    fallback: float = 0.0
    """The value submitted for a row that cannot be predicted."""
    must_vary: bool = False
    """Whether the metric is undefined on a call whose answers are all equal."""
    restarts_clock: bool = False
    """Whether test times may count from zero again although they follow the training rows."""
    max_gap: int | str | None = None
    """A longer step from one call's last time to the next's, in units of time or as a duration,
    is logged as a gap."""
    examples: dict[str, str] = field(default_factory=dict)
    """The example file of each frame. The "files" style reads its test rows from here."""
    group: tuple[str, ...] = ()
    """The columns that identify a call in those files, and in training rows that have them.
    The default is a call for each time step."""
    types: dict[str, str] = field(default_factory=dict)
    """The numpy dtypes of the API's test columns, for the simulator."""
    local_paths: tuple[str, ...] = (".",)
    """The paths passed to the server's local gateway, relative to the competition's directory."""
    time_limit: float | None = None
    """Seconds allowed for the whole submission."""
    call_limit: float | None = None
    """Seconds allowed for each call after the first."""
    hidden_steps: int | None = None
    """The approximate number of calls in the hidden test."""

    def __post_init__(self) -> None:
        required = {"files": (), "loop": ("module",), "server": ("module", "server")}[self.style]
        for name in (*required, "frames", "columns"):
            if not getattr(self, name):
                raise WalkfoldError(f"A {self.style!r} API needs api.{name}. Set it.")
        if unknown_frames := sorted({*self.rename, *self.examples} - {*self.frames}):
            raise WalkfoldError(
                f"api.rename and api.examples are keyed by the names in api.frames, "
                f"{list(self.frames)}, but mention {unknown_frames[0]!r}. Correct the name, or "
                "add the frame."
            )
        if self.answer in ("number", "wide") and self.style != "server":
            raise WalkfoldError(
                f"Only a server takes a {self.answer!r} answer, and this API's style is "
                f'{self.style!r}. Set api.answer = "column".'
            )
        if self.bounds and not self.bounds[0] <= self.fallback <= self.bounds[1]:
            raise WalkfoldError(
                f"api.fallback must be a valid answer, but {self.fallback} is outside api.bounds "
                f"{list(self.bounds)}. Choose one between them."
            )

    @property
    def output(self) -> str:
        """The name of the submission file."""
        return "submission.parquet" if self.style == "server" else "submission.csv"

    @property
    def test_file(self) -> str:
        return self.examples.get(self.frames[0], "test.csv")
