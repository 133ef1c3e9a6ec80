import pytest

from walkfold.runs.formatting import summarize_holdout


def build_metrics(score, baseline, error=0.01, constant=None, higher_is_better=True):
    def interval(value):
        return [None, None] if None in (value, error) else [value - 2 * error, value + 2 * error]

    sign = 1 if higher_is_better else -1
    gain = None if None in (score, baseline) else sign * (score - baseline)
    return {
        "metric": {"higher_is_better": higher_is_better},
        "holdout": {
            "score": score,
            "interval": interval(score),
            "baseline": {"name": "b", "score": baseline, "gain": gain, "interval": interval(gain)},
            "baselines": {"constant": constant},
        },
    }


@pytest.mark.parametrize(
    ("given", "tone", "headline"),
    [
        (build_metrics(0.2, 0.1), "good", "Better than the baseline"),
        (build_metrics(0.11, 0.1), "unclear", "Not clearly better"),
        (build_metrics(0.05, 0.1), "bad", "Worse"),
        (build_metrics(0.01, -0.2), "unclear", "No clear sign of skill"),
        (build_metrics(0.1, -0.2), "good", "Better than chance"),
        (build_metrics(0.1, None), "good", "Better than chance"),
        (build_metrics(0.9, 0.1, error=None), "unclear", "too short"),
        (build_metrics(None, 0.1), "bad", "undefined"),
        (
            build_metrics(0.01, 2, constant=2, higher_is_better=False),
            "good",
            "Better than the baseline",
        ),
        (build_metrics(3, 2, constant=2, higher_is_better=False), "bad", "Worse"),
        (build_metrics(3, None, higher_is_better=False), "unclear", "no baseline"),
    ],
)
def test_the_verdict_claims_only_what_the_intervals_show(given, tone, headline):
    verdict = summarize_holdout(given)
    assert verdict.tone == tone
    assert headline in verdict.headline
