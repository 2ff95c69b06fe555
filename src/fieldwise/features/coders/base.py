"""A coder turns the columns of one declared kind into the entries of its fields."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Generic, Self, TypeVar

import numpy as np

from fieldwise.features.kinds import Kind
from fieldwise.features.vocabulary import VocabularyPolicy
from fieldwise.rows import Rows
from fieldwise.tables.spelling import CURRENT
from fieldwise.tables.table import Batch

K = TypeVar("K", bound=Kind)
RARE, MISSING = "<rare>", "<missing>"
NORMALIZING_POWERS = {"mean": 1.0, "sqrt": 0.5, "none": 0.0}


class Coder(ABC, Generic[K]):
    """It observes every batch of a pass, numbers its features when the pass ends, and can then encode.

    Later passes may add features. Features and fields are numbered from 0, and the feature −1 stands for no entry.
    """

    size = 0  # its number of features
    spelling = CURRENT  # of the ids that it reads
    goes_by_value = False  # True if a row's entries follow from its cell of `source` alone, whatever other rows hold

    def __init__(self, name: str, kind: K) -> None:
        self.name, self.kind = name, kind
        self.source: str = getattr(kind, "source", None) or name

    @property
    def sources(self) -> list[str]:
        """The columns that `encode` reads."""
        return [self.source]

    @property
    def observed(self) -> list[str]:
        """The columns that `observe` reads."""
        return self.sources

    @property
    def field_names(self) -> list[str]:
        return [self.name]

    @property
    def owner(self) -> Coder:
        """The coder whose features its entries use."""
        return self

    @abstractmethod
    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None: ...

    @abstractmethod
    def merge(self, other: Self) -> None:
        """In the first pass: add what a copy of this coder has observed of other rows."""

    @abstractmethod
    def end_pass(self, policy: VocabularyPolicy) -> np.ndarray:
        """End a pass. Returns the new number of each feature that it had before, or −1."""

    @abstractmethod
    def encode(self, batch: Batch) -> Rows: ...

    @abstractmethod
    def feature_names(self) -> list[str]: ...

    @abstractmethod
    def describe(self) -> str:
        """What was decided, for the summary."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What it has learnt, as arrays and plain values."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None: ...


def normalized(values: np.ndarray, rows: np.ndarray, how: str) -> np.ndarray:
    """Items' values, divided by a power of the number of items in their row."""
    n_items = np.bincount(rows)[rows]
    return values / n_items ** NORMALIZING_POWERS[how]
