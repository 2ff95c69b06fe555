"""What a model needs of its parameters."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from fieldwise.rows import Rows


class Scorer(Protocol):
    @property
    def n_features(self) -> int: ...

    @property
    def n_outputs(self) -> int:
        """1, or with more than two classes their number."""

    @property
    def n_parameters(self) -> int: ...

    def score(self, rows: Rows, n_threads: int = 1) -> np.ndarray:
        """Float64 scores of shape (draws, rows), or for several classes (classes, rows)."""

    def check(self, n_features: int, n_fields: int) -> None:
        """Raise a ValueError unless its arrays fit each other, and an encoder of so many features and fields."""

    def state(self) -> dict[str, Any]:
        """Arrays and plain values, with the name of the class's family under "family"."""
