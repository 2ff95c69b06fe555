"""Wide & Deep (Cheng et al. 2016)."""

from torch import Tensor

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body
from fieldwise.networks.embedding import Fields
from fieldwise.networks.layers import MLP


class WideDeep(Body):
    """Σ w_j x_j over raw and crossed features + MLP(e_1 … e_F) over the raw fields"""

    embeds_crosses = False

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        self.mlp = MLP(shape.width, shape.hidden_units, shape.batch_norm, dropout, shape.n_outputs)

    def forward(self, fields: Fields) -> Tensor:
        return fields.linear.sum(1) + self.mlp(fields.vectors)
