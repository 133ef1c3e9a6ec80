"""Loads the inputs of an experiment, and resolves the settings that depend on its data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from walkfold.competitions import HOOKS, CompetitionConfig, load_preset
from walkfold.config import user_code
from walkfold.config.best import add_half_lives
from walkfold.config.loading import TunedParams, load_experiment
from walkfold.config.losses import build_task
from walkfold.config.settings import NO_PRESET, ExperimentConfig, ModelConfig, TrainingConfig
from walkfold.core.progress import log_info
from walkfold.core.target import Target
from walkfold.featurize import TrainingData, build_training_data
from walkfold.featurize.categories import exclude_unusable_text, find_coded_columns
from walkfold.featurize.feature_set import build_feature_set, get_numeric_columns, require_column
from walkfold.featurize.targets import resolve_clock
from walkfold.ingest.dataset import Dataset, load_dataset
from walkfold.ingest.roles import (
    TRAIN_ONLY_ROLES,
    ColumnRoles,
    assign_roles,
    find_training_file,
    find_unmatched_patterns,
    read_prediction_schema,
    resolve_target,
    store_roles,
)
from walkfold.metrics import METRICS, Metric
from walkfold.metrics.forecasting import NAIVE_MAE, NAIVE_MSE
from walkfold.models import MODELS, Range, Task
from walkfold.models.ensemble import ModelSpec
from walkfold.splits import Folds, format_time, split_folds
from walkfold.splits.timeline import parse_cutoff_time
from walkfold.training import TrainingPlan, build_training_plan
from walkfold.training.postprocess_search import validate_postprocess
from walkfold.training.recipes import split_recipe
from walkfold_features import FEATURE_SETS, Expr, FeatureSet, WalkfoldError
from walkfold_features.errors import suggest_name
from walkfold_features.serialization.user_code import serialize_definition

MIN_SIGN_FRACTION = 0.25
MAX_RETURN_AUTOCORRELATION = 0.5
SAMPLE_ROW_COUNT = 500_000
UNLABELED_WARNING_FRACTION = 0.1

type Inputs = tuple[ExperimentConfig, Dataset, ColumnRoles, FeatureSet]


def load_inputs(
    source: Any = None,
    *,
    tables: Mapping[str, Any] | None = None,
    tuned_params: TunedParams | None = None,
    temporary_directory: Path | None = None,
    infer_time: bool = True,
    **settings: Any,
) -> Inputs:
    """Validate the arguments of `walkfold.run`, ingest the data and select the features."""
    if not isinstance(tables, Mapping | None):
        raise WalkfoldError(
            f"`tables` maps names to frames, and is not a {type(tables).__name__}. "
            'Write it like {"weather": frame}.'
        )
    expressions = pop_expressions(settings)
    has_baselines = tuned_params.has_baselines if tuned_params else None
    config = load_experiment(source, has_baselines=has_baselines, **settings)
    if tuned_params:
        config = tuned_params.apply_tuned_params(config)
    for path in config.code:
        user_code.execute_user_file(Path(path))
    _validate_models(config)
    frame = None if isinstance(source, str | PathLike) else source
    config, dataset, roles = ingest_dataset(config, frame, tables, temporary_directory, infer_time)
    features = build_feature_set(config, dataset, roles, expressions, find_coded_columns(frame))
    config = replace(config, training=_resolve_training(config, features))
    validate_postprocess(config.postprocess, tuple(features.names), config.target.class_count)
    if config.best:
        config = add_half_lives(config, dataset.summary.steps)
    collect_user_code(config)  # Rejects code that cannot be stored, before any training.
    return config, dataset, roles, features


def ingest_dataset(
    config: ExperimentConfig,
    frame: Any = None,
    tables: Mapping[str, Any] | None = None,
    temporary_directory: Path | None = None,
    infer_time: bool = True,
) -> tuple[ExperimentConfig, Dataset, ColumnRoles]:
    """Read `frame` or `config.source`, and resolve the name, keys, target and metric.

    `infer_time` also infers the time zone, the side tables' frequencies and `target.clock`.
    """
    if frame is None and not config.source:
        raise WalkfoldError('There is no data to run on. Set source = "PATH", or pass a frame.')
    path = Path(str(config.source)) if frame is None else None
    name, metric = config.name or (path.stem if path else "run"), _get_metric(config)
    declared = CompetitionConfig(
        name, config.data, config.target, metric.name, config.api, config.hooks
    )
    if path:
        train = find_training_file(path, declared, config.reading, tables or ())
        declared = replace(declared, data=replace(declared.data, train=train))
    dataset = load_dataset(
        path or frame, declared, config.reading, tables, temporary_directory, infer_time
    )
    # The settings omit what the test file showed, so that a repeated run reads it again.
    config = replace(config, name=name, data=dataset.competition.data)
    dataset, roles = _resolve_roles(config, dataset, path)
    roles = exclude_unusable_text(roles, dataset)
    dataset = resolve_clock(dataset) if infer_time else dataset
    target = dataset.competition.target
    _validate_target(target, dataset)
    if not (config.metric or target.class_count):
        metric = METRICS[choose_regression_metric(dataset)]
        dataset = dataset.replace_config(metric=metric.name)
    for column in metric.columns:
        if column in (NAIVE_MAE, NAIVE_MSE) and column not in dataset.columns:
            raise WalkfoldError(
                f"The metric {metric.name!r} scales errors by each series' naive error, which only "
                'a forecasting run computes. Add a [forecast] table, or use "mae" or "rmse".'
            )
        require_column(column, dataset, f"The metric {metric.name!r}")
    return replace(config, metric=metric.name, target=target), dataset, roles


def prepare_training(
    config: ExperimentConfig,
    dataset: Dataset,
    features: FeatureSet,
    metric: Metric | None = None,
    model_specs: dict[str, ModelSpec] | None = None,
) -> tuple[TrainingData, Folds, TrainingPlan]:
    """Return the first three arguments of every tuning, training and evaluation stage."""
    metric, cutoff = metric or _get_metric(config), parse_cutoff_time(config.until, dataset.keys)
    data = build_training_data(dataset, features, metric.columns, cutoff)
    folds = split_folds(data.timeline, config.split, config.training.start)
    return data, folds, build_training_plan(data, folds, config, metric, model_specs)


def describe_column_roles(
    config: ExperimentConfig, dataset: Dataset, roles: ColumnRoles, features: FeatureSet
) -> Iterator[str]:
    """Yield a line for each group of excluded columns and for each unmatched pattern."""
    yield from roles.describe_exclusions(features.columns)
    if config.preset in (None, NO_PRESET):
        for pattern in find_unmatched_patterns(config.data.future_columns, dataset.columns):
            yield f"{pattern!r} in data.future_columns matches no column."


def iter_notices(
    config: ExperimentConfig,
    dataset: Dataset,
    data: TrainingData,
    folds: Folds,
    tuned_params: TunedParams | None = None,
) -> Iterator[str]:
    """Yield a message for each setting that is valid but probably unintended."""
    timeline, cutoff = data.timeline, parse_cutoff_time(config.until, dataset.keys)
    yield from data.notices
    if cutoff is not None and cutoff >= dataset.summary.last_time:
        last_time = format_time(timeline.times[-1], timeline.keys)
        yield f"`until` leaves no row out: the data ends at {last_time}."
    if tuned_params and tuned_params.tuning_cutoff >= timeline.times[folds.holdout.valid[0]]:
        yield f"The holdout score is optimistic: {tuned_params.name} was tuned on some of its rows."
    if isinstance(horizon := config.target.horizon, str) and not config.target.column:
        unlabeled_fraction = 1 - np.isin(timeline.known_at, timeline.times).mean()
        if unlabeled_fraction > UNLABELED_WARNING_FRACTION:
            yield (
                f"{unlabeled_fraction:.0%} of time steps have no label, since no row lies exactly "
                f"{horizon} later. A horizon in steps would keep them."
            )


def collect_user_code(config: ExperimentConfig) -> dict[str, str]:
    """Return the source of the user's models, losses, metric and hooks, by file name in a run."""
    used: list[tuple[str, Any]] = [(name, MODELS[name]) for name in config.models]
    used.append((str(config.metric), metric := _get_metric(config)))
    tasks = [Task(metric.loss), *(build_task(config, metric, name) for name in config.models)]
    used += [(task.loss_name, task.loss_definition) for task in tasks]
    if config.hooks:
        used.append((config.hooks, HOOKS[config.hooks]))
    return serialize_user_code(used)


