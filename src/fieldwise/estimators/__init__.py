"""Thin scikit-learn classes over the rest."""
