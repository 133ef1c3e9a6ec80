"""All the Python that Enefit needs: its features, and the day and hour of each row."""

import polars as pl

from walkfold import col, feature_set, table_col
from walkfold.competitions import Hooks, hooks

SEGMENT = ("county", "is_business", "product_type")
TIME_COLUMNS = {
    "test": "datetime",
    "revealed_targets": "datetime",
    "electricity_prices": "forecast_date",
}


@feature_set("enefit")
def enefit_features():
    same_hour = ("prediction_unit_id", "is_consumption", "hour")
    past = table_col("revealed_targets", "target", by=same_hour)
    capacity = table_col("client", "installed_capacity", by=SEGMENT)
    return {name: col(name) for name in ("hour", "weekday", "is_consumption", "is_business")} | {
        "two_days_ago": past,
        "a_week_ago": past.shift("5d") - past,
        "daily_mean": past.rolling_mean("1d"),
        "capacity": capacity,
        "use_of_capacity": past / capacity,
        "electricity_price": table_col("electricity_prices", "euros_per_mwh", by=("hour",)),
        "gas_price": table_col("gas_prices", "highest_price_per_mwh", by=()),
    }


@hooks("enefit")
class EnefitHooks(Hooks):
    def amend(self, name, rows):
        if TIME_COLUMNS.get(name, "") not in rows.collect_schema():
            return rows
        moment = pl.col(TIME_COLUMNS[name])
        return rows.with_columns(
            day=moment.dt.epoch("d"), hour=moment.dt.hour(), weekday=moment.dt.weekday()
        )
