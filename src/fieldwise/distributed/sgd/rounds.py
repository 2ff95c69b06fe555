"""How an epoch is cut into rounds, after each of which the workers merge what they learnt."""

from collections.abc import Iterator

import numpy as np

from fieldwise.training.data.dataset import Dataset, Examples

# AdaGrad's steps shrink as 1 / √(rows so far), so rounds can grow with those rows and workers drift no further apart.
_GROWTH = 0.5  # a round's rows, times the number of workers, as a share of all rows so far
_FEWEST_ROWS = 64  # for each worker
_MOST_ENTRIES = 2**25  # likewise
_CALM = 0.25  # the part of the last round that is cut off as a calm one

Run = tuple[Examples, np.ndarray]  # a chunk, and some of its rows in the order in which to visit them


def round_ends(train: Dataset, n_workers: int, epoch: int) -> np.ndarray:
    """The share of the epoch that is done after each round, from a leading 0 to 1. The last round is calm."""
    most = max(_MOST_ENTRIES * train.n_rows // max(train.n_entries, train.n_rows), _FEWEST_ROWS)
    ends, before = [0], (epoch - 1) * train.n_rows
    while ends[-1] < train.n_rows:
        rows_each = _GROWTH * (before + ends[-1]) / n_workers**2 if n_workers > 1 else most
        ends.append(ends[-1] + n_workers * int(np.clip(rows_each, _FEWEST_ROWS, most)))
    return np.insert(np.array(ends, float), -1, ends[-1] - _CALM * (ends[-1] - ends[-2])) / ends[-1]


def rows_by_round(train: Dataset, ends: np.ndarray, rng: np.random.Generator) -> Iterator[list[Run]]:
    """Each of a worker's rows once, shuffled. A round's rows come in several runs where it spans chunks."""
    chunks, order = train.shuffled(rng), np.arange(0)
    for wanted in np.diff(np.round(ends * train.n_rows).astype(np.int64)):
        runs = []
        while wanted:
            if not len(order):
                chunk, order = next(chunks)
            runs.append((chunk, order[:wanted]))
            order, wanted = order[wanted:], wanted - len(runs[-1][1])
        yield runs
