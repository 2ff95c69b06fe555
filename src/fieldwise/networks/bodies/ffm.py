"""The field-aware factorization machine (Juan et al. 2016)."""

from torch import Tensor

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body
from fieldwise.networks.embedding import Fields
from fieldwise.networks.layers import Readout


class FFM(Body):
    """Σ w_j x_j + Σ_{i<j} ⟨v_{i,f(j)}, v_{j,f(i)}⟩ x_i x_j"""

    has_pairs = is_factorization = is_field_aware = True
    has_layers = False

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        self.n_factors = shape.n_factors
        self.readout = Readout(shape.n_factors, shape.n_outputs)

    def forward(self, fields: Fields) -> Tensor:
        e = fields.vectors.unflatten(2, (-1, self.n_factors))  # (rows, own field, other field, k)
        between = (e * e.transpose(1, 2)).movedim(3, 1).triu(1).sum((2, 3))
        within = 0 if fields.within is None else fields.within.sum(1)
        return fields.linear.sum(1) + self.readout(between + within)
