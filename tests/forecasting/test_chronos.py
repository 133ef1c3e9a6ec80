"""Chronos as a member. Covariates are tested on a small Chronos-3 with random weights."""

import json
import shutil
import sys
import zipfile
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest

import walkfold
from support.forecast_panels import hide_test_rows, make_frame, make_panel, split_frame
from walkfold import WalkfoldError
from walkfold.config.settings import ModelConfig, SearchConfig
from walkfold.forecasting import settings
from walkfold.forecasting.backtest import cut_backtest, split_backtests
from walkfold.forecasting.chronos import checkpoint, planning
from walkfold.forecasting.chronos.checkpoint import Checkpoint
from walkfold.forecasting.chronos.covariates import select_covariates
from walkfold.forecasting.chronos.member import ChronosMember, ChronosSpec, compute_level_weights
from walkfold.forecasting.kernel import write_submission
from walkfold.forecasting.training import ForecasterSpec, MemberSpec, fit_forecaster
from walkfold.metrics import METRICS
from walkfold.submission import chronos_dataset

requires_chronos = pytest.mark.skipif(not find_spec("chronos"), reason="needs the chronos extra")

TRAIN, TEST, _ = split_frame(make_frame())
PANEL = hide_test_rows(make_panel())
LARGE_CHECKPOINT = Checkpoint("large", None, "", checkpoint.CHRONOS_3, 10**8, 16, 8192)


@pytest.fixture(scope="module")
def bolt():
    return Checkpoint.resolve("amazon/chronos-bolt-tiny")


@pytest.fixture(scope="module")
def random_chronos_3(tmp_path_factory):
    import torch
    from chronos import Chronos3Config, Chronos3Model

    sizes = dict.fromkeys(("input_patch_size", "input_patch_stride", "output_patch_size"), 16)
    levels = [number / 10 for number in range(1, 10)]
    forecasting = {"context_length": 1024, "max_output_patches": 8, "quantiles": levels, **sizes}
    config = Chronos3Config(
        d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, chronos_config=forecasting
    )
    directory = tmp_path_factory.mktemp("chronos-3")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = Chronos3Model(config)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(directory)
    return Checkpoint.resolve(str(directory))


def forecast_panel(panel, spec):
    members = {"chronos": MemberSpec("direct", None, spec)}
    forecaster_spec = ForecasterSpec(METRICS["mae"], members, quantiles=tuple(spec.quantiles))
    return fit_forecaster(panel, forecaster_spec).predict_members(panel)


def add_noise(panel, name, first_step):
    grid = panel.target if name == "sales" else panel.covariates[name].values
    noise = np.random.default_rng(0).uniform(0, 500, grid.shape).astype(np.float32)
    grid = grid + noise * (np.arange(len(grid)) >= first_step)[:, None]
    if name == "sales":
        return replace(panel, target=grid)
    covariate = replace(panel.covariates[name], values=grid)
    return replace(panel, covariates=panel.covariates | {name: covariate})


@requires_chronos
@pytest.mark.parametrize("fixture", ["bolt", "random_chronos_3"])
def test_values_after_an_origin_change_no_forecast_from_it(fixture, request):
    covariate_count = 0 if fixture == "bolt" else 3
    spec = ChronosSpec(request.getfixturevalue(fixture), [], 64, covariate_count, augment=True)
    rows = split_backtests(PANEL)[0]

    def forecast_with_noise(first_step):
        changed = add_noise(add_noise(PANEL, "sales", first_step), "customers", first_step)
        return forecast_panel(cut_backtest(changed, rows).panel, spec)["chronos"]

    origin = rows.origins[0]
    expected, after, at_origin = map(forecast_with_noise, (len(PANEL.times), origin + 1, origin))
    np.testing.assert_array_equal(after, expected)
    assert not np.array_equal(at_origin, expected)


