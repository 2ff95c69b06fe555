"""Validation forwards in time, for interactions that have a time."""

import numpy as np

from fieldwise.features import kinds
from fieldwise.rows import offsets_of
from fieldwise.tables.table import Batch, Table
from fieldwise.tables.times import instants_of
from fieldwise.training.data.interactions import ids_in
from fieldwise.training.data.splits import FEWEST_ROWS, MOST_ROWS, SHARE
from fieldwise.training.settings import Settings, Stream
from fieldwise.training.solvers.ranking.sides import Sides


def time_column(sides: Sides) -> str | None:
    """Names the column that says when a row happened. A date that describes the user or the item does not."""
    coders = sides.encoder.coders
    clocks = [coder.kind.time for coder in coders if isinstance(coder.kind, kinds.History)]
    stamps = [coder.source for coder in coders if isinstance(coder.kind, kinds.Timestamp)]
    return next((name for name in [*clocks, *stamps] if name in sides.context_columns), None)


class LatestOfEachUser:
    """Holds out the latest tenth of each user's rows. One cut for all would hold out mostly users who came later."""

    def __init__(self, table: Table, sides: Sides, time: str, settings: Settings) -> None:
        self.columns, self._position, roster = [time], 0, sides.interactions.users
        parts = [
            (roster.find(ids_in(batch, roster.name)), instants_of(batch.cells(time)))
            for batch in table.batches([roster.name, time])
        ]
        users, times = (np.concatenate(column) for column in zip(*parts, strict=True))
        rng, counts = settings.random(Stream.SPLIT), np.bincount(users)
        # Each user's rows from the latest on. Ties are in random order, and rows with no time come last.
        order = np.lexsort((rng.random(len(users)), -times, users))
        share = min(SHARE, MOST_ROWS / len(users)) * (len(users) >= FEWEST_ROWS)
        n_held = np.minimum(np.floor(share * counts + rng.random(len(counts))), counts - 1)
        self._is_held = np.empty(len(users), bool)
        self._is_held[order] = np.arange(len(users)) < (offsets_of(counts)[:-1] + n_held)[users[order]]

    def held_out(self, batch: Batch, users: np.ndarray) -> np.ndarray:
        """Must be given the table's batches once, in order."""
        self._position += len(batch)
        return self._is_held[self._position - len(batch) : self._position]
