"""DeepFM (Guo et al. 2017)."""

from torch import Tensor

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body, pairs
from fieldwise.networks.embedding import Fields
from fieldwise.networks.layers import MLP, Readout


class DeepFM(Body):
    """Σ w_j x_j + Σ_{i<j} ⟨v_i, v_j⟩ x_i x_j + MLP(e_1 … e_F)"""

    has_pairs = starts_from_fm = True

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        self.readout = Readout(shape.n_factors, shape.n_outputs)
        self.mlp = MLP(shape.width, shape.hidden_units, shape.batch_norm, dropout, shape.n_outputs)

    def forward(self, fields: Fields) -> Tensor:
        return fields.linear.sum(1) + self.readout(pairs(fields)) + self.mlp(fields.vectors)
