"""A row as two sides: the item with what describes it, and the query, which is the user and the context.

    score(query, item) = bias(query) + bias(item) + ⟨s(query), s(item)⟩

where s is the sum of a side's vectors, and its bias is its linear term and the pairs within it.
"""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
import polars as pl
import scipy.sparse

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.models.factorization import Factorization
from fieldwise.rows import Rows, end_to_end, side_by_side
from fieldwise.tables.table import Batch
from fieldwise.training.data.interactions import Interactions

KEPT, USER_ID, FIRST_CONTEXT = range(3)  # groups of fields, which are blanked together


def fields_reading(encoder: Encoder, columns: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """Tells whether each field reads any of `columns`, and whether it reads any other."""
    sources = {name: set(coder.sources) for coder in encoder.coders for name in coder.field_names}
    sources |= {pair.name: set().union(*(sources[name] for name in pair.kind.fields)) for pair in encoder.pairs}
    read = [sources[name] for name in encoder.field_names]
    reads_these = np.array([not names.isdisjoint(columns) for names in read])
    reads_others = np.array([bool(names - set(columns)) for names in read])
    return reads_these, reads_others


def batch_of(encoder: Encoder, columns: Mapping[str, pl.Series], origin: str) -> Batch:
    """Makes a batch of `columns`, and empty cells for the others that the encoder reads."""
    n_rows = len(next(iter(columns.values())))
    blank = pl.repeat(None, n_rows, dtype=pl.String, eager=True)
    return Batch({name: blank.alias(name) for name in encoder.sources} | dict(columns), np.arange(n_rows), origin)


def side_of(encoder: Encoder, batch: Batch, fields: np.ndarray, n_threads: int = 1) -> Rows:
    """Encodes the batch, and keeps its entries in the fields that the mask `fields` picks."""
    rows = encoder.encode(batch, n_threads).flat()
    return rows.where(fields[rows.fields])


def summed(fm: Factorization, rows: Rows, n_threads: int = 1) -> np.ndarray:
    """Gives each row's s, and last its bias, in the shape (draws, rows, k + 1)."""
    linear, pairs = fm.terms(rows, n_threads)
    matrix = scipy.sparse.csr_array((rows.values, rows.features, rows.offsets), (len(rows), fm.n_features))
    vectors = np.empty((len(fm.bias), len(rows), fm.n_factors + 1), np.float32)
    for draw, factors in zip(vectors, fm.factors, strict=True):
        draw[:, :-1] = (matrix @ factors[:, 0])[:, : fm.n_factors]
    vectors[..., -1] = linear + pairs
    return vectors


class Sides:
    """Which fields are the item's and which the query's, and how rows look when an id or a context is unknown."""

    def __init__(self, encoder: Encoder, interactions: Interactions, n_threads: int) -> None:
        self.encoder, self.interactions, self._n_threads = encoder, interactions, n_threads
        users, items, names = interactions.users, interactions.items, np.array(encoder.field_names)
        self.item_fields, self.query_fields = fields_reading(encoder, items.table.columns)
        if (mixed := self.item_fields & self.query_fields).any():
            raise FieldwiseError(
                f"{listed(names[mixed].tolist())} depends on both the item and the user or context, "
                "so a ranker cannot score all items at once. Remove it: the factors already pair the two."
            )
        if not self.item_fields.any():
            raise FieldwiseError(f"Nothing describes the items. Do not ignore the column {quoted(items.name)}.")
        is_id, self.history_fields = self._fields_of(kinds.Categorical), self._fields_of(kinds.History)
        self.user_ids = is_id & fields_reading(encoder, [users.name])[0]
        self.item_ids = is_id & fields_reading(encoder, [items.name])[0]
        self.groups = np.where(self.user_ids, USER_ID, KEPT)  # of each field
        self.context_columns = interactions.context_columns(encoder)
        for group, column in enumerate(self.context_columns, FIRST_CONTEXT):
            self.groups[fields_reading(encoder, [column])[0] & ~self.history_fields] = group
        self.has_history = bool(self.history_fields.any())
        self.has_context = bool((self.groups >= FIRST_CONTEXT).any())

        nothing = batch_of(encoder, {items.name: items.ids.clear(1)}, "an unknown row")
        self.blank = side_of(encoder, nothing, self.query_fields & (self.groups != KEPT))
        catalogue = batch_of(encoder, items.table.to_dict(), "the catalogue, item")
        self.catalogue = side_of(encoder, catalogue, self.item_fields, n_threads)
        self.unknown_item = side_of(encoder, nothing, self.item_ids)
        attributes = self.catalogue.where(~self.item_ids[self.catalogue.fields])
        as_new = side_by_side([(attributes, 0, 0), (self.unknown_item.take(np.zeros(len(items), int)), 0, 0)])
        self.items = end_to_end([self.catalogue, as_new])  # each item, and then each as if its id were new

    def _fields_of(self, kind: type[kinds.Kind]) -> np.ndarray:
        names = {name for coder in self.encoder.coders if isinstance(coder.kind, kind) for name in coder.field_names}
        return np.array([name in names for name in self.encoder.field_names])

    @cached_property
    def users(self) -> Rows:
        """The entries of each user's id and attributes."""
        batch = batch_of(self.encoder, self.interactions.users.table.to_dict(), "the users, user")
        fields = self.query_fields & (self.groups < FIRST_CONTEXT) & ~self.history_fields
        return side_of(self.encoder, batch, fields, self._n_threads)

    def ids(self) -> list[tuple[Rows, np.ndarray]]:
        """Gives the users and then the items, each with the fields of their ids."""
        return [(self.users, self.user_ids), (self.catalogue, self.item_ids)]

    def blanked(self, queries: Rows, is_blank: np.ndarray) -> Rows:
        """Gives `queries` as if the groups of fields that `is_blank[row, group]` picks came from empty cells."""
        blanks = self.blank.take(np.zeros(len(queries), int))
        dropped, added = (is_blank[rows.row_of_entries(), self.groups[rows.fields]] for rows in (queries, blanks))
        return side_by_side([(queries.where(~dropped), 0, 0), (blanks.where(added), 0, 0)])

    def without_context(self, queries: Rows) -> Rows:
        is_context = np.arange(self.groups.max() + 1) >= FIRST_CONTEXT
        return self.blanked(queries, np.broadcast_to(is_context, (len(queries), len(is_context))))
