"""The training kernels' steps against finite differences, and their optimum against scikit-learn's."""

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression, Ridge
from support import brute_force, clicks

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.training import registry
from fieldwise.training.backend import Backend
from fieldwise.training.data.dataset import Store
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Resolved

RATE = 1e-3


def wide_table(with_lists):
    rng = np.random.default_rng(0)
    columns = {f"c{i}": rng.choice(["a", "b"], 8) for i in range(15)} | {
        "n": rng.normal(size=8),
        "m": rng.normal(size=8),
    }
    if with_lists:
        columns = {"tags": ["x|y|z", "y|z"] * 4, **columns, "none": [[], ["p"]] * 4, "more": ["q|r", "r|s|t"] * 4}
        columns["seen"] = [[item] for item in columns["c3"]]  # the same feature in two fields
    return pl.DataFrame(columns).with_columns(y=np.arange(8) % 2, weight=np.linspace(0.5, 2, 8))


@pytest.mark.parametrize("with_lists", [False, True])
@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(("model", "k"), [("fm", 3), ("fm", 16), ("ffm", 3), ("ffm", 8), ("ffm", 12)])
def test_a_step_follows_the_gradient_of_the_objective(model, k, task, with_lists):
    columns = {"seen": fw.Sequence(vocabulary="c3")} if with_lists else None
    steps = {"solver": "sgd", "learning_rate": RATE, "l2": 0.3, "linear_l2": 0.7, "dropout": 0.0}
    settings = Resolved(model=model, task=task, n_factors=k, columns=columns, n_jobs=4, **steps)
    problem = Backend().read(Labelled.of(wide_table(with_lists), "y", "weight"), None, settings, Store())
    solver, rng, chunk = (
        registry.solver(problem, settings),
        np.random.default_rng(1),
        problem.train.whole,
    )
    for _, vectors in solver._vectors():
        vectors[..., :k] = rng.normal(0, 0.15, vectors[..., :k].shape)
    solver.scalars[:, 0] = rng.normal(0, 0.2, solver.n_features)

    def parameters():
        scorer = solver.scorer()
        factors = scorer.factors[0] if model == "ffm" else scorer.factors[0, :, 0]
        return [part.astype(float) for part in (scorer.bias, scorer.weights[0], factors)]

    def objective(bias, weights, factors):
        rows = chunk.rows.slice(i, i + 1)
        score, y = (
            brute_force(bias[0], weights, factors, list(zip(rows.fields, rows.features, rows.values, strict=True))),
            chunk.targets[i],
        )
        loss = (score - y) ** 2 / 2 if task == "regression" else np.logaddexp(0, score) - y * score
        for j in rows.features:  # a row's share of the penalty on each of its features
            loss += 0.3 / 2 * (factors[j] ** 2).sum() / counts[j] ** 0.5 + 0.7 / 2 * weights[j] ** 2 / counts[j]
        return chunk.weights[i] * loss

    counts = np.maximum(solver.counts.astype(float), 1)
    for i in range(4):
        before = parameters()
        solver.learn(chunk, np.array([i]), rng, QUIET)
        for part, (old, new) in enumerate(zip(before, parameters(), strict=True)):
            direction = rng.normal(size=old.shape) * (np.arange(old.shape[-1]) < k if part == 2 else 1)
            if part == 2 and model == "ffm":  # A lone entry's vector towards its own field is in no pair, and rests.
                rows = chunk.rows.slice(i, i + 1)
                direction[rows.features, rows.fields] *= (np.bincount(rows.fields)[rows.fields] > 1)[:, None]
            ends = [[p + sign * 1e-5 * direction if q == part else p for q, p in enumerate(before)] for sign in (1, -1)]
            expected = (objective(*ends[0]) - objective(*ends[1])) / 2e-5
            assert ((old - new) / RATE * direction).sum() == pytest.approx(expected, rel=0.01, abs=5e-3)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_adagrad_matches_a_naive_reference_with_its_accumulators(task):
    """The rule at the top of kernels/sgd/updates.py, entry by entry, for rows whose values are all 1."""
    k, rate, l2, linear_l2 = 3, 0.2, 0.3, 0.7
    settings = Resolved(task=task, solver="adagrad", n_factors=k, learning_rate=rate, l2=l2, linear_l2=linear_l2)
    table = wide_table(with_lists=False).drop("n", "m")
    problem = Backend().read(Labelled.of(table, "y", "weight"), None, settings, Store())
    solver, chunk = registry.solver(problem, settings), problem.train.whole
    start, counts = solver.scorer(), np.maximum(solver.counts, 1)
    bias, w, v = float(start.bias[0]), start.weights[0].astype(float), start.factors[0, :, 0, :k].astype(float)
    bias_sum, weight_sums, factor_sums = 1.0, np.ones(len(w)), np.ones(len(w))

    for i in [*range(len(chunk))] * 3:
        solver.learn(chunk, np.array([i]), np.random.default_rng(0), QUIET)
        features, weight = chunk.rows.slice(i, i + 1).features, chunk.weights[i]
        partners = v[features].sum(0) - v[features]
        score = bias + w[features].sum() + (v[features] * partners).sum() / 2
        gradient = weight * ((score if task == "regression" else 1 / (1 + np.exp(-score))) - chunk.targets[i])
        bias_sum += gradient**2
        bias -= rate * gradient / bias_sum**0.5
        for j, partner in zip(features, partners, strict=True):
            weight_sums[j] += gradient**2
            factor_sums[j] += gradient**2 * np.square(partners).mean()
            root = weight_sums[j] ** 0.5
            w[j] = (root * w[j] - rate * gradient) / (root + rate * weight * linear_l2 / counts[j])
            root = factor_sums[j] ** 0.5
            v[j] = (root * v[j] - rate * gradient * partner) / (root + rate * weight * l2 / counts[j] ** 0.5)

    state, end = solver.optimizer(), solver.scorer()
    assert weight_sums.max() > 2 and factor_sums.max() > 1.05
    np.testing.assert_allclose(state["bias_sum"], bias_sum, rtol=1e-3)
    np.testing.assert_allclose(state["weight_sums"], weight_sums, rtol=1e-3)
    np.testing.assert_allclose(state["factor_sums"][0], factor_sums, rtol=1e-3)
    np.testing.assert_allclose(end.weights[0], w, atol=1e-3)
    np.testing.assert_allclose(end.factors[0, :, 0, :k], v, atol=1e-3)


