"""Hands the entries of a batch from the threads that score its rows to those that own their features.

A batch has two phases. In the first, each part scores a run of rows, and sends every entry to its feature's owner. In
the second, each part steps the features that it owns, taking the senders in turn, and so the rows in order.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline
from fieldwise.kernels.sgd.updates import RUN, Batch, Step, add_to_run, size_run
from fieldwise.kernels.simd import address, floats_at, load, prefetch, prefetch_to_write

FEATURES_PER_LINE = 4  # whose scalars share a cache line, and so an owner
# An entry on its way is four int32 words. The last two hold floats: its value, and its value in the pair term.
FEATURE, _PLACE, _VALUES, WORDS = 0, 1, 2, 4
_FIELD_BITS = 16  # The place is its row in the batch, and below that its field.


class Queues(NamedTuple):
    """The entries from part s for owner o start at word `(s · parts + o) · room`, and end at `ends[s, o]`."""

    owners: np.ndarray  # uint8: of each line of features
    words: np.ndarray  # with RUN entries to spare at the end
    ends: np.ndarray
    room: int


@inline
def first_word(queues: Queues, sender: int, owner: int) -> int:
    return (sender * len(queues.ends) + owner) * queues.room


@inline
def start_sending(queues: Queues, sender: int) -> Any:
    """Empties the sender's queues, and points at their ends."""
    ends = address(queues.ends, sender)
    for owner in range(len(queues.ends)):
        ends[owner] = first_word(queues, sender, owner)
    return ends


@inline
def send(queues: Queues, ends: Any, feature: int, row: int, field: int, value: float, paired_value: float) -> None:
    owner = address(queues.owners, np.uint32(feature) // np.uint32(FEATURES_PER_LINE))[0]
    entry = address(queues.words, ends[owner])
    ends[owner] += WORDS
    prefetch_to_write(address(entry, RUN * WORDS))
    entry[FEATURE], entry[_PLACE] = feature, row << _FIELD_BITS | field
    values_of(entry)[0], values_of(entry)[1] = value, paired_value


@inline
def values_of(entry: Any) -> Any:
    return floats_at(address(entry, _VALUES))


@inline
def row_of(entry: Any) -> int:
    return entry[_PLACE] >> _FIELD_BITS


@inline
def field_of(entry: Any) -> int:
    return entry[_PLACE] & (1 << _FIELD_BITS) - 1


@inline
def prefetch_coming(entry: Any, scalars: Any) -> int:
    """Prefetches the scalars of the entry a run ahead, and gives its feature: past the end of a queue, any number."""
    coming = entry[RUN * WORDS + FEATURE]
    prefetch(address(entry, 3 * RUN * WORDS))
    prefetch_to_write(address(scalars, coming * 4))
    return coming


@inline
def sized_run(run: Any, first: Any, n_words: int, scalars: Any, duals: Any, batch: Batch, step: Step) -> int:
    """Sizes the steps of a run of entries from the `first`, where `n_words` are left, and gives its length."""
    n_entries = min(n_words // WORDS, RUN)
    for p in range(n_entries):
        entry = address(first, p * WORDS)
        values, row_terms = load(values_of(entry), 2), address(address(batch.terms, 0), row_of(entry) * 4)
        add_to_run(run, p, scalars, duals, entry[FEATURE], values, row_terms, step)
    size_run(run, n_entries, step)
    return n_entries
