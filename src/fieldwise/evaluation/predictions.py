"""A model's predictions as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError
from fieldwise.evaluation.prediction_intervals import Intervals
from fieldwise.models.model import Model


@dataclass(frozen=True)
class PredictionTable:
    """The columns `keep` and "prediction"; then "lower" and "upper" for an `interval`, or each class's probability."""

    keep: Sequence[str] = ()
    interval: float | None = None

    def __post_init__(self) -> None:
        self._check_keep(self._results())

    def _results(self, model: Model | None = None) -> list[str]:
        if model and model.n_outputs > 1:
            return ["prediction", *(f"probability_{label}" for label in model.target.labels)]
        return ["prediction"] if self.interval is None else ["prediction", "lower", "upper"]

    def _check_keep(self, results: list[str]) -> None:
        if taken := [name for name in results if name in self.keep]:
            raise FieldwiseError(f"--keep cannot copy a column named {taken[0]!r}, the name of a result. Rename it.")

    def frames(self, model: Model, data: Any, n_threads: int) -> Iterator[pl.DataFrame]:
        """A row for each row of `data`, in order."""
        predict = model.predict if self.interval is None else Intervals(model, self.interval).predict
        self._check_keep(names := self._results(model))
        model.warn_of_absent_roles()
        is_empty = True
        for batch in model.batches(data, self.keep):
            is_empty = False
            results = _columns(model, predict(batch, n_threads).reshape(len(batch), -1))
            yield pl.DataFrame(
                {name: batch.columns[name] for name in self.keep} | dict(zip(names, results, strict=True))
            )
        if is_empty:
            results = _columns(model, np.empty((0, len(names) - (model.n_outputs > 1))))
            yield pl.DataFrame(
                {name: pl.Series(dtype=pl.String) for name in self.keep} | dict(zip(names, results, strict=True))
            )


def _columns(model: Model, predictions: np.ndarray) -> list[Any]:
    if model.n_outputs == 1:
        return list(predictions.T)
    return [model.target.label_series().gather(predictions.argmax(1)), *predictions.T]
