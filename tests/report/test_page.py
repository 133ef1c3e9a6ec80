import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import walkfold
from support.tables import learnable_table, quick_run
from walkfold.report.run_charts import score_periods

AWKWARD = ["</script><b>", "=1+1", "$x$", "_a", "it's", 'say "so"']
NOTE = '<img src="x" onerror="alert(1)"> {{ 7 * 7 }}'
EVERY_RUN = {"scores", "folds", "time", "stages"}
OF_FEATURES = {"importance", "drift", "adversarial"}


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.texts, self.links, self.charts = set(), [], [], set()
        self.feed((run.folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]
        if tag == "figure":
            self.charts.add(dict(attributes)["id"])

    def handle_data(self, text):
        if text.strip() and self.lasttag not in ("style", "title"):
            self.texts.append(text.strip())


def create_untuned_run(out, table=None, **settings):
    return quick_run(out, table, **{"trials": 0, "models": "ridge"} | settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    table = learnable_table().with_columns(pl.col("id").replace_strict(dict(enumerate(AWKWARD))))
    features = {f"{name}!": walkfold.col(c) for name, c in zip(AWKWARD, "abcabc", strict=True)}
    space = {"penalty": [0.1, 1.0, 10.0, 100.0], "winsor": [0.0, 0.01, 0.02, 0.05]}
    settings = {"models": {"ridge": {"space": space}}, "trials": 8, "note": NOTE}
    return quick_run(tmp_path_factory.mktemp("run"), table, features=features, **settings)


def copy_with_metrics(run, folder, **entries):
    shutil.copytree(run.folder, folder, dirs_exist_ok=True)
    return walkfold.Run(folder, run.metrics | entries)


def test_the_report_opens_with_the_verdict(run):
    opening, holdout = " ".join(Page(run).texts[:12]), run.metrics["holdout"]
    assert "Better than" in opening
    for value in (holdout["score"], *holdout["interval"], holdout["baseline"]["score"]):
        assert f"{value:.4g}" in opening


def test_python_gets_the_charts_of_the_page(run):
    charts = walkfold.charts(run.folder)
    tuning = {"ridge-history", "ridge-marginals", "ridge-pairs"}
    assert Page(run).charts == EVERY_RUN | OF_FEATURES | tuning | {"assets"}
    assert {name.replace(" ", "-") for name in charts} == Page(run).charts
    assert all(isinstance(chart, Figure) for chart in charts.values())


def test_users_text_stays_text_and_nothing_is_fetched(run):
    page = Page(run)
    assert {NOTE, *AWKWARD, *(f"{name}!" for name in AWKWARD)} <= set(page.texts)
    assert not page.tags & {"script", "b"}
    assert all(link.startswith("data:") for link in page.links)


def test_periods_cover_the_scored_rows_and_agree_with_numpy(run):
    rows, counted = run.stored_predictions().drop_nulls("target").collect(), 0
    for period in score_periods(run):
        own = rows.filter(pl.col("time").is_between(period.first, period.last))
        assert own["part"].unique().to_list() == [period.part]
        assert period.score == pytest.approx(np.corrcoef(own["target"], own["prediction"])[0, 1])
        counted += len(own)
    assert counted == len(rows)


def test_one_series_of_classes_gets_a_confusion_matrix_and_no_assets(tmp_path):
    target = {"column": "y", "horizon": 2, "bins": [-1.0, 1.0]}
    run = create_untuned_run(
        tmp_path, learnable_table(assets=1).drop("id"), asset=[], target=target
    )
    assert Page(run).charts == EVERY_RUN | OF_FEATURES | {"confusion"}
    axes = walkfold.charts(run)["confusion"].axes[0]
    assert [text.get_text() for text in axes.get_yticklabels()] == ["< -1", "-1 to 1", "≥ 1"]
    assert sum(int(text.get_text()) for text in axes.texts) == run.metrics["holdout"]["rows"]


@walkfold.model("reported_zero")
class Zero(walkfold.Model, walkfold.Fitted):
    def fit(self, prepared, params, seed):
        return self

    def load(self, stored):
        return self

    def to_stored(self):
        return {}

    def predict(self, features, asset):
        return np.zeros(len(features))

    def training_curves(self):
        return {"train_loss": [2.0, float("nan")]}


def test_undefined_scores_are_said_to_be_so_and_curves_are_shown(tmp_path):
    page = Page(create_untuned_run(tmp_path, models="reported_zero"))
    assert "The holdout score is undefined" in page.texts
    assert page.charts == {
        "scores",
        "folds",
        "drift",
        "adversarial",
        "stages",
        "reported_zero-learning",
    }


def test_a_blend_names_its_runs_and_shows_no_features(run, tmp_path):
    members = [{"model": name, "weight": 0.5, "score": None} for name in ("first", "second")]
    blend = copy_with_metrics(run, tmp_path, members=members, trials=[])
    (tmp_path / "diagnostics.json").unlink()
    walkfold.write_report(blend)
    page = Page(blend)
    assert page.charts == EVERY_RUN | {"assets"}
    assert {"first", "second"} <= set(page.texts)


def test_thousands_of_assets_make_a_small_file(run, tmp_path):
    assets = {"assets": {f"asset {n}": n / 3000 or None for n in range(3000)}}
    parts = {part: run.metrics[part] | assets for part in ("cv", "holdout")}
    wide = copy_with_metrics(run, tmp_path, trials=[], **parts)
    assert walkfold.write_report(wide).stat().st_size < 1_000_000
    listed = [text for text in Page(wide).texts if text in assets["assets"]]
    assert listed == list(assets["assets"])[::-1]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_opens_it_without_a_console_message(run, tmp_path):
    switches = ["headless", "dump-dom", "enable-logging=stderr", "no-first-run", "disable-gpu"]
    switches += ["disable-quic", "disable-background-networking"]
    switches += ["disable-component-update", "disable-sync"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        switches.append("no-sandbox")
    options = [f"--{switch}" for switch in (*switches, f"user-data-dir={tmp_path}")]
    command = ["chromium", *options, (run.folder / "report.html").as_uri()]
    browser = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "<h1>Better than" in browser.stdout
    assert ":CONSOLE" not in browser.stderr
