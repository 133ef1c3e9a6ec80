"""On random walks, no run with default settings scores clearly above chance."""

import tempfile

import numpy as np
import pandas as pd
from hypothesis import Phase, given, settings, strategies as st

import walkfold
from support.shortcuts import without_report  # noqa: F401
from walkfold import col, table_col

STEP_COUNT, SERIES_COUNT = 900, 4
MAX_Z_SCORE = 4
ZONES = [None, "UTC", "America/New_York", "Asia/Kolkata", "Australia/Sydney"]
# The frequency of the rows, and the period that the side table aggregates.
FREQUENCIES = [("5min", "h"), ("h", "D"), ("4h", "D"), ("D", "W"), ("B", "W"), ("D", "M")]
RAGGEDNESS = ["aligned", "late starts", "missing rows", "own clocks"]


def generate_walks(seed, zone, frequency, raggedness):
    """Return prices with each row's next return, and a weight that depends on that return."""
    rng, frames = np.random.default_rng(seed), []
    for index in range(SERIES_COUNT):
        times = pd.date_range("2021-03-01", periods=STEP_COUNT, freq=frequency, tz=zone)
        if raggedness == "own clocks":
            times += pd.Timedelta(seconds=7 * index)
        close = pd.Series(100 * np.exp(rng.normal(0, 0.01, STEP_COUNT).cumsum()))
        frame = pd.DataFrame({"date": times, "item_id": f"item {index}", "Close": close})
        if raggedness == "late starts":
            frame = frame[60 * index :]
        if raggedness == "missing rows":
            frame = frame[rng.random(STEP_COUNT) > 0.1]
        next_return = frame["Close"].shift(-1) / frame["Close"] - 1
        frames.append(frame.assign(y=next_return, w=np.where(next_return > 0, 3.0, 1.0)))
    return pd.concat(frames).sort_values("date", ignore_index=True)


def aggregate_closes(rows, period):
    """Return each period's last price, dated at the period's start as vendors do."""
    zone = rows["date"].dt.tz
    starts = rows["date"].dt.tz_localize(None).dt.to_period(period).dt.start_time
    starts = starts.dt.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
    return rows.groupby([starts, "item_id"], as_index=False).agg(last=("Close", "last"))


def compute_z_score(rows, table, has_target_column, **options):
    if has_target_column:
        options |= {"target": "y", "weight": "w", "columns": "*"}
    else:
        rows = rows.drop(columns=["y", "w"])
    features = ["default", {"gap": table_col("closes", "last") / col("Close") - 1}]
    options |= {"features": features, "tables": {"closes": table}, "horizon": 1, "trials": 0}
    with tempfile.TemporaryDirectory() as directory:
        run = walkfold.run(rows, directory, models=["ridge", "lightgbm"], **options)
        holdout = run.predictions("holdout").drop_nulls("target")
    return np.corrcoef(holdout["prediction"], holdout["target"])[0, 1] * len(holdout) ** 0.5


@settings(max_examples=16, phases=[Phase.generate])  # Shrinking would take minutes.
@given(
    seed=st.integers(0, 1000),
    zone=st.sampled_from(ZONES),
    frequencies=st.sampled_from(FREQUENCIES),
    raggedness=st.sampled_from(RAGGEDNESS),
    has_target_column=st.booleans(),
)
def test_no_default_run_beats_chance(seed, zone, frequencies, raggedness, has_target_column):
    rows = generate_walks(seed, zone, frequencies[0], raggedness)
    table = aggregate_closes(rows, frequencies[1])
    assert compute_z_score(rows, table, has_target_column) < MAX_Z_SCORE


def test_the_check_detects_a_table_that_is_declared_known_too_early():
    rows = generate_walks(0, None, "4h", "aligned")
    declaration = {"tables": {"closes": {"known_at": "date"}}}
    z_score = compute_z_score(rows, aggregate_closes(rows, "D"), False, data=declaration)
    assert z_score > MAX_Z_SCORE
