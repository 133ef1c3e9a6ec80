"""Formats scores, tables and the summary of a run's holdout result as plain text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

TIE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class HoldoutSummary:
    tone: Literal["good", "unclear", "bad"]
    headline: str
    reason: str


def format_score(score: float | None, sign: str = "") -> str:
    return "undefined" if score is None else f"{score + 0.0:{sign}.4g}"  # Never "-0".


def format_score_interval(entry: dict[str, Any], key: str = "score") -> str:
    sign = "+" if key == "gain" else ""
    low, high = entry["interval"]
    if entry[key] is None:
        return "undefined"
    interval = "too few time steps for an interval"
    if low is not None:
        interval = f"95% interval {format_score(low, sign)} to {format_score(high, sign)}"
    return f"{format_score(entry[key], sign)} ({interval})"


def is_tie(comparison: Mapping[str, Any]) -> bool:
    """Return whether the gain over a baseline or the untuned model is only a rounding error."""
    gain = comparison["gain"]
    return gain is not None and abs(gain) <= TIE_TOLERANCE * abs(comparison["score"])


def format_run_summary(directory: Path, metrics: dict[str, Any], conclusion: str) -> str:
    holdout, cv = metrics["holdout"], metrics["cv"]
    baseline, untuned = holdout["baseline"], holdout.get("untuned")
    direction = "higher" if metrics["metric"]["higher_is_better"] else "lower"
    is_tuned = untuned and not is_tie(untuned)
    others = [
        f"{format_score(score)} ({name})"
        for name, score in holdout["baselines"].items()
        if name != baseline["name"]
    ]
    steps = metrics.get("postprocess", {})
    rows = {
        "Metric": f"{metrics['metric']['name']} ({direction} is better)",
        "Holdout": format_score_interval(holdout),
        "Verdict": conclusion,
        "Baseline": f"{format_score(baseline['score'])} ({baseline['name']})",
        "Others": ", ".join(others),
        "Untuned": is_tuned
        and f"{format_score(untuned['score'])}; the gain is "
        f"{format_score_interval(untuned, 'gain')}",
        "Folds": f"{format_score(cv['score'])} ({', '.join(map(format_score, cv['folds']))}), "
        "optimistic, since the model was chosen on them",
        "Model": _format_model_weights(metrics["members"]),
        "Training": _format_recipe_weights(metrics["members"]),
        "Postproc": ", ".join(f"{k} = {_format_step_value(v)}" for k, v in steps.items()),
        "Run": f"{directory} ({sum(metrics['seconds'].values()):.0f} s)",
    }
    lines = [f"{label:<9} {text}" for label, text in rows.items() if text]
    return "\n".join(lines + [f"{'Notice':<9} {notice}" for notice in metrics["notices"]])


def summarize_holdout(metrics: Mapping[str, Any]) -> HoldoutSummary:
    conclusion, untuned = _compare_with_baseline(metrics), metrics["holdout"].get("untuned")
    if untuned and _is_significant_loss(untuned):
        reason = (
            f"Against the untuned model, which scores {format_score(untuned['score'])}, "
            f"the gain on the holdout is {format_score_interval(untuned, 'gain')}."
        )
        comparison = "the baseline and the" if conclusion.tone == "bad" else "the"
        return HoldoutSummary(
            "bad", f"Worse than {comparison} untuned model", f"{reason} {conclusion.reason}"
        )
    if conclusion.tone == "good" and has_holdout_leakage(metrics):
        reason = "The parameters come from a run that was tuned on some of these rows."
        return HoldoutSummary(
            "unclear", "The holdout score is optimistic", f"{reason} {conclusion.reason}"
        )
    return conclusion


def has_holdout_leakage(metrics: Mapping[str, Any]) -> bool:
    tuned_until = metrics.get("lender_tuned_until")
    return tuned_until is not None and tuned_until >= metrics["folds"][-1]["valid"][0][0]


def escape_control_characters(text: str) -> str:
    """Return one line, with line breaks and terminal escape codes escaped."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def format_table(rows: Iterable[Sequence[str]], indent: str = "") -> list[str]:
    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        (indent + "  ".join(map(str.ljust, row, widths, strict=True))).rstrip() for row in cells
    ]