def serialize_user_code(definitions: Iterable[tuple[str, Any]]) -> dict[str, str]:
    stored = [serialize_definition(name, definition) for name, definition in definitions]
    return {f"code/{each['defines']}.py": each["source"] for each in stored if "source" in each}


def choose_regression_metric(dataset: Dataset) -> str:
    """Return a correlation for return-like labels, and an error metric for levels and counts."""
    target = dataset.competition.target
    if target.formula in ("forward_return", "market_residual"):
        return "weighted_pearson"
    is_given = target.column in dataset.columns
    value = pl.selectors.by_name(str(target.column) if is_given else target.of)
    rows = dataset.scan_rows().select(
        value.cast(pl.Float64).fill_nan(None).alias("value"),
        asset=pl.struct(pl.selectors.by_name(*dataset.keys.asset_columns), constant=0),
    )
    is_return_like = _has_both_signs(rows) and (is_given or not _is_persistent(rows))
    return "weighted_pearson" if is_return_like else "rmse"


def _has_both_signs(rows: pl.LazyFrame) -> bool:
    is_negative = pl.col("value").filter(pl.col("value") != 0) < 0
    negative_fraction = rows.select(is_negative.mean()).collect(engine="streaming").item() or 0
    return bool(MIN_SIGN_FRACTION <= negative_fraction <= 1 - MIN_SIGN_FRACTION)


