"""The mean of many draws of an FM, as one ordinary FM.

A score is linear in the bias, the weights and V·Vᵀ, so the mean score needs only their means. The mean of V itself
would be wrong, as a draw's factors can turn or change sign without changing any score. Draws' factors side by
side, each times the root of its share, have the mean V·Vᵀ exactly. To bound their width, they are cut to their
leading principal directions whenever there are twice as many as wanted.
"""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from fieldwise.kernels.team import run_each
from fieldwise.models.factorization import Factorization

_FEATURES_PER_PART = 2**12  # so that a part of 128 factors, 2 MB, stays in the cache
_blas = cache(ThreadpoolController)
_blas_lock = threading.Lock()  # the limit on its threads holds for the whole process


class PosteriorMean:
    """Keeps the mean of draws in `rank` factors. Errors in a feature's vector count by its `importance`."""

    def __init__(self, importance: np.ndarray, rank: int, n_threads: int = 1) -> None:
        self.rank, self._n_threads = rank, n_threads
        self._roots = np.sqrt(importance / importance.max(initial=1e-30)).astype(np.float32)
        self._share = self._bias = 0.0
        self._weights = np.zeros(len(importance))
        self._factors, self._width = np.zeros((2 * rank, len(importance)), np.float32), 0

    def add(self, bias: float, weights: np.ndarray, factors: np.ndarray, share: float = 1.0) -> None:
        """Counts a draw `share` times. Its factors have shape (features, k), where k is at most the rank."""
        k = factors.shape[1]
        if self._width + k > len(self._factors):
            self._factors[: self.rank], self._width = self._leading(), self.rank
        np.multiply(factors.T, np.float32(np.sqrt(share)), out=self._factors[self._width : self._width + k])
        self._width += k
        self._share += share
        self._bias += share * bias
        self._weights += share * weights.astype(float)

    def _leading(self) -> np.ndarray:
        """Gives the factors along their leading principal directions.

        Parts are fixed and BLAS keeps to one thread, so that no bit depends on the number of threads.
        """
        factors = self._factors[: self._width]
        if self._width <= self.rank:
            return factors
        parts = [np.s_[start : start + _FEATURES_PER_PART] for start in range(0, len(self._roots), _FEATURES_PER_PART)]
        n_threads = int(np.clip(len(parts), 1, self._n_threads))
        leading = np.empty((self.rank, len(self._roots)), np.float32)

        def products(part: slice) -> np.ndarray:
            weighted = factors[:, part] * self._roots[part]
            return weighted @ weighted.T

        with _blas_lock, _blas().limit(limits=1, user_api="blas"):
            gram = sum(run_each(products, parts, n_threads), np.zeros((self._width, self._width)))
            directions = np.linalg.eigh(gram).eigenvectors.T[::-1][: self.rank].astype(np.float32, order="C")
            run_each(lambda part: np.matmul(directions, factors[:, part], out=leading[:, part]), parts, n_threads)
        return leading

    def mean(self) -> Factorization:
        """Gives one FM with `rank` factors. Asking for it does not change what later draws give."""
        model, leading = Factorization.zeros(len(self._weights), self.rank), self._leading()
        model.bias[0], model.weights[0] = self._bias / self._share, self._weights / self._share
        model.factors[0, :, 0, : len(leading)] = leading.T / np.float32(np.sqrt(self._share))
        return model

    def state(self) -> dict[str, Any]:
        factors = self._factors[: self._width]
        return {"share": self._share, "bias": self._bias, "weights": self._weights, "factors": factors}

    def restore(self, state: dict[str, Any]) -> None:
        self._share, self._bias, self._width = state["share"], state["bias"], len(state["factors"])
        self._weights[:], self._factors[: self._width] = state["weights"], state["factors"]
