"""Generated interactions with tastes that a ranker should find."""

import numpy as np
import polars as pl

IDS = {"user": "user", "item": "item"}
FIXED = IDS | {"n_factors": 8, "max_epochs": 12, "early_stopping": False}
SOLVERS = ["adagrad", "ials"]


def tastes(n_rows=3000, seed=0, n_items=200):
    """Four in five rows have an item of their user's own kind. An id's kind is its remainder by 5."""
    rng = np.random.default_rng(seed)
    users, items = rng.integers(150, size=n_rows), rng.integers(n_items, size=n_rows)
    return pl.DataFrame({"user": users, "item": np.where(rng.random(n_rows) < 0.8, items // 5 * 5 + users % 5, items)})


def own_kind(lists):
    return (lists["user"] % 5 == lists["item"] % 5).mean()


def same_bits(one, other):
    return np.array_equal(one.factors_, other.factors_) and np.array_equal(one.coef_, other.coef_)
