"""The field-weighted factorization machine (Pan et al. 2018)."""

import torch
from torch import Tensor

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body
from fieldwise.networks.embedding import Fields
from fieldwise.networks.layers import Readout


class FwFM(Body):
    """Σ w_j x_j + Σ_{i<j} r_{f(i),f(j)} ⟨v_i, v_j⟩ x_i x_j, with a learnt strength r for each pair of fields"""

    has_pairs, has_layers = True, False

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        self.between = Readout(shape.n_embedded**2, shape.n_outputs, learns=True)
        self.within = Readout(shape.n_embedded, shape.n_outputs, learns=True)

    def forward(self, fields: Fields) -> Tensor:
        products = torch.triu(fields.vectors @ fields.vectors.mT, 1)  # (rows, f, g) for f < g
        within = 0 if fields.within is None else self.within(fields.within.sum(2))
        return fields.linear.sum(1) + self.between(products.flatten(1)) + within
