"""xDeepFM (Lian et al. 2018)."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body
from fieldwise.networks.embedding import Fields
from fieldwise.networks.layers import MLP, Output

_FEATURE_MAPS = (16, 16)


class XDeepFM(Body):
    """Σ w_j x_j + CIN(e_1 … e_F) + MLP(e_1 … e_F)

    The CIN's maps are X⁰ = e and Xˡ_h = Σ_{i,j} Wˡ_{hij} Xˡ⁻¹_i ⊙ X⁰_j. Its output weighs the sum of each map.
    """

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        sizes = pairwise([shape.n_embedded, *_FEATURE_MAPS])
        self.cin = nn.ModuleList(nn.Linear(n_in * shape.n_embedded, n_out, bias=False) for n_in, n_out in sizes)
        self.output = Output(sum(_FEATURE_MAPS), shape.n_outputs)
        self.mlp = MLP(shape.width, shape.hidden_units, shape.batch_norm, dropout, shape.n_outputs)

    def forward(self, fields: Fields) -> Tensor:
        x = x0 = fields.vectors.transpose(1, 2).contiguous()  # (rows, k, maps)
        sums = []
        for layer in self.cin:
            x = layer((x[..., :, None] * x0[..., None, :]).flatten(2))
            sums.append(x.sum(1))
        return fields.linear.sum(1) + self.output(torch.cat(sums, 1)) + self.mlp(fields.vectors)
