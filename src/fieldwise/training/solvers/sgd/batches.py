"""Cuts rows into batches, and those into a part for each thread."""

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.kernels.sgd.lambdas import starts_of
from fieldwise.limits import MAX_QUERY_ROWS

# A batch's parameters should stay in a core's cache from its scores to its steps. On one thread, four times this work
# takes a fifth longer for each row. But even the widest rows must be enough to share among many threads.
_WORK_PER_BATCH, _ROWS_TO_SHARE, _MOST_WORK_PER_BATCH = 2**17, 64, 2**24
_BATCHES_PER_EPOCH = 512  # A small table has small batches, as it is soon done on few threads.
_FEWEST_ROWS, _MOST_ROWS = 32, 4096  # in a batch, before it is lengthened to the end of a query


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
