"""FinalMLP (Mao et al. 2023), with gates that are learnt and the same for every row."""

import torch
from torch import Tensor, nn

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body
from fieldwise.networks.embedding import Fields
from fieldwise.networks.layers import Output, Readout, hidden_layers

_MOST_HEADS = 8


class FinalMLP(Body):
    """⟨u, a⟩ + ⟨u′, b⟩ + Σ_h a_hᵀ W_h b_h over heads h, where a = MLP(2σ(g) ⊙ e) and b = MLP′(2σ(g′) ⊙ e)"""

    has_linear = False

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        n_out = shape.hidden_units[-1]
        n_heads = max(n for n in range(1, _MOST_HEADS + 1) if n_out % n == 0)
        self.gates = nn.Parameter(torch.zeros(2, shape.width))
        self.streams = nn.ModuleList(
            hidden_layers(shape.width, shape.hidden_units, shape.batch_norm, dropout) for _ in range(2)
        )
        self.output = Output(2 * n_out, shape.n_outputs)
        self.fusion = nn.Parameter(torch.zeros(n_heads, n_out // n_heads, n_out // n_heads))
        self.readout = Readout(n_out, shape.n_outputs)

    def forward(self, fields: Fields) -> Tensor:
        e, gates = fields.vectors.flatten(1), 2 * self.gates.sigmoid()
        a, b = (stream(gates[i] * e) for i, stream in enumerate(self.streams))
        a_heads, b_heads = (x.unflatten(1, self.fusion.shape[:2]).transpose(0, 1) for x in (a, b))  # (heads, rows, n)
        fused = (a_heads @ self.fusion * b_heads).transpose(0, 1).flatten(1)
        return self.output(torch.cat([a, b], 1)) + self.readout(fused)
