"""Gradient-boosted trees: trained by LightGBM or XGBoost, and scored by numba kernels."""
