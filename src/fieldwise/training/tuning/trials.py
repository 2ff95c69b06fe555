"""Short fits on the folds, to compare settings, and the account of the work that they take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fieldwise.kernels.team import run_each
from fieldwise.training import registry
from fieldwise.training.data.dataset import Examples
from fieldwise.training.data.problem import Problem
from fieldwise.training.loop import Run, has_stalled
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Resolved
from fieldwise.training.solvers.base import Diverged, Solver
from fieldwise.training.tuning.variants import Variant

WORK_PER_EPOCH = 4e5  # what Python adds to each epoch of each fold
_FEWEST_EPOCHS = 2  # that any trial takes
_OPTIMISM = 1.5  # A loss that falls as 1 / epochs has as much left to gain as it gained since halfway.
# Epochs of fewer rows than this differ more by their last few steps than by what they learn.
_ROWS_OF_A_STEADY_EPOCH = 100_000
_NOISE, _PATIENCE_WITH_NOISE = 3e-3, 5  # the relative size of those differences, and the epochs that outlast them
_SWEEPS_TO_SETTLE = 8  # before which the loss of a solver that has no patience says little
_WORK_FOR_A_THREAD = 10 * WORK_PER_EPOCH  # In shorter epochs, threads mostly wait for Python's lock.
_MOST_PARALLEL_BYTES = 2**30  # of the parameters of trials that run at once


@dataclass(frozen=True)
class Result:
    losses: list[float]  # by epoch, as means over the folds
    best_epoch: int = 1
    records: list[dict[str, Any]] = field(default_factory=list)  # each fold's, at the best epoch

    @property
    def by_fold(self) -> list[float]:
        return [record["valid_loss"] for record in self.records]

    @property
    def loss(self) -> float:
        return self.losses[self.best_epoch - 1]


@dataclass(frozen=True)
class Tried:
    variant: Variant
    settings: Resolved
    result: Result

    @property
    def loss(self) -> float:
        return self.result.loss

    def gains(self, other: Tried, share: float) -> bool:
        """Says whether its loss is lower than the other's by more than that share."""
        return self.loss < lowered(other.loss, share)


def lowered(loss: float, share: float) -> float:
    """Gives the loss less a share of its size, whatever its sign."""
    return loss - share * abs(loss) if np.isfinite(loss) else loss


