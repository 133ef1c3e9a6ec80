import numpy as np
import pytest

from walkfold.metrics import METRICS, Scored

TARGET, PREDICTION = np.array([10.0, 0.0, 4.0, 20.0]), np.array([12.0, 1.0, 3.0, 16.0])
EXTRAS = {
    "series_index": np.array([5.0, 6.0, 5.0, 6.0]),
    "naive_mae": np.array([2.0, 4.0, 2.0, 4.0]),
    "naive_mse": np.array([2.5, 34.0, 2.5, 34.0]),
    "quantile": np.array([0.1, 0.1, 0.9, 0.9]),
}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mape", (0.2 + 0.25 + 0.2) / 3),
        ("rmspe", np.sqrt((0.04 + 0.0625 + 0.04) / 3)),
        ("wape", 8 / 34),
        ("wape_bias", (8 + 2) / 34),
        ("mase", (1 + 0.25 + 0.5 + 1) / 4),
        ("rmsse", (1 + 0.5) / 2),
        ("pinball", 0.9 * 8 / 4),
    ],
)
def test_a_forecasting_metric_matches_a_worked_example(name, expected):
    rows = Scored(TARGET, PREDICTION, np.ones(4), np.array([0, 0, 1, 1]), EXTRAS)
    assert METRICS[name](rows) == pytest.approx(expected)
