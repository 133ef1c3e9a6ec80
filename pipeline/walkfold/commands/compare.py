"""`walkfold compare`: the differences between two runs, and their paired out-of-fold scores."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import isnan
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from walkfold.core.cache import compute_file_digest
from walkfold.core.toml import read_toml
from walkfold.metrics import Metric
from walkfold.metrics.base import find_block_starts
from walkfold.metrics.bootstrap import Bootstrap, Estimate
from walkfold.runs import Run
from walkfold.runs.formatting import escape_control_characters, format_score, format_table
from walkfold.runs.storage import build_metric_input, scan_labeled_predictions

IGNORED_KEYS = ("name", "note", "code", "features")
SEARCH_KEY_PREFIXES = ("models.", "search.")
MODEL_KEY_PREFIXES = ("seed", "code/", "training.", "ensemble.", "postprocess.")
MAX_FEATURES_SHOWN = 20
MAX_VALUE_WIDTH = 80

Changes = dict[str, tuple[Any, Any]]
"""By name, the value in the first run and in the second. None means absent."""


@dataclass(frozen=True)
class RunDiff:
    settings: Changes
    features: Changes
    """Each as the text of its expression."""

    @classmethod
    def from_runs(cls, first: Run, second: Run) -> RunDiff:
        before, after = first.features.expressions, second.features.expressions
        digests = ({name: each.digest for name, each in side.items()} for side in (before, after))
        features = {
            name: (_format_expression(before.get(name)), _format_expression(after.get(name)))
            for name in diff_mappings(*digests)
        }
        ignored: tuple[str, ...] = ()
        if first.is_blend or second.is_blend:
            ignored = SEARCH_KEY_PREFIXES + MODEL_KEY_PREFIXES
        elif _collect_params(first) == _collect_params(second):
            ignored = SEARCH_KEY_PREFIXES  # As after --params-from.
        settings = diff_mappings(flatten_run_settings(first), flatten_run_settings(second))
        return cls({k: v for k, v in settings.items() if not k.startswith(ignored)}, features)

    def format_lines(self) -> list[str]:
        settings = [
            (k, _format_value(a), "->", _format_value(b)) for k, (a, b) in self.settings.items()
        ]
        features = [_format_feature(name, *pair) for name, pair in self.features.items()]
        if (hidden_count := len(features) - MAX_FEATURES_SHOWN) > 0:
            features[MAX_FEATURES_SHOWN:] = [("", f"and {hidden_count:,} more", "")]
        return [*_format_section("Settings", settings), *_format_section("Features", features)]


@dataclass(frozen=True)
class PairedScores:
    """Both runs on the same rows and labels, under the first run's metric."""

    metric: Metric
    rows: int
    scores: tuple[float, float]
    gain: Estimate
    """The second run's improvement. Positive is better for either metric direction."""


@dataclass(frozen=True, repr=False)
class Comparison:
    first: Run
    second: Run
    differences: RunDiff
    paired: PairedScores | None
    """None if the runs have no labeled out-of-fold row in common, or disagree on its label."""

    @property
    def winner(self) -> Run | None:
        """The better run, if the 95% interval of the gain excludes zero."""
        low, high = self.paired.gain.interval if self.paired else (0, 0)
        return self.second if low > 0 else self.first if high < 0 else None

    @property
    def ok(self) -> bool:
        """Whether both runs have a defined score on common rows."""
        return self.paired is not None and not isnan(self.paired.gain.value)

    @property
    def verdict(self) -> str:
        if self.paired is None:
            return "No verdict: the runs were not validated on the same rows and labels."
        gain = self.paired.gain
        if self.winner:
            return f"{self.winner.name} is better, by more than luck would explain."
        if isnan(gain.value):
            return "No verdict: a score is undefined, as when all predictions are equal."
        if isnan(gain.standard_error) and gain.value == 0:
            return "No difference: the runs have the same score."
        if isnan(gain.standard_error):
            return "No verdict: the folds span too few horizons to tell skill from luck."
        if gain.value == gain.standard_error == 0:
            return "No difference: the runs score the same on every stretch of time."
        return "No clear difference: luck would explain this gap. Prefer the simpler run."

    def __repr__(self) -> str:
        title = escape_control_characters(f"{self.first.name} -> {self.second.name}")
        lines = [title, *self.differences.format_lines(), *self._format_scores(), ""]
        return "\n".join([*lines, escape_control_characters(self.verdict)])

    def _format_scores(self) -> list[str]:
        if (paired := self.paired) is None:
            return []
        low, high = (format_score(bound, "+") for bound in paired.gain.interval)
        interval = "" if isnan(paired.gain.standard_error) else f" (95% interval {low} to {high})"
        rows = [
            (self.first.name, format_score(paired.scores[0])),
            (self.second.name, format_score(paired.scores[1])),
            ("gain", format_score(paired.gain.value, "+") + interval),
        ]
        is_subset = any(r.metrics["cv"]["rows"] != paired.rows for r in (self.first, self.second))
        scope = "out-of-fold rows that both runs have" if is_subset else "out-of-fold rows"
        direction = "higher" if paired.metric.higher_is_better else "lower"
        title = f"{paired.metric.name} ({direction} is better) on {paired.rows:,} {scope}:"
        return [escape_control_characters(title), *format_table(rows, indent="  ")]


