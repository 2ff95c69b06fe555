import numpy as np
from scipy.special import expit

from fieldwise.rows import Rows
from fieldwise.training.data.dataset import Examples
from fieldwise.training.solvers.gibbs.design import factorization_of
from fieldwise.training.solvers.gibbs.matching import matching_chances, matching_scores


def pairs_of(ids):
    rows = Rows.of(ids.ravel(), offsets=np.arange(len(ids) + 1) * 2)
    return Examples(rows, np.zeros(len(ids), np.float32), np.ones(len(ids), np.float32))


def random_model(rng):
    return factorization_of(0.3, rng.normal(0, 0.5, (1, 100, 5)))


def test_what_was_lost_of_pairs_that_recur_is_won_back():
    rng = np.random.default_rng(0)
    model, picks = random_model(rng), rng.integers(100, size=2000)
    examples = pairs_of((rng.integers(50, size=(100, 2)) + np.array([0, 50]))[picks])
    errors = rng.normal(0, 0.3, (100, 100))[tuple(examples.rows.features.reshape(-1, 2).T)]
    scores = model.score(examples.rows)[0] + errors
    assert (matching_scores(model, examples, scores, 1).score(examples.rows)[0] - scores).std() < 0.1


def test_noise_on_pairs_that_never_recur_is_not_fitted():
    rng = np.random.default_rng(0)
    model, examples = random_model(rng), pairs_of(rng.permutation(list(np.ndindex(50, 50))) + np.array([0, 50]))
    assert matching_scores(model, examples, model.score(examples.rows)[0] + rng.normal(0, 0.3, 2500), 1) is model


def test_a_logistic_line_is_found_again():
    rng = np.random.default_rng(0)
    model, examples = random_model(rng), pairs_of(rng.integers(100, size=(500, 2)))
    wanted = 0.7 * model.score(examples.rows)[0] - 2
    found = matching_chances(model, examples, expit(wanted), 1).score(examples.rows)[0]
    np.testing.assert_allclose(found, wanted, atol=0.03)
