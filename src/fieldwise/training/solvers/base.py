"""What the epoch loop needs of a solver, and the losses that it reports."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features.encoder import Encoder
from fieldwise.features.kinds import Cross
from fieldwise.models.model import Model
from fieldwise.models.scorer import Link, Scorer
from fieldwise.rows import Rows
from fieldwise.training.data.dataset import Dataset
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings

_SUREST = 1e-15


def total_loss(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray, is_regression: bool) -> float:
    """The weighted sum of squared errors, or of log losses."""
    if is_regression:
        return float((weights * (predictions - targets) ** 2).sum())
    chances = np.clip(predictions, _SUREST, 1 - _SUREST)
    return float(-(weights * (targets * np.log(chances) + (1 - targets) * np.log1p(-chances))).sum())


def constant_loss(problem: Problem) -> float:
    """The loss of always predicting the mean: on the validation rows, if there are any."""
    loss = weight = 0.0
    for chunk in (problem.valid or problem.train).chunks():
        loss += total_loss(np.array(problem.mean), chunk.targets, chunk.weights, problem.is_regression)
        weight += chunk.weights.sum(dtype=float)
    return loss / (weight or 1)


class Solver(ABC):
    """Holds parameters and improves them one epoch at a time. With a `start`, it goes on from that model."""

    link = "logistic"  # for classification
    patience: int | None = 2  # epochs without a better validation loss before it stops; None keeps the last
    needs_validation = True  # False holds no rows out, though it still reports on any that are given
    refits = True  # whether held-out rows are worth a second fit on all rows

    def __init__(self, problem: Problem, settings: Settings, start: Model | None = None) -> None:
        self.problem, self.settings = problem, settings

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Refuse settings that it cannot follow, before any data is read."""
        if settings.options:
            raise FieldwiseError(f"{listed(list(settings.options))} does not apply to {settings.model}. Remove it.")

    @classmethod
    def default_crosses(cls, settings: Settings, encoder: Encoder) -> dict[str, Cross]:
        """The crosses to add where the user declared none."""
        return {}

    @classmethod
    @abstractmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        """Values for solver, n_factors, learning_rate, l2, dropout and max_epochs, where these are "auto"."""

    @abstractmethod
    def epoch(self, number: int, progress: Progress) -> float:
        """Learn from every training row. Returns their mean loss. Random draws depend on `number` alone."""

    @abstractmethod
    def scorer(self) -> Scorer:
        """A copy of the parameters as they stand."""

    def finish(self) -> Scorer:
        """The parameters, which need not be a copy: no epoch follows."""
        return self.scorer()

    @abstractmethod
    def optimizer(self) -> dict[str, Any]:
        """What a later solver needs, beside the scorer, to start from here."""

    def extras(self) -> dict[str, Any]:
        """What else the model should keep."""
        return {}

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Arrays and plain values from which `restore` goes on with the same bits."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None: ...

    def score(self, rows: Rows) -> np.ndarray:
        """The current scores, of shape (draws, rows)."""
        return self.scorer().score(rows, self.settings.n_threads)

    def predict(self, rows: Rows) -> np.ndarray:
        """Current predictions of the targets as the solver sees them."""
        return Link("identity" if self.problem.is_regression else self.link).predict(self.score(rows))

    def validate(self, valid: Dataset) -> float:
        """The mean loss on held-out rows. Called once after each epoch."""
        loss = weight = 0.0
        for chunk in valid.chunks():
            loss += total_loss(self.predict(chunk.rows), chunk.targets, chunk.weights, self.problem.is_regression)
            weight += chunk.weights.sum(dtype=float)
        return loss / (weight or 1)

    def shown(self, loss: float) -> float:
        return self.problem.shown(loss)
