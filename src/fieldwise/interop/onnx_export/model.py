"""Put the encoder, the scorer and the link in one graph."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.files import replacing
from fieldwise.interop.onnx_export.coders import encode_columns
from fieldwise.interop.onnx_export.entries import Encoded
from fieldwise.interop.onnx_export.factorization import factorization_scores
from fieldwise.interop.onnx_export.graph import Graph, Tensor
from fieldwise.interop.onnx_export.sparse import encode_sparse
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.network import NetworkScorer
from fieldwise.objectives.links import Link

_INVERSE_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda raw: raw,
    "logistic": lambda raw: raw.apply("Sigmoid"),
    "probit": lambda raw: ((raw * 0.5**0.5).to(np.float32).apply("Erf").to(float) + 1.0) * 0.5,  # no Erf for doubles
}


def _linked(link: Link, score: Tensor) -> Tensor:
    if link.name not in _INVERSE_LINKS:
        raise FieldwiseError(f"The {link.name} link cannot be written as ONNX. Serve the model file instead.")
    return _INVERSE_LINKS[link.name](score * float(link.scale) + float(link.offset))


def write_onnx(model: Model, path: Path) -> None:
    graph, sparse = Graph(), model.encoder.sparse
    rows: Encoded = encode_sparse(graph, sparse) if sparse else encode_columns(graph, model.encoder)
    if isinstance(model.scorer, NetworkScorer):
        from fieldwise.interop.onnx_export.network import network_score

        scores = [network_score(graph, model.scorer, rows)]
    else:
        assert isinstance(model.scorer, Factorization)
        scores = factorization_scores(graph, model.scorer, rows)
    for score in scores:
        graph.reject(~(score.apply("Abs") < np.inf), "A row has values that are NaN or too large to score.")
    prediction = graph.op("Sum", *(_linked(model.link, score) for score in scores)) / float(len(scores))
    with replacing(path) as unfinished:
        unfinished.write_bytes(graph.finish(prediction).SerializeToString())
