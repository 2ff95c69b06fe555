"""Rows as tensors. Every size is known on the CPU, so nothing here waits for a GPU."""

from __future__ import annotations

from collections.abc import Sequence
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
    field_sizes: Sequence[int] = ()  # with cells: each field's number of entries
    n_plain_fields: int = 0  # with cells: how many of the first fields have exactly one entry in each row

    def numbered_cells(self) -> Tensor:
        return torch.arange(len(self.features), device=self.features.device) if self.cells is None else self.cells

    def sum_by_field(self, terms: Tensor) -> Tensor:
        """(entries, …) → (rows, fields, …)"""
        if self.cells is not None:
            terms = terms.new_zeros(self.n_rows * self.n_fields, *terms.shape[1:]).index_add_(0, self.cells, terms)
        return terms.unflatten(0, (self.n_rows, self.n_fields))

    def in_fields(self, first: int, end: int) -> Tensor:
        """Gives the numbers of the entries in the fields from `first` up to `end`."""
        if self.cells is None:
            return self.numbered_cells().view(self.n_rows, self.n_fields)[:, first:end].flatten()
        fields = self.cells % self.n_fields
        return torch.nonzero_static((first <= fields) & (fields < end), size=sum(self.field_sizes[first:end]))[:, 0]

    def first_fields(self, n_fields: int) -> Entries:
        if n_fields == self.n_fields:
            return self
        kept, cells = self.in_fields(0, n_fields), None
        if self.cells is not None and n_fields > self.n_plain_fields:
            cells = self.cells[kept] // self.n_fields * n_fields + self.cells[kept] % self.n_fields
        return self._replace(features=self.features[kept], values=self.values[kept], cells=cells, n_fields=n_fields)


def placed(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU runs beside the CPU."""
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _n_plain_fields(rows: Rows, n_fields: int) -> int:
    """Counts the first fields that have exactly one entry in each row. Entries are sorted by field."""
    places = np.arange(len(rows.fields)) - np.repeat(rows.offsets[:-1], lengths := np.diff(rows.offsets))
    misplaced = np.minimum(places, rows.fields)[places != rows.fields]
    return int(min(misplaced.min(initial=n_fields), lengths.min(initial=n_fields)))


class TensorRows:
    """Rows on a device, from which batches are taken there."""

    def __init__(self, rows: Rows, n_fields: int, device: torch.device | str = "cpu") -> None:
        rows, self.device = rows.flat(), torch.device(device)
        self.n_rows, self.n_fields, self.is_binary = len(rows), n_fields, bool((rows.values == 1).all())
        self.features, self.values = placed(rows.features, self.device), placed(rows.values, self.device)
        is_even = (np.diff(rows.offsets) == n_fields).all()
        self.is_plain = is_even and (rows.fields.reshape(-1, n_fields) == np.arange(n_fields, dtype=np.uint16)).all()
        if not self.is_plain:
            self.offsets = placed(rows.offsets, self.device)
            self.fields = placed(rows.fields.astype(np.int32), self.device)
            self._on_cpu, self._n_plain_fields = rows, _n_plain_fields(rows, n_fields)

    def take(self, rows: Tensor, same_on_cpu: np.ndarray) -> Entries:
        if self.is_plain:
            features, values = (
                column.view(self.n_rows, self.n_fields).index_select(0, rows).flatten()
                for column in (self.features, self.values)
            )
            return Entries(features.long(), values, None, len(rows), self.n_fields, self.is_binary)
        sizes = np.bincount(self._on_cpu.take(same_on_cpu).fields, minlength=self.n_fields).tolist()
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        row = torch.repeat_interleave(lengths, output_size=sum(sizes))
        at = (starts - lengths.cumsum(0) + lengths)[row] + torch.arange(len(row), device=row.device)
        features, values, fields = (column.index_select(0, at) for column in (self.features, self.values, self.fields))
        cells, shape = row * self.n_fields + fields, (len(rows), self.n_fields)
        return Entries(features.long(), values, cells, *shape, self.is_binary, sizes, self._n_plain_fields)

    def whole(self) -> Entries:
        return self.take(torch.arange(self.n_rows, device=self.device), np.arange(self.n_rows))
