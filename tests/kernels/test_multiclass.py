"""The kernels for several classes against pair sums and finite differences."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.training import registry
from fieldwise.training.backend import Backend
from fieldwise.training.data.dataset import Store
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Resolved

RATE, N_ROWS = 1e-3, 22


def scores_by_pairs(head, weights, factors, rows):
    """Each class's score of one row. `factors` has the shape (features, fields or 1, k)."""
    entries = list(zip(rows.fields * (factors.shape[1] > 1), rows.features, rows.values, strict=True))
    paired = sum(factors[i, g] * factors[j, f] * x * z for (f, i, x), (g, j, z) in combinations(entries, 2))
    return head[0] + sum(weights[j] * x for _, j, x in entries) + paired @ head[1:]


@pytest.mark.parametrize("n_classes", [3, 11])
@pytest.mark.parametrize("model", ["fm", "ffm"])
def test_scores_are_sums_over_pairs_and_a_step_follows_their_gradient(model, n_classes):
    rng = np.random.default_rng(0)
    columns = {f"c{i}": rng.choice(["a", "b"], N_ROWS) for i in range(15)} | {"n": rng.normal(size=N_ROWS)}
    table = pl.DataFrame(columns | {"tags": [["x", "y", "z"], []] * (N_ROWS // 2)})
    steps = {"solver": "sgd", "learning_rate": RATE, "l2": 0.3, "linear_l2": 0.7}
    settings = Resolved(model=model, task="classification", n_factors=3, columns={"n": fw.Numeric()}, **steps)
    offsets, weights = rng.normal(size=(N_ROWS, n_classes)), np.linspace(0.5, 2, N_ROWS)
    data = Labelled.of(table, np.arange(N_ROWS) % n_classes, weights, offset=offsets)
    problem = Backend().read(data, None, settings, Store())
    solver, chunk = registry.solver(problem, settings), problem.train.whole
    solver.factors[..., :3] = rng.normal(0, 0.15, solver.factors[..., :3].shape)
    solver.weights[:, :n_classes] = rng.normal(0, 0.2, (solver.n_features, n_classes))
    solver._head[1:] *= 0.5  # clear of its bound
    counts = np.maximum(solver.counts.astype(float), 1)

    def parameters():
        return [solver.scorer().state()[name].astype(float) for name in ("head", "weights", "factors")]

    def objective(head, weights, factors):
        scores = scores_by_pairs(head, weights, factors, row) + chunk.base_scores[i]
        loss = np.logaddexp.reduce(scores) - scores[int(chunk.targets[i])]
        for j in row.features:
            loss += 0.3 / 2 * (factors[j] ** 2).sum() / counts[j] ** 0.5 + 0.7 / 2 * (weights[j] ** 2).sum() / counts[j]
        return chunk.weights[i] * loss

    for i in range(4):
        before, row = parameters(), chunk.rows.slice(i, i + 1)
        np.testing.assert_allclose(solver.scorer().score(row)[:, 0], scores_by_pairs(*before, row), atol=1e-5)
        solver.learn(chunk, np.array([i]), rng, QUIET)
        for part, (old, new) in enumerate(zip(before, parameters(), strict=True)):
            direction = rng.normal(size=old.shape)
            ends = [[p + sign * 1e-5 * direction if q == part else p for q, p in enumerate(before)] for sign in (1, -1)]
            expected = (objective(*ends[0]) - objective(*ends[1])) / 2e-5
            assert ((old - new) / RATE * direction).sum() == pytest.approx(expected, rel=0.01, abs=5e-3)
