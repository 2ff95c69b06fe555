"""The coder of a model that libFM, LIBFFM or xLearn trained."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.coders.sparse import Sparse, SparseCoder, rows_of
from fieldwise.rows import Rows
from fieldwise.tables.table import Batch

UNKNOWN = "<unknown>"


@dataclass(frozen=True)
class AsWritten(Sparse):
    tag = "foreign"


class ForeignCoder(SparseCoder):
    """Takes ids, fields and values as they are written. An id is the same feature in every field.

    Ids beyond the model still count in a row's length, so they share one more feature, and fields beyond it
    one more field. The parameters of both are zero. With `n_fields` 0, fields are ignored.
    """

    def __init__(self, n_ids: int = 0, n_fields: int = 0) -> None:
        super().__init__()
        self.kind = AsWritten()
        self.restore({"n_ids": n_ids, "n_fields": n_fields})

    @property
    def field_names(self) -> list[str]:
        return [*map(str, range(self.n_fields)), UNKNOWN] if self.n_fields else ["0"]

    def encode(self, batch: Batch) -> Rows:
        entries = batch.sparse
        assert entries is not None
        if self.n_fields > 1 and not entries.has_fields:
            raise FieldwiseError(f"{batch.place(0)} has no fields, which this FFM needs. Write it as libffm text.")
        features, fields = np.minimum(entries.ids, self.n_ids), np.minimum(entries.fields, self.n_fields)
        return rows_of(entries, features, entries.values, fields)

    def feature_names(self) -> list[str]:
        return [*map(str, range(self.n_ids)), UNKNOWN]

    def describe(self) -> str:
        fields = f"fields 0 to {self.n_fields - 1:,}" if self.n_fields else "fields are ignored"
        return f"ids 0 to {self.n_ids - 1:,} as written, and one feature for any other; {fields}"

    def state(self) -> dict[str, Any]:
        return {"n_ids": self.n_ids, "n_fields": self.n_fields}

    def restore(self, state: dict[str, Any]) -> None:
        self.n_ids, self.n_fields = state["n_ids"], state["n_fields"]
        self.size, self.fields = self.n_ids + 1, np.arange(self.n_fields + 1)
