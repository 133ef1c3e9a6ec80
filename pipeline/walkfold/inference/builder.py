"""Builds a predictor whose feature state is that after the last training row."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from walkfold.config.refit import RefitConfig
from walkfold.featurize.feature_cache import build_warm_stream
from walkfold.inference.online import build_target_features
from walkfold.inference.predictor import Predictor
from walkfold.ingest.dataset import Dataset
from walkfold.models.ensemble import Ensemble
from walkfold_features import Expr, FeatureSet

if TYPE_CHECKING:
    from walkfold.featurize import TrainingData


def build_predictor(
    ensemble: Ensemble,
    columns: Mapping[str, Expr],
    data: "TrainingData",
    dataset: Dataset,
    cutoff: int | None = None,
    refit: RefitConfig | None = None,
) -> Predictor:
    """Take the stream states from the feature cache, which computes only those that it lacks."""
    competition, features = dataset.competition, FeatureSet(columns, **dataset.keys.to_dict())
    stream = build_warm_stream(dataset, features, cutoff)
    predictor = Predictor(competition, features, ensemble, data.assets, refit, stream)
    if refit:
        stream = build_warm_stream(dataset, build_target_features(competition), cutoff, np.float64)
        predictor.set_label_stream(stream, trained_row_count=len(data.panel.time))
    return predictor
