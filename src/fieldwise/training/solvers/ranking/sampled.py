"""Trains a ranker against sampled negatives. docs/recommending.md states the objective."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.checks import check_choice
from fieldwise.errors import FieldwiseError
from fieldwise.kernels import hashing
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.ranking import sampled
from fieldwise.kernels.ranking.sampled import BARRED, LANES, Samples, Sets, Step, Workspace
from fieldwise.kernels.sgd.updates import DECAY, FACTOR_ACCUMULATOR, WEIGHT, WEIGHT_ACCUMULATOR
from fieldwise.kernels.team import run_together
from fieldwise.limits import require_memory
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.objectives.item_ranking import RANKING_LOSSES
from fieldwise.rows import Rows
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Resolved, Settings, Stream, names_in
from fieldwise.training.settings.groups import CommonSettings
from fieldwise.training.solvers.base import Diverged, Solver
from fieldwise.training.solvers.ranking.lists import best_items, list_metrics
from fieldwise.training.solvers.ranking.problem import (
    FIRST_CONTEXT,
    KEPT,
    USER_ID,
    Choices,
    RankingProblem,
    ValidationLists,
)
from fieldwise.training.solvers.ranking.sides import summed

LOSSES = {"softmax": sampled.SOFTMAX, "warp": sampled.WARP, "bpr": sampled.BPR}
VALIDATION_TOP = 50  # longer than a usual list, so that chance moves its NDCG less
BATCH, N_NEGATIVES = 256, 128  # a batch's scores and vectors then stay in a core's cache
_L2 = {"softmax": 0.6, "warp": 3.5, "bpr": 0.025}  # the best on movielens-small's training file
_COUNT_POWER = 0.75  # a vector's penalty grows with this power of its feature's count
_UNKNOWN_SHARE = 0.03  # of users and items that a step sees without their id
_CONTEXT_BLANKING = (0.0, 0.5, 1.0, 1.0)  # a row draws one, as each context column's chance of being empty
_NEWEST_SHARE = 0.2  # the least share of an epoch's parameters in their running average
_FIRST_ACCUMULATOR, _FIRST_NORM = 0.01, 0.1  # small beside a first gradient and a trained vector
_ROWS_PER_CALL = 128 * BATCH  # some 50 ms, after which Ctrl-C is heard
_LARGEST_SANE = 1e3  # a factor or a mean loss beyond this means that training diverged


def loss_of(settings: Settings) -> str:
    return settings.loss or RANKING_LOSSES[0]


def chances_of(sizes: np.ndarray, n: int) -> np.ndarray:
    """Gives each item's chance of being among `n` distinct ones: in proportion to its size, but at most 1."""
    chances, is_sure = (sizes > 0).astype(float), np.zeros(len(sizes), bool)
    while np.count_nonzero(sizes) > n:
        chances = np.where(is_sure, 1, sizes * (n - is_sure.sum()) / sizes[~is_sure].sum())
        if not (chances > 1).any():
            break
        is_sure |= chances > 1
    return chances


