"""The neural factorization machine (He and Chua 2017)."""

from torch import Tensor, nn

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body, pairs
from fieldwise.networks.embedding import Fields
from fieldwise.networks.layers import MLP


class NFM(Body):
    """Σ w_j x_j + MLP(Σ_{i<j} x_i v_i ⊙ x_j v_j)"""

    has_pairs = True

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(shape.n_factors) if shape.batch_norm else nn.Identity()
        self.mlp = MLP(shape.n_factors, shape.hidden_units, shape.batch_norm, dropout, shape.n_outputs)

    def forward(self, fields: Fields) -> Tensor:
        return fields.linear.sum(1) + self.mlp(self.norm(pairs(fields)))
