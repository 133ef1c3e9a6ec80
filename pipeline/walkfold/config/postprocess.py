"""The `[postprocess]` table."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from walkfold.models import Range
from walkfold.models.postprocess import Postprocess
from walkfold_features import WalkfoldError
from walkfold_features.errors import require_positive

RANGE_POINTS = 9


@dataclass(frozen=True)
class PostprocessConfig:
    """The `[postprocess]` table. Its steps apply in this order.

    A value is used as declared. From a list or a `{low, high, log}` range, the best value on the
    folds is chosen. An unset step is added only where the folds support it.
    """

    neutralize: float | Range | tuple[float, ...] | None = None
    """Subtract this fraction of each time step's regression on `neutralize_features`."""
    neutralize_features: tuple[str, ...] = ()
    """Feature patterns. By default, the five features most correlated with the predictions."""
    demean: bool | tuple[bool, ...] | None = None
    """Subtract the mean prediction of the time step."""
    demean_weight: str | None = None
    """The feature that weights that mean, such as an index weight. By default, a feature that
    equals the sample weight is tried."""
    rank: bool | tuple[bool, ...] | None = None
    """Replace predictions by their rank within the time step, from -0.5 to 0.5."""
    scale: float | Range | tuple[float, ...] | None = None
    """Multiply by this."""
    shift: float | Range | tuple[float, ...] | None = None
    """Add this."""
    volatility_target: float | Range | tuple[float, ...] | None = None
    """Multiply by this divided by `volatility`, but at most by 2. 0 turns it off."""
    volatility_power: float | None = None
    """Raise that ratio to this power: by default 1, or 0.5 if `volatility_target` is unset."""
    volatility: str | None = None
    """A feature. By default, the one most nearly proportional to the size of the labels."""
    clip: tuple[float, float] | None = None
    """Keep predictions between these two limits."""
    class_weights: tuple[float, ...] = ()
    """For classes: multiply the probabilities by these and normalize, to move the thresholds."""
    fit: bool | None = None
    """Whether unset steps may be added. By default they may, unless `demean`, `rank`, `scale` and
    `shift` are all set."""

    def __post_init__(self) -> None:
        if self.clip and not self.clip[0] < self.clip[1]:
            raise WalkfoldError(f"postprocess.clip must be [low, high], not {list(self.clip)}.")
        for name in ("neutralize", "demean", "rank", "scale", "shift", "volatility_target"):
            if getattr(self, name) == ():
                raise WalkfoldError(f"postprocess.{name} has no choices. List some.")
        for name, high in (("neutralize", 1), ("volatility_target", np.inf)):
            for value in self.list_choices(name):
                if not 0 <= value <= high:
                    raise WalkfoldError(
                        f"postprocess.{name} must be from 0 to {high}, not {value:g}."
                    )
        require_positive(self, "postprocess", "volatility_power")
        if min(self.class_weights, default=1) <= 0:
            raise WalkfoldError(
                f"postprocess.class_weights must be above 0, not {list(self.class_weights)}."
            )

    @property
    def proposes_steps(self) -> bool:
        is_partial = None in (self.demean, self.rank, self.scale, self.shift)
        return is_partial if self.fit is None else self.fit

    @property
    def needs_fitting(self) -> bool:
        """Whether the result can differ from `build_initial`."""
        has_choices = any(isinstance(value, Range | tuple) for value in self._searchable_values)
        return self.proposes_steps or has_choices or self.reads_features

    @property
    def reads_features(self) -> bool:
        return bool(self.neutralize or self.volatility_target or self.demean_weight)

    @property
    def is_for_regression(self) -> bool:
        initial = replace(self.build_initial(), class_weights=())
        has_choices = any(isinstance(value, Range | tuple) for value in self._searchable_values)
        return initial != Postprocess() or has_choices or self.reads_features

    @property
    def _searchable_values(self) -> tuple[Any, ...]:
        return self.demean, self.rank, self.scale, self.shift

    def list_choices(self, name: str) -> list[Any]:
        """Return the declared values of a step. The first, or a range's center, is the initial."""
        value = getattr(self, name)
        if isinstance(value, Range):
            space = np.geomspace if value.log else np.linspace
            return np.roll(
                space(value.low, value.high, RANGE_POINTS), -(RANGE_POINTS // 2)
            ).tolist()
        return [] if value is None else list(value) if isinstance(value, tuple) else [value]

    def build_initial(self) -> Postprocess:
        """Return the declared steps that read no feature, with which trials are scored."""
        names = ("demean", "rank", "scale", "shift")
        values = {name: choices[0] for name in names if (choices := self.list_choices(name))}
        values.setdefault("demean", bool(self.demean_weight))
        return Postprocess(**values, clip=self.clip, class_weights=self.class_weights)
