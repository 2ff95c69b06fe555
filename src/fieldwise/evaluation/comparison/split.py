"""Set rows aside from a labelled table, without copying it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.tables.table import Batch, Table, View
from fieldwise.training.data.passes import no_rows, survey_of, target_of_trials
from fieldwise.training.data.splits import FEWEST_ROWS, Split
from fieldwise.training.settings import Settings

SHARE = 0.2


class _Subset(View):
    def __init__(self, table: Table, kept: np.ndarray) -> None:
        super().__init__(table)
        self.kept = kept

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        start = 0
        for batch in self.table.batches(names):
            rows = np.flatnonzero(self.kept[start : (start := start + len(batch))])
            if len(rows):
                yield batch.take(rows)


def _with_targets(data: Labelled, also: list[str]) -> Iterator[tuple[Batch, np.ndarray]]:
    """Each batch's rows that have a target, and which they are. The others are left for a fit to drop or refuse."""
    for batch in data.table.batches(list(dict.fromkeys([*data.columns, *also]))):
        has_target = (batch.cells(data.target).texts() != "").to_numpy()
        yield batch.take(np.flatnonzero(has_target)), has_target


def target_of(data: Labelled, settings: Settings) -> Target:
    """Finds the task and labels of all rows, so that every part of them is read alike."""
    if target := target_of_trials(data, settings):
        return target
    survey = survey_of(data, settings)
    n_rows = 0
    for batch in data.batches([]):
        survey.observe(batch)
        n_rows += len(batch)
    if not n_rows:
        raise no_rows(data)
    return survey.target(settings.positive)


def split(data: Labelled, target: Target, settings: Settings) -> tuple[Labelled, Labelled]:
    """The rows to train on, and a fifth held out: at random, or the latest, or whole groups, as the settings say."""
    rule = Split(settings, SHARE, data.group)
    for batch, _ in _with_targets(data, rule.columns):
        rule.observe(batch)
    marks = []
    for batch, is_held in _with_targets(data, rule.columns):
        is_held = is_held.copy()
        if len(batch):
            is_held[is_held] = rule.held_out(batch, data.outcomes(batch, target)[0])
        marks.append(is_held)
    held = np.concatenate(marks)
    if not held.any():
        need = f"two values of {rule.columns[0]!r}" if rule.columns else f"{FEWEST_ROWS} rows, and more to tune"
        raise FieldwiseError(
            f"No rows of {data.table.label} can be held out to compare on. That takes at least {need}."
        )
    return replace(data, table=_Subset(data.table, ~held)), replace(data, table=_Subset(data.table, held))
