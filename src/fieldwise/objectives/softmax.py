"""Several classes:  loss = −log p_y,  p_c = exp(score_c) / Σ exp(score).

A target is the number of its class. Scores and predictions have the shape (rows, classes).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.objectives.base import Objective, Observed
from fieldwise.objectives.links import INVERSE_LINKS
from fieldwise.objectives.log_loss import RAREST, SUREST

_SCALING_ROUNDS = 30  # Each closes about half of the gap that is left, or more.


@dataclass(frozen=True)
class Softmax(Objective):
    name, task, link = "softmax", "classification", "softmax"
    score_units, goal = "logits", "which of {n_classes} classes {target} is"
    loss_metric, second_metric = "logloss", "accuracy"
    metrics = ("logloss", "accuracy", "macro_f1", "top_k_accuracy")
    kernel_loss, curvature = -1, 0.5  # It has a kernel of its own.

    n_classes: int = 3

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        predictions = np.broadcast_to(predictions, (len(targets), self.n_classes))
        return -np.log(np.maximum(predictions[np.arange(len(targets)), targets.astype(np.intp)], SUREST))

    def gradients(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return INVERSE_LINKS[self.link](scores) - (targets[:, None] == np.arange(self.n_classes))

    def curvatures(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        chances = INVERSE_LINKS[self.link](scores)
        return chances * (1 - chances)

    def tensor_loss(self, scores: Any, targets: Any, weights: Any, groups: Any = None) -> Any:
        from torch.nn.functional import cross_entropy

        return (weights * cross_entropy(scores, targets.long(), reduction="none")).sum()

    def score_of_mean(self, mean: np.ndarray) -> np.ndarray:
        """Here the `mean` is each class's share."""
        scores = np.log(np.maximum(mean, RAREST))
        return scores - scores.mean()

    def constant_score(self, mean: np.ndarray, sample: Observed) -> np.ndarray:
        if sample.base_scores is None:
            return self.score_of_mean(mean)
        return self._shift_to(mean, sample.base_scores, sample.weights)

    def best_shift(self, scores: np.ndarray, observed: Observed) -> np.ndarray:
        totals = np.bincount(observed.targets.astype(np.intp), observed.weights, self.n_classes)
        return self._shift_to(totals / totals.sum(), scores, observed.weights)

    def _shift_to(self, shares: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Finds by iterative scaling the shift with which each class's mean probability is its share."""
        shift = np.zeros(self.n_classes)
        for _ in range(_SCALING_ROUNDS):
            predicted = np.average(INVERSE_LINKS[self.link](scores + shift), 0, weights)
            shift += self.score_of_mean(shares) - self.score_of_mean(predicted)
        return shift
