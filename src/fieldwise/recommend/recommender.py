"""A model with its catalogue: what is worked out once for it, and how it finds the best items for queries."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from fieldwise.training.solvers.ranking.lists import QUERIES_PER_BLOCK, best_items, in_order
from fieldwise.training.solvers.ranking.sides import batch_of, fields_reading, side_of, summed

# These keep the scratch memory of a call to some tens of megabytes, whatever the catalogue.
_ROWS_PER_BLOCK = 2**15  # that are encoded at a time
_FLOATS_PER_BLOCK = 2**22


@dataclass(frozen=True)
class Candidates:
    batch: Batch
    numbers: np.ndarray  # in the catalogue, or −1
    vectors: np.ndarray | None  # (draws, items, k + 1), where the model has them
    is_catalogue: bool = False

    def __len__(self) -> int:
        return len(self.batch)


class Recommender:
    """Nothing in it changes once it is made, so threads can share it."""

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
            given = replace(
                given, columns=given.columns | inputs.context_columns(context, self.query_columns, len(given))
            )
        return self.described(given)

    def described(self, given: Batch) -> tuple[Batch, np.ndarray]:
        return inputs.described(self.model.encoder, given, self.users)

    def candidates(self, items: Any = None, keep: Sequence[str] = (), n_threads: int = 1) -> Candidates:
        """Gives `items` without repeats; by default the catalogue."""
        if items is None:
            return self.catalogue
        table, described = inputs.table_of_ids(items, self.items.name), self.items.table.columns
        known = [*described, *inputs.side_columns(self.model.encoder, described)]
        given = inputs.whole(table, [self.items.name, *filter(table.find, known), *keep])
        ids = ids_in(given, self.items.name)
        given.cells(ids.name).reject((ids == "").to_numpy(), "is no id. Fill it in, or remove the row.")
        given = given.take(ids.arg_unique().sort().to_numpy())
        batch, numbers = inputs.described(self.model.encoder, given, self.items)
        is_bare = not any(map(table.find, known[1:]))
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

    def lists(
        self, queries: Batch, vectors: np.ndarray | None, candidates: Candidates, barred: Rows, top: int, n_threads: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields blocks of rows of `queries`, the places of their best candidates or −1, and the predictions."""
        width = min(top, len(candidates)) * (1 if vectors is None else len(vectors) * vectors.shape[2])
        step = int(np.clip(_FLOATS_PER_BLOCK // max(width, 1), 1, QUERIES_PER_BLOCK))
        for start in range(0, len(queries) * bool(len(candidates)), step):
            rows, masked = np.arange(start, min(start + step, len(queries))), barred.slice(start, start + step)
            if vectors is None or candidates.vectors is None:
                yield rows, *self._by_rows(queries.take(rows), candidates.batch, masked, top, n_threads)
            else:
                yield rows, *self._by_products(vectors[:, rows], candidates.vectors, masked, top)

    def _by_products(
        self, queries: np.ndarray, items: np.ndarray, barred: Rows, top: int
    ) -> tuple[np.ndarray, np.ndarray]:
        link, biases = self.model.link, queries[..., -1:].astype(np.float64)
        queries = queries.copy("C")
        queries[..., -1] = 1

        def score(start: int, stop: int) -> np.ndarray:
            if len(items) == 1:  # The link rises, so the product alone gives the order.
                return queries[0] @ items[0, start:stop].T
            draws = zip(queries, items[:, start:stop], biases, strict=True)
            return sum(link.predict((some @ block.T + bias)[None]) for some, block, bias in draws)  # type: ignore[return-value]

        best = best_items(score, items.shape[1], barred, top)[0]
        # Again in a fixed order of sums: a matrix product's last bits depend on the shape of its blocks.
        scores = (np.ascontiguousarray(items[:, best], np.float64) * queries[:, :, None]).sum(-1) + biases
        if len(items) > 1:
            return in_order(best, link.predict(scores))
        best, scores = in_order(best, scores[0])
        return best, link.predict(scores[None])

    def _by_rows(
        self, queries: Batch, items: Batch, barred: Rows, top: int, n_threads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        model = replace(
            self.model, encoder=inputs.opened(self.model.encoder, (queries, self.users), (items, self.items))
        )
        names = [*self.items.table.columns, *inputs.side_columns(model.encoder, self.items.table.columns)]
        columns = with_decimal(model.encoder, items, queries.decimal).columns

        def score(start: int, stop: int) -> np.ndarray:
            pairs = queries.take(np.repeat(np.arange(len(queries)), stop - start))
            places = np.tile(np.arange(start, stop), len(queries))
            of_items = {name: columns[name].gather(places) for name in names if name in columns}
            return model.predict(replace(pairs, columns=pairs.columns | of_items), n_threads)

        return best_items(score, len(items), barred, top, _ROWS_PER_BLOCK)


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
