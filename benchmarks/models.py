"""Fit, tick and metric timings against reference libraries, on one thread.

Where a model needs standardized, imputed features, its peer computes them with numpy.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import lightgbm
import numpy as np
import polars as pl
import torch
import xgboost
from reservoirpy import nodes
from sklearn import linear_model, svm
from threadpoolctl import threadpool_limits

from benchmarks.harness import Figure, race, show
from walkfold import FeatureSet, col
from walkfold.core.training_set import Panel, TrainingSet
from walkfold.metrics import METRICS, Scored
from walkfold.models import MODELS, Estimator, Task, model
from walkfold.models.ensemble import ModelSpec
from walkfold.models.networks.modules import Perceptron, Recurrent
from walkfold.models.trees.boosting import append_asset_column

TRAINING_ROWS = 20_000
ONE_EPOCH = {"epochs": 1, "validation_share": 0}

Predict = Callable[[np.ndarray, np.ndarray], object]


@model("linear estimator")
class LinearEstimator(Estimator):
    def build(self, params, seed):
        return (linear_model.LogisticRegression if self.task.classes else linear_model.Ridge)()


@dataclass(frozen=True)
class Case:
    model_name: str
    features: int
    assets: int = 14
    task: Task = field(default_factory=Task)
    per_asset: bool = False
    rows: int = TRAINING_ROWS

    def __str__(self) -> str:
        notes = ["per asset"] * self.per_asset + ["under MAE"] * (self.task.loss == "l1")
        notes += [f"{self.task.classes} classes"] * bool(self.task.classes)
        return ", ".join([f"`{self.model_name}`", *notes, f"{self.features} features"])


def make_sample(case: Case) -> TrainingSet:
    rng, rows = np.random.default_rng(0), np.arange(case.rows)
    features = rng.standard_normal((case.rows, case.features), np.float32)
    target = 0.3 * np.sin(features[:, 0] + features[:, 1]) + rng.standard_t(4, case.rows)
    if classes := case.task.classes:
        target = target.argsort().argsort() * classes // case.rows * 1.0
    features[rng.random(features.shape, np.float32) < 0.01] = np.nan
    time, asset = np.divmod(rows, case.assets)
    names = tuple(f"f{column}" for column in range(case.features))
    weight = rng.uniform(0.5, 1.5, case.rows)
    return Panel(names, features, time, asset.astype(np.int32), target, weight).sample(rows)


def fit_standardizer(train: TrainingSet) -> Callable[[np.ndarray], np.ndarray]:
    mean, deviation = np.nanmean(train.features, axis=0), np.nanstd(train.features, axis=0)

    def standardize(features: np.ndarray) -> np.ndarray:
        scaled = (features - mean) / deviation
        scaled[np.isnan(scaled)] = 0
        return scaled

    return standardize


def fit_scikit_learn(case: Case, train: TrainingSet) -> Predict:
    if case.task.loss == "l1":
        estimator = svm.LinearSVR(C=50 / len(train), random_state=0)
    elif case.model_name == "ridge" and case.task.classes:
        estimator = linear_model.RidgeClassifier()
    else:
        estimator = LinearEstimator(case.task).build({}, 0)
    scale = fit_standardizer(train)
    estimator.fit(scale(train.features), train.target, sample_weight=train.weight)
    predict = getattr(estimator, "predict_proba", estimator.predict)
    return lambda features, _: predict(scale(features))


def get_native_params(case: Case, train: TrainingSet) -> dict:
    boosting = MODELS[case.model_name](case.task)
    return boosting.build_native_params(boosting.prepare(train), boosting.defaults, 0)


def fit_lightgbm(case: Case, train: TrainingSet) -> Predict:
    asset = {"categorical_feature": [case.features]}
    data = lightgbm.Dataset(append_asset_column(train), train.target, weight=train.weight, **asset)
    booster = lightgbm.train(
        get_native_params(case, train), data, MODELS["lightgbm"].defaults["trees"]
    )
    return lambda *tick: booster.predict(np.column_stack(tick).astype(np.float32), num_threads=1)


def fit_xgboost(case: Case, train: TrainingSet) -> Predict:
    params = get_native_params(case, train)
    settings = {"feature_types": ["q"] * case.features + ["c"], "enable_categorical": True}
    settings |= {"weight": train.weight, "max_bin": params["max_bin"], "nthread": 1}
    data = xgboost.QuantileDMatrix(append_asset_column(train), train.target, **settings)
    booster = xgboost.train(params, data, MODELS["xgboost"].defaults["trees"])
    return lambda *tick: booster.inplace_predict(np.column_stack(tick).astype(np.float32))


def fit_torch(case: Case, train: TrainingSet) -> Predict:
    """Train the same network in a plain torch loop. Each tick includes every row's window."""
    params, outputs = MODELS[case.model_name].defaults, case.task.classes or 1
    window, shape = params["window"], (params["units"], outputs, 1, params["dropout"])
    make = Perceptron if case.model_name == "mlp" else partial(Recurrent, case.model_name)
    scale = fit_standardizer(train)
    network, inputs = make(case.features, *shape), torch.from_numpy(scale(train.features))
    target, weight = torch.tensor(train.target).float(), torch.tensor(train.weight).float()
    optimizer = torch.optim.AdamW(network.parameters(), params["learning_rate"])
    lags = case.assets * torch.arange(window).flip(0)
    for rows in torch.randperm(len(train)).split(params["batch_size"]):
        predicted = network(inputs[(rows[:, None] - lags).clamp(0)])
        if case.task.classes:
            losses = torch.nn.CrossEntropyLoss(reduction="none")(predicted, target[rows].long())
        else:
            losses = (predicted[:, 0] - target[rows]).square()
        optimizer.zero_grad()
        (weight[rows] * losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5)
        optimizer.step()
    network.eval()

    @torch.inference_mode()
    def predict(features: np.ndarray, _: np.ndarray) -> np.ndarray:
        predicted = network(torch.from_numpy(scale(features.reshape(len(features), window, -1))))
        return (predicted.softmax(1) if case.task.classes else predicted).numpy()

    return predict


