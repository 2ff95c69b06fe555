"""Bring a collapsed FM closer to the draws that it stands for."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import expit

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.models.factorization import Factorization
from fieldwise.training.data.dataset import Examples
from fieldwise.training.solvers.gibbs.design import TrainingDesign, factorization_of

_NEGLIGIBLE_GAP = 0.05  # a root mean square, where the target's or the hidden normal's is 1
_PULL = 3.0  # on each parameter, towards where it started
_SWEEPS = 3
_ONE_IN = 10  # rows held out


def matching_scores(model: Factorization, examples: Examples, scores: np.ndarray, n_threads: int) -> Factorization:
    """`model`, moved by ALS towards the draws' mean `scores` of the training rows.

    A cut in rank loses most of what the draws know of rare pairs. Where such pairs recur, this wins it back.
    Where they do not, as with a user and a movie, it only fits noise: rows held out tell which is the case.
    """
    start = np.column_stack([model.weights[0], model.factors[0, :, 0, : model.n_factors]])
    design = TrainingDesign(examples.rows, np.arange(len(start)), model.n_factors, n_threads)
    design.parameters[:] = start
    pulls, no_noise = np.full_like(start, _PULL), np.zeros_like(start)
    roots, wanted = np.sqrt(examples.weights), scores - model.bias[0]
    is_held = np.arange(len(examples)) % _ONE_IN == 0

    def sweep(roots: np.ndarray) -> None:
        for _ in range(_SWEEPS):
            design.sweep(roots * (wanted - design.score(roots)), start, pulls, no_noise)

    def held_out_gap() -> float:
        return np.average((wanted - design.score(roots))[is_held] ** 2, weights=examples.weights[is_held]) ** 0.5

    before = held_out_gap()
    if before < _NEGLIGIBLE_GAP:
        return model
    sweep(roots * ~is_held)
    if not held_out_gap() < 0.9 * before:
        return model
    sweep(roots)
    return factorization_of(model.bias, design.parameters[None])


def matching_chances(model: Factorization, sample: Examples, chances: np.ndarray, n_threads: int) -> Factorization:
    """A probit `model`, rescaled so that the logistic function of its scores comes closest to `chances`."""
    scores, weights = model.score(sample.rows, n_threads)[0], sample.weights
    start = np.array([1.6, 0.0])  # σ(1.6 x) ≈ Φ(x); a weak pull towards it settles scores that are all alike
    line, inputs, pull = start, np.array([scores, np.ones(len(scores))]), 1e-4 * weights.sum(dtype=float)
    for _ in range(20):  # steps of Newton's method, bounded in length
        fitted = expit(line[0] * scores + line[1])
        gradient = (inputs * (weights * (fitted - chances))).sum(1) + pull * (line - start)
        curvature = (inputs[:, None] * (inputs * (weights * fitted * (1 - fitted)))).sum(2) + pull * np.eye(2)
        step = np.linalg.solve(curvature, gradient)
        line = line - step / max(2 * np.abs(step).max(), 1)
    slope, offset = max(float(line[0]), 0.0), float(line[1])
    factors = aligned_zeros(*model.factors.shape)
    np.multiply(model.factors, slope**0.5, out=factors)
    return replace(model, bias=model.bias * slope + offset, weights=model.weights * slope, factors=factors)
