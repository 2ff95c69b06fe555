"""The Markov chain of a Bayesian FM. docs/internals/gibbs.md states the model."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import log_ndtr, ndtr, ndtri

from fieldwise.errors import FieldwiseError
from fieldwise.kernels.team import run_each
from fieldwise.training.data.dataset import Examples
from fieldwise.training.solvers.gibbs.design import TrainingDesign

_NUMBERS_PER_STREAM = 2**17  # Streams are cut by size and not by thread, so no bit depends on the threads.
_LARGEST_MARGIN = 30.0  # Φ(−30) is still a float64
_BIAS_PRECISION = 0.01  # a standard deviation of 10, which is vague where the target's is 1
_RAREST = 1e-6  # keeps the first bias finite where all rows have one label
_SCALE_STEPS = 2  # of Metropolis in a sweep; each costs a pass over the scores
_LINEAR_SHARE, _PAIR_SHARE = 0.5, 0.1  # a first guess of the terms' variances, where the target's is 1


def _require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise FieldwiseError(
            "Training overflowed. Scale down any large numbers that are used as they are, or with ALS raise l2."
        )


class Probit:
    """Each trial has a latent normal around its row's score, and is positive if that is (Albert and Chib 1993)."""

    def __init__(self, targets: np.ndarray, weights: np.ndarray) -> None:
        positive, negative = np.flatnonzero(targets > 0), np.flatnonzero(targets < 1)
        self.rows = np.concatenate([positive, negative])
        self.signs = np.repeat([1.0, -1.0], [len(positive), len(negative)])
        self.shares = np.concatenate([targets[positive], 1 - targets[negative]]).astype(float)
        self.counts = self.shares * weights[self.rows]

    def residuals(self, scores: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """Gives the mean of each row's latent normals less its score: drawn, or without `rng` as expected.

        One draw, moved towards its expectation, stands for a row's trials of one label. That is exact for one
        trial, and has the right mean and variance for any other number, whole or not.
        """
        margins = np.clip(self.signs * scores[self.rows], -_LARGEST_MARGIN, _LARGEST_MARGIN)
        chances = ndtr(margins)
        excess = np.exp(-0.5 * margins**2) / (np.sqrt(2 * np.pi) * chances)
        if rng is not None:
            drawn = -ndtri(np.maximum(rng.random(len(margins)), 2.0**-54) * chances)
            excess += (drawn - excess) / np.sqrt(self.counts)
        return np.bincount(self.rows, self.signs * self.shares * excess, len(scores))


class Chain:
    """Holds the current draw of the parameters, the priors and the noise. A prior's mean is 0 unless it `has_mean`."""

    def __init__(
        self,
        examples: Examples,
        design: TrainingDesign,
        has_mean: np.ndarray,
        is_regression: bool,
        rng: np.random.Generator,
    ) -> None:
        self.design, self.targets, self.weights = design, examples.targets, examples.weights
        self.roots, self.has_mean = np.sqrt(self.weights), has_mean[:, None]
        self.probit = None if is_regression else Probit(self.targets, self.weights)
        self.counts, self.squared_norms = design.column_sums(self.weights)
        _require_finite(self.squared_norms)
        trained = np.flatnonzero(self.counts)  # the rest are not drawn, and tell nothing about their prior
        shape = len(has_mean), design.n_features
        self.members = sparse.csr_array((np.ones(len(trained)), (design.groups[trained], trained)), shape)
        self.sizes = self.members.sum(axis=1)[:, None]
        self.guesses = self._guessed_variances()

        self.means, self.precisions, self.noise_variance = np.zeros_like(self.guesses), 1 / self.guesses, 1.0
        mean = np.average(self.targets, weights=self.weights.astype(float))
        self.bias = float(mean if is_regression else ndtri(np.clip(mean, _RAREST, 1 - _RAREST)))
        self._noise = np.zeros(design.parameters.shape, np.float32)
        spreads = np.sqrt(self.guesses[design.groups[trained], 1:])
        design.parameters[trained, 1:] = spreads * rng.standard_normal(spreads.shape, np.float32)
        self._score()

    def _guessed_variances(self) -> np.ndarray:
        """Gives the prior variances at which the linear and the pair term each explain a fixed share of the target.

        They shrink as rows grow wider, so that one hyperprior suits 2 fields and 39.
        """
        k, squared_norms = self.design.n_factors, self.members @ self.squared_norms
        # A field of large numbers gets a prior that is tighter by their mean square.
        mean_squares = np.maximum(squared_norms / np.maximum(self.members @ self.counts, 1e-30), 1)
        width = max((squared_norms / mean_squares).sum() / self.weights.sum(dtype=float), 2)
        factor_variance = np.sqrt(_PAIR_SHARE / (max(k, 1) * width * (width - 1) / 2))
        return np.array([_LINEAR_SHARE / width] + [factor_variance] * k) / mean_squares[:, None]

    def _score(self) -> None:
        self.scores = self.design.score(self.roots) + np.float32(self.bias)
        _require_finite(self.scores)

    def draw_priors(self, rng: np.random.Generator) -> None:
        """Draws each field's precision and mean, for the weights and each factor. The hyperprior acts as a feature."""
        parameters = self.design.parameters.astype(float)
        sums, squares, count = self.members @ parameters, self.members @ parameters**2, self.sizes + 1
        means = self.has_mean * sums / count
        self.precisions = rng.gamma(count / 2, 2 / (self.guesses + squares - sums * means))
        self.means = self.has_mean * rng.normal(means, (self.precisions * count) ** -0.5)

    def parameters(self, rng: np.random.Generator | None = None) -> np.ndarray:
        """Gives weights and factors. A feature that no row has gets its prior's mean, or with `rng` a draw from it."""
        parameters, unseen = self.design.parameters.copy(), np.flatnonzero(self.counts == 0)
        groups = self.design.groups[unseen]
        means = self.means[groups]
        parameters[unseen] = means if rng is None else rng.normal(means, self.precisions[groups] ** -0.5)
        return parameters

    def draw_noise(self, rng: np.random.Generator) -> None:
        squares = np.square(self.roots * (self.targets - self.scores)).sum(dtype=float)
        self.noise_variance = float((1 + squares) / rng.chisquare(1 + len(self.targets)))

    def draw_scale(self, probit: Probit, rng: np.random.Generator) -> None:
        """Takes Metropolis steps that multiply all scores, and the priors with them, by one number.

        Latent normals and parameters hold each other's scale in place, so that alone they change it very slowly.
        """
        margins, powers = probit.signs * self.scores[probit.rows], np.array([2] + [1] * self.design.n_factors)

        def log_density(log_scale: float) -> float:
            scale, precisions = np.exp(log_scale), self.precisions * np.exp(-log_scale * powers)
            priors = (np.log(precisions) - self.guesses * precisions).sum() - _BIAS_PRECISION * (scale * self.bias) ** 2
            return (probit.counts * log_ndtr(scale * margins)).sum() + priors / 2 + log_scale

        log_scale, density = 0.0, log_density(0.0)
        step_size = 4 / np.sqrt(probit.counts.sum() + 16)  # The posterior narrows as 1 / √trials; at most 1.
        for step in rng.normal(0, step_size, _SCALE_STEPS):
            if (proposed := log_density(log_scale + step)) > density - rng.exponential():
                log_scale, density = log_scale + step, proposed
        if log_scale:
            scale = float(np.exp(log_scale))
            self.design.rescale(scale)
            self.bias, self.scores = self.bias * scale, self.scores * scale
            self.means, self.precisions = self.means * scale ** (powers / 2), self.precisions / scale**powers

    def draw_parameters(self, rng: np.random.Generator | None) -> None:
        """Draws the bias, weights and factors. Without `rng` each takes its most probable value, which is ALS."""
        residuals = self.probit.residuals(self.scores, rng) if self.probit else self.targets - self.scores
        prior = 0 if rng is None else _BIAS_PRECISION * self.noise_variance
        precision = self.weights.sum(dtype=float) + prior
        change = float(((self.weights * residuals).sum(dtype=float) - prior * self.bias) / precision)
        if rng is not None:
            change += rng.normal() * float(np.sqrt(self.noise_variance / precision))
        self._fill_noise(rng)
        self.bias += change
        self.design.sweep(
            self.roots * (residuals - change), self.means, self.precisions * self.noise_variance, self._noise
        )
        self._score()

    def _fill_noise(self, rng: np.random.Generator | None) -> None:
        if rng is None:
            self._noise[:] = 0
            return
        parts = np.array_split(self._noise, self._noise.size // _NUMBERS_PER_STREAM + 1)

        def fill(job: tuple[np.ndarray, np.random.Generator]) -> None:
            part, stream = job
            stream.standard_normal(dtype=np.float32, out=part)
            part *= np.float32(np.sqrt(self.noise_variance))

        run_each(fill, zip(parts, rng.spawn(len(parts)), strict=True), self.design.n_threads)

    def step(self, rng: np.random.Generator) -> None:
        if self.probit:
            self.draw_scale(self.probit, rng)
        else:
            self.draw_noise(rng)
        self.draw_parameters(rng)
        self.draw_priors(rng)

    def state(self) -> dict[str, Any]:
        scalars = {name: getattr(self, name) for name in ("bias", "means", "precisions", "noise_variance")}
        return scalars | {"parameters": self.design.parameters}

    def restore(self, state: dict[str, Any]) -> None:
        self.bias, self.means, self.precisions = state["bias"], state["means"], state["precisions"]
        self.noise_variance, self.design.parameters[:] = state["noise_variance"], state["parameters"]
        self._score()
