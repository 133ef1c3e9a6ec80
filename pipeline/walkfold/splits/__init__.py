"""Folds of whole time steps, purged by when each label becomes known."""

from walkfold.splits.folds import Fold, Folds, cv, split_folds
from walkfold.splits.timeline import Timeline, format_time, parse_time
