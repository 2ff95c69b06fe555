"""Brings the FM that stands for the posterior mean closer to the draws themselves."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import expit

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.models.factorization import Factorization
from fieldwise.training.data.dataset import Examples
from fieldwise.training.solvers.gibbs.design import TrainingDesign, factorization_of

_NEGLIGIBLE_GAP = 0.05  # a root mean square, where the target's or the latent normal's is 1
_PENALTY = 3.0  # holds each parameter where it started, as firmly as three rows would
_SWEEPS = 3  # The start is close, so a few are enough.
_ONE_IN = 10  # rows held out
_LARGEST_GAP_LEFT = 0.9  # If more of the held-out gap remains, the sweeps fit little but noise.
PROBIT_TO_LOGIT = 1.6  # σ(1.6 x) ≈ Φ(x)
_LINE_PENALTY = 1e-4  # for each row; it only decides the line where all scores are alike
_NEWTON_STEPS = 20  # of at most ½ each, which reaches any slope or offset that a model can need


def matching_scores(model: Factorization, examples: Examples, scores: np.ndarray, n_threads: int) -> Factorization:
    """Moves `model` by ALS towards the draws' mean `scores` of the training rows.

    A cut in rank loses most of what the draws know of rare pairs. Where such pairs recur, this wins it back.
    Where they do not, as with a user and a movie, it only fits noise: rows held out tell which is the case.
    """
    start = np.column_stack([model.weights[0], model.factors[0, :, 0, : model.n_factors]])
    design = TrainingDesign(examples.rows, np.arange(len(start)), model.n_factors, n_threads)
    design.parameters[:] = start
    precisions, no_noise = np.full_like(start, _PENALTY), np.zeros_like(start)
    roots, wanted = np.sqrt(examples.weights), scores - model.bias[0]
    is_held = np.arange(len(examples)) % _ONE_IN == 0

    def sweep(roots: np.ndarray) -> None:
        for _ in range(_SWEEPS):
            design.sweep(roots * (wanted - design.score(roots)), start, precisions, no_noise)

    def held_out_gap() -> float:
        return np.average((wanted - design.score(roots))[is_held] ** 2, weights=examples.weights[is_held]) ** 0.5

    before = held_out_gap()
    if before < _NEGLIGIBLE_GAP:
        return model
    sweep(roots * ~is_held)
    if not held_out_gap() < _LARGEST_GAP_LEFT * before:
        return model
    sweep(roots)
    return factorization_of(model.bias, design.parameters[None])


def matching_chances(model: Factorization, sample: Examples, chances: np.ndarray, n_threads: int) -> Factorization:
    """Rescales a probit `model` so that the logistic function of its scores comes closest to `chances`."""
    scores, weights = model.score(sample.rows, n_threads)[0], sample.weights
    start = line = np.array([PROBIT_TO_LOGIT, 0.0])
    inputs, penalty = np.array([scores, np.ones(len(scores))]), _LINE_PENALTY * weights.sum(dtype=float)
    for _ in range(_NEWTON_STEPS):
        fitted = expit(line[0] * scores + line[1])
        gradient = (inputs * (weights * (fitted - chances))).sum(1) + penalty * (line - start)
        hessian = (inputs[:, None] * (inputs * (weights * fitted * (1 - fitted)))).sum(2) + penalty * np.eye(2)
        step = np.linalg.solve(hessian, gradient)
        line = line - step / max(2 * np.abs(step).max(), 1)
    slope, offset = max(float(line[0]), 0.0), float(line[1])
    factors = aligned_zeros(*model.factors.shape)
    np.multiply(model.factors, slope**0.5, out=factors)
    return replace(model, bias=model.bias * slope + offset, weights=model.weights * slope, factors=factors)
