"""A table with its target, and the other columns that say how to learn from each row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features.base_scores import read_base_scores, read_exposures
from fieldwise.features.target import Target, read_weights
from fieldwise.features.vocabulary import keys_of
from fieldwise.forks import refuse_after_fork
from fieldwise.objectives.base import Observed
from fieldwise.tables.cells import canonical
from fieldwise.tables.coded import Coded, values_of
from fieldwise.tables.interaction_matrices import InteractionMatrix
from fieldwise.tables.sources import View, WithValues, open_table
from fieldwise.tables.table import LABEL, Batch, Table

ROLES = ("exposure", "offset", "group")  # beside the target, the weight and the trials
_LARGEST_LOG_OFFSET = 100  # More is surely a prediction, given where its logarithm or log odds belong.


class _WithConstant(View):
    def __init__(self, table: Table, name: str, value: float) -> None:
        super().__init__(table)
        self.names, self._value = [*table.names, name], value

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        name = self.names[-1]
        for batch in self.table.batches([other for other in names if other != name]):
            yield batch.with_columns({name: pl.Series(name, np.full(len(batch), self._value))})


def with_column(table: Table, role: str, column: Any) -> tuple[Table, Any]:
    """Gives the table with `column`, and its name there. It is None, a column's name, or a value for each row.

    An exposure or offset can also be one number for all rows, and an offset an array of shape (rows, classes).
    """
    if column is None or isinstance(column, str):
        return table, column and table.match([column])[column]
    name = role
    while table.find(name):
        name += "_"
    if role in ("exposure", "offset") and isinstance(column, Real):
        return _WithConstant(table, name, float(column)), name
    if role == "offset" and not isinstance(column, pl.Series) and np.ndim(column) == 2:
        scores = np.asarray(column, float)
        column = scores[:, 0] if scores.shape[1] == 1 else pl.Series(scores)
    return WithValues(table, name, column), name


@dataclass(frozen=True)
class Labelled:
    """Its roles, from `target` to `group`, name columns of `table`, which is `given` with any that came as values."""

    given: Table
    table: Table
    target: str
    weight: str | None = None
    trials: str | None = None
    exposure: str | None = None
    offset: str | None = None
    group: str | None = None
    implied_target: str | None = None  # stands for the target in tables that have none
    starts_a_stream: bool = False  # These are the first rows of many, as in a first partial_fit.
    declared: frozenset[str] = frozenset()  # the columns of ROLES that are also declared as features

    @classmethod
    def of(
        cls, data: Any, y: Any, weight: Any = None, trials: Any = None, implied_target: str | None = None, **roles: Any
    ) -> Labelled:
        """Each of `y`, `weight`, `trials` and the ROLES is a column's name, or a value for each row."""
        refuse_after_fork()
        given = table = open_table(data)
        if isinstance(table, InteractionMatrix):
            if weight is not None:
                raise FieldwiseError("The entries of a matrix of users by items are its weights. Give no others.")
            weight = table.weights
        if y is None and implied_target:
            y = implied_target
        if isinstance(y, str) and not y:
            raise FieldwiseError("The target's name is empty. Name the column to predict (--target).")
        if y is None and not (table.is_sparse and LABEL in table.names):
            raise FieldwiseError(
                "A fit requires y to be passed, but the target y is None. Name the column to predict (--target)."
            )
        table, target = with_column(table, "y", LABEL if y is None else y)
        table, weight = with_column(table, "sample_weight", weight)
        table, trials = with_column(table, "trials", trials)
        for role, column in roles.items():
            table, roles[role] = with_column(table, role, column)
        return cls(given, table, target, weight, trials, implied_target=implied_target, **roles)

    @property
    def roles(self) -> dict[str, str]:
        """Those of ROLES that it has, with their columns."""
        return {role: name for role in ROLES if (name := getattr(self, role))}

    def companion(
        self, data: Any, y: Any = None, weight: Any = None, roles: Mapping[str, Any] | None = None
    ) -> Labelled:
        """Opens other rows, such as those for validation, with the same named columns unless `roles` has others."""
        table = open_table(data)
        if weight is None and self.weight in self.given.names and table.find(self.weight or ""):
            weight = self.weight
        trials = self.trials if self.trials in self.given.names else None
        if y is None and (table.find(self.target) or not self.implied_target):
            y = self.target
        roles = {role: name for role, name in self.roles.items() if name in self.given.names} | dict(roles or {})
        if unlike := sorted(roles.keys() ^ self.roles.keys()):
            raise FieldwiseError(
                f"The training rows and {table.label} must both have {listed(unlike)}, or neither. Name a column that "
                f"both have, or give the other rows' values as (X, y, {{{unlike[0]!r}: values}})."
            )
        return Labelled.of(table, y, weight, trials, self.implied_target, **roles)

    def naming(self, target: Target) -> Target:
        """Gives `target` with the names of the columns that went with it here, for later tables to be read alike."""
        columns: dict[str, Any] = {role: getattr(self, role) for role in ("weight", "trials", *ROLES)}
        named: dict[str, Any] = {role: name if name in self.given.names else None for role, name in columns.items()}
        as_values = tuple(role for role in self.roles if not named[role])
        return replace(target, name=self.target, as_values=as_values, **named)

    @property
    def columns(self) -> list[str]:
        return list(
            dict.fromkeys(name for name in (self.target, self.weight, self.trials, *self.roles.values()) if name)
        )

    @property
    def not_features(self) -> list[str]:
        """Those of `columns` that a model must not learn from. An implied target is an input too."""
        implied = self.implied_target and self.table.find(self.implied_target)
        return [name for name in self.columns if name != implied and name not in self.declared]

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        """Rows with `names` and `columns`, less those that are wholly blank, as spreadsheets leave them."""
        for batch in self.table.batches(list(dict.fromkeys([*names, *self.columns]))):
            blank = _is_blank(batch, self.target)
            if blank.any() and batch.sparse is None:
                for name in batch.columns:
                    blank = blank & _is_blank(batch, name)
                batch = batch.take(np.flatnonzero(~blank))
            if len(batch):
                yield batch

    def outcomes(self, batch: Batch, target: Target) -> Observed:
        """Reads each row's target, its weight times its trials, its base score and its query."""
        target = replace(target, name=self.target, exposure=self.exposure, offset=self.offset)
        weights, trials = read_weights(batch, self.weight), read_weights(batch, self.trials)
        targets = target.read(batch, trials)
        weights = np.ones(len(batch)) * (1 if weights is None else weights) * (1 if trials is None else trials)
        if self.exposure:
            cells = batch.cells(self.exposure)
            problem = "is no exposure for a row whose target is above 0. Correct it, or remove the row."
            cells.reject((read_exposures(cells) == 0) & (targets > 0), problem)
        base_scores = read_base_scores(batch, replace(target, exposure=None))
        if base_scores is not None and target.objective.link != "identity":
            is_huge = (np.abs(base_scores) > _LARGEST_LOG_OFFSET).reshape(len(batch), -1).any(1)
            problem = f"is too large for an offset, which is in {target.objective.score_units}. Give it in those."
            batch.cells(str(self.offset)).reject(is_huge, problem)
        if self.exposure:
            base_scores = read_base_scores(batch, target)
        return Observed(targets, weights, base_scores, self._groups(batch))

    def _groups(self, batch: Batch) -> np.ndarray | None:
        if self.group is None:
            return None
        cells = batch.cells(self.group)
        texts = cells.texts().str.strip_chars()
        cells.reject((texts == "").to_numpy(), "names no group. Fill it in, or remove the row.")
        ids = canonical(texts)
        return keys_of(ids.zip_with(ids != "", texts))  # Here a word such as NA is a name.


def _is_blank(batch: Batch, name: str) -> np.ndarray:
    column = batch.stored[name]
    values = values_of(column)
    is_text = values.dtype.to_python() is str
    blank = ((values.cast(str) == "").fill_null(True) if is_text else values.is_null()).to_numpy()
    return blank.take(column.codes) if isinstance(column, Coded) else blank