@pytest.mark.parametrize("n_fields", [4, 14])
def test_the_ffm_grows_each_accumulator_by_the_mean_square_of_its_gradient(n_fields):
    """It samples that mean, so the partners' vectors here are all of one size, and the fields fill whole groups."""
    settings = Resolved(model="ffm", task="regression", solver="adagrad", n_factors=8, learning_rate=RATE, n_jobs=1)
    table = wide_table(with_lists=False).drop("n", "m", *(f"c{i}" for i in range(n_fields, 15)))
    problem = Backend().read(Labelled.of(table, "y", "weight"), None, settings, Store())
    solver, chunk = registry.solver(problem, settings), problem.train.whole
    ((_, vectors),), row = solver._vectors(), chunk.rows.slice(0, 1)
    vectors[:] = 0.2 * np.random.default_rng(0).choice([-1, 1], vectors.shape)
    gradient = chunk.weights[0] * (solver.score(row).item() - chunk.targets[0])
    solver.learn(chunk, np.array([0]), np.random.default_rng(0), QUIET)
    state, is_in_row = solver.optimizer(), np.isin(np.arange(solver.n_features), row.features)
    np.testing.assert_allclose(state["weight_sums"] - 1, is_in_row * gradient**2, rtol=1e-3)
    np.testing.assert_allclose(state["factor_sums"][0] - 1, is_in_row * (0.2 * gradient) ** 2, rtol=1e-3)


@pytest.mark.parametrize("solver", ["adagrad", "ftrl"])
def test_the_linear_model_converges_to_ridge_and_to_logistic_regression(solver):
    table = clicks(400)
    X = scipy.sparse.csr_array(table.select("user", "city").to_dummies().to_numpy().astype(float))
    settings = {"solver": solver, "learning_rate": 0.1, "l2": 5.0, "max_epochs": 300, "early_stopping": False}
    ours, theirs = (model.fit(X, table["score"].to_numpy()) for model in (fw.FMRegressor(0, **settings), Ridge(5.0)))
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=0.03)
    ours, theirs = (
        m.fit(X, table["clicked"].to_numpy()) for m in (fw.FMClassifier(0, **settings), LogisticRegression(C=1 / 5))
    )
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_groups_of_an_encoded_matrix_are_whole_columns(seed):
    rng, n_rows = np.random.default_rng(seed), 500
    sizes = rng.integers(2, 40, 39)
    features = np.cumsum(sizes) - sizes + rng.integers(0, sizes, (n_rows, 39))
    matrix = scipy.sparse.csr_array((np.ones(features.size), features.ravel(), np.arange(n_rows + 1) * 39))
    settings = Resolved(model="fm", solver="adagrad", n_factors=4, learning_rate=RATE, l2=0.3, early_stopping=False)
    data = Labelled.of(matrix, np.arange(n_rows) % 2, rng.uniform(0.5, 2, n_rows))
    problem = Backend().read(data, None, settings, Store())
    _, cuts = registry.solver(problem, settings)._arranged(problem.train.whole.rows)
    lengths = np.diff(cuts)
    assert lengths.shape[1] == 4 and lengths.min() >= 8
    assert (lengths == lengths[0]).all()
