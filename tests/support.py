"""Generated tables and naive references for the tests."""

from itertools import combinations

import numpy as np
import polars as pl
from sklearn.base import is_classifier

# With these given, nothing is searched.
QUICK = {"n_factors": 4, "learning_rate": 0.1, "l2": 0.01, "max_epochs": 3, "early_stopping": False}


def clicks(n_rows=600, seed=0):
    """Users, items, a city and a price; "score" is planted from them, and "clicked" is drawn from it."""
    planted, rng = np.random.default_rng(99), np.random.default_rng(seed)
    user_vectors, item_vectors = planted.normal(size=(20, 2)), planted.normal(size=(15, 2))
    users, items, cities = (rng.integers(n, size=n_rows) for n in (20, 15, 3))
    price = rng.normal(10, 2, n_rows).round(2)
    score = (user_vectors[users] * item_vectors[items]).sum(1) + 1.5 * (cities - 1) - (price - 10) / 2
    return pl.DataFrame(
        {
            "user": [f"u{user}" for user in users],
            "item": [f"i{item}" for item in items],
            "city": np.array(["Oslo", "Lima", "Pune"])[cities],
            "price": price,
            "score": score.round(3),
            "clicked": (rng.random(n_rows) < 1 / (1 + np.exp(-score))).astype(int),
        }
    )


def task_for(estimator, n_rows=600, seed=0):
    """X and y from `clicks` that suit the estimator."""
    table = clicks(n_rows, seed)
    return table.drop("score", "clicked"), table["clicked" if is_classifier(estimator) else "score"].to_numpy()


def raw_scores(estimator, X):
    return estimator.decision_function(X) if is_classifier(estimator) else estimator.predict(X)


def entries(estimator, X):
    """For each row, a dict from its features' names to their values."""
    rows = [{} for _ in range(len(X))]
    for row, _, feature, value in estimator.encode(X).iter_rows():
        rows[row][feature] = rows[row].get(feature, 0) + value
    return rows


def brute_force(bias, weights, factors, row):
    """The score of a list of (field, feature, value), pair by pair. `factors` is (n, k), or (n, fields, k)."""
    score = bias + sum(weights[j] * x for _, j, x in row)
    for (f, i, x), (g, j, z) in combinations(row, 2):
        score += (factors[i] @ factors[j] if factors.ndim == 2 else factors[i, g] @ factors[j, f]) * x * z
    return score
