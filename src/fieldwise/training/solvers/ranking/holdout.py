"""Holds out some of each user's rows: the latest, for interactions that have a time."""

from __future__ import annotations

import numpy as np
import polars as pl

from fieldwise.features import kinds
from fieldwise.tables.table import Batch, Table
from fieldwise.tables.times import instants_of
from fieldwise.training.data.interactions import ids_in
from fieldwise.training.data.splits import FEWEST_ROWS, MOST_ROWS, SHARE
from fieldwise.training.settings import Settings, Stream
from fieldwise.training.solvers.ranking.sides import Sides
from fieldwise.training.solvers.ranking.validation import lists_per_trial

_ONE_SITTING = 1 / 365  # of the table's span: rows that lie closer were made at once, like a day's in a year's log


def time_column(sides: Sides) -> str | None:
    """Names the column that says when a row happened. A date that describes the user or the item does not."""
    coders = sides.encoder.coders
    clocks = [coder.kind.time for coder in coders if isinstance(coder.kind, kinds.History)]
    stamps = [coder.source for coder in coders if isinstance(coder.kind, kinds.Timestamp)]
    return next((name for name in [*clocks, *stamps] if name in sides.context_columns), None)


def split_by_user(table: Table, sides: Sides, settings: Settings) -> UserSplit | None:
    """Gives a split by user where time orders their rows, or there are more users than validation makes lists for."""
    time, roster, n_lists = time_column(sides), sides.interactions.users, lists_per_trial(len(sides.interactions.items))
    if not time and len(roster) <= n_lists:
        return None
    parts = []
    for batch in table.batches([roster.name, *filter(None, [time])]):
        times = instants_of(batch.cells(time)) if time else np.zeros(len(batch))
        parts.append((roster.find(ids_in(batch, roster.name)), times))
    users, times = (np.concatenate(column) for column in zip(*parts, strict=True))
    if time and not sides.has_history and not _users_come_back(users, times):
        time, times = None, np.zeros(len(users))
    if not time and len(roster) <= n_lists:
        return None
    split = UserSplit(users, times, time, n_lists, settings.random(Stream.SPLIT))
    return split if split.is_held.any() else None  # None, as when no user has two rows


def _users_come_back(users: np.ndarray, times: np.ndarray) -> bool:
    """Tells whether most users' rows are spread over time. The end of one sitting says nothing of the future."""
    rows = pl.DataFrame({"user": users, "time": times}).drop_nans()
    by_user = rows.group_by("user").agg(span=pl.col("time").max() - pl.col("time").min(), n=pl.len())
    spans = by_user.filter(pl.col("n") > 1)["span"].to_numpy()
    return bool(len(spans) and np.median(spans) > _ONE_SITTING * np.ptp(rows["time"].to_numpy()))


class UserSplit:
    """Holds out a tenth of the rows of `n_lists` users, and leaves each a row.

    They are each user's latest, by the column `time`. One cut for all would hold out mostly users who came later.
    """

    def __init__(
        self, users: np.ndarray, times: np.ndarray, time: str | None, n_lists: int, rng: np.random.Generator
    ) -> None:
        self.time = time
        self.columns: list[str] = []  # that `held_out` reads
        n_held = _held_of_each(np.bincount(users), n_lists, rng)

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
