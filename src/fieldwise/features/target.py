"""The column to predict, and those that say how much each row counts."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, listed, quoted, warn
from fieldwise.objectives import Binary, Objective, objective_named
from fieldwise.tables.cells import Cells
from fieldwise.tables.table import Batch

Label = bool | int | float | str
_MOST_LABELS = 20  # counted before a column is known not to hold two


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


def _spellings(cells: Cells) -> pl.Series:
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
    labels: tuple[Label, ...] = ()  # the negative and the positive
    weight: str | None = None  # the columns that went with it in training
    trials: str | None = None
    by_sign: bool = False  # any number above 0 is positive, as libFM, LIBFFM and xLearn read labels

    @property
    def task(self) -> str:
        return self.objective.task

    def state(self) -> dict[str, Any]:
        return asdict(self) | {"objective": self.objective.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Target:
        objective = objective_named(state["objective"]["name"], state["objective"])
        return replace(cls(**state), objective=objective, labels=tuple(state["labels"]))

    def read(self, batch: Batch, trials: np.ndarray | None = None) -> np.ndarray:
        """Numbers; or for classification the share of each row's trials that are positive."""
        cells = batch.cells(self.name)
        if self.labels and trials is None and not self.by_sign:
            texts = _spellings(cells)
            spelled = {text: as_label(text) for text in texts.unique()}
            negative, positive = (
                texts.is_in([text for text, label in spelled.items() if label == as_label(own)]).to_numpy()
                for own in self.labels
            )
            cells.reject(~(negative | positive), f"is neither of the labels {listed(list(self.labels))}.")
            return positive.astype(np.float64)
        numbers = cells.numbers()
        cells.reject(np.isnan(numbers), "is no target (empty or NaN). Fill it in, or remove the row.")
        if trials is None:
            return (numbers > 0).astype(np.float64) if self.by_sign else numbers
        cells.reject((numbers < 0) | (numbers > trials), "is not between 0 and the row's number of trials.")
        return numbers / np.maximum(trials, np.finfo(float).tiny)


def read_weights(batch: Batch, name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    cells = batch.cells(name)
    weights = cells.numbers()
    cells.reject(~(weights >= 0), "is no weight or count. Give every row a number of 0 or more.")
    return weights


class LabelSurvey:
    """Finds the task and the labels from a pass over the target. A regression has the objective `regression`."""

    def __init__(self, name: str, task: str | None, regression: Objective, is_text: bool) -> None:
        self.name, self.task, self.regression, self.is_text = name, task, regression, is_text
        self._as_given: dict[Label, Label] = {}
        self._counts: Counter[Label] = Counter()
        self._places: dict[Label, str] = {}

    def observe(self, batch: Batch) -> None:
        if self.task == "regression" or len(self._counts) > _MOST_LABELS:
            return
        texts = _spellings(batch.cells(self.name))
        firsts, counts = texts.arg_unique().head(2 * _MOST_LABELS), texts.unique_counts()
        for first, count in zip(firsts, counts, strict=False):
            self._counts[label := as_label(texts[first])] += count
            self._places.setdefault(label, batch.place(first))
            value = batch.columns[self.name][first]
            self._as_given.setdefault(label, value if isinstance(value, Label) and not self.is_text else label)

    def merge(self, other: LabelSurvey) -> None:
        self._counts.update(other._counts)
        self._as_given, self._places = other._as_given | self._as_given, other._places | self._places

    def target(self, positive: Any = None) -> Target:
        common = [label for label, _ in self._counts.most_common()]
        n_words = sum(isinstance(label, str) for label in common)
        is_numeric = n_words * 2 < len(common) > 2 and positive is None
        if self.task == "regression" or (self.task is None and is_numeric):
            if 2 < len(common) < 6 and sum(self._counts[label] for label in common[2:]) < 0.01 * self._counts.total():
                warn(f"{self._third(common)} So this is taken for regression: correct it if it is classification.")
            return Target(self.name, self.regression)
        if len(common) > 2:
            if any(isinstance(label, float) for label in common):
                raise FieldwiseError(f"Unknown label type: {quoted(self.name)} is continuous. Use regression.")
            raise FieldwiseError(
                f"Only binary classification is supported. {self._third(common)} Correct it, or use regression."
            )
        if len(common) < 2:
            raise FieldwiseError(
                f"Every row has the target {listed(common)}, and one class teaches nothing. Add rows of the other."
            )
        labels = sorted(self._as_given.values(), key=str if n_words else None)
        if positive is not None and as_label(positive) not in common:
            raise FieldwiseError(f"The positive label {quoted(positive)} is not one of {listed(labels)}.")
        if positive is not None and as_label(positive) == as_label(labels[0]):
            labels.reverse()
        return Target(self.name, Binary(), tuple(labels))

    def _third(self, common: list[Label]) -> str:
        return (
            f"Beside {listed(common[:2])}, the target {quoted(self.name)} has {quoted(common[2])} "
            f"({self._places[common[2]]})."
        )
