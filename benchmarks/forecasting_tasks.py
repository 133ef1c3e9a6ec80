"""The forecasting tasks as arrays for the peers, read independently of walkfold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import REAL_DATA

COMPETITIONS = REAL_DATA / "competitions"
BIKE_TRAINING_HOURS = 19 * 24
M5_HORIZON, M5_HISTORY_DAYS = 28, 730


@dataclass(frozen=True)
class Grid:
    """Series by time step, aligned so that every series has its forecast origin in one column."""

    history: np.ndarray
    """[series, history steps], NaN where absent."""
    test_series: np.ndarray
    test_step: np.ndarray
    """With `test_series`, the index in the forecast of each submission cell, in row-major order."""
    static: dict[str, np.ndarray]
    """Category codes by series."""
    known: dict[str, np.ndarray] = field(default_factory=dict)
    """Covariates that broadcast to [series, history steps + horizon]."""
    calendar: dict[str, np.ndarray] = field(default_factory=dict)
    """Parts of the date, in the same shape."""

    @property
    def horizon(self) -> int:
        return int(self.test_step.max()) + 1


@dataclass(frozen=True)
class Task:
    name: str
    keys: list[str]
    """The submission's id columns."""
    seasons: tuple[int, ...]
    load_grid: Callable[[Task], Grid]
    metric: str
    """walkfold's name for the metric that it trains for."""
    settings: str = ""
    """The `[forecast]` table, where the metric needs one."""

    @property
    def directory(self) -> Path:
        return COMPETITIONS / self.name

    @cached_property
    def sample(self) -> pl.DataFrame:
        return pl.read_csv(next(self.directory.glob("sample*.csv")))

    @cached_property
    def grid(self) -> Grid:
        return self.load_grid(self)

    def read_table(self, stem: str) -> pl.DataFrame:
        path = next(self.directory.glob(f"{stem}.*"))
        if path.suffix == ".parquet":
            return pl.read_parquet(path)
        return pl.read_csv(path, null_values="NA", infer_schema_length=None)

    def align_rows(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return the row of `table` for each row of the sample submission."""
        rows = self.sample.select(self.keys).join(
            table, on=self.keys, maintain_order="left", validate="1:1"
        )
        if not len(rows) == len(table) == len(self.sample):
            raise ValueError(
                f"{self.name}: expected the sample's {len(self.sample)} ids, got {len(table)} rows "
                f"of which {len(rows)} match"
            )
        return rows

    def get_cells(self, table: pl.DataFrame) -> np.ndarray:
        """Return the values of a submission or solution, in the sample's row-major order."""
        columns = self.sample.drop(self.keys).columns
        return self.align_rows(table).select(columns).cast(pl.Float64).to_numpy().ravel()


def encode_values(column: pl.Series) -> np.ndarray:
    is_text = column.dtype == pl.String
    return (column.fill_null("").rank("dense") if is_text else column).cast(pl.Float32).to_numpy()


def compute_calendar(dates: np.ndarray) -> dict[str, np.ndarray]:
    date = pl.Series(dates.ravel().astype("datetime64[D]")).dt
    parts = ("weekday", "day", "week", "month", "ordinal_day", "year")
    return {part: getattr(date, part)().to_numpy().reshape(dates.shape) for part in parts}


def pivot_rows(
    rows: pl.DataFrame, target: str, static: Sequence[str], known: Sequence[str] = ()
) -> Grid:
    """`rows` has `offset`, the steps since the first forecast step, and test rows in order."""
    series = rows.select(pl.struct(static).rank("dense") - 1).to_series().to_numpy()
    offset = rows["offset"].to_numpy()
    step = offset - offset.min()

    def pivot_column(name: str) -> np.ndarray:
        values = np.full((series.max() + 1, step.max() + 1), np.nan, np.float32)
        values[series, step] = encode_values(rows[name])
        return values

    first_rows, is_test = np.unique(series, return_index=True)[1], offset >= 0
    return Grid(
        pivot_column(target)[:, : -offset.min()],
        series[is_test],
        offset[is_test],
        {name: encode_values(rows[name].gather(first_rows)) for name in static},
        {name: pivot_column(name) for name in known},
    )


def read_rows(task: Task, **test_ids: pl.Expr) -> pl.DataFrame:
    test = task.align_rows(task.read_table("test").with_columns(**test_ids))
    parts = [task.read_table("train"), test.with_columns(is_test=True)]
    return pl.concat(parts, how="diagonal_relaxed")


def pivot_dated_rows(
    rows: pl.DataFrame, time: str, step_days: int, *columns: Sequence[str]
) -> Grid:
    date = pl.col(time).str.to_date()
    rows = rows.with_columns(
        date, offset=(date - date.filter("is_test").min()).dt.total_days() // step_days
    )
    dates = pl.date_range(rows[time].min(), rows[time].max(), f"{step_days}d", eager=True)
    return replace(pivot_rows(rows, *columns), calendar=compute_calendar(dates.to_numpy()))


def build_wide_grid(history: np.ndarray, horizon: int, static: pl.DataFrame) -> Grid:
    """Zeros before a series' first sale count as absent."""
    history = np.where(np.maximum.accumulate(history > 0, axis=1), history, np.float32("nan"))
    series, step = np.indices((len(history), horizon)).reshape(2, -1)
    return Grid(history, series, step, {column.name: encode_values(column) for column in static})


def load_rossmann(task: Task) -> Grid:
    rows = read_rows(task).join(task.read_table("store"), on="Store", maintain_order="left")
    known = ["Open", "Promo", "StateHoliday", "SchoolHoliday"]
    return pivot_dated_rows(rows, "Date", 1, "Sales", ["Store", "StoreType", "Assortment"], known)


def load_walmart(task: Task) -> Grid:
    rows = read_rows(task, Id=pl.concat_str("Store", "Dept", "Date", separator="_"))
    return pivot_dated_rows(rows, "Date", 7, "Weekly_Sales", ["Store", "Dept"], ["IsHoliday"])


def load_store_item(task: Task) -> Grid:
    return pivot_dated_rows(read_rows(task), "date", 1, "sales", ["store", "item"])


def load_m4(task: Task) -> Grid:
    origin = pl.col("step").filter("is_test").min().over("series")
    rows = read_rows(task).with_columns(offset=pl.col("step") - origin)
    grid = pivot_rows(rows, "value", ["series"])
    first_step = rows.group_by("series").agg(origin=pl.col("step").filter("is_test").min())
    offsets = np.arange(-grid.history.shape[1], grid.horizon)
    steps = first_step.sort("series")["origin"].to_numpy()[:, None] + offsets
    return replace(grid, calendar={"hour": steps % 24, "weekday": steps // 24 % 7})


def load_bike(task: Task) -> Grid:
    """Each month is one series, since it has its own forecast origin."""
    time = pl.col("datetime").str.to_datetime().dt
    rows = read_rows(task).with_columns(
        month_start=time.strftime("%Y-%m"),
        offset=(time.day().cast(pl.Int64) - 1) * 24 + time.hour() - BIKE_TRAINING_HOURS,
    )
    known = ["holiday", "workingday", "weather", "temp", "atemp", "humidity", "windspeed"]
    grid = pivot_rows(rows, "count", ["month_start"], known)
    hours = np.arange(grid.history.shape[1] + grid.horizon)
    months = np.array(rows["month_start"].unique().sort().to_list(), "datetime64[h]")
    calendar = compute_calendar(months[:, None] + hours.astype("timedelta64[h]"))
    calendar = {part: calendar[part] for part in ("weekday", "month", "year")}
    return replace(grid, calendar=calendar | {"hour": hours % 24})


def load_vn1(task: Task) -> Grid:
    sales = task.align_rows(task.read_table("sales"))
    history, weeks = sales.drop(task.keys), task.sample.drop(task.keys).columns
    grid = build_wide_grid(history.to_numpy().astype(np.float32), len(weeks), sales[task.keys])
    calendar = compute_calendar(np.array(history.columns + weeks, "datetime64[D]"))
    return replace(grid, calendar={part: calendar[part] for part in ("week", "month")})


def load_m5(task: Task) -> Grid:
    sales = task.align_rows(task.read_table("sales_train_evaluation"))
    days = sales.select("^d_.*$").columns
    calendar = task.read_table("calendar").head(len(days) + M5_HORIZON)
    calendar = calendar.tail(M5_HISTORY_DAYS + M5_HORIZON)
    static = sales.select("item_id", "dept_id", "cat_id", "store_id", "state_id")
    grid = build_wide_grid(sales[days].to_numpy().astype(np.float32), M5_HORIZON, static)
    items = ["store_id", "item_id"]
    prices = static.join(
        task.read_table("sell_prices").pivot("wm_yr_wk", index=items, values="sell_price"),
        on=items,
        how="left",
        maintain_order="left",
    )
    known = {
        "sell_price": np.column_stack([prices[str(week)] for week in calendar["wm_yr_wk"]]),
        "snap": np.stack([calendar[f"snap_{state}"].to_numpy() for state in static["state_id"]]),
        "event": encode_values(calendar["event_name_1"]),
    }
    parts = compute_calendar(calendar["date"].str.to_date().to_numpy())
    return replace(grid, history=grid.history[:, -M5_HISTORY_DAYS:], known=known, calendar=parts)


M5_LEVELS = [
    *([], ["state_id"], ["store_id"], ["cat_id"], ["dept_id"], ["item_id"]),
    *(
        [location, product]
        for location in ("state_id", "store_id")
        for product in ("cat_id", "dept_id", "item_id")
    ),
]
M5_SETTINGS = f'hierarchy = {M5_LEVELS}\nvalue_column = "sell_price"'
WALMART_SETTINGS = 'weight = "IsHoliday"\nweight_map = { true = 5 }'
TASKS = {
    task.name: task
    for task in (
        Task("bike", ["datetime"], (24, 168), load_bike, "rmsle"),
        Task("m4-hourly", ["id"], (24, 168), load_m4, "mase"),
        Task("walmart", ["Id"], (52,), load_walmart, "mae", WALMART_SETTINGS),
        Task("store-item", ["id"], (7, 364), load_store_item, "smape"),
        Task("rossmann", ["Id"], (7, 364), load_rossmann, "rmspe"),
        Task("vn1", ["Client", "Warehouse", "Product"], (52,), load_vn1, "wape_bias"),
        Task("m5", ["id"], (7, 364), load_m5, "wrmsse", M5_SETTINGS),
    )
}
