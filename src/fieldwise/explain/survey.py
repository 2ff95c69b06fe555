"""One pass over a table, for a sample of its rows and the share of each column's values that is new."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.explain.columns import column_of
from fieldwise.features.coders.categories import VocabularyCoder
from fieldwise.features.coders.foreign import ForeignCoder
from fieldwise.features.coders.histories import HistoryCoder
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.encoder import Encoder
from fieldwise.models.model import Model
from fieldwise.rows import Rows, end_to_end
from fieldwise.tables.table import Batch

SAMPLE_ROWS = 1000


def _unseen_in(encoder: Encoder, batch: Batch) -> Iterator[tuple[str, float, float]]:
    """For each column of ids: how many of its values have no feature of their own, and how many there are."""
    for coder in encoder.coders:
        if isinstance(coder.owner, VocabularyCoder):
            rows = coder.encode(batch)
            sizes, row = np.abs(rows.values, dtype=float), rows.row_of_entries()
            shares = sizes / np.maximum(np.bincount(row, sizes)[row], 1e-30)  # each row's list counts once
            yield column_of(coder), shares[rows.features == 0].sum(), shares.sum()
        elif isinstance(coder, SideTableCoder):
            keys = coder.rows_of(batch.cells(coder.source).texts())
            yield coder.name, (keys == coder.index.size).sum(), len(batch)
        elif isinstance(coder, HistoryCoder):
            users = coder.users.find_texts(batch.cells(coder.kind.user).texts())
            yield coder.name, (users < 0).sum(), len(batch)
        elif coder is encoder.sparse:
            rows, n_fields = coder.encode(batch), len(coder.field_names)
            is_unseen = rows.features == (coder.n_ids if isinstance(coder, ForeignCoder) else -1)
            fields = np.minimum(rows.fields, n_fields - 1)
            names = coder.field_names if n_fields > 1 else ["all features"]
            yield from zip(
                names, np.bincount(fields, is_unseen, n_fields), np.bincount(fields, None, n_fields), strict=True
            )


@dataclass(frozen=True)
class Survey:
    """What one pass over a table finds."""

    n_rows: int
    unseen: dict[str, float]  # the share of each column's values, the largest first
    sample: Rows  # in random order

    @classmethod
    def of(cls, model: Model, batches: Iterator[Batch], n_threads: int = 1) -> Survey:
        rng, n_rows = np.random.default_rng(0), 0
        counts: dict[str, np.ndarray] = {}
        samples: list[Rows] = []
        keys = np.empty(0)
        for batch in batches:
            n_rows += len(batch)
            for name, *batch_counts in _unseen_in(model.encoder, batch):
                counts[name] = np.add(counts.get(name, 0), batch_counts)
            # The rows with the least random keys are a uniform sample.
            new_keys = rng.random(len(batch))
            least = np.argsort(new_keys)[:SAMPLE_ROWS]
            keys = np.concatenate([keys, new_keys[least]])
            kept = np.argsort(keys)[:SAMPLE_ROWS]
            rows = end_to_end([*samples, model.encoder.encode(batch.take(least), n_threads)])
            samples, keys = [rows.take(kept)], keys[kept]
        if not n_rows:
            raise FieldwiseError("There are no rows to measure the columns on. Give some.")
        shares = {name: float(unseen / total) for name, (unseen, total) in counts.items() if total}
        return cls(n_rows, dict(sorted(shares.items(), key=lambda item: -item[1])), samples[0].flat())
