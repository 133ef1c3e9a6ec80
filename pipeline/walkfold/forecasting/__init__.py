"""Forecasting competitions: a train file, and a test file of future dates."""