def _is_persistent(rows: pl.LazyFrame) -> bool:
    """A level such as a temperature may have both signs too, but is autocorrelated."""
    lagged = rows.head(SAMPLE_ROW_COUNT).with_columns(lag=pl.col("value").shift().over("asset"))
    autocorrelation = lagged.select(pl.corr("value", "lag")).collect().item() or 0
    return bool(autocorrelation > MAX_RETURN_AUTOCORRELATION)


def _resolve_roles(
    config: ExperimentConfig, dataset: Dataset, source_path: Path | None
) -> tuple[Dataset, ColumnRoles]:
    """Return the roles, and `dataset` with a competition that carries them into the kernel."""
    competition = dataset.competition
    schema = None
    if source_path:
        schema = read_prediction_schema(source_path, competition, dataset.scan_rows())
    target = resolve_target(competition.target, get_numeric_columns(dataset), schema)
    if target != competition.target:
        log_info(f"The labels are in {target.column!r}, which the test file asks for.")
        dataset = dataset.replace_config(target=target)
    roles = assign_roles(dataset.columns, dataset.competition, schema)
    if config.refit and target.formula and roles.by_column.get(target.of) in TRAIN_ONLY_ROLES:
        raise WalkfoldError(
            f"[refit] computes new labels from target.of = {target.of!r}, but that column is "
            f"{roles.by_column[target.of].value}. Remove [refit]."
        )
    return store_roles(dataset, roles, schema), roles


