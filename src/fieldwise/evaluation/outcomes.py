"""A model's predictions for labelled rows, and their metrics as a whole and by slice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError, quoted, warn
from fieldwise.features.labelled import Labelled
from fieldwise.features.vocabulary import keys_of
from fieldwise.models.model import Model
from fieldwise.objectives import Objective, metrics
from fieldwise.objectives.base import Observed
from fieldwise.tables.cells import canonical

MAX_SLICES = 1000


@dataclass(frozen=True)
class Outcomes:
    predictions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    columns: dict[str, pl.Series]  # as canonical text
    groups: np.ndarray | None = None
    numbers: np.ndarray | None = None  # of the rows in their table, from 0

    @classmethod
    def of(cls, model: Model, data: Labelled, also: Sequence[str] = (), n_threads: int = 1) -> Outcomes:
        model = replace(model, target=replace(model.target, exposure=data.exposure, offset=data.offset))
        predictions, observed, texts = [], [], []
        for batch in data.batches([*model.encoder.sources, *also]):
            observed.append(data.outcomes(batch, model.target)._replace(base_scores=None))
            predictions.append(model.predict(batch, n_threads))
            texts.append({name: canonical(batch.cells(name).texts()) + "" for name in also})
        if not any(part.weights.any() for part in observed):
            raise FieldwiseError(f"{data.table.label} has no rows to evaluate, or none with any weight.")
        targets, weights, _, groups = Observed.joined(observed)
        columns = {name: pl.concat([part[name] for part in texts]) for name in also}
        outcomes = cls(np.concatenate(predictions), targets, weights, columns, groups, np.arange(len(targets)))
        return outcomes.take(np.flatnonzero(weights))

    @property
    def observed(self) -> Observed:
        return Observed(self.targets, self.weights, groups=self.groups)

    def take(self, rows: np.ndarray) -> Outcomes:
        columns = {name: series.gather(rows) for name, series in self.columns.items()}
        targets, weights, _, groups = self.observed.take(rows)
        numbers = None if self.numbers is None else self.numbers[rows]
        return Outcomes(self.predictions[rows], targets, weights, columns, groups, numbers)

    def slices(self, by: str) -> dict[str, np.ndarray]:
        """Gives the rows of each value of a column, the most common first."""
        if (n_slices := self.columns[by].n_unique()) > MAX_SLICES:
            raise FieldwiseError(
                f"{quoted(by)} has {n_slices:,} values; the limit is {MAX_SLICES:,} slices. Choose another column."
            )
        slices = pl.DataFrame({"value": self.columns[by]}).with_row_index().group_by("value").agg("index")
        slices = slices.sort(pl.col("index").list.len(), "value", descending=[True, False])
        return {value: rows.to_numpy() for value, rows in zip(*slices, strict=True)}

    def metrics(self, objective: Objective, user: str | None = None, top: int | None = None) -> dict[str, Any]:
        arrays = self.predictions, self.targets, self.weights
        found = {"rows": len(self.targets)} | metrics.metrics_of(objective, self.predictions, self.observed, top)
        if user and "auc" in found:
            found["user_auc"] = metrics.grouped_auc(*arrays, keys_of(self.columns[user]))
        return found


def warn_of_unused_weights(model: Model, data: Labelled, subject: str = "These metrics leave") -> None:
    if (column := model.target.weight) and not data.weight and data.table.find(column):
        warn(f"{subject} out the weights of training. To use them, name {quoted(column)} as the weight.")


def evaluate(
    model: Model,
    data: Labelled,
    by: str | None = None,
    user: str | None = None,
    n_threads: int = 1,
    top: int | None = None,
) -> dict[str, Any]:
    """Metrics by name; with `by`, also those of each of that column's values, under "slices"."""
    if top is not None:
        check_number("top", top, 1, whole=True)
    outcomes = Outcomes.of(model, data, [name for name in (by, user) if name], n_threads)
    warn_of_unused_weights(model, data)
    result = outcomes.metrics(model.objective, user, top)
    metrics.warn_of_undefined(result)
    if by is None:
        return result
    slices = outcomes.slices(by).items()
    return result | {
        "slices": {value: outcomes.take(rows).metrics(model.objective, user, top) for value, rows in slices}
    }
