"""Predictions as tables, their metrics and confidence intervals, and comparisons of models."""
