"""Put the encoder, the scorer and the link in one graph."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.files import replacing
from fieldwise.interop.onnx_export.coders import encode_columns
from fieldwise.interop.onnx_export.entries import Encoded
from fieldwise.interop.onnx_export.factorization import factorization_scores, multiclass_scores
from fieldwise.interop.onnx_export.graph import Graph, Tensor
from fieldwise.interop.onnx_export.sparse import encode_sparse
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.multiclass import Multiclass
from fieldwise.models.network import NetworkScorer
from fieldwise.objectives.links import LARGEST_EXPONENT, LOG_OF_ZERO, Link

_INVERSE_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda raw: raw,
    "log": lambda raw: raw.apply("Min", LARGEST_EXPONENT).apply("Exp"),
    "softmax": lambda raw: raw.apply("Softmax", axis=1),
    "logistic": lambda raw: raw.apply("Sigmoid"),
    "probit": lambda raw: ((raw * 0.5**0.5).to(np.float32).apply("Erf").to(float) + 1.0) * 0.5,  # no Erf for doubles
}


def _linked(link: Link, score: Tensor, base: Tensor) -> Tensor:
    if link.name not in _INVERSE_LINKS:
        raise FieldwiseError(f"The {link.name} link cannot be written as ONNX. Serve the model file instead.")
    bent = raw = score * float(link.scale) + np.array(link.offset, float) + base
    for knot, side, tilt in link.bends:
        bent = bent + ((raw - knot) * side).apply("Max", 0.0) * tilt
    return _INVERSE_LINKS[link.name](bent)


def _base_scores(graph: Graph, model: Model) -> Tensor:
    """A column that is a feature too is already an input."""
    target, total = model.target, graph.constant(0.0)
    if target.offset:
        total = graph.numbers(target.offset, ("rows", model.n_outputs) if model.n_outputs > 1 else ("rows",))
        graph.reject(~(total.apply("Abs") < np.inf), f"{quoted(target.offset)} has a value that is no offset.")
    if target.exposure:
        exposures = graph.numbers(target.exposure, ("rows",))
        graph.reject(
            ~((exposures >= 0.0) & (exposures < np.inf)), f"{quoted(target.exposure)} has a value that is no exposure."
        )
        total = total + exposures.apply("Log").apply("Max", LOG_OF_ZERO)
    return total


def write_onnx(model: Model, path: Path) -> None:
    graph, sparse = Graph(), model.encoder.sparse
    rows: Encoded = encode_sparse(graph, sparse) if sparse else encode_columns(graph, model.encoder)
    if isinstance(model.scorer, NetworkScorer):
        from fieldwise.interop.onnx_export.network import network_score

        scores = [network_score(graph, model.scorer, rows)]
    elif isinstance(model.scorer, Multiclass):
        scores = [multiclass_scores(graph, model.scorer, rows)]
    else:
        assert isinstance(model.scorer, Factorization)
        scores = factorization_scores(graph, model.scorer, rows)
    for score in scores:
        graph.reject(~(score.apply("Abs") < np.inf), "A row has values that are NaN or too large to score.")
    model.warn_of_absent_roles()
    link, base = model.link, _base_scores(graph, model)
    prediction = graph.op("Sum", *(_linked(link, score, base) for score in scores)) / float(len(scores))
    for operator, end in ("Max", link.low), ("Min", link.high):
        prediction = prediction if end is None else prediction.apply(operator, float(end))
    classes = list(model.target.labels) if model.n_outputs > 1 else None
    with replacing(path) as unfinished:
        unfinished.write_bytes(graph.finish(prediction, classes).SerializeToString())
