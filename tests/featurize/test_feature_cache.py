import shutil
from functools import partial

import numpy as np
import polars as pl
import pytest

import walkfold
from support.shortcuts import without_report  # noqa: F401
from walkfold import col
from walkfold.competitions import Competition, DataConfig
from walkfold.core.target import Target
from walkfold.featurize import build_training_data, feature_cache
from walkfold.featurize.feature_cache import build_warm_stream
from walkfold.ingest.dataset import Dataset, load_dataset
from walkfold_features import FeatureSet, Steps, Stream, by_asset, table_col

STEP_COUNT = 300
X = col("x")
SIDE = partial(table_col, "side", max_age="20s")
BY_SIGN = partial(table_col, "signs", by={"sign": X.rolling_mean(3).sign()})
FEATURES = {
    "raw": X,
    "mean": X.rolling_mean(7),
    "std": X.rolling_std(7),
    "early_mean": X.rolling_mean(7, min_samples=2),
    "median": X.rolling_median("15s"),
    "quantile": X.rolling_quantile(0.9, "15s"),
    "lag": X.shift(Steps(2)),
    "rank": X.rolling_mean(7).cs_rank(),
    "sector_mean": X.cs_mean(by="sector").rolling_sum(4),
    "grouped": X.rolling_mean(3).over("hour"),
    "grouped_lag": X.shift(1).over("hour"),
    "restarted": X.cum_sum().restart_on("hour"),
    "constant": by_asset({"a": 1.0, "c": 2.0}),
    "side_u": SIDE("u"),
    "side_v": SIDE("v").rolling_mean(5),
    "sign_p": BY_SIGN("p"),
    "sign_q": BY_SIGN("q"),
}


def make_rows():
    rng = np.random.default_rng(0)
    step, asset = np.nonzero(rng.random((STEP_COUNT, 4)) < 0.9)
    return pl.DataFrame(
        {
            "t": 2 * step,
            "asset": np.array(list("dbca"))[asset],
            "sector": np.array(["1", "2"])[asset % 2],
            "hour": step // 10 % 3,
            "x": rng.normal(size=len(step)),
            "Close": rng.uniform(1, 2, len(step)),
        }
    )


