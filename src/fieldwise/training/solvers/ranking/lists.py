"""The best items for each query, found in blocks, and how good such lists are."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fieldwise.kernels.ranking.top_k import keep_best
from fieldwise.rows import Rows
from fieldwise.training.data.interactions import are_in

SCORES_PER_BLOCK = 2**18  # few enough to be read back from the cache
QUERIES_PER_BLOCK = 256  # enough for each block of item vectors to be worth loading


def best_items(
    score: Callable[[int, int], np.ndarray],
    n_items: int,
    barred: Rows,
    top: int,
    block: int = SCORES_PER_BLOCK,
    is_closed: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Finds, for each row of `barred`, the `top` other items, best first, and their scores. −1 fills a short list.

    `score(start, stop)` gives every query's scores for those items, and is asked for about `block` at a time.
    No list holds the items that `is_closed` picks.
    """
    shape, step = (len(barred), min(top, n_items)), max(block // max(len(barred), 1), 1)
    items, kept = np.full(shape, -1, np.int32), np.full(shape, -np.inf)
    for start in range(0, n_items, step):
        stop = min(start + step, n_items)
        scores = np.ascontiguousarray(score(start, stop)).reshape(len(barred), stop - start)
        if is_closed is not None and is_closed[start:stop].any():
            scores = np.where(is_closed[start:stop], -np.inf, scores)
        kept = kept.astype(scores.dtype, copy=False)
        keep_best(scores, start, barred.offsets, barred.features, kept, items)
    return in_order(items, kept)


def in_order(items: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((items, np.where(items < 0, np.inf, -scores)))
    return np.take_along_axis(items, order, 1), np.take_along_axis(scores, order, 1)


def best_products(
    queries: np.ndarray, items: np.ndarray, barred: Rows, top: int, is_closed: np.ndarray | None = None
) -> np.ndarray:
    """Finds, for each query vector, the `top` items with the largest inner product."""
    lists = [np.empty((0, min(top, len(items))), np.int32)]

    def score(first: int, start: int, stop: int) -> np.ndarray:
        return queries[first : first + QUERIES_PER_BLOCK] @ items[start:stop].T

    for first in range(0, len(queries), QUERIES_PER_BLOCK):
        masked = barred.slice(first, first + QUERIES_PER_BLOCK)
        lists.append(best_items(partial(score, first), len(items), masked, top, is_closed=is_closed)[0])
    return np.concatenate(lists)


def list_metrics(lists: np.ndarray, wanted: Rows) -> dict[str, np.ndarray]:
    """Gives each list's NDCG, recall, reciprocal rank and hit, given the items, at least one, that it should hold."""
    hits = are_in(wanted, np.arange(len(lists))[:, None], lists)
    ranks, n_wanted = np.arange(1, lists.shape[1] + 1), np.diff(wanted.offsets)
    gains = 1 / np.log2(ranks + 1)
    return {
        "ndcg": (hits * gains).sum(1) / np.cumsum(gains)[np.minimum(n_wanted, len(gains)) - 1],
        "recall": hits.sum(1) / n_wanted,
        "mrr": (hits / ranks).max(1),
        "hit_rate": hits.any(1),
    }
