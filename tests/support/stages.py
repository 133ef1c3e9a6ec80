"""The outputs of the first stages, for tests of a later one."""

from collections import namedtuple

from walkfold import experiment
from walkfold.featurize import build_training_data
from walkfold.metrics import METRICS
from walkfold.runs.storage import iter_identities
from walkfold.splits.timeline import parse_cutoff_time

Inputs = namedtuple("Inputs", "config dataset roles features")


def load_inputs(source, **settings):
    return Inputs(*experiment.load_inputs(source, **settings))


def build_data(inputs):
    """Return the training data without splitting it, so that a few rows suffice."""
    config, dataset, _, features = inputs
    cutoff = parse_cutoff_time(config.until, dataset.keys)
    return build_training_data(dataset, features, METRICS[config.metric].columns, cutoff)


def prepare_training(inputs):
    return experiment.prepare_training(inputs.config, inputs.dataset, inputs.features)


def list_notices(inputs):
    data, folds, _ = prepare_training(inputs)
    return list(experiment.iter_notices(inputs.config, inputs.dataset, data, folds))


def list_identities(inputs):
    code = experiment.collect_user_code(inputs.config)
    return list(iter_identities(inputs.config, inputs.dataset, inputs.features, code))
