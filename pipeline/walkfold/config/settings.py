"""The tables and keys of experiment.toml."""

from dataclasses import dataclass, field, replace
from datetime import date, datetime
from math import comb
from typing import Any, Literal, get_args

from pydantic import ConfigDict, with_config

from walkfold.competitions import ApiConfig, DataConfig
from walkfold.config.postprocess import PostprocessConfig
from walkfold.config.read_options import Reading
from walkfold.config.refit import RefitConfig
from walkfold.core.target import Target
from walkfold.models import Model, Params, Range
from walkfold.models.base import Dimension
from walkfold.models.target_transform import PerStepForm
from walkfold_features import Keys, WalkfoldError
from walkfold_features.errors import require_positive, suggest_name

Moment = int | datetime | date | str
"""A value of the time column (the leading one, if there are several), or an ISO date in the
data's time zone."""
Span = int | str
"""A number of time steps, or a duration such as "30d"."""

Method = Literal["walk_forward", "accumulate_forward", "purged_kfold", "combinatorial"]
TWO_SIDED_METHODS = ("purged_kfold", "combinatorial")
MAX_FOLDS = 1000
DEFAULT_MODELS = ("lightgbm", "ridge", "ramps")
DEFAULT_TRIALS = 25
DEFAULT_EARLY_STOPPING = 12
TRANSFORM_KEYS = ("relative_to", "scale_by", "clip", "rank", "log", "per_step")
NO_PRESET = "none"
MAX_SEED = 2**31 - 1000


@dataclass(frozen=True)
class SplitConfig:
    """The `[split]` table."""

    method: Method = "walk_forward"
    """How the steps before the holdout are cut into folds."""
    folds: int = 3
    """The number of validation blocks."""
    holdout: float | Moment = 0.2
    """The share of time steps kept from tuning, or the time at which they begin."""
    window: Span | None = None
    """Train on only this much before each block (sliding), not on all of it (expanding)."""
    dates: tuple[Moment, ...] = ()
    """For "accumulate_forward": the time at which each validation block begins."""
    gap: Span = 0
    """Further room before a validation block, beyond what the horizon needs."""
    embargo: Span = 0
    """Further room after a validation block, where training rows follow it."""
    test_blocks: int = 2
    """For "combinatorial": how many blocks each fold validates on."""

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise WalkfoldError(
                f"There is no split.method {self.method!r}. "
                f"{suggest_name(self.method, get_args(Method))}"
            )
        if self.window and self.method in TWO_SIDED_METHODS:
            raise WalkfoldError(f"{self.method} trains on both sides, so split.window must go.")
        min_folds = {"purged_kfold": 2, "combinatorial": self.test_blocks + 1}.get(self.method, 1)
        block_count = self.blocks_per_fold
        if block_count < 1 or self.folds < min_folds or comb(self.folds, block_count) > MAX_FOLDS:
            raise WalkfoldError(
                f"{self.method} needs split.folds of at least {min_folds}, test_blocks of at least "
                f"1 and at most {MAX_FOLDS} fits a trial, but folds is {self.folds}."
            )
        if isinstance(self.holdout, float) and not 0 <= self.holdout < 1:
            raise WalkfoldError(f"split.holdout must be a share below 1, not {self.holdout}.")
        if bool(self.dates) != (self.method == "accumulate_forward"):
            raise WalkfoldError('split.dates and method = "accumulate_forward" go together.')
        for name in ("window", "gap", "embargo"):
            if str(span := getattr(self, name)).lstrip().startswith("-"):
                raise WalkfoldError(f"split.{name} cannot be negative, but is {span}.")

    @property
    def blocks_per_fold(self) -> int:
        return self.test_blocks if self.method == "combinatorial" else 1


@dataclass(frozen=True)
class ModelConfig:
    """A `[models.NAME]` table."""

    params: dict[str, Any] = field(default_factory=dict)
    """Fixed parameters, which the search leaves alone."""
    space: dict[str, Dimension] | None = None
    """What to search in place of the model's own space: `{low, high, log}` or a list of choices."""
    per_asset: bool = False
    """Fit one model per asset, not one for all."""
    tuned: tuple[dict[str, Any], ...] = ()
    """Parameter sets to use as they are, with no search. `--params-from` fills this."""
    loss: str | None = None
    """This model's loss, in place of `training.loss`."""

    def __post_init__(self) -> None:
        # Samplers draw in the order of the keys, which TOML does not keep.
        object.__setattr__(self, "params", dict(sorted(self.params.items())))
        object.__setattr__(self, "space", self.space and dict(sorted(self.space.items())))

    def get_default_params(self, model_class: type[Model]) -> Params:
        return model_class.defaults | self.params

    def get_search_space(self, model_class: type[Model]) -> dict[str, Dimension]:
        space = model_class.space if self.space is None else self.space
        return {
            name: _cast_bounds(model_class.defaults.get(name), values)
            for name, values in space.items()
            if name not in self.params
        }


