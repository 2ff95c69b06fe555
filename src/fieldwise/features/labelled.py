"""A table with its target and weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.target import Target, read_weights
from fieldwise.forks import refuse_after_fork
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
    implied_target: str | None = None  # stands for the target in tables that have none
    starts_a_stream: bool = False  # These are the first rows of many, as in a first partial_fit.

    @classmethod
    def of(
        cls, data: Any, y: Any, weight: Any = None, trials: Any = None, implied_target: str | None = None
    ) -> Labelled:
        """Each of `y`, `weight` and `trials` is a column's name, or a value for each row."""
        refuse_after_fork()
        given = table = open_table(data)
        if y is None and implied_target:
            y = implied_target
        if isinstance(y, str) and not y:
            raise FieldwiseError("The target's name is empty. Name the column to predict (--target).")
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
        target, weight, trials = names
        return cls(given, table, target, weight, trials, implied_target)

    def companion(self, data: Any, y: Any = None, weight: Any = None) -> Labelled:
        """Other rows, such as those for validation, with the same named columns where they have them."""
        table = open_table(data)
        if weight is None and self.weight in self.given.names and table.find(self.weight or ""):
            weight = self.weight
        trials = self.trials if self.trials in self.given.names else None
        if y is None and (table.find(self.target) or not self.implied_target):
            y = self.target
        return Labelled.of(table, y, weight, trials, self.implied_target)

    def naming(self, target: Target) -> Target:
        """Gives `target` with the names of the columns that went with it here, for later tables to be read alike."""
        weight, trials = (name if name in self.given.names else None for name in (self.weight, self.trials))
        return replace(target, name=self.target, weight=weight, trials=trials)

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.target, self.weight, self.trials) if name]

    @property
    def not_features(self) -> list[str]:
        """Those of `columns` that a model must not learn from. An implied target is an input too."""
        implied = self.implied_target and self.table.find(self.implied_target)
        return [name for name in self.columns if name != implied]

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
