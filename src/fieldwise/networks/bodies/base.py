"""What the networks have in common."""

from typing import Any

import torch
from torch import Tensor, nn

from fieldwise.networks.embedding import Fields


class Body(nn.Module):
    """Made from an architecture and a dropout rate. `forward` takes Fields to scores (rows, outputs), less the bias."""

    has_linear = True  # whether it reads Fields.linear
    has_pairs = False  # whether it reads Fields.within
    has_triples = False  # whether it reads Fields.triples
    has_layers = True  # whether `hidden_units` and `batch_norm` apply
    is_factorization = False  # whether the fitted model is saved as an ordinary FM or FFM, which needs no PyTorch
    is_field_aware = False  # whether a feature has a vector for each field
    embeds_crosses = True  # False leaves crosses to the linear term, and adds some where none are declared
    starts_from_fm = False  # whether `init` applies


class _PairsBetween(torch.autograd.Function):
    """½ (s² − Σ e_f²), where s = Σ e_f. Its gradient s − e_f takes fewer passes than autograd would make."""

    @staticmethod
    def forward(context: Any, e: Tensor) -> Tensor:
        s = e.sum(1)
        context.save_for_backward(e, s)
        return (s * s - (e * e).sum(1)) / 2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        e, s = context.saved_tensors
        return (s[:, None] - e).mul_(gradient[:, None])


def pairs(fields: Fields) -> Tensor:
    """Σ_{i<j} x_i v_i ⊙ x_j v_j over all of a row's entries, of shape (rows, k)."""
    between = _PairsBetween.apply(fields.vectors)
    return between if fields.within is None else between + fields.within.sum(1)
