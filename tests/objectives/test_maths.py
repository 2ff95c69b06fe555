"""Each loss against finite differences, and the linear model under it against scikit-learn's."""

from itertools import permutations

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn import linear_model
from sklearn import metrics as reference

import fieldwise as fw
from fieldwise.kernels.sgd import lambdas
from fieldwise.kernels.sgd.losses import loss_gradient
from fieldwise.objectives import Binary, LambdaRank, Poisson, Quantile, Shares, Softmax, SquaredError, Tweedie
from fieldwise.objectives.base import Observed
from fieldwise.objectives.metrics import metrics_of
from fieldwise.objectives.queries import Queries

POINTWISE = [Binary(), SquaredError(), Poisson(), Tweedie(1.0), Tweedie(1.4), Tweedie(2.0), Quantile(0.2), Shares()]


def drawn(objective, n_rows=40):
    rng = np.random.default_rng(0)
    if objective.n_outputs > 1:
        return rng.normal(size=(n_rows, objective.n_outputs)), 1.0 * rng.integers(objective.n_outputs, size=n_rows)
    targets = rng.random(n_rows) * (rng.random(n_rows) < (1 if objective == Tweedie(2.0) else 0.7))
    return rng.normal(size=n_rows), targets


@pytest.mark.parametrize("objective", [*POINTWISE, Softmax(4)], ids=repr)
def test_gradients_and_curvatures_match_finite_differences_in_numpy_and_pytorch(objective):
    scores, targets = drawn(objective)
    gradients, curvatures = objective.derivatives(scores, targets)
    for output in range(objective.n_outputs):
        step = 1e-4 * (np.arange(objective.n_outputs) == output).squeeze()
        below, at, above = (objective.score_losses(scores + sign * step, targets) for sign in (-1, 0, 1))
        np.testing.assert_allclose(gradients.reshape(40, -1)[:, output], (above - below) / 2e-4, 1e-5, 1e-6)
        if not isinstance(objective, Quantile):
            np.testing.assert_allclose(
                curvatures.reshape(40, -1)[:, output], (above - 2 * at + below) / 1e-8, 1e-3, 1e-4
            )

    tensor, weights = torch.tensor(scores, requires_grad=True), np.linspace(0.5, 2, 40)
    loss = objective.tensor_loss(tensor, torch.tensor(targets), torch.tensor(weights))
    loss.backward()
    assert loss.item() == pytest.approx(weights @ objective.score_losses(scores, targets), 1e-5)
    np.testing.assert_allclose(tensor.grad.numpy().T, weights * gradients.T, 1e-5, 1e-7)


@pytest.mark.parametrize("objective", POINTWISE, ids=repr)
def test_the_kernels_gradient_is_the_objectives(objective):
    scores, targets = drawn(objective)
    ours = [
        loss_gradient.py_func(objective.kernel_loss, objective.kernel_parameter, *row)
        for row in zip(scores, targets, strict=True)
    ]
    np.testing.assert_allclose(ours, objective.gradients(scores, targets), 1e-4, 1e-6)


@pytest.mark.parametrize("objective", [*POINTWISE, Softmax(4)], ids=repr)
def test_no_shift_beats_the_best_one(objective):
    scores, targets = drawn(objective, 200)
    observed = Observed(targets, np.linspace(0.5, 2, 200))
    best = objective.best_shift(scores, observed)
    others = best + np.random.default_rng(0).normal(0, 0.05, (20, *np.shape(best)))
    least, *losses = (observed.weights @ objective.score_losses(scores + shift, targets) for shift in (best, *others))
    assert least <= min(losses) + 1e-9


@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    weights, y, predictions = rng.random(200), rng.poisson(2, 200) + 0.5, rng.gamma(4, 0.5, 200)
    given, observed = {"sample_weight": weights}, Observed(y, weights)
    for power in 1.0, 1.6, 2.0:
        expected = reference.mean_tweedie_deviance(y, predictions, power=power, **given)
        assert metrics_of(Tweedie(power), predictions, observed)["deviance"] == pytest.approx(expected)
    expected = reference.mean_pinball_loss(y, predictions, alpha=0.3, **given)
    assert metrics_of(Quantile(0.3), predictions, observed)["pinball"] == pytest.approx(expected)

    chances, classes = rng.dirichlet(np.ones(7), 200), rng.integers(7, size=200)
    assert metrics_of(Softmax(7), chances, Observed(1.0 * classes, weights), top=3) == pytest.approx(
        {
            "logloss": reference.log_loss(classes, chances, **given),
            "accuracy": reference.accuracy_score(classes, chances.argmax(1), **given),
            "macro_f1": reference.f1_score(classes, chances.argmax(1), average="macro", **given),
            "top": 3,
            "top_k_accuracy": reference.top_k_accuracy_score(classes, chances, k=3, **given),
        }
    )


