"""What the rest of the library needs to know about a loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from fieldwise.objectives.links import INVERSE_LINKS, Link

Task = Literal["classification", "regression", "ranking"]
_FARTHEST_SHIFT = 50.0  # in log odds or logarithms: no rate is that far from another


class Observed(NamedTuple):
    """What rows have beside their features. An array for several classes has the shape (rows, classes)."""

    targets: np.ndarray
    weights: np.ndarray
    base_scores: np.ndarray | None = None  # added to the model's: the offset, and the logarithm of the exposure
    groups: np.ndarray | None = None  # each row's query, as a key

    def take(self, rows: Any) -> Observed:
        return Observed(*(None if array is None else array[rows] for array in self))  # type: ignore[arg-type]

    @staticmethod
    def joined(parts: list[Observed]) -> Observed:
        arrays = (None if same[0] is None else np.concatenate(same) for same in zip(*parts, strict=True))
        return Observed(*arrays)  # type: ignore[arg-type]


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

    standardizes: ClassVar[bool] = False  # whether solvers see the targets, less any offset, with mean 0 and variance 1
    needs_groups: ClassVar[bool] = False  # whether a row's loss depends on the other rows of its query
    # The rows on which the bias is fitted once more after training: "training", "held-out" or None.
    refits_bias_on: ClassVar[str | None] = None
    kernel_loss: ClassVar[int]  # its number in kernels/sgd/losses.py
    curvature: ClassVar[float]  # a bound on the loss's second derivative by the score, or else its typical value

    @property
    def n_outputs(self) -> int:
        """The number of scores that a row has."""
        return 1

    @property
    def kernel_parameter(self) -> float:
        return 0.0

    def unfit_targets(self, targets: np.ndarray) -> tuple[np.ndarray, str]:
        """Marks the targets that the loss cannot take, and says of one what is wrong and what to do."""
        return np.zeros(len(targets), bool), ""

    def center_and_spread(self, mean: float, variance: float) -> tuple[float, float]:
        """Solvers see (target − center) / spread, so that one range of rates and penalties suits any units."""
        return (mean, variance**0.5 or 1.0) if self.standardizes else (0.0, 1.0)

    def scaled_link(self, name: str, center: float, spread: float) -> Link:
        """Makes the link that takes a solver's scores back to the targets' own units."""
        return Link(name, center, spread)

    def exposure_weights(self, exposures: np.ndarray) -> np.ndarray:
        """Gives what training multiplies the weights of rows with these exposures by. Only a log link has any."""
        raise NotImplementedError

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def weighted_losses(self, predictions: np.ndarray, observed: Observed) -> tuple[np.ndarray, np.ndarray]:
        """Gives the rows' losses, and the weights with which they make the mean loss."""
        return self.losses(predictions, observed.targets), observed.weights

    def score_losses(self, scores: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """Gives the same losses from scores. A subclass can avoid the link's rounding."""
        return self.losses(INVERSE_LINKS[self.link](scores), targets)

    def gradients(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Gives each loss's derivative by its score. This one holds wherever the link is the loss's canonical one."""
        return INVERSE_LINKS[self.link](scores) - targets

    def curvatures(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Gives each loss's second derivative by its score, or a positive stand-in where that is zero."""
        return np.full(scores.shape, self.curvature)

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gives the gradients and the curvatures, also of a loss that needs the rows' queries."""
        return self.gradients(scores, targets), self.curvatures(scores, targets)

    def tensor_loss(self, scores: Any, targets: Any, weights: Any, groups: Any = None) -> Any:
        """Gives the weighted sum of the losses in PyTorch, for the deep models."""
        raise NotImplementedError

    def score_of_mean(self, mean: Any) -> Any:
        """Gives the score whose prediction is `mean`."""
        raise NotImplementedError

    def constant_score(self, mean: Any, sample: Observed) -> Any:
        """Gives the best constant score, from the targets' mean and a sample of the rows, as solvers see them."""
        if (base := sample.base_scores) is None:
            return self.score_of_mean(mean)
        inverse = INVERSE_LINKS[self.link]
        return _root(lambda shift: np.average(inverse(base + shift), weights=sample.weights) - mean, -base.mean())

    def best_shift(self, scores: np.ndarray, observed: Observed) -> Any:
        """Gives the constant that lowers the loss most when it is added to all of `scores`."""
        return _root(lambda shift: observed.weights @ self.gradients(scores + shift, observed.targets), 0.0)

    def reported(self, mean_loss: float, spread: float = 1.0) -> float:
        """Turns a mean loss into the figure that users know, for targets that were divided by `spread`."""
        return float(mean_loss)

    def state(self) -> dict[str, Any]:
        return {"name": self.name} | asdict(self)


def _root(rising: Callable[[float], Any], near: float) -> float:
    """Finds where a rising function is zero. Where it never is, as when no row is positive, it gives `near`."""
    from scipy.optimize import brentq  # slow to load

    low, high = float(near) - _FARTHEST_SHIFT, float(near) + _FARTHEST_SHIFT
    return float(brentq(rising, low, high, xtol=1e-6) if rising(low) < 0 < rising(high) else near)
