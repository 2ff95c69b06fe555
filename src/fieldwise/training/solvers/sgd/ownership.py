"""Gives each feature the thread that steps it, for kernels/sgd/owners.py."""

import heapq
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.sgd.owners import FEATURES_PER_LINE, WORDS, Queues
from fieldwise.kernels.sgd.updates import RUN

MOST_OWNERS = 256  # They are numbered in a byte.
_LINES_IN_TURN = 16  # rare ones that go to one owner together, so that a core's prefetcher seldom takes another's
_FREQUENT_LINES = 32  # for each owner; each of the rest is then at most that small a part of an owner's work


def _by_line(counts: np.ndarray) -> np.ndarray:
    return np.pad(counts, (0, -len(counts) % FEATURES_PER_LINE)).reshape(-1, FEATURES_PER_LINE)


class Ownership:
    """Features that share a cache line share an owner, as two cores that write to one line slow each other down.

    In narrow rows, one line can be more than a thread's share of the work. So while a kernel runs, each feature of
    such a line goes by an *alias*: a spare feature, from `first_alias` on, that has a line to itself.
    """

    def __init__(self, counts: np.ndarray, first_alias: int, most_owners: int) -> None:
        crowded = (
            np.flatnonzero(_by_line(counts).sum(1) * most_owners > counts.sum()) if most_owners > 1 else np.arange(0)
        )
        features = (crowded[:, None] * FEATURES_PER_LINE + np.arange(FEATURES_PER_LINE)).ravel()
        self._moved = features[features < len(counts)]
        self._aliases = first_alias + FEATURES_PER_LINE * np.arange(1, len(self._moved) + 1)
        self._counts, self.n_features = counts, first_alias + FEATURES_PER_LINE * (len(self._moved) + 1)
        self._owners: dict[int, np.ndarray] = {}

    @property
    def key(self) -> tuple[int, ...]:
        """Is equal where `renamed` is."""
        return self.n_features, *self._moved.tolist()

    def renamed(self, features: np.ndarray) -> np.ndarray:
        if not len(self._moved):
            return features
        names = np.arange(len(self._counts), dtype=np.int32)
        names[self._moved] = self._aliases
        return names[features]

    @contextmanager
    def under_aliases(self, tables: list[np.ndarray]) -> Iterator[None]:
        """Each table has a row for each feature, the spare ones included."""
        for table in tables if len(self._moved) else ():
            table[self._aliases] = table[self._moved]
        yield
        for table in tables if len(self._moved) else ():
            table[self._moved] = table[self._aliases]

    def owners(self, n_owners: int) -> np.ndarray:
        if n_owners not in self._owners:
            self._owners[n_owners] = self._shared_out(n_owners)
        return self._owners[n_owners]

    def _shared_out(self, n_owners: int) -> np.ndarray:
        """Gives each line an owner: the rare ones in turn, and each frequent one to whoever has the least work."""
        if n_owners == 1:
            return np.zeros(self.n_features // FEATURES_PER_LINE + 1, np.uint8)
        counts = np.pad(self._counts, (0, self.n_features - len(self._counts)))
        counts[self._aliases], counts[self._moved] = counts[self._moved], 0
        work = _by_line(counts).sum(1)
        owners = np.resize(np.arange(n_owners, dtype=np.uint8).repeat(_LINES_IN_TURN), len(work))
        n_frequent = min(_FREQUENT_LINES * n_owners, len(work))
        frequent = np.argpartition(work, -n_frequent)[-n_frequent:]
        largest_first = sorted(zip(work[frequent].tolist(), frequent.tolist(), strict=True), reverse=True)
        work[frequent] = 0
        loads = sorted(zip(np.bincount(owners, work, n_owners).tolist(), range(n_owners), strict=True))
        for size, line in largest_first:
            load, owners[line] = loads[0]
            heapq.heapreplace(loads, (load + size, loads[0][1]))
        return owners

    def queues(self, n_parts: int, n_entries: int) -> Queues:
        """Makes room for a part to send all its `n_entries` to any owner. Memory is taken only where it is written."""
        room = (-(-n_entries * WORDS // 16) | 1) * 16  # an odd number of cache lines, so that the ends spread out
        words = aligned_zeros(n_parts * n_parts * room + RUN * WORDS).view(np.int32)
        return Queues(self.owners(n_parts), words, np.zeros((n_parts, n_parts + 16), np.int64), room)
