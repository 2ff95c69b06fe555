"""Interactions, encoded for a ranker: a query for each row, and the entries of each item once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fieldwise.features.vocabulary import KeyIndex
from fieldwise.rows import Rows
from fieldwise.training.data.dataset import Dataset, Piece, Store
from fieldwise.training.data.interactions import ids_in, sets_of
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.splits import Split
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings, Stream
from fieldwise.training.solvers.ranking.choices import Choices, Positives
from fieldwise.training.solvers.ranking.holdout import UserSplit
from fieldwise.training.solvers.ranking.sides import Sides, side_of
from fieldwise.training.solvers.ranking.validation import Validation, measure_of


def encode(
    sides: Sides,
    table: Positives,
    store: Store,
    split: Split | UserSplit | None,
    settings: Settings,
    progress: Progress,
) -> tuple[Dataset, Dataset]:
    """Gives rows to train on and rows held out. Unknown users get numbers past the roster; unknown items go."""
    kept: list[Piece] = []
    held: list[Piece] = []
    encoder, roster, items, strangers = sides.encoder, sides.interactions.users, sides.interactions.items, KeyIndex()
    for batch in table.batches([*encoder.sources, roster.name, items.name, *(split.columns if split else ())]):
        ids = ids_in(batch, roster.name)
        users = roster.find(ids)
        users[users < 0] = len(roster) + strangers.add(roster.keys_of(ids)[users < 0])
        queries = side_of(encoder, batch, sides.query_fields, settings.n_threads)
        choices = Choices(queries, users, items.find(ids_in(batch, items.name)), table.weights(batch))
        is_held = split.held_out(batch, users) if split else np.zeros(len(batch), bool)
        for pieces, rows in ((kept, ~is_held), (held, is_held)):
            order = settings.random(Stream.SHUFFLE).permutation(np.flatnonzero(rows & (choices.items >= 0)))
            pieces += store.write(choices.take(order).packed())
        progress.advance(len(batch))
    return Dataset(store, kept), Dataset(store, held)


@dataclass(kw_only=True)
class RankingProblem(Problem):
    sides: Sides
    all_rows: Callable[[], Dataset]  # encodes them anew, so that a refit has the bits of a fit that holds none out
    eval_metric: str | None = None

    def unsplit(self) -> RankingProblem:
        self.train.release()
        return replace(self, train=self.all_rows(), valid=None, is_split=False)

    def chunks(self, rng: np.random.Generator | None = None) -> Iterator[Choices]:
        for chunk in self.train.chunks(rng):
            if Choices not in chunk.groupings:
                chunk.groupings[Choices] = Choices.unpacked(chunk)  # type: ignore[assignment]
            yield chunk.groupings[Choices]  # type: ignore[misc]

    @cached_property
    def liked(self) -> Rows:
        """Each user's items, and then a stranger's, in all rows so far that were not held out."""
        seen = self.sides.interactions.seen
        if not self.is_split:
            return seen
        users, items = np.hstack([np.stack([chunk.users, chunk.items]) for chunk in self.chunks()])
        return sets_of(users, items, len(seen))

    @cached_property
    def popularity(self) -> np.ndarray:
        return np.bincount(self.liked.features, minlength=len(self.sides.interactions.items))

    @cached_property
    def pair_weights(self) -> np.ndarray:
        """For each entry of `liked`, the total weight of the training rows of that user and item."""
        keys, weights = pair_keys(self.liked), np.zeros(len(self.liked.features), np.float32)
        for chunk in self.chunks():
            wanted = chunk.users.astype(np.int64) << 32 | chunk.items
            order = np.argsort(wanted)  # A search in order stays in the cache.
            weights += np.bincount(np.searchsorted(keys, wanted[order]), chunk.weights[order], len(keys))
        return weights

    @cached_property
    def validation(self) -> Validation | None:
        """The lists that the held-out rows ask for, if any."""
        if self.valid is None or not self.valid.n_rows:
            return None
        lists = Validation.of(self.sides, Choices.unpacked(self.valid.whole), self.liked, self.popularity)
        metric, top = measure_of(self.eval_metric)
        return lists and replace(lists, metric=metric, top=top)


def pair_keys(sets: Rows) -> np.ndarray:
    """Numbers each pair of an owner and a member, in rising order."""
    return sets.row_of_entries() << 32 | sets.features
