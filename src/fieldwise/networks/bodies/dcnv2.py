"""DCN-V2 (Wang et al. 2021), with low-rank cross layers beside the MLP."""

from torch import Tensor, nn

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body
from fieldwise.networks.embedding import Fields
from fieldwise.networks.layers import MLP, Output

_CROSS_LAYERS = 2
_RANK = 64


class DCNv2(Body):
    """⟨u, x_L⟩ + MLP(x_0), where x_0 = e_1 … e_F and x_{l+1} = x_0 ⊙ (U_l V_l x_l + b_l) + x_l"""

    has_linear = False

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        rank = min(_RANK, shape.width)
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(shape.width, rank, bias=False), nn.Linear(rank, shape.width))
            for _ in range(_CROSS_LAYERS)
        )
        self.output = Output(shape.width, shape.n_outputs)
        self.mlp = MLP(shape.width, shape.hidden_units, shape.batch_norm, dropout, shape.n_outputs)

    def forward(self, fields: Fields) -> Tensor:
        x = x0 = fields.vectors.flatten(1)
        for layer in self.cross:
            x = x0 * layer(x) + x
        return self.output(x) + self.mlp(x0)