def draw_negatives(chances: np.ndarray, n_batches: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draws systematic samples, which hold each item with exactly its chance and none twice. −1 fills a short one."""
    order = rng.permutation(len(chances))
    places = np.searchsorted(np.cumsum(chances[order]), rng.random((n_batches, 1)) + np.arange(n), "right")
    return np.append(order, -1)[places].astype(np.int32)


def _sets(rows: Rows) -> Sets:
    return Sets(rows.offsets, rows.features, rows.values)


def _padded(n: int) -> int:
    return max(-(-n // LANES), 1) * LANES


class SampledSolver(Solver):
    """Its scorer is a running average of the epochs' parameters, which evens out the noise of sampling."""

    patience = 5
    problem: RankingProblem

    def __init__(self, problem: RankingProblem, settings: Resolved, start: Model | None = None) -> None:
        self.problem, self.settings, self.sides = problem, settings, problem.sides
        self.n_features, self.n_items = self.sides.encoder.n_features, len(problem.popularity)
        k = _padded(settings.n_factors)
        require_memory(self.n_features * (k + 4) * 4 * 4, "The ranker", "Use fewer factors.")
        self.factors, self.scalars = aligned_zeros(self.n_features, k), aligned_zeros(self.n_features, 4)
        self.scalars[:, [WEIGHT_ACCUMULATOR, FACTOR_ACCUMULATOR]] = _FIRST_ACCUMULATOR
        self.counts, self.n_epochs = np.zeros(self.n_features, np.float32), 0
        self.sides.items.check(self.n_features, len(self.sides.groups))
        # Lists are judged user by user, so a user's say grows only with the root of its number of items.
        self.user_weights = np.maximum(np.diff(problem.liked.offsets), 1) ** -0.5
        if start is None:
            total = sum((chunk.weights * self.user_weights[chunk.users]).sum() for chunk in problem.chunks())
            self.mean_weight = float(total / problem.train.n_rows)
        else:
            self._adopt(start)
        self.user_weights /= self.mean_weight
        counts = self._count()
        self._draw((counts > 0) & (self.counts == 0))
        self.counts += counts
        self.scalars[:, DECAY] = settings.l2 * np.maximum(self.counts, 1e-3) ** (_COUNT_POWER - 1)
        sizes = np.sqrt(problem.popularity) if loss_of(settings) == "softmax" else np.sign(problem.popularity)
        self.chances = chances_of(sizes, N_NEGATIVES)
        self.average = Factorization.zeros(self.n_features, settings.n_factors)
        self._blend(1.0)

    @classmethod
    def title(cls, settings: Settings) -> str:
        return "ranking"

    @classmethod
    def applicable(cls, settings: Settings) -> set[str]:
        return {"model", "task", "solver", "loss"} | names_in(CommonSettings)

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        check_choice("loss", loss_of(settings), RANKING_LOSSES)
        if settings.user is None or settings.item is None:
            raise FieldwiseError("Name both the column of users and the column of items (--user and --item).")

    @classmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        return {
            "n_factors": 64,
            "learning_rate": 0.1,
            "l2": _L2[loss_of(settings)],
            "max_epochs": 100 if problem.valid and settings.early_stopping else 20,
        }

    def _count(self) -> np.ndarray:
        """For each feature, the weight of the rows that have it; a rough one where only blanking brings it."""
        counts, by_item, items, blank = (
            np.zeros(self.n_features),
            np.zeros(self.n_items),
            self.sides.items,
            self.sides.blank,
        )
        for chunk in self.problem.chunks():
            weights = chunk.weights * self.user_weights[chunk.users]
            counts += np.bincount(chunk.queries.features, weights[chunk.queries.row_of_entries()], self.n_features)
            by_item += np.bincount(chunk.items, weights, self.n_items)
        by_row = np.concatenate([(1 - _UNKNOWN_SHARE) * by_item, _UNKNOWN_SHARE * by_item])
        counts += np.bincount(items.features, by_row[items.row_of_entries()], self.n_features)
        shares = np.where(self.sides.groups[blank.fields] == USER_ID, _UNKNOWN_SHARE, np.mean(_CONTEXT_BLANKING))
        return counts + np.bincount(blank.features, shares * by_item.sum(), self.n_features)

    def _draw(self, is_new: np.ndarray) -> None:
        """New features get small random vectors, and new items' ids start part of the way to their popularity."""
        k, seed = self.settings.n_factors, np.uint64(self.settings.random_state)
        hashing.draw_factors(np.flatnonzero(is_new), seed, _FIRST_NORM / np.sqrt(max(k, 1)), k, self.factors[:, None])
        items = self.sides.items.slice(0, self.n_items)
        ids = items.where(self.sides.item_ids[items.fields] & is_new[items.features])
        self.scalars[ids.features, WEIGHT] = 0.5 * np.log1p(self.problem.popularity[ids.row_of_entries()])

    def _adopt(self, start: Model) -> None:
        old, state, moved = start.scorer, start.optimizer, self.problem.moved
        assert isinstance(old, Factorization) and moved is not None
        kept = np.flatnonzero(moved >= 0)
        at, self.mean_weight = moved[kept], state["mean_weight"]
        self.factors[at, : old.factors.shape[-1]], self.counts[at] = old.factors[0, kept, 0], state["counts"][kept]
        self.scalars[at, WEIGHT] = old.weights[0, kept]
        self.scalars[at, WEIGHT_ACCUMULATOR] = state["weight_sums"][kept]
        self.scalars[at, FACTOR_ACCUMULATOR] = state["factor_sums"][kept]

    def optimizer(self) -> dict[str, Any]:
        return {
            "counts": self.counts,
            "weight_sums": self.scalars[:, WEIGHT_ACCUMULATOR].copy(),
            "factor_sums": self.scalars[:, FACTOR_ACCUMULATOR].copy(),
            "mean_weight": self.mean_weight,
        }

    def _tables(self) -> list[np.ndarray]:
        return [self.factors, self.scalars, self.average.factors, self.average.weights]

    def state(self) -> dict[str, Any]:
        return {"tables": self._tables(), "n_epochs": self.n_epochs}

    def restore(self, state: dict[str, Any]) -> None:
        self.n_epochs = state["n_epochs"]
        for table, saved in zip(self._tables(), state["tables"], strict=True):
            table[:] = saved

    def scorer(self) -> Factorization:
        return Factorization.from_state(self.average.state())

    def finish(self) -> Factorization:
        return self.average

    def _blend(self, share: float) -> None:
        factors, weights = self.average.factors[0, :, 0], self.average.weights[0]
        for average, newest in ((factors, self.factors[:, : factors.shape[1]]), (weights, self.scalars[:, WEIGHT])):
            average += np.float32(share) * (newest - average)

    def epoch(self, number: int, progress: Progress) -> float:
        rng, loss, weight = self.settings.random(Stream.EPOCH, number), 0.0, 0.0
        for chunk in self.problem.chunks(rng):
            order = rng.permutation(len(chunk))
            negatives = draw_negatives(self.chances, -(-len(chunk) // BATCH), N_NEGATIVES, rng)
            for start in range(0, len(chunk), _ROWS_PER_CALL):
                rows = self._disguised(chunk.take(order[start : start + _ROWS_PER_CALL]), rng)
                some = negatives[start // BATCH : (start + _ROWS_PER_CALL) // BATCH]
                losses = self.learn(rows, self._sometimes_unknown(some, rng))
                loss, weight = loss + (losses * rows.weights).sum(dtype=float), weight + rows.weights.sum(dtype=float)
                progress.advance(len(rows))
        if not max(self.factors.max(), -self.factors.min(), loss / weight) < _LARGEST_SANE or not np.isfinite(loss):
            raise Diverged.at(self.settings.learning_rate)
        self.n_epochs += 1
        self._blend(max(2 / (self.n_epochs + 1), _NEWEST_SHARE))
        return float(loss / weight)

    def _sometimes_unknown(self, items: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        is_unknown = (rng.random(items.shape) < _UNKNOWN_SHARE) & (items >= 0)
        return np.where(is_unknown, items + self.n_items, items).astype(np.int32)

    def _disguised(self, rows: Choices, rng: np.random.Generator) -> Choices:
        """Some rows lose an id or their context, so that the model learns to rank without them too."""
        chances = np.empty((len(rows), max(self.sides.groups.max() + 1, FIRST_CONTEXT)))
        chances[:, KEPT], chances[:, USER_ID] = 0, _UNKNOWN_SHARE
        chances[:, FIRST_CONTEXT:] = rng.choice(_CONTEXT_BLANKING, (len(rows), 1))
        return replace(
            rows,
            queries=self.sides.blanked(rows.queries, rng.random(chances.shape) < chances),
            items=self._sometimes_unknown(rows.items, rng),
            weights=(rows.weights * self.user_weights[rows.users]).astype(np.float32),
        )

    def learn(self, rows: Choices, negatives: np.ndarray) -> np.ndarray:
        """Takes a step for each batch of `rows`, against its row of `negatives`. Returns each row's loss."""
        rows.queries.check(self.n_features, len(self.sides.groups))
        settings, k, n_rows = self.settings, self.factors.shape[1], 2 * BATCH + N_NEGATIVES
        log_chances = np.log(np.where(self.chances > 0, self.chances, self.chances.max())).astype(np.float32)
        samples = Samples(
            *(_sets(rows.queries), rows.users, rows.items, rows.weights, negatives, _sets(self.sides.items)),
            *(log_chances, _sets(self.problem.liked), np.empty(len(rows), np.float32)),
        )
        rate, per_factor = np.float32(settings.learning_rate), np.float32(1 / max(settings.n_factors, 1))
        step = Step(LOSSES[loss_of(settings)], rate, per_factor)
        shapes = (n_rows, k), (n_rows, k), (n_rows,), (n_rows,), (k, N_NEGATIVES), (BATCH, N_NEGATIVES)
        shared = [*(aligned_zeros(*shape) for shape in shapes), np.zeros(self.n_items, np.int32)]
        shared.append(np.full(self.n_features, -1, np.int32))
        longest = np.diff(rows.queries.offsets).max() + np.diff(self.sides.items.offsets).max()
        n_lines = min((BATCH + N_NEGATIVES) * longest, self.n_features)

        def train(thread: int, arrivals: np.ndarray) -> None:
            work = Workspace(*shared, np.empty(n_lines, np.int32), aligned_zeros(n_lines, k + LANES))  # type: ignore[call-arg]
            sampled.train(samples, self.factors, self.scalars, step, work, arrivals, thread)

        run_together(train, min(settings.n_threads, len(negatives), 8))
        return samples.losses

    def validate(self, valid: Any) -> float:
        """Gives one less the NDCG of the held-out rows."""
        items = summed(self.average, self.sides.items.slice(0, self.n_items), self.settings.n_threads)[0]
        items[self.problem.popularity == 0, -1] = BARRED
        validation_lists = self.problem.validation_lists
        return 1 - float(
            np.mean([_ndcg(lists, summed(self.average, lists.queries)[0], items) for lists in validation_lists])
        )


def popularity_ndcg(problem: RankingProblem) -> float:
    """Gives the validation NDCG of listing items by their number of users."""
    items = problem.popularity[:, None].astype(np.float32)
    return float(np.mean([_ndcg(lists, np.ones((len(lists.queries), 1)), items) for lists in problem.validation_lists]))


def _ndcg(lists: ValidationLists, queries: np.ndarray, items: np.ndarray) -> float:
    left = aligned_zeros(_padded(len(queries)), queries.shape[1])
    left[: len(queries), :-1], left[:, -1] = queries[:, :-1], 1

    def score(start: int, stop: int) -> np.ndarray:
        right, out = (aligned_zeros(n, _padded(stop - start)) for n in left.shape[::-1])
        right[:, : stop - start] = items[start:stop].T
        sampled.multiply(left, right, out)
        return out[: len(queries), : stop - start]

    found = best_items(score, len(items), lists.barred, VALIDATION_TOP)[0]
    return float(list_metrics(found, lists.wanted)["ndcg"].mean())
