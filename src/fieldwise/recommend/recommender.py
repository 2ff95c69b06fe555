"""A model with its catalogue: what is worked out once for it, and how it finds the best items for queries."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.features.encoder import Encoder
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.recommend import inputs
from fieldwise.rows import Rows
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.interactions import KEY, Interactions, ids_in, sets_of, with_decimal
from fieldwise.training.solvers.ranking.lists import QUERIES_PER_BLOCK, SCORES_PER_BLOCK, best_items
from fieldwise.training.solvers.ranking.sides import batch_of, fields_reading, side_of, summed

# These keep the scratch memory of a call to some tens of megabytes, whatever the catalogue.
_ROWS_PER_BLOCK = 2**15  # that are encoded at a time
_FLOATS_PER_BLOCK = 2**22
_DRAWS_PER_BLOCK = 16  # a block of items shrinks with the draws, but no further than for this many


@dataclass(frozen=True)
class Candidates:
    batch: Batch
    numbers: np.ndarray  # in the catalogue, or −1
    vectors: np.ndarray | None  # (draws, items, k + 1), where the model has them
    is_catalogue: bool = False

    def __len__(self) -> int:
        return len(self.batch)


class Recommender:
    """Nothing in it changes once it is worked out, so threads can share it."""

    def __init__(self, model: Model, interactions: Interactions, n_threads: int = 1) -> None:
        if model.n_outputs > 1:
            raise FieldwiseError(
                "A model of several classes has no one score to recommend by. Train a regressor or a ranker."
            )
        self.model, self.interactions = model, interactions
        self.users, self.items = interactions.users, interactions.items
        self.item_fields, self.query_fields = fields_reading(model.encoder, self.items.table.columns)
        if not self.item_fields.any():
            raise FieldwiseError(
                f"The model reads nothing about {quoted(self.items.name)}, so it scores all items alike. "
                "Name another item column, or train with this one as a feature."
            )
        is_fm = isinstance(model.scorer, Factorization) and not model.scorer.field_aware
        self.has_vectors = is_fm and not (self.item_fields & self.query_fields).any()
        batch = batch_of(model.encoder, self.items.table.to_dict(), "the catalogue, item")
        self.catalogue = Candidates(batch, np.arange(len(batch)), self._item_vectors(batch, n_threads), True)

    def check_vectors(self) -> None:
        if not self.has_vectors:
            raise FieldwiseError(
                "Users and items have vectors only in an FM with no cross between an item's field and another. "
                "Train such a model, or use recommend, which works for all."
            )

    @property
    def fm(self) -> Factorization:
        self.check_vectors()
        assert isinstance(self.model.scorer, Factorization)
        return self.model.scorer

    @cached_property
    def item_gram(self) -> np.ndarray:
        """Σ s sᵀ over the catalogue, for the first draw."""
        assert self.catalogue.vectors is not None
        sums = self.catalogue.vectors[0, :, :-1]
        blocks = (sums[start : start + _ROWS_PER_BLOCK].astype(float) for start in range(0, len(sums), _ROWS_PER_BLOCK))
        return sum((block.T @ block for block in blocks), np.zeros((sums.shape[1],) * 2))

    @property
    def item_columns(self) -> list[str]:
        """Names the items' id, and then what a candidate can give beside it."""
        described = self.items.table.columns
        return [*described, *inputs.side_columns(self.model.encoder, described)]

    @property
    def query_columns(self) -> list[str]:
        """Names what a query can give beside its user."""
        encoder = self.model.encoder
        plain = [name for name in encoder.sources if name not in self.items.table]
        return [name for name in [*plain, *inputs.side_columns(encoder, plain)] if name != self.users.name]

    def queries(self, users: Any = None, context: Any = None) -> tuple[Batch, np.ndarray]:
        """Makes a row for each of `users`, by default all, and their numbers in the roster."""
        table = inputs.table_of_ids(self.users.ids if users is None else users, self.users.name)
        given = inputs.whole(table, [self.users.name, *filter(table.find, self.query_columns)])
        if context is not None:
            given = given.with_columns(inputs.context_columns(context, self.query_columns, len(given)))
        return self.described(given)

    def described(self, given: Batch) -> tuple[Batch, np.ndarray]:
        return inputs.described(self.model.encoder, given, self.users)

    def candidates(self, items: Any = None, keep: Sequence[str] = (), n_threads: int = 1) -> Candidates:
        """Gives `items` without repeats; by default the catalogue."""
        if items is None:
            return self.catalogue
        rows = self.candidate_rows(inputs.table_of_ids(items, self.items.name), keep)
        return self.candidates_of(rows.take(self.items.firsts(ids_in(rows, self.items.name))), n_threads)

    def candidate_rows(self, table: Table, also: Sequence[str]) -> Batch:
        """Reads the items' ids, what the table says about them, and the columns in `also`."""
        name = self.items.name
        rows = inputs.whole(table, [name, *filter(table.find, self.item_columns), *also])
        rows.cells(name).reject((ids_in(rows, name) == "").to_numpy(), "is no id. Fill it in, or remove the row.")
        return rows

    def candidates_of(self, rows: Batch, n_threads: int = 1) -> Candidates:
        batch, numbers = inputs.described(self.model.encoder, rows, self.items)
        is_bare = rows.columns.keys().isdisjoint(self.item_columns[1:])
        if self.catalogue.vectors is not None and is_bare and (numbers >= 0).all():
            return Candidates(batch, numbers, self.catalogue.vectors[:, numbers])
        return Candidates(batch, numbers, self._item_vectors(batch, n_threads))

    def _vectors(self, encoder: Encoder, batch: Batch, fields: np.ndarray, n_threads: int) -> np.ndarray:
        # Laid out factor by factor, which BLAS reads faster for a single user.
        vectors = np.empty((len(self.fm.bias), self.fm.n_factors + 1, len(batch)), np.float32).transpose(0, 2, 1)
        for start in range(0, len(batch), _ROWS_PER_BLOCK):
            part = batch.take(np.arange(start, min(start + _ROWS_PER_BLOCK, len(batch))))
            block = summed(self.fm, side_of(encoder, part, fields, n_threads), n_threads)
            if (large := ~(np.abs(block) < 1e17).all((0, 2))).any():  # their products could overflow
                raise FieldwiseError(f"{part.place(large.argmax())} has values too large to score. Scale them down.")
            vectors[:, start : start + len(part)] = block
        return vectors

    def _item_vectors(self, batch: Batch, n_threads: int) -> np.ndarray | None:
        encoder = inputs.opened(self.model.encoder, (batch, self.items))
        return self._vectors(encoder, batch, self.item_fields, n_threads) if self.has_vectors else None

    def query_vectors(self, queries: Batch, n_threads: int = 1) -> np.ndarray:
        """Shape (draws, queries, k + 1). The last number is the query's bias, with the model's."""
        encoder = inputs.opened(self.model.encoder, (queries, self.users))
        vectors = self._vectors(encoder, queries, self.query_fields, n_threads)
        vectors[..., -1] += self.fm.bias[:, None]
        return vectors

    def seen_by(self, users: np.ndarray, candidates: Candidates) -> Rows:
        """Gives, for each user's number, the places among `candidates` of the items that the model saw with it."""
        seen = self.interactions.seen.take(np.where(users < 0, len(self.users), users))
        if candidates.is_catalogue:
            return seen
        places = np.full(len(self.items) + 1, -1)
        places[candidates.numbers] = np.arange(len(candidates))
        return sets_of(seen.row_of_entries(), places[seen.features], len(users))

    def best(
        self,
        queries: Batch,
        vectors: np.ndarray | None,
        offered: Candidates,
        barred: Rows,
        top: int,
        n_threads: int,
        is_closed: np.ndarray | None = None,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields blocks of rows of `queries`, each with the places of its best candidates, best first, or −1.

        A query passes over its row of `barred`, and all pass over the candidates that `is_closed` picks.
        """
        width = min(top, len(offered)) * (1 if vectors is None else len(vectors) * vectors.shape[2])
        step = int(np.clip(_FLOATS_PER_BLOCK // max(width, 1), 1, QUERIES_PER_BLOCK))
        for start in range(0, len(queries) * bool(len(offered)), step):
            rows = np.arange(start, min(start + step, len(queries)))
            if vectors is None or offered.vectors is None:
                score, block = partial(self._by_rows, queries, offered, rows, n_threads), _ROWS_PER_BLOCK
            else:
                score = partial(self._by_products, vectors[:, rows], offered.vectors)
                block = SCORES_PER_BLOCK // min(len(vectors), _DRAWS_PER_BLOCK)
            yield rows, best_items(score, len(offered), barred.slice(start, start + step), top, block, is_closed)[0]

    def ranked(
        self, queries: Batch, vectors: np.ndarray | None, offered: Candidates, barred: Rows, top: int, n_threads: int
    ) -> np.ndarray:
        """Gives all the places that `best` yields."""
        return np.concatenate([places for _, places in self.best(queries, vectors, offered, barred, top, n_threads)])

    def _by_products(self, queries: np.ndarray, items: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Gives, for some items, a number that rises with each query's prediction."""
        with_ones = queries.copy("C")
        with_ones[..., -1] = 1
        if len(items) == 1:  # The link rises, so the product alone gives the order.
            return with_ones[0] @ items[0, start:stop].T
        scores = with_ones @ items[:, start:stop].transpose(0, 2, 1) + queries[..., -1:].astype(np.float64)
        return self.model.link.decision(scores.reshape(len(items), -1))

    def _by_rows(
        self, queries: Batch, offered: Candidates, rows: np.ndarray, n_threads: int, start: int, stop: int
    ) -> np.ndarray:
        pairs = np.repeat(rows, stop - start), np.tile(np.arange(start, stop), len(rows))
        return self.model.link.decision(self.pair_scores(queries, None, offered, *pairs, n_threads))

    def pair_scores(
        self,
        queries: Batch,
        vectors: np.ndarray | None,
        offered: Candidates,
        rows: np.ndarray,
        places: np.ndarray,
        n_threads: int,
    ) -> np.ndarray:
        """Scores query `rows[i]` with candidate `places[i]`, in the shape (draws, pairs)."""
        if vectors is None or offered.vectors is None:
            pairs, items = queries.take(rows), offered.batch.take(places)
            encoder = inputs.opened(self.model.encoder, (pairs, self.users), (items, self.items))
            columns = with_decimal(encoder, items, queries.decimal).columns
            of_items = {name: columns[name] for name in self.item_columns if name in columns}
            rows_of_pairs = encoder.encode(pairs.with_columns(of_items), n_threads)
            scores = self.model.scorer.score(rows_of_pairs, n_threads)
            if (large := ~np.isfinite(scores).all(0)).any():
                raise FieldwiseError(f"{pairs.place(large.argmax())} has values too large to score. Scale them down.")
            return scores
        scores = np.empty((len(vectors), len(rows)))
        for out, left, right in zip(scores, vectors, offered.vectors, strict=True):
            # In a fixed order of sums: a matrix product's last bits depend on the shape of its blocks.
            left, right = (np.ascontiguousarray(side, np.float64) for side in (left[rows], right[places]))
            out[:] = (left[:, :-1] * right[:, :-1]).sum(1) + left[:, -1] + right[:, -1]
        return scores


_KEPT: dict[int, Recommender] = {}  # by the id of the model, for as long as that lives
_LOCK = threading.Lock()


def recommender_of(
    model: Model, n_threads: int = 1, seen: Table | None = None, user: str | None = None, item: str | None = None
) -> Recommender:
    """Uses the interactions that the model keeps; or, given `user` and `item`, the rows `seen` alone."""
    ids = model.settings.get("user"), model.settings.get("item")
    if KEY in model.extras and user in (None, ids[0]) and item in (None, ids[1]):
        with _LOCK:
            if id(model) not in _KEPT:  # With a copy, which does not keep the model alive.
                _KEPT[id(model)] = Recommender(replace(model), Interactions.from_state(model.extras[KEY]), n_threads)
                weakref.finalize(model, _KEPT.pop, id(model))
            return _KEPT[id(model)]
    if KEY in model.extras and seen is None:
        raise FieldwiseError(
            f"user and item name columns, which for this model are {quoted(ids[0])} and {quoted(ids[1])}. "
            "Remove them, and give users' ids as users (--for)."
        )
    if model.layout.is_sparse:
        raise FieldwiseError("The model was trained on encoded rows, which name no users or items. Train on a table.")
    if seen is None or user is None or item is None:
        raise FieldwiseError(
            "The model does not know its users and items. Train it with user and item (--user and --item), "
            "or give recommend those two column names and the training rows as seen (--seen)."
        )
    return Recommender(model, Interactions.of(seen, user, item, model.encoder), n_threads)
