"""Gibbs sampling and ALS for the FM. docs/bayesian.md states the model."""