def fit_reservoirpy(case: Case, train: TrainingSet) -> Predict:
    """One series for each asset. A tick steps each asset's state in turn."""
    scale, classes = fit_standardizer(train), case.task.classes
    reservoir = nodes.Reservoir(100, lr=0.7, sr=0.9, input_scaling=0.3, seed=0)
    inputs = scale(train.features)
    targets = np.eye(classes)[train.target.astype(int)] if classes else train.target[:, None]
    rows = [np.arange(code, len(train), case.assets) for code in range(case.assets)]
    runs = reservoir.run([inputs[asset_rows] for asset_rows in rows])
    readout = nodes.Ridge(1e-3).fit(np.vstack(runs), targets[np.concatenate(rows)])
    states = np.zeros((case.assets, 100))

    def predict(features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        for code, row in zip(asset, scale(features), strict=True):
            reservoir.state = {"out": states[code]}
            states[code] = reservoir.step(row)
        return states[asset] @ readout.Wout + readout.bias

    return predict


PEERS = {
    **dict.fromkeys(("ridge", "linear estimator"), ("scikit-learn", fit_scikit_learn)),
    **dict.fromkeys(("rnn", "gru", "lstm", "mlp"), ("torch", fit_torch)),
    "lightgbm": ("LightGBM", fit_lightgbm),
    "xgboost": ("XGBoost", fit_xgboost),
    "esn": ("reservoirpy", fit_reservoirpy),
}


def fit_peer(case: Case, train: TrainingSet) -> Predict:
    fit = partial(PEERS[case.model_name][1], case)
    if not case.per_asset:
        return fit(train[:])
    models = [fit(train[train.asset == code]) for code in range(case.assets)]
    return lambda features, asset: [
        models[code](features[row : row + 1], asset[row : row + 1])
        for row, code in enumerate(asset)
    ]


def fit_walkfold(case: Case, train: TrainingSet) -> Predict:
    spec = ModelSpec(MODELS[case.model_name], case.task, per_asset=case.per_asset)
    params = ONE_EPOCH if PEERS[case.model_name][0] == "torch" else {}
    member = spec.fit(spec.prepare(train[:]), params, 0)
    if case.model_name != "esn":
        return lambda features, asset: member.predict(features, asset, asset)
    # The reservoir runs in the feature engine, so its step belongs to the tick.
    names, times = train.panel.names, iter(range(10**9))
    states = member.fitted.derived({name: col(name) for name in names})
    stream = FeatureSet(states, time="time", asset="asset").stream()

    def predict(features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        keys = {"time": np.full(len(asset), next(times)), "asset": asset}
        tick = dict(zip(names, features.T, strict=True)) | keys
        return member.predict(stream.update(tick), asset, asset)

    return predict


def measure_fit(case: Case, repeats: int = 3) -> Figure:
    train = make_sample(case)
    fits = {fit.__name__: partial(fit, case, train) for fit in (fit_walkfold, fit_peer)}
    ours, theirs = race(fits, repeats).values()
    work = f"Fit {case}, {case.rows:,} rows of {case.assets:,} assets"
    return Figure(work, ours, PEERS[case.model_name][0], theirs, target="1x")


def measure_ticks(case: Case, *sizes: int) -> Iterator[Figure]:
    train = make_sample(case)
    models = {fit.__name__: fit(case, train) for fit in (fit_walkfold, fit_peer)}
    window = MODELS[case.model_name].defaults.get("window", 1)
    for rows in sizes:
        features, calls = np.tile(train.features[:rows], window), range(max(1, 200 // rows))

        def repeat_calls(
            predict: Predict, tick=(features, train.asset[:rows]), calls=calls
        ) -> None:
            for _ in calls:
                predict(*tick)

        best = race({name: partial(repeat_calls, predict) for name, predict in models.items()})
        ours, theirs = (seconds / len(calls) for seconds in best.values())
        work = f"One tick of {case}, {rows:,} rows"
        yield Figure(work, ours, PEERS[case.model_name][0], theirs, target="1x")


def measure_spearman(rows: int, assets: int) -> Figure:
    target, prediction = np.random.default_rng(0).normal(size=(2, rows))
    time = np.arange(rows) // assets
    frame = pl.DataFrame({"time": time, "target": target, "prediction": prediction})
    by_step = pl.corr("target", "prediction", method="spearman")
    scores = {
        "ours": lambda: METRICS["step_spearman"](Scored(target, prediction, np.ones(rows), time)),
        "theirs": lambda: frame.group_by("time").agg(by_step)["target"].mean(),
    }
    np.testing.assert_allclose(*(score() for score in scores.values()))
    ours, theirs = race(scores, 3).values()
    work = f"`step_spearman` of {rows:,} rows, {assets:,} assets"
    return Figure(work, ours, "polars, on all cores", theirs, target="1x")


def measure() -> Iterator[Figure]:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield measure_fit(Case("ridge", 6))
        yield measure_fit(Case("ridge", 300))
        yield measure_fit(Case("ridge", 300, task=Task("l1")))
        yield measure_fit(Case("ridge", 300, per_asset=True))
        yield measure_fit(Case("lightgbm", 6))
        yield measure_fit(Case("xgboost", 6))
        yield measure_fit(Case("lstm", 6))
        yield measure_fit(Case("esn", 6))
        yield from measure_ticks(Case("ridge", 300, task=Task("log", 3)), 3000)
        yield from measure_ticks(Case("ridge", 6, assets=200, per_asset=True), 200)
        yield from measure_ticks(Case("linear estimator", 6), 14)
        yield from measure_ticks(Case("lstm", 6), 14, 3000)
        yield from measure_ticks(Case("esn", 300), 14)
    yield measure_spearman(1_000_000, 3000)


if __name__ == "__main__":
    show(measure())
