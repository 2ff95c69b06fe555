"""Holds out some of each user's rows: the latest, for interactions that have a time."""

import numpy as np

from fieldwise.features import kinds
from fieldwise.tables.table import Batch, Table
from fieldwise.tables.times import instants_of
from fieldwise.training.data.interactions import ids_in
from fieldwise.training.data.splits import FEWEST_ROWS, MOST_ROWS, SHARE
from fieldwise.training.settings import Settings, Stream
from fieldwise.training.solvers.ranking.sides import Sides
from fieldwise.training.solvers.ranking.validation import lists_per_trial


def time_column(sides: Sides) -> str | None:
    """Names the column that says when a row happened. A date that describes the user or the item does not."""
    coders = sides.encoder.coders
    clocks = [coder.kind.time for coder in coders if isinstance(coder.kind, kinds.History)]
    stamps = [coder.source for coder in coders if isinstance(coder.kind, kinds.Timestamp)]
    return next((name for name in [*clocks, *stamps] if name in sides.context_columns), None)


class UserSplit:
    """Holds out a tenth of the rows of as many users as validation makes lists for, and leaves each a row.

    They are each user's latest, if there is a `time`. One cut for all would hold out mostly users who came later.
    """

    def __init__(self, table: Table, sides: Sides, time: str | None, settings: Settings) -> None:
        self.columns: list[str] = []  # that `held_out` reads
        roster, parts = sides.interactions.users, []
        for batch in table.batches([roster.name, *filter(None, [time])]):
            times = instants_of(batch.cells(time)) if time else np.zeros(len(batch))
            parts.append((roster.find(ids_in(batch, roster.name)), times))
        users, times = (np.concatenate(column) for column in zip(*parts, strict=True))
        rng = settings.random(Stream.SPLIT)
        n_held = _held_of_each(np.bincount(users), lists_per_trial(len(sides.interactions.items)), rng)

        # Those users' rows, from the latest on. Ties are in random order, and rows with no time come last.
        rows = np.flatnonzero(n_held[users])
        rows = rows[np.lexsort((rng.random(len(rows)), -times[rows], users[rows]))]
        nth = np.arange(len(rows)) - np.searchsorted(users[rows], users[rows])
        self.is_held, self._position = np.zeros(len(users), bool), 0
        self.is_held[rows] = nth < n_held[users[rows]]

    def held_out(self, batch: Batch, users: np.ndarray) -> np.ndarray:
        """Must be given the table's batches once, in order."""
        self._position += len(batch)
        return self.is_held[self._position - len(batch) : self._position]


def _held_of_each(counts: np.ndarray, n_lists: int, rng: np.random.Generator) -> np.ndarray:
    """Gives how many rows to hold out, for users with these `counts` of rows."""
    rows_of_lists = counts.mean() * min(n_lists, len(counts))
    share = min(SHARE, MOST_ROWS / rows_of_lists) * (counts.sum() >= FEWEST_ROWS)
    n_held = np.minimum(np.floor(share * counts + rng.random(len(counts))), counts - 1)
    n_held[rng.permutation(np.flatnonzero(n_held))[n_lists:]] = 0
    return n_held
