"""Series keys are inferred correctly, and labels never cross series, clocks or a zero base."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from support.stages import build_data, list_notices, load_inputs, prepare_training
from walkfold.cli import app
from walkfold.competitions import Competition
from walkfold.competitions.config import DataConfig
from walkfold.core.target import Target
from walkfold.inference.online import ReplayBuffer, build_target_features, restore_label_stream
from walkfold.ingest import find_keys, ingest_files
from walkfold_features import WalkfoldError, col

DAYS = pd.date_range("2018-01-01", periods=420)
RANDOM_DAYS = np.random.default_rng(1).permutation(len(DAYS))
DIFFERENT_CLOCKS = {
    "weekdays": [DAYS[0::7], DAYS[3::7], DAYS[6::7]],
    "alternating": [DAYS[0::2], DAYS[1::2]],
    "irregular": [DAYS[np.sort(RANDOM_DAYS[start:300:3])] for start in range(3)],
    "business days": [DAYS, DAYS[DAYS.day_of_week < 5]],
    "monthly": [DAYS, DAYS, DAYS[DAYS.day == 1]],
}
SHARED_CLOCKS = {
    "missing rows": [DAYS, DAYS[np.sort(RANDOM_DAYS[:350])], DAYS[np.sort(RANDOM_DAYS[30:])]],
    "suspension": [DAYS, DAYS.delete(range(50, 350))],
    "delisting": [DAYS, DAYS[:100], DAYS[200:]],
}


def make_walks(clocks, key="item_id"):
    generator = np.random.default_rng(0)
    frames = []
    for index, times in enumerate(clocks):
        prices = 10**index * np.exp(generator.normal(0, 0.01, len(times)).cumsum())
        frames.append(pd.DataFrame({"date": times, key: f"s{index}", "Close": prices}))
    return pd.concat(frames).sort_values(["date", key], ignore_index=True)


def load_close_inputs(frame, **settings):
    return load_inputs(frame, features={"x": col("Close")}, models="ridge", **settings)


def infer_key(frame):
    return find_keys(pl.from_pandas(frame).lazy()).asset


@pytest.mark.parametrize("key", ["item_id", "farm"])
@pytest.mark.parametrize("clocks", DIFFERENT_CLOCKS)
def test_key_is_found_when_timestamps_differ(clocks, key):
    assert infer_key(make_walks(DIFFERENT_CLOCKS[clocks], key)) == key


@pytest.mark.parametrize("order", [["date"], ["store", "item"], ["sales"]])
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_composite_key_is_preferred_to_a_row_id_or_a_measurement(order, is_asynchronous):
    day, store, item = np.indices((400, 2, 3)).reshape(3, -1)
    offset = pd.to_timedelta((3 * store + item) * is_asynchronous, unit="h")
    sales = np.random.default_rng(0).integers(10**6, size=len(day))
    frame = pd.DataFrame({"date": DAYS[day] + offset, "store": store, "item": item, "sales": sales})
    assert infer_key(frame.sort_values(order).assign(id=range(len(day)))) == ("store", "item")


@pytest.mark.parametrize("name", ["weather", "category_id", "Wochentag", "id", "row_id", "side"])
def test_single_series_is_not_split_by_a_covariate_or_row_id(name):
    frame = make_walks([DAYS]).drop(columns="item_id")
    level = np.random.default_rng(0).integers(3, size=len(DAYS))
    if name == "side":  # Irregular times, and no effect on the value.
        frame = frame.assign(side=level).iloc[np.sort(RANDOM_DAYS[:200])]
    elif name == "Wochentag":
        frame = frame.assign(Wochentag=DAYS.day_name(), Close=frame["Close"] + DAYS.day_of_week)
    elif name in ("id", "row_id"):
        frame[name] = range(len(frame))
    else:
        frame = frame.assign(**{name: level}, Close=frame["Close"] + level)
    assert infer_key(frame) is None


def test_ingest_uses_every_asset_option(tmp_path):
    source, output = tmp_path / "daily.csv", tmp_path / "out.parquet"
    source.write_text("date,a,b,x\n2022-03-14,A,EQ,1.5\n2022-03-14,A,N1,2.5\n2022-03-14,B,EQ,3.5\n")
    options = ["--out", str(output), "--asset", "a", "--asset", "b"]
    app(["ingest", str(source), *options], standalone_mode=False)
    assert pl.read_parquet(output)["x"].to_list() == [1.5, 2.5, 3.5]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("board", ["EQ", "N1"], "--asset symbol --asset board"),
        ("Dept", [1, 2], "--asset symbol --asset Dept"),
        ("seconds", [0, 10], "time column 'seconds'"),
    ],
)
def test_duplicate_error_names_the_missing_key(tmp_path, name, values, expected):
    columns = {"t": [1, 1, 2, 2], "symbol": "A", name: values * 2, "x": [0.5, 1.5, 2.5, 3.5]}
    pl.DataFrame(columns).write_csv(tmp_path / "a.csv")
    with pytest.raises(WalkfoldError, match=expected) as error:
        ingest_files([tmp_path / "a.csv"], tmp_path / "out.parquet", asset="symbol")
    assert "duplicates" not in str(error.value)


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("clocks", DIFFERENT_CLOCKS)
def test_horizon_counts_own_rows_and_training_labels_precede_validation(clocks, is_given):
    frame = make_walks(DIFFERENT_CLOCKS[clocks])
    later = frame.groupby("item_id").shift(-2)
    expected = later["Close"] / frame["Close"] - 1
    settings = {"target": "y"} if is_given else {}
    inputs = load_close_inputs(frame.assign(y=expected), horizon=2, **settings)
    history, folds, _ = prepare_training(inputs)
    np.testing.assert_array_equal(history.panel.target, expected)
    for fold in (*folds.tuning, folds.holdout):
        last_known = later["date"].iloc[history.get_row_indices(fold.train)].max()
        assert last_known < frame["date"][history.get_row_indices(fold.valid)[0]]


@pytest.mark.parametrize("clocks", SHARED_CLOCKS)
def test_shared_clock_with_missing_rows_counts_time_steps(clocks):
    frame = make_walks(SHARED_CLOCKS[clocks])
    prices = frame.pivot(index="date", columns="item_id", values="Close")
    returns = (prices.shift(-2) / prices - 1).to_numpy()
    inputs = load_close_inputs(frame, horizon=2)
    assert inputs.config.target.clock is None
    np.testing.assert_array_equal(build_data(inputs).panel.target, returns[prices.notna()])


def test_suspended_or_delisted_series_does_not_extend_the_purge():
    clocks = [DAYS, DAYS[DAYS.day_of_week < 5], DAYS.delete(range(50, 350)), DAYS[:60], DAYS[::200]]
    inputs = load_close_inputs(make_walks(clocks), horizon=1)
    assert max(fold.valid[0] - fold.train[-1] for fold in prepare_training(inputs)[1].tuning) <= 4
    assert "Labels removed because they span a long gap in their series: 3." in list_notices(inputs)


@pytest.mark.parametrize("clocks", ["weekdays", "business days"])
def test_refit_labels_equal_training_labels(clocks):
    frame = make_walks(DIFFERENT_CLOCKS[clocks])
    inputs = load_close_inputs(frame, horizon=2)
    competition, panel = inputs.dataset.competition, build_data(inputs).panel
    outcome, weight = build_target_features(competition).stream(dtype=np.float64).update(frame).T
    journal = ReplayBuffer(competition.target, competition.keys, len(frame))
    rows = {"time": panel.time, "asset": panel.asset, "features": panel.features}
    journal.append_rows(rows | {"outcome": outcome, "weight": weight})
    expected = panel.target[~np.isnan(panel.target)]
    np.testing.assert_array_equal(
        np.sort(journal.build_training_set(("x",)).target), np.sort(expected)
    )


@pytest.mark.parametrize(
    ("formula", "horizon", "entry"),
    [("forward_return", 2, 0), ("forward_return", "2d", 0), ("market_residual", 2, 1)],
)
def test_return_from_a_non_positive_base_is_missing_and_counted(formula, horizon, entry):
    prices = pd.Series(np.resize([3.0, 2.0, 0.0, -1.0, -2.0, 1.0], len(DAYS)))
    frame = pd.DataFrame({"date": DAYS, "Close": prices})
    inputs = load_close_inputs(frame, target={"formula": formula, "horizon": horizon})
    expected = prices.shift(-2) / prices.where(prices > 0).shift(-entry) - 1
    np.testing.assert_array_equal(build_data(inputs).panel.target, expected)
    assert "at or below 0, which is no base for a return: 210." in " ".join(list_notices(inputs))


def test_prices_that_are_all_negative_are_rejected():
    with pytest.raises(WalkfoldError, match="all 420 values of 'Close' are at or below 0"):
        prepare_training(load_close_inputs(pd.DataFrame({"date": DAYS, "Close": -1.5}), horizon=1))


@pytest.mark.parametrize("formula", ["forward_return", "market_residual"])
def test_label_stream_stored_without_the_base_mask_resumes(formula):
    frame = make_walks([DAYS, DAYS])
    target = Target(2, formula=formula, beta_window=5)
    competition = Competition("c", DataConfig(time="date", asset="item_id"), target, "rmse")
    stream = build_target_features(competition, mask_base=False).stream(dtype=np.float64)
    stream.update(frame[:100])
    restored = restore_label_stream(competition, stream.to_stored())
    np.testing.assert_array_equal(restored.update(frame[100:]), stream.update(frame[100:]))
