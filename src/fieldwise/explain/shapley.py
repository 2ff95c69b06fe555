"""An FM's or FFM's score as terms of one or two slots, and its Shapley values in closed form.

With x_f for a row's entries in slot f, the score is  bias + Σ_f alone(x_f) + ½ Σ_f Σ_g h(x_f, x_g),  where
h(x_f, z_g) = ⟨Σ x_i v_{i,g}, Σ z_j v_{j,f}⟩ is bilinear, and alone is the linear term less each entry's pair
with itself. Against a background row z, a term of two slots gives each half of what it gains in either order:

    φ_f = share_f(x) − share_f(z) + ½ Σ_g [h(x_f, z_g) − h(z_f, x_g)],   share_f(x) = alone(x_f) + ½ Σ_g h(x_f, x_g).

So the mean over a background needs only its mean shares and its mean vectors. The last sum is antisymmetric,
and therefore a column of several slots has the sum of their values.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from fieldwise.explain.columns import Columns, Slots
from fieldwise.limits import MAX_FIELDS
from fieldwise.models.factorization import Factorization
from fieldwise.models.foreign import Foreign
from fieldwise.models.multiclass import Multiclass
from fieldwise.rows import Rows

_FLOATS_AT_ONCE = 2**21


def _pair_sums(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Σ_g h(a_f, b_g) for each slot f. An FM has one vector for all other slots, so it needs no pairs."""
    if a.shape[2] == 1:
        return np.einsum("...fk,...k->...f", a[:, :, 0], b[:, :, 0].sum(1))
    return np.einsum("...fgk,...gfk->...f", a, b)


@dataclass(frozen=True)
class Sums:
    alone: np.ndarray  # (rows, slots)
    vectors: np.ndarray  # (rows, slots, fields or 1, k)
    weighted: np.ndarray  # the vectors times the factors' weights

    def shares(self) -> np.ndarray:
        """Each slot's own terms, and half of those that it has with others."""
        return self.alone + _pair_sums(self.weighted, self.vectors) / 2

    def products(self) -> np.ndarray:
        """h(x_f, x_g), of shape (rows, slots, slots)."""
        if self.vectors.shape[2] == 1:
            return np.einsum("nfk,ngk->nfg", self.weighted[:, :, 0], self.vectors[:, :, 0])
        return np.einsum("nfgk,ngfk->nfg", self.weighted, self.vectors)


@dataclass(frozen=True)
class Quadratic:
    """The mean score of a factorization's draws. That is one draw whose vectors are all of theirs end to end."""

    parameters: Factorization
    columns: Columns
    factor_weights: np.ndarray | float = 1.0  # in ⟨·, ·⟩

    @classmethod
    def of(cls, scorer: Factorization | Multiclass, columns: Columns, output: int = 0) -> Quadratic:
        """Of several classes, it is the score of the one numbered `output`."""
        if isinstance(scorer, Factorization):
            return cls(scorer, columns)
        head, weights = scorer.head[:, output], scorer.weights[None, :, output]
        parameters = Factorization(head[:1], weights, scorer.factors[None], scorer.n_factors, scorer.field_aware)
        return cls(parameters, columns, head[1 : 1 + scorer.n_factors])

    @property
    def bias(self) -> float:
        return float(self.parameters.bias.mean(dtype=float))

    def vectors(self, features: np.ndarray) -> np.ndarray:
        """Shape (*features.shape, fields or 1, draws · k)."""
        draws = np.moveaxis(self.parameters.factors[:, features][..., : self.parameters.n_factors], 0, -2)
        *leading, n_draws, k = draws.shape
        return draws.astype(np.float64, order="C").reshape(*leading, n_draws * k) / np.sqrt(n_draws)

    def pieces(self, rows: Rows, floats_per_row: int = 0) -> Iterator[tuple[Slots, Sums]]:
        """The rows in order, as few at a time as keeps the work small."""
        n_draws, n_features, n_vectors, _ = self.parameters.factors.shape
        rows.check(n_features, n_vectors if self.parameters.field_aware else MAX_FIELDS)
        width = n_draws * n_vectors * self.parameters.n_factors + 1
        n_slots, mean_length = self.columns.most_slots(rows), int(rows.flat_lengths().sum()) // max(len(rows), 1)
        step = max(_FLOATS_AT_ONCE // ((n_slots + mean_length) * width + floats_per_row), 1)
        for start in range(0, len(rows), step):
            piece = rows.slice(start, start + step).flat()
            slots = self.columns.slots(piece)
            yield slots, self._sums(piece, slots)

    def values(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The entries' values in the linear term and in the pair term. Other tools scale them row by row."""
        values = rows.values.astype(np.float64)
        if not isinstance(self.parameters, Foreign):
            return values, values
        linear, pairs = (scale[rows.row_of_entries()] for scale in self.parameters.scales(rows))
        return values * linear, values * np.sqrt(pairs)

    def _sums(self, rows: Rows, slots: Slots) -> Sums:
        used, places = np.unique(rows.features, return_inverse=True)
        vectors, (linear, values) = self.vectors(used), self.values(rows)
        weights = self.parameters.weights[:, used].mean(0, dtype=float)
        squares = np.einsum("jgk,jgk->jg", vectors * self.factor_weights, vectors)[
            places, rows.fields if self.parameters.field_aware else 0
        ]
        cells = rows.row_of_entries() * slots.ids.shape[1] + slots.of_entries
        alone = np.bincount(cells, linear * weights[places] - values**2 * squares / 2, slots.ids.size)
        _, n_vectors, k = vectors.shape
        summed = csr_array((values, (cells, places)), (slots.ids.size, len(used))) @ vectors.reshape(
            len(used), n_vectors * k
        )
        summed = summed.reshape(*slots.ids.shape, n_vectors, k)
        return Sums(
            alone.reshape(slots.ids.shape),
            summed,
            summed * self.factor_weights if np.ndim(self.factor_weights) else summed,
        )

    def terms(self, sums: Sums) -> tuple[np.ndarray, np.ndarray]:
        """Each column's term, with the pairs inside it; and the term of each two columns, as a matrix."""
        pairs = self.columns.added(self.columns.added(sums.products(), 1), 2)
        return self.columns.added(sums.alone) + np.einsum("ncc->nc", pairs) / 2, pairs


class Shapley:
    """Shapley values in the game where a column that is left out takes its entries from a background row."""

    def __init__(self, score: Quadratic, background: Rows) -> None:
        self.score, columns, n_rows = score, score.columns, len(background)
        n_ids = len(columns.names if columns.of_fields is None else columns.of_fields)
        self._shares, self._vectors = np.zeros(n_ids + 1), np.zeros(())  # the last share is the padding's
        for slots, sums in score.pieces(background):
            np.add.at(self._shares, slots.ids, sums.shares() / n_rows)
            self._vectors = (
                self._vectors + sums.vectors.sum((0, 1) if columns.are_features else 0, keepdims=True) / n_rows
            )
        if columns.are_features:
            self._values = np.bincount(background.features, score.values(background)[1], n_ids + 1) / n_rows
        self.baseline = score.bias + self._shares.sum()  # the background's mean score

    def values(self, slots: Slots, sums: Sums) -> np.ndarray:
        """By column. Where features are the columns, only those that the row has get a place."""
        means = self._vectors
        if self.score.columns.are_features:
            means = self._values[slots.ids, None, None] * self.score.vectors(slots.ids)
        exchanged = _pair_sums(sums.weighted, self._vectors) - _pair_sums(means, sums.weighted)
        return self.score.columns.added(sums.shares() - self._shares[slots.ids] + exchanged / 2)
