"""Encodings of categorical features, fitted on the training rows of each model."""
