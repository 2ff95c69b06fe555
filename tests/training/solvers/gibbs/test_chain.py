"""The chain against posteriors that are known in closed form or by quadrature."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import log_ndtr, ndtr, softmax

from fieldwise.rows import Rows
from fieldwise.training.data.dataset import Examples
from fieldwise.training.solvers.gibbs.chain import Chain, Probit
from fieldwise.training.solvers.gibbs.design import TrainingDesign


def chain_on(matrix, targets, weights, k, is_regression, has_mean=False):
    row, features = np.nonzero(matrix)
    rows = Rows.of(features, matrix[row, features], np.searchsorted(row, np.arange(len(matrix) + 1)))
    examples = Examples(rows, np.float32(targets), np.float32(weights))
    design = TrainingDesign(rows, np.zeros(matrix.shape[1]), k, 1)
    return Chain(examples, design, np.array([has_mean]), is_regression, np.random.default_rng(0))


def draws_of(step, read, n_draws):
    rng = np.random.default_rng(1)
    return np.array([(step(rng), read())[1] for _ in range(200 + n_draws)])[200:]


def assert_mean_is(draws, expected, tolerance):
    """Within four standard errors, from the means of 20 batches; these must be small enough to matter."""
    errors = draws.reshape(20, -1, *draws.shape[1:]).mean(1).std(0, ddof=1) / 20**0.5
    assert (4 * errors < tolerance).all()
    np.testing.assert_array_less(np.abs(draws.mean(0) - expected), 4 * errors)


def test_linear_regression_has_its_closed_form_posterior():
    rng = np.random.default_rng(0)
    matrix, weights = rng.normal(0.3, 1, (12, 3)), rng.uniform(0.3, 3, 12)
    targets = matrix @ [1, -1, 0.5] + rng.normal(size=12)
    chain = chain_on(matrix, targets, weights, 0, True)
    chain.noise_variance, chain.means[:], chain.precisions[:] = 2.0, 0.5, 4.0
    draws = draws_of(chain.draw_parameters, lambda: [chain.bias, *chain.design.parameters[:, 0]], 5000)

    inputs, prior = np.column_stack([np.ones(12), matrix]), np.array([0.01, 4, 4, 4])
    covariance = np.linalg.inv(inputs.T * weights @ inputs / 2 + np.diag(prior))
    mean = covariance @ (inputs.T * weights @ targets / 2 + prior * [0, 0.5, 0.5, 0.5])
    assert_mean_is(draws, mean, 0.05)
    assert_mean_is((draws - mean)[:, None] * (draws - mean)[..., None], covariance, 0.02)


@pytest.mark.parametrize("is_regression", [True, False])
def test_a_pair_of_factors_has_the_posterior_found_by_quadrature(is_regression):
    """The weights are pinned to zero, which leaves the bias and two factors: a posterior with two modes."""
    matrix = np.array([[1, 1], [1, 2], [1, -1], [2, 1], [1, 0], [0, 1], [-1, 2], [1, 1.0]])
    targets = np.array([1.5, 2, -1, 1, 0.3, -0.2, -2, 0] if is_regression else [1, 1, 0, 1, 1, 0, 0, 0.0])
    chain = chain_on(matrix, targets, np.ones(8), 1, is_regression)
    chain.precisions[:] = 1e12, 1

    def read():
        first, second = chain.design.parameters[:, 1]
        return chain.bias, first * second, first**2, *ndtr(chain.scores[:2])

    draws = draws_of(chain.draw_parameters, read, 8000)
    bias, first, second = (axis.reshape(-1, 1) for axis in np.meshgrid(*[np.linspace(-4.5, 4.5, 61)] * 3))
    scores = bias + first * second * matrix.prod(1)
    fit = -((targets - scores) ** 2) / 2 if is_regression else log_ndtr((2 * targets - 1) * scores)
    posterior = softmax(fit.sum(1) - (first**2 + second**2 + 0.01 * bias**2)[:, 0] / 2)
    assert_mean_is(draws, posterior @ np.hstack([bias, first * second, first**2, ndtr(scores[:, :2])]), 0.2)


@pytest.mark.parametrize("has_mean", [False, True])
def test_the_prior_and_the_noise_have_the_posterior_found_by_quadrature(has_mean):
    """One field of random effects. Given the two variances, the rest is normal and integrates in closed form."""
    rng = np.random.default_rng(0)
    matrix, weights = np.eye(6)[np.arange(18) % 6] * rng.choice([-1, 1, 1], (18, 1)), rng.uniform(0.5, 2, 18)
    targets = matrix @ rng.normal(1, 0.7, 6) + rng.normal(0, 0.6, 18)
    chain = chain_on(matrix, targets, weights, 0, True, has_mean)
    draws = draws_of(chain.step, lambda: np.log([chain.precisions[0, 0], 1 / chain.noise_variance]), 4000)

    logs = np.stack(np.meshgrid(*[np.linspace(-4, 4, 50)] * 2), -1).reshape(-1, 2)
    prior, noise = np.exp(logs.T)[..., None, None]
    covariances = matrix @ (np.eye(6) + has_mean) @ matrix.T / prior + np.diag(1 / weights) / noise + 100
    fit = -(np.linalg.slogdet(covariances)[1] + np.linalg.solve(covariances, targets) @ targets) / 2
    hyperprior = stats.gamma.logpdf(np.exp(logs), 0.5, scale=[2 / chain.guesses[0, 0], 2]) + logs
    assert_mean_is(draws, softmax(fit + hyperprior.sum(1)) @ logs, 0.08)


def test_the_whole_probit_chain_has_the_posterior_found_by_weighting_draws_from_the_prior():
    matrix = np.array([[1, 1], [1, 2], [1, -1], [2, 1], [1, 0], [0, 1], [-1, 2], [1, 1.0], [0, 0], [0, 0]])
    targets = np.array([1, 1, 0, 1, 1, 0, 0, 0, 1, 0.0])
    chain = chain_on(matrix, targets, np.ones(10), 1, False, has_mean=True)
    draws = draws_of(chain.step, lambda: [*np.log(chain.precisions[0]), *ndtr(chain.scores[[0, 1, 6, 8]])], 6000)

    rng, n = np.random.default_rng(0), 400_000
    precisions = rng.gamma(0.5, 2 / chain.guesses[0], (n, 2))
    weights, factors = ((rng.normal(size=(n, 1, 2)) + rng.normal(size=(n, 2, 2))) / precisions[:, None] ** 0.5).T
    bias = rng.uniform(-4, 4, (n, 1))
    scores = bias + weights.T @ matrix.T + factors.prod(0)[:, None] * matrix.prod(1)
    posterior = softmax(log_ndtr((2 * targets - 1) * scores).sum(1) - 0.01 * bias[:, 0] ** 2 / 2)
    assert_mean_is(draws, posterior @ np.hstack([np.log(precisions), ndtr(scores[:, [0, 1, 6, 8]])]), 0.3)


def test_counted_trials_have_the_posterior_of_one_row_for_each():
    clicks, trials = np.array([3, 20]), np.array([40, 25])
    chain = chain_on(np.array([[0.0], [1]]), clicks / trials, trials, 0, False)
    chain.precisions[:] = 1
    draws = draws_of(chain.draw_parameters, lambda: np.append(chain.scores, chain.scores**2), 6000)
    bias, weight = (axis.reshape(-1, 1) for axis in np.meshgrid(*[np.linspace(-4, 4, 200)] * 2))
    scores = bias + weight * [0, 1]
    posterior = softmax(
        log_ndtr(scores) @ clicks + log_ndtr(-scores) @ (trials - clicks) - (weight**2 + 0.01 * bias**2)[:, 0] / 2
    )
    assert_mean_is(draws, posterior @ np.hstack([scores, scores**2]), 0.2)


def test_hidden_normals_stay_finite_for_scores_far_on_the_wrong_side():
    probit = Probit(np.array([1, 0, 0.5, 1]), np.array([1, 1, 1e-6, 1e6]))
    for rng in np.random.default_rng(0), None:
        residuals = probit.residuals(np.array([-1e4, 1e4, 50, 1e4], np.float32), rng)
        assert np.isfinite(residuals).all() and residuals[0] > 0 > residuals[1]
