"""Choose the settings that the user left open, from the training rows alone.

One setting at a time walks along its ladder for as long as the validation loss falls. The budget counts work and
not seconds, so the choices are the same on any number of threads. Where Gibbs sampling is affordable, it
then races the winner.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.kernels.memory import padded
from fieldwise.training import registry
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.splits import FEWEST_ROWS
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, GRADIENT_SOLVERS, Settings
from fieldwise.training.solvers.base import constant_loss
from fieldwise.training.tuning.trials import Result, compacted, folds_of, trial

_STRENGTHS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
_LADDERS: dict[str, tuple[Any, ...]] = {
    "l2": _STRENGTHS,
    "learning_rate": (0.0001, 0.0003, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6),
    "dropout": (0.0, 0.1, 0.25, 0.5),
    "n_factors": (4, 16, 64),
    "linear_l2": _STRENGTHS,
}
_WORTHWHILE = {"n_factors": 2e-3}  # the relative gain that a move must bring
_LEAST_GAIN = 2e-4
_WORK = 16e9  # about 8 s on one core
_FULL_EPOCHS = 4  # what a large table's search may cost
_TRIAL_EPOCHS = 50  # the budget is to pay for at least this many epochs of trials
_MOST_EPOCHS = 50
_MOST_ENTRIES = 20_000_000  # in the rows of a trial
_FEWEST_SWEEPS, _MOST_SWEEPS = 100, 300


def is_open(settings: Settings) -> bool:
    """Whether anything is searched for."""
    has_rank = settings.n_factors != AUTO
    return not has_rank or AUTO in (settings.learning_rate, settings.l2)


def _row_work(problem: Problem, settings: Settings) -> float:
    n_vectors = len(problem.encoder.field_names) if settings.model == "ffm" else 1
    return 100 + problem.train.n_entries / problem.train.n_rows * (n_vectors * padded(settings.n_factors) + 16)


class _Search:
    def __init__(self, folds: list[Problem], budget: float, progress: Progress) -> None:
        self.folds, self.budget, self.progress = folds, budget, progress
        self.n_rows = sum(fold.train.n_rows for fold in folds)
        self._results: dict[tuple[Any, ...], Result] = {}

    def result(self, settings: Settings, to_beat: float = np.inf) -> Result:
        key = (settings.model, *(getattr(settings, name) for name in _LADDERS if settings.n_factors or name != "l2"))
        if key not in self._results:
            epoch_work = self.n_rows * _row_work(self.folds[0], settings)
            if self._results and to_beat < np.inf and self.budget < 3 * epoch_work:
                return Result([np.inf])
            self._results[key] = trial(self.folds, settings, to_beat)
            self.budget -= len(self._results[key].losses) * epoch_work
            self.progress.advance(len(self._results[key].losses) * self.n_rows)
        return self._results[key]

    def walk(self, settings: Settings, name: str) -> Settings:
        """Up the ladder; if the first step up is no gain, down."""
        start = getattr(settings, name)
        for rungs in [v for v in _LADDERS[name] if v > start], [v for v in _LADDERS[name][::-1] if v < start]:
            for value in rungs:
                if name == "n_factors" and settings.model == "ffm" and value > 16:
                    break
                to_beat = self.result(settings).loss * (1 - _WORTHWHILE.get(name, _LEAST_GAIN))
                if not self.result(moved := replace(settings, **{name: value}), to_beat).loss < to_beat:
                    break
                settings = moved
            if getattr(settings, name) != start:
                break
        return settings

    def best(self, settings: Settings, names: list[str]) -> Settings:
        is_linear = settings.n_factors == 0
        if is_linear:
            names = [name for name in names if name in ("learning_rate", "linear_l2")]
        elif "linear_l2" in names:  # The linear model finds this one cheaply.
            linear = replace(settings, model="fm", n_factors=0, dropout=0.0, learning_rate=2 * settings.learning_rate)
            settings = replace(settings, linear_l2=self.walk(linear, "linear_l2").linear_l2)
        before = None
        while settings is not before:
            before = settings
            for name in names:
                settings = self.walk(settings, name)
        return replace(settings, l2=settings.linear_l2) if is_linear and "linear_l2" in names else settings


def _gibbs_settings(problem: Problem, given: Settings) -> Settings | None:
    """Where nothing that was given rules Gibbs sampling out, and enough sweeps of it are affordable."""
    gradient_only = ("solver", "learning_rate", "l2", "linear_l2", "dropout", "max_epochs")
    if given.model != "fm" or given.l1 or given.workers or any(getattr(given, name) != AUTO for name in gradient_only):
        return None
    train = problem.unsplit().train
    # The entries of a block count once in a sweep, and so are left out.
    work = 4.5 * (sum(piece.n_entries + piece.n_rows for piece in train.pieces) + 25 * problem.n_features)
    n_factors = given.n_factors if given.n_factors != AUTO else 32 if _WORK / work >= 32 * _MOST_SWEEPS / 2 else 16
    n_sweeps = _WORK / work / padded(n_factors)
    if not n_factors or n_sweeps < _FEWEST_SWEEPS / 3 or train.n_rows >= 1_000_000:
        return None
    n_sweeps = int(np.clip(round(n_sweeps, -1), _FEWEST_SWEEPS, _MOST_SWEEPS))
    return replace(given, solver="gibbs", n_factors=n_factors, dropout=0.0, max_epochs=n_sweeps, early_stopping=False)


def _gibbs_if_better(folds: list[Problem], gibbs: Settings, to_beat: float) -> dict[str, Any] | None:
    """Runs a quarter of the sweeps. The loss falls as 1 / sweeps, which tells where the rest will take it."""
    try:
        losses = trial(folds, replace(gibbs, max_epochs=gibbs.max_epochs // 4)).losses
    except FieldwiseError:  # It cannot take these rows.
        return None
    if losses[-2] - 0.75 * (losses[len(losses) // 2 - 1] - losses[-2]) > to_beat:
        return None
    held_out = {
        "loss": losses[-1],
        "baseline_loss": float(np.mean([fold.shown(constant_loss(fold)) for fold in folds])),
        "n_valid_rows": sum(fold.valid.n_rows for fold in folds if fold.valid),
    }
    return {name: getattr(gibbs, name) for name in ("solver", "n_factors", "dropout", "max_epochs")} | {
        "held_out": held_out
    }


def choose(problem: Problem, given: Settings, progress: Progress) -> dict[str, Any]:
    """A value for each setting that is "auto"."""
    defaults = registry.solver_class(given).defaults(problem, given)
    chosen = {name: value for name, value in defaults.items() if getattr(given, name) == AUTO}
    settings, n_rows = replace(given, **chosen), problem.unsplit().train.n_rows
    if not is_open(given) or settings.solver not in GRADIENT_SOLVERS or n_rows < FEWEST_ROWS:
        return chosen

    progress.stage("Choosing settings")
    gibbs, row_work = _gibbs_settings(problem, given), _row_work(problem, settings)
    budget = max(_FULL_EPOCHS * n_rows * row_work, min(_WORK / (4 if gibbs else 1), 4e12 / n_rows * row_work))
    width = problem.train.n_entries / problem.train.n_rows + 1
    most_rows = int(max(min(budget / row_work / _TRIAL_EPOCHS, _MOST_ENTRIES / width), 10 * FEWEST_ROWS))
    folds = folds_of(problem, given, n_rows if gibbs else max(most_rows, 30_000))
    search = _Search([compacted(fold, most_rows, given.random(7)) for fold in folds], budget, progress)
    if given.max_epochs == AUTO:
        settings = replace(settings, max_epochs=_MOST_EPOCHS, early_stopping=True)
    names = [name for name in _LADDERS if name in chosen and (name != "linear_l2" or given.l2 == AUTO)]
    settings = search.best(settings, names)
    result = search.result(settings)
    if gibbs and (choice := _gibbs_if_better(folds, gibbs, result.loss * (1 + _LEAST_GAIN))):
        return choice
    chosen |= {name: getattr(settings, name) for name in names}
    saw_every_row = most_rows >= n_rows and (problem.is_split or not problem.valid)
    if saw_every_row and given.max_epochs == AUTO and (len(folds) > 1 or not problem.valid):
        chosen |= {"max_epochs": result.best_epoch, "early_stopping": False}
    return chosen
