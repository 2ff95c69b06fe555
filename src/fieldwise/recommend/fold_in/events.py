"""Picks out of `seen` the rows that a model can learn something from about the users of a request."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from fieldwise.errors import quoted, warn
from fieldwise.features.target import read_weights
from fieldwise.recommend import inputs
from fieldwise.recommend.candidates import Askers
from fieldwise.recommend.recommender import Recommender
from fieldwise.rows import Rows
from fieldwise.tables.interaction_matrices import InteractionMatrix
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.interactions import are_in, ids_in, sets_of


class User(NamedTuple):
    number: int  # in the roster, or −1
    events: np.ndarray  # its rows among the events
    queries: np.ndarray  # and among the queries


@dataclass(frozen=True)
class Events:
    rows: Batch
    ids: pl.Series  # of each row's user
    users: np.ndarray  # its number in the roster, or −1
    items: np.ndarray  # likewise
    weights: np.ndarray
    events_of: Rows  # for each distinct user of the queries
    queries_of: Rows

    def by_user(self) -> Iterator[User]:
        for asker in np.flatnonzero(np.diff(self.events_of.offsets)).tolist():
            events, queries = (sets.slice(asker, asker + 1).features for sets in (self.events_of, self.queries_of))
            yield User(int(self.users[events[0]]), events, queries)


def fresh_events(recommender: Recommender, queries: Batch, seen: Table) -> Events:
    """Keeps the rows of the queries' users with items that are new to them. A ranker can use only known items."""
    model, user, item = recommender.model, recommender.users.name, recommender.items.name
    target, is_ranker = model.target, model.target.task == "ranking"
    weight = target.weight if is_ranker and target.weight and seen.find(target.weight) else None
    wanted = [*model.encoder.sources, *recommender.query_columns, target.name]
    rows = inputs.whole(seen, [user, item, *filter(seen.find, wanted), *filter(None, [weight])])
    weights = seen.weights if isinstance(seen, InteractionMatrix) else read_weights(rows, weight)
    weights = np.ones(len(rows)) if weights is None else weights

    askers, ids = Askers(recommender, queries), ids_in(rows, user)
    owners, users, items = askers.find(rows), recommender.users.find(ids), recommender.items.find(ids_in(rows, item))
    is_fresh = (owners >= 0) & (ids != "").to_numpy() & (weights > 0)
    trained_on = recommender.seen_by(askers.numbers, recommender.catalogue)
    is_fresh &= ~are_in(trained_on, owners, items)
    if is_ranker:
        is_fresh &= items >= 0
        if target.name in rows.columns and target.name != item:
            is_fresh &= rows.cells(target.name).numbers() > 0
    elif not seen.find(target.name):
        if (is_fresh & (users < 0)).any():
            warn(f"{seen.label} has no column {quoted(target.name)}, so new users cannot be fitted to its rows.")
        is_fresh[:] = False
    else:  # A known user's row with no outcome yet only keeps its item out of the list.
        is_fresh &= (users < 0) | (rows.cells(target.name).texts() != "").to_numpy()

    kept = np.flatnonzero(is_fresh)
    events_of = sets_of(owners[kept], np.arange(len(kept)), len(askers))
    queries_of = sets_of(askers.of_query, np.arange(len(queries)), len(askers))
    return Events(rows.take(kept), ids.gather(kept), users[kept], items[kept], weights[kept], events_of, queries_of)
