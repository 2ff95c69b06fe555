"""A model's predictions as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from fieldwise.errors import FieldwiseError
from fieldwise.evaluation.prediction_intervals import Intervals
from fieldwise.models.model import Model


@dataclass(frozen=True)
class PredictionTable:
    """The columns `keep`, then "prediction", and for an `interval` also "lower" and "upper"."""

    keep: Sequence[str] = ()
    interval: float | None = None

    def __post_init__(self) -> None:
        if taken := [name for name in self.results if name in self.keep]:
            raise FieldwiseError(f"--keep cannot copy a column named {taken[0]!r}, the name of a result. Rename it.")

    @property
    def results(self) -> list[str]:
        return ["prediction"] if self.interval is None else ["prediction", "lower", "upper"]

    def frames(self, model: Model, data: Any, n_threads: int) -> Iterator[pl.DataFrame]:
        """A row for each row of `data`, in order."""
        predict = model.predict if self.interval is None else Intervals(model, self.interval).predict
        is_empty = True
        for batch in model.batches(data, self.keep):
            is_empty = False
            results = zip(self.results, predict(batch, n_threads).reshape(len(batch), -1).T, strict=True)
            yield pl.DataFrame({name: batch.columns[name] for name in self.keep} | dict(results))
        if is_empty:
            yield pl.DataFrame(schema=dict.fromkeys(self.keep, pl.String) | dict.fromkeys(self.results, pl.Float64))
