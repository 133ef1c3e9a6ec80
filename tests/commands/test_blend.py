import numpy as np
import polars as pl
import pytest

import walkfold
from walkfold import WalkfoldError, blend_runs, col, table_col


def get_weights(run):
    return [member["weight"] * member["scale"] for member in run.metrics["members"]]


def test_complementary_runs_outscore_each_member(blend, partial_runs):
    for part in ("cv", "holdout"):
        assert (
            blend.metrics[part]["score"]
            > max(r.metrics[part]["score"] for r in partial_runs) + 0.15
        )


def test_holdout_and_served_predictions_are_weighted_sums(blend, partial_runs, table):
    later = table.tail(240)
    for predict in (
        lambda run: run.predictions("holdout")["prediction"].to_numpy(),
        lambda run: run.predictor().predict(later),
    ):
        expected = np.dot(get_weights(blend), [predict(run) for run in partial_runs])
        np.testing.assert_allclose(predict(blend), expected, atol=1e-12)


def test_equal_features_are_merged_and_name_collisions_numbered(blend):
    assert blend.predictor().features.names == ["x", "shared", "x#2"]


def test_blend_supports_report_export_replay_compare_and_blend(
    blend, partial_runs, table, tmp_path
):
    assert (blend.folder / "report.html").is_file()
    assert "plain" in repr(blend)
    assert walkfold.export_run(blend, tmp_path / "kernel").kernel.is_file()
    replay = walkfold.replay_run(blend, table)
    assert replay.score > 0.9
    assert not replay.faults
    comparison = walkfold.compare_runs(partial_runs[0], blend)
    assert comparison.winner == blend
    assert comparison.differences.settings.keys() == {"blend.plain", "blend.signed"}
    reblended = blend_runs(partial_runs[1], blend, out=tmp_path / "again")
    assert (
        np.corrcoef(reblended.predictor().predict(table.tail(240)), table["y"][-240:])[0, 1] > 0.9
    )
    assert blend_runs(*partial_runs, out=blend.folder).metrics == blend.metrics


def test_weights_ignore_holdout(blend, partial_runs, make_run, table, tmp_path):
    start = partial_runs[0].metrics["folds"][-1]["valid"][0][0]
    label = pl.when(pl.col("t") >= start).then("a").otherwise("y")
    altered = table.head(2400).with_columns(y=label)
    altered_runs = [
        make_run(f"{r.name}-altered", altered, features=r.features) for r in partial_runs
    ]
    assert get_weights(blend_runs(*altered_runs, out=tmp_path)) == get_weights(blend)


def test_rescaled_member_gives_same_score(partial_runs, make_run, blend, tmp_path):
    scaled = make_run("loud", features=partial_runs[1].features, postprocess={"scale": 1e4})
    score = blend_runs(partial_runs[0], scaled, out=tmp_path).metrics["holdout"]["score"]
    assert score == pytest.approx(blend.metrics["holdout"]["score"], abs=0.01)


def test_refit_finds_renamed_scaling_feature(make_run, table, tmp_path):
    prices = table.with_columns(Close=100 + pl.col("c").cum_sum().over("id"))
    settings = {
        "target": {"horizon": 1},
        "training": {"scale_by": "size"},
        "refit": {"every": 20, "min_rows": 50},
    }
    runs = [
        make_run(
            f"refits-{name}",
            prices.head(2400),
            features={"x": col("a"), "size": col(name).abs() + 1},
            **settings,
        )
        for name in "ab"
    ]
    predictor = blend_runs(*runs, out=tmp_path).predictor()
    predictor.predict(prices.tail(240))
    assert "size#2" in predictor.features.names
    assert (predictor.refitter.stats.refits, predictor.refitter.stats.failures) == (1, 0)


def test_class_probabilities_blend(partial_runs, make_run, tmp_path):
    target = {"column": "y", "horizon": 2, "bins": [0.0]}
    runs = [make_run(f"{r.name}-classes", features=r.features, target=target) for r in partial_runs]
    blended = blend_runs(*runs, out=tmp_path)
    np.testing.assert_allclose(blended.predictions()["prediction"].to_numpy().sum(axis=1), 1)
    assert walkfold.compare_runs(runs[0], blended).paired.gain.value > 0


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"split": {"folds": 2}}, "same folds.*3 folds against 2"),
        ({"split": {"holdout": 0.3}}, "same folds.*Fold 1 covers"),
        ({"target": {"column": "y", "horizon": 3}}, "same target.*horizon is 2 against 3"),
    ],
)
def test_incompatible_runs_are_rejected(partial_runs, make_run, tmp_path, settings, reason):
    other = make_run(tmp_path.name, features=partial_runs[0].features, **settings)
    with pytest.raises(WalkfoldError, match=reason):
        blend_runs(partial_runs[0], other, out=tmp_path / "blend")
    assert not (tmp_path / "blend").exists()


