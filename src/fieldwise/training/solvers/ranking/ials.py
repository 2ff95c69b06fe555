"""Trains a ranker by implicit alternating least squares. docs/internals/rankers.md states the objective."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from fieldwise.errors import FieldwiseError
from fieldwise.kernels import hashing
from fieldwise.kernels.ranking.vectors import padded
from fieldwise.limits import require_memory
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.rows import Rows
from fieldwise.training.data.interactions import KEY, Interactions
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.solvers.ranking.attributes import Description
from fieldwise.training.solvers.ranking.base import RankingSolver, loss_of
from fieldwise.training.solvers.ranking.least_squares import Side, gram_of, penalties_of
from fieldwise.training.solvers.ranking.problem import RankingProblem, pair_keys
from fieldwise.training.solvers.ranking.sides import Sides, summed

_PASSES_IN_AN_UPDATE = 4  # over the blocks of a row, which brings a new one close to its exact solution
# An FM also pairs an item's attributes with each other, which iALS has no term for. Scaling items by this and users
# by its inverse leaves all else as it is, and makes those pairs 64 times smaller.
_ITEM_SCALE = 1 / 8


def confidences_of(weights: np.ndarray, typical_weight: float, confidence: float) -> np.ndarray:
    """Gives what pairs have beyond the 1 of every pair. It grows slowly, since counts of plays run to thousands."""
    return (confidence * np.log2(1 + weights.astype(float) / typical_weight)).astype(np.float32)


def saved_pair_weights(optimizer: dict[str, Any], n_pairs: int) -> np.ndarray:
    """Gives the weight of each pair that a model saw. Where they are all alike, it keeps only one."""
    weights = optimizer["pair_weights"]
    if np.shape(weights) not in ((1,), (n_pairs,)):
        raise FieldwiseError("The model file is inconsistent: its weights do not fit who saw what. Train it again.")
    return np.broadcast_to(weights, n_pairs)


def obstacle(sides: Sides) -> str | None:
    """Says why iALS cannot fit these columns, if it cannot."""
    for role, (rows, id_fields) in zip(("user", "item"), sides.ids(), strict=True):
        features = rows.features[rows.fields == id_fields.argmax()]
        if not id_fields.any() or len(np.unique(features)) < len(rows):
            return f"iALS needs a vector for each {role}. Do not ignore or hash that column, or give it a min_count."
    return None


def _transposed(pairs: Rows, n_columns: int) -> Rows:
    matrix = scipy.sparse.csr_array((pairs.values, pairs.features, pairs.offsets), (len(pairs), n_columns)).tocsc()
    return Rows.of(matrix.indices, matrix.data, matrix.indptr)


class IALSSolver(RankingSolver):
    """An epoch is a sweep: over the users, and then the items. In an update, over those that have new rows."""

    def __init__(self, problem: RankingProblem, settings: Resolved, start: Model | None = None) -> None:
        self.problem, self.settings, self.sides = problem, settings, problem.sides
        # It stops early only if asked to, since each late sweep gains less than chance moves the NDCG.
        self.patience = settings.patience
        self.n_users, self.n_items = len(problem.liked) - 1, len(problem.popularity)
        # The vectors, their copy in blocks, the FM, and the best FM so far.
        require_memory(self.sides.encoder.n_features * padded(settings.n_factors) * 16, "iALS", "Use fewer factors.")
        self.weights = problem.pair_weights if start is None else self._with_old_weights(start)
        self.typical_weight = float(np.median(self.weights)) if start is None else start.optimizer["typical_weight"]
        confidences = confidences_of(self.weights, self.typical_weight, settings.confidence)
        by_user = replace(problem.liked, offsets=problem.liked.offsets[:-1], values=confidences)
        self.users, self.mean_user_mass = self._side(by_user, self.n_items)
        self.items, _ = self._side(_transposed(by_user, self.n_items), self.n_users)
        self.user_rows = Description(self.sides.users, self.sides.user_ids, self.sides.blank)
        self.item_rows = Description(self.sides.catalogue, self.sides.item_ids, self.sides.unknown_item)
        self.item_scale = _ITEM_SCALE if self.item_rows.has_attributes else 1.0

        k, seed = settings.n_factors, np.uint64(settings.random_state)
        met = np.flatnonzero(problem.popularity)
        # The items' Gramian then starts as large as the penalty. Far from that, the first sweeps only mend the scale.
        scale = np.sqrt(max(settings.l2, 1) / len(met))
        hashing.draw_factors(met, seed, scale, k, 0, self.items.vectors[:, None])
        self._changed = None if start is None else self._adopt(start)
        self._item_gram = gram_of(self.items.vectors, settings.n_threads)

    @classmethod
    def title(cls, settings: Settings) -> str:
        return "iALS"

    @classmethod
    def applicable(cls, settings: Settings) -> set[str]:
        return super().applicable(settings) - {"learning_rate"}

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        if loss_of(settings) != "softmax":  # which is FMRanker's default, and so may not have been asked for
            raise FieldwiseError(f"iALS has its own loss, not {settings.loss}. Remove the loss or the solver.")
        if settings.n_factors == 0:
            raise FieldwiseError("iALS has no linear term, so it needs at least one factor. Raise n_factors.")

    @classmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        """Gives values that follow the shape of the table of users by items."""
        assert isinstance(problem, RankingProblem)
        n_pairs, n_users = len(problem.liked.features), np.count_nonzero(np.diff(problem.liked.offsets))
        n_items = np.count_nonzero(problem.popularity)
        # The sparser the table, the less its zeros should weigh beside its ones.
        confidence = (n_users * n_items / n_pairs) ** 0.5 if settings.confidence == AUTO else settings.confidence
        # l2 shrinks singular values, and this is about the largest that a random table of this shape has.
        noise = (n_pairs / n_users) ** 0.5 + (n_pairs / n_items) ** 0.5
        return {
            "solver": "ials",
            "n_factors": 64,
            "confidence": rounded(confidence),
            "l2": rounded(noise * (1 + confidence) ** 0.5),
            "l2_exponent": 0.5,
            "max_epochs": 10,  # by when NDCG has stopped rising
        }

    def _side(self, pairs: Rows, n_others: int) -> tuple[Side, float]:
        masses = n_others + np.bincount(pairs.row_of_entries(), pairs.values, len(pairs))
        penalties = penalties_of(masses, masses.mean(), self.settings.l2, self.settings.l2_exponent)
        return Side.of(pairs, self.settings.n_factors, penalties), float(masses.mean())

    def _with_old_weights(self, start: Model) -> np.ndarray:
        old, weights = Interactions.from_state(start.extras[KEY]).seen, self.problem.pair_weights.copy()
        weights[np.searchsorted(pair_keys(self.problem.liked), pair_keys(old))] += saved_pair_weights(
            start.optimizer, len(old.features)
        )
        return weights

    def _adopt(self, start: Model) -> tuple[np.ndarray, np.ndarray]:
        """Takes the vectors of the users and items that `start` had. Returns those that have new rows."""
        old, k = Sides(start.encoder, Interactions.from_state(start.extras[KEY]), 1), self.settings.n_factors
        assert isinstance(start.scorer, Factorization)
        scale = start.optimizer["item_scale"]
        self.users.vectors[: len(old.users), :k] = summed(start.scorer, old.users)[0, :, :-1] * scale
        self.items.vectors[: len(old.catalogue), :k] = summed(start.scorer, old.catalogue)[0, :, :-1] / scale
        liked, is_new = self.problem.liked, self.problem.pair_weights > 0
        return np.unique(liked.row_of_entries()[is_new]), np.unique(liked.features[is_new])

    def optimizer(self) -> dict[str, Any]:
        are_alike = (self.weights == self.weights[0]).all()
        return {
            "pair_weights": self.weights[:1] if are_alike else self.weights,
            "typical_weight": self.typical_weight,
            "mean_user_mass": self.mean_user_mass,
            "item_scale": self.item_scale,
        }

    def state(self) -> dict[str, Any]:
        return {"users": self.users.vectors, "items": self.items.vectors}

    def restore(self, state: dict[str, Any]) -> None:
        self.users.vectors[:], self.items.vectors[:] = state["users"], state["items"]
        self._item_gram = gram_of(self.items.vectors, self.settings.n_threads)

    def scorer(self) -> Factorization:
        return self.finish()

    def finish(self) -> Factorization:
        fm = Factorization.zeros(self.sides.encoder.n_features, self.settings.n_factors)
        users, items = self.users.vectors, self.items.vectors
        if self.item_scale != 1:
            users, items = users / np.float32(self.item_scale), items * np.float32(self.item_scale)
        self.user_rows.write(fm, users, np.diff(self.problem.liked.offsets[:-1]) > 0)
        self.item_rows.write(fm, items, self.problem.popularity > 0)
        return fm

    def _solve(self, side: Side, other: Side, gram: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
        """Solves for `rows` of the side, or for all. Returns the scores of all its pairs."""
        if rows is None:
            return side.solve(other, gram, 1, self.settings.n_threads)
        some = side.take(rows)
        some.solve(other, gram, _PASSES_IN_AN_UPDATE, self.settings.n_threads)
        side.vectors[rows] = some.vectors[: len(rows)]
        return side.solve(other, gram, 0, self.settings.n_threads)

    def epoch(self, number: int, progress: Progress) -> float:
        """Returns the objective, as a share of its value with no vectors."""
        (users, items), n_threads = self._changed or (None, None), self.settings.n_threads
        self._solve(self.users, self.items, self._item_gram, users)
        progress.advance(self.problem.train.n_rows // 2)
        user_gram = gram_of(self.users.vectors, n_threads)
        scores = self._solve(self.items, self.users, user_gram, items)
        self._item_gram = gram_of(self.items.vectors, n_threads)
        progress.advance(self.problem.train.n_rows // 2)

        confidences = 1 + self.items.pairs.values
        of_pairs = (confidences * (1 - scores) ** 2 - scores**2).sum(dtype=float)
        objective = of_pairs + (user_gram * self._item_gram).sum() + self.users.penalty() + self.items.penalty()
        if not np.isfinite(objective):
            raise FieldwiseError("iALS has run out of precision. Lower confidence, or raise l2.")
        return float(objective / confidences.sum(dtype=float))


def rounded(value: float) -> float:
    """Keeps two significant digits, so that a chosen setting reads well."""
    return float(f"{value:.2g}")
