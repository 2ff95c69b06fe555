"""Between a network's tables and the parameters of an FM or FFM."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.scorer import Link
from fieldwise.training.problem import Problem
from fieldwise.training.settings import AUTO, Settings

_LOGISTIC_PER_PROBIT = 1.702  # σ(1.702 x) is within 0.01 of Φ(x)


def tables_of(scorer: Factorization) -> tuple[float, np.ndarray, np.ndarray]:
    """The bias, weights and vectors of the last draw. Factors cannot be averaged across draws."""
    vectors = scorer.factors[-1, ..., : scorer.n_factors].reshape(scorer.n_features, -1)
    return float(scorer.bias[-1]), scorer.weights[-1], vectors


def factorization_of(bias: float, weights: np.ndarray, vectors: np.ndarray, n_fields: int | None) -> Factorization:
    n_factors = vectors.shape[1] // (n_fields or 1)
    scorer = Factorization.zeros(len(weights), n_factors, n_fields)
    scorer.bias[0], scorer.weights[0] = bias, weights
    scorer.factors[0, ..., :n_factors] = vectors.reshape(len(weights), n_fields or 1, n_factors)
    return scorer


def factorization_for(init: Any, settings: Settings) -> tuple[Model, Factorization]:
    """The FM that `init` is or names, if the settings can start from it."""
    if settings.model not in ("deepfm", "torch-fm"):
        raise FieldwiseError(f"'init' does not apply to {settings.model}. Remove it, or choose deepfm.")
    model = Model.load(init) if isinstance(init, str | os.PathLike) else init
    scorer = model.scorer if isinstance(model, Model) else None
    if not isinstance(scorer, Factorization) or scorer.field_aware or not scorer.n_factors:
        raise FieldwiseError("init must be a fitted FM with at least 1 factor, or the path of its file.")
    if settings.n_factors not in (AUTO, scorer.n_factors):
        raise FieldwiseError(
            f"n_factors is {settings.n_factors}, but the FM in init has {scorer.n_factors}. Leave n_factors unset."
        )
    return model, scorer


def matched(
    init: Any, problem: Problem, settings: Settings, link: Link
) -> tuple[np.ndarray, float, np.ndarray, np.ndarray]:
    """The features that the FM has too, by name; and its bias, weights and vectors for them, in units of `link`."""
    model, scorer = factorization_for(init, settings)
    theirs, ours = model.target, problem.target
    if theirs.task != ours.task or list(map(str, theirs.labels)) != list(map(str, ours.labels)):
        goals = [f"the labels {listed(list(t.labels))}" if t.labels else t.task for t in (theirs, ours)]
        raise FieldwiseError(f"The FM in init is for {goals[0]}, but this fit is for {goals[1]}. Fit both alike.")
    numbers = {name: feature for feature, name in enumerate(model.encoder.feature_names())}
    sources = np.array([numbers.get(name, -1) for name in problem.encoder.feature_names()], int)
    features = np.flatnonzero(sources >= 0)
    if not len(features):
        raise FieldwiseError("The FM in init has none of this table's features. Fit it on the same columns.")
    bias, weights, vectors = tables_of(scorer)
    unit = _LOGISTIC_PER_PROBIT if model.link.name == "probit" else 1.0
    scale = unit * model.link.scale / link.scale
    bias = scale * bias + (unit * model.link.offset - link.offset) / link.scale
    return features, bias, scale * weights[sources[features]], scale**0.5 * vectors[sources[features]]
