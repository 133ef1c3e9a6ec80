"""Runs on disk. Importing this loads no heavy library."""

from walkfold.runs.run import SUBMISSIONS_DIRECTORY, Run
