from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.colors import LogNorm, to_hex
from sklearn import metrics

from walkfold import WalkfoldError
from walkfold.evaluation.diagnostics import FeatureDiagnostics
from walkfold.report import (
    confusion_matrix,
    learning_curves,
    marginal_plot,
    pairwise_plot,
    run_charts,
    tuning_history,
)
from walkfold.report.plotting import RED
from walkfold.report.run_charts import Period
from walkfold_features import Keys

AWKWARD = ["</script><b>", "=1+1", "$x$", "$\\frac{$", "_a", 'it\'s "so"', "株価"]


def texts(chart):
    drawing = ElementTree.fromstring(chart._repr_svg_())
    return {element.text for element in drawing.iterfind(".//{*}text")}


@pytest.fixture(scope="module")
def trials():
    rng = np.random.default_rng(0)
    rates, leaks = 10 ** rng.uniform(-5, 2, 30), rng.uniform(size=30)
    return [
        {"params": {"rate": rate, "leak": leak, "units": 500}, "score": 10 * rate}
        for rate, leak in zip(rates, leaks, strict=True)
    ]


def test_the_best_so_far_ignores_pruned_undefined_and_repeated_trials():
    records = [
        {"score": 3.0},
        {"score": 0.5, "state": "pruned"},
        {"score": None},
        {"score": -np.inf},
        {"score": 2.0},
        {"score": 1.0, "fidelity": "final"},
    ]
    chart = tuning_history([{"params": {}} | one for one in records], "mse", higher_is_better=False)
    assert chart.axes[0].lines[-1].get_ydata().tolist() == [3, 3, 3, 3, 2]


def test_marginals_leave_out_constants_and_mark_the_ten_best(trials):
    plots = marginal_plot(trials, "mse", higher_is_better=False).axes
    scales = {axes.get_xlabel(): axes.get_xscale() for axes in plots}
    assert scales == {"rate": "log", "leak": "linear"}
    (red,) = (line for line in plots[0].lines if to_hex(line.get_color()) == RED)
    assert sorted(red.get_ydata()) == sorted(trial["score"] for trial in trials)[:10]


def test_pairs_colour_the_lowest_error_yellow(trials):
    points = pairwise_plot(trials, "mse", higher_is_better=False).axes[0].collections[0]
    assert isinstance(points.norm, LogNorm)
    assert to_hex(points.to_rgba(min(trial["score"] for trial in trials))) == "#fde725"


def test_pairs_of_many_parameters_keep_the_one_that_matters():
    values = np.random.default_rng(0).uniform(size=(60, 9))
    records = [{"params": dict(zip("abcdefghi", v, strict=True)), "score": v[8]} for v in values]
    *plots, _ = pairwise_plot(records).axes
    assert len(plots) == 6
    assert "i" in {axes.get_ylabel() for axes in plots}


@pytest.mark.parametrize("plot", [tuning_history, marginal_plot, pairwise_plot])
def test_a_search_without_a_score_is_refused(plot):
    with pytest.raises(WalkfoldError, match="needs a complete trial"):
        plot([{"params": {"a": 1}, "score": None}])


def test_pairs_need_two_parameters_that_vary():
    with pytest.raises(WalkfoldError, match="needs 2 or more"):
        pairwise_plot([{"params": {"a": a, "b": 1}, "score": a} for a in range(3)])


def test_learning_curves_pair_training_with_validation():
    curves = {"train_loss": [3, 2], "train_accuracy": [0.1, 0.2], "valid_loss": [4, None]}
    plots = learning_curves(curves).axes
    assert [(axes.get_ylabel(), len(axes.lines)) for axes in plots] == [
        ("loss", 2),
        ("accuracy", 1),
    ]


def test_the_confusion_matrix_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    actual, probabilities = rng.integers(3, size=200), rng.uniform(size=(200, 4))
    cells = confusion_matrix(actual, probabilities).axes[0].texts
    expected = metrics.confusion_matrix(actual, probabilities.argmax(axis=1))
    assert {text.get_position()[::-1]: int(text.get_text()) for text in cells} == dict(
        np.ndenumerate(expected)
    )


@pytest.mark.parametrize("scores", [(0.0, 0.0), (1.0, 1 - 1e-16), (-0.2, 0.3)])
def test_the_histogram_counts_every_asset_however_alike_their_scores(scores):
    assets = {str(n): scores[n % 2] for n in range(50)} | {"undefined": None}
    holdout = run_charts.plot_asset_scores(assets, {}, "score").axes[0].patches[-1]
    assert holdout.get_data().values.sum() == 50


@pytest.mark.filterwarnings("error")
def test_names_are_drawn_as_they_are_written():
    features = [FeatureDiagnostics(name, 1.0, (0.5, 1.5), 0.1, (0, 0)) for name in AWKWARD]
    records = [{"params": dict.fromkeys(AWKWARD, n), "score": n} for n in range(3)]
    for chart in (
        run_charts.plot_feature_importance(features, "score"),
        run_charts.plot_asset_scores(dict.fromkeys(AWKWARD, 0.1), {}, "score"),
        marginal_plot(records),
        confusion_matrix(np.arange(7), np.arange(7), AWKWARD),
    ):
        assert set(AWKWARD) <= texts(chart)


def test_long_and_unprintable_names_fit_on_one_line():
    drawn = texts(run_charts.plot_stage_durations({"a" * 5000 + "_60": 1, "two\nlines\x00": 2}))
    assert {"a" * 13 + "…" + "a" * 9 + "_60", "two lines "} <= drawn


@pytest.mark.parametrize(
    ("keys", "first", "step", "expected"),
    [
        (Keys("t", time_unit="s"), 1_609_459_200, 365 * 86_400, "2023"),
        (Keys({"date_id": 1000, "second": 1}, time_unit="s"), 100_000, 100_000, "300"),
        (Keys("t", time_unit="d"), 10**9, 10**8, "days from 1970: check data.time_unit"),
    ],
)
def test_time_is_shown_in_the_users_terms(keys, first, step, expected):
    periods = [Period("cv", first + n * step, first + n * step, 0.1) for n in range(5)]
    assert expected in texts(run_charts.plot_score_over_time(periods, "score", keys))
