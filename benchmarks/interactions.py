"""Sets of interactions to rank, real and generated, and a measure of lists that uses nothing of fieldwise."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import scipy.sparse
from common import HERE

DATA = Path(os.environ.get("FIELDWISE_DATA", HERE.parents[1] / "shared" / "data"))
_USERS_PER_BLOCK = 512


@dataclass(frozen=True)
class Split:
    """Users and items are numbered from 0, and all of them occur in `train`."""

    name: str
    train: np.ndarray  # (2, pairs)
    test: np.ndarray
    metric: str  # "recall" or "NDCG"
    top: int

    @classmethod
    def of(cls, name: str, train: np.ndarray, test: np.ndarray, metric: str, top: int) -> "Split":
        ids = [np.unique(side) for side in train]
        test = test[:, np.isin(test[0], ids[0]) & np.isin(test[1], ids[1])]
        train, test = (np.stack(list(map(np.searchsorted, ids, pairs))) for pairs in (train, test))
        return cls(name, train, test, metric, top)

    def quality(self, users: np.ndarray, items: np.ndarray) -> float:
        """Ranks, for each user of the test, all items that it does not have in training."""
        seen, wanted = (
            scipy.sparse.csr_array((np.ones(pairs.shape[1], bool), pairs), (len(users), len(items)))
            for pairs in (self.train, self.test)
        )
        askers, gains, results = np.unique(self.test[0]), 1 / np.log2(np.arange(self.top) + 2), []
        for block in np.array_split(askers, -(-len(askers) // _USERS_PER_BLOCK)):
            costs = -users[block] @ items.T
            costs[seen[block].nonzero()] = np.inf
            best = np.argpartition(costs, self.top)[:, : self.top]
            best = np.take_along_axis(best, np.take_along_axis(costs, best, 1).argsort(), 1)
            hits, n_wanted = np.take_along_axis(wanted[block].toarray(), best, 1), np.diff(wanted.indptr)[block]
            ideal = np.cumsum(gains)[np.minimum(n_wanted, self.top) - 1]
            results.append(hits.sum(1) / n_wanted if self.metric == "recall" else hits @ gains / ideal)
        return float(np.concatenate(results).mean())


def real(name: str, metric: str, top: int) -> Split:
    train, test = (pl.read_csv(DATA / name / f"{part}.csv.gz")[:, :2].to_numpy().T for part in ("train", "test"))
    return Split.of(name, train, test, metric, top)


def dense(n_users: int = 6000, n_items: int = 3700, n_pairs: int = 1_000_000) -> Split:
    """Each user picks items by a softmax over 40 tastes of falling strength. A random fifth is the test."""
    rng, strengths = np.random.default_rng(1), np.arange(1, 41) ** -0.75
    tastes = (rng.normal(size=(n_users, 40)) * strengths) @ rng.normal(size=(40, n_items))
    order = np.argsort(-(tastes + rng.normal(0, 1.5, n_items) + rng.gumbel(size=tastes.shape)), 1)
    sizes = rng.lognormal(0, 1, n_users)
    sizes = np.clip(sizes * n_pairs / sizes.sum(), 20, n_items // 2)
    users, ranks = np.nonzero(np.arange(n_items) < sizes[:, None])
    pairs, is_test = np.stack([users, order[users, ranks]]), rng.random(len(users)) < 0.2
    return Split.of("generated, dense", pairs[:, ~is_test], pairs[:, is_test], "NDCG", 10)


def sparse(scale: int) -> pl.DataFrame:
    """Has `scale` times as many users, items and rows as gowalla. Users keep to one of some regions."""
    rng, n_regions = np.random.default_rng(0), 40 * scale
    users = rng.integers(30_000 * scale, size=810_000 * scale)
    places = (1025 * rng.random(len(users)) ** 2).astype(int)
    return pl.DataFrame({"user": users, "item": places * n_regions + users % n_regions})
