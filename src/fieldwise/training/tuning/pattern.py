"""A pattern search (Hooke and Jeeves 1961) over the grids of a solver's settings.

Each round tries a step in every setting at once, and then the steps that paid together. When no single step pays,
it tries pairs of settings that offset each other, since the loss has valleys that run between the axes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fieldwise.training.settings import Resolved
from fieldwise.training.solvers.base import Grid
from fieldwise.training.tuning.trials import Trials, Tried, lowered

Move = Mapping[str, int]  # steps along the grids, by setting

LARGE_GAIN = 0.01  # relative; more than fine tuning, or another solver, is likely to make up
_MOST_SPENT = 1.5  # budgets. Up to this, a descent that makes large gains goes on beyond its own share.
_MANY_EPOCHS = 15  # A best epoch later than this calls for a higher rate.
_COUPLED: list[Move] = [
    {"n_factors": 1, "learning_rate": -1},  # More factors make a step larger,
    {"n_factors": 1, "l2": 1},  # and overfit sooner.
    {"l2": -1, "dropout": 1},  # Either can stand in for the other,
    {"l2": 1, "dropout": -1},
    {"l2": -1, "learning_rate": -1},  # as can stopping early.
    {"l2": 1, "learning_rate": 1},
]
_LEAST_STEP = 1.4  # A default may lie so near to a value of its grid that the step would tell nothing.
_OF_THE_LINEAR_MODEL = ("learning_rate", "linear_l2")


def moved(settings: Resolved, move: Move, grids: Mapping[str, Grid]) -> Resolved:
    """Makes the steps of a move that the grids allow."""
    changes: dict[str, Any] = {}
    for name, n_steps in move.items():
        value, values = getattr(settings, name), grids[name].values if name in grids else ()
        above = [other for other in values if other > value * _LEAST_STEP]
        below = [other for other in reversed(values) if other < value / _LEAST_STEP]
        if beyond := above if n_steps > 0 else below:
            changes[name] = beyond[: abs(n_steps)][-1]
    return replace(settings, **changes)


def least_gain(old: Resolved, new: Resolved, grids: Mapping[str, Grid]) -> float:
    changed = [grid for name, grid in grids.items() if getattr(old, name) != getattr(new, name)]
    return max((grid.least_gain for grid in changed), default=Grid.least_gain)


def winner(best: Tried, others: Sequence[Tried], grids: Mapping[str, Grid]) -> Tried:
    """Gives the lowest loss among `best` and those that gain enough on it."""
    better = [other for other in others if other.gains(best, least_gain(best.settings, other.settings, grids))]
    return min(better, key=lambda tried: tried.loss, default=best)


class PatternSearch:
    def __init__(self, trials: Trials, grids: Mapping[str, Grid]) -> None:
        self.trials, self.grids = trials, grids
        self._limit = 0.0  # of the work spent, for the current descent

    def _results(self, best: Tried, moves: Sequence[Move]) -> list[Tried]:
        """Gives a result for each move, which is `best` itself where the work does not last."""
        candidates = [moved(best.settings, move, self.grids) for move in moves]
        to_beat, work = lowered(best.loss, Grid.least_gain), self._limit - self.trials.spent
        done = self.trials.run(best.variant, candidates, to_beat, work, len(best.result.losses))
        return [next((tried for tried in done if tried.settings is one), best) for one in candidates]

    def _single_steps(self, best: Tried, strides: dict[str, int]) -> Tried:
        """Steps until each setting has failed both ways. A large gain doubles a stride; a failure turns it round."""
        failures = dict.fromkeys(strides, 0)
        while steps := {name: stride for name, stride in strides.items() if failures[name] < 2}:
            spent_before, paid = self.trials.spent, {}
            results = self._results(best, [{name: step} for name, step in steps.items()])
            for (name, step), tried in zip(steps.items(), results, strict=True):
                direction = 1 if step > 0 else -1
                if winner(best, [tried], self.grids) is not best:
                    paid[name], failures[name] = step, 1  # The way back is known to be worse.
                    strides[name] = direction * (2 if tried.gains(best, LARGE_GAIN) else 1)
                elif step != direction:
                    strides[name] = direction
                else:
                    strides[name], failures[name] = -direction, failures[name] + 1
            if any(tried.gains(best, LARGE_GAIN) for tried in results):
                two_more_rounds = self.trials.spent + 2 * (self.trials.spent - spent_before)
                self._limit = max(self._limit, min(two_more_rounds, _MOST_SPENT * self.trials.budget))
            if len(paid) > 1:
                results += self._results(best, [paid])
            best = winner(best, results, self.grids)
        return best

    def descend(self, best: Tried, share: float) -> Tried:
        """Goes downhill from `best`, until nothing pays or about that share of the budget is spent."""
        self._limit = self.trials.spent + share * self.trials.budget
        names = [name for name in self.grids if name in _OF_THE_LINEAR_MODEL or best.settings.n_factors]
        # A model that is still learning late is held back too much. One that is soon at its best overfits.
        is_slow = best.result.best_epoch > _MANY_EPOCHS
        first = {"learning_rate": 1, "linear_l2": -1, "l2": -1} if is_slow else {"learning_rate": -1}
        strides = {name: first.get(name, 1) for name in names}
        coupled = [move for move in _COUPLED if all(name in names for name in move)]
        before = None
        while best is not before:
            before = best
            best = self._single_steps(best, strides)
            best = winner(best, self._results(best, coupled), self.grids)
        return best