def pop_expressions(settings: dict[str, Any]) -> list[Mapping[str, Expr]]:
    """Remove and return the features that are given as objects, which TOML cannot represent."""
    features = settings.get("features")
    if features is None:
        return []
    groups = features if isinstance(features, list | tuple) else [features]
    settings["features"] = [group for group in groups if isinstance(group, str | PathLike)]
    for group in groups:
        if isinstance(group, FeatureSet):
            for key in ("time", "asset", "time_unit", "time_zone"):
                settings.setdefault(key, getattr(group.keys, key))
    objects = [group for group in groups if not isinstance(group, str | PathLike)]
    return [group.expressions if isinstance(group, FeatureSet) else group for group in objects]


def _get_metric(config: ExperimentConfig) -> Metric:
    has_classes = bool(config.target.class_count)
    metric = METRICS[config.metric or ("log_loss" if has_classes else "weighted_pearson")]
    if metric.for_classes != has_classes:
        supported_names = [
            name for name, other in METRICS.items() if other.for_classes == has_classes
        ]
        raise WalkfoldError(
            f"The metric {metric.name!r} does not suit a target of "
            f"{'classes' if has_classes else 'numbers'}. Choose from: {', '.join(supported_names)}."
        )
    return metric


def _validate_models(config: ExperimentConfig) -> None:
    for name, settings in config.models.items():
        validate_model(name, settings, build_task(config, _get_metric(config), name))
    if config.refit:
        config.refit.validate_support(config.target, [MODELS[name] for name in config.models])


def validate_model(name: str, settings: ModelConfig, task: Task) -> None:
    model_class = MODELS[name]
    model = model_class(task)
    changes = [{}, *(split_recipe(tuned)[0] for tuned in settings.tuned)]
    for parameter, values in settings.get_search_space(model_class).items():
        if not values:
            raise WalkfoldError(f"models.{name}.space.{parameter} has no choices. List some.")
        extremes = (values.low, values.high) if isinstance(values, Range) else values
        changes += [{parameter: value} for value in extremes]
    for params in changes:
        model.check(settings.get_default_params(model_class) | params)


def _validate_target(target: Target, dataset: Dataset) -> None:
    is_given = target.column in dataset.columns or not target.formula
    name = str(target.column) if is_given else target.of
    require_column(name, dataset, "The target")
    dtype = dataset.scan_rows().collect_schema()[name]
    if not (dtype.is_numeric() or dtype == pl.Boolean):
        raise WalkfoldError(
            f"The target reads {name!r}, which holds {dtype} and not numbers. Write classes as "
            "0, 1, 2 and so on, and set target.classes."
        )


def _resolve_training(config: ExperimentConfig, features: FeatureSet) -> TrainingConfig:
    training, target = config.training, config.target
    is_return = target.formula == "forward_return" and not target.class_count
    volatility, default = features.expressions.get("volatility"), FEATURE_SETS["default"]
    is_default = volatility is not None and (
        volatility.digest == default(close=target.of)["volatility"].digest
    )
    is_unset = training.scale_by is None and training.clip is None
    has_other_form = training.log or training.per_step or training.listed_transforms
    if is_return and is_default and is_unset and not has_other_form:
        transforms = training.transforms or (None if training.declares_transform else "auto")
        training = replace(training, scale_by="volatility", clip=3.0, transforms=transforms)
    has_preset = config.preset not in (None, NO_PRESET)
    preset = load_preset(str(config.preset)) if has_preset else {}
    for key, recipe in product(("relative_to", "scale_by"), [{}, *training.listed_transforms]):
        name = recipe.get(key, getattr(training, key))
        if name in features.categorical_names:
            raise WalkfoldError(
                f"training.{key} must name a numeric feature, but {name!r} is categorical. "
                "Name another feature."
            )
        if not name or name in features.names:
            continue
        if recipe or name != preset.get("training", {}).get(key):
            raise WalkfoldError(
                f"training.{key} must name a feature, not {name!r}. "
                f"{suggest_name(name, features.names)}"
            )
        unset: dict[str, Any] = {key: None}  # The preset's feature was replaced.
        training = replace(training, **unset)
    return training
