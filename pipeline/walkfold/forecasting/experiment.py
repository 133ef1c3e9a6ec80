"""Resolves the arguments of a forecasting run into its task, features, metric and members."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from walkfold.config.settings import ModelConfig
from walkfold.config.user_code import execute_user_file, locate_user_errors
from walkfold.core.cache import compute_digest
from walkfold.core.toml import read_text
from walkfold.experiment import pop_expressions, validate_model
from walkfold.featurize.feature_set import match_patterns
from walkfold.forecasting.backtest import DEFAULT_FOLD_COUNT, is_interleaved
from walkfold.forecasting.chronos.member import CHRONOS, ChronosSpec
from walkfold.forecasting.chronos.planning import plan_chronos
from walkfold.forecasting.lookups import split_expressions
from walkfold.forecasting.members import Strategy
from walkfold.forecasting.settings import (
    FRAME_ARGUMENTS,
    ForecastExperimentConfig,
    load_forecast_config,
)
from walkfold.forecasting.task import ForecastTask, load_task
from walkfold.forecasting.training import ForecasterSpec, MemberSpec
from walkfold.metrics import METRICS, Metric
from walkfold.models import MODELS, Params, Task
from walkfold.models.ensemble import Candidate, ModelSpec
from walkfold.models.trees.boosting import Boosting
from walkfold.runs import Run
from walkfold_features import FEATURE_SETS, Expr, FeatureSet, WalkfoldError

DEFAULT_PARAMS: dict[str, Params] = {
    "lightgbm": {"trees": 250, "learning_rate": 0.08, "num_leaves": 56, "leaf_share": 7e-4}
    | {"l2_share": 1e-3, "feature_fraction": 0.4, "extra_trees": True, "use_asset": False},
    "xgboost": {"trees": 250, "learning_rate": 0.08, "max_depth": 6, "leaf_share": 3e-4}
    | {"l2_share": 1e-4, "use_asset": False},
    "catboost": {"trees": 400, "learning_rate": 0.1, "depth": 7, "l2_share": 1e-4}
    | {"use_asset": False},
    "ridge": {"penalty": 1e-3, "winsor": 0.002},
}
"""Changes to the models' own defaults, which suit much noisier targets."""
STRATEGIES: tuple[Strategy, ...] = ("direct", "residual", "recursive")
ANCHOR_MEMBER = "naive_average"


@dataclass(frozen=True)
class ForecastExperiment:
    config: ForecastExperimentConfig
    """With the name, the metric and everything that was inferred from the data."""
    task: ForecastTask
    data_digest: str
    metric: Metric
    features: dict[str, Expr]
    """The user's."""
    frames: dict[str, Any]
    """The inputs that were not read from `config.source`, by the name to store them under."""
    chronos: ChronosSpec | None = None

    def build_spec(self, tuned: Mapping[str, Sequence[Params]] | None = None) -> ForecasterSpec:
        """`tuned` holds further parameter sets by model, which join the defaults as members."""
        config = self.config
        members = {ANCHOR_MEMBER: MemberSpec("residual", None)}
        if self.chronos:
            members[CHRONOS] = MemberSpec("direct", None, self.chronos)
        for name in config.trained_models:
            variants = [{}, *(tuned or {}).get(name, ())]
            for number, params in enumerate(variants):
                label = f"{name}_tuned_{number}" if number else name
                members |= self._build_members(label, self.build_candidate(name, params))
        return ForecasterSpec(
            self.metric,
            members,
            self.features,
            config.drop,
            config.forecast.quantiles or (),
            config.training.rows,
            range(config.seed, config.seed + config.ensemble.seeds),
            config.forecast.fit_per_origin,
        )

    def build_candidate(self, name: str, tuned_params: Params | None = None) -> Candidate:
        model_class, model_config = MODELS[name], self.config.models[name]
        params = tuned_params or DEFAULT_PARAMS.get(name, {})
        task = Task(model_config.loss or self.metric.loss)
        spec = ModelSpec(model_class, task, per_asset=model_config.per_asset)
        return Candidate(spec, model_class.defaults | params | model_config.params)

    def _build_members(self, label: str, candidate: Candidate) -> Iterator[tuple[str, MemberSpec]]:
        forecast, model_class = self.config.forecast, candidate.model_spec.model_class

        def build_member(strategy: Strategy, default_loss: str) -> MemberSpec:
            task = Task(self.config.models[model_class.name].loss or default_loss)
            model_spec = replace(candidate.model_spec, task=task)
            return MemberSpec(strategy, replace(candidate, model_spec=model_spec))

        if not issubclass(model_class, Boosting):
            yield label, build_member("residual", "l2")
            return
        losses = {
            "direct": self.metric.loss,
            # On a log scale, single low values are outliers that a squared loss would follow.
            "residual": "l1" if self.metric.log_target else self.metric.loss,
            "recursive": "l2",  # Only forecasts of the mean add up correctly over many steps.
        }
        can_recurse = not (forecast.quantiles or is_interleaved(self.task.panel.test_rows))
        for strategy in forecast.strategies or STRATEGIES:
            if strategy != "recursive" or can_recurse:
                yield f"{label}_{strategy}", build_member(strategy, losses[strategy])


