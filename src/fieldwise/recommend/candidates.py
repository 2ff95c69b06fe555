"""Which items a list may hold: those on offer, for all users or for each, less those that are barred."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from fieldwise.features.vocabulary import KeyIndex
from fieldwise.recommend import inputs
from fieldwise.recommend.recommender import Candidates, Recommender
from fieldwise.rows import Rows, offsets_of
from fieldwise.tables.interaction_matrices import as_pairs
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.interactions import are_in, ids_in, sets_of

_PAIRS_PER_BLOCK = 2**15  # whose vectors take some tens of megabytes


def places_among(candidates: Candidates, recommender: Recommender, ids: pl.Series) -> np.ndarray:
    """Finds where each canonical id stands among the candidates, or −1."""
    if candidates.is_catalogue:
        return recommender.items.find(ids)
    items = recommender.items
    return KeyIndex(items.keys_of(ids_in(candidates.batch, items.name))).find(items.keys_of(ids))


def are_named(candidates: Candidates, recommender: Recommender, ids: pl.Series) -> np.ndarray:
    """Tells whether each candidate is one of the canonical ids."""
    is_named = np.zeros(len(candidates) + 1, bool)  # The last is for ids that are not on offer.
    if len(ids):
        is_named[places_among(candidates, recommender, ids)] = True
    return is_named[:-1]


class Askers:
    """The distinct users of some queries, numbered."""

    def __init__(self, recommender: Recommender, queries: Batch) -> None:
        self._users, self._index = recommender.users, KeyIndex()
        ids = ids_in(queries, self._users.name)
        self.of_query = self._index.add(self._users.keys_of(ids))
        self.numbers = np.empty(len(self), np.int32)  # in the roster, or −1
        self.numbers[self.of_query] = recommender.users.find(ids)

    def __len__(self) -> int:
        return self._index.size

    def find(self, rows: Batch) -> np.ndarray:
        """Gives the number of each row's user, or −1."""
        return self._index.find(self._users.keys_of(ids_in(rows, self._users.name)))


class Bars:
    """The items that each query's list must not hold. Its methods take some items, and work in their places."""

    def __init__(self, recommender: Recommender, queries: Batch, numbers: np.ndarray) -> None:
        """`numbers` are the users whose items of training are barred, with −1 for none."""
        self._recommender, self._queries, self._numbers = recommender, queries, numbers
        self._pairs: list[Batch] = []
        self._for_all = pl.Series(dtype=pl.String)

    def add(self, table: Table) -> None:
        """Bars each row's item for its user; or with no column of users, for all."""
        user, item = self._recommender.users.name, self._recommender.items.name
        if table.find(user):
            self._pairs.append(inputs.whole(table, [user, item]))
        else:
            self._for_all = pl.concat([self._for_all, ids_in(inputs.whole(table, [item]), item)])

    def for_all(self, items: Candidates) -> np.ndarray:
        """Tells whether each item is barred from every list."""
        return are_named(items, self._recommender, self._for_all)

    def for_each(self, items: Candidates) -> Rows:
        """Gives each query's other barred items."""
        recommender = self._recommender
        barred = recommender.seen_by(self._numbers, items)
        if not self._pairs:
            return barred
        askers, lists, places = Askers(recommender, self._queries), [barred.row_of_entries()], [barred.features]
        for rows in self._pairs:
            found = places_among(items, recommender, ids_in(rows, recommender.items.name))
            more = sets_of(askers.find(rows), found, len(askers)).take(askers.of_query)
            lists.append(more.row_of_entries())
            places.append(more.features)
        return sets_of(np.concatenate(lists), np.concatenate(places), len(self._queries))


def own_candidates(
    recommender: Recommender, queries: Batch, table: Table, keep: Sequence[str], bars: Bars, n_threads: int
) -> Iterator[tuple[np.ndarray, Candidates]]:
    """Yields, for a table with a row for each user and candidate, blocks of pairs: their queries and their items.

    A query's pairs are all in one block, in the order of the table, and without repeats or barred items.
    """
    user, item = recommender.users.name, recommender.items.name
    rows, askers = recommender.candidate_rows(table, [user, *keep]), Askers(recommender, queries)
    ids, owners = ids_in(rows, item), askers.find(rows)
    places, distinct = KeyIndex().add(recommender.items.keys_of(ids)), recommender.items.firsts(ids)
    items = Candidates(rows.take(distinct), recommender.items.find(ids.gather(distinct)), None)
    barred, is_open = bars.for_each(items), ~bars.for_all(items)

    firsts = np.unique(owners.astype(np.int64) << 32 | places, return_index=True)[1]
    firsts = firsts[(owners[firsts] >= 0) & is_open[places[firsts]]]
    offered = sets_of(owners[firsts], firsts, len(askers))  # each asker's rows of the table
    block_of_query = offsets_of(np.diff(offered.offsets)[askers.of_query])[:-1] // _PAIRS_PER_BLOCK
    for some in np.split(np.arange(len(queries)), np.flatnonzero(np.diff(block_of_query)) + 1):
        pairs = offered.take(askers.of_query[some])
        pairs = pairs.where(~are_in(barred.take(some), pairs.row_of_entries(), places[pairs.features]))
        if len(pairs.features):
            yield some[pairs.row_of_entries()], recommender.candidates_of(rows.take(pairs.features), n_threads)


def table_of_items(recommender: Recommender, given: Any) -> Table:
    """Opens ids of items, a table of them, or pairs of a user and an item: as a table, tuples or a matrix."""
    user, item = recommender.users.name, recommender.items.name
    if isinstance(given, set | frozenset | Iterator):
        given = list(given)
    if isinstance(given, list | tuple) and given and all(isinstance(pair, tuple) and len(pair) == 2 for pair in given):
        given = {user: [pair[0] for pair in given], item: [pair[1] for pair in given]}
    is_ids = isinstance(given, str | list | tuple)  # Text is an id, and never the name of a file.
    return inputs.table_of_ids(given if is_ids else as_pairs(given, user, item), item)
