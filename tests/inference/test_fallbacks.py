"""Malformed requests get valid values, and each fallback is counted."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest

from support.entries import get_preset_run
from walkfold.competitions import list_presets
from walkfold.inference.api.session import RequestHandler
from walkfold.submission.request_builder import CALL_COLUMN
from walkfold.submission.runner import find_submission_errors, load_requests, simulate_api


@pytest.fixture(scope="module")
def ticks():
    frames = (
        get_preset_run("g-research")
        .build_requests()
        .frames["test"]
        .partition_by(CALL_COLUMN, include_key=False)
    )
    return [frame.to_pandas() for frame in frames[:6]]


def serve_ticks(ticks):
    predictor = get_preset_run("g-research").run.predictor()
    handler = RequestHandler(lambda: predictor, predictor.competition, None)
    responses = [handler.handle_request([tick], tick[["row_id"]]) for tick in ticks]
    return responses, handler.counter.counts


@pytest.mark.parametrize(
    "change",
    [
        lambda tick: tick[tick.columns[::-1]].assign(comment="extra"),
        lambda tick: tick.astype(float),
        lambda tick: tick.astype({"Close": str}),
        lambda tick: tick.astype(object),
    ],
    ids=["reordered and extra columns", "all floats", "numbers as text", "objects"],
)
def test_equivalent_frames_give_equal_predictions(ticks, change):
    responses, counts = serve_ticks([change(tick) for tick in ticks])
    np.testing.assert_array_equal(np.concatenate(responses), np.concatenate(serve_ticks(ticks)[0]))
    assert not counts


@pytest.mark.parametrize(
    ("change", "expected_categories"),
    [
        (lambda tick: tick.iloc[2:], set()),
        (lambda tick: tick.assign(Asset_ID=tick.Asset_ID + 90), set()),
        (lambda tick: tick.assign(Close=np.inf, Volume=0.0), set()),
        (lambda tick: tick.assign(Close="broken"), {"unreadable column"}),
        (lambda tick: tick.iloc[:0], {"empty step", "gap in time"}),
        (lambda tick: tick.drop(columns="Close"), {"absent column"}),
        (lambda tick: pd.concat([tick, tick.head(2)]), {"repeated asset"}),
        (
            lambda tick: tick.assign(timestamp=tick.timestamp - 60),
            {"time jumped back", "gap in time"},
        ),
        (
            lambda tick: tick.assign(Asset_ID=tick.Asset_ID.where(tick.Asset_ID > 0)),
            {"row without a key", "no prediction"},
        ),
        (
            lambda tick: tick.drop(columns="timestamp"),
            {"failed call", "no prediction", "gap in time"},
        ),
    ],
)
def test_a_malformed_step_is_served_and_counted(ticks, change, expected_categories, caplog):
    served = [*ticks[:3], change(ticks[3]), *ticks[4:]]
    responses, counts = serve_ticks(served)
    assert [len(each) for each in responses] == [len(tick) for tick in served]
    assert np.isfinite(np.concatenate(responses)).all()
    assert np.ptp(responses[-1]) > 0
    assert set(counts) == expected_categories
    assert all(category in caplog.text for category in expected_categories)


def test_a_repeated_asset_gets_its_last_rows_prediction_twice(ticks):
    stale = ticks[1].head(1).assign(Close=1.0, row_id=-1)
    responses, _ = serve_ticks([ticks[0], pd.concat([stale, ticks[1]])])
    expected = serve_ticks(ticks[:2])[0][1]
    np.testing.assert_array_equal(responses[1], [expected[0], *expected])


def test_predictions_follow_the_requested_id_order(ticks):
    predictor = get_preset_run("g-research").run.predictor()
    handler = RequestHandler(lambda: predictor, predictor.competition, None)
    backwards = handler.handle_request([ticks[0]], ticks[0][["row_id"]][::-1])
    np.testing.assert_array_equal(backwards[::-1], serve_ticks(ticks[:1])[0][0])


def test_steps_inside_the_training_range_preserve_the_warm_state(ticks):
    earlier = [tick.assign(timestamp=tick.timestamp - 6000) for tick in ticks]
    responses, counts = serve_ticks([*earlier, *ticks[:3], *earlier[:2], *ticks[3:]])
    np.testing.assert_array_equal(
        np.concatenate(responses[6:9] + responses[11:]), np.concatenate(serve_ticks(ticks)[0])
    )
    np.testing.assert_array_equal(responses[9], responses[0])
    assert counts == {"time jumped back": 8}


def test_a_restarted_clock_continues_the_warm_state():
    run, sequence = (
        get_preset_run("jane-street").run,
        get_preset_run("jane-street").build_requests(),
    )
    from_zero = pl.col("date_id") - sequence.rows["date_id"][0]
    frames = {name: frame.with_columns(from_zero) for name, frame in sequence.frames.items()}
    restarted = simulate_api(run.predictor(), replace(sequence, frames=frames))
    np.testing.assert_array_equal(
        restarted.submitted, simulate_api(run.predictor(), sequence).submitted
    )
    assert not restarted.fallbacks


@pytest.mark.parametrize("preset", list_presets())
def test_a_model_that_fails_still_leaves_a_valid_submission(preset, monkeypatch):
    predictor, sequence = (
        get_preset_run(preset).run.predictor(),
        get_preset_run(preset).build_requests(),
    )
    monkeypatch.setattr(predictor, "forecaster", None)
    simulation = simulate_api(predictor, sequence)
    assert simulation.errors == []
    assert simulation.fallbacks["no prediction"] == len(sequence)
    if preset == "hull":
        assert set(simulation.submitted) == {1.0}


@pytest.mark.parametrize(
    ("preset", "corrupt", "expected_error"),
    [
        ("g-research", lambda s: s.with_columns(pl.col("Target").shift(1)), "not finite: 1"),
        ("g-research", lambda s: s.head(-1), "answers for"),
        ("g-research", lambda s: s.reverse(), "Row 0 has row_id"),
        ("g-research", lambda s: s.with_columns(extra=1), "The columns are"),
        ("hull", lambda s: s.with_columns(prediction=2.1), "outside"),
        ("jpx", lambda s: s.with_columns(pl.col("Rank") + 1), "ranks are not"),
        ("ubiquant", lambda s: s.with_columns(target=0.0), "all equal"),
    ],
)
def test_validation_detects_an_invalid_submission(preset, corrupt, expected_error):
    sequence = get_preset_run(preset).build_requests()
    submission = simulate_api(get_preset_run(preset).run.predictor(), sequence).submission
    (error,) = find_submission_errors(sequence, corrupt(submission), [])
    assert expected_error in error


def test_only_an_error_in_every_request_is_persistent(ticks):
    def persistent_errors(served):
        predictor = get_preset_run("g-research").run.predictor()
        handler = RequestHandler(lambda: predictor, predictor.competition, None)
        for tick in served:
            handler.handle_request([tick], tick[["row_id"]])
        return " ".join(handler.counter.find_persistent_errors())

    for change, category in [
        (lambda tick: tick.drop(columns="Close"), "absent column"),
        (lambda tick: tick.assign(Close="broken"), "unreadable column"),
        (lambda tick: tick.assign(timestamp=np.nan), "failed call"),
    ]:
        assert category in persistent_errors(map(change, ticks[:3]))
        assert not persistent_errors([*map(change, ticks[:2]), ticks[2]])


def test_a_first_call_with_no_known_asset_is_counted(ticks):
    assert serve_ticks([ticks[0].assign(Asset_ID=ticks[0].Asset_ID + 90)])[1] == {
        "only new assets": 1
    }


def test_a_revealed_table_that_lacks_its_column_is_not_taken_for_missing_values():
    run, sequence = get_preset_run("optiver").run, get_preset_run("optiver").build_requests()
    revealed = sequence.frames["revealed_targets"].rename({"revealed_target": "other"})
    frames = sequence.frames | {"revealed_targets": revealed}
    simulation = simulate_api(run.predictor(), replace(sequence, frames=frames))
    assert "no column named 'target'" in simulation.persistent_errors[0]
    assert simulation.errors == []
    assert "no prediction" not in simulation.fallbacks


def test_values_beyond_the_apis_declared_type_are_not_truncated():
    sequence = get_preset_run("g-research").build_requests()
    rows = sequence.rows.head(70).drop("row_id", "Weight").with_columns(Count=3e9)
    assert {*load_requests(sequence.competition, rows).frames["test"]["Count"]} == {3e9}
