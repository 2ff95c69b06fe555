"""The best items for users, from any model. docs/recommending.md has the rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError, listed
from fieldwise.models.model import Model
from fieldwise.recommend import inputs
from fieldwise.recommend.candidates import Bars, own_candidates, table_of_items
from fieldwise.recommend.fold_in import fold_in
from fieldwise.recommend.recommender import Candidates, Recommender, recommender_of
from fieldwise.tables.interaction_matrices import as_pairs
from fieldwise.tables.sources import open_table
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.interactions import Roster, ids_in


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
    exclude: Any = None,
    keep: Sequence[str] = (),
    seen: Any = None,
    include_seen: bool = False,
    user: str | None = None,
    item: str | None = None,
    n_threads: int = 1,
) -> Iterator[pl.DataFrame]:
    """Yields one or more frames of the user, the item, the columns in `keep`, "rank" from 1, and "score".

    The arguments are those of the estimators' `recommend`.
    """
    check_number("top", top, 1, whole=True)
    keep, seen = columns_to_keep(keep, candidates), open_seen(model, seen, user, item)
    recommender = recommender_of(model, n_threads, seen, user, item)
    user, item = recommender.users.name, recommender.items.name
    check_result_names([user, item, *keep, "rank", "score"])
    table = None if candidates is None else table_of_items(recommender, candidates)
    per_user = table if table is not None and table.find(user) else None
    if users is None and per_user is not None:
        users = _distinct_users(per_user, recommender.users)
    queries, numbers = recommender.queries(users, context)
    vectors = query_vectors(recommender, queries, seen, n_threads) if recommender.has_vectors else None

    bars = Bars(recommender, queries, np.full(len(queries), -1) if include_seen else numbers)
    if seen is not None and not include_seen:
        seen.match([user, item])
        bars.add(seen)
    if exclude is not None:
        bars.add(table_of_items(recommender, exclude))

    def frame(rows: np.ndarray, offered: Batch, places: np.ndarray, ranks: np.ndarray, scores: Any) -> pl.DataFrame:
        columns = {user: queries.columns[user].gather(rows)}
        columns |= {name: offered.columns[name].gather(places) for name in (item, *keep)}
        return pl.DataFrame(columns | {"rank": ranks + 1, "score": scores})

    if per_user is None:
        offered = recommender.candidates(table, keep, n_threads)
        blocks = _from_shared_candidates(recommender, queries, vectors, offered, bars, top, n_threads)
    else:
        pairs = own_candidates(recommender, queries, per_user, keep, bars, n_threads)
        blocks = _from_own_candidates(recommender, queries, vectors, pairs, top, n_threads)
    is_empty = True
    for block in blocks:
        is_empty = False
        yield frame(*block)
    if is_empty:
        items = recommender.catalogue.batch if table is None else inputs.whole(table, [item, *keep])
        yield frame(np.arange(0), items, np.arange(0), np.arange(0), np.empty(0))


# For each line of the result: its query; then the items; and for each line its place among those, rank and prediction.
_Lines = tuple[np.ndarray, Batch, np.ndarray, np.ndarray, np.ndarray]


def _from_shared_candidates(
    recommender: Recommender,
    queries: Batch,
    vectors: np.ndarray | None,
    offered: Candidates,
    bars: Bars,
    top: int,
    n_threads: int,
) -> Iterator[_Lines]:
    barred, is_closed = bars.for_each(offered), bars.for_all(offered)
    for rows, places in recommender.best(queries, vectors, offered, barred, top, n_threads, is_closed):
        lists, columns = np.nonzero(places >= 0)
        pairs = rows[lists], places[lists, columns]
        yield _in_order(recommender, queries, vectors, offered, *pairs, top, n_threads)


def _from_own_candidates(
    recommender: Recommender,
    queries: Batch,
    vectors: np.ndarray | None,
    blocks: Iterator[tuple[np.ndarray, Candidates]],
    top: int,
    n_threads: int,
) -> Iterator[_Lines]:
    for rows, offered in blocks:
        yield _in_order(recommender, queries, vectors, offered, rows, np.arange(len(rows)), top, n_threads)


def _in_order(
    recommender: Recommender,
    queries: Batch,
    vectors: np.ndarray | None,
    offered: Candidates,
    rows: np.ndarray,
    places: np.ndarray,
    top: int,
    n_threads: int,
) -> _Lines:
    """Scores pairs of a query and a place, which come query by query, and keeps each query's `top`."""
    if not len(rows):
        return rows, offered.batch, places, np.arange(0), np.empty(0)
    link = recommender.model.link
    scores = recommender.pair_scores(queries, vectors, offered, rows, places, n_threads)
    order = np.lexsort((places, -link.decision(scores), rows))
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    order, ranks = order[ranks < top], ranks[ranks < top]
    return rows[order], offered.batch, places[order], ranks, link.predict(scores)[order]


def _distinct_users(table: Table, users: Roster) -> pl.Series:
    rows = inputs.whole(table, [users.name])
    return rows.columns[users.name].gather(users.firsts(ids_in(rows, users.name)))


def open_seen(model: Model, seen: Any, user: str | None = None, item: str | None = None) -> Table | None:
    if seen is None:
        return None
    user, item = user or model.settings.get("user"), item or model.settings.get("item")
    return open_table(as_pairs(seen, user, item) if user and item else seen)


def query_vectors(recommender: Recommender, queries: Batch, seen: Table | None, n_threads: int) -> np.ndarray:
    """Gives the queries' vectors, with users fitted to their fresh rows in `seen`."""
    vectors = recommender.query_vectors(queries, n_threads)
    if seen is not None:
        fold_in(recommender, queries, vectors, seen)
    return vectors


def columns_to_keep(keep: Sequence[str], candidates: Any) -> list[str]:
    if keep and candidates is None:
        raise FieldwiseError("keep copies columns of the candidates. Give their table too (--candidates).")
    return [keep] if isinstance(keep, str) else list(keep)


def check_result_names(names: list[str]) -> None:
    if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise FieldwiseError(f"The result would have two columns named {listed(twice)}. Rename that column.")
