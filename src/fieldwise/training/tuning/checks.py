"""Tries a few changes to the chosen settings on all rows, in the fit's own solver and with its own validation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fieldwise.errors import FieldwiseError
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.data.problem import Problem
from fieldwise.training.loop import Run
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.solvers.base import Grid
from fieldwise.training.tuning.pattern import Move, moved
from fieldwise.training.tuning.trials import is_hopeless, lowered

# More rows need less dropout, carry more factors, and mostly need less of a penalty.
AFTER_A_SAMPLE: list[Move] = [{"dropout": -2}, {"n_factors": 1}, {"l2": -1}, {"learning_rate": -1}, {"l2": 1}]
WITHOUT_TRIALS: list[Move] = [
    {name: step} for name in ("l2", "learning_rate", "dropout", "n_factors") for step in (1, -1)
]
_FEWEST_VALID_ROWS = 500  # In fewer, the better of two runs is mostly the luckier.
_LEAST_GAIN = 5e-4  # less is within what another seed changes
_LEAST_GAIN_FOR_FACTORS = 2e-3  # which must also pay for their time and size


def changes(settings: Resolved, moves: list[Move], grids: Mapping[str, Grid]) -> list[dict[str, Any]]:
    """Gives the new values of each move that the grids allow."""
    others = [(move, moved(settings, move, grids)) for move in moves]
    possible = [(move, other) for move, other in others if other.reported() != settings.reported()]
    return [{name: getattr(other, name) for name in move} for move, other in possible]


def are_possible(problem: Problem, given: Settings) -> bool:
    """Says whether the fit has validation rows to judge changes by."""
    stops_early = given.early_stopping and given.max_epochs == AUTO
    return stops_early and problem.valid is not None and problem.valid.n_rows >= _FEWEST_VALID_ROWS


@dataclass(frozen=True)
class Finalist:
    settings: Resolved
    outcome: dict[str, Any]  # as `Run.outcome` gives it
    run: Run | None  # None where its parameters are not wanted, or a checkpoint gave the outcome

    @property
    def loss(self) -> float:
        return self.outcome["best"]["valid_loss"]


def _losses(history: list[dict[str, Any]]) -> list[float]:
    return [record["valid_loss"] for record in history]


def best_on_all_rows(
    settings: Resolved,
    to_try: list[dict[str, Any]],
    new_run: Callable[[Resolved], Run],
    progress: Progress,
    checkpoint: Checkpoint,
) -> Finalist:
    """Runs `settings`, and then each change to the best so far, except to a setting that has moved or has no use."""

    def finalist(number: int, tried: Resolved, leader: Finalist | None) -> Finalist:
        kept: list[Run] = []

        def is_beaten(run: Run) -> bool:
            """A run that is level with the leader at the same epoch may yet gain as late as the leader did."""
            own = _losses(run.history)
            if leader is None or not own:
                return False
            return min(own) > min(_losses(leader.outcome["history"])[: len(own)]) and is_hopeless(own, 1, leader.loss)

        def outcome() -> dict[str, Any]:
            run = new_run(tried).finish(tried.max_epochs, progress, checkpoint, f"check {number}", is_beaten)
            kept.extend([run] * run.keeps_best)
            return run.outcome()

        return Finalist(tried, checkpoint.once(f"check {number}", outcome), kept[0] if kept else None)

    leader = finalist(0, settings, None)
    for number, change in enumerate(to_try, 1):
        has_moved = any(getattr(leader.settings, name) != getattr(settings, name) for name in change)
        if has_moved or (leader.settings is not settings and not leader.settings.n_factors):
            continue
        tried = replace(leader.settings, **change)
        progress.settings(tried.reported())
        least_gain = _LEAST_GAIN_FOR_FACTORS if tried.n_factors > leader.settings.n_factors else _LEAST_GAIN
        try:
            other = finalist(number, tried, leader)
        except FieldwiseError:  # It diverged, or does not fit in memory.
            continue
        if other.loss < lowered(leader.loss, least_gain):
            leader = other
        del other  # freed before the next is made
    return leader
