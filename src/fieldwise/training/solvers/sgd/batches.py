"""Cuts rows into batches and parts, and gives features their owners, for kernels/sgd/owners.py."""

import heapq

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.sgd.lambdas import starts_of
from fieldwise.kernels.sgd.owners import FEATURES_PER_LINE, WORDS, Queues
from fieldwise.kernels.sgd.updates import RUN
from fieldwise.limits import MAX_QUERY_ROWS

# A batch's parameters should stay in a core's cache from its scores to its steps. On one thread, four times this work
# takes a fifth longer for each row. But even the widest rows must be enough to share among many threads.
_WORK_PER_BATCH, _ROWS_TO_SHARE, _MOST_WORK_PER_BATCH = 2**17, 64, 2**24
_BATCHES_PER_EPOCH = 512  # A small table has small batches, as it is soon done on few threads.
_FEWEST_ROWS, _MOST_ROWS = 32, 4096  # in a batch, before it is lengthened to the end of a query
MOST_OWNERS = 256  # They are numbered in a byte.
_LINES_IN_TURN = 16  # rare ones that go to one owner together, so that a core's prefetcher seldom takes another's
_FREQUENT_LINES = 32  # for each owner; each of the rest is then at most that small a part of an owner's work


def largest_batch(n_rows: int, row_work: float) -> int:
    """Gives the most rows that are scored before any of them steps. It must not depend on the number of threads."""
    work = np.clip(_ROWS_TO_SHARE * row_work, _WORK_PER_BATCH, _MOST_WORK_PER_BATCH)
    return int(np.clip(work / row_work, 1, np.clip(n_rows / _BATCHES_PER_EPOCH, _FEWEST_ROWS, _MOST_ROWS)))


def query_starts(groups: np.ndarray) -> np.ndarray:
    starts = starts_of(groups)
    if (n_rows := np.diff(starts).max()) > MAX_QUERY_ROWS:
        raise FieldwiseError(
            f"A query has {n_rows:,} rows; the limit is {MAX_QUERY_ROWS:,}. Check that group names the queries."
        )
    return starts


def between_queries(places: np.ndarray, queries: np.ndarray | None) -> np.ndarray:
    """Moves each place on to the start of a query, if there are any."""
    return places if queries is None else queries[np.searchsorted(queries, places)]


def batch_starts(start: int, stop: int, n_rows: int, queries: np.ndarray | None) -> np.ndarray:
    """Gives the starts of batches of about `n_rows`, and then the end of the last."""
    starts = np.append(np.arange(start, stop, n_rows), stop)
    return starts if queries is None else np.unique(between_queries(starts, queries))


def part_starts(batches: np.ndarray, n_parts: int, queries: np.ndarray | None) -> np.ndarray:
    """Cuts each batch into parts of nearly equal numbers of rows."""
    starts = batches[:-1, None] + np.diff(batches)[:, None] * np.arange(n_parts) // n_parts
    return between_queries(np.append(starts, batches[-1]), queries)


def most_entries(offsets: np.ndarray) -> np.ndarray:
    """Gives the most entries that 1, 2, … of the rows can have together, up to the longest batch."""
    lengths, n_rows = np.diff(offsets), _MOST_ROWS + MAX_QUERY_ROWS
    longest = lengths if len(lengths) <= n_rows else np.partition(lengths, -n_rows)[-n_rows:]
    return np.cumsum(np.sort(longest)[::-1])


def owners_of(counts: np.ndarray, n_owners: int) -> np.ndarray:
    """Gives each line of features an owner: the rare ones in turn, and each frequent one to whoever has least work."""
    n_lines = len(counts) // FEATURES_PER_LINE + 1
    if n_owners == 1:
        return np.zeros(n_lines, np.uint8)
    work = np.pad(counts, (0, n_lines * FEATURES_PER_LINE - len(counts))).reshape(n_lines, -1).sum(1)
    owners = np.resize(np.arange(n_owners, dtype=np.uint8).repeat(_LINES_IN_TURN), n_lines)
    n_frequent = min(_FREQUENT_LINES * n_owners, n_lines)
    frequent = np.argpartition(work, -n_frequent)[-n_frequent:]
    largest_first = sorted(zip(work[frequent].tolist(), frequent.tolist(), strict=True), reverse=True)
    work[frequent] = 0
    loads = sorted(zip(np.bincount(owners, work, n_owners).tolist(), range(n_owners), strict=True))
    for size, line in largest_first:
        load, owners[line] = loads[0]
        heapq.heapreplace(loads, (load + size, loads[0][1]))
    return owners


def queues_for(owners: np.ndarray, n_parts: int, n_entries: int) -> Queues:
    """Makes room for a part to send all of its `n_entries` to any owner. Memory is taken only where it is written."""
    room = (-(-n_entries * WORDS // 16) | 1) * 16  # an odd number of cache lines, so that the queues' ends spread out
    words = aligned_zeros(n_parts * n_parts * room + RUN * WORDS).view(np.int32)
    return Queues(owners, words, np.zeros((n_parts, n_parts + 16), np.int64), room)
