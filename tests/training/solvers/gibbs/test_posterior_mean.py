import numpy as np
from scipy.stats import ortho_group
from threadpoolctl import threadpool_limits

from fieldwise.training.solvers.gibbs.posterior_mean import PosteriorMean


def products(model):
    factors = model.factors[0, :, 0].astype(float)
    return factors @ factors.T


def test_it_is_the_exact_mean_while_the_rank_suffices():
    rng, running, shares = np.random.default_rng(0), PosteriorMean(np.arange(1, 9), 8), np.arange(1, 31)
    biases, weights, factors = rng.normal(size=30), rng.normal(size=(30, 8)), rng.normal(size=(30, 8, 3))
    for draw in zip(biases, weights, factors, shares, strict=True):
        running.add(*draw)
    mean = running.mean()
    np.testing.assert_allclose(mean.bias[0], np.average(biases, 0, shares), atol=1e-6)
    np.testing.assert_allclose(mean.weights[0], np.average(weights, 0, shares), atol=1e-6)
    np.testing.assert_allclose(products(mean), np.average(factors @ factors.mT, 0, shares), atol=1e-4)


def test_draws_that_differ_by_a_rotation_lose_nothing():
    factors, running = np.random.default_rng(0).normal(size=(50, 4)), PosteriorMean(np.ones(50), 4)
    for rotation in ortho_group.rvs(4, 40, random_state=0):
        running.add(0, np.zeros(50), factors @ rotation)
    np.testing.assert_allclose(products(running.mean()), factors @ factors.T, atol=1e-3)


def test_the_important_features_are_the_ones_kept():
    running = PosteriorMean(np.array([1000, 1000, 1, 1]), 1)
    for factors in [1, 1, 0, 0], [0, 0, 3, 3]:
        running.add(0, np.zeros(4), np.array(factors)[:, None])
    np.testing.assert_allclose(products(running.mean())[[0, 2], [1, 3]], [0.5, 0], atol=1e-6)


def test_no_bit_depends_on_threads_on_looking_or_on_a_restore():
    draws = np.random.default_rng(0).standard_normal((12, 9000, 17), np.float32)

    def result(n_threads, is_disturbed):
        running = PosteriorMean(np.arange(9000), 64, n_threads)
        with threadpool_limits(n_threads):
            for draw in draws:
                running.add(1, draw[:, 0], draw[:, 1:])
                if is_disturbed:
                    running.mean()
                    state, running = running.state(), PosteriorMean(np.arange(9000), 64, n_threads)
                    running.restore(state)
            return running.mean().factors

    np.testing.assert_array_equal(result(1, False), result(3, True))
