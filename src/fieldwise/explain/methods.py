"""The three ways to split a score into parts: the model's own terms, Shapley values and integrated gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.explain.columns import Columns
from fieldwise.explain.shapley import Quadratic, Shapley
from fieldwise.limits import require_memory
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.multiclass import Multiclass
from fieldwise.rows import Rows
from fieldwise.training.settings import AUTO

_BYTES_PER_PART = 200  # while it is worked out and named
NO_COLUMN = -1


@dataclass(frozen=True)
class Parts:
    """Some rows' parts, in units of the model's score. Arrays have the shape (rows, parts)."""

    amounts: np.ndarray
    columns: np.ndarray  # −1 where a row has fewer parts
    partners: np.ndarray | None = None  # the second column of a pair, or −1

    def largest(self, top: int | None) -> Parts:
        sizes = np.where(self.columns == NO_COLUMN, -1, np.abs(self.amounts))
        order = np.argsort(-sizes, axis=1, kind="stable")[:, :top]
        partners = np.full(self.amounts.shape, NO_COLUMN) if self.partners is None else self.partners
        return Parts(*(np.take_along_axis(array, order, 1) for array in (self.amounts, self.columns, partners)))


class ByTerms:
    """The model's own terms: one for each column, and one for each two columns."""

    start_name = "<bias>"

    def __init__(self, model: Model, columns: Columns, background: Rows | None, output: int) -> None:
        assert isinstance(model.scorer, Factorization | Multiclass)
        self.score = Quadratic.of(model.scorer, columns, output)
        self.start = self.score.bias

    def parts(self, rows: Rows, n_threads: int) -> Iterator[Parts]:
        columns, has_pairs = self.score.columns, self.score.parameters.n_factors > 0
        n_slots = columns.most_slots(rows)
        n_pairs = n_slots**2 // 2 * has_pairs
        require_memory(n_pairs * _BYTES_PER_PART, f"A row of {n_pairs:,} pairs", "Ask for Shapley values instead.")
        for slots, sums in self.score.pieces(rows, 8 * n_pairs):
            numbers = columns.in_slots(slots)
            if not has_pairs:
                yield Parts(columns.added(sums.alone), numbers)
                continue
            (alone, pairs), (a, b) = self.score.terms(sums), np.triu_indices(numbers.shape[1], 1)
            firsts = np.where(numbers[:, b] == NO_COLUMN, NO_COLUMN, numbers[:, a])
            yield Parts(
                np.hstack([alone, pairs[:, a, b]]),
                np.hstack([numbers, firsts]),
                np.hstack([np.full(numbers.shape, NO_COLUMN), numbers[:, b]]),
            )


class ByShapley:
    start_name = "<baseline>"

    def __init__(self, model: Model, columns: Columns, background: Rows | None, output: int) -> None:
        assert isinstance(model.scorer, Factorization | Multiclass) and background is not None
        self.game = Shapley(Quadratic.of(model.scorer, columns, output), background)
        self.start = self.game.baseline

    def parts(self, rows: Rows, n_threads: int) -> Iterator[Parts]:
        columns = self.game.score.columns
        for slots, sums in self.game.score.pieces(rows):
            amounts, numbers = self.game.values(slots, sums), columns.in_slots(slots)
            if columns.are_features:  # One more part, numbered after the columns, for all that the row lacks.
                absent = self.game.score.bias + sums.shares().sum(1) - self.start - amounts.sum(1)
                amounts = np.column_stack([amounts, absent])
                numbers = np.pad(numbers, ((0, 0), (0, 1)), constant_values=len(columns.names))
            yield Parts(amounts, numbers)


class ByGradients:
    start_name = "<baseline>"

    def __init__(self, model: Model, columns: Columns, background: Rows | None, output: int) -> None:
        from fieldwise.explain.gradients import IntegratedGradients

        assert background is not None
        self.columns, self.path = columns, IntegratedGradients(model.scorer, columns, background, output)  # type: ignore[arg-type]
        self.start = self.path.baseline

    def parts(self, rows: Rows, n_threads: int) -> Iterator[Parts]:
        for slots, amounts in self.path.pieces(rows, n_threads):
            amounts = self.columns.without_crosses(self.columns.added(amounts))
            yield Parts(amounts, self.columns.in_slots(slots)[:, : amounts.shape[1]])


_METHODS: dict[str, Any] = {"shapley": ByShapley, "terms": ByTerms, "gradients": ByGradients}


def method_for(model: Model, method: str, background: Rows | None) -> Any:
    """Gives the class of the method of that name, or of the first that the model has."""
    if isinstance(model.scorer, Factorization | Multiclass):
        possible = ["terms"] if background is None else ["shapley", "terms"]
    elif background is None:
        raise FieldwiseError("A compact deep model keeps no training rows to explain against. Use the full model.")
    else:
        possible = ["gradients"]
    if method not in (AUTO, *possible):
        why = " (a compact or imported model keeps no training rows to compare with)" * (background is None)
        raise FieldwiseError(f"method must be {listed(possible)} for this model{why}; got {quoted(method)}.")
    return _METHODS[possible[0] if method == AUTO else method]
