"""A data set's batches, on the device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fieldwise.networks.entries import Entries, TensorRows, placed
from fieldwise.tables.ahead import read_ahead
from fieldwise.training.data.dataset import Dataset, Examples, random_order, split_whole
from fieldwise.training.solvers.deep import devices

_BYTES_PER_ENTRY, _BYTES_PER_ROW = 12, 16  # on the device


class Batch(NamedTuple):
    entries: Entries
    targets: Tensor
    weights: Tensor
    base_scores: Tensor | None = None
    groups: Tensor | None = None  # The loss of queries is worked out on the CPU, so these stay there.


class _Chunk:
    def __init__(self, examples: Examples, n_fields: int, device: torch.device) -> None:
        self.rows = TensorRows(examples.rows, n_fields, device)
        self.targets = placed(examples.targets, device)
        self.weights = placed(examples.weights, device)
        self.base_scores = None if examples.base_scores is None else placed(examples.base_scores, device)
        self.groups = examples.groups

    def batches(self, order: np.ndarray, size: int) -> Iterator[Batch]:
        """Their sizes differ by 1 at most, so the last is not a noisy few. A query's rows stay together."""
        parts = split_whole(order, -(-len(order) // size), self.groups)
        on_device = placed(order, self.rows.device).split([len(part) for part in parts])
        for part, rows in zip(parts, on_device, strict=True):
            base_scores = None if self.base_scores is None else self.base_scores[rows]
            groups = None if self.groups is None else torch.from_numpy(self.groups[part].view(np.int64))
            yield Batch(self.rows.take(rows, part), self.targets[rows], self.weights[rows], base_scores, groups)


class Feed:
    """A data set's batches. Its rows stay on the device if they fit, and else go there a chunk at a time."""

    def __init__(self, data: Dataset, n_fields: int, device: torch.device) -> None:
        self.data, self.n_fields, self.device = data, n_fields, device
        self.resident: list[_Chunk] = []
        if _BYTES_PER_ENTRY * data.n_entries + _BYTES_PER_ROW * data.n_rows < devices.room_for_rows(device):
            self.resident = [_Chunk(chunk, n_fields, device) for chunk, _ in data.shuffled(np.random.default_rng(0))]

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Batch]:
        if self.resident:
            for chunk in (self.resident[i] for i in rng.permutation(len(self.resident))):
                yield from chunk.batches(random_order(len(chunk.targets), chunk.groups, rng), size)
            return
        chunks = ((_Chunk(examples, self.n_fields, self.device), order) for examples, order in self.data.shuffled(rng))
        # While a GPU trains on one chunk, the next is read and copied to it.
        for chunk, order in chunks if self.device.type == "cpu" else read_ahead(chunks):
            yield from chunk.batches(order, size)
