"""Short fits on part of the training rows, to compare settings."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fieldwise.training import registry
from fieldwise.training.data.dataset import Dataset, Examples
from fieldwise.training.data.problem import Problem
from fieldwise.training.loop import Run, has_stalled
from fieldwise.training.settings import Resolved, Settings, Stream
from fieldwise.training.solvers.base import Diverged

_ENOUGH_VALID_ROWS = 6000  # over all folds
_MOST_VALID_ROWS = 20_000
_FOLDS = 5


@dataclass(frozen=True)
class Result:
    losses: list[float]
    best_epoch: int = 1

    @property
    def loss(self) -> float:
        return self.losses[self.best_epoch - 1]


def _at_most(n_rows: int, data: Dataset, rng: np.random.Generator) -> Examples:
    examples = (data if data.n_rows <= n_rows else data.sample(2 * n_rows, rng)).whole
    return examples if len(examples) <= n_rows else examples.take(np.sort(rng.permutation(len(examples))[:n_rows]))


def folds_of(problem: Problem, settings: Settings, most_rows: int) -> list[Problem]:
    """The problem's own split where it is large or has a meaning; else folds of a cross-validation."""
    rng = settings.random(Stream.FOLDS)
    has_meaning = not problem.is_split or settings.validation_time or settings.validation_group
    if problem.valid and (has_meaning or problem.valid.n_rows >= _ENOUGH_VALID_ROWS):
        parts = [(_at_most(most_rows, problem.train, rng), _at_most(_MOST_VALID_ROWS, problem.valid, rng))]
    else:
        rows = _at_most(most_rows, problem.unsplit().train, rng)
        order = rng.permutation(len(rows))
        fold = np.empty(len(rows), int)
        fold[order[np.argsort(rows.targets[order], kind="stable")]] = np.arange(len(rows)) % _FOLDS
        n_folds = min(-(-_ENOUGH_VALID_ROWS * _FOLDS // len(rows)), _FOLDS)
        parts = [(rows.take(np.flatnonzero(fold != i)), rows.take(np.flatnonzero(fold == i))) for i in range(n_folds)]
    return [replace(problem, train=Dataset.of(train), valid=Dataset.of(valid)) for train, valid in parts]


def compacted(problem: Problem, most_rows: int, rng: np.random.Generator) -> Problem:
    """The problem with flat rows, and only the features that they have: a trial then costs what its rows do."""
    assert problem.valid is not None
    parts = [replace(p, rows=p.rows.flat()) for p in (_at_most(most_rows, problem.train, rng), problem.valid.whole)]
    numbers = np.zeros(problem.n_features, np.int32)
    for part in parts:
        numbers[part.rows.features] = 1
    used = np.flatnonzero(numbers)
    numbers[used] = np.arange(len(used))
    train, valid = (Dataset.of(replace(p, rows=replace(p.rows, features=numbers[p.rows.features]))) for p in parts)
    return replace(problem, train=train, valid=valid, only_features=used)


def trial(folds: list[Problem], settings: Resolved, to_beat: float = np.inf) -> Result:
    """The folds' mean loss at the best epoch, or with early stopping off at the last.

    It is dropped as soon as its present pace could not take it below `to_beat` in the epochs that are left.
    """
    runs = [Run(registry.solver(fold, settings), stops_early=False) for fold in folds]
    losses: list[float] = []
    patience = runs[0].solver.patience or settings.max_epochs
    while len(losses) < settings.max_epochs:
        try:
            for run in runs:
                run.step()
        except Diverged:
            return Result([np.inf] * (len(losses) + 1))
        losses.append(float(np.mean([run.history[-1]["valid_loss"] for run in runs])))
        if settings.early_stopping and has_stalled(losses, patience):
            break
        if len(losses) > 2 * patience:
            earlier, lately = (min(losses[: len(losses) - back]) for back in (2 * patience, patience))
            gain, epochs_left = lately - min(losses), min(settings.max_epochs - len(losses), 10 * patience)
            if gain < earlier - lately and min(losses) - gain * epochs_left / patience > to_beat:
                break
    return Result(losses, int(np.argmin(losses)) + 1 if settings.early_stopping else len(losses))
