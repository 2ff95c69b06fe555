"""A model's predictions for labelled rows, and their metrics as a whole and by slice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.evaluation import metrics
from fieldwise.features.labelled import Labelled
from fieldwise.features.vocabulary import keys_of
from fieldwise.models.model import Model
from fieldwise.objectives import Objective
from fieldwise.tables.cells import canonical

MAX_SLICES = 1000


@dataclass(frozen=True)
class Outcomes:
    predictions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    columns: dict[str, pl.Series]  # as canonical text

    @classmethod
    def of(cls, model: Model, data: Labelled, also: Sequence[str] = (), n_threads: int = 1) -> Outcomes:
        numbers, texts = [], []
        for batch in data.batches([*model.encoder.sources, *also]):
            numbers.append(np.stack([model.predict(batch, n_threads), *data.outcomes(batch, model.target)]))
            texts.append({name: canonical(batch.cells(name).texts()) + "" for name in also})
        predictions, targets, weights = np.concatenate([np.empty((3, 0)), *numbers], axis=1)
        if not weights.sum() > 0:
            raise FieldwiseError(f"{data.table.label} has no rows to evaluate, or none with any weight.")
        columns = {name: pl.concat([part[name] for part in texts]) for name in also}
        return cls(predictions, targets, weights, columns).take(np.flatnonzero(weights))

    def take(self, rows: np.ndarray) -> Outcomes:
        columns = {name: series.gather(rows) for name, series in self.columns.items()}
        return Outcomes(self.predictions[rows], self.targets[rows], self.weights[rows], columns)

    def metrics(self, objective: Objective, user: str | None = None) -> dict[str, Any]:
        arrays = self.predictions, self.targets, self.weights
        found = {"rows": len(self.targets)} | metrics.metrics_of(objective, *arrays)
        if user and "auc" in found:
            found["user_auc"] = metrics.grouped_auc(*arrays, keys_of(self.columns[user]))
        return found


def evaluate(
    model: Model, data: Labelled, by: str | None = None, user: str | None = None, n_threads: int = 1
) -> dict[str, Any]:
    """Metrics by name; with `by`, also those of each of that column's values, under "slices"."""
    outcomes = Outcomes.of(model, data, [name for name in (by, user) if name], n_threads)
    result = outcomes.metrics(model.objective, user)
    metrics.warn_of_undefined(result)
    if by is None:
        return result
    if (n_slices := outcomes.columns[by].n_unique()) > MAX_SLICES:
        raise FieldwiseError(
            f"{quoted(by)} has {n_slices:,} values; the limit is {MAX_SLICES:,} slices. Choose another column."
        )
    slices = pl.DataFrame({"value": outcomes.columns[by]}).with_row_index().group_by("value").agg("index")
    slices = slices.sort(pl.col("index").list.len(), "value", descending=[True, False])
    by_value = {
        value: outcomes.take(rows.to_numpy()).metrics(model.objective, user)
        for value, rows in zip(*slices, strict=True)
    }
    return result | {"slices": by_value}
