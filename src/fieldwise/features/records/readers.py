"""For each coder of several entries: read its cells from dicts, and leave the making of entries to it."""

import re
from collections.abc import Callable
from itertools import chain, pairwise
from typing import Any

import numpy as np

from fieldwise.features.coders.base import normalized
from fieldwise.features.coders.categories import MultiValuedCoder, SequenceCoder, TextCoder, bag
from fieldwise.features.coders.histories import HistoryCoder
from fieldwise.features.coders.numbers import VectorCoder
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.coders.timestamps import TimestampCoder
from fieldwise.features.records import values
from fieldwise.features.records.lexicon import Lexicon
from fieldwise.features.records.values import NeedsBatchEncoder
from fieldwise.rows import Rows
from fieldwise.tables.lists import row_offsets

_LARGEST = float(np.finfo(np.float32).max)
_WORD = re.compile(r"\w+")
_LONG_TEXT = 10_000  # characters; a shorter text cannot pass the limit on a list's length, which is not checked here


def _column(records: list[dict], name: str) -> list:
    return [record[name] for record in records]


def _items(lists: list[list[str]], owner: str, lexicon: Lexicon, how: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each item's row, feature and value."""
    rows = np.array([row for row, items in enumerate(lists) for _ in items], np.int64)
    return rows, lexicon.find(owner, list(chain.from_iterable(lists))), normalized(np.ones(len(rows)), rows, how)


def _multivalued(coder: MultiValuedCoder, records: list[dict], lexicon: Lexicon) -> Rows:
    if coder.kind.weights:
        raise NeedsBatchEncoder
    lists = list(map(values.ids_of, values.lists_of(_column(records, coder.source), coder.kind.separator)))
    return bag(*_items(lists, coder.name, lexicon, coder.kind.normalize), len(records))


def _sequence(coder: SequenceCoder, records: list[dict], lexicon: Lexicon) -> Rows:
    lists = values.lists_of(_column(records, coder.source), coder.kind.separator)
    recent = [values.ids_of(items)[-coder.kind.max_length :] for items in lists]
    rows, features, shares = _items(recent, coder.owner.name, lexicon, "mean")
    return Rows.of(features, shares, row_offsets(rows, len(records)))


def _text(coder: TextCoder, records: list[dict], lexicon: Lexicon) -> Rows:
    texts = [values.tidy(values.text_of(cell)) for cell in _column(records, coder.source)]
    if coder.kind.char_ngrams or not all(text.isascii() and len(text) < _LONG_TEXT for text in texts):
        raise NeedsBatchEncoder
    words = [_WORD.findall(text.lower()) for text in texts]
    if coder.kind.word_pairs:
        words = [[*row, *map(" ".join, pairwise(row))] for row in words]
    return bag(*_items(words, coder.name, lexicon, coder.kind.normalize), len(records))


def _vector(coder: VectorCoder, records: list[dict], lexicon: Lexicon) -> Rows:
    if isinstance(coder.source, str):
        lists = values.lists_of(_column(records, coder.source), coder.kind.separator)
    else:
        lists = [[record[name] for name in coder.sources] for record in records]
    if any(len(items) != coder.size for items in lists):
        raise NeedsBatchEncoder
    numbers = values.numbers_of(list(chain.from_iterable(lists)))
    if (np.abs(numbers) > _LARGEST).any():
        raise NeedsBatchEncoder
    return coder.encode_matrix(numbers.reshape(len(records), coder.size))


def _seconds(records: list[dict], name: str) -> np.ndarray:
    return np.array([values.seconds_of(record[name]) for record in records], np.float64)


def _timestamp(coder: TimestampCoder, records: list[dict], lexicon: Lexicon) -> Rows:
    if coder.kind.format or (coder.least_unit or 1) > 1 or coder.may_meet_small_milliseconds:
        raise NeedsBatchEncoder
    return coder.encode_seconds(_seconds(records, coder.source))


def _history(coder: HistoryCoder, records: list[dict], lexicon: Lexicon) -> Rows:
    times = _seconds(records, coder.kind.time) if coder.kind.time else np.zeros(len(records))
    return coder.encode_at(lexicon.find(coder.name, _column(records, coder.kind.user)), times)


def _side_table(coder: SideTableCoder, records: list[dict], lexicon: Lexicon) -> Rows:
    found = lexicon.find(coder.name, _column(records, coder.source))
    found[found < 0] = coder.index.size
    return Rows.shared(coder.pool, found)


READERS: dict[type, Callable[[Any, list[dict], Lexicon], Rows]] = {
    MultiValuedCoder: _multivalued,
    SequenceCoder: _sequence,
    TextCoder: _text,
    VectorCoder: _vector,
    TimestampCoder: _timestamp,
    HistoryCoder: _history,
    SideTableCoder: _side_table,
}
