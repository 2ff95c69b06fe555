"""A row as two sides: the item with what describes it, and the query, which is the user and the context.

    score(query, item) = bias(query) + bias(item) + ⟨s(query), s(item)⟩

where s is the sum of a side's vectors, and its bias is its linear term and the pairs within it.
"""

from collections.abc import Collection, Mapping

import numpy as np
import polars as pl
import scipy.sparse

from fieldwise.features.encoder import Encoder
from fieldwise.models.factorization import Factorization
from fieldwise.rows import Rows
from fieldwise.tables.table import Batch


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
