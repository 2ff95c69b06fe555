"""A table with its target and weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.target import Target, read_weights
from fieldwise.tables.sources import WithValues, open_table
from fieldwise.tables.table import LABEL, Batch, Table


@dataclass(frozen=True)
class Labelled:
    """`target`, `weight` and `trials` name columns of `table`, which is `given` with any that came as values."""

    given: Table
    table: Table
    target: str
    weight: str | None = None
    trials: str | None = None

    @classmethod
    def of(cls, data: Any, y: Any, weight: Any = None, trials: Any = None) -> Labelled:
        """Each of `y`, `weight` and `trials` is a column's name, or a value for each row."""
        given = table = open_table(data)
        if y is None and not (table.is_sparse and LABEL in table.names):
            raise FieldwiseError(
                "A fit requires y to be passed, but the target y is None. Name the column to predict (--target)."
            )
        names: list[Any] = []
        for role, column in (("y", LABEL if y is None else y), ("sample_weight", weight), ("trials", trials)):
            if column is None or isinstance(column, str):
                names.append(column and table.match([column])[column])
                continue
            while table.find(role):
                role += "_"
            table = WithValues(table, role, column)
            names.append(role)
        return cls(given, table, *names)

    def companion(self, data: Any, y: Any = None, weight: Any = None) -> Labelled:
        """Other rows, such as those for validation, with the same named columns where they have them."""
        table = open_table(data)
        if weight is None and self.weight in self.given.names and table.find(self.weight or ""):
            weight = self.weight
        trials = self.trials if self.trials in self.given.names else None
        return Labelled.of(table, self.target if y is None else y, weight, trials)

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.target, self.weight, self.trials) if name]

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        """Rows with `names` and `columns`, less those that are wholly blank, as spreadsheets leave them."""
        for batch in self.table.batches(list(dict.fromkeys([*names, *self.columns]))):
            blank = batch.columns[self.target].is_null().to_numpy() | _is_empty(batch, self.target)
            if blank.any() and batch.sparse is None:
                for name in batch.columns:
                    blank = blank & (batch.columns[name].is_null().to_numpy() | _is_empty(batch, name))
                batch = batch.take(np.flatnonzero(~blank))
            if len(batch):
                yield batch

    def outcomes(self, batch: Batch, target: Target) -> tuple[np.ndarray, np.ndarray]:
        """Each row's target, and its weight times its trials."""
        weights, trials = read_weights(batch, self.weight), read_weights(batch, self.trials)
        targets = replace(target, name=self.target).read(batch, trials)
        return targets, np.ones(len(batch)) * (1 if weights is None else weights) * (1 if trials is None else trials)


def _is_empty(batch: Batch, name: str) -> np.ndarray | bool:
    series = batch.columns[name]
    return series.dtype.to_python() is str and (series.cast(str) == "").fill_null(True).to_numpy()
