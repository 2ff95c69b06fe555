"""Finds the task and the labels from a pass over the target."""

from __future__ import annotations

from collections import Counter
from typing import Any

import polars as pl

from fieldwise.errors import FieldwiseError, listed, quoted, warn
from fieldwise.features.target import Label, Target, as_label, folded, spellings
from fieldwise.limits import MAX_CLASSES
from fieldwise.objectives import Binary, Objective, Softmax
from fieldwise.tables.table import Batch

_MOST_NUMBERS = 20  # counted before a column of numbers is known not to hold two labels
_MOST_STRAYS, _STRAY_SHARE = 3, 0.01  # Beside two labels, so few others in so few rows look like mistakes.


class LabelSurvey:
    """Two values or several words are classes, and other numbers a regression with the objective `regression`."""

    def __init__(self, name: str, task: str | None, regression: Objective, is_text: bool) -> None:
        self.name, self.task, self.regression, self.is_text = name, task, regression, is_text
        self._as_given: dict[Label, Label] = {}
        self._counts: Counter[Label] = Counter()
        self._places: dict[Label, str] = {}

    @property
    def _is_mostly_numbers(self) -> bool:
        return 2 * sum(isinstance(label, str) for label in self._counts) < len(self._counts) > 2

    def observe(self, batch: Batch) -> None:
        is_regression = self.task is None and len(self._counts) > _MOST_NUMBERS and self._is_mostly_numbers
        if self.task == "regression" or is_regression:
            return
        distinct = batch.distinct(self.name)
        batch, texts = distinct.batch, spellings(distinct.batch.cells(self.name))
        firsts = texts.arg_unique().head(2 * MAX_CLASSES)
        counts = pl.DataFrame({"text": texts, "n": distinct.counts()}).group_by("text", maintain_order=True).sum()["n"]
        for first, count in zip(firsts, counts, strict=False):
            self._counts[label := as_label(texts[first])] += count
            self._places.setdefault(label, batch.place(first))
            value = batch.columns[self.name][first]
            self._as_given.setdefault(label, value if isinstance(value, Label) and not self.is_text else label)
        if self.task or not self._is_mostly_numbers:
            self._check_number_of_classes()

    def merge(self, other: LabelSurvey) -> None:
        self._counts.update(other._counts)
        self._as_given, self._places = other._as_given | self._as_given, other._places | self._places

    def target(self, positive: Any = None) -> Target:
        common = [label for label, _ in self._counts.most_common()]
        if self.task == "regression" or (self.task is None and self._is_mostly_numbers and positive is None):
            if self._has_strays(common):
                warn(f"{self._third(common)} So this is taken for regression: correct it if it is classification.")
            return Target(self.name, self.regression)
        if len(common) < 2:
            raise FieldwiseError(
                f"Every row has the target {listed(common)}, and one class teaches nothing. Add rows of the other."
            )
        self._check_number_of_classes()
        common = self._without_other_cases(common)
        has_words = any(isinstance(label, str) for label in common)
        labels = sorted((self._as_given[label] for label in common), key=str if has_words else None)
        if len(labels) > 2:
            self._check_classes(common, positive)
            return Target(self.name, Softmax(len(labels)), tuple(labels))
        if positive is not None and as_label(positive) not in self._counts:
            raise FieldwiseError(f"The positive label {quoted(positive)} is not one of {listed(labels)}.")
        if (positive is not None and folded(as_label(positive)) != folded(as_label(labels[1]))) or (
            positive is not None and as_label(positive) == as_label(labels[0])
        ):
            labels.reverse()
        return Target(self.name, Binary(), tuple(labels))

    def _check_number_of_classes(self) -> None:
        if (
            len(self._counts) > 2
            and any(isinstance(label, float) for label in self._counts)
            and self._is_mostly_numbers
        ):
            raise FieldwiseError(f"Unknown label type: {quoted(self.name)} is continuous. Use regression.")
        if len(self._counts) > MAX_CLASSES:
            raise FieldwiseError(
                f"The target {quoted(self.name)} has more than {MAX_CLASSES:,} classes, such as "
                f"{listed(list(self._counts)[:3])}. Merge the rare ones, or rank them with --task ranking."
            )

    def _without_other_cases(self, common: list[Label]) -> list[Label]:
        """Yes, yes and no are two labels. Among more classes, case may be meant, as for the letters of an alphabet."""
        commonest: dict[Label, Label] = {}
        for label in common:
            commonest.setdefault(folded(label), label)
        others = [label for label in common if commonest[folded(label)] != label]
        if not others or len(commonest) == 1:
            return common
        both = f"{quoted(commonest[folded(others[0])])} and {quoted(others[0])} ({self._places[others[0]]})"
        if len(commonest) == 2:
            warn(f"The target {quoted(self.name)} has both {both}. They are taken for one label.")
            return list(commonest.values())
        warn(f"The target {quoted(self.name)} has both {both}. They are two classes: spell them alike if they are one.")
        return common

    def _check_classes(self, common: list[Label], positive: Any) -> None:
        if positive is not None:
            raise FieldwiseError(f"positive is for two labels. {self._third(common)} Correct it, or remove positive.")
        if header := [
            label for label in common if label == self.name.strip() and self._counts[label] < self._counts[common[1]]
        ]:
            raise FieldwiseError(f"{self._places[header[0]]} repeats the header line. Remove it.")
        if not self._has_strays(common):
            return
        if self._counts[common[2]] == 1:
            raise FieldwiseError(f"{self._third(common)} One row makes no class. Correct it, or remove the row.")
        warn(f"{self._third(common)} So there are {len(common)} classes: correct it if there should be two.")

    def _has_strays(self, common: list[Label]) -> bool:
        n_rows = sum(self._counts[label] for label in common[2:])
        return 0 < len(common[2:]) <= _MOST_STRAYS and n_rows < _STRAY_SHARE * self._counts.total()

    def _third(self, common: list[Label]) -> str:
        return (
            f"Beside {listed(common[:2])}, the target {quoted(self.name)} has {quoted(common[2])} "
            f"({self._places[common[2]]})."
        )
