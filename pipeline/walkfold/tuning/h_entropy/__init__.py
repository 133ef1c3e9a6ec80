"""H-Entropy Search (Neiswanger et al., NeurIPS 2022) in closed form, as an Optuna sampler."""

from walkfold.tuning.h_entropy.sampler import HEntropySampler
from walkfold.tuning.h_entropy.utilities import KnowledgeGradient, MinMax, TopK, expected_gain
