"""The scale on which solvers see targets and weights, and the sums from which it is found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features.target import Target, as_label

ClassWeight = Mapping[Any, float] | str | None


@dataclass(frozen=True)
class Scaling:
    """Solvers see a regression's targets standardised, and weights that average 1 for each row or trial."""

    center: float = 0.0
    spread: float = 1.0
    class_weights: tuple[float, float] = (1.0, 1.0)
    mean_weight: float = 1.0

    def __call__(self, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        negative, positive = self.class_weights
        if negative != positive:
            both = negative * (1 - targets) + positive * targets
            targets, weights = positive * targets / np.where(both > 0, both, 1), weights * both
        return (targets - self.center) / self.spread, weights / self.mean_weight


@dataclass
class Totals:
    """Sums over rows, which can be added across parts of a table."""

    n_rows: int = 0
    n_trials: float = 0.0
    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0  # around the mean

    @classmethod
    def of(cls, targets: np.ndarray, weights: np.ndarray, n_trials: float) -> Totals:
        mean = (weights * targets).sum() / (weights.sum() or 1)
        squares = (weights * (targets - mean) ** 2).sum()
        return cls(len(targets), n_trials, float(weights.sum()), float(mean), float(squares))

    def __add__(self, other: Totals) -> Totals:
        """Adds the means and the squares around them as Chan, Golub and LeVeque do."""
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / (weight or 1)
        mean = self.mean + gap * share
        squares = self.squares + other.squares + gap**2 * self.weight * share
        return Totals(self.n_rows + other.n_rows, self.n_trials + other.n_trials, weight, mean, squares)

    def _class_weights(self, target: Target, class_weight: ClassWeight) -> tuple[float, float]:
        if class_weight == "balanced" and 0 < self.mean < 1:
            return 0.5 / (1 - self.mean), 0.5 / self.mean
        if not isinstance(class_weight, Mapping):
            return 1.0, 1.0
        given = {as_label(key): value for key, value in class_weight.items()}
        labels = list(map(as_label, target.labels))
        if unknown := [label for label in given if label not in labels]:
            raise FieldwiseError(f"class_weight names {listed(unknown)}, but the labels are {listed(labels)}.")
        negative, positive = (float(given.get(label, 1)) for label in labels)
        return negative, positive

    def scaling(self, target: Target, class_weight: ClassWeight = None) -> Scaling:
        if not self.weight > 0:
            raise FieldwiseError("Every row has a weight of zero, so there is nothing to learn. Check the weights.")
        if target.objective.standardizes:
            spread = (self.squares / self.weight) ** 0.5 or 1.0
            return Scaling(self.mean, spread, mean_weight=self.weight / self.n_trials)
        negative, positive = self._class_weights(target, class_weight)
        mean_class_weight = negative * (1 - self.mean) + positive * self.mean
        if not mean_class_weight > 0:
            raise FieldwiseError("class_weight gives every row a weight of zero. Raise it.")
        mean_weight = (mean_class_weight if negative != positive else 1) * self.weight / self.n_trials
        return Scaling(class_weights=(negative, positive), mean_weight=mean_weight)
