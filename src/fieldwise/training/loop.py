"""The one epoch loop: validation, early stopping, checkpoints and progress."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import isnan
from typing import Any

import numpy as np

from fieldwise.errors import warn
from fieldwise.models.model import scorer_from
from fieldwise.models.scorer import Scorer
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.monitor import Monitor
from fieldwise.training.progress import QUIET, Callback, Progress
from fieldwise.training.solvers.base import Solver

_WORTHWHILE = 1e-4  # a smaller relative gain does not renew the patience


def has_stalled(losses: list[float], patience: int, least_gain: float = 0.0) -> bool:
    if len(losses) <= patience:
        return False
    before = min(losses[:-patience])
    return min(losses[-patience:]) > before - max(_WORTHWHILE * abs(before), least_gain)


def as_shown(record: dict[str, Any]) -> dict[str, Any]:
    """Gives an epoch's record as users see it: "valid_loss" is the objective's, and any eval_metric stands beside it.

    Inside a fit, "valid_loss" is the one number that stopping and the search lower, whatever it measures.
    """
    return {name: value for name, value in record.items() if name != "shown"} | record.get("shown", {})


def metrics_in(record: dict[str, Any]) -> dict[str, float]:
    """Gives the eval_metric's value by its name, or nothing if the record has none."""
    return {
        name.removeprefix("valid_"): value for name, value in record.get("shown", {}).items() if name != "valid_loss"
    }


@dataclass
class Run:
    """A solver with its history. `kept` is the best epoch's parameters, once the solver has moved past them."""

    solver: Solver
    stops_early: bool
    keeps_best: bool = True
    history: list[dict[str, Any]] = field(default_factory=list)
    kept: Scorer | None = None

    def __post_init__(self) -> None:
        self.stops_early &= self.solver.problem.valid is not None and self.solver.patience is not None
        metric = self.solver.settings.eval_metric if self.solver.takes_any_metric else None
        self._monitor = None if metric is None else Monitor(self.solver.problem, metric)

    @property
    def patience(self) -> int | None:
        """None for a solver that never stops early."""
        return self.solver.patience and (self.solver.settings.patience or self.solver.patience)

    @property
    def best(self) -> dict[str, Any]:
        """The record of the epoch to keep."""
        return min(self.history, key=lambda record: record["valid_loss"]) if self.stops_early else self.history[-1]

    def outcome(self) -> dict[str, Any]:
        """Gives what is worth keeping of a run whose parameters are not."""
        return {"history": self.history, "best": self.best}

    @property
    def has_stalled(self) -> bool:
        if not self.stops_early:
            return False
        losses = [record["valid_loss"] for record in self.history]
        return has_stalled(losses, self.patience or 0, self.solver.least_gain(losses))

    def step(self, progress: Progress = QUIET, first_epoch: int = 1) -> None:
        solver, number = self.solver, first_epoch + len(self.history)
        if self.stops_early and self.keeps_best and self.history and self.best is self.history[-1]:
            self.kept = None  # freed before its successor is made
            self.kept = solver.scorer()
        progress.stage(f"Epoch {number}", solver.problem.train.n_rows)
        record = {"epoch": number, "train_loss": solver.problem.reported(solver.epoch(number, progress))}
        if solver.problem.valid is not None:
            record["valid_loss"] = solver.problem.reported(solver.validate(solver.problem.valid))
            record |= self._by_metric(record["valid_loss"])
        self.history.append(record)
        progress.epoch(as_shown(record))

    def _by_metric(self, loss: float) -> dict[str, Any]:
        """A metric that is undefined after the first epoch is so for these rows, and is not measured again."""
        if not (self._monitor and self.solver.problem.valid) or (self.history and "shown" not in self.history[0]):
            return {}
        reading = self._monitor(*self.solver.validated(self.solver.problem.valid))
        if isnan(reading.value) and not self.history:
            return {}
        return {"valid_loss": reading.loss, "shown": {"valid_loss": loss, f"valid_{reading.name}": reading.value}}

    def finish(
        self,
        max_epochs: int,
        progress: Progress,
        checkpoint: Checkpoint,
        stage: str,
        gives_up: Callable[[Run], bool] = lambda run: False,
        callbacks: Sequence[Callback] = (),
    ) -> Run:
        if saved := checkpoint.load(stage):
            self.solver.restore(saved["solver"])
            self.history, self.kept = saved["history"], saved["kept"] and scorer_from(saved["kept"])
            progress.note(f"Going on after epoch {len(self.history)}, from {checkpoint.path}.")
            del saved
        while len(self.history) < max_epochs and not self.has_stalled and not gives_up(self):
            self.step(progress)
            answers = [callback(as_shown(self.history[-1])) for callback in callbacks]
            if any(answer is True or answer is np.True_ for answer in answers):
                break
            checkpoint.save(stage, self._state)
        if self._monitor and "valid_loss" in self.history[0] and "shown" not in self.history[0]:
            warn("eval_metric is undefined on the validation rows, as when they have one label, so the loss was used.")
        return self

    def _state(self) -> dict[str, Any]:
        return {"solver": self.solver.state(), "history": self.history, "kept": self.kept and self.kept.state()}

    def scorer(self) -> Scorer:
        if self.best is self.history[-1]:
            self.kept = None
        return self.kept or self.solver.finish()