@requires_chronos
def test_a_block_between_training_rows_reads_only_known_covariates_after_it(random_chronos_3):
    panel = make_panel()
    panel = hide_test_rows(replace(panel, test_steps=panel.test_steps - 40))
    weather = replace(panel.covariates["promo"], categories=("dry", "wet"))
    panel = replace(panel, covariates=panel.covariates | {"weather": weather})
    spec = ChronosSpec(random_chronos_3, [], 64, 3)
    member = ChronosMember(spec, ["promo", "weather", "customers"])
    origin, expected = panel.test_rows.origins[0], member.predict(panel)
    assert np.isfinite(expected).all()
    for name, first_step, is_read in [
        ("sales", origin + 1, False),
        ("customers", origin + 1, False),
        ("customers", origin, True),
        ("promo", origin + 1, True),
    ]:
        forecast = member.predict(add_noise(panel, name, first_step))
        assert np.array_equal(forecast, expected) != is_read, name


@requires_chronos
def test_quantiles_cover_the_target_and_are_zero_on_closed_days(bolt):
    low, high = forecast_panel(PANEL, ChronosSpec(bolt, [0.15, 0.9], 128, 0))["chronos"].T
    target = make_panel().target[PANEL.test_steps, PANEL.test_series]
    np.testing.assert_array_equal(low < high, target > 0)
    assert 0.55 < ((low <= target) & (target <= high)).mean() < 0.98
    assert (high[target == 0] == 0).all()


@requires_chronos
def test_series_beyond_the_budget_get_a_naive_forecast(bolt):
    forecasts = forecast_panel(PANEL, ChronosSpec(bolt, [], 128, 0, series_fraction=0.5))
    is_naive = (forecasts["chronos"] == forecasts["seasonal_moving_average"]).reshape(10, 6)
    assert is_naive.all(axis=0).tolist() == [True] * 3 + [False] * 3


