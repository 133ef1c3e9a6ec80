"""Small daily sales data with a weekly season, promotions, closed days and a past-only column."""

from dataclasses import replace

import numpy as np
import polars as pl

from walkfold.forecasting.panel import Covariate, ForecastPanel

FAST_MODELS = {"lightgbm": {"params": {"trees": 25, "learning_rate": 0.3}}, "ridge": {}}


def make_panel(step_count=140, series_count=6, horizon=10, seed=0):
    """Return a panel whose target is known at every step, with the last ones as test rows."""
    rng, shape = np.random.default_rng(seed), (step_count, series_count)
    promo, is_open = rng.random(shape) < 0.3, rng.random(shape) < 0.93
    season = 1 + 0.4 * np.sin(np.arange(step_count) * 2 * np.pi / 7)[:, None]
    mean = 40 * np.arange(1, series_count + 1) * season * (1 + 0.6 * promo) * is_open
    sales, stores = rng.poisson(mean).astype(np.float32), np.arange(series_count, dtype=np.float32)
    covariates = {
        "store": Covariate(stores[None], "static", tuple(f"s{n}" for n in range(series_count))),
        "region": Covariate(stores[None] % 2, "static", ("north", "south")),
        "promo": Covariate(promo.astype(np.float32), "known"),
        "open": Covariate(is_open.astype(np.float32), "known"),
        "customers": Covariate(rng.poisson(sales / 3).astype(np.float32), "past"),
    }
    times = np.datetime64("2021-01-01", "s") + np.arange(step_count) * 86_400
    steps, series = np.divmod(np.arange(horizon * series_count), series_count)
    test_steps = steps + step_count - horizon
    return ForecastPanel(
        "sales", sales, covariates, ("store",), "date", times, (7, 364), test_steps, series
    )


def hide_test_rows(panel):
    target = panel.target.copy()
    target[panel.test_steps, panel.test_series] = np.nan
    return replace(panel, target=target)


def make_frame(**options):
    """Return the same data in long layout."""
    panel = make_panel(**options)
    steps, series = np.divmod(np.arange(panel.target.size), panel.series_count)
    columns = {"date": panel.times[steps].astype("datetime64[D]"), "sales": panel.target.ravel()}
    for name, covariate in panel.covariates.items():
        values = panel.gather(covariate.values, steps, series).astype(int)
        columns[name] = np.array(covariate.categories)[values] if covariate.categories else values
    return pl.DataFrame(columns)


def split_frame(frame, horizon=10):
    """Return the training rows, the test rows and the test rows' labels."""
    is_test = pl.col("date") > frame["date"].unique().sort()[-horizon - 1]
    test = frame.filter(is_test)
    return frame.filter(~is_test), test.drop("sales", "customers"), test["sales"].to_numpy()
