"""Export a run as a Kaggle kernel, and replay it on a mock API."""

from walkfold.submission.export import ExportResult, export_run
