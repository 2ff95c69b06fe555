"""The scale on which solvers see targets and weights, and the sums from which it is found."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features.target import Target, as_label
from fieldwise.objectives.base import Observed

ClassWeight = Mapping[Any, float] | str | None
_SAMPLE_ROWS = 2**15  # Their quantiles and means are good to about 0.5%.
_ROWS_AT_AN_END, _SHARE_AT_AN_END = 5, 0.005  # So many rows with the very same extreme target are no coincidence.


@dataclass(frozen=True)
class Scaling:
    """Solvers see targets on their objective's scale, and weights that average 1 for each row or trial."""

    center: float = 0.0
    spread: float = 1.0
    class_weights: tuple[float, ...] = (1.0, 1.0)
    mean_weight: float = 1.0

    def __call__(self, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(self.class_weights) > 2:
            weights = weights * np.take(self.class_weights, targets.astype(np.intp))
        elif len(set(self.class_weights)) > 1:  # A row may be partly of each label.
            negative, positive = self.class_weights
            both = negative * (1 - targets) + positive * targets
            targets, weights = positive * targets / np.where(both > 0, both, 1), weights * both
        return (targets - self.center) / self.spread, weights / self.mean_weight


class Extreme(NamedTuple):
    value: float
    n_rows: int  # that have it

    @classmethod
    def of(cls, targets: np.ndarray, value: float) -> Extreme:
        return cls(float(value), int((targets == value).sum()))

    def joined(self, other: Extreme, pick: Callable[[float, float], float]) -> Extreme:
        value = pick(self.value, other.value)
        return Extreme(value, sum(part.n_rows for part in (self, other) if part.value == value))


def _thinned(observed: Observed) -> Observed:
    """Draws _SAMPLE_ROWS rows by their weights, if there are more. They then share the whole weight equally."""
    if (n_rows := len(observed.targets)) <= _SAMPLE_ROWS:
        return observed
    ends = np.cumsum(observed.weights)
    marks = (np.arange(_SAMPLE_ROWS) + np.random.default_rng(n_rows).random(_SAMPLE_ROWS)) / _SAMPLE_ROWS
    drawn = observed.take(np.searchsorted(ends[:-1], marks * ends[-1]))
    return drawn._replace(weights=np.full(_SAMPLE_ROWS, ends[-1] / _SAMPLE_ROWS))


@dataclass
class Totals:
    """Sums over rows, which can be added across parts of a table."""

    n_rows: int = 0
    n_trials: float = 0.0
    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0  # around the mean
    lowest: Extreme = Extreme(np.inf, 0)  # noqa: RUF009
    highest: Extreme = Extreme(-np.inf, 0)  # noqa: RUF009
    by_class: Any = field(default=0.0, compare=False)  # for several classes, the weight of each
    sample: Observed | None = field(default=None, compare=False)

    @classmethod
    def of(cls, observed: Observed, n_trials: float, n_outputs: int = 1) -> Totals:
        targets, weights = observed.targets, observed.weights
        mean = (weights * targets).sum() / (weights.sum() or 1)
        squares = (weights * (targets - mean) ** 2).sum()
        counted = observed._replace(groups=None).take(weights > 0)
        ends = (
            Extreme.of(counted.targets, end)
            for end in (counted.targets.min(initial=np.inf), counted.targets.max(initial=-np.inf))
        )
        by_class = np.bincount(targets.astype(np.intp), weights, n_outputs) if n_outputs > 1 else 0.0
        sums = len(targets), n_trials, float(weights.sum()), float(mean), float(squares)
        return cls(*sums, next(ends), next(ends), by_class, _thinned(counted))

    def __add__(self, other: Totals) -> Totals:
        """Adds the means and the squares around them as Chan, Golub and LeVeque do."""
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / (weight or 1)
        samples = [part.sample for part in (self, other) if part.sample]
        return Totals(
            self.n_rows + other.n_rows,
            self.n_trials + other.n_trials,
            weight,
            self.mean + gap * share,
            self.squares + other.squares + gap**2 * self.weight * share,
            self.lowest.joined(other.lowest, min),
            self.highest.joined(other.highest, max),
            self.by_class + other.by_class,
            _thinned(Observed.joined(samples)) if samples else None,
        )

    def scale_ends(self) -> tuple[float | None, float | None]:
        """Gives the lowest and the highest target, each only if rows pile up there, as at the ends of a rating."""
        enough = max(_ROWS_AT_AN_END, _SHARE_AT_AN_END * self.n_rows)
        low, high = (end.value if end.n_rows >= enough else None for end in (self.lowest, self.highest))
        return low, high

    def _class_shares(self) -> np.ndarray:
        return self.by_class / self.weight if np.ndim(self.by_class) else np.array([1 - self.mean, self.mean])

    def _class_weights(self, target: Target, class_weight: ClassWeight) -> np.ndarray:
        shares = self._class_shares()
        if class_weight == "balanced":
            return np.divide(1 / np.count_nonzero(shares), shares, out=np.ones(len(shares)), where=shares > 0)
        if not isinstance(class_weight, Mapping):
            return np.ones(len(shares))
        given = {as_label(key): value for key, value in class_weight.items()}
        labels = list(map(as_label, target.labels))
        if unknown := [label for label in given if label not in labels]:
            raise FieldwiseError(f"class_weight names {listed(unknown)}, but the labels are {listed(labels)}.")
        return np.array([given.get(label, 1) for label in labels], float)

    def scaling(self, target: Target, class_weight: ClassWeight = None) -> Scaling:
        if not self.weight > 0:
            raise FieldwiseError("Every row has a weight of zero, so there is nothing to learn. Check the weights.")
        if not target.labels:
            center, spread = target.objective.center_and_spread(self.mean, self.squares / self.weight)
            return Scaling(center, spread, mean_weight=self.weight / self.n_trials)
        class_weights = self._class_weights(target, class_weight)
        mean_class_weight = float((class_weights * self._class_shares()).sum())
        if not mean_class_weight > 0:
            raise FieldwiseError("class_weight gives every row a weight of zero. Raise it.")
        if not np.ptp(class_weights):
            return Scaling(mean_weight=self.weight / self.n_trials)
        return Scaling(0.0, 1.0, tuple(class_weights.tolist()), mean_class_weight * self.weight / self.n_trials)
