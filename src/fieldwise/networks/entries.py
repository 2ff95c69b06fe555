"""Rows as tensors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fieldwise.rows import Rows


class Entries(NamedTuple):
    """The entries of a batch, row after row. Nothing is padded, so a long list costs only its own row."""

    features: Tensor  # (entries,)
    values: Tensor  # (entries,)
    cells: Tensor | None  # (entries,): row · n_fields + field. None if each cell has exactly one entry
    n_rows: int
    n_fields: int
    is_binary: bool = False  # whether every value is known to be 1

    def numbered_cells(self) -> Tensor:
        return torch.arange(len(self.features), device=self.features.device) if self.cells is None else self.cells

    def sum_by_field(self, terms: Tensor) -> Tensor:
        """(entries, …) → (rows, fields, …)"""
        if self.cells is not None:
            terms = terms.new_zeros(self.n_rows * self.n_fields, *terms.shape[1:]).index_add_(0, self.cells, terms)
        return terms.unflatten(0, (self.n_rows, self.n_fields))

    def first_fields(self, n_fields: int) -> Entries:
        if n_fields == self.n_fields:
            return self
        cells = self.numbered_cells()
        kept = torch.nonzero(cells % self.n_fields < n_fields)[:, 0]
        cells = cells[kept] // self.n_fields * n_fields + cells[kept] % self.n_fields
        is_plain = torch.equal(cells, torch.arange(self.n_rows * n_fields, device=cells.device))
        features, values = self.features[kept], self.values[kept]
        return Entries(features, values, None if is_plain else cells, self.n_rows, n_fields, self.is_binary)


class TensorRows:
    """Rows on a device, from which batches are taken there."""

    def __init__(self, rows: Rows, n_fields: int, device: torch.device | str = "cpu") -> None:
        def placed(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)

        rows = rows.flat()
        self.n_rows, self.n_fields = len(rows), n_fields
        self.offsets, self.features, self.values = placed(rows.offsets), placed(rows.features), placed(rows.values)
        is_even = (np.diff(rows.offsets) == n_fields).all()
        is_plain = is_even and (rows.fields.reshape(-1, n_fields) == np.arange(n_fields, dtype=np.uint16)).all()
        self.is_binary = bool((rows.values == 1).all())
        self.fields = None if is_plain else placed(rows.fields.astype(np.int32))

    def take(self, rows: Tensor) -> Entries:
        if self.fields is None:
            features, values = (
                column.view(self.n_rows, self.n_fields).index_select(0, rows).flatten()
                for column in (self.features, self.values)
            )
            return Entries(features.long(), values, None, len(rows), self.n_fields, self.is_binary)
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        row = torch.repeat_interleave(lengths)
        at = (starts - lengths.cumsum(0) + lengths)[row] + torch.arange(len(row), device=row.device)
        features, values, fields = (column.index_select(0, at) for column in (self.features, self.values, self.fields))
        return Entries(features.long(), values, row * self.n_fields + fields, len(rows), self.n_fields, self.is_binary)

    def whole(self) -> Entries:
        return self.take(torch.arange(self.n_rows, device=self.offsets.device))
