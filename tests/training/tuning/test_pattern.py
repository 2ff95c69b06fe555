"""The pattern search, on made-up losses in place of fits."""

import numpy as np
import pytest

from fieldwise.training.settings import Resolved
from fieldwise.training.solvers.base import Grid
from fieldwise.training.tuning.pattern import PatternSearch
from fieldwise.training.tuning.trials import Result, Tried, is_hopeless

GRIDS = {name: Grid(tuple(2.0 ** np.arange(-12, 13))) for name in ("l2", "learning_rate")}
GRIDS["n_factors"] = Grid((4, 16, 64), least_gain=2e-3)


class MadeUpTrials:
    """Each new trial costs 1."""

    def __init__(self, loss, budget):
        self.loss, self.budget, self.seen = loss, budget, set()

    @property
    def spent(self):
        return len(self.seen)

    def run(self, variant, candidates, to_beat=np.inf, work=np.inf, n_epochs=0):
        done, limit = [], self.spent + work
        for settings in candidates:
            point = np.log2(settings.l2), np.log2(settings.learning_rate), settings.n_factors
            if point in self.seen or self.spent + 1 <= limit:
                self.seen.add(point)
                done.append(Tried(variant, settings, Result([self.loss(*point)])))
        return done


def descended(loss, budget=1000, share=1):
    trials = MadeUpTrials(loss, budget)
    (start,) = trials.run(None, [Resolved(n_factors=16, l2=1.0, learning_rate=1.0)])
    found = PatternSearch(trials, GRIDS).descend(start, share).settings
    return (np.log2(found.l2), np.log2(found.learning_rate), found.n_factors), trials.spent


def test_it_follows_a_valley_that_no_single_step_enters():
    assert descended(lambda l2, rate, k: 100 + 50 * (l2 - rate) ** 2 + (l2 + rate + 8) ** 2)[0] == (-4, -4, 16)


def test_more_factors_are_found_where_they_need_a_lower_rate():
    assert descended(lambda l2, rate, k: 10 + l2**2 + 3 * (rate + (k == 64)) ** 2 - (k == 64))[0] == (0, -1, 64)


def test_more_factors_must_pay_for_themselves():
    assert descended(lambda l2, rate, k: 10 + l2**2 + rate**2 - 0.01 * (k == 64))[0] == (0, 0, 16)


@pytest.mark.parametrize(("slope", "arrives"), [(1, True), (1e-3, False)])
def test_only_large_gains_take_a_descent_beyond_its_share(slope, arrives):
    point, spent = descended(lambda l2, rate, k: 1 + slope * abs(l2 - 9), budget=100, share=0.05)
    assert (point[0] == 9) == arrives and (spent > 6) == arrives


def test_a_run_is_dropped_only_once_it_cannot_catch_up():
    losses = [1 + 1 / epoch for epoch in range(1, 50)]
    assert not any(is_hopeless(losses[:n], 2, to_beat=1.01) for n in range(1, 50))
    assert is_hopeless(losses[:8], 2, to_beat=0.9)


def test_a_chain_is_not_dropped_while_it_leaves_the_saddle():
    losses = [1 + 1 / (1 + (sweep / 20) ** 2) for sweep in range(1, 200)]
    assert not any(is_hopeless(losses[:n], None, to_beat=1.02) for n in range(1, 200))
    assert is_hopeless(losses, None, to_beat=0.9)
