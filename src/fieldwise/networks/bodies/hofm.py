"""The third-order factorization machine (Blondel et al. 2016), whose two orders share their vectors."""

from torch import Tensor

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies.base import Body, pairs
from fieldwise.networks.embedding import Fields, sum_of_triples
from fieldwise.networks.layers import Readout


def triples(fields: Fields) -> Tensor:
    """Σ_{i<j<l} x_i v_i ⊙ x_j v_j ⊙ x_l v_l, of shape (rows, k): from three fields, from two, and from one."""
    e = fields.vectors
    total = sum_of_triples(e.sum(1), e.square().sum(1), e.pow(3).sum(1))
    if fields.within is None or fields.triples is None:
        return total
    return total + (fields.within * (e.sum(1, keepdim=True) - e) + fields.triples).sum(1)


class HOFM(Body):
    """Σ w_j x_j + Σ_{i<j} ⟨θ₂, v_i ⊙ v_j⟩ x_i x_j + Σ_{i<j<l} ⟨θ₃, v_i ⊙ v_j ⊙ v_l⟩ x_i x_j x_l"""

    has_pairs = has_triples = True
    has_layers = False

    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        self.second = Readout(shape.n_factors, shape.n_outputs, learns=True)
        self.third = Readout(shape.n_factors, shape.n_outputs, learns=True)

    def forward(self, fields: Fields) -> Tensor:
        return fields.linear.sum(1) + self.second(pairs(fields)) + self.third(triples(fields))