def _cast_bounds(default: object, values: Dimension) -> Dimension:
    """Return float bounds for a float parameter, even if they are written as integers."""
    if isinstance(default, float) and isinstance(values, Range):
        return Range(float(values.low), float(values.high), values.log)
    return values


@dataclass(frozen=True)
class SearchConfig:
    """The `[search]` table."""

    trials: int | None = None
    """Trials for each model: 25, or no limit under a time budget. 0 uses the defaults."""
    time_budget: str | None = None
    """Stop tuning after about this long, such as "10m". The result then depends on the machine."""
    sampler: Literal["tpe", "random", "h-entropy"] = "tpe"
    """What proposes trials."""
    replicates: int = 1
    """Seeds over which each trial's score is averaged."""
    every: int | None = None
    """Trials use one time step in this many. By default it follows the size of the data."""
    finalists: int = 3
    """The best trials that are ranked again on more rows."""
    prune: bool = True
    """Abandon a trial that trails the others on the early folds."""
    batch: int = 4
    """Trials proposed at once. It bounds how many workers can help, and changes the result."""
    workers: int | None = None
    """Local processes. It never changes the result."""
    cluster: str | None = None
    """The address of a Dask scheduler to run trials on."""
    early_stopping: int | None = None
    """End a model's search once this many trials have not clearly beaten its defaults. 0 is never.
    By default 12, or never if `trials` or `time_budget` is set."""

    def __post_init__(self) -> None:
        require_positive(self, "search", "replicates", "every", "finalists", "batch", "workers")
        if self.trials is not None and self.trials < 0:
            raise WalkfoldError(f"search.trials cannot be negative, but is {self.trials}.")
        if self.early_stopping:
            require_positive(self, "search", "early_stopping")
        if self.seconds is None and self.trials is None:
            object.__setattr__(self, "trials", DEFAULT_TRIALS)
            if self.early_stopping is None:
                object.__setattr__(self, "early_stopping", DEFAULT_EARLY_STOPPING)

    @property
    def seconds(self) -> float | None:
        if self.time_budget is None:
            return None
        return Keys("time", None, "ms").to_time_units(self.time_budget) / 1000


@dataclass(frozen=True)
class TransformConfig:
    """One table of `training.transforms`. Its keys are those of `[training]`."""

    relative_to: str | None = None
    scale_by: str | None = None
    clip: float | None = None
    rank: bool | None = None
    log: bool | None = None
    per_step: PerStepForm | None = None


@dataclass(frozen=True)
class TrainingConfig:
    """The `[training]` table. Whatever it does to labels is undone at prediction."""

    start: Moment | tuple[Moment, ...] | Range | None = None
    """Ignore labels before this time. Earlier rows still warm up the features. CV chooses from a
    list, or from a range `{low, high}` of a numeric time column."""
    every: int | None = None
    """Fit on one time step in this many. By default, only steps whose labels overlap are
    skipped: four are kept per horizon, and fewer past 1.5 million rows, but never under one.
    The final fit takes them back, up to 4 million feature values."""
    rows: int | None = None
    """Skip further time steps, until the final fit has about this many rows."""
    half_life: Span | tuple[Span, ...] | Range | None = None
    """Halve a row's weight with each such span of age. CV chooses from a list, in which 0 means
    no decay, or from a range `{low, high, log}` of time steps."""
    relative_to: str | None = None
    """Learn the label less this feature, such as its value today."""
    scale_by: str | None = None
    """Learn the label divided by this feature, such as a volatility."""
    clip: float | None = None
    """Limit labels to this many standard deviations, as judged by their quartiles."""
    rank: bool = False
    """Learn each label's rank among the training labels."""
    log: bool | None = None
    """Learn log1p of the label. By default, only for metrics of relative errors."""
    per_step: PerStepForm | None = None
    """Learn the label demeaned, standardized or ranked (as a normal score) within its time step."""
    transforms: Literal["auto"] | tuple[TransformConfig, ...] | None = None
    """The transforms that CV chooses from, as tables that override the six keys above. "auto" adds
    those that suit the metric and the labels, and is the default unless you set one of the keys."""
    loss: str | None = None
    """One of "l2", "l1", "quantile:LEVEL", "huber", "poisson", "tweedie:POWER", "rank", "log" or
    your own. By default the metric sets it."""

    def __post_init__(self) -> None:
        require_positive(self, "training", "every", "rows")
        for key in ("start", "half_life", "transforms"):
            if getattr(self, key) == ():
                raise WalkfoldError(f"training.{key} is an empty list. List some choices.")
        if isinstance(self.half_life, tuple):
            for value in filter(None, self.half_life):
                replace(self, half_life=value)  # Validates it.
        elif isinstance(self.half_life, Range):
            replace(self, half_life=round(self.half_life.low))
        else:
            require_positive(self, "training", "half_life")
        if self.clip:
            require_positive(self, "training", "clip")
        for recipe in self.listed_transforms:
            replace(self, **recipe, transforms=None)

    @property
    def declares_transform(self) -> bool:
        values = (self.relative_to, self.scale_by, self.clip, self.log, self.per_step)
        return self.rank or any(value is not None for value in values)

    @property
    def proposes_transforms(self) -> bool:
        return self.transforms == "auto" or not (self.transforms or self.declares_transform)

    @property
    def listed_transforms(self) -> list[Params]:
        """The keys that each table of `transforms` sets."""
        tables = map(vars, self.transforms) if isinstance(self.transforms, tuple) else ()
        return [{k: v for k, v in table.items() if v is not None} for table in tables]


