"""What an epoch of the sampled solver draws: negatives, and groups of rows that share a query."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fieldwise.rows import Rows, offsets_of, ranges
from fieldwise.training.solvers.ranking.choices import Choices


def chances_of(sizes: np.ndarray, n: int) -> np.ndarray:
    """Gives each item's chance of being among `n` distinct ones: in proportion to its size, but at most 1."""
    chances, is_sure = (sizes > 0).astype(float), np.zeros(len(sizes), bool)
    while np.count_nonzero(sizes) > n:
        chances = np.where(is_sure, 1, sizes * (n - is_sure.sum()) / sizes[~is_sure].sum())
        if not (chances > 1).any():
            break
        is_sure |= chances > 1
    return chances


def draw_negatives(chances: np.ndarray, n_batches: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draws systematic samples, which hold each item with exactly its chance and none twice. −1 fills a short one.

    The samples' phases are evenly spaced too, so that an epoch has each item about as often as it should.
    """
    order = rng.permutation(len(chances))
    phases = (rng.permutation(n_batches) + rng.random()) / n_batches
    places = np.searchsorted(np.cumsum(chances[order]), np.arange(n) + phases[:, None], "right")
    return np.append(order, -1)[places].astype(np.int32)


@dataclass(frozen=True)
class Groups:
    """Queries, each with the items that it chose: those from `starts[q]` up to `starts[q + 1]`."""

    queries: Rows
    users: np.ndarray
    starts: np.ndarray
    items: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.users)

    @classmethod
    def of(cls, rows: Choices, order: np.ndarray, firsts: np.ndarray, sizes: np.ndarray) -> Groups:
        """Makes group g of the `sizes[g]` rows from `order[firsts[g]]` on."""
        leaders, members = order[firsts], order[ranges(firsts, sizes)]
        queries, users = rows.queries.take(leaders), rows.users[leaders]
        return cls(queries, users, offsets_of(sizes), rows.items[members], rows.weights[members])


def draw_groups(keys: np.ndarray, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Deals rows of equal keys at random into groups of at most `size`, for `Groups.of`. Keys count from 0."""
    if size == 1:
        return rng.permutation(len(keys)), np.arange(len(keys)), np.ones(len(keys), int)
    # Sorting the key, random bits and the row as one number is several times quicker than an argsort.
    bits, counts = len(keys).bit_length(), np.bincount(keys)
    noise = rng.integers(1 << (63 - 2 * bits), size=len(keys))
    order = np.sort(keys << (63 - bits) | noise << bits | np.arange(len(keys))) & ((1 << bits) - 1)
    n_groups = -(-counts // size)
    key = np.repeat(np.arange(len(counts)), n_groups)
    nth = ranges(np.zeros_like(n_groups), n_groups)
    firsts = offsets_of(counts)[key] + nth * counts[key] // n_groups[key]  # A key's groups are of even sizes.
    sizes, shuffled = np.diff(firsts, append=len(keys)), rng.permutation(len(firsts))
    return order, firsts[shuffled], sizes[shuffled]
