"""The factorization machine (Rendle 2010)."""

from torch import Tensor

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body, pairs
from fieldwise.networks.embedding import Fields
from fieldwise.networks.layers import Readout


class FM(Body):
    """Σ w_j x_j + Σ_{i<j} ⟨v_i, v_j⟩ x_i x_j"""

    has_pairs = is_factorization = starts_from_fm = True
    has_layers = False

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        self.readout = Readout(shape.n_factors, shape.n_outputs)

    def forward(self, fields: Fields) -> Tensor:
        return fields.linear.sum(1) + self.readout(pairs(fields))
