"""A row as two sides: the item with what describes it, and the query, which is the user and the context.

    score(query, item) = own(query) + own(item) + ⟨s(query), s(item)⟩

where s is the sum of a side's vectors, and own is its linear term and the pairs within it.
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
    """Whether each field reads any of `columns`, and whether it reads any other."""
    sources = {name: set(coder.sources) for coder in encoder.coders for name in coder.field_names}
    sources |= {pair.name: sources[pair.kind.fields[0]] | sources[pair.kind.fields[1]] for pair in encoder.pairs}
    read = [sources[name] for name in encoder.field_names]
    return np.array([not own.isdisjoint(columns) for own in read]), np.array([bool(own - set(columns)) for own in read])


def batch_of(encoder: Encoder, columns: Mapping[str, pl.Series], origin: str) -> Batch:
    """`columns`, and empty cells for the others that the encoder reads."""
    n_rows = len(next(iter(columns.values())))
    blank = pl.repeat(None, n_rows, dtype=pl.String, eager=True)
    return Batch({name: blank.alias(name) for name in encoder.sources} | dict(columns), np.arange(n_rows), origin)


def side_of(encoder: Encoder, batch: Batch, fields: np.ndarray, n_threads: int = 1) -> Rows:
    """The batch's entries in the fields that the mask `fields` picks."""
    rows = encoder.encode(batch, n_threads).flat()
    return rows.where(fields[rows.fields])


def summed(fm: Factorization, rows: Rows, n_threads: int = 1) -> np.ndarray:
    """Shape (draws, rows, k + 1): each row's s, and last its own term."""
    linear, pairs = fm.terms(rows, n_threads)
    matrix = scipy.sparse.csr_array((rows.values, rows.features, rows.offsets), (len(rows), fm.n_features))
    vectors = np.empty((len(fm.bias), len(rows), fm.n_factors + 1), np.float32)
    for own, factors in zip(vectors, fm.factors, strict=True):
        own[:, :-1] = (matrix @ factors[:, 0])[:, : fm.n_factors]
    vectors[..., -1] = linear + pairs
    return vectors
