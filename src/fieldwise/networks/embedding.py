"""The embedding stage: from a batch's entries to one vector for each field."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fieldwise.networks.architecture import Architecture
from fieldwise.networks.entries import Entries
from fieldwise.networks.layers import MLP

_ATTENTION_UNITS = (32,)


class Fields(NamedTuple):
    """Sums over each field's entries. Scaling a field's x by t scales these by t, t, t² and t³."""

    linear: Tensor  # (rows, fields, outputs): Σ x w
    vectors: Tensor  # (rows, embedded fields, k): e = Σ x v
    within: Tensor | None  # (rows, embedded fields, k): Σ_{i<j} x_i v_i ⊙ x_j v_j. None stands for zeros
    triples: Tensor | None = None  # likewise, over each three entries of a field


def sum_of_triples(sums: Any, squares: Any, cubes: Any) -> Any:
    """Gives Σ_{i<j<l} a_i a_j a_l from Σ a, Σ a² and Σ a³, by Newton's identity."""
    return (sums * (sums * sums - squares * 3.0) + cubes * 2.0) / 6.0


class Attention(nn.Module):
    """DIN's activation unit (Zhou et al. 2018): what to add to an item's value, given the candidate.

    As there, the weights need not sum to 1. It starts at zero, which is mean pooling.
    """

    def __init__(self, n_factors: int) -> None:
        super().__init__()
        self.mlp = MLP(4 * n_factors, _ATTENTION_UNITS)

    def forward(self, items: Tensor, candidates: Tensor) -> Tensor:
        """(items, k), (items, k) → (items,)"""
        # L2 keeps vectors short, and their products would be too small to learn from.
        v, c = (x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-4) for x in (items, candidates))
        return self.mlp(torch.cat([v, c, v - c, v * c], 1))[:, 0]


class Embedding(nn.Module):
    """It holds no table: its caller looks up the entries' weights and vectors."""

    def __init__(self, architecture: Architecture, needs_pairs: bool, needs_triples: bool = False) -> None:
        super().__init__()
        self.architecture, self.needs_pairs, self.needs_triples = architecture, needs_pairs, needs_triples
        self.attention = nn.ModuleList(Attention(architecture.n_factors) for _ in architecture.attention)

    def forward(self, entries: Entries, weights: Tensor, embedded: Entries, vectors: Tensor) -> Fields:
        """`weights` has one for each of `entries`, and `vectors` one for each of `embedded`, their first fields."""
        if self.attention:
            terms = vectors * self._attended(embedded, vectors)[:, None]
        else:
            terms = vectors if embedded.is_binary else vectors * embedded.values[:, None]
        sums = embedded.sum_by_field(terms)
        within = self._within(embedded, terms) if self.needs_pairs and embedded.cells is not None else None
        triples = None
        if self.needs_triples and embedded.cells is not None:
            triples = sum_of_triples(sums, embedded.sum_by_field(terms.square()), embedded.sum_by_field(terms.pow(3)))
        weights = weights.reshape(len(weights), self.architecture.n_outputs)
        return Fields(entries.sum_by_field(weights * entries.values[:, None]), sums, within, triples)

    def _attended(self, entries: Entries, vectors: Tensor) -> Tensor:
        cells, values = entries.numbered_cells(), entries.values
        sums = entries.sum_by_field(vectors * values[:, None])
        for unit, (field, candidate) in zip(self.attention, self.architecture.attention, strict=True):
            items = entries.in_fields(field, field + 1)
            candidates = sums[:, candidate].index_select(0, cells[items] // entries.n_fields)
            values = values.index_add(0, items, unit(vectors.index_select(0, items), candidates))
        return values

    def _within(self, entries: Entries, terms: Tensor) -> Tensor:
        k = self.architecture.n_factors
        if terms.shape[1] > k:  # field-aware: each entry's vector for its own field
            field = entries.numbered_cells() % entries.n_fields
            terms = terms.gather(1, field[:, None] * k + torch.arange(k, device=field.device))
        return (entries.sum_by_field(terms).square() - entries.sum_by_field(terms.square())) / 2
