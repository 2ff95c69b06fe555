"""A column that training reads and predictions do not."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from fieldwise.features.coders.base import Coder
from fieldwise.features.kinds import Categorical
from fieldwise.features.vocabulary import VocabularyPolicy
from fieldwise.rows import Rows
from fieldwise.tables.table import Batch


class TrainingOnlyCoder(Coder[Categorical]):
    """Its field is empty, except in training, where it has the entries of the coder `in_training`."""

    def __init__(self, in_training: Coder[Categorical]) -> None:
        super().__init__(in_training.name, in_training.kind)
        self.in_training = in_training

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.in_training.size

    @property
    def sources(self) -> list[str]:
        return []

    @property
    def observed(self) -> list[str]:
        return self.in_training.observed

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        self.in_training.observe(batch, policy)

    def merge(self, other: Self) -> None:
        self.in_training.merge(other.in_training)

    def end_pass(self, policy: VocabularyPolicy) -> np.ndarray:
        return self.in_training.end_pass(policy)

    def encode(self, batch: Batch) -> Rows:
        return Rows.of(np.empty(0), offsets=np.zeros(len(batch) + 1))

    def feature_names(self) -> list[str]:
        return self.in_training.feature_names()

    def describe(self) -> str:
        return f"for training only; {self.in_training.describe()}"

    def state(self) -> dict[str, Any]:
        return self.in_training.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.in_training.restore(state)
