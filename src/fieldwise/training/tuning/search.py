"""Chooses the settings that the user left open, from the training rows alone.

It is a coordinate search: one setting at a time moves along its solver's grid for as long as the validation loss
falls. The budget counts work and not seconds, so the choices are the same on any number of threads. Another solver
of the same model may then challenge the winner.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.training import registry
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.splits import FEWEST_ROWS
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings, Stream
from fieldwise.training.solvers.base import Challenge, Grid, constant_loss
from fieldwise.training.tuning.choice import Choice
from fieldwise.training.tuning.trials import Result, compacted, folds_of, trial

_WORK = 16e9  # floats stepped: about 8 s on one core
_SMALL_TABLE_PASSES = 4e12  # divided by the square of its rows: the most epochs that a table's search may cost
_FULL_EPOCHS = 4  # what a large table's search may cost
_TRIAL_EPOCHS = 50  # the budget is to pay for at least this many epochs of trials
_MOST_EPOCHS = 50
_MOST_ENTRIES = 20_000_000  # in the rows of a trial
_FEWEST_FOLD_ROWS = 30_000


def is_open(settings: Settings) -> bool:
    """Says whether anything is searched for."""
    return AUTO in (settings.n_factors, settings.learning_rate, settings.l2)


class _CoordinateSearch:
    def __init__(self, folds: list[Problem], grids: dict[str, Grid], budget: float, progress: Progress) -> None:
        self.folds, self.grids, self.budget, self.progress = folds, grids, budget, progress
        self.n_rows = sum(fold.train.n_rows for fold in folds)
        self._results: dict[tuple[Any, ...], Result] = {}

    def result(self, settings: Resolved, to_beat: float = np.inf) -> Result:
        values = settings.reported() | ({} if settings.n_factors else {"l2": None})
        key = (settings.model, *values.values())
        if key not in self._results:
            epoch_work = self.n_rows * registry.solver_class(settings).row_work(self.folds[0], settings)
            if self._results and to_beat < np.inf and self.budget < 3 * epoch_work:
                return Result([np.inf])
            self._results[key] = trial(self.folds, settings, to_beat)
            self.budget -= len(self._results[key].losses) * epoch_work
            self.progress.advance(len(self._results[key].losses) * self.n_rows)
        return self._results[key]

    def along(self, settings: Resolved, name: str) -> Resolved:
        """Moves one setting up its grid while that pays, or if the first move up does not, down."""
        start, grid = getattr(settings, name), self.grids[name]
        for values in [v for v in grid.values if v > start], [v for v in grid.values[::-1] if v < start]:
            for value in values:
                to_beat = self.result(settings).loss * (1 - grid.least_gain)
                moved = replace(settings, **dict[str, Any]({name: value}))
                if not self.result(moved, to_beat).loss < to_beat:
                    break
                settings = moved
            if getattr(settings, name) != start:
                break
        return settings

    def best(self, settings: Resolved) -> Resolved:
        names, is_linear = list(self.grids), settings.n_factors == 0
        if is_linear:
            names = [name for name in names if name in ("learning_rate", "linear_l2")]
        elif "linear_l2" in names:  # The linear model finds this one cheaply.
            linear = replace(settings, model="fm", n_factors=0, dropout=0.0, learning_rate=2 * settings.learning_rate)
            settings = replace(settings, linear_l2=self.along(linear, "linear_l2").linear_l2)
        before = None
        while settings is not before:
            before = settings
            for name in names:
                settings = self.along(settings, name)
        return replace(settings, l2=settings.linear_l2) if is_linear and "linear_l2" in names else settings


def _if_better(folds: list[Problem], given: Settings, challenge: Challenge, to_beat: float) -> Choice | None:
    short = replace(replace(given, **challenge.values), max_epochs=challenge.trial_epochs, early_stopping=False)
    try:
        losses = trial(folds, Resolved.of(short)).losses
    except FieldwiseError:  # It cannot take these rows.
        return None
    if challenge.forecast(losses) > to_beat:
        return None
    quality = {
        "loss": losses[-1],
        "baseline_loss": float(np.mean([fold.reported(constant_loss(fold)) for fold in folds])),
        "n_valid_rows": sum(fold.valid.n_rows for fold in folds if fold.valid),
    }
    return Choice(challenge.values, quality=quality)


def choose(problem: Problem, given: Settings, progress: Progress) -> Choice:
    solver_class, settings = registry.solver_class(given), registry.resolved(problem, given)
    chosen = settings.reported() | {"max_epochs": settings.max_epochs}
    grids, n_rows = solver_class.grids(given), problem.unsplit().train.n_rows
    if not (is_open(given) and grids) or n_rows < FEWEST_ROWS:
        return Choice(chosen)

    progress.stage("Choosing settings")
    offers = (
        other.challenge(problem, given, _WORK)
        for other in registry.solver_classes(given)
        if other.takes(problem, given)
    )
    challenge = next(filter(None, offers), None)
    row_work = solver_class.row_work(problem, settings)
    budget = min(_WORK / 4 if challenge else _WORK, _SMALL_TABLE_PASSES / n_rows * row_work)
    budget = max(budget, _FULL_EPOCHS * n_rows * row_work)
    most_rows = min(budget / row_work / _TRIAL_EPOCHS, _MOST_ENTRIES / (problem.width + 1))
    most_rows = int(max(most_rows, 10 * FEWEST_ROWS))
    folds = folds_of(problem, given, n_rows if challenge else max(most_rows, _FEWEST_FOLD_ROWS))
    samples = [compacted(fold, most_rows, given.random(Stream.TRIAL_ROWS)) for fold in folds]

    search = _CoordinateSearch(samples, grids, budget, progress)
    if given.max_epochs == AUTO:
        settings = replace(settings, max_epochs=_MOST_EPOCHS, early_stopping=True)
    settings = search.best(settings)
    result = search.result(settings)
    if challenge and (choice := _if_better(folds, given, challenge, result.loss * (1 + Grid.least_gain))):
        return choice
    chosen |= settings.reported()
    saw_every_row = most_rows >= n_rows and (problem.is_split or not problem.valid)
    if saw_every_row and given.max_epochs == AUTO and (len(folds) > 1 or not problem.valid):
        chosen |= {"max_epochs": result.best_epoch, "early_stopping": False}
    return Choice(chosen)
