"""The best items for each query, found in blocks, and how good such lists are."""

from collections.abc import Callable

import numpy as np

from fieldwise.kernels.ranking.top_k import keep_best
from fieldwise.rows import Rows
from fieldwise.training.data.interactions import are_in

SCORES_PER_BLOCK = 2**18  # few enough to be read back from the cache
QUERIES_PER_BLOCK = 256  # enough for each block of item vectors to be worth loading


def best_items(
    score: Callable[[int, int], np.ndarray], n_items: int, barred: Rows, top: int, block: int = SCORES_PER_BLOCK
) -> tuple[np.ndarray, np.ndarray]:
    """Finds, for each row of `barred`, the `top` other items, best first, and their scores. −1 fills a short list.

    `score(start, stop)` gives every query's scores for those items, and is asked for about `block` at a time.
    """
    shape, step = (len(barred), min(top, n_items)), max(block // max(len(barred), 1), 1)
    items, kept = np.full(shape, -1, np.int32), np.full(shape, -np.inf)
    for start in range(0, n_items, step):
        stop = min(start + step, n_items)
        scores = np.ascontiguousarray(score(start, stop)).reshape(len(barred), stop - start)
        kept = kept.astype(scores.dtype, copy=False)
        keep_best(scores, start, barred.offsets, barred.features, kept, items)
    return in_order(items, kept)


def in_order(items: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((items, np.where(items < 0, np.inf, -scores)))
    return np.take_along_axis(items, order, 1), np.take_along_axis(scores, order, 1)


def best_products(queries: np.ndarray, items: np.ndarray, barred: Rows, top: int) -> np.ndarray:
    """Finds, for each query vector, the `top` items with the largest inner product."""
    lists = [np.empty((0, min(top, len(items))), np.int32)]
    for first in range(0, len(queries), QUERIES_PER_BLOCK):
        some, masked = queries[first : first + QUERIES_PER_BLOCK], barred.slice(first, first + QUERIES_PER_BLOCK)
        lists.append(best_items(lambda start, stop, some=some: some @ items[start:stop].T, len(items), masked, top)[0])  # type: ignore[misc]
    return np.concatenate(lists)


def list_metrics(lists: np.ndarray, wanted: Rows) -> dict[str, np.ndarray]:
    """Gives each list's NDCG, recall and reciprocal rank, given the items, at least one, that it should hold."""
    hits = are_in(wanted, np.arange(len(lists))[:, None], lists)
    ranks, n_wanted = np.arange(1, lists.shape[1] + 1), np.diff(wanted.offsets)
    gains = 1 / np.log2(ranks + 1)
    return {
        "ndcg": (hits * gains).sum(1) / np.cumsum(gains)[np.minimum(n_wanted, len(gains)) - 1],
        "recall": hits.sum(1) / n_wanted,
        "mrr": (hits / ranks).max(1),
    }
