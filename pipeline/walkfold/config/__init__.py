"""Parses and validates settings. Reads no data."""
