"""Conversion of frames to arrays, and as-of joins of side tables."""
