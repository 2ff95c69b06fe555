"""Rows for a model of libsvm or libffm text, or of a sparse matrix, as dicts: {id: value} or {"field:id": value}."""

import re
from numbers import Real

import numpy as np

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.features.coders.foreign import ForeignCoder
from fieldwise.features.coders.sparse import SparseCoder
from fieldwise.kernels.sparse_text import MAX_FIELD, MAX_ID
from fieldwise.rows import offsets_of
from fieldwise.tables.table import Batch, SparseEntries

_KEY = re.compile(r"(?:(\d{1,9}):)?(\d{1,19})", re.ASCII)
_LARGEST = float(np.finfo(np.float32).max)


def needs_fields(coder: SparseCoder) -> bool:
    if isinstance(coder, ForeignCoder):
        return coder.n_fields > 1
    return coder.width is None and bool(coder.fields.any())


def _entry(key: object, value: object, with_field: bool, place: str) -> tuple[int, int, float]:
    found = _KEY.fullmatch(str(key))
    field, id_ = (int(found[1] or 0), int(found[2])) if found else (0, 0)
    if not found or id_ > MAX_ID or field > MAX_FIELD or (not found[1] if with_field else field):
        form = f"field:id, with a field from 0 to {MAX_FIELD} and an id" if with_field else "an id"
        raise FieldwiseError(f"{place}, column {quoted(key)}: this model's keys are {form} from 0 to {MAX_ID}.")
    if not (isinstance(value, Real) and abs(value) <= _LARGEST):  # type: ignore[operator]
        raise FieldwiseError(f"{place}, column {quoted(key)}: {quoted(value)} is not a finite number. Leave it out.")
    return field, id_, float(value)


def sparse_batch(coder: SparseCoder, records: list[dict], origin: str) -> Batch:
    with_field = needs_fields(coder)
    rows = [
        [_entry(key, value, with_field, f"{origin} {row}") for key, value in record.items()]
        for row, record in enumerate(records)
    ]
    if coder.width is not None:  # in the order of a matrix's row
        rows = [sorted(row) for row in rows]
    fields, ids, values = ([entry[i] for row in rows for entry in row] for i in range(3))
    offsets = offsets_of(np.array([len(row) for row in rows]))
    entries = SparseEntries(
        offsets,
        np.array(ids, np.int64),
        np.array(fields, np.uint16),
        np.array(values, np.float32),
        has_fields=with_field,
    )
    return Batch({}, np.arange(len(records)), origin, sparse=entries)
