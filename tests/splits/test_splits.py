import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, strategies as st
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import TimeSeriesSplit, cross_val_score

import walkfold
from walkfold import Keys, WalkfoldError
from walkfold.splits import format_time, parse_time


def list_folds(time, horizon, **settings):
    return list(walkfold.cv(time, horizon, **settings).split())


def test_training_ends_before_its_labels_reach_validation():
    [(train, valid)] = list_folds(np.arange(100), 16, method="accumulate_forward", dates=[50])
    assert train.max() == 33
    assert valid.min() == 50


def test_the_purge_counts_time_steps_and_never_splits_one():
    time = np.repeat(np.arange(200) * 60, 14)
    for train, valid in list_folds(time, 16):
        assert (time[valid].min() - time[train].max()) // 60 - 1 == 16
        assert len(train) % 14 == len(valid) % 14 == 0


def test_without_a_horizon_walk_forward_is_scikit_learns():
    expected = TimeSeriesSplit(3).split(np.arange(100))
    for ours, theirs in zip(list_folds(np.arange(100), 0), expected, strict=True):
        np.testing.assert_array_equal(ours[0], theirs[0])
        np.testing.assert_array_equal(ours[1], theirs[1])


@given(
    seed=st.integers(0, 10_000),
    method=st.sampled_from(["walk_forward", "purged_kfold", "combinatorial"]),
    horizon=st.sampled_from([0, 1, 5, "3s", "20s"]),
)
def test_no_training_label_overlaps_a_validation_label(seed, method, horizon):
    rng = np.random.default_rng(seed)
    steps = np.cumsum(rng.integers(1, 6, 150))
    time = rng.permutation(np.repeat(steps, rng.integers(1, 4, len(steps))))
    if isinstance(horizon, str):
        ends = time + int(horizon[:-1])
    else:
        ends = np.append(steps, [10**9] * horizon)[steps.searchsorted(time) + horizon]
    cut = walkfold.cv(time, horizon, time_unit="s", method=method, folds=4, holdout=0.2)
    [(_, holdout)] = cut.holdout.split()
    assume(len(holdout))
    for train, valid in [*cut.split(), *cut.holdout.split()]:
        overlap = (time[train, None] <= ends[valid]) & (time[valid] <= ends[train, None])
        assert not overlap.any()
    for train, valid in cut.split():
        assert max(ends[train].max(), ends[valid].max()) < time[holdout].min()


def test_a_sliding_window_keeps_only_recent_steps():
    for train, valid in list_folds(np.arange(100), 2, window=10, gap=3):
        assert train.tolist() == list(range(valid[0] - 15, valid[0] - 5))


def test_the_embargo_follows_the_last_validation_label():
    train, valid = list_folds(np.arange(90), 2, method="purged_kfold", embargo=5)[1]
    assert valid.tolist() == list(range(30, 60))
    assert train.tolist() == [*range(28), *range(67, 90)]


def test_combinatorial_folds_validate_each_row_equally_often():
    cut = list_folds(np.arange(120), 1, method="combinatorial", folds=6, test_blocks=2)
    assert len(cut) == 15
    assert set(np.bincount(np.concatenate([valid for _, valid in cut]))) == {5}


def test_dates_define_half_open_blocks():
    days = pd.date_range("2021-01-01", "2021-12-31")
    dates = ["2021-03-01", "2021-06-15"]
    cut = walkfold.cv(days, "14d", method="accumulate_forward", dates=dates, holdout="2021-11-01")
    (train, first), (_, second) = cut.split()
    assert days[train[-1]] == pd.Timestamp("2021-02-14")
    assert days[first[-1]] == pd.Timestamp("2021-06-14")
    assert days[second[0]] == pd.Timestamp("2021-06-15")
    assert days[next(cut.holdout.split())[1][0]] == pd.Timestamp("2021-11-01")


def test_scikit_learn_accepts_the_folds():
    x = np.random.default_rng(0).normal(size=(200, 1))
    scores = cross_val_score(LinearRegression(), x, 2 * x[:, 0], cv=walkfold.cv(np.arange(200), 3))
    np.testing.assert_allclose(scores, [1, 1, 1])


def test_dates_ignore_the_system_time_zone(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    keys = Keys("timestamp", None, "s")
    assert parse_time("2021-03-12", keys) == 1615507200
    assert parse_time("2021-03-12T09:00+09:00", keys) == 1615507200
    assert format_time(1615507200, keys) == "2021-03-12"
    assert format_time(7500, Keys({"day": 600, "second": 1})) == "day 12, second 300"


def test_a_leading_key_ends_with_its_last_step():
    keys = Keys({"day": 1000, "second": 1})
    assert (parse_time(4, keys), parse_time("4", keys, as_end=True)) == (4000, 4999)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"horizon": 30}, "Too little history"),
        ({"horizon": 1, "holdout": 1.5}, "share below 1"),
        ({"horizon": 1, "holdout": "2021-01-01"}, "plain numbers"),
        ({"horizon": 1, "method": "purged_kfold", "folds": 1}, "at least 2"),
        ({"horizon": 1, "time_unit": "s", "gap": "-5s"}, "gap cannot be negative"),
        ({"horizon": 1, "dates": [5]}, "go together"),
    ],
)
def test_invalid_splits_raise(settings, message):
    with pytest.raises(WalkfoldError, match=message):
        walkfold.cv(np.arange(100), **settings)
