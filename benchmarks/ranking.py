"""FMRanker beside LightFM on movielens-small, and the top 10 of 1,000,000 items beside a bare NumPy product."""

import json
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from common import HERE, WORK, Row, run_peer, seconds, show

import fieldwise as fw

MOVIELENS = Path(os.environ.get("FIELDWISE_DATA", HERE.parents[1] / "shared" / "data")) / "movielens-small"
USER, ITEM, SEEDS = "userId", "movieId", range(3)
# The best of six settings on a fifth of the training file.
LIGHTFM = {"no_components": 64, "epochs": 30, "user_alpha": 1e-3, "item_alpha": 1e-3}


def ndcg(scores: np.ndarray, train: np.ndarray, test: np.ndarray) -> float:
    """At 10, from a score for every user and item and from pairs of their numbers. It uses nothing of fieldwise."""
    wanted, gains = np.zeros(scores.shape, bool), 1 / np.log2(np.arange(2, 12))
    wanted[*test], scores[*train] = True, -np.inf
    found = np.take_along_axis(wanted, np.argsort(-scores, 1)[:, :10], 1) @ gains
    counts = wanted.sum(1)
    return (found[counts > 0] / np.cumsum(gains)[np.minimum(counts[counts > 0], 10) - 1]).mean()


def numbered(train: pl.DataFrame, rows: pl.DataFrame) -> np.ndarray:
    """The rows' users and items, by their place among the sorted ids of `train`. Others are left out."""
    ids = {name: train[name].unique().sort() for name in (USER, ITEM)}
    rows = rows.filter(*(pl.col(name).is_in(own.implode()) for name, own in ids.items()))
    return np.stack([np.searchsorted(own.to_numpy(), rows[name].to_numpy()) for name, own in ids.items()])


def lightfm(train: np.ndarray, test: np.ndarray, settings: dict) -> tuple[float, float]:
    np.save(WORK / "pairs.npy", train)
    took = float(run_peer("run_lightfm.py", WORK / "pairs.npy", WORK / "lightfm.npz", json.dumps(settings)))
    vectors = np.load(WORK / "lightfm.npz")
    return ndcg(vectors["users"] @ vectors["items"].T, train, test), took


def accuracy() -> Iterator[Row]:
    frame = pl.read_csv(MOVIELENS / "train.csv.gz")
    train, test = numbered(frame, frame), numbered(frame, pl.read_csv(MOVIELENS / "test.csv.gz"))

    def ours(seed: int) -> tuple[float, float]:
        start = time.perf_counter()
        model = fw.FMRanker(user=USER, item=ITEM, random_state=seed).fit(MOVIELENS / "train.csv.gz")
        took, users, items = time.perf_counter() - start, model.user_vectors(), model.item_vectors()
        return ndcg(users.sort(USER)["vector"].to_numpy() @ items.sort(ITEM)["vector"].to_numpy().T, train, test), took

    own = np.mean([ours(seed) for seed in SEEDS], 0)
    peer = np.mean([lightfm(train, test, LIGHTFM | {"random_state": seed}) for seed in SEEDS], 0)
    popular = ndcg(np.tile(np.bincount(train[1]).astype(float), (train[0].max() + 1, 1)), train, test)
    note = f"NDCG@10 {own[0]:.3f} against {peer[0]:.3f}; popularity {popular:.3f}; means of {len(SEEDS)} seeds"
    yield Row("FMRanker at defaults, its search included, movielens-small", own[1], "LightFM WARP", peer[1], note=note)


def top_ten(n_items: int = 1_000_000, k: int = 32) -> Iterator[Row]:
    """On generated interactions, in which each of 10,000 users has seen about 100 items."""
    rows = {"user": np.random.default_rng(0).integers(10_000, size=n_items), "item": np.arange(n_items)}
    model = fw.FMRanker(k, user="user", item="item", max_epochs=1, early_stopping=False).fit(rows)
    first = seconds(partial(model.recommend, 0))
    items = np.ascontiguousarray(model.item_vectors()["vector"].to_numpy()[:, :k])
    for n_users, repeats in ((1, 50), (100, 7)):
        users = list(range(n_users))
        vectors = np.ascontiguousarray(model.user_vectors(users)["vector"].to_numpy()[:, :k])
        jobs = partial(model.recommend, users), partial(np.matmul, vectors, items.T)
        ours, bare = 1000 * np.median([[seconds(job) for job in jobs] for _ in range(repeats)], 0)
        note = f"a model's first call, which makes the item vectors, takes {first:.1f} s" * (n_users == 1)
        job = f"Top 10 of {n_items:,} items, k={k}, {n_users} user{'s' * (n_users > 1)}"
        yield Row(job, ours, "NumPy's product alone", bare, "ms", note)


def measure() -> Iterator[Row]:
    yield from top_ten()
    if MOVIELENS.is_dir():
        yield from accuracy()


if __name__ == "__main__":
    show(measure())
