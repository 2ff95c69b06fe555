"""Where a deep model trains, and its batches there."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fieldwise.errors import FieldwiseError
from fieldwise.networks.entries import Entries, TensorRows
from fieldwise.training.data.dataset import Dataset, Examples, random_order, split_whole
from fieldwise.training.settings.declaring import AUTO, is_auto

_BYTES_PER_ENTRY, _BYTES_PER_ROW = 12, 16


def device_named(name: Any, or_any: bool = False) -> torch.device:
    """The name "auto" means a GPU where there is one. With `or_any`, so does the name of a GPU that is not there."""
    name = ("cuda" if torch.cuda.is_available() else "cpu") if is_auto(name) else str(name)
    if name == "cpu":
        return torch.device(name)
    if not (found := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise FieldwiseError(f"device must be 'auto', 'cpu', 'cuda' or such as 'cuda:1'; got {name!r}.")
    if int(found[1] or 0) < (n_gpus := torch.cuda.device_count()):
        return torch.device("cuda", int(found[1] or torch.cuda.current_device()))
    if or_any:
        return device_named(AUTO)
    raise FieldwiseError(f"device is {name!r}, but PyTorch finds {n_gpus} CUDA devices. Choose 'auto' or 'cpu'.")


def has_mixed_precision(device: torch.device) -> bool:
    """bfloat16 has the range of float32, so it needs no loss scaling. GPUs have it from Ampere on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def room_for_rows(device: torch.device) -> int:
    """In bytes. On the CPU, the data set already keeps what fits."""
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 0


class Batch(NamedTuple):
    entries: Entries
    targets: Tensor
    weights: Tensor
    base_scores: Tensor | None = None
    groups: Tensor | None = None  # The loss of queries is worked out on the CPU, so these stay there.


class _Chunk:
    def __init__(self, examples: Examples, n_fields: int, device: torch.device) -> None:
        self.rows = TensorRows(examples.rows, n_fields, device)
        self.targets = torch.from_numpy(examples.targets).to(device)
        self.weights = torch.from_numpy(examples.weights).to(device)
        self.base_scores = None if examples.base_scores is None else torch.from_numpy(examples.base_scores).to(device)
        self.groups = examples.groups

    def batches(self, order: np.ndarray, size: int) -> Iterator[Batch]:
        """Of nearly equal sizes, so that the last is not a noisy few, and of whole queries."""
        parts = split_whole(order, -(-len(order) // size), self.groups)
        placed = torch.from_numpy(order).to(self.targets.device).split([len(part) for part in parts])
        for part, rows in zip(parts, placed, strict=True):
            base_scores = None if self.base_scores is None else self.base_scores[rows]
            groups = None if self.groups is None else torch.from_numpy(self.groups[part].view(np.int64))
            yield Batch(self.rows.take(rows), self.targets[rows], self.weights[rows], base_scores, groups)


class Feed:
    """A data set's batches. Its rows stay on the device if they fit, and else go there a chunk at a time."""

    def __init__(self, data: Dataset, n_fields: int, device: torch.device) -> None:
        self.data, self.n_fields, self.device = data, n_fields, device
        self.resident: list[_Chunk] = []
        if _BYTES_PER_ENTRY * data.n_entries + _BYTES_PER_ROW * data.n_rows < room_for_rows(device):
            self.resident = [_Chunk(chunk, n_fields, device) for chunk, _ in data.shuffled(np.random.default_rng(0))]

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Batch]:
        if self.resident:
            for chunk in (self.resident[i] for i in rng.permutation(len(self.resident))):
                yield from chunk.batches(random_order(len(chunk.targets), chunk.groups, rng), size)
        else:
            for examples, order in self.data.shuffled(rng):
                yield from _Chunk(examples, self.n_fields, self.device).batches(order, size)
