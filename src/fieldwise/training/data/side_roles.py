"""Which columns describe the user, which the item, and which neither: the context."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed, quoted, warn
from fieldwise.features.vocabulary import keys_of
from fieldwise.tables.cells import canonical
from fieldwise.tables.table import Table

_ROWS_TO_JUDGE = 200_000  # enough for most ids to recur, and read in a moment
# How often a column may change between two rows of one id, as a share of how often it does between any two rows:
_STEADY = 0.1  # and still go with that id
_STRAY = 0.005  # and be put down to slips in the data
# A value that is replaced changes once. One that strays from an id's usual value changes twice: there and back.
_COMES_BACK = 1.25  # changes for each further value of an id
_ITEMS_PER_VALUE = 2  # a column with fewer all but names the item, which no context does


@dataclass(frozen=True)
class SideRoles:
    """The columns as declared. A list is complete for its side; None leaves that side to be inferred."""

    user_columns: Sequence[str] | None = None
    item_columns: Sequence[str] | None = None
    needs_no_context: bool = False  # whether the model learns to do without its context, as a ranker does

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> SideRoles:
        declared = (settings.get(name) for name in ("user_columns", "item_columns"))
        user_columns, item_columns = ([names] if isinstance(names, str) else names for names in declared)
        return cls(user_columns, item_columns, settings.get("task") == "ranking")

    def assign(self, table: Table, user: str, item: str, features: list[str]) -> tuple[list[str], list[str]]:
        """Gives those of `features`, the model's other columns, that describe the user, and those of the item."""
        of_user = _declared(table, "user_columns", self.user_columns or (), features)
        of_item = _declared(table, "item_columns", self.item_columns or (), features)
        if both := [name for name in of_user if name in of_item]:
            raise FieldwiseError(f"{listed(both)} is in both user_columns and item_columns. Remove it from one.")
        undecided = [name for name in features if name not in (*of_user, *of_item)]
        if not undecided or (self.user_columns is not None and self.item_columns is not None):
            return of_user, of_item
        users, items, *columns = _hashed_rows(table, user, item, undecided)
        by_user, by_item = _Runs(users), _Runs(items)
        for name, values in zip(undecided, columns, strict=True):
            within_users = by_user.change_rate(values) if self.user_columns is None else np.inf
            within_items = by_item.change_rate(values) if self.item_columns is None else np.inf
            varies = (values != values[:1]).any()
            if varies and within_items <= min(within_users, _STEADY):
                of_item += [name] if self._is_attribute(name, values, by_item, within_items) else []
            elif within_users <= _STEADY:  # A request can still give it, so a mistake here costs nothing.
                of_user.append(name)
        return of_user, of_item

    def _is_attribute(self, name: str, values: np.ndarray, by_item: _Runs, change_rate: float) -> bool:
        """Decides on a column that mostly goes with the item, and warns where that is in doubt."""
        if not change_rate or len(np.unique(values)) * _ITEMS_PER_VALUE > by_item.n_ids:
            return True
        comes_back, is_stray = by_item.comes_back(values), change_rate <= _STRAY
        # Any other model would be left with empty cells where a request gives no context.
        is_context = comes_back and not is_stray and self.needs_no_context
        if comes_back or not is_stray:
            warn(
                f"Column {quoted(name)} mostly goes with the item, but not always. It is taken "
                f"{'for context' if is_context else 'to describe the item'}. To settle this, list all the columns "
                "that describe the item, even if there are none, in item_columns (--item-columns)."
            )
        return not is_context


def _declared(table: Table, setting: str, names: Sequence[str], features: list[str]) -> list[str]:
    """Gives `names` as the model spells them."""
    spelled = {table.find(name): name for name in features}
    if unfit := [name for name in names if table.find(name) not in spelled]:
        choices = f"Choose from {listed(features)}." if features else "There are none beside the ids."
        raise FieldwiseError(
            f"{listed(unfit)}, in {setting}, is not a column of {table.label} to learn from. {choices}"
        )
    return list(dict.fromkeys(spelled[table.find(name)] for name in names))


def _hashed_rows(table: Table, user: str, item: str, names: list[str]) -> np.ndarray:
    """Gives a hash of each cell of the first rows, for the user, the item and then `names`."""
    parts = [np.empty((2 + len(names), 0), np.uint64)]
    for batch in table.batches([user, item, *names]):
        ids = [keys_of(canonical(batch.cells(name).texts())) for name in (user, item)]
        parts.append(np.stack([*ids, *(batch.columns[name].hash().to_numpy() for name in names)]))
        if sum(part.shape[1] for part in parts) >= _ROWS_TO_JUDGE:
            break
    return np.hstack(parts)[:, :_ROWS_TO_JUDGE]


class _Runs:
    """The rows of each user, or of each item, in the order of the table and in a fixed random one."""

    def __init__(self, ids: np.ndarray) -> None:
        self._ids, self._in_order = ids, np.argsort(ids, kind="stable")
        self._shuffled = np.lexsort((np.random.default_rng(0).random(len(ids)), ids))
        self._repeats = np.flatnonzero(np.diff(ids[self._in_order]) == 0)
        self.n_ids = len(ids) - len(self._repeats)

    def _n_changes(self, values: np.ndarray, order: np.ndarray) -> int:
        return int(np.count_nonzero(values[order[self._repeats]] != values[order[self._repeats + 1]]))

    def change_rate(self, values: np.ndarray) -> float:
        """Gives how often two rows of one id differ, as a share of how often any two do."""
        if not len(self._repeats):
            return np.inf
        by_chance = 1 - ((np.unique(values, return_counts=True)[1] / len(values)) ** 2).sum()
        # Shuffled, since neighbours in a log share their day, whoever they belong to.
        return self._n_changes(values, self._shuffled) / len(self._repeats) / (by_chance or 1)

    def comes_back(self, values: np.ndarray) -> bool:
        """Tells whether ids go back to their earlier values, as they seldom do to an old price."""
        n_further_values = self._n_changes(values, np.lexsort((values, self._ids)))
        return self._n_changes(values, self._in_order) > _COMES_BACK * n_further_values