def _is_gathering_pace(losses: Sequence[float]) -> bool:
    """Says whether the latest doubling of a run's length gained more than the one before."""
    first, middle, last = (min(losses[: len(losses) // part]) for part in (4, 2, 1))
    return middle - last > first - middle


def is_hopeless(losses: Sequence[float], patience: int | None, to_beat: float) -> bool:
    """Says whether a run will stay above `to_beat`, even if it goes on better than it has."""
    if len(losses) <= (patience or _SWEEPS_TO_SETTLE):
        return False
    # A chain's vectors start small, at a saddle of the loss. Until they have left it, its gains foretell nothing.
    if patience is None and _is_gathering_pace(losses):
        return False
    now, halfway = min(losses), min(losses[: len(losses) // 2])
    return now - _OPTIMISM * (halfway - now) > to_beat


def _is_over(losses: list[float], patience: int, waits_out_noise: bool) -> bool:
    """Says whether the loss has stopped falling, and is not just a little above one lucky epoch's."""
    if not has_stalled(losses, patience):
        return False
    is_rising = min(losses[-patience:]) > lowered(min(losses), -_NOISE)
    return not waits_out_noise or is_rising or has_stalled(losses, _PATIENCE_WITH_NOISE)


def trial(folds: list[Problem], settings: Resolved, to_beat: float = np.inf) -> Result:
    """Gives the folds' mean loss at the best epoch, or with early stopping off at the last, unless it is hopeless."""
    runs = [Run(registry.solver(fold, settings), stops_early=False) for fold in folds]
    losses: list[float] = []
    patience, is_noisy = runs[0].patience, folds[0].train.n_rows < _ROWS_OF_A_STEADY_EPOCH
    is_patience_open = "patience" not in settings.given()
    while len(losses) < settings.max_epochs and not is_hopeless(losses, patience, to_beat):
        try:
            for run in runs:
                run.step()
        except Diverged:
            return Result([np.inf] * (len(losses) + 1))
        losses.append(float(np.mean([run.history[-1]["valid_loss"] for run in runs])))
        if settings.early_stopping and patience and _is_over(losses, patience, is_noisy and is_patience_open):
            break
    if settings.early_stopping and is_noisy:  # A lucky epoch would not recur in the fit.
        losses = np.convolve(np.pad(losses, 1, "edge"), np.full(3, 1 / 3), "valid").tolist()
    best = int(np.argmin(losses)) if settings.early_stopping else len(losses) - 1
    return Result(losses, best + 1, [run.history[best] for run in runs])


def full_scores(solver: Solver, examples: Examples) -> np.ndarray:
    """Gives the scores as an objective takes them: with any base scores, and any classes on the last axis."""
    scores = solver.score(examples.rows)
    scores = scores.T if solver.problem.objective.n_outputs > 1 else scores[0]
    return scores if examples.base_scores is None else scores + examples.base_scores


def derivatives_of(solver: Solver, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Gives the weighted gradients and curvatures of the loss at the solver's scores, each as (outputs, rows)."""
    scores = full_scores(solver, examples)
    gradients, curvatures = solver.problem.objective.derivatives(scores, examples.targets, examples.groups)
    return np.atleast_2d(gradients.T) * examples.weights, np.atleast_2d(curvatures.T) * examples.weights


def _as_run(settings: Resolved) -> Resolved:
    """Without factors every model is the linear one, which the FM's solver fits fastest and no l2 affects."""
    if settings.n_factors:
        return settings
    return replace(settings, model="fm", l2=settings.linear_l2, dropout=0.0)


class Trials:
    """Runs trials side by side, and never one twice. Which ones run does not depend on the number of threads."""

    def __init__(self, budget: float, n_threads: int, progress: Progress) -> None:
        self.budget, self.n_threads, self.progress = budget, n_threads, progress
        self.spent = 0.0
        self._results: WeakKeyDictionary[Variant, dict[tuple[Any, ...], Result]] = WeakKeyDictionary()

    @property
    def share_spent(self) -> float:
        return self.spent / self.budget

    def epoch_work(self, variant: Variant, settings: Resolved) -> float:
        settings = _as_run(settings)
        row_work = registry.solver_class(settings).row_work(variant.compact[0], settings)
        return variant.n_rows * row_work + len(variant.folds) * WORK_PER_EPOCH

    def run(
        self,
        variant: Variant,
        candidates: Sequence[Resolved],
        to_beat: float = np.inf,
        work: float = np.inf,
        n_epochs: int = 0,
    ) -> list[Tried]:
        """Tries the candidates, less any that `work` is unlikely to pay for after those before them.

        `n_epochs` is the length of a trial like them. Some will be cut short, so they are expected to take less.
        """
        results = self._results.setdefault(variant, {})
        keys = [tuple(_as_run(settings).reported().values()) for settings in candidates]
        new: dict[tuple[Any, ...], Resolved] = {}
        for key, settings in zip(keys, candidates, strict=True):
            expected = min(_FEWEST_EPOCHS + n_epochs / 2, settings.max_epochs) * self.epoch_work(variant, settings)
            if key not in results and key not in new and expected <= work:
                new[key], work = settings, work - expected
        n_at_once = self._n_at_once(variant, list(new.values()))

        def one(settings: Resolved) -> Result:
            return trial(variant.compact, replace(_as_run(settings), n_jobs=self.n_threads // n_at_once), to_beat)

        for key, result in zip(new, run_each(one, new.values(), n_at_once), strict=True):
            results[key] = result
            self.charge(variant, new[key], len(result.losses))
        return [Tried(variant, one, results[key]) for key, one in zip(keys, candidates, strict=True) if key in results]

    def one(self, variant: Variant, settings: Resolved, to_beat: float = np.inf) -> Tried:
        return self.run(variant, [settings], to_beat)[0]

    def _n_at_once(self, variant: Variant, candidates: list[Resolved]) -> int:
        if not candidates or self.epoch_work(variant, candidates[0]) < len(variant.folds) * _WORK_FOR_A_THREAD:
            return 1
        n_vectors = len(variant.encoder.field_names) if candidates[0].model == "ffm" else 1
        n_floats = n_vectors * max(settings.n_factors for settings in candidates) + 8
        n_bytes = 8 * n_floats * sum(fold.n_features for fold in variant.compact)
        return int(np.clip(_MOST_PARALLEL_BYTES // max(n_bytes, 1), 1, min(len(candidates), self.n_threads)))

    def charge(self, variant: Variant, settings: Resolved, n_epochs: int) -> None:
        self.spent += n_epochs * self.epoch_work(variant, settings)
        self.progress.advance(n_epochs * variant.n_rows)

    def solver_after(self, tried: Tried, fold: int = 0) -> Solver:
        """Repeats a trial on one of its compact folds, up to the best epoch."""
        solver = registry.solver(tried.variant.compact[fold], _as_run(tried.settings))
        for number in range(1, tried.result.best_epoch + 1):
            solver.epoch(number, Progress())
        self.spent += (
            tried.result.best_epoch * self.epoch_work(tried.variant, tried.settings) / len(tried.variant.folds)
        )
        return solver
