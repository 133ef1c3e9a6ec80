"""The settings for learning during the submission loop."""

from collections.abc import Iterable
from dataclasses import dataclass

from walkfold.core.target import Target
from walkfold.models import Model
from walkfold_features import WalkfoldError

DEFAULT_MIN_ROWS = 10


@dataclass(frozen=True)
class RefitConfig:
    """The `[refit]` table. Without it, the model never changes while it serves."""

    every: int | str
    """How often to refit: a number of time steps, or a duration such as "7d"."""
    rows: int = 200_000
    """How many of the latest served rows are kept to learn from."""
    min_rows: int | None = None
    """A refit is skipped until this many of them have labels. By default 10."""
    seconds: float = 20.0
    """The time for one refit. One that would take longer learns from fewer rows."""
    total_seconds: float = 3600.0
    """The time for all refits together. Once it is spent, the model stays as it is."""
    max_share: float = 0.9
    """The most weight that the refitted model can earn. The trained model keeps the rest."""

    def __post_init__(self) -> None:
        for name in ("every", "rows", "min_rows", "seconds", "total_seconds"):
            value = getattr(self, name)
            if value is not None and not isinstance(value, str) and not value > 0:
                raise WalkfoldError(f"refit.{name} must be above 0, not {value}.")
        if self.required_row_count >= self.rows:
            raise WalkfoldError(
                f"refit.min_rows must be below refit.rows, but they are "
                f"{self.required_row_count} and {self.rows}. Keep more rows, or ask for fewer."
            )
        if not 0 < self.max_share <= 1:
            raise WalkfoldError(
                f"refit.max_share must be above 0 and at most 1, not {self.max_share}."
            )

    @property
    def required_row_count(self) -> int:
        """The default is low because a refit's weight starts at its share of all training rows."""
        return self.min_rows or DEFAULT_MIN_ROWS

    def validate_support(self, target: Target, model_classes: Iterable[type[Model]]) -> None:
        """Raise, before training, if the target or a model does not support refitting."""
        if not (target.formula or target.revealed_in):
            raise WalkfoldError(
                f"Refitting needs labels during the loop, but {target.column!r} is only a column "
                "of the training rows. Set target.formula or target.revealed_in, or remove [refit]."
            )
        for model_class in model_classes:
            if model_class.needs_history:
                raise WalkfoldError(
                    f"A refit learns from separate rows, but the model {model_class.name!r} "
                    "needs each row's history. Remove that model, or remove [refit]."
                )