def load_forecast_experiment(
    source: Any, settings: Mapping[str, Any], params_from: Run | None = None, quick: bool = False
) -> ForecastExperiment:
    """Validate the arguments of `walkfold.run`, and read the data."""
    config = load_forecast_config(source, settings, quick)
    for path in config.code:
        execute_user_file(Path(path))
    if params_from:
        config = _apply_tuned_params(config, params_from)
    is_path = isinstance(source, str | PathLike) or source is None
    if is_path and not config.source:
        raise WalkfoldError('There is no data to run on. Set source = "PATH", or pass a frame.')
    inputs = {name: settings.get(name) for name in FRAME_ARGUMENTS}
    task = load_task(
        config.source if is_path else source, config.forecast, config.reading, **inputs
    )
    metric = _get_metric(config.metric, task)
    _validate_models(config.trained_models, metric)
    name = config.name or (Path(str(config.source)).stem if is_path else "forecast")
    config = replace(config, name=name, metric=metric.name, forecast=task.config)

    groups = [*map(_load_feature_set, config.features), *pop_expressions(dict(settings))]
    features = FeatureSet(groups, "time").expressions if any(groups) else {}
    split_expressions(features, task.panel)  # Rejects a leak or a missing column before training.
    frames = {"train": None if is_path else source, **(inputs.pop("tables") or {}), **inputs}
    frames = {name: frame for name, frame in frames.items() if frame is not None}
    chronos = None
    if CHRONOS in config.models.keys() - config.trained_models.keys():
        pass_count = (config.forecast.backtests or DEFAULT_FOLD_COUNT) + 2
        quantiles = config.forecast.quantiles or ()
        chronos = plan_chronos(
            config.models[CHRONOS], config.search, task.panel, metric, quantiles, pass_count
        )
    experiment = ForecastExperiment(
        config, task, _compute_task_digest(task), metric, features, frames, chronos
    )
    if config.drop:
        all_features = replace(experiment.build_spec(), drop_patterns=()).build_plan(task.panel)
        match_patterns(config.drop, all_features.features, "drop")
    return experiment


def load_run_config(run: Run) -> ForecastExperimentConfig:
    return load_forecast_config(run.folder / "experiment.toml", {})


def reload_experiment(run: Run, data: Any = None) -> ForecastExperiment:
    """Return the experiment of a finished run. `data` replaces its source, if that has moved."""
    experiment = load_forecast_experiment(run.folder / "experiment.toml", {"source": data})
    if experiment.data_digest != run.metrics["source_digest"]:
        raise WalkfoldError(
            f"The data at {experiment.config.source} is not what {run.name} was made from. Pass "
            "the original with --data."
        )
    return experiment


def _compute_task_digest(task: ForecastTask) -> str:
    """Hash the content of the panel and of the submission's layout."""
    panel, digest = task.panel, hashlib.sha256()
    covariates = dict(sorted(panel.covariates.items()))
    arrays = [panel.target, panel.times.astype(np.int64), panel.test_steps, panel.test_series]
    arrays += [each.values for each in covariates.values()]
    for array in arrays if panel.sample_weight is None else [*arrays, panel.sample_weight]:
        digest.update(np.ascontiguousarray(array).data)
    blank = np.zeros((len(panel.test_steps), len(task.config.quantiles or [0])))
    digest.update(task.layout.build_frame(blank).write_csv().encode())
    categories = {name: each.categories for name, each in covariates.items()}
    return compute_digest(digest.hexdigest(), categories)


def _get_metric(name: str | None, task: ForecastTask) -> Metric:
    quantiles = task.config.quantiles
    metric = METRICS[name or ("pinball" if quantiles else "rmse")]
    if metric.for_classes:
        raise WalkfoldError(
            f"The metric {metric.name!r} scores classes, but a forecast is a number. Choose one "
            "such as rmse or mae."
        )
    return metric


def _validate_models(models: Mapping[str, ModelConfig], metric: Metric) -> None:
    for name, model_config in models.items():
        task = Task(model_config.loss or metric.loss)
        validate_model(name, model_config, task)
        if MODELS[name].needs_history:
            raise WalkfoldError(
                f"The model {name!r} reads consecutive rows, but forecasting samples its training "
                "rows. Remove it from `models`."
            )
        if task.link != "identity":
            raise WalkfoldError(
                f"The loss {task.loss!r} of {name} has a {task.link} link, but forecasting models "
                "learn signed deviations from each series' level. Use l2, l1 or huber."
            )


def _load_feature_set(name: str) -> Mapping[str, Expr]:
    if name.endswith(".json"):
        return FeatureSet.from_dict(json.loads(read_text(Path(name)))).expressions
    with locate_user_errors():
        return FEATURE_SETS[name]()


def _apply_tuned_params(config: ForecastExperimentConfig, run: Run) -> ForecastExperimentConfig:
    if not run.is_forecast or run.is_blend:
        raise WalkfoldError(
            f"params_from must name a forecasting run that is not a blend, unlike {run.name}."
        )
    models = {
        name: replace(config.models.get(name, ModelConfig()), tuned=tuple(tuned))
        for name, tuned in run.metrics["tuned_params"].items()
    }
    # A pretrained model has no tuned parameters, so it keeps its table.
    for source in (load_run_config(run), config):
        models |= {n: each for n, each in source.models.items() if n not in source.trained_models}
    return replace(config, models=models, search=replace(config.search, trials=0))
