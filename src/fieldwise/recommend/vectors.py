"""An FM's users and items as vectors, and the items that are most alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from fieldwise.checks import check_number
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.models.model import Model
from fieldwise.recommend import inputs
from fieldwise.recommend.candidates import are_named, places_among
from fieldwise.recommend.lists import check_result_names, columns_to_keep, open_seen, query_vectors
from fieldwise.recommend.recommender import Candidates, Recommender, recommender_of
from fieldwise.training.data.interactions import ids_in, sets_of
from fieldwise.training.solvers.ranking.lists import best_products, in_order


def _sums(vectors: np.ndarray) -> np.ndarray:
    """Gives each row's s, with its draws end to end."""
    return np.ascontiguousarray(np.hstack(list(vectors[..., :-1])))


def _vectors_of(recommender: Recommender, items: Candidates) -> np.ndarray:
    recommender.check_vectors()
    assert items.vectors is not None
    return items.vectors


def _frame(ids: pl.Series, vectors: np.ndarray) -> pl.DataFrame:
    check_result_names([ids.name, "vector"])
    return pl.DataFrame([ids, pl.Series("vector", vectors.astype(np.float32), pl.Array(pl.Float32, vectors.shape[1]))])


def item_vectors(model: Model, items: Any = None, n_threads: int = 1) -> pl.DataFrame:
    """Gives each item's (s, bias, 1), whose inner product with a user's vector is the raw score."""
    recommender = recommender_of(model, n_threads)
    chosen = recommender.candidates(items, (), n_threads)
    vectors = _vectors_of(recommender, chosen)
    joined = np.column_stack([_sums(vectors), vectors[..., -1].mean(0), np.ones(len(chosen), np.float32)])
    return _frame(chosen.batch.columns[recommender.items.name], joined)


def user_vectors(
    model: Model, users: Any = None, context: Mapping[str, Any] | None = None, seen: Any = None, n_threads: int = 1
) -> pl.DataFrame:
    """Gives each user's (s, 1, bias), in the units of the raw score."""
    recommender = recommender_of(model, n_threads)
    queries = recommender.queries(users, context)[0]
    vectors = query_vectors(recommender, queries, open_seen(model, seen), n_threads)
    scaled = model.link.scale * np.column_stack([_sums(vectors) / len(vectors), np.ones(len(queries))])
    joined = np.column_stack([scaled, model.link.raw(vectors[..., -1].mean(0))])
    return _frame(queries.columns[recommender.users.name], joined)


def _directions(vectors: np.ndarray) -> np.ndarray:
    sums = _sums(vectors)
    return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), np.float32(1e-30))


def _is_described(recommender: Recommender, items: Candidates) -> np.ndarray:
    """Tells whether the request or a side table says anything about each item beyond its id."""
    batch, is_described = items.batch, np.zeros(len(items), bool)
    for name in batch.columns.keys() & recommender.item_columns[1:]:
        is_described |= batch.columns[name].is_not_null().to_numpy()
    for coder in recommender.model.encoder.coders:
        if isinstance(coder, SideTableCoder) and coder.source == recommender.items.name:
            is_described |= coder.encode(batch).flat_lengths() > 0
    return is_described


def similar_items(
    model: Model,
    items: Any = None,
    top: int = 10,
    candidates: Any = None,
    keep: Sequence[str] = (),
    n_threads: int = 1,
    exclude: Any = None,
) -> pl.DataFrame:
    """Lists, for each item, the others whose s has the largest cosine with its directions."""
    check_number("top", top, 1, whole=True)
    recommender, keep = recommender_of(model, n_threads), columns_to_keep(keep, candidates)
    name = recommender.items.name
    check_result_names([name, "similar", *keep, "rank", "score"])
    asked, offered = recommender.candidates(items, (), n_threads), recommender.candidates(candidates, keep, n_threads)
    directions, others = (_directions(_vectors_of(recommender, some)) for some in (asked, offered))
    is_unknown = (asked.numbers < 0) & ~(_is_described(recommender, asked) & directions.any(1))
    asked.batch.cells(name).reject(is_unknown, "is unknown to the model, and nothing describes it. Check the id.")
    is_closed = None
    if exclude is not None:
        excluded = ids_in(inputs.whole(inputs.table_of_ids(exclude, name), [name]), name)
        is_closed = are_named(offered, recommender, excluded)
    places = places_among(offered, recommender, ids_in(asked.batch, name))
    best = best_products(directions, others, sets_of(np.arange(len(asked)), places, len(asked)), top, is_closed)
    cosines = np.empty(best.shape)
    for rank, column in enumerate(best.T):
        cosines[:, rank] = (directions.astype(np.float64) * others[column]).sum(1).clip(-1, 1)
    best, cosines = in_order(best, cosines)
    lists, ranks = np.nonzero(best >= 0)
    found = {column: offered.batch.columns[column].gather(best[lists, ranks]) for column in (name, *keep)}
    columns = {name: asked.batch.columns[name].gather(lists), "similar": found.pop(name)}
    return pl.DataFrame(columns | found | {"rank": ranks + 1, "score": cosines[lists, ranks]})
