"""The one epoch loop: validation, early stopping, checkpoints and progress."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fieldwise.models.model import scorer_from
from fieldwise.models.scorer import Scorer
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.progress import QUIET, Progress
from fieldwise.training.solvers.base import Solver

_WORTHWHILE = 1e-4  # a smaller relative gain does not renew the patience


def has_stalled(losses: list[float], patience: int) -> bool:
    if len(losses) <= patience:
        return False
    before = min(losses[:-patience])
    return min(losses[-patience:]) > before - _WORTHWHILE * abs(before)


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

    @property
    def best(self) -> dict[str, Any]:
        """The record of the epoch to keep."""
        return min(self.history, key=lambda record: record["valid_loss"]) if self.stops_early else self.history[-1]

    def outcome(self) -> dict[str, Any]:
        """Gives what is worth keeping of a run whose parameters are not."""
        return {"history": self.history, "best": self.best}

    @property
    def has_stalled(self) -> bool:
        patience = self.solver.patience
        return self.stops_early and has_stalled([record["valid_loss"] for record in self.history], patience or 0)

    def step(self, progress: Progress = QUIET, first_epoch: int = 1) -> None:
        solver, number = self.solver, first_epoch + len(self.history)
        if self.stops_early and self.keeps_best and self.history and self.best is self.history[-1]:
            self.kept = None  # freed before its successor is made
            self.kept = solver.scorer()
        progress.stage(f"Epoch {number}", solver.problem.train.n_rows)
        record = {"epoch": number, "train_loss": solver.problem.reported(solver.epoch(number, progress))}
        if solver.problem.valid is not None:
            record["valid_loss"] = solver.problem.reported(solver.validate(solver.problem.valid))
        self.history.append(record)
        progress.epoch(record)

    def finish(
        self,
        max_epochs: int,
        progress: Progress,
        checkpoint: Checkpoint,
        stage: str,
        gives_up: Callable[[Run], bool] = lambda run: False,
    ) -> Run:
        if saved := checkpoint.load(stage):
            self.solver.restore(saved["solver"])
            self.history, self.kept = saved["history"], saved["kept"] and scorer_from(saved["kept"])
            progress.note(f"Going on after epoch {len(self.history)}, from {checkpoint.path}.")
            del saved
        while len(self.history) < max_epochs and not self.has_stalled and not gives_up(self):
            self.step(progress)
            checkpoint.save(stage, self._state)
        return self

    def _state(self) -> dict[str, Any]:
        return {"solver": self.solver.state(), "history": self.history, "kept": self.kept and self.kept.state()}

    def scorer(self) -> Scorer:
        if self.best is self.history[-1]:
            self.kept = None
        return self.kept or self.solver.finish()
