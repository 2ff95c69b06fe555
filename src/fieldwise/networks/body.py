"""What the networks have in common."""

from torch import Tensor, nn

from fieldwise.networks.embedding import Fields


class Body(nn.Module):
    """Made from an architecture and a dropout rate. `forward` takes Fields to scores (rows,), without the bias."""

    has_linear = True  # whether it reads Fields.linear
    has_pairs = False  # whether it reads Fields.within


def pairs(fields: Fields) -> Tensor:
    """Σ_{i<j} x_i v_i ⊙ x_j v_j over all of a row's entries, of shape (rows, k)."""
    e = fields.vectors
    between = (e.sum(1).square() - (e * e).sum(1)) / 2
    return between if fields.within is None else between + fields.within.sum(1)
