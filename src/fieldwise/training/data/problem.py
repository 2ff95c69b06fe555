"""What a solver works on: encoded rows to train and to validate on, and what they mean."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fieldwise.features.encoder import Encoder
from fieldwise.features.target import Target
from fieldwise.objectives import Objective
from fieldwise.objectives.base import Observed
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
    noticed: dict[str, Any] = field(default_factory=dict)  # the settings of a split that the rows' order called for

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
    def mean(self) -> Any:
        """The mean of the targets that solvers see, or for several classes each one's share."""
        if (n_classes := self.objective.n_outputs) > 1:
            weights = self.scaling(np.arange(n_classes), self.totals.by_class)[1]
            return weights / weights.sum()
        return float(self.scaling(np.array(self.totals.mean), np.array(1.0))[0])

    @property
    def has_base_scores(self) -> bool:
        return self.totals.sample is not None and self.totals.sample.base_scores is not None

    @property
    def constant(self) -> Any:
        """The best constant score, or for several classes the best for each. Any base scores are added to it."""
        sample = self.totals.sample or Observed(np.zeros(1), np.ones(1))
        targets, weights = self.scaling(sample.targets, sample.weights)
        return self.objective.constant_score(self.mean, sample._replace(targets=targets, weights=weights))

    def vectorless_features(self) -> np.ndarray:
        """Lists the features of the columns for training alone, which have a weight and no vector."""
        features = self.encoder.training_only_features()
        return features if self.only_features is None else np.flatnonzero(np.isin(self.only_features, features))

    def reported(self, mean_loss: float) -> float:
        return self.objective.reported(mean_loss, self.scaling.spread)

    def unsplit(self) -> Problem:
        """Gives the problem with all of the training table to train on, and no validation."""
        train = self.train + self.valid if self.is_split and self.valid else self.train
        return replace(self, train=train, valid=None, is_split=False)

    def link(self, name: str, negative_sampling_rate: float) -> Link:
        """Makes the link from a solver's scores to predictions. A negative that was kept stands for 1 / rate."""
        center = self.scaling.center + float(np.log(negative_sampling_rate))
        link = self.objective.scaled_link(name, center, self.scaling.spread)
        if not self.objective.standardizes or self.target.offset or "offset" in self.target.as_values:
            return link
        low, high = self.totals.scale_ends()
        return replace(link, low=low, high=high)
