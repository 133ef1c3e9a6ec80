"""The validation rows on which baseline weights and post-processing are fitted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from walkfold.core.training_set import TrainingSet
from walkfold.metrics import Scored
from walkfold.models.postprocess import Postprocess


@dataclass(frozen=True)
class OofRows:
    sample: TrainingSet
    """Complete time steps, including unlabeled rows, since post-processing sees them too."""
    block_starts: np.ndarray
    horizon_steps: int

    @property
    def names(self) -> tuple[str, ...]:
        return self.sample.panel.names

    @cached_property
    def is_scored(self) -> np.ndarray:
        return self.sample.counts

    @cached_property
    def scored(self) -> Scored:
        return Scored.from_samples(self.sample)[self.is_scored].with_blocks(self.block_starts)

    def apply(self, postprocess: Postprocess, prediction: np.ndarray) -> Scored:
        """Return the metric's input for the post-processed `prediction`."""
        features = self.sample.features if postprocess.columns else None
        processed = postprocess(prediction, self.sample.time, features)
        return self.scored.replace_prediction(processed[self.is_scored])
