import numpy as np
import pytest
import torch

from fieldwise.training.solvers.deep.schedule import Schedule
from fieldwise.training.solvers.deep.updates import Layers, LazyVectors, SparseGradient, Vectors, Weights


def steps(n_features, *shape):
    """Features that repeat, some common and some rare, with the rate cut half way and a varying share of L2."""
    rng = np.random.default_rng(0)
    for step in range(60):
        features = np.minimum(rng.geometric(0.3, 5) - 1, n_features - 2)
        yield features, rng.normal(size=(5, *shape)).astype(np.float32), 0.2 if step < 30 else 0.02, rng.random()


@pytest.mark.parametrize("kind", [Vectors, LazyVectors])
def test_vectors_decay_as_if_the_whole_table_did_at_every_step(kind):
    expected, squares = np.random.default_rng(1).normal(size=(12, 3)), np.ones(12)
    table = kind(torch.tensor(expected, dtype=torch.float32), torch.ones(12))
    for features, terms, rate, l2 in steps(12, 3):
        np.testing.assert_allclose(table.read(torch.tensor(features)), expected[features], atol=1e-5)
        # The gradient depends on what was read, so a stale read would show.
        table.step(
            SparseGradient(at := torch.tensor(features), torch.tensor(terms) + table.read(at)).summed(), rate, l2
        )
        gradient = np.zeros_like(expected)
        np.add.at(gradient, features, terms + expected[features])
        squares += (gradient**2).mean(1)
        sizes = rate / np.sqrt(squares)[:, None]
        expected = expected * np.exp(-sizes * l2) - sizes * gradient
    np.testing.assert_allclose(table.whole(), expected, atol=1e-5)


def test_decay_leads_to_the_minimum_of_the_l2_objective():
    """½ |v − 1|² at every fourth step, and l2 = 1/4 at each: the minimum is at ½."""
    table, feature = LazyVectors(torch.zeros(2, 1), torch.ones(2)), torch.tensor([0])
    for step in range(1200):
        at = feature + (step % 4 > 0)
        table.step(SparseGradient(at, table.read(at) - 1), 0.1, 0.25)
    assert table.whole()[0, 0] == pytest.approx(0.5, abs=0.01)


def test_each_ftrl_weight_minimises_its_published_objective():
    """Σ g w + Σ σ (w − w_t)² / 2 + l1 |w| + Σ l2 w² / 2, searched for on a grid."""
    rate, l1, grid = 0.2, 1.0, np.linspace(-1, 1, 20001)[:, None]
    table, squares = Weights(torch.zeros(12), torch.ones(12), rate, l1), np.ones(12)
    objective = np.tile(grid**2 / (2 * rate) + l1 * np.abs(grid), 12)
    for features, terms, _, l2 in steps(12):
        before, gradient = table.whole().numpy(), np.bincount(features, terms, 12)
        table.step(SparseGradient(torch.tensor(features), torch.tensor(terms)).summed(), rate, l2)
        sigma = (np.sqrt(squares + gradient**2) - np.sqrt(squares)) / rate
        objective += gradient * grid + sigma * (grid - before) ** 2 / 2 + l2 * grid**2 / 2
        squares += gradient**2
    weights = table.whole().numpy()
    np.testing.assert_allclose(weights, grid[objective.argmin(0), 0], atol=1e-4)
    assert 1 < np.count_nonzero(weights[:-1] == 0) < 10


def test_a_cut_of_the_rate_moves_no_weight():
    table = Weights(torch.tensor([3.0, -2.0, 0.5]), torch.full((3,), 4.0), 0.1, 1.0)
    before = table.whole()
    table.step(SparseGradient(torch.tensor([0]), torch.zeros(1)), 0.01, 0.0)
    np.testing.assert_allclose(table.whole(), before, rtol=1e-6)
    assert before.tolist() == pytest.approx([-0.1, 0.05, 0])


def test_layers_step_by_adam():
    layers, expected, mean, square = Layers([torch.ones(5, requires_grad=True)]), np.ones(5), 0, 0
    for t, (_, gradient, rate, _) in enumerate(steps(12), 1):
        layers.step([torch.tensor(gradient)], rate)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        expected -= rate * mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
    np.testing.assert_allclose(layers.parameters[0].detach(), expected, atol=1e-4)


def test_the_rate_is_cut_after_each_plateau_and_the_fit_waits_for_the_first_cut():
    schedule, losses = Schedule(steps_per_epoch=1000, max_epochs=50), [0.5, 0.4, 0.41, 0.39, 0.39, 0.39, 0.39]
    assert [schedule.share(epoch, losses) for epoch in range(1, 9)] == pytest.approx([1, 1, 1, 0.1, 0.1] + [0.01] * 3)
    assert [schedule.patience(losses[:n]) for n in (2, 3, 4)] == [50, 50, 2]


def test_a_slow_start_and_short_epochs_are_no_plateau():
    assert Schedule(100, 50).cuts([0.7] * 4) == [4]
    assert Schedule(10, 100).cuts([0.7] * 50) == [40, 47]


def test_without_validation_the_last_fifth_is_cut():
    assert [Schedule(100, 10).share(epoch, None) for epoch in range(7, 11)] == [1, 1, 0.1, 0.1]
    assert Schedule(100, 1).share(1, None) == 1
