"""Trains a ranker by AdaGrad against sampled negatives. docs/internals/rankers.md states the objective."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.kernels import hashing
from fieldwise.kernels.crowding import Crowding
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.ranking import losses, sampled
from fieldwise.kernels.ranking.sampled import Gradients, Samples, Sets, Step, Vectors, Workspace
from fieldwise.kernels.ranking.vectors import LANES, padded, spaced_zeros
from fieldwise.kernels.sgd.updates import DECAY, FACTOR_ACCUMULATOR, WEIGHT, WEIGHT_ACCUMULATOR
from fieldwise.kernels.team import run_together
from fieldwise.limits import require_memory
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.rows import Rows
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings, Stream
from fieldwise.training.solvers.base import Diverged
from fieldwise.training.solvers.ranking.base import RankingSolver, loss_of
from fieldwise.training.solvers.ranking.problem import RankingProblem
from fieldwise.training.solvers.ranking.sampling import Groups, chances_of, draw_groups, draw_negatives
from fieldwise.training.solvers.ranking.sides import FIRST_CONTEXT, KEPT, USER_ID

LOSSES = {"softmax": losses.SOFTMAX, "warp": losses.WARP, "bpr": losses.BPR}
BATCH = 256  # queries; a batch's scores and vectors then stay in a core's cache
_LARGEST_GROUP = 4  # on gowalla, 8 rows to a query saved less time than the further epochs took
_FEWEST_STEPS = 64  # in an epoch: rows are not grouped so far that it has fewer
MANY_ROWS = 200_000  # from these on, epochs are dear, and validation is steady enough to stop on sooner
_HASTY_GAIN = 0.01  # in NDCG, relative: the epochs that then each gain less would double the time, for about 1% in all
_L2 = {"softmax": 0.6, "warp": 3.5, "bpr": 0.025}  # the best on movielens-small's training file
_UNKNOWN_SHARE = 0.03  # of users and items that a step sees without their id: enough to train one vector
_CONTEXT_BLANKING = (0.0, 0.5, 1.0, 1.0)  # a query draws one, as each context column's chance of being empty
_NEWEST_SHARE = 0.2  # the least share of an epoch's parameters in their running average
_FIRST_ACCUMULATOR, _FIRST_NORM = 0.01, 0.1  # small beside a first gradient and a trained vector
_FIRST_ID_NORM = 1.0  # in a large fit, whose epochs wear the noise away, and would otherwise go on growing the vectors
_BATCHES_PER_CALL = 128  # some 50 ms, after which Ctrl-C is heard
_MOST_THREADS = 8  # with more, each would have too little to do between barriers
_LARGEST_SANE = 1e3  # a factor or a mean loss beyond this means that training diverged


def _sets(rows: Rows) -> Sets:
    return Sets(rows.offsets, rows.features, rows.values)


def group_size_for(problem: RankingProblem, settings: Settings) -> int:
    """Gives how many rows of one query share its scores of the negatives. Only the softmax shares all that work."""
    if loss_of(settings) != "softmax":
        return 1
    keys = next(problem.chunks()).query_keys
    rows_per_query, affordable = len(keys) // (keys.max() + 1), problem.train.n_rows // (_FEWEST_STEPS * BATCH)
    return int(max(min(rows_per_query, affordable, _LARGEST_GROUP), 1))


class SampledSolver(RankingSolver):
    """Its scorer is a running average of the epochs' parameters, which evens out the noise of sampling."""

    def __init__(self, problem: RankingProblem, settings: Resolved, start: Model | None = None) -> None:
        self.problem, self.settings, self.sides = problem, settings, problem.sides
        self.n_features, self.n_items = self.sides.encoder.n_features, len(problem.popularity)
        k, self._crowding = padded(settings.n_factors), Crowding()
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
        self.group_size, counts = group_size_for(problem, settings), self._count()
        self._draw((counts > 0) & (self.counts == 0))
        self.counts += counts
        self.scalars[:, DECAY] = settings.l2 * np.maximum(self.counts, 1e-3) ** (settings.l2_exponent - 1)
        self.n_negatives = 256 if self.group_size > 2 else 128  # Groups leave time for more.
        self._is_hasty = problem.train.n_rows >= MANY_ROWS and settings.effort != "high" and not settings.patience
        self.patience = 2 if self._is_hasty else 5
        sizes = np.sqrt(problem.popularity) if loss_of(settings) == "softmax" else np.sign(problem.popularity)
        self.chances = chances_of(sizes, self.n_negatives)
        self._log_chances = np.log(np.where(self.chances > 0, self.chances, self.chances.max())).astype(np.float32)
        self._work = self._workspace()
        self.average = Factorization.zeros(self.n_features, settings.n_factors)
        self._blend(1.0)

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        if settings.confidence != AUTO:
            raise FieldwiseError('confidence is a setting of iALS. Remove it, or give solver="ials" (--solver ials).')

    @classmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        assert isinstance(problem, RankingProblem)
        return {
            "solver": "adagrad",
            "n_factors": 64,
            "learning_rate": (1 + group_size_for(problem, settings)) / 20,  # Groups make fewer steps, so longer ones.
            "l2": _L2[loss_of(settings)],
            "l2_exponent": 0.75,
            "max_epochs": 100 if problem.valid and settings.early_stopping else 20,
        }

    def least_gain(self, losses: list[float]) -> float:
        return _HASTY_GAIN * (1 - min(losses, default=1)) * self._is_hasty

    def scale_penalty(self, factor: float) -> None:
        self.scalars[:, DECAY] *= np.float32(factor)

    def _workspace(self) -> Workspace:
        k, n_negatives = self.factors.shape[1], self.n_negatives

        def vectors(n_rows: int, n_gradients: int) -> Vectors:
            return Vectors(spaced_zeros(n_rows, k), spaced_zeros(n_gradients, k), aligned_zeros(n_rows))

        return Workspace(
            queries=vectors(BATCH, BATCH),
            positives=vectors(BATCH * self.group_size, 2),
            negatives=vectors(n_negatives, n_negatives),
            columns=spaced_zeros(k, n_negatives),
            scores=spaced_zeros(BATCH, n_negatives),
            slots=np.zeros(self.n_items, np.int32),
            lines=np.full(self.n_features, -1, np.int32),
        )

    def _count(self) -> np.ndarray:
        """Gives, for each feature, the weight of the rows that have it; a rough one where only blanking brings it."""
        counts, by_item = np.zeros(self.n_features), np.zeros(self.n_items)
        items, blank = self.sides.items, self.sides.blank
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
        hashing.draw_factors(
            np.flatnonzero(is_new), seed, _FIRST_NORM / np.sqrt(max(k, 1)), k, 0, self.factors[:, None]
        )
        if self.group_size > 1 and self.problem.moved is None:
            id_features = [rows.features[fields[rows.fields]] for rows, fields in self.sides.ids()]
            self.factors[np.unique(np.concatenate(id_features))] *= np.float32(_FIRST_ID_NORM / _FIRST_NORM)
        items = self.sides.catalogue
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
        """Moves the average towards the newest parameters, unless they have diverged."""
        weights = self.average.weights[0]
        weights += np.float32(share) * (self.scalars[:, WEIGHT] - weights)
        if not sampled.blend(self.average.factors[0, :, 0], self.factors, np.float32(share), _LARGEST_SANE):
            raise Diverged.at(self.settings.learning_rate)

    def epoch(self, number: int, progress: Progress) -> float:
        rng, loss, weight = self.settings.random(Stream.EPOCH, number), 0.0, 0.0
        for chunk in self.problem.chunks(rng):
            if self.group_size > 1:
                chunk = chunk.in_order_of_query
            order, firsts, sizes = draw_groups(chunk.query_keys, self.group_size, rng)
            negatives = draw_negatives(self.chances, -(-len(firsts) // BATCH), self.n_negatives, rng)
            for batch in range(0, len(negatives), _BATCHES_PER_CALL):
                some = np.s_[batch * BATCH : (batch + _BATCHES_PER_CALL) * BATCH]
                groups = self._disguised(Groups.of(chunk, order, firsts[some], sizes[some]), rng)
                against = self._sometimes_unknown(negatives[batch : batch + _BATCHES_PER_CALL], rng)
                loss += (self.learn(groups, against) * groups.weights).sum(dtype=float)
                weight += groups.weights.sum(dtype=float)
                progress.advance(len(groups.items))
        if not loss / weight < _LARGEST_SANE:
            raise Diverged.at(self.settings.learning_rate)
        self.n_epochs += 1
        self._blend(max(2 / (self.n_epochs + 1), _NEWEST_SHARE))
        return float(loss / weight)

    def _sometimes_unknown(self, items: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        is_unknown = (rng.random(items.shape) < _UNKNOWN_SHARE) & (items >= 0)
        return np.where(is_unknown, items + self.n_items, items).astype(np.int32)

    def _disguised(self, groups: Groups, rng: np.random.Generator) -> Groups:
        """Takes an id or the context from some rows, so that the model learns to rank without them too."""
        chances = np.empty((len(groups), max(self.sides.groups.max() + 1, FIRST_CONTEXT)))
        chances[:, KEPT], chances[:, USER_ID] = 0, _UNKNOWN_SHARE
        chances[:, FIRST_CONTEXT:] = rng.choice(_CONTEXT_BLANKING, (len(groups), 1))
        user_weights = np.repeat(self.user_weights[groups.users], np.diff(groups.starts))
        return replace(
            groups,
            queries=self.sides.blanked(groups.queries, rng.random(chances.shape) < chances),
            items=self._sometimes_unknown(groups.items, rng),
            weights=(groups.weights * user_weights).astype(np.float32),
        )

    def learn(self, groups: Groups, negatives: np.ndarray) -> np.ndarray:
        """Takes a step for each batch of `groups`, against its row of `negatives`. Returns each positive's loss."""
        groups.queries.check(self.n_features, len(self.sides.groups))
        settings, work = self.settings, self._work
        samples = Samples(
            queries=_sets(groups.queries),
            users=groups.users,
            starts=groups.starts,
            positives=groups.items,
            weights=groups.weights,
            negatives=negatives,
            items=_sets(self.sides.items),
            log_chances=self._log_chances,
            liked=_sets(self.problem.liked),
            losses=np.empty(len(groups.items), np.float32),
        )
        rate, per_factor = np.float32(settings.learning_rate), np.float32(1 / max(settings.n_factors, 1))
        step = Step(LOSSES[loss_of(settings)], rate, per_factor)
        query_entries = BATCH * np.diff(groups.queries.offsets).max()
        item_entries = (len(work.positives.sums) + self.n_negatives) * np.diff(self.sides.items.offsets).max()
        n_lines = min(query_entries + item_entries, self.n_features)

        def train(thread: int, team: np.ndarray) -> None:
            lines = aligned_zeros(n_lines, self.factors.shape[1] + LANES)
            gradients = Gradients(np.empty(n_lines, np.int32), lines, aligned_zeros(2 * self.n_negatives))
            sampled.train(samples, self.factors, self.scalars, step, work, gradients, team, thread)

        n_threads = self._crowding.usable(min(settings.n_threads, len(negatives), _MOST_THREADS))
        with self._crowding.watching(n_threads):
            run_together(train, n_threads)
        return samples.losses
