"""Interactions, encoded for a ranker: a query for each row, and the entries of each item once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import read_weights
from fieldwise.features.vocabulary import KeyIndex, keys_of
from fieldwise.rows import Rows, end_to_end, side_by_side
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.dataset import Dataset, Examples, Piece, Store
from fieldwise.training.data.interactions import Interactions, are_in, ids_in, sets_of
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.splits import Split
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings, Stream
from fieldwise.training.solvers.ranking.sides import batch_of, fields_reading, side_of

KEPT, USER_ID, FIRST_CONTEXT = range(3)  # groups of fields
_MOST_LISTS = 2000  # after each epoch: enough to see a trend, and cheaper than the epoch


class Positives(Table):
    """The rows of `data` that are interactions: with some weight, and a target above zero unless that is the item."""

    def __init__(self, data: Labelled, user: str, item: str) -> None:
        self.data, self._ids = data, [user, item]
        self.label, self.names, self.is_text = data.table.label, data.table.names, data.table.is_text
        self.target = None if data.target == data.table.find(item) else data.target

    def hint(self) -> str:
        return self.data.table.hint()

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        for batch in self.data.batches([*names, *self._ids]):
            kept = self.weights(batch) > 0
            if self.target:
                numbers = batch.cells(self.target).numbers()
                batch.cells(self.target).reject(np.isnan(numbers), "is no target. Fill it in, or remove the row.")
                kept &= numbers > 0
            for name in self._ids:
                blank = kept & (ids_in(batch, name) == "").to_numpy()
                batch.cells(name).reject(blank, "is no id. Fill it in, or remove the row.")
            if kept.any():
                yield batch if kept.all() else batch.take(np.flatnonzero(kept))

    def weights(self, batch: Batch) -> np.ndarray:
        weights = read_weights(batch, self.data.weight)
        return np.ones(len(batch)) if weights is None else weights


@dataclass(frozen=True)
class Choices:
    """Rows in each of which a user, in a context, chose an item."""

    queries: Rows
    users: np.ndarray
    items: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.users)

    def take(self, rows: np.ndarray) -> Choices:
        return Choices(self.queries.take(rows), self.users[rows], self.items[rows], self.weights[rows])

    def packed(self) -> Examples:
        """For a store, whose targets are too coarse for ids: each row ends with its user and item as entries."""
        rows = side_by_side([(part, 0, 0) for part in (self.queries, Rows.of(self.users), Rows.of(self.items))])
        return Examples(rows, np.ones(len(self)), self.weights)

    @classmethod
    def unpacked(cls, examples: Examples) -> Choices:
        rows, ends = examples.rows, examples.rows.offsets[1:]
        is_query = np.ones(len(rows.features), bool)
        is_query[ends - 2] = is_query[ends - 1] = False
        return cls(rows.where(is_query), rows.features[ends - 2], rows.features[ends - 1], examples.weights)


class Sides:
    """Which fields are the item's and which the query's, and how rows look when an id or a context is unknown."""

    def __init__(self, encoder: Encoder, interactions: Interactions, n_threads: int) -> None:
        self.encoder, self.interactions = encoder, interactions
        users, items, names = interactions.users, interactions.items, np.array(encoder.field_names)
        self.item_fields, self.query_fields = fields_reading(encoder, items.table.columns)
        if (mixed := self.item_fields & self.query_fields).any():
            raise FieldwiseError(
                f"{listed(names[mixed].tolist())} depends on both the item and the user or context, "
                "so a ranker cannot score all items at once. Remove it: the factors already pair the two."
            )
        if not self.item_fields.any():
            raise FieldwiseError(f"Nothing describes the items. Do not ignore the column {quoted(items.name)}.")
        declared = {name: coder.kind for coder in encoder.coders for name in coder.field_names}
        is_id, is_history = (
            np.array([isinstance(declared.get(name), kind) for name in names])
            for kind in (kinds.Categorical, kinds.History)
        )
        self.has_history = bool(is_history.any())
        self.groups = np.where(is_id & fields_reading(encoder, [users.name])[0], USER_ID, KEPT)
        context = [name for name in encoder.sources if name not in users.table and name not in items.table]
        for group, column in enumerate(context, FIRST_CONTEXT):
            self.groups[fields_reading(encoder, [column])[0] & ~is_history] = group
        self.has_context = bool((self.groups >= FIRST_CONTEXT).any())

        nothing = batch_of(encoder, {items.name: items.ids.clear(1)}, "an unknown row")
        self.blank = side_of(encoder, nothing, self.query_fields & (self.groups != KEPT))
        self.item_ids = is_id & fields_reading(encoder, [items.name])[0]
        catalogue = batch_of(encoder, items.table.to_dict(), "the catalogue, item")
        known = side_of(encoder, catalogue, self.item_fields, n_threads)
        no_id = side_of(encoder, nothing, self.item_ids).take(np.zeros(len(items), int))
        unknown = side_by_side([(known.where(~self.item_ids[known.fields]), 0, 0), (no_id, 0, 0)])
        self.items = end_to_end([known, unknown])  # each item, and then each as if its id were new

    def blanked(self, queries: Rows, is_blank: np.ndarray) -> Rows:
        """Gives `queries` as if the groups of fields that `is_blank[row, group]` picks came from empty cells."""
        blanks = self.blank.take(np.zeros(len(queries), int))
        dropped, added = (is_blank[rows.row_of_entries(), self.groups[rows.fields]] for rows in (queries, blanks))
        return side_by_side([(queries.where(~dropped), 0, 0), (blanks.where(added), 0, 0)])

    def without_context(self, queries: Rows) -> Rows:
        is_context = np.arange(self.groups.max() + 1) >= FIRST_CONTEXT
        return self.blanked(queries, np.broadcast_to(is_context, (len(queries), len(is_context))))

    def encode(
        self, table: Positives, store: Store, split: Split | None, settings: Settings, progress: Progress
    ) -> tuple[Dataset, Dataset]:
        """Gives rows to train on and rows held out. Unknown users get numbers past the roster; unknown items go."""
        kept: list[Piece] = []
        held: list[Piece] = []
        roster, items, strangers = self.interactions.users, self.interactions.items, KeyIndex()
        for batch in table.batches([*self.encoder.sources, roster.name, items.name, *(split.columns if split else ())]):
            ids = ids_in(batch, roster.name)
            users = roster.find(ids)
            users[users < 0] = len(roster) + strangers.add(keys_of(ids)[users < 0])
            queries = side_of(self.encoder, batch, self.query_fields, settings.n_threads)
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

    def unsplit(self) -> RankingProblem:
        self.train.release()
        return replace(self, train=self.all_rows(), valid=None, is_split=False)

    def chunks(self, rng: np.random.Generator | None = None) -> Iterator[Choices]:
        return map(Choices.unpacked, self.train.chunks(rng))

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
    def validation_lists(self) -> list[ValidationLists]:
        """Lists to validate on: one for each user with no context, and with a context one for each row."""
        if self.valid is None or not self.valid.n_rows:
            return []
        held = Choices.unpacked(self.valid.whole)
        held = held.take(
            np.flatnonzero(~are_in(self.liked, held.users, held.items) & (self.popularity[held.items] > 0))
        )
        validation_lists = []
        if not self.sides.has_history:  # which would show one held-out item to the list that wants another
            users, firsts, lists = np.unique(held.users, return_index=True, return_inverse=True)
            queries = self.sides.without_context(held.queries.take(firsts))
            validation_lists.append(self._sampled_lists(queries, users, sets_of(lists, held.items, len(users))))
        if self.sides.has_history or self.sides.has_context:
            validation_lists.append(self._sampled_lists(held.queries, held.users, Rows.of(held.items)))
        return validation_lists if len(held) else []

    def _sampled_lists(self, queries: Rows, users: np.ndarray, wanted: Rows) -> ValidationLists:
        some = np.random.default_rng(0).permutation(len(users))[:_MOST_LISTS]
        return ValidationLists(
            queries.take(some), self.liked.take(np.minimum(users[some], len(self.liked) - 1)), wanted.take(some)
        )


@dataclass(frozen=True)
class ValidationLists:
    """For each list: its query, the items that it may not hold, and those that it should."""

    queries: Rows
    barred: Rows
    wanted: Rows
