"""Models behind one interface. Importing a model's module registers it."""

from walkfold.core.training_set import Panel, TrainingSet
from walkfold.models import baseline, esn, linear, ramps
from walkfold.models.base import MODELS, Fitted, Model, Params, Range, Task, model
from walkfold.models.estimator import Estimator
from walkfold.models.losses import LOSSES, LossInput, loss
from walkfold.models.networks import models
from walkfold.models.trees import catboost, lightgbm, xgboost
