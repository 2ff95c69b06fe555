"""LambdaRank's gradients (Burges 2010). For two rows of a query, where i has the higher grade:

    λ_ij = −|ΔNDCG_ij| · σ(s_j − s_i),    ΔNDCG_ij = (gain_i − gain_j) (discount_i − discount_j) / the ideal DCG

Row i's gradient gets λ_ij, and row j's −λ_ij. Ranks beyond DEPTH have no discount, so a query costs DEPTH steps for
each row. As in LightGBM, a query's gradients are then scaled by log₂(1 + Λ) / Λ, with Λ the sum of their terms'
sizes, so that a query with many pairs does not drown the others; and by √(its rows), so that a row's gradient is about
as large as under other losses, whatever the query's length.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.simd import address

DEPTH = 30  # a few times the depth at which rankings are judged, so that rows below it can still rise


class QueryScratch(NamedTuple):
    top: np.ndarray  # int64: the rows at the first ranks
    grades: np.ndarray
    curvatures: np.ndarray


def scratch_for(n_rows: int) -> QueryScratch:
    return QueryScratch(np.zeros(DEPTH + 1, np.int64), *np.zeros((2, n_rows), np.float32))


def starts_of(groups: np.ndarray) -> np.ndarray:
    """Gives where each run of equal keys starts, and then their number."""
    return np.flatnonzero(np.r_[True, groups[1:] != groups[:-1], True])


@inline
def _find_top(values: Any, n_rows: int, top: np.ndarray) -> int:
    """Lists the rows of the largest values, from the largest, and gives their number. An earlier row wins a tie."""
    for row in range(n_rows):
        rank = min(row, DEPTH)
        while rank > 0 and values[top[rank - 1]] < values[row]:
            top[rank] = top[rank - 1]
            rank -= 1
        top[rank] = row
    return min(n_rows, DEPTH)


@inline
def _discount(rank: int) -> float:
    return 1 / math.log2(rank + 2)


@inline
def _add_pair(i: int, j: int, size: float, scores: Any, grades: Any, gradients: Any, curvatures: Any) -> float:
    """Adds the pair's terms, where `size` is its difference in discount over the ideal DCG. Gives |λ|."""
    if grades[i] == grades[j]:
        return 0.0
    better, worse = (i, j) if grades[i] > grades[j] else (j, i)
    change = (2.0 ** grades[better] - 2.0 ** grades[worse]) * size
    wrong = 1 / (1 + math.exp(min(np.float64(scores[better] - scores[worse]), 50.0)))
    gradients[better] -= change * wrong
    gradients[worse] += change * wrong
    curvatures[better] += change * wrong * (1 - wrong)
    curvatures[worse] += change * wrong * (1 - wrong)
    return change * wrong


@inline
def of_query(scores: Any, grades: Any, n_rows: int, top: np.ndarray, gradients: Any, curvatures: Any) -> None:
    """Fills `gradients` and `curvatures`. All but `top` point at the query's first row."""
    ideal = total = 0.0
    for rank in range(_find_top(grades, n_rows, top)):
        ideal += (2.0 ** grades[top[rank]] - 1) * _discount(rank)
    for row in range(n_rows):
        gradients[row] = curvatures[row] = 0
    n_top = _find_top(scores, n_rows, top) if ideal > 0 else 0
    for rank in range(n_top):
        row, last, discount = top[rank], top[n_top - 1], _discount(rank)
        for lower in range(rank + 1, n_top):
            if grades[row] != grades[top[lower]]:
                size = (discount - _discount(lower)) / ideal
                total += _add_pair(row, top[lower], size, scores, grades, gradients, curvatures)
        for other in range(n_rows if n_rows > n_top else 0):
            if scores[other] < scores[last] or (scores[other] == scores[last] and other > last):
                total += _add_pair(row, other, discount / ideal, scores, grades, gradients, curvatures)
    scale = math.sqrt(n_rows) * (math.log2(1 + 2 * total) / (2 * total) if total > 1e-12 else 1.0)
    for row in range(n_rows):
        gradients[row] *= scale
        curvatures[row] *= scale


@kernel
def of_queries(
    starts: np.ndarray,
    scores: np.ndarray,
    grades: np.ndarray,
    top: np.ndarray,
    gradients: np.ndarray,
    curvatures: np.ndarray,
) -> None:
    """Query q is the rows from `starts[q]` up to `starts[q + 1]`."""
    for query in range(len(starts) - 1):
        first, n_rows = starts[query], starts[query + 1] - starts[query]
        results = address(gradients, first), address(curvatures, first)
        of_query(address(scores, first), address(grades, first), n_rows, top, results[0], results[1])
