"""Layers that several networks share."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """Cuts each random draw into four. On a CPU that is three times as fast as PyTorch's own."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.p and inputs.is_cpu):
            return super().forward(inputs)
        draws = torch.empty(inputs.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        kept = draws[: inputs.numel()].view(inputs.shape).float().ge_(2**16 * self.p - 2**15)
        return inputs * kept.div_(1 - self.p)


def hidden_layers(width: int, units: Sequence[int], batch_norm: bool = False, dropout: float = 0.0) -> nn.Sequential:
    """Four modules for each layer, so that the layers keep their numbers whatever the settings."""
    layers = nn.Sequential()
    for n_in, n_out in pairwise([width, *units]):
        norm = nn.BatchNorm1d(n_out) if batch_norm else nn.Identity()
        # Batch norm cancels a bias, whose gradient is then rounding noise that Adam would blow up into steps.
        layers.extend([nn.Linear(n_in, n_out, bias=not batch_norm), norm, nn.ReLU(inplace=True), Dropout(dropout)])
    return layers


class Output(nn.Linear):
    """(rows, width) → (rows, outputs). It starts at zero, and so leaves the rest of the score as it is."""

    def __init__(self, width: int, n_outputs: int) -> None:
        super().__init__(width, n_outputs, bias=False)
        nn.init.zeros_(self.weight)


class Readout(nn.Module):
    """(rows, terms) → (rows, outputs): the sum of the terms, weighted if it `learns` or has several classes.

    One output's weights start at 1. Classes' start at random: were they equal, the terms would get no gradient.
    """

    def __init__(self, n_terms: int, n_outputs: int, learns: bool = False) -> None:
        super().__init__()
        start = torch.ones(1, n_terms) if n_outputs == 1 else torch.randn(n_outputs, n_terms)
        self.weight = nn.Parameter(start) if learns or n_outputs > 1 else None

    def forward(self, terms: Tensor) -> Tensor:
        return terms.sum(1, keepdim=True) if self.weight is None else terms @ self.weight.T


class MLP(nn.Module):
    """(rows, …) → (rows, outputs)"""

    def __init__(
        self, width: int, units: Sequence[int], batch_norm: bool = False, dropout: float = 0.0, n_outputs: int = 1
    ) -> None:
        super().__init__()
        self.hidden = hidden_layers(width, units, batch_norm, dropout)
        self.output = Output(units[-1], n_outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.output(self.hidden(inputs.flatten(1)))
