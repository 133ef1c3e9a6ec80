"""The training data as cached arrays: the keys, labels and features of every row."""

from walkfold.featurize.training_data import TrainingData, build_training_data
