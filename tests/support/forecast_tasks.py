"""Small forecasting tables, in which each value encodes its series and time."""

from datetime import date, timedelta

import numpy as np
import polars as pl

START = date(2022, 1, 3)
TRAIN_DAYS, TEST_DAYS = 42, 7
TEST_START = START + timedelta(TRAIN_DAYS)


def build_rows(stores=(1, 2, 3), items=("a", "b")):
    """Return all rows. `sales` is 1000 * store + 100 * item index + step."""
    rng = np.random.default_rng(0)
    rows = [
        {
            "date": START + timedelta(step),
            "store": store,
            "item": item,
            "promo": int(rng.integers(2)),
            "visitors": int(rng.integers(500)),
            "sales": 1000 * store + 100 * index + step,
        }
        for step in range(TRAIN_DAYS + TEST_DAYS)
        for store in stores
        for index, item in enumerate(items)
    ]
    return pl.DataFrame(rows)


def split_rows(rows, withheld=("sales", "visitors")):
    """Return the training rows, the test rows and the test rows' true sales."""
    is_test = pl.col("date") >= TEST_START
    test = rows.filter(is_test)
    return rows.filter(~is_test), test.drop(withheld), test["sales"].to_list()


def write_tables(directory, **tables):
    directory.mkdir(exist_ok=True)
    for name, table in tables.items():
        table.write_csv(directory / f"{name}.csv")
    return directory


def extrapolate_linearly(panel):
    """Return the true values of the test rows, for a target that grows by 1 per step."""
    offsets = np.nanmax(panel.target - np.arange(len(panel.times))[:, None], axis=0, initial=-1)
    return (offsets[panel.test_series] + panel.test_steps)[:, None]


def build_submission(task):
    return task.layout.build_frame(extrapolate_linearly(task.panel))


def get_roles(task):
    return {name: covariate.role for name, covariate in task.panel.covariates.items()}
