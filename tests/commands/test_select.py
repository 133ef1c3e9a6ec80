import pytest

import walkfold
from walkfold import WalkfoldError, col, select_features


@pytest.fixture(scope="module")
def redundant_run(make_run, table, tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "rows.parquet"
    table.write_parquet(file)
    a, b, c = map(col, "abc")
    features = {
        "a": a,
        "a again": -a + c.shift(9) / 100,
        "term": b.sign() * a.abs(),
        "[at]*": c.shift(3),
        "noise_2": c.shift(2),
        "size": c * 0 + 1,
    }
    return make_run("crowded", file, features=features, training={"scale_by": "size"})


def test_selection_drops_noise_and_keeps_copies_and_scale(redundant_run):
    selection = select_features(redundant_run)
    assert selection.features.names == ["a", "a again", "term", "size"]
    assert ["a", "a again"] in [group.features for group in selection.groups]
    pruned = walkfold.run(selection.experiment, redundant_run.folder.parent / "pruned")
    assert pruned.features.names == selection.features.names
    assert "Keep 4 of 6 features" in repr(selection)


def test_patterns_define_groups(redundant_run):
    best = select_features(redundant_run, ["*[am]"]).groups[0]
    assert (best.name, best.features) == ("*[am]", ["a", "term"])
    with pytest.raises(WalkfoldError, match="matches no"):
        select_features(redundant_run, ["absent_*"])


def test_blend_is_rejected(blend):
    with pytest.raises(WalkfoldError, match="one of its runs"):
        select_features(blend)
