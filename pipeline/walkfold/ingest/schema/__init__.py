"""Inference and conversion of column types and keys."""
