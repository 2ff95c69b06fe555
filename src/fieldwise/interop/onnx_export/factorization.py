"""The scores of the linear model, the FM and the FFM. Sums are doubles, as the squares below would cancel."""

import numpy as np

from fieldwise.interop.onnx_export.entries import Encoded, Entries
from fieldwise.interop.onnx_export.graph import Graph, Tensor
from fieldwise.models.factorization import Factorization
from fieldwise.models.foreign import Foreign
from fieldwise.models.multiclass import Multiclass


def _fm_pairs(graph: Graph, rows: Encoded, factors: np.ndarray) -> Tensor:
    """½ ((Σ x_j v_j)² − Σ (x_j v_j)²), for each factor"""
    vectors = rows.entries.times(graph.constant(factors[:, 0]))
    return (vectors.sum(1).squared() - vectors.squared().sum(1)) * 0.5


def _ffm_pairs(graph: Graph, rows: Encoded, factors: np.ndarray) -> Tensor:
    """½ (Σ A[f, g] ⊙ A[g, f] − Σ (x_j v_{j,f(j)})²),   A[f, g] = Σ x_j v_{j,g} over the entries of field f"""
    table, features, values = graph.constant(factors), rows.entries.features, rows.entries.values
    _, n_fields, k = factors.shape

    def blocks(entries: Entries) -> Tensor:
        return table[entries.features].apply("Reshape", [0, 0, n_fields * k]).to(float) * entries.values.with_axis(2)

    sums = rows.sum_by_field(blocks).reshape([-1, n_fields, n_fields, k])
    places = graph.concat([features.with_axis(2), rows.fields.with_axis(2)], axis=2)
    to_own_field = table.apply("GatherND", places).to(float) * values.with_axis(2)
    return ((sums * sums.apply("Transpose", perm=[0, 2, 1, 3])).sum(1, 2) - to_own_field.squared().sum(1)) * 0.5


def _as_foreign(scorer: Foreign, rows: Encoded, linear: Tensor, pairs: Tensor) -> Tensor:
    squares = rows.entries.values.squared().sum(1)
    squares = (squares > 0.0).where(squares, 1.0)
    score = linear / squares.apply("Pow", scorer.linear_power) + pairs / squares.apply("Pow", scorer.pair_power)
    score = score + float(scorer.bias[0])
    return score.apply("Clip", *map(float, scorer.clip)) if scorer.clip else score


def factorization_scores(graph: Graph, scorer: Factorization, rows: Encoded) -> list[Tensor]:
    """One for each draw, of shape (rows,)."""
    scores, pairs_of = [], _ffm_pairs if scorer.field_aware else _fm_pairs
    for bias, weights, factors in zip(scorer.bias, scorer.weights, scorer.factors, strict=True):
        linear = rows.entries.times(graph.constant(weights[:, None])).sum(1, 2)
        pairs = (
            pairs_of(graph, rows, factors[..., : scorer.n_factors]).sum(1) if scorer.n_factors else graph.constant(0.0)
        )
        if isinstance(scorer, Foreign):
            scores.append(_as_foreign(scorer, rows, linear, pairs))
        else:
            scores.append(linear + pairs + float(bias))
    return scores


def multiclass_scores(graph: Graph, scorer: Multiclass, rows: Encoded) -> Tensor:
    """Gives the shape (rows, classes)."""
    k, head = scorer.n_factors, scorer.head[:, : scorer.n_classes].astype(float)
    scores = rows.entries.times(graph.constant(scorer.weights[:, : scorer.n_classes])).sum(1) + head[0]
    pairs_of = _ffm_pairs if scorer.field_aware else _fm_pairs
    return scores + pairs_of(graph, rows, scorer.factors[..., :k]) @ head[1 : 1 + k] if k else scores