@pytest.fixture(scope="module")
def side_tables(table):
    """Each term of the label in a side table of its own."""
    terms = {"left": pl.col("a"), "right": pl.col("b").sign() * pl.col("a").abs()}
    return {name: table.select("t", "id", term=term) for name, term in terms.items()}


def build_table_features(name):
    return {name: table_col(name, "term")}


def test_file_runs_with_different_side_tables_blend(make_run, table, side_tables, tmp_path):
    directory, runs = tmp_path / "data", []
    directory.mkdir()
    table.write_parquet(directory / "rows.parquet")
    for name, side in side_tables.items():
        side.write_parquet(directory / f"{name}.parquet")
        data = {"tables": {name: {"file": f"{name}.parquet"}}}
        runs.append(
            make_run(name, directory, data=data, features=build_table_features(name), until=399)
        )
        if name == "left":  # The second table came later, and is no part of the first run's rows.
            (directory / "left.parquet").rename(tmp_path / "left.parquet")
    (tmp_path / "left.parquet").rename(directory / "left.parquet")
    blended = blend_runs(*runs, out=tmp_path / "blend")
    assert blended.experiment.data.tables.keys() == {"left", "right"}
    assert walkfold.replay_run(blended, directory).score > 0.9
    assert blend_runs(runs[0], blended, out=tmp_path / "again").is_blend
    side_tables["left"].with_columns(-pl.col("term")).write_parquet(directory / "left.parquet")
    with pytest.raises(WalkfoldError, match="has changed since left"):
        blend_runs(*runs, out=tmp_path / "changed")


def test_frame_runs_with_different_side_tables_blend(
    partial_runs, make_run, table, side_tables, tmp_path
):
    def run_with_side_table(name, source=None):
        tables = {"right": side_tables["right"]}
        return make_run(name, source, tables=tables, features=build_table_features("right"))

    blended = blend_runs(
        partial_runs[0], run_with_side_table("frame-right"), out=tmp_path / "blend"
    )
    later = table.tail(240)
    served = blended.predictor().predict(later, {"right": side_tables["right"].tail(240)})
    assert np.corrcoef(served, later["y"])[0, 1] > 0.9
    edited = run_with_side_table("frame-edited", table.head(2400).with_columns(-pl.col("c")))
    with pytest.raises(WalkfoldError, match="different content"):
        blend_runs(partial_runs[0], edited, out=tmp_path / "edited")


def test_blend_requires_two_distinct_runs(partial_runs):
    with pytest.raises(WalkfoldError, match="two or more"):
        blend_runs(partial_runs[0])
    with pytest.raises(WalkfoldError, match=r"not a list.*of its own"):
        blend_runs(list(partial_runs))
    with pytest.raises(WalkfoldError, match="named twice"):
        blend_runs(partial_runs[0], partial_runs[0].folder)


def test_evicted_frame_must_be_passed_again(partial_runs, blend, table, tmp_path, monkeypatch):
    monkeypatch.setenv("WALKFOLD_CACHE", str(tmp_path / "empty"))
    with pytest.raises(WalkfoldError, match="Pass the frame"):
        blend_runs(*partial_runs, out=tmp_path / "blend")
    with pytest.raises(WalkfoldError, match="has changed"):
        blend_runs(*partial_runs, out=tmp_path / "blend", data=table)
    reblended = blend_runs(*partial_runs, out=tmp_path / "blend", data=table.head(2400))
    assert reblended.metrics["cv"] == blend.metrics["cv"]


def test_changed_file_is_rejected(partial_runs, make_run, table, tmp_path):
    file = tmp_path / "rows.parquet"
    table = table.head(2400)
    table.write_parquet(file)
    first = make_run("file-a", file, columns=["a"], time=None, asset=None)
    second = make_run("file-b", file, columns=["b"])
    assert blend_runs(first, second, out=tmp_path / "before").is_blend
    table.with_columns(-pl.col("c")).write_parquet(file)
    with pytest.raises(WalkfoldError, match=r"rows\.parquet has changed"):
        blend_runs(first, second, out=tmp_path / "after")
    table.write_parquet(file)
    with pytest.raises(WalkfoldError, match=r"since plain was made, or is not its data"):
        blend_runs(first, partial_runs[0], out=tmp_path / "after")