@dataclass(frozen=True)
class EnsembleConfig:
    """The `[ensemble]` table. Its members are weighted on their out-of-fold predictions."""

    top: int | None = None
    """How many trials of each model to blend. By default 1, 2 from ten trials, and 3 from
    twenty, under a time budget or with H-Entropy Search."""
    seeds: int = 1
    """How many seeds each of them is fitted with."""
    baselines: bool = False
    """Let a constant, the fallback or each asset's mean, median or mean rank join the ensemble.
    It is true if you name no models."""

    def __post_init__(self) -> None:
        require_positive(self, "ensemble", "top", "seeds")


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclass(frozen=True)
class ExperimentConfig:
    """The top level. Paths are relative to the file."""

    target: Target
    source: str | None = None
    """The folder or file of data."""
    preset: str | None = None
    """A competition whose settings lie underneath these, or "none". Recognised by its files."""
    name: str | None = None
    """What the names of its runs begin with. By default, the preset's or the source's."""
    note: str = ""
    """Shown in the table of runs."""
    seed: int = 0
    """One seed gives one result."""
    best: bool = False
    """Add the installed tree models, a search of `half_life`, three seeds and a time budget of 15
    minutes, except where you set these yourself."""
    threads: int | None = None
    """The most threads that features and models use. By default, one per available core. It never
    changes the result."""
    until: Moment | None = None
    """Ignore rows after this time, so that `walkfold replay` can score them."""
    code: tuple[str, ...] = ()
    """Python files to run first. They register feature sets, operators, models, metrics, hooks."""
    features: tuple[str, ...] = ()
    """Names of feature sets, or the `features.json` of a run."""
    columns: tuple[str, ...] = ()
    """Patterns, such as "f_*", for columns to use as features as they are."""
    categorical: tuple[str, ...] = ()
    """Patterns for the features whose numbers are category codes. Text is always categorical."""
    drop: tuple[str, ...] = ()
    """Patterns for features to leave out."""
    metric: str | None = None
    """What to optimise and report. By default "log_loss" for classes, "weighted_pearson" for
    returns and return-like labels, and "rmse" for other numbers."""
    hooks: str | None = None
    """The registered class that translates the competition's frames."""
    data: DataConfig = field(default_factory=DataConfig)
    reading: Reading = field(default_factory=Reading)
    api: ApiConfig | None = None
    split: SplitConfig = field(default_factory=SplitConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    models: dict[str, ModelConfig] = field(
        default_factory=lambda: {name: ModelConfig() for name in DEFAULT_MODELS}
    )
    search: SearchConfig = field(default_factory=SearchConfig)
    ensemble: EnsembleConfig = field(default_factory=EnsembleConfig)
    postprocess: PostprocessConfig = field(default_factory=PostprocessConfig)
    refit: RefitConfig | None = None

    def __post_init__(self) -> None:
        if not self.models:
            raise WalkfoldError("[models] is empty. Add a table such as [models.lightgbm].")
        if not 0 <= self.seed <= MAX_SEED:
            raise WalkfoldError(f"seed must be from 0 to {MAX_SEED}, not {self.seed}.")
        if self.threads is not None and self.threads < 1:
            raise WalkfoldError(f"threads must be 1 or more, not {self.threads}.")
        training = self.training
        recipes = (vars(training), *training.listed_transforms)
        transforms_target = any(each.get(key) for each in recipes for key in TRANSFORM_KEYS)
        if self.target.class_count and (transforms_target or self.postprocess.is_for_regression):
            raise WalkfoldError(
                "Classes cannot be scaled, clipped or ranked. Remove [postprocess], and "
                f"{', '.join(TRANSFORM_KEYS)} and transforms from [training]."
            )

    @property
    def input_paths(self) -> list[str]:
        """The data, the code and the stored feature plans."""
        plans = [name for name in self.features if name.endswith(".json")]
        return [*filter(None, [self.source]), *self.code, *plans]

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.ensemble.seeds)
