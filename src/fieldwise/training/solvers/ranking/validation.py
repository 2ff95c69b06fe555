"""Measures a ranker in training, by the NDCG of lists over the whole catalogue."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.ranking.losses import MASKED
from fieldwise.kernels.ranking.products import multiply
from fieldwise.kernels.ranking.vectors import padded
from fieldwise.kernels.team import run_each
from fieldwise.models.factorization import Factorization
from fieldwise.rows import Rows
from fieldwise.training.data.interactions import are_in, sets_of
from fieldwise.training.monitor import name_and_depth
from fieldwise.training.solvers.ranking.choices import Choices
from fieldwise.training.solvers.ranking.lists import best_items, list_metrics
from fieldwise.training.solvers.ranking.sides import Sides, summed

TOP = 50  # longer than a usual list, so that chance moves its NDCG less
_MOST_LISTS = 8000  # two models' NDCGs on these differ by chance by about 0.5%
_FEWEST_LISTS = 2000  # are enough to follow one run, whose epochs err alike
_SCORES_PER_EPOCH = 30_000_000  # take less time than an epoch on a million rows
_QUERIES, _ITEMS = 256, 320  # a block's scores stay in the cache; rows of 2ⁿ floats would collide there


def measure_of(eval_metric: Any) -> tuple[str, int]:
    """Gives the metric by which lists are validated, and their length."""
    if callable(eval_metric):
        raise FieldwiseError("A ranker's eval_metric is a name, such as 'recall@20', and cannot be a function.")
    name, depth = name_and_depth(eval_metric or "ndcg", ("ndcg", "recall", "mrr", "hit_rate"))
    return name, depth or TOP


def _lists_per_epoch(n_items: int) -> int:
    return int(np.clip(_SCORES_PER_EPOCH // n_items, _FEWEST_LISTS, _MOST_LISTS))


def lists_per_trial(n_items: int) -> int:
    return min(2 * _lists_per_epoch(n_items), _MOST_LISTS)


@dataclass(frozen=True)
class Lists:
    """For each list, in random order: its query, its row of `liked`, and the items that it should hold."""

    queries: Rows
    users: np.ndarray
    wanted: Rows


@dataclass(frozen=True)
class Validation:
    """One list for each user, with no context; and where rows have a context, one for each row too."""

    kinds: list[Lists]
    catalogue: Rows
    liked: Rows
    popularity: np.ndarray
    metric: str = "ndcg"  # An eval_metric takes the place of the NDCG wherever that is named.
    top: int = TOP

    @classmethod
    def of(cls, sides: Sides, held: Choices, liked: Rows, popularity: np.ndarray) -> Validation | None:
        held = held.take(np.flatnonzero(~are_in(liked, held.users, held.items) & (popularity[held.items] > 0)))
        if not len(held):
            return None

        def shuffled(queries: Rows, users: np.ndarray, wanted: Rows) -> Lists:
            order, stranger = np.random.default_rng(0).permutation(len(users)), len(liked) - 1
            return Lists(queries.take(order), np.minimum(users[order], stranger), wanted.take(order))

        kinds = []
        if not sides.has_history:  # which would show one held-out item to the list that wants another
            users, firsts, lists = np.unique(held.users, return_index=True, return_inverse=True)
            queries = sides.without_context(held.queries.take(firsts))
            kinds.append(shuffled(queries, users, sets_of(lists, held.items, len(users))))
        if sides.has_history or sides.has_context:
            kinds.append(shuffled(held.queries, held.users, Rows.of(held.items)))
        return cls(kinds, sides.catalogue, liked, popularity)

    @property
    def lists_per_epoch(self) -> int:
        return _lists_per_epoch(len(self.popularity))

    def ndcg(self, fm: Factorization, most_lists: int, n_threads: int) -> float:
        """Gives the mean over the kinds of list, each measured on its first `most_lists`."""
        items, ndcgs = summed(fm, self.catalogue, n_threads)[0], []
        items[self.popularity == 0, -1] = MASKED
        for lists in self.kinds:
            queries = summed(fm, lists.queries.slice(0, most_lists), n_threads)[0]
            queries[:, -1] = 1
            ndcgs.append(self._ndcg(lists, queries, items, n_threads))
        return float(np.mean(ndcgs))

    def popularity_ndcg(self) -> float:
        """Gives an epoch's measure for lists by each item's number of users."""
        items = self.popularity[:, None].astype(np.float32)
        ones = (np.ones((min(len(lists.users), self.lists_per_epoch), 1)) for lists in self.kinds)
        return float(np.mean([self._ndcg(*pair, items, 1) for pair in zip(self.kinds, ones, strict=True)]))

    def _ndcg(self, lists: Lists, queries: np.ndarray, items: np.ndarray, n_threads: int) -> float:
        """Scores by a kernel, since the last bits of BLAS, and so the order of near ties, depend on its threads."""
        blocks = aligned_zeros(-(-len(items) // _ITEMS), items.shape[1], _ITEMS)
        for number, block in enumerate(blocks):
            some = items[number * _ITEMS : (number + 1) * _ITEMS]
            block[:, : len(some)] = some.T

        def best_of(first: int) -> np.ndarray:
            n_lists = min(_QUERIES, len(queries) - first)
            left, scores = aligned_zeros(padded(n_lists), queries.shape[1]), aligned_zeros(padded(n_lists), _ITEMS)
            left[:n_lists] = queries[first : first + n_lists]

            def score(start: int, stop: int) -> np.ndarray:
                multiply(left, blocks[start // _ITEMS], scores)
                return scores[:n_lists, : stop - start]

            barred = self.liked.take(lists.users[first : first + n_lists])
            return best_items(score, len(items), barred, self.top, n_lists * _ITEMS)[0]

        found = np.concatenate(run_each(best_of, range(0, len(queries), _QUERIES), n_threads))
        return float(list_metrics(found, lists.wanted.slice(0, len(queries)))[self.metric].mean())
