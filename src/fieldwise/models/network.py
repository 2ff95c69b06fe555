"""The parameters of a deep model. They are NumPy arrays, and PyTorch is imported only to score."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fieldwise.checks import check_array
from fieldwise.errors import FieldwiseError, needing, quoted
from fieldwise.kernels.team import run_each
from fieldwise.networks.architecture import Architecture
from fieldwise.networks.bodies import BODIES
from fieldwise.rows import Rows

if TYPE_CHECKING:
    from torch import Tensor

    from fieldwise.networks.embedding import Fields
    from fieldwise.networks.network import Network

_FLOATS_PER_BATCH = 2**19  # in its entries' vectors, and in its fields' vectors
_FLOATS_PER_GPU_BATCH = 2**24  # A GPU has no cache to stay within, and each launch costs time.


def batches_of(rows: Rows, architecture: Architecture, n_floats: int | None = None) -> Iterator[Rows]:
    """The rows in order, in pieces that are small enough to score at once."""
    n_floats = n_floats or _FLOATS_PER_BATCH
    most_rows = max(n_floats // max(architecture.width, *architecture.hidden_units, 1), 1)
    for start, stop in rows.spans(max(n_floats // architecture.vector_length, 1)):
        for first in range(start, stop, most_rows):
            yield rows.slice(first, min(first + most_rows, stop))


def weights_shape(n_features: int, n_outputs: int) -> tuple[int, ...]:
    return (n_features,) if n_outputs == 1 else (n_features, n_outputs)


def by_output(batches: list[np.ndarray], n_outputs: int) -> np.ndarray:
    """Joins the batches' scores in the shape (outputs, rows), as float64."""
    return np.concatenate([np.empty((0, n_outputs)), *(scores.reshape(-1, n_outputs) for scores in batches)]).T


@dataclass
class NetworkScorer:
    """Scores in two stages, from any number of threads:

        fields = scorer.embed(rows)      # Fields: each field's linear term, vector and inner pairs
        scores = scorer.network(fields)  # (rows,) or (rows, classes), before the link; differentiable in `fields`

    `network` is a torch module in evaluation mode. Its `embedding` holds the attention units, and its `body`
    the layers. The models torch-fm and torch-ffm have no such scorer: theirs is a Factorization.
    """

    architecture: Architecture
    weights: np.ndarray  # (features,) or (features, classes); zero for networks without a linear term
    vectors: np.ndarray  # (features of the embedded fields, k); those features come first
    parameters: dict[str, np.ndarray]  # the network's state_dict
    module_class: Any = None  # a user's own, which no file holds
    device: str = "cpu"  # where `score` runs; no file holds it either

    @property
    def n_features(self) -> int:
        return len(self.weights)

    @property
    def n_outputs(self) -> int:
        return self.architecture.n_outputs

    @property
    def n_parameters(self) -> int:
        return self.weights.size + self.vectors.size + sum(array.size for array in self.parameters.values())

    @cached_property
    def network(self) -> Network:
        name = self.architecture.class_name
        if self.architecture.name == "custom" and self.module_class is None:
            raise FieldwiseError(
                f"This model has its own network, {quoted(name)}, and a model file holds no code. "
                "Use it from Python, and pass the class: fieldwise.load(path, network=TheClass)."
            )
        with needing("deep"):
            from fieldwise.networks.network import Network
        if self.architecture.name not in BODIES:
            raise FieldwiseError(f"This version has no network {quoted(self.architecture.name)}. Upgrade fieldwise.")
        return Network.of(self.architecture, self.parameters, self.module_class)

    def embed(self, rows: Rows) -> Fields:
        network = self.network
        import torch

        from fieldwise.networks.entries import TensorRows

        rows.check(self.n_features, self.architecture.n_fields)
        return network.embed(
            TensorRows(rows, self.architecture.n_fields).whole(),
            lambda features: torch.from_numpy(self.weights.take(features.numpy(), 0)),
            lambda features: torch.from_numpy(self.vectors.take(features.numpy(), 0)),
        )

    def score(self, rows: Rows, n_threads: int = 1) -> np.ndarray:
        """Threads share out the batches. PyTorch's own would split sums, and so change their bits."""
        network = self.network
        from fieldwise.networks.runtime import explaining_gpu_memory, threads

        if self.device != "cpu":
            with explaining_gpu_memory():
                return self._score_on_device(rows)

        def score_batch(batch: Rows) -> np.ndarray:
            with threads(1):
                return network(self.embed(batch)).numpy(force=True)

        with threads(1):
            scores = run_each(score_batch, batches_of(rows, self.architecture), n_threads)
        return by_output(scores, self.n_outputs)

    @cached_property
    def _on_device(self) -> tuple[Network, Tensor, Tensor]:
        import torch

        tables = (torch.tensor(table, device=self.device) for table in (self.weights, self.vectors))
        return deepcopy(self.network).to(self.device), next(tables), next(tables)

    def _score_on_device(self, rows: Rows) -> np.ndarray:
        """Every batch is launched before the first result is asked for."""
        from fieldwise.networks.entries import TensorRows

        network, weights, vectors = self._on_device
        rows.check(self.n_features, self.architecture.n_fields)
        batches = batches_of(rows, self.architecture, _FLOATS_PER_GPU_BATCH)
        entries = (TensorRows(batch, self.architecture.n_fields, self.device).whole() for batch in batches)
        scores = [network(network.embed(some, weights.__getitem__, vectors.__getitem__)) for some in entries]
        return by_output([some.numpy(force=True) for some in scores], self.n_outputs)

    def check(self, n_features: int, n_fields: int) -> None:
        """The layers' shapes are checked by PyTorch, when the network is built."""
        architecture = self.architecture
        check_array("the weights", self.weights, np.float32, *weights_shape(n_features, self.n_outputs))
        check_array("the vectors", self.vectors, np.float32, None, architecture.vector_length)
        if architecture.n_fields != n_fields or not 0 <= architecture.n_embedded <= n_fields:
            raise ValueError(f"the network is not one of {n_fields} fields")
        if len(self.vectors) > n_features or (architecture.n_embedded == n_fields and len(self.vectors) < n_features):
            raise ValueError("the vectors do not fit the features")
        if any(
            not 0 <= field < architecture.n_embedded
            for pair in (*architecture.attention, architecture.training_only)
            for field in pair
        ):
            raise ValueError("the network attends to a field that has no vectors")

    def state(self) -> dict[str, Any]:
        return {
            "family": "network",
            "architecture": asdict(self.architecture),
            "weights": self.weights,
            "vectors": self.vectors,
            "parameters": self.parameters,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> NetworkScorer:
        return cls(Architecture(**state["architecture"]), state["weights"], state["vectors"], state["parameters"])