@requires_chronos
def test_a_run_blends_chronos_and_its_kernel_needs_only_the_dataset(bolt, tmp_path, monkeypatch):
    def write_wheels(requirements, directory):
        assert {"chronos-forecasting", "transformers"} <= {r.split("==")[0] for r in requirements}
        assert not any(each.startswith(("torch", "nvidia", "numpy")) for each in requirements)
        for name, tag in (("portable", "py3-none-any"), ("foreign", "cp27-cp27m-win32")):
            with zipfile.ZipFile(directory / f"{name}-1-{tag}.whl", "w") as wheel:
                wheel.writestr(f"{name}_module.py", "")

    monkeypatch.setattr(chronos_dataset, "download_wheels", write_wheels)
    monkeypatch.setattr("walkfold.pipeline.write_report", lambda run: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("WALKFOLD_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bolt.find_directory(), "weights")
    (source := tmp_path / "input" / "stores").mkdir(parents=True)
    TRAIN.write_csv(source / "train.csv")
    TEST.write_csv(source / "test.csv")
    models = {"chronos": {"params": {"model": "weights"}}, "ridge": {}}
    forecast = {"backtests": 1, "fit_per_origin": True}  # Which gives each model equal weight.
    run = walkfold.run(source, "run", metric="mae", models=models, forecast=forecast)

    member = next(each for each in run.metrics["members"] if each["model"] == "chronos")
    assert member["weight"] == member["submission_weight"] == 0.5
    assert member["params"]["model"] == str(tmp_path / "weights")
    metadata = json.loads((run.folder / "kernel-metadata.json").read_bytes())
    assert (metadata["enable_gpu"], len(metadata["dataset_sources"])) == (True, 1)

    shutil.rmtree("weights")
    checkpoint.load_pipeline.cache_clear()
    with pytest.raises(WalkfoldError, match="missing or have changed"):
        walkfold.predict_run(run, source)
    script = {"__name__": "kernel"}
    exec((run.folder / "kaggle_kernel.py").read_text(), script)
    script["unpack_files"](script["decode_payload"](script["PACKED_RUN"]), "unpacked")
    with pytest.raises(WalkfoldError, match="Upload the dataset"):
        write_submission(tmp_path / "unpacked", source.parent)
    shutil.move(run.folder / "dataset", source.parent / "attached")
    write_submission(tmp_path / "unpacked", source.parent)
    sales = pl.read_csv("submission.csv")["sales"]
    np.testing.assert_allclose(sales, run.submission()["sales"], rtol=1e-9)
    assert find_spec("portable_module")
    assert not find_spec("foreign_module")


@requires_chronos
@pytest.mark.parametrize(
    ("metric", "quantiles", "expected"),
    [("rmse", (), []), ("mae", (), [0.5]), ("rmspe", (), [0.5]), ("pinball", (0.2,), [0.2])],
)
def test_the_metric_chooses_the_statistic(random_chronos_3, metric, quantiles, expected):
    config = ModelConfig({"model": random_chronos_3.model})
    spec = planning.plan_chronos(config, SearchConfig(), PANEL, METRICS[metric], quantiles, 4)
    assert (spec.quantiles, spec.covariate_count, spec.augment) == (expected, 3, True)


@requires_chronos
def test_best_adds_chronos_if_its_model_is_available(random_chronos_3, monkeypatch):
    def list_models(model):
        monkeypatch.setattr(settings, "DEFAULT_MODELS", dict.fromkeys(("cpu", "cuda"), model))
        return settings.load_forecast_config(None, {"best": True}).models.keys()

    assert list_models(random_chronos_3.model) >= {"lightgbm", "chronos"}
    assert "chronos" not in list_models("/no/such/directory")


@requires_chronos
def test_a_directory_without_a_model_is_rejected(tmp_path):
    with pytest.raises(WalkfoldError, match="must be a Chronos-3, Chronos-2 or Chronos-Bolt"):
        Checkpoint.resolve(str(tmp_path))


def test_a_smaller_budget_reduces_the_inputs_before_the_series():
    panel = hide_test_rows(make_panel(step_count=3000))
    full = ChronosSpec(LARGE_CHECKPOINT, [], 2048, 8, augment=True)
    specs = {}
    for divisor in (1, 2, 20, 50, 400, 5000):
        max_operations = planning.count_operations(full, panel) / divisor
        spec = specs[divisor] = planning.reduce_spec(full, panel, max_operations)
        assert 0.2 < planning.count_operations(spec, panel) / max_operations < 1.001
    assert (specs[1], specs[2]) == (full, replace(full, augment=False))
    assert (specs[20].context_length, specs[20].covariate_count) == (2048, 2)
    assert (specs[400].covariate_count, specs[400].series_fraction) == (0, 1)
    assert specs[5000].series_fraction < 1


def test_known_covariates_precede_past_ones_and_constants_are_omitted():
    constant = replace(PANEL.covariates["promo"], values=np.ones((140, 1), np.float32))
    panel = replace(PANEL, covariates=PANEL.covariates | {"constant": constant})
    names = select_covariates(panel, 8)
    assert (set(names[:2]), names[2:]) == ({"open", "promo"}, ["customers"])
    assert select_covariates(panel, 1) == names[:1]


def test_level_weights_interpolate_quantiles_and_integrate_the_mean():
    levels, values = np.array([0.25, 0.5, 0.75]), np.array([0, 8, 24])
    np.testing.assert_allclose(values @ compute_level_weights(levels, [0.1, 0.625]), [0, 16])
    np.testing.assert_allclose(values @ compute_level_weights(levels, []), [11])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "pip install 'chronos-forecasting"),
        ({"params": {"modle": "x"}}, "no parameter 'modle'.*model"),
        ({"params": {"context_length": 0}}, "at least 1, not 0"),
        ({"per_asset": True}, "takes no space, tuned or per_asset"),
    ],
)
def test_a_missing_package_or_bad_setting_is_reported(table, message, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "find_spec", lambda name: None)
    with pytest.raises(WalkfoldError, match=message):
        walkfold.run(TRAIN, tmp_path / "run", test=TEST, models={"chronos": table})
