"""Keeps the best few of each row of scores, as the scores come block by block."""

from typing import Any

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.simd import address

_RUN = 64  # scores that are first tested together, in a loop that vectorises


@inline
def holds(members: Any, start: int, stop: int, wanted: int) -> bool:
    """Tells whether `wanted` is among `members[start:stop]`, which rise."""
    while start < stop:
        middle = (start + stop) >> 1
        if members[middle] == wanted:
            return True
        if members[middle] < wanted:
            start = middle + 1
        else:
            stop = middle
    return False


@inline
def _is_worse(score: float, item: int, other_score: float, other_item: int) -> bool:
    return score < other_score or (score == other_score and item > other_item)


@inline
def _replace_worst(scores: Any, items: Any, size: int, score: float, item: int) -> None:
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _is_worse(scores[child + 1], items[child + 1], scores[child], items[child]):
            child += 1
        if not _is_worse(scores[child], items[child], score, item):
            break
        scores[at], items[at], at = scores[child], items[child], child
    scores[at], items[at] = score, item


@kernel
def keep_best(
    scores: np.ndarray,
    first_item: int,
    offsets: np.ndarray,
    barred: np.ndarray,
    best_scores: np.ndarray,
    best_items: np.ndarray,
) -> None:
    """Offers each row's scores, of the items from `first_item` on, to its heap, whose root is the worst kept.

    Row r passes over the items `barred[offsets[r] : offsets[r + 1]]`. Of equal scores, the earlier item stays.
    """
    n_items, size = scores.shape[1], best_scores.shape[1]
    for row in range(len(scores)):
        kept_scores, kept_items = address(best_scores, row), address(best_items, row)
        for start in range(0, n_items, _RUN):
            run, length = address(address(scores, row), start), min(_RUN, n_items - start)
            worst, has_better = kept_scores[0], length < _RUN
            if not has_better:
                for i in range(_RUN):
                    has_better |= run[i] > worst
            for i in range(length if has_better else 0):
                item = first_item + start + i
                if run[i] > kept_scores[0] and not holds(address(barred, 0), offsets[row], offsets[row + 1], item):
                    _replace_worst(kept_scores, kept_items, size, run[i], item)
