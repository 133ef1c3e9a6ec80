"""The predictor, online refitting and the API adapters."""

from walkfold.config.refit import RefitConfig
from walkfold.inference.predictor import Predictor
