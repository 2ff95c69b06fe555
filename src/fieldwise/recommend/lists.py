"""The best items for users, from any model. docs/recommending.md has the rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError, listed
from fieldwise.features.vocabulary import KeyIndex
from fieldwise.models.model import Model
from fieldwise.recommend.fold_in import fold_in
from fieldwise.recommend.inputs import whole
from fieldwise.recommend.recommender import Candidates, Recommender, recommender_of
from fieldwise.rows import Rows
from fieldwise.tables.sources import open_table
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.interactions import ids_in, sets_of


def recommend(model: Model, users: Any = None, top: int = 10, **options: Any) -> pl.DataFrame:
    """Gives the lists of `recommend_in_blocks` as one frame."""
    return pl.concat(recommend_in_blocks(model, users, top, **options))


def recommend_in_blocks(
    model: Model,
    users: Any = None,
    top: int = 10,
    *,
    context: Mapping[str, Any] | None = None,
    candidates: Any = None,
    keep: Sequence[str] = (),
    seen: Any = None,
    include_seen: bool = False,
    user: str | None = None,
    item: str | None = None,
    n_threads: int = 1,
) -> Iterator[pl.DataFrame]:
    """Yields one or more frames of the user, the item, the columns in `keep`, "rank" from 1, and "score".

    `users` and `candidates` are each an id, several, or a table that may also describe them; by default all
    that the model knows. `seen` is rows that the model was not trained on.
    """
    check_number("top", top, 1, whole=True)
    keep, seen = columns_to_keep(keep, candidates), None if seen is None else open_table(seen)
    recommender = recommender_of(model, n_threads, seen, user, item)
    user, item = recommender.users.name, recommender.items.name
    check_result_names([user, item, *keep, "rank", "score"])
    queries, numbers = recommender.queries(users, context)
    offered = recommender.candidates(candidates, keep, n_threads)
    vectors = query_vectors(recommender, queries, numbers, seen, n_threads) if recommender.has_vectors else None
    barred = recommender.seen_by(np.full(len(queries), -1) if include_seen else numbers, offered)
    if seen is not None and not include_seen:
        barred = _also_barred(recommender, barred, queries, offered, seen)

    def frame(rows: np.ndarray, places: np.ndarray, scores: np.ndarray) -> pl.DataFrame:
        lists, ranks = np.nonzero(places >= 0)
        columns = {user: queries.columns[user].gather(rows[lists])}
        columns |= {name: offered.batch.columns[name].gather(places[lists, ranks]) for name in (item, *keep)}
        return pl.DataFrame(columns | {"rank": ranks + 1, "score": scores[lists, ranks]})

    if not len(queries) or not len(offered):
        yield frame(np.arange(0), np.empty((0, 0), int), np.empty((0, 0)))
    for block in recommender.lists(queries, vectors, offered, barred, top, n_threads):
        yield frame(*block)


def query_vectors(
    recommender: Recommender, queries: Batch, numbers: np.ndarray, seen: Table | None, n_threads: int
) -> np.ndarray:
    """Gives the queries' vectors, with new users fitted to their rows in `seen`."""
    vectors = recommender.query_vectors(queries, n_threads)
    if seen is not None:
        fold_in(recommender, queries, numbers, vectors, seen)
    return vectors


def columns_to_keep(keep: Sequence[str], candidates: Any) -> list[str]:
    if keep and candidates is None:
        raise FieldwiseError("keep copies columns of the candidates. Give their table too (--candidates).")
    return [keep] if isinstance(keep, str) else list(keep)


def check_result_names(names: list[str]) -> None:
    if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise FieldwiseError(f"The result would have two columns named {listed(twice)}. Rename that column.")


def places_among(candidates: Candidates, recommender: Recommender, ids: pl.Series) -> np.ndarray:
    """Finds where each canonical id stands among the candidates, or −1."""
    if candidates.is_catalogue:
        return recommender.items.find(ids)
    items = recommender.items
    return KeyIndex(items.keys_of(ids_in(candidates.batch, items.name))).find(items.keys_of(ids))


def _also_barred(recommender: Recommender, barred: Rows, queries: Batch, candidates: Candidates, seen: Table) -> Rows:
    user, item, asked = recommender.users.name, recommender.items.name, KeyIndex()
    rows, askers = whole(seen, [user, item]), asked.add(recommender.users.keys_of(ids_in(queries, user)))
    places = places_among(candidates, recommender, ids_in(rows, item))
    more = sets_of(asked.find(recommender.users.keys_of(ids_in(rows, user))), places, asked.size).take(askers)
    owners = np.concatenate([barred.row_of_entries(), more.row_of_entries()])
    return sets_of(owners, np.concatenate([barred.features, more.features]), len(queries))
