"""Layers that several networks share."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


def hidden_layers(width: int, units: Sequence[int], batch_norm: bool = False, dropout: float = 0.0) -> nn.Sequential:
    """Four modules for each layer, so that parameters keep their names whatever the settings."""
    layers = nn.Sequential()
    for n_in, n_out in pairwise([width, *units]):
        norm = nn.BatchNorm1d(n_out) if batch_norm else nn.Identity()
        layers.extend([nn.Linear(n_in, n_out), norm, nn.ReLU(inplace=True), nn.Dropout(dropout)])
    return layers


class Output(nn.Linear):
    """(rows, width) → (rows,). It starts at zero, and so leaves the rest of the score as it is."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden)[:, 0]


class MLP(nn.Module):
    """(rows, …) → (rows,)"""

    def __init__(self, width: int, units: Sequence[int], batch_norm: bool = False, dropout: float = 0.0) -> None:
        super().__init__()
        self.hidden = hidden_layers(width, units, batch_norm, dropout)
        self.output = Output(units[-1])

    def forward(self, inputs: Tensor) -> Tensor:
        return self.output(self.hidden(inputs.flatten(1)))