@pytest.mark.parametrize("seed", range(5))
def test_ranking_metrics_equal_scikit_learns_with_ties_and_scattered_queries(seed):
    rng = np.random.default_rng(seed)
    groups, scores = rng.integers(20, size=300).astype(np.uint64), rng.integers(8, size=300) / 2
    grades = rng.choice([0.0, 1, 2], 300, p=[0.85, 0.1, 0.05])
    queries = [rows for group in range(20) if grades[rows := groups == group].any()]
    found = metrics_of(LambdaRank(), scores, Observed(grades, np.ones(300), groups=groups), top=5)
    assert found["queries"] == len(queries) < 20
    assert found["ndcg"] == pytest.approx(
        np.mean([reference.ndcg_score([2 ** grades[q] - 1], [scores[q]], k=5) for q in queries])
    )
    assert found["map"] == pytest.approx(
        np.mean([reference.average_precision_score(grades[q] > 0, scores[q]) for q in queries])
    )
    worst_ranks = [1 + np.sum(scores[q & (grades == 0)] >= scores[q & (grades > 0)].max()) for q in queries]
    assert found["mrr"] == pytest.approx(np.mean(np.reciprocal(worst_ranks, dtype=float)))


@pytest.mark.parametrize("n_rows", [1, 2, 9, lambdas.DEPTH + 15])
def test_lambdas_are_the_gradient_of_the_pairs_loss_weighted_by_swapping_them(n_rows):
    rng = np.random.default_rng(n_rows)
    scores, grades, groups = rng.normal(size=n_rows), rng.permutation(n_rows) % 3 * 1.0, np.zeros(n_rows, np.uint64)

    def ndcg(scores):
        return Queries.of(scores, Observed(grades, np.ones(n_rows), groups=groups)).ndcg(lambdas.DEPTH)[0]

    changes = np.zeros((n_rows, n_rows))
    for i, j in permutations(range(n_rows), 2):
        swapped = scores.copy()
        swapped[[i, j]] = scores[[j, i]]
        changes[i, j] = abs(ndcg(swapped) - ndcg(scores)) * (grades[i] > grades[j])

    def loss(scores):
        return (changes * np.logaddexp(0, scores[None] - scores[:, None])).sum()

    expected = [(loss(scores + step) - loss(scores - step)) / 2e-6 for step in 1e-6 * np.eye(n_rows)]
    total = 2 * (changes / (1 + np.exp(scores[:, None] - scores[None]))).sum()
    gradients, _ = LambdaRank().derivatives(scores, grades, groups)
    np.testing.assert_allclose(
        gradients, np.multiply(expected, n_rows**0.5 * np.log2(1 + total) / (total or 1)), 1e-3, 1e-6
    )


CONVERGED = {"n_factors": 0, "learning_rate": 0.2, "l2": 0.0, "max_epochs": 150, "early_stopping": False}


@pytest.fixture(scope="module")
def linear():
    """A matrix of two numbers and a one-hot column, a linear score, and a generator."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(1500, 2)), np.eye(4)[rng.integers(4, size=1500), 1:]])
    return X, X @ [0.5, -0.3, 0.4, -0.6, 0.2], rng


def assert_close(ours, theirs, tolerance=0.03):
    assert np.abs(ours - theirs).mean() < tolerance * np.std(theirs)


@pytest.mark.parametrize("power", [1, 1.5, 2])
def test_the_linear_model_with_exposure_is_scikit_learns_glm_of_the_rates(linear, power):
    X, score, rng = linear
    exposure = rng.uniform(0.2, 3, len(X))
    y = rng.poisson(np.exp(score) * exposure) * 1000.0 + (power == 2)
    loss = {"loss": "poisson"} if power == 1 else {"loss": "tweedie", "power": power}
    ours = fw.FMRegressor(**CONVERGED, **loss).fit(sparse := scipy.sparse.csr_array(X), y, exposure=exposure)
    theirs = linear_model.TweedieRegressor(power=power, alpha=0, link="log").fit(X, y / exposure, exposure)
    assert_close(ours.predict(sparse, exposure=exposure), theirs.predict(X) * exposure, 0.05)


def test_the_linear_model_of_several_classes_is_multinomial_logistic_regression(linear):
    X, score, rng = linear
    y = (np.column_stack([score, -score, X[:, 1], 0 * score]) * 2 + rng.gumbel(size=(len(X), 4))).argmax(1)
    X = X / np.abs(X).max(0)  # as a sparse matrix is scaled, so that the penalties are alike
    ours = fw.FMClassifier(**CONVERGED | {"l2": 5.0}).fit(sparse := scipy.sparse.csr_array(X), y)
    assert_close(ours.predict_proba(sparse), linear_model.LogisticRegression(C=1 / 5).fit(X, y).predict_proba(X))
    np.testing.assert_allclose(ours.decision_function(sparse), X @ ours.coef_.T + ours.intercept_, atol=1e-5)


def test_the_linear_quantile_is_scikit_learns(linear):
    X, score, rng = linear
    y = 100 * (score + rng.exponential(0.3, len(X)) * (1 + X[:, 2]))
    ours = fw.FMRegressor(**CONVERGED | {"learning_rate": 0.05}, loss="quantile", quantile=0.9).fit(
        sparse := scipy.sparse.csr_array(X), y
    )
    assert_close(ours.predict(sparse), linear_model.QuantileRegressor(quantile=0.9, alpha=0).fit(X, y).predict(X), 0.05)


def test_shares_are_logistic_regression_of_each_rows_two_parts(linear):
    X, score, rng = linear
    y = rng.beta(3 * np.exp(score), 3)
    ours = fw.FMRegressor(**CONVERGED, loss="log_loss").fit(sparse := scipy.sparse.csr_array(X), y)
    theirs = linear_model.LogisticRegression(C=1e9).fit(np.vstack([X, X]), np.repeat([1, 0], len(X)), np.r_[y, 1 - y])
    assert_close(ours.predict(sparse), theirs.predict_proba(X)[:, 1])
