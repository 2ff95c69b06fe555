"""What the rest of the library needs to know about a loss."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from fieldwise.objectives.links import INVERSE_LINKS

Task = Literal["classification", "regression", "ranking"]


@dataclass(frozen=True)
class Objective:
    """A loss with its link and its metrics. A subclass's dataclass fields are settings of the same names.

    A *score* is the model's output before the link, and a *prediction* is what comes after it. Losses are those of
    single rows, without their weights.
    """

    name: ClassVar[str]  # in model files; for a regression, also the value of the setting `loss`
    task: ClassVar[Task]
    link: ClassVar[str]
    score_units: ClassVar[str] = "units of the raw score"
    goal: ClassVar[str] = "{target}"  # what the model predicts, in words

    loss_metric: ClassVar[str]  # the name of `reported` among the metrics
    metrics: ClassVar[tuple[str, ...]]  # all that `evaluate` gives
    second_metric: ClassVar[str]  # the one that `compare` shows beside the loss

    standardizes: ClassVar[bool] = False  # whether solvers see the targets with mean 0 and variance 1
    kernel_loss: ClassVar[int]  # its number in kernels/sgd/losses.py
    curvature: ClassVar[float]  # a bound on the loss's second derivative by the score

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def score_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Gives the same losses from scores. A subclass can avoid the link's rounding."""
        return self.losses(INVERSE_LINKS[self.link](scores), targets)

    def gradients(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Gives each loss's derivative by its score. This one holds wherever the link is the loss's canonical one."""
        return INVERSE_LINKS[self.link](scores) - targets

    def tensor_loss(self, scores: Any, targets: Any, weights: Any) -> Any:
        """Gives the weighted sum of the losses in PyTorch, for the deep models."""
        raise NotImplementedError

    def constant_score(self, mean: float) -> float:
        """Gives the score of the best constant prediction, from the mean of the targets that solvers see."""
        raise NotImplementedError

    def reported(self, mean_loss: float, spread: float = 1.0) -> float:
        """Turns a mean loss into the figure that users know, for targets that were divided by `spread`."""
        return float(mean_loss)

    def state(self) -> dict[str, Any]:
        return {"name": self.name} | asdict(self)
