import numpy as np
import polars as pl
import pytest

import fieldwise as fw


def of_low_rank(n_rows, rng):
    sizes, scores, sums, columns = {"user": 200, "item": 100, "site": 10}, -0.5, 0, {}
    for name, size in sizes.items():
        ids = rng.integers(size, size=n_rows)
        vectors = rng.normal(0, 0.8, (size, 3))[ids]
        scores, sums = scores + (sums * vectors).sum(1), sums + vectors
        columns[name] = np.char.add("v", ids.astype(str))
    return pl.DataFrame(columns | {"y": rng.random(n_rows) < 1 / (1 + np.exp(-scores))})


@pytest.mark.parametrize("seed", range(2))
def test_the_default_is_as_good_as_a_small_chain_where_the_true_rank_is_low(seed):
    rows = of_low_rank(30_000, np.random.default_rng(seed))
    models = fw.FMClassifier(), fw.FMClassifier(8, solver="gibbs")
    default, chain = (model.fit(rows[:10_000], "y").evaluate(rows[10_000:])["logloss"] for model in models)
    assert default < 1.01 * chain