def compare_runs(first: Run | str | PathLike[str], second: Run | str | PathLike[str]) -> Comparison:
    """Return the changes from `first` to `second` and the gain on the folds, not the holdout."""
    first, second = Run.load(first), Run.load(second)
    return Comparison(first, second, RunDiff.from_runs(first, second), _score_pair(first, second))


def flatten_run_settings(run: Run) -> dict[str, Any]:
    """Return the settings by dotted key, with data and code digests and any blend weights."""
    tables = read_toml(run.folder / "experiment.toml")
    settings = dict(_flatten_tables({k: v for k, v in tables.items() if k not in IGNORED_KEYS}))
    settings["content of the data"] = run.metrics["source_digest"][:8]
    for file in tables.get("code", ()):
        settings[file] = compute_file_digest(run.folder / file)[:8]
    if run.is_blend:
        settings |= {f"blend.{m['model']}": round(m["weight"], 3) for m in run.metrics["members"]}
    return settings


def diff_mappings(first: Mapping[str, Any], second: Mapping[str, Any]) -> Changes:
    pairs = {key: (first.get(key), second.get(key)) for key in {**first, **second}}
    return {key: (a, b) for key, (a, b) in pairs.items() if a != b}


def _score_pair(first: Run, second: Run) -> PairedScores | None:
    frames = (scan_labeled_predictions(run, "cv").collect() for run in (first, second))
    left, right = _align_rows(*frames)
    if left.is_empty() or not left["target"].equals(right["target"]):
        return None
    if left["prediction"].dtype != right["prediction"].dtype:
        return None  # One run is a regression and the other a classification.
    metric, time = first.metric, left["time"].to_numpy()
    # If the folds differ, a block ends wherever either run changes its model.
    starts = [find_block_starts(time, rows["block"].to_numpy()) for rows in (left, right)]
    before = build_metric_input(left).with_blocks(np.union1d(*starts))
    after = before.replace_prediction(right["prediction"].to_numpy(writable=True))
    horizon_steps = max(
        run.metrics.get("bootstrap_steps", run.metrics["horizon_steps"]) for run in (first, second)
    )
    gain = Bootstrap(metric, before, horizon_steps).estimate_gain(after, before)
    return PairedScores(metric, len(before), (metric(before), metric(after)), gain)


def _align_rows(left: pl.DataFrame, right: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    keys = ["time", "asset"]
    if left[keys].equals(right[keys]):
        return left, right
    if left["asset"].dtype != right["asset"].dtype:
        return left.clear(), right.clear()
    left = left.join(right, keys, how="semi", maintain_order="left")
    return left, left[keys].join(right, keys, maintain_order="left")


def _collect_params(run: Run) -> set[str]:
    keys = ("model", "per_asset", "params")
    return {json.dumps([m[k] for k in keys], sort_keys=True) for m in run.metrics["members"]}


def _flatten_tables(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tables.items():
        if isinstance(value, dict) and value.keys() != {"low", "high", "log"}:
            yield from _flatten_tables(value, f"{prefix}{key}.")
        elif value != []:
            yield prefix + key, value


def _format_expression(expression: object) -> str | None:
    return None if expression is None else repr(expression)


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_VALUE_WIDTH else f"{text[: MAX_VALUE_WIDTH - 3]}..."


def _format_value(value: Any) -> str:
    return "(unset)" if value is None else _truncate_text(repr(value))


def _format_feature(name: str, before: str | None, after: str | None) -> tuple[str, str, str]:
    if before is None or after is None:
        return "added" if after else "removed", name, _truncate_text(str(before or after))
    if before == after:
        return "changed", name, "(in an operator's code, or in the truncated part of an expression)"
    return "changed", name, f"{_truncate_text(before)} -> {_truncate_text(after)}"


def _format_section(title: str, rows: Iterable[tuple[str, ...]]) -> list[str]:
    lines = format_table(rows, indent="  ")
    return [f"{title}:", *lines] if lines else [f"{title}: the same"]
