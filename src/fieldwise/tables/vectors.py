"""Cells that hold Spark's vectors: structs of type (0 for sparse, 1 for dense), size, indices and values."""

from typing import NamedTuple

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.limits import MAX_FEATURES
from fieldwise.rows import ranges
from fieldwise.tables.cells import Cells
from fieldwise.tables.lists import items_of

_NUMBERS = pl.List(pl.Float64)  # pandas makes floats of indices and sizes where some are missing
_SPARK_VECTOR = pl.Struct({"type": pl.Float64, "size": pl.Float64, "indices": _NUMBERS, "values": _NUMBERS})
_PARTS = {field.name for field in _SPARK_VECTOR.fields}


class Components(NamedTuple):
    """The components that a column of vectors spells out, in order of row."""

    lengths: np.ndarray  # each row's vector's, or 0 where there is none
    rows: np.ndarray
    positions: np.ndarray
    numbers: np.ndarray


def is_spark_vector(parts: object) -> bool:
    """Says whether a dict's keys are those of a Spark vector. In JSON, a dense one has no size or indices."""
    return isinstance(parts, dict) and {"type", "values"} <= parts.keys() <= _PARTS


def spark_vectors(name: str, vectors: list[dict | None]) -> pl.Series:
    """Makes a column of vectors that are dicts, as from JSON or from pandas."""

    def plain(vector: dict) -> dict:
        parts = {part: vector.get(part) for part in _PARTS}
        return {part: np.asarray(value).tolist() if value is not None else None for part, value in parts.items()}

    try:
        return pl.Series(name, [vector and plain(vector) for vector in vectors], _SPARK_VECTOR)
    except (TypeError, ValueError, pl.exceptions.PolarsError):
        raise FieldwiseError(f"Column {quoted(name)} holds a vector whose parts are not all numbers.") from None


def holds_spark_vectors(series: pl.Series) -> bool:
    return series.dtype == pl.Struct and is_spark_vector(dict.fromkeys(series.struct.fields))


def components_of(cells: Cells, separator: str) -> Components:
    """Reads a column of Spark vectors, of lists of numbers, or of numbers between separators."""
    is_spark = holds_spark_vectors(cells.series)

    def part(name: str) -> Cells:
        is_there = name in cells.series.struct.fields
        return cells.holding(cells.series.struct.field(name) if is_there else pl.repeat(None, len(cells), eager=True))

    rows, items = items_of(part("values") if is_spark else cells, separator)
    counts = np.bincount(rows, minlength=len(cells))
    found = Components(counts, rows, ranges(np.zeros_like(counts), counts), items.numbers())
    if not is_spark:
        return found
    is_sparse, sizes = part("type").numbers() == 0, part("size").numbers()
    cells.reject(is_sparse & ~((sizes >= 0) & (sizes <= MAX_FEATURES)), "is a sparse vector without a proper size.")
    indexed_rows, indices = items_of(part("indices"))
    cells.reject(
        np.bincount(indexed_rows, minlength=len(cells)) != counts * is_sparse, "needs an index for each value."
    )
    positions = indices.numbers()
    indices.reject(~((positions >= 0) & (positions < sizes[indexed_rows])), "is an index outside its vector.")
    found.positions[is_sparse[rows]] = positions
    return found._replace(lengths=np.where(is_sparse, sizes, counts).astype(np.int64))
