"""A whole network but for its tables: the embedding stage, a body and the bias."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fieldwise.errors import FieldwiseError
from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies import body_class
from fieldwise.networks.bodies.base import Body
from fieldwise.networks.embedding import Embedding, Fields
from fieldwise.networks.entries import Entries
from fieldwise.networks.runtime import seeded

Lookup = Callable[[Tensor], Tensor]


class Network(nn.Module):
    def __init__(self, architecture: Architecture, dropout: float = 0.0, module_class: Any = None) -> None:
        super().__init__()
        self.architecture, self.dropout = architecture, dropout
        self.bias = nn.Parameter(torch.zeros(architecture.n_outputs))
        self.body: Body = body_class(architecture.name)(architecture, module_class or dropout)
        self.embedding = Embedding(architecture, self.body.has_pairs, self.body.has_triples)

    @classmethod
    def of(cls, architecture: Architecture, arrays: dict[str, np.ndarray], module_class: Any = None) -> Network:
        """A network for scoring, on the CPU."""
        # Ours are made without storage. A user's may hold tensors that are not saved, so it is made in full.
        with seeded(0) if module_class else torch.device("meta"):
            network = cls(architecture, module_class=module_class)
        network.load(arrays, assign=True)
        return network.eval().requires_grad_(False)

    def arrays(self) -> dict[str, np.ndarray]:
        """A copy of its parameters and buffers."""
        return {name: tensor.numpy(force=True).copy() for name, tensor in self.state_dict().items()}

    def load(self, arrays: dict[str, np.ndarray], assign: bool = False) -> None:
        try:
            self.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()}, assign=assign)
        except RuntimeError as error:
            name = self.architecture.class_name
            remedy = f"Pass the class {name} as it was in training." if name else "Train the model again."
            raise FieldwiseError(f"The saved parameters do not fit the network. {remedy}\n{error}") from None

    def embed(self, entries: Entries, weights_of: Lookup, vectors_of: Lookup) -> Fields:
        embedded = entries.first_fields(self.architecture.n_embedded)
        return self.embedding(entries, weights_of(entries.features), embedded, vectors_of(embedded.features))

    def forward(self, fields: Fields) -> Tensor:
        """Gives raw scores of shape (rows,), or for several classes (rows, classes)."""
        if self.training and self.dropout:
            kept = nn.functional.dropout(fields.vectors.new_ones(*fields.vectors.shape[:2], 1), self.dropout)
            within, triples = (None if part is None else part * kept for part in (fields.within, fields.triples))
            fields = Fields(fields.linear, fields.vectors * kept, within, triples)
        scores = self.bias + self.body(fields)
        for field in () if self.body.has_linear else self.architecture.training_only:
            scores = scores + fields.linear[:, field]
        return scores.squeeze(1) if self.architecture.n_outputs == 1 else scores
