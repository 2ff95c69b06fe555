"""The column to predict, and those that say how much each row counts."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import listed
from fieldwise.objectives import Objective, objective_named
from fieldwise.tables.cells import Cells
from fieldwise.tables.table import Batch

Label = bool | int | float | str


def as_label(value: Any) -> Label:
    """One value for each spelling: 1 for "+1" and "1.0", True for "TRUE". Words such as "none" are labels."""
    text = str(value).strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = float(text)
    except ValueError:
        return text
    return text if not np.isfinite(number) else int(number) if number.is_integer() else number


def folded(label: Label) -> Label:
    return label.casefold() if isinstance(label, str) else label


def spellings(cells: Cells) -> pl.Series:
    texts = cells.texts()
    if cells.series.dtype.is_float():
        cells.reject(cells.series.is_nan().fill_null(False).to_numpy(), "is no target (NaN). Remove the row.")
        cells.numbers()
    cells.reject((texts.str.strip_chars() == "").to_numpy(), "is no target. Fill it in, or remove the row.")
    return texts


@dataclass(frozen=True)
class Target:
    name: str
    objective: Objective
    labels: tuple[Label, ...] = ()  # the negative and the positive; or several classes, sorted
    weight: str | None = None  # the columns that went with it in training
    trials: str | None = None
    by_sign: bool = False  # any number above 0 is positive, as libFM, LIBFFM and xLearn read labels
    exposure: str | None = None  # These two are read again at prediction.
    offset: str | None = None
    group: str | None = None
    as_values: tuple[str, ...] = ()  # those of the last three that were given as values, and so have no column

    @property
    def task(self) -> str:
        return self.objective.task

    @property
    def inputs(self) -> list[str]:
        """The columns that a prediction needs beside the features."""
        return [name for name in (self.exposure, self.offset) if name]

    def label_series(self) -> pl.Series:
        """Gives the labels as a column: as text, if they are of several types."""
        return pl.Series(self.labels if len(set(map(type, self.labels))) == 1 else map(str, self.labels))

    def state(self) -> dict[str, Any]:
        return asdict(self) | {"objective": self.objective.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Target:
        objective = objective_named(state["objective"]["name"], state["objective"])
        return replace(
            cls(**state),
            objective=objective,
            labels=tuple(state["labels"]),
            as_values=tuple(state.get("as_values", ())),
        )

    def read(self, batch: Batch, trials: np.ndarray | None = None) -> np.ndarray:
        """Gives numbers, the numbers of labels, or the share of each row's trials that are positive."""
        if self.labels and trials is None and not self.by_sign:
            distinct = batch.distinct(self.name)
            return distinct.per_row(self._label_numbers(distinct.batch.cells(self.name)))
        cells = batch.cells(self.name)
        numbers = cells.numbers()
        cells.reject(np.isnan(numbers), "is no target (empty or NaN). Fill it in, or remove the row.")
        if trials is None:
            cells.reject(*self.objective.unfit_targets(numbers))
            return (numbers > 0).astype(np.float64) if self.by_sign else numbers
        cells.reject((numbers < 0) | (numbers > trials), "is not between 0 and the row's number of trials.")
        return numbers / np.maximum(trials, np.finfo(float).tiny)

    def _label_numbers(self, cells: Cells) -> np.ndarray:
        """A spelling that is no label counts as one that differs from it only in case."""
        exact = {as_label(label): number for number, label in enumerate(self.labels)}
        loose = {folded(label): number for label, number in exact.items()}
        texts = spellings(cells)
        spelled = texts.unique()
        numbers = [exact.get(label, loose.get(folded(label), -1)) for label in map(as_label, spelled)]
        found = texts.replace_strict(spelled, numbers, return_dtype=pl.Float64).to_numpy(writable=True)
        if len(self.labels) == 2:
            cells.reject(found < 0, f"is neither of the labels {listed(list(self.labels))}.")
        remedy = "Correct it, remove the row, or train on rows that have this class."
        cells.reject(found < 0, f"is not a class of the training rows, which are {listed(list(self.labels))}. {remedy}")
        return found


def read_weights(batch: Batch, name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    cells = batch.cells(name)
    weights = cells.numbers()
    cells.reject(~(weights >= 0), "is no weight or count. Give every row a number of 0 or more.")
    return weights
