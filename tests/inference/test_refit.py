from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.predictors import (
    FEATURES,
    NEXT_VALUE,
    generate_market,
    predict_ticks,
    select_test_rows,
    split_ticks,
    train_predictor,
)
from walkfold import Predictor, WalkfoldError
from walkfold.competitions import SideTableConfig
from walkfold.config.refit import RefitConfig
from walkfold.core.target import Target
from walkfold.inference import online
from walkfold.models import MODELS

FREQUENT_REFIT = RefitConfig(every=40, rows=600, min_rows=50)
REVERSED_ROWS = generate_market(later_slope=-1.0)
REVEALED = {
    "target": Target(horizon=5, column="label", revealed_in="labels"),
    "tables": {"labels": SideTableConfig(columns=("label",), delay=5)},
}


def compute_late_error(predicted, rows):
    return np.mean((predicted - select_test_rows(rows)["label"].to_numpy())[-600:] ** 2)


def get_refit_rows(predictor):
    return predictor.refitter.buffer.build_training_set(tuple(FEATURES.names))


def test_refits_follow_a_reversed_slope():
    fixed, refitting = (
        train_predictor(REVERSED_ROWS),
        train_predictor(REVERSED_ROWS, FREQUENT_REFIT),
    )
    assert (
        compute_late_error(predict_ticks(fixed, select_test_rows(REVERSED_ROWS)), REVERSED_ROWS)
        > 3.5
    )
    assert (
        compute_late_error(predict_ticks(refitting, select_test_rows(REVERSED_ROWS)), REVERSED_ROWS)
        < 0.35
    )  # The noise is 0.25.
    assert refitting.refitter.stats.refits == 9


def test_a_refit_on_a_few_rows_preserves_the_base_model():
    rows = generate_market()
    small_buffer = train_predictor(rows, RefitConfig(every=2, rows=9, min_rows=5))
    fixed = compute_late_error(train_predictor(rows).predict(select_test_rows(rows)), rows)
    assert (
        compute_late_error(predict_ticks(small_buffer, select_test_rows(rows)), rows) < 1.01 * fixed
    )
    assert small_buffer.refitter.stats.refits > 150


def test_class_probabilities_are_refitted_too():
    target = Target(horizon=1, formula="future_value", of="value", bins=(0.0,))
    chances = train_predictor(REVERSED_ROWS, FREQUENT_REFIT, target=target).predict(
        select_test_rows(REVERSED_ROWS)
    )
    assert_allclose(chances.sum(axis=1), 1)
    assert (
        np.mean(
            (chances.argmax(axis=1) == (select_test_rows(REVERSED_ROWS)["label"] > 0).to_numpy())[
                -300:
            ]
        )
        > 0.75
    )


def test_blocks_ticks_and_a_restart_midway_agree(tmp_path):
    rows, predictor = (
        select_test_rows(REVERSED_ROWS),
        train_predictor(REVERSED_ROWS, FREQUENT_REFIT),
    )
    expected = predict_ticks(predictor.copy(), rows)
    assert_array_equal(predictor.copy().predict(rows), expected)
    predictor.predict(rows[:450])
    predictor.save(tmp_path)
    assert_array_equal(Predictor.load(tmp_path).predict(rows[450:]), expected[450:])


def test_later_rows_change_no_earlier_prediction():
    rows, predictor = (
        select_test_rows(REVERSED_ROWS),
        train_predictor(REVERSED_ROWS, FREQUENT_REFIT),
    )
    corrupted = rows.with_columns(value=pl.when(pl.col("time") > 600).then(9.0).otherwise("value"))
    clean, changed = predictor.copy().predict(rows), predictor.predict(corrupted)
    assert_array_equal(changed[:603], clean[:603])
    assert (changed[-3:] != clean[-3:]).all()


def test_a_formula_labels_each_row_with_its_own_assets_later_value():
    predictor = train_predictor(REVERSED_ROWS, RefitConfig(every=1000), target=NEXT_VALUE)
    rows = select_test_rows(REVERSED_ROWS)[:60].filter(
        (pl.col("time") != 410) | (pl.col("asset") != 3)
    )
    predictor.observe(rows)
    without_a_next_row = (pl.col("time") == 419) | (pl.col("time") == 409) & (pl.col("asset") == 3)
    assert_array_equal(get_refit_rows(predictor).target, rows.filter(~without_a_next_row)["label"])