def make_tables():
    rng = np.random.default_rng(1)
    side = {"known_at": np.arange(1, 560, 7), "asset": rng.choice(list("abcd"), 80)}
    signs = {"known_at": np.arange(0, 600, 10), "sign": rng.choice([-1, 1], 60)}
    return {
        "side": pl.DataFrame(side | {"u": rng.normal(size=80), "v": rng.normal(size=80)}),
        "signs": pl.DataFrame(signs | {"p": rng.normal(size=60), "q": rng.normal(size=60)}),
    }


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("WALKFOLD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def dataset(monkeypatch):
    """Block boundaries differ between batches, as they do for batches of different widths."""
    iter_blocks = Dataset.iter_blocks
    monkeypatch.setattr(
        Dataset, "iter_blocks", lambda self, names: iter_blocks(self, names, 90 + 170 * len(names))
    )
    monkeypatch.setattr(feature_cache, "CHUNK_VALUES", 999)
    competition = Competition("c", DataConfig("t", "asset", time_unit="s"), Target(1), "rmse")
    return load_dataset(make_rows(), competition, tables=make_tables())


@pytest.fixture
def computed(monkeypatch):
    """The feature names of each batch that is computed."""
    names, compute_batch = [], feature_cache._compute_batch

    def record_batch(directory, dataset, features, until):
        names.append(features.names)
        compute_batch(directory, dataset, features, until)

    monkeypatch.setattr(feature_cache, "_compute_batch", record_batch)
    return names


def select_features(dataset, names):
    return FeatureSet({name: FEATURES[name] for name in names}, **dataset.keys.to_dict())


def featurize(dataset, names, until=None):
    features = select_features(dataset, names)
    matrix = build_training_data(dataset, features, until=until).panel.features
    return matrix.tobytes(), serialize_arrays(
        build_warm_stream(dataset, features, until).to_stored()
    )


def serialize_arrays(value):
    if isinstance(value, dict):
        return {key: serialize_arrays(each) for key, each in value.items()}
    if isinstance(value, list):
        return [serialize_arrays(each) for each in value]
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def clear_features(cache_root):
    for kind in ("features", "matrices"):
        shutil.rmtree(cache_root / kind, ignore_errors=True)


@pytest.mark.parametrize("until", [None, 401])
def test_each_added_feature_is_computed_alone(dataset, computed, cache_root, until):
    names = list(FEATURES)
    for count in range(1, len(names) + 1):
        incremental = featurize(dataset, names[:count], until)
    assert computed == [[name] for name in names]
    clear_features(cache_root)
    assert featurize(dataset, names, until) == incremental
    assert computed[len(names) :] == [names]
    assert not (cache_root / "matrices").exists()


def test_repeated_dropped_and_reordered_features_compute_nothing(dataset, computed, cache_root):
    names = list(FEATURES)
    subsets = [names, names[::-2], names[-2::-2]]
    featurize(dataset, names)
    cached = [featurize(dataset, subset) for subset in subsets]
    assert computed == [names]
    for subset, actual in zip(subsets, cached, strict=True):
        clear_features(cache_root)
        assert actual == featurize(dataset, subset)


def test_merged_stream_continues_like_an_uncached_one(dataset):
    rows, tables, until = make_rows(), make_tables(), 401
    featurize(dataset, list(FEATURES)[::2], until)
    features = select_features(dataset, FEATURES)
    expected = Stream(features).update(rows, tables)
    is_past = (rows["t"] <= until).to_numpy()
    matrix = build_training_data(dataset, features, until=until).panel.features
    order = rows.with_row_index().filter(is_past).sort("t", "asset")["index"]
    np.testing.assert_array_equal(matrix, expected[order])
    future_tables = {n: table.filter(pl.col("known_at") > until) for n, table in tables.items()}
    stream = build_warm_stream(dataset, features, until)
    assert stream.last_time == until - 1
    actual = stream.update(rows.filter(~is_past), future_tables)
    np.testing.assert_array_equal(actual, expected[~is_past])


def test_cutoff_at_or_after_the_last_row_shares_the_uncut_batch(dataset, computed):
    assert featurize(dataset, ["mean"]) == featurize(dataset, ["mean"], 2 * STEP_COUNT - 2)
    assert len(computed) == 1


def test_text_read_as_category_and_number_is_not_merged(dataset, computed):
    featurize(dataset, ["sector_mean"])
    expressions = {"sector_mean": FEATURES["sector_mean"], "number": col("sector")}
    build_training_data(dataset, FeatureSet(expressions, **dataset.keys.to_dict()))
    assert computed[-1] == list(expressions)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("features/*/features", [["mean", "std"]]),
        ("features/*/state.zip", [["mean", "std"]]),
        ("matrices/*/features", []),
        ("data/*/batch-*.json", [["mean", "std"]]),
    ],
)
def test_truncated_file_is_rebuilt(dataset, computed, cache_root, pattern, expected):
    featurize(dataset, ["mean"])
    before = featurize(dataset, ["mean", "std"])
    for path in cache_root.glob(pattern):
        path.write_bytes(path.read_bytes()[:-8])
    assert featurize(dataset, ["mean", "std"]) == before
    assert computed[2:] == expected


@pytest.mark.parametrize("settings", [{}, {"until": 501, "refit": {"every": 20}}])
def test_incremental_run_stores_the_files_of_a_cold_run(tmp_path, cache_root, computed, settings):
    def run(name, feature_names):
        features = {each: FEATURES[each] for each in feature_names}
        keys = {"time": "t", "asset": "asset", "time_unit": "s", "tables": make_tables()}
        options = {"horizon": 2, "models": "ridge", "trials": 0, **keys, **settings}
        walkfold.run(make_rows(), tmp_path / name, features=features, **options)
        return [(tmp_path / name / file).read_bytes() for file in ("model.zip", "state.zip")]

    names = ["mean", "rank", "grouped", "side_u", "side_v"]
    first = run("first", names[:-1])
    computed.clear()
    assert run("repeated", names[:-1]) == first
    run("dropped", names[1:3])
    assert computed == []
    incremental = run("added", names)
    assert computed == [["side_v"]]
    clear_features(cache_root)
    assert run("cold", names) == incremental
