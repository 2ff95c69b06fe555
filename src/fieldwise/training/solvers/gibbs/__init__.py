"""Gibbs sampling and ALS for the FM. docs/internals/gibbs.md states the model."""