def test_revealed_labels_wait_until_they_are_known():
    predictor, rows = (
        train_predictor(REVERSED_ROWS, FREQUENT_REFIT, **REVEALED),
        select_test_rows(REVERSED_ROWS),
    )
    table = rows.select("time", "asset", "label", known_at=pl.col("time") + 5)
    early = predictor.copy()
    early.observe(rows[:30], {"labels": table})
    assert_array_equal(get_refit_rows(early).target, rows["label"][:15])

    revealed = table.partition_by("known_at", as_dict=True)
    bulk = predictor.copy().predict(rows, {"labels": table})
    one_by_one = [
        predictor.predict(tick, {"labels": revealed.get((tick["time"][0],), table.clear())})
        for tick in split_ticks(rows)
    ]
    assert_array_equal(np.concatenate(one_by_one), bulk)
    assert compute_late_error(bulk, REVERSED_ROWS) < 0.4


def test_rows_observed_while_catching_up_are_trained_on_at_the_next_prediction():
    predictor = train_predictor(REVERSED_ROWS, FREQUENT_REFIT)
    predictor.observe(select_test_rows(REVERSED_ROWS)[:600])
    assert predictor.refitter.stats.refits == 0
    predictor.predict(select_test_rows(REVERSED_ROWS)[600:603])
    assert predictor.refitter.stats.refits == 1
    assert predictor.refitter.stats.weight == pytest.approx(597 / (597 + 1200))


def test_only_the_latest_rows_are_kept():
    predictor = train_predictor(REVERSED_ROWS, RefitConfig(every=10_000, rows=100, min_rows=5))
    predict_ticks(predictor, select_test_rows(REVERSED_ROWS))
    assert get_refit_rows(predictor).panel.time.tolist() == np.arange(767, 800).repeat(3).tolist()


def test_refits_respect_their_time_budgets(monkeypatch):
    clock, rows = SimpleNamespace(now=0.0), generate_market(4000)
    monkeypatch.setattr(online, "perf_counter", lambda: clock.now)

    class Slow(MODELS["ridge"]):
        def prepare(self, train):
            clock.now += len(train) / 1000
            return super().prepare(train)

    predictor = train_predictor(rows, RefitConfig(every=400, seconds=4, total_seconds=18), Slow)
    stats, spent = predictor.refitter.stats, []
    for block in select_test_rows(rows).iter_slices(1200):
        before = clock.now
        predictor.predict(block)
        spent.append(clock.now - before)
    assert 3 < max(spent) <= 4
    assert 15 < sum(spent) <= 18
    assert stats.seconds == pytest.approx(sum(spent))
    assert spent[-1] == 0


def test_a_failing_refit_is_counted_and_serving_continues(caplog):
    class Once(MODELS["ridge"]):
        def prepare(self, train):
            if train.time[-1] >= 400:
                raise MemoryError
            return super().prepare(train)

    predictor = train_predictor(REVERSED_ROWS, FREQUENT_REFIT, Once)
    assert_array_equal(
        predictor.predict(select_test_rows(REVERSED_ROWS)),
        train_predictor(REVERSED_ROWS).predict(select_test_rows(REVERSED_ROWS)),
    )
    assert predictor.refitter.stats.failures == 9
    assert "A refit failed" in caplog.text


def test_unsupported_refits_are_rejected():
    with pytest.raises(WalkfoldError, match="'lstm' needs each row's history"):
        FREQUENT_REFIT.validate_support(NEXT_VALUE, [MODELS["ridge"], MODELS["lstm"]])
    with pytest.raises(WalkfoldError, match="needs labels during the loop"):
        FREQUENT_REFIT.validate_support(Target(horizon=1, column="label"), [MODELS["ridge"]])


@pytest.mark.parametrize("bad", [{"every": 0}, {"rows": 10}, {"seconds": -1}, {"max_share": 2}])
def test_invalid_settings_are_rejected(bad):
    with pytest.raises(WalkfoldError, match=f"refit.{next(iter(bad))}"):
        RefitConfig(**{"every": 1} | bad)