def _format_step_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_step_value, value))}]"
    return format_score(value) if isinstance(value, float) else json.dumps(value)


def _format_recipe_weights(members: list[dict[str, Any]]) -> str:
    """Return the chosen `[training]` overrides with their blend weights, or "" for none."""
    weights: dict[str, float] = {}
    for member in members:
        if member["weight"] and "training" in member and member["model"] != "baseline":
            settings = (f"{key} = {json.dumps(value)}" for key, value in member["training"].items())
            recipe = ", ".join(settings)
            weights[recipe] = weights.get(recipe, 0) + member["weight"]
    parts = (f"{weight:.0%} {recipe or 'as declared'}" for recipe, weight in weights.items())
    return " + ".join(parts) if any(weights) else ""


def _format_model_weights(members: list[dict[str, Any]]) -> str:
    weights: dict[str, list[float]] = {}
    for member in members:
        if weight := member.get("submission_weight", member["weight"]):
            name = (
                member["params"]["kind"]
                if member["model"] == "baseline" and "params" in member
                else member["model"]
            )
            weights.setdefault(name, []).append(weight)
    return " + ".join(
        f"{sum(model_weights):.0%} {name}"
        + f" ({len(model_weights)} sets of parameters)" * (len(model_weights) > 1)
        for name, model_weights in weights.items()
    )


def _is_significant_loss(comparison: Mapping[str, Any]) -> bool:
    high = comparison["interval"][1]
    return high is not None and high < 0 and not is_tie(comparison)


def _compare_with_baseline(metrics: Mapping[str, Any]) -> HoldoutSummary:
    holdout = metrics["holdout"]
    baseline, lowest_score = holdout["baseline"], holdout["interval"][0]
    if holdout["score"] is None:
        reason = "The predictions or the labels are constant there, or the metric gave no number."
        return HoldoutSummary("bad", "The holdout score is undefined", reason)
    if lowest_score is None:
        reason = "It spans too few horizons for an interval, so the score may be luck."
        if (baseline["gain"] or 0) < 0 and not is_tie(baseline):
            headline = "Below the baseline, on a holdout too short to judge"
            comparison = (
                f"The baseline ({baseline['name']}) scores {format_score(baseline['score'])}."
            )
            return HoldoutSummary("unclear", headline, f"{comparison} {reason}")
        return HoldoutSummary("unclear", "The holdout is too short to judge", reason)

    # A correlation has no score for a constant. Beating a negative baseline then proves nothing.
    zero_is_chance = (
        metrics["metric"]["higher_is_better"] and holdout["baselines"].get("constant", 0) is None
    )
    low = baseline["interval"][0]
    gain_summary = (
        f"Against the best forecast that needs no model ({baseline['name']}), "
        f"the gain on the holdout is {format_score_interval(baseline, 'gain')}."
    )
    if is_tie(baseline):
        reason = f"The best forecast that needs no model ({baseline['name']}) has the same score."
        return HoldoutSummary("unclear", "Tied with the baseline", reason)
    if _is_significant_loss(baseline):
        return HoldoutSummary("bad", "Worse than the baseline", gain_summary)
    if zero_is_chance and lowest_score <= 0:
        reason = (
            f"The interval reaches down to {format_score(lowest_score)}, "
            "and guessing would score 0."
        )
        return HoldoutSummary("unclear", "No clear sign of skill", reason)
    if zero_is_chance and (baseline["score"] or 0) <= 0:
        reason = "The whole interval lies above 0, and no forecast without a model scores above 0."
        return HoldoutSummary("good", "Better than chance and the baseline", reason)
    if low is None:
        reason = "No forecast without a model has a defined score on enough of the holdout."
        return HoldoutSummary("unclear", "There is no baseline to compare with", reason)
    if low > 0:
        return HoldoutSummary("good", "Better than the baseline", gain_summary)
    is_below = baseline["gain"] < 0
    headline = (
        "Below the baseline, within noise" if is_below else "Not clearly better than the baseline"
    )
    return HoldoutSummary("unclear", headline, f"{gain_summary} That may be luck.")
