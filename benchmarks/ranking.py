"""The top 10 of 1,000,000 items, beside a bare NumPy product."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from common import Row, seconds, show

import fieldwise as fw


def measure(n_items: int = 1_000_000, k: int = 32) -> Iterator[Row]:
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


if __name__ == "__main__":
    show(measure())
