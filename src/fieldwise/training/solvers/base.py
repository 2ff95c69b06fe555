"""What the epoch loop needs of a solver, and what the search needs of its class."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.encoder import Encoder
from fieldwise.features.kinds import Cross
from fieldwise.models.model import Model
from fieldwise.models.scorer import Scorer
from fieldwise.objectives import Objective
from fieldwise.objectives.base import Observed
from fieldwise.objectives.links import Link
from fieldwise.rows import Rows
from fieldwise.training.data.dataset import Dataset, Examples
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings, names_in
from fieldwise.training.settings.groups import RegressionSettings, SolverSetting, SupervisedSettings


class Diverged(FieldwiseError):
    @classmethod
    def at(cls, learning_rate: float) -> Diverged:
        return cls(
            f"Training diverged at learning_rate={learning_rate:g}. Lower it (--learning-rate), "
            "or scale down any large numbers that are used as they are."
        )


def predicted(link: str, scores: np.ndarray, base_scores: np.ndarray | None) -> np.ndarray:
    """Takes a solver's scores, as `Link` takes them, to predictions of the targets as the solver sees them."""
    return Link(link).predict(scores if base_scores is None else scores + base_scores.T)


def predict_constant(objective: Objective, constant: Any, examples: Examples) -> np.ndarray:
    scores = np.broadcast_to(np.reshape(constant, (-1, 1)), (objective.n_outputs, len(examples)))
    return predicted(objective.link, scores, examples.base_scores)


def summed_loss(data: Dataset, objective: Objective, predict: Callable[[Examples], np.ndarray]) -> np.ndarray:
    """Gives the rows' total loss and their total weight, which can be added across workers."""
    sums = np.zeros(2)
    for chunk in data.chunks():
        losses, weights = objective.weighted_losses(predict(chunk), chunk.observed)
        sums += (weights * losses).sum(), weights.sum(dtype=float)
    return sums


def predictions_for(data: Dataset, predict: Callable[[Examples], np.ndarray]) -> tuple[np.ndarray, Observed]:
    predictions, observed = zip(*((predict(chunk), chunk.observed) for chunk in data.chunks()), strict=True)
    return np.concatenate(predictions), Observed.joined(list(observed))


def mean_loss(*sums: np.ndarray) -> float:
    loss, weight = sum(sums, np.zeros(2))
    return float(loss / (weight or 1))


def constant_loss(problem: Problem) -> float:
    """Gives the loss of the best constant score: on the validation rows, if there are any."""
    predict = partial(predict_constant, problem.objective, problem.constant)
    return mean_loss(summed_loss(problem.valid or problem.train, problem.objective, predict))


@dataclass(frozen=True)
class Grid:
    values: tuple[float, ...]  # rising
    least_gain: float = 2e-4  # the relative fall in loss for which the search moves; less is noise


@dataclass(frozen=True)
class Challenge:
    """Another solver's settings, and how to judge them by a short trial."""

    values: dict[str, Any]
    trial_epochs: int
    forecast: Callable[[list[float]], float]  # from the trial's validation losses to that of the whole fit


class Solver(ABC):
    """Holds parameters and improves them one epoch at a time. With a `start`, it goes on from that model."""

    patience: int | None = 2  # epochs without a better validation loss before it stops; None keeps the last
    needs_validation = True  # False holds no rows out, though it still reports on any that are given
    has_quick_trials = True  # False where epochs are so dear that only a few settings are compared, in the fit itself
    parallelism: ClassVar[Literal["merging", "all-reduce"] | None] = None  # how it runs on several workers
    takes_any_metric = True  # False where `validate` itself measures the eval_metric

    def __init__(self, problem: Problem, settings: Resolved, start: Model | None = None) -> None:
        self.problem, self.settings = problem, settings

    @property
    def link(self) -> str:
        return self.problem.objective.link

    @classmethod
    def title(cls, settings: Settings) -> str:
        """Says what messages call it."""
        return settings.model

    @classmethod
    def applicable(cls, settings: Settings) -> set[str]:
        """Names the settings that it honours. Any other is refused."""
        return {"model", "task", "positive"} | names_in(SupervisedSettings, SolverSetting, RegressionSettings)

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Refuses settings that it cannot follow, before any data is read."""
        applicable = cls.applicable(settings)
        if unfit := [name for name in settings.given() if name not in applicable]:
            raise FieldwiseError(f"{', '.join(unfit)} does not apply to {cls.title(settings)}. Remove it.")

    @classmethod
    def lacks(cls, settings: Settings, objective: Objective, has_base_scores: bool, has_vectorless: bool) -> str | None:
        """Names what it cannot fit: the loss, an offset, or columns for training alone. None if it can."""
        return None

    @classmethod
    def takes(cls, problem: Problem, settings: Settings) -> bool:
        return not cls.lacks(settings, problem.objective, problem.has_base_scores, bool(problem.encoder.training_only))

    @classmethod
    def check_objective(
        cls, settings: Settings, objective: Objective, has_base_scores: bool = False, has_vectorless: bool = False
    ) -> None:
        if what := cls.lacks(settings, objective, has_base_scores, has_vectorless):
            solver = "ftrl solver, which l1 needs," if settings.solver == AUTO else f"{settings.solver} solver"
            raise FieldwiseError(f"The {solver} cannot fit {what}. Use the default solver, adagrad, without l1.")

    @classmethod
    def suited_to(cls, problem: Problem) -> type[Solver]:
        """Gives the class that fits this problem, where another takes over some objectives."""
        return cls

    @classmethod
    def default_crosses(cls, settings: Settings, encoder: Encoder) -> dict[str, Cross]:
        """The crosses to add where the user declared none."""
        return {}

    @classmethod
    @abstractmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        """Gives a value for each setting that it uses and that may be "auto"."""

    @classmethod
    def grids(cls, given: Settings) -> dict[str, Grid]:
        """Gives the values to search for each setting that was left open."""
        return {}

    @classmethod
    def row_work(cls, problem: Problem, settings: Resolved) -> float:
        """Gives what one row costs in an epoch, in about nanoseconds. A solver that has quick trials needs it."""
        raise NotImplementedError

    @classmethod
    def challenges(cls, folds: list[Problem], given: Settings, rival: Resolved, work: float) -> list[Challenge]:
        """Offers to race the `rival` on the `folds`, if `given` allows it and `work` pays for a fit on all rows.

        The offers are raced in turn, until one wins.
        """
        return []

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

    def least_gain(self, losses: list[float]) -> float:
        """Gives the fall in validation loss, after `losses`, that is worth `patience` more epochs, if not any is."""
        return 0.0

    def score(self, rows: Rows) -> np.ndarray:
        """The current scores, of shape (draws, rows), or for several classes (classes, rows)."""
        return self.scorer().score(rows, self.settings.n_threads)

    def predict(self, examples: Examples) -> np.ndarray:
        """Current predictions of the targets as the solver sees them."""
        return predicted(self.link, self.score(examples.rows), examples.base_scores)

    def validate(self, valid: Dataset) -> float:
        """The mean loss on held-out rows. Called once after each epoch."""
        return mean_loss(summed_loss(valid, self.problem.objective, self.predict))

    def validated(self, valid: Dataset) -> tuple[np.ndarray, Observed]:
        """The predictions that `validate` has just measured, and their rows' outcomes."""
        return predictions_for(valid, self.predict)
