"""The mock behaves like the real `gresearch_crypto`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from support.entries import get_preset_run
from walkfold.submission.runner import load_mock_api, load_requests, simulate_api


@pytest.fixture
def sequence():
    """Three steps, of which the second has one row."""
    rows = get_preset_run("g-research").build_requests().rows
    first, second, third = rows.partition_by("timestamp")[:3]
    rows = pl.concat([first, second.head(1), third]).drop("row_id", "Weight", "Asset_Name")
    return load_requests(get_preset_run("g-research").run.predictor().competition, rows)


@pytest.fixture
def api(sequence, tmp_path):
    sequence.write_mock_api(tmp_path / "input")
    return load_mock_api(sequence, tmp_path / "input", tmp_path)


def test_frames_have_the_real_columns_and_types(api):
    test, answer = next(api.make_env().iter_test())
    prices = dict.fromkeys(["Open", "High", "Low", "Close", "Volume", "VWAP"], "float64")
    expected = {"timestamp": "int64", "Asset_ID": "int8", "Count": "int32"} | prices
    assert list(test.dtypes.astype(str).items()) == [*expected.items(), ("row_id", "int32")]
    assert answer.dtypes.astype(str).to_dict() == {"row_id": "int32", "Target": "float64"}


def test_out_of_order_calls_are_rejected(api, capsys):
    environment = api.make_env()
    with pytest.raises(Exception, match="only once"):
        api.make_env()
    with pytest.raises(Exception, match="open step"):
        environment.predict(pd.DataFrame())
    steps = environment.iter_test()
    _, answer = next(steps)
    with pytest.raises(Exception, match="only once"):
        next(environment.iter_test())
    with pytest.raises(Exception, match="DataFrame"):
        environment.predict(answer.to_numpy())
    assert next(steps) is None
    assert "predict()" in capsys.readouterr().out
    environment.predict(answer)
    with pytest.raises(Exception, match="open step"):
        environment.predict(answer)


def test_any_response_is_accepted_and_written_only_at_the_end(api, tmp_path):
    environment, kinds = api.make_env(), []
    for test, answer in environment.iter_test():
        assert test.index[0] == 0
        kinds.append(set(test.dtypes.astype(str)))
        environment.predict(answer.head(1).assign(Target=np.nan, extra=1))
        assert not (tmp_path / "submission.csv").exists()
    assert kinds[1] == {"float64"} != kinds[0]
    assert (tmp_path / "submission.csv").read_text().splitlines()[:2] == [
        "row_id,Target,extra",
        "0.0,,1",
    ]


def test_a_single_float_row_keeps_integer_ids(sequence):
    simulation = simulate_api(get_preset_run("g-research").run.predictor(), sequence)
    assert simulation.submission["row_id"].to_list() == [str(n) for n in range(len(sequence.rows))]
    assert not simulation.fallbacks
