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

# Where to start beside the defaults: with weak interactions, with many strong ones, and with rare ids.
OPENINGS: list[Move] = [
    {"l2": 1, "dropout": -1, "learning_rate": -1},
    {"n_factors": 1, "l2": -1},
    {"dropout": 2, "l2": -1},
]
_COUPLED: list[Move] = [
    {"n_factors": 1, "learning_rate": -1},  # More factors make a step larger,
    {"n_factors": 1, "l2": 1},  # and overfit sooner.
    {"l2": -1, "dropout": 1},  # Either can stand in for the other,
    {"l2": 1, "dropout": -1},
    {"l2": -1, "learning_rate": -1},  # as can stopping early.
    {"l2": 1, "learning_rate": 1},
]
_FIRST_DIRECTIONS = {"learning_rate": -1, "l2": -1}  # the others go up first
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

    def _results(self, best: Tried, moves: Sequence[Move], limit: float) -> list[Tried]:
        """Gives a result for each move, which is `best` itself where the work does not last."""
        candidates = [moved(best.settings, move, self.grids) for move in moves]
        to_beat = lowered(best.loss, Grid.least_gain)
        done = self.trials.run(best.variant, candidates, to_beat, limit - self.trials.spent)
        return [next((tried for tried in done if tried.settings is one), best) for one in candidates]

    def _single_steps(self, best: Tried, directions: dict[str, int], limit: float) -> Tried:
        """Steps until each setting has failed both ways. One that fails turns round."""
        failures = dict.fromkeys(directions, 0)
        while steps := {name: direction for name, direction in directions.items() if failures[name] < 2}:
            results = self._results(best, [{name: step} for name, step in steps.items()], limit)
            paid = {}
            for name, tried in zip(steps, results, strict=True):
                if winner(best, [tried], self.grids) is tried and tried is not best:
                    paid[name], failures[name] = steps[name], 1  # The way back is known to be worse.
                else:
                    directions[name], failures[name] = -steps[name], failures[name] + 1
            if len(paid) > 1:
                results += self._results(best, [paid], limit)
            best = winner(best, results, self.grids)
        return best

    def from_(self, best: Tried, work: float) -> Tried:
        """Goes downhill from `best`, until nothing pays or about `work` is spent."""
        limit, is_linear = self.trials.spent + work, not best.settings.n_factors
        names = [name for name in self.grids if name in _OF_THE_LINEAR_MODEL or not is_linear]
        directions = {name: _FIRST_DIRECTIONS.get(name, 1) for name in names}
        coupled = [move for move in _COUPLED if all(name in names for name in move)]
        before = None
        while best is not before:
            before = best
            best = self._single_steps(best, directions, limit)
            best = winner(best, self._results(best, coupled, limit), self.grids)
        return best
