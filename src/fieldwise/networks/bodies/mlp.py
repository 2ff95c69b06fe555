"""A plain MLP over the fields' vectors."""

from torch import Tensor

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body
from fieldwise.networks.embedding import Fields
from fieldwise.networks.layers import MLP


class PlainMLP(Body):
    """MLP(e_1 … e_F)"""

    has_linear = False

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        self.mlp = MLP(shape.width, shape.hidden_units, shape.batch_norm, dropout, shape.n_outputs)

    def forward(self, fields: Fields) -> Tensor:
        return self.mlp(fields.vectors)
