"""What a solver works on: encoded rows to train and to validate on, and what they mean."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from fieldwise.features.encoder import Encoder
from fieldwise.features.target import Target
from fieldwise.objectives import Objective
from fieldwise.objectives.links import Link
from fieldwise.training.data.dataset import Dataset
from fieldwise.training.data.scaling import Scaling, Totals


@dataclass
class Problem:
    encoder: Encoder
    target: Target
    train: Dataset
    valid: Dataset | None
    scaling: Scaling = field(default_factory=Scaling)
    totals: Totals = field(default_factory=Totals)
    is_split: bool = False  # whether `valid` was taken from the training table
    moved: np.ndarray | None = None  # in an update: the new number of each feature, or −1
    only_features: np.ndarray | None = None  # in a trial: the encoder's features that the rows number

    @property
    def objective(self) -> Objective:
        return self.target.objective

    @property
    def n_features(self) -> int:
        return self.encoder.n_features if self.only_features is None else len(self.only_features)

    @property
    def width(self) -> float:
        """The mean number of entries in a training row."""
        return self.train.n_entries / self.train.n_rows

    def column_starts(self) -> np.ndarray:
        starts = np.array([feature for feature, _ in self.encoder.starts().values()])
        return starts if self.only_features is None else np.searchsorted(self.only_features, starts)

    @property
    def mean(self) -> float:
        """The mean of the targets that solvers see."""
        return float(self.scaling(np.array(self.totals.mean), np.array(1.0))[0])

    def reported(self, mean_loss: float) -> float:
        return self.objective.reported(mean_loss, self.scaling.spread)

    def unsplit(self) -> Problem:
        """Gives the problem with all of the training table to train on, and no validation."""
        train = self.train + self.valid if self.is_split and self.valid else self.train
        return replace(self, train=train, valid=None, is_split=False)

    def link(self, name: str, negative_sampling_rate: float) -> Link:
        """Makes the link from a solver's scores to predictions. A negative that was kept stands for 1 / rate."""
        return Link(name, self.scaling.center + float(np.log(negative_sampling_rate)), self.scaling.spread)
