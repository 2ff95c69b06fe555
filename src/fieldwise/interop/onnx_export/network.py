"""The score of a deep model. Its embedding stage is written here for padded rows, and PyTorch exports its layers."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fieldwise.errors import FieldwiseError, needing, quoted
from fieldwise.interop.onnx_export.entries import ByField, Encoded, Entries
from fieldwise.interop.onnx_export.graph import OPSET, Graph, Tensor
from fieldwise.models.network import NetworkScorer

with needing("deep"):
    import torch

    from fieldwise.networks.embedding import Fields, sum_of_triples
with needing("onnx"):
    import onnxscript  # noqa: F401  PyTorch's exporter needs it


class _Layers(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, linear: torch.Tensor, vectors: torch.Tensor, within: torch.Tensor, triples: torch.Tensor
    ) -> torch.Tensor:
        return self.network(Fields(linear, vectors, within, triples))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of each optional package that it lacks."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _call(module: torch.nn.Module, *inputs: tuple[Tensor, tuple[int, ...]]) -> Tensor:
    """The module's output. Each input comes with its shape after the first axis, whose length is free."""
    examples, free = tuple(torch.zeros(2, *shape) for _, shape in inputs), {0: torch.export.Dim("batch")}
    with _quietly():
        program = torch.onnx.export(
            module.eval(), examples, dynamic_shapes=[free] * len(inputs), opset_version=OPSET, verbose=False
        )
    assert program is not None
    tensors = [tensor.to(np.float32) for tensor, _ in inputs]
    return tensors[0].graph.include(program.model_proto.graph, tensors).to(float)


def _attended(scorer: NetworkScorer, rows: ByField, table: Tensor) -> ByField:
    """The embedded fields, with what attention adds to each item's value."""
    shape = scorer.architecture
    parts, k = list(rows.parts[: shape.n_embedded]), shape.n_factors
    for unit, (field, candidate) in zip(scorer.network.embedding.attention, shape.attention, strict=True):
        items = rows.parts[field]
        vectors = table[items.features]
        candidates = rows.parts[candidate].times(table).sum(1, keep=True).apply("Expand", vectors.shape())
        added = _call(unit, (vectors.reshape([-1, k]), (k,)), (candidates.reshape([-1, k]), (k,)))
        values = items.values.equals(0.0).where(0.0, items.values + added.reshape(items.values.shape()))
        parts[field] = Entries(items.features, values)
    return ByField(parts)


def network_score(graph: Graph, scorer: NetworkScorer, rows: Encoded) -> Tensor:
    shape, weights, table = (
        scorer.architecture,
        graph.constant(scorer.weights.reshape(-1, scorer.n_outputs)),
        graph.constant(scorer.vectors),
    )
    linear = rows.sum_by_field(lambda entries: entries.times(weights))
    embedded = _attended(scorer, rows, table) if isinstance(rows, ByField) else rows
    vectors = embedded.sum_by_field(lambda entries: entries.times(table))
    squares = embedded.sum_by_field(lambda entries: entries.times(table).squared())
    within = triples = (vectors.squared() - squares) * 0.5  # A network that has no use for the triples ignores them.
    if scorer.network.body.has_triples:
        triples = sum_of_triples(
            vectors, squares, embedded.sum_by_field(lambda entries: entries.times(table).apply("Pow", 3.0))
        )
    per_field = shape.n_embedded, shape.n_factors
    try:
        return _call(
            _Layers(scorer.network),
            (linear, (shape.n_fields, shape.n_outputs)),
            *((part, per_field) for part in (vectors, within, triples)),
        )
    except torch.onnx.OnnxExporterError as error:
        raise FieldwiseError(
            f"PyTorch cannot export the network {quoted(shape.class_name or shape.name)}. Write its forward so that "
            f"torch.export can trace it for any number of rows. The cause: {quoted(error.__cause__ or error, 300)}"
        ) from error
